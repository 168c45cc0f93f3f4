"""The value of a row's cell as text, a list or an object, in whichever form the file has it."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

Row = dict[str, Any]

MAX_REPR_CHARACTERS = 1_000_000  # Parsing Python's notation takes hundreds of bytes for each character.


class BadRow(Exception):
    """What is wrong with a row, and the fix. The caller adds where it stands."""


def folded(name: str) -> str:
    return name.strip().lower()


def shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)[:60]


def is_empty(value: Any) -> bool:
    """Whether a cell is empty. pandas writes an empty cell as NaN."""
    return value in (None, "", [], "[]") or (isinstance(value, float) and math.isnan(value))


def text_of(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if is_empty(value):
        return ""
    if not isinstance(value, int | float):
        raise BadRow(f"`{name}` must be text in quotes, not {shown(value)}.")
    return json.dumps(value)


def decoded(value: Any, name: str) -> Any:
    """The list or object in a cell. In a CSV file it is JSON text, or Python's notation if pandas wrote it."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if len(value) <= MAX_REPR_CHARACTERS and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy prints an array's objects on lines of their own, with no commas.
            return json.loads(json.dumps(ast.literal_eval(re.sub(r"\}\n +\{", "}, {", value.strip()))))
    raise BadRow(f"`{name}` must be a list or object, or JSON text of one, not {shown(value)}.")


def objects_of(value: Any, name: str) -> list[Row]:
    value = [] if is_empty(value) else decoded(value, name)
    listed = [value] if isinstance(value, dict) else value
    if not isinstance(listed, list) or not all(isinstance(item, dict) for item in listed):
        raise BadRow(f"`{name}` must be a list of objects, not {shown(value)}.")
    return listed


def flag_of(value: Any) -> bool | None:
    """Whether the value says yes or no, as a number, a boolean or the text of one. None if it says neither."""
    return {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}.get(folded(str(value)))
