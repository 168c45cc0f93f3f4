"""Stage 3: each rank holds a slice of every parameter."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import set_z3_leaf_module
from torch import nn

from zlaunch.compat import patch
from zlaunch.compat.pytorch import all_gather_single
from zlaunch.weights.checkpoint import span
from zlaunch.weights.component import trains
from zlaunch.zero.internals.blocks import after_last_use, give_watchable_inputs
from zlaunch.zero.internals.saved import saving_no_weights
from zlaunch.zero.internals.stage import Piece, Stage


class Partitioned(Stage):
    def __init__(self, config: dict[str, Any]) -> None:
        # DeepSpeed's own F.linear keeps the input of every frozen layer, and is slow. `saving_no_weights` does its job.
        self._config = config | {"zero_optimization": config["zero_optimization"] | {"memory_efficient_linear": False}}
        self._gathers = dist.get_world_size() > 1 or "offload_param" in config["zero_optimization"]
        self._first: Any = None

    def add_block(self, block: nn.Module) -> None:
        """As a leaf, it is also gathered in one collective."""
        set_z3_leaf_module(block, True)
        give_watchable_inputs(block, trains(block))
        if trains(block):
            patch(
                block, "register_full_backward_hook", lambda hook: after_last_use(block, partial(hook, block, (), ()))
            )

    def place(self, parameter: nn.Parameter) -> None:
        """All go through a single `zero.Init`."""
        if self._first is None:
            deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=self._config)
            self._first = parameter
        else:
            self._first.convert_to_zero_parameters([parameter])

    def forward_context(self) -> AbstractContextManager[None]:
        return saving_no_weights() if self._gathers else nullcontext()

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
        get_accelerator().synchronize()  # the stream that gathers does not wait for the one that wrote

    def keep_gathered(self, parameters: Iterable[Any]) -> None:
        """Frozen ones stay for good. Those that train stay from their first use until they change.

        No setting of DeepSpeed does this: it lets go of all weights at each update, the persistent ones too.
        """
        self.release()
        offload, kept = self.engine.optimizer.parameter_offload, list(parameters)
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
        self.engine.optimizer.empty_partition_cache()  # the engine's also collects garbage, which takes far longer

    def drop(self, model: nn.Module) -> None:
        """DeepSpeed must never gather it again."""
        self.release()
        optimizer = self.engine.optimizer
        coordinator = optimizer.parameter_offload.get_param_coordinator()
        if not coordinator.is_invalid_trace():  # it would prefetch by the order of earlier calls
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
    stock_gather, stock_release = getattr(coordinator, gather), getattr(coordinator, release)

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
    own = parameter.ds_tensor
    whole = own.new_empty(dist.get_world_size(), len(own))
    all_gather_single(whole.view(-1), own)
    own.data, parameter.data = whole[dist.get_rank()], whole.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
    patch(parameter, "ds_status", ZeroParamStatus.AVAILABLE)
