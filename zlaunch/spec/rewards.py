"""The entries of `grpo.rewards`, with their names and defaults, and what they can have wrong."""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import get_type_hints

from pydantic import TypeAdapter, ValidationError

from zlaunch.rewards.builtin import BUILT_IN, LIMIT
from zlaunch.spec import paths
from zlaunch.spec.data_checks import not_found
from zlaunch.spec.document import Key
from zlaunch.spec.schema import GrpoSpec, RewardSpec

KEY = ("grpo", "rewards")
# It ends the error of a reward that has failed, and a resume looks for it there.
MENDING = "Once you have mended the reward, the same command accepts its new code."
_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
_FUNCTION = re.compile(rf"(.+\.py|{_DOTTED}):{_DOTTED}")


def reward_entries(grpo: GrpoSpec) -> list[RewardSpec]:
    """Each entry as a section. A second reward of one name is NAME_2."""
    entries: list[RewardSpec] = []
    taken = {entry.name for entry in map(_as_section, grpo.rewards)}
    for entry in map(_as_section, grpo.rewards):
        if not entry.name:
            stem = _plain_name(entry)
            names = (f"{stem}{f'_{number}' if number > 1 else ''}" for number in range(1, 100))
            entry = entry.but(name=next(name for name in names if name not in taken))
            taken.add(entry.name)
        if entry.function in BUILT_IN and LIMIT in inspect.signature(BUILT_IN[entry.function]).parameters:
            entry = entry.but(options={LIMIT: grpo.max_new_tokens} | entry.options)
        elif file := file_of(entry):
            entry = entry.but(function=f"{file}:{str(entry.function).rpartition(':')[2]}")
        entries.append(entry)
    return entries


def file_of(entry: RewardSpec) -> str | None:
    place = (entry.function or "").rpartition(":")[0]
    return paths.expand(place) if place.endswith(".py") else None


def reward_paths(grpo: GrpoSpec | None) -> Iterator[tuple[Key, str]]:
    """The Python files that the rewards name. `frozen_models` has their models."""
    for index, entry in enumerate(map(_as_section, grpo.rewards if grpo else ())):
        if place := file_of(entry):
            yield (*KEY, index), place


def reward_problems(grpo: GrpoSpec | None) -> Iterator[tuple[Key, str]]:
    entries = reward_entries(grpo) if grpo else []
    for index, entry in enumerate(entries):
        if any(entry.name == earlier.name for earlier in entries[:index]):
            yield (*KEY, index), f"two rewards have the name {entry.name}. Give one of them another."
        elif problem := _problem(entry):
            yield (*KEY, index), problem
    if entries and not any(entry.weight for entry in entries):
        yield KEY, "every reward has a weight of 0, so nothing would be learnt. Give one a weight."


def _plain_name(entry: RewardSpec) -> str:
    if entry.function:
        return entry.function.rpartition(":")[2].removeprefix("get_")
    path = Path(entry.model or "")
    return (path.parent.name if path.name in ("model", "merged") else path.name) or "model"  # A result goes by its run.


def _as_section(entry: str | RewardSpec) -> RewardSpec:
    return RewardSpec(function=entry) if isinstance(entry, str) else entry


def _problem(entry: RewardSpec) -> str | None:
    if bool(entry.function) == bool(entry.model):
        return "a reward is a `function` or a `model`. Give one of them."
    if entry.model:
        return "a reward model takes no `options`. Remove them." if entry.options else None
    if keys := [key for key in ("revision", "trust_remote_code", "quantize") if getattr(entry, key)]:
        return f"`{keys[0]}` is for a reward model, and this reward is a function. Remove it."
    if entry.function in BUILT_IN:
        return _options_problem(entry, entry.function)
    name = str(entry.function)
    if not _FUNCTION.fullmatch(name):
        as_model = f" For a reward model, write {{model: {name[:200]}}}." if "/" in name or Path(name).is_dir() else ""
        return (
            f"{name[:200]} is no built-in reward ({', '.join(BUILT_IN)}). Name your own as mine.py:function or "
            f"package.module:function.{'' if '.py' in name else as_model}"
        )
    if (file := file_of(entry)) and not paths.exists(file):
        return not_found("file", file)
    try:
        json.dumps(entry.options, allow_nan=False)
    except (TypeError, ValueError):
        return "`options` may hold only text, finite numbers, booleans, lists and maps."
    return None


def _options_problem(entry: RewardSpec, name: str) -> str | None:
    make = BUILT_IN[name]
    parameters = inspect.signature(make).parameters
    types = get_type_hints(make.__init__ if inspect.isclass(make) else make)
    for option, value in entry.options.items():
        if option not in parameters:
            return f"the reward {name} has no option `{option}`. It takes {', '.join(parameters)}."
        try:
            TypeAdapter(types[option]).validate_python(value, strict=True)
        except ValidationError as error:
            return f"the option `{option}` of {name}: {error.errors()[0]['msg'].replace('Input', 'it')}."
    if lacking := [key for key, one in parameters.items() if one.default is one.empty and key not in entry.options]:
        return f"the reward {name} needs a `{lacking[0]}`. Write {{function: {name}, options: {{{lacking[0]}: ...}}}}."
    try:
        make(**entry.options)
    except ValueError as error:
        return f"the reward {name}: {error}."
    return None
