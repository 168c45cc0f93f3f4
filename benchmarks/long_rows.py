"""How long a row can be: python -m benchmarks.long_rows [plan] [activations]

`plan` needs no GPU and no weights. It is what `zlaunch plan` says of Llama 3.1 8B, with every setting at its default.
`activations` needs 4 GPUs, which may be simulated. It measures one long row as `zlaunch doctor --full` does.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import yaml

from tests.support import full_size, tiny
from zlaunch.cache import caching_in
from zlaunch.doctor.jobs import Shape, exact_job, long_row_jobs, usual_job
from zlaunch.doctor.long_rows import long_row
from zlaunch.doctor.training import train
from zlaunch.job.plan import Planner
from zlaunch.plan.hardware import Machine
from zlaunch.ui.plan import long_rows_in_words

K = 1024
OFF = ["zero.sequence_parallel=1", "zero.offload_activations=false", "train.tiled_mlp=false"]
JOBS = [
    ("8x80GB", 128 * K, OFF),
    *(("8x80GB", length * K, []) for length in (64, 128, 256, 512, 1024, 2048)),
    *(("1x80GB", length * K, ["lora.rank=16"]) for length in (128, 256)),
]
RANKS = 4
MINIATURE = Shape(128, 448, 32, 32, 8, 4008, 4096, head_width=4)  # Llama 3.1 8B, at a 32nd of its width


def write_spec(scratch: Path, model: Path, length: int) -> Path:
    rows = [{"text": letter * (length - 2)} for letter in "abcdefgh"]  # A letter is a token, beside BOS and EOS.
    values = {
        "task": "sft",
        "model": {"path": str(model), "overrides": {"max_position_embeddings": length}},
        "data": str(tiny.save_rows(scratch / f"{length}.jsonl", rows)),
        "output": str(scratch / "run"),
    }
    (spec := scratch / "spec.yaml").write_text(yaml.safe_dump(values))
    return spec


def plans(scratch: Path) -> None:
    model = full_size.save_model(scratch / "model", "llama", **full_size.LLAMA_31_8B)
    print("| GPUs | Tokens | Settings | What `auto` turns on | Each GPU | RAM | Fits | Seconds to plan |")
    print("|---|--:|---|---|--:|--:|---|--:|")
    for gpus, length, overrides in JOBS:
        spec = write_spec(scratch, model, length)
        started = time.perf_counter()
        forecast = Planner(spec, overrides, gpus).forecast()
        assert forecast.task.examples.sizes.max() == length
        assert not forecast.task.activations.guessed
        cells = [
            gpus,
            f"{length // K}k",
            " ".join(overrides),
            long_rows_in_words(forecast.plan.spec),
            f"{forecast.memory.peak / 1e9:.1f} GB",
            f"{forecast.memory.host_peak / 1e9:.0f} GB",
            "yes" if forecast.memory.fits else "no",
            f"{time.perf_counter() - started:.0f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


def activations(scratch: Path) -> None:
    machine = Machine.detect()
    if machine.gpus < RANKS:
        raise SystemExit(f"`activations` needs {RANKS} GPUs. tests/simulated_gpu/README.md says how to simulate them.")
    lora = replace(usual_job(exact_job(scratch, machine, RANKS), machine), shape=MINIATURE, resident="auto")
    jobs = long_row_jobs(lora, MINIATURE.length)
    for job in jobs:
        train(replace(job, steps=2))
    print(*long_row(*jobs).figures, sep="\n")


if __name__ == "__main__":
    parts = {"plan": plans, "activations": activations}
    if set(sys.argv[1:]) - parts.keys():
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as temporary, caching_in(Path(temporary, "cache")):
        for name in sys.argv[1:] or parts:
            parts[name](Path(temporary))
