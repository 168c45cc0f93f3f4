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
from zlaunch.spec import Spec
from zlaunch.tasks.base import Activations, DataPreview, Inputs
from zlaunch.tasks.language.advantages import advantages_of, has_signal, spread
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.decoders import note_slow_sampling
from zlaunch.tasks.language.loss import cross_entropy
from zlaunch.tasks.language.memory import generation_sizes
from zlaunch.tasks.language.model_sampler import ModelSampler
from zlaunch.tasks.language.reference import Reference, disable_base_dropout
from zlaunch.tasks.language.rewards import PromptGroup, Rewards, Scores
from zlaunch.tasks.language.sampler import Completion, Group, Sampler, Sampling
from zlaunch.tasks.language.tokenizer import stop_tokens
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
        return inputs | {"columns": sorted({name for one in caches for name in one.flat("kept").unique().to_pylist()})}

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        assert spec.grpo
        self._grpo = spec.grpo
        self._columns: list[str] = inputs["columns"]
        super().__init__(spec, inputs, progress)
        self.answers_in_training = False
        self._prompts = self.examples
        self.examples = self._at_longest(self.examples)
        self.validation = self.validation and self._at_longest(self.validation)
        self.described["Loss"] = f"{self._grpo.loss}, on completions of up to {self._grpo.max_new_tokens:,} tokens"
        disable_base_dropout(self.model)  # The policy that trains must be the one that has sampled.
        self._reference = Reference(self) if self._grpo.beta else None
        if self._reference:
            self.measures = (*self.measures, KL)
        self.rewards = Rewards(self, inputs["rewards"], progress)
        self.rewards.check_columns(self._columns)
        note_slow_sampling(self.model, progress)
        self._sampler: Sampler | None = None
        self._progress = Progress()
        self._idle_steps = 0
        self._has_noted_unscored = False

    def identity(self) -> dict[str, str]:
        return super().identity() | self.rewards.identity()

    @cached_property
    def activations(self) -> Activations:
        grpo = self._grpo
        longest = max(int(examples.sizes.max()) for examples in (self.examples, self.validation) if examples)
        prompts = min(self.spec.train.batch_size, max(len(self.examples), len(self.validation or ())))
        sizes = longest - grpo.max_new_tokens, grpo.max_new_tokens, prompts, grpo.generations
        generation = generation_sizes(self.model, self.spec, *sizes)
        return replace(super().activations, generation=generation, rollout=self.rewards.pass_bytes())

    def data_preview(self, progress: Progress) -> DataPreview:
        least, median, high, most = np.percentile(self._prompts.sizes, [0, 50, 95, 100], method="nearest").tolist()
        lengths = f"prompts of {least:,} to {most:,} tokens; half have up to {median:,}, and 95% up to {high:,}"
        return super().data_preview(progress)._replace(lengths=f"{lengths}. Dropped: {self.counts['dropped']:,}")

    def precompute(self, runner: Runner, progress: Progress) -> None:
        super().precompute(runner, progress)
        self._progress = progress
        temperature = self._grpo.temperature
        if transform := self._losses.transform:
            self._losses.transform = transform.at_temperature(temperature)
        self._losses.score = lambda logits, targets: cross_entropy(logits.float() / temperature, targets)

    def rollout(self, examples: Examples, rows: RowIndices, step: int, runner: RolloutRunner) -> Rollout:
        grpo = self._grpo
        records = examples.load(rows.tolist(), step)
        prompts = [tokens[:length] for tokens, length in zip(records["tokens"], records["prompt_length"], strict=True)]
        sampled = self._completions(prompts, rows.tolist(), step, runner)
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
            return Rollout(self._examples_of(passes), reward.terms, -reward.total, measures, shown=scores.extremes)

        self._note_wasted_completions(episodes, totals, records["where"], step)
        targets = max(tokens, 1) if grpo.loss == "dapo" else len(completions)
        passes = [
            one._replace(weight=self._token_weight(one), kl_weight=targets / tokens)
            for one in episodes
            if one.advantage or self._reference or self._balancing.weight
        ]
        # With nothing to learn, the optimizer still takes its step, on gradients of zero.
        trained = self._examples_of(passes or [Episode(prompts[0][:1], completions[0].tokens[:1])])
        counts = {"tokens": sum(len(one.tokens) for one in completions), "processed_tokens": int(trained.sizes.sum())}
        if unscored := int(totals.isnan().sum()):
            counts["unscored"] = unscored
        return Rollout(trained, targets, measures=measures, counts=counts, shown=scores.extremes)

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        lengths = [sum(marks) for marks in batch.examples["trained"]]
        factors = torch.tensor([batch.examples[name] for name in ("advantage", "weight", "kl_weight")])
        advantages, weights, kl_weights = upload(factors.float().repeat_interleave(torch.tensor(lengths), 1), device)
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

    def _at_longest(self, prompts: Examples) -> Examples:
        """The prompts as the plan and the dry run count them: each with completions of the greatest length."""
        filler = [self._eos] * self._grpo.max_new_tokens

        def load(rows: list[int], step: int) -> dict[str, list[Any]]:
            records = prompts.load(rows, step)
            return records | self._columns_of([Episode(prompt, filler) for prompt in records["tokens"]])

        targets = np.full(len(prompts), len(filler))
        return Examples(load, prompts.sizes + len(filler), targets, copies=self._grpo.generations)

    def _examples_of(self, episodes: list[Episode]) -> Examples:
        sizes = np.array([len(one.prompt) + len(one.completion) for one in episodes], int)
        targets = np.array([len(one.completion) for one in episodes], int)
        return Examples(lambda rows, _step: self._columns_of([episodes[row] for row in rows]), sizes, targets)

    def _columns_of(self, episodes: list[Episode]) -> dict[str, list[Any]]:
        """A batch's examples, as `LanguageTask` describes them."""
        return {
            "tokens": [one.prompt + one.completion for one in episodes],
            "trained": [[False] * len(one.prompt) + [True] * len(one.completion) for one in episodes],
            "lengths": [[len(one.prompt) + len(one.completion)] for one in episodes],
            "prompt_length": [len(one.prompt) for one in episodes],
            "targets": [one.weight * len(one.completion) for one in episodes],
            "advantage": [one.advantage for one in episodes],
            "weight": [one.weight for one in episodes],
            "kl_weight": [one.kl_weight for one in episodes],
        }

    def _token_weight(self, episode: Episode) -> float:
        return 1 / {"dapo": 1, "grpo": len(episode.completion), "dr_grpo": self._grpo.max_new_tokens}[self._grpo.loss]

    def _completions(
        self, prompts: list[list[int]], rows: list[int], step: int, runner: RolloutRunner
    ) -> list[list[Completion]]:
        grpo = self._grpo
        stops = list(dict.fromkeys([self._eos, *stop_tokens(self.model.generation_config)]))
        sampling = Sampling(grpo.max_new_tokens, stops, grpo.temperature, grpo.top_p, grpo.top_k, grpo.min_p)
        groups = [
            Group(prompt, grpo.generations, (self.spec.train.seed, step, row))
            for prompt, row in zip(prompts, rows, strict=True)
        ]
        self._sampler = self._sampler or ModelSampler(
            self.model, self.tokenization.tokenizer, runner, self.spec.train.cache_tokens
        )
        return self._sampler.sample(groups, sampling, runner.trained_weights())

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
        count = len(completions)
        return {
            "reward": reward,
            **scores.measures,
            "reward_std": Mean(float(spread(totals.flatten())) * reward.terms, reward.terms),
            "completion_length": Mean(sum(len(one.tokens) for one in completions), count),
            "clipped_ratio": Mean(sum(one.is_truncated for one in completions), count),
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


def _mean(values: torch.Tensor) -> Mean:
    """The mean of those that are not NaN."""
    return Mean(float(values.double().nansum()), int((~values.isnan()).sum()))
