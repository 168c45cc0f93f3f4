"""Writes a spec, with its sample data and its schema. The files replace nothing, and appear together or not at all."""

import io
import os
import re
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
from zlaunch.init.convert import Ledger
from zlaunch.spec import SpecFile
from zlaunch.spec.document import MAX_BYTES, plain_value
from zlaunch.spec.reference import schema_text

Content = bytes | dict[str, bytes]  # a file, or a folder of files

SCHEMA_NAME = "zlaunch.schema.json"
SIDES = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 90}
INKS = {"red": "#d1342b", "blue": "#2156a5", "yellow": "#f2b705"}


@dataclass(frozen=True)
class Starter:
    """A task's sample data, and a prompt that shows what it learnt. The spec with its blanks is files/TASK.yaml."""

    name: str  # of the data's file or folder
    content: Callable[[], Content]
    prompt: str  # not in the data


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


# `init` offers only the tasks that are here.
STARTERS = {
    "sft": Starter("captain.jsonl", lambda: _packaged("captain.jsonl"), "What is the capital of Spain?"),
    "dpo": Starter("brief.jsonl", lambda: _packaged("brief.jsonl"), "What is the capital of Spain?"),
    "diffusion": Starter("posters", _posters, "a flat poster of a green star"),
}


@dataclass(frozen=True)
class Project:
    written: list[Path]
    commands: list[list[str]]  # what to run next


def start_project(path: Path, task: str, converted: Ledger | None = None) -> Project:
    _check_name(path)
    sample = STARTERS[task]
    data = sample.content()
    schema = schema_text().encode()
    data_path = _free_path(path.with_name(sample.name), data)
    schema_path = _free_path(path.with_name(SCHEMA_NAME), schema)
    output = _free_path(path.with_name("runs") / path.stem)

    template = _packaged(f"{task}.yaml").decode()
    blanks = {"data": _as_argument(data_path), "output": _as_argument(output), "prompt": sample.prompt}
    if converted:
        blanks |= {"task": task, "model": yaml.safe_load(template)["model"]}
        template = _packaged("converted.yaml").decode()
    text = f"# yaml-language-server: $schema=./{schema_path.name}\n"
    text += Template(template).substitute({name: _as_yaml(value) for name, value in blanks.items()})
    if converted:
        lines = [*_key_lines(converted.values), "", *(f"# {line}".rstrip() for line in converted.account())]
        text += "\n".join(lines) + "\n"
        if len(text.encode()) > MAX_BYTES:
            raise UsageError(f"{path} can't list so many keys within {MAX_BYTES // 1000} kB. Is this the right file?")

    beside: dict[Path, Content] = {data_path: data, schema_path: schema}
    new = {place: content for place, content in beside.items() if not os.path.lexists(place)} | {path: text.encode()}
    with _created(new):
        SpecFile(path)  # A spec that does not load is not left behind.
    commands = [["zlaunch", command, _as_argument(path)] for command in ("plan", "rehearse", "train")]
    return Project(list(new), [*commands, ["zlaunch", "sample", _as_argument(output), sample.prompt]])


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
        if isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from _key_lines(value, indent + "  ")
        else:
            yield f"{indent}{name}: {_as_yaml(value)}"


def _as_yaml(value: Any) -> str:
    """Writes a value as YAML, on one line."""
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
