"""Rows for reward models: pairs, or texts with a score. Each text has the tokens that a user of the result gives it."""

import math
from array import array
from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix

from zlaunch.data.text.chat import Tokens, TokenSequence
from zlaunch.data.text.encode import EncodedRow
from zlaunch.data.text.framed import FramingEncoder, Labelled
from zlaunch.data.text.layouts import (
    OF_ANY_CHAT,
    PREFERENCE_ROWS,
    SFT_ROWS,
    SIDES,
    Chat,
    Document,
    PromptCompletion,
    RowFormat,
    parse,
    parse_pair,
)
from zlaunch.data.text.rows import (
    BadRow,
    Message,
    Row,
    flag_of,
    holds_turns,
    is_empty,
    shown,
    text_of,
    turns_of,
    without_tags,
)
from zlaunch.data.text.template import ANSWER, MARK, QUESTION, ChatTemplate

LARGEST = 1e9  # The square of a far larger score would overflow fp32.
# In a result's tokenizer_config.json, which every copy and merge keeps: whether it trained on chats, or on plain texts.
SCORES_CHATS = "scores_chats"
_SCORES = ("score", "label")

Text = Document | PromptCompletion | Chat


def is_pair(layout: str) -> bool:
    return layout in PREFERENCE_ROWS.required


def texts_of(row: Row) -> Sequence[Text]:
    """The two sides of a pair, or the row's one text."""
    if PREFERENCE_ROWS.layout_of(row):
        return _sides(row)
    if SFT_ROWS.layout_of(row) == "text":
        return [Labelled(text_of(row["text"], "text"), pair=text_of(row.get("text_pair"), "text_pair"))]
    return [parse(row)]


def parse_scored(row: Row) -> Sequence[Text]:
    """A row that lacks an answer is dropped. Only in a pair is an empty text one: alone, it may be a table's total."""
    sides = (row[name] for name in (*SIDES, "rejected_response") if name in row)
    lacks_answer = any(is_empty(side) and side != "" for side in sides)
    lacks_answer |= any(is_empty(row[name]) for name in ("completion", "output") if name in row)
    if lacks_answer or None in values_of(row).values():
        return [Document("")]
    return texts_of(row)


def values_of(row: Row) -> Row:
    if PREFERENCE_ROWS.layout_of(row):
        return {"margin": _number(row.get("margin"), "margin") or 0.0}
    name = next(name for name in _SCORES if name in row)
    return {"score": _number(row[name], name)}


def _number(cell: object, name: str) -> float | None:
    if not (text := text_of(cell, name).strip()):
        return None
    if (flag := flag_of(text)) is not None:
        return float(flag)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not abs(number) <= LARGEST:
        advice = " For labels that are names, write `task: classify`." if name == "label" else ""
        raise BadRow(f"`{name}` must be a number, of at most {LARGEST:.0e} in size, not {shown(cell)}.{advice}")
    return number


def _sides(row: Row) -> Sequence[Text]:
    """Sides that are whole texts or conversations are read whole, so they need not begin alike."""
    if not row.keys() >= set(SIDES):
        return parse_pair(row)
    firsts = [turn.role for side in SIDES if holds_turns(row[side]) for turn in turns_of(row[side], side)[:1]]
    if len(firsts) == len(SIDES) and "assistant" not in firsts:
        return [parse(row | {"messages": row[side]}) for side in SIDES]
    if row.keys() & {"prompt", "instruction", "messages", "conversations"} or any(holds_turns(row[s]) for s in SIDES):
        return parse_pair(row)
    system = text_of(row.get("system"), "system")
    return [PromptCompletion("", text_of(row[side], side), system, is_rendered=True) for side in SIDES]


_SCORED = {f"{layout}/{score}": (layout, score) for score in _SCORES for layout in SFT_ROWS.required}
SCORED_ROWS = RowFormat(
    required={
        **PREFERENCE_ROWS.required,
        **{name: {*SFT_ROWS.required[layout], score} for name, (layout, score) in _SCORED.items()},
    },
    optional={
        **{
            layout: {*PREFERENCE_ROWS.optional.get(layout, OF_ANY_CHAT), "margin"}
            for layout in PREFERENCE_ROWS.required
        },
        **{name: SFT_ROWS.optional.get(layout, OF_ANY_CHAT) for name, (layout, _) in _SCORED.items()},
        **{f"text/{score}": {"text_pair", "image", "images"} for score in _SCORES},
    },
    parse=parse_scored,
    usual_columns="prompt, chosen and rejected, or prompt, completion and score",
    imitates=False,
    is_one_target=True,
    values=values_of,
)


class ScoreEncoder(FramingEncoder):
    """A conversation has the tokens of `apply_chat_template`. A text has the tokenizer's own, and `ending` after it."""

    def __call__(self, row: Text, as_chat: bool = False) -> EncodedRow:
        if isinstance(row, Document):
            pair = row.pair if isinstance(row, Labelled) else ""
            return self._of_text(row.text, pair=pair) if row.text.strip() else EncodedRow()
        if isinstance(row, Chat):
            return self._of_chat(row)
        if row.is_rendered or row.is_formatted or not (self.data.template and self._has_template):
            prompt = self._bare_prompt(row)
            text = prompt + self._completion_of(row)
            return self._of_text(text, prompt) if text.strip() else EncodedRow()
        if not self.is_rendered(row.prompt):
            return self._of_chat(row.as_chat())
        return self._cut(self.answered(row), self._rendered_prompt(row), is_chat=True)

    def is_rendered(self, text: str) -> bool:
        """Whether the text is in the chat template's form already."""
        return self.data.template and self._has_template and self._template().is_rendered(text)

    def answered(self, row: PromptCompletion) -> Tokens:
        """All the tokens of a rendered prompt with its answer."""
        answer = self._completion_of(row).rstrip().removesuffix(self._template().closing_token)
        return self._tokens.of(self._rendered_prompt(row) + answer + self._end_of_answer)

    @property
    def has_template(self) -> bool:
        return self._has_template

    @cached_property
    def ending(self) -> str:
        """What is appended to a text: the EOS, as in TRL, unless the tokenizer closes a text itself."""
        return "" if self._is_framed else self._tokenizer.eos_token or ""

    def tokens(self, text: str | list[Message]) -> list[int]:
        """All the tokens of a text or a conversation, whatever it holds and however long it is."""
        if not isinstance(text, str):
            chat = Chat(turns_of(text, "messages")).with_system(self.data.system)
            return self._tokens.of(self._template().whole(chat.turns)).tolist()
        if self._is_framed:
            return self._tokenizer(text, verbose=False)["input_ids"]
        return self._closed(text).tolist()

    def question(self, text: str) -> list[int]:
        """The tokens of a text, or of a conversation that is written as JSON."""
        encoded = self(parse({"messages": text}) if holds_turns(text) else Document(text))
        if not encoded.sequences:
            raise BadRow(f"it has no answer to score within {self._max_length:,} tokens.")
        return encoded.sequences[0].tokens.tolist()

    def _template(self, chat: Chat | None = None) -> ChatTemplate:
        if self._has_template and not self._tokenizer.eos_token:
            raise BadRow("a chat needs a token that closes its turns. Name one, such as [SEP], with model.eos_token.")
        return super()._template(chat)

    @cached_property
    def _is_framed(self) -> bool:
        framed, bare = (self._tokenizer("a", add_special_tokens=frames)["input_ids"] for frames in (True, False))
        return framed[-1:] != bare[-1:]

    @cached_property
    def _end_of_answer(self) -> str:
        """All that the template writes after a last answer: often a line break follows the closing token."""
        return self._template().tried([QUESTION, ANSWER]).partition(MARK)[2] if self._has_template else ""

    def _closed(self, text: str) -> Tokens:
        """A text that has its BOS or its ending already, as a rendered conversation does, gets no second one."""
        bos = self._tokenizer.bos_token
        ends = [self.ending, self._end_of_answer] if self.data.template else [self.ending]
        is_closed = text.rstrip().endswith(tuple(filter(None, map(str.strip, ends))))
        leading = array("i") if bos and text.startswith(bos) else self._tokens.leading
        return leading + self._tokens.of(text if is_closed else text + self.ending)

    def _of_text(self, text: str, prompt: str = "", pair: str = "") -> EncodedRow:
        if not (self._is_framed or pair):
            return self._cut(self._closed(text), prompt, self.is_rendered(text))
        inputs, lost = self.framed(text, pair) if pair else self.framed(text)
        tokens = array("i", inputs["input_ids"])
        if lost and len(self.tokens(prompt)) >= self._max_length:
            return EncodedRow(lost=len(tokens) + lost)
        fields = {"token_types": inputs.get("token_type_ids", [])} if pair else {}
        return EncodedRow([TokenSequence.untrained(tokens)], kept=len(tokens), lost=lost, fields=fields)

    def _of_chat(self, chat: Chat) -> EncodedRow:
        template = self._template(chat)
        turns = list(map(self._with_reasoning, chat.with_system(self.data.system).turns))
        last = max((number for number, turn in enumerate(turns) if turn.role == "assistant"), default=0)
        if not last:
            return EncodedRow(is_chat=True)
        template.exchange(turns[: last + 1], chat.tools)  # It refuses a row of which the template leaves a piece out.
        text = template.whole(turns, chat.tools)
        squeezed = "".join(text.split())
        if any("".join(one.split()) not in squeezed for one in (turns[-1].reasoning, *without_tags(turns[-1].content))):
            raise BadRow(
                "the chat template leaves a part of its last turn out, so that would not be scored. If it is a "
                "thought, set data.reasoning: drop. Or set model.chat_template to another."
            )
        tokens = self._tokens.of(text)
        prompt = template.prompt(turns[:last], chat.tools) if len(tokens) > self._max_length else ""
        return self._cut(tokens, commonprefix([prompt, text]), is_chat=True)

    def _cut(self, tokens: Tokens, prompt: str, is_chat: bool = False) -> EncodedRow:
        """What fits of the tokens. With none of its answer, a text would teach the score of its prompt."""
        kept = tokens[: self._max_length]
        lost = len(tokens) - len(kept)
        if lost and len(self._tokens.of(prompt)) + (0 if is_chat else len(self._tokens.leading)) >= len(kept):
            return EncodedRow(is_chat=is_chat, lost=len(tokens))
        return EncodedRow([TokenSequence.untrained(kept)], is_chat, kept=len(kept), lost=lost)
