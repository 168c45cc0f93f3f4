"""`model.quantize` for a pipeline: a LoRA trains as in a plain loop on weights that the libraries have rounded."""

import re

import peft
import pytest
import torch
from PIL import Image

from tests.adapters.test_training_adapter import add, save_adapter
from tests.support import diffusion_oracle as oracle
from tests.support import full_size, jobs, pipelines
from tests.support.quantized import round_trip
from tests.support.sweeps import sweep
from tests.support.tasks import checked_task
from zlaunch.data.images.catalog import Catalog
from zlaunch.job.plan import Planner
from zlaunch.progress import Progress
from zlaunch.spec import SpecFile
from zlaunch.tasks import task_class

# The linear layers of FLUX.1's blocks, less the first modulation, and those of CLIP's and T5's.
ROUNDED = {
    "transformer": r"(?!transformer_blocks\.0\.norm1)(single_)?transformer_blocks\.",
    "text_encoder": r".*layers\.",
    "text_encoder_2": r"encoder\.block\.",
}
TARGETS = ["to_q", "to_v", "proj_mlp"]


@torch.no_grad()
def rounded(base, scheme, parts):
    pipeline = pipelines.load(base)
    for part in parts:
        for name, layer in getattr(pipeline, part).named_modules():
            if isinstance(layer, torch.nn.Linear) and re.match(ROUNDED[part], name):
                layer.weight.copy_(round_trip(layer.weight, scheme))
    return pipeline


def assert_merges_into_the_stored_weights(job, base, trained):
    expected = oracle.weights(pipelines.load(base))
    for name, layer in trained.transformer.named_modules():
        if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
            expected["transformer"][f"{name}.weight"] += layer.get_delta_weight("default").detach()
    torch.testing.assert_close(oracle.weights(pipelines.load(job.output / "merged")), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("fp8", "launch.processes=2 train.gradient_checkpointing=true"),
        sweep("nf4", "launch.processes=1 data.cache=false"),
        sweep("fp8", "launch.processes=1"),
        sweep("nf4", "launch.processes=3"),
        sweep("int8", "launch.processes=3 data.cache=false"),
        sweep("int8", "launch.processes=1 zero.offload=all"),
        sweep("nf4", "zero.stage=2 zero.resident=auto model.quantize_encoders=false"),
    ],
)
def test_a_lora_equals_the_plain_loop_and_merges_into_the_stored_weights(tmp_path, pipeline_of, scheme, settings):
    base = pipeline_of("flux")
    rows = pipelines.save_images(tmp_path / "data", [(16, 16), (32, 8), (16, 16), (16, 16), (8, 32)])
    train = {"steps": 3, "batch_size": 5, "learning_rate": 1.0}
    keys = {"lora": {"rank": 3, "targets": TARGETS}, "eval": {"prompts": ["a hen"], "inference_steps": 2}}
    spec = pipelines.write_spec(tmp_path, base, tmp_path / "data", train=train, export={"merge": True}, **keys)
    job = jobs.forked(spec, f"model.quantize={scheme}", *settings.split())

    pipeline = rounded(base, scheme, ["transformer"] if "quantize_encoders" in settings else ROUNDED)
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(r=3, lora_alpha=3, target_modules=TARGETS), pipeline.transformer)
    loop = oracle.Loop(pipeline, oracle.flux_loss, rows).train([range(5)] * 3, {"transformer": 1.0})
    assert job.column("loss") == pytest.approx(loop.losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(loop.norms, rel=1e-4)
    assert oracle.difference(Image.open(job.output / "samples/step-3/0.png"), oracle.drawn(pipeline, "a hen")) <= 1
    assert_merges_into_the_stored_weights(job, base, pipeline)


@pytest.mark.sweep
def test_a_lokr_with_class_images_and_a_training_adapter_resumes_on_other_ranks(tmp_path, pipeline_of):
    base, file = pipeline_of("flux"), tmp_path / "adapter/turbo.safetensors"
    pipeline = rounded(base, "nf4", ROUNDED)
    updates = save_adapter(file, pipeline.transformer)
    rows = pipelines.save_images(tmp_path / "data", [(16, 16)] * 2)
    keys = {"prior": {"prompt": "a dog", "count": 2, "weight": 0.5}}
    lora = {"method": "lokr", "rank": 2, "factor": 2, "targets": TARGETS}
    sections = {"lora": lora, "eval": {"prompts": ["a hen"], "inference_steps": 2}, "export": {"merge": True}}
    spec = pipelines.write_spec(tmp_path, base, tmp_path / "data", 3, keys, {"batch_size": 2}, **sections)
    settings = ["model.quantize=nf4", f"model.training_adapter={file}"]
    jobs.forked(spec, *settings, "train.steps=1")
    job = jobs.forked(spec, *settings, "train.steps=3", "launch.processes=1")

    rows += [(oracle.drawn(pipeline, "a dog", seed=2**31 + number), "a dog") for number in range(2)]
    add(updates, 1)
    torch.manual_seed(0)
    config = peft.LoKrConfig(r=2, alpha=2, decompose_factor=2, init_weights="lycoris", target_modules=TARGETS)
    peft.inject_adapter_in_model(config, pipeline.transformer)
    loop = oracle.Loop(pipeline, oracle.flux_loss, rows, weights={2: 0.5, 3: 0.5})
    loop.train([range(4)] * 3, {"transformer": 0.1})
    add(updates, -1)
    assert job.summary["resumed_from"] == 1
    assert job.column("loss") == pytest.approx(loop.losses, rel=1e-4)
    assert job.column("grad_norm") == pytest.approx(loop.norms, rel=1e-3)
    assert oracle.difference(Image.open(job.output / "samples/step-3/0.png"), oracle.drawn(pipeline, "a hen")) <= 1
    assert_merges_into_the_stored_weights(job, base, pipeline)

    again = [f"lora.init={job.output / 'model'}", "data.prior=null", f"output={tmp_path / 'again'}", "train.steps=1"]
    continued = jobs.forked(spec, "model.quantize=nf4", "launch.processes=1", *again)
    assert continued.column("loss") == pytest.approx([loop.mean_loss(1, [0, 1]).item()], rel=1e-4)


def test_a_rounded_model_shares_no_embeddings_or_class_images_with_the_plain_one(tmp_path, pipeline_of, images):
    keys = {"prior": {"prompt": "a dog", "count": 1}}
    path = pipelines.write_spec(tmp_path, pipeline_of("sd"), images, 1, keys, lora={})

    def prepared(*overrides):
        spec = SpecFile(path, overrides).spec
        inputs = task_class(spec).prepare(spec, Progress())
        *_, class_image = Catalog(inputs["train"]).column("path")
        return inputs["identities"]["vae"], inputs["identities"]["text_encoder"], class_image

    fp8 = "model.quantize=fp8"
    cases = [(), [fp8], ["model.quantize=int8"], [fp8, "model.quantize_encoders=false"]]
    latents, embeddings, class_images = zip(*(prepared(*case) for case in cases), strict=True)
    assert (len(set(latents)), len(set(embeddings)), len(set(class_images))) == (1, 3, 4)
    assert embeddings[0] == embeddings[3]


def test_a_model_that_only_guides_samples_is_quantized_too_or_else_not_loaded(tmp_path, pipeline_of, images):
    spec = pipelines.write_spec(tmp_path, pipeline_of("ideogram4"), images, lora={}, model_keys={"quantize": "fp8"})

    assert checked_task(spec, "eval.prompts=fox")[0].components["unconditional_transformer"].quantized
    assert "unconditional_transformer" not in checked_task(spec)[0].components


@pytest.mark.sweep
@pytest.mark.parametrize("family", pipelines.WITH_LORA)
def test_every_family_trains_and_samples_when_it_is_quantized(tmp_path, pipeline_of, images, family):
    sampling = {"prompts": ["a hen"], "inference_steps": 1}
    spec = pipelines.write_spec(tmp_path, pipeline_of(family), images, 1, lora={"rank": 2}, eval=sampling)
    forecast = Planner(spec, ["model.quantize=int8"]).forecast()
    plain = jobs.forked(spec, f"output={tmp_path / 'plain'}", "eval.prompts=null")
    job = jobs.forked(spec, "model.quantize=int8", "launch.processes=2", "train.gradient_checkpointing=true")

    assert not forecast.task.activations.guessed
    assert [name for name, part in forecast.task.components.items() if not part.quantized] == ["vae"]
    assert plain.column("loss") != job.column("loss") == pytest.approx(plain.column("loss"), rel=0.02)


@pytest.mark.sweep
def test_a_plan_offers_the_change_that_costs_the_least(tmp_path):
    base = full_size.save_pipeline(tmp_path / "base", "flux")
    pipelines.save_images(tmp_path / "data", [(1024, 1024)])
    spec = tmp_path / "spec.yaml"
    spec.write_text(f"{{task: diffusion, model: {base}, data: {tmp_path / 'data'}, output: run, lora: {{rank: 16}}}}")

    def remedies(gpus, *overrides):
        forecast = Planner(spec, ["data.resolution=[512,1024]", "train.batch_size=1", *overrides], gpus).forecast()
        return [remedy.overrides for remedy in forecast.remedies]

    assert ["model.quantize=fp8"] in remedies("1x24GB")
    large_samples = "model.quantize=fp8", "eval.prompts=fox", "eval.size=2048x2048"
    assert ["eval.size=1536x1536"] in remedies("1x24GB", *large_samples)
    assert ["data.cache=true"] in remedies("1x21GB", "model.quantize=fp8", "data.cache=false")
    overrides = ["data.resolution=[512,1024]", "train.batch_size=1", "model.quantize=nf4"]
    assert Planner(spec, overrides, "1x12GB").forecast().memory.fits  # by the keys for long rows
    without_those = "model.quantize=nf4", "train.tiled_mlp=false", "zero.offload_activations=false"
    assert remedies("1x12GB", *without_those) == [["zero.offload_activations=auto"]]  # It keeps the result.
