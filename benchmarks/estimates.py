"""`zlaunch plan`'s estimate of a rank's peak memory, beside the measured one: python -m benchmarks.estimates [JOB ...]

Each job takes 2 steps on 2 CPU ranks, with random weights. With --keep FOLDER, the models and the finished runs stay
there, so that a change to the estimate can be checked without training again.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from tests.support import jobs, pipelines, tiny

SIDE = 256
LLAMA = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "vocab_size": 32000}
HEADS = {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
DEEP = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 24, "vocab_size": 8000}


def vae() -> Any:
    return diffusers.AutoencoderKL(
        block_out_channels=(32, 32, 64, 64), norm_num_groups=16, shift_factor=0.0,
        down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4,
    )  # fmt: skip


def sd(folder: Path) -> None:
    unet = diffusers.UNet2DConditionModel(SIDE // 8, block_out_channels=(128, 256, 512, 512), cross_attention_dim=10)
    parts = pipelines.sd().components | {"unet": unet, "vae": vae()}
    diffusers.StableDiffusionPipeline(**parts, requires_safety_checker=False).save_pretrained(folder)


def flux(folder: Path) -> None:
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=4, num_single_layers=8, attention_head_dim=64, num_attention_heads=10,
        joint_attention_dim=13, pooled_projection_dim=10, axes_dims_rope=(16, 24, 24), guidance_embeds=True,
    )  # fmt: skip
    diffusers.FluxPipeline(**pipelines.flux().components | {"transformer": transformer, "vae": vae()}).save_pretrained(
        folder
    )


def sd3(folder: Path) -> None:
    transformer = diffusers.SD3Transformer2DModel(
        in_channels=4, out_channels=4, num_layers=10, attention_head_dim=64, num_attention_heads=8, sample_size=32,
        joint_attention_dim=27, caption_projection_dim=512, pooled_projection_dim=14, pos_embed_max_size=32,
    )  # fmt: skip
    parts = pipelines.sd3().components | {"transformer": transformer, "vae": vae()}
    diffusers.StableDiffusion3Pipeline(**parts).save_pretrained(folder)


MODELS: dict[str, Callable[[Path], Any]] = {
    "tiny": tiny.save_model,
    "llama": partial(tiny.save_model, **LLAMA | HEADS, initializer_range=0.02),
    "qwen3": partial(tiny.save_model, architecture="qwen3", **DEEP | HEADS),
    "gemma2": partial(tiny.save_model, architecture="gemma2", **DEEP | HEADS | {"num_hidden_layers": 12}),
    "tiny-sd": partial(pipelines.save, family="sd"),
    "sd": sd,
    "flux": flux,
    "sd3": sd3,
}
LORA = "lora.rank=16"
CHECKPOINTED = "train.gradient_checkpointing=true"
# By name: the model, the data, and the overrides.
JOBS = {
    "start-up-llm": ("tiny", "short", LORA),
    "start-up-diffusion": ("tiny-sd", "images", LORA, "data.resolution=16"),
    "llama-full": ("llama", "rows", "train.batch_size=2"),
    "llama-lora": ("llama", "rows", LORA, "zero.resident=true"),
    "llama-lora-checkpointed": ("llama", "rows", LORA, CHECKPOINTED),
    "sd-lora": ("sd", "images", LORA, "train.batch_size=12", "zero.resident=true"),
    "sd-full-checkpointed": ("sd", "images", CHECKPOINTED, "train.ema=0.9"),
    "flux-lora": ("flux", "images", LORA, "data.max_length=128"),
    "qwen3-dpo-lora": ("qwen3", "pairs", "task=dpo", LORA, "zero.resident=true"),
    "gemma2-full-stage-2": ("gemma2", "rows", "zero.stage=2", "zero.resident=auto", "train.packing=false"),
    "sd3-full-stage-1": ("sd3", "images", "zero.stage=1", "zero.resident=auto", "data.max_length=64", CHECKPOINTED),
    "llama-qlora": ("llama", "rows", LORA, "model.quantize=nf4", "train.batch_size=2"),
}


def save_data(folder: Path) -> None:
    """The tokenizer has a token for each byte."""
    prompt = "red fox " * 16
    answer = "the hen " * 48
    tiny.save_rows(folder / "short.jsonl", tiny.rows(8))
    tiny.save_rows(folder / "rows.jsonl", [{"prompt": prompt, "completion": answer}] * 8)
    tiny.save_rows(folder / "pairs.jsonl", [{"prompt": prompt, "chosen": answer[:128], "rejected": answer[:64]}] * 8)
    pipelines.save_images(folder / "images", [(SIDE, SIDE)] * 12)


def figures(folder: Path, name: str) -> tuple[dict[str, Any], int]:
    """The plan, and the measured peak."""
    model, data, *overrides = JOBS[name]
    if not (folder / model).exists():
        torch.manual_seed(0)
        MODELS[model](folder / model)
    train = {"steps": 2, "optimizer": "adamw", "learning_rate": 1e-5, "gradient_checkpointing": False}
    keys: dict[str, Any] = {"train": train, "zero": {"deepspeed": {}}}
    if data == "images":
        keys |= {"task": "diffusion", "data_keys": {"resolution": SIDE}}
    spec = jobs.write_spec(folder / name, folder / model, next(folder.glob(f"{data}*")), **keys)
    job = jobs.Job(spec.parent / "run")
    if not (job.output / "model").exists() and (job := jobs.command(spec, *overrides)).status:
        raise SystemExit(job.err)
    if (planned := jobs.zlaunch("plan", spec, *overrides, "--json")).returncode:
        raise SystemExit(planned.stderr)
    return json.loads(planned.stdout), job.summary["peak_memory_bytes"]


def main(folder: Path, names: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    folder.mkdir(parents=True, exist_ok=True)
    save_data(folder)
    start_up = {kind: figures(folder, f"start-up-{kind}") for kind in ("llm", "diffusion")}
    print("| Job | Parameters | Estimate | Measured | Error | Error above start-up |\n|---|--:|--:|--:|--:|--:|")
    for name in names:
        plan, measured = figures(folder, name)
        least, at_start = start_up["diffusion" if JOBS[name][1] == "images" else "llm"]
        estimate = plan["peak_memory_bytes"]
        above = (estimate - least["peak_memory_bytes"]) / (measured - at_start)
        print(
            f"| {name} | {plan['parameters'] / 1e6:.0f}M | {estimate / 1e9:.2f} GB | {measured / 1e9:.2f} GB "
            f"| {estimate / measured - 1:+.0%} | {above - 1:+.0%} |",
            flush=True,
        )
    for kind, (plan, measured) in start_up.items():
        print(f"Start-up, {kind}: {plan['peak_memory_bytes'] / 1e9:.2f} GB estimated, {measured / 1e9:.2f} GB measured")


if __name__ == "__main__":
    usual = [name for name in JOBS if not name.startswith("start-up")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="JOB", help=", ".join(usual))
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main((arguments.keep or Path(scratch)).resolve(), arguments.names or usual)
