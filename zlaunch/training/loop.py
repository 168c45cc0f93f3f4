"""The training loop of every task."""

import itertools
import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from zlaunch.api import Batch
from zlaunch.data.batches import Examples, Heaviest, RowIndices, Schedule, Search, validation_batches
from zlaunch.data.prefetch import prefetch
from zlaunch.errors import Activity, during
from zlaunch.export.result import card_facts
from zlaunch.plan.hardware import peak_memory
from zlaunch.progress import Progress
from zlaunch.run.events import with_null_for_nan
from zlaunch.run.folder import RunFolder
from zlaunch.run.heartbeat import exporting
from zlaunch.spec import Spec
from zlaunch.spec.schema import TrainSpec
from zlaunch.tasks import task_class
from zlaunch.tasks.base import Task
from zlaunch.tensors.checkpoint import Position, RunRecord
from zlaunch.training.checkpoints import BaseGuard, Checkpoints, export_command
from zlaunch.training.records import RunRecords, Tracking
from zlaunch.training.schedule import learning_rate
from zlaunch.zero.engine import Engine

# MERGED training.steps: One step, with its seed, its learning rate and its line of metrics.

Losses = Sequence[Callable[[], torch.Tensor]]


def take_step(
    engine: Engine, train: TrainSpec, steps: int, step: int, losses: Losses, started: float
) -> dict[str, Any]:
    entropy = np.random.SeedSequence([train.seed, step, engine.rank])
    torch.manual_seed(int(entropy.generate_state(1)[0]))  # for dropout
    rate = learning_rate(train, steps, engine.state.updates)
    outcome = engine.step(losses, rate)
    return {
        "step": step,
        "loss": outcome.loss,
        **_rate_metrics(rate),
        "grad_norm": outcome.grad_norm,
        "seconds": time.perf_counter() - started,
        "peak_memory_bytes": outcome.peak_memory_bytes,
    } | ({"skipped": True} if outcome.grad_norm is None else {})


def _rate_metrics(rate: float | dict[str, float]) -> dict[str, Any]:
    if isinstance(rate, dict):
        return {"learning_rate": next(iter(rate.values())), "learning_rates": rate}
    return {"learning_rate": rate}


# MERGED training.divergence: The warning for a run whose validation loss has risen.

# A rise counts once it is larger than both of these.
RELATIVE_RISE = 0.05
ABSOLUTE_RISE = 0.005


def warning_on(loss: float, position: Position, run: RunFolder, spec: Spec) -> str | None:
    """`loss` is the validation loss at `position`."""
    best, before = position.best, position.eval_loss_before
    now = f"{loss:.4f} at step {position.step:,}"
    sentences = []
    if before is not None and _has_risen(before, loss):
        sentences.append(f"The validation loss rose from {before:.4f} before training to {now}.")
        if not best or best.eval_loss >= before:
            sentences.append("No step has done better. To try a lower train.learning_rate, add --restart.")
    if best and _has_risen(best.eval_loss, loss):
        if sentences:
            sentences.append(f"Its lowest in training was {best.eval_loss:.4f}, at step {best.step:,}.")
        else:
            sentences.append(f"The validation loss rose from {best.eval_loss:.4f} at step {best.step:,} to {now}.")
        if run.checkpoint(best.step).exists():
            sentences.append(
                f"That checkpoint is kept, and this exports it:\n    {export_command(run, best.step, spec)}"
            )
    return " ".join(sentences) or None


def _has_risen(lowest: float, loss: float) -> bool:
    return math.isnan(loss) or loss - lowest > max(RELATIVE_RISE * abs(lowest), ABSOLUTE_RISE)


PASSES_BEFORE_PREFETCH = 2  # ZeRO-3 prefetches weights only once it has recorded the order of the modules


class _Work(NamedTuple):
    """This rank's share of some rows, with its data loaded."""

    losses: Losses  # those of all ranks add up to the mean loss
    measured: dict[str, Any]  # likewise for each of the task's measures, once `losses` have been called


class Loop:
    def __init__(
        self, engine: Engine, task: Task, records: RunRecords, checkpoints: Checkpoints, most_tokens: int | None
    ) -> None:
        self._engine, self._task, self._records, self._checkpoints = engine, task, records, checkpoints
        self._spec, self._most_tokens = task.spec, most_tokens
        self._has_warned = False

    @during(Activity.UPDATE)
    def train(self, steps: int, start: int, recorded: dict[str, Any] | None) -> dict[str, Any]:
        """Goes on from the checkpoint of step `start`, whose line in metrics.jsonl is `recorded` if it has one.

        Returns the figures that sum the run up.
        """
        self._warm_up()
        if start:
            position = self._checkpoints.restore(start)
            self._dry_run(start, steps)
        else:
            # All later passes, evaluations and samples share the memory with the optimizer's state.
            with self._engine.state.holding_room_for_optimizer():
                self._dry_run(start, steps)
                position = Position(**with_null_for_nan({"eval_loss_before": self._evaluate(0)}))
        self._records.baseline(position.eval_loss_before)
        line = recorded or (self._record(position, steps) if start else {})
        self._records.stage("Training")
        with self._checkpoints.saving_when_stopped(position):
            self._follow_validation_loss(position, line, steps)
            for metrics in self._steps(position, steps):
                position.step, position.metrics = metrics["step"], with_null_for_nan(metrics)
                self._records.emit("step", **metrics)
                self._checkpoints.save_if_due(position)  # first, since evaluation may be what runs out of memory
                with self._checkpoints.saving_on_error(position):
                    line = self._record(position, steps)
                self._follow_validation_loss(position, line, steps)
        if not (updates := self._engine.state.updates):
            raise self._engine.overflow_error()
        summary = {"steps": steps, "skipped_steps": steps - updates, "loss": line["loss"]}
        if "eval_loss" in line:
            summary |= {"eval_loss_before": position.eval_loss_before, "eval_loss": line["eval_loss"]}
        return summary

    def _steps(self, position: Position, steps: int) -> Iterator[dict[str, Any]]:
        train = self._spec.train
        started = time.perf_counter()
        for step, rows, targets, work in self._loaded_steps(position, steps):
            metrics = take_step(self._engine, train, steps, step, work.losses, started)
            measures = {name: self._engine.sum(own) for name, own in work.measured.items()}
            counts = {self._task.unit: targets, "rows": len(rows)}
            if self._task.unit == "tokens":
                counts["processed_tokens"] = int(self._task.examples.sizes[rows].sum())
            yield metrics | measures | counts
            started = time.perf_counter()

    def _loaded_steps(self, position: Position, steps: int) -> Iterator[tuple[int, RowIndices, int, _Work]]:
        with self._checkpoints.saving_on_error(position):
            yield from prefetch(self._load_step, self._schedule(position.step, steps))

    def _schedule(self, start: int, steps: int) -> Schedule:
        """The steps after `start`, with their rows."""
        train = self._spec.train
        rows = self._task.examples.steps(train.batch_size, train.seed, self._spec.data.shuffle)
        return itertools.islice(enumerate(rows, 1), start, steps)

    def _dry_run(self, start: int, steps: int) -> None:
        """Runs the heaviest micro-batches that are to come, so that a GPU's memory runs out now if it ever will.

        The user's own code is spared: its sizes are not known, and an extra call might change its state.
        """
        if self._engine.device.type != "cuda" or self._spec.is_custom or start == steps:
            return
        self._records.stage("Trying the heaviest micro-batch")
        # The next step is its own trial. As step 1, it also needs no room for the optimizer's state.
        if heaviest := self._heaviest(examples := self._task.examples, self._schedule(start + 1, steps)):
            lightest = min(heaviest)
            for _ in range(PASSES_BEFORE_PREFETCH if self._spec.zero.stage == 3 else 0):
                self._engine.dry_step([self._dry_loss(examples, lightest.step, lightest.rows[-1:])])
            self._engine.dry_step([self._dry_loss(examples, step, rows) for _, step, rows in heaviest])
        if start and (validation := self._task.validation):  # a run that begins evaluates them all
            batches = validation_batches(validation, self._micro_batch_size * self._engine.ranks)
            with during(Activity.EVALUATION), self._engine.leaving_no_trace():
                for _, step, rows in self._heaviest(validation, zip(itertools.repeat(0), batches)):
                    self._engine.run(self._dry_loss(validation, step, rows))

    def _heaviest(self, examples: Examples, schedule: Schedule) -> list[Heaviest]:
        search = Search(examples, self._engine.ranks, self._micro_batch_size, self._most_tokens)
        return search.heaviest(schedule)[self._engine.rank]

    def _dry_loss(self, examples: Examples, step: int, rows: list[int]) -> Callable[[], torch.Tensor]:
        loaded = examples.load(rows, step)
        return lambda: self._task.loss(Batch(loaded, rows, step), self._engine.device) * 0

    def _record(self, position: Position, steps: int) -> dict[str, Any]:
        line, is_due = position.metrics, position.step % self._spec.eval.every == 0 or position.step == steps
        if is_due and (loss := self._evaluate(position.step)) is not None:
            line = line | {"eval_loss": loss}
        self._records.metrics(line)
        return line

    def _follow_validation_loss(self, position: Position, line: dict[str, Any], steps: int) -> None:
        """Keeps the best checkpoint. If the loss has risen, it warns once on the way, and again at the end."""
        if "eval_loss" not in line:
            return
        loss = math.nan if line["eval_loss"] is None else line["eval_loss"]
        self._checkpoints.keep_if_best(position, loss)
        if best := position.best:
            self._records.emit("summary", best_step=best.step, best_eval_loss=best.eval_loss)
        if not (warning := warning_on(loss, position, self._checkpoints.run, self._spec)):
            return
        if position.step == steps:
            self._records.emit("summary", warning=warning)
        elif not self._has_warned:
            self._has_warned = True
            self._records.note(warning)

    def _warm_up(self) -> None:
        with during(Activity.WARM_UP):
            self._task.precompute(self._engine, self._records)
        for name, component in self._task.components.items():
            if not component.is_kept:
                self._engine.free(name)
        self._engine.keep_gathered(self._spec.zero.resident)

    def _evaluate(self, step: int) -> float | None:
        """Samples, and returns the validation loss."""
        with self._engine.with_ema_weights():
            loss = self._validation_loss(step, self._task.validation) if self._task.validation else None
            if prompts := self._spec.eval.prompts:
                self._records.emit("pause", text="Sampling")
                if self._task.snapshot_bytes:
                    self._records.snapshot(step, self._engine.trained_weights(), self._task.save_snapshot)
                with during(Activity.SAMPLING):
                    for number, sample in enumerate(self._task.sample(prompts, self._engine)):
                        self._records.sample(step, number, prompts[number], sample)
        return loss

    @during(Activity.EVALUATION)
    def _validation_loss(self, step: int, validation: Examples) -> float:
        self._records.emit("pause", text="Evaluating")
        load = partial(self._work, validation, targets=int(validation.targets.sum()), step=0)
        works = prefetch(load, validation_batches(validation, self._micro_batch_size * self._engine.ranks))
        loss = self._engine.sum(sum(float(self._engine.run(part)) for work in works for part in work.losses))
        self._records.emit("evaluation", step=step, eval_loss=loss)
        return loss

    def _load_step(self, numbered: tuple[int, RowIndices]) -> tuple[int, RowIndices, int, _Work]:
        (step, rows), examples = numbered, self._task.examples
        targets = int(examples.targets[rows].sum())
        return step, rows, targets, self._work(examples, rows, targets, step)

    def _work(self, examples: Examples, rows: RowIndices, targets: int, step: int) -> _Work:
        measured: dict[str, Any] = dict.fromkeys(self._task.measures, 0.0)

        def part(batch: Batch, counts: bool) -> torch.Tensor:
            loss = self._task.loss(batch, self._engine.device)
            if counts:
                measured.update({name: measured[name] + own / targets for name, own in batch.measured.items()})
            return loss * (counts / targets)

        hand = examples.deal(rows, self._engine.ranks, self._micro_batch_size, self._most_tokens)[self._engine.rank]
        losses = [partial(part, Batch(examples.load(own, step), own, step), counts) for own, counts in hand]
        return _Work(losses, measured)

    @property
    def _micro_batch_size(self) -> int:
        return int(self._spec.train.micro_batch_size)


# MERGED commands.train_rank: One rank's part of `zlaunch train`: load, train, export.


def train_rank(run: RunFolder) -> None:
    record = RunRecord.model_validate_json(run.record.read_bytes())
    spec, job = record.parsed_spec, json.loads(run.job.read_bytes())
    task = task_class(spec)(spec, job["inputs"], Progress())  # the launcher has shown its notes
    if spec.train.gradient_checkpointing:
        task.enable_checkpointing()

    with during(Activity.LOADING):
        engine = Engine(run.accelerate_config, spec.launch, spec.train)
        records = RunRecords(run, engine.rank)
        guard = BaseGuard(task.exporter, record, run) if engine.rank == 0 else None
        records.stage("Loading the weights into partitions")
        engine.prepare(task.components, task.checks_calls)
    checkpoints = Checkpoints(engine, run, record, records)
    loop = Loop(engine, task, records, checkpoints, job["most_tokens"])
    with Tracking(engine, run, spec, job["start"], records):
        figures = loop.train(record.steps, job["start"], job["recorded"])
        records.emit("summary", **figures)
        if engine.agree(bool(guard and guard.change())):
            checkpoints.save_last_step()
        _export(engine, task, run, records, figures, guard)


@during(Activity.EXPORT)
def _export(
    engine: Engine, task: Task, run: RunFolder, records: RunRecords, figures: dict[str, Any], guard: BaseGuard | None
) -> None:
    peaks: list[int] = []

    def trained_weights() -> Iterator[tuple[str, torch.Tensor]]:
        with engine.with_ema_weights():
            yield from engine.trained_weights()
        # The other ranks are free from here on, so verifying and merging may take longer than any timeout.
        peaks.append(int(engine.max(peak_memory(engine.device))))
        engine.close()

    if guard:
        with guard.exporting(figures["steps"]), exporting(run):
            results = task.exporter.save(trained_weights(), run.results, card_facts(task.spec, figures), records)
        peak = max(*peaks, peak_memory(engine.device))
        records.emit("summary", results=[asdict(result) for result in results], peak_memory_bytes=peak)
    else:
        deque(trained_weights(), maxlen=0)
