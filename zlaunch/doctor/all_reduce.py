"""Starts real ranks, as a job does, and has them add up a tensor. Each rank runs this module."""

import faulthandler
import json
import time
from dataclasses import replace
from pathlib import Path

from zlaunch.doctor.findings import CheckResult, Figure, crashed
from zlaunch.doctor.jobs import run_check
from zlaunch.errors import ZlaunchError
from zlaunch.files import write_json
from zlaunch.run.folder import RunFolder
from zlaunch.training.worker import serve
from zlaunch.ui.text import format_quantity, plural

TIMEOUT_SECONDS = 120
VALUES = 1 << 24
IN_USE = 2 << 30  # well above what a CUDA context takes


def all_reduce(device: str, ranks: int, scratch: Path) -> CheckResult:
    run = RunFolder(scratch / "all-reduce")
    run.logs.mkdir(parents=True)
    write_json(run.job, {"device": device})
    on_gpus = device == "cuda"
    where = f"{plural(ranks, 'GPU')} (NCCL)" if on_gpus else f"{plural(ranks, 'CPU rank')} (gloo)"
    try:
        run_check(__name__, run, device, ranks)
    except ZlaunchError as error:
        fix = "Where GPUs can't reach each other directly, NCCL_P2P_DISABLE=1 helps. NCCL_DEBUG=INFO logs more."
        return crashed("All-reduce", f"failed on {where}", error, fix if on_gpus else "", run)
    found = json.loads(run.summary.read_bytes())
    finding = CheckResult("All-reduce", f"right on {where}")
    if ranks > 1:
        speed = Figure("speed", 4 * VALUES / found["seconds"], unit="B/s")
        method = f"The size of a tensor of {format_quantity(4 * VALUES, 'B')}, over the time of its second all-reduce."
        finding = CheckResult(
            "All-reduce", f"{finding.text}, at {speed.shown(speed.value)}", figures=[speed], method=method
        )
    if busy := [str(rank) for rank, used in enumerate(found["used"]) if used > IN_USE]:
        fix = f"Other programs hold memory on GPU {', '.join(busy)}. End them, or set zero.resident: false."
        return replace(finding, verdict="note", fix=fix)
    return finding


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
