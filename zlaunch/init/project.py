"""Writes a spec, with its sample data and its schema. The files replace nothing, and appear together or not at all."""

import io
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.resources import files
from itertools import count, product
from pathlib import Path
from string import Template
from typing import Any

import yaml

from zlaunch.errors import UsageError
from zlaunch.init.convert import convert
from zlaunch.init.from_data import from_data
from zlaunch.init.ledger import Ledger, listed
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.document import BLANK, MAX_BYTES, plain_value
from zlaunch.spec.reference import schema_text

Content = bytes | dict[str, bytes]  # a file, or a folder of files

SCHEMA_NAME = "zlaunch.schema.json"
# No spec has this key, so one that has lost settings of its recipe runs only once the user has removed it.
NOT_CARRIED_OVER = "not_carried_over"
SIDES = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 90}
INKS = {"red": "#d1342b", "blue": "#2156a5", "yellow": "#f2b705"}


@dataclass(frozen=True)
class Starter:
    """A task's sample data, and a prompt that shows what it learnt. The spec with its blanks is files/TASK.yaml."""

    name: str  # of the data's file or folder
    content: Callable[[], Content]
    prompt: str  # not in the data
    options: tuple[str, ...] = ()  # of `zlaunch sample`


def _packaged(name: str) -> bytes:
    return (files("zlaunch.init") / "files" / name).read_bytes()


def _posters() -> Content:
    from PIL import Image, ImageDraw  # Only this starter needs it.

    folder = {}
    for (colour, ink), (shape, sides) in product(INKS.items(), SIDES.items()):
        image = Image.new("RGB", (1024, 1024), "#f4ecd8")
        ImageDraw.Draw(image).regular_polygon((512, 512, 360), sides, fill=ink, outline="black", width=24)
        file = io.BytesIO()
        image.reduce(2).save(file, "PNG")  # Reducing smooths the edges.
        folder[f"{colour}-{shape}.png"] = file.getvalue()
        folder[f"{colour}-{shape}.txt"] = f"a flat poster of a {colour} {shape}\n".encode()
    return folder


# A task that is not here needs --data or --from.
STARTERS = {
    "sft": Starter("captain.jsonl", lambda: _packaged("captain.jsonl"), "What is the capital of Spain?"),
    "dpo": Starter("brief.jsonl", lambda: _packaged("brief.jsonl"), "What is the capital of Spain?"),
    "kto": Starter("rated.jsonl", lambda: _packaged("rated.jsonl"), "What is the capital of Spain?"),
    "reward": Starter(
        "brief.jsonl",
        lambda: _packaged("brief.jsonl"),
        "What is the capital of Spain?",
        ("--answer", "Madrid.", "--answer", "The capital of Spain is Madrid, which lies in its centre."),
    ),
    "distill": Starter("questions.jsonl", lambda: _packaged("questions.jsonl"), "What is the capital of Spain?"),
    "grpo": Starter("sums.jsonl", lambda: _packaged("sums.jsonl"), "What is 6 plus 7?"),
    "diffusion": Starter("posters", _posters, "a flat poster of a green star"),
}


@dataclass(frozen=True)
class Project:
    written: list[Path]
    commands: list[list[str]]  # what to run next
    problems: str = ""  # why the spec does not load yet


def initialize(path: Path, task: str | None, source: Path | None, data: str | None, gpus: int | None) -> list[str]:
    """Does `zlaunch init`, and returns the lines to show."""
    if source and data:
        raise UsageError(
            "give --from or --data, not both. To change a recipe's data, edit `data.path` in the new spec."
        )
    if gpus and not source:
        raise UsageError("--gpus says how many GPUs a recipe ran on, so it needs --from.")
    converted = convert(source, task, gpus) if source else from_data(data, task) if data else None
    project = start_project(path, task, converted)
    if converted and converted.lost and "data" in converted.values:
        raise UsageError(
            "\n".join(
                [f"these settings of {converted.configs[0].name} can't be carried over:", *listed(converted.lost)]
            )
            + f"\nThe others are in {path}. To train without these, remove its line `{NOT_CARRIED_OVER}`."
        )
    lines = [*converted.account(), ""] if converted else []
    lines += [*(f"Wrote {written}" for written in project.written), ""]
    if converted and "data" not in converted.values:
        lines.append("Put in your own model and data, or try the samples. Then:")
    else:
        lines += ["Fix this first:", project.problems, ""] if project.problems else []
        lines.append("Next:")
    return lines + [f"  {shlex.join(command)}" for command in project.commands]


def start_project(path: Path, task: str | None, converted: Ledger | None = None) -> Project:
    """Writes a task's starter, with any keys that were converted. Keys that name a model and data stand alone."""
    _check_name(path)
    schema = schema_text().encode()
    schema_path = _free_path(path.with_name(SCHEMA_NAME), schema)
    output = _as_argument(_free_path(path.with_name("runs") / path.stem))
    beside: dict[Path, Content] = {schema_path: schema}
    text = f"# yaml-language-server: $schema=./{schema_path.name}\n"
    if converted and "data" in converted.values:
        sample = None
        values = {"output": output} | converted.values
        values = {name: values[name] for name in Spec.model_fields if name in values}
        text += _opening(converted)
    else:
        task = task or "sft"
        if not (sample := STARTERS.get(task)):
            raise UsageError(f"there is no sample data for --task {task}. Give yours with --data.")
        data = sample.content()
        data_path = _free_path(path.with_name(sample.name), data)
        beside = {data_path: data} | beside
        values = converted.values if converted else {}
        blanks = {"data": _as_argument(data_path), "output": output, "prompt": sample.prompt}
        text += _starter(task, blanks, is_converted=bool(converted))
    if converted:
        text += "\n".join([*_key_lines(values), "", *(f"# {line}".rstrip() for line in converted.account())]) + "\n"
        if len(text.encode()) > MAX_BYTES:
            raise UsageError(f"{path} can't list so many keys within {MAX_BYTES // 1000} kB. Is this the right file?")

    new = {place: content for place, content in beside.items() if not os.path.lexists(place)} | {path: text.encode()}
    problems = ""
    with _created(new):
        try:
            SpecFile(path)
        except UsageError as error:
            if sample:
                raise  # A starter that does not load is not left behind.
            problems = str(error)  # The user's files may be on another machine.
    names = ["plan", "rehearse", "train"]
    if not sample:
        names = ["data", *names, *(["eval"] if "eval" in values["data"] else [])]
    commands = [["zlaunch", name, _as_argument(path)] for name in names]
    if sample:
        commands.append(["zlaunch", "sample", output, sample.prompt, *sample.options])
    return Project(list(new), commands, problems)


def _starter(task: str, blanks: dict[str, str], is_converted: bool) -> str:
    template = _packaged(f"{task}.yaml").decode()
    if is_converted:
        blanks |= {"task": task, "model": yaml.safe_load(template)["model"]}
        template = _packaged("converted.yaml").decode()
    return Template(template).substitute({name: _as_yaml(value) for name, value in blanks.items()})


def _opening(converted: Ledger) -> str:
    opening = "# Written by `zlaunch init`, whose account is at the end. Paths start at the working directory.\n"
    if converted.lost:
        opening += "# This spec does NOT train as the recipe does. To run it all the same, remove the next line.\n"
        opening += f"{NOT_CARRIED_OVER}: {_as_yaml([setting.name for setting in converted.lost])}\n"
    return opening


def _check_name(path: Path) -> None:
    if path.suffix.lower() not in (".yaml", ".yml"):
        if path.suffix.lower() == ".json":
            fix = "To convert a config, name it after --from."
        elif str(path) in STARTERS:
            fix = f"To choose the task, write --task {path}."
        else:
            fix = f"For one in that folder, give {path / 'spec.yaml'}."
        raise UsageError(f"{path}: SPEC is the file to write, and its name ends in .yaml. {fix}")
    if os.path.lexists(path):
        raise UsageError(
            f"{path} exists, and `init` replaces nothing. Give another name, as in {_free_path(path)}. "
            "To convert a config, name it after --from."
        )


def _as_argument(path: Path) -> str:
    """Writes a path so that it passes for neither an option nor a home folder."""
    return f"./{path}" if str(path).startswith(("-", "~")) else str(path)


def _key_lines(section: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in section.items():
        if isinstance(value, dict) and value:
            yield f"{indent}{_as_yaml(name)}:"
            yield from _key_lines(value, indent + "  ")
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            yield f"{indent}{_as_yaml(name)}:"
            yield from (f"{indent}  - {_as_yaml(item)}" for item in value)
        else:
            yield f"{indent}{_as_yaml(name)}: {_as_yaml(value)}"


def _as_yaml(value: Any) -> str:
    """Writes a value as YAML, on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_yaml(name)}: {_as_yaml(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    value = None if value is BLANK else value
    is_plain = not isinstance(value, str) or (re.fullmatch(r"[\w./][\w./-]*", value) and plain_value(value) == value)
    style = None if is_plain else '"'
    text = yaml.safe_dump(value, default_style=style, default_flow_style=True, allow_unicode=True, width=MAX_BYTES)
    return text.partition("\n")[0]


def _free_path(wanted: Path, content: Content | None = None) -> Path:
    """The first of name, name-2, name-3 and so on that is free, or that holds just this content already."""
    stem, dot, suffixes = wanted.name.partition(".")
    names = (wanted.with_name(f"{stem}-{number}{dot}{suffixes}") if number > 1 else wanted for number in count(1))
    return next(path for path in names if not os.path.lexists(path) or (content and _holds(path, content)))


@contextmanager
def _created(contents: Mapping[Path, Content]) -> Iterator[None]:
    """Creates files and their folders, and removes them again if a write or the block fails."""
    with ExitStack() as undo:
        for path, content in contents.items():
            try:
                _create(path, content, undo)
            except OSError as error:
                raise UsageError(f"can't write {path} ({error.strerror}). Give a SPEC in another folder.") from None
        yield
        undo.pop_all()


def _create(path: Path, content: Content, undo: ExitStack) -> None:
    if not os.path.lexists(path.parent):
        _create(path.parent, {}, undo)
    if isinstance(content, bytes):
        with path.open("xb") as file:
            undo.callback(path.unlink)
            file.write(content)
    elif not path.is_dir():  # `new/..` exists once `new` does.
        path.mkdir()
        undo.callback(path.rmdir)
        for name, inner in content.items():
            _create(path / name, inner, undo)


def _holds(path: Path, content: Content) -> bool:
    with suppress(OSError):
        if isinstance(content, bytes):
            return path.stat().st_size == len(content) and path.read_bytes() == content
        names = {inner.name for inner in path.iterdir()}
        return names == content.keys() and all(_holds(path / name, inner) for name, inner in content.items())
    return False
