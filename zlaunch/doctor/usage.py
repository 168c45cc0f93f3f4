"""Measures the memory that a rank of a real job takes."""

import math
import resource
import time
from typing import NamedTuple

import torch

from zlaunch.zero.memory import peak_memory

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
