"""The GPUs, the memory and the disks."""

import math
import os
import resource
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub.constants import HF_HOME

from zlaunch.doctor.findings import CheckResult
from zlaunch.plan.hardware import Machine, peak_memory
from zlaunch.ui.text import format_quantity

DEVICES = Path("/dev")
ENOUGH_SHARED = 1 << 30
LITTLE_DISK = 10 * 10**9


def gpus(machine: Machine) -> CheckResult:
    if machine.gpus:
        return _visible(machine)
    if machine.unseen_gpu:
        return CheckResult(
            "GPUs", "this machine has an NVIDIA GPU, and PyTorch can't use it", "FAIL", machine.unseen_gpu
        )
    return CheckResult("GPUs", "none, so jobs run on CPU ranks", "note")


def _visible(machine: Machine) -> CheckResult:
    cards = [torch.cuda.get_device_properties(index) for index in range(machine.gpus)]
    kinds = Counter(f"{card.name} ({format_quantity(card.total_memory, 'B')})" for card in cards)
    text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    text += f", CUDA {torch.version.cuda}, {'bf16' if machine.gpus_have_bf16 else 'fp16 and no bf16'}"
    return CheckResult("GPUs", text)


def shared_memory(machine: Machine) -> CheckResult:
    folder = DEVICES / "shm"
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    text = f"{format_quantity(free, 'B')} free in {folder}, of {format_quantity(machine.host_memory, 'B')} of RAM"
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
        free, is_writable = shutil.disk_usage(existing).free, os.access(existing, os.W_OK)
        text = f"{format_quantity(free, 'B')} free in {place}" + ", which is read-only" * (not is_writable)
        yield CheckResult(topic, text) if is_writable and free >= LITTLE_DISK else CheckResult(topic, text, "note", fix)


# MERGED doctor.usage: Measures the memory that a rank of a real job takes.

LOOK_EVERY_SECONDS = 1  # asking the driver takes time, and these steps are timed


class Usage(NamedTuple):
    """In bytes, at the most."""

    peak: int  # on its device
    host: int
    allocated: int = 0
    reserved: int = 0
    outside: int = 0  # of torch's allocator


class GpuMeter:
    """`was_free` is what the driver gave as free on this rank's GPU before the launch."""

    def __init__(self, was_free: int) -> None:
        self._was_free = was_free
        self._outside = 0
        self._looked_at = -math.inf

    def look(self) -> None:
        """Call it during training: NCCL's buffers are gone by the end."""
        if time.monotonic() - self._looked_at >= LOOK_EVERY_SECONDS:
            free, total = torch.cuda.mem_get_info()
            self._outside = max(self._outside, min(total, self._was_free) - free - torch.cuda.memory_reserved())
            self._looked_at = time.monotonic()

    def usage(self) -> Usage:
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # some sandboxes have no VmHWM
        # With room to spare, torch reserves more than it needs, and would give that back before it ran out.
        return Usage(allocated + self._outside, host, allocated, reserved, self._outside)


def cpu_usage() -> Usage:
    resident = peak_memory(torch.device("cpu"))
    return Usage(resident, resident)
