"""All that the launcher and the loop know of a task."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from zlaunch.api import Batch, Runner, Sample
from zlaunch.data.batches import Examples
from zlaunch.export.result import Exporter
from zlaunch.models.component import Component
from zlaunch.models.trace import Trace
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tensors.stream import Stream

Inputs = dict[str, Any]  # JSON values


@dataclass(frozen=True)
class Activations:
    """The bytes that training holds for each unit of an example's size, without and with gradient checkpointing."""

    kept: int
    checkpointed: int | None  # None where the model can't be checkpointed
    fixed: int = 0  # further bytes, whatever the micro-batch holds
    fixed_checkpointed: int = 0
    logits: int = 0  # for each unit
    most_logits: int | None = None  # the bytes of a chunk, where the loss works in chunks
    recomputed: int = 0  # the part of `checkpointed` that is alive only while a block runs
    evaluation: int = 0  # for each unit, with no gradients
    precompute: int = 0  # the most that is held before step 1
    sampling: int = 0
    guessed: str = ""  # why the model could not be traced, if so

    @classmethod
    def of(cls, trace: Trace, size: int) -> Self:
        kept, checkpointed = (math.ceil(peak / size) for peak in (trace.peak, trace.checkpointed))
        recomputed = (trace.checkpointed - trace.checkpointed_at_end) // size
        return cls(kept, checkpointed, trace.of_weights, trace.of_weights_checkpointed, recomputed=recomputed)


class DataPreview(NamedTuple):
    """The data, as a person would check it."""

    lengths: str
    where: str
    pieces: list[tuple[str, bool]]  # one example's text, and whether each piece of it is trained on


class Task(ABC):
    """The launcher calls `prepare` once. It and every rank then build the same task from what that returned.

    Building loads no weights, so the launcher finds out what would fail before any rank starts.
    """

    example_name = "row"  # what the screen calls one of `examples`
    spec: Spec  # as given, with the choices that the task made filled in
    components: dict[str, Component]
    examples: Examples
    validation: Examples | None
    validation_places: Sequence[str] = ()  # of the rows that `data.eval` took from the training data
    counts: dict[str, int]  # of the rows, for summary.json
    described: dict[str, str]  # what the task recognized, as labelled lines for the screen
    exporter: Exporter
    export_notes: dict[str, Any]  # JSON values: what `exporter_of` needs beside the spec
    measures: tuple[str, ...] = ()  # further means over a step's targets, for metrics.jsonl
    checks_calls = False  # whether to prove, at a small cost, that all ranks call the same modules
    snapshot_bytes = 0  # of what `save_snapshot` writes; 0 where the task keeps no weights with its samples

    @classmethod
    @abstractmethod
    def prepare(cls, spec: Spec, progress: Progress) -> Inputs:
        """Downloads and preprocesses. It may take hours, since no rank waits in a collective meanwhile."""

    @classmethod
    def prepare_sample(cls, spec: Spec, progress: Progress) -> Inputs:
        """A quick `prepare`, for a plan. A subsample may stand in for the rows, and the task never trains."""
        return cls.prepare(spec, progress)

    @abstractmethod
    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None: ...

    @cached_property
    def unit(self) -> str:
        """What `Examples.targets` counts, as metrics.jsonl names it."""
        return self.spec.task_row.unit

    @cached_property
    def activations(self) -> Activations:
        """Only a plan asks for them, so no rank spends time on them."""
        raise NotImplementedError

    def data_preview(self, progress: Progress) -> DataPreview | None:
        return None

    @staticmethod
    @abstractmethod
    def exporter_of(spec: Spec, notes: dict[str, Any], progress: Progress) -> Exporter:
        """For a checkpoint of the resolved `spec`. It fetches the base model."""

    @abstractmethod
    def identity(self) -> dict[str, str]:
        """Digests of the content of `model`, `data` and `lora.init`. Checkpoints store them, so they never change."""

    def check(self) -> None:  # noqa: B027 (optional)
        """Whatever else can be refused before training. Only the launcher calls it."""

    @abstractmethod
    def enable_checkpointing(self) -> None: ...

    def precompute(self, runner: Runner, progress: Progress) -> None:  # noqa: B027 (optional)
        """Work for the loaded models before step 1. Components that are not kept are freed after it."""

    @abstractmethod
    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        """The fp32 sum over the batch's targets. It must call the same modules whatever the batch holds."""

    @abstractmethod
    def sample(self, prompts: list[str], runner: Runner) -> Sequence[Sample]: ...

    def save_snapshot(self, trained: Stream, folder: Path) -> None:
        raise NotImplementedError
