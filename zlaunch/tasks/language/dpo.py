"""Direct preference optimization, and the variants that `train.loss` chooses: IPO, ORPO and SimPO."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from zlaunch.api import Batch
from zlaunch.data.batches import Examples, RowIndices, batches
from zlaunch.data.text.layouts import PREFERENCE_ROWS
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.schema import TrainSpec
from zlaunch.tasks.base import Inputs
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.reference import Reference, disable_base_dropout
from zlaunch.tasks.language.sequences import log_probabilities, tokens_by_side
from zlaunch.tensors.upload import upload

SFT_LOSS = "sft_loss"  # the SFT term, unweighted, in metrics.jsonl
NEAREST_TO_CERTAIN = -1e-6  # In fp32, a log-probability that is nearer to 0 is mostly rounding.
ROWS_AT_ONCE = 256


class Dpo(LanguageTask):
    """`task: dpo`."""

    row_format = PREFERENCE_ROWS
    measures: tuple[str, ...] = ("reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        super().__init__(spec, inputs, progress)
        train = spec.train
        self._trains_prompts = train.loss == "orpo" and train.sft_prompts and train.sft_weight > 0
        self.described["Loss"] = self._description()
        self._reference = Reference(self) if "train.reference" in spec.task_row.keys else None
        if not self._reference:
            self.described["Reference"] = "none"
            disable_base_dropout(self.model)  # Its noise would count as a difference between the sides.
        if train.sft_weight:
            self.measures = (*self.measures, SFT_LOSS)
        if train.sft_weight and self.validation and (texts := self._validation_text):
            scale = cache(lambda: self._sft_scale(texts, np.arange(len(texts))))
            self.validation = _with_sft_scale(self.validation, scale)

    def step_examples(self, rows: RowIndices) -> Examples:
        if not self.spec.train.sft_weight:
            return self.examples
        scale = self._sft_scale(self._training_text, rows)
        return _with_sft_scale(self.examples, lambda: scale)

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        train = self.spec.train
        before = log_probabilities(self._reference.token_losses(batch, device), batch) if self._reference else 0
        prompts, sides = self._log_probabilities(batch, device)
        sums = (sides.flatten() - before).view(-1, 2)
        means = sums / upload(torch.tensor(tokens_by_side(batch.examples)), device).view(-1, 2)
        chosen, rejected = (cast(float, train.beta) * (sums if self._reference else means).detach()).unbind(1)
        batch.measured.update(
            reward_accuracy=(chosen > rejected).sum(),
            reward_margin=(chosen - rejected).sum(),
            reward_chosen=chosen.sum(),
            reward_rejected=rejected.sum(),
        )
        loss = pair_losses(train, sums, means).sum()
        if not train.sft_weight:
            return loss
        # A dry run's rows are of no step, and its loss is not used.
        sft_loss = -(prompts.sum() + sides[:, 0].sum()) * batch.examples.get("sft_scale", 1.0)
        batch.measured[SFT_LOSS] = sft_loss.detach()
        return loss + train.sft_weight * sft_loss

    def _log_probabilities(self, batch: Batch, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """For each pair: that of what the SFT term takes of its prompt, and those of its two answers."""
        examples = batch.examples
        prompts = self._prompt_counts(examples)
        trained = [
            [False, *[True] * count, *marks[count + 1 :]]
            for count, marks in zip(prompts, examples["trained"], strict=True)
        ]
        token_losses = self.token_losses(replace(batch, examples=examples | {"trained": trained}), device)
        sides = tokens_by_side(examples)
        counts = [count for pair in zip(prompts, sides[::2], sides[1::2], strict=True) for count in pair]
        sums = -torch.stack([part.sum() for part in token_losses.split(counts)]).view(-1, 3)
        return sums[:, 0], sums[:, 1:]

    def _prompt_counts(self, examples: dict[str, Any]) -> list[int]:
        """How many tokens of each pair's prompt the SFT term takes. Nothing predicts the first, nor an image's."""
        pairs = zip(examples["trained"], examples["prompt_lengths"], examples["images"], strict=True)
        return [
            max(0, min(trained.index(True), lengths[0]) - 1) if self._trains_prompts and not images else 0
            for trained, lengths, images in pairs
        ]

    def _sft_scale(self, texts: Examples, rows: RowIndices) -> float:
        """The loop takes the mean over these pairs. This factor makes it one over the tokens of their SFT term."""
        loaded = (texts.load(part.tolist(), 0) for part in batches(rows, ROWS_AT_ONCE))
        return len(rows) / sum(sum(self._prompt_counts(some)) + sum(tokens_by_side(some)[::2]) for some in loaded)

    def _description(self) -> str:
        train = self.spec.train
        text = f"{train.loss}, with beta {train.beta:g}"
        if not train.sft_weight:
            return text
        prompts = " and the prompts that have no image" if self.has_images else " and their prompts"
        return f"{text}, plus {train.sft_weight:g} x SFT on the chosen answers{prompts if self._trains_prompts else ''}"


def pair_losses(train: TrainSpec, sums: torch.Tensor, means: torch.Tensor) -> torch.Tensor:
    """Each pair's loss. A row of `sums` has its two answers' log-probabilities, less the reference's if there is one.

    `means` are those divided by the answers' lengths.
    """
    beta = cast(float, train.beta)
    if train.loss == "ipo":
        return (_lead(means) - 1 / (2 * beta)).square()
    if train.loss == "orpo":
        return -beta * logsigmoid(_lead(_log_odds(means)))
    logits = beta * _lead(means) - cast(float, train.margin) if train.loss == "simpo" else beta * _lead(sums)
    return -(1 - train.label_smoothing) * logsigmoid(logits) - train.label_smoothing * logsigmoid(-logits)


def _lead(pairs: torch.Tensor) -> torch.Tensor:
    return pairs[:, 0] - pairs[:, 1]


def _log_odds(log_probability: torch.Tensor) -> torch.Tensor:
    """The odds of a certain answer are infinite, so its value is bounded. It keeps its gradient."""
    value = log_probability.detach()
    bounded = value.clamp(max=NEAREST_TO_CERTAIN) + (log_probability - value)
    return bounded - torch.log(-torch.expm1(bounded))


def _with_sft_scale(examples: Examples, scale: Callable[[], float]) -> Examples:
    return replace(examples, load=lambda rows, step: examples.load(rows, step) | {"sft_scale": scale()})
