"""A row as tokens, with a mark on each token that the loss falls on."""

import itertools
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

from zlaunch.data.chat import RenderedChat, Span
from zlaunch.data.layouts import BadRow, Chat, Plain
from zlaunch.data.vision import Vision


@dataclass
class Encoded:
    tokens: list[int]
    trained: list[bool]  # by position, never by id, so that EOS keeps its label when it is also the padding
    truncated: bool = False
    text: str = ""  # what the processor is given with the images, if there are any
    images: list[str] = field(default_factory=list)


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int, vision: Vision | None = None) -> None:
        self._tokenizer, self._vision = tokenizer, vision
        self._max_length = max_length
        self._eos = tokenizer.eos_token_id
        added = {token for token, text in tokenizer.added_tokens_decoder.items() if str(text).strip()}
        self._special = added | set(tokenizer.all_special_ids)

    def __call__(self, row: Plain | Chat) -> Encoded:
        try:
            whole = self._plain(row) if isinstance(row, Plain) else self._chat(row)
        except (TypeError, UnicodeEncodeError) as error:
            raise BadRow("its text holds half of a character, such as a lone \\ud83d. Remove it.") from error
        cut, tokens, trained = self._max_length, whole.tokens, whole.trained
        images = row.images if isinstance(row, Chat) and row.answers else []
        if self._vision:
            tokens, trained, images_end = self._vision.expand(whole.text, images, tokens, trained)
            if images_end > cut:
                raise BadRow(
                    f"its images reach to token {images_end:,}, and data.max_length is {cut:,}. An image can't be cut: "
                    "raise data.max_length, or make images smaller with model.processor."
                )
        # Nothing predicts the first token.
        return Encoded(tokens[:cut], [False, *trained[1:cut]], len(tokens) > cut, whole.text * bool(images), images)

    def question(self, text: str) -> list[int]:
        """The tokens of a chat that is waiting for its first answer."""
        rendered = RenderedChat(Chat([{"role": "user", "content": text}], [], None), self._tokenizer, self._vision)
        return self._tokenizer(prompt := rendered.prompt(), add_special_tokens=self._frames(prompt))["input_ids"]

    def closing_token(self) -> int | None:
        """The token that a chat's answers are trained to end with."""
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        try:
            encoded = self._chat(Chat(turns, answers=[1], tools=None))
        except BadRow:
            return None
        trained = itertools.compress(encoded.tokens, encoded.trained)
        return next((token for token in reversed(list(trained)) if token in self._special), None)

    def _plain(self, row: Plain) -> Encoded:
        if not row.completion.strip():
            return Encoded([self._eos], [False])
        text = row.prompt + row.completion
        # Text that was rendered beforehand has its own BOS and EOS.
        if text.rstrip().endswith(self._tokenizer.eos_token):
            text = text.rstrip()
        has_bos = bool(self._tokenizer.bos_token) and text.startswith(self._tokenizer.bos_token)
        encoded = self._mark(text, [(len(row.prompt), len(text))], add_special_tokens=not has_bos)
        if encoded.tokens[-1:] != [self._eos]:
            encoded.tokens.append(self._eos)
            encoded.trained.append(True)
        encoded.trained[-1] = True
        return encoded

    def _chat(self, row: Chat) -> Encoded:
        if not self._tokenizer.chat_template and not self._vision:
            raise BadRow(
                "this row is a chat, and the model has no chat template. Use an instruct model, or set "
                "model.chat_template to a Jinja file, or to the word plain for User:/Assistant: turns."
            )
        if not row.answers:
            return Encoded([self._eos], [False])
        rendered = RenderedChat(row, self._tokenizer, self._vision)
        encoded = self._mark(rendered.text, rendered.answers(), self._frames(rendered.text))
        encoded.text = rendered.text
        tokens, trained = encoded.tokens, encoded.trained
        ends = [at + 1 for at in range(len(tokens)) if trained[at] and not any(trained[at + 1 : at + 2])]
        for end in ends:
            last = end - 1
            while last and trained[last - 1] and self._is_space(tokens[last]):
                last -= 1
            if tokens[last] in self._special:
                if not rendered.marked:  # the line break after the closing token belongs to the next turn
                    trained[last + 1 : end] = [False] * (end - last - 1)
            elif end == len(tokens):  # a template that closes no turn would never teach the model to stop
                tokens.append(self._eos)
                trained.append(True)
                encoded.text += self._tokenizer.eos_token
            elif tokens[end] == self._eos:
                trained[end] = True
        return encoded

    def _frames(self, chat: str) -> bool:
        return bool(self._vision and self._vision.adds_special_tokens(chat))

    def _is_space(self, token: int) -> bool:
        return token not in self._special and not self._tokenizer.decode([token]).strip()

    def _mark(self, text: str, spans: Iterable[Span], add_special_tokens: bool) -> Encoded:
        """The text is tokenised whole, as it will be in use. A token belongs to the span that it ends in."""
        options = {"add_special_tokens": add_special_tokens, "verbose": False}
        encoding = self._tokenizer(text, return_offsets_mapping=self._tokenizer.is_fast, **options)
        tokens = encoding["input_ids"]
        ends = [end for _, end in encoding.get("offset_mapping", [])]
        while ends and not ends[-1]:  # tokens that the tokenizer appends stand for no text
            ends.pop()

        def tokens_before(position: int) -> int:
            if self._tokenizer.is_fast:
                return bisect_right(ends, position)
            return len(commonprefix([self._tokenizer(text[:position], **options)["input_ids"], tokens]))

        trained = [False] * len(tokens)
        for span in spans:
            start, end = map(tokens_before, span)
            if start >= self._max_length:
                break  # finding a span renders the chat again, so stop at the cut
            trained[start:end] = [True] * (end - start)
        return Encoded(tokens, trained)
