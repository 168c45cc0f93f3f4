"""Rows for classifiers and encoder-decoders, which read a text whole, between their tokenizer's own special tokens."""

import re
from array import array
from dataclasses import dataclass
from typing import Any

from zlaunch.data.text.chat import TokenSequence
from zlaunch.data.text.encode import EncodedRow, RowEncoder
from zlaunch.data.text.layouts import Chat, Document, NoQuestion, PromptCompletion, RowFormat
from zlaunch.data.text.rows import BadRow, Row, text_of

MAX_CHARACTERS = 1_000_000  # A tokenizer takes about 200 bytes for each.


@dataclass
class Labelled(Document):
    label: str = ""
    pair: str = ""  # the second text, if there are two


def parse_labelled(row: Row) -> list[Labelled]:
    text, label = (
        next(name for name in names if name in row) for names in (("text", "prompt"), ("label", "completion"))
    )
    parsed = Labelled(text_of(row[text], text), pair=text_of(row.get("text_pair"), "text_pair"))
    if not parsed.text.strip():
        raise NoQuestion
    if isinstance(row[label], list):
        raise BadRow(f"`{label}` is a list, and a classifier takes one label a row. Choose one.")
    # pandas writes whole numbers as 1.0 once a column has an empty cell.
    parsed.label = re.sub(r"^(-?\d+)\.0$", r"\1", text_of(row[label], label).strip())
    return [parsed]


_LAYOUTS = {
    f"{text}/{label}": {text, label} for label in ("label", "completion") for text in ("text", "prompt")
}  # fmt: skip
LABELLED_ROWS = RowFormat(
    required=_LAYOUTS,
    optional={layout: {"text_pair"} for layout in _LAYOUTS},
    parse=parse_labelled,
    usual_columns="text and label",
    imitates=False,
    is_one_target=True,
)


class FramingEncoder(RowEncoder):
    is_causal = False

    def framed(self, *texts: str, as_target: bool = False) -> tuple[dict[str, Any], int]:
        """What the tokenizer makes of one text or two, and how many tokens it has cut off to fit `data.max_length`."""
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise BadRow(f"it has over {MAX_CHARACTERS:,} characters. Shorten it.")
        self._tokens.of("".join(texts))  # It refuses half of a character.
        names = ("text_target",) if as_target else ("text", "text_pair")
        given = dict(zip(names, texts, strict=False))
        whole = self._tokenizer(**given, verbose=False)
        if len(whole["input_ids"]) <= self._max_length:
            return whole, 0
        kept = self._tokenizer(**given, truncation=True, max_length=self._max_length)
        if len(kept["input_ids"]) > self._max_length or set(kept["input_ids"]) <= set(self._tokens.special):
            raise BadRow(f"none of its text fits in {self._max_length} tokens. Raise data.max_length.")
        return kept, len(whole["input_ids"]) - len(kept["input_ids"])


class LabelEncoder(FramingEncoder):
    """A record has the text's tokens, none of them trained, and its `label`."""

    def __call__(self, row: Document | PromptCompletion | Chat, as_chat: bool = False) -> EncodedRow:
        assert isinstance(row, Labelled)
        if not row.label:
            return EncodedRow()
        inputs, cut = self.framed(row.text, row.pair) if row.pair else self.framed(row.text)
        sequence = TokenSequence.untrained(array("i", inputs["input_ids"]))
        fields = {"label": row.label, "token_types": inputs.get("token_type_ids", [])}
        return EncodedRow([sequence], kept=1, is_truncated=bool(cut), fields=fields)

    def question(self, text: str) -> list[int]:
        return self.framed(text)[0]["input_ids"]


class Seq2SeqEncoder(FramingEncoder):
    """A record has the encoder's tokens, and then the decoder's, which are the trained ones."""

    def __call__(self, row: Document | PromptCompletion | Chat, as_chat: bool = False) -> EncodedRow:
        if isinstance(row, Document):
            raise BadRow("it is plain text, and an encoder-decoder needs a prompt and a completion. See data.columns.")
        row = _only_exchange(row) if isinstance(row, Chat) else row
        if not row.completion.strip():
            return EncodedRow()
        source, cut = self.framed(row.prompt if row.is_formatted else self._with_system(row.prompt, row.system))
        target, lost = self.framed(self._completion_of(row), as_target=True)
        tokens = array("i", target["input_ids"])
        if self._tokenizer.eos_token_id not in tokens:  # Or the model would never learn to stop.
            tokens = tokens[: self._max_length - 1] + array("i", [self._tokenizer.eos_token_id])
        sequence = TokenSequence.untrained(array("i", source["input_ids"]))
        sequence.prompt_length = len(sequence.tokens)
        sequence.add(tokens, True)
        return EncodedRow([sequence], kept=len(tokens), lost=lost, is_truncated=bool(cut))

    def question(self, text: str) -> list[int]:
        return self.framed(self._with_system(text))[0]["input_ids"]

    def _with_system(self, prompt: str, system: str = "") -> str:
        return "\n\n".join(filter(None, [system or self.data.system, prompt]))


def _only_exchange(chat: Chat) -> PromptCompletion:
    turns = chat.turns[chat.has_system :]
    is_one_exchange = [turn.role for turn in turns] == ["user", "assistant"]
    if not is_one_exchange or chat.tools or chat.options or turns[1].makes_calls:
        raise BadRow("an encoder-decoder takes one question and its answer, with no tools. Give it a causal model.")
    question, answer = turns
    if chat.answers and not all(part.is_trained for part in answer.parts):
        raise BadRow(
            "a part of its answer is flagged off, and an encoder-decoder trains on all of it. Remove the flag."
        )
    system = chat.turns[0].content if chat.has_system else ""
    return PromptCompletion(
        question.content, answer.content if chat.answers else "", system, reasoning=answer.reasoning
    )
