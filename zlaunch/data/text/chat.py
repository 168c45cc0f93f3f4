"""Text and chats as token sequences with a loss mask, in bounded memory however long they are."""

import json
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from os.path import commonprefix
from typing import Self, TypeAlias

from transformers import PreTrainedTokenizerBase

from zlaunch.data.text.layouts import Chat
from zlaunch.data.text.rows import BadRow, Part, Turn, without_tags
from zlaunch.data.text.template import QUESTION, ChatTemplate

Tokens: TypeAlias = "array[int]"  # A list would take ten times the memory.

CHUNK_CHARACTERS = 200_000  # A tokenizer takes about 200 bytes for each character that it is given at once.


@dataclass
class TokenSequence:
    tokens: Tokens
    trained: bytearray  # The loss mask is by position, so EOS keeps its label when it is also the padding.
    text: str = ""  # the last prompt, which the processor is given with the images
    images: list[str] = field(default_factory=list)
    prompt_length: int = field(default=0, compare=False)  # the tokens before the last answer; 0 for plain text

    @classmethod
    def untrained(cls, tokens: Tokens) -> Self:
        return cls(tokens, bytearray(len(tokens)))

    def add(self, tokens: Tokens, is_trained: bool) -> None:
        self.tokens += tokens
        self.trained += bytes([is_trained]) * len(tokens)


class TextTokenizer:
    """Tokenizes text of any length, also where it follows tokens that are fixed already."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._of_anchor = cache(self.of)
        added = {token: str(text) for token, text in tokenizer.added_tokens_decoder.items() if str(text).strip()}
        self.special = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False)) | added
        framed, bare = (tokenizer("a", add_special_tokens=frames)["input_ids"] for frames in (True, False))
        self.leading = array("i", framed[: framed.index(bare[0])] if bare and bare[0] in framed else [])

    def of(self, text: str) -> Tokens:
        """The text's tokens, with no BOS or EOS added."""
        end = _end_of_chunk(text, 0)
        tokens = array("i", self._encode(text[:end]))
        while end < len(text):
            start = end
            end = _end_of_chunk(text, start)
            tokens += self.following(text[start:end])
        return tokens

    def following(self, text: str, *anchors: str) -> Tokens:
        """The text's tokens after a token boundary. On its own, it might get the space that begins a document."""
        for anchor in (*anchors, "\n", "0"):
            before = self._of_anchor(anchor)
            both = self.of(anchor + text)
            if both[: len(before)] == before:
                return both[len(before) :]
        return self.of(text)

    def completing(self, prompt: str, tokens: Tokens, completion: str) -> tuple[Tokens, bool]:
        """The tokens that follow a prompt's, and whether the two together are what the joined text gives."""
        # What precedes a special token has no bearing on what follows it.
        last = next((self.special[token] for token in reversed(tokens) if token in self.special), "")
        tail = prompt[max(0, prompt.rfind(last)) :] if last else prompt
        before = self.of(tail)
        both = self.of(tail + completion)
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


@dataclass
class _OpenSequence:
    """A sequence that ends with an answer, and that the next answer may extend."""

    sequence: TokenSequence
    text: str
    stop_token: str
    can_grow: bool  # whether a later prompt that begins with this text also begins with these tokens
    has_grown: bool  # whether it holds the open sequence before it
    follows_question: bool


@dataclass
class ChatSequences:
    """A chat's answers as sequences. They share one for as long as each prompt begins with all that went before."""

    chat: Chat
    template: ChatTemplate
    tokens: TextTokenizer
    framed: Callable[[str], Tokens]  # gives a prompt's tokens, with the BOS if the model's server adds one
    max_length: int
    trains_prompts: bool
    splits: bool  # whether a chat that is too long starts anew at a question
    is_split: bool = False
    lost: int = 0  # the trained tokens of the answers that no sequence was made for

    def sequences(self) -> Iterator[TokenSequence]:
        """Yields the sequences, which are not truncated yet."""
        current: _OpenSequence | None = None
        start = first_new = 0
        for turn in self.chat.answers:
            questions = [n for n in range(start, turn) if self.chat.turns[n].role == "user"]
            may_split = self.splits and len(questions) > 1
            if current and not may_split and self._stays_too_long(current, first_new, turn):
                self.lost += self._count(first_new, turn)
                first_new = turn + 1
                continue
            longer = self._answered(current, start, first_new, turn)
            if may_split and len(longer.sequence.tokens) > self.max_length:
                start = questions[-1]
                self.is_split = True
                longer = self._answered(None, start, start, turn)
            if current and not longer.has_grown:
                yield current.sequence
            current = longer
            first_new = turn + 1
        if current:
            self._add_ending(current, self.chat.window(start, len(self.chat.turns)))
            yield current.sequence

    def _stays_too_long(self, current: _OpenSequence, first_new: int, turn: int) -> bool:
        """Whether the next prompt is too long also. Only a new question lets a template drop earlier reasoning."""
        turns = self.chat.turns
        may_shrink = not current.follows_question and any(one.role == "user" for one in turns[first_new:turn])
        return current.sequence.prompt_length >= self.max_length and not may_shrink

    def _count(self, first_new: int, turn: int) -> int:
        """The trained tokens of an answer past the length. Rendering its long history would only cost time."""
        turns = self.chat.turns
        alone = replace(self, chat=Chat([QUESTION, turns[turn]], [1]), max_length=2**31, trains_prompts=False)
        count = sum(sequence.trained.count(1) for sequence in alone.sequences())
        for one in turns[first_new:turn] if self.trains_prompts else ():
            count += len(self.tokens.of(one.content + (json.dumps(one.calls) if one.calls else "")))
        return count

    def _answered(self, before: _OpenSequence | None, start: int, first_new: int, turn: int) -> _OpenSequence:
        """The chat from `start` through that answer. The turns from `first_new` on are in no sequence yet."""
        window = self.chat.window(start, turn + 1)
        turns = window.turns
        first_new = len(turns) - (turn + 1 - first_new) if first_new > start else 0
        prompt, completion = self.template.exchange(turns, window.tools, first_new)
        if before and before.can_grow and prompt.startswith(before.text):
            sequence = TokenSequence(before.sequence.tokens[:], before.sequence.trained[:])
            sequence.add(self.tokens.following(prompt[len(before.text) :], before.stop_token), False)
        else:
            before = None
            sequence = TokenSequence.untrained(self.framed(prompt))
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
        follows_question = turns[-2].role == "user"
        return _OpenSequence(sequence, prompt + completion, stop_token, can_grow, bool(before), follows_question)

    def _add_ending(self, current: _OpenSequence, chat: Chat) -> None:
        """Adds what follows the last answer, untrained, so that the sequence is the whole rendered chat."""
        sequence = current.sequence
        if not current.can_grow or chat.images != sequence.images or len(sequence.tokens) >= self.max_length:
            return
        with suppress(BadRow):  # A template may refuse a chat that ends with no answer.
            whole = self.template.render(chat.turns, chat.tools)
            if whole.startswith(current.text) and (ending := whole[len(current.text) :]):
                sequence.add(self.tokens.following(ending, current.stop_token), False)

    def _train(self, sequence: TokenSequence, text: str, start: int, turns: list[Turn]) -> None:
        """Trains `text` from `start` on, but for what these turns flag off. The sequence ends with that text."""
        first = self._token_at(sequence, text, start)
        sequence.trained[first:] = b"\1" * (len(sequence.tokens) - first)
        parts = [Part(p.text, p.is_trained and not turn.is_flagged_off) for turn in turns for p in turn.parts]
        self._untrain(sequence, text, parts, len(text))

    def _untrain(self, sequence: TokenSequence, text: str, parts: list[Part], end: int) -> None:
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

    def _token_at(self, sequence: TokenSequence, text: str, position: int) -> int:
        from_there = len(self.tokens.of(text)) - self.tokens.count_before(text, position)
        return len(sequence.tokens) - from_there


def _end_of_chunk(text: str, start: int) -> int:
    """Where to cut long text. No token spans the space between two words, nor the end of a line."""
    end = start + CHUNK_CHARACTERS
    if end + 2 >= len(text):  # That leaves room for an anchor.
        return len(text)
    for at in range(end, end - CHUNK_CHARACTERS // 2, -1):
        if text[at - 1].isalnum() and text[at] == " " and text[at + 1].isalnum():
            return at
    return text.rfind("\n", start, end) + 1 or end
