"""Reads quoted numbers and booleans, as JSON exports and templates write them, where the key takes no such text."""

from typing import Any

from zlaunch.spec import paths
from zlaunch.spec.document import Key, dotted, plain_value
from zlaunch.spec.explain import Schema, known_keys


def unquoted(value: Any, key: Key = ()) -> Any:
    if isinstance(value, dict):
        return {name: unquoted(inner, (*key, name)) for name, inner in value.items()}
    if not isinstance(value, str):
        return value
    plain = plain_value(value.strip())
    return plain if isinstance(plain, int | float) and _is_meant(key, value, plain) else value


def _is_meant(key: Key, text: str, plain: float) -> bool:
    if key == ("data", "eval"):  # a share, unless it names a file or a split
        return 0 < plain < 1 and not paths.exists(text)
    if key[:2] == ("model", "processor"):
        return True
    if key[:2] == ("model", "template_options"):  # to a template, the text "false" is true
        return text.lower() in ("true", "false")
    kinds = ("boolean",) if isinstance(plain, bool) else ("integer", "number")
    return any(option.get("type") in kinds for option in _options(key))


def _options(key: Key) -> list[Schema]:
    """Also of an entry in a map, such as one component's learning rate."""
    entries = [option.get("additionalProperties") for option in known_keys().get(dotted(key[:-1]), [])]
    return known_keys().get(dotted(key)) or [entry for entry in entries if isinstance(entry, dict)]
