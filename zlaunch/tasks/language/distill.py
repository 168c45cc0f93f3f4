"""Distillation: a student learns a frozen teacher's next-token distribution, on the data's answers or on its own."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute
import torch

from zlaunch.api import Answer, Batch, Runner
from zlaunch.data.batches import Examples, RowIndices
from zlaunch.data.text.cache import TokenCache
from zlaunch.data.text.layouts import SFT_ROWS, RowFormat
from zlaunch.data.text.prompts import PROMPT_ROWS
from zlaunch.errors import UsageError
from zlaunch.models.download import fetch_side_files
from zlaunch.models.pretrained import remote_code_trial
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.frozen import teacher_of
from zlaunch.spec.schema import DistillSpec
from zlaunch.tasks.base import CPU, Activations, DataPreview, Inputs
from zlaunch.tasks.language import data
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.divergence import MEASURES, Divergence
from zlaunch.tasks.language.frozen import FrozenFiles, FrozenModel
from zlaunch.tasks.language.kinds import CAUSAL
from zlaunch.tasks.language.loss import Head, TokenLosses
from zlaunch.tasks.language.packing import packing_obstacle
from zlaunch.tasks.language.sampling.on_policy import OnPolicy, examples_of, length_measures
from zlaunch.tasks.language.teacher import check_context, check_tokens, check_writes_text, with_teacher
from zlaunch.tasks.language.tokenizer import Tokenization
from zlaunch.tasks.rollouts import Mean, Rollout, RolloutRunner

TEACHER = "teacher"  # its component, and its folder among the inputs and the export notes
CROSS_ENTROPY = "cross_entropy"


class Distill(LanguageTask):
    """`task: distill`."""

    @classmethod
    def row_format_for(cls, spec: Spec) -> RowFormat:
        return PROMPT_ROWS if _section(spec).on_policy == 1 else SFT_ROWS

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, subsample: bool = False) -> Inputs:
        """Also returns "teacher", its folder."""
        student = Tokenization(spec, fetch_side_files(spec.model))
        if student.kind is not CAUSAL:
            raise UsageError(
                f"{spec.model.path} is {student.kind.name}, and this task needs {CAUSAL.name}.", "model.path"
            )
        teacher = FrozenFiles(spec, teacher_of(_section(spec)))
        check_writes_text(teacher)
        check_tokens(spec, student, teacher)
        inputs = super().prepare(spec, progress, subsample)
        template = teacher.tokenization.tokenizer.chat_template
        if inputs["data"]["chat"] and template and template != student.tokenizer.chat_template:
            progress.note(
                "The teacher has another chat template, and reads the rows in the student's. To train in the "
                "teacher's, set model.chat_template."
            )
        return inputs | {TEACHER: teacher.fetch_weights(progress)}

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        self._distill = distill = _section(spec)
        files = FrozenFiles(spec, teacher_of(distill), folder=inputs[TEACHER])
        self.teacher = FrozenModel(files, TEACHER, progress)
        super().__init__(spec, inputs, progress)
        self.components[TEACHER] = self.teacher.component
        self.export_notes[TEACHER] = inputs[TEACHER]
        self._teacher_losses = TokenLosses(self.teacher.module, self._eos)
        self._divergence = Divergence(distill.beta, distill.temperature, distill.kl_weight, distill.ce_weight)
        self._has_answers = distill.on_policy < 1  # whether the data's answers are used
        self.measures = (*(name for name in MEASURES if self._has_answers or name != CROSS_ENTROPY), *self.measures)
        self.described |= {"Teacher": str(self.teacher), "Loss": _in_words(distill)}
        if distill.on_policy:
            self._set_up_sampling(progress)
        self._longest = max(int(examples.sizes.max()) for examples in (self.examples, self.validation) if examples)
        check_context(files, self._longest)

    def packing_obstacle(self) -> str | None:
        of_teacher = packing_obstacle(self.teacher.module, has_images=False)
        return super().packing_obstacle() or (of_teacher and f"for the teacher, {of_teacher}")

    def identity(self) -> dict[str, str]:
        return super().identity() | {"distill.teacher": self.teacher.identity()}

    def check(self) -> None:
        super().check()
        if self.teacher.module.is_custom_code():
            source = self.teacher.files.source
            with source.blamed(), remote_code_trial(source.model), torch.no_grad():
                self._teacher_losses([[0, 0]], [[False, True]], CPU)

    @cached_property
    def activations(self) -> Activations:
        spec = self.spec
        each = with_teacher(
            super().activations, self.teacher, self._divergence, spec, self._longest, self.tokenization.vocabulary
        )
        return replace(each, generation=self._policy.sizes(self._longest_prompt)) if self.has_rollouts else each

    def data_preview(self, progress: Progress) -> DataPreview:
        preview = super().data_preview(progress)
        with_answers = f"with the student's longest answers, {preview.lengths}"
        return preview._replace(lengths=with_answers) if self.has_rollouts else preview

    def precompute(self, runner: Runner, progress: Progress) -> None:
        super().precompute(runner, progress)
        runner.run(lambda: self._teacher_losses.observe_head(runner.device))
        if not self._teacher_losses.transform:
            progress.note("The teacher's head can't work in chunks, so a micro-batch's logits take memory all at once.")

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        is_sampled = "is_sampled" in batch.examples  # The student wrote its answers.
        # The cross-entropy of the student's own tokens has nothing to teach it.
        divergence = replace(self._divergence, ce_weight=0) if is_sampled else self._divergence
        score = partial(divergence, self._teachers_head(batch, device))
        with self._balancing.recording(batch):
            scores = self.token_scores(batch, device, fused_score=score, score=partial(_unfused, score)).sum(0)
        batch.measured.update(zip(MEASURES, scores[1:].detach(), strict=True))
        if is_sampled:
            del batch.measured[CROSS_ENTROPY]
        return scores[0]

    def rollout(self, rows: RowIndices, step: int, runner: RolloutRunner) -> Rollout:
        given = self._text_of(step)
        measures: dict[str, Mean] = {}
        if self._samples_in(step):
            answered, measures = self._answered(given, rows, step, runner)
        else:
            answered = Examples(
                lambda part, step: given.load(rows[part].tolist(), step), given.sizes[rows], given.targets[rows]
            )
        counts = {"tokens": int(answered.targets.sum()), "processed_tokens": int(answered.sizes.sum())}
        return Rollout(answered, counts["tokens"], measures=measures, counts=counts)

    def step_labels(self, step: int) -> dict[str, str]:
        is_mixed = self.has_rollouts and self._has_answers
        return {"answers": "student" if self._samples_in(step) else "data"} if is_mixed else {}

    def step_measures(self, step: int) -> tuple[str, ...]:
        return tuple(name for name in self.measures if name != CROSS_ENTROPY or not self._samples_in(step))

    def answers(self, rows: list[int], runner: Runner, progress: Progress) -> list[Answer]:
        return super().answers(rows, runner, progress) if self._has_answers else []

    def correct_tokens(self, batch: Batch, device: torch.device) -> torch.Tensor | None:
        return super().correct_tokens(batch, device) if self._has_answers else None

    @torch.no_grad()
    def _teachers_head(self, batch: Batch, device: torch.device) -> Head:
        """Runs the teacher up to its logits, for the tokens that this rank's student will score."""
        heads = []

        def keep(head: Head, targets: torch.Tensor) -> torch.Tensor:
            # ZeRO-3 takes the values from the parameters after this call. Detached, they stay until the loss is done.
            weight, bias = (None if one is None else one.detach() for one in (head.weight, head.bias))
            heads.append(replace(head, weight=weight, bias=bias))
            return torch.zeros_like(targets, dtype=torch.float32)

        teacher = {"model": self.teacher.module, "transform": self._teacher_losses.transform}
        self.token_scores(batch, device, **teacher, fused_score=keep, score=partial(_unfused, keep))
        return heads.pop()

    def _set_up_sampling(self, progress: Progress) -> None:
        distill = self._distill
        self.has_rollouts = True
        temperature = distill.sampling_temperature or distill.temperature
        self._policy = OnPolicy(self, progress, 1, distill.new_tokens, temperature=temperature)
        at_longest = partial(self._policy.at_longest, is_sampled=True)
        prompts = self._prompt_lengths()
        self._longest_prompt = int(prompts.max())
        self.examples = at_longest(self.examples, prompts)
        if self.validation and not self._has_answers:
            self._longest_prompt = max(self._longest_prompt, int(self.validation.sizes.max()))
            self.validation = at_longest(self.validation, self.validation.sizes)
            self.answers_in_training = False
        steps = f"{100 * self._distill.on_policy:g}% of the steps" if self._has_answers else "every step"
        self.described["Answers"] = f"the student's own in {steps}, of up to {self._distill.new_tokens:,} tokens"

    def _prompt_lengths(self) -> RowIndices:
        """For each training example, the tokens before its last answer."""
        if not self._has_answers:
            return self.examples.sizes
        cache = TokenCache.open(Path(self._data["train"]))
        records, _ = data.split(self.spec, self._data)
        lengths = pyarrow.compute.list_flatten(cache.table.data.column("prompt_lengths").take(records)).to_numpy()
        if len(lacking := records[(lengths == 0) | (lengths >= self.examples.sizes)]):
            raise UsageError(
                f"{cache.places(lacking[:1])[0]} has no prompt for the student to answer. Give rows of "
                "prompts and answers, or remove this key.",
                "distill.on_policy",
            )
        return lengths.astype(np.int64)

    def _samples_in(self, step: int) -> bool:
        """The student's steps are spread evenly. The validation, at step 0, takes the data's answers if it can."""
        share = Fraction(str(self._distill.on_policy))
        return math.floor(step * share) > math.floor((step - 1) * share) if step else share == 1

    def _answered(
        self, given: Examples, rows: RowIndices, step: int, runner: RolloutRunner
    ) -> tuple[Examples, dict[str, Mean]]:
        """The rows with the student's answers in place of their last ones, and what is measured of those."""
        records = given.load(rows.tolist(), step)
        prompts = records["tokens"]
        if self._has_answers:
            prompts = [tokens[:end] for tokens, (end,) in zip(prompts, records["prompt_lengths"], strict=True)]
        answers = [answer for (answer,) in self._policy.sample(prompts, rows, step, runner)]
        completed = [(prompt, answer.tokens) for prompt, answer in zip(prompts, answers, strict=True)]
        return examples_of(completed, is_sampled=[True] * len(rows)), length_measures(answers)


def _section(spec: Spec) -> DistillSpec:
    assert spec.distill
    return spec.distill


def _unfused(score: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return score(Head(logits), targets)


def _in_words(distill: DistillSpec) -> str:
    words = {0.0: "the forward KL", 1.0: "the reverse KL"}.get(distill.beta, f"the JSD with beta {distill.beta:g}")
    if distill.temperature != 1:
        words += f" at a temperature of {distill.temperature:g}"
    if distill.kl_weight != 1:
        words = f"{distill.kl_weight:g} x {words}"
    return f"{words}, plus {distill.ce_weight:g} x the cross-entropy" if distill.ce_weight else words
