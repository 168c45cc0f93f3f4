"""`model.training_adapter` is in the loss, and in no sample or result."""

import shutil

import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.support import diffusion_oracle as oracle
from tests.support import jobs, pipelines
from tests.support.sweeps import sweep
from tests.support.tasks import checked_task
from zlaunch.errors import UsageError

KEY = "model.training_adapter"
# A layer that also trains, one that does not, and one outside the blocks.
FLUX_LAYERS = ("transformer_blocks.0.attn.to_q", "single_transformer_blocks.1.proj_mlp", "x_embedder")
Z_LAYERS = ("layers.0.attention.to_out.0", "layers.1.feed_forward.w2", "layers.0.adaLN_modulation.0")


def save_adapter(file, denoiser, layers=FLUX_LAYERS, prefix="transformer", seed=0):
    """With ai-toolkit's keys, which have no alpha. Returns what it adds to each weight."""
    torch.manual_seed(seed)
    tensors, updates = {}, {}
    for name in layers:
        weight = denoiser.get_submodule(name).weight
        down, up = torch.randn(3, weight.shape[1]).half(), torch.randn(len(weight), 3).half() / 8
        tensors |= {f"{prefix}.{name}.lora_A.weight": down, f"{prefix}.{name}.lora_B.weight": up}
        updates[weight] = up.float() @ down.float()
    file.parent.mkdir(exist_ok=True)
    save_file(tensors, file)
    return updates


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
    sections |= {"eval": {"prompts": ["a hen"], "negative": "red", "inference_steps": 2}}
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
    assert "drawn without their negative prompts: this model's guidance is distilled" in " ".join(job.out.split())
    assert "negative" not in jobs.json_lines(job.output / "samples/step-2.jsonl")[0]

    save_adapter(file, result.transformer, seed=1)
    with pytest.raises(UsageError, match=f"`{KEY}`: the content"):
        jobs.prepared(spec, f"{KEY}={file.parent}", "train.steps=3", *settings)


def test_z_image_turbo_asks_for_one_and_takes_ai_toolkits(tmp_path, pipeline_of, images):
    base = shutil.copytree(pipeline_of("z_image"), tmp_path / "Z-Image-Turbo")
    denoiser = pipelines.load(base).transformer
    updates = save_adapter(tmp_path / "adapters/v1.safetensors", denoiser, Z_LAYERS, "diffusion_model")
    spec = pipelines.write_spec(tmp_path, base, images, lora={})

    assert "By its name, this base is step-distilled" in checked_task(spec)[1]
    task, out = checked_task(spec, f"{KEY}={tmp_path / 'adapters'}")
    assert "step-distilled" not in out
    component = task.components["transformer"]
    for name, update in zip(Z_LAYERS, updates.values(), strict=True):
        down, up = (component.read(f"{name}.training_adapter_{half}") for half in ("down", "up"))
        torch.testing.assert_close(up @ down, update)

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
