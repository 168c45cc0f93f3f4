"""What the tasks that train on the model's own completions share: sampling them, and making examples of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zlaunch.data.batches import Examples, RowIndices
from zlaunch.errors import Activity, during
from zlaunch.progress import Progress
from zlaunch.tasks.base import GenerationSizes
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.memory import generation_sizes
from zlaunch.tasks.language.sampling.decoders import note_slow_sampling
from zlaunch.tasks.language.sampling.model_sampler import ModelSampler
from zlaunch.tasks.language.sampling.sampler import Completion, Group, Sampler, Sampling
from zlaunch.tasks.language.tokenizer import stop_tokens
from zlaunch.tasks.rollouts import Mean, RolloutRunner

Completed = tuple[list[int], list[int]]  # the tokens of a prompt, and those of a completion


class OnPolicy:
    """Completes each prompt `generations` times. `settings` are the further fields of `Sampling`.

    Make it in the task's `__init__`, after that of `LanguageTask`.
    """

    def __init__(
        self, task: LanguageTask, progress: Progress, generations: int, max_new_tokens: int, **settings: Any
    ) -> None:
        self._task = task
        self._generations = generations
        self._eos: int = task.tokenization.tokenizer.eos_token_id
        stops = list(dict.fromkeys([self._eos, *stop_tokens(task.model.generation_config)]))
        self._sampling = Sampling(max_new_tokens, stops, **settings)
        self._sampler: Sampler | None = None
        note_slow_sampling(task.model, progress)

    def at_longest(self, given: Examples, prompt_lengths: RowIndices, **constants: Any) -> Examples:
        """The rows as the plan and the dry run count them: each with the longest completions that it can get.

        `constants` are further columns of a batch, with one value for all examples.
        """
        limit = np.int64(self._task.tokenization.max_length)  # Mamba has none, and sys.maxsize overflows an int32.
        longest = np.minimum(prompt_lengths + self._sampling.max_new_tokens, limit)
        sizes = np.maximum(given.sizes, longest)
        targets = np.maximum(given.targets, sizes - prompt_lengths)

        def load(rows: list[int], step: int) -> dict[str, Any]:
            records = given.load(rows, step)
            completed = []
            for row, tokens in zip(rows, records["tokens"], strict=True):
                filled = tokens + [self._eos] * int(sizes[row] - len(tokens))
                completed.append((filled[: -targets[row]], filled[-targets[row] :]))
            return records | _columns(completed) | {name: [value] * len(rows) for name, value in constants.items()}

        return Examples(load, sizes, targets, copies=self._generations)

    def sizes(self, longest_prompt: int) -> GenerationSizes:
        task = self._task
        prompts = min(task.spec.train.batch_size, max(len(task.examples), len(task.validation or ())))
        new_tokens = self._sampling.max_new_tokens
        return generation_sizes(task.model, task.spec, longest_prompt, new_tokens, prompts, self._generations)

    @during(Activity.GENERATION)
    def sample(
        self, prompts: list[list[int]], rows: RowIndices, step: int, runner: RolloutRunner
    ) -> list[list[Completion]]:
        """Each prompt's completions, within `data.max_length`. The prompts are those of `rows`."""
        task = self._task
        train = task.spec.train
        groups = [
            Group(prompt, self._generations, (train.seed, step, row))
            for prompt, row in zip(prompts, rows.tolist(), strict=True)
        ]
        if not self._sampler:
            self._sampler = ModelSampler(task.model, task.tokenization.tokenizer, runner, train.cache_tokens)
        sampled = self._sampler.sample(groups, self._sampling, runner.trained_weights())
        rooms = (task.tokenization.max_length - len(prompt) for prompt in prompts)
        return [
            [Completion(one.tokens[:room], one.is_truncated or len(one.tokens) > room) for one in group]
            for group, room in zip(sampled, rooms, strict=True)
        ]


def examples_of(completed: Sequence[Completed], **columns: Sequence[Any]) -> Examples:
    """Examples that train their completions. `columns` have a value for each, and go into their batches too."""

    def load(rows: list[int], _step: int) -> dict[str, Any]:
        further = {name: [values[row] for row in rows] for name, values in columns.items()}
        return _columns([completed[row] for row in rows]) | further

    targets = np.array([len(completion) for _, completion in completed], int)
    return Examples(load, targets + np.array([len(prompt) for prompt, _ in completed], int), targets)


def length_measures(completions: Sequence[Completion]) -> dict[str, Mean]:
    return {
        "completion_length": Mean(sum(len(one.tokens) for one in completions), len(completions)),
        "clipped_ratio": Mean(sum(one.is_truncated for one in completions), len(completions)),
    }


def _columns(completed: Sequence[Completed]) -> dict[str, Any]:
    """A batch's examples, as `LanguageTask` describes them."""
    return {
        "tokens": [prompt + completion for prompt, completion in completed],
        "trained": [[False] * len(prompt) + [True] * len(completion) for prompt, completion in completed],
        "lengths": [[len(prompt) + len(completion)] for prompt, completion in completed],
        "targets": [len(completion) for _, completion in completed],
    }
