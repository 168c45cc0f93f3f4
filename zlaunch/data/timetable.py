"""A run's steps: how many there are, where its epochs end, and after which it evaluates, samples and saves.

All of it follows from the spec and the sizes of the examples, so the plan and any number of ranks agree on it.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property

from zlaunch.data.batches import Examples, RowIndices, epoch_order, token_batches
from zlaunch.errors import UsageError
from zlaunch.spec import Spec
from zlaunch.spec.schema import epochs_in

AUTO_EVALUATIONS = 10
CHEAP_VALIDATION_ROWS = 5000  # `auto` may evaluate so many in all, however short the run.
AUTO_SAMPLING_STEPS = 500  # Samples cost far more than a loss, so `auto` does not draw them at each evaluation.
MOST_COUNTED_EPOCHS = 1000  # Batches of tokens differ in number from epoch to epoch, and counting one takes a shuffle.


class Timetable:
    """It goes by the sizes of `examples`, and loads none."""

    def __init__(self, spec: Spec, examples: Examples, validation_rows: int = 0) -> None:
        self._spec = spec
        self._train = spec.train
        self._examples = examples.without_data()
        self._validation_rows = validation_rows
        self._epoch_starts = [0]  # the steps before each epoch, as far as they have been counted

    def __eq__(self, other: object) -> bool:
        """Plans are compared. A plan has the spec beside this, so only the counts are left to differ."""
        return isinstance(other, Timetable) and self._counts == other._counts

    @property
    def _counts(self) -> tuple[int, int, int]:
        return self.steps, self.steps_per_epoch, self._validation_rows

    @cached_property
    def steps(self) -> int:
        return self._train.steps or self._steps_of(Fraction(str(self._train.epochs)))

    @cached_property
    def steps_per_epoch(self) -> int:
        """With batches of tokens, a later epoch may have a few more or fewer."""
        return self._start_of(1)

    @cached_property
    def examples_per_step(self) -> int:
        """With batches of tokens, the most that a step of the first epoch has."""
        return max(map(len, self._token_batches(0))) if self._train.batch_tokens else self._train.batch_size

    @property
    def only_draws_a_curve(self) -> bool:
        """Whether nobody has asked for the evaluations, and nothing goes by them. They must then cost little."""
        spec = self._spec
        return spec.eval.every == "auto" and not spec.eval.patience and spec.export.select == "last"

    @property
    def sampling_every(self) -> int | str:
        return AUTO_SAMPLING_STEPS if self._spec.eval.every == "auto" else self._spec.eval.every

    def cut_to(self, longest: int) -> "Timetable":
        """The timetable of the same examples, with the longer ones truncated."""
        examples = replace(self._examples, sizes=self._examples.sizes.clip(max=longest))
        return Timetable(self._spec, examples, self._validation_rows)

    def rows(self, start: int = 0) -> Iterator[tuple[int, RowIndices]]:
        """The steps after `start`, with their rows."""
        train = self._train
        rows = self._examples.steps(train.batch_size, train.seed, self._spec.data.shuffle, train.batch_tokens)
        return itertools.islice(enumerate(rows, 1), start, self.steps)

    def is_due(self, every: int | str, step: int) -> bool:
        """Whether this step ends one of the intervals of `every`: steps, epochs or `auto`."""
        return self._intervals(every, step) > self._intervals(every, step - 1)

    def times_due(self, every: int | str, start: int) -> int:
        """How many of the steps after `start` are due, with the last step, which always is."""
        if start >= self.steps:
            return 0
        return min(self.steps - start, self._intervals(every, self.steps - 1) - self._intervals(every, start) + 1)

    def _intervals(self, every: int | str, step: int) -> int:
        if isinstance(every, int):
            return step // every
        if every == "auto":
            return step * self._auto_evaluations // self.steps
        return self._epochs_of(step) // Fraction(str(epochs_in(every)))

    @cached_property
    def _auto_evaluations(self) -> int:
        """For a curve alone, the evaluations take no more rows than the training does."""
        if not (self._validation_rows and self.only_draws_a_curve):
            return AUTO_EVALUATIONS
        trained = self.steps * len(self._examples) // self.steps_per_epoch
        return min(AUTO_EVALUATIONS, max(1, max(trained, CHEAP_VALIDATION_ROWS) // self._validation_rows))

    def _steps_of(self, epochs: Fraction) -> int:
        whole = math.ceil(epochs) - 1
        end = self._start_of(whole + 1)
        start = self._start_of(whole)
        return start + math.ceil((epochs - whole) * (end - start))

    def _epochs_of(self, step: int) -> Fraction:
        if not self._epochs_differ:
            return Fraction(step, self.steps_per_epoch)
        starts = self._epoch_starts
        while starts[-1] <= step:
            self._start_of(len(starts))
        whole = bisect.bisect(starts, step) - 1
        return whole + Fraction(step - starts[whole], starts[whole + 1] - starts[whole])

    @property
    def _epochs_differ(self) -> bool:
        return bool(self._train.batch_tokens and self._spec.data.shuffle)

    def _start_of(self, epoch: int) -> int:
        """The steps before an epoch. The first epoch has number 0."""
        if not self._train.batch_tokens:
            return epoch * math.ceil(len(self._examples) / self._train.batch_size)
        if epoch > 1 and not self._epochs_differ:
            return epoch * self.steps_per_epoch
        if epoch > MOST_COUNTED_EPOCHS + 1:
            raise UsageError(
                f"with it, at most {MOST_COUNTED_EPOCHS:,} epochs can be counted. Give train.steps, eval.every and "
                "checkpoint.every in steps.",
                "train.batch_tokens",
            )
        starts = self._epoch_starts
        while len(starts) <= epoch:
            starts.append(starts[-1] + sum(1 for _ in self._token_batches(len(starts) - 1)))
        return starts[epoch]

    def _token_batches(self, epoch: int) -> Iterator[RowIndices]:
        assert self._train.batch_tokens
        order = epoch_order(len(self._examples), self._train.seed, epoch, self._spec.data.shuffle)
        return token_batches(order, self._examples.sizes, self._train.batch_tokens)
