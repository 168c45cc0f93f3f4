"""Sequence parallelism, as in DeepSpeed Ulysses: the operations with which a task splits a sequence over a group.

Each rank holds a part of the tokens. Around attention, an all-to-all trades that for all the tokens of some heads.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# It sends so many of a flat tensor's values to each rank, gets so many from each, and returns those end to end.
AllToAll = Callable[[torch.Tensor, list[int], list[int]], torch.Tensor]


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that share each micro-batch. All must make the same calls, and none of the calls waits for a device.

    Every rank's loss is that of the whole micro-batch. The loop takes their mean, so each operation's backward pass
    sums what the ranks give it.
    """

    rank: int = 0
    size: int = 1
    all_to_all: AllToAll = lambda values, _sent, _received: values

    def sizes(self, count: int) -> list[int]:
        """How many of `count` tokens each rank holds. They differ by at most one."""
        return [part.stop - part.start for part in self._parts(count)]

    def part(self, count: int) -> slice:
        """Those of `count` tokens that this rank holds."""
        return self._parts(count)[self.rank]

    def heads(self, count: int) -> slice:
        """Those of `count` query heads that this rank attends with."""
        return self._heads(count)[self.rank]

    def key_heads(self, heads: int, count: int) -> list[int]:
        """Those of `count` key heads that this rank attends with. Some repeat, if its queries share them unequally."""
        used = [head * count // heads for head in range(heads)[self.heads(heads)]]
        return used[:: math.gcd(*Counter(used).values())]

    def split(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """This rank's part of a tensor that every rank has. It is a view."""
        part = self.part(whole.shape[dim])
        return whole.narrow(dim, part.start, part.stop - part.start)

    def gather(self, part: torch.Tensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
        """All the ranks' parts, joined along `dim`, where they have these `sizes`."""
        part = part.movedim(dim, 0)
        width = math.prod(part.shape[1:])
        sent = part.flatten().repeat(self.size)
        whole = _Exchange.apply(sent, [part.numel()] * self.size, [size * width for size in sizes], self.all_to_all)
        return whole.view(sum(sizes), *part.shape[1:]).movedim(0, dim)

    def to_heads(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sizes: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Trades this rank's tokens of all heads for all tokens of its `heads`. `sizes` are each rank's tokens.

        The tensors are of shape (batch, tokens, heads, width). Keys and values may have fewer heads than queries.
        A rank gets only those that its queries use, and equally many of its queries share each one that is returned.
        """
        batch, tokens, heads, _ = query.shape
        states = (query, key, value)
        sharing = heads // key.shape[2]
        queries = self._heads(heads)
        keys = [slice(part.start // sharing, math.ceil(part.stop / sharing)) for part in queries]
        by_rank = list(zip(*map(_cut, states, (queries, keys, keys)), strict=True))
        widths = [[piece.shape[2] * piece.shape[3] for piece in pieces] for pieces in by_rank]
        own = widths[self.rank]
        arrived = _Exchange.apply(
            torch.cat([torch.cat([piece.flatten(2) for piece in pieces], dim=2).flatten() for pieces in by_rank]),
            [tokens * batch * sum(each) for each in widths],
            [size * batch * sum(own) for size in sizes],
            self.all_to_all,
        )
        pieces = arrived.view(sum(sizes), batch, sum(own)).transpose(0, 1).split(own, dim=2)
        query, key, value = (
            piece.unflatten(2, (-1, like.shape[3])).to(like.dtype) for piece, like in zip(pieces, states, strict=True)
        )
        used = self.key_heads(heads, states[1].shape[2])
        return query, _repeated(key, used), _repeated(value, used)

    def to_tokens(self, attended: torch.Tensor, heads: int, sizes: Sequence[int]) -> torch.Tensor:
        """The way back from `to_heads`, for attention's output: this rank's tokens of all the `heads`."""
        batch, _, _, width = attended.shape
        counts = self.sizes(heads)
        tokens = sizes[self.rank]
        if not counts[self.rank]:
            attended = attended[:, :, :0]
        received = [tokens * batch * count * width for count in counts]
        sent = [size * batch * counts[self.rank] * width for size in sizes]
        arrived = _Exchange.apply(attended.transpose(0, 1).flatten(), sent, received, self.all_to_all)
        pieces = zip(arrived.split(received), counts, strict=True)
        return torch.cat([piece.view(tokens, batch, count, width).transpose(0, 1) for piece, count in pieces], dim=2)

    def _parts(self, count: int) -> list[slice]:
        ends = (count * rank // self.size for rank in range(self.size + 1))
        return [slice(start, stop) for start, stop in itertools.pairwise(ends)]

    def _heads(self, count: int) -> list[slice]:
        """With fewer heads than ranks, some ranks repeat a neighbour's, since kernels refuse to work on none."""
        return [slice(part.start, max(part.stop, part.start + 1)) for part in self._parts(count)]


ALONE = SequenceGroup()  # a rank that shares its micro-batches with no other


class _Exchange(torch.autograd.Function):
    """An all-to-all, whose gradients go back the way that its values came."""

    @staticmethod
    def forward(
        context: Any, values: torch.Tensor, sent: list[int], received: list[int], all_to_all: AllToAll
    ) -> torch.Tensor:
        context.way_back = lambda gradient: all_to_all(gradient.contiguous(), received, sent)
        return all_to_all(values.contiguous(), sent, received)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return context.way_back(gradient), None, None, None


def _cut(states: torch.Tensor, heads: list[slice]) -> Sequence[torch.Tensor]:
    """The heads that go to each rank, with the tokens first."""
    states = states.transpose(0, 1)
    counts = [part.stop - part.start for part in heads]
    if sum(counts) == states.shape[2]:  # The gradient of a split is one copy, where each slice's is a whole tensor.
        return states.split(counts, dim=2)
    return [states[:, :, part] for part in heads]


def _repeated(states: torch.Tensor, heads: list[int]) -> torch.Tensor:
    """`states` has each of these heads once."""
    if len(heads) == states.shape[2]:
        return states
    return torch.stack([states[:, :, head - heads[0]] for head in heads], dim=2)
