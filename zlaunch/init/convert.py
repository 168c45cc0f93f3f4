"""Converts another tool's config to keys of a spec, and accounts for every key that it held.

This file reads a config as a flat list of settings, and keeps the ledger. The rules are each dialect's.
"""

import json
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import hjson
from pydantic import ValidationError

from zlaunch.errors import UsageError
from zlaunch.spec import Spec
from zlaunch.spec.document import BLANK, MAX_BYTES, MAX_DEPTH, Document, plain_value

# Each function takes a file's path and values, and returns a `Ledger`, or None if the file is not of its dialect.
DIALECTS = ("zlaunch.init.from_accelerate:convert_accelerate_or_deepspeed",)

MOST_KEYS = 500
LINE_WIDTH = 100
LONGEST_SHOWN = 80
SECRET = re.compile(r"api_?key|secret|password|(?<![a-z])token(?![a-z])", re.IGNORECASE)


class Outcome(Enum):
    """What became of a setting. The values are the headings of the account."""

    CARRIED = "Carried over"
    NEEDLESS = "Not needed"
    CHANGED = "Carried over with a change"
    DROPPED = "Not carried over"


@dataclass(eq=False)
class Setting:
    """One key of a config, and what became of it."""

    key: tuple[str, ...]
    written: Any = None
    outcome: Outcome | None = None
    why: str = ""

    @property
    def is_auto(self) -> bool:
        return isinstance(self.written, str) and self.written.lower() == "auto"

    @property
    def is_unset(self) -> bool:
        return self.value is None and not self.is_auto

    @cached_property
    def value(self) -> Any:
        """The value, or None if it is absent, empty or "auto". 5e8 and "5e8" are whole numbers, and "no" is false."""
        value = plain_value(str(self.written)) if isinstance(self.written, str | float | int) else self.written
        return None if self.is_auto or value is BLANK or value in ({}, []) else value

    @property
    def word(self) -> str:
        return "" if self.value is None else str(self.value).lower()

    @property
    def count(self) -> int | None:
        return self.value if type(self.value) is int and 0 < self.value < 2**31 else None

    @cached_property
    def name(self) -> str:
        """The dotted key. Odd parts are quoted, so that none can pass for an editor's directive in a comment."""
        return ".".join(part if re.fullmatch(r"\w{1,80}", part, re.ASCII) else shown(part) for part in self.key)

    def __str__(self) -> str:
        is_secret = SECRET.search(f"{self.key} {self.written}")
        return f"{self.name} = {'(hidden)' if is_secret else shown(self.written)}"

    def settle(self, outcome: Outcome, why: str) -> None:
        """Records the outcome, unless there is one already."""
        if not self.outcome:
            self.outcome = outcome
            self.why = why


class Config:
    """One file's settings, by their dotted keys."""

    def __init__(self, path: Path | str = "", values: dict[str, Any] | None = None) -> None:
        self.name = _escaped(str(path))
        self.settings = list(_flat(values or {}, ()))
        if len(self.settings) > MOST_KEYS:
            raise UsageError(f"{path}: a config holds at most {MOST_KEYS} keys. Is this the right file?")
        self._in_force = {setting.key: setting for setting in self.settings}

    def __bool__(self) -> bool:
        return bool(self.settings)

    def __getitem__(self, dotted: str) -> Setting:
        """A key that is absent reads as an empty setting."""
        key = tuple(dotted.split("."))
        return self._in_force.get(key) or Setting(key)

    def under(self, dotted: str) -> list[Setting]:
        start = tuple(dotted.split("."))
        return [setting for key, setting in self._in_force.items() if key[: len(start)] == start]

    def set_aside(self, settings: list[Setting], outcome: Outcome, why: str) -> None:
        """Settles these settings, and makes them read as absent from here on."""
        for setting in settings:
            if not setting.is_unset:
                setting.settle(outcome, why)
            self._in_force.pop(setting.key, None)


@dataclass
class Ledger:
    """The spec's values so far, and the configs that they come from."""

    configs: list[Config]
    values: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on what the configs leave unsaid

    def put(self, key: str, value: Any, *sources: Setting, change: str = "") -> bool:
        """Sets a key of the spec, if the spec takes that value. `change` says how the result differs."""
        *sections, name = key.split(".")
        alone = reduce(lambda inner, section: {section: inner}, reversed(sections), {name: value})
        try:
            Spec.model_validate({"task": "sft", "output": "anywhere", **alone})
        except ValidationError:
            for source in sources:
                source.settle(Outcome.DROPPED, f"`{key}` can't take this value.")
            return False
        reduce(lambda outer, section: outer.setdefault(section, {}), sections, self.values)[name] = value
        for source in sources:
            source.settle(Outcome.CHANGED if change else Outcome.CARRIED, change or key)
        return True

    def carry(self, setting: Setting, key: str) -> bool:
        """Carries over a setting that means just what `key` means."""
        if setting.is_auto:
            setting.settle(Outcome.DROPPED, f"Your script filled it in. Set `{key}` to what you gave the script.")
        return setting.value is not None and self.put(key, setting.value, setting)

    def assume(self, key: str, value: Any, why: str) -> None:
        """Sets a key for a setting that was left out, and whose default in the other tool is not zlaunch's."""
        self.put(key, value)
        self.notes.append(f"`{key}` is {value}: {why}")

    def account(self) -> list[str]:
        """Lists each setting's outcome, for the screen and the spec's comments. What needs attention comes last."""
        lines: list[str] = []
        for outcome in Outcome:
            for config in self.configs:
                if settings := [setting for setting in config.settings if setting.outcome is outcome]:
                    lines += ["", f"{outcome.value}, from {config.name}:", *_entries(settings)]
        if self.notes:
            lines += ["", "To check:", *(line for note in self.notes for line in _wrapped(note, "  - ", "    "))]
        return lines[1:]


def convert(source: Path) -> Ledger:
    values = read_values(source)
    for dialect in DIALECTS:
        if ledger := pkgutil.resolve_name(dialect)(source, values):
            return ledger
    if not values:
        hint = "It holds no keys."
    elif {"task", "output"} <= values.keys():
        hint = "It is a spec already: give it to `zlaunch plan`."
    elif isinstance(named := values.get("deepspeed"), str):
        hint = f"It is another trainer's recipe. Convert the DeepSpeed JSON that it names, {shown(named)}."
    else:
        hint = "The first has `distributed_type`, and the second `zero_optimization` or `train_batch_size`."
    raise UsageError(f"{source} is neither an accelerate config nor a DeepSpeed JSON. {hint}")


def first_given(*settings: Setting) -> Setting:
    """Returns the setting that counts, of several ways to say one thing, and settles the others."""
    given = [setting for setting in settings if setting.value is not None]
    autos = [setting for setting in settings if setting.is_auto]
    first, *others = [*given, *autos] or settings[:1]
    for other in others:
        if other.is_auto or other.word == first.word:
            other.settle(Outcome.NEEDLESS, f"`{first.name}` stands for it.")
        else:
            other.settle(Outcome.DROPPED, f"`{first.name}` counts in its place.")
    return first


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_values(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            stored = file.read(MAX_BYTES + 1)
        if len(stored) > MAX_BYTES:
            raise UsageError(f"{path}: a config is at most {MAX_BYTES // 1000} kB. Is this the right file?")
        text = stored.decode(json.detect_encoding(stored))
    except OSError as error:
        raise UsageError(
            f"{path}: can't read it ({error.strerror}). Give an accelerate config or a DeepSpeed JSON."
        ) from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: can't be read as text ({error.reason}). Use UTF-8.") from None
    if text.lstrip().startswith("```"):
        raise UsageError(f"{path}: it begins with a Markdown fence. Remove the lines of backticks.")
    is_json = path.suffix.lower() == ".json" or (not is_yaml(path) and text.lstrip().startswith("{"))
    values = _from_json(text, path) if is_json else Document(str(path), kind="config").parse(text)
    return values if isinstance(values, dict) else {}


def _from_json(text: str, path: Path) -> Any:
    """Parses JSON as DeepSpeed does, with Hjson, which allows comments and trailing commas."""

    def section(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, value in pairs:
            if name in values:
                raise UsageError(f"{path}: {shown(name)} is repeated within one section. Keep one.")
            values[name] = value
        return values

    too_deep = UsageError(f"{path}: a config nests at most {MAX_DEPTH} levels deep. Is this the right file?")
    try:
        values = hjson.loads(text, object_pairs_hook=section)
    except hjson.HjsonDecodeError as error:
        raise UsageError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}. Fix that line.") from None
    except (ValueError, OverflowError):
        raise UsageError(f"{path}: one of its numbers is too large to read. Fix it.") from None
    except IndexError:
        raise UsageError(f"{path}: this is not valid JSON: it ends too early. Copy it again.") from None
    except RecursionError:
        raise too_deep from None
    if _nests_deeper(values, MAX_DEPTH):
        raise too_deep
    return values


def _nests_deeper(value: Any, levels: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels < 0 or any(_nests_deeper(item, levels - 1) for item in inner)


def shown(value: Any) -> str:
    text = json.dumps(None if value is BLANK else value, ensure_ascii=False, default=lambda _: None)
    return _escaped(text if len(text) <= LONGEST_SHOWN else text[:LONGEST_SHOWN] + "...")


def _escaped(text: str) -> str:
    """Puts text on one line, with nothing in it that a terminal or a YAML parser would act on."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _flat(section: dict[str, Any], at: tuple[str, ...]) -> Iterator[Setting]:
    for name, value in section.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, (*at, name))
        else:
            yield Setting((*at, name), value)


def _entries(settings: list[Setting]) -> Iterator[str]:
    if settings[0].outcome is Outcome.CARRIED:
        yield from (f"  {setting}  ->  {setting.why}" for setting in settings)
        return
    for why in dict.fromkeys(setting.why for setting in settings):
        yield from (f"  {setting}" for setting in settings if setting.why == why)
        yield from _wrapped(why, " " * 6, " " * 6)


def _wrapped(text: str, first: str, rest: str) -> list[str]:
    return textwrap.wrap(text, LINE_WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)
