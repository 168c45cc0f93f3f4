"""What a language model needs, beside the exchange around attention, when a group of ranks splits its packed rows."""

import copy
import itertools
from typing import Any

import numpy as np
import torch
from torch import nn

from zlaunch.tasks.sequence_parallel import SequenceGroup


def with_fillers(lengths: list[int], group: SequenceGroup) -> list[int]:
    """The rows' lengths, and enough further rows of one token that every rank has a token. Those are never trained."""
    return lengths + [1] * (group.size - sum(lengths))


def token_bounds(lengths: list[int], group: SequenceGroup) -> list[int]:
    """0, and where each rank's part of these packed rows ends."""
    return list(itertools.accumulate(group.sizes(sum(with_fillers(lengths, group))), initial=0))


def held_of_each(lengths: list[int], group: SequenceGroup) -> list[int]:
    """How many tokens of each packed row this rank holds."""
    start, stop = token_bounds(lengths, group)[group.rank : group.rank + 2]
    return np.diff(np.cumsum([0, *lengths]).clip(start, stop)).tolist()


def sums_by_row(values: torch.Tensor, lengths: list[int], group: SequenceGroup) -> torch.Tensor:
    """For each packed row, the sum over all its tokens. `values` are those of this rank's tokens."""
    held = held_of_each(lengths, group)
    sums = torch.stack([row.sum(0) for row in values[: sum(held)].split(held)])
    return group.gather(sums[None], 0, [1] * group.size).sum(0)


def with_heads(
    layer: nn.Module, options: dict[str, Any], heads: slice, key_heads: int
) -> tuple[nn.Module, dict[str, Any]]:
    """An attention layer and its options, as they would be if it had only these query heads and so many key heads."""
    layer = copy.copy(layer)
    vars(layer)["num_key_value_groups"] = (heads.stop - heads.start) // key_heads
    if options.get("s_aux") is None:
        return layer, options
    # Each head has a sink. A view of them would outlive the gathered weights, until the backward pass.
    sinks = vars(layer)["sinks"] = options["s_aux"][heads].clone()
    return layer, options | {"s_aux": sinks}
