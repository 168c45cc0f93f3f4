"""One rank's part of `zlaunch train`: it loads the models, runs the training loop of every task, and exports."""

import itertools
import json
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from zlaunch.api import Batch
from zlaunch.data.batches import Examples, Heaviest, HeaviestSearch, NumberedSteps, RowIndices, validation_batches
from zlaunch.data.prefetch import prefetch
from zlaunch.data.timetable import Timetable
from zlaunch.errors import Activity, during
from zlaunch.export.result import Exporter, card_facts
from zlaunch.models.component import Component
from zlaunch.plan.hardware import peak_memory
from zlaunch.progress import Progress
from zlaunch.run.events import with_null_for_nan
from zlaunch.run.folder import RunFolder
from zlaunch.run.heartbeat import exporting
from zlaunch.run.metrics import RunRecords
from zlaunch.spec import Spec
from zlaunch.spec.schema import TrainSpec
from zlaunch.tasks import task_class
from zlaunch.tasks.base import Task
from zlaunch.tensors.checkpoint import Position, RunRecord
from zlaunch.tensors.reader import TensorStream
from zlaunch.training.checkpoints import BaseGuard, Checkpoints, validation_warning
from zlaunch.training.schedule import learning_rate
from zlaunch.training.trackers import Tracking
from zlaunch.zero.engine import Engine

PASSES_BEFORE_PREFETCH = 2  # ZeRO-3 prefetches weights only once it has recorded the order of the modules.

Losses = Sequence[Callable[[], torch.Tensor]]


def train_rank(run: RunFolder) -> None:
    record = RunRecord.model_validate_json(run.record.read_bytes())
    spec = record.parsed_spec
    job = json.loads(run.job.read_bytes())
    task = task_class(spec)(spec, job["inputs"], Progress())  # The launcher has shown its notes.
    if spec.train.gradient_checkpointing:
        task.enable_checkpointing()

    records = RunRecords(run, int(os.environ["RANK"]))
    with during(Activity.LOADING):
        loop = Loop(task, run, record, records, job["most_tokens"])
    with Tracking(loop.engine, run, spec, job["start"], records):
        figures = loop.train(job["start"], job["recorded"])
        records.emit("summary", **figures)
        loop.save_if_base_changed()
        loop.export_and_close(figures)


def take_step(
    engine: Engine, train: TrainSpec, steps: int, step: int, losses: Losses, started: float
) -> dict[str, Any]:
    """Makes one update with the step's seed and learning rate. Returns its line of metrics."""
    entropy = np.random.SeedSequence([train.seed, step, engine.rank])
    torch.manual_seed(int(entropy.generate_state(1)[0]))  # for dropout
    rate = learning_rate(train, steps, engine.state.updates)
    outcome = engine.step(losses, rate)
    metrics: dict[str, Any] = {"step": step, "loss": outcome.loss, "learning_rate": rate}
    if isinstance(rate, dict):
        metrics |= {"learning_rate": next(iter(rate.values())), "learning_rates": rate}
    metrics |= {
        "grad_norm": outcome.grad_norm,
        "seconds": time.perf_counter() - started,
        "peak_memory_bytes": outcome.peak_memory_bytes,
    }
    if outcome.grad_norm is None:
        metrics["skipped"] = True
    return metrics


class Training:
    """One rank's engine, position, checkpoints and export. `Loop` drives it for a task, and `Session` for a script."""

    def __init__(
        self,
        spec: Spec,
        run: RunFolder,
        record: RunRecord,
        records: RunRecords,
        components: Mapping[str, Component],
        exporter: Exporter,
        checks_calls: bool,
    ) -> None:
        self._spec = spec
        self._run = run
        self._records = records
        self._exporter = exporter
        self.engine = Engine(run.accelerate_config, spec.launch, spec.train)
        self._base_guard = BaseGuard(exporter, record, run) if self.engine.rank == 0 else None
        records.stage("Loading the weights into partitions")
        self.engine.prepare(components, checks_calls)
        self.checkpoints = Checkpoints(self.engine, run, record, records)
        self.position = Position()

    def advance(self, metrics: dict[str, Any]) -> None:
        """Moves the position to the step that was just taken, and tells the launcher."""
        self.position.step = metrics["step"]
        self.position.metrics = with_null_for_nan(metrics)
        self._records.emit("step", **metrics)

    def check_some_step_was_applied(self) -> None:
        if self.position.step and not self.engine.state.updates:
            raise self.engine.overflow_error()

    def save_if_base_changed(self) -> None:
        """Nothing can be exported from a changed base, so this saves a checkpoint even under `every: never`."""
        if self.engine.agree(bool(self._base_guard and self._base_guard.change())):
            self.checkpoints.save(self.position, even_if_never=True)

    def export(self, weights: TensorStream, outcome: dict[str, Any]) -> list[dict[str, Any]]:
        """Rank 0 writes, verifies and returns the results. The other ranks only take part in gathering `weights`."""
        if not self._base_guard:
            deque(weights, maxlen=0)
            return []
        with self._base_guard.exporting(self.position.step), exporting(self._run):
            results = self._exporter.save(weights, self._run.results, card_facts(self._spec, outcome), self._records)
        return [asdict(result) for result in results]


class _Work(NamedTuple):
    """The rows of a step or a validation batch, with this rank's share of them loaded."""

    step: int
    rows: RowIndices
    targets: int
    losses: Losses  # Those of all ranks add up to the mean loss.
    measured: dict[str, Any]  # So does each of the task's measures, once `losses` have been called.


class Loop(Training):
    """Trains a task, with its validation and samples."""

    def __init__(
        self, task: Task, run: RunFolder, record: RunRecord, records: RunRecords, most_tokens: int | None
    ) -> None:
        super().__init__(task.spec, run, record, records, task.components, task.exporter, task.checks_calls)
        self._task = task
        self._steps = record.steps
        self._timetable = Timetable(task.spec, task.examples)
        self._micro_batch_size = int(task.spec.train.micro_batch_size)
        self._most_tokens = most_tokens
        self._has_warned = False

    @during(Activity.UPDATE)
    def train(self, start: int, recorded: dict[str, Any] | None) -> dict[str, Any]:
        """Trains to the end, from the checkpoint of step `start` unless that is 0. Returns the figures of the summary.

        `recorded` is that step's line in metrics.jsonl, if it has one.
        """
        self._precompute()
        self._begin(start)
        line = recorded or (self._evaluate_and_log() if start else {})
        self._records.stage("Training")
        with self.checkpoints.saving_when_stopped(self.position):
            self._follow_validation_loss(line)
            started = time.perf_counter()
            for work in self._prefetched_steps():
                self.advance(self._step(work, started))
                self.checkpoints.save_if_due(self.position)  # first, since evaluation may be what runs out of memory
                with self.checkpoints.saving_on_error(self.position):
                    line = self._evaluate_and_log()
                self._follow_validation_loss(line)
                started = time.perf_counter()
        self.check_some_step_was_applied()
        summary = {"steps": self._steps, "skipped_steps": self._steps - self.engine.state.updates, "loss": line["loss"]}
        if "eval_loss" in line:
            summary |= {"eval_loss_before": self.position.eval_loss_before, "eval_loss": line["eval_loss"]}
        return summary

    @during(Activity.EXPORT)
    def export_and_close(self, figures: dict[str, Any]) -> None:
        engine = self.engine
        peaks: list[int] = []

        def trained_weights() -> Iterator[tuple[str, torch.Tensor]]:
            with engine.with_ema_weights():
                yield from engine.trained_weights()
            # The other ranks are free from here on, so verifying and merging may take longer than any timeout.
            peaks.append(int(engine.max(peak_memory(engine.device))))
            engine.close()

        results = self.export(trained_weights(), figures)
        self._records.emit("summary", results=results, peak_memory_bytes=max(*peaks, peak_memory(engine.device)))

    def _precompute(self) -> None:
        with during(Activity.PRECOMPUTE):
            self._task.precompute(self.engine, self._records)
        for name, component in self._task.components.items():
            if not component.is_kept:
                self.engine.free(name)
        self.engine.keep_gathered(self._spec.zero.resident)

    def _begin(self, start: int) -> None:
        """Resumes from the checkpoint, or else evaluates the untrained models."""
        if start:
            self.position = self.checkpoints.restore(start)
            self._dry_run(start)
        else:
            # All later passes, evaluations and samples share the memory with the optimizer's state.
            with self.engine.state.holding_room_for_optimizer():
                self._dry_run(start)
                self.position = Position(**with_null_for_nan({"eval_loss_before": self._evaluate(0)}))
        self._records.baseline(self.position.eval_loss_before)

    def _step(self, work: _Work, started: float) -> dict[str, Any]:
        metrics = take_step(self.engine, self._spec.train, self._steps, work.step, work.losses, started)
        measures = {name: self.engine.sum(share) for name, share in work.measured.items()}
        counts = {self._task.unit: work.targets, "rows": len(work.rows)}
        return metrics | measures | counts | self._task.step_counts(work.rows)

    def _prefetched_steps(self) -> Iterator[_Work]:
        with self.checkpoints.saving_on_error(self.position):
            yield from prefetch(self._load_step, self._timetable.rows(self.position.step))

    def _load_step(self, numbered: tuple[int, RowIndices]) -> _Work:
        step, rows = numbered
        examples = self._task.examples
        return self._load(examples, rows, int(examples.targets[rows].sum()), step)

    def _load(self, examples: Examples, rows: RowIndices, targets: int, step: int) -> _Work:
        measured: dict[str, Any] = dict.fromkeys(self._task.measures, 0.0)

        def weighted_loss(batch: Batch, counts: bool) -> torch.Tensor:
            loss = self._task.total_loss(batch, self.engine.device)
            if not counts:  # The rank ran it only to stay in step.
                return loss * 0.0
            measured.update({name: measured[name] + total / targets for name, total in batch.measured.items()})
            return loss * (1 / targets)

        by_rank = examples.micro_batches(rows, self.engine.ranks, self._micro_batch_size, self._most_tokens)
        losses = [
            partial(weighted_loss, Batch(examples.load(part, step), part, step), counts)
            for part, counts in by_rank[self.engine.rank]
        ]
        return _Work(step, rows, targets, losses, measured)

    def _evaluate_and_log(self) -> dict[str, Any]:
        """Evaluates if that is due, and writes the step's line to metrics.jsonl."""
        step = self.position.step
        line = self.position.metrics
        is_due = self._timetable.is_due(self._spec.eval.every, step) or step == self._steps
        if is_due and (loss := self._evaluate(step)) is not None:
            line = line | {"eval_loss": loss}
        self._records.metrics(line)
        return line

    def _evaluate(self, step: int) -> float | None:
        """Draws the samples, and returns the validation loss."""
        with self.engine.with_ema_weights():
            loss = self._validation_loss(step, self._task.validation) if self._task.validation else None
            if prompts := self._spec.eval.prompts:
                self._records.emit("pause", text="Sampling")
                if self._task.snapshot_bytes:
                    self._records.snapshot(step, self.engine.trained_weights(), self._task.save_snapshot)
                with during(Activity.SAMPLING):
                    for number, sample in enumerate(self._task.sample(prompts, self.engine)):
                        self._records.sample(step, number, prompts[number], sample)
        return loss

    @during(Activity.EVALUATION)
    def _validation_loss(self, step: int, validation: Examples) -> float:
        self._records.emit("pause", text="Evaluating")
        load = partial(self._load, validation, targets=int(validation.targets.sum()), step=0)
        works = prefetch(load, validation_batches(validation, self._micro_batch_size * self.engine.ranks))
        loss = self.engine.sum(sum(float(self.engine.run(part)) for work in works for part in work.losses))
        self._records.emit("evaluation", step=step, eval_loss=loss)
        return loss

    def _follow_validation_loss(self, line: dict[str, Any]) -> None:
        """Keeps the best checkpoint. If the loss has risen, it warns once on the way, and again at the end."""
        if "eval_loss" not in line:
            return
        loss = math.nan if line["eval_loss"] is None else line["eval_loss"]
        self.checkpoints.keep_if_best(self.position, loss)
        if best := self.position.best:
            self._records.emit("summary", best_step=best.step, best_eval_loss=best.eval_loss)
        warning = validation_warning(loss, self.position, self._run, self._spec)
        if warning and self.position.step == self._steps:
            self._records.emit("summary", warning=warning)
        elif warning and not self._has_warned:
            self._has_warned = True
            self._records.note(warning)

    def _dry_run(self, start: int) -> None:
        """Runs the heaviest micro-batches that are to come, so that a GPU's memory runs out now if it ever will."""
        if self.engine.device.type != "cuda" or not self._task.allows_dry_run or start == self._steps:
            return
        self._records.stage("Trying the heaviest micro-batch")
        examples = self._task.examples
        # The next step is its own trial. As step 1, it also needs no room for the optimizer's state.
        if heaviest := self._heaviest(examples, self._timetable.rows(start + 1)):
            lightest = min(heaviest)
            for _ in range(PASSES_BEFORE_PREFETCH if self._spec.zero.stage == 3 else 0):
                self.engine.dry_step([self._dry_loss(examples, lightest.step, lightest.rows[-1:])])
            self.engine.dry_step([self._dry_loss(examples, step, rows) for _, step, rows in heaviest])
        if start and (validation := self._task.validation):  # A new run is about to evaluate all of them anyway.
            batches = validation_batches(validation, self._micro_batch_size * self.engine.ranks)
            with during(Activity.EVALUATION), self.engine.leaving_no_trace():
                for _, step, rows in self._heaviest(validation, zip(itertools.repeat(0), batches)):
                    self.engine.run(self._dry_loss(validation, step, rows))

    def _heaviest(self, examples: Examples, schedule: NumberedSteps) -> list[Heaviest]:
        search = HeaviestSearch(examples, self.engine.ranks, self._micro_batch_size, self._most_tokens)
        return search.heaviest(schedule)[self.engine.rank]

    def _dry_loss(self, examples: Examples, step: int, rows: list[int]) -> Callable[[], torch.Tensor]:
        loaded = examples.load(rows, step)
        return lambda: self._task.total_loss(Batch(loaded, rows, step), self.engine.device) * 0
