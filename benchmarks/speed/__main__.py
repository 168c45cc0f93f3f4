"""zlaunch, its peer and the unpartitioned floor, in turn on the same work: python -m benchmarks.speed DATA.jsonl

All run in bf16 with no gradient checkpointing. zlaunch and the floor run under zlaunch's allocator settings. TRL takes
two micro-batches a step where zlaunch takes one; `--peer-rows 4` gives it one. Caches are cold in the first repeat.
The benchmark fails unless the mean losses agree within 3%.

A steady step is the mean time between updates, from the third on. Bytes are the whole tensors in rank 0's collectives.
Peak memory is the largest process's RSS, or on GPUs the worst rank's reserved memory.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.contenders import Contender, measure

ZLAUNCH = Contender("zlaunch")
TRL = Contender("TRL", "trl_peer")
STRICT = Contender("zlaunch, resident: false", overrides=("zero.resident=false",))
FLOOR = Contender("floor", "floor", is_tuned=True)
# The peer comes first.
CONTENDERS = {
    "lora": [TRL, ZLAUNCH, STRICT, FLOOR],
    "full": [TRL, ZLAUNCH, FLOOR],
    "diffusion": [Contender("diffusers loop", "diffusers_peer"), ZLAUNCH],
}
SIDE = 256


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="JSONL of prompt and completion, as message lists")
    parser.add_argument("--workloads", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--steps", type=int, default=12, help="each of 4 rows, or 2 images, for each rank")
    parser.add_argument("--peer-rows", type=int, choices=[1, 2, 4], default=2, help="that TRL takes at once")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--checkpointing", action="store_true")
    given = parser.parse_args()
    if not given.data and given.workloads != ["diffusion"]:
        parser.error("lora and full need data")
    if given.steps < 3:
        parser.error("a steady step needs --steps 3 or more")
    return given


def spec_of(workload: str, given: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    batch_size = given.ranks * (2 if workload == "diffusion" else 4)
    rows = batch_size * given.steps
    train = {"batch_size": batch_size, "epochs": 1, "precision": "bf16", "gradient_checkpointing": given.checkpointing}
    spec = {
        "train": train | {"learning_rate": 1e-5 if workload == "full" else 2e-4, "schedule": "constant"},
        "launch": {"processes": given.ranks, "device": "cuda" if torch.cuda.is_available() else "cpu"},
    } | ({} if workload == "full" else {"lora": {"rank": 16}})
    if workload == "diffusion":
        subprocess.run(
            [sys.executable, "-m", f"{__package__}.random_pipeline", scratch, str(rows), str(SIDE)], check=True
        )
        data = {"path": str(scratch / "images"), "resolution": SIDE}
        return spec | {"task": "diffusion", "model": {"path": str(scratch / "pipeline")}, "data": data}
    with given.data.open(encoding="utf-8-sig") as lines:
        (scratch / "rows.jsonl").write_text("".join(itertools.islice(lines, rows)))
    data = {"path": str(scratch / "rows.jsonl"), "shuffle": False, "max_length": 512, "template": False}
    return spec | {"task": "sft", "model": {"path": given.model}, "data": data}


def report(workload: str, runs: dict[str, list[dict[str, float]]]) -> None:
    medians = {
        name: {key: statistics.median(run[key] for run in repeats) for key in repeats[0]}
        for name, repeats in runs.items()
    }
    (peer_name, peer), *others = medians.items()
    print(f"\n| {workload} | {' | '.join(peer)} |\n{'|---' * (len(peer) + 1)}|")
    for name, figures in medians.items():
        print(f"| {name} | {' | '.join(f'{value:.4g}' for value in figures.values())} |")
    print()
    for name, median in others:
        whole, step, peak = (peer[key] / median[key] for key in ("whole (s)", "steady step (s)", "peak (GB)"))
        line = f"{name}: {whole:.2f}x as fast as {peer_name} in all, {step:.2f}x a step, in {1 / peak:.2f}x its memory"
        if FLOOR.name in medians and name != FLOOR.name:
            line += f"; step {median['steady step (s)'] / medians[FLOOR.name]['steady step (s)']:.2f}x the floor's"
        print(line, flush=True)


def main() -> None:
    given = arguments()
    os.environ["BENCHMARK_PEER_ROWS"] = str(given.peer_rows)
    for workload in given.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            spec = spec_of(workload, given, Path(scratch))
            runs: dict[str, list[dict[str, float]]] = {contender.name: [] for contender in CONTENDERS[workload]}
            for contender in CONTENDERS[workload] * given.repeats:
                runs[contender.name].append(figures := measure(contender, spec, Path(scratch, "run")))
                print(workload, contender.name, {key: round(v, 3) for key, v in figures.items()}, file=sys.stderr)
        report(workload, runs)
        losses = [run["mean loss"] for repeats in runs.values() for run in repeats]
        if workload != "diffusion" and max(losses) > 1.03 * min(losses):  # the diffusers loop draws other noise
            raise SystemExit("The losses differ, so the contenders did not do the same work.")


if __name__ == "__main__":
    main()
