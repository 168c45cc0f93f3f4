"""Finds the heaviest micro-batches that a schedule of steps will deal, without loading any example."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zlaunch.data.batches import Examples, Rows

Schedule = Iterable[tuple[int, Rows]]  # each step's number and rows

# Dealing a row takes microseconds of Python. Beyond this many, only the fullest steps are dealt.
MOST_ROWS_DEALT = 100_000
# How far a long run is searched at all.
MOST_ROWS, MOST_STEPS, MOST_EPOCHS = 10_000_000, 1_000_000, 1_000
ROWS_AT_ONCE = 200_000


class Heaviest(NamedTuple):
    load: int  # its tokens or pixels, with any padding
    step: int
    rows: list[int]


@dataclass(frozen=True)
class Search:
    """The arguments of `Examples.deal`."""

    examples: Examples
    ranks: int
    most_rows: int
    most_tokens: int | None

    def heaviest(self, schedule: Schedule) -> list[list[Heaviest]]:
        """For each rank, its heaviest first, middle and last micro-batch of a step, as far as steps have those.

        They are kept apart since a later pass also holds the step's gradients, and the last one reduces them.
        """
        found: list[dict[int, Heaviest]] = [{} for _ in range(self.ranks)]
        for step, rows in self.fullest(iter(schedule), MOST_ROWS_DEALT):
            hands = self.examples.deal(rows, self.ranks, self.most_rows, self.most_tokens)
            for by_position, hand in zip(found, hands, strict=True):
                for number, batch in enumerate(hand):
                    position = 2 if 0 < number == len(hand) - 1 else min(number, 1)
                    load = self._load(batch.rows)
                    if position not in by_position or load > by_position[position].load:
                        by_position[position] = Heaviest(load, step, batch.rows)
        return [[by_position[position] for position in sorted(by_position)] for by_position in found]

    def _load(self, rows: list[int]) -> int:
        sizes = self.examples.sizes[rows].tolist()
        return sum(sizes) if self.most_tokens else len(sizes) * max(sizes)

    def fullest(self, schedule: Iterator[tuple[int, Rows]], rows_in_all: int) -> list[tuple[int, Rows]]:
        """All the steps of a short schedule. Of a long one, those that lead by one of `_weights`."""
        kept = list(itertools.islice(schedule, 1))
        if not kept:
            return []
        width = len(kept[0][1])
        horizon = min(MOST_STEPS, min(MOST_ROWS, MOST_EPOCHS * len(self.examples.sizes)) // width)
        schedule = itertools.islice(schedule, horizon)
        most_steps = max(1, rows_in_all // width)
        while more := list(itertools.islice(schedule, max(1, ROWS_AT_ONCE // width))):
            kept += more
            if len(kept) > most_steps:
                weights = self._weights([rows for _, rows in kept])
                each = max(1, most_steps // len(weights))
                leading = np.unique([np.argsort(-weight, kind="stable")[:each] for weight in weights])
                kept = [(kept[index][0], kept[index][1].copy()) for index in leading]  # a view holds its whole epoch
        return kept

    def _weights(self, steps: list[Rows]) -> list[Rows]:
        """Each step's total, its longest row and, under a cap, the mean of its micro-batches."""
        sizes = self.examples.sizes[np.concatenate(steps)].astype(np.int64)
        starts = np.cumsum([0, *map(len, steps[:-1])])
        totals = np.add.reduceat(sizes, starts)
        weights = [totals, np.maximum.reduceat(sizes, starts)]
        if self.most_tokens:
            weights.append(totals // -(-totals // (self.ranks * self.most_tokens)))
        return weights
