"""A sample of the rows, and their number, in a time that hardly grows with the data."""

import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import datasets

from zlaunch.cache import digest_of
from zlaunch.data.readers import Header, read_file
from zlaunch.data.readers.arrow import arrow_rows, opened_parquet, row_group
from zlaunch.data.readers.files import (
    BOM,
    MAX_ROW_BYTES,
    MAX_ROW_CHARACTERS,
    bad_character,
    not_utf8,
    reading,
    too_long,
)
from zlaunch.data.readers.json_rows import json_row
from zlaunch.data.sources import Opener, RowSource, Subsample, dataset_rows
from zlaunch.spec.paths import data_suffix, uncompressed

Item = TypeVar("Item")

SAMPLED_ROWS = 2000
SAMPLED_CHARACTERS = 1_000_000  # what tokenizes in a second or two
IMAGE_CHARACTERS = 100_000  # as many take as long as an image does
CELL_CHARACTERS = 16  # the same, for what a template puts around a cell
LEAST_ROWS = 8
SCANNED_BYTES = 200_000_000  # of all files together. Beyond that, lines are not counted, nor hub datasets downloaded.
PARSED_ROWS = 300_000  # of all files together, in formats whose rows can't be found without parsing them
SAMPLED_FILES = 200
ROW_GROUPS = 4
_IMAGE_NAME = re.compile(r".{0,1000}\.(?:png|jpe?g|webp|bmp|tiff?|gif|avif)", re.IGNORECASE)


def spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(most, len(items))
    return [items[at * len(items) // count] for at in range(count)]


def sample_note(read: int, sources: list[RowSource]) -> str:
    samples = [source.sample for source in sources if source.sample]
    about = "" if all(sample.is_counted for sample in samples) else "about "
    which = "spread over the data" if all(sample.is_spread for sample in samples) else "from the start of the data"
    return (
        f"Only {read:,} of {about}{sum(sample.total for sample in samples):,} rows were tokenized, {which}. "
        "Lengths and counts are estimates from those, and `train` may find a longer row or a bad one."
    )


@dataclass
class Sampled(Opener):
    most: int = SAMPLED_ROWS

    def files(self, files: list[Path]) -> list[RowSource]:
        sizes = {file: file.stat().st_size for file in files}
        all_bytes = sum(sizes.values())
        chosen = files if all_bytes <= SCANNED_BYTES else spread(files, SAMPLED_FILES)
        chosen_bytes = max(1, sum(sizes[file] for file in chosen))
        samples = [self._file(file, sizes[file] / chosen_bytes, all_bytes <= SCANNED_BYTES) for file in chosen]
        if len(chosen) < len(files):
            totals = _rounded([one.total * all_bytes / chosen_bytes for one in samples])
            samples = [one._replace(total=total, is_counted=False) for one, total in zip(samples, totals, strict=True)]
        return [_source(str(file), sample) for file, sample in zip(chosen, samples, strict=True)]

    def dataset(self, name: str, dataset: datasets.Dataset) -> RowSource:
        total = len(dataset)
        most = _affordable(self.most, total, dataset.data.nbytes)
        if dataset.data.nbytes <= SCANNED_BYTES:
            rows = dataset_rows(name, dataset, self.header, step=max(1, total // most))
        else:
            table = dataset.with_format("arrow")
            picked = ((at, [table[at]]) for at in spread(range(total), most))
            rows = (row for at, one in picked for row in arrow_rows(name, one, dataset.features, self.header, at))
        return _source(name, Subsample(spread(list(rows), most), total))

    def repository(self, place: str, builder: datasets.DatasetBuilder, split: str) -> RowSource:
        """A large one is streamed, if its card says how many rows it has."""
        listed = (builder.info.splits or {}).get(split)
        if datasets.config.HF_HUB_OFFLINE or not listed or (listed.num_bytes or 0) <= SCANNED_BYTES:
            return super().repository(place, builder, split)
        stream = builder.as_streaming_dataset(split)
        rows = arrow_rows(place, stream.with_format("arrow").iter(1), stream.features, self.header)
        most = _affordable(self.most, listed.num_examples, 10 * listed.num_bytes)  # Each byte is a download.
        return _source(place, Subsample(list(itertools.islice(rows, most)), listed.num_examples, is_spread=False))

    def local_repository(self, place: str, subset: str | None, split: str, files: list[Path]) -> RowSource:
        if sum(file.stat().st_size for file in files) <= SCANNED_BYTES:
            return super().local_repository(place, subset, split, files)
        return self.repository(place, datasets.load_dataset_builder(place, subset), split)

    def together(self, sources: list[RowSource]) -> list[RowSource]:
        """Thins the samples to what tokenizes quickly, each in proportion to the rows that it stands for."""
        samples = [source.sample for source in sources if source.sample]
        total = max(1, sum(sample.total for sample in samples))
        cost = max(1, sum(_cost(row) * one.total / len(one.rows) for one in samples for _, row in one.rows))
        affordable = total * SAMPLED_CHARACTERS / cost
        least = LEAST_ROWS if affordable >= 2 else 1
        wanted = math.ceil(max(least, min(self.most, affordable)))
        counts = _rounded([wanted * sample.total / total for sample in samples])
        longest = [max((_cost(row) for _, row in sample.rows), default=0) for sample in samples]
        if longest and not counts[with_longest := longest.index(max(longest))]:
            counts[with_longest] = 1
        return [
            _source(source.name, _thinned(sample, count))
            for source, sample, count in zip(sources, samples, counts, strict=True)
        ]

    def _file(self, path: Path, share: float, scans: bool) -> Subsample:
        """`share` is this file's part of all the data, and `scans` whether that is small enough to read through."""
        most = max(2, math.ceil(self.most * share))
        suffix = data_suffix(path)
        is_plain_jsonl = suffix in (".jsonl", ".ndjson") and uncompressed(path) == path
        with reading(path):
            if suffix == ".parquet":
                return _of_parquet(path, self.header, most, SCANNED_BYTES * share)
            if is_plain_jsonl and path.stat().st_size > SAMPLED_CHARACTERS:
                try:
                    return _of_lines(path, self.header, most, scans)
                except ValueError:
                    pass  # The file's own reader takes it, or says what is wrong with it.
        return _of_start(path, self.header, most, share)


def _source(name: str, sample: Subsample) -> RowSource:
    fingerprint = digest_of([name, *(digest_of(repr(row)) for row in sample.rows)])
    return RowSource(name, fingerprint, 0, lambda _wanted, _report: iter(sample.rows), sample)


def _rounded(shares: list[float]) -> list[int]:
    """Whole numbers with the same sum. Rounding each up would have thousands of small files give a row each."""
    ends = [round(end) for end in itertools.accumulate(shares, initial=0.0)]
    return [end - start for start, end in itertools.pairwise(ends)]


def _affordable(most: int, rows: int, size: float) -> int:
    """How many of these rows, of `size` bytes in all, to hold in memory."""
    return min(most, max(LEAST_ROWS, int(SCANNED_BYTES * rows / max(1, size))))


def _cost(value: Any) -> int:
    """In characters. Images are known by their look, since their column may have any name."""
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


def _thinned(sample: Subsample, most: int) -> Subsample:
    """The longest row stays, since it decides the memory."""
    rows = spread(sample.rows, most)
    if len(rows) > 1 and (longest := max(sample.rows, key=lambda one: _cost(one[1]))) not in rows:
        rows[-1] = longest
    return sample._replace(rows=rows)


def _of_rows(rows: Iterable[tuple[str, Any, int]], most: int) -> Subsample:
    """In one pass over rows and their lengths: every other row is dropped whenever there are too many."""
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


def _of_start(path: Path, wanted: Header, most: int, share: float) -> Subsample:
    """Through the file's own reader, for as long as its share of the time allows."""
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
            if is_spent and characters > SAMPLED_CHARACTERS and read:
                is_cut = True
                return
            characters += (length := len(str(row)))
            yield where, row, length

    sample = _of_rows(rows(), most)
    return Subsample(sample.rows, round(sample.total / read), is_counted=False, is_spread=False) if is_cut else sample


def _of_lines(path: Path, wanted: Header, most: int, scans: bool) -> Subsample:
    """Parses only the lines that it keeps."""
    with path.open("rb") as file:
        if scans:
            lines = enumerate(iter(partial(file.readline, MAX_ROW_BYTES + 1), b""), 1)
            sample = _of_rows(((f":{number}", line, len(line)) for number, line in lines if line.strip()), most)
        else:
            sample = _at_even_offsets(file, path.stat().st_size, most)
    if any(b"\r" in line.rstrip(b"\r\n") or b"\0" in line for _, line in sample.rows):
        raise ValueError("its lines end in CR alone, or it is compressed or UTF-16")
    rows = []
    for at, line in sample.rows:
        where = f"{path}{at}"
        text = line.decode(errors="surrogateescape").lstrip(BOM).rstrip("\r\n")
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_long(where, "line")
        if found := bad_character(text):
            raise not_utf8(where, found)
        if text.strip():
            rows.append((where, json_row(where, text, wanted)))
    return sample._replace(rows=rows)


def _at_even_offsets(file: io.BufferedReader, size: int, most: int) -> Subsample:
    """The line after the one that each offset falls in, since long lines are hit more often."""
    lines = {}
    read = 0
    for offset in spread(range(size), most):
        if offset < file.tell() or read > SCANNED_BYTES + MAX_ROW_BYTES:
            continue
        file.seek(offset)
        if offset and len(rest := file.readline(MAX_ROW_BYTES + 1).decode(errors="ignore")) > MAX_ROW_CHARACTERS:
            return Subsample([(f", at byte {offset:,}", rest.encode())], 1)  # The caller refuses it.
        where = f", at byte {file.tell():,}"
        if line := file.readline(MAX_ROW_BYTES + 1):
            lines[where] = line
        read += file.tell() - offset
    filled = [(where, line) for where, line in lines.items() if line.strip()]
    return Subsample(filled, round(size * len(filled) / sum(map(len, lines.values()))), is_counted=False)


def _of_parquet(path: Path, wanted: Header, most: int, scanned_bytes: float) -> Subsample:
    with opened_parquet(path) as file:
        total = file.metadata.num_rows
        groups = range(file.num_row_groups)
        size = sum(file.metadata.row_group(group).total_byte_size for group in groups)
        if scans := size <= scanned_bytes and total <= PARSED_ROWS:
            parts = [row_group(path, file, group, wanted, max(1, total // most)) for group in groups]
            each = total
        else:
            parts = [row_group(path, file, group, wanted) for group in spread(groups, min(most, ROW_GROUPS))]
            each = math.ceil(_affordable(most, total, size) / len(parts))
        rows = []
        cost = 0
        for row in itertools.chain.from_iterable(itertools.islice(part, each) for part in parts):
            rows.append(row)
            if (cost := cost + _cost(row[1])) > 2 * SCANNED_BYTES:  # Rows that share a value are larger than the file.
                break
    return Subsample(spread(rows, most), total, is_spread=scans or len(parts) > 1)
