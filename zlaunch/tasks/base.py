"""`Task`, the interface between what is trained and the launcher, the plan and the loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch

from zlaunch.api import Answer, Batch, Runner, Sample
from zlaunch.data.batches import Examples, MicroBatch, RowIndices, batches
from zlaunch.export.result import Exporter
from zlaunch.models.component import Component, trains
from zlaunch.models.offload import offload_activations
from zlaunch.models.tiling import tile, tiled_layers
from zlaunch.models.trace import Trace
from zlaunch.progress import Progress
from zlaunch.run.folder import RunFolder
from zlaunch.run.video import Video
from zlaunch.spec import Spec
from zlaunch.tasks.rollouts import Rollout, RolloutRunner
from zlaunch.tasks.sequence_parallel import ALONE
from zlaunch.tensors.reader import TensorStream

CPU = torch.device("cpu")  # Models are traced and checked here, whatever device they will train on.
FP32 = torch.float32.itemsize

# The JSON values that `Task.prepare` returns. job.json stores them, so their keys never change. Only code for one
# modality may read inside them, and only the keys that its `prepare` documents.
Inputs = dict[str, Any]


class GenerationSizes(NamedTuple):
    """What a rollout's sampling takes on a rank, beside the weights."""

    component: str  # the model that samples
    fixed: int  # bytes
    per_token: int  # bytes, for each token of the KV cache
    least_tokens: int  # with which it can work
    tokens: int  # of a whole step, over all ranks


@dataclass(frozen=True)
class Activations:
    """The bytes that a task holds beside its weights. A unit is a token or a pixel of a micro-batch."""

    kept: int  # for each unit, without gradient checkpointing
    checkpointed: int | None  # for each unit, with it; None where the model does not support it
    fixed: int = 0  # further bytes, whatever the micro-batch holds
    fixed_checkpointed: int = 0
    logits: int = 0  # for each unit
    most_logits: int | None = None  # the bytes of a chunk, where the loss works in chunks
    recomputed: int = 0  # the part of `checkpointed` that is alive only while a block runs
    offloaded: int = 0  # the part of `checkpointed` that `zero.offload_activations` takes off the device
    pinned: int = 0  # for each unit, the host's memory that it takes instead
    tiled: "Activations | None" = None  # with `train.tiled_mlp`; see `with_tiles`. None if no row fills a tile
    tile: int = 0  # the units that fill one
    undivided: float = 0  # the share of them that each rank holds whole under `zero.sequence_parallel`
    queries: float = 0  # for each unit, the queries of one layer's attention, by which a group's exchanges are counted
    attention_layers: int = 0  # those in which a group exchanges
    floor: int = 0  # for each unit, the peak of a VAE that runs first, which no setting for long rows shrinks
    evaluation: int = 0  # for each unit, with no gradients
    encoding: Mapping[str, int] = field(default_factory=dict)  # the peak of each component in `Task.encode`
    precompute: int = 0  # the peak of `Task.precompute`
    sampling: int = 0  # the peak of `Task.sample`
    generation: GenerationSizes | None = None  # where `Task.rollout` samples
    rollout: int = 0  # the peak of its other work, such as a reward model's passes
    loaded_row: int = 0  # the RAM of the pixels that a row brings to its step
    loaded_for_encoding: int = 0  # the RAM of those that `Task.encode` encodes at once
    guessed: str = ""  # why the model could not be traced, if so

    @classmethod
    def of(cls, trace: Trace, units: int) -> Self:
        return cls(
            kept=math.ceil(trace.peak / units),
            checkpointed=math.ceil(trace.checkpointed / units),
            fixed=trace.of_weights,
            fixed_checkpointed=trace.of_weights_checkpointed,
            recomputed=(trace.checkpointed - trace.checkpointed_at_end) // units,
            offloaded=trace.offloaded // units,
            pinned=math.ceil(trace.pinned / units),
            tile=math.ceil(units / trace.tiles) if trace.tiles else 0,
        )

    def with_tiles(self, units: float) -> Self:
        """These with `train.tiled_mlp`, on a rank that runs so many units at once."""
        if not self.tiled or units <= self.tile:
            return self
        names = ("kept", "checkpointed", "fixed", "fixed_checkpointed", "recomputed", "offloaded", "pinned")
        changes = {name: getattr(self.tiled, name) for name in names}
        return replace(self, **changes, evaluation=self.tiled.evaluation or self.evaluation)


class Stager(Protocol):
    """Runs frozen models one at a time, before those that train are loaded."""

    device: torch.device

    def map(
        self,
        model: Component | None,
        work: Callable[[Any], Any],
        items: Sequence[Any],
        load: Callable[[Any], Any],
        progress: Progress,
    ) -> None:
        """Loads `model`, works as `Runner.map` does, and frees it for good. With no items, it loads nothing."""


class DataPreview(NamedTuple):
    """The data, as a person would check it."""

    lengths: str
    where: str
    pieces: list[tuple[str, bool]]  # one example's text, and whether each piece of it is trained on


class Task(ABC):
    """What is trained: the models, the examples, the loss and the result. It knows nothing of ranks or DeepSpeed.

    The launcher calls `prepare` once. It and every rank then build the same task from what that returned. Building
    loads no weights, so the launcher finds out what would fail before any rank starts.

    Code that serves every task uses only these members and the task's row in registry.py. Code for one modality, as
    in `zlaunch data` and `zlaunch rehearse`, may also use the public members of that modality's base class.
    """

    # Read by the launcher, the plan and the loop alike. `__init__` sets them.

    spec: Spec  # as given, with the choices that the task made filled in
    components: dict[str, Component]
    examples: Examples
    validation: Examples | None
    exporter: Exporter
    snapshot_bytes = 0  # the size of what `save_snapshot` writes; 0 where no weights are kept with the samples

    @abstractmethod
    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None: ...

    @cached_property
    def unit(self) -> str:
        """What `Examples.targets` counts, as metrics.jsonl names it."""
        return self.spec.task_row.unit

    @cached_property
    def sequences(self) -> int:
        """How many sequences one example has."""
        return self.spec.task_row.sequences

    # For the launcher (job/).

    counts: dict[str, int]  # the rows by their outcome, for summary.json
    described: dict[str, str]  # what the task recognized, as labelled lines for the screen
    example_name = "row"  # what the screen calls one of `examples`
    unit_name = ""  # what it calls `unit` in a step's speed, if that differs
    validation_places: Sequence[str] = ()  # where the rows stand that `data.eval` took from the training data
    export_notes: dict[str, Any]  # the JSON values that `exporter_of` needs beside the spec

    @classmethod
    @abstractmethod
    def prepare(cls, spec: Spec, progress: Progress, subsample: bool = False) -> Inputs:
        """Downloads and preprocesses. It may take hours, since no rank waits in a collective meanwhile.

        A plan passes `subsample`: some of the rows may then stand in for all, and the task never trains.
        """

    @abstractmethod
    def identity(self) -> dict[str, str]:
        """Digests of the content of `model`, `data` and `lora.init`. Checkpoints store them, so they never change."""

    def check(self) -> None:  # noqa: B027 (optional)
        """Refuses whatever else can be found out before training, and is too slow to repeat on each rank."""

    @classmethod
    @abstractmethod
    def exporter_of(cls, spec: Spec, notes: dict[str, Any], progress: Progress) -> Exporter:
        """The exporter for a checkpoint of the resolved `spec`, for `zlaunch export`. It fetches the base model."""

    # For the plan (plan/, and job/plan.py). No rank spends time on these.

    @cached_property
    def activations(self) -> Activations:
        """The memory of a pass, usually from a trace of the models."""
        raise NotImplementedError

    def longest_rollout_row(self) -> int:
        """The size of the largest example that `rollout` runs through `own_micro_batches`, with no gradients."""
        return 0

    def split_obstacle(self) -> str | None:
        """Why `zero.sequence_parallel` can't split the rows, if it can't. Otherwise a group may be of any size."""
        return "this task can't split its rows"

    def attention_heads(self) -> tuple[int, int]:
        """The query heads and key heads that a group shares out. Ranks beyond the former do not shrink attention."""
        raise NotImplementedError

    def skip_trace(self) -> None:
        """Makes `activations` negligible, for a rehearsal, in which this machine's memory decides nothing."""
        models = [component.module for component in self.components.values() if trains(component.module)]
        can_checkpoint = all(getattr(model, "supports_gradient_checkpointing", True) for model in models)
        self.activations = Activations(kept=1, checkpointed=1 if can_checkpoint else None)

    def sample_size(self) -> tuple[int, int]:
        """The width and the height of the largest sample that `eval.size` would change, or zeros."""
        return 0, 0

    def load_in_words(self, size: int) -> str:
        """A micro-batch whose `Examples.sizes` add up to this."""
        return f"{size:,} {self.spec.modality.size_unit}"

    def data_preview(self, progress: Progress) -> DataPreview | None:
        return None

    def quantize(self) -> None:
        """Turns this into the task of `model.quantize: nf4`. Only a language task needs it."""
        raise NotImplementedError

    # For the loop (training/), on every rank.

    sequence_group = ALONE  # The loop sets it. Its ranks share each batch, and each has all of `loss`.
    # The loop sets this too. It splits examples as it does a step's, and gives this rank's part, for a rollout to run.
    own_micro_batches: Callable[[Examples], Iterable[MicroBatch]]
    measures: tuple[str, ...] = ()  # the keys of `Batch.measured`, whose means go to metrics.jsonl
    checks_calls = False  # whether to prove, at a small cost, that all ranks call the same modules
    has_rollouts = False  # whether a step needs `rollout`. Its examples then can't be loaded ahead.
    allows_dry_run = True  # whether the heaviest micro-batches may be tried on a GPU before step 1
    answers_in_training = True  # False where `answers` might fail, which must not end a run

    @abstractmethod
    def enable_checkpointing(self) -> None:
        """Turns gradient checkpointing on, before the weights are loaded."""

    def encode(self, stager: Stager, progress: Progress) -> None:  # noqa: B027 (optional)
        """Fills caches before the engine loads any model. Components that are not kept can run only here."""

    def precompute(self, runner: Runner, progress: Progress) -> None:  # noqa: B027 (optional)
        """Works with the loaded models before step 1."""

    def shrink_activations(self, device: torch.device) -> None:
        """Turns `train.tiled_mlp` and `zero.offload_activations` on, after `precompute` has chosen its kernels."""
        if self.spec.train.tiled_mlp is True:
            tile(tiled_layers(self.components.values()))
        if self.spec.zero.offload_activations is True and device.type == "cuda":
            offload_activations(component.module for component in self.components.values())

    def rollout(self, rows: RowIndices, step: int, runner: RolloutRunner) -> Rollout:
        """Turns a step's rows into what it trains on. Every rank calls it, between steps, on the main thread.

        The rows are those of `examples`, or at step 0 of `validation`.
        """
        raise NotImplementedError

    def validation_rollouts(self, runner: RolloutRunner) -> Iterator[Rollout]:
        """The validation examples, in parts that do not depend on the ranks."""
        assert self.validation
        if not self.has_rollouts:
            yield Rollout.of(self.validation)
            return
        for rows in batches(np.arange(len(self.validation)), self.spec.train.batch_size):
            yield self.rollout(rows, 0, runner)

    @abstractmethod
    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        """The fp32 sum over the batch's targets. The modules that it calls may depend on the step alone."""

    def total_loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        """What the loop calls: `loss`, plus any auxiliary loss that a base class adds for all of its tasks."""
        return self.loss(batch, device)

    def idle(self, step: int) -> frozenset[str]:
        """The components that take turns with others, and that the losses of this step do not use."""
        return frozenset()

    def step_labels(self, step: int) -> dict[str, str]:
        """What metrics.jsonl says of a step in words."""
        return {}

    def step_measures(self, step: int) -> tuple[str, ...]:
        """Those of `measures` that metrics.jsonl has for a step."""
        return self.measures

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        """What metrics.jsonl says in place of the means of `measures`, over a step or over all validation rows."""
        return means

    def step_examples(self, rows: RowIndices) -> Examples:
        """`examples`, for the step with these rows. Their batches may then hold what depends on the whole step."""
        return self.examples

    def step_counts(self, rows: RowIndices) -> dict[str, int]:
        """What metrics.jsonl counts of a step, beside its targets and rows."""
        return {"processed_tokens": int(self.examples.sizes[rows].sum())} if self.unit == "tokens" else {}

    @abstractmethod
    def sample(self, prompts: list[str], runner: Runner) -> Sequence[Sample | Video]:
        """A text, an image or a video for each of `eval.prompts`."""

    def answers(self, rows: list[int], runner: Runner, progress: Progress) -> list[Answer]:
        """The answers to these examples of `validation`, in their order. Those that ask nothing are left out.

        Every rank must give the same rows, and gets all the answers.
        """
        return []

    def save_snapshot(self, trained: TensorStream, run: RunFolder, step: int) -> None:
        """Saves the trained weights beside a step's samples. It is called only if `snapshot_bytes` is not 0."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 (optional)
        """Ends any process that the task has started. A rank runs no exit handlers."""

    # For `zlaunch eval`, in one process.

    has_exact_answers = True  # whether the share of `answers` that are exact is a measure

    def correct_tokens(self, batch: Batch, device: torch.device) -> torch.Tensor | None:
        """Whether each trained token of the batch is the model's likeliest. None for a task that predicts no tokens."""
        return None
