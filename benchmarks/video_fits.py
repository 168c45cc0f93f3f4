"""What `zlaunch plan` says of Wan 2.2 A14B: python -m benchmarks.video_fits [GPUS ...]

It needs no GPU and no weights: the models are their configs. Each job trains on 81 frames of 480p, or of 720p, with
as many clips a step as GPUs, and draws a sample of 480p.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

from tests.support import clips, full_size
from zlaunch.job.plan import Planner
from zlaunch.ui.plan import long_rows_in_words

FRAMES, WIDTH, HEIGHT = 81, 832, 480
LORA, FP8, NF4 = "lora.rank=16", "model.quantize=fp8", "model.quantize=nf4"
ONE = "train.components=transformer_2"
ADAM_8BIT, OPTIMIZER_OFFLOADED = "train.optimizer=adamw_8bit", "zero.offload=optimizer"
HD = "data.resolution=960"
JOBS = [
    *(("2x48GB", [LORA, *more]) for more in ([], [FP8], [NF4], ["zero.offload=all"], [FP8, HD])),
    *(("8x80GB", more) for more in ([], [ADAM_8BIT], [ONE], [OPTIMIZER_OFFLOADED], [ADAM_8BIT, HD])),
]


def write_spec(scratch: Path, width: int = WIDTH, height: int = HEIGHT) -> Path:
    for number in range(8):
        clip = clips.write_clip(
            scratch / f"clips/{number}.mp4", [np.full((height, width, 3), number, "uint8")] * FRAMES
        )
        clip.with_suffix(".txt").write_text("a red fox runs through the snow")
    values = {
        "task": "diffusion",
        "model": str(full_size.save_pipeline(scratch / "model", "wan22")),
        "data": {"path": str(scratch / "clips"), "frames": FRAMES},
        "output": str(scratch / "run"),
        "train": {"steps": 1000},
        "eval": {"prompts": ["a fox"], "size": f"{WIDTH}x{HEIGHT}", "frames": FRAMES},
    }
    (spec := scratch / "spec.yaml").write_text(yaml.safe_dump(values))
    return spec


def row(spec: Path, gpus: str, overrides: list[str]) -> list[str]:
    started = time.perf_counter()
    forecast = Planner(spec, [f"train.batch_size={gpus.partition('x')[0]}", *overrides], gpus).forecast()
    assert not forecast.task.activations.guessed
    remedies = "; ".join(" ".join(remedy.overrides) for remedy in forecast.remedies)
    return [
        gpus,
        " ".join(overrides) or "full fine-tune",
        forecast.task.load_in_words(int(forecast.task.examples.sizes.max())),
        long_rows_in_words(forecast.plan.spec),
        f"{forecast.memory.peak / 1e9:.1f} GB",
        f"{forecast.least_memory.peak / 1e9:.1f} GB",
        f"{forecast.memory.host_peak / 1e9:.0f} GB",
        "yes" if forecast.memory.fits else f"no: {remedies}",
        f"{time.perf_counter() - started:.0f}",
    ]


if __name__ == "__main__":
    print("| GPUs | Settings | Clip | What `auto` turns on | Each GPU | Least memory | RAM | Fits | Seconds to plan |")
    print("|---|---|---|---|--:|--:|--:|---|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        spec = write_spec(Path(scratch), 1280, 720)
        for job in JOBS:
            if not sys.argv[1:] or job[0] in sys.argv[1:]:
                print("|", " | ".join(row(spec, *job)), "|", flush=True)
