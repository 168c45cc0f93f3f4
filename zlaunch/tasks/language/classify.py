"""Sequence classification: one label for each text, from the head of `AutoModelForSequenceClassification`."""

import inspect
import itertools
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from zlaunch.api import Answer, Batch, Runner
from zlaunch.cache import digest_of
from zlaunch.data.batches import Examples, batches
from zlaunch.data.text.cache import TokenCache
from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.framed import LABELLED_ROWS, LabelEncoder
from zlaunch.errors import UsageError, some_of
from zlaunch.models import pretrained
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.prompt_format import as_trained
from zlaunch.tasks.base import CPU, Activations, Inputs
from zlaunch.tasks.language import data
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.generation import MOST_ROWS, MOST_TOKENS
from zlaunch.tasks.language.kinds import is_bidirectional
from zlaunch.tasks.language.labels import choose_labels
from zlaunch.tasks.language.loss import cross_entropy, is_likeliest
from zlaunch.tasks.language.model import padded, text_inputs
from zlaunch.tasks.language.padded_rows import padded_attention
from zlaunch.tasks.language.rope import padded_rope
from zlaunch.tasks.language.tokenizer import Tokenization

# Padding changes the logits of these, through a convolution, a pooling or a token that must come last.
SEES_PADDING = frozenset({
    "big_bird", "canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "reformer", "t5gemma",
    "t5gemma2", "xlnet", "yoso",
})  # fmt: skip
_SET_BY_THE_TASK = {"num_labels", "id2label", "label2id", "problem_type", "pad_token_id"}


class HeadTask(LanguageTask):
    """A task whose model pools each text into one output for each of its inputs' "labels"."""

    problem_type: str  # as transformers names it

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, subsample: bool = False) -> Inputs:
        if given := spec.model.overrides.keys() & _SET_BY_THE_TASK:
            raise UsageError(
                f"the data and the tokenizer decide a classifier's {min(given)}. Remove it.", "model.overrides"
            )
        return super().prepare(spec, progress, subsample)

    @classmethod
    def tokenization_of(cls, spec: Spec, folder: Path, stored: dict[str, Any]) -> Tokenization:
        tokenization = Tokenization(spec, folder)
        config = tokenization.config = deepcopy(tokenization.config)
        config.id2label = dict(enumerate(stored["labels"]))
        config.label2id = {label: number for number, label in config.id2label.items()}
        config.problem_type = cls.problem_type
        if (token := padding_token(config, tokenization.tokenizer, tokenization.vocabulary)) is None:
            raise UsageError(
                f"{spec.model.path} has no padding token. Set pad_token in its tokenizer_config.json.", "model.path"
            )
        config.get_text_config().pad_token_id = token
        return tokenization

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        super().__init__(spec, inputs, progress)
        self.labels: list[str] = inputs["labels"]
        self.export_notes["labels"] = self.labels
        self.answers_in_training = True
        if self.model.config.model_type in SEES_PADDING:
            self.examples = _unpadded(self.examples)
            self.validation = self.validation and _unpadded(self.validation)
        self._keep_the_embeddings_padding()

    def check(self) -> None:
        if self.model.is_custom_code():
            with pretrained.remote_code_trial(self.spec.model), torch.no_grad():
                class_logits(self.model, {"tokens": [trial_tokens(self.model, 2)]}, CPU)

    @cached_property
    def activations(self) -> Activations:
        def trial(rows: list[list[int]]) -> torch.Tensor:
            return class_logits(self.model, {"tokens": [trial_tokens(self.model, len(row)) for row in rows]}, CPU)

        return self.traced(trial)

    def correct_tokens(self, batch: Batch, device: torch.device) -> None:
        return None

    def _keep_the_embeddings_padding(self) -> None:
        """An embedding never trains its padding's row. The token that now pads may close every turn, so it must."""
        stored = getattr(self.tokenization.overrides.config.get_text_config(), "pad_token_id", None)
        padding = self.model.config.get_text_config().pad_token_id
        for module in self.model.modules() if stored != padding else ():
            if isinstance(module, torch.nn.Embedding) and module.padding_idx == padding:
                module.padding_idx = stored if stored in range(module.num_embeddings) else None


class Classify(HeadTask):
    """`task: classify`. An example has "tokens", "token_types" and "label", and is one target."""

    row_format = LABELLED_ROWS
    measures: tuple[str, ...] = ("accuracy",)
    problem_type = "single_label_classification"

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, subsample: bool = False) -> Inputs:
        """Also returns "labels", in the order of the head's outputs."""
        inputs = super().prepare(spec, progress, subsample)
        config = Tokenization(spec, Path(inputs["model"])).config
        if config.is_encoder_decoder:
            for folder in filter(None, (inputs["data"]["train"], inputs["data"]["held_out"])):
                _check_eos_counts(TokenCache.open(Path(folder)), config.eos_token_id)
        is_sample = any(scale > 1 for scale in inputs["data"]["scales"])
        return inputs | {"labels": choose_labels(spec, inputs, config, progress, is_sample)}

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        super().__init__(spec, inputs, progress)
        self.described["Labels"] = f"{len(self.labels):,}: {some_of((label[:40] for label in self.labels), 10)}"

    def identity(self) -> dict[str, str]:
        identity = super().identity()
        trained, _ = data.split(self.spec, self._data)
        labels = TokenCache.open(Path(self._data["train"])).column("label")[trained].tolist()
        return identity | {"data": digest_of([identity["data"], self.labels, labels])}

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        logits = class_logits(self.model, batch.examples, device)
        numbers = [self.model.config.label2id[label] for label in batch.examples["label"]]
        targets = torch.tensor(numbers).to(device, non_blocking=True)
        batch.measured["accuracy"] = is_likeliest(logits, targets).sum()
        return cross_entropy(logits, targets).sum()

    def sample(self, prompts: list[str], runner: Runner) -> list[str]:
        return labels_of(self.model, examples_of(prompts, self.tokenization.encoder), runner, Progress())

    def answers(self, rows: list[int], runner: Runner, progress: Progress) -> list[Answer]:
        examples = list(self._validation_records(rows))
        given = labels_of(self.model, examples, runner, progress)
        decode = self.tokenization.tokenizer.decode
        return [
            Answer(decode(example["tokens"]), example["label"], label, example["where"])
            for example, label in zip(examples, given, strict=True)
        ]


def class_logits(model: PreTrainedModel, examples: dict[str, Any], device: torch.device) -> torch.Tensor:
    """Each example's logits. The stock model pools once for a row of the batch, so rows are padded and never packed."""
    inputs = text_inputs(examples["tokens"], model.config.get_text_config().pad_token_id or 0, device)
    accepted = inspect.signature(model.forward).parameters
    if any(examples.get("token_types", ())) and "token_type_ids" in accepted:
        given = zip(examples["token_types"], examples["tokens"], strict=True)
        inputs["token_type_ids"] = padded([types or [0] * len(tokens) for types, tokens in given], 0, device)
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    lengths = [len(row) for row in examples["tokens"]]
    with padded_attention(model, lengths), padded_rope(model, lengths):
        return model(**inputs, return_dict=True).logits


def scores_of(
    model: PreTrainedModel, rows: list[list[int]], device: torch.device, token_types: Sequence[Any] = ()
) -> torch.Tensor:
    """A reward model's fp32 score of each row, from one padded pass."""
    return class_logits(model, {"tokens": rows, "token_types": token_types}, device)[:, 0].float()


def trial_tokens(model: PreTrainedModel, length: int) -> list[int]:
    """A row that any classifier takes. An encoder-decoder pools at its one EOS."""
    last = model.config.eos_token_id if model.config.is_encoder_decoder else 0
    return [last + 1] * (length - 1) + [last]


def examples_of(texts: Iterable[str], encoder: RowEncoder) -> list[dict[str, Any]]:
    """The texts as `labels_of` takes them, tokenized as training rows are."""
    assert isinstance(encoder, LabelEncoder)
    framed = (encoder.framed(as_trained(text, encoder.data))[0] for text in texts)
    return [{"tokens": one["input_ids"], "token_types": one.get("token_type_ids")} for one in framed]


def labels_of(model: PreTrainedModel, examples: list[dict[str, Any]], runner: Runner, progress: Progress) -> list[str]:
    """Each example's likeliest label."""
    return [model.config.id2label[int(np.argmax(one))] for one in each_logits(model, examples, runner, progress)]


def each_logits(
    model: PreTrainedModel, examples: list[dict[str, Any]], runner: Runner, progress: Progress
) -> list[list[float]]:
    """Each example's logits, with no gradients. A batch holds examples of one length, so none is padded."""
    lengths = [len(example["tokens"]) for example in examples]
    logits: dict[int, list[float]] = {}
    for length, alike in itertools.groupby(sorted(range(len(examples)), key=lengths.__getitem__), lengths.__getitem__):
        for numbers in batches(list(alike), max(1, min(MOST_ROWS, MOST_TOKENS // length))):
            columns = {name: [examples[number].get(name) for number in numbers] for name in ("tokens", "token_types")}
            found = runner.run(partial(class_logits, model, columns, runner.device)).float().tolist()
            logits |= zip(numbers, found, strict=True)
            progress.advance(len(logits), len(examples), "answers")
    return [logits[number] for number in range(len(examples))]


def _check_eos_counts(cache: TokenCache, eos: int) -> None:
    """An encoder-decoder pools at its last EOS, and fails on a batch whose rows do not have equally many."""
    rows = np.flatnonzero(cache.column("targets"))
    ends = np.cumsum(cache.column("size"))
    places = np.flatnonzero(cache.flat("tokens").to_numpy() == eos)
    counts = np.bincount(ends.searchsorted(places, "right"), minlength=len(ends))[rows]
    if len(odd := rows[counts != np.bincount(counts).argmax()]):
        raise UsageError(
            f"{cache.places(odd[:1])[0]}: this model needs as many EOS tokens in this row as in the others. "
            "Take that token out of its text, and give a text_pair in all rows or in none."
        )


def _unpadded(examples: Examples) -> Examples:
    """These examples, in micro-batches of one length."""
    return replace(examples, shapes=examples.sizes)


def padding_token(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, vocabulary: int | None = None
) -> int | None:
    """A decoder pools at the last token that is not its config's padding, so that must be the tokenizer's too."""
    text = config.get_text_config()
    # RoBERTa, for one, counts its positions from its own.
    first = getattr(text, "pad_token_id", None) if config.is_encoder_decoder or is_bidirectional(config) else None
    tokens = (first, tokenizer.pad_token_id, tokenizer.eos_token_id)
    return next((token for token in tokens if token is not None and token < (vocabulary or text.vocab_size)), None)
