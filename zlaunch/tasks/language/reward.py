"""Reward models: one score for each text, learnt from pairs by the Bradley-Terry loss, or from scores by regression."""

import json
from dataclasses import dataclass, field
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig

from zlaunch.adapters.saved import SavedAdapter
from zlaunch.api import Answer, Batch, Runner
from zlaunch.data.text.cache import TokenCache
from zlaunch.data.text.rows import holds_turns
from zlaunch.data.text.scored import SCORED_ROWS, ScoreEncoder, is_pair
from zlaunch.errors import UsageError
from zlaunch.models.classifier import ONE_LABEL, outputs_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.base import Inputs
from zlaunch.tasks.language.classify import SEES_PADDING, HeadTask, each_logits, scores_of
from zlaunch.tasks.language.kinds import kind_of_saved
from zlaunch.tasks.language.labels import classifier_options
from zlaunch.tasks.language.reference import disable_base_dropout
from zlaunch.tasks.language.tokenizer import Tokenization
from zlaunch.tensors.upload import upload

MOST_OF_AN_OPENING = 60  # characters
SHOWN_OF_A_SIDE = 250  # characters, so that the report has room for both


@dataclass(frozen=True)
class Scored(Answer):
    """The scores of a held-out row. A pair is right if its chosen side has the higher one."""

    scores: list[float] = field(default_factory=list)

    @property
    def is_exact(self) -> bool:
        return len(self.scores) == 2 and self.scores[0] > self.scores[1]


class Reward(HeadTask):
    """`task: reward`. An example is a pair with a "margin" among its "values", or one text with a "score"."""

    row_format = SCORED_ROWS
    problem_type = "regression"  # `pipeline` then returns the score itself, and not its sigmoid.
    has_exact_answers = False

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, subsample: bool = False) -> Inputs:
        """Also returns "labels", the name of the head's one output, and "pairs", whether the rows are pairs."""
        inputs = super().prepare(spec, progress, subsample)
        config = Tokenization(spec, Path(inputs["model"])).config
        pairs = _are_pairs(inputs["data"])
        if spec.train.center_rewards and not pairs:
            raise UsageError("it is for pairs, and these rows have scores. Remove it.", "train.center_rewards")
        if pairs and config.model_type in SEES_PADDING:
            raise UsageError(
                f"padding changes what a {config.model_type} computes, and a pair's sides differ in length. "
                "Give another model, or rows with scores.",
                "model.path",
            )
        if inputs["data"]["chat"] and not all(map(holds_turns, spec.eval.texts)):
            progress.note("The rows are conversations. To score one in eval.prompts, write its messages as JSON text.")
        return inputs | {"labels": [_label(inputs["init"], config)], "pairs": pairs}

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        super().__init__(spec, inputs, progress)
        disable_base_dropout(self.model)
        self._pairs: bool = inputs["pairs"]
        self.sequences = 2 if self._pairs else 1
        self.unit = "pairs" if self._pairs else "examples"
        self.measures = ("accuracy", "margin", "mean_reward") if self._pairs else ("absolute_error", "mean_reward")
        self.described["Loss"] = "Bradley-Terry, on pairs" if self._pairs else "the squared error of each score"
        encoder = self.tokenization.encoder
        assert isinstance(encoder, ScoreEncoder)
        self.export_notes["ending"] = encoder.ending

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        examples = batch.examples
        given = [json.loads(values)["margin" if self._pairs else "score"] for values in examples["values"]]
        wanted = upload(torch.tensor(given, dtype=torch.float32), device)
        if not self._pairs:
            scores = scores_of(self.model, examples["tokens"], device, examples["token_types"])
            errors = scores - wanted
            batch.measured.update(absolute_error=errors.detach().abs().sum(), mean_reward=scores.detach().sum())
            return errors.square().sum()
        rows = [side for pair in zip(examples["tokens"], examples["split"], strict=True) for side in _sides(*pair)]
        chosen, rejected = scores_of(self.model, rows, device).view(-1, 2).unbind(1)
        margins = chosen - rejected
        both = chosen + rejected
        batch.measured.update(
            accuracy=(margins > 0).sum(), margin=margins.detach().sum(), mean_reward=both.detach().sum() / 2
        )
        return (self.spec.train.center_rewards * both.square() - nn.functional.logsigmoid(margins - wanted)).sum()

    def sample(self, prompts: list[str], runner: Runner) -> list[str]:
        examples = [{"tokens": tokens} for tokens in self._prompt_tokens(prompts)]
        return [f"{score:.4f}" for (score,) in each_logits(self.model, examples, runner, Progress())]

    def answers(self, rows: list[int], runner: Runner, progress: Progress) -> list[Answer]:
        records = list(self._validation_records(rows))
        examples = [
            record | {"tokens": side} for record in records for side in _sides(record["tokens"], record["split"])
        ]
        scores = np.reshape(each_logits(self.model, examples, runner, progress), (-1, self.sequences)).tolist()
        return list(map(self._scored, records, scores))

    def _scored(self, record: dict[str, Any], scores: list[float]) -> Scored:
        decode = partial(self.tokenization.tokenizer.decode, clean_up_tokenization_spaces=False)
        texts = [decode(side) for side in _sides(record["tokens"], record["split"])]
        if not self._pairs:
            expected = f"{json.loads(record['values'])['score']:g}"
            return Scored(texts[0], expected, f"{scores[0]:.4f}", record["where"], scores=scores)
        prompt = shared_prompt(texts)
        chosen, rejected = (_shortened(text[len(prompt) :].strip()) for text in texts)
        generated = f"chosen {scores[0]:.4f}, rejected {scores[1]:.4f}"
        return Scored(prompt, f"chosen: {chosen}\nrejected: {rejected}", generated, record["where"], scores=scores)


def _sides(tokens: list[int], split: int) -> list[list[int]]:
    """A pair's two sequences, or the one of a text with a score."""
    return list(filter(None, (tokens[:split], tokens[split:])))


def shared_prompt(texts: list[str]) -> str:
    """What a pair's sides begin with. Answers that open alike on a line of their own keep those words."""
    shared = commonprefix(texts)
    line = shared.rfind("\n") + 1
    is_short = line and len(shared) - line <= MOST_OF_AN_OPENING
    return shared[: line if is_short else max(line, shared.rfind(" ") + 1)]


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN_OF_A_SIDE else f"{text[:SHOWN_OF_A_SIDE]}..."


def _are_pairs(prepared: dict[str, Any]) -> bool:
    """Whether the rows are pairs. The two losses have no common scale, so a mix is refused."""
    places: dict[bool, str] = {}
    for key, folder in (("data.path", prepared["train"]), ("data.eval", prepared["held_out"])):
        if not folder:
            continue
        cache = TokenCache.open(Path(folder))
        rows = np.flatnonzero(cache.column("targets"))
        layouts, firsts = np.unique(cache.column("layout")[rows], return_index=True)
        places = dict(zip(map(is_pair, layouts), cache.places(rows[firsts]), strict=True)) | places
        if len(places) > 1:
            raise UsageError(
                f"{places[True]} is a pair, and {places[False]} has a score. A job takes pairs or scores, not both. "
                "Train on one, and then train the result on the other.",
                key,
            )
    return True in places


def _label(init: str | None, config: PreTrainedConfig) -> str:
    """What the head's output is called. A trained head is kept, so it must have just one."""
    kind = kind_of_saved(config)
    names = list(config.id2label.values()) if kind and kind.pools else [ONE_LABEL]
    outputs = len(names)
    if init:
        adapter = SavedAdapter(Path(init))
        if not (of_adapter := outputs_of(adapter.layout)) and not (kind and kind.pools):
            raise UsageError(
                "this adapter has no head that scores. Merge it into its base with `zlaunch export --merge`, "
                "and give that as model.path.",
                "lora.init",
            )
        names = list(classifier_options(adapter.settings).get("id2label", {}).values()) or names
        outputs = of_adapter or outputs
    if outputs != 1:
        raise UsageError(
            f"its head has {outputs} outputs, and a reward model has one. Start from its base model.",
            "lora.init" if init else "model.path",
        )
    return str(names[0])
