"""A chat template, and the one rule for training under it.

An answer is what the model would have to generate after the prompt that a server renders for that turn, through the
token at which generation stops.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from zlaunch.data.cells import BadRow, Row
from zlaunch.data.reasoning import CLOSE, OPEN, continuation_of, inlined, split_thought, without_tags
from zlaunch.data.rendering import Refused, Renderer, Tools
from zlaunch.data.stand_ins import (
    ANSWER,
    CALL,
    MARK,
    QUESTION,
    RESULT,
    THOUGHT,
    TOOL_NAME,
    TOOLS,
    shows_calls,
    stand_in,
)
from zlaunch.data.turns import TOOL_KEYS, Part, Turn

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
