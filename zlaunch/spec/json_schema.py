"""The spec as a JSON Schema, with the short forms that the loader takes. It leaves clashes to the loader."""

import json
import re
from collections.abc import Iterable

from zlaunch.spec.document import WORDS
from zlaunch.spec.explain import Schema, known_keys
from zlaunch.spec.keys import described
from zlaunch.spec.load import SHORT_FOR_PATH
from zlaunch.spec.schema import NO_TRACKER, TASK_KEYS

NULL = {"type": "null"}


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
    built_in = {"required": ["task"], "properties": {"task": {"enum": list(TASK_KEYS)}}}
    with_path = {
        "type": ["string", "array", "object"],
        "required": ["path"],
        "properties": {"path": {"type": ["string", "array"]}},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # the draft that every editor reads
        "$comment": "A zlaunch spec. Written by `zlaunch schema`.",
        **_section(""),
        "required": ["output"],  # a spec for `zlaunch run` needs no more
        "if": built_in,
        "then": {"required": list(SHORT_FOR_PATH), "properties": dict.fromkeys(SHORT_FOR_PATH, with_path)},
    }


def schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"


def _section(key: str) -> Schema:
    properties = {inner.rpartition(".")[2]: _key(inner) for inner in known_keys() if inner.rpartition(".")[0] == key}
    if key == "zero.deepspeed":
        properties |= _section(f"{key}.zero_optimization")["properties"]
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _key(key: str) -> Schema:
    about = described()[key]
    hover = about.meaning
    if len(about.tasks) < len(TASK_KEYS):
        hover += f" For {' and '.join(f'`{task}`' for task in about.tasks)}."
    if about.default:
        hover += f" Default: {about.default}."
    hover = re.sub(r"\[([^\[\]]+)\]\(\S+?\)", r"\1", hover)  # an editor can't follow links into docs/
    forms = _forms(key) if key == "output" else [*_forms(key), NULL]
    # With anyOf, yaml-language-server garbles the hover text. So no two forms may take the same value.
    return {"description": hover.replace("`", ""), "markdownDescription": hover, "oneOf": forms}


def _forms(key: str) -> list[Schema]:
    if described()[key].is_section:
        return [_section(key), *(_forms(f"{key}.path") if key in SHORT_FOR_PATH else ())]
    options = known_keys()[key]
    if key == "task":
        return [{"type": "string", "enum": list(TASK_KEYS)}, {"type": "string", "pattern": r"^.+\.py:[^.:/ -]+$"}]
    if key == "report_to":
        return _trackers(options[0]["items"]["enum"])
    if any(option["type"] == "number" for option in options):
        options = [option for option in options if option["type"] != "integer"]
    if any(option["type"] == "string" and "minLength" in option for option in options):
        return [_bare(option) for option in options]  # any text is right, so a number left as text is too
    return [form for option in options for form in _spellings(option)]


def _bare(option: Schema) -> Schema:
    return {word: value for word, value in option.items() if word not in ("title", "default")}


def _spellings(option: Schema) -> list[Schema]:
    option = _bare(option)
    if isinstance(values := option.get("additionalProperties"), dict):
        option["additionalProperties"] = {"oneOf": _spellings(values)}
    if option["type"] == "array":
        return [option, option["items"]]
    if pattern := LEFT_AS_TEXT.get(option["type"]):
        return [option, {"type": "string", "pattern": pattern}]
    return [option]


def _trackers(names: list[str]) -> list[Schema]:
    name, none, offered = _in_any_case(names), _in_any_case([NO_TRACKER]), {"enum": [*names, NO_TRACKER]}
    off = _in_any_case(word for word, value in WORDS.items() if value is False)
    return [
        {"type": "string", **offered},
        {"type": "string", "pattern": rf"^\s*({name}(\s*,\s*{name})*|{none}|{off})\s*$", "not": offered},
        {"type": "array", "items": {"anyOf": [{"enum": names}, {"type": "string", "pattern": f"^{name}$"}]}},
        {"type": "array", "items": {"type": "string", "pattern": f"^{none}$"}, "minItems": 1},
        {"const": False},
    ]
