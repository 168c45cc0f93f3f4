"""Every use of a name that DeepSpeed does not promise to keep. Check this package when its version range moves."""

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator


def allow_cpu_ranks() -> None:
    # Otherwise start-up probes every op, and then compiles shm_comm for about a minute.
    deepspeed.ops.__compatible_ops__ = {}
    # DeepSpeed asks for fp16 instructions that few CPUs have. torch runs fp16 without them.
    get_accelerator().is_fp16_supported = lambda: True


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_partitioned(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id")
