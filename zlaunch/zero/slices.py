"""Turns the pieces that a rank optimizes into the slices that it writes to a checkpoint, which suit every stage.

The ranks exchange them on the host, so a run can still save after its GPU has run out of memory. Each value travels
once, and a flat's members go together, so that all ranks send at the same time.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zlaunch.tensors.checkpoint import span
from zlaunch.zero.group import all_gather_objects
from zlaunch.zero.internals.stage import Stage, Values
from zlaunch.zero.mesh import all_to_all

Ranges = Sequence[Sequence[range]]  # for each parameter, the elements of each rank


def stored_slices(
    stage: Stage, sizes: Mapping[nn.Parameter, int], values: Values, hosts: Any
) -> Iterator[torch.Tensor]:
    """This rank's `span` of each parameter's `values`. `hosts` is a group for CPU tensors."""
    ranks = dist.get_world_size()
    by_rank = all_gather_objects([stage.piece(parameter).elements for parameter in sizes], hosts)
    pieces = dict(zip(sizes, zip(*by_rank, strict=True), strict=True))
    spans = {parameter: tuple(span(size, rank, ranks) for rank in range(ranks)) for parameter, size in sizes.items()}
    to_move = defaultdict(list)  # by holder
    for parameter in sizes:
        if pieces[parameter] != spans[parameter]:
            to_move[stage.holder(parameter)].append(parameter)
    arrived: dict[nn.Parameter, torch.Tensor] = {}
    for parameter in sizes:
        if members := to_move.pop(stage.holder(parameter), None):
            held, wanted = [pieces[one] for one in members], [spans[one] for one in members]
            arrived.update(zip(members, _exchange(map(values, members), held, wanted, hosts), strict=True))
        yield arrived.pop(parameter) if parameter in arrived else values(parameter)


def _exchange(own: Iterator[torch.Tensor], held: Ranges, wanted: Ranges, hosts: Any) -> list[torch.Tensor]:
    """The ranks' ranges follow each other, both those `held` and those `wanted`. So lengths are all that it needs."""
    rank = dist.get_rank()
    sent = torch.tensor([_overlaps(have[rank], want) for have, want in zip(held, wanted, strict=True)])
    received = torch.tensor([_overlaps(want[rank], have) for have, want in zip(held, wanted, strict=True)]).T
    parts = [values.cpu().split(lengths) for values, lengths in zip(own, sent.tolist(), strict=True)]
    joined = torch.cat([part for to_a_rank in zip(*parts, strict=True) for part in to_a_rank])
    del parts
    joined = all_to_all(joined, sent.sum(0).tolist(), received.sum(1).tolist(), hosts)
    from_each = joined.split(received.flatten().tolist())
    return [torch.cat(from_each[number :: len(held)]) for number in range(len(held))]


def _overlaps(elements: range, others: Sequence[range]) -> list[int]:
    return [max(0, min(elements.stop, other.stop) - max(elements.start, other.start)) for other in others]
