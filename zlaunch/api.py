"""What a user's task is written against. docs/own-code.md describes it, so every name here is released."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from PIL.Image import Image
from torch import nn

from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.schema import Precision

Sample = str | Image
Value = TypeVar("Value")


@dataclass(frozen=True)
class Batch:
    """One rank's micro-batch. Any randomness in its loss must come from the seed, `step` and `rows` alone."""

    examples: Any
    rows: list[int]
    step: int  # It is 0 for validation examples, so that their losses can be compared.
    measured: dict[str, torch.Tensor] = field(default_factory=dict)  # `loss` adds the sum of each of its `measures`.


@dataclass(frozen=True)
class Answer:
    """What a model made of one held-out example."""

    prompt: str
    expected: str
    generated: str
    where: str = ""  # the row's file and line
    truncated: bool = False  # whether the model went on after `generated`

    @property
    def is_exact(self) -> bool:
        return not self.truncated and self.generated.strip() == self.expected.strip()


class Runner(Protocol):
    """Runs work that uses the models, in eval mode and without gradients."""

    device: torch.device

    def run(self, work: Callable[[], Value]) -> Value: ...

    def map(
        self,
        work: Callable[[Any], Value],
        items: Sequence[Any],
        load: Callable[[Any], Any] = ...,
        progress: Progress = ...,
    ) -> list[Value]:
        """`work(load(item))` for each item, some of them perhaps twice. Each must call the same modules."""


Measure = Callable[[Any, list[Any], Runner], float | list[Answer]]


def measure(method: Measure) -> Measure:
    """Marks a task's `method(examples, runner)` as a measure for `zlaunch eval`, which gives it all held-out examples.

    It returns a number, or an `Answer` for each example. Those go to the file, and their share of exact ones is shown.
    """
    vars(method)["zlaunch_measure"] = True
    return method


class CustomTask(ABC):
    """The base of `task: my_task.py:MyTask`. The launcher builds it once, to check it, and each rank again.

    zlaunch uses only the names defined here. Any other method or attribute is the subclass's own.
    """

    unit = "examples"  # what `targets` counts, as metrics.jsonl names it
    columns: ClassVar[Sequence[str]] = ()  # Every row must have these, and a CSV file's header is found by them.
    measures: ClassVar[Sequence[str]] = ()  # the keys of `Batch.measured`, whose means go to metrics.jsonl

    # zlaunch sets these before it calls any method, `__init__` included.
    spec: Spec
    dtype: torch.dtype
    zlaunch_loader: Callable[..., Any]

    @abstractmethod
    def models(self) -> Mapping[str, nn.Module]:
        """Every model, trained or frozen, by name. What requires grad trains."""

    @abstractmethod
    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        """The fp32 sum over the batch's targets. It must call the same modules whatever the batch holds."""

    def data(self, rows: list[dict[str, Any]]) -> Sequence[Any]:
        """The examples, from the rows of `data.path` or `data.eval`. With no `data`, there are no rows."""
        return rows

    def targets(self, example: Any) -> int:
        """How many terms the example adds to `loss`. A step's loss is the mean over all its terms."""
        return 1

    def sample(self, prompts: list[str], runner: Runner) -> Sequence[Sample]:
        """A text or image for each of `eval.prompts`. Use the models inside `runner.run`."""
        raise NotImplementedError

    def load(
        self,
        model_class: type,
        path: str | Path,
        *,
        subfolder: str = "",
        precision: Precision | None = None,
        **config: Any,
    ) -> Any:
        """A model of transformers or diffusers, whose weights will go from its files straight into partitions."""
        return self.zlaunch_loader(model_class, path, subfolder, precision, config)
