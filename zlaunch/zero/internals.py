"""Every use of a name that DeepSpeed does not promise to keep. Check this file when its version range moves."""

from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn


def allow_cpu_ranks() -> None:
    # Otherwise start-up probes every op, and then compiles shm_comm for about a minute.
    deepspeed.ops.__compatible_ops__ = {}
    # DeepSpeed asks for fp16 instructions that few CPUs have. torch runs fp16 without them.
    get_accelerator().is_fp16_supported = lambda: True


def is_partitioned(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id")


class Partitioner:
    """Partitions parameters one at a time, from rank 0's values, through a single `zero.Init`."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._first: Any = None

    def __call__(self, parameter: nn.Parameter) -> None:
        if self._first is None:
            deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=self._config)
            self._first = parameter
        else:
            self._first.convert_to_zero_parameters([parameter])


def reduce_after_last_use(leaf: nn.Module) -> None:
    """DeepSpeed reduces a leaf's gradients after each of its backward passes. A looped model runs a block several
    times, and only the last of those passes has the gradients, so the hook that DeepSpeed registers is made to wait."""
    register, waiting = leaf.register_full_backward_hook, 0

    def count(*_: Any) -> None:
        nonlocal waiting
        is_recomputing = torch._C._current_graph_task_id() != -1
        waiting += torch.is_grad_enabled() and not is_recomputing

    def register_waiting(reduce: Callable[..., None]) -> Any:
        def reduce_if_last(*arguments: Any) -> None:
            nonlocal waiting
            waiting = max(0, waiting - 1)
            if not waiting:
                reduce(*arguments)

        return register(reduce_if_last)

    leaf.register_forward_pre_hook(count)
    vars(leaf)["register_full_backward_hook"] = register_waiting


def optimized_parameters(engine: Any) -> set[nn.Parameter]:
    return {parameter for group in engine.optimizer.fp16_groups for parameter in group}


def report_overflow_at_least_scale(engine: Any) -> None:
    """DeepSpeed would raise a bare Exception in the middle of its step."""
    engine.optimizer.loss_scaler.raise_error_at_min_scale = False


def is_at_least_scale(engine: Any) -> bool:
    scaler = engine.optimizer.loss_scaler
    return bool(scaler.dynamic and scaler.cur_scale <= scaler.min_scale)
