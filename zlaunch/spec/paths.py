"""Tells a place on this machine from a name on the Hugging Face Hub."""

import glob
import os
import re
from pathlib import Path

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
CHECKPOINT_SUFFIXES = (".safetensors", ".ckpt")
VARIABLE = re.compile(r"(?<!\s)\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


def expand_home(place: str) -> str:
    return os.path.expanduser(place)  # noqa: PTH111 (Path would drop the "./" that says "not a hub id")


def expand(place: str) -> str:
    """Expands `~`, and each `$NAME` or `${NAME}` that is set and not empty. A path that exists as written is kept."""
    if not exists(place):
        place = VARIABLE.sub(lambda match: os.environ.get(match[1] or match[2]) or match[0], place)
    return expand_home(place)


def unset_variable(place: str) -> str | None:
    """The first one that `expand` has left, unless a file or folder really has that name."""
    for match in VARIABLE.finditer(place):
        if not matches(place[: match.end()] + place[match.end() :].partition("/")[0]):
            return match[0]
    return None


def exists(place: str) -> bool:
    return os.path.exists(place)  # noqa: PTH110 (Path raises on an overlong name)


def is_hub_id(place: str) -> bool:
    """Whether `place` is nothing here, and is spelt like a repository and not like a file."""
    spelt_so = re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", place, re.ASCII)
    return bool(spelt_so) and not place.lower().endswith(DATA_SUFFIXES + CHECKPOINT_SUFFIXES) and not exists(place)


def is_within(place: str, folder: str) -> bool:
    return Path(os.path.realpath(place)).is_relative_to(os.path.realpath(folder))


def matches(place: str) -> list[Path]:
    """The file or folder of that name, or else the files that match it as a pattern."""
    if exists(place):
        return [Path(place)]
    return sorted(path for path in map(Path, glob.glob(place, recursive=True)) if path.is_file())  # noqa: PTH207
