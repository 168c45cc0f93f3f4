"""Renders turns by a chat template, in the form that it takes them. Stand-ins show which form that is."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from zlaunch.data.cells import BadRow, Row
from zlaunch.data.text.turns import CLOSE, OPEN, Message, Part, Turn, split_thought, without_tags

# MERGED data.stand_ins: Turns whose pieces can be found in rendered text. They show what a chat template does with
# each piece.

MARK = "zlaunchStandIn0b5e"
CALL_ID = "call00001"  # Mistral's templates want nine letters or digits


def stand_in(turn: Turn, name: str = "") -> Turn:
    """A turn with the same pieces, each marked with that name."""
    calls = [
        {"id": CALL_ID, **call, "type": "function", "function": _marked(call, f"{MARK}{name}Call{number}End")}
        for number, call in enumerate(turn.calls)
    ]
    extras = {"tool_call_id": CALL_ID, "name": "tool"} | turn.extras if turn.role == "tool" else turn.extras
    content = f"{MARK}{name}Text" if turn.content.strip() else ""
    return Turn(turn.role, [Part(content, True)], turn.reasoning and f"{MARK}{name}Why", calls, extras=extras)


def shows_calls(text: str, turn: Turn) -> bool:
    functions = (call["function"] for call in turn.calls)
    return all(function["arguments"].get("value", function["name"]) in text for function in functions)


def _marked(call: Row, mark: str) -> Row:
    """A call with no arguments loses nothing in a template that shows only its name."""
    if call["function"]["arguments"]:
        return {"name": "tool", "arguments": {"value": mark}}
    return {"name": mark, "arguments": {}}


SYSTEM = Turn.saying("system", "System")
QUESTION = Turn.saying("user", "Question")
ANSWER = Turn.saying("assistant", MARK)
THOUGHT = Turn("assistant", [Part("Answer", True)], reasoning=MARK)
CALL = stand_in(Turn("assistant", [], calls=[{"function": {"arguments": {"value": MARK}}}]))
RESULT = stand_in(Turn.saying("tool", "Result"))
TOOL_NAME = f"{MARK}Tool"
_PARAMETERS = {
    "type": "object",
    "properties": {"value": {"type": "string", "description": "A value"}},
    "required": ["value"],
}
TOOLS: list[Row] = [
    {"type": "function", "function": {"name": TOOL_NAME, "description": "A tool", "parameters": _PARAMETERS}}
]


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

Tools = list[Row] | None


class Refused(BadRow):
    """The template raised an error."""


@dataclass
class Renderer:
    text: str  # the template
    variables: Row  # the special tokens and the options
    content_of: Callable[[str], Any] | None  # a processor's form of a turn's text

    def prompt(self, turns: list[Turn], tools: Tools = None) -> str:
        """What a server renders for the answer to these turns."""
        return self._render(turns, tools, add_generation_prompt=True)

    def whole(self, turns: list[Turn], tools: Tools = None) -> str:
        return self._render(turns, tools)

    def tried(self, turns: list[Turn], tools: Tools = None, add_generation_prompt: bool = False) -> str:
        try:
            return self._render(turns, tools, add_generation_prompt)
        except Refused:
            return ""

    def start_of(self, turns: list[Turn], tools: Tools, turn: int) -> int:
        """Where that turn's text begins in the prompt for an answer to `turns`. The first begins with the prompt."""
        if turn in (0, len(turns)):
            return len(self.prompt(turns, tools)) if turn else 0
        changed = [*turns[:turn], Turn.saying(turns[turn].role, MARK), *turns[turn + 1 :]]
        return len(commonprefix([self.prompt(turns, tools), self.prompt(changed, tools)]))

    def unread(self, options: Row) -> list[str]:
        """The options that the template does not mention."""
        return sorted(options.keys() - words_in(self.text))

    def as_read(self, turn: Turn) -> Turn:
        """A thought in tags becomes the turn's reasoning, where the template would otherwise print it as an answer."""
        if turn.role != "assistant" or CLOSE not in turn.content or not self.renders_reasoning(turn):
            return turn
        thought, content = split_thought(turn.content)
        is_opened = thought.lstrip().startswith(OPEN)
        if (is_opened and self.reads_tags) or not (is_opened or CLOSE in self.text):
            return turn
        reasoning = "\n".join(filter(None, (piece.strip() for piece in (turn.reasoning, *without_tags(thought)))))
        return replace(turn, parts=[Part(content, True)], reasoning=reasoning)

    def renders_reasoning(self, answer: Turn) -> bool:
        return self._reasoning_with_calls if answer.calls else MARK in self._with_reasoning

    @cached_property
    def reads_tags(self) -> bool:
        """Whether a thought in tags is rendered as the turn's reasoning would be."""
        in_tags = Turn.saying("assistant", f"{OPEN}{MARK}{CLOSE}Answer")
        text = self._fill([QUESTION.message(), in_tags.message()], None, False, self._takes_parts)
        return MARK in text and text.count(CLOSE) == self._with_reasoning.count(CLOSE) > 0

    @cached_property
    def header(self) -> str:
        """What begins an answer, both in a prompt and in a finished turn."""
        prompt, finished = self.prompt([QUESTION]), self.whole([QUESTION, ANSWER])
        return commonprefix([prompt, finished])[len(commonprefix([prompt, self.whole([QUESTION])])) :].rstrip("<|")

    @cached_property
    def form_of_calls(self) -> tuple[bool, bool] | None:
        """Whether the template wants a call's arguments as JSON text, and no text beside it as null."""
        for form in ((False, False), (True, False), (False, True), (True, True)):
            messages = [QUESTION.message(), _with_calls_as(CALL.message(), *form)]
            with suppress(Refused):
                if shows_calls(self._fill(messages, None, False, self._takes_parts), CALL):
                    return form
        return None

    @cached_property
    def _with_reasoning(self) -> str:
        return self.tried([QUESTION, THOUGHT])

    @cached_property
    def _reasoning_with_calls(self) -> bool:
        call = replace(CALL, reasoning=f"{MARK}Why")
        return call.reasoning in self.tried([QUESTION, call], TOOLS)

    @cached_property
    def _needs_system(self) -> bool:
        question = Turn.saying("user", MARK)
        return MARK not in self.tried([question]) and MARK in self.tried([SYSTEM, question])

    @cached_property
    def _takes_parts(self) -> bool:
        """The templates of some vision-language models read a turn's text only from a list of parts."""
        for takes_parts in (False, True):
            with suppress(Refused):
                if MARK in self._fill([Turn.saying("user", MARK).message()], None, False, takes_parts):
                    return takes_parts
        return False

    def _render(self, turns: list[Turn], tools: Tools, add_generation_prompt: bool = False) -> str:
        if turns[0] is QUESTION and self._needs_system:
            turns = [SYSTEM, *turns]
        messages = [self.as_read(turn).message() for turn in turns]
        if any(turn.calls for turn in turns) and (form := self.form_of_calls):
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
            raise Refused(f"the chat template refuses this row ({error}). Mend the row or the template.") from error


def words_in(template: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", template))


def with_defaults(template: str, options: Row) -> str:
    """The template, rendering under these options unless its caller gives others. A server then needs none."""
    lines = [f"{{% if {n} is not defined %}}{{% set {n} = {value!r} %}}{{% endif %}}\n" for n, value in options.items()]
    return "".join(lines) + template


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
