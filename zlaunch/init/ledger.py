"""Another tool's config as a flat list of settings, and the ledger of what became of each."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from zlaunch.errors import UsageError
from zlaunch.spec import Spec
from zlaunch.spec.document import BLANK, plain_value

MOST_KEYS = 500
LINE_WIDTH = 100
LONGEST_SHOWN = 80
SECRET = re.compile(
    r"(api|access|private)[-_]?key|_key$|secret|passw|credential|webhook|(?<![a-z])(auth|pass|pwd)(?![a-z])"
    r"|(?<![a-z])(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)(?<!per_)(?<!max_)token(?![a-z]|_id|_scal|_cap|_drop|_warm)",
    re.IGNORECASE,
)
# A hub token, or a URL with a login or a signature in it.
CREDENTIAL = re.compile(r"\bhf_[A-Za-z0-9]{20}|://[^/\s]{1,500}@|://\S{1,2000}[?&][\w-]{0,40}(sig|token|key)", re.I)


class Outcome(Enum):
    """What became of a setting. The values are the headings of the account."""

    CARRIED = "Carried over"
    NEEDLESS = "Not needed"
    CHANGED = "Carried over with a change"
    DROPPED = "Not carried over"


class Source(NamedTuple):
    """The file to convert, and what the command line says about it."""

    path: Path
    values: dict[str, Any]
    task: str | None = None
    gpus: int | None = None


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

    @property
    def number(self) -> float | None:
        return self.value if type(self.value) in (int, float) and abs(self.value) < 2**31 else None

    @property
    def text(self) -> str:
        """The value as text, even if it looks like a number."""
        return "" if self.is_unset else str(self.written)

    @property
    def names(self) -> list[str]:
        """The items of a list, or of text with commas."""
        items = self.value if isinstance(self.value, list) else self.text.split(",")
        return [name for item in items if (name := str(item).strip())]

    @property
    def is_on(self) -> bool:
        return self.word not in ("", "false", "0", "none")

    @cached_property
    def name(self) -> str:
        """The dotted key. Odd parts are quoted, so that none can pass for an editor's directive in a comment."""
        return ".".join(part if re.fullmatch(r"\w{1,80}", part, re.ASCII) else shown(part) for part in self.key)

    def __str__(self) -> str:
        is_secret = any(map(SECRET.search, (*self.key, str(self.written)))) or CREDENTIAL.search(str(self.written))
        return f"{self.name} = {'(hidden)' if is_secret else shown(self.written)}"

    def settle(self, outcome: Outcome, why: str) -> None:
        """Records the outcome, unless there is one already."""
        if not self.outcome:
            self.outcome = outcome
            self.why = why

    def alter(self, change: str) -> None:
        """Records a way in which the result differs. Only a refusal outranks it."""
        if self.outcome is Outcome.CHANGED:
            self.why += "" if change in self.why else f" {change}"
        elif self.outcome is not Outcome.DROPPED:
            self.outcome = Outcome.CHANGED
            self.why = change

    def refuse(self, why: str) -> None:
        """Records that it did not come over, even if a part of it did."""
        if self.outcome is not Outcome.DROPPED:
            self.outcome = Outcome.DROPPED
            self.why = why


@dataclass(frozen=True)
class Reasons:
    """Why the settings that no rule took stay behind. Keys are listed as patterns, and the first match counts."""

    idle: Mapping[str, str] = field(default_factory=dict)  # each value, with the keys for which it asks for nothing
    needless: Mapping[str, str] = field(default_factory=dict)  # each reason, with its keys
    changed: Mapping[str, str] = field(default_factory=dict)  # likewise, for what zlaunch does a little otherwise
    lacking: Mapping[str, str] = field(default_factory=dict)  # for features. One that is off is no loss.
    dropped: Mapping[str, str] = field(default_factory=dict)
    section: str = ""  # in which the keys stand, if not at the top

    def outcome(self, setting: Setting) -> tuple[Outcome, str] | None:
        def is_among(patterns: str) -> bool:
            start = f"{self.section}." if self.section else ""
            return any(fnmatchcase(setting.name, start + pattern) for pattern in patterns.split())

        def reason(table: Mapping[str, str]) -> str | None:
            return next((why for why, patterns in table.items() if is_among(patterns)), None)

        if setting.is_unset:
            return Outcome.NEEDLESS, "It is empty."
        if is_among(self.idle.get(setting.word, "")):
            return Outcome.NEEDLESS, "zlaunch does the same."
        if why := reason(self.needless):
            return Outcome.NEEDLESS, why
        for outcome, table in ((Outcome.CHANGED, self.changed), (Outcome.DROPPED, self.lacking)):
            if why := reason(table):
                return (outcome, why) if setting.is_on or setting.is_auto else (Outcome.NEEDLESS, "It is off.")
        return (Outcome.DROPPED, why) if (why := reason(self.dropped)) else None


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

    def __iter__(self) -> Iterator[Setting]:
        return iter(self._in_force.values())

    def matching(self, pattern: str) -> list[Setting]:
        return [setting for setting in self.settings if fnmatchcase(setting.name, pattern)]

    def section(self, *start: str) -> "Config":
        """The same settings, by the rest of their keys after `start`."""
        inner = Config()
        inner._in_force = {key[len(start) :]: s for key, s in self._in_force.items() if key[: len(start)] == start}
        inner.settings = list(inner)
        return inner

    def sections(self, *start: str) -> dict[str, "Config"]:
        """The sections within one, such as the entries of a list."""
        inner = self.section(*start)
        return {key[0]: inner.section(key[0]) for key in inner._in_force if len(key) > 1}

    def split(self, whole: Setting) -> list[Setting]:
        """Replaces a list with its items, so that each has an outcome of its own."""
        if len(whole.names) < 2 or whole not in self.settings:
            return [whole] if whole.names else []
        if len(whole.names) > MOST_KEYS:
            raise UsageError(f"{self.name}: `{whole.name}` may list at most {MOST_KEYS} names.")
        items = [Setting((*whole.key, str(index)), name) for index, name in enumerate(whole.names)]
        place = self.settings.index(whole)
        self.settings[place : place + 1] = items
        return items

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
    prefix: str = ""  # where the values stand in the spec, if not at its top

    @property
    def lost(self) -> list[Setting]:
        return [s for config in self.configs for s in config.settings if s.outcome is Outcome.DROPPED]

    def put(self, key: str, value: Any, *sources: Setting, change: str = "") -> bool:
        """Sets a key of the spec, if the spec takes that value. `change` says how the result differs."""
        *sections, name = key.split(".")
        alone = reduce(lambda inner, section: {section: inner}, reversed(sections), {name: value})
        label = self.prefix + key
        problem = ""
        if CREDENTIAL.search(str(value)):
            problem = f"It holds a credential, which no spec should. Set `{label}` without it."
        elif not self.takes(alone):
            problem = f"`{label}` can't take this value."
        else:
            reduce(lambda outer, section: outer.setdefault(section, {}), sections, self.values)[name] = value
        for source in sources:
            if problem:
                source.refuse(problem)
            elif change:
                source.alter(change)
            else:
                source.settle(Outcome.CARRIED, label)
        return not problem

    def takes(self, values: dict[str, Any]) -> bool:
        try:
            Spec.model_validate({"task": "sft", "output": "anywhere", **values})
        except ValidationError:
            return False
        return True

    def accepts(self, values: dict[str, Any]) -> bool:
        """Whether the spec takes these values, and they hold no credential."""
        return not CREDENTIAL.search(str(values)) and self.takes(values)

    def carry(self, setting: Setting, key: str) -> bool:
        """Carries over a setting that means just what `key` means."""
        if setting.is_auto:
            setting.settle(Outcome.DROPPED, f"Your script filled it in. Set `{key}` to what you gave the script.")
        return setting.value is not None and self.put(key, setting.value, setting)

    def reword(self, label: str, fuller: str) -> None:
        """Says more of where the settings went that were carried over to one key."""
        for setting in (setting for config in self.configs for setting in config.settings):
            if setting.why == label:
                setting.why = fuller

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
                    lines += ["", f"{outcome.value}, from {config.name}:", *listed(settings)]
        if self.notes:
            lines += ["", "To check:", *(line for note in self.notes for line in _wrapped(note, "  - ", "    "))]
        return lines[1:]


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
        elif isinstance(value, list) and value and all(isinstance(item, dict) and item for item in value):
            yield from _flat({str(index): item for index, item in enumerate(value)}, (*at, name))
        else:
            yield Setting((*at, name), value)


def listed(settings: list[Setting]) -> Iterator[str]:
    """The lines for settings that have one outcome."""
    if settings[0].outcome is Outcome.CARRIED:
        yield from (f"  {setting}  ->  {setting.why}" for setting in settings)
        return
    for why in dict.fromkeys(setting.why for setting in settings):
        yield from (f"  {setting}" for setting in settings if setting.why == why)
        yield from _wrapped(why, " " * 6, " " * 6)


def _wrapped(text: str, first: str, rest: str) -> list[str]:
    return textwrap.wrap(text, LINE_WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)
