"""All that a plan must know of a task. Settings that change neither models nor data can be tried against it."""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np
import torch

from zlaunch.data.batches import Examples, RowIndices, Search, balance_by_tokens
from zlaunch.models.component import Component, parameter_uses
from zlaunch.spec import Spec
from zlaunch.spec.schema import TrainSpec
from zlaunch.tasks.base import Activations, Task

# MERGED plan.sizes: The parameter counts of a job, from its unloaded models.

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


DEVIATIONS = 4  # of the load of a micro-batch: about one in 30,000 is heavier
ROWS_DEALT = 256  # of the fullest steps, for each plan that is tried


@dataclass(frozen=True)
class Needs:
    sizes: Sizes
    kept: Sizes  # without the models that are freed before step 1
    activations: Activations
    examples: int
    has_companions: bool
    lengths: RowIndices  # of the rows, in tokens or pixels, longest first
    trained_share: float  # of those tokens
    longest_validation: int
    validation_rows: int = 0
    fullest_steps: tuple[RowIndices, ...] = ()  # the lengths of their rows, where rows are packed

    @cached_property
    def _spread(self) -> tuple[float, float]:
        return float(self.lengths.mean()), float(self.lengths.std())

    @classmethod
    def of(cls, task: Task) -> "Needs":
        components, examples = list(task.components.values()), task.examples
        sizes, kept = Sizes.of(components), [component for component in components if component.is_kept]
        return cls(
            sizes=sizes,
            kept=sizes if len(kept) == len(components) else Sizes.of(kept),
            activations=task.activations,
            examples=len(examples),
            has_companions=bool(examples.companions),
            lengths=np.sort(examples.sizes)[::-1],
            trained_share=float((examples.targets / examples.sizes).max()) if task.unit == "tokens" else 1,
            longest_validation=int(task.validation.sizes.max()) if task.validation else 0,
            validation_rows=len(task.validation or ()),
            fullest_steps=_fullest_steps(task.spec, examples) if task.spec.train.packing is True else (),
        )

    def cut_to(self, longest: int) -> "Needs":
        """With longer rows truncated."""
        return replace(
            self,
            lengths=np.minimum(self.lengths, longest),
            longest_validation=min(self.longest_validation, longest),
            fullest_steps=tuple(np.minimum(lengths, longest) for lengths in self.fullest_steps),
        )

    @property
    def longest(self) -> int:
        return int(self.lengths[0])

    def rows_per_step(self, spec: Spec) -> int:
        return spec.train.batch_size * (2 if self.has_companions else 1)

    def load(self, spec: Spec, rows: int) -> int:
        """The tokens or pixels of the heaviest micro-batch that is to be expected, of at most that many rows."""
        in_a_step = min(self.rows_per_step(spec), self.examples * (2 if self.has_companions else 1))
        share = math.ceil(in_a_step / spec.launch.ranks)
        if spec.train.packing is not True:
            return min(rows, share) * self.longest
        # A step's rows are dealt so that all micro-batches have nearly equal tokens.
        mean, deviation = self._spread
        step = min(in_a_step * mean + DEVIATIONS * deviation * math.sqrt(in_a_step), self.lengths[:in_a_step].sum())
        each = step / in_a_step * min(rows, share)
        return math.ceil(min(max(each, self.longest), self.lengths[:rows].sum()))

    def micro_batch(self, spec: Spec, most_tokens: int | None) -> int:
        """The heaviest. Rows that are sorted by length, or a few that are far longer, make it more than expected."""
        load = self.load(spec, rows := int(spec.train.micro_batch_size))
        for lengths in self.fullest_steps:
            hands = balance_by_tokens(np.arange(len(lengths)), lengths, spec.launch.ranks, rows, sys.maxsize)
            load = max(load, *(int(lengths[batch.rows].sum()) for hand in hands for batch in hand))
        return min(load, most_tokens or load)

    def validation_micro_batch(self, spec: Spec, most_tokens: int | None) -> int:
        rows = min(int(spec.train.micro_batch_size), math.ceil(self.validation_rows / spec.launch.ranks))
        return max(self.longest_validation, min(rows * self.longest_validation, most_tokens or sys.maxsize))


def steps_of(train: TrainSpec, examples: int) -> int:
    return train.steps or math.ceil(Fraction(str(train.epochs)) * math.ceil(examples / train.batch_size))


def _fullest_steps(spec: Spec, examples: Examples) -> tuple[RowIndices, ...]:
    train = spec.train
    steps = examples.steps(train.batch_size, train.seed, spec.data.shuffle)
    schedule = enumerate(itertools.islice(steps, steps_of(train, len(examples))))
    fullest = Search(examples, spec.launch.ranks, train.batch_size, None).fullest(schedule, ROWS_DEALT)
    return tuple(examples.sizes[rows] for _, rows in fullest)
