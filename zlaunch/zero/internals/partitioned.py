"""Stage 3: each rank holds a slice of every parameter."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import set_z3_leaf_module
from torch import nn

from zlaunch.compat import patch
from zlaunch.compat.pytorch import all_gather_single, version_of, view_base
from zlaunch.models.component import trains
from zlaunch.tensors.checkpoint import span
from zlaunch.zero.internals import is_partitioned
from zlaunch.zero.internals.stage import Piece, Stage, after_last_use, give_watchable_inputs


class Partitioned(Stage):
    """ZeRO stage 3."""

    def __init__(self, config: dict[str, Any]) -> None:
        # DeepSpeed's F.linear keeps the input of every frozen layer, and is slow. `_saving_no_weights` does its job.
        self._config = config | {"zero_optimization": config["zero_optimization"] | {"memory_efficient_linear": False}}
        self._gathers = dist.get_world_size() > 1 or "offload_param" in config["zero_optimization"]
        self._first: Any = None

    def add_block(self, block: nn.Module) -> None:
        """The block becomes a ZeRO-3 leaf, so it is also gathered in one collective."""
        set_z3_leaf_module(block, True)
        give_watchable_inputs(block, trains(block))
        if trains(block):
            patch(
                block, "register_full_backward_hook", lambda hook: after_last_use(block, partial(hook, block, (), ()))
            )

    def place(self, parameter: nn.Parameter) -> None:
        """All parameters go through a single `zero.Init`."""
        if self._first is None:
            deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=self._config)
            self._first = parameter
        else:
            self._first.convert_to_zero_parameters([parameter])

    def forward_context(self) -> AbstractContextManager[None]:
        return _saving_no_weights() if self._gathers else nullcontext()

    def optimized_parameters(self) -> set[nn.Parameter]:
        return {parameter for group in self.engine.optimizer.fp16_groups for parameter in group}

    def is_unreduced(self, parameter: nn.Parameter) -> bool:
        return parameter.grad is not None  # DeepSpeed takes each gradient away as it reduces it

    def masters(self) -> list[torch.Tensor]:
        return self.engine.optimizer.fp32_partitioned_groups_flat

    def piece(self, flats: list[torch.Tensor], parameter: Any) -> Piece:
        index, start, _ = self.engine.optimizer.grad_position[self.engine.optimizer.get_param_id(parameter)]
        elements = span(parameter.ds_numel, dist.get_rank(), dist.get_world_size())
        return Piece(elements, flats[index].data[start : start + len(elements)])

    def stored_slice(self, flats: list[torch.Tensor], parameter: nn.Parameter) -> torch.Tensor:
        return self.piece(flats, parameter).values

    def compute_with_masters(self) -> None:
        self.release()
        for index in range(len(self.masters())):
            self.engine.optimizer._reassign_or_swap_out_partitioned_parameters(index)
        get_accelerator().synchronize()  # The stream that gathers does not wait for the one that wrote.

    def keep_gathered(self, parameters: Iterable[Any]) -> None:
        """Frozen parameters stay for good. Those that train stay from their first use until they change.

        No setting of DeepSpeed does this: it lets go of all weights at each update, the persistent ones too.
        """
        self.release()
        offload = self.engine.optimizer.parameter_offload
        kept = list(parameters)
        self._gathers &= len(kept) < len(list(self.engine.module.parameters()))
        partitions = {parameter: parameter.partition for parameter in kept}
        trained = [parameter for parameter in kept if parameter.requires_grad]
        for parameter in kept:
            patch(parameter, "partition", _stay)
            if not parameter.requires_grad:
                _gather_around_its_slice(parameter)
        _leave_out_of_the_live_count(offload.get_param_coordinator(), set(kept))
        others: Any = nn.ParameterList(
            p for p in self.engine.module.parameters() if p.requires_grad or p not in partitions
        )
        others.ds_external_parameters = tuple

        def release_the_others() -> None:
            for parameter in trained:
                patch(parameter, "partition", partitions[parameter])
            offload.get_param_coordinator().release_and_reset_all(others)
            for parameter in trained:
                patch(parameter, "partition", _stay)

        patch(offload, "partition_all_parameters", release_the_others)

    def release(self) -> None:
        self.engine.optimizer.empty_partition_cache()  # The engine's also collects garbage, which takes far longer.

    def drop(self, model: nn.Module) -> None:
        """DeepSpeed must never gather the dropped model again."""
        self.release()
        optimizer = self.engine.optimizer
        coordinator = optimizer.parameter_offload.get_param_coordinator()
        if not coordinator.is_invalid_trace():  # It would prefetch by the order of earlier calls.
            coordinator._invalidate_trace()
        dropped: set[Any] = set(model.parameters())
        optimizer.persistent_parameters[:] = [p for p in optimizer.persistent_parameters if p not in dropped]
        for parameter in dropped:
            parameter.ds_tensor.data = parameter.ds_tensor.new_empty(0)


def _stay(*_: Any, **__: Any) -> None:
    pass


def _leave_out_of_the_live_count(coordinator: Any, resident: set[Any]) -> None:
    """DeepSpeed prefetches while its count of gathered elements is under a limit. It would subtract a resident weight
    after each use, and so come to prefetch all the others at once."""
    prefix = "_PartitionedParameterCoordinator"
    count, gather, release = (
        prefix + name for name in ("__n_available_params", "__all_gather_params", "__release_param")
    )
    stock_gather = getattr(coordinator, gather)
    stock_release = getattr(coordinator, release)

    def gather_uncounted(parameters: Any, *arguments: Any) -> None:
        arriving = (one for one in parameters if one in resident and one.ds_status == ZeroParamStatus.NOT_AVAILABLE)
        patch(coordinator, count, getattr(coordinator, count) - sum(one.ds_numel for one in arriving))
        stock_gather(parameters, *arguments)

    def release_uncounted(parameter: Any, *arguments: Any) -> None:
        if parameter not in resident:
            stock_release(parameter, *arguments)
        elif parameter.partition is not _stay:
            parameter.partition()

    patch(coordinator, gather, gather_uncounted)
    patch(coordinator, release, release_uncounted)


def _gather_around_its_slice(parameter: Any) -> None:
    """The slice becomes a view of the whole, and so takes no memory of its own."""
    local = parameter.ds_tensor
    whole = local.new_empty(dist.get_world_size(), len(local))
    all_gather_single(whole.view(-1), local)
    local.data = whole[dist.get_rank()]
    parameter.data = whole.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
    patch(parameter, "ds_status", ZeroParamStatus.AVAILABLE)


class _ViewOfWeight(NamedTuple):
    parameter: Any
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


def _saving_no_weights() -> torch.autograd.graph.saved_tensors_hooks:
    """Keeps autograd from holding on to gathered weights.

    An operation may save a view of a weight for the backward pass, as a linear layer does its transpose. That view
    would keep the gathered storage alive after DeepSpeed has released it, and by the end of the pass the whole model's.
    Inside, such a view is saved as its place in the parameter, and is made again from the next gathered copy.
    """
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: torch.Tensor) -> Any:
    base = view_base(tensor)
    weight = tensor if base is None else base
    # A view that was taken of an earlier gathered copy is kept as it is.
    if is_partitioned(weight) and weight.dtype == tensor.dtype and weight.untyped_storage() is tensor.untyped_storage():
        offset = int(tensor.storage_offset() - weight.storage_offset())
        return _ViewOfWeight(weight, tensor.shape, tensor.stride(), offset)
    return tensor.detach(), version_of(tensor)


def _unpack(saved: Any) -> torch.Tensor:
    if isinstance(saved, _ViewOfWeight):
        whole = _whole(saved.parameter)
        return whole.as_strided(saved.shape, saved.stride, whole.storage_offset() + saved.offset)
    tensor, version = saved
    if version_of(tensor) != version:  # torch leaves this check to the hooks
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} that the backward pass needs has been modified by an inplace "
            "operation. Change a copy of it instead."
        )
    return tensor


def _whole(parameter: Any) -> torch.Tensor:
    if parameter.ds_status == ZeroParamStatus.AVAILABLE:
        return parameter.data
    # The gradient has come around the module's output, where DeepSpeed would have gathered its weights.
    local = parameter.ds_tensor.to(parameter.device)
    whole = local.new_empty(dist.get_world_size() * len(local))
    all_gather_single(whole, local)
    return whole
