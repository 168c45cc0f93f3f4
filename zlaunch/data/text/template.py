"""Chat templates: rendering turns in the form that a template takes, and the one rule for training under it.

An answer is what the model would have to generate after the prompt that a server renders for that turn, through the
token at which generation stops.

Templates differ in what they read and what they drop. Rendering probes, which are turns with a mark in each piece,
shows that.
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

from zlaunch.data.text.rows import (
    THINK_CLOSE,
    THINK_OPEN,
    TOOL_KEYS,
    BadRow,
    Message,
    Part,
    Row,
    Turn,
    continuation_of,
    inlined,
    split_thought,
    without_tags,
)

Tools = list[Row] | None

MARK = "zlaunchStandIn0b5e"  # what a probe says
CALL_ID = "call00001"  # Mistral's templates want nine letters or digits.
TOOL_NAME = f"{MARK}Tool"
_PARAMETERS = {
    "type": "object",
    "properties": {"value": {"type": "string", "description": "A value"}},
    "required": ["value"],
}
TOOLS: list[Row] = [
    {"type": "function", "function": {"name": TOOL_NAME, "description": "A tool", "parameters": _PARAMETERS}}
]

# Some templates print today's date. The rows would then change overnight, and the run could not be resumed.
TEMPLATE_DATE = datetime(2026, 1, 1)
# This is a macro, since transformers lets no function of ours into a template.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(
        f"|replace('%{code}', '{TEMPLATE_DATE:%{code}}')" for code in (*"aAbBcCdDefFHIjmMpRSTuwxXyYzZ", "-d", "-m")
    )
    + " }}{% endmacro %}\n"
)

THINKING_SWITCHES = ("enable_thinking", "thinking")
ANOTHER_TEMPLATE = "set model.chat_template to a Jinja file that renders it"
_END_OF_HISTORY = "zlaunchEndOfHistory0b5e"
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)


def _probe(turn: Turn, name: str = "") -> Turn:
    """A turn with the same pieces, each marked with that name so that it can be found in rendered text."""
    calls = [
        {"id": CALL_ID, **call, "type": "function", "function": _marked(call, f"{MARK}{name}Call{number}End")}
        for number, call in enumerate(turn.calls)
    ]
    extras = {"tool_call_id": CALL_ID, "name": "tool"} | turn.extras if turn.role == "tool" else turn.extras
    content = f"{MARK}{name}Text" if turn.content.strip() else ""
    return Turn(turn.role, [Part(content, True)], turn.reasoning and f"{MARK}{name}Why", calls, extras=extras)


def _marked(call: Row, mark: str) -> Row:
    """A call's function with the mark in it. One with no arguments loses nothing if only its name is shown."""
    if call["function"]["arguments"]:
        return {"name": "tool", "arguments": {"value": mark}}
    return {"name": mark, "arguments": {}}


SYSTEM = Turn.saying("system", "System")
QUESTION = Turn.saying("user", "Question")
ANSWER = Turn.saying("assistant", MARK)
THOUGHT = Turn("assistant", [Part("Answer", True)], reasoning=MARK)
CALL = _probe(Turn("assistant", [], calls=[{"function": {"arguments": {"value": MARK}}}]))
RESULT = _probe(Turn.saying("tool", "Result"))


class Exchange(NamedTuple):
    """The prompt that a server renders for an answer, and the completion that the model is to generate."""

    prompt: str
    completion: str


class _Refused(BadRow):
    """The template raised an error."""


class _NoPlaceForReasoning(BadRow):
    """An answer has reasoning that the template, or the prompt that it renders, has no place for."""


@dataclass
class _Renderer:
    """Renders turns, in the form of content, reasoning and tool calls that the template takes."""

    text: str  # the template
    variables: Row  # the special tokens and the options
    content_of: Callable[[str], Any] | None  # a processor's form of a turn's text

    def render(self, turns: list[Turn], tools: Tools = None, add_generation_prompt: bool = False) -> str:
        if turns[0] is QUESTION and self._needs_system:
            turns = [SYSTEM, *turns]
        return self.whole(list(map(self.as_read, turns)), tools, add_generation_prompt)

    def whole(self, turns: list[Turn], tools: Tools = None, add_generation_prompt: bool = False) -> str:
        """What `apply_chat_template` renders for these turns, with their text as it stands."""
        messages = [turn.message() for turn in turns]
        if any(turn.calls for turn in turns) and (form := self.form_of_calls):
            messages = [_with_calls_as(message, *form) for message in messages]
        return self._fill(messages, tools, add_generation_prompt, self._takes_parts)

    def prompt(self, turns: list[Turn], tools: Tools = None) -> str:
        """What a server renders for the answer to these turns."""
        return self.render(turns, tools, add_generation_prompt=True)

    def tried(self, turns: list[Turn], tools: Tools = None, add_generation_prompt: bool = False) -> str:
        """The rendered text, which is empty if the template refuses these turns."""
        try:
            return self.render(turns, tools, add_generation_prompt)
        except _Refused:
            return ""

    def start_of(self, turns: list[Turn], tools: Tools, turn: int) -> int:
        """Where that turn's text begins in the prompt for an answer to `turns`. The first begins with the prompt."""
        if turn in (0, len(turns)):
            return len(self.prompt(turns, tools)) if turn else 0
        changed = [*turns[:turn], Turn.saying(turns[turn].role, MARK), *turns[turn + 1 :]]
        return len(commonprefix([self.prompt(turns, tools), self.prompt(changed, tools)]))

    def as_read(self, turn: Turn) -> Turn:
        """The turn with a thought in tags as its reasoning, where the template would print that as an answer."""
        if turn.role != "assistant" or THINK_CLOSE not in turn.content or not self.renders_reasoning(turn):
            return turn
        thought, content = split_thought(turn.content)
        is_opened = thought.lstrip().startswith(THINK_OPEN)
        if (is_opened and self.reads_tags) or not (is_opened or THINK_CLOSE in self.text):
            return turn
        reasoning = "\n".join(filter(None, (piece.strip() for piece in (turn.reasoning, *without_tags(thought)))))
        return replace(turn, parts=[Part(content, True)], reasoning=reasoning)

    def renders_reasoning(self, answer: Turn) -> bool:
        return self._reasoning_with_calls if answer.calls else MARK in self._with_reasoning

    @cached_property
    def reads_tags(self) -> bool:
        """Whether a thought in tags is rendered as the turn's reasoning would be."""
        in_tags = Turn.saying("assistant", f"{THINK_OPEN}{MARK}{THINK_CLOSE}Answer")
        text = self._fill([QUESTION.message(), in_tags.message()], None, False, self._takes_parts)
        return MARK in text and text.count(THINK_CLOSE) == self._with_reasoning.count(THINK_CLOSE) > 0

    @cached_property
    def header(self) -> str:
        """What begins an answer, both in a prompt and in a finished turn."""
        prompt = self.prompt([QUESTION])
        finished = self.render([QUESTION, ANSWER])
        return commonprefix([prompt, finished])[len(commonprefix([prompt, self.render([QUESTION])])) :].rstrip("<|")

    @cached_property
    def form_of_calls(self) -> tuple[bool, bool] | None:
        """Whether the template wants a call's arguments as JSON text, and no text beside it as null."""
        for form in ((False, False), (True, False), (False, True), (True, True)):
            messages = [QUESTION.message(), _with_calls_as(CALL.message(), *form)]
            with suppress(_Refused):
                if _shows_calls(self._fill(messages, None, False, self._takes_parts), CALL):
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
        """Whether the template reads a turn's text only from a list of parts, as some vision-language ones do."""
        for takes_parts in (False, True):
            with suppress(_Refused):
                if MARK in self._fill([Turn.saying("user", MARK).message()], None, False, takes_parts):
                    return takes_parts
        return False

    def _fill(self, messages: list[Message], tools: Tools, add_generation_prompt: bool, as_parts: bool) -> str:
        content_of = self.content_of or (lambda text: [{"type": "text", "text": text}] if as_parts else text)
        messages = [m if m["content"] is None else m | {"content": content_of(m["content"])} for m in messages]
        template = _STOPPED_CLOCK + self.text if "strftime_now" in self.text else self.text
        given = {"tools": tools, "chat_template": template, "add_generation_prompt": add_generation_prompt}
        try:
            return render_jinja_template([messages], **self.variables | given)[0][0]
        except Exception as error:  # A template can raise anything.
            raise _Refused(f"the chat template refuses this row ({error}). Fix the row or the template.") from error


@dataclass
class ChatTemplate(_Renderer):
    """Cuts a chat into prompts and completions, and refuses one of which the template would lose a piece."""

    stop_tokens: Sequence[str]  # the EOS first
    special_tokens: Sequence[str]
    _checked: set[Any] = field(default_factory=set, init=False)

    def exchange(self, turns: list[Turn], tools: Tools, first_new: int = 0) -> Exchange:
        """The last turn's exchange. It is refused if that turn, or one from `first_new` on, would lose a piece."""
        try:
            self._check_shape(turns, tools, first_new)
            exchange = self._exchange(turns, tools)
        except _NoPlaceForReasoning:
            why = "an answer has reasoning, and the chat template has no place for it."
            raise BadRow(f"{why} {self._reasoning_advice()}") from None
        answer = turns[-1]
        squeezed = "".join(exchange.completion.split())
        names = [call["function"]["name"] for call in answer.calls if call["function"]["name"].isascii()]
        if any("".join(p.split()) not in squeezed for p in (answer.reasoning, *without_tags(answer.content), *names)):
            raise _left_out("a part of an answer")
        if first_new and answer.calls[1:]:  # Some templates render these differently after earlier calls.
            calling = _probe(answer)
            if not _shows_calls(self._exchange([*turns[:-1], calling], tools).completion, calling):
                raise _left_out("several tool calls in one turn")
        for number, turn in enumerate(turns[first_new:], first_new):
            for key in filter(turn.extras.get, TOOL_KEYS):
                bare = replace(turn, extras={name: value for name, value in turn.extras.items() if name != key})
                if self.tried([*turns[:number], bare, *turns[number + 1 :]], tools) == self.tried(turns, tools):
                    raise _left_out(f"a turn with `{key}`")
        return exchange

    def opening(self, turns: list[Turn], tools: Tools) -> str:
        """The prompt for an answer to these turns. If the last is the assistant's, it is left open, to be continued."""
        last = turns[-1]
        if last.role != "assistant":
            return self.exchange([*turns, ANSWER], tools).prompt
        if last.makes_calls:
            raise BadRow("its prompt ends with a tool call, which can't be continued. Add the tool's result.")
        prompt = self.exchange([*turns[:-1], ANSWER], tools).prompt
        # A template would close an open thought, or put an empty one before it.
        if last.content.lstrip().startswith(THINK_OPEN) and THINK_CLOSE not in last.content:
            if prompt.rstrip().endswith(THINK_CLOSE):
                raise BadRow(
                    f"its last turn opens a thought, and the prompt has closed one. {self._reasoning_advice()}"
                )
            return prompt + continuation_of(prompt, last.content, "")
        marked = replace(last, parts=[*last.parts, Part(MARK, False)])
        self.exchange([*turns[:-1], marked], tools)
        return self.render([*turns[:-1], marked], tools).rpartition(MARK)[0]

    def is_rendered(self, prompt: str) -> bool:
        """Whether the text is a prompt in this template's form already."""
        markers, header = self._form_of_a_prompt
        return prompt.lstrip().startswith(markers) or bool(header and prompt.rstrip().endswith(header))

    @cached_property
    def closing_token(self) -> str:
        """The stop token of an answer. On a base model, the template may close one with a token that is none yet."""
        closing = self.render([QUESTION, ANSWER]).partition(MARK)[2]
        ends = _found(self.stop_tokens, closing)[:1] or self._stop_before([QUESTION, ANSWER, QUESTION], None)
        return (ends or _found(self.special_tokens, closing)[-1:] or self.stop_tokens)[0]

    def _exchange(self, turns: list[Turn], tools: Tools) -> Exchange:
        *history, answer = turns
        prompt = self.prompt(history, tools)
        thought = ""
        if self._thinks_in_tags(answer):  # Such a template cuts the thought from any answer that it renders.
            thought, content = split_thought(inlined(answer).content)
            answer = replace(answer, parts=[Part(content, True)], reasoning="")
        opening, completion = self._continuation(prompt, history, answer, tools)
        if self.as_read(answer).reasoning or self._leaves_thought_to_template(answer):
            if opening.strip() or not self.renders_reasoning(answer):
                raise _NoPlaceForReasoning
        elif opening.strip() and self.renders_reasoning(answer):
            # The prompt may open a thought, which the answer must close. A probe shows how.
            left, closed = self._continuation(prompt, history, replace(answer, reasoning=MARK), tools)
            if not left and closed.startswith(MARK):
                completion = closed.removeprefix(MARK)
        if prompt.rstrip().endswith(THINK_CLOSE) and "".join(without_tags(thought)).strip():
            raise _NoPlaceForReasoning
        completion = continuation_of(prompt, thought, completion)
        return Exchange(prompt, self._through_stop(completion, turns, tools))

    def _continuation(self, prompt: str, history: list[Turn], answer: Turn, tools: Tools) -> tuple[str, str]:
        """The end of the prompt that the finished turn lacks, such as an empty thought, and the rest of that turn."""
        finished = self.render([*history, answer], tools)
        if finished.startswith(prompt):
            return "", finished[len(prompt) :]
        if history:  # The answer may change how earlier turns are rendered, so only what follows them is compared.
            marked = [*history[:-1], replace(history[-1], parts=[*history[-1].parts, Part(_END_OF_HISTORY, False)])]
            prompt = self.prompt(marked, tools).rpartition(_END_OF_HISTORY)[2]
            finished = self.render([*marked, answer], tools).rpartition(_END_OF_HISTORY)[2]
        ends = [_TAG_OR_CHARACTER.findall(text[: len(prompt) + 100]) for text in (prompt, finished)]
        alike = len("".join(commonprefix(ends)))
        opening = prompt[alike:]
        rest = finished[alike:]
        if self.header and self.header in opening and self.header in rest:
            return opening.partition(self.header)[2], rest.partition(self.header)[2]
        return opening, rest

    def _through_stop(self, completion: str, turns: list[Turn], tools: Tools) -> str:
        answer = turns[-1]
        stops = list(dict.fromkeys([*self.stop_tokens, self.closing_token]))
        quoted = len(_found(stops, answer.reasoning + answer.content + json.dumps(answer.calls, ensure_ascii=False)))
        ends = [match.end() for match in _any_of(stops).finditer(completion)]
        if len(ends) > quoted:
            return completion[: ends[quoted]]
        # Some models stop at the token that begins the next turn.
        if answer.calls and self._stop_after_a_call:
            return completion + self._stop_after_a_call[0]
        return completion + self.closing_token

    @cached_property
    def _stop_after_a_call(self) -> list[str]:
        return self._stop_before([QUESTION, CALL, RESULT], TOOLS)

    def _stop_before(self, turns: list[Turn], tools: Tools) -> list[str]:
        """The stop token that the last turn begins with, if it does."""
        try:
            before = self.render(turns[:-1], tools)
            whole = self.render(turns, tools)
        except _Refused:
            return []
        ending = before[-len(MARK) :]
        following = whole.rpartition(ending)[2] if not whole.startswith(before) else whole[len(before) :]
        return [token for token in self.stop_tokens if following.lstrip().startswith(token)]

    def _check_shape(self, turns: list[Turn], tools: Tools, first_new: int) -> None:
        """Refuses a chat with pieces that the template ignores. Probes show them, once for each shape of chat."""
        if first_new:  # Of the history, only the last answer bears on the new turns.
            opening = [turns[0], QUESTION] if turns[0].role == "system" else [QUESTION]
            turns = [*opening, *turns[first_new - 1 :]]
            first_new = len(opening) + 1
        pieces = [
            (t.role, bool(t.content.strip()), bool(t.reasoning), *(bool(c["function"]["arguments"]) for c in t.calls))
            for t in turns
        ]
        shape = hash((*pieces, bool(tools), first_new))
        if shape in self._checked:
            return
        probes = [_probe(turn, f"Turn{number}") for number, turn in enumerate(turns)]
        prompt, completion = self._exchange(probes, tools and TOOLS)
        if tools and TOOL_NAME not in prompt:
            raise _left_out("tools")
        for turn in probes[first_new:]:
            is_answer = turn is probes[-1]
            text = completion if is_answer else prompt
            if not _shows_calls(text, turn):
                if not self.form_of_calls:
                    raise _left_out("tool calls")
                raise _left_out("several tool calls in one turn" if turn.calls[1:] else "text beside a tool call")
            if turn.content not in text and (is_answer or not turn.calls):
                raise _left_out("text beside a tool call" if turn.calls else f"a turn of the {turn.role}")
        if any(turn.content and turn.content in completion for turn in probes[:-1]):
            raise BadRow("the chat template puts another turn inside an answer. Set model.chat_template to another.")
        self._checked.add(shape)

    def _reasoning_advice(self) -> str:
        drop = "To train on the answers alone, set data.reasoning: drop."
        for switch in THINKING_SWITCHES:
            try:
                replace(self, variables=self.variables | {switch: True})._exchange([QUESTION, THOUGHT], None)
            except BadRow:
                continue
            return f"Set model.template_options: {{{switch}: true}}. {drop}"
        inline = f"Set data.reasoning: inline to put it in {THINK_OPEN} tags before the answer"
        return f"{inline}, or {ANOTHER_TEMPLATE}. {drop}"

    def _leaves_thought_to_template(self, answer: Turn) -> bool:
        has_thought = "".join(without_tags(split_thought(answer.content)[0])).strip()
        return bool(has_thought) and self.renders_reasoning(answer) and self.reads_tags

    def _thinks_in_tags(self, answer: Turn) -> bool:
        return (THINK_OPEN in self.text or THINK_CLOSE in self.text) and not self.renders_reasoning(answer)

    @cached_property
    def _form_of_a_prompt(self) -> tuple[tuple[str, ...], str]:
        """The control tokens before a question, and the text after it."""
        before, _, after = self.tried([Turn.saying("user", MARK)], add_generation_prompt=True).partition(MARK)
        return tuple(_found(self.special_tokens, before)), after.strip()


def words_in(template: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", template))


def with_defaults(template: str, options: Row) -> str:
    """The template, rendering under these options unless its caller gives others. A server then needs none."""
    lines = [f"{{% if {n} is not defined %}}{{% set {n} = {value!r} %}}{{% endif %}}\n" for n, value in options.items()]
    return "".join(lines) + template


def _shows_calls(text: str, turn: Turn) -> bool:
    functions = (call["function"] for call in turn.calls)
    return all(function["arguments"].get("value", function["name"]) in text for function in functions)


def _with_calls_as(message: Message, as_text: bool, with_null_content: bool) -> Message:
    if "tool_calls" not in message:
        return message
    calls = message["tool_calls"]
    if as_text:
        texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        calls = [c | {"function": c["function"] | {"arguments": text}} for c, text in zip(calls, texts, strict=True)]
    return message | {"tool_calls": calls, "content": message["content"] or (None if with_null_content else "")}


def _left_out(what: str) -> BadRow:
    return BadRow(f"this row has {what}, which the chat template leaves out. Fix the row, or {ANOTHER_TEMPLATE}.")


def _any_of(tokens: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def _found(tokens: Sequence[str], text: str) -> list[str]:
    present = [token for token in tokens if token in text]
    return _any_of(present).findall(text) if present else []
