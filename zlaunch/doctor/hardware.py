"""The GPUs, the memory and the disks."""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub.constants import HF_HOME

from zlaunch.doctor.finding import Finding
from zlaunch.plan.hardware import Machine
from zlaunch.screen.text import rounded

DEVICES = Path("/dev")
ENOUGH_SHARED = 1 << 30
LITTLE_DISK = 10 * 10**9


def gpus(machine: Machine) -> Finding:
    if machine.gpus:
        return _visible(machine)
    if machine.unseen_gpu:
        return Finding("GPUs", "this machine has an NVIDIA GPU, and PyTorch can't use it", "FAIL", machine.unseen_gpu)
    return Finding("GPUs", "none, so jobs run on CPU ranks", "note")


def _visible(machine: Machine) -> Finding:
    cards = [torch.cuda.get_device_properties(index) for index in range(machine.gpus)]
    kinds = Counter(f"{card.name} ({rounded(card.total_memory, 'B')})" for card in cards)
    text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    text += f", CUDA {torch.version.cuda}, {'bf16' if machine.gpus_have_bf16 else 'fp16 and no bf16'}"
    return Finding("GPUs", text)


def shared_memory(machine: Machine) -> Finding:
    folder = DEVICES / "shm"
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    text = f"{rounded(free, 'B')} free in {folder}, of {rounded(machine.host_memory, 'B')} of RAM"
    if free < ENOUGH_SHARED:
        fix = "NCCL and DataLoader workers may need more. In Docker, add --shm-size=8g or --ipc=host."
        return Finding("Shared memory", text, "note", fix)
    return Finding("Shared memory", text)


def disks() -> Iterator[Finding]:
    for topic, place, fix in (
        ("Disk", Path.cwd(), "Put `output` on a larger disk, or one that you can write to."),
        ("Cache", Path(HF_HOME), "Set HF_HOME to a folder on a larger disk, or one that you can write to."),
        ("Scratch", Path(tempfile.gettempdir()), "Set TMPDIR to a folder on a larger disk."),
    ):
        existing = next(folder for folder in (place, *place.absolute().parents) if folder.exists())
        free, is_writable = shutil.disk_usage(existing).free, os.access(existing, os.W_OK)
        text = f"{rounded(free, 'B')} free in {place}" + ", which is read-only" * (not is_writable)
        yield Finding(topic, text) if is_writable and free >= LITTLE_DISK else Finding(topic, text, "note", fix)
