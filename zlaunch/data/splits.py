"""Which files of a folder are data, and which split each is in."""

import mimetypes
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from zlaunch.data.folders import list_folder
from zlaunch.data.readers.excel import has_sheets
from zlaunch.errors import some_of
from zlaunch.spec.paths import DATA_SUFFIXES, data_suffix, uncompressed

Split = TypeVar("Split")

TRAIN_SPLIT = "train"
# The hub's words for each split, in the name of a file or a folder.
SPLIT_WORDS = {
    TRAIN_SPLIT: "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_NOT_DATA = re.compile(
    r"(read_?me|licen[cs]e|copying|requirements|sha\d*sums|md5sums)([-_.]\S*)?\.txt|(notice|changelog|authors)\.txt"
    r"|(config|dataset_infos?|dataset_dict|dataset-metadata|zlaunch\.schema)\.json"
    r"|~\$.*",  # Excel's lock on an open workbook
    re.IGNORECASE,
)


def files_of_split(folder: Path, split: str) -> list[Path]:
    """As on the hub, names such as train.jsonl and test/ make splits, so that test files are never trained on."""
    files = list_folder(folder, ()).files
    if not (data := _data_files(files)):
        has = f"only {some_of(path.name for path in files)}" if files else "no files at all"
        raise ValueError(f"it has no data file that ends in one of {', '.join(DATA_SUFFIXES)}: {has}.")
    names = {path: path.relative_to(folder).as_posix() for path in data}
    # Train.csv and Test.csv are splits too, but a capital in "Training manual.txt" among other titles makes none.
    splits = _splits({path: name.lower() for path, name in names.items()})
    if TRAIN_SPLIT not in splits or set(data).difference(*splits.values()):
        splits = _splits(names)
    if strays := sorted(set(data).difference(*splits.values())):
        raise ValueError(
            f"some of its files are named as splits ({some_of(splits)}), and these are in none: "
            f"{some_of(map(str, strays))}. List the files that you mean, or give a pattern such as "
            f"{folder}/*{strays[0].suffix}."
        )
    return pick_split(splits, split)


def pick_split(splits: Mapping[str, Split], split: str) -> Split:
    if split not in splits:
        raise ValueError(f"it has no split {split}, only {some_of(map(str, splits))}. Name one of those.")
    return splits[split]


def skipped_files(folder: Path, read: Iterable[Path]) -> list[Path]:
    """Those that look like data come first. Images are left out, since rows may name them."""
    listing = list_folder(folder, ())
    hidden = [path for path in listing.ignored if data_suffix(path) and not path.name.startswith("._")]
    parts = (list_folder(path, ()).files if path.is_dir() else [path] for path in read)
    used = {os.path.realpath(file) for files in parts for file in files}
    skipped = [path for path in listing.files + hidden if not _is_image(path) and os.path.realpath(path) not in used]
    return sorted(skipped, key=lambda path: not data_suffix(path))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() == ".webp" or mimetypes.types_map.get(path.suffix.lower(), "").startswith("image/")


def _data_files(files: list[Path]) -> list[Path]:
    data = {path for path in files if data_suffix(path) and not _NOT_DATA.fullmatch(uncompressed(path).name)}
    # Beside a.csv, a.csv.gz holds the same rows, and a.xlsx is what they were exported from.
    data -= {path for path in data if uncompressed(path) != path and uncompressed(path) in data}
    workbooks = {path for path in data if data_suffix(path) in WORKBOOK_SUFFIXES}
    exported = {uncompressed(path).with_suffix("") for path in data - workbooks}
    data -= {path for path in workbooks if path.with_suffix("") in exported or not has_sheets(path)}
    # Beside other data, a .txt file is a note.
    return sorted({path for path in data if data_suffix(path) != ".txt"} or data)


def _splits(names: dict[Path, str]) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for path, name in names.items():
        if shard := _SHARD.fullmatch(name):
            splits.setdefault(shard[1], []).append(path)
    # The names of folders decide, and only where they make no split, those of files.
    for pattern in (r"(^|[-._ \d/])({})([-._ \d][^/]*)?/", r"(^|[-._ \d/])({})[-._ \d][^/]*$"):
        splits = splits or {
            split: paths
            for split, words in SPLIT_WORDS.items()
            if (paths := [path for path, name in names.items() if re.search(pattern.format(words), name)])
        }
    return splits or {TRAIN_SPLIT: list(names)}
