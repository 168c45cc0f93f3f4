"""Rollouts: what a task works out with its models before a step's examples are split, as GRPO does its completions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

from torch import nn

from zlaunch.api import Runner, Value
from zlaunch.data.batches import Examples
from zlaunch.run.completions import Scored
from zlaunch.tensors.reader import TensorStream


class RolloutRunner(Runner, Protocol):
    """A `Runner` whose ranks can each do a share of some work. All of them call each method, in one order."""

    rank: int
    ranks: int

    def agree(self, number: int) -> int:
        """The highest of the ranks' numbers."""

    def gather(self, value: Value) -> list[Value]:
        """Every rank's JSON value."""

    def stop_if_asked(self) -> None:
        """Raises on all ranks at once if a signal has asked the job to stop. `run` does so too."""

    def run_gathered(self, model: nn.Module, work: Callable[[bool], Value]) -> Value:
        """`run`, with the model's weights gathered once for all of `work` if the plan has room for them.

        `work` is told whether they are whole. If not, all ranks must call the model equally often.
        """

    def trained_weights(self) -> TensorStream:
        """The tensors that train, by their names under `Root`. Each is gathered only as it is asked for."""


class Mean(NamedTuple):
    """A mean that can be pooled with others."""

    total: float
    terms: float


@dataclass(frozen=True)
class Rollout:
    """What a step trains on, or a part of the validation. It is the same on all ranks."""

    examples: Examples  # A step needs at least one. A part of the validation may have none.
    targets: float  # The summed loss is divided by this.
    loss: float = 0  # in validation, the part of that sum which is known without a pass
    measures: Mapping[str, Mean] = field(default_factory=dict)  # for metrics.jsonl, unless they have no terms
    counts: Mapping[str, int] = field(default_factory=dict)  # what it counts of a step, beside its rows
    shown: Sequence[Scored] = ()  # a step's best and worst completions, for the report

    @classmethod
    def of(cls, examples: Examples) -> Self:
        return cls(examples, int(examples.targets.sum()))


def pooled(measures: list[Mapping[str, Mean]]) -> dict[str, float]:
    """Each measure's mean over the terms of all these rollouts."""
    names = dict.fromkeys(name for some in measures for name, mean in some.items() if mean.terms)
    means = {name: [some[name] for some in measures if name in some] for name in names}
    return {name: sum(one.total for one in each) / sum(one.terms for one in each) for name, each in means.items()}


class Tally:
    """Adds the parts of a validation up."""

    def __init__(self) -> None:
        self._loss = self._targets = 0.0
        self._measures: list[Mapping[str, Mean]] = []

    def add(self, rollout: Rollout) -> None:
        self._loss += rollout.loss
        self._targets += rollout.targets
        self._measures.append(rollout.measures)

    def means(
        self, loss: float, measured: Mapping[str, float], reported: Callable[[dict[str, float]], dict[str, float]]
    ) -> tuple[float, dict[str, float]]:
        """The validation loss and measures, from the sums over all passes. `reported` is the task's."""
        if not self._targets:
            return math.nan, pooled(self._measures)
        means = reported({name: total / self._targets for name, total in measured.items()})
        return (loss + self._loss) / self._targets, pooled(self._measures) | means
