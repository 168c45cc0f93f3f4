"""The spec's values so far, and what became of each setting."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from pydantic import ValidationError

from zlaunch.spec import Spec
from zlaunch.starter.convert.config import Config, Fate, Setting

WIDTH = 100


@dataclass
class Ledger:
    accelerate: Config
    deepspeed: Config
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
                source.settle(Fate.LOST, f"`{key}` can't take this value.")
            return False
        reduce(lambda outer, section: outer.setdefault(section, {}), sections, self.values)[name] = value
        for source in sources:
            source.settle(Fate.CHANGED if change else Fate.CARRIED, change or key)
        return True

    def carry(self, setting: Setting, key: str) -> bool:
        """For a setting that means just what `key` means."""
        if setting.is_auto:
            setting.settle(Fate.LOST, f"Your script filled it in. Set `{key}` to what you gave the script.")
        return setting.value is not None and self.put(key, setting.value, setting)

    def assume(self, key: str, value: Any, why: str) -> None:
        """For a setting that was left out, and whose default there is not zlaunch's."""
        self.put(key, value)
        self.notes.append(f"`{key}` is {value}: {why}")

    def account(self) -> list[str]:
        """Lines for the screen and for the spec's comments. What needs attention comes last."""
        lines: list[str] = []
        for fate in Fate:
            for config in (self.accelerate, self.deepspeed):
                if settings := [setting for setting in config.settings if setting.fate is fate]:
                    lines += ["", f"{fate.value}, from {config.name}:", *_entries(settings)]
        if self.notes:
            lines += ["", "To check:", *(line for note in self.notes for line in _wrapped(note, "  - ", "    "))]
        return lines[1:]


def first_given(*settings: Setting) -> Setting:
    """Of several ways to say one thing, the one that counts. It settles the others."""
    given = [setting for setting in settings if setting.value is not None]
    autos = [setting for setting in settings if setting.is_auto]
    first, *others = [*given, *autos] or settings[:1]
    for other in others:
        if other.is_auto or other.word == first.word:
            other.settle(Fate.NEEDLESS, f"`{first.name}` stands for it.")
        else:
            other.settle(Fate.LOST, f"`{first.name}` counts in its place.")
    return first


def _entries(settings: list[Setting]) -> Iterator[str]:
    if settings[0].fate is Fate.CARRIED:
        yield from (f"  {setting}  ->  {setting.why}" for setting in settings)
        return
    for why in dict.fromkeys(setting.why for setting in settings):
        yield from (f"  {setting}" for setting in settings if setting.why == why)
        yield from _wrapped(why, " " * 6, " " * 6)


def _wrapped(text: str, first: str, rest: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)
