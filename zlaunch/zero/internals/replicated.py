"""Stages 1 and 2: the weights are whole on every rank, and each rank optimizes one stretch of them, laid end to end."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.utils import set_z3_leaf_module
from torch import nn

from zlaunch.compat import patch
from zlaunch.models.component import trains
from zlaunch.tensors.checkpoint import span
from zlaunch.zero.internals.stage import Piece, Stage, after_last_use, give_watchable_inputs


class Replicated(Stage):
    """ZeRO stages 1 and 2."""

    def __init__(self) -> None:
        self._in_blocks: set[nn.Parameter] = set()
        self._unreduced: set[nn.Parameter] = set()

    def add_block(self, block: nn.Module) -> None:
        set_z3_leaf_module(block, True)  # only a mark at these stages, for `Lockstep`
        if trains(block):
            parameters = [parameter for parameter in block.parameters() if parameter.requires_grad]
            self._in_blocks.update(parameters)
            give_watchable_inputs(block, trains=True)
            after_last_use(block, partial(self._reduce_in_order, parameters))

    def place(self, parameter: nn.Parameter) -> None:
        """DeepSpeed broadcasts the parameters when it starts."""

    def start(self, root: nn.Module, make_engine: Callable[[], Any]) -> None:
        # The engine would cast every parameter to the training type, a VAE's and QLoRA's scales too.
        frozen = {parameter: parameter.data for parameter in root.parameters() if not parameter.requires_grad}
        for parameter, values in frozen.items():
            dist.broadcast(values.view(-1).view(torch.uint8), src=0)
            parameter.data = values.new_empty(1)
        super().start(root, make_engine)
        for parameter, values in frozen.items():
            parameter.data = values
        optimizer = self.engine.optimizer
        self._is_bf16 = isinstance(optimizer, BF16_Optimizer)  # stage 1 has another class for it, with other names
        groups = optimizer.bf16_groups if self._is_bf16 else optimizer.bit16_groups
        self._group_of = {parameter: index for index, group in enumerate(groups) for parameter in group}
        if not self._is_bf16:
            self._process = optimizer.process_gradients
            patch(optimizer, "process_gradients", self._process_unless_in_a_block)

    def optimized_parameters(self) -> set[nn.Parameter]:
        return set(self._group_of)

    def is_unreduced(self, parameter: nn.Parameter) -> bool:
        return parameter in self._unreduced

    def masters(self) -> list[torch.Tensor]:
        optimizer = self.engine.optimizer
        return optimizer.fp32_groups_flat_partition if self._is_bf16 else optimizer.single_partition_of_fp32_groups

    def piece(self, flats: list[torch.Tensor], parameter: Any) -> Piece:
        flat = flats[self._group_of[parameter]].data
        mapping = parameter._hp_mapping
        if not mapping:
            return Piece(range(0), flat[:0])
        in_parameter = mapping.lp_fragment_address
        in_flat = mapping.hp_fragment_address
        elements = range(in_parameter.start, in_parameter.start + in_parameter.numel)
        return Piece(elements, flat[in_flat.start : in_flat.start + in_flat.numel])

    def stored_slice(self, flats: list[torch.Tensor], parameter: nn.Parameter) -> torch.Tensor:
        whole = torch.zeros(parameter.numel(), dtype=torch.float32, device=parameter.device)
        elements, values = self.piece(flats, parameter)
        whole[elements.start : elements.stop] = values
        dist.all_reduce(whole)
        stored = span(len(whole), dist.get_rank(), dist.get_world_size())
        return whole[stored.start : stored.stop].to("cpu", copy=True)

    def compute_with_masters(self) -> None:
        self.engine.optimizer.update_lp_params()

    def keep_gathered(self, parameters: Iterable[nn.Parameter]) -> None:
        """The parameters are whole already."""

    def release(self) -> None:
        """Nothing is gathered."""

    def drop(self, model: nn.Module) -> None:
        for parameter in model.parameters():
            parameter.data = parameter.new_empty(0)

    def _process_unless_in_a_block(self, parameter: nn.Parameter, group: int) -> None:
        if parameter in self._in_blocks:
            self._unreduced.add(parameter)
        else:
            self._process(parameter, group)

    def _reduce_in_order(self, parameters: list[nn.Parameter]) -> None:
        """DeepSpeed reduces gradients in the order in which they come, and would add up those of different experts."""
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if not self._is_bf16:
                self._process(parameter, self._group_of[parameter])
        self._unreduced.difference_update(parameters)
