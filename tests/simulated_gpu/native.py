"""What device.cpp shares with Python."""

import ctypes

from tests.simulated_gpu.build import built

STREAMS = 32
HOST = STREAMS


class Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("bytes", "peak_bytes", "pinned_bytes", "kernels", "allocations")]


library = ctypes.CDLL(built(), ctypes.RTLD_GLOBAL)
clocks = (ctypes.c_int64 * STREAMS * (STREAMS + 1)).in_dll(library, "clocks")
counts = Counts.in_dll(library, "counts")
