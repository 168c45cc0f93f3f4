"""`python -m zlaunch.doctor.rank`: what the doctor's ranks run, which is an all-reduce, some probes or a training job.

Heavy imports stay inside the functions, so that `serve` guards a rank from its first moment.
"""

import faulthandler
import gc
import json
import math
import os
import resource
import signal
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from zlaunch.doctor.jobs import CHECKPOINT_STEP, TIMEOUT_SECONDS, Job
from zlaunch.doctor.turns import after_each_step, taking_turns
from zlaunch.errors import ZlaunchError
from zlaunch.files import write_json
from zlaunch.host import freezing_gc
from zlaunch.run.events import EventLog
from zlaunch.run.folder import RunFolder
from zlaunch.training import rank as training_rank
from zlaunch.training.worker import serve

ALL_REDUCE_VALUES = 1 << 24
ALL_REDUCE_SECONDS = 120
LONGEST_LAUNCH_SECONDS = 1200
MEASURE_EVERY_SECONDS = 1  # Asking the driver takes time, and these steps are timed.
PLAIN_LOOP = "plain loop"


@dataclass(frozen=True)
class Probe:
    """A kernel check or a plain loop. Several share one launch."""

    name: str  # of a kernel, or PLAIN_LOOP
    job: Job


class Usage(NamedTuple):
    """The most memory that a rank took, in bytes."""

    peak: int  # on its device
    host: int
    allocated: int = 0
    reserved: int = 0
    outside: int = 0  # of torch's allocator


def orders_file(run: RunFolder) -> Path:
    """The file that names the ranks' work and its arguments. It is beside the run folder, which a job claims."""
    return run.path.with_name(f"{run.path.name}-orders.json")


def started_file(run: RunFolder) -> Path:
    """The file that shows that the ranks of some probes have formed their process group."""
    return run.path / "started"


def main(run: RunFolder) -> None:
    orders = json.loads(orders_file(run).read_bytes())
    works = {"all_reduce": _all_reduce, "probe": _probe, "train": _train, "turns": _turns, "activations": _activations}
    work: Any = works[orders.pop("work")]
    # NCCL can hang before its watchdog starts. It spins then, so the launcher never sees an idle rank.
    seconds = ALL_REDUCE_SECONDS + 60 if work is _all_reduce else LONGEST_LAUNCH_SECONDS
    faulthandler.dump_traceback_later(seconds, exit=True)
    work(run, int(os.environ["RANK"]), **orders)


def _all_reduce(run: RunFolder, rank: int, device_type: str) -> None:
    """Sums a tensor over the ranks, and times that."""
    import torch
    import torch.distributed as dist

    from zlaunch.zero.group import ready_for_a_script

    ready_for_a_script(device_type, ALL_REDUCE_SECONDS)
    ranks = dist.get_world_size()
    # The ranks ask, since a CUDA context in the launcher would shut them out of a GPU in exclusive mode.
    free, total = torch.cuda.mem_get_info() if device_type == "cuda" else (0, 0)
    used = torch.zeros(ranks, dtype=torch.int64, device=device_type)
    dist.all_gather_into_tensor(used, torch.tensor([total - free], device=device_type))
    pattern = (torch.arange(ALL_REDUCE_VALUES, device=device_type) % 251).float()
    for _ in range(2):  # The first also connects the ranks.
        values = pattern * (rank + 1)
        dist.barrier()
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()  # This waits for a GPU.
        seconds = time.perf_counter() - started
        if not torch.equal(values, pattern * (ranks * (ranks + 1) // 2)):
            raise ZlaunchError(f"Rank {rank} got a wrong sum, so training here would give wrong results.")
    if rank == 0:
        write_json(run.summary, {"seconds": seconds, "used": used.tolist()})
    dist.barrier()


def _probe(run: RunFolder, rank: int, probes_json: list[Any]) -> None:
    """Runs each probe, and leaves this rank's answer in a file."""
    import torch
    import torch.distributed as dist

    from zlaunch.doctor.kernels import KERNELS, NotUsed
    from zlaunch.doctor.stock import train_plainly, use_device

    probes = TypeAdapter(list[Probe]).validate_python(probes_json)
    on_gpus = probes[0].job.device == "cuda"
    device = use_device(probes[0].job, rank)
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=timeout)
    hosts = dist.new_group(backend="gloo", timeout=timeout)
    started_file(run).touch()
    for number, probe in enumerate(probes):
        is_loop = probe.name == PLAIN_LOOP
        if rank == 0:
            EventLog(run.events).stage(f"Plain loop: {probe.job}" if is_loop else f"Kernel: {probe.name}")
        torch.manual_seed(0)
        try:
            answer: Any = (train_plainly if is_loop else KERNELS[probe.name].check)(probe.job, device)
        except NotUsed as reason:
            answer = str(reason)
        gc.collect()
        if on_gpus:
            torch.cuda.synchronize(device)  # A kernel's error must show in the probe that caused it.
            torch.cuda.empty_cache()
        write_json(run.path / f"answer-{number}-{rank:03}.json", answer)
        dist.all_reduce(torch.zeros(1), group=hosts)


def _train(run: RunFolder, rank: int, job_json: Any, gpu_free: list[int]) -> None:
    """Runs the rank of `zlaunch train`, measures its memory, and kills it on request.

    `gpu_free` is what the driver gave as free on each GPU before the launch.
    """
    with freezing_gc():
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from zlaunch.plan.hardware import peak_memory
        from zlaunch.zero.group import share_first_gpu

    job = TypeAdapter(Job).validate_python(job_json)
    if job.shares_a_gpu:
        share_first_gpu(TIMEOUT_SECONDS)
    measures_gpu = job.is_measured and job.device == "cuda"
    is_to_die = rank == job.ranks - 1 and job.kill_order.exists()
    outside = 0
    measured_at = -math.inf

    def during_an_update(*_: object) -> None:
        nonlocal outside, measured_at
        # This can't wait for the end, when NCCL's buffers are gone.
        if measures_gpu and time.monotonic() - measured_at >= MEASURE_EVERY_SECONDS:
            free, total = torch.cuda.mem_get_info()
            outside = max(outside, min(total, gpu_free[rank]) - free - torch.cuda.memory_reserved())
            measured_at = time.monotonic()
        if is_to_die and run.checkpoint(CHECKPOINT_STEP).exists():
            job.kill_order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(during_an_update)
    training_rank.main(run)
    if measures_gpu:
        # The peak goes by what is allocated, since torch would give back its spare reserve before it ran out.
        allocated = torch.cuda.max_memory_allocated()
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Some sandboxes have no VmHWM.
        usage = Usage(allocated + outside, host, allocated, torch.cuda.max_memory_reserved(), outside)
        write_json(job.usage_file(rank), usage)
    elif job.is_measured:
        resident = peak_memory(torch.device("cpu"))
        write_json(job.usage_file(rank), Usage(resident, resident))


def _turns(run: RunFolder, rank: int, job_json: Any) -> None:
    """Runs the rank of `zlaunch train` and the plain loop in turns, and times the steps of both."""
    job = TypeAdapter(Job).validate_python(job_json)
    with taking_turns(job, rank) as turns:
        training_rank.main(run)
    write_json(job.usage_file(rank), turns)


def _activations(run: RunFolder, rank: int, job_json: Any) -> None:
    """Runs the rank of `zlaunch train`, and measures what its steps take beyond what it holds between them."""
    with freezing_gc():
        import torch

    job = TypeAdapter(Job).validate_python(job_json)
    peaks = []
    held = []

    def measure() -> None:
        peaks.append(torch.cuda.max_memory_allocated())
        held.append(torch.cuda.memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    with after_each_step(measure):
        training_rank.main(run)
    write_json(job.usage_file(rank), max(peaks[1:]) - min(held))  # The first peak may be that of loading.


if __name__ == "__main__":
    serve(main)
