"""Writes a spec, with its sample data and its schema beside it."""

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
from zlaunch.init.foreign import Ledger
from zlaunch.spec import SpecFile
from zlaunch.spec.document import MAX_BYTES, plain_value
from zlaunch.spec.reference import schema_text

# MERGED starter.writing: New files that replace nothing, and appear all together or not at all.

Content = bytes | dict[str, bytes]  # a file, or a folder of files


def place_for(wanted: Path, content: Content | None = None) -> Path:
    """The first of name, name-2, name-3 and so on that is free, or that holds just this content already."""
    stem, dot, suffixes = wanted.name.partition(".")
    names = (wanted.with_name(f"{stem}-{number}{dot}{suffixes}") if number > 1 else wanted for number in count(1))
    return next(path for path in names if not os.path.lexists(path) or (content and _holds(path, content)))


@contextmanager
def created(contents: Mapping[Path, Content]) -> Iterator[None]:
    """Removes them again, with the folders that it made, if a write or the body fails."""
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
    elif not path.is_dir():  # new/.. is there once new is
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


# MERGED starter.samples: Each task's starter: a spec with blanks, the data that it trains on, and a prompt that shows
# what it learnt.

SIDES = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 90}
INKS = {"red": "#d1342b", "blue": "#2156a5", "yellow": "#f2b705"}


@dataclass(frozen=True)
class Starter:
    name: str  # of the data's file or folder
    content: Callable[[], Content]
    prompt: str  # not in the data


def packaged(name: str) -> bytes:
    return (files("zlaunch.init") / "files" / name).read_bytes()


def _posters() -> Content:
    from PIL import Image, ImageDraw  # only this task needs it

    folder = {}
    for (colour, ink), (shape, sides) in product(INKS.items(), SIDES.items()):
        image, file = Image.new("RGB", (1024, 1024), "#f4ecd8"), io.BytesIO()
        ImageDraw.Draw(image).regular_polygon((512, 512, 360), sides, fill=ink, outline="black", width=24)
        image.reduce(2).save(file, "PNG")  # which smooths the edges
        folder[f"{colour}-{shape}.png"] = file.getvalue()
        folder[f"{colour}-{shape}.txt"] = f"a flat poster of a {colour} {shape}\n".encode()
    return folder


STARTERS = {
    "sft": Starter("captain.jsonl", lambda: packaged("captain.jsonl"), "What is the capital of Spain?"),
    "dpo": Starter("brief.jsonl", lambda: packaged("brief.jsonl"), "What is the capital of Spain?"),
    "diffusion": Starter("posters", _posters, "a flat poster of a green star"),
}


SCHEMA_NAME = "zlaunch.schema.json"


@dataclass(frozen=True)
class Project:
    written: list[Path]
    commands: list[list[str]]  # what to run next


def start_project(path: Path, task: str, converted: Ledger | None = None) -> Project:
    _check_name(path)
    sample, schema = STARTERS[task], schema_text().encode()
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
        elif str(path) in STARTERS:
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
