"""Group relative policy optimization: the model completes each prompt several times, and learns from the better ones.

Each rollout gets one update. The ratio to the sampling policy is therefore 1, and there is nothing to clip.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from zlaunch.api import Answer, Batch, Runner
from zlaunch.data.batches import Examples, RowIndices
from zlaunch.data.text.cache import TokenCache
from zlaunch.data.text.prompts import PROMPT_ROWS, as_messages
from zlaunch.progress import Progress
from zlaunch.rewards.functions import KEYWORDS
from zlaunch.spec import Spec
from zlaunch.tasks.base import Activations, DataPreview, Inputs
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.grpo.advantages import advantages_of, has_signal, spread
from zlaunch.tasks.language.grpo.rewards import PromptGroup, Rewards, Scores
from zlaunch.tasks.language.loss import cross_entropy
from zlaunch.tasks.language.reference import Reference, disable_base_dropout
from zlaunch.tasks.language.sampling.on_policy import OnPolicy, examples_of, length_measures
from zlaunch.tasks.language.sampling.sampler import Completion
from zlaunch.tasks.rollouts import Mean, Rollout, RolloutRunner
from zlaunch.tensors.upload import upload

KL = "kl"
IDLE_STEPS = 5  # After so many in a row have taught nothing, a note says why.


class Episode(NamedTuple):
    """A prompt with one completion, as a pass takes it."""

    prompt: list[int]
    completion: list[int]
    advantage: float = 0
    weight: float = 0  # of each of its tokens in the summed loss
    kl_weight: float = 0  # likewise in the measure, which is a mean over tokens whatever the loss is


class Grpo(LanguageTask):
    """`task: grpo`."""

    row_format = PROMPT_ROWS
    has_rollouts = True
    example_name = "prompt"

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, subsample: bool = False) -> Inputs:
        """Also returns "rewards", from `Rewards.prepare`, and "columns": the names that any row gives the rewards."""
        inputs = {"rewards": Rewards.prepare(spec, progress)} | super().prepare(spec, progress, subsample)
        caches = [TokenCache.open(Path(folder)) for folder in map(inputs["data"].get, ("train", "held_out")) if folder]
        columns = {name for one in caches for name in one.flat("kept").unique().to_pylist()}
        for name in sorted(columns.intersection(KEYWORDS)):
            progress.note(
                f"The data's column `{name}` does not reach the rewards, which get an argument of that name. "
                "If they need the column, rename it in the data."
            )
        return inputs | {"columns": sorted(columns.difference(KEYWORDS))}

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        assert spec.grpo
        self._grpo = grpo = spec.grpo
        self._columns: list[str] = inputs["columns"]
        super().__init__(spec, inputs, progress)
        self.answers_in_training = False
        settings = {name: getattr(grpo, name) for name in ("temperature", "top_p", "top_k", "min_p")}
        self._policy = OnPolicy(self, progress, grpo.generations, grpo.max_new_tokens, **settings)
        at_longest = partial(self._policy.at_longest, factors=(0, 0, 0))
        self.examples = at_longest(self.examples, self.examples.sizes)
        self.validation = self.validation and at_longest(self.validation, self.validation.sizes)
        self.described["Loss"] = f"{grpo.loss}, on completions of up to {grpo.max_new_tokens:,} tokens"
        disable_base_dropout(self.model)  # The policy that trains must be the one that has sampled.
        self._reference = Reference(self) if grpo.beta else None
        if self._reference:
            self.measures = (*self.measures, KL)
        self.rewards = Rewards(self, inputs["rewards"], progress)
        self.rewards.check_columns(self._columns)
        self._progress = Progress()
        self._idle_steps = 0
        self._has_noted_unscored = False

    def identity(self) -> dict[str, str]:
        return super().identity() | self.rewards.identity()

    @cached_property
    def activations(self) -> Activations:
        longest = max(int(prompts.sizes.max()) for prompts in (self._training_text, self._validation_text) if prompts)
        return replace(super().activations, generation=self._policy.sizes(longest), rollout=self.rewards.pass_bytes())

    def data_preview(self, progress: Progress) -> DataPreview:
        sizes = self._training_text.sizes
        least, median, high, most = np.percentile(sizes, [0, 50, 95, 100], method="nearest").tolist()
        lengths = f"prompts of {least:,} to {most:,} tokens; half have up to {median:,}, and 95% up to {high:,}"
        return super().data_preview(progress)._replace(lengths=f"{lengths}. Dropped: {self.counts['dropped']:,}")

    def precompute(self, runner: Runner, progress: Progress) -> None:
        super().precompute(runner, progress)
        self._progress = progress
        temperature = self._grpo.temperature
        if transform := self._losses.transform:
            self._losses.transform = transform.at_temperature(temperature)
        self._losses.score = lambda logits, targets: cross_entropy(logits.float() / temperature, targets)

    def rollout(self, rows: RowIndices, step: int, runner: RolloutRunner) -> Rollout:
        grpo = self._grpo
        records = self._text_of(step).load(rows.tolist(), step)
        prompts = records["tokens"]
        sampled = self._policy.sample(prompts, rows, step, runner)
        scores = self.rewards.score(self._groups(records, rows.tolist(), sampled), step, runner)
        totals = torch.from_numpy(scores.totals).view(len(rows), grpo.generations)
        completions = [completion for group in sampled for completion in group]
        measures = self._measures(scores, totals, completions)
        episodes = [
            Episode(prompt, completion.tokens, advantage)
            for prompt, group, advantages in zip(
                prompts, sampled, advantages_of(totals, grpo.scale_rewards).tolist(), strict=True
            )
            for completion, advantage in zip(group, advantages, strict=True)
            if not (grpo.mask_truncated and completion.is_truncated)
        ]
        tokens = sum(len(episode.completion) for episode in episodes)
        if not step:  # The validation loss is minus the reward. Passes are needed only to measure the KL.
            reward = measures["reward"]
            passes = [one._replace(kl_weight=reward.terms / tokens) for one in episodes if self._reference]
            return Rollout(_examples_of(passes), reward.terms, -reward.total, measures, shown=scores.extremes)

        self._note_wasted_completions(episodes, totals, records["where"], step)
        targets = max(tokens, 1) if grpo.loss == "dapo" else len(completions)
        passes = [
            one._replace(weight=self._token_weight(one), kl_weight=targets / tokens)
            for one in episodes
            if one.advantage or self._reference or self._balancing.weight
        ]
        # With nothing to learn, the optimizer still takes its step, on gradients of zero.
        trained = _examples_of(passes or [Episode(prompts[0][:1], completions[0].tokens[:1])])
        counts = {"tokens": sum(len(one.tokens) for one in completions), "processed_tokens": int(trained.sizes.sum())}
        if unscored := int(totals.isnan().sum()):
            counts["unscored"] = unscored
        return Rollout(trained, targets, measures=measures, counts=counts, shown=scores.extremes)

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        lengths = [sum(marks) for marks in batch.examples["trained"]]
        factors = torch.tensor(batch.examples["factors"], dtype=torch.float32).T
        advantages, weights, kl_weights = upload(factors.repeat_interleave(torch.tensor(lengths), 1), device)
        before = self._reference.token_losses(batch, device) if self._reference else None
        losses = self.token_losses(batch, device)
        terms = -advantages
        if before is not None:
            log_ratios = losses - before  # of the reference to the policy
            divergence = log_ratios.expm1() - log_ratios
            batch.measured[KL] = (divergence.detach() * kl_weights).sum()
            terms = terms + self._grpo.beta * divergence
        # The ratio is 1, with the gradient of the log-probability. On the KL term, it makes that of the true KL.
        return ((losses.detach() - losses).exp() * terms * weights).sum()

    def answers(self, rows: list[int], runner: Runner, progress: Progress) -> list[Answer]:
        """The rewards judge a completion, so there is no answer to expect."""
        return []

    def close(self) -> None:
        self.rewards.close()

    def correct_tokens(self, batch: Batch, device: torch.device) -> None:
        return None

    def _token_weight(self, episode: Episode) -> float:
        return 1 / {"dapo": 1, "grpo": len(episode.completion), "dr_grpo": self._grpo.max_new_tokens}[self._grpo.loss]

    def _groups(
        self, records: dict[str, list[Any]], rows: list[int], sampled: Sequence[list[Completion]]
    ) -> list[PromptGroup]:
        """The rows and their completions, as the rewards get them."""
        decode = partial(self.tokenization.tokenizer.decode, skip_special_tokens=True)
        groups = []
        for row, where, stored, group in zip(rows, records["where"], records["values"], sampled, strict=True):
            values = json.loads(stored)
            columns = dict.fromkeys(self._columns) | values["columns"]
            prompt = values["prompt"]
            if self._grpo.conversational:
                prompt = as_messages(prompt, values["system"] or self.spec.data.system)
            # A stop token need not be a special one.
            texts = [str(decode(one.tokens if one.is_truncated else one.tokens[:-1])) for one in group]
            groups.append(PromptGroup(row, where, prompt, columns, texts, [one.tokens for one in group]))
        return groups

    def _measures(self, scores: Scores, totals: torch.Tensor, completions: list[Completion]) -> dict[str, Mean]:
        reward = _mean(totals)
        return {
            "reward": reward,
            **scores.measures,
            "reward_std": Mean(float(spread(totals.flatten())) * reward.terms, reward.terms),
            **length_measures(completions),
            "no_signal": _mean(~has_signal(totals)),
        }

    def _note_wasted_completions(
        self, episodes: list[Episode], totals: torch.Tensor, places: list[str], step: int
    ) -> None:
        """Tells of a run that goes on, and learns nothing."""
        unscored = totals.isnan().any(1).tolist()
        if any(unscored) and not self._has_noted_unscored:
            self._has_noted_unscored = True
            self._progress.note(
                f"Every reward is None for a completion of {places[unscored.index(True)]}, in step {step:,}. "
                "Such completions teach nothing, and metrics.jsonl counts them as `unscored`."
            )
        self._idle_steps = 0 if any(one.advantage for one in episodes) else self._idle_steps + 1
        if self._idle_steps == IDLE_STEPS:
            why = "all completions of a prompt had the same reward. Check the rewards, or raise grpo.generations."
            if has_signal(totals).any() or not episodes:
                why = "grpo.mask_truncated leaves out completions that are cut off. Raise grpo.max_new_tokens."
            self._progress.note(f"Steps {step - IDLE_STEPS + 1:,} to {step:,} had nothing to learn from: {why}")


def _examples_of(episodes: list[Episode]) -> Examples:
    """Their "targets" are their shares of the step's, by which the experts' balancing weighs them."""
    return examples_of(
        [(one.prompt, one.completion) for one in episodes],
        factors=[(one.advantage, one.weight, one.kl_weight) for one in episodes],
        targets=[one.weight * len(one.completion) for one in episodes],
    )


def _mean(values: torch.Tensor) -> Mean:
    """The mean of those that are not NaN."""
    return Mean(float(values.double().nansum()), int((~values.isnan()).sum()))
