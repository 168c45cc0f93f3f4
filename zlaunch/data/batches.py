"""Which examples make a step, and how they are shared out. The first never depends on the number of ranks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.integer]


@dataclass(frozen=True)
class Examples:
    """`table[list of rows]` gives the examples. The loop needs only two numbers about each."""

    table: Any
    sizes: Rows  # what an example costs, such as its tokens
    targets: Rows  # how many terms it adds to the mean loss

    def __len__(self) -> int:
        return len(self.sizes)


class MicroBatch(NamedTuple):
    rows: list[int]
    counts: bool  # False for the stand-in that a rank runs, at weight 0, to stay in step with the others


def shuffled(count: int, *seed: int) -> Rows:
    # NumPy promises that RandomState's numbers never change between versions; Generator's may.
    return np.random.RandomState(seed).permutation(count)


def batches(order: Rows, batch_size: int) -> Iterator[Rows]:
    return (order[start : start + batch_size] for start in range(0, len(order), batch_size))


def global_batches(count: int, batch_size: int, seed: int, shuffle: bool) -> Iterator[Rows]:
    """Each step's rows, epoch after epoch without end. An epoch's last batch may be short."""
    for epoch in itertools.count():
        yield from batches(shuffled(count, seed, epoch) if shuffle else np.arange(count), batch_size)


def deal(rows: Rows, sizes: Rows, ranks: int, most_rows: int) -> list[list[MicroBatch]]:
    """Each rank's micro-batches: equally many, of similar cost, and with similar lengths together."""
    longest_first = sorted(rows.tolist(), key=lambda row: -sizes[row])
    hands: list[list[int]] = [[] for _ in range(ranks)]
    there_and_back = itertools.cycle([*hands, *reversed(hands)])
    for row, hand in zip(longest_first, there_and_back, strict=False):
        hand.append(row)
    rounds = math.ceil(math.ceil(len(rows) / ranks) / most_rows)
    stand_in = MicroBatch(longest_first[-1:], counts=False)
    return [
        [MicroBatch(part.tolist(), counts=True) if len(part) else stand_in for part in np.array_split(hand, rounds)]
        for hand in hands
    ]
