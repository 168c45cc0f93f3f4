"""Renders a chat by the model's template, and finds the characters that the assistant says."""

import re
from collections.abc import Iterator
from datetime import datetime
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from zlaunch.data.layouts import BadRow, Chat, Message
from zlaunch.data.vision import Vision

Span = tuple[int, int]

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
_MARKERS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = "zlaunchStandIn0b5e"


class RenderedChat:
    def __init__(self, chat: Chat, tokenizer: PreTrainedTokenizerBase, vision: Vision | None = None) -> None:
        self._chat, self._vision = chat, vision
        template = vision.template if vision else tokenizer.get_chat_template(tools=chat.tools)
        self._template = _STOPPED_CLOCK + template if "strftime_now" in template else template
        self._variables = tokenizer.special_tokens_map
        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        # Markers can't tell a trained turn from one in the prompt.
        self.marked = bool(_MARKERS.search(self._template)) and chat.answers == turns
        (self.text,), self._marks = self._render(chat.messages, return_assistant_tokens_mask=self.marked)
        self._check_tools_are_rendered()

    def answers(self) -> Iterator[Span]:
        """Each trained turn, from after its header to the end of its closing tokens."""
        return iter(self._marks[0]) if self.marked else map(self._answer, self._chat.answers)

    def prompt(self) -> str:
        """The chat with the header of an answer after it."""
        return self._text_of(self._chat.messages, add_generation_prompt=True)

    def _answer(self, turn: int) -> Span:
        messages = self._chat.messages
        if turn == 0:
            return self._answer_by_difference(turn)
        prompt = self._text_of(messages[:turn], add_generation_prompt=True)
        through = self.text if turn == len(messages) - 1 else self._text_of(messages[: turn + 1])
        has_header = prompt != self._text_of(messages[:turn])
        if has_header and through.startswith(prompt) and self.text.startswith(through):
            return len(prompt), len(through)
        return self._answer_by_difference(turn)

    def _answer_by_difference(self, turn: int) -> Span:
        """For templates that render a turn differently once others follow it, as those of reasoning models do.

        The answer is what changes when it is swapped for a stand-in, and then what closes the stand-in's turn.
        """
        messages = self._chat.messages
        swapped = [*messages[:turn], {"role": "assistant", "content": _STAND_IN}]
        before, found, after = self._text_of(swapped + messages[turn + 1 :]).partition(_STAND_IN)
        if not found:
            raise BadRow("the chat template leaves out an answer. Set model.chat_template to one that renders it.")
        start = len(commonprefix([before, self.text]))
        end = len(self.text) - len(commonprefix([after[::-1], self.text[start:][::-1]]))
        closing = self._text_of(swapped).partition(_STAND_IN)[2]
        return start, end + len(commonprefix([closing, self.text[end:]]))

    def _check_tools_are_rendered(self) -> None:
        """Many templates pass over tools and calls in silence."""
        messages = self._chat.messages
        bare = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
        for what, present, change in (
            ("tools", self._chat.tools, {"messages": messages, "tools": None}),
            ("tool calls", bare != messages, {"messages": bare}),
        ):
            try:
                ignored = present and self._text_of(**change) == self.text
            except BadRow:
                ignored = False  # it can't do without them
            if ignored:
                raise BadRow(
                    f"this row has {what}, which the chat template leaves out. "
                    "Set model.chat_template to a Jinja file that renders them."
                )

    def _text_of(self, messages: list[Message], **options: Any) -> str:
        return self._render(messages, **options)[0][0]

    def _render(self, messages: list[Message], **options: Any) -> Any:
        options = {"tools": self._chat.tools, "chat_template": self._template} | self._variables | options
        try:
            return render_jinja_template([self._vision.for_template(messages) if self._vision else messages], **options)
        except Exception as error:  # a template can raise anything
            raise BadRow(f"the chat template refuses this row ({error}). Mend the row or the template.") from error
