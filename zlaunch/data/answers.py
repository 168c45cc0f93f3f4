"""A chat's answers as sequences. They share one for as long as each prompt begins with all that went before it."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from zlaunch.data.cells import BadRow
from zlaunch.data.chat import ChatTemplate
from zlaunch.data.layouts import Chat
from zlaunch.data.reasoning import without_tags
from zlaunch.data.stand_ins import QUESTION
from zlaunch.data.tokens import Encoded, Tokenizing, Tokens
from zlaunch.data.turns import Part, Turn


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
