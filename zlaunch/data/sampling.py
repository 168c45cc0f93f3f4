"""A sample of the rows, and their number, in a time that hardly grows with the data."""

import io
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import datasets
import pyarrow.parquet

from zlaunch.cache import digest_of
from zlaunch.data.readers import MAX_ROW_CHARACTERS, Header, from_arrow, json_row, read_file
from zlaunch.data.sources import Opener, RowSource, Sample, undecoded

Item = TypeVar("Item")

SAMPLED_ROWS = 2000
SAMPLED_CHARACTERS = 1_000_000  # what tokenises in a second or two
IMAGE_CHARACTERS = 100_000  # as many take as long as an image does
LEAST_ROWS = 8
SCANNED_BYTES = 200_000_000  # of all files together. Beyond that, lines are not counted, nor hub datasets downloaded.
ROW_GROUPS = 4
_IMAGE = re.compile(r"""'bytes': b|\.(?:png|jpe?g|webp|bmp|tiff?|gif|avif)['"]""", re.IGNORECASE)


def spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(most, len(items))
    return [items[at * len(items) // count] for at in range(count)]


def sample_note(read: int, sources: list[RowSource]) -> str:
    samples = [source.sample for source in sources if source.sample]
    about = "" if all(sample.is_counted for sample in samples) else "about "
    which = "spread over the data" if all(sample.is_spread for sample in samples) else "from the start of the data"
    return (
        f"Only {read:,} of {about}{sum(sample.total for sample in samples):,} rows were tokenised, {which}. "
        "Lengths and counts are estimates from those, and `train` may find a longer row or a bad one."
    )


@dataclass
class Sampled(Opener):
    header: Header
    most: int = SAMPLED_ROWS

    def files(self, files: list[Path]) -> list[RowSource]:
        size = sum(file.stat().st_size for file in files)
        shares = [max(2, math.ceil(self.most * file.stat().st_size / max(1, size))) for file in files]
        return [self._file(file, most, size) for file, most in zip(files, shares, strict=True)]

    def dataset(self, name: str, dataset: datasets.Dataset) -> RowSource:
        numbers = spread(range(len(dataset)), self.most)
        rows = zip(numbers, undecoded(dataset).select(numbers), strict=True)
        return _source(name, Sample([(f"{name}, row {at + 1}", from_arrow(row)) for at, row in rows], len(dataset)))

    def repository(self, place: str, subset: str | None, split: str) -> RowSource:
        """A large one is streamed, if its card says how many rows it has."""
        listed = (datasets.load_dataset_builder(place, subset).info.splits or {}).get(split)
        if datasets.config.HF_HUB_OFFLINE or not listed or (listed.num_bytes or 0) <= SCANNED_BYTES:
            return super().repository(place, subset, split)
        stream = undecoded(datasets.load_dataset(place, subset, split=split, streaming=True))
        most = min(self.most, max(LEAST_ROWS, SCANNED_BYTES // 10 * listed.num_examples // listed.num_bytes))
        rows = [(f"{place}, row {at}", from_arrow(row)) for at, row in enumerate(itertools.islice(stream, most), 1)]
        return _source(place, Sample(rows, listed.num_examples, is_spread=False))

    def together(self, sources: list[RowSource]) -> list[RowSource]:
        """Thins the samples to what tokenises quickly, each in proportion to the rows that it stands for."""
        samples = [source.sample for source in sources if source.sample]
        total = sum(sample.total for sample in samples)
        cost = sum(_cost(row) * one.total / len(one.rows) for one in samples for _, row in one.rows)
        wanted = max(LEAST_ROWS, min(self.most, total * SAMPLED_CHARACTERS / max(1, cost)))
        return [
            _source(source.name, _thinned(source.sample, math.ceil(wanted * source.sample.total / max(1, total))))
            for source in sources
            if source.sample
        ]

    def _file(self, path: Path, most: int, all_bytes: int) -> RowSource:
        suffix = path.suffix.lower()
        try:
            if suffix == ".parquet":
                return _source(str(path), _of_parquet(path, most))
            if suffix in (".jsonl", ".ndjson", ".txt") and path.stat().st_size > SAMPLED_CHARACTERS:
                return _source(str(path), _of_lines(path, most, scans=all_bytes <= SCANNED_BYTES))
        except (ValueError, pyarrow.ArrowException):
            pass  # the file's own reader takes it, or says what is wrong with it
        return _source(str(path), _of_rows(read_file(path, self.header), most))


def _source(name: str, sample: Sample) -> RowSource:
    return RowSource(name, digest_of(repr(sample.rows)), lambda _header: iter(sample.rows), sample)


def _cost(row: Any) -> int:
    """Images are known by their look, since their column may have any name."""
    return IMAGE_CHARACTERS * len(_IMAGE.findall(text := str(row))) or len(text)


def _thinned(sample: Sample, most: int) -> Sample:
    """The longest row stays, since it decides the memory."""
    rows = spread(sample.rows, most)
    if len(rows) > 1 and (longest := max(sample.rows, key=lambda one: _cost(one[1]))) not in rows:
        rows[-1] = longest
    return sample._replace(rows=rows)


def _of_rows(rows: Iterable[tuple[str, Any]], most: int) -> Sample:
    """In one pass: every other row is dropped whenever there are too many."""
    kept: list[tuple[str, Any]] = []
    total, stride, longest, greatest = 0, 1, None, -1
    for total, one in enumerate(rows, 1):
        if (own := len(one[1] if isinstance(one[1], bytes) else str(one[1]))) > greatest:
            longest, greatest = one, own
        if (total - 1) % stride == 0:
            kept.append(one)
            if len(kept) > 2 * most:
                kept, stride = kept[::2], 2 * stride
    if longest and longest not in kept:
        kept[-1] = longest
    return Sample(kept, total)


def _of_lines(path: Path, most: int, scans: bool) -> Sample:
    with path.open("rb") as file:
        if scans:
            lines = ((f":{number}", line) for number, line in enumerate(file, 1) if line.strip())
            sample = _of_rows(lines, most)
        else:
            sample = _at_even_offsets(file, path.stat().st_size, most)
    if any(b"\r" in line.rstrip(b"\r\n") for _, line in sample.rows):
        raise ValueError("its lines end in CR alone")
    texts = [(f"{path}{where}", line.decode("utf-8-sig").rstrip("\r\n")) for where, line in sample.rows]
    is_text = path.suffix.lower() == ".txt"
    return sample._replace(rows=[(at, {"text": text} if is_text else json_row(at, text)) for at, text in texts])


def _at_even_offsets(file: io.BufferedReader, size: int, most: int) -> Sample:
    """The line after the one that each offset falls in, since long lines are hit more often."""
    lines = {}
    for offset in spread(range(size), most):
        file.seek(offset)
        if offset:
            file.readline(MAX_ROW_CHARACTERS)
        lines[f", at byte {file.tell():,}"] = file.readline(MAX_ROW_CHARACTERS)
    lines = {where: line for where, line in lines.items() if line}
    filled = [(where, line) for where, line in lines.items() if line.strip()]
    return Sample(filled, round(size * len(filled) / sum(map(len, lines.values()))), is_counted=False)


def _of_parquet(path: Path, most: int) -> Sample:
    with pyarrow.parquet.ParquetFile(path) as file:
        total, groups = file.metadata.num_rows, range(file.num_row_groups)
        firsts = [0, *itertools.accumulate(file.metadata.row_group(at).num_rows for at in groups)]
        chosen = list(groups) if total <= most else spread(groups, min(most, ROW_GROUPS))
        each = most if total <= most else math.ceil(most / len(chosen))
        rows = [
            (f"{path}, row {number}", from_arrow(row))
            for at in chosen
            for batch in itertools.islice(file.iter_batches(each, [at]), 1)
            for number, row in enumerate(batch.to_pylist(), firsts[at] + 1)
        ]
    return Sample(rows, total, is_spread=len(chosen) > 1)
