"""Settles `train.tiled_mlp`, `zero.sequence_parallel` and `zero.offload_activations`: only as far as the rows need.

They are tried once every other "auto" is at its tightest. Tiling comes first, since it only repeats some arithmetic.
Then a machine's ranks share each row. Offloading pins much RAM, and a group over several machines sends every layer's
attention over the network, so those two come last.
"""

import itertools
import math
from typing import NamedTuple, Self

from zlaunch.errors import UsageError
from zlaunch.plan.hardware import Machine
from zlaunch.plan.memory import FILL, Memory, estimate_memory, resident_share
from zlaunch.plan.workload import Workload
from zlaunch.spec import Spec

WORTHWHILE = 0.03  # A setting must save this share of the peak to be worth its time, unless it decides the fit.


class LongRows(NamedTuple):
    """Values of the three keys. They sort from the cheapest to the costliest."""

    sequence_parallel: int = 1
    offload_activations: bool = False
    tiled_mlp: bool = False

    @classmethod
    def of(cls, spec: Spec) -> Self:
        """Those of a spec, where "auto" counts as off."""
        return cls(spec.zero.ranks_per_row, spec.zero.offload_activations is True, spec.train.tiled_mlp is True)

    def applied_to(self, spec: Spec) -> Spec:
        checkpointing = self.offload_activations or spec.train.gradient_checkpointing
        return spec.but(
            train=spec.train.but(tiled_mlp=self.tiled_mlp, gradient_checkpointing=checkpointing),
            zero=spec.zero.but(sequence_parallel=self.sequence_parallel, offload_activations=self.offload_activations),
        )


def check_long_rows(spec: Spec, workload: Workload) -> None:
    """Refuses what the spec asks for and the task can't do."""
    if spec.zero.ranks_per_row > 1 and workload.split_obstacle:
        raise UsageError(f"{workload.split_obstacle}. Set it to 1, or remove it.", "zero.sequence_parallel")
    if spec.train.tiled_mlp is True and not workload.can_tile:
        raise UsageError("this model has no MLP that is known to treat each token alone. Remove it.", "train.tiled_mlp")
    if spec.zero.offload_activations is True and workload.activations.checkpointed is None:
        raise UsageError(
            "it needs gradient checkpointing, which this model does not support. Remove it.", "zero.offload_activations"
        )


def options_for(spec: Spec, workload: Workload, machine: Machine) -> dict[LongRows, Memory]:
    """The values that `spec` leaves open, cheapest first, each with the least memory that the job then needs."""
    options = {one: _least_memory(one.applied_to(spec), workload, machine) for one in _candidates(spec, workload)}
    within_ram = {one: needs for one, needs in options.items() if needs.has_ram_to_spare or not one.offload_activations}
    return within_ram or options


def cheapest_within(options: dict[LongRows, Memory], room: int) -> LongRows:
    """The first option if it fits at all, since a job that then runs out of memory is planned again.

    Otherwise the first that leaves the usual room to spare, or else the first that is about as good as any.
    """
    first = next(iter(options))
    if options[first].peak <= room:
        return first
    least = min(memory.peak for memory in options.values())
    enough = min(max(FILL * room, least * (1 + WORTHWHILE)), room if least <= room else math.inf)
    return next(one for one, memory in options.items() if memory.peak <= enough)


def _candidates(spec: Spec, workload: Workload) -> list[LongRows]:
    each = workload.activations
    given = LongRows.of(spec)
    sizes = _group_sizes(spec, workload)
    in_one_machine = max((size for size in sizes if size <= int(spec.launch.processes)), default=sizes[0])
    can_offload = spec.launch.device == "cuda" and spec.train.gradient_checkpointing and each.checkpointed
    may_offload = spec.zero.offload_activations == "auto" and bool(can_offload and each.offloaded)
    may_tile = spec.train.tiled_mlp == "auto" and each.tiled is not None
    return sorted(
        LongRows(size, offloads, tiles)
        for size in sizes
        for offloads, tiles in itertools.product(
            {given.offload_activations, given.offload_activations or (may_offload and size >= in_one_machine)},
            {given.tiled_mlp, given.tiled_mlp or may_tile},
        )
    )


def _group_sizes(spec: Spec, workload: Workload) -> list[int]:
    """A group lies within a machine, or is made of whole machines. Each of its ranks has a head of its own."""
    if spec.zero.sequence_parallel != "auto" or workload.split_obstacle:
        return [spec.zero.ranks_per_row]
    ranks, processes = spec.launch.ranks, int(spec.launch.processes)
    sizes = range(1, min(ranks, workload.attention_heads[0]) + 1)
    return [size for size in sizes if ranks % size == 0 and (processes % size == 0 or size % processes == 0)]


def _least_memory(spec: Spec, workload: Workload, machine: Machine) -> Memory:
    """What the job needs with every other "auto" at its tightest. Settings that the spec gives stay as they are."""
    train = spec.train
    if train.gradient_checkpointing == "auto":
        train = train.but(gradient_checkpointing=workload.activations.checkpointed is not None and not spec.is_custom)
    # Packed rows are also held to a number of tokens, which is always ours to choose.
    rows = 1 if train.micro_batch_size == "auto" or train.packing is True else train.micro_batch_size
    zero = spec.zero.but(resident=resident_share(spec, workload.kept_sizes, spare=0))
    tightest = spec.but(train=train.but(micro_batch_size=rows), zero=zero)
    tokens = workload.expected_tokens(tightest, rows)
    return estimate_memory(tightest, workload, machine, tokens, workload.validation_tokens(tightest, None))
