"""A row as sequences of tokens, with a mark on each token that the loss falls on."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from transformers import PreTrainedTokenizerBase

from zlaunch.data.answers import Answers
from zlaunch.data.cells import BadRow
from zlaunch.data.chat import ChatTemplate
from zlaunch.data.layouts import Chat, Plain, Text
from zlaunch.data.reasoning import inlined, without_reasoning
from zlaunch.data.stand_ins import QUESTION
from zlaunch.data.tokens import Encoded, Tokenizing, Tokens
from zlaunch.data.turns import Part, Turn
from zlaunch.data.vision import Vision
from zlaunch.spec.schema import DataSpec

NO_TEMPLATE = (
    "this row is a chat, and the model has no chat template. Use an instruct model, or set "
    "model.chat_template to a Jinja file, or to the word plain for User:/Assistant: turns."
)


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
        self._tokenizer = tokenizer
        self._vision = vision
        self._max_length = max_length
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
            template = ChatTemplate(
                text,
                self._tokenizer.special_tokens_map | options,
                self._vision.content_of if self._vision else None,
                self._stop_tokens,
                list(self._tokens.special.values()),
            )
            # A switch that the template lacks loses nothing, but text does.
            if lost := [name for name in template.unread(options) if options[name] and options[name] is not True]:
                raise BadRow(
                    f"its `chat_template_kwargs` has `{lost[0]}`, which the chat template does not read. "
                    "To train without them, set data.columns to {chat_template_kwargs: ignore}."
                )
            self._templates[key] = template
        return self._templates[key]

    def _text(self, row: Text) -> EncodedRow:
        if not row.text.strip():
            return EncodedRow()
        whole = self._document(row.text, 0, ends=not row.continues)
        splits = row.is_running or self.data.overflow in ("auto", "split")
        if not splits or len(whole.tokens) <= self._max_length:
            return self._cut(whole, EncodedRow())
        encoded = EncodedRow(is_split=True)
        leading = self._tokens.leading[: self._max_length - 2]
        self._cut(Encoded(whole.tokens[: self._max_length], whole.trained[: self._max_length]), encoded)
        # Nothing predicts a sequence's first token, so each begins with the last one of the sequence before.
        for start in range(self._max_length, len(whole.tokens), step := self._max_length - len(leading) - 1):
            piece = Encoded.untrained(leading + whole.tokens[start - 1 : start])
            piece.add(whole.tokens[start : start + step], True)
            self._cut(piece, encoded)
        return encoded

    def _joined(self, row: Plain) -> EncodedRow:
        if not row.completion.strip():
            return EncodedRow()
        system = row.system or ("" if row.is_rendered else self.data.system)
        prompt = f"{system}\n\n{row.prompt}" if system else row.prompt
        text = prompt + self._completion_of(row)
        if self.data.train_on == "all":
            return self._cut(self._document(text, 0), EncodedRow())
        if row.is_rendered or not self.data.template:  # as one text, as TRL joins them
            return self._cut(self._document(text, len(prompt)), EncodedRow())
        tokens = self._document(prompt, 0, ends=False).tokens
        return self._cut(self._completed(prompt, tokens, text[len(prompt) :], self._tokenizer.eos_token), EncodedRow())

    def _completion_of(self, row: Plain) -> str:
        """Where there is no template to place its reasoning."""
        answer = self._with_reasoning(Turn("assistant", [Part(row.completion, True)], row.reasoning.strip()))
        if answer.reasoning:
            raise BadRow(
                "it has reasoning, and no chat template gives that a place. Set data.reasoning: inline to put it in "
                "<think> tags before the answer, or data.reasoning: drop."
            )
        return answer.content

    def _with_reasoning(self, turn: Turn) -> Turn:
        if self.data.reasoning == "keep":
            return turn
        return inlined(turn) if self.data.reasoning == "inline" else without_reasoning(turn)

    def _completed(self, prompt: str, tokens: Tokens, completion: str, closing: str) -> Encoded:
        """The prompt keeps the tokens that it has alone, as it will when it is served."""
        is_closed = completion.rstrip().endswith((closing, *self._stop_tokens))
        completion = completion.rstrip() if is_closed else completion + closing
        encoded = Encoded(array("i"), bytearray())
        encoded.add(tokens, self.data.train_on == "all")
        encoded.add(self._tokens.completing(prompt, tokens, completion)[0], True)
        return encoded

    def _document(self, text: str, start: int, ends: bool = True) -> Encoded:
        """Text with the tokenizer's own BOS and one EOS, trained from the character `start` on."""
        tokenizer = self._tokenizer
        if text.rstrip().endswith(tokenizer.eos_token):
            text = text.rstrip()
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        leading = array("i") if has_bos else self._tokens.leading
        tokens = self._tokens.of(text)
        if ends and tokens[-1:].tolist() != [tokenizer.eos_token_id]:
            tokens.append(tokenizer.eos_token_id)
        untrained = min(self._tokens.count_before(text, start), len(tokens) - 1) if start else 0
        encoded = Encoded.untrained(leading + tokens[:untrained])
        encoded.add(tokens[untrained:], True)
        return encoded

    def _rendered(self, row: Plain) -> EncodedRow:
        """The prompt is a server's already, so only the stop token may be missing."""
        if not row.completion.strip():
            return EncodedRow(is_chat=True)
        if row.system:
            raise BadRow("its prompt is rendered already, so its `system` has no place. Put it into the prompt.")
        template = self._template()
        bos = self._tokenizer.bos_token or ""
        lacks_bos = template.prompt([QUESTION]).startswith(bos) and not row.prompt.startswith(bos)
        prompt = bos + row.prompt if lacks_bos else row.prompt
        encoded = self._completed(prompt, self._framed(prompt), self._completion_of(row), template.closing_token)
        return self._cut(encoded, EncodedRow(is_chat=True))

    def _chat(self, chat: Chat) -> EncodedRow:
        template = self._template(chat)
        data = self.data
        if chat.images and data.train_on == "all":
            raise BadRow("this row has images, whose tokens can't be trained. Remove data.train_on: all.")
        chat = chat.with_system(data.system)
        chat = replace(chat, turns=list(map(self._with_reasoning, chat.turns)))
        asked = chat.answers[-1:] if data.train_on == "last_answer" else chat.answers
        # No server renders a prompt for an answer that opens the chat.
        opening = next((n for n, turn in enumerate(chat.turns) if turn.role != "assistant"), len(chat.turns))
        prompted = [turn for turn in asked if turn > opening]
        encoded = EncodedRow(is_chat=True, skipped_answers=chat.empty_answers + len(asked) - len(prompted))
        answers = Answers(
            replace(chat, answers=prompted),
            template,
            self._tokens,
            self._framed,
            self._max_length,
            trains_prompts=data.train_on == "all",
            splits=data.overflow == "split",
        )
        for sequence in answers.sequences():
            self._cut(sequence, encoded)
        encoded.lost += answers.lost
        encoded.is_split = answers.is_split
        return encoded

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
        sequence.tokens[:end] = array("i", tokens)
        sequence.trained[:end] = bytes(trained)
