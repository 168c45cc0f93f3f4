"""The training loop of every task."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from zlaunch.data.ahead import ahead
from zlaunch.data.batches import Examples, Rows, validation_batches
from zlaunch.data.heaviest import Heaviest, Schedule, Search
from zlaunch.errors import Activity, during
from zlaunch.tasks.task import Batch, Task
from zlaunch.training.checkpoints import Checkpoints
from zlaunch.training.divergence import warning_on
from zlaunch.training.events import with_null_for_nan
from zlaunch.training.records import Records
from zlaunch.training.steps import Losses, take_step
from zlaunch.weights.checkpoint import Position
from zlaunch.zero.session import Session

PASSES_BEFORE_PREFETCH = 2  # ZeRO-3 prefetches weights only once it has recorded the order of the modules


class _Work(NamedTuple):
    """This rank's share of some rows, with its data loaded."""

    losses: Losses  # those of all ranks add up to the mean loss
    measured: dict[str, Any]  # likewise for each of the task's measures, once `losses` have been called


class Loop:
    def __init__(
        self, session: Session, task: Task, records: Records, checkpoints: Checkpoints, most_tokens: int | None
    ) -> None:
        self._session, self._task, self._records, self._checkpoints = session, task, records, checkpoints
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
            with self._session.holding_room_for_optimizer():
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
        if not (updates := self._session.state.updates):
            raise self._session.overflow_error()
        summary = {"steps": steps, "skipped_steps": steps - updates, "loss": line["loss"]}
        if "eval_loss" in line:
            summary |= {"eval_loss_before": position.eval_loss_before, "eval_loss": line["eval_loss"]}
        return summary

    def _steps(self, position: Position, steps: int) -> Iterator[dict[str, Any]]:
        train = self._spec.train
        started = time.perf_counter()
        for step, rows, targets, work in self._loaded_steps(position, steps):
            metrics = take_step(self._session, train, steps, step, work.losses, started)
            measures = {name: self._session.sum(own) for name, own in work.measured.items()}
            counts = {self._task.unit: targets, "rows": len(rows)}
            if self._task.unit == "tokens":
                counts["processed_tokens"] = int(self._task.examples.sizes[rows].sum())
            yield metrics | measures | counts
            started = time.perf_counter()

    def _loaded_steps(self, position: Position, steps: int) -> Iterator[tuple[int, Rows, int, _Work]]:
        with self._checkpoints.saving_on_error(position):
            yield from ahead(self._load_step, self._schedule(position.step, steps))

    def _schedule(self, start: int, steps: int) -> Schedule:
        """The steps after `start`, with their rows."""
        train = self._spec.train
        rows = self._task.examples.steps(train.batch_size, train.seed, self._spec.data.shuffle)
        return itertools.islice(enumerate(rows, 1), start, steps)

    def _dry_run(self, start: int, steps: int) -> None:
        """Runs the heaviest micro-batches that are to come, so that a GPU's memory runs out now if it ever will.

        The user's own code is spared: its sizes are not known, and an extra call might change its state.
        """
        if self._session.device.type != "cuda" or self._spec.is_own_code or start == steps:
            return
        self._records.stage("Trying the heaviest micro-batch")
        # The next step is its own trial. As step 1, it also needs no room for the optimizer's state.
        if heaviest := self._heaviest(examples := self._task.examples, self._schedule(start + 1, steps)):
            lightest = min(heaviest)
            for _ in range(PASSES_BEFORE_PREFETCH if self._spec.zero.stage == 3 else 0):
                self._session.dry_step([self._dry_loss(examples, lightest.step, lightest.rows[-1:])])
            self._session.dry_step([self._dry_loss(examples, step, rows) for _, step, rows in heaviest])
        if start and (validation := self._task.validation):  # a run that begins evaluates them all
            batches = validation_batches(validation, self._micro_batch_size * self._session.ranks)
            with during(Activity.EVALUATION), self._session.leaving_no_trace():
                for _, step, rows in self._heaviest(validation, zip(itertools.repeat(0), batches)):
                    self._session.run(self._dry_loss(validation, step, rows))

    def _heaviest(self, examples: Examples, schedule: Schedule) -> list[Heaviest]:
        search = Search(examples, self._session.ranks, self._micro_batch_size, self._most_tokens)
        return search.heaviest(schedule)[self._session.rank]

    def _dry_loss(self, examples: Examples, step: int, rows: list[int]) -> Callable[[], torch.Tensor]:
        loaded = examples.load(rows, step)
        return lambda: self._task.loss(Batch(loaded, rows, step), self._session.device) * 0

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
            self._task.warm_up(self._session, self._records)
        for name, component in self._task.components.items():
            if not component.is_kept:
                self._session.free(name)
        self._session.keep_gathered(self._spec.zero.resident)

    def _evaluate(self, step: int) -> float | None:
        """Samples, and returns the validation loss."""
        with self._session.averaged():
            loss = self._validation_loss(step, self._task.validation) if self._task.validation else None
            if prompts := self._spec.eval.prompts:
                self._records.emit("pause", text="Sampling")
                if self._task.snapshot_bytes:
                    self._records.snapshot(step, self._session.trained_weights(), self._task.save_snapshot)
                with during(Activity.SAMPLING):
                    for number, sample in enumerate(self._task.sample(prompts, self._session)):
                        self._records.sample(step, number, prompts[number], sample)
        return loss

    @during(Activity.EVALUATION)
    def _validation_loss(self, step: int, validation: Examples) -> float:
        self._records.emit("pause", text="Evaluating")
        load = partial(self._work, validation, targets=int(validation.targets.sum()), step=0)
        works = ahead(load, validation_batches(validation, self._micro_batch_size * self._session.ranks))
        loss = self._session.sum(sum(float(self._session.run(part)) for work in works for part in work.losses))
        self._records.emit("evaluation", step=step, eval_loss=loss)
        return loss

    def _load_step(self, numbered: tuple[int, Rows]) -> tuple[int, Rows, int, _Work]:
        (step, rows), examples = numbered, self._task.examples
        targets = int(examples.targets[rows].sum())
        return step, rows, targets, self._work(examples, rows, targets, step)

    def _work(self, examples: Examples, rows: Rows, targets: int, step: int) -> _Work:
        measured: dict[str, Any] = dict.fromkeys(self._task.measures, 0.0)

        def part(batch: Batch, counts: bool) -> torch.Tensor:
            loss = self._task.loss(batch, self._session.device)
            if counts:
                measured.update({name: measured[name] + own / targets for name, own in batch.measured.items()})
            return loss * (counts / targets)

        hand = examples.deal(rows, self._session.ranks, self._micro_batch_size, self._most_tokens)[self._session.rank]
        losses = [partial(part, Batch(examples.load(own, step), own, step), counts) for own, counts in hand]
        return _Work(losses, measured)

    @property
    def _micro_batch_size(self) -> int:
        return int(self._spec.train.micro_batch_size)
