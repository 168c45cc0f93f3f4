"""Kahneman-Tversky optimization: single answers that are good or bad, against a frozen reference."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from zlaunch.api import Answer, Batch, Runner
from zlaunch.data.batches import Examples, RowIndices, batches, epoch_order
from zlaunch.data.text.cache import TokenCache
from zlaunch.data.text.rows import DESIRABLE
from zlaunch.data.text.unpaired import UNPAIRED_ROWS
from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.schema import TrainSpec
from zlaunch.tasks.base import Inputs
from zlaunch.tasks.language import data
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.mismatched import mismatched
from zlaunch.tasks.language.reference import Reference
from zlaunch.tasks.language.sequences import tokens_by_side
from zlaunch.tasks.rollouts import Mean, Rollout, RolloutRunner
from zlaunch.tensors.upload import upload

KINDS = ("chosen", "rejected")  # the desirable answers and the undesirable ones, as TRL's metrics name them
# KTO's paper has the good answers weigh 1 to 4/3 times as much as the bad ones in all. These are 1.5 times further out.
LEAST_BALANCE = 2 / 3
MOST_BALANCE = 2


class Kto(LanguageTask):
    """`task: kto`. An example's "values" say whether it is desirable, and a rollout gives a batch the step's "kl"."""

    row_format = UNPAIRED_ROWS
    has_rollouts = True
    measures: tuple[str, ...] = ("reward_chosen", "reward_rejected", "share_chosen", "share_rejected")

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, subsample: bool = False) -> Inputs:
        """Also returns "kinds": the numbers of an epoch's desirable and undesirable answers."""
        inputs = super().prepare(spec, progress, subsample)
        trained, _ = data.split(spec, inputs["data"])
        values = TokenCache.open(Path(inputs["data"]["train"])).column("values")[trained]
        good = int(np.count_nonzero(values == json.dumps({DESIRABLE: True})))
        if note := _note_on_balance(good, len(trained) - good, spec.train):
            progress.note(note)
        return inputs | {"kinds": [good, len(trained) - good]}

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        super().__init__(spec, inputs, progress)
        self._reference = Reference(self)
        good, bad = inputs["kinds"]
        self.described["Answers"] = f"{good:,} desirable and {bad:,} undesirable"
        self.counts |= {"desirable": good, "undesirable": bad}
        self.example_name = "answer"

    def longest_rollout_row(self) -> int:
        """The longest prompt may meet the longest answer."""
        longest = max(int(examples.sizes.max()) for examples in (self.examples, self.validation) if examples)
        return min(2 * longest, self.tokenization.max_length)

    def rollout(self, rows: RowIndices, step: int, runner: RolloutRunner) -> Rollout:
        """Takes the KL term over the whole step, so that it depends on neither the ranks nor the micro-batches."""
        examples = self.examples if step else self.validation
        assert examples
        kl = self._kl(mismatched(self._text_of(step), rows, self.tokenization.max_length, runner), runner)

        def load(wanted: list[int], step: int) -> dict[str, Any]:
            return examples.load(rows[wanted].tolist(), step) | {"kl": kl}

        count = len(rows)
        own = Examples(load, examples.sizes[rows], examples.targets[rows])
        return Rollout(own, count, measures={"kl": Mean(kl * count, count)}, counts={self.unit: count})

    def validation_rollouts(self, runner: RolloutRunner) -> Iterator[Rollout]:
        """The rows are shuffled as an epoch's are, but always alike. A batch of one kind would have another KL term."""
        assert self.validation
        order = epoch_order(len(self.validation), 0, 0, self.spec.data.shuffle)
        for rows in batches(order, self.spec.train.batch_size):
            yield self.rollout(rows, 0, runner)

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        train = self.spec.train
        beta = cast(float, train.beta)
        rewards = beta * self._log_ratios(batch, device)
        is_good = upload(torch.tensor(_are_desirable(batch.examples)), device)
        for kind, is_of_kind in zip(KINDS, (is_good, ~is_good), strict=True):
            batch.measured[f"reward_{kind}"] = (rewards.detach() * is_of_kind).sum()
            batch.measured[f"share_{kind}"] = is_of_kind.sum()
        gains = rewards - beta * batch.examples.get("kl", 0.0)  # Only the dry run has no rollout.
        losses = train.desirable_weight * (-gains).sigmoid(), train.undesirable_weight * gains.sigmoid()
        return torch.where(is_good, *losses).sum()

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        """Each kind's reward is the mean over its own answers, and is left out where there are none."""
        means = dict(means)
        rewards = {}
        for kind in KINDS:
            total, share = means.pop(f"reward_{kind}"), means.pop(f"share_{kind}")
            if share:
                rewards[f"reward_{kind}"] = total / share
        if len(rewards) == len(KINDS):
            rewards["reward_margin"] = rewards["reward_chosen"] - rewards["reward_rejected"]
        return rewards | means

    def answers(self, rows: list[int], runner: Runner, progress: Progress) -> list[Answer]:
        """An undesirable answer is not one to expect."""
        assert self._validation_text
        good = [row for row in rows if _are_desirable(self._validation_text.load([row], 0))[0]]
        return super().answers(good, runner, progress)

    def correct_tokens(self, batch: Batch, device: torch.device) -> torch.Tensor | None:
        """Only the desirable answers count."""
        correct = super().correct_tokens(batch, device)
        assert correct is not None
        return correct.cpu()[np.repeat(_are_desirable(batch.examples), tokens_by_side(batch.examples))]

    def _log_ratios(self, batch: Batch, device: torch.device) -> torch.Tensor:
        """Each answer's log-probability, less the reference's. A difference of two long sums would lose digits."""
        gains = self._reference.token_losses(batch, device) - self.token_losses(batch, device)
        return torch.stack([part.sum() for part in gains.split([sum(marks) for marks in batch.examples["trained"]])])

    def _kl(self, pairs: Examples, runner: RolloutRunner) -> float:
        """The mean log-ratio of the model to its reference on these examples, or 0 if that is negative."""
        if self.has_images and self.tokenization.vision:
            pairs = data.with_images(pairs, self.tokenization.vision)
        own = []
        for rows, counts in self.own_micro_batches(pairs):
            ratios = runner.run(partial(self._log_ratios, Batch(pairs.load(rows, 0), rows, 0), runner.device))
            if counts and self.sequence_group.rank == 0:  # Every rank of a group has the whole sum.
                own.append(ratios.sum())
        # The host waits for the device only here, once all passes are queued.
        return max(sum(runner.gather(float(sum(own)))) / len(pairs), 0.0)  # In this order, NaN stays NaN.


def _are_desirable(examples: dict[str, Any]) -> list[bool]:
    return [json.loads(values)[DESIRABLE] for values in examples["values"]]


def _note_on_balance(good: int, bad: int, train: TrainSpec) -> str | None:
    of_good, of_bad = good * train.desirable_weight, bad * train.undesirable_weight
    if not of_good and not of_bad:
        key = "train.desirable_weight" if good else "train.undesirable_weight"
        raise UsageError("at 0, no answer of this data would train. Raise it.", key)
    if not good or not bad:
        kind = "desirable" if good else "undesirable"
        return f"All answers are {kind}, and KTO works best with both kinds. Check the labels."
    if LEAST_BALANCE * of_bad <= of_good <= MOST_BALANCE * of_bad:
        return None
    lighter, weight = ("desirable", of_bad / good) if of_good < of_bad else ("undesirable", of_good / bad)
    return (
        f"{good:,} answers are desirable and {bad:,} undesirable, so the {lighter} ones weigh little in the loss. "
        f"To balance them, set train.{lighter}_weight to {weight:.3g}."
    )
