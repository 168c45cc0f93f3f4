"""Each file format as rows that know their line.

JSON and CSV are parsed here because Arrow's readers can't name a bad row's line, and guess types: they turn the
answer "007" into 7 and "2024-01-01" into a timestamp.
"""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow
import pyarrow.parquet

from zlaunch.errors import UsageError
from zlaunch.spec.paths import DATA_SUFFIXES

Rows = Iterator[tuple[str, Any]]  # where it stands, and the row

MAX_ROW_CHARACTERS = 16_000_000
HEADER_SEARCH_LINES = 20
_SPACE = re.compile(r"\s*")


class Header(NamedTuple):
    """How to tell a table's header line, and what to say if it has none."""

    matches: Callable[[list[str]], bool]
    advice: str


def read_file(path: Path, wanted: Header) -> Rows:
    suffix = path.suffix.lower()
    if suffix not in DATA_SUFFIXES:
        raise UsageError(f"{path}: the name must end in one of {', '.join(DATA_SUFFIXES)}, which tells its format.")
    try:
        if suffix == ".parquet":
            yield from _parquet(path)
            return
        with path.open(encoding="utf-8-sig") as file:
            if suffix in (".csv", ".tsv"):
                yield from _table(path, file, wanted)
            elif suffix == ".txt":
                yield from ((where, {"text": line.rstrip("\n")}) for where, line in _filled_lines(path, file))
            else:
                yield from _json(path, file) if suffix == ".json" else _json_lines(path, file)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it with that encoding (in Excel: CSV UTF-8).") from None
    except (OSError, pyarrow.ArrowException) as error:
        raise UsageError(f"{path} can't be read ({error}). Check the file.") from None


def from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    """A null cell counts as an empty one, as in a CSV file. Without its column the row could take another layout."""
    return {name: "" if value is None else _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every row the keys of all rows, as nulls. In a tool's arguments they would be trained on."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _parquet(path: Path) -> Rows:
    with pyarrow.parquet.ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches(100) for row in batch.to_pylist())
        yield from ((f"{path}, row {number}", from_arrow(row)) for number, row in enumerate(rows, 1))


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UsageError(f"{path}:{number}: a line is at most {MAX_ROW_CHARACTERS:,} characters. Split it.")
        if "\0" in line:
            raise UsageError(f"{path}:{number}: this line holds a NUL, so it is not UTF-8 text. Save it as that.")
        yield line


def _filled_lines(path: Path, file: TextIO) -> Iterator[tuple[str, str]]:
    return ((f"{path}:{number}", line) for number, line in enumerate(_lines(path, file), 1) if line.strip())


def _json_lines(path: Path, file: TextIO) -> Rows:
    return ((where, json_row(where, line)) for where, line in _filled_lines(path, file))


def json_row(where: str, line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        raise _bad_json(where, error, "Each line must be one whole object; name a JSON list *.json.") from None


def _json(path: Path, file: TextIO) -> Rows:
    """A list of objects, or objects one after another. It is read whole."""
    text = file.read()
    line, counted = 1, 0

    def next_at(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    position = next_at(0)
    if in_list := text.startswith("[", position):
        position = next_at(position + 1)
    while position < len(text) and not (in_list and text[position] == "]"):
        line, counted = line + text.count("\n", counted, position), position
        try:
            row, end = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _bad_json(f"{path}:{getattr(error, 'lineno', line)}", error, "Mend it.") from None
        yield f"{path}:{line}", row
        position = next_at(end)
        if in_list and text.startswith(",", position):
            position = next_at(position + 1)
    if in_list and text[position:].strip() != "]":
        raise UsageError(f"{path}: its list is cut short, or more follows it. It must end with one `]`.")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _bad_json(where: str, error: Exception, fix: str) -> UsageError:
    if isinstance(error, json.JSONDecodeError):
        return UsageError(f"{where}: this is not valid JSON ({error.msg}, column {error.colno}). {fix}")
    cause = "it nests too deeply" if isinstance(error, RecursionError) else error
    return UsageError(f"{where}: this JSON can't be read: {cause}. Mend it.")


def _table(path: Path, file: TextIO, wanted: Header) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(path, file)
    above, dialect, header = _find_header(path, lines, wanted)
    reader = csv.reader(lines, strict=True, **dialect)
    while True:
        where = f"{path}:{above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UsageError(f'{where}: a quote is misplaced ({error}). In a quoted cell, write " as "".') from None
        if cells is None:
            return
        if not _filled(cells) or cells == header:
            continue
        if len(cells) < len(header) or _filled(cells[len(header) :]):
            raise UsageError(
                f"{where}: this row has {len(cells)} cells, and the header {len(header)}. "
                f"Put quotes around a cell that holds {dialect['delimiter']!r} or a line break."
            )
        yield where, dict(zip(header, cells, strict=False))


def _find_header(path: Path, lines: Iterator[str], wanted: Header) -> tuple[int, dict[str, Any], list[str]]:
    """The line that names a layout's columns, with the separator that makes it do so. Titles may stand above it."""
    seen: list[str] = []
    for line in itertools.islice(lines, HEADER_SEARCH_LINES):
        seen.append(line)
        for separator in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
            *above, header = (next(csv.reader([text], **dialect)) for text in seen)
            # Below a line as wide as itself, one word such as "text" is a row's value, and no header.
            could_be_row = any(len(_filled(cells)) >= max(2, len(_filled(header))) for cells in above)
            if wanted.matches(header) and not (could_be_row and any(wanted.matches([name]) for name in header)):
                if len(_filled(header)) > len(set(_filled(header))):
                    raise UsageError(f"{path}:{len(seen)}: the header names a column twice. Rename one.")
                while not header[-1].strip():
                    header.pop()
                return len(seen), dialect, header
    raise UsageError(
        f"{path}:1: no header names the columns of a known layout; the file begins {''.join(seen).strip()[:80]!r}. "
        + wanted.advice
    )


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]
