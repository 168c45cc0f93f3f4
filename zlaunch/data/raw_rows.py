"""The rows of all sources, gathered on disk so that worker processes can share out their tokenizing."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute

from zlaunch.data.cells import BadRow, Row
from zlaunch.data.columns import Columns
from zlaunch.data.layouts import are_pairs
from zlaunch.data.readers import Header
from zlaunch.data.readers.rows import MAX_ROW_CHARACTERS, too_long
from zlaunch.data.sources import RowSource
from zlaunch.data.vision import with_image_files
from zlaunch.errors import UsageError
from zlaunch.progress import Progress

# The work of tokenizing is counted in characters. A row and an image each take as long as this many do.
ROW_WORK = 200
IMAGE_WORK = 25_000
WORK_PER_PROCESS = 5_000_000
BATCH_WORK = 500_000
BATCH_ROWS = 100
MAX_NESTING = 50
HEADER_ADVICE = "Name them {}, or map yours with data.columns, as in {{question: prompt}}."
_RAW = pyarrow.schema({"where": pyarrow.string(), "row": pyarrow.large_string(), "images": pyarrow.int32()})


def header_of(columns: Columns) -> Header:
    usual = "prompt, chosen and rejected" if are_pairs(columns.layouts) else "text, or prompt and completion"
    return Header(columns.is_header, HEADER_ADVICE.format(usual))


class RawRows:
    """All rows in one file on disk, in batches that worker processes share out."""

    def __init__(self, file: Path, rows: Iterable[Row]) -> None:
        self._file = file
        self.count = 0
        self.has_images = False
        self.work: list[int] = []  # of each batch, in characters
        with pyarrow.ipc.new_file(str(file), _RAW) as writer:
            for batch in batched(rows, _work, BATCH_WORK):
                writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, _RAW))
                self.count += len(batch)
                self.has_images |= any(row["images"] for row in batch)
                self.work.append(sum(map(_work, batch)))

    def shards(self, most: int) -> list[range]:
        """Runs of batches that take about equally long, and are each worth a process."""
        ends = np.cumsum(self.work)
        count = max(1, min(most, ends[-1] // WORK_PER_PROCESS))
        middles = ends - np.array(self.work) / 2
        cuts = np.searchsorted(middles, np.linspace(0, ends[-1], count + 1))
        return [range(start, end) for start, end in itertools.pairwise(cuts) if start < end]

    def rows(self, batches: range) -> Iterator[Row]:
        with pyarrow.OSFile(str(self._file)) as file:
            reader = pyarrow.ipc.open_file(file)
            for batch in batches:
                yield from reader.get_batch(batch).to_pylist()


def _work(row: Row) -> int:
    return ROW_WORK + len(row["row"]) + IMAGE_WORK * row["images"]


def selected_rows(sources: list[RowSource], columns: Columns, progress: Progress) -> Iterator[Row]:
    """The columns that train, as JSON text, since rows of one file may differ in shape."""
    total = sum(source.size for source in sources)
    before = 0
    is_empty = True
    for source in sources:
        folder = source.folder

        def report(share: float, before: int = before, size: int = source.size) -> None:
            progress.advance(before + share * size, total, "bytes")

        for where, row in source.rows(header_of(columns), report):
            is_empty = False
            try:
                selected = with_image_files(_shallow(columns.select(row)), folder)
                text = json.dumps(selected, default=partial(_as_text, where))
            except BadRow as error:
                raise UsageError(f"{where}: {error}") from None
            # A file's name need not be UTF-8, and Arrow's text must be.
            where = os.fsencode(where).decode(errors="backslashreplace")
            yield {"where": where, "row": text, "images": len(selected["images"])}
        before += source.size
    if is_empty:
        others = ", nor have the other files" if len(sources) > 1 else ""
        raise UsageError(f"{sources[0].name} has no rows{others}. Give a file with some.")
    if columns.unseen:
        raise UsageError(f"{sources[0].name} has no column {min(columns.unseen)}. Check its name.", "data.columns")


def _as_text(where: str, value: Any) -> str:
    """Of a cell that JSON has no type for: a date, a decimal, or text that Parquet stores as bytes."""
    if not isinstance(value, bytes):
        return str(value)
    if len(value) > MAX_ROW_CHARACTERS:
        raise too_long(where)
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise BadRow("a cell holds bytes that are not UTF-8 text. Check the columns.") from None


def batched(rows: Iterable[Row], weight: Callable[[Row], int], most: int) -> Iterator[list[Row]]:
    """A batch ends at BATCH_ROWS rows, or once their weights reach `most`."""
    batch = []
    total = 0
    for row in rows:
        batch.append(row)
        total += weight(row)
        if total >= most or len(batch) == BATCH_ROWS:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch


def _shallow(value: Any, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise BadRow(f"it nests deeper than {MAX_NESTING} levels. Flatten it.")
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _shallow(inner, depth + 1)
    return value
