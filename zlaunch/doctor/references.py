"""Runs the kernel checks and the plain loops on every rank, in one launch. Each rank runs this module."""

import faulthandler
import gc
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from zlaunch.doctor.jobs import LONGEST_LAUNCH_SECONDS, TIMEOUT_SECONDS, Job, run_check
from zlaunch.errors import ZlaunchError
from zlaunch.files import write_json
from zlaunch.progress import Progress
from zlaunch.run.events import EventLog, following
from zlaunch.run.folder import RunFolder
from zlaunch.training.worker import serve

PLAIN_LOOP = "plain loop"


@dataclass(frozen=True)
class Errand:
    name: str  # of a kernel, or PLAIN_LOOP
    job: Job


@dataclass(frozen=True)
class Answer:
    values: list[Any]  # each rank's; none after an error
    error: ZlaunchError | None
    run: RunFolder


_ERRANDS = TypeAdapter(list[Errand])


def answers(errands: Sequence[Errand], progress: Progress) -> Iterator[Answer]:
    """One for each errand. A CUDA error spoils its process, so after any error new ranks take the rest."""
    while errands:
        job = errands[0].job
        run = RunFolder(job.scratch / f"references-{len(errands)}")
        run.logs.mkdir(parents=True)
        run.job.write_bytes(_ERRANDS.dump_json(list(errands)))
        error = None
        try:
            progress.stage("Starting the ranks for the plain loops and the kernels")
            with following(run.events, lambda event: progress.stage(event["text"])):
                run_check(__name__, run, job.device, job.ranks)
        except ZlaunchError as raised:
            error = raised
        done = 0
        while len(files := sorted(run.path.glob(f"answer-{done}-*.json"))) == job.ranks:
            yield Answer([json.loads(file.read_bytes()) for file in files], None, run)
            done += 1
        # Ranks that could not even start would fail in the same way for each.
        failed = errands[done : done + 1] if _start_file(run).exists() else errands
        yield from (Answer([], error, run) for _ in failed)
        errands = errands[done + len(failed) :]


def _start_file(run: RunFolder) -> Path:
    return run.path / "started"


def _run_errands(run: RunFolder) -> None:
    faulthandler.dump_traceback_later(LONGEST_LAUNCH_SECONDS, exit=True)
    import torch
    import torch.distributed as dist

    from zlaunch.doctor.kernels import KERNELS, NotUsed
    from zlaunch.doctor.plain_loop import train_plainly

    errands, rank = _ERRANDS.validate_json(run.job.read_bytes()), int(os.environ["RANK"])
    on_gpus = errands[0].job.device == "cuda"
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    torch.set_float32_matmul_precision("highest")  # no TF32, as in zlaunch's fp32
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=timeout)
    hosts = dist.new_group(backend="gloo", timeout=timeout)
    _start_file(run).touch()
    for number, errand in enumerate(errands):
        is_loop = errand.name == PLAIN_LOOP
        if rank == 0:
            EventLog(run.events).stage(f"Plain loop: {errand.job}" if is_loop else f"Kernel: {errand.name}")
        torch.manual_seed(0)
        try:
            answer: Any = (train_plainly if is_loop else KERNELS[errand.name].check)(errand.job, device)
        except NotUsed as reason:
            answer = str(reason)
        gc.collect()
        if on_gpus:
            torch.cuda.synchronize(device)  # so that a kernel's error shows in its own errand
            torch.cuda.empty_cache()
        write_json(run.path / f"answer-{number}-{rank:03}.json", answer)
        dist.all_reduce(torch.zeros(1), group=hosts)


if __name__ == "__main__":
    serve(_run_errands)
