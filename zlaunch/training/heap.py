"""glibc's heap on a CPU rank, whose activations are allocated there.

Ranks start with settings that give freed memory back at once (`rank_environment`). Each step then faults its pages in
again, and the kernel clears them.
"""

import ctypes
import os

from zlaunch.host import free_memory
from zlaunch.spec import Spec

STEPS_BETWEEN_LOOKS = 10  # at the free RAM
# mallopt's parameters, by the variables that set them at the start, and their values while memory is kept.
_KEEPING = {
    "MALLOC_TRIM_THRESHOLD_": (-1, -1),  # never
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20),  # the most that glibc takes
}


def keeping_variables() -> dict[str, str]:
    """The environment variables under which another program keeps its freed memory as `Heap` does."""
    return {variable: str(ctypes.c_size_t(value).value) for variable, (_, value) in _KEEPING.items()}


class Heap:
    """Keeps freed memory from one step for the next, where there is RAM to spare."""

    def __init__(self, spec: Spec) -> None:
        # Gathered weights would lie among long-lived memory, and the heap would outgrow the whole model.
        gathers = spec.zero.stage == 3 and spec.launch.ranks > 1 and spec.zero.resident != 1
        self._may_keep = spec.launch.device == "cpu" and not gathers and _KEEPING.keys() <= os.environ.keys()
        self._ranks = int(spec.launch.processes)
        self._keeps = False
        self._steps = 0

    def after_step(self, peak: int) -> None:
        """The heap's holes are in no plan. So it keeps memory only while every rank's `peak` is free once more."""
        self._steps += 1
        if not self._may_keep or self._steps % STEPS_BETWEEN_LOOKS != 1:
            return
        if free_memory() < self._ranks * peak:
            self.give_back()
        elif not self._keeps:
            self._keeps = True
            for parameter, value in _KEEPING.values():
                ctypes.CDLL(None).mallopt(parameter, value)

    def give_back(self) -> None:
        """Returns to the settings of the start, for good."""
        if self._keeps:
            for variable, (parameter, _) in _KEEPING.items():
                ctypes.CDLL(None).mallopt(parameter, int(os.environ[variable]))
            ctypes.CDLL(None).malloc_trim(0)
        self._may_keep = self._keeps = False
