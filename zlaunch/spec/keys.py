"""What schema.py says of each key, for the reference page and for editors."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, get_args

from zlaunch.spec import schema
from zlaunch.spec.schema import TASK_KEYS, Section, Spec


@dataclass(frozen=True)
class Described:
    meaning: str  # Markdown, with links that start at docs/
    default: str  # empty where there is none
    tasks: tuple[str, ...]  # the built-in ones that take the key
    is_section: bool


@cache
def described() -> dict[str, Described]:
    """By dotted key, in the order of the schema."""
    return dict(_walk(Spec, "", tuple(TASK_KEYS), _docstrings()))


def _walk(
    section: type[Section], prefix: str, tasks: tuple[str, ...], docstrings: dict[tuple[str, str], str]
) -> Iterator[tuple[str, Described]]:
    for name, field in section.model_fields.items():
        key, kinds = prefix + name, (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if kind in Section.__subclasses__()), None)
        own_tasks = tuple(task for task, keys in TASK_KEYS.items() if key in keys) or tasks
        meaning, _, default = docstrings[section.__name__, name].partition(" Default: ")
        yield key, Described(meaning, default.removesuffix(".") or _plain(field.default), own_tasks, bool(inner))
        if inner:
            yield from _walk(inner, f"{key}.", own_tasks, docstrings)


def _docstrings() -> dict[tuple[str, str], str]:
    """By class and field. Pydantic would read them at import, which every command would pay for."""
    return {
        (section.name, ast.unparse(field.target)): " ".join(ast.literal_eval(below.value).split())
        for section in ast.parse(inspect.getsource(schema)).body
        if isinstance(section, ast.ClassDef)
        for field, below in pairwise(section.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _plain(default: Any) -> str:
    return str(default).lower().removesuffix(".0") if isinstance(default, str | int | float) else ""
