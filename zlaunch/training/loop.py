"""The training loop of every task."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from zlaunch.data.batches import Examples, MicroBatch, Rows, batches, deal, global_batches
from zlaunch.tasks.task import Batch, Task
from zlaunch.training.records import Records
from zlaunch.training.schedule import learning_rates
from zlaunch.zero.session import Session


class Loop:
    def __init__(self, session: Session, task: Task, records: Records) -> None:
        self._session, self._task, self._records = session, task, records
        self._spec = task.spec

    def train(self, steps: int) -> dict[str, Any]:
        """Returns the figures that sum the run up."""
        train, examples = self._spec.train, self._task.examples
        learning_rate_after = learning_rates(train, steps)
        before = self._evaluate(step=0)
        self._records.stage("Training")
        updates = 0
        schedule = global_batches(len(examples), train.batch_size, train.seed, self._spec.data.shuffle)
        for step, rows in enumerate(itertools.islice(schedule, steps), 1):
            started = time.perf_counter()
            self._seed_dropout(step)
            targets, learning_rate = int(examples.targets[rows].sum()), learning_rate_after(updates)
            outcome = self._session.step(self._losses(examples, rows, targets, step), learning_rate)
            skipped = outcome.grad_norm is None
            updates += not skipped
            metrics = {
                "step": step,
                "loss": outcome.loss,
                "learning_rate": learning_rate,
                "grad_norm": outcome.grad_norm,
                "seconds": time.perf_counter() - started,
                self._task.unit: targets,
                "rows": len(rows),
            } | ({"skipped": True} if skipped else {})
            self._records.emit("step", **metrics)
            if step % self._spec.eval.every == 0 or step == steps:
                metrics |= self._evaluate(step)
            self._records.metrics(metrics)
        if not updates:
            raise self._session.overflow_error()
        summary = {"steps": steps, "skipped_steps": steps - updates, "loss": metrics["loss"]}
        return summary | (
            {"eval_loss_before": before["eval_loss"], "eval_loss": metrics["eval_loss"]} if before else {}
        )

    def _evaluate(self, step: int) -> dict[str, float]:
        metrics = {}
        if held_out := self._task.held_out:
            self._records.emit("pause", text="Evaluating")
            targets = int(held_out.targets.sum())
            parts = batches(np.argsort(held_out.sizes, kind="stable"), self._micro_batch_size * self._session.ranks)
            losses = (loss for rows in parts for loss in self._losses(held_out, rows, targets, step=0))
            metrics["eval_loss"] = self._session.sum(sum(float(self._session.run(loss)) for loss in losses))
            self._records.emit("evaluation", step=step, **metrics)
        if prompts := self._spec.eval.prompts:
            self._records.emit("pause", text="Sampling")
            answers = self._session.run(partial(self._task.sample, prompts, self._session.device))
            for prompt, answer in zip(prompts, answers, strict=True):
                self._records.sample(step, prompt, answer)
        return metrics

    def _losses(self, examples: Examples, rows: Rows, targets: int, step: int) -> list[Callable[[], torch.Tensor]]:
        """This rank's parts of the mean loss of `rows`: summed over all ranks, they make it up."""

        def part(micro_batch: MicroBatch) -> torch.Tensor:
            batch = Batch(examples.table[micro_batch.rows], micro_batch.rows, step)
            return self._task.loss(batch, self._session.device) * (micro_batch.counts / targets)

        hands = deal(rows, examples.sizes, self._session.ranks, self._micro_batch_size)
        return [partial(part, micro_batch) for micro_batch in hands[self._session.rank]]

    @property
    def _micro_batch_size(self) -> int:
        return int(self._spec.train.micro_batch_size)

    def _seed_dropout(self, step: int) -> None:
        entropy = np.random.SeedSequence([self._spec.train.seed, step, self._session.rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))
