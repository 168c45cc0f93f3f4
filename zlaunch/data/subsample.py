"""A subsample of the rows and an estimate of their number, for a plan, in a time that hardly grows with the data."""

import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import datasets

from zlaunch.cache import digest_of
from zlaunch.data.readers import Header, read_file
from zlaunch.data.readers.files import (
    BOM,
    MAX_ROW_BYTES,
    MAX_ROW_CHARACTERS,
    LocatedRows,
    OnProgress,
    bad_character,
    no_report,
    not_utf8,
    reading,
    too_long,
)
from zlaunch.data.readers.json_rows import json_row
from zlaunch.data.readers.tables import arrow_rows, opened_parquet, row_group
from zlaunch.data.sources import Opener, RowSource, Subsample, dataset_rows, file_source
from zlaunch.spec.paths import data_suffix, uncompressed

Item = TypeVar("Item")

SUBSAMPLE_ROWS = 2000
SUBSAMPLE_CHARACTERS = 1_000_000  # what tokenizes in a second or two
IMAGE_CHARACTERS = 100_000  # An image takes as long as this many do.
CELL_CHARACTERS = 16  # what a template puts around a cell
LEAST_ROWS = 8
SCANNED_BYTES = 200_000_000  # of all files together. Beyond that, lines are not counted, nor hub datasets downloaded.
PARSED_ROWS = 300_000  # of all files together, in formats whose rows can't be found without parsing them
SUBSAMPLE_FILES = 200
ROW_GROUPS = 4
_IMAGE_NAME = re.compile(r".{0,1000}\.(?:png|jpe?g|webp|bmp|tiff?|gif|avif)", re.IGNORECASE)


@dataclass
class SubsampleOpener(Opener):
    """Opens sources that give a subsample, of about `most` rows in all."""

    most: int = SUBSAMPLE_ROWS

    def files(self, files: list[Path]) -> list[RowSource]:
        sizes = {file: file.stat().st_size for file in files}
        all_bytes = sum(sizes.values())
        chosen = files if all_bytes <= SCANNED_BYTES else spread(files, SUBSAMPLE_FILES)
        chosen_bytes = max(1, sum(sizes[file] for file in chosen))
        subsamples = [self._file(file, sizes[file] / chosen_bytes, all_bytes <= SCANNED_BYTES) for file in chosen]
        if len(chosen) < len(files):
            totals = _rounded([one.total * all_bytes / chosen_bytes for one in subsamples])
            subsamples = [one._replace(total=n, is_counted=False) for one, n in zip(subsamples, totals, strict=True)]
        return [_source(file_source(file), subsample) for file, subsample in zip(chosen, subsamples, strict=True)]

    def dataset(self, name: str, dataset: datasets.Dataset) -> RowSource:
        total = len(dataset)
        most = _affordable(self.most, total, dataset.data.nbytes)
        if dataset.data.nbytes <= SCANNED_BYTES:
            rows = dataset_rows(name, dataset, self.header, step=max(1, total // most))
        else:
            table = dataset.with_format("arrow")
            picked = ((at, [table[at]]) for at in spread(range(total), most))
            rows = (row for at, one in picked for row in arrow_rows(name, one, dataset.features, self.header, at))
        return _source(super().dataset(name, dataset), Subsample(spread(list(rows), most), total))

    def repository(self, place: str, builder: datasets.DatasetBuilder, split: str) -> RowSource:
        """Streams a large hub dataset, if its card says how many rows it has."""
        listed = (builder.info.splits or {}).get(split)
        if datasets.config.HF_HUB_OFFLINE or not listed or (listed.num_bytes or 0) <= SCANNED_BYTES:
            return super().repository(place, builder, split)
        stream = builder.as_streaming_dataset(split)

        def read(wanted: Header, _report: OnProgress) -> LocatedRows:
            return arrow_rows(place, stream.with_format("arrow").iter(1), stream.features, wanted)

        most = _affordable(self.most, listed.num_examples, 10 * listed.num_bytes)  # Each byte is a download.
        rows = list(itertools.islice(read(self.header, no_report), most))
        return _source(RowSource(place, str, 0, read), Subsample(rows, listed.num_examples, is_spread=False))

    def local_repository(self, place: str, subset: str | None, split: str, files: list[Path]) -> RowSource:
        if sum(file.stat().st_size for file in files) <= SCANNED_BYTES:
            return super().local_repository(place, subset, split, files)
        return self.repository(place, datasets.load_dataset_builder(place, subset), split)

    def combined(self, sources: list[RowSource]) -> list[RowSource]:
        """Thins the subsamples to what tokenizes quickly, each in proportion to the rows that it stands for."""
        subsamples = [source.subsample for source in sources if source.subsample]
        total = max(1, sum(subsample.total for subsample in subsamples))
        cost = max(1, sum(_cost(row) * one.total / len(one.rows) for one in subsamples for _, row in one.rows))
        affordable = total * SUBSAMPLE_CHARACTERS / cost
        least = LEAST_ROWS if affordable >= 2 else 1
        wanted = math.ceil(max(least, min(self.most, affordable)))
        counts = _rounded([wanted * subsample.total / total for subsample in subsamples])
        longest = [max((_cost(row) for _, row in subsample.rows), default=0) for subsample in subsamples]
        if longest:
            with_longest = longest.index(max(longest))
            counts[with_longest] = counts[with_longest] or 1
        return [
            _source(source, _thinned(subsample, count))
            for source, subsample, count in zip(sources, subsamples, counts, strict=True)
        ]

    def _file(self, path: Path, share: float, scans: bool) -> Subsample:
        """Subsamples a file that is this `share` of the data. `scans` says whether all of that can be read through."""
        most = max(2, math.ceil(self.most * share))
        suffix = data_suffix(path)
        is_plain_jsonl = suffix in (".jsonl", ".ndjson") and uncompressed(path) == path
        with reading(path):
            if suffix == ".parquet":
                return _from_parquet(path, self.header, most, SCANNED_BYTES * share)
            if is_plain_jsonl and path.stat().st_size > SUBSAMPLE_CHARACTERS:
                try:
                    return _from_lines(path, self.header, most, scans)
                except ValueError:
                    pass  # The file's own reader takes it, or says what is wrong with it.
        return _from_start(path, self.header, most, share)


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """At most that many of the items, evenly spaced."""
    count = min(most, len(items))
    return [items[at * len(items) // count] for at in range(count)]


def subsample_note(read: int, sources: list[RowSource]) -> str:
    subsamples = [source.subsample for source in sources if source.subsample]
    about = "" if all(one.is_counted for one in subsamples) else "about "
    which = "spread over the data" if all(one.is_spread for one in subsamples) else "from the start of the data"
    return (
        f"Only {read:,} of {about}{sum(one.total for one in subsamples):,} rows were tokenized, {which}. "
        "Lengths and counts are estimates from those, and `train` may find a longer row or a bad one."
    )


def subsample_of_slice(source: RowSource, rows: range, header: Header) -> RowSource:
    """Subsamples a source that was cut to these `rows`. If they lie too far in, those of the whole stand for them."""
    assert source.subsample
    known = source.subsample.rows
    size = sum(len(str(row)) for _, row in known) / max(1, len(known)) * rows.stop
    found = []
    if rows.stop <= PARSED_ROWS and size <= SCANNED_BYTES:
        located = ((where, row, len(str(row))) for where, row in source.read(header, no_report))
        found = _from_rows(located, max(len(known), 2)).rows
    return _source(source, source.subsample._replace(rows=found or spread(known, len(rows)), total=len(rows)))


def _source(source: RowSource, subsample: Subsample) -> RowSource:
    def digest() -> str:
        return digest_of([source.name, *(digest_of(repr(row)) for row in subsample.rows)])

    return replace(source, digest=digest, size=0, subsample=subsample, recipe=None)


def _rounded(shares: list[float]) -> list[int]:
    """Whole numbers with the same sum. Rounding each up would have thousands of small files give a row each."""
    ends = [round(end) for end in itertools.accumulate(shares, initial=0.0)]
    return [end - start for start, end in itertools.pairwise(ends)]


def _affordable(most: int, rows: int, size: float) -> int:
    """How many of these rows, of `size` bytes in all, to hold in memory."""
    return min(most, max(LEAST_ROWS, int(SCANNED_BYTES * rows / max(1, size))))


def _cost(value: Any) -> int:
    """The work of tokenizing a row, in characters. Images are known by their look, since any column may hold them."""
    cost = 0
    values = [value]
    for value in values:  # It grows, and so needs no recursion, however deep a row nests.
        if isinstance(value, dict):
            values += [value["bytes"]] if value.get("bytes") else value.values()
        elif isinstance(value, list):
            values += value
        elif isinstance(value, bytes) or (isinstance(value, str) and _IMAGE_NAME.fullmatch(value)):
            cost += IMAGE_CHARACTERS
        else:
            cost += CELL_CHARACTERS + (len(value) if isinstance(value, str) else 0)
    return cost


def _thinned(subsample: Subsample, most: int) -> Subsample:
    """At most that many of the subsample's rows. The longest stays, since it decides the memory."""
    rows = spread(subsample.rows, most)
    if len(rows) > 1 and (longest := max(subsample.rows, key=lambda one: _cost(one[1]))) not in rows:
        rows[-1] = longest
    return subsample._replace(rows=rows)


def _from_rows(rows: Iterable[tuple[str, Any, int]], most: int) -> Subsample:
    """Subsamples rows with their lengths in one pass, by dropping every other whenever there are too many."""
    kept: list[tuple[str, Any]] = []
    longest = None
    greatest = -1
    stride = 1
    total = 0
    for total, (where, row, length) in enumerate(rows, 1):
        if length > greatest:
            longest = (where, row)
            greatest = length
        if (total - 1) % stride == 0:
            kept.append((where, row))
            if len(kept) > 2 * most:
                kept = kept[::2]
                stride *= 2
    if longest and longest not in kept:
        kept[-1] = longest
    return Subsample(kept, total)


def _from_start(path: Path, wanted: Header, most: int, share: float) -> Subsample:
    """Subsamples a file through its reader, for as long as its share of the time allows."""
    read = 0.0  # the share of the file
    is_cut = False

    def report(so_far: float) -> None:
        nonlocal read
        read = so_far

    def rows() -> Iterator[tuple[str, Any, int]]:
        nonlocal is_cut
        characters = 0
        for count, (where, row) in enumerate(read_file(path, wanted, report)):
            is_spent = count > PARSED_ROWS * share or characters > SCANNED_BYTES * share
            if is_spent and characters > SUBSAMPLE_CHARACTERS and read:
                is_cut = True
                return
            length = len(str(row))
            characters += length
            yield where, row, length

    subsample = _from_rows(rows(), most)
    if is_cut:
        return Subsample(subsample.rows, round(subsample.total / read), is_counted=False, is_spread=False)
    return subsample


def _from_lines(path: Path, wanted: Header, most: int, scans: bool) -> Subsample:
    """Subsamples a JSONL file, and parses only the lines that it keeps."""
    with path.open("rb") as file:
        if scans:
            lines = enumerate(iter(partial(file.readline, MAX_ROW_BYTES + 1), b""), 1)
            subsample = _from_rows(((f":{number}", line, len(line)) for number, line in lines if line.strip()), most)
        else:
            subsample = _at_even_offsets(file, path.stat().st_size, most)
    if any(b"\r" in line.rstrip(b"\r\n") or b"\0" in line for _, line in subsample.rows):
        raise ValueError("its lines end in CR alone, or it is compressed or UTF-16")
    rows = []
    for at, line in subsample.rows:
        where = f"{path}{at}"
        text = line.decode(errors="surrogateescape").lstrip(BOM).rstrip("\r\n")
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_long(where, "line")
        if found := bad_character(text):
            raise not_utf8(where, found)
        if text.strip():
            rows.append((where, json_row(where, text, wanted)))
    return subsample._replace(rows=rows)


def _at_even_offsets(file: io.BufferedReader, size: int, most: int) -> Subsample:
    """Takes the line after the one that each offset falls in, since long lines are hit more often."""
    lines = {}
    read = 0
    for offset in spread(range(size), most):
        if offset < file.tell() or read > SCANNED_BYTES + MAX_ROW_BYTES:
            continue
        file.seek(offset)
        rest = file.readline(MAX_ROW_BYTES + 1).decode(errors="ignore") if offset else ""
        if len(rest) > MAX_ROW_CHARACTERS:
            return Subsample([(f", at byte {offset:,}", rest.encode())], 1)  # The caller refuses it.
        where = f", at byte {file.tell():,}"
        if line := file.readline(MAX_ROW_BYTES + 1):
            lines[where] = line
        read += file.tell() - offset
    filled = [(where, line) for where, line in lines.items() if line.strip()]
    return Subsample(filled, round(size * len(filled) / sum(map(len, lines.values()))), is_counted=False)


def _from_parquet(path: Path, wanted: Header, most: int, scanned_bytes: float) -> Subsample:
    with opened_parquet(path) as file:
        total = file.metadata.num_rows
        groups = range(file.num_row_groups)
        size = sum(file.metadata.row_group(group).total_byte_size for group in groups)
        scans = size <= scanned_bytes and total <= PARSED_ROWS
        if scans:
            parts = [row_group(path, file, group, wanted, max(1, total // most)) for group in groups]
            each = total
        else:
            parts = [row_group(path, file, group, wanted) for group in spread(groups, min(most, ROW_GROUPS))]
            each = math.ceil(_affordable(most, total, size) / len(parts))
        rows = []
        cost = 0
        for row in itertools.chain.from_iterable(itertools.islice(part, each) for part in parts):
            rows.append(row)
            cost += _cost(row[1])
            if cost > 2 * SCANNED_BYTES:  # Rows that share a value are larger than the file.
                break
    return Subsample(spread(rows, most), total, is_spread=scans or len(parts) > 1)
