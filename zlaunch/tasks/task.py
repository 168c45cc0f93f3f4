"""All that the launcher and the loop know of a task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from zlaunch.data.batches import Examples
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder
from zlaunch.spec import Spec
from zlaunch.weights.component import Component
from zlaunch.weights.tensors import Stream

Inputs = dict[str, Any]  # JSON values


@dataclass(frozen=True)
class Activations:
    """The bytes that training holds for each unit of an example's size, without and with gradient checkpointing."""

    kept: int
    checkpointed: int | None  # None where the model can't be checkpointed


@dataclass(frozen=True)
class Batch:
    """One rank's micro-batch. Any randomness in its loss must come from the seed, `step` and `rows` alone."""

    examples: Any
    rows: list[int]
    step: int  # 0 for held-out examples, so that their loss can be compared


@dataclass(frozen=True)
class Result:
    """A folder that was written and verified."""

    path: str
    kind: str
    tensors: int
    bytes: int
    verified: list[str]
    python: str  # the lines that load it


class Task(ABC):
    """The launcher calls `fetch` once. It and every rank then build the same task from what that returned.

    Building loads no weights, so the launcher finds out what would fail before any rank starts.
    """

    unit: str  # what `Examples.targets` counts, as metrics.jsonl names it
    spec: Spec  # as given, with the choices that the task made filled in
    components: dict[str, Component]
    examples: Examples
    held_out: Examples | None
    counts: dict[str, int]  # of the rows, for summary.json
    described: dict[str, str]  # what the task recognised, as labelled lines for the screen
    activations: Activations
    result_bytes: int

    @staticmethod
    @abstractmethod
    def fetch(spec: Spec, progress: Progress) -> Inputs:
        """Downloads and preprocesses. It may take hours, since no rank waits in a collective meanwhile."""

    @abstractmethod
    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None: ...

    @abstractmethod
    def enable_checkpointing(self) -> None: ...

    @abstractmethod
    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        """The fp32 sum over the batch's targets. It must call the same modules whatever the batch holds."""

    @abstractmethod
    def sample(self, prompts: list[str], device: torch.device) -> list[str]: ...

    @abstractmethod
    def save(self, trained: Stream, run: RunFolder, facts: dict[str, Any], progress: Progress) -> list[Result]:
        """Writes the result from the `component.parameter` values in `trained`. `facts` go on its model card."""
