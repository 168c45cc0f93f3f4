"""Another tool's config as a flat list of settings, each of which must meet a fate."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

from zlaunch.spec.document import BLANK, plain_value

LONGEST_SHOWN = 80
SECRET = re.compile(r"api_?key|secret|password|(?<![a-z])token(?![a-z])", re.IGNORECASE)


class Fate(Enum):
    CARRIED = "Carried over"
    NEEDLESS = "Not needed"
    CHANGED = "Carried over with a change"
    LOST = "Not carried over"


@dataclass(eq=False)
class Setting:
    key: tuple[str, ...]
    written: Any = None
    fate: Fate | None = None
    why: str = ""

    @property
    def is_auto(self) -> bool:
        return isinstance(self.written, str) and self.written.lower() == "auto"

    @property
    def is_unset(self) -> bool:
        return self.value is None and not self.is_auto

    @cached_property
    def value(self) -> Any:
        """None if it is absent, empty or "auto". 5e8 is a whole number, in quotes too, and "no" is false."""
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
        """Quoted where it is more than a word, so that it can't pass for an editor's directive in a comment."""
        return ".".join(part if re.fullmatch(r"\w{1,80}", part, re.ASCII) else shown(part) for part in self.key)

    def __str__(self) -> str:
        is_secret = SECRET.search(f"{self.key} {self.written}")
        return f"{self.name} = {'(hidden)' if is_secret else shown(self.written)}"

    def settle(self, fate: Fate, why: str) -> None:
        """The first fate stands."""
        if not self.fate:
            self.fate, self.why = fate, why


class Config:
    def __init__(self, name: str = "", values: dict[str, Any] | None = None) -> None:
        self.name = name
        self.settings = list(_flat(values or {}, ()))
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

    def set_aside(self, settings: list[Setting], fate: Fate, why: str) -> None:
        """From here on, they read as absent."""
        for setting in settings:
            if not setting.is_unset:
                setting.settle(fate, why)
            self._in_force.pop(setting.key, None)


def shown(value: Any) -> str:
    text = json.dumps(None if value is BLANK else value, ensure_ascii=False, default=lambda _: None)
    return escaped(text if len(text) <= LONGEST_SHOWN else text[:LONGEST_SHOWN] + "...")


def escaped(text: str) -> str:
    """On one line, and with nothing in it that a terminal or a YAML parser would act on."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _flat(section: dict[str, Any], at: tuple[str, ...]) -> Iterator[Setting]:
    for name, value in section.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, (*at, name))
        else:
            yield Setting((*at, name), value)
