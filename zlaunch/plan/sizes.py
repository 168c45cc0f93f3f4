"""The parameter counts of a job, from its unloaded models."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from zlaunch.weights.component import Component, parameter_uses

LEAST_BUCKET = 10_000_000  # below this, a collective's latency outweighs its size
OPTIMIZER_SLICE = 100_000_000  # the optimizer steps through this many values at once, and copies as many


@dataclass(frozen=True)
class Sizes:
    parameters: int
    trainable: int
    largest_block: int
    largest_tensor: int
    packed: int = 0  # of the parameters
    frozen_bytes: int = 0  # each in its own type
    largest_trained_tensor: int = 0
    largest_trained_block: int = 0  # of what trains in one
    shared_trained: int = 0  # of what trains, and has several uses
    largest_outside_blocks: int = 0  # tensor, such as an embedding
    largest_inside_blocks: int = 0  # tensor
    packed_itemsize: float = 0  # the mean bytes of a block's elements, where some of them are packed
    buffer_bytes: int = 0
    tensors: int = 0

    @classmethod
    def of(cls, components: Iterable[Component]) -> "Sizes":
        components = list(components)
        parameters = {parameter for component in components for parameter in component.module.parameters()}
        uses = sum((parameter_uses(component.module) for component in components), Counter[torch.Tensor]())
        blocks = [block for component in components for block in component.blocks()]
        largest_tensor = max(parameter.numel() for parameter in parameters)
        packed = sum(component.packed for component in components)
        inside = {parameter for block in blocks for parameter in block.parameters()}
        buffers = {buffer for component in components for buffer in component.module.buffers()}
        return cls(
            parameters=_count(parameters) + unpacked_surplus(packed),
            packed=packed,
            trainable=_count(parameter for parameter in parameters if parameter.requires_grad),
            largest_block=max((_count(block.parameters()) for block in blocks), default=largest_tensor),
            largest_tensor=largest_tensor,
            frozen_bytes=sum(parameter.nbytes for parameter in parameters if not parameter.requires_grad),
            largest_trained_tensor=max((own.numel() for own in parameters if own.requires_grad), default=0),
            largest_outside_blocks=max((own.numel() for own in parameters - inside), default=0),
            largest_inside_blocks=max((own.numel() for own in inside), default=0),
            packed_itemsize=sum(own.nbytes for own in inside) / _count(inside) if packed else 0,
            buffer_bytes=sum(buffer.nbytes for buffer in buffers),
            tensors=len(parameters) + len(buffers),
            shared_trained=_count(own for own, count in uses.items() if count > 1 and own.requires_grad),
            largest_trained_block=max(
                (_count(own for own in block.parameters() if own.requires_grad) for block in blocks), default=0
            ),
        )

    @property
    def reduce_bucket(self) -> int:
        return min(self.trainable, max(self.largest_block, LEAST_BUCKET))

    @property
    def optimizer_slice(self) -> int:
        return min(self.trainable, OPTIMIZER_SLICE)

    @property
    def gathered(self) -> int:
        """The limit on prefetching: an embedding or a head, beside a block that runs and one that arrives."""
        return self.largest_outside_blocks + 2 * self.largest_block


def unpacked_surplus(packed: int) -> int:
    """Packed weights count as themselves, not as their bytes and scales."""
    return packed - packed // 2 - packed // 64


def _count(parameters: Iterable[torch.Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
