"""A chat template, and the one rule for training under it.

An answer is what the model would have to generate after the prompt that a server renders for that turn, through the
token at which generation stops. How a template takes calls and reasoning is found by rendering stand-ins.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from zlaunch.data.cells import BadRow, Row
from zlaunch.data.reasoning import CLOSE, OPEN, continuation_of, inlined, split_thought, without_tags
from zlaunch.data.stand_ins import (
    ANSWER,
    CALL,
    MARK,
    QUESTION,
    RESULT,
    SYSTEM,
    THOUGHT,
    TOOL_NAME,
    TOOLS,
    shows_calls,
    stand_in,
)
from zlaunch.data.turns import TOOL_KEYS, Message, Part, Turn

# Some templates print today's date. The rows would then change overnight, and the run could not be continued.
TEMPLATE_DATE = datetime(2026, 1, 1)
# A macro, since transformers lets no function of ours into a template.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(
        f"|replace('%{code}', '{TEMPLATE_DATE:%{code}}')" for code in (*"aAbBcCdDefFHIjmMpRSTuwxXyYzZ", "-d", "-m")
    )
    + " }}{% endmacro %}\n"
)
# For base models, which have no template and no tokens for roles.
PLAIN_TEMPLATE_TEXT = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
THINKING_SWITCHES = ("enable_thinking", "thinking")
ANOTHER_TEMPLATE = "set model.chat_template to a Jinja file that renders it"

_END_OF_HISTORY = "zlaunchEndOfHistory0b5e"
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)

Tools = list[Row] | None


class Exchange(NamedTuple):
    prompt: str
    completion: str


class _Refused(BadRow):
    """The template raised an error."""


class _NoRoomToThink(BadRow):
    """An answer has reasoning that the template, or the prompt that it renders, has no place for."""


@dataclass
class ChatTemplate:
    text: str
    variables: Row  # the special tokens and the options
    stop_tokens: Sequence[str]  # the EOS first
    special_tokens: Sequence[str]
    content_of: Callable[[str], Any] | None = None  # a processor's form of a turn's text
    _checked: set[Any] = field(default_factory=set, init=False)

    def with_options(self, options: Row) -> "ChatTemplate":
        return replace(self, variables=self.variables | options)

    def prompt(self, turns: list[Turn], tools: Tools = None) -> str:
        """What a server renders for the answer to these turns."""
        return self._render(turns, tools, add_generation_prompt=True)

    def whole(self, turns: list[Turn], tools: Tools = None) -> str:
        return self._render(turns, tools)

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
        for number, turn in enumerate(turns[first_new:], first_new):
            for key in filter(turn.extras.get, TOOL_KEYS):
                bare = replace(turn, extras={name: value for name, value in turn.extras.items() if name != key})
                if self._tried([*turns[:number], bare, *turns[number + 1 :]], tools) == self._tried(turns, tools):
                    raise _left_out(f"a turn with `{key}`")
        return exchange

    def start_of(self, turns: list[Turn], tools: Tools, turn: int) -> int:
        """Where that turn's text begins in the prompt for an answer to `turns`. The first begins with the prompt."""
        if turn in (0, len(turns)):
            return len(self.prompt(turns, tools)) if turn else 0
        changed = [*turns[:turn], Turn.saying(turns[turn].role, MARK), *turns[turn + 1 :]]
        return len(commonprefix([self.prompt(turns, tools), self.prompt(changed, tools)]))

    def unread(self, options: Row) -> list[str]:
        """The options that the template does not mention."""
        return sorted(options.keys() - set(re.findall(r"[A-Za-z_]\w*", self.text)))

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
        if self._as_read(answer).reasoning or self._leaves_thought_to_template(answer):
            if opening.strip() or not self._renders_reasoning(answer):
                raise _NoRoomToThink
        elif opening.strip() and self._renders_reasoning(answer):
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
        if (header := self._header) and header in opening and header in rest:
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
        except _Refused:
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
                if not self._form_of_calls:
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

    def _as_read(self, turn: Turn) -> Turn:
        """A thought in tags becomes the turn's reasoning, where the template would otherwise print it as an answer."""
        if turn.role != "assistant" or CLOSE not in turn.content or not self._renders_reasoning(turn):
            return turn
        thought, content = split_thought(turn.content)
        is_opened = thought.lstrip().startswith(OPEN)
        if (is_opened and self._reads_tags) or not (is_opened or CLOSE in self.text):
            return turn
        reasoning = "\n".join(filter(None, (piece.strip() for piece in (turn.reasoning, *without_tags(thought)))))
        return replace(turn, parts=[Part(content, True)], reasoning=reasoning)

    def _leaves_thought_to_template(self, answer: Turn) -> bool:
        has_thought = "".join(without_tags(split_thought(answer.content)[0])).strip()
        return bool(has_thought) and self._renders_reasoning(answer) and self._reads_tags

    def _thinks_in_tags(self, answer: Turn) -> bool:
        return (OPEN in self.text or CLOSE in self.text) and not self._renders_reasoning(answer)

    def _renders_reasoning(self, answer: Turn) -> bool:
        return self._reasoning_with_calls if answer.calls else MARK in self._with_reasoning

    @cached_property
    def _with_reasoning(self) -> str:
        return self._tried([QUESTION, THOUGHT])

    @cached_property
    def _reasoning_with_calls(self) -> bool:
        call = replace(CALL, reasoning=f"{MARK}Why")
        return call.reasoning in self._tried([QUESTION, call], TOOLS)

    @cached_property
    def _reads_tags(self) -> bool:
        """Whether a thought in tags is rendered as the turn's reasoning would be."""
        in_tags = Turn.saying("assistant", f"{OPEN}{MARK}{CLOSE}Answer")
        text = self._fill([QUESTION.message(), in_tags.message()], None, False, self._takes_parts)
        return MARK in text and text.count(CLOSE) == self._with_reasoning.count(CLOSE) > 0

    @cached_property
    def _header(self) -> str:
        """What begins an answer, both in a prompt and in a finished turn."""
        prompt, finished = self.prompt([QUESTION]), self.whole([QUESTION, ANSWER])
        return commonprefix([prompt, finished])[len(commonprefix([prompt, self.whole([QUESTION])])) :].rstrip("<|")

    @cached_property
    def _form_of_a_prompt(self) -> tuple[tuple[str, ...], str]:
        """The control tokens before a question, and the text after it."""
        before, _, after = self._tried([Turn.saying("user", MARK)], add_generation_prompt=True).partition(MARK)
        return tuple(_found(self.special_tokens, before)), after.strip()

    @cached_property
    def _needs_system(self) -> bool:
        question = Turn.saying("user", MARK)
        return MARK not in self._tried([question]) and MARK in self._tried([SYSTEM, question])

    @cached_property
    def _takes_parts(self) -> bool:
        """The templates of some vision-language models read a turn's text only from a list of parts."""
        for takes_parts in (False, True):
            with suppress(_Refused):
                if MARK in self._fill([Turn.saying("user", MARK).message()], None, False, takes_parts):
                    return takes_parts
        return False

    @cached_property
    def _form_of_calls(self) -> tuple[bool, bool] | None:
        """Whether the template wants a call's arguments as JSON text, and no text beside it as null."""
        for form in ((False, False), (True, False), (False, True), (True, True)):
            messages = [QUESTION.message(), _with_calls_as(CALL.message(), *form)]
            with suppress(_Refused):
                if shows_calls(self._fill(messages, None, False, self._takes_parts), CALL):
                    return form
        return None

    def _tried(self, turns: list[Turn], tools: Tools = None, add_generation_prompt: bool = False) -> str:
        try:
            return self._render(turns, tools, add_generation_prompt)
        except _Refused:
            return ""

    def _render(self, turns: list[Turn], tools: Tools, add_generation_prompt: bool = False) -> str:
        if turns[0] is QUESTION and self._needs_system:
            turns = [SYSTEM, *turns]
        messages = [self._as_read(turn).message() for turn in turns]
        if any(turn.calls for turn in turns) and (form := self._form_of_calls):
            messages = [_with_calls_as(message, *form) for message in messages]
        return self._fill(messages, tools, add_generation_prompt, self._takes_parts)

    def _fill(self, messages: list[Message], tools: Tools, add_generation_prompt: bool, as_parts: bool) -> str:
        content_of = self.content_of or (_as_parts if as_parts else str)
        messages = [m if m["content"] is None else m | {"content": content_of(m["content"])} for m in messages]
        template = _STOPPED_CLOCK + self.text if "strftime_now" in self.text else self.text
        given = {"tools": tools, "chat_template": template, "add_generation_prompt": add_generation_prompt}
        try:
            return render_jinja_template([messages], **self.variables | given)[0][0]
        except Exception as error:  # a template can raise anything
            raise _Refused(f"the chat template refuses this row ({error}). Mend the row or the template.") from error


def with_defaults(template: str, options: Row) -> str:
    """The template, rendering under these options unless its caller gives others. A server then needs none."""
    lines = [f"{{% if {n} is not defined %}}{{% set {n} = {value!r} %}}{{% endif %}}\n" for n, value in options.items()]
    return "".join(lines) + template


def _left_out(what: str) -> BadRow:
    return BadRow(f"this row has {what}, which the chat template leaves out. Mend the row, or {ANOTHER_TEMPLATE}.")


def _with_calls_as(message: Message, as_text: bool, with_null_content: bool) -> Message:
    if "tool_calls" not in message:
        return message
    calls = message["tool_calls"]
    if as_text:
        texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        calls = [c | {"function": c["function"] | {"arguments": text}} for c, text in zip(calls, texts, strict=True)]
    return message | {"tool_calls": calls, "content": message["content"] or (None if with_null_content else "")}


def _as_parts(text: str) -> list[Row]:
    return [{"type": "text", "text": text}]


def _any_of(tokens: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def _found(tokens: Sequence[str], text: str) -> list[str]:
    present = [token for token in tokens if token in text]
    return _any_of(present).findall(text) if present else []
