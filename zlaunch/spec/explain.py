"""Pydantic's findings as sentences that name the key and the fix."""

import difflib
import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic import ValidationError

from zlaunch.spec import foreign
from zlaunch.spec.document import BLANK, Key, dotted
from zlaunch.spec.schema import Spec

Schema = dict[str, Any]

_KINDS = {
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "boolean": "true or false",
    "array": "a list of texts",
    "object": "a section of `key: value` lines",
}
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}


def explain(error: ValidationError) -> dict[Key, str]:
    problems: dict[Key, str] = {}
    for finding in error.errors():
        key: Key = finding["loc"]
        if finding["type"] == "extra_forbidden":
            problems[key] = _unknown(key)
        elif finding["type"] == "missing":
            problems[key] = missing(key)
        else:
            # Pydantic reports each branch of a union, under a location of its own.
            while dotted(key) not in known_keys():
                key = key[:-1]
            problems.setdefault(key, _wrong_value(key, finding["input"]))
    return problems


def missing(key: Key) -> str:
    return f"`{dotted(key)}` is missing. Add it: a spec needs task, model, data and output."


@cache
def known_keys() -> dict[str, list[Schema]]:
    """Every dotted key, with the JSON schemas of the values that it takes."""
    root = Spec.model_json_schema()

    def walk(section: Schema, prefix: str) -> Iterator[tuple[str, list[Schema]]]:
        for name, field in section.get("properties", {}).items():
            options = [option for option in field.get("anyOf", [field]) if option.get("type") != "null"]
            options = [root["$defs"][o["$ref"].rpartition("/")[2]] if "$ref" in o else o for o in options]
            yield prefix + name, options
            for option in options:
                yield from walk(option, f"{prefix}{name}.")

    return dict(walk(root, ""))


def _unknown(key: Key) -> str:
    written = dotted(key)
    if written in known_keys():
        section, name = written.rsplit(".", 1)
        return f"`{written}` has a dot, as on the command line. In the file, indent `{name}:` under `{section}:`."
    name = str(key[-1]).strip().lstrip("-").replace("-", "_").lower()
    same_name = [known for known in known_keys() if known.rpartition(".")[2] == name]
    siblings = {known.rpartition(".")[2]: known for known in known_keys() if _section(known) == dotted(key[:-1])}
    meant = siblings.get(name) or next(iter(same_name), None)
    advice = f"Did you mean `{meant}`?" if meant else foreign.ADVICE.get(name)
    if key[:2] == ("zero", "deepspeed") and advice and not _section(meant or "").startswith("zero.deepspeed"):
        return f"`{written}` can't be set here, since zlaunch derives it from the spec. {advice}"
    if not advice:
        everywhere = {known.rpartition(".")[2]: known for known in known_keys()} | siblings
        close = difflib.get_close_matches(name, siblings, 1, 0.7) or difflib.get_close_matches(name, everywhere, 1, 0.8)
        advice = f"Did you mean `{everywhere[close[0]]}`?" if close else f"The keys here are: {', '.join(siblings)}."
    return f"`{written}` is not a key. {advice}"


def _section(key: str) -> str:
    return key.rpartition(".")[0]


def _wrong_value(key: Key, value: Any) -> str:
    options = known_keys()[dotted(key)]
    shown = "nothing" if value is BLANK else json.dumps(value, ensure_ascii=False, default=lambda _: None)[:60]
    if any("\udc80" <= character <= "\udcff" for character in str(value)):  # Python's stand-ins for such bytes
        return f"`{dotted(key)}` is not UTF-8 text: {shown}. Rename the file, or give its folder or a pattern."
    if key == ("data", "columns"):
        names = ", ".join(options[0]["additionalProperties"]["enum"])
        return f"`data.columns` maps each of your columns to one of {names}, as in `{{question: prompt}}`."
    if key == ("task",):
        return "`task` must be one of sft, dpo, diffusion, or a class of your own, as in my_task.py:MyTask."
    if key == ("report_to",):
        names = ", ".join(options[0]["items"]["enum"])
        return f"`report_to` must be none, or any of {names}, not {shown}."
    if key == ("checkpoint", "every"):
        return "`checkpoint.every` must be a number of steps such as 500, a time such as 90s, 15m or 2h, or never."
    if key == ("train", "learning_rate"):
        options = options[:1]  # or, less often, a number for each component
    if any(option.get("type") == "number" for option in options):
        options = [option for option in options if option.get("type") != "integer"]
    message = f"`{dotted(key)}` must be {' or '.join(map(_describe, options))}, not {shown}."
    if key == ("lora",):
        return f"{message} Write `lora: {{}}` for the default LoRA, or remove the line for a full fine-tune."
    takes_text = all(option.get("type") in ("string", "array") and not _choices(option) for option in options)
    if takes_text and isinstance(value, int | float | dict):
        return f"{message} If that is meant as text, put it in quotes."
    return message


def _choices(option: Schema) -> list[Any]:
    return [option["const"]] if "const" in option else option.get("enum", [])


def _describe(option: Schema) -> str:
    if choices := _choices(option):
        return f"one of {', '.join(choices)}" if len(choices) > 1 else str(choices[0])
    bounds = " and ".join(f"{words} {option[bound]}" for bound, words in _BOUNDS.items() if bound in option)
    return _KINDS[option["type"]] + (f" ({bounds})" if bounds else "")
