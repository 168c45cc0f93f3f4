"""Images that rows name or hold: an imagefolder's metadata, Parquet files and hub datasets."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from zlaunch.data.cells import folded
from zlaunch.data.images.decode import SUFFIXES
from zlaunch.data.images.found import Found
from zlaunch.data.images.names import find_file
from zlaunch.data.readers import Header
from zlaunch.data.sources import RowSource
from zlaunch.errors import UsageError, some_of

IMAGE_COLUMNS = ("image", "file_name")
CAPTION_COLUMNS = ("text", "caption", "prompt")
_ADVICE = "Name them file_name and text, or map yours with data.columns, as in {photo: image, title: text}."


def header_of(renaming: Mapping[str, str]) -> Header:
    return Header(lambda names: _first(_image_columns(renaming), map(folded, names)) is not None, _ADVICE)


def _image_columns(renaming: Mapping[str, str]) -> Iterable[str]:
    return [folded(theirs) for theirs, ours in renaming.items() if ours == "image"] or IMAGE_COLUMNS


def images_in_table(source: RowSource, renaming: Mapping[str, str]) -> Iterator[Found]:
    mapped = {folded(theirs): ours for theirs, ours in renaming.items()}
    image_columns = _image_columns(renaming)
    caption_columns = [name for name, ours in mapped.items() if ours != "image"] or CAPTION_COLUMNS
    folder = Path(source.name).parent if Path(source.name).is_file() else None

    for where, row in source.rows(header_of(renaming)):
        cells = {folded(name): value for name, value in row.items()} if isinstance(row, dict) else {}
        if absent := mapped.keys() - cells.keys():
            raise UsageError(f"{where} has no column {min(absent)}. Check its name.", "data.columns")
        if not (column := _first(image_columns, cells)):
            raise UsageError(f"{where}: none of its columns ({some_of(cells, 10)}) is an image's. {_ADVICE}")
        found = _image(where, cells[column], folder)
        others = [cell for name, cell in cells.items() if name != column and isinstance(cell, str)]
        if folder:
            found.companions = [_file(folder, cell) for cell in others if cell.strip().lower().endswith(SUFFIXES)]
        captions = cells.get(_first(caption_columns, cells) or "")
        for caption in captions if isinstance(captions, list) else [captions]:
            if isinstance(caption, str):
                found.add_caption(caption)
            elif caption is not None:
                found.problem = f"its caption is {str(caption)[:40]}, which is not text"
        yield found


def _image(where: str, cell: Any, folder: Path | None) -> Found:
    if isinstance(cell, dict):  # how `datasets` stores an image
        cell = cell.get("bytes") or cell.get("path")
    elif folder is None and isinstance(cell, str):
        return Found(where, b"", problem="it holds the name of an image, not the image")
    if isinstance(cell, bytes):
        return Found(where, cell)
    if not isinstance(cell, str) or not cell.strip():
        return Found(where, b"", problem="it has no image")
    if "://" in cell:
        return Found(where, b"", problem="it names a URL; download the image")
    return Found(f"{where} ({cell[:200]})", _file(folder or Path(), cell))


def _file(folder: Path, cell: str) -> Path:
    path = folder / cell.strip().replace("\\", "/")
    return find_file(path) or path


def _first(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    present = set(names)
    return next((name for name in wanted if name in present), None)
