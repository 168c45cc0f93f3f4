"""A frozen reward model in GRPO's engine. It scores each prompt with its completion, as TRL's GRPOTrainer does."""

import itertools
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zlaunch.adapters.saved import SavedAdapter
from zlaunch.api import Runner
from zlaunch.cache import digest_of
from zlaunch.compat.huggingface import attention_implementation
from zlaunch.data.text.layouts import PromptCompletion
from zlaunch.data.text.rows import BadRow, turns_of
from zlaunch.data.text.scored import SCORES_CHATS, ScoreEncoder
from zlaunch.errors import UsageError
from zlaunch.models.classifier import outputs_of
from zlaunch.models.overrides import overrides_of_adapter
from zlaunch.models.pretrained import explain_load_errors
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.frozen import FrozenSpec
from zlaunch.tasks.base import FP32
from zlaunch.tasks.language.classify import SEES_PADDING, padding_token, scores_of
from zlaunch.tasks.language.frozen import FrozenFiles, FrozenModel
from zlaunch.tasks.language.kinds import CLASSIFIER, REWARD, kind_of_saved
from zlaunch.tasks.language.shape import Shape
from zlaunch.tasks.language.tokenizer import position_limit, read_tokenizer

# A pass takes at most so many rows and padded tokens, or else one row. Neither depends on the ranks.
MOST_ROWS = 16
MOST_TOKENS = 4096


def reward_files(job: Spec, source: FrozenSpec, folder: str | None = None) -> FrozenFiles:
    """The config and tokenizer of a model that has one output, as its adapter changes them if it is one."""
    adapter = SavedAdapter(Path(source.adapter)) if source.adapter else None
    if adapter:
        source = source._replace(model=source.model.but(overrides=overrides_of_adapter(adapter.settings)))
    files = FrozenFiles(job, source, CLASSIFIER, folder)
    tokenization = files.tokenization
    config = tokenization.config = deepcopy(tokenization.config)
    kind = kind_of_saved(config)
    outputs = config.num_labels if kind in (CLASSIFIER, REWARD) or config.num_labels == 1 else 0
    if adapter:
        outputs = outputs_of(adapter.layout) or outputs
        if Path(source.adapter, "tokenizer_config.json").exists():
            with source.blamed(), explain_load_errors(source.model, "tokenizer"):
                tokenization.tokenizer = read_tokenizer(Path(source.adapter), source.model.trust_remote_code)
            if any(info.shape[:1] == (len(tokenization.tokenizer),) for info in adapter.layout.values()):
                tokenization.vocabulary = max(tokenization.vocabulary, len(tokenization.tokenizer))  # It added tokens.
    if outputs != 1:
        has = f"a head of {outputs} outputs, and a reward model has one" if outputs else "no trained head that scores"
        raise UsageError(
            f"{source.place} has {has}. Give a reward model, such as the result of "
            "`task: reward`, or call this model in a reward function.",
            source.key_for("path"),
        )
    config.num_labels = 1
    text = config.get_text_config()
    # It has learnt to score the last token before this one. An adapter's config is only its base's.
    if adapter or getattr(text, "pad_token_id", None) not in range(tokenization.vocabulary):
        text.pad_token_id = padding_token(config, tokenization.tokenizer, tokenization.vocabulary)
    return files


class RewardModel(FrozenModel):
    """A text prompt is a user's turn if it was in this model's training. Where that is not known, `is_chat` decides."""

    def __init__(self, files: FrozenFiles, is_chat: bool, progress: Progress) -> None:
        super().__init__(files, "reward model", progress)
        config = self.module.config
        self.limit = position_limit(config)
        self._tokenizer = files.tokenization.tokenizer
        self._encoder = ScoreEncoder(self._tokenizer, self.limit)
        self._scores_chats: bool | None = self._tokenizer.init_kwargs.get(SCORES_CHATS)
        self._is_chat = self._encoder.has_template and (is_chat if self._scores_chats is None else self._scores_chats)
        # An encoder-decoder needs as many EOS tokens in each row of a pass.
        is_odd = config.model_type in SEES_PADDING or config.is_encoder_decoder
        self._most_rows = 1 if is_odd or config.get_text_config().pad_token_id is None else MOST_ROWS

    def identity(self) -> str:
        """Its template decides its scores too."""
        return digest_of([super().identity(), self._tokenizer.chat_template, self._scores_chats])

    def tokens(self, prompt: Any, completion: str) -> list[int]:
        """All the tokens that it is to score, however many. It raises BadRow if its template refuses them."""
        if not isinstance(prompt, str):
            return self._chat_tokens(prompt, completion)
        if self._is_chat and self._encoder.is_rendered(prompt):
            return self._encoder.answered(PromptCompletion(prompt, completion)).tolist()
        if self._is_chat:
            return self._chat_tokens([{"role": "user", "content": prompt}], completion)
        # A text would otherwise lack the token at which the model has learnt to score it.
        if self._scores_chats is not None or not self._encoder.ending:
            return self._encoder.tokens(prompt + completion)
        return self._tokenizer(prompt + completion, add_special_tokens=False, verbose=False)["input_ids"]

    def scores(self, rows: list[list[int]], runner: Runner) -> list[float]:
        """Each row's score, on all ranks. One that is too long keeps its first token and its end."""
        rows = [row if len(row) <= self.limit else row[:1] + row[1 - self.limit :] for row in rows]
        passes = list(self._passes([len(row) for row in rows]))
        scores = runner.map(partial(self._pass, rows, runner.device), passes)
        by_row = dict(zip(itertools.chain(*passes), itertools.chain(*scores), strict=True))
        return [by_row[at] for at in range(len(rows))]

    def pass_bytes(self, longest: int, dtype: torch.dtype) -> int:
        """The memory of a pass, where a text has up to `longest` tokens."""
        config = self.module.config
        shape = Shape.of(config)
        block = (8 * shape.width + 3 * shape.inner_width) * dtype.itemsize
        # Each two tokens have an entry in the mask, and in eager attention a score for each head.
        pair = shape.heads * 3 * FP32 if attention_implementation(config).startswith("eager") else 1 + dtype.itemsize
        longest = min(longest, self.limit)
        return max(longest, min(MOST_TOKENS, self._most_rows * longest)) * (block + longest * pair)

    def _chat_tokens(self, messages: list[Any], completion: str) -> list[int]:
        *before, last = turns = turns_of(messages, "prompt")
        if self._scores_chats is False:
            if [turn.role for turn in turns] not in (["user"], ["system", "user"]):
                raise BadRow("it was trained on plain texts, and the prompt has several turns. Train it on chats.")
            return self._encoder.tokens("\n\n".join(turn.content for turn in turns) + completion)
        if not self._encoder.has_template:
            raise BadRow("it has no chat template, and the prompt is a chat. Give its tokenizer one.")
        if last.role == "assistant":  # The policy has continued this turn.
            messages, completion = [turn.message() for turn in before], last.content + completion
        return self._encoder.tokens([*messages, {"role": "assistant", "content": completion}])

    def _passes(self, lengths: list[int]) -> Iterator[list[int]]:
        waiting = sorted(range(len(lengths)), key=lambda at: -lengths[at])
        while waiting:
            count = max(1, min(self._most_rows, MOST_TOKENS // lengths[waiting[0]]))
            yield waiting[:count]
            del waiting[:count]

    def _pass(self, rows: list[list[int]], device: torch.device, numbers: list[int]) -> list[float]:
        return scores_of(self.module, [rows[at] for at in numbers], device).tolist()
