"""One rank's part of `zlaunch train`: it loads the models, runs the training loop of every task, and exports."""

import itertools
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from zlaunch.api import Batch
from zlaunch.data.batches import (
    Examples,
    Heaviest,
    HeaviestSearch,
    MicroBatch,
    NumberedSteps,
    RowIndices,
    validation_batches,
)
from zlaunch.data.prefetch import prefetch
from zlaunch.data.timetable import Timetable
from zlaunch.errors import Activity, UsageError, during
from zlaunch.progress import Progress
from zlaunch.run.events import with_null_for_nan
from zlaunch.run.folder import RunFolder
from zlaunch.run.metrics import RunRecords, eval_measures
from zlaunch.spec.schema import epochs_in
from zlaunch.tasks import task_class
from zlaunch.tasks.base import Task
from zlaunch.tasks.compilation import compile_blocks
from zlaunch.tasks.rollouts import Tally, pooled
from zlaunch.tensors.checkpoint import Best, Checkpoint, Damaged, Position, RunRecord
from zlaunch.training.answers import held_out_answers
from zlaunch.training.base import Training, take_step
from zlaunch.training.checkpoints import validation_warning
from zlaunch.training.heap import Heap
from zlaunch.training.trackers import Tracking
from zlaunch.zero.engine import Losses
from zlaunch.zero.mesh import join_mesh
from zlaunch.zero.outcome import Moment

PASSES_BEFORE_PREFETCH = 2  # ZeRO-3 prefetches weights only once it has recorded the order of the modules.
STEPS_SEARCHED = 1000  # for one of each kind, where models take turns


def train_rank(run: RunFolder) -> None:
    record = RunRecord.model_validate_json(run.record.read_bytes())
    spec = record.parsed_spec
    job = json.loads(run.job.read_bytes())
    task = task_class(spec)(spec, job["inputs"], Progress())  # The launcher has shown its notes.
    if spec.train.gradient_checkpointing:
        task.enable_checkpointing()

    records = RunRecords(run, int(os.environ["RANK"]))
    with during(Activity.LOADING):
        loop = Loop(task, run, record, records, job)
    with Tracking(loop.engine, run, spec, job["start"], records):
        with closing(task):
            figures = loop.train(job["start"], job["recorded"])
        records.emit("summary", **figures)
        loop.save_if_base_changed()
        loop.export_and_close(figures)


def _eval_loss(line: dict[str, Any]) -> float:
    """A line that was read back has null for NaN."""
    return math.nan if line["eval_loss"] is None else line["eval_loss"]


class _Share(NamedTuple):
    """This rank's part of a step or a validation batch, loaded."""

    losses: Losses  # Those of all ranks add up to the mean loss.
    measured: dict[str, Any]  # So does each of the task's measures, once `losses` have been called.


class _Work(NamedTuple):
    step: int
    share: _Share
    facts: dict[str, Any]  # what metrics.jsonl says of the step, and is known before its passes


class Loop(Training):
    """Trains a task, with its validation and samples."""

    def __init__(self, task: Task, run: RunFolder, record: RunRecord, records: RunRecords, job: dict[str, Any]) -> None:
        super().__init__(
            task.spec, run, record, records, task.components, task.exporter, task.checks_calls, task.encode
        )
        self._task = task
        self._mesh = join_mesh(task.spec.zero.ranks_per_row, self.engine.device, task.spec.launch.timeout)
        task.sequence_group = self._mesh.sequence_group
        task.own_micro_batches = lambda examples: self._own_micro_batches(examples, np.arange(len(examples)))
        self._steps = record.steps
        self._timetable = Timetable(task.spec, task.examples, len(task.validation or ()))
        self._micro_batch_size = int(task.spec.train.micro_batch_size)
        self._most_tokens: int | None = job["most_tokens"]
        self._saves_best: bool = job["saves_best"]
        self._answers: bool = job["answers"] and self.checkpoints.is_enabled
        self._heap = Heap(task.spec)
        self._has_warned = False
        self._eval_measures: dict[str, Any] = {}  # of the last evaluation

    @during(Activity.UPDATE)
    def train(self, start: int, recorded: dict[str, Any] | None) -> dict[str, Any]:
        """Trains to the end, from the checkpoint of step `start` unless that is 0. Returns the figures of the summary.

        `recorded` is that step's line in metrics.jsonl, if it has one.
        """
        self._precompute()
        self._begin(start)
        line = recorded or (self._evaluate_and_log() if start else {})
        self._records.stage("Training")
        with self.checkpoints.saving_when_stopped(self.position), self.engine.settling_on_error():
            self._follow_validation_loss(line)
            self._check_best_can_be_exported()
            started = Moment(self.engine.device)
            for work in () if self._is_out_of_patience(line) else self._coming_steps():
                self._step(work, started)
                self._save_if_due()  # first, since evaluation may be what runs out of memory
                if self._is_evaluated(work.step):
                    self.engine.settle()
                    with self.checkpoints.saving_on_error(self.position):
                        line = self._evaluate_and_log()
                    self._follow_validation_loss(line)
                    if self._is_out_of_patience(line):
                        self.checkpoints.save_last(self.position)
                        break
                started = Moment(self.engine.device)
        self.check_some_step_was_applied()
        return self._finish(line)

    def advance(self, metrics: dict[str, Any]) -> None:
        super().advance(metrics)
        self._heap.after_step(metrics["peak_memory_bytes"])

    @during(Activity.EXPORT)
    def export_and_close(self, figures: dict[str, Any]) -> None:
        self._heap.give_back()
        engine = self.engine
        peaks: list[int] = []

        def trained_weights() -> Iterator[tuple[str, torch.Tensor]]:
            with engine.with_ema_weights():
                yield from engine.trained_weights()
            # The other ranks are free from here on, so verifying and merging may take longer than any timeout.
            peaks.append(int(engine.max(engine.peak_memory)))
            engine.close()

        results = self.export(trained_weights(), figures)
        self.checkpoints.drop_best_if_never(self.position.best)
        self._records.emit("summary", results=results, peak_memory_bytes=max(*peaks, engine.peak_memory))

    def _finish(self, line: dict[str, Any]) -> dict[str, Any]:
        """Leaves the step that is to be exported in the engine. The losses and measures that it returns are of that."""
        last = self.position
        figures: dict[str, Any] = {"steps": last.step, "skipped_steps": last.step - self.engine.state.updates}
        if last.step < self._steps:
            figures["stopped_early"] = True
        if best := self._earlier_best():
            self.position = self.checkpoints.restore(best.step)
            self.position.best = best
            line = self.position.metrics | {"eval_loss": best.eval_loss} | best.measures
        figures |= {"exported_step": self.position.step, "loss": line["loss"]}
        if "eval_loss" in line:
            figures |= {"eval_loss_before": last.eval_loss_before, "eval_loss": line["eval_loss"]}
            figures |= {f"{key}_before": value for key, value in last.eval_measures_before.items()}
            figures |= {key: line[key] for key in eval_measures(line)}
        # If the answers fail, the export starts from the last step's checkpoint. A full disk may have left none.
        if self.engine.agree(self.engine.rank == 0 and self._run.checkpoint(last.step).exists()):
            self._answer("after")
        return figures

    def _earlier_best(self) -> Best | None:
        """The best step so far, if it is the one to export and the engine has left it behind."""
        best = self.position.best
        return best if best and best.step < self.position.step and self._spec.export.select == "best" else None

    def _check_best_can_be_exported(self) -> None:
        """The launcher can't tell, since a checkpoint may be from before its own step proved to be the best."""
        if not (best := self._earlier_best()):
            return
        problem = None
        with self.engine.waiting_for_all():
            try:
                if self.engine.rank == 0:
                    checkpoint = Checkpoint(self._run.checkpoint(best.step))
                    checkpoint.check()
                    if checkpoint.result_kind == "ema" and not self._spec.train.ema:
                        problem = "was evaluated with train.ema, which is now off"
            except Damaged as error:
                problem = f"is gone or damaged, or was never written ({error})"
        if problem := self.engine.gather(problem)[0]:
            raise UsageError(
                f"export.select is best, and step {best.step:,} has had the lowest validation loss, but "
                f"{self._run.checkpoint(best.step)} {problem}. Undo that, or set export.select=last."
            )

    def _answer(self, when: Literal["before", "after"]) -> None:
        if self._answers:
            self._records.answers(when, self.position.step, held_out_answers(self._task, self.engine))

    def _save_if_due(self) -> None:
        every = self._spec.checkpoint.every
        is_due_by_epoch = bool(epochs_in(every)) and self._timetable.is_due(every, self.position.step)
        self.checkpoints.save_if_due(self.position, is_due_by_epoch)

    def _precompute(self) -> None:
        with during(Activity.PRECOMPUTE):
            self._task.precompute(self.engine, self._records)
        self._task.shrink_activations(self.engine.device)
        if self._spec.train.compile is True:
            compile_blocks(self._task.components.values())

    def _begin(self, start: int) -> None:
        """Resumes from the checkpoint, or else evaluates the untrained models."""
        if start:
            self.position = self.checkpoints.restore(start)
            self._dry_run(start)
        else:
            # All later passes, evaluations and samples share the memory with the optimizer's state.
            with self.engine.state.holding_room_for_optimizer():
                self._dry_run(start)
                self._answer("before")  # first, so that a failure has nothing to repeat
                with self.engine.with_ema_weights():
                    before = with_null_for_nan(self._evaluate(0))
                    self._sample(0)
                self.position = Position(eval_loss_before=before.pop("eval_loss", None), eval_measures_before=before)
        self._records.baseline(self.position.eval_loss_before, self.position.eval_measures_before)

    def _step(self, work: _Work, started: Moment) -> None:
        """Leaves the step in flight. The position has its metrics once the engine has settled it."""
        task = self._task
        step = work.step

        def measures() -> dict[str, Any]:
            return {name: work.share.measured.get(name, 0.0) for name in task.step_measures(step)}

        def report(metrics: dict[str, Any]) -> None:
            means = {name: metrics.pop(name) for name in task.step_measures(step)}
            self.advance(metrics | task.reported(means) | task.step_labels(step) | work.facts)
            if not self._is_evaluated(step):
                self._records.metrics(self.position.metrics)

        losses = work.share.losses
        take_step(self.engine, self._spec.train, self._steps, step, losses, started, report, task.idle(step), measures)
        self.position.step = step

    def _coming_steps(self) -> Iterator[_Work]:
        schedule = self._timetable.rows(self.position.step)
        with self.checkpoints.saving_on_error(self.position):
            yield from map(self._roll_out, schedule) if self._task.has_rollouts else prefetch(self._load_step, schedule)

    def _load_step(self, numbered: tuple[int, RowIndices]) -> _Work:
        step, rows = numbered
        task = self._task
        targets = int(task.examples.targets[rows].sum())
        facts = {task.unit: targets, "rows": len(rows)} | task.step_counts(rows)
        return _Work(step, self._load(task.step_examples(rows), rows, targets, step), facts)

    @during(Activity.ROLLOUT)
    def _roll_out(self, numbered: tuple[int, RowIndices]) -> _Work:
        step, rows = numbered
        self.engine.settle()  # A rollout is long, and the last step's line should not wait for it.
        rollout = self._task.rollout(rows, step, self.engine)
        self._records.completions(step, self._steps, rollout.shown)
        share = self._load(rollout.examples, np.arange(len(rollout.examples)), rollout.targets, step)
        return _Work(step, share, {"rows": len(rows), **rollout.counts, **pooled([rollout.measures])})

    def _load(self, examples: Examples, rows: RowIndices, targets: float, step: int) -> _Share:
        group = self._mesh.sequence_group
        measured: dict[str, Any] = {}

        def weighted_loss(batch: Batch, counts: bool) -> torch.Tensor:
            loss = self._task.total_loss(batch, self.engine.device)
            if not counts:  # The rank ran it only to stay in step.
                return loss * 0.0
            # Every rank of a group has the whole of the loss and of the measures.
            for name, total in batch.measured.items() if group.rank == 0 else ():
                measured[name] = measured.get(name, 0.0) + total / targets
            return loss * (1 / (targets * group.size))

        losses = [
            partial(weighted_loss, Batch(examples.load(part, step), part, step), counts)
            for part, counts in self._own_micro_batches(examples, rows)
        ]
        return _Share(losses, measured)

    def _own_micro_batches(self, examples: Examples, rows: RowIndices) -> list[MicroBatch]:
        data_rank, data_ranks, _ = self._mesh
        return examples.micro_batches(rows, data_ranks, self._micro_batch_size, self._most_tokens)[data_rank]

    def _due(self, step: int) -> tuple[bool, bool]:
        """Whether the validation loss is taken after this step, and whether samples are."""
        is_last = step == self._steps
        evaluates = is_last or self._timetable.is_due(self._spec.eval.every, step)
        samples = is_last or self._timetable.is_due(self._timetable.sampling_every, step)
        return evaluates and bool(self._task.validation), samples and bool(self._spec.eval.prompts)

    def _is_evaluated(self, step: int) -> bool:
        """Whether the step's line waits for `_evaluate_and_log`. The last always does, since the summary needs it."""
        return step == self._steps or any(self._due(step))

    def _evaluate_and_log(self) -> dict[str, Any]:
        """Evaluates if that is due, and writes the step's line to metrics.jsonl."""
        step = self.position.step
        line = self.position.metrics
        evaluates, samples = self._due(step)
        if evaluates or samples:
            with self.engine.with_ema_weights():
                if evaluates:
                    line = line | self._evaluate(step)
                if samples or self._is_out_of_patience(line):
                    self._sample(step)
        self._records.metrics(line)
        return line

    def _evaluate(self, step: int) -> dict[str, Any]:
        """The validation loss and measures, by their keys in metrics.jsonl."""
        if not self._task.validation:
            return {}
        return {"eval_loss": self._validation_loss(step)} | self._eval_measures

    def _sample(self, step: int) -> None:
        if not (prompts := self._spec.eval.texts):
            return
        self._records.emit("pause", text="Sampling")
        if self._task.snapshot_bytes:
            self._records.snapshot(step, self.engine.trained_weights(), self._task.save_snapshot)
        with during(Activity.SAMPLING):
            for number, sample in enumerate(self._task.sample(prompts, self.engine)):
                self._records.sample(step, number, prompts[number], sample)

    @during(Activity.EVALUATION)
    def _validation_loss(self, step: int) -> float:
        self._records.emit("pause", text="Evaluating")
        batch_size = self._micro_batch_size * self._mesh.data_ranks
        own = 0.0
        measured: dict[str, float] = defaultdict(float)
        tally = Tally()
        for rollout in self._task.validation_rollouts(self.engine):
            load = partial(self._load, rollout.examples, targets=1, step=0)
            for share in prefetch(load, validation_batches(rollout.examples, batch_size)):
                for part in share.losses:
                    own += float(self.engine.run(part))
                for name, value in share.measured.items():
                    measured[name] += float(value)
            tally.add(rollout)
        # A task may take a measure only in training, and a rank may have had no row of its own.
        names = [name for name in self._task.measures if self.engine.agree(name in measured)]
        sums = {name: self.engine.sum(measured[name]) for name in names}
        loss, means = tally.means(self.engine.sum(own), sums, self._task.reported)
        self._eval_measures = with_null_for_nan({f"eval_{name}": mean for name, mean in means.items()})
        self._records.emit("evaluation", step=step, eval_loss=loss, **self._eval_measures)
        return loss

    def _is_out_of_patience(self, line: dict[str, Any]) -> bool:
        """Whether the evaluation in this step's `line` ends the run early."""
        patience = self._spec.eval.patience
        if not patience or "eval_loss" not in line or self.position.step == self._steps:
            return False
        return self.position.misses_with(_eval_loss(line)) >= patience

    def _follow_validation_loss(self, line: dict[str, Any]) -> None:
        """Keeps the best checkpoint. If the loss has risen, it warns once on the way, and again at the end."""
        if "eval_loss" not in line:
            return
        loss = _eval_loss(line)
        position = self.position
        position.misses, position.counted_step = position.misses_with(loss), position.step
        measures = {key: line[key] for key in eval_measures(line)}
        self.checkpoints.keep_if_best(position, loss, measures, self._saves_best)
        if best := position.best:
            self._records.emit("summary", best_step=best.step, best_eval_loss=best.eval_loss)
        if best := self._earlier_best():  # Only the step that will be saved matters.
            loss, position = best.eval_loss, position.model_copy(update={"step": best.step})
        warning = validation_warning(loss, position, self._run, self._spec)
        if warning and (self.position.step == self._steps or self._is_out_of_patience(line)):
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
            # Each rank's rows are of a step of its own. They run as those of one step, which chooses the models.
            coming = range(start + 1, min(self._steps, start + STEPS_SEARCHED) + 1)
            for idle, as_step in {self._task.idle(step): step for step in coming}.items():
                loss = partial(self._dry_loss, examples, as_step)
                for _ in range(PASSES_BEFORE_PREFETCH if self._spec.zero.stage == 3 else 0):
                    self.engine.dry_step([loss(lightest.step, lightest.rows[-1:])], idle)
                self.engine.dry_step([loss(step, rows) for _, step, rows in heaviest], idle)
        if start and (validation := self._task.validation):  # A new run is about to evaluate all of them anyway.
            batches = validation_batches(validation, self._micro_batch_size * self._mesh.data_ranks)
            with during(Activity.EVALUATION), self.engine.leaving_no_trace():
                for _, step, rows in self._heaviest(validation, zip(itertools.repeat(0), batches)):
                    self.engine.run(self._dry_loss(validation, 0, step, rows))

    def _heaviest(self, examples: Examples, schedule: NumberedSteps) -> list[Heaviest]:
        search = HeaviestSearch(examples, self._mesh.data_ranks, self._micro_batch_size, self._most_tokens)
        return search.heaviest(schedule)[self._mesh.data_rank]

    def _dry_loss(self, examples: Examples, as_step: int, step: int, rows: list[int]) -> Callable[[], torch.Tensor]:
        loaded = examples.load(rows, step)
        return lambda: self._task.total_loss(Batch(loaded, rows, as_step), self.engine.device) * 0
