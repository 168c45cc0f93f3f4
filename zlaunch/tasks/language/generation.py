"""Greedy answers to many prompts at once, for a run's samples, `zlaunch eval` and `zlaunch sample`.

Each answer is the one that its prompt would get alone, up to rounding.
"""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from peft import PeftModel
from PIL.Image import Image
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from zlaunch.api import Answer, Runner
from zlaunch.data.text.encode import image_prompts
from zlaunch.data.text.vision import Vision, open_image
from zlaunch.progress import Progress
from zlaunch.tasks.language.model import generate, image_inputs, text_inputs
from zlaunch.tasks.language.padded_rows import padded_attention
from zlaunch.tasks.language.tokenizer import position_limit, stop_tokens

# A batch has at most so many rows, and so many tokens with its padding and its answers.
MOST_ROWS = 64
MOST_TOKENS = 8192


class Prompt(NamedTuple):
    tokens: list[int]
    # With images, the processor makes the same tokens from the text.
    text: str = ""
    images: Sequence[Image | str] = ()  # or their files


class Question(NamedTuple):
    """A held-out row's prompt, and the tokens of the answer that it is trained towards."""

    prompt: Prompt
    expected: list[int]
    where: str

    @classmethod
    def of(cls, record: dict[str, Any]) -> Self | None:
        """The last answer of a token cache's record, or of a pair's chosen side. Plain text asks nothing."""
        ends = list(itertools.accumulate(record["lengths"]))
        last = ends.index(record["split"])
        tokens, trained = (record[name][: ends[last]][-record["lengths"][last] :] for name in ("tokens", "trained"))
        start = record["prompt_lengths"][last]
        end = len(trained) - trained[::-1].index(True)
        if not start:
            return None
        return cls(Prompt(tokens[:start], *image_prompts(record)[last]), tokens[start:end], record["where"])


@dataclass(frozen=True)
class Generator:
    """Generates with a causal model or an encoder-decoder. Under ZeRO-3, every rank runs every batch."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    vision: Vision | None
    runner: Runner
    most_tokens: int  # of an answer

    def texts(self, prompts: Sequence[Prompt], progress: Progress) -> list[str]:
        return [self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in self._tokens(prompts, progress)]

    def answers(self, questions: Sequence[Question], progress: Progress) -> list[Answer]:
        """The texts keep their special tokens, which may be all that tells a right answer from a wrong one."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        whole = [question for question in questions if self._until_stop(question.expected) != question.expected]
        if endless := len(questions) - len(whole):
            progress.note(
                f"{endless:,} of {len(questions):,} expected answers lack their end, so exact_match leaves them out. "
                "If data.max_length cuts them, raise it."
            )
        expected = [self._until_stop(question.expected) for question in whole]
        if cut := sum(len(tokens) > self.most_tokens for tokens in expected):
            progress.note(
                f"{cut:,} of {len(expected):,} expected answers are longer than eval.max_new_tokens, so they can't "
                f"match. To allow for all, add eval.max_new_tokens={max(map(len, expected))}."
            )
        # One more token tells an answer that ends at the limit from one that only begins as the expected one does.
        most = self.most_tokens
        generated = replace(self, most_tokens=most + 1)._tokens([question.prompt for question in whole], progress)
        return [
            Answer(prompt.text or decode(prompt.tokens), decode(wanted), decode(got[:most]), where, len(got) > most)
            for (prompt, _, where), wanted, got in zip(whole, expected, generated, strict=True)
        ]

    def inputs(self, prompts: list[Prompt]) -> dict[str, Any]:
        side = "right" if self.model.config.is_encoder_decoder else "left"
        inputs = text_inputs(
            [prompt.tokens for prompt in prompts], self.tokenizer.eos_token_id, self.runner.device, side
        )
        if not (self.vision and prompts[0].images):
            return inputs
        images = [[open_image(one) if isinstance(one, str) else one for one in prompt.images] for prompt in prompts]
        processed = self.vision.inputs([prompt.text for prompt in prompts], images, padding_side=side)
        return inputs | image_inputs(processed, inputs["input_ids"], self.model.dtype)

    def _tokens(self, prompts: Sequence[Prompt], progress: Progress) -> list[list[int]]:
        """Each prompt's answer, without the token that ends it."""
        answers: dict[int, list[int]] = {}
        for numbers in self._batches(prompts):
            inputs = self.inputs([prompts[number] for number in numbers])
            work = partial(generate, self.model, inputs, self.tokenizer.eos_token_id, self.most_tokens)
            # A long prompt is alone in its batch. Others are padded on the left, and MOST_TOKENS bounds their masks.
            is_alone = len(numbers) == 1
            with padded_attention(self.model, inputs["input_ids"].shape[1:]) if is_alone else nullcontext():
                rows = self.runner.run(work)
            answers |= zip(numbers, map(self._until_stop, rows), strict=True)
            progress.advance(len(answers), len(prompts), "answers")
        return [answers[number] for number in range(len(prompts))]

    def _batches(self, prompts: Sequence[Prompt]) -> Iterator[list[int]]:
        """The prompts' numbers, in batches of similar length. The longest come first, as they need the most memory."""
        config = self.model.config
        stock = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        # A model that is told no positions may count the padding, or take it into its state. RWKV even mixes rows.
        takes_batches = config.is_encoder_decoder or "position_ids" in inspect.signature(stock.forward).parameters
        most_rows = MOST_ROWS if takes_batches else 1
        longest_padded = position_limit(config) - self.most_tokens

        def kind(number: int) -> tuple[bool, int]:
            """Near the model's last position, a longer prompt in the batch would cut the other answers short."""
            return bool(prompts[number].images), max(len(prompts[number].tokens), longest_padded)

        order = sorted(range(len(prompts)), key=lambda number: (kind(number), len(prompts[number].tokens)))
        for _, alike in itertools.groupby(reversed(order), kind):
            for first in alike:
                rows = min(most_rows, MOST_TOKENS // (len(prompts[first].tokens) + self.most_tokens))
                yield [first, *itertools.islice(alike, max(0, rows - 1))]  # noqa: B031 (it takes the rest in turns)

    def _until_stop(self, tokens: list[int]) -> list[int]:
        stops = {self.tokenizer.eos_token_id, *stop_tokens(self.model.generation_config)}
        return list(itertools.takewhile(lambda token: token not in stops, tokens))
