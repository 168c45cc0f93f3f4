"""On a rank, zlaunch's loop and the plain loop take turns, a step each, so that a busy machine slows both alike.

The plain loop has a process of its own, since DeepSpeed replaces functions of torch for a whole process.
"""

import importlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

from zlaunch.doctor.jobs import TIMEOUT_SECONDS, Job
from zlaunch.errors import ZlaunchError, in_one_line
from zlaunch.host import die_with_parent, freezing_gc
from zlaunch.run.metrics import RunRecords

METERS: dict[str, Callable[[], float]] = {"seconds": time.perf_counter, "cpu_seconds": time.thread_time}
Turns = dict[str, list[dict[str, float]]]  # for "zlaunch" and "plain", what the meters gained in each step


def after_each_step(act: Callable[[], None]) -> AbstractContextManager[object]:
    """Inside, zlaunch's loop calls `act` once a step on every rank, after a line of metrics."""
    write_line = RunRecords.metrics

    def write_line_and_act(records: RunRecords, line: dict[str, Any]) -> None:
        write_line(records, line)
        act()

    return patch.object(RunRecords, "metrics", write_line_and_act)


@contextmanager
def taking_turns(job: Job, rank: int) -> Iterator[Turns]:
    """Inside, the plain loop takes a step after each of zlaunch's. All other time is zlaunch's."""
    if job.device == "cpu":  # Both can then share these imports. On a GPU they may start CUDA, which no fork survives.
        with freezing_gc():
            importlib.import_module("zlaunch.doctor.stock")
        # Waking OpenMP's threads for tiny kernels would be timed too, and a GPU's host has none to wake.
        importlib.import_module("torch").set_num_threads(1)
    ours, theirs = multiprocessing.Pipe()
    plain = multiprocessing.get_context("fork").Process(target=_serve, args=(job, rank, theirs, os.getpid()))
    plain.start()
    theirs.close()
    turns: Turns = {"zlaunch": [], "plain": []}
    started = _read()

    def hand_over() -> None:
        nonlocal started
        _wait_for_device(job)
        turns["zlaunch"].append(_since(started))
        turns["plain"].append(_plain_step(ours))
        started = _read()

    try:
        with after_each_step(hand_over):
            yield turns
    finally:
        plain.kill()
        plain.join()


def _plain_step(connection: Connection) -> dict[str, float]:
    try:
        connection.send(None)
        answer = connection.recv()
    except (EOFError, ConnectionError):
        answer = "its process died"
    if isinstance(answer, str):
        raise ZlaunchError(f"The plain loop failed: {answer}")
    return answer


def _serve(job: Job, rank: int, connection: Connection, parent: int) -> None:
    """Takes a step of the plain loop whenever it is asked to, and answers with its metrics or its error."""
    die_with_parent(parent)
    try:
        with freezing_gc():
            import torch.distributed as dist

            from zlaunch.doctor.stock import data_parallel_steps, use_device

        device = use_device(job, rank)
        timeout = timedelta(seconds=TIMEOUT_SECONDS)
        store = dist.FileStore(str(job.folder / "plain-store"), job.ranks)
        backend = "nccl" if job.device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=job.ranks, timeout=timeout)
        hosts = dist.new_group(backend="gloo", timeout=timeout)
        steps = data_parallel_steps(job, device)
        while True:
            connection.recv()
            dist.barrier(hosts)  # No turn starts while any rank is still in the last one.
            started = _read()
            line = next(steps) | _since(started)
            dist.barrier(hosts)
            connection.send(line)
    except Exception as error:
        traceback.print_exc()
        connection.send(f"{type(error).__name__}: {in_one_line(error)}")
        signal.pause()  # until the rank, which asks before it reads, has ended this process


def _wait_for_device(job: Job) -> None:
    if job.device == "cuda":
        import torch

        torch.cuda.synchronize()


def _read() -> dict[str, float]:
    return {name: meter() for name, meter in METERS.items()}


def _since(started: dict[str, float]) -> dict[str, float]:
    return {name: now - started[name] for name, now in _read().items()}
