"""Measures a loaded task on its held-out examples."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

import numpy as np

from zlaunch.api import Answer, Batch
from zlaunch.data.batches import Examples, MicroBatch, validation_batches
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.base import Task
from zlaunch.tasks.custom.task import WrappedCustomTask
from zlaunch.tasks.rollouts import RolloutRunner, Tally

MOST_TOKENS = 2048  # of a batch with its padding, unless one row has more
COMMON = ("loss", "token_accuracy", "exact_match")  # Each is None for a task that it means nothing to.


@dataclass
class Evaluation:
    measures: dict[str, float | None] = field(default_factory=lambda: dict.fromkeys(COMMON))
    answers: list[Answer] = field(default_factory=list)


def evaluate(task: Task, ranks: int, runner: RolloutRunner, progress: Progress, name: str) -> Evaluation:
    """`ranks` are those that the task trains on."""
    assert task.validation
    evaluation = Evaluation()
    task.own_micro_batches = lambda examples: [MicroBatch(rows, counts=True) for rows in _of_few_tokens(examples)]
    task.precompute(runner, Progress())
    progress.stage(f"Measuring {name}")
    evaluation.measures |= _means(task, ranks, runner, progress)
    progress.stage(f"Answering with {name}")
    if isinstance(task, WrappedCustomTask):
        own = task.own_measures(runner)
    else:
        own = {"exact_match": task.answers(list(range(len(task.validation))), runner, progress)}
    for measure, value in own.items():
        if isinstance(value, list):
            evaluation.answers += value
            is_counted = value and task.has_exact_answers
            evaluation.measures[measure] = fmean(answer.is_exact for answer in value) if is_counted else None
        else:
            evaluation.measures[measure] = value
    return evaluation


def _means(task: Task, ranks: int, runner: RolloutRunner, progress: Progress) -> dict[str, float]:
    """The loss and the task's `measures`, as the loop averages them, and the share of tokens that it predicts."""
    sums: dict[str, float] = defaultdict(float)
    tokens: Counter[bool] = Counter()
    loss = 0.0
    tally = Tally()
    done = 0
    total_rows = len(task.validation or ())
    for rollout in task.validation_rollouts(runner):
        examples = rollout.examples
        tally.add(rollout)
        for rows in _as_in_training(examples, task.spec, ranks) if task.spec.is_custom else _of_few_tokens(examples):
            batch = Batch(examples.load(rows, 0), rows, 0)
            loss += float(runner.run(partial(task.total_loss, batch, runner.device)))
            for measure, total in batch.measured.items():
                sums[measure] += float(total)
            if (correct := runner.run(partial(task.correct_tokens, batch, runner.device))) is not None:
                tokens.update(correct.tolist())
            if not task.has_rollouts:
                done += len(rows)
                progress.advance(done, total_rows, "rows")
        if task.has_rollouts:
            done = min(total_rows, done + task.spec.train.batch_size)
            progress.advance(done, total_rows, "rows")
    loss, means = tally.means(loss, sums, task.reported)
    return {"loss": loss} | means | ({"token_accuracy": tokens[True] / tokens.total()} if tokens else {})


def _as_in_training(examples: Examples, spec: Spec, ranks: int) -> Iterator[list[int]]:
    """The loop's own micro-batches, since a custom loss may couple a batch's examples."""
    size = math.ceil(spec.train.batch_size / ranks)
    size = size if spec.train.micro_batch_size == "auto" else min(size, spec.train.micro_batch_size)
    for rows in validation_batches(examples, size * ranks):
        for share in examples.micro_batches(rows, ranks, size, None):
            yield from (part for part, counts in share if counts)


def _of_few_tokens(examples: Examples) -> Iterator[list[int]]:
    """Batches of similar length. The longest come first, as they need the most memory."""
    order = np.argsort(-examples.sizes, kind="stable").tolist()
    while order:
        count = max(1, MOST_TOKENS // int(examples.sizes[order[0]]))
        (batches,) = examples.micro_batches(np.array(order[:count]), 1, count, None)  # Some models take no padding.
        yield from (batch.rows for batch in batches)
        del order[:count]
