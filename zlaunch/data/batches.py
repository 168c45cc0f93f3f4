"""Which examples make a step, how they are split into micro-batches, and which micro-batches are the heaviest.

A step's examples never depend on the number of ranks.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from zlaunch.errors import UsageError

RowIndices = NDArray[np.integer]
NumberedSteps = Iterable[tuple[int, RowIndices]]  # each step's number and rows
Sliceable = TypeVar("Sliceable", RowIndices, list[Any])

TRADED_ROWS = 16  # how many of a micro-batch's shortest rows may be swapped to even out its tokens
# Placing a row in a micro-batch takes microseconds of Python. Beyond this many, only the fullest steps are searched.
MOST_ROWS_SEARCHED = 100_000
# A long run is searched no further than these.
MOST_ROWS = 10_000_000
MOST_STEPS = 1_000_000
MOST_EPOCHS = 1_000
ROWS_AT_ONCE = 200_000


class MicroBatch(NamedTuple):
    """The rows of one forward and backward pass on one rank."""

    rows: list[int]
    counts: bool  # False for the filler that a rank runs, at weight 0, to stay in step with the others


@dataclass(frozen=True)
class Examples:
    """A dataset as the loop sees it: a few numbers for each example, and `load(rows, step)` for any thread."""

    load: Callable[[list[int], int], Any]
    sizes: RowIndices  # what an example costs, such as its tokens
    targets: RowIndices  # how many terms it adds to the mean loss
    shapes: RowIndices | None = None  # A micro-batch holds rows of one shape. None lets any rows go together.
    companions: int = 0  # This many last rows, such as class images, are in no epoch. One goes with each row of a step.
    copies: int = 1  # A rollout makes this many examples of each row. The row stands for the heaviest that they can be.

    def __len__(self) -> int:
        return len(self.sizes) - self.companions

    def without_data(self) -> "Examples":
        """The numbers alone, for a plan to keep. `load` may hold the models, or all of a task's rows."""
        return replace(self, load=_not_loaded)

    @classmethod
    def unknown(cls) -> "Examples":
        """Stands for those of a script, which brings each step's examples itself."""
        return cls(_not_loaded, np.ones(1, int), np.ones(1, int))

    def steps(self, batch_size: int, seed: int, shuffle: bool, batch_tokens: int | None = None) -> Iterator[RowIndices]:
        """Each step's rows, without end. `batch_tokens` takes the place of `batch_size`."""
        if batch_tokens:
            for epoch in itertools.count():
                yield from token_batches(epoch_order(len(self), seed, epoch, shuffle), self.sizes, batch_tokens)
        companions = itertools.chain.from_iterable(global_batches(self.companions, batch_size, seed, shuffle))
        for rows in global_batches(len(self), batch_size, seed, shuffle):
            yield np.append(rows, [len(self) + next(companions) for _ in rows]) if self.companions else rows

    def micro_batches(
        self, rows: RowIndices, ranks: int, most_rows: int, most_tokens: int | None
    ) -> list[list[MicroBatch]]:
        """Each rank's micro-batches. `most_tokens` is for packed rows, and None for padded ones."""
        rows = np.repeat(rows, self.copies)
        if most_tokens:
            return balance_by_tokens(rows, self.sizes, ranks, most_rows, most_tokens)
        if self.shapes is None:
            return split_over_ranks(rows, self.sizes, ranks, most_rows)
        return group_by_shape(rows, self.shapes, ranks, most_rows)


def _not_loaded(_rows: list[int], _step: int) -> Any:
    raise NotImplementedError


def shuffled(count: int, *seed: int) -> RowIndices:
    # NumPy promises that RandomState's numbers never change between versions; Generator's may.
    return np.random.RandomState(seed).permutation(count)


def validation_split(count: int, size: int | float, seed: int) -> tuple[RowIndices, RowIndices]:
    """The training rows and the validation rows. `size` is the number of the latter, or their share."""
    held_out = size if isinstance(size, int) else max(1, round(size * count))
    if held_out >= count:
        raise UsageError(f"holding out {held_out} of {count} rows leaves none to train on. Lower it.", "data.eval")
    order = shuffled(count, seed)
    return np.sort(order[held_out:]), np.sort(order[:held_out])


def batches(order: Sliceable, batch_size: int) -> Iterator[Sliceable]:
    return (order[start : start + batch_size] for start in range(0, len(order), batch_size))


def token_batches(order: RowIndices, sizes: RowIndices, batch_tokens: int) -> Iterator[RowIndices]:
    """Cuts `order` into batches of as many rows as fit in `batch_tokens`. A longer row is a batch by itself."""
    before = np.append(0, sizes[order].cumsum(dtype=np.int64))
    start = 0
    while start < len(order):
        limit = min(int(before[start]) + batch_tokens, int(before[-1]))
        end = max(start + 1, int(before.searchsorted(limit, "right")) - 1)
        yield order[start:end]
        start = end


def epoch_order(count: int, seed: int, epoch: int, shuffle: bool) -> RowIndices:
    return shuffled(count, seed, epoch) if shuffle else np.arange(count)


def validation_batches(validation: Examples, batch_size: int) -> Iterator[RowIndices]:
    """The validation rows in batches of one shape, or of similar length."""
    key = validation.sizes if validation.shapes is None else validation.shapes
    return batches(np.argsort(key, kind="stable"), batch_size)


def global_batches(count: int, batch_size: int, seed: int, shuffle: bool) -> Iterator[RowIndices]:
    """Each step's rows, epoch after epoch without end. An epoch's last batch may be short."""
    for epoch in itertools.count():
        yield from batches(epoch_order(count, seed, epoch, shuffle), batch_size)


def split_over_ranks(rows: RowIndices, sizes: RowIndices, ranks: int, most_rows: int) -> list[list[MicroBatch]]:
    """Each rank's micro-batches: equally many, of similar cost, and with similar lengths together."""
    longest_first = sorted(rows.tolist(), key=lambda row: -sizes[row])
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    there_and_back = itertools.cycle([*by_rank, *reversed(by_rank)])
    for row, share in zip(longest_first, there_and_back, strict=False):
        share.append(row)
    rounds = math.ceil(math.ceil(len(rows) / ranks) / most_rows)
    filler = MicroBatch(longest_first[-1:], counts=False)
    return [
        [MicroBatch(part.tolist(), counts=True) if len(part) else filler for part in np.array_split(share, rounds)]
        for share in by_rank
    ]


def balance_by_tokens(
    rows: RowIndices, sizes: RowIndices, ranks: int, most_rows: int, most_tokens: int
) -> list[list[MicroBatch]]:
    """Each rank's micro-batches: equally many, as few as fit, and of nearly equal tokens where they run together."""
    size = dict(zip(rows.tolist(), sizes[rows].tolist(), strict=True))
    longest_first = sorted(rows.tolist(), key=lambda row: -size[row])
    most_tokens = max(most_tokens, size[longest_first[0]])

    def tokens_in(part: list[int]) -> int:
        return sum(size[row] for row in part)

    rounds = math.ceil(max(len(rows) / most_rows, tokens_in(longest_first) / most_tokens) / ranks)
    while max(map(tokens_in, parts := _spread(longest_first, size, rounds * ranks, most_rows))) > most_tokens:
        rounds += 1 + rounds // 16
    filler = MicroBatch(longest_first[-1:], counts=False)
    parts.sort(key=tokens_in, reverse=True)
    micro_batches = [MicroBatch(part, counts=True) if part else filler for part in parts]
    return [micro_batches[rank::ranks] for rank in range(ranks)]


def _spread(longest_first: list[int], size: dict[int, int], count: int, most_rows: int) -> list[list[int]]:
    """Puts each row into the lightest part that has room for one. Then heavy parts trade rows with light ones."""
    parts: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, number) for number in range(count)]
    for row in longest_first:
        tokens, number = heapq.heappop(lightest)
        parts[number].append(row)
        if len(parts[number]) < most_rows:
            heapq.heappush(lightest, (tokens + size[row], number))
    parts.sort(key=lambda part: sum(size[row] for row in part))
    for light, heavy in zip(parts[: count // 2], reversed(parts), strict=False):
        _trade(light, heavy, size)
    return parts


def _trade(light: list[int], heavy: list[int], size: dict[int, int]) -> None:
    """Swaps the two rows that narrow the gap most, among the shortest few of each."""
    gap = sum(size[row] for row in heavy) - sum(size[row] for row in light)
    swaps = itertools.product(range(len(light))[-TRADED_ROWS:], range(len(heavy))[-TRADED_ROWS:])
    left = {(i, j): abs(gap - 2 * (size[heavy[j]] - size[light[i]])) for i, j in swaps}
    if left and min(left.values()) < gap:
        i, j = min(left, key=left.__getitem__)
        light[i], heavy[j] = heavy[j], light[i]


def group_by_shape(rows: RowIndices, shapes: RowIndices, ranks: int, most_rows: int) -> list[list[MicroBatch]]:
    """Each rank's micro-batches, each of one shape: equally many, as few as can be, and then as even as can be."""
    groups = [rows[shapes[rows] == shape] for shape in np.unique(shapes[rows])]
    parts = [math.ceil(len(group) / most_rows) for group in groups]
    places = math.ceil(sum(parts) / ranks) * ranks
    while sum(parts) < min(places, len(rows)):
        parts[max(range(len(groups)), key=lambda index: len(groups[index]) / parts[index])] += 1
    pieces = [piece for group, count in zip(groups, parts, strict=True) for piece in np.array_split(group, count)]
    micro_batches = [MicroBatch(piece.tolist(), counts=True) for piece in sorted(pieces, key=len, reverse=True)]
    micro_batches += [MicroBatch(micro_batches[-1].rows[:1], counts=False)] * (places - len(micro_batches))
    return [micro_batches[rank::ranks] for rank in range(ranks)]


class Heaviest(NamedTuple):
    """A micro-batch that may set a rank's peak memory."""

    load: int  # its tokens or pixels, with any padding
    step: int
    rows: list[int]


@dataclass(frozen=True)
class HeaviestSearch:
    """Finds a run's heaviest micro-batches, and loads no example. `Examples.micro_batches` takes the fields."""

    examples: Examples
    ranks: int
    most_rows: int
    most_tokens: int | None

    def heaviest(self, schedule: NumberedSteps) -> list[list[Heaviest]]:
        """Each rank's heaviest first, middle and last micro-batch of a step, as far as steps have those.

        They are kept apart since a later pass also holds the step's gradients, and the last one reduces them.
        """
        found: list[dict[int, Heaviest]] = [{} for _ in range(self.ranks)]
        for step, rows in self.fullest(iter(schedule), MOST_ROWS_SEARCHED):
            by_rank = self.examples.micro_batches(rows, self.ranks, self.most_rows, self.most_tokens)
            for by_position, share in zip(found, by_rank, strict=True):
                for number, batch in enumerate(share):
                    position = 2 if 0 < number == len(share) - 1 else min(number, 1)
                    load = self._load(batch.rows)
                    if position not in by_position or load > by_position[position].load:
                        by_position[position] = Heaviest(load, step, batch.rows)
        return [[by_position[position] for position in sorted(by_position)] for by_position in found]

    def _load(self, rows: list[int]) -> int:
        sizes = self.examples.sizes[rows].tolist()
        return sum(sizes) if self.most_tokens else len(sizes) * max(sizes)

    def fullest(self, schedule: Iterator[tuple[int, RowIndices]], rows_in_all: int) -> list[tuple[int, RowIndices]]:
        """All the steps of a short schedule. Of a long one, those that lead by one of `_weights`."""
        kept = list(itertools.islice(schedule, 1))
        if not kept:
            return []
        width = len(kept[0][1])
        horizon = min(MOST_STEPS, min(MOST_ROWS, MOST_EPOCHS * len(self.examples.sizes)) // width)
        schedule = itertools.islice(schedule, horizon)
        most_steps = max(1, rows_in_all // (width * self.examples.copies))
        while more := list(itertools.islice(schedule, max(1, ROWS_AT_ONCE // width))):
            kept += more
            if len(kept) > most_steps:
                weights = self._weights([rows for _, rows in kept])
                each = max(1, most_steps // len(weights))
                leading = np.unique([np.argsort(-weight, kind="stable")[:each] for weight in weights])
                kept = [(kept[index][0], kept[index][1].copy()) for index in leading]  # A view holds its whole epoch.
        return kept

    def _weights(self, steps: list[RowIndices]) -> list[RowIndices]:
        """Each step's total, its longest row and, under a cap, the mean of its micro-batches."""
        sizes = self.examples.sizes[np.concatenate(steps)].astype(np.int64)
        starts = np.cumsum([0, *map(len, steps[:-1])])
        totals = np.add.reduceat(sizes, starts)
        weights = [totals, np.maximum.reduceat(sizes, starts)]
        if self.most_tokens:
            weights.append(totals // -(-totals // (self.ranks * self.most_tokens)))
        return weights
