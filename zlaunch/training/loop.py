"""The training loop of every task."""

import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from zlaunch.data.ahead import ahead
from zlaunch.data.batches import Examples, Rows, batches
from zlaunch.tasks.task import Batch, Task
from zlaunch.training.checkpoints import Checkpoints
from zlaunch.training.events import with_null_for_nan
from zlaunch.training.records import Records
from zlaunch.training.steps import Losses, take_step
from zlaunch.weights.checkpoint import Position
from zlaunch.zero.session import Session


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

    def train(self, steps: int, start: int, recorded: dict[str, Any] | None) -> dict[str, Any]:
        """Goes on from the checkpoint of step `start`, whose line in metrics.jsonl is `recorded` if it has one.

        Returns the figures that sum the run up.
        """
        self._warm_up()
        if start:
            position = self._checkpoints.restore(start)
        else:
            position = Position(**with_null_for_nan({"eval_loss_before": self._evaluate(0)}))
        self._records.baseline(position.eval_loss_before)
        line = recorded or (self._record(position, steps) if start else {})
        self._records.stage("Training")
        with self._checkpoints.saving_when_stopped(position):
            for metrics in self._steps(start, steps):
                position.step, position.metrics = metrics["step"], with_null_for_nan(metrics)
                self._records.emit("step", **metrics)
                self._checkpoints.save_if_due(position)  # first, since evaluation may be what runs out of memory
                line = self._record(position, steps)
        if not (updates := self._session.state.updates):
            raise self._session.overflow_error()
        summary = {"steps": steps, "skipped_steps": steps - updates, "loss": line["loss"]}
        if "eval_loss" in line:
            summary |= {"eval_loss_before": position.eval_loss_before, "eval_loss": line["eval_loss"]}
        return summary

    def _steps(self, start: int, steps: int) -> Iterator[dict[str, Any]]:
        train = self._spec.train
        schedule = enumerate(self._task.examples.steps(train.batch_size, train.seed, self._spec.data.shuffle), 1)
        started = time.perf_counter()
        for step, rows, targets, work in ahead(self._load_step, itertools.islice(schedule, start, steps)):
            metrics = take_step(self._session, train, steps, step, work.losses, started)
            measures = {name: self._session.sum(own) for name, own in work.measured.items()}
            yield metrics | measures | {self._task.unit: targets, "rows": len(rows)}
            started = time.perf_counter()

    def _record(self, position: Position, steps: int) -> dict[str, Any]:
        line, is_due = position.metrics, position.step % self._spec.eval.every == 0 or position.step == steps
        if is_due and (loss := self._evaluate(position.step)) is not None:
            line = line | {"eval_loss": loss}
        self._records.metrics(line)
        return line

    def _warm_up(self) -> None:
        self._task.warm_up(self._session, self._records)
        for name, component in self._task.components.items():
            if not component.is_kept:
                self._session.free(name)
        self._session.keep_gathered(self._spec.zero.resident)

    def _evaluate(self, step: int) -> float | None:
        """Samples, and returns the held-out loss."""
        with self._session.averaged():
            loss = self._held_out_loss(step, self._task.held_out) if self._task.held_out else None
            if prompts := self._spec.eval.prompts:
                self._records.emit("pause", text="Sampling")
                if self._task.snapshot_bytes:
                    self._records.snapshot(step, self._session.trained_weights(), self._task.save_snapshot)
                for number, sample in enumerate(self._task.sample(prompts, self._session)):
                    self._records.sample(step, number, prompts[number], sample)
        return loss

    def _held_out_loss(self, step: int, held_out: Examples) -> float:
        self._records.emit("pause", text="Evaluating")
        order = np.argsort(held_out.sizes if held_out.shapes is None else held_out.shapes, kind="stable")
        load = partial(self._work, held_out, targets=int(held_out.targets.sum()), step=0)
        works = ahead(load, batches(order, self._micro_batch_size * self._session.ranks))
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
