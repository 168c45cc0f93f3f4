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
from zlaunch.data.text.rows import BadRow
from zlaunch.data.text.scored import ScoreEncoder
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
    if outputs != 1:
        has = f"a head of {outputs} outputs, and a reward model has one" if outputs else "no trained head that scores"
        raise UsageError(
            f"{source.place} has {has}. Give a reward model, such as the result of "
            "`task: reward`, or call this model in a reward function.",
            source.key_for("path"),
        )
    config.num_labels = 1
    config.get_text_config().pad_token_id = padding_token(config, tokenization.tokenizer)
    return files


class RewardModel(FrozenModel):
    """`is_chat` says whether the policy gets a text prompt as a user's turn."""

    def __init__(self, files: FrozenFiles, is_chat: bool, progress: Progress) -> None:
        super().__init__(files, "reward model", progress)
        config = self.module.config
        self.limit = position_limit(config)
        self._tokenizer = files.tokenization.tokenizer
        self._encoder = ScoreEncoder(self._tokenizer, self.limit)
        self._is_chat = is_chat and self._encoder.has_template
        # A text would otherwise lack the token at which the model has learnt to score it.
        self._closes_texts = not self._encoder.ending or _is_trained_here(Path(files.source.adapter or files.folder))
        # An encoder-decoder needs as many EOS tokens in each row of a pass.
        is_odd = config.model_type in SEES_PADDING or config.is_encoder_decoder
        self._most_rows = 1 if is_odd or config.get_text_config().pad_token_id is None else MOST_ROWS

    def identity(self) -> str:
        """Its template decides its scores too."""
        return digest_of([super().identity(), self._tokenizer.chat_template])

    def tokens(self, prompt: Any, completion: str) -> list[int]:
        """All the tokens that it is to score, however many. It raises BadRow if its template refuses them."""
        if isinstance(prompt, str) and self._is_chat:
            prompt = [{"role": "user", "content": prompt}]
        if not isinstance(prompt, str):
            if not self._encoder.has_template:
                raise BadRow("it has no chat template, and the prompt is a chat. Give its tokenizer one.")
            return self._encoder.tokens([*prompt, {"role": "assistant", "content": completion}])
        if self._closes_texts:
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

    def _passes(self, lengths: list[int]) -> Iterator[list[int]]:
        waiting = sorted(range(len(lengths)), key=lambda at: -lengths[at])
        while waiting:
            count = max(1, min(self._most_rows, MOST_TOKENS // lengths[waiting[0]]))
            yield waiting[:count]
            del waiting[:count]

    def _pass(self, rows: list[list[int]], device: torch.device, numbers: list[int]) -> list[float]:
        return scores_of(self.module, [rows[at] for at in numbers], device).tolist()


def _is_trained_here(folder: Path) -> bool:
    """Whether the model card is that of a result of `task: reward`."""
    card = folder / "README.md"
    lines = card.read_text("utf-8", "replace").splitlines() if card.is_file() else []
    return {"- zlaunch", "task: reward"} <= set(map(str.strip, lines))
