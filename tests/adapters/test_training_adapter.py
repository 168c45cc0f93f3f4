"""`model.training_adapter` is in the loss, and in no sample or result."""

import shutil

import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.commands.test_push import point_at
from tests.support import diffusion_oracle as oracle
from tests.support import jobs, pipelines
from tests.support.hub import READER, Repository, serving
from tests.support.sweeps import sweep
from tests.support.tasks import checked_task
from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.export import export
from zlaunch.tensors.reader import shapes_only

KEY = "model.training_adapter"
# A layer that also trains, one that does not, and one outside the blocks.
FLUX_LAYERS = ("transformer_blocks.0.attn.to_q", "single_transformer_blocks.1.proj_mlp", "x_embedder")
Z_LAYERS = ("layers.0.attention.to_out.0", "layers.1.feed_forward.w2", "layers.0.adaLN_modulation.0")


def save_adapter(file, denoiser, layers=FLUX_LAYERS, prefix="transformer", spelt=str, seed=0):
    """With ai-toolkit's keys, which have no alpha. Returns what it adds to each weight."""
    torch.manual_seed(seed)
    tensors, updates = {}, {}
    for name in layers:
        weight = denoiser.get_submodule(name).weight
        down, up = torch.randn(3, weight.shape[1]).half(), torch.randn(len(weight), 3).half() / 8
        tensors |= {f"{prefix}.{spelt(name)}.lora_A.weight": down, f"{prefix}.{spelt(name)}.lora_B.weight": up}
        updates[weight] = up.float() @ down.float()
    file.parent.mkdir(exist_ok=True)
    save_file(tensors, file)
    return updates


def assert_holds(task, layers, updates):
    component = task.components["transformer"]
    for name, update in zip(layers, updates.values(), strict=True):
        down, up = (component.read(f"{name}.training_adapter_{half}") for half in ("down", "up"))
        torch.testing.assert_close(up @ down, update)


def add(updates, sign):
    for weight, update in updates.items():
        weight.data += sign * update


@pytest.mark.parametrize(
    ("is_lora", "settings"),
    [
        (True, ["launch.processes=3"]),
        sweep(True, ["launch.processes=1", "train.gradient_checkpointing=true"]),
        sweep(False, ["launch.processes=3", "train.gradient_checkpointing=true"]),
        sweep(False, ["zero.offload=all"]),
    ],
)
def test_it_equals_a_plain_loop_on_the_merged_base(tmp_path, pipeline_of, is_lora, settings):
    base, file = pipeline_of("flux"), tmp_path / "adapter/pytorch_lora_weights.safetensors"
    pipeline = pipelines.load(base)
    updates = save_adapter(file, pipeline.transformer)
    rows = pipelines.save_images(tmp_path / "data", [(16, 16)] * 5)
    held_out = pipelines.save_images(tmp_path / "held", [(16, 16)], seed=20)
    sections = {"lora": {"rank": 2, "targets": ["to_q"]}, "export": {"merge": True}} if is_lora else {}
    sections |= {"checkpoint": {"every": 2}, "eval": {"prompts": ["a hen"], "inference_steps": 2}}
    spec = pipelines.write_spec(tmp_path, base, tmp_path / "data", 2, {"eval": str(tmp_path / "held")}, **sections)
    job = jobs.forked(spec, f"{KEY}={file.parent}", *settings)

    add(updates, 1)
    if is_lora:
        torch.manual_seed(0)
        adapted = peft.get_peft_model(pipeline.transformer, peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_q"]))
    loop = oracle.Loop(pipeline, oracle.flux_loss, rows).train([[0, 1, 2, 3], [4]], {"transformer": 0.1})
    assert job.column("loss") == pytest.approx(loop.losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(loop.norms, rel=1e-4)
    validation = oracle.Loop(pipeline, oracle.flux_loss, held_out).mean_loss(0, [0]).item()
    assert job.metrics[-1]["eval_loss"] == pytest.approx(validation, rel=1e-5)
    sample = Image.open(job.output / "samples/step-2/0.png")
    assert oracle.difference(oracle.drawn(pipeline, "a hen"), sample) > 1

    add(updates, -1)
    if is_lora:
        adapted.merge_and_unload()
    result = pipelines.load(job.output / ("merged" if is_lora else "model"))
    torch.testing.assert_close(oracle.weights(result), oracle.weights(pipeline), atol=1e-5, rtol=0)
    assert oracle.difference(oracle.drawn(pipeline, "a hen"), sample) <= 1
    export(job.output / "checkpoints/step-2", tmp_path / "exported", ExportOptions(merge=is_lora), Progress())
    torch.testing.assert_close(oracle.weights(pipelines.load(tmp_path / "exported")), oracle.weights(result))
    assert not [key for path in job.output.rglob("*.safetensors") for key in load_file(path) if "adapter" in key]

    save_adapter(file, result.transformer, seed=1)
    with pytest.raises(UsageError, match=f"`{KEY}`: the content"):
        jobs.prepared(spec, f"{KEY}={file.parent}", "train.steps=3", *settings)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "scheme"), [("bf16", "fp8"), sweep("fp16", "null"), sweep("bf16", "nf4")])
def test_gpus_train_a_lokr_beside_it_in_16_bits(tmp_path, pipeline_of, images, precision, scheme):
    """Before its first update a LoKr adds nothing, so that step's loss is the plain loop's, up to rounding."""
    base, file = pipeline_of("flux"), tmp_path / "adapter.safetensors"
    pipeline = pipelines.load(base)
    updates = save_adapter(file, pipeline.transformer)
    rows = pipelines.save_images(tmp_path / "data", [(16, 16)] * 4)
    train = {"steps": 3, "precision": precision, "gradient_checkpointing": True}
    sections = {"lora": {"method": "lokr", "rank": 2}, "eval": {"prompts": ["a hen"], "inference_steps": 2}}
    spec = pipelines.write_spec(tmp_path, base, tmp_path / "data", "auto", train=train, **sections)
    job = jobs.forked(spec, "launch.device=cuda", f"{KEY}={file}", f"model.quantize={scheme}")

    without = oracle.Loop(pipeline, oracle.flux_loss, rows).train([[0, 1, 2, 3]], {"transformer": 0}).losses[0]
    add(updates, 1)
    expected = oracle.Loop(pipeline, oracle.flux_loss, rows).train([[0, 1, 2, 3]], {"transformer": 0}).losses[0]
    assert abs(job.column("loss")[0] - expected) < abs(without - expected) / 3
    saved = load_file(job.output / "model/pytorch_lora_weights.safetensors")
    assert all(value.any() for key, value in saved.items() if "to_v" in key)


def test_krea_2_takes_ai_toolkits_from_the_hub(tmp_path, pipeline_of, images, monkeypatch):
    """Its keys are the original ones. A plan downloads nothing."""
    base, file = pipeline_of("krea2"), tmp_path / "v1.safetensors"
    names = {"transformer_blocks.0.attn.to_gate": "blocks.0.attn.gate", "transformer_blocks.1.ff.up": "blocks.1.mlp.up"}
    updates = save_adapter(file, pipelines.load(base).transformer, names, "diffusion_model", names.get)
    spec = pipelines.write_spec(tmp_path, base, images, lora={})
    with serving() as hub:
        point_at(hub.address, tmp_path / "home", monkeypatch.setattr)
        monkeypatch.setenv("HF_TOKEN", READER)
        hub.repositories["our/adapter"] = Repository(False, {file.name: file.read_bytes(), "README.md": b""})
        with shapes_only():
            assert "is not downloaded" in checked_task(spec, f"{KEY}=our/adapter")[1]
        for place in ("our/adapter", "our/adapter/v1.safetensors"):
            assert_holds(checked_task(spec, f"{KEY}={place}")[0], names, updates)
        with shapes_only():
            assert_holds(checked_task(spec, f"{KEY}=our/adapter")[0], names, updates)
        for place in ("our/adapter/v2.safetensors", "our/other"):
            with pytest.raises(UsageError, match=place.rpartition("/")[2]) as refused:
                checked_task(spec, f"{KEY}={place}")
            assert refused.value.key == KEY


def test_z_image_turbo_asks_for_one_and_takes_ai_toolkits(tmp_path, pipeline_of, images):
    base = shutil.copytree(pipeline_of("z_image"), tmp_path / "Z-Image-Turbo")
    denoiser = pipelines.load(base).transformer
    updates = save_adapter(tmp_path / "adapters/v1.safetensors", denoiser, Z_LAYERS, "diffusion_model")
    spec = pipelines.write_spec(tmp_path, base, images, lora={})

    assert "By its name, this base is step-distilled" in checked_task(spec)[1]
    task, out = checked_task(spec, f"{KEY}={tmp_path / 'adapters'}")
    assert "step-distilled" not in out
    assert_holds(task, Z_LAYERS, updates)
    by_part = f"model.parts={{transformer: {base / 'transformer'}}}"
    assert "step-distilled" in checked_task(spec, f"model.path={pipeline_of('z_image')}", by_part)[1]
    assert "step-distilled" not in checked_task(spec, f"model.path={pipeline_of('z_image')}")[1]

    save_adapter(tmp_path / "adapters/v2.safetensors", pipelines.flux().transformer)
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "adapters/v1.safetensors").read_bytes()[:-9])
    for place, refusal in {
        "adapters": "has several files",
        "adapters/v2.safetensors": "does not fit this pipeline",
        "cut.safetensors": "cut.safetensors",
        "gone.safetensors": "there is no",
    }.items():
        with pytest.raises(UsageError, match=refusal) as refused:
            checked_task(spec, f"{KEY}={tmp_path / place}")
        assert refused.value.key == KEY
