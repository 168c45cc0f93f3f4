"""zlaunch's host time over a plain peft loop's: python -m benchmarks.host_time [ROW ...] [--set key=value ...]

It measures as `zlaunch doctor --full` does, and fails unless both loops have the same losses and gradient norms.
docs/measured.md has the method.
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import yaml

from zlaunch.cache import caching_in
from zlaunch.doctor.hardware import RANK_MODULE
from zlaunch.doctor.host_time import compare, differences
from zlaunch.doctor.jobs import Job, exact_job, host_time_jobs, usual_job
from zlaunch.doctor.training import train
from zlaunch.plan.hardware import CPU_RANKS, Machine

ROWS = ("one-rank", "lora", "partitioned", "full", "flux")


def arguments(description: str, steps: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--ranks", type=int, help="of every row but the first; by default all GPUs, or 2 CPU ranks")
    parser.add_argument("--steps", type=int, default=steps, help="that are measured")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for zlaunch's spec")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder, to keep the jobs and logs in")
    given = parser.parse_args()
    if unknown := set(given.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if given.steps < 1:
        parser.error("--steps must be 1 or more")
    return given


@contextmanager
def chosen_jobs(given: argparse.Namespace) -> Iterator[list[Job]]:
    keys = tuple((key, yaml.safe_load(value)) for key, _, value in (one.partition("=") for one in given.set))
    machine = Machine.detect()
    with tempfile.TemporaryDirectory() as temporary, caching_in(Path(temporary, "cache")):
        scratch = (given.keep or Path(temporary, "jobs")).resolve()
        scratch.mkdir(parents=True)
        usual = usual_job(exact_job(scratch, machine, given.ranks or machine.gpus or CPU_RANKS), machine)
        jobs = host_time_jobs(usual, given.steps)
        names = [f"host-{row}" for row in given.rows or ROWS]
        yield [replace(job, keys=job.keys + keys) for job in jobs if job.name in names]


def train_both(job: Job, module: str = RANK_MODULE) -> None:
    train(job, module)
    if wrong := [figure for figure in differences(job) if not figure.holds]:
        raise SystemExit(f"{job}: the loops did not do the same work: {', '.join(map(str, wrong))}")


def main() -> None:
    with chosen_jobs(arguments(__doc__, steps=30)) as jobs:
        print("| Job | zlaunch | Plain loop | Ratio | Main thread's CPU: zlaunch | Plain loop | Ratio |")
        print("|---" + "|--:" * 6 + "|", flush=True)
        for job in jobs:
            train_both(job)
            found = (compare(job, meter) for meter in ("seconds", "cpu_seconds"))
            cells = (f"{1000 * one.zlaunch:.0f} ms | {1000 * one.plain:.0f} ms | {one.ratio:.2f}x" for one in found)
            print(f"| {job} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
