"""What `zlaunch plan` says of large diffusion models on common cards: python -m benchmarks.diffusion_fits [MODEL ...]

It needs no GPU and no weights: the models are their configs. Each job trains at 1024 pixels, and draws samples.
An edit has one reference of that size.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml
from transformers import Qwen3Config

from tests.support import full_size, pipelines
from zlaunch.job.plan import Planner

MODELS = {"FLUX.1-dev": "flux", "Qwen-Image": "qwen_image", "FLUX.2 klein 9B": "flux2", "FLUX.2-dev": "flux2_dev"}
EDITS = {"FLUX.1 Kontext": "kontext", "Qwen-Image-Edit-2511": "qwen_2511"}
KLEIN_9B = {"num_layers": 8, "num_single_layers": 24, "num_attention_heads": 32, "joint_attention_dim": 12288}
LORA, FP8, NF4 = "lora.rank=16", "model.quantize=fp8", "model.quantize=nf4"
JOBS = [
    *(("FLUX.1-dev", "1x24GB", [LORA, *more]) for more in ([], [FP8], [NF4])),
    *(("Qwen-Image", "1x24GB", [LORA, *more]) for more in ([FP8], [NF4], ["zero.offload=all"])),
    *(("FLUX.2 klein 9B", "1x24GB", [LORA, *more]) for more in ([], [FP8], [NF4])),
    *(("FLUX.2-dev", "8x80GB", more) for more in ([], ["train.optimizer=adamw_8bit"], ["zero.offload=optimizer"])),
    *(("FLUX.1 Kontext", "1x24GB", [LORA, more]) for more in (FP8, NF4)),
    *(("Qwen-Image-Edit-2511", "1x24GB", [LORA, more]) for more in (NF4, "zero.offload=all")),
    ("Qwen-Image-Edit-2511", "8x80GB", []),
]


def save_configs(folder: Path, name: str) -> Path:
    full_size.save_pipeline(folder, (MODELS | EDITS)[name])
    if name == "FLUX.2 klein 9B":  # That was the 4B.
        config = folder / "transformer/config.json"
        config.write_text(json.dumps(json.loads(config.read_bytes()) | KLEIN_9B))
        Qwen3Config(**full_size.QWEN3_8B).save_pretrained(folder / "text_encoder")
    return folder


def row(scratch: Path, name: str, gpus: str, overrides: list[str]) -> list[str]:
    model = scratch / name
    values: dict[str, Any] = {
        "task": "diffusion",
        "model": str(model if model.exists() else save_configs(model, name)),
        "data": {"path": str(scratch / "images"), "resolution": 1024},
        "output": str(scratch / "run"),
        "train": {"batch_size": int(gpus.partition("x")[0]), "steps": 1000},
        "eval": {"prompts": ["a fox"]},
    }
    if name in EDITS:
        values["data"]["control"] = str(scratch / "before")
        values["eval"]["prompts"] = [{"prompt": "a fox", "image": str(scratch / "before/00.png")}]
    (spec := scratch / "spec.yaml").write_text(yaml.safe_dump(values))
    forecast = Planner(spec, overrides, gpus).forecast()
    assert not forecast.task.activations.guessed
    denoiser, *others = (facts.parameters / 1e9 for facts in forecast.components)
    remedies = "; ".join(" ".join(remedy.overrides) for remedy in forecast.remedies)
    return [
        f"{name} ({denoiser:.1f}B + {sum(others):.1f}B)",
        gpus,
        " ".join(overrides) or "full fine-tune",
        f"{forecast.least_memory.peak / 1e9:.1f} GB",
        f"{forecast.memory.host_peak / 1e9:.0f} GB",
        "yes" if forecast.memory.fits else f"no: {remedies}",
    ]


if __name__ == "__main__":
    print("| Model (denoiser + encoders) | GPUs | Settings | Least memory | RAM | Fits |")
    print("|---|---|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        pipelines.save_images(Path(scratch, "images"), [(1024, 1024)] * 8)
        pipelines.save_images(Path(scratch, "before"), [(1024, 1024)] * 8, seed=8)
        for job in JOBS:
            if job[0] in (sys.argv[1:] or MODELS | EDITS):
                print("|", " | ".join(row(Path(scratch), *job)), "|", flush=True)
