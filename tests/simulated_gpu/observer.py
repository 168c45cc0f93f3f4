"""Writes each stream race, and each place where the host waits inside a training step, to SIMULATED_GPU_LOG."""

import ctypes
import json
import os
import sys
import traceback
from collections import Counter
from pathlib import Path

import torch

from tests.simulated_gpu import native

# A place is named after the innermost frame that is none of these.
PLUMBING = ("tests/simulated_gpu/", "torch/", "deepspeed/utils/nvtx", "deepspeed/comm/", "deepspeed/accelerator/")
STAGING = ("_stage", "copy_back")
STEP = {("zlaunch/training/loop.py", "_step"), ("zlaunch/zero/engine.py", "step"), ("zlaunch/zero/engine.py", "settle")}
UPDATE = ("deepspeed/runtime/engine.py", "_take_model_step")  # All syncs inside it count as one place.
ROOT = f"{Path(__file__).parents[2]}/"

tallies = Counter()  # of this process's races, syncs and collectives
_logged = set()


def report(kind, what):
    tallies[kind] += 1
    frames = [(_file_of(frame), frame.f_code.co_name, line) for frame, line in traceback.walk_stack(sys._getframe())]
    if kind == "sync" and not _is_in_a_step(frames):
        return
    # Where ranks share a GPU, DeepSpeed copies each collective's tensors through the host, for gloo.
    if kind == "sync" and any(file == "deepspeed/comm/torch.py" and name in STAGING for file, name, _ in frames):
        return
    places = (f"{file}:{function}" for file, function, _ in frames if not file.startswith(PLUMBING))
    place = next(places, None) or f"autograd:{torch._C._current_autograd_node().name()}"
    if kind == "sync" and any((file, function) == UPDATE for file, function, _ in frames):
        place = ":".join(UPDATE)
    log = os.environ.get("SIMULATED_GPU_LOG")
    if log and (kind, what, place) not in _logged:
        _logged.add((kind, what, place))
        stack = [f"{file}:{line}" for file, _, line in frames if not file.startswith(PLUMBING)]
        with Path(log).open("a") as file:
            print(json.dumps({"kind": kind, "what": what, "place": place, "stack": stack[:12]}), file=file)


def _file_of(frame):
    return frame.f_code.co_filename.rpartition("-packages/")[2].removeprefix(ROOT)


def _is_in_a_step(frames):
    """Whether the frames are in a step, from its seeding to its line of metrics. A backward pass has its own thread."""
    in_backward_pass = torch._C._current_graph_task_id() != -1 and torch.distributed.is_initialized()
    return in_backward_pass or any((file, function) in STEP for file, function, _ in frames)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _report_from_native(kind, what):
    report(kind.decode(), what.decode())


def install():
    ctypes.c_void_p.in_dll(native.library, "report").value = ctypes.cast(_report_from_native, ctypes.c_void_p).value
