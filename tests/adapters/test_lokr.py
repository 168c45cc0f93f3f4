"""LoKr, and LoRA on convolutions, against peft's own layers in a plain loop."""

import io
import json

import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support import diffusion_oracle as oracle
from tests.support import jobs, pipelines
from tests.support.sweeps import each, sweep
from tests.support.tasks import checked_task
from zlaunch.errors import UsageError
from zlaunch.generate.command import Request, run_sample
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.examine import report_on
from zlaunch.rescue.export import export
from zlaunch.run.folder import RunFolder
from zlaunch.ui.page import Page

BATCHES = [[0, 1, 2, 3], [4]]
RATES = {"unet": 1.0, "text_encoder": 1.0}
# The last two lie outside the blocks that ZeRO-3 gathers as a whole.
TARGETS = ["to_q", "to_k", "to_out.0", "q_proj", "time_embedding.linear_1", "conv_in"]
LOKR = {"method": "lokr", "rank": 2, "alpha": 5, "factor": 2, "conv_rank": 3, "conv_alpha": 12, "targets": TARGETS}
CONVOLUTIONS = {"rank": 2, "alpha": 5, "conv_rank": 3, "conv_alpha": 12, "targets": TARGETS}
SAMPLES = {
    "prompts": ["a hen", {"prompt": "a hen", "negative": "a <fox>", "size": "24x8"}],
    "negative": "red",
    "inference_steps": 2,
}


def trained(folder, base, lora, ranks, *overrides):
    pipelines.save_images(folder / "data", [(16, 16)] * 5)
    train = {"components": list(RATES), "learning_rate": 1.0}
    sections = {"lora": lora, "eval": SAMPLES, "export": {"merge": True}, "checkpoint": {"every": 1}}
    return jobs.forked(pipelines.write_spec(folder, base, folder / "data", ranks, train=train, **sections), *overrides)


def plain_loop(folder, base, lora):
    """kohya's choice of layers, and LyCORIS's rule that alpha spares full matrices."""
    pipeline, adapted = pipelines.load(base), []
    for part in RATES:
        model = getattr(pipeline, part)
        layers = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | torch.nn.Conv2d)}
        names = [n for n in layers if n.endswith(tuple(TARGETS)) or "resnets." in n or "samplers." in n]
        wide = [name for name in names if getattr(layers[name], "kernel_size", (1, 1)) != (1, 1)]
        shape = {"r": 2, "target_modules": names}
        shape |= {"rank_pattern": dict.fromkeys(wide, 3), "alpha_pattern": dict.fromkeys(wide, 12)}
        config = peft.LoraConfig(lora_alpha=5, **shape)
        if lora is LOKR:
            config = peft.LoKrConfig(alpha=5, decompose_factor=2, init_weights="lycoris", **shape)
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(model, config))
        for layer in model.modules():
            if len(getattr(layer, "lokr_w2", ())):
                layer.scaling["default"] = 1
    loop = oracle.Loop(pipeline, oracle.sd_loss, pipelines.save_images(folder / "data", [(16, 16)] * 5))
    loop.train(BATCHES, RATES)
    for model in adapted:
        model.merge_and_unload()
    return loop


def assert_same_weights(pipeline, expected, atol=1e-5):
    torch.testing.assert_close(oracle.weights(pipeline), oracle.weights(expected), atol=atol, rtol=0)


def assert_equals_plain_loop(job, loop):
    assert job.column("loss") == pytest.approx(loop.losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(loop.norms, rel=1e-4)
    assert_same_weights(pipelines.load(job.output / "merged"), loop.pipeline)
    sample = Image.open(job.output / "samples/step-2/0.png")
    for pipeline in (loop.pipeline, pipelines.loaded_as_told(job)):
        assert oracle.difference(oracle.drawn(pipeline, "a hen", negative_prompt="red"), sample) <= 1


def sampled(path, out, base=None, **settings):
    request = Request("a hen", None, None, None, out, settings.pop("seed", 0), 2, None, 1, **settings)
    run_sample(path, request, ExportOptions(base=base and str(base)), io.StringIO(), io.StringIO())
    return Image.open(out)


def started_from(init, folder, base, images, **lora):
    """The task of a run with this `lora.init`."""
    spec = pipelines.write_spec(folder, base, images, lora={"init": str(init), **lora})
    return checked_task(spec)[0]


def adapter_of(task):
    parts = torch.nn.ModuleDict({name: component.module for name, component in task.components.items()})
    return {name.replace(".default", ""): value.data for name, value in parts.named_parameters() if value.requires_grad}


@pytest.fixture(scope="module")
def lokr(tmp_path_factory, pipeline_of):
    return trained(tmp_path_factory.mktemp("lokr"), pipeline_of("sd"), LOKR, 3)


def test_a_lokr_on_three_ranks_equals_the_plain_loop(lokr, tmp_path, pipeline_of):
    assert_equals_plain_loop(lokr, plain_loop(tmp_path, pipeline_of("sd"), LOKR))
    saved = load_file(lokr.output / "model/pytorch_lora_weights.safetensors")
    kinds = {(key.rpartition(".")[2], ".conv1." in key) for key in saved}
    assert kinds >= {("lokr_w2", False), ("lokr_w2_a", False), ("lokr_w2", True), ("lokr_w2_a", True)}


@pytest.mark.parametrize(
    ("lora", "ranks", "settings"),
    [
        sweep(LOKR, 1, []),
        sweep(LOKR, 2, ["zero.offload=all", "train.gradient_checkpointing=true"]),
        sweep(LOKR, 2, ["zero.resident=true", "train.micro_batch_size=1"]),
        sweep(CONVOLUTIONS, 3, []),
        sweep(CONVOLUTIONS, 1, []),
    ],
)
def test_other_adapters_and_settings_equal_the_plain_loop(tmp_path, pipeline_of, images, lora, ranks, settings):
    job = trained(tmp_path, pipeline_of("sd"), lora, ranks, *settings)
    assert_equals_plain_loop(job, plain_loop(tmp_path, pipeline_of("sd"), lora))
    task = started_from(job.output / "model", tmp_path / "next", pipeline_of("sd"), images, targets=TARGETS)
    assert task.spec.lora.model_dump(include=lora.keys() - {"targets"}) | {"targets": TARGETS} == lora


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [sweep(LOKR, id="lokr"), sweep(CONVOLUTIONS, id="lora")])
def test_gpus_equal_the_plain_loop(tmp_path, pipeline_of, lora):
    job = trained(tmp_path, pipeline_of("sd"), lora, "auto", "launch.device=cuda", "train.precision=fp32")
    loop = plain_loop(tmp_path, pipeline_of("sd"), lora)
    assert_same_weights(pipelines.load(job.output / "merged"), loop.pipeline, atol=1e-3)


@pytest.mark.sweep
def test_a_lokr_resumes_on_other_ranks(lokr, tmp_path, pipeline_of):
    trained(tmp_path, pipeline_of("sd"), LOKR, 1, "train.steps=1")
    job = trained(tmp_path, pipeline_of("sd"), LOKR, 2)
    assert "Resuming" in job.out
    assert_same_weights(pipelines.load(job.output / "merged"), pipelines.load(lokr.output / "merged"))


def test_samples_take_a_negative_prompt_and_a_size(lokr, tmp_path):
    pipeline = pipelines.load(lokr.output / "merged")
    generator = torch.Generator().manual_seed(1)
    expected = pipeline("a hen", 8, 24, 2, negative_prompt="a <fox>", generator=generator).images[0]

    assert oracle.difference(Image.open(lokr.output / "samples/step-2/1.png"), expected) <= 1
    asked = sampled(lokr.output, tmp_path / "asked.png", seed=1, negative="a <fox>", size="24 X 8")
    assert oracle.difference(asked, expected) <= 1
    as_in_the_run = sampled(lokr.output, tmp_path / "plain.png")
    assert oracle.difference(as_in_the_run, Image.open(lokr.output / "samples/step-2/0.png")) <= 1
    assert oracle.difference(as_in_the_run, oracle.drawn(pipeline, "a hen")) > 1
    report = Page(RunFolder(lokr.output))
    report.read(lokr.summary)
    page = report.text(lokr.summary)
    assert "Negative: <bdi>a &lt;fox&gt;</bdi>" in page
    assert "step 2, 24x8" in page


def test_a_lokrs_checkpoint_is_exported_merged_and_trained_on(lokr, tmp_path, pipeline_of, images):
    checkpoint = lokr.output / "checkpoints/step-2"
    export(checkpoint, tmp_path / "merged", ExportOptions(merge=True), Progress())
    assert_same_weights(pipelines.load(tmp_path / "merged"), pipelines.load(lokr.output / "merged"), atol=0)
    report = report_on(lokr.output / "model")
    assert report["what"].startswith("a LoKr for a diffusion pipeline")
    assert (report["problems"], report["loads"]) == ([], True)

    task = started_from(checkpoint, tmp_path, pipeline_of("sd"), images)
    assert task.spec.lora.model_dump(include=LOKR.keys() - {"targets"}) | {"targets": TARGETS} == LOKR
    saved = load_file(lokr.output / "model/pytorch_lora_weights.safetensors")
    torch.testing.assert_close({key: value for key, value in adapter_of(task).items() if key in saved}, saved)
    assert task.spec.train.components == list(RATES)


@pytest.mark.parametrize("prefix", each(["lycoris_", "diffusion_model.", "lora_unet_"], always=["lycoris_"]))
def test_another_tools_lokr_is_inspected_merged_sampled_and_trained_on(tmp_path, pipeline_of, images, prefix):
    """Its alpha counts for the product of a low rank, and not for the full matrix."""
    base, file = pipeline_of("flux"), tmp_path / "style.safetensors"
    expected, tensors = pipelines.load(base), {}
    for name, is_full in (("transformer_blocks.0.attn.to_q", True), ("single_transformer_blocks.1.attn.to_v", False)):
        weight = expected.transformer.get_submodule(name).weight
        rows, columns = (side // 2 for side in weight.shape)
        low = {"lokr_w2_a": torch.randn(rows, 2), "lokr_w2_b": torch.randn(2, columns)}
        large = low["lokr_w2_a"] @ low["lokr_w2_b"]
        alpha = torch.tensor(9999999999 if is_full else 0.5).half()  # The first is ai-toolkit's, and overflows.
        own = {"lokr_w1": torch.randn(2, 2), "alpha": alpha} | ({"lokr_w2": large} if is_full else low)
        weight.data += torch.kron(own["lokr_w1"], large) * (1 if is_full else 0.25)
        stem = prefix + (name if prefix.endswith(".") else name.replace(".", "_"))
        tensors |= {f"{stem}.{key}": value for key, value in own.items()}
    save_file(tensors, file)

    assert report_on(file)["what"] == "a LoKr for a diffusion pipeline with 7 tensors"
    export(file, tmp_path / "merged", ExportOptions(merge=True, base=str(base)), Progress())
    assert_same_weights(pipelines.load(tmp_path / "merged"), expected)
    image = sampled(file, tmp_path / "sample.png", base, size="16x16")
    assert oracle.difference(image, oracle.drawn(expected, "a hen")) <= 1
    with pytest.raises(UsageError, match="no one factor and rank"):  # At rank 2, both layers would be products.
        started_from(file, tmp_path, base, images)
    save_file({key: value for key, value in tensors.items() if "single" in key}, file)
    lora = started_from(file, tmp_path, base, images).spec.lora
    assert (lora.method, lora.factor, lora.rank, lora.alpha) == ("lokr", 2, 2, 0.5)
    with pytest.raises(UsageError, match="does not fit"):
        sampled(file, tmp_path / "sample.png", pipeline_of("sd"))


@pytest.mark.parametrize("family", each(pipelines.WITH_LORA, always=["z_image"]))
def test_a_huge_rank_gives_full_matrices_that_alpha_spares(tmp_path, pipeline_of, images, family):
    # ComfyUI could not take some layers of these three.
    targets = ["to_out.0", "q_proj"] if family in ("sd3", "lumina2", "ideogram4") else ["all-linear"]
    lora = {"method": "lokr", "rank": 10000, "alpha": 1, "factor": 4, "targets": targets}
    parts = [pipelines.denoiser_name(pipelines.load(pipeline_of(family))), "text_encoder"]
    parts = parts[:1] if family == "qwen_image21" else parts  # Its loss can't be traced through a text encoder.
    spec = pipelines.write_spec(tmp_path, pipeline_of(family), images, lora=lora, train={"components": parts})
    task, _ = checked_task(spec)  # This also has the stock loaders read an untrained one.

    layers = [one for part in parts for one in task.components[part].module.modules() if hasattr(one, "lokr_w1")]
    assert {(len(layer.lokr_w2), layer.scaling["default"]) for layer in layers} == {(1, 1)}
    assert not task.activations.guessed  # So the loss has run through these layers.


@pytest.mark.parametrize(
    ("lora", "refusal"),
    [
        ({"method": "lokr", "dropout": 0.1}, "takes no `lora.dropout`"),
        ({"factor": 4}, "is for a LoKr"),
        ({"conv_alpha": 4}, "needs `lora.conv_rank`"),
        ({"conv_rank": 4}, "has blocks of convolutions"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(tmp_path, pipeline_of, images, lora, refusal):
    with pytest.raises(UsageError, match=refusal):
        jobs.prepared(pipelines.write_spec(tmp_path, pipeline_of("flux"), images, lora=lora))


def test_a_grouped_convolution_is_no_target(tmp_path, pipeline_of, images):
    with pytest.raises(UsageError, match="no layer that trains is named conv_depth"):
        checked_task(pipelines.write_spec(tmp_path, pipeline_of("sana"), images, lora={"targets": ["conv_depth"]}))


def test_a_language_model_refuses_a_lokr(tmp_path, llama, data):
    with pytest.raises(UsageError, match="is for `task: diffusion`"):
        jobs.prepared(jobs.write_spec(tmp_path, llama, data, lora={"method": "lokr"}))
    save_file(
        {"base_model.model.model.layers.0.mlp.up_proj.lokr_w1": torch.ones(2, 2)},
        tmp_path / "adapter_model.safetensors",
    )
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LOKR", "target_modules": ["up_proj"]}))
    with pytest.raises(UsageError, match="peft_type LOKR"):
        jobs.prepared(jobs.write_spec(tmp_path / "next", llama, data, lora={"init": str(tmp_path)}))
