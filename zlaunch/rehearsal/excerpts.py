"""A few of the job's own rows, in files of their own. They are the ones most likely to break a step."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute

from zlaunch.data.columns import UNUSED, Columns
from zlaunch.data.images.catalog import Catalog
from zlaunch.data.layouts import Layouts
from zlaunch.data.readers import Header
from zlaunch.data.sources import RowSource
from zlaunch.data.tokenized import Tokenized
from zlaunch.data.vision import with_image_files


def telling_rows(tokenized: Tokenized, count: int) -> list[int]:
    """The longest, the one with the most images and one of each layout. The rest are short ones, to save time."""
    usable = np.flatnonzero(tokenized.column("targets"))
    by_size = usable[np.argsort(tokenized.column("size")[usable], kind="stable")]
    images = pyarrow.compute.list_value_length(tokenized.table.data.column("images")).to_numpy()
    _, of_each_layout = np.unique(tokenized.column("layout")[by_size], return_index=True)
    short = by_size[np.linspace(0, max(len(by_size) // 2, min(len(by_size), count) - 1), count).astype(int)]
    records = [by_size[-1], by_size[images[by_size].argmax()], *by_size[of_each_layout], *short]
    return _first(count, tokenized.row_numbers()[records] - 1)


def save_rows(sources: list[RowSource], renaming: Any, layouts: Layouts, rows: list[int], file: Path) -> str:
    """`rows` count through all of `sources`."""
    columns = Columns(renaming, layouts, no_images=None)
    every = ((source, row) for source in sources for _, row in source.rows(Header(columns.is_header, "")))
    with file.open("w") as opened:
        for number, (source, row) in enumerate(itertools.islice(every, max(rows) + 1)):
            if number in rows:
                selected = with_image_files(columns.select(row), source.folder)
                del selected[UNUSED]
                print(json.dumps(selected, default=str), file=opened)
    return str(file)


def telling_images(catalog: Catalog, among: range, count: int) -> list[int]:
    """The widest, the tallest, the smallest and the one with the longest caption, and then the first."""
    widths, heights, captions = (catalog.column(name) for name in ("width", "height", "captions"))
    extremes = [
        max(among, key=lambda row: widths[row] / heights[row]),
        max(among, key=lambda row: heights[row] / widths[row]),
        min(among, key=lambda row: widths[row] * heights[row]),
        max(among, key=lambda row: max(map(len, captions[row]))),
    ]
    return _first(count, [*extremes, *among[:count]])


def save_images(catalog: Catalog, rows: list[int], file: Path) -> str:
    lines: list[str] = []
    for image in map(catalog.__getitem__, rows):
        # A copy, since the same file may be both trained on and held out here.
        (copy := file.with_name(f"{file.stem}-{len(lines)}")).write_bytes(image.file.read_bytes())
        lines.append(json.dumps({"image": copy.name, "text": image.captions}) + "\n")
    file.write_text("".join(lines))
    return str(file)


def _first(count: int, rows: Iterable[Any]) -> list[int]:
    return list(dict.fromkeys(map(int, rows)))[:count]
