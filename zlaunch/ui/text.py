"""Formats values and labelled lines for a person. Byte sizes go through `rich.filesize.decimal`."""

import math
import re
import textwrap

LABEL_WIDTH = 10
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes control characters. Data, file names and a model's answers can hold some that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def labelled(label: str, text: str, width: int | None = None, indent: int = LABEL_WIDTH) -> str:
    """Puts `text` beside `label`, with a hanging indent. With a `width`, it is wrapped between words.

    rich's tables would split or crop a long path or override, and pad each line with spaces.
    """
    if width:
        text = textwrap.fill(text, width - indent, break_long_words=False, break_on_hyphens=False)
    return label.ljust(indent) + text.replace("\n", "\n" + " " * indent)


def truncated(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}{ending}"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def format_count(count: float) -> str:
    """Rounds a large count, as in 7.2B or 135.0M."""
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:.1f}{suffix}"
    return f"{count:.0f}"


def format_number(value: float | None, digits: int = 4) -> str:
    if value is None or not math.isfinite(value):
        return "NaN"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"


def format_override(key: str, value: object) -> str:
    """Writes a spec's value as it is typed on the command line."""
    return f"{key}={','.join(map(str, value)) if isinstance(value, list) else str(value).lower()}"
