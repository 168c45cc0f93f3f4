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


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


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


class _OnGradients(torch.autograd.Function):
    """Passes tensors through, and calls back once their gradients exist."""

    @staticmethod
    def forward(context: Any, callback: Callable[[], None], *tensors: torch.Tensor) -> Any:
        context.callback = callback
        context.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        context.callback()
        return None, *gradients


def reduce_after_last_use(leaf: nn.Module) -> None:
    """Stands in for the backward hook in which DeepSpeed reduces a leaf's gradients.

    torch's hook needs the gradient to come through what the leaf returned, and a hidden state that transformers has
    recorded goes around that. It also fires for each use of a looped block, and only the last has the gradients.
    """
    waiting = 0

    def register(reduce: Callable[..., None]) -> Any:
        def reduce_if_last() -> None:
            nonlocal waiting
            waiting = max(0, waiting - 1)
            if not waiting:
                reduce(leaf, (), ())

        def watch(_leaf: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            nonlocal waiting
            places = [at for at, value in enumerate(args) if torch.is_tensor(value) and value.requires_grad]
            if not places or not torch.is_grad_enabled():
                return args
            waiting += not is_in_backward_pass()  # not when a checkpoint is recomputed
            watched = dict(zip(places, _OnGradients.apply(reduce_if_last, *(args[at] for at in places)), strict=True))
            return tuple(watched.get(at, value) for at, value in enumerate(args))

        return leaf.register_forward_pre_hook(watch)

    vars(leaf)["register_full_backward_hook"] = register


def optimized_parameters(engine: Any) -> set[nn.Parameter]:
    return {parameter for group in engine.optimizer.fp16_groups for parameter in group}


def report_overflow_at_least_scale(engine: Any) -> None:
    """DeepSpeed would raise a bare Exception in the middle of its step."""
    engine.optimizer.loss_scaler.raise_error_at_min_scale = False


def is_at_least_scale(engine: Any) -> bool:
    scaler = engine.optimizer.loss_scaler
    return bool(scaler.dynamic and scaler.cur_scale <= scaler.min_scale)


def master_slices(engine: Any) -> list[torch.Tensor]:
    """This rank's fp32 copy of what trains, in a few flat pieces."""
    return [flat.data for flat in engine.optimizer.fp32_partitioned_groups_flat]


def slice_within(engine: Any, flats: list[torch.Tensor], parameter: nn.Parameter) -> torch.Tensor:
    """A view of this rank's padded slice of `parameter`, in `master_slices` or anything laid out like them."""
    index, start, length = engine.optimizer.grad_position[engine.optimizer.get_param_id(parameter)]
    return flats[index][start : start + length]


def adam_states(engine: Any) -> list[dict[str, torch.Tensor]]:
    """The optimizer's own dictionary for each of `master_slices`. They are empty until the first update."""
    return [engine.optimizer.optimizer.state[flat] for flat in engine.optimizer.fp32_partitioned_groups_flat]


def loss_scale_state(engine: Any) -> dict[str, int | float]:
    scaler = engine.optimizer.loss_scaler
    names = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis") if scaler.dynamic else ()
    return {name: getattr(scaler, name) for name in names}


def set_loss_scale_state(engine: Any, state: dict[str, int | float]) -> None:
    for name in loss_scale_state(engine):
        setattr(engine.optimizer.loss_scaler, name, state[name])


def compute_with_masters(engine: Any) -> None:
    """Passes a change of `master_slices` on to the weights that the models use."""
    engine.empty_partition_cache()
    for index in range(len(engine.optimizer.fp32_partitioned_groups_flat)):
        engine.optimizer._reassign_or_swap_out_partitioned_parameters(index)


def drop_partitions(engine: Any, model: nn.Module) -> None:
    """Frees a frozen model's slices, and sees that DeepSpeed never gathers them again."""
    engine.empty_partition_cache()
    coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
    if not coordinator.is_invalid_trace():  # it would prefetch by the order of earlier calls
        coordinator._invalidate_trace()
    dropped: set[Any] = set(model.parameters())
    engine.optimizer.persistent_parameters[:] = [p for p in engine.optimizer.persistent_parameters if p not in dropped]
    for parameter in dropped:
        parameter.ds_tensor.data = parameter.ds_tensor.new_empty(0)
