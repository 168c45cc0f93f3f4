"""Runs one contender on one spec, and measures it."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from zlaunch.launch.ranks import rank_environment

WARM_UP_STEPS = 2
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Contender:
    name: str
    module: str | None = None  # None for zlaunch
    overrides: tuple[str, ...] = ()
    is_tuned: bool = False  # whether it gets the allocator settings of zlaunch's ranks


def measure(contender: Contender, spec: dict[str, Any], folder: Path) -> dict[str, float]:
    shutil.rmtree(folder, ignore_errors=True)
    (output := folder / "output").mkdir(parents=True)
    (spec_file := folder / "spec.yaml").write_text(yaml.safe_dump(spec | {"output": str(output)}))
    ranks = spec["launch"]["processes"]
    device = spec["launch"]["device"]
    command = ["zlaunch", "train", str(spec_file), *contender.overrides]
    if contender.module:
        command = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        command += ["-m", f"{__package__}.{contender.module}", str(spec_file)]
    tuned = rank_environment(device, ranks)
    variables = tuned if contender.is_tuned else os.environ | {"OMP_NUM_THREADS": tuned["OMP_NUM_THREADS"]}
    variables |= {"PYTHONPATH": f"{HERE / 'probe'}:{HERE.parents[1]}", "BENCHMARK_MARKS": str(folder)}

    with (folder / "log").open("w") as log:
        started = time.monotonic()
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=log, stderr=log, env=variables)
        _, status, usage = os.wait4(process.pid, 0)  # its peak is that of the largest process under it
        seconds = time.monotonic() - started
    if status:
        raise SystemExit(f"{contender.name} failed:\n{(folder / 'log').read_text()[-4000:]}")

    losses = [line["loss"] for line in _lines(output / "metrics.jsonl")]
    marks = [_lines(folder / f"{rank}.jsonl") for rank in range(ranks)]
    calls_a_step = len(marks[0]) // len(losses)
    steady = len(losses) - WARM_UP_STEPS
    first, last = marks[0][WARM_UP_STEPS * calls_a_step - 1], marks[0][-1]
    return {
        "whole (s)": seconds,
        "steady step (s)": (last["time"] - first["time"]) / steady,
        "collectives": (last["collectives"] - first["collectives"]) / steady,
        "sent (MB)": (last["bytes"] - first["bytes"]) / steady / 1e6,
        "peak (GB)": (max(rank_marks[-1]["gpu"] for rank_marks in marks) or usage.ru_maxrss * 1024) / 1e9,
        "mean loss": sum(losses) / len(losses),
    }


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]
