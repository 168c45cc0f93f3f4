"""The quick checks that need torch: the GPUs, shared memory, the disks, and an all-reduce on real ranks."""

import gc
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HOME
from rich.filesize import decimal

from zlaunch.doctor.jobs import TIMEOUT_SECONDS
from zlaunch.doctor.rank import ALL_REDUCE_VALUES, orders_file
from zlaunch.doctor.results import CheckResult, Figure, crashed
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.files import write_json
from zlaunch.launch.nodes import Nodes
from zlaunch.plan.hardware import Machine
from zlaunch.progress import Progress
from zlaunch.run.folder import RunFolder
from zlaunch.ui.text import plural

RANK_MODULE = "zlaunch.doctor.rank"
SHARED_MEMORY = Path("/dev/shm")
ENOUGH_SHARED = 1 << 30
LITTLE_DISK = 10 * 10**9
GPU_IN_USE = 2 << 30  # well above what a CUDA context takes


def gpus(machine: Machine) -> CheckResult:
    if machine.gpus:
        cards = [torch.cuda.get_device_properties(index) for index in range(machine.gpus)]
        kinds = Counter(f"{card.name} ({decimal(card.total_memory)})" for card in cards)
        listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
        precision = "bf16" if machine.gpus_have_bf16 else "fp16 and no bf16"
        return CheckResult("GPUs", f"{listed}, CUDA {torch.version.cuda}, {precision}")
    if machine.unseen_gpu:
        text = "this machine has an NVIDIA GPU, and PyTorch can't use it"
        return CheckResult("GPUs", text, "FAIL", machine.unseen_gpu)
    return CheckResult("GPUs", "none, so jobs run on CPU ranks", "note")


def shared_memory(machine: Machine) -> CheckResult:
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    text = f"{decimal(free)} free in {SHARED_MEMORY}, of {decimal(machine.host_memory)} of RAM"
    if free < ENOUGH_SHARED:
        fix = "NCCL and DataLoader workers may need more. In Docker, add --shm-size=8g or --ipc=host."
        return CheckResult("Shared memory", text, "note", fix)
    return CheckResult("Shared memory", text)


def disks() -> Iterator[CheckResult]:
    for topic, place, fix in (
        ("Disk", Path.cwd(), "Put `output` on a larger disk, or one that you can write to."),
        ("Cache", Path(HF_HOME), "Set HF_HOME to a folder on a larger disk, or one that you can write to."),
        ("Scratch", Path(tempfile.gettempdir()), "Set TMPDIR to a folder on a larger disk."),
    ):
        existing = next(folder for folder in (place, *place.absolute().parents) if folder.exists())
        free = shutil.disk_usage(existing).free
        is_writable = os.access(existing, os.W_OK)
        text = f"{decimal(free)} free in {place}{'' if is_writable else ', which is read-only'}"
        yield CheckResult(topic, text) if is_writable and free >= LITTLE_DISK else CheckResult(topic, text, "note", fix)


def all_reduce(device: str, ranks: int, scratch: Path) -> CheckResult:
    run = RunFolder(scratch / "all-reduce")
    run.logs.mkdir(parents=True)
    on_gpus = device == "cuda"
    where = f"{plural(ranks, 'GPU')} (NCCL)" if on_gpus else f"{plural(ranks, 'CPU rank')} (gloo)"
    try:
        run_check(run, device, ranks, {"work": "all_reduce", "device_type": device})
    except ZlaunchError as error:
        fix = "Where GPUs can't reach each other directly, NCCL_P2P_DISABLE=1 helps. NCCL_DEBUG=INFO logs more."
        return crashed("All-reduce", f"failed on {where}", error, fix if on_gpus else "", run)
    found = json.loads(run.summary.read_bytes())
    result = CheckResult("All-reduce", f"right on {where}")
    if ranks > 1:
        size = 4 * ALL_REDUCE_VALUES
        speed = Figure("speed", size / found["seconds"], unit="B/s")
        method = f"The size of a tensor of {decimal(size)}, over the time of its second all-reduce."
        result = replace(result, text=f"{result.text}, at {speed.shown(speed.value)}", figures=[speed], method=method)
    if busy := [str(rank) for rank, used in enumerate(found["used"]) if used > GPU_IN_USE]:
        fix = f"Other programs hold memory on GPU {', '.join(busy)}. End them, or set zero.resident: false."
        return replace(result, verdict="note", fix=fix)
    return result


def run_check(run: RunFolder, device: str, ranks: int, orders: dict[str, Any], module: str = RANK_MODULE) -> None:
    """Starts the ranks of a check, as the launcher does for a job. rank.py carries out the `orders`."""
    from zlaunch.launch.ranks import run_ranks  # An unsupported torch breaks this import, and no other check.

    write_json(orders_file(run), orders)
    gc.collect()  # This closes the store of an earlier launch that failed.
    run_ranks(module, run, device, ranks, Progress(), _StoppingAtOnce(TIMEOUT_SECONDS))


class _StoppingAtOnce(Nodes):
    """Ends a check at a signal. It has nothing to save, and if its ranks finished first, the next check would start."""

    def share_stop(self, number: int) -> int:
        if number:
            raise Stopped(number)
        return 0
