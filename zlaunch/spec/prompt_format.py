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


def texts_of(prompt_format: str | list[str] | None) -> tuple[str, str]:
    """The format's text for rows that have every value, and its text for the others."""
    if isinstance(prompt_format, list):
        return prompt_format[0], prompt_format[1]
    return (_ALPACA_WITH_INPUT, _ALPACA) if prompt_format == ALPACA else (prompt_format or "", prompt_format or "")


def fields_of(text: str) -> list[str]:
    return list(filter(None, _FIELD.findall(text)))


def filled(text: str, value_of: Callable[[str], str]) -> str:
    return _FIELD.sub(lambda match: value_of(match[1]) if match[1] else match[0][0], text)


def is_all_formatted(data: DataSpec) -> bool:
    return bool(data.path) and all(entry.prompt_format for entry in data.datasets)


def format_of_questions(data: DataSpec) -> str | None:
    """The format that all the training rows have, if a question alone can fill it."""
    texts = {texts_of(entry.prompt_format)[1] for entry in data.datasets}
    text = texts.pop() if len(texts) == 1 else ""
    return text if len(set(map(str.lower, fields_of(text)))) == 1 else None


def as_trained(prompt: str, data: DataSpec) -> str:
    """A question in the format of the training rows, unless it is in that already."""
    if not (text := format_of_questions(data)):
        return prompt
    for known in {known for entry in data.datasets for known in texts_of(entry.prompt_format)}:
        first, *_, last = filled(known, lambda _name: "\0").split("\0")
        if (first or last) and prompt.startswith(first) and prompt.endswith(last):
            return prompt
    return filled(text, lambda _name: prompt)


def format_problem(prompt_format: str | list[str]) -> str | None:
    texts = texts_of(prompt_format)
    if any(re.search("[{}]", _FIELD.sub("", text)) for text in texts):
        return "`prompt_format` has a brace with no column's name in it. For the brace itself, write it twice."
    if not all(map(fields_of, texts)):
        return f"`prompt_format` is the word {ALPACA}, or text that names columns, such as 'Q: {{question}} A:'."
    if texts[0] != texts[1] and set(fields_of(texts[0])) <= set(fields_of(texts[1])):
        return "of the two texts of `prompt_format`, the first must name a column that the second does not."
    return None
