"""Trains a job of the doctor with zlaunch's real launcher and ranks, and reads what it has left."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import TypeAdapter

from zlaunch.doctor.hardware import RANK_MODULE, run_check
from zlaunch.doctor.jobs import Job
from zlaunch.doctor.kernels import relative_error
from zlaunch.doctor.results import Figure
from zlaunch.doctor.stock import Metrics, write_job
from zlaunch.job.train import train_unattended
from zlaunch.plan.hardware import Machine
from zlaunch.plan.plan import Plan
from zlaunch.progress import Progress
from zlaunch.run.folder import RunFolder


class Limits(NamedTuple):
    """The largest relative errors that a training job may have."""

    loss: float
    grad_norm: float
    update: float


# A GPU's kernels add in no fixed order, and Adam magnifies that in the smallest gradients.
LIMITS = {"fp32": Limits(1e-4, 1e-3, 1e-2), "fp16": Limits(2e-3, 1e-2, 2e-2), "bf16": Limits(1e-2, 5e-2, 1e-1)}
WRONG_RESULTS = "Results on this machine can't be trusted. Start with any kernel that failed, and share the report."


class Trained(NamedTuple):
    """What a finished job left: its metrics, and the folder of its weights."""

    metrics: Metrics
    result: Path

    @classmethod
    def by_zlaunch(cls, job: Job) -> "Trained":
        return cls([json.loads(line) for line in job.run.metrics.read_text().splitlines()], job.run.model)


def train(job: Job, module: str = RANK_MODULE) -> Plan:
    """Writes the job's files, and trains it on ranks that run `module`."""
    write_job(job)
    machine = Machine.detect()
    if job.shares_a_gpu:
        machine = replace(machine, gpus=job.ranks, gpu_memory=machine.gpu_free[0] // job.ranks)
    orders: dict[str, Any] = {"work": job.work, "job_json": TypeAdapter(Job).dump_python(job, mode="json")}
    if job.work == "train":
        orders["gpu_free"] = machine.gpu_free

    def launch(_module: str, run: RunFolder, device: str, ranks: int, _log: Progress) -> None:
        run_check(run, device, ranks, orders, module)

    return train_unattended(job.spec_file, job.run, job.folder / "log", launch, machine)


def worst_error(key: str, found: Metrics, wanted: Metrics, limit: float) -> Figure:
    """The error of the worst step. One that overflowed has no value."""
    steps = zip(found, wanted, strict=True)
    pairs = [[math.nan if step[key] is None else step[key] for step in pair] for pair in steps]
    errors = [relative_error(*pair) for pair in torch.tensor(pairs, dtype=torch.double)]
    return Figure(f"error of {key}", max(errors), limit)
