"""This process on its host: the CPUs and RAM that its cgroups allow, its tie to its parent, and garbage collection."""

import atexit
import ctypes
import gc
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
PROCESS_CGROUPS = Path("/proc/self/cgroup")
SERVER_VARIABLE = "ZLAUNCH_FORK_SERVER"  # It marks the fork server, and holds its orders.
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def usable_cpus() -> int:
    """The CPUs that this process may use. In a container or a SLURM job, they are fewer than the machine's."""
    quotas = [(folder / "cpu.max").read_text().split() for folder in _cgroups("", "cpu.max")]
    for folder in _cgroups("cpu", "cpu.cfs_quota_us"):
        quotas.append([(folder / f"cpu.cfs_{name}_us").read_text().strip() for name in ("quota", "period")])
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min([len(os.sched_getaffinity(0)), *limits])


def free_memory() -> int:
    """The bytes of RAM that can still be had. Cached files count as free, since the kernel gives them up."""
    free = [psutil.virtual_memory().available]
    for controller, limit_file, in_use in (
        ("", "memory.max", ("anon", "shmem")),
        ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
    ):
        for folder in _cgroups(controller, limit_file):
            limit = (folder / limit_file).read_text().strip()
            if limit.isdigit():
                free.append(int(limit) - _memory_stat(folder, in_use))
    return max(1, min(free))


def own_memory() -> int:
    """The bytes of RAM that this process holds, with those of its fork server, which become the ranks'."""
    process = psutil.Process()
    held = process.memory_info().rss
    for child in process.children():
        with suppress(psutil.Error):
            if SERVER_VARIABLE in child.environ():
                memory = child.memory_info()
                held += memory.rss - memory.shared
    return held


def _memory_stat(folder: Path, names: tuple[str, ...]) -> int:
    """Sandboxes such as gVisor state a limit, and keep no statistics."""
    lines = (folder / "memory.stat").read_text().splitlines() if (folder / "memory.stat").exists() else []
    return sum(int(size) for name, size in map(str.split, lines) if name in names)


def _cgroups(controller: str, file: str) -> Iterator[Path]:
    """This process's cgroup and those above it, where they have that file. In cgroup v2, the controller is ""."""
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))  # A container may see only its own cgroup, at the top.
            folders = (CGROUPS / controller / part for part in (cgroup, *cgroup.parents))
            yield from (folder for folder in folders if (folder / file).exists())


def die_with_parent(parent: int) -> None:
    """Has the kernel kill this process when its parent ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It died before the request was made.
        os._exit(1)


def adopt_orphans(adopts: bool) -> bool:
    """Sets whether a descendant whose parent ends becomes this process's child. Returns whether the kernel can."""
    return not ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopts))


@contextmanager
def freezing_gc() -> Iterator[None]:
    """Keeps the garbage collector away from what the block makes, then and in every later collection.

    Importing torch and transformers makes a million objects that live for good.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@atexit.register
def _let_triton_be_freed() -> None:
    """Triton 3.9, which torch 2.16 brings, prints 30 lines about leaks if its objects are never collected."""
    if "triton" in sys.modules:
        gc.unfreeze()
