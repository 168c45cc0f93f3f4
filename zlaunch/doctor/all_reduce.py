"""Starts real ranks, as a job does, and has them add up a tensor. Each rank runs this module."""

import json
import shutil
import tempfile
import time
from pathlib import Path

from zlaunch.doctor.finding import Finding
from zlaunch.errors import ZlaunchError
from zlaunch.launch.worker import serve
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder, write_json
from zlaunch.screen.text import plural, rounded

TIMEOUT_SECONDS = 120
VALUES = 1 << 24


def all_reduce(device: str, ranks: int) -> Finding:
    from zlaunch.launch.ranks import run_ranks  # imports torch, which a rank does only once `serve` guards it

    run, on_gpus = RunFolder(Path(tempfile.mkdtemp(prefix="zlaunch-doctor-"))), device == "cuda"
    run.logs.mkdir()
    write_json(run.job, {"device": device})
    where = f"{plural(ranks, 'GPU')} (NCCL)" if on_gpus else f"{plural(ranks, 'CPU rank')} (gloo)"
    try:
        run_ranks(__name__, run, device, ranks, Progress())
    except ZlaunchError as error:
        fix = "Where GPUs can't reach each other directly, NCCL_P2P_DISABLE=1 helps. NCCL_DEBUG=INFO logs more."
        return Finding("All-reduce", f"failed on {where}\n{error}", "FAIL", fix * on_gpus)
    seconds = json.loads(run.summary.read_bytes())["seconds"]
    shutil.rmtree(run.path)
    return Finding("All-reduce", f"right on {where}" + f", at {rounded(4 * VALUES / seconds, 'B')}/s" * (ranks > 1))


def _add_up(run: RunFolder) -> None:
    import torch
    import torch.distributed as dist

    from zlaunch.zero.group import ready_for_a_script

    device = json.loads(run.job.read_bytes())["device"]
    ready_for_a_script(device, TIMEOUT_SECONDS)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pattern = (torch.arange(VALUES, device=device) % 251).float()
    for _ in range(2):  # the first also connects the ranks
        values = pattern * (rank + 1)
        dist.barrier()
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()  # waits for a GPU
        seconds = time.perf_counter() - started
        if not torch.equal(values, pattern * (ranks * (ranks + 1) // 2)):
            raise ZlaunchError(f"Rank {rank} got a wrong sum, so training here would give wrong results.")
    if rank == 0:
        write_json(run.summary, {"seconds": seconds})
    dist.barrier()


if __name__ == "__main__":
    serve(_add_up)
