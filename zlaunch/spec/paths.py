"""Tells a place on this machine from a name on the Hugging Face Hub."""

import glob
import os
import re
from pathlib import Path

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
CHECKPOINT_SUFFIXES = (".safetensors", ".ckpt")


def expand_home(place: str) -> str:
    return os.path.expanduser(place)  # noqa: PTH111 (Path would drop the "./" that says "not a hub id")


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
