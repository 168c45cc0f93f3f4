"""Takes a slice of some sources' rows, and reads little more of them than that."""

import itertools
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import xxhash

from zlaunch.cache import digest_of
from zlaunch.data.readers.files import Header, LocatedRows, OnProgress
from zlaunch.data.sources import RowSource
from zlaunch.data.subsample import subsample_of_slice
from zlaunch.errors import UsageError
from zlaunch.spec.entries import Slice

COUNTED_BYTES = 5_000_000  # Past a slice, this much is read to count the rest. Any more is estimated by its size.


class Taken(NamedTuple):
    sources: list[RowSource]
    rows: int
    total: int | None  # None if the rest can't be read
    is_counted: bool  # False where the total is an estimate


class _Count(NamedTuple):
    of_sources: list[int]  # as far as each was read
    total: int | None
    is_counted: bool = True


def take(sources: Sequence[RowSource], wanted: Slice, header: Header) -> Taken:
    """The sources that give the slice. Rows count through all of them."""
    count = _count(sources, header, wanted.reach)
    rows = wanted.rows(sum(count.of_sources))
    taken = []
    before = 0
    for at, (source, length) in enumerate(zip(sources, count.of_sources, strict=True)):
        own = range(length)[max(0, rows.start - before) : max(0, rows.stop - before)]
        before += length
        is_read_through = count.is_counted or bool(source.subsample) or any(count.of_sources[at + 1 : at + 2])
        if own and len(own) == length and is_read_through:
            taken.append(source)
        elif own:
            taken.append(_sliced(source, own, header, is_read_through))
    return Taken(taken, len(rows), count.total, count.is_counted)


def _count(sources: Sequence[RowSource], header: Header, reach: int | None) -> _Count:
    """Counts the rows, or stops a little after `reach` of them. A bad row past that point does not matter."""
    if subsamples := [source.subsample for source in sources if source.subsample]:
        totals = [one.total for one in subsamples]
        return _Count(totals, sum(totals), all(one.is_counted for one in subsamples))
    lengths = [source.length for source in sources if source.length is not None]
    if len(lengths) == len(sources):
        return _Count(lengths, sum(lengths))
    counts = [0] * len(sources)
    total = 0
    position = 0.0  # in the bytes of all the sources
    last = COUNTED_BYTES if reach == 0 else math.inf

    def report(before: float, size: int, share: float) -> None:
        nonlocal position
        position = before + share * size

    try:
        for at, source in enumerate(sources):
            before = position
            for _ in source.rows(header, partial(report, before, source.size)):
                if position > last and total > (reach or 0):
                    return _Count(counts, max(total + 1, round(total * sum(s.size for s in sources) / position)), False)
                counts[at] += 1
                total += 1
                if total == reach:
                    last = position + COUNTED_BYTES
            position = before + source.size
    except UsageError:
        if reach is None or total < reach:
            raise
        return _Count(counts, None, False)
    return _Count(counts, total)


def _sliced(source: RowSource, rows: range, header: Header, is_read_through: bool) -> RowSource:
    """The source with only these rows."""

    def read(wanted: Header, report: OnProgress) -> LocatedRows:
        with closing(source.read(wanted, lambda _share: None)) as every:  # type: ignore[type-var]
            for number, row in enumerate(itertools.islice(every, rows.start, rows.stop)):
                if number % 1000 == 0:
                    report(number / len(rows))
                yield row

    def digest() -> str:
        if is_read_through:
            return digest_of([source.fingerprint, rows.start, rows.stop])
        of_rows = xxhash.xxh3_128()  # The digest of the file would take all of it.
        for row in read(header, lambda _share: None):
            of_rows.update(repr(row).encode())
        return of_rows.hexdigest()

    sliced = replace(
        source.select(rows) if source.select else replace(source, digest=digest, read=read),
        subsample=source.subsample,
        recipe=None,
        origin=source.origin,
        span=source.span[rows.start : rows.stop],
        length=len(rows),
    )
    return subsample_of_slice(sliced, rows, header) if source.subsample else sliced
