"""`prompt_format`: a prompt that is made of a row's columns, in place of the chat template's."""

import re
from collections.abc import Callable

from zlaunch.spec.schema import DataSpec

ALPACA = "alpaca"
# These are the two prompts of Stanford Alpaca.
_ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Response:\n"
)
_ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
)
# All that stands between two braces is a column's name. `str.format` would also reach for attributes.
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def text_of_format(prompt_format: str, has_input: bool = False) -> str:
    if prompt_format != ALPACA:
        return prompt_format
    return _ALPACA_WITH_INPUT if has_input else _ALPACA


def fields_of(text: str) -> list[str]:
    return list(filter(None, _FIELD.findall(text)))


def filled(text: str, value_of: Callable[[str], str]) -> str:
    return _FIELD.sub(lambda match: value_of(match[1]) if match[1] else match[0][0], text)


def is_all_formatted(data: DataSpec) -> bool:
    return bool(data.path) and all(entry.prompt_format for entry in data.datasets)


def format_of_questions(data: DataSpec) -> str | None:
    """The format that all the training rows have, if a question alone can fill it."""
    formats = {entry.prompt_format or "" for entry in data.datasets}
    text = text_of_format(formats.pop()) if len(formats) == 1 else ""
    return text if len(set(map(str.lower, fields_of(text)))) == 1 else None


def as_trained(prompt: str, data: DataSpec) -> str:
    """A question in the format of the training rows, unless it is in that already."""
    if not (text := format_of_questions(data)):
        return prompt
    first, *_, last = filled(text, lambda _name: "\0").split("\0")
    # Alpaca's two prompts share only this much of their start.
    is_formatted = prompt.startswith(first[:40]) and prompt.endswith(last)
    return prompt if is_formatted else filled(text, lambda _name: prompt)


def format_problem(prompt_format: str) -> str | None:
    text = text_of_format(prompt_format)
    if re.search("[{}]", _FIELD.sub("", text)):
        return "`prompt_format` has a brace with no column's name in it. For the brace itself, write it twice."
    if not fields_of(text):
        return f"`prompt_format` is the word {ALPACA}, or text that names columns, such as 'Q: {{question}} A:'."
    return None
