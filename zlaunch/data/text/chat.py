"""A chat template, and the one rule for training under it.

An answer is what the model would have to generate after the prompt that a server renders for that turn, through the
token at which generation stops.
"""

import json
import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from os.path import commonprefix
from typing import Any, NamedTuple, Self, TypeAlias

from transformers import PreTrainedTokenizerBase

from zlaunch.data.cells import BadRow, Row
from zlaunch.data.text.layouts import Chat
from zlaunch.data.text.template import (
    ANSWER,
    CALL,
    MARK,
    QUESTION,
    RESULT,
    THOUGHT,
    TOOL_NAME,
    TOOLS,
    Refused,
    Renderer,
    Tools,
    shows_calls,
    stand_in,
)
from zlaunch.data.text.turns import (
    CLOSE,
    OPEN,
    TOOL_KEYS,
    Part,
    Turn,
    continuation_of,
    inlined,
    split_thought,
    without_tags,
)

THINKING_SWITCHES = ("enable_thinking", "thinking")
ANOTHER_TEMPLATE = "set model.chat_template to a Jinja file that renders it"

_END_OF_HISTORY = "zlaunchEndOfHistory0b5e"
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)


class Exchange(NamedTuple):
    prompt: str
    completion: str


class _NoRoomToThink(BadRow):
    """An answer has reasoning that the template, or the prompt that it renders, has no place for."""


@dataclass
class ChatTemplate(Renderer):
    stop_tokens: Sequence[str]  # the EOS first
    special_tokens: Sequence[str]
    _checked: set[Any] = field(default_factory=set, init=False)

    def with_options(self, options: Row) -> "ChatTemplate":
        return replace(self, variables=self.variables | options)

    def exchange(self, turns: list[Turn], tools: Tools, first_new: int = 0) -> Exchange:
        """For the last turn. It is refused if that, or a turn from `first_new` on, would lose a piece."""
        try:
            self._check_shape(turns, tools, first_new)
            exchange = self._exchange(turns, tools)
        except _NoRoomToThink:
            why = "an answer has reasoning, and the chat template has no place for it."
            raise BadRow(f"{why} {self._ways_to_think()}") from None
        answer = turns[-1]
        squeezed = "".join(exchange.completion.split())
        names = [call["function"]["name"] for call in answer.calls if call["function"]["name"].isascii()]
        if any("".join(p.split()) not in squeezed for p in (answer.reasoning, *without_tags(answer.content), *names)):
            raise _left_out("a part of an answer")
        if first_new and answer.calls[1:]:  # some templates render these otherwise once there have been calls
            calling = stand_in(answer)
            if not shows_calls(self._exchange([*turns[:-1], calling], tools).completion, calling):
                raise _left_out("several tool calls in one turn")
        for number, turn in enumerate(turns[first_new:], first_new):
            for key in filter(turn.extras.get, TOOL_KEYS):
                bare = replace(turn, extras={name: value for name, value in turn.extras.items() if name != key})
                if self.tried([*turns[:number], bare, *turns[number + 1 :]], tools) == self.tried(turns, tools):
                    raise _left_out(f"a turn with `{key}`")
        return exchange

    def is_rendered(self, prompt: str) -> bool:
        """Whether the text is a prompt in this template's form already."""
        markers, header = self._form_of_a_prompt
        return prompt.lstrip().startswith(markers) or bool(header and prompt.rstrip().endswith(header))

    @cached_property
    def closing_token(self) -> str:
        """The stop token of an answer. On a base model, the template may close one with a token that is none yet."""
        closing = self.whole([QUESTION, ANSWER]).partition(MARK)[2]
        ends = _found(self.stop_tokens, closing)[:1] or self._stop_before([QUESTION, ANSWER, QUESTION], None)
        return (ends or _found(self.special_tokens, closing)[-1:] or self.stop_tokens)[0]

    def _exchange(self, turns: list[Turn], tools: Tools) -> Exchange:
        *history, answer = turns
        prompt = self.prompt(history, tools)
        thought = ""
        if self._thinks_in_tags(answer):  # such a template cuts the thought from any answer that it renders
            thought, content = split_thought(inlined(answer).content)
            answer = replace(answer, parts=[Part(content, True)], reasoning="")
        opening, completion = self._continuation(prompt, history, answer, tools)
        if self.as_read(answer).reasoning or self._leaves_thought_to_template(answer):
            if opening.strip() or not self.renders_reasoning(answer):
                raise _NoRoomToThink
        elif opening.strip() and self.renders_reasoning(answer):
            # The prompt may open a thought, which the answer must close. A stand-in shows how.
            left, closed = self._continuation(prompt, history, replace(answer, reasoning=MARK), tools)
            if not left and closed.startswith(MARK):
                completion = closed.removeprefix(MARK)
        if prompt.rstrip().endswith(CLOSE) and "".join(without_tags(thought)).strip():
            raise _NoRoomToThink
        completion = continuation_of(prompt, thought, completion)
        return Exchange(prompt, self._through_stop(completion, turns, tools))

    def _continuation(self, prompt: str, history: list[Turn], answer: Turn, tools: Tools) -> tuple[str, str]:
        """The end of the prompt that the finished turn lacks, such as an empty thought, and the rest of that turn."""
        finished = self.whole([*history, answer], tools)
        if finished.startswith(prompt):
            return "", finished[len(prompt) :]
        if history:  # the answer may change how earlier turns are rendered, so compare only what follows them
            marked = [*history[:-1], replace(history[-1], parts=[*history[-1].parts, Part(_END_OF_HISTORY, False)])]
            prompt = self.prompt(marked, tools).rpartition(_END_OF_HISTORY)[2]
            finished = self.whole([*marked, answer], tools).rpartition(_END_OF_HISTORY)[2]
        ends = [_TAG_OR_CHARACTER.findall(text[: len(prompt) + 100]) for text in (prompt, finished)]
        alike = len("".join(commonprefix(ends)))
        opening, rest = prompt[alike:], finished[alike:]
        if (header := self.header) and header in opening and header in rest:
            return opening.partition(header)[2], rest.partition(header)[2]
        return opening, rest

    def _through_stop(self, completion: str, turns: list[Turn], tools: Tools) -> str:
        answer, stops = turns[-1], list(dict.fromkeys([*self.stop_tokens, self.closing_token]))
        quoted = len(_found(stops, answer.reasoning + answer.content + json.dumps(answer.calls, ensure_ascii=False)))
        ends = [match.end() for match in _any_of(stops).finditer(completion)]
        if len(ends) > quoted:
            return completion[: ends[quoted]]
        # Some models stop at the token that begins the next turn.
        return completion + (
            self._stop_after_a_call[0] if answer.calls and self._stop_after_a_call else self.closing_token
        )

    @cached_property
    def _stop_after_a_call(self) -> list[str]:
        return self._stop_before([QUESTION, CALL, RESULT], TOOLS)

    def _stop_before(self, turns: list[Turn], tools: Tools) -> list[str]:
        """The stop token that the last turn begins with, if it does."""
        try:
            before, whole = self.whole(turns[:-1], tools), self.whole(turns, tools)
        except Refused:
            return []
        ending = before[-len(MARK) :]
        following = whole.rpartition(ending)[2] if not whole.startswith(before) else whole[len(before) :]
        return [token for token in self.stop_tokens if following.lstrip().startswith(token)]

    def _check_shape(self, turns: list[Turn], tools: Tools, first_new: int) -> None:
        """Many templates pass over what they don't know. A chat of stand-ins shows it, once for each shape of chat."""
        if first_new:  # of the history, only the last answer bears on the new turns
            opening = [turns[0], QUESTION] if turns[0].role == "system" else [QUESTION]
            turns = [*opening, *turns[first_new - 1 :]]
            first_new = len(opening) + 1
        pieces = [
            (t.role, bool(t.content.strip()), bool(t.reasoning), *(bool(c["function"]["arguments"]) for c in t.calls))
            for t in turns
        ]
        if (shape := hash((*pieces, bool(tools), first_new))) in self._checked:
            return
        stand_ins = [stand_in(turn, f"Turn{number}") for number, turn in enumerate(turns)]
        prompt, completion = self._exchange(stand_ins, tools and TOOLS)
        if tools and TOOL_NAME not in prompt:
            raise _left_out("tools")
        for turn in stand_ins[first_new:]:
            is_answer = turn is stand_ins[-1]
            text = completion if is_answer else prompt
            if not shows_calls(text, turn):
                if not self.form_of_calls:
                    raise _left_out("tool calls")
                raise _left_out("several tool calls in one turn" if turn.calls[1:] else "text beside a tool call")
            if turn.content not in text and (is_answer or not turn.calls):
                raise _left_out("text beside a tool call" if turn.calls else f"a turn of the {turn.role}")
        if any(turn.content and turn.content in completion for turn in stand_ins[:-1]):
            raise BadRow("the chat template puts another turn inside an answer. Set model.chat_template to another.")
        self._checked.add(shape)

    def _ways_to_think(self) -> str:
        drop = "To train on the answers alone, set data.reasoning: drop."
        for switch in THINKING_SWITCHES:
            try:
                self.with_options({switch: True})._exchange([QUESTION, THOUGHT], None)
            except BadRow:
                continue
            return f"Set model.template_options: {{{switch}: true}}. {drop}"
        return f"Set data.reasoning: inline to put it in {OPEN} tags before the answer, or {ANOTHER_TEMPLATE}. {drop}"

    def _leaves_thought_to_template(self, answer: Turn) -> bool:
        has_thought = "".join(without_tags(split_thought(answer.content)[0])).strip()
        return bool(has_thought) and self.renders_reasoning(answer) and self.reads_tags

    def _thinks_in_tags(self, answer: Turn) -> bool:
        return (OPEN in self.text or CLOSE in self.text) and not self.renders_reasoning(answer)

    @cached_property
    def _form_of_a_prompt(self) -> tuple[tuple[str, ...], str]:
        """The control tokens before a question, and the text after it."""
        before, _, after = self.tried([Turn.saying("user", MARK)], add_generation_prompt=True).partition(MARK)
        return tuple(_found(self.special_tokens, before)), after.strip()


def _left_out(what: str) -> BadRow:
    return BadRow(f"this row has {what}, which the chat template leaves out. Mend the row, or {ANOTHER_TEMPLATE}.")


def _any_of(tokens: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def _found(tokens: Sequence[str], text: str) -> list[str]:
    present = [token for token in tokens if token in text]
    return _any_of(present).findall(text) if present else []


# MERGED data.tokens: Text as tokens, also where it follows tokens that are fixed already, and in bounded memory
# however long it is.

Tokens: TypeAlias = "array[int]"  # a list would take ten times the memory

CHUNK_CHARACTERS = 200_000  # a tokenizer takes about 200 bytes for each character that it is given at once


@dataclass
class Encoded:
    """One sequence."""

    tokens: Tokens
    trained: bytearray  # by position, never by id, so that EOS keeps its label when it is also the padding
    text: str = ""  # the last prompt, which the processor is given with the images
    images: list[str] = field(default_factory=list)
    prompt_length: int = 0  # the tokens of `text`

    @classmethod
    def untrained(cls, tokens: Tokens) -> Self:
        return cls(tokens, bytearray(len(tokens)))

    def add(self, tokens: Tokens, is_trained: bool) -> None:
        self.tokens += tokens
        self.trained += bytes([is_trained]) * len(tokens)


class Tokenizing:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._of_anchor = cache(self.of)
        added = {token: str(text) for token, text in tokenizer.added_tokens_decoder.items() if str(text).strip()}
        self.special = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False)) | added
        framed, bare = (tokenizer("a", add_special_tokens=frames)["input_ids"] for frames in (True, False))
        self.leading = array("i", framed[: framed.index(bare[0])] if bare and bare[0] in framed else [])

    def of(self, text: str) -> Tokens:
        """With no BOS or EOS added."""
        end = _end_of_chunk(text, 0)
        tokens = array("i", self._encode(text[:end]))
        while (start := end) < len(text):
            tokens += self.following(text[start : (end := _end_of_chunk(text, start))])
        return tokens

    def following(self, text: str, *anchors: str) -> Tokens:
        """The text's tokens after a token boundary. On its own, it might get the space that begins a document."""
        for anchor in (*anchors, "\n", "0"):
            before, both = self._of_anchor(anchor), self.of(anchor + text)
            if both[: len(before)] == before:
                return both[len(before) :]
        return self.of(text)

    def completing(self, prompt: str, tokens: Tokens, completion: str) -> tuple[Tokens, bool]:
        """The tokens that follow a prompt's, and whether the two together are what the joined text gives."""
        # What precedes a special token has no bearing on what follows it.
        last = next((self.special[token] for token in reversed(tokens) if token in self.special), "")
        tail = prompt[max(0, prompt.rfind(last)) :] if last else prompt
        before, both = self.of(tail), self.of(tail + completion)
        if both[: len(before)] == before:
            return both[len(before) :], True
        return self.following(completion), False

    def count_before(self, text: str, position: int) -> int:
        """How many of the text's tokens end at or before that character."""
        if self._tokenizer.is_fast and len(text) <= CHUNK_CHARACTERS:
            encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            return bisect_right([end for _, end in encoding["offset_mapping"]], position)
        near = text[: position + 100]
        return len(commonprefix([self.of(text[:position]).tolist(), self.of(near).tolist()]))

    def _encode(self, text: str) -> list[int]:
        try:
            return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        except (TypeError, UnicodeEncodeError) as error:
            raise BadRow("its text holds half of a character, such as a lone \\ud83d. Remove it.") from error


def _end_of_chunk(text: str, start: int) -> int:
    """Tokens don't reach from a word over the space after it, nor from a line's end into the next line's first word."""
    end = start + CHUNK_CHARACTERS
    if end + 2 >= len(text):  # room for an anchor
        return len(text)
    for at in range(end, end - CHUNK_CHARACTERS // 2, -1):
        if text[at - 1].isalnum() and text[at] == " " and text[at + 1].isalnum():
            return at
    return text.rfind("\n", start, end) + 1 or end


# MERGED data.answers: A chat's answers as sequences. They share one for as long as each prompt begins with all that
# went before it.


@dataclass
class _Draft:
    """A sequence that ends with an answer, and that the next answer may extend."""

    sequence: Encoded
    text: str
    stop_token: str
    can_grow: bool  # whether a later prompt that begins with this text also begins with these tokens
    has_grown: bool  # whether it holds the draft before it
    follows_question: bool


@dataclass
class Answers:
    chat: Chat
    template: ChatTemplate
    tokens: Tokenizing
    framed: Callable[[str], Tokens]  # gives a prompt's tokens, with the BOS if the model's server adds one
    max_length: int
    trains_prompts: bool
    splits: bool  # whether a chat that is too long starts anew at a question
    is_split: bool = False
    lost: int = 0  # the trained tokens of the answers that no sequence was made for

    def sequences(self) -> Iterator[Encoded]:
        """They are not cut to the length yet."""
        draft: _Draft | None = None
        start = first_new = 0
        for turn in self.chat.answers:
            questions = [n for n in range(start, turn) if self.chat.turns[n].role == "user"]
            may_split = self.splits and len(questions) > 1
            if draft and not may_split and self._stays_too_long(draft, first_new, turn):
                self.lost += self._count(first_new, turn)
                first_new = turn + 1
                continue
            longer = self._answered(draft, start, first_new, turn)
            if may_split and len(longer.sequence.tokens) > self.max_length:
                start = questions[-1]
                self.is_split = True
                longer = self._answered(None, start, start, turn)
            if draft and not longer.has_grown:
                yield draft.sequence
            draft = longer
            first_new = turn + 1
        if draft:
            self._add_ending(draft, self.chat.window(start, len(self.chat.turns)))
            yield draft.sequence

    def _stays_too_long(self, draft: _Draft, first_new: int, turn: int) -> bool:
        """A prompt gets shorter only where a new question lets the template drop the reasoning before it."""
        turns = self.chat.turns
        may_shrink = not draft.follows_question and any(one.role == "user" for one in turns[first_new:turn])
        return draft.sequence.prompt_length >= self.max_length and not may_shrink

    def _count(self, first_new: int, turn: int) -> int:
        """The trained tokens of an answer past the length. Rendering its long history would only cost time."""
        turns = self.chat.turns
        alone = Answers(
            Chat([QUESTION, turns[turn]], [1]), self.template, self.tokens, self.framed, 2**31, False, False
        )
        count = sum(sequence.trained.count(1) for sequence in alone.sequences())
        for one in turns[first_new:turn] if self.trains_prompts else ():
            count += len(self.tokens.of(one.content + (json.dumps(one.calls) if one.calls else "")))
        return count

    def _answered(self, before: _Draft | None, start: int, first_new: int, turn: int) -> _Draft:
        """The chat from `start` through that answer. The turns from `first_new` on are in no sequence yet."""
        window = self.chat.window(start, turn + 1)
        turns = window.turns
        first_new = len(turns) - (turn + 1 - first_new) if first_new > start else 0
        prompt, completion = self.template.exchange(turns, window.tools, first_new)
        if before and before.can_grow and prompt.startswith(before.text):
            sequence = Encoded(before.sequence.tokens[:], before.sequence.trained[:])
            sequence.add(self.tokens.following(prompt[len(before.text) :], before.stop_token), False)
        else:
            before = None
            sequence = Encoded.untrained(self.framed(prompt))
        if self.trains_prompts:
            new_text = len(before.text) if before else self.template.start_of(turns[:-1], window.tools, first_new)
            self._train(sequence, prompt, new_text, turns[first_new:-1])
        sequence.text = prompt
        sequence.images = window.images
        sequence.prompt_length = len(sequence.tokens)
        tokens, is_as_joined = self.tokens.completing(prompt, sequence.tokens, completion)
        sequence.add(tokens, True)
        stop_token = self.tokens.special.get(tokens[-1], "")
        self._untrain(sequence, completion, turns[-1].parts, len(completion) - len(stop_token))
        can_grow = is_as_joined and bool(stop_token)
        return _Draft(sequence, prompt + completion, stop_token, can_grow, bool(before), turns[-2].role == "user")

    def _add_ending(self, draft: _Draft, chat: Chat) -> None:
        """What follows the last answer stays, untrained, so that the sequence is the whole rendered chat."""
        if not draft.can_grow or chat.images != draft.sequence.images or len(draft.sequence.tokens) >= self.max_length:
            return
        with suppress(BadRow):  # a template may refuse a chat that ends with no answer
            whole = self.template.whole(chat.turns, chat.tools)
            if whole.startswith(draft.text) and (ending := whole[len(draft.text) :]):
                draft.sequence.add(self.tokens.following(ending, draft.stop_token), False)

    def _train(self, sequence: Encoded, text: str, start: int, turns: list[Turn]) -> None:
        """Trains `text` from `start` on, but for what these turns flag off. The sequence ends with that text."""
        first = self._token_at(sequence, text, start)
        sequence.trained[first:] = b"\1" * (len(sequence.tokens) - first)
        parts = [Part(p.text, p.is_trained and not turn.is_flagged_off) for turn in turns for p in turn.parts]
        self._untrain(sequence, text, parts, len(text))

    def _untrain(self, sequence: Encoded, text: str, parts: list[Part], end: int) -> None:
        """Takes the parts that are flagged off out of the loss. They stand in `text`, before `end`."""
        if all(part.is_trained for part in parts):
            return
        for part in reversed(parts):
            for piece in filter(str.strip, reversed(without_tags(part.text))):
                piece = piece if piece in text[:end] else piece.strip()
                if (found := text.rfind(piece, 0, end)) >= 0:
                    end = found
                    if not part.is_trained:
                        first, last = (self._token_at(sequence, text, at) for at in (found, found + len(piece)))
                        sequence.trained[first:last] = bytes(last - first)
                elif not part.is_trained and "".join(piece.split()) in "".join(text[:end].split()):
                    raise BadRow("the chat template rewrites a part that is flagged off. Flag the whole turn.")

    def _token_at(self, sequence: Encoded, text: str, position: int) -> int:
        from_there = len(self.tokens.of(text)) - self.tokens.count_before(text, position)
        return len(sequence.tokens) - from_there
