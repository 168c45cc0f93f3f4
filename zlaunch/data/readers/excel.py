"""Excel workbooks, with each cell as the text that Excel shows."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from zlaunch.data.readers.rows import MAX_ROW_CHARACTERS, Header, Report, Rows, too_long
from zlaunch.data.readers.tables import (
    HEADER_SEARCH_LINES,
    Records,
    check_header,
    is_header,
    named_rows,
    no_header,
    trimmed,
)
from zlaunch.errors import UsageError, in_one_line

MAX_UNPACKED_BYTES = 300_000_000  # All of a workbook's text is in memory while it is read.
_FIXED_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")  # such as 000, 0.00 or 0%


def excel_rows(path: Path, wanted: Header, report: Report) -> Rows:
    """The rows of every visible sheet that has the wanted columns."""
    with _opened(path) as workbook:
        sheets = workbook.worksheets
        has_table = False
        for index, sheet in enumerate(sheets):
            expected_rows = sheet.max_row or float("inf")
            records = iter(_records(path, sheet))
            if sheet.sheet_state == "visible" and (names := _header(records, wanted)):
                has_table = True
                for count, (where, row) in enumerate(named_rows(records, names), 1):
                    if count % 100 == 0:
                        report((index + min(1, count / expected_rows)) / len(sheets))
                    yield where, dict.fromkeys(names, "") | row
        if not has_table:
            first = next((cells for sheet in sheets for _, cells in _records(path, sheet) if cells), [])
            raise no_header(str(path), ", ".join(first), wanted)


def skipped_sheets(path: Path, wanted: Header) -> list[str]:
    """Those that hold something, and give no rows."""
    with _opened(path) as workbook:
        return [
            sheet.title
            for sheet in workbook.worksheets
            if sheet.sheet_state != "visible" or not _header(iter(_records(path, sheet)), wanted)
            if any(cells for _, cells in _records(path, sheet))
        ]


def has_sheets(path: Path) -> bool:
    """False only for a sound archive that holds none. A damaged one is for the reader to refuse."""
    if not zipfile.is_zipfile(path):
        return True
    with zipfile.ZipFile(path) as archive:
        return any("worksheets/" in name for name in archive.namelist())


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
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


def _records(path: Path, sheet: Any) -> Records:
    sheet.reset_dimensions()  # Some programs state too few rows, and the rest would be left out.
    for number, row in enumerate(sheet.iter_rows(), 1):
        where = f"{path}, sheet {sheet.title}, row {number}"
        cells = [_shown(cell) for cell in row]
        if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
            raise too_long(where)
        yield where, trimmed(cells)


def _header(records: Iterator[tuple[str, list[str]]], wanted: Header) -> list[str] | None:
    above: list[list[str]] = []
    for where, cells in itertools.islice(records, HEADER_SEARCH_LINES):
        if is_header(cells, above, wanted):
            check_header(where, cells)
            return cells
        above.append(cells)
    return None


def _shown(cell: Any) -> str:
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
