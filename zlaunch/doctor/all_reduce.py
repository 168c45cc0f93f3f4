"""Starts real ranks, as a job does, and has them add up a tensor. Each rank runs this module."""

import faulthandler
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
IN_USE = 2 << 30  # well above what a CUDA context takes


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
    found = json.loads(run.summary.read_bytes())
    shutil.rmtree(run.path)
    text = f"right on {where}" + f", at {rounded(4 * VALUES / found['seconds'], 'B')}/s" * (ranks > 1)
    if busy := [str(rank) for rank, used in enumerate(found["used"]) if used > IN_USE]:
        fix = f"Other programs hold memory on GPU {', '.join(busy)}. End them, or set zero.resident: false."
        return Finding("All-reduce", text, "note", fix)
    return Finding("All-reduce", text)


def _add_up(run: RunFolder) -> None:
    import torch
    import torch.distributed as dist

    from zlaunch.zero.group import ready_for_a_script

    faulthandler.dump_traceback_later(TIMEOUT_SECONDS + 60, exit=True)  # NCCL can hang before its watchdog starts
    device = json.loads(run.job.read_bytes())["device"]
    ready_for_a_script(device, TIMEOUT_SECONDS)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # Asked here, since a context in the launcher would shut the ranks out of a GPU in exclusive mode.
    free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
    used = torch.zeros(ranks, dtype=torch.int64, device=device)
    dist.all_gather_into_tensor(used, torch.tensor([total - free], device=device))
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
        write_json(run.summary, {"seconds": seconds, "used": used.tolist()})
    dist.barrier()


if __name__ == "__main__":
    serve(_add_up)
