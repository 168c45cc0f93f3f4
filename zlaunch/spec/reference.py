"""Writes what is generated from schema.py: the tables of docs/spec.md, and the JSON Schema for editors.

`make reference` runs this module.
"""

import ast
import inspect
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

from zlaunch.registry import LANGUAGE, OPTIMIZERS, PIPELINE, TASKS, Modality
from zlaunch.spec import schema
from zlaunch.spec.document import WORDS
from zlaunch.spec.explain import ENTRY_LISTS, Schema, entry_keys, known_keys
from zlaunch.spec.load import SHORT_FOR_PATH
from zlaunch.spec.schema import NO_TRACKER, DatasetSpec, Section, Spec

DEEPSPEED = "zero.deepspeed."
NULL = {"type": "null"}
REQUIRED = ("output", "hub.repo", "grpo.rewards", "distill.teacher")
_OPTIMIZERS = ", ".join(f"`{name}` ({row.about})" for name, row in OPTIMIZERS.items())


@dataclass(frozen=True)
class Described:
    meaning: str  # Markdown, with links that start at docs/
    default: str  # empty where there is none
    tasks: tuple[str, ...]  # the built-in ones that take the key
    is_section: bool


@cache
def described() -> dict[str, Described]:
    """What schema.py says of each dotted key, in the order of the schema."""
    return dict(_walk(Spec, "", tuple(TASKS), _docstrings()))


@cache
def described_entry(section: type[Section]) -> dict[str, Described]:
    """The same for the keys of an entry of one of `ENTRY_LISTS`."""
    return dict(_walk(section, "", tuple(TASKS), _docstrings()))


def _walk(
    section: type[Section], prefix: str, tasks: tuple[str, ...], docstrings: dict[tuple[str, str], str]
) -> Iterator[tuple[str, Described]]:
    for name, field in section.model_fields.items():
        key = prefix + name
        kinds = (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if kind in Section.__subclasses__()), None)
        key_tasks = tuple(task for task, row in TASKS.items() if key in {*row.keys, row.section}) or tasks
        meaning, _, default = docstrings[section.__name__, name].partition(" Default: ")
        meaning = meaning.replace("{optimizers}", _OPTIMIZERS)
        yield key, Described(meaning, default.removesuffix(".") or _plain(field.default), key_tasks, bool(inner))
        if inner:
            yield from _walk(inner, f"{key}.", key_tasks, docstrings)


def _docstrings() -> dict[tuple[str, str], str]:
    """The docstrings by class and field. Pydantic would read them at import, which every command would pay for."""
    return {
        (section.name, ast.unparse(field.target)): " ".join(ast.literal_eval(below.value).split())
        for section in ast.parse(inspect.getsource(schema)).body
        if isinstance(section, ast.ClassDef)
        for field, below in pairwise(section.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _plain(default: Any) -> str:
    return str(default).lower().removesuffix(".0") if isinstance(default, str | int | float) else ""


def refreshed(page: str) -> str:
    """The page, with new tables between its marks."""
    entry = _table([_row(key, about) for key, about in described_entry(DatasetSpec).items()])
    tables = {"keys": _key_tables(), "dataset": entry, "deepspeed": _deepspeed_table()}
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda mark: f"{mark[1]}\n{tables[mark[2]]}\n{mark[3]}",
        page,
        flags=re.DOTALL,
    )


def _key_tables() -> str:
    shared: list[str] = []
    by_modality: dict[tuple[str, ...], list[str]] = {_tasks_of(modality): [] for modality in (LANGUAGE, PIPELINE)}
    for key, about in described().items():
        if key.startswith(DEEPSPEED):
            continue
        if tasks := next((tasks for tasks in by_modality if set(about.tasks) <= set(tasks)), None):
            opening = "" if about.tasks == tasks else f"{_listed(about.tasks)} only. "
            by_modality[tasks].append(_row(key, about, opening))
        else:
            shared.append(_row(key, about))
    sections = [f"### For {_listed(tasks)}\n\n{_table(rows)}" for tasks, rows in by_modality.items()]
    return "\n".join([_table(shared), *sections])


def _tasks_of(modality: Modality) -> tuple[str, ...]:
    return tuple(task for task, row in TASKS.items() if row.modality is modality)


def _listed(tasks: tuple[str, ...]) -> str:
    *others, last = (f"`{task}`" for task in tasks)
    return f"{', '.join(others)} and {last}" if others else last


def _deepspeed_table() -> str:
    settings = {key: about for key, about in described().items() if key.startswith(DEEPSPEED) and not about.is_section}
    return _table([_row(key.rpartition(".")[2], about) for key, about in settings.items()])


def _row(key: str, about: Described, opening: str = "") -> str:
    name = f"**`{key}`**" if about.is_section else f"`{key}`"
    return f"| {name} | {about.default} | {opening}{about.meaning} |\n".replace("|  |", "| |")


def _table(rows: list[str]) -> str:
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def _in_any_case(words: Iterable[str]) -> str:
    """JSON Schema's patterns have no flags."""
    return "(" + "|".join("".join(f"[{letter}{letter.upper()}]" for letter in word) for word in words) + ")"


# Quoted values are text, and an editor's parser leaves some plain ones so: 2e-4 in YAML 1.1, 1_000 or yes in YAML 1.2.
LEFT_AS_TEXT = {
    "integer": r"^\+?([0-9]+(\.[0-9]*)?[eE]\+?[0-9]+|[0-9]+(_[0-9]+)*)$",
    "number": r"^\+?(([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+(_[0-9]+)+)$",
    "boolean": f"^{_in_any_case(word for word, value in WORDS.items() if value is not None)}$",
}


def json_schema() -> Schema:
    """The spec as a JSON Schema, with the short forms that the loader takes. It leaves clashes to the loader."""
    built_in = {"required": ["task"], "properties": {"task": {"enum": list(TASKS)}}}
    with_path = {
        "type": ["string", "array", "object"],
        "required": ["path"],
        "properties": {"path": {"not": NULL}},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # the draft that every editor reads
        "$comment": "A zlaunch spec. Written by `zlaunch schema`.",
        **_section(""),
        "if": built_in,
        "then": {"required": list(SHORT_FOR_PATH), "properties": dict.fromkeys(SHORT_FOR_PATH, with_path)},
    }


def schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"


def _section(key: str) -> Schema:
    properties = {inner.rpartition(".")[2]: _key(inner) for inner in known_keys() if inner.rpartition(".")[0] == key}
    if key == "zero.deepspeed":
        properties |= _section(f"{key}.zero_optimization")["properties"]
    needed = [name for section, _, name in (one.rpartition(".") for one in REQUIRED) if section == key]
    required = {"required": needed} if needed else {}
    return {"type": "object", "properties": properties, "additionalProperties": False} | required


def _entry(section: type[Section]) -> Schema:
    required = [name for name, field in section.model_fields.items() if field.is_required()]
    properties = {
        key: _with_hover(about, [*_all_spellings(entry_keys(section)[key]), *([] if key in required else [NULL])])
        for key, about in described_entry(section).items()
    }
    return {"type": "object", "properties": properties, "additionalProperties": False, "required": required}


def _key(key: str) -> Schema:
    return _with_hover(described()[key], _forms(key) if key in REQUIRED else [*_forms(key), NULL])


def _with_hover(about: Described, forms: list[Schema]) -> Schema:
    hover = about.meaning
    if len(about.tasks) < len(TASKS):
        hover += f" For {_listed(about.tasks)}."
    if about.default:
        hover += f" Default: {about.default}."
    hover = re.sub(r"\[([^\[\]]+)\]\(\S+?\)", r"\1", hover)  # an editor can't follow links into docs/
    # With anyOf, yaml-language-server garbles the hover text. So no two forms may take the same value.
    return {"description": hover.replace("`", ""), "markdownDescription": hover, "oneOf": forms}


def _forms(key: str) -> list[Schema]:
    if described()[key].is_section:
        short = _forms(f"{key}.path") if key in SHORT_FOR_PATH else []
        return [_section(key), *(form for form in short if form["type"] != "object")]
    options = known_keys()[key]
    if key == "task":
        return [{"type": "string", "enum": list(TASKS)}, {"type": "string", "pattern": r"^.+\.py:[^.:/ -]+$"}]
    if key == "report_to":
        return _trackers(options[0]["items"]["enum"])
    if section := ENTRY_LISTS.get(tuple(key.split("."))):  # Any text is right there, so a number left as text is too.
        single = [{"type": "string", "minLength": 1}, _entry(section)]
        numbers = [_bare(option) for option in options if option["type"] in ("integer", "number")]
        fewest = max(option.get("minItems", 0) for option in options)
        return [*single, {"type": "array", "items": {"oneOf": single}, "minItems": fewest}, *numbers]
    return _all_spellings(options)


def _all_spellings(options: list[Schema]) -> list[Schema]:
    if any(option["type"] == "number" for option in options):
        options = [option for option in options if option["type"] != "integer"]
    return [form for option in options for form in _spellings(option)]


def _bare(option: Schema) -> Schema:
    return {word: value for word, value in option.items() if word not in ("title", "default")}


def _spellings(option: Schema) -> list[Schema]:
    option = _bare(option)
    if isinstance(values := option.get("additionalProperties"), dict):
        option["additionalProperties"] = {"oneOf": _spellings(values)}
    if option["type"] == "array":
        items = option["items"]
        if "minItems" in option and "maxItems" in option:  # A pair has no short form.
            return [option | {"items": {"oneOf": _spellings(items)}}]
        return [option, items]
    if pattern := LEFT_AS_TEXT.get(option["type"]):
        return [option, {"type": "string", "pattern": pattern}]
    return [option]


def _trackers(names: list[str]) -> list[Schema]:
    name = _in_any_case(names)
    none = _in_any_case([NO_TRACKER])
    offered = {"enum": [*names, NO_TRACKER]}
    off = _in_any_case(word for word, value in WORDS.items() if value is False)
    return [
        {"type": "string", **offered},
        {"type": "string", "pattern": rf"^\s*({name}(\s*,\s*{name})*|{none}|{off})\s*$", "not": offered},
        {"type": "array", "items": {"anyOf": [{"enum": names}, {"type": "string", "pattern": f"^{name}$"}]}},
        {"type": "array", "items": {"type": "string", "pattern": f"^{none}$"}, "minItems": 1},
        {"const": False},
    ]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
