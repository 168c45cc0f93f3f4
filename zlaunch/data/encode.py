"""A row as sequences of tokens, with a mark on each token that the loss falls on."""

import json
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from transformers import PreTrainedTokenizerBase

from zlaunch.data.cells import BadRow
from zlaunch.data.chat import ChatTemplate
from zlaunch.data.layouts import Chat, Plain, Text
from zlaunch.data.reasoning import inlined, without_reasoning, without_tags
from zlaunch.data.tokens import Tokenizing, Tokens
from zlaunch.data.turns import Part, Turn
from zlaunch.data.vision import Vision
from zlaunch.spec.schema import DataSpec

NO_TEMPLATE = (
    "this row is a chat, and the model has no chat template. Use an instruct model, or set "
    "model.chat_template to a Jinja file, or to the word plain for User:/Assistant: turns."
)


@dataclass
class Encoded:
    """One sequence."""

    tokens: Tokens
    trained: bytearray  # by position, never by id, so that EOS keeps its label when it is also the padding
    text: str = ""  # the last prompt, which the processor is given with the images
    images: list[str] = field(default_factory=list)
    prompt_length: int = 0  # the tokens of `text`

    def add(self, tokens: Tokens, is_trained: bool) -> None:
        self.tokens += tokens
        self.trained += bytes([is_trained]) * len(tokens)


@dataclass
class EncodedRow:
    sequences: list[Encoded] = field(default_factory=list)  # each has something to train on
    is_chat: bool = False
    is_split: bool = False  # because of its length
    kept: int = 0  # trained tokens
    lost: int = 0  # those that lay past the length
    skipped_answers: int = 0


class Encoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        vision: Vision | None = None,
        data: DataSpec | None = None,
        stop_tokens: Sequence[int] = (),
    ) -> None:
        """`stop_tokens` are those at which the model's generation ends, beside the EOS."""
        self.data = data or DataSpec()
        self._tokenizer, self._vision, self._max_length = tokenizer, vision, max_length
        self._tokens = Tokenizing(tokenizer)
        special = self._tokens.special
        self._stop_tokens = list(dict.fromkeys([tokenizer.eos_token, *filter(None, map(special.get, stop_tokens))]))
        self._templates: dict[tuple[str, str], ChatTemplate] = {}

    def __call__(self, row: Text | Plain | Chat, as_chat: bool = False) -> EncodedRow:
        """With `as_chat`, a prompt and a completion are turns whatever `data.template` says."""
        if isinstance(row, Text):
            return self._text(row)
        if isinstance(row, Chat):
            return self._chat(row)
        if as_chat:
            return self._chat(row.as_chat())
        if row.is_rendered or not (self.data.template and self._has_template):
            return self._joined(row)
        return self._rendered(row) if self._template().is_rendered(row.prompt) else self._chat(row.as_chat())

    def prompt(self, question: str) -> str:
        """A chat that is waiting for its first answer."""
        chat = Chat([Turn.saying("user", question)]).with_system(self.data.system)
        return self._template().prompt(chat.turns)

    def question(self, text: str) -> list[int]:
        return self._framed(self.prompt(text)).tolist()

    def closing_token(self) -> int | None:
        """The token that a chat's answers are trained to end with."""
        try:
            return self._tokens.of(self._template().closing_token)[-1]
        except BadRow:
            return None

    @property
    def _has_template(self) -> bool:
        return bool(self._tokenizer.chat_template or self._vision)

    def _template(self, chat: Chat | None = None) -> ChatTemplate:
        if not self._has_template:
            raise BadRow(NO_TEMPLATE)
        tools, options = (chat.tools, chat.options) if chat else (None, {})
        text = self._vision.template if self._vision else self._tokenizer.get_chat_template(tools=tools)
        if (key := (text, json.dumps(options))) not in self._templates:
            self._templates[key] = ChatTemplate(
                text,
                self._tokenizer.special_tokens_map | options,
                self._stop_tokens,
                list(self._tokens.special.values()),
                self._vision.content_of if self._vision else None,
            )
        return self._templates[key]

    def _text(self, row: Text) -> EncodedRow:
        if not row.text.strip():
            return EncodedRow()
        whole = self._document(row.text, 0, ends=not row.continues)
        if self.data.overflow in ("truncate", "drop") or len(whole.tokens) <= self._max_length:
            return self._cut(whole, EncodedRow())
        encoded, leading = EncodedRow(is_split=True), self._tokens.leading[: self._max_length - 2]
        self._cut(Encoded(whole.tokens[: self._max_length], whole.trained[: self._max_length]), encoded)
        # Nothing predicts a sequence's first token, so each begins with the last one of the sequence before.
        for start in range(self._max_length, len(whole.tokens), step := self._max_length - len(leading) - 1):
            piece = Encoded(leading + whole.tokens[start - 1 : start], bytearray(len(leading) + 1))
            piece.add(whole.tokens[start : start + step], True)
            self._cut(piece, encoded)
        return encoded

    def _joined(self, row: Plain) -> EncodedRow:
        if not row.completion.strip():
            return EncodedRow()
        system = row.system or ("" if row.is_rendered else self.data.system)
        prompt = f"{system}\n\n{row.prompt}" if system else row.prompt
        start = 0 if self.data.train_on == "all" else len(prompt)
        return self._cut(self._document(prompt + row.completion, start), EncodedRow())

    def _document(self, text: str, start: int, ends: bool = True) -> Encoded:
        """Text with the tokenizer's own BOS and one EOS, trained from the character `start` on."""
        tokenizer = self._tokenizer
        if text.rstrip().endswith(tokenizer.eos_token):
            text = text.rstrip()
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        leading, tokens = array("i") if has_bos else self._tokens.leading, self._tokens.of(text)
        if ends and tokens[-1:].tolist() != [tokenizer.eos_token_id]:
            tokens.append(tokenizer.eos_token_id)
        untrained = min(self._tokens.count_before(text, start), len(tokens) - 1) if start else 0
        encoded = Encoded(leading + tokens[:untrained], bytearray(len(leading) + untrained))
        encoded.add(tokens[untrained:], True)
        return encoded

    def _rendered(self, row: Plain) -> EncodedRow:
        """The prompt is a server's already, so only the stop token may be missing."""
        if not row.completion.strip():
            return EncodedRow(is_chat=True)
        if row.system:
            raise BadRow("its prompt is rendered already, so its `system` has no place. Put it into the prompt.")
        closing = self._template().closing_token
        is_closed = row.completion.rstrip().endswith((closing, *self._stop_tokens))
        completion = row.completion.rstrip() if is_closed else row.completion + closing
        encoded = Encoded(array("i"), bytearray())
        encoded.add(self._framed(row.prompt), self.data.train_on == "all")
        encoded.add(self._tokens.completing(row.prompt, encoded.tokens, completion)[0], True)
        return self._cut(encoded, EncodedRow(is_chat=True))

    def _chat(self, chat: Chat) -> EncodedRow:
        template, data = self._template(chat), self.data
        if chat.images and data.train_on == "all":
            raise BadRow("this row has images, whose tokens can't be trained. Remove data.train_on: all.")
        chat = chat.with_system(data.system)
        if data.reasoning != "keep":
            chat = replace(
                chat, turns=list(map(inlined if data.reasoning == "inline" else without_reasoning, chat.turns))
            )
        answers = chat.answers[-1:] if data.train_on == "last_answer" else chat.answers
        encoded = EncodedRow(is_chat=True, skipped_answers=chat.empty_answers)
        if answers and not any(turn.role != "assistant" for turn in chat.turns[: answers[0]]):
            prompted = [n for n in answers if any(turn.role != "assistant" for turn in chat.turns[:n])]
            encoded.skipped_answers += len(answers) - len(prompted)  # no server renders a prompt of no turns
            answers = prompted
        for sequence in self._sequences(template, chat, answers, encoded):
            self._cut(sequence, encoded)
        return encoded

    def _sequences(self, template: ChatTemplate, chat: Chat, answers: list[int], row: EncodedRow) -> Iterator[Encoded]:
        """Answers share a sequence for as long as each prompt begins with all that went before it."""
        growing: _Growing | None = None
        start = first_new = 0
        for turn in answers:
            longer = self._answered(growing, template, chat, start, first_new, turn)
            questions = [n for n in range(start, turn) if chat.turns[n].role == "user"]
            if self.data.overflow == "split" and len(longer.sequence.tokens) > self._max_length and questions[1:]:
                start, row.is_split = questions[-1], True
                longer = self._answered(None, template, chat, start, start, turn)
            if growing and not longer.has_grown:
                yield growing.sequence
            growing, first_new = longer, turn + 1
        if growing:
            self._add_ending(growing, template, chat.window(start, len(chat.turns)))
            yield growing.sequence

    def _answered(
        self, before: "_Growing | None", template: ChatTemplate, chat: Chat, start: int, first_new: int, turn: int
    ) -> "_Growing":
        window = chat.window(start, turn + 1)
        turns = window.turns
        first_new = len(turns) - (turn + 1 - first_new) if first_new > start else 0
        prompt, completion = template.exchange(turns, chat.tools, first_new)
        if before and before.can_grow and prompt.startswith(before.text):
            sequence = Encoded(before.sequence.tokens[:], before.sequence.trained[:])
            sequence.add(self._tokens.following(prompt[len(before.text) :], before.stop_token), False)
        else:
            before, sequence = None, Encoded(array("i"), bytearray())
            sequence.add(self._framed(prompt), False)
        if self.data.train_on == "all":
            is_new_text = bool(before) or not first_new
            begins = len(before.text) if before else 0
            begins = (
                begins if is_new_text else template.start_of(turns[:-1], chat.tools, min(first_new, len(turns) - 2))
            )
            if is_new_text or first_new < len(turns) - 1:
                self._train_text(sequence, prompt, begins, turns[first_new:-1])
        sequence.text, sequence.images, sequence.prompt_length = prompt, window.images, len(sequence.tokens)
        tokens, is_as_joined = self._tokens.completing(prompt, sequence.tokens, completion)
        sequence.add(tokens, True)
        stop_token = self._tokens.special.get(tokens[-1], "")
        self._untrain(sequence, completion, turns[-1].parts, len(completion) - len(stop_token))
        return _Growing(sequence, prompt + completion, stop_token, is_as_joined and bool(stop_token), bool(before))

    def _add_ending(self, growing: "_Growing", template: ChatTemplate, chat: Chat) -> None:
        """What follows the last answer stays, so that the sequence is the whole chat as the template renders it."""
        sequence = growing.sequence
        if not growing.can_grow or chat.images != sequence.images:
            return
        try:
            whole = template.whole(chat.turns, chat.tools)
        except BadRow:
            return
        if whole.startswith(growing.text) and (ending := whole[len(growing.text) :]):
            sequence.add(self._tokens.following(ending, growing.stop_token), False)

    def _train_text(self, sequence: Encoded, text: str, start: int, turns: list[Turn]) -> None:
        """Trains the end of the sequence, which is `text` from `start` on, but for what these turns flag off."""
        first = len(sequence.tokens) - self._count_from(text, start)
        sequence.trained[first:] = b"\1" * (len(sequence.tokens) - first)
        parts = [Part(p.text, p.is_trained and not turn.is_flagged_off) for turn in turns for p in turn.parts]
        self._untrain(sequence, text, parts, len(text))

    def _untrain(self, sequence: Encoded, text: str, parts: list[Part], end: int) -> None:
        """Takes the parts that are flagged off out of the loss. The sequence ends with `text`, which holds them."""
        if all(part.is_trained for part in parts):
            return
        for part in reversed(parts):
            for piece in filter(str.strip, reversed(without_tags(part.text))):
                piece = piece if piece in text[:end] else piece.strip()
                if (found := text.rfind(piece, 0, end)) >= 0:
                    end = found
                    first, last = (len(sequence.tokens) - self._count_from(text, at) for at in (end, end + len(piece)))
                    if not part.is_trained:
                        sequence.trained[first:last] = bytes(last - first)
                elif not part.is_trained and re.sub(r"\s", "", piece) in re.sub(r"\s", "", text[:end]):
                    raise BadRow("the chat template rewrites a part that is flagged off. Flag the whole turn.")

    def _count_from(self, text: str, position: int) -> int:
        return len(self._tokens.of(text)) - self._tokens.count_before(text, position)

    def _framed(self, prompt: str) -> Tokens:
        """A processor adds the tokenizer's BOS to a chat that lacks it. A tokenizer alone does not."""
        adds_bos = self._vision and self._vision.adds_special_tokens(prompt)
        return (self._tokens.leading if adds_bos else array("i")) + self._tokens.of(prompt)

    def _cut(self, sequence: Encoded, row: EncodedRow) -> EncodedRow:
        """Adds to the row what fits of the sequence."""
        cut = self._max_length
        sequence.trained[0] = False  # nothing predicts the first token
        if self._vision and row.is_chat:
            self._expand_images(sequence, self._vision)
        row.kept += (kept := sequence.trained.count(1, 0, cut))
        row.lost += sequence.trained.count(1, cut)
        if kept:
            text = sequence.text if sequence.images else ""
            row.sequences.append(Encoded(sequence.tokens[:cut], sequence.trained[:cut], text, sequence.images))
        return row

    def _expand_images(self, sequence: Encoded, vision: Vision) -> None:
        """The processor is given the prompt alone, as it is by a server."""
        end = sequence.prompt_length
        tokens, trained, images_end = vision.expand(
            sequence.text, sequence.images, sequence.tokens[:end].tolist(), list(map(bool, sequence.trained[:end]))
        )
        if images_end > self._max_length:
            raise BadRow(
                f"its images reach to token {images_end:,}, and data.max_length is {self._max_length:,}. "
                "An image can't be cut: raise data.max_length, or make images smaller with model.processor."
            )
        sequence.tokens[:end], sequence.trained[:end] = array("i", tokens), bytes(trained)


@dataclass
class _Growing:
    """A chat's sequence so far, which the next answer may extend."""

    sequence: Encoded
    text: str
    stop_token: str
    can_grow: bool  # whether a later prompt that begins with this text also begins with these tokens
    has_grown: bool  # whether it holds the sequence before it
