"""Every use of a name that DeepSpeed does not promise to keep. `compat/names.py` lists them."""

from importlib import import_module

import torch
from deepspeed.accelerator import get_accelerator

from zlaunch.compat import patch


def allow_cpu_ranks() -> None:
    # Otherwise start-up probes every op, and then compiles shm_comm for about a minute.
    patch(import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)
    # DeepSpeed asks for fp16 instructions that few CPUs have. torch runs fp16 without them.
    patch(get_accelerator(), "is_fp16_supported", lambda: True)


def is_partitioned(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id")
