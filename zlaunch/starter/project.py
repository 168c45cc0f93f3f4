"""Writes a spec, with its sample data and its schema beside it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import yaml

from zlaunch.errors import UsageError
from zlaunch.spec import SpecFile
from zlaunch.spec.document import MAX_BYTES, plain_value
from zlaunch.spec.json_schema import schema_text
from zlaunch.starter.convert.ledger import Ledger
from zlaunch.starter.samples import SAMPLES, packaged
from zlaunch.starter.writing import Content, created, place_for

SCHEMA_NAME = "zlaunch.schema.json"


@dataclass(frozen=True)
class Project:
    written: list[Path]
    commands: list[list[str]]  # what to run next


def start_project(path: Path, task: str, converted: Ledger | None = None) -> Project:
    _check_name(path)
    sample, schema = SAMPLES[task], schema_text().encode()
    data = sample.content()
    data_path, schema_path = (
        place_for(path.with_name(sample.name), data),
        place_for(path.with_name(SCHEMA_NAME), schema),
    )
    output = place_for(path.with_name("runs") / path.stem)

    template = packaged(f"{task}.yaml").decode()
    blanks = {"data": _spelt(data_path), "output": _spelt(output), "prompt": sample.prompt}
    if converted:
        blanks |= {"task": task, "model": yaml.safe_load(template)["model"]}
        template = packaged("converted.yaml").decode()
    text = f"# yaml-language-server: $schema=./{schema_path.name}\n"
    text += Template(template).substitute({name: _as_yaml(value) for name, value in blanks.items()})
    if converted:
        lines = [*_key_lines(converted.values), "", *(f"# {line}".rstrip() for line in converted.account())]
        text += "\n".join(lines) + "\n"
        if len(text.encode()) > MAX_BYTES:
            raise UsageError(f"{path} can't list so many keys within {MAX_BYTES // 1000} kB. Is this the right file?")

    beside: dict[Path, Content] = {data_path: data, schema_path: schema}
    new = {place: content for place, content in beside.items() if not os.path.lexists(place)} | {path: text.encode()}
    with created(new):
        SpecFile(path)  # a spec that does not load is not left behind
    commands = [["zlaunch", command, _spelt(path)] for command in ("plan", "rehearse", "train")]
    return Project(list(new), [*commands, ["zlaunch", "sample", _spelt(output), sample.prompt]])


def _check_name(path: Path) -> None:
    if path.suffix.lower() not in (".yaml", ".yml"):
        if path.suffix.lower() == ".json":
            fix = "To convert a config, name it after --from."
        elif str(path) in SAMPLES:
            fix = f"To choose the task, write --task {path}."
        else:
            fix = f"For one in that folder, give {path / 'spec.yaml'}."
        raise UsageError(f"{path}: SPEC is the file to write, and its name ends in .yaml. {fix}")
    if os.path.lexists(path):
        raise UsageError(
            f"{path} exists, and `init` replaces nothing. Give another name, as in {place_for(path)}. "
            "To convert a config, name it after --from."
        )


def _spelt(path: Path) -> str:
    """So that it passes for neither an option nor a home folder."""
    return f"./{path}" if str(path).startswith(("-", "~")) else str(path)


def _key_lines(section: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from _key_lines(value, indent + "  ")
        else:
            yield f"{indent}{name}: {_as_yaml(value)}"


def _as_yaml(value: Any) -> str:
    """On one line."""
    is_plain = not isinstance(value, str) or (re.fullmatch(r"[\w./][\w./-]*", value) and plain_value(value) == value)
    style = None if is_plain else '"'
    text = yaml.safe_dump(value, default_style=style, default_flow_style=True, allow_unicode=True, width=MAX_BYTES)
    return text.partition("\n")[0]
