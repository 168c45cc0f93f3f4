"""`Workload`: all that a plan must know of a task.

Settings that change neither the models nor the steps' rows can be tried against it, without building the task again.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from zlaunch.data.batches import Examples, HeaviestSearch, RowIndices, balance_by_tokens
from zlaunch.data.timetable import Timetable
from zlaunch.models.component import Component, parameter_uses
from zlaunch.models.roles import hidden_matrices, large_tensors
from zlaunch.models.tiling import tiled_layers
from zlaunch.spec import Spec
from zlaunch.tasks.base import Activations, Task

LEAST_BUCKET = 10_000_000  # Below this, a collective's latency outweighs its size.
OPTIMIZER_SLICE = 100_000_000  # The optimizer steps through this many values at once, and copies as many.
DEVIATIONS = 4  # of a step's tokens, so that about one step in 30,000 has more
ROWS_BALANCED = 256  # So many rows of the fullest steps are split over the ranks, for each plan that is tried.


@dataclass(frozen=True)
class ModelSizes:
    """The parameter counts of a job, from its unloaded models. They are in elements, unless named as bytes."""

    parameters: int
    trainable: int
    largest_block: int
    largest_tensor: int
    frozen_bytes: int = 0  # each parameter in its stored type
    whole_bytes: int = 0  # of the frozen models that are never partitioned, which `frozen_bytes` leaves out
    largest_trained_tensor: int = 0
    largest_trained_block: int = 0  # the most that trains in one block
    shared_trained: int = 0  # what trains and has several uses, as a tied embedding does
    largest_outside_blocks: int = 0  # tensor, such as an embedding
    largest_inside_blocks: int = 0  # tensor
    quantized_itemsize: float = 0  # the mean bytes of a block's elements, where some of them are quantized
    buffer_bytes: int = 0
    tensors: int = 0
    hidden_matrices: int = 0  # of what trains, for Muon
    large_tensors: int = 0  # likewise, for 8-bit moments
    largest_hidden_matrix: int = 0
    quantizing_bytes: int = 0  # the most that it takes to quantize one weight

    @classmethod
    def of(cls, components: Iterable[Component]) -> "ModelSizes":
        components = list(components)
        parameters = {parameter for component in components for parameter in component.module.parameters()}
        trained = {parameter for parameter in parameters if parameter.requires_grad}
        uses = sum((parameter_uses(component.module) for component in components), Counter[torch.Tensor]())
        whole = {parameter for one in components if one.is_whole for parameter in one.module.parameters()}
        blocks = [set(block.parameters()) for one in components if not one.is_whole for block in one.blocks()]
        inside = {parameter for block in blocks for parameter in block}
        buffers = {buffer for component in components for buffer in component.module.buffers()}
        quantized = sum(component.quantized_parameters for component in components)
        packed = sum(component.packed_elements for component in components)
        matrices = {parameter for component in components for parameter in hidden_matrices(component.module)}
        large = {parameter for component in components for parameter in large_tensors(component.module)}
        return cls(
            parameters=_count(parameters) - packed + quantized,
            trainable=_count(trained),
            largest_block=max(map(_count, blocks), default=_largest(parameters - whole)),
            largest_tensor=_largest(parameters),
            frozen_bytes=_bytes(parameters - trained - whole),
            whole_bytes=_bytes(whole),
            largest_trained_tensor=_largest(trained),
            largest_trained_block=max((_count(block & trained) for block in blocks), default=0),
            shared_trained=_count(parameter for parameter in trained if uses[parameter] > 1),
            largest_outside_blocks=_largest(parameters - inside - whole),
            largest_inside_blocks=_largest(inside),
            quantized_itemsize=_bytes(inside) / _count(inside) if quantized and inside else 0,
            buffer_bytes=_bytes(buffers),
            tensors=len(parameters) + len(buffers),
            hidden_matrices=_count(matrices),
            large_tensors=_count(large),
            largest_hidden_matrix=_largest(matrices),
            quantizing_bytes=max(component.quantizing_bytes for component in components),
        )

    @property
    def reduce_bucket(self) -> int:
        return min(self.trainable, max(self.largest_block, LEAST_BUCKET))

    @property
    def optimizer_slice(self) -> int:
        return min(self.trainable, OPTIMIZER_SLICE)

    @property
    def max_live_parameters(self) -> int:
        """The limit on prefetching: an embedding or a head, beside a block that runs and one that arrives."""
        return self.largest_outside_blocks + 2 * self.largest_block


@dataclass(frozen=True)
class Workload:
    """The sizes of a task's models, activations and data. For diffusion, read "pixels" for "tokens"."""

    sizes: ModelSizes
    kept_sizes: ModelSizes  # without the models that only fill a cache
    activations: Activations
    timetable: Timetable
    examples: int
    rows_per_example: int  # 2 where each has a companion, as a DreamBooth image has its class image, or its copies
    lengths: RowIndices  # the tokens of each row, longest first
    trained_share: float  # of a row's tokens, at most
    longest_validation: int  # or the longest row that a rollout runs, likewise with no gradients
    sequences: int = 1  # in one row
    validation_rows: int = 0
    rollout_rows: int = 0  # how many a rollout runs in a step, if it runs them as validation does
    fullest_steps: tuple[RowIndices, ...] = ()  # the lengths of their rows, where sequences are packed
    staged: Mapping[str, ModelSizes] = field(default_factory=dict)  # of each model that `Task.encode` runs
    generating: ModelSizes | None = None  # of the model that samples in a rollout
    sample_size: tuple[int, int] = (0, 0)
    split_obstacle: str | None = None  # why ranks can't share a row
    attention_heads: tuple[int, int] = (1, 1)  # of queries and of keys, where they can
    can_tile: bool = True  # It is looked into only where the spec asks for tiles.

    @classmethod
    def of(cls, task: Task) -> "Workload":
        examples = task.examples
        timetable = Timetable(task.spec, examples, len(task.validation or ()))
        sizes = ModelSizes.of(task.components.values())
        kept = [component for component in task.components.values() if component.is_kept]
        staged = {
            name: one for name, one in task.components.items() if not one.is_kept or name in task.activations.encoding
        }
        obstacle = task.split_obstacle()
        longest_rollout_row = task.longest_rollout_row()
        generation = task.activations.generation
        return cls(
            sizes=sizes,
            kept_sizes=sizes if len(kept) == len(task.components) else ModelSizes.of(kept),
            activations=task.activations,
            timetable=timetable,
            examples=len(examples),
            rows_per_example=2 if examples.companions else examples.copies,
            lengths=np.sort(examples.sizes)[::-1].repeat(examples.copies),
            trained_share=float((examples.targets / examples.sizes).max()) if task.unit == "tokens" else 1,
            longest_validation=max(int(task.validation.sizes.max()) if task.validation else 0, longest_rollout_row),
            rollout_rows=timetable.examples_per_step if longest_rollout_row else 0,
            sequences=task.sequences,
            validation_rows=len(task.validation) * task.validation.copies if task.validation else 0,
            fullest_steps=_fullest_steps(task.spec, examples, timetable) if task.spec.train.packing is True else (),
            staged={name: ModelSizes.of([component]) for name, component in staged.items()},
            generating=ModelSizes.of([task.components[generation.component]]) if generation else None,
            sample_size=task.sample_size(),
            split_obstacle=obstacle,
            attention_heads=(1, 1) if obstacle else task.attention_heads(),
            can_tile=task.spec.train.tiled_mlp is not True or bool(tiled_layers(task.components.values())),
        )

    def cut_to(self, longest: int) -> "Workload":
        """The same workload with its longer rows truncated."""
        return replace(
            self,
            timetable=self.timetable.cut_to(longest),
            lengths=np.minimum(self.lengths, longest),
            longest_validation=min(self.longest_validation, longest),
            fullest_steps=tuple(np.minimum(lengths, longest) for lengths in self.fullest_steps),
        )

    @property
    def longest(self) -> int:
        return int(self.lengths[0])

    @property
    def rows_per_step(self) -> int:
        return self.timetable.examples_per_step * self.rows_per_example

    def expected_tokens(self, spec: Spec, rows: int) -> int:
        """The tokens of the heaviest micro-batch of at most `rows` rows, from the statistics of the lengths alone."""
        in_a_step = min(self.timetable.examples_per_step, self.examples) * self.rows_per_example
        share = math.ceil(in_a_step / spec.data_ranks)
        if spec.train.packing is not True:
            return min(rows, share) * self.longest
        # A step's rows are balanced by tokens, so all micro-batches have nearly equally many.
        if spec.train.batch_tokens:
            step: float = min(spec.train.batch_tokens, int(self.lengths.sum()))
            each = self.longest + (step - self.longest) / spec.data_ranks  # The last row may tip the balance.
        else:
            mean, deviation = self._mean_and_deviation
            step = min(in_a_step * mean + DEVIATIONS * deviation * math.sqrt(in_a_step), self.lengths[:in_a_step].sum())
            each = step / in_a_step * min(rows, share)
        return math.ceil(min(max(each, self.longest), self.lengths[:rows].sum()))

    def micro_batch_tokens(self, spec: Spec, most_tokens: int | None) -> int:
        """The tokens of the heaviest micro-batch. Sorted rows, or a few very long ones, make it more than expected."""
        if most_tokens and self.lengths[-2:].sum() > most_tokens:  # No two rows go together.
            return self.longest
        rows = int(spec.train.micro_batch_size)
        tokens = self.expected_tokens(spec, rows)
        for lengths in self.fullest_steps:
            by_rank = balance_by_tokens(np.arange(len(lengths)), lengths, spec.data_ranks, rows, sys.maxsize)
            tokens = max(tokens, *(int(lengths[batch.rows].sum()) for batches in by_rank for batch in batches))
        return min(tokens, most_tokens or tokens)

    def validation_tokens(self, spec: Spec, most_tokens: int | None) -> int:
        """The tokens of the heaviest micro-batch of the validation rows."""
        share = math.ceil(max(self.validation_rows, self.rollout_rows) / spec.data_ranks)
        rows = min(int(spec.train.micro_batch_size), share)
        return max(self.longest_validation, min(rows * self.longest_validation, most_tokens or sys.maxsize))

    @cached_property
    def _mean_and_deviation(self) -> tuple[float, float]:
        return float(self.lengths.mean()), float(self.lengths.std())


def _fullest_steps(spec: Spec, examples: Examples, timetable: Timetable) -> tuple[RowIndices, ...]:
    search = HeaviestSearch(examples, spec.data_ranks, timetable.examples_per_step, None)
    fullest = search.fullest(timetable.rows(), ROWS_BALANCED)
    return tuple(examples.sizes[rows].repeat(examples.copies) for _, rows in fullest)


def _count(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _largest(tensors: Iterable[torch.Tensor]) -> int:
    return max((tensor.numel() for tensor in tensors), default=0)
