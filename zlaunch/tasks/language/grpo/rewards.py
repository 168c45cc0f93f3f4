"""GRPO's rewards: scores each group of completions with the spec's functions and models, and shares the work out."""

import json
import math
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zlaunch.cache import digest_of, file_digest
from zlaunch.data.text.rows import BadRow
from zlaunch.data.timetable import Timetable
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.progress import Progress
from zlaunch.rewards.builtin import LIMIT
from zlaunch.rewards.functions import Call, Result
from zlaunch.rewards.process import Failure, RewardProcess
from zlaunch.run.completions import Scored, extremes
from zlaunch.run.metrics import CUT_TEXTS, LOGGED, OF_A_REWARD
from zlaunch.spec import Spec
from zlaunch.spec.frozen import FrozenSpec, reward_models_of
from zlaunch.spec.rewards import MENDING, reward_entries
from zlaunch.spec.schema import RewardSpec
from zlaunch.tasks.base import Inputs
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.grpo.reward_model import RewardModel, reward_files
from zlaunch.tasks.rollouts import Mean, RolloutRunner

KEY = "grpo.rewards"
OFFLINE = "HF_HUB_OFFLINE"
AGREE_SECONDS = 0.5  # The ranks meet this often while they wait, so that no collective times out.
# The launcher ends an idle job after launch.timeout, with no name and no checkpoint. A reward is given up sooner.
OF_LAUNCH_TIMEOUT = 0.9
DONE, BUSY, FAILED = range(3)
_ADVICE = {
    "TypeError: string indices must be integers": (
        'If it reads `completion[0]["content"]`, it expects messages. Set grpo.conversational: true.'
    ),
    "AttributeError: 'list' object has no attribute|TypeError: expected string .* got 'list'": (
        'Where the prompt is a chat, a completion is a list of one message. Its text is `completion[0]["content"]`.'
    ),
}
# With these, a library in a reward's process would try to join the job's ranks.
_OF_THE_RANKS = (
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "ACCELERATE_USE_DEEPSPEED",
)


class PromptGroup(NamedTuple):
    """A row's prompt with its completions."""

    row: int
    where: str  # the row's file and line
    prompt: Any  # a text, or a list of messages
    columns: dict[str, Any]  # the row's other values
    completions: list[str]
    completion_ids: list[list[int]]


class Scores(NamedTuple):
    values: np.ndarray  # a row for each completion and a column for each reward, with NaN where it does not apply
    totals: np.ndarray  # each completion's weighted sum, or NaN where no reward applies
    measures: dict[str, Mean]  # of each reward, and of what the functions gave to `log_metric`
    extremes: list[Scored]  # for the report


class Rewards:
    """Make it in the task's `__init__`, after that of `LanguageTask`."""

    @staticmethod
    def prepare(spec: Spec, progress: Progress) -> Inputs:
        """Imports the functions, and downloads the models. Returns "functions" and "models", each by name."""
        # A rank is kept from the hub, and a reward is not.
        inputs: Inputs = {"functions": {}, "models": {}, "hub_offline": os.environ.get(OFFLINE, "0")}
        if functions := [entry for entry in _entries(spec) if entry.function]:
            progress.stage("Importing the rewards")
            with closing(_start(functions, os.environ)) as process:
                try:
                    found = process.wait(math.inf, spec.launch.timeout, "launch.timeout") or []
                except Failure as failure:
                    raise UsageError(f"{functions[failure.number].function} {failure}", KEY) from None
            for entry, facts in zip(functions, found, strict=True):
                digests = sorted(file_digest(Path(file)) for file in facts.pop("files"))
                inputs["functions"][entry.name] = facts | {"digest": digest_of(digests)}
        for name, source in _model_sources(spec).items():
            inputs["models"][name] = reward_files(spec, source).fetch_weights(progress)
        return inputs

    def __init__(self, task: LanguageTask, inputs: Inputs, progress: Progress) -> None:
        self._task = task
        self._inputs = inputs
        entries = _entries(task.spec)
        self.names = [str(entry.name) for entry in entries]
        self.weights = [entry.weight for entry in entries]
        functions = [entry for entry in entries if entry.function]
        self._functions = sorted(functions, key=lambda entry: inputs["functions"][entry.name]["is_async"])
        self._process: RewardProcess | None = None
        self.models: dict[str, RewardModel] = {}
        for name, source in _model_sources(task.spec).items():
            files = reward_files(task.spec, source, inputs["models"][name])
            model = self.models[name] = RewardModel(files, task.export_notes["chat"], progress)
            task.components[f"reward_model_{len(self.models)}"] = model.component
            self._check_model(model, progress)
        # A resumed run goes by these for each hub model's commit.
        task.export_notes["reward_models"] = {
            one.files.source.place: str(one.files.folder) for one in self.models.values()
        }
        task.described["Rewards"] = "; ".join(map(self._in_words, entries))

    def identity(self) -> dict[str, str]:
        """All that decides the rewards. Where a file lies does not, nor what metrics.jsonl calls its reward."""
        described = []
        for name, entry in zip(self.names, _entries(self._task.spec), strict=True):
            content = self.models[name].identity() if entry.model else self._inputs["functions"][name]["digest"]
            implied = (LIMIT, self._task.spec.grpo and self._task.spec.grpo.max_new_tokens)
            options = sorted(option for option in entry.options.items() if option != implied)
            described.append(
                [content, (entry.function or "").rpartition(":")[2], options, entry.weight, entry.quantize]
            )
        return {KEY: digest_of(described)}

    def pass_bytes(self) -> int:
        """The most memory that a reward model's pass takes."""
        return max((model.pass_bytes(self._longest, self._task.dtype) for model in self.models.values()), default=0)

    def check_columns(self, columns: Collection[str]) -> None:
        """Refuses a function that could not be called with these columns of the data."""
        for entry in self._functions:
            for choices in self._inputs["functions"][entry.name]["needs"]:
                if not set(choices) & set(columns):
                    has = f"only {some_of(sorted(columns), 20)}" if columns else "none"
                    fix = "Name yours in its `options`, as {column: NAME}" if len(choices) > 1 else "Rename one of them"
                    raise UsageError(
                        f"{entry.function} needs a column {' or '.join(choices)}, and beside its prompts the data has "
                        f"{has}. {fix if columns else 'Add it'}.",
                        KEY,
                    )

    def score(self, groups: Sequence[PromptGroup], step: int, runner: RolloutRunner) -> Scores:
        """All ranks give the same groups, and get all the scores or the same error. Step 0 is a validation's."""
        starts = np.cumsum([0, *(len(group.completions) for group in groups)])
        values = np.full((starts[-1], len(self.names)), np.nan)
        logged: dict[str, list[float]] = defaultdict(list)
        extras: list[dict[str, str]] = [{} for _ in values]
        for (at, name), result in self._call_functions(groups, step, runner).items():
            values[starts[at] : starts[at + 1], self.names.index(name)] = np.array(result.rewards, float)
            for metric, value in result.metrics:
                logged[LOGGED + metric].append(value)
            for column, texts in result.extras.items():
                for of_completion, text in zip(extras[starts[at] : starts[at + 1]], texts, strict=False):
                    of_completion[column] = text
        for name, model in self.models.items():
            values[:, self.names.index(name)], are_cut = self._ask_model(model, groups, runner)
            if any(are_cut) or self._longest > model.limit:
                logged[CUT_TEXTS + name] = list(map(float, are_cut))
        applies = ~np.isnan(values)
        totals = np.where(applies.any(1), np.nansum(values * self.weights, 1), np.nan)
        terms = {OF_A_REWARD + name: values[:, at].tolist() for at, name in enumerate(self.names)} | logged
        finite = {name: list(filter(math.isfinite, each)) for name, each in terms.items()}
        completions = [(group, text) for group in groups for text in group.completions]
        scored = [
            Scored(group.where, _last_words(group.prompt), text, total, _applied(self.names, row), extra)
            for (group, text), total, row, extra in zip(completions, totals.tolist(), values, extras, strict=True)
        ]
        measures = {name: Mean(sum(each), len(each)) for name, each in finite.items()}
        return Scores(values, totals, measures, extremes(scored))

    def close(self) -> None:
        """Ends the functions' process, which may then write out what it holds."""
        if self._process:
            self._end_process()
            self._process = None

    @property
    def _longest(self) -> int:
        """The tokens of a prompt with its completion, as the policy counts them."""
        return max(int(examples.sizes.max()) for examples in (self._task.examples, self._task.validation) if examples)

    @property
    def _longest_wait(self) -> tuple[float, str]:
        return OF_LAUNCH_TIMEOUT * self._task.spec.launch.timeout, f"{OF_LAUNCH_TIMEOUT:.0%} of launch.timeout"

    def _in_words(self, entry: RewardSpec) -> str:
        what = f"the model {self.models[str(entry.name)]}" if entry.model else str(entry.name)
        return what if entry.weight == 1 else f"{what}, with the weight {entry.weight:g}"

    def _check_model(self, model: RewardModel, progress: Progress) -> None:
        source = model.files.source
        first = self._task.examples.load([0], 0)
        try:
            model.tokens(json.loads(first["values"][0])["prompt"], "An answer.")
        except BadRow as error:
            raise UsageError(
                f"{source.place} can't score {first['where'][0]}: {error}", source.key_for("path")
            ) from None
        if self._longest > model.limit:
            progress.note(
                f"{source.place} reads at most {model.limit:,} tokens, and a prompt with its completion may have about "
                f"{self._longest:,}. It then gets only the end, and metrics.jsonl has the share of such texts."
            )

    def _ask_model(
        self, model: RewardModel, groups: Sequence[PromptGroup], runner: RolloutRunner
    ) -> tuple[list[float], list[bool]]:
        """Each completion's score, and whether its text was cut."""
        subject = f"the reward model {model.files.source.place}"
        places = [group.where for group in groups for _ in group.completions]
        rows = []
        for group in groups:
            try:
                rows += [model.tokens(group.prompt, text) for text in group.completions]
            except BadRow as error:
                raise ZlaunchError(f"{group.where}: {subject} can't score it: {error}") from None
        scores = model.scores(rows, runner)
        for where, score in zip(places, scores, strict=True):
            if not math.isfinite(score):
                advice = " Set train.precision to bf16 or fp32." if self._task.spec.train.precision == "fp16" else ""
                raise ZlaunchError(
                    f"{where}: {subject} gave the score {'NaN' if math.isnan(score) else score}.{advice}"
                )
        return scores, [len(row) > model.limit for row in rows]

    def _call_functions(
        self, groups: Sequence[PromptGroup], step: int, runner: RolloutRunner
    ) -> dict[tuple[int, str], Result]:
        """Each result, by its group's index and its reward's name. A call always has one whole group."""
        if not self._functions:
            return {}
        if not self._process:
            self._process = _start(self._functions, _environment(runner) | {OFFLINE: self._inputs["hub_offline"]})
            self._end_process = weakref.finalize(self, self._process.close)
            failures = [f"The reward {entry.function}" for entry in self._functions]
            self._wait(failures, *self._longest_wait, runner)
        shares = [
            [(number, at) for number in range(len(self._functions)) for at in range(rank, len(groups), runner.ranks)]
            for rank in range(runner.ranks)
        ]
        own = shares[runner.rank]
        self._process.submit([(number, self._call(groups[at], step)) for number, at in own])
        when = f"step {step:,}" if step else "validation"
        failures = [
            f"{groups[at].where}, in {when}: the reward {self._functions[number].function}" for number, at in own
        ]
        spec = self._task.spec
        assert spec.grpo
        limit = min((spec.grpo.reward_timeout, "grpo.reward_timeout"), self._longest_wait)
        by_rank = self._wait(failures, *limit, runner)
        results = {
            (at, str(self._functions[number].name)): Result(*answer)
            for share, answers in zip(shares, by_rank, strict=True)
            for (number, at), answer in zip(share, answers, strict=True)
        }
        return dict(sorted(results.items()))

    def _wait(self, subjects: list[str], timeout: float, limit: str, runner: RolloutRunner) -> list[list[Any]]:
        """Every rank's answers. `subjects` has the beginning of the message on each item of this rank's request."""
        assert self._process
        answers = problem = None
        state = BUSY
        while state == BUSY:
            try:
                answers = self._process.wait(AGREE_SECONDS, timeout, limit)
            except Failure as failure:
                problem = f"{subjects[failure.number]} {failure}"
            state = runner.agree(FAILED if problem else BUSY if answers is None else DONE)
            if state == BUSY:
                runner.stop_if_asked()
        if state == DONE:
            return runner.gather(answers or [])
        self.close()
        first = next(filter(None, runner.gather(problem)))
        advice = [advice for error, advice in _ADVICE.items() if re.search(error, first)]
        raise ZlaunchError("\n".join([first, *advice, MENDING]))

    def _call(self, group: PromptGroup, step: int) -> Call:
        done = max(0, step - 1)
        timetable = self._timetable
        state = {
            "global_step": done,
            "max_steps": timetable.steps,
            "epoch": done / timetable.steps_per_epoch,
            "num_train_epochs": math.ceil(timetable.steps / timetable.steps_per_epoch),
            "is_world_process_zero": os.environ.get("RANK", "0") == "0",
            "is_local_process_zero": os.environ.get("LOCAL_RANK", "0") == "0",
        }
        seed = int(digest_of([self._task.spec.train.seed, step, int(group.row)])[:8], 16)
        return Call(group.prompt, group.completions, group.completion_ids, group.columns, state, seed)

    @cached_property
    def _timetable(self) -> Timetable:
        return Timetable(self._task.spec, self._task.examples)


def _entries(spec: Spec) -> list[RewardSpec]:
    assert spec.grpo
    return reward_entries(spec.grpo)


def _model_sources(spec: Spec) -> dict[str, FrozenSpec]:
    assert spec.grpo
    return reward_models_of(spec.grpo)


def _start(functions: list[RewardSpec], environment: Mapping[str, str]) -> RewardProcess:
    return RewardProcess([(str(entry.function), entry.options) for entry in functions], environment)


def _environment(runner: RolloutRunner) -> dict[str, str]:
    """That of a rank's reward process. To it, "cuda" is the rank's GPU, as it would be in the rank."""
    environment = {name: value for name, value in os.environ.items() if name not in _OF_THE_RANKS}
    if runner.device.type == "cuda":
        index = runner.device.index or 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    return environment


def _last_words(prompt: Any) -> str:
    """A prompt as the report shows it. Of a chat, that is the user's last turn."""
    if isinstance(prompt, str):
        return prompt
    content = next((turn for turn in reversed(prompt) if turn.get("role") == "user"), prompt[-1]).get("content")
    return " ".join(part.get("text") or "" for part in content) if isinstance(content, list) else str(content)


def _applied(names: list[str], values: np.ndarray) -> dict[str, float]:
    return {name: value for name, value in zip(names, values.tolist(), strict=True) if not math.isnan(value)}
