"""The training loop of every task."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from zlaunch.data.ahead import ahead
from zlaunch.data.batches import Examples, Rows, batches
from zlaunch.tasks.task import Batch, Task
from zlaunch.training.records import Records
from zlaunch.training.schedule import learning_rates
from zlaunch.zero.session import Session

Losses = list[Callable[[], torch.Tensor]]


class Loop:
    def __init__(self, session: Session, task: Task, records: Records) -> None:
        self._session, self._task, self._records = session, task, records
        self._spec = task.spec

    def train(self, steps: int) -> dict[str, Any]:
        """Returns the figures that sum the run up."""
        train, examples = self._spec.train, self._task.examples
        learning_rate_after = learning_rates(train, steps)
        self._warm_up()
        before = self._evaluate(step=0)
        self._records.stage("Training")
        updates = 0
        schedule = itertools.islice(examples.steps(train.batch_size, train.seed, self._spec.data.shuffle), steps)
        started = time.perf_counter()
        for step, rows, targets, losses in ahead(self._load_step, enumerate(schedule, 1)):
            self._seed_dropout(step)
            learning_rate = learning_rate_after(updates)
            outcome = self._session.step(losses, learning_rate)
            skipped = outcome.grad_norm is None
            updates += not skipped
            metrics = {
                "step": step,
                "loss": outcome.loss,
                **_rate_metrics(learning_rate),
                "grad_norm": outcome.grad_norm,
                "seconds": time.perf_counter() - started,
                self._task.unit: targets,
                "rows": len(rows),
            } | ({"skipped": True} if skipped else {})
            self._records.emit("step", **metrics)
            if step % self._spec.eval.every == 0 or step == steps:
                metrics |= self._evaluate(step)
            self._records.metrics(metrics)
            started = time.perf_counter()
        if not updates:
            raise self._session.overflow_error()
        summary = {"steps": steps, "skipped_steps": steps - updates, "loss": metrics["loss"]}
        return summary | (
            {"eval_loss_before": before["eval_loss"], "eval_loss": metrics["eval_loss"]} if before else {}
        )

    def _warm_up(self) -> None:
        self._task.warm_up(self._session, self._records)
        for name, component in self._task.components.items():
            if not component.is_kept:
                self._session.free(name)

    def _evaluate(self, step: int) -> dict[str, float]:
        with self._session.averaged():
            metrics = {"eval_loss": self._held_out_loss(step, self._task.held_out)} if self._task.held_out else {}
            if prompts := self._spec.eval.prompts:
                self._records.emit("pause", text="Sampling")
                if self._task.snapshot_bytes:
                    self._records.snapshot(step, self._session.trained_weights(), self._task.save_snapshot)
                for number, sample in enumerate(self._task.sample(prompts, self._session)):
                    self._records.sample(step, number, prompts[number], sample)
        return metrics

    def _held_out_loss(self, step: int, held_out: Examples) -> float:
        self._records.emit("pause", text="Evaluating")
        order = np.argsort(held_out.sizes if held_out.shapes is None else held_out.shapes, kind="stable")
        load = partial(self._losses, held_out, targets=int(held_out.targets.sum()), step=0)
        parts = ahead(load, batches(order, self._micro_batch_size * self._session.ranks))
        loss = self._session.sum(sum(float(self._session.run(part)) for losses in parts for part in losses))
        self._records.emit("evaluation", step=step, eval_loss=loss)
        return loss

    def _load_step(self, numbered: tuple[int, Rows]) -> tuple[int, Rows, int, Losses]:
        (step, rows), examples = numbered, self._task.examples
        targets = int(examples.targets[rows].sum())
        return step, rows, targets, self._losses(examples, rows, targets, step)

    def _losses(self, examples: Examples, rows: Rows, targets: int, step: int) -> Losses:
        """This rank's parts of the mean loss of `rows`, with their data loaded. Those of all ranks add up to it."""

        def part(batch: Batch, counts: bool) -> torch.Tensor:
            return self._task.loss(batch, self._session.device) * (counts / targets)

        hand = examples.deal(rows, self._session.ranks, self._micro_batch_size)[self._session.rank]
        return [partial(part, Batch(examples.load(own, step), own, step), counts) for own, counts in hand]

    @property
    def _micro_batch_size(self) -> int:
        return int(self._spec.train.micro_batch_size)

    def _seed_dropout(self, step: int) -> None:
        entropy = np.random.SeedSequence([self._spec.train.seed, step, self._session.rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))


def _rate_metrics(rate: float | dict[str, float]) -> dict[str, Any]:
    if isinstance(rate, dict):
        return {"learning_rate": next(iter(rate.values())), "learning_rates": rate}
    return {"learning_rate": rate}
