"""Reads tables: CSV, TSV and Excel workbooks, whose header may stand below a title, and Parquet and Arrow.

Arrow unpacks a cell before it can be measured, which takes about three times its size. `datasets` parses a hub
dataset's files before our limits apply.
"""

import csv
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from zlaunch.data.readers.files import (
    BOM,
    MAX_ROW_BYTES,
    MAX_ROW_CHARACTERS,
    Header,
    LocatedRows,
    OnProgress,
    TextFile,
    folded,
    too_long,
)
from zlaunch.errors import UsageError, in_one_line
from zlaunch.spec.paths import data_suffix

HEADER_SEARCH_LINES = 20
_QUOTED_LINE = re.compile(r'"?[^"]*+(?:""[^"]*+)*+"?')  # any line of a cell that a CSV writer has quoted

LocatedCells = Iterable[tuple[str, list[str]]]  # each row's cells after its place

MAX_UNPACKED_BYTES = 300_000_000  # All of a workbook's text is in memory while it is read.
_FIXED_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")  # such as 000, 0.00 or 0%

BATCH_ROWS = 100
BATCH_BYTES = 200_000_000
MAX_COMPRESSION = 200  # Text that is compressed more than this, at a size over BATCH_BYTES, is no dataset.


class _TableLayout(NamedTuple):
    line: int  # of the header
    dialect: dict[str, Any]
    names: list[str]


def table_rows(file: TextFile, wanted: Header) -> LocatedRows:
    csv.field_size_limit(2 * MAX_ROW_CHARACTERS)  # The limit on a row comes first, with a better message.
    lines = file.lines()
    top = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    if not (layout := find_layout(top, ",;\t|" if data_suffix(file.path) == ".csv" else "\t,;|", wanted)):
        raise _no_header(f"{file.path}:1", "".join(line[:80] for line in top), wanted)
    _check_header(f"{file.path}:{layout.line}", layout.names)
    if layout.dialect["delimiter"] == "\t" and _has_no_quoting(TextFile(file.path), layout):
        layout.dialect["quoting"] = csv.QUOTE_NONE
    # Where `cat` joined a file with no final line break to the next, that one's header ends a row.
    joined_header = BOM + top[layout.line - 1]
    body = (line.removesuffix(joined_header) for line in itertools.chain(top[layout.line :], lines))
    yield from _named_rows(_records(file, body, layout), layout.names, wanted)


def excel_rows(path: Path, wanted: Header, report: OnProgress) -> LocatedRows:
    """The rows of every visible sheet that has the wanted columns."""
    with _opened_workbook(path) as workbook:
        sheets = workbook.worksheets
        has_table = False
        for index, sheet in enumerate(sheets):
            expected_rows = sheet.max_row or float("inf")
            records = iter(_sheet_records(path, sheet))
            if sheet.sheet_state == "visible" and (names := _sheet_header(records, wanted)):
                has_table = True
                for count, (where, row) in enumerate(_named_rows(records, names, wanted), 1):
                    if count % 100 == 0:
                        report((index + min(1, count / expected_rows)) / len(sheets))
                    yield where, dict.fromkeys(names, "") | row
        if not has_table:
            first = next((cells for sheet in sheets for _, cells in _sheet_records(path, sheet) if cells), [])
            raise _no_header(str(path), ", ".join(first), wanted)


def skipped_sheets(path: Path, wanted: Header) -> list[str]:
    """The titles of the sheets that hold something and give no rows."""
    with _opened_workbook(path) as workbook:
        return [
            sheet.title
            for sheet in workbook.worksheets
            if sheet.sheet_state != "visible" or not _sheet_header(iter(_sheet_records(path, sheet)), wanted)
            if any(cells for _, cells in _sheet_records(path, sheet))
        ]


def has_sheets(path: Path) -> bool:
    """Whether a workbook has sheets. A damaged one counts as having some, so that the reader refuses it."""
    if not zipfile.is_zipfile(path):
        return True
    with zipfile.ZipFile(path) as archive:
        return any("worksheets/" in name for name in archive.namelist())


def find_layout(lines: list[str], separators: str, wanted: Header) -> _TableLayout | None:
    """The line that names the wanted columns, with the separator that makes it do so. Titles may stand above it."""
    for count, line in enumerate(lines, 1):
        for separator in separators:
            dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
            *above, cells = (next(csv.reader([text[:100_000]], **dialect), []) for text in lines[:count])
            if _is_header(cells, above, wanted):
                return _TableLayout(count, dialect, _trimmed(cells))
    return None


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _is_header(cells: list[str], above: list[list[str]], wanted: Header) -> bool:
    # Below a line as wide as itself, one word such as "text" is a row's value, and no header.
    could_be_row = any(len(filled(other)) >= max(2, len(filled(cells))) for other in above)
    return wanted.matches(cells) and not (could_be_row and any(wanted.matches([name]) for name in cells))


def _check_header(where: str, names: list[str]) -> None:
    if len(filled(names)) > len(set(filled(names))):
        raise UsageError(f"{where}: the header names a column twice. Rename one.")


def _no_header(where: str, start: str, wanted: Header) -> UsageError:
    return UsageError(
        f"{where}: no header names the columns of a known layout in the first {HEADER_SEARCH_LINES} lines; "
        f"the file begins {start.strip()[:80]!r}. {wanted.advice}"
    )


def _named_rows(records: LocatedCells, names: list[str], wanted: Header) -> LocatedRows:
    """The rows by column name. A header that comes again begins another file's rows, perhaps in another order."""
    spellings = {folded(name): name for name in names}
    header = sorted(map(folded, names))
    for where, cells in records:
        if cells == names or not filled(cells):
            continue
        if len(names) > 1 and folded(cells[0]) in spellings and sorted(map(folded, _trimmed(cells))) == header:
            names = [spellings[folded(cell)] for cell in _trimmed(cells)]
        else:
            yield where, {name: cell or _empty_cell(wanted) for name, cell in zip(names, cells, strict=False)}


def _empty_cell(wanted: Header) -> str | None:
    return None if wanted.keeps_types else ""


def _trimmed(cells: list[str]) -> list[str]:
    """The row without the empty cells at its end."""
    return cells[: max((count for count, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _records(file: TextFile, lines: Iterator[str], layout: _TableLayout) -> LocatedCells:
    width = len(layout.names)
    separator = layout.dialect["delimiter"]
    record: list[str] = []  # the lines of the row that is being read
    length = 0

    def recorded() -> Iterator[str]:
        nonlocal length
        for line in lines:
            record.append(line)
            length += len(line)
            if length > MAX_ROW_CHARACTERS + 1:
                raise UsageError(f"{too_long(where)} A quote that is never closed has the same effect.")
            yield line

    reader = csv.reader(recorded(), strict=True, **layout.dialect)
    while True:
        where = f"{file.path}:{layout.line + reader.line_num + 1}"
        record.clear()
        length = 0
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UsageError(f'{where}: a quote is misplaced ({error}). In a quoted cell, write " as "".') from None
        if cells is None:
            return
        if separator == "\t" and width > 1 and len(record) > 1 and _look_like_rows(record, width):
            raise UsageError(
                f"{where}: a quote opens here and closes {len(record) - 1:,} lines below, and each of those lines "
                'could be a row too. If they are rows, write the cell as """text" and its end as "text""". '
                "If they are one cell, save the file as CSV or JSONL."
            )
        if filled(cells) and (len(cells) < width or filled(cells[width:])):
            raise UsageError(
                f"{where}: this row has {len(cells)} cells, and the header {width}. "
                f"Put quotes around a cell that holds {separator!r} or a line break."
            )
        yield where, cells


def _look_like_rows(lines: list[str], width: int) -> bool:
    """Whether each line of a quoted cell could be a row. Lines that only begin with a tab are indented code."""
    rows = [line.split("\t") for line in lines if line.strip()]
    fit = all(len(_trimmed(cells)) <= width <= len(cells) for cells in rows)
    return fit and any(cells[0] for cells in rows[1:])


def _has_no_quoting(file: TextFile, layout: _TableLayout) -> bool:
    """Whether a TSV file has the quote as an ordinary character, as many programs write it.

    That is so if every line has all its columns, and some quote stands where no CSV writer would put it.
    """
    width = len(layout.names)
    has_bare_quote = False
    for line in itertools.islice(file.lines(), layout.line - 1, None):
        if line.strip() and line.count("\t") < width - 1:
            return False
        if '"' in line and not has_bare_quote:
            has_bare_quote = not all(_QUOTED_LINE.fullmatch(cell.strip()) for cell in line.split("\t"))
    return has_bare_quote


@contextmanager
def _opened_workbook(path: Path) -> Iterator[Any]:
    import openpyxl  # It is slow to import, and most jobs have no workbook.

    with path.open("rb") as file:
        with zipfile.ZipFile(file) as archive:
            unpacked = sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml"))
        if unpacked > MAX_UNPACKED_BYTES:
            raise UsageError(
                f"{path}: a workbook is at most {MAX_UNPACKED_BYTES // 10**6} MB unpacked, and this one is "
                f"{unpacked // 10**6:,} MB. Save it as CSV UTF-8."
            )
        try:
            with warnings.catch_warnings(action="ignore"):  # They are about styles, and what saving would lose.
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            with closing(workbook):
                yield workbook
        except (LookupError, ValueError, TypeError, SyntaxError) as error:  # Bad XML raises the last.
            raise UsageError(f"{path} can't be read as a workbook ({in_one_line(error)}). Save it again.") from None


def _sheet_records(path: Path, sheet: Any) -> LocatedCells:
    sheet.reset_dimensions()  # Some programs state too few rows, and the rest would be left out.
    for number, row in enumerate(sheet.iter_rows(), 1):
        where = f"{path}, sheet {sheet.title}, row {number}"
        cells = [_cell_text(cell) for cell in row]
        if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
            raise too_long(where)
        yield where, _trimmed(cells)


def _sheet_header(records: Iterator[tuple[str, list[str]]], wanted: Header) -> list[str] | None:
    above: list[list[str]] = []
    for where, cells in itertools.islice(records, HEADER_SEARCH_LINES):
        if _is_header(cells, above, wanted):
            _check_header(where, cells)
            return cells
        above.append(cells)
    return None


def _cell_text(cell: Any) -> str:
    """A cell as Excel shows it.

    A formula gives its saved value, and a date is ISO. Only number formats like 000, 0.00 and 0% are applied.
    """
    value = cell.value
    if value is None or cell.data_type == "e":  # An error such as #N/A is no answer.
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")  # Excel escapes a carriage return so.
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if not isinstance(value, int | float):
        return str(value)
    if fixed := _FIXED_FORMAT.fullmatch(cell.number_format):
        digits, decimals, percent = fixed.groups("")
        width = len(digits) + (len(decimals) + 1 if decimals else 0)
        return f"{value * 100 if percent else value:0{width}.{len(decimals)}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def parquet_rows(path: Path, wanted: Header, report: OnProgress) -> LocatedRows:
    with opened_parquet(path) as file:
        rows = (row for group in range(file.num_row_groups) for row in row_group(path, file, group, wanted))
        yield from reported(rows, file.metadata.num_rows, report)


def reported(rows: LocatedRows, total: int, report: OnProgress) -> LocatedRows:
    for count, row in enumerate(rows, 1):
        if count % BATCH_ROWS == 0:
            report(count / total)
        yield row


@contextmanager
def opened_parquet(path: Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    # Python opens it, since Arrow takes only names that are UTF-8.
    with path.open("rb") as stored, pyarrow.parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False) as file:
        yield file


def row_group(path: Path, file: pyarrow.parquet.ParquetFile, group: int, wanted: Header, step: int = 1) -> LocatedRows:
    metadata = file.metadata.row_group(group)
    before = sum(file.metadata.row_group(earlier).num_rows for earlier in range(group))
    columns = [metadata.column(index) for index in range(metadata.num_columns)]
    # Arrow unpacks a cell whole, so one that would exhaust the memory is refused by the sizes in the footer.
    for column in columns:
        size = column.total_uncompressed_size
        plausible = min(MAX_COMPRESSION * column.total_compressed_size, MAX_ROW_BYTES * column.num_values)
        if size > max(BATCH_BYTES, plausible):
            raise UsageError(
                f"{too_long(f'{path}, rows {before + 1} to {before + metadata.num_rows}')} "
                f"Their column {column.path_in_schema} unpacks to {size // 10**6:,} MB."
            )
    # A value that many rows share is stored once, so each row may be as large as the whole group.
    stored = sum(column.total_uncompressed_size for column in columns)
    batch_rows = max(1, min(BATCH_ROWS, BATCH_BYTES // max(1, stored)))
    features = {} if wanted.verbatim else datasets.Features.from_arrow_schema(file.schema_arrow)
    batches = file.iter_batches(batch_rows, [group], use_threads=False)
    return arrow_rows(str(path), batches, features, wanted, before, step)


def arrow_rows(
    name: str, batches: Iterable[Any], features: Any, wanted: Header, before: int = 0, step: int = 1
) -> LocatedRows:
    """Every `step`th row, although all are held to the size limit. `before` rows precede these batches."""
    encoded = {column: feature for column, feature in (features or {}).items() if _is_encoded(feature, wanted)}
    empty = _empty_cell(wanted)
    done = 0
    for batch in batches:
        is_large = batch.nbytes > MAX_ROW_CHARACTERS
        for index in range(len(batch)) if is_large else ():
            if sum(map(_characters, batch.slice(index, 1).columns)) > MAX_ROW_CHARACTERS:
                raise too_long(f"{name}, row {before + done + index + 1}")
        chosen = range(-done % step, len(batch), step)
        if step == 1 and not is_large:
            rows = batch.to_pylist()
        else:
            rows = (batch.slice(index, 1).to_pylist()[0] for index in chosen)
        for index, row in zip(chosen, rows, strict=True):
            # A null cell counts as an empty one, as in a CSV file. Without it the row could take another layout.
            cells = {column: _decoded(cell, encoded.get(column), wanted) for column, cell in row.items()}
            yield f"{name}, row {before + done + index + 1}", {c: empty if v is None else v for c, v in cells.items()}
        done += len(batch)


def _characters(array: Any) -> int:
    """The length of all the text in an array. Images and other bytes have their own limits."""
    if isinstance(array, pyarrow.ChunkedArray):
        return sum(map(_characters, array.chunks))
    if isinstance(array, pyarrow.ExtensionArray):
        return _characters(array.storage)
    if isinstance(array, pyarrow.DictionaryArray):
        return _characters(array.dictionary_decode())
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_characters, array.flatten()))
    if isinstance(array, pyarrow.MapArray):
        return sum(_characters(entry.values) for entry in array if entry.is_valid)
    if pyarrow.types.is_nested(array.type):
        return _characters(array.flatten())
    if array.type in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view()):
        text = array.cast(pyarrow.large_string())
        return max(len(array), pyarrow.compute.sum(pyarrow.compute.utf8_length(text)).as_py() or 0)
    return len(array)


def _is_encoded(feature: Any, wanted: Header) -> bool:
    """Whether a value of this feature is stored as something else, as a class label is. Images stay bytes."""
    if isinstance(feature, dict):
        return any(_is_encoded(inner, wanted) for inner in feature.values())
    if isinstance(feature, datasets.List | datasets.LargeList):
        return _is_encoded(feature.feature, wanted)
    if wanted.verbatim or wanted.keeps_types:
        return getattr(feature, "decode", False) and not isinstance(feature, datasets.Image)
    return isinstance(feature, datasets.ClassLabel) or (isinstance(feature, datasets.Json) and feature.decode)


def _decoded(value: Any, feature: Any, wanted: Header) -> Any:
    if value is None:
        return None
    if feature is not None and not isinstance(feature, dict | datasets.List | datasets.LargeList):
        if isinstance(feature, datasets.ClassLabel) and not (wanted.verbatim or wanted.keeps_types):
            return feature.names[value] if 0 <= value < feature.num_classes else None  # -1 is "not labelled"
        if _is_encoded(feature, wanted):
            return _decoded(feature.decode_example(value), None, wanted)
        feature = None
    if isinstance(value, dict):
        # Arrow gives every row the keys of all rows, as nulls. In a tool's arguments they would be trained on.
        present = {key: inner for key, inner in value.items() if inner is not None}
        return {key: _decoded(inner, feature and feature.get(key), wanted) for key, inner in present.items()}
    if isinstance(value, list):
        return [_decoded(inner, feature and feature.feature, wanted) for inner in value]
    return value
