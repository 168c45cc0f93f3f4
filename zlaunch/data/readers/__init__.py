"""Each file format as rows that know their line.

JSON and CSV are parsed here because Arrow's readers can't name a bad row's line, and guess types: they turn the
answer "007" into 7 and "2024-01-01" into a timestamp.
"""

from pathlib import Path

from zlaunch.data.readers.arrow import parquet_rows
from zlaunch.data.readers.excel import excel_rows
from zlaunch.data.readers.files import TextFile, reading
from zlaunch.data.readers.json_rows import json_lines, json_rows
from zlaunch.data.readers.rows import Header, Report, Rows, no_report
from zlaunch.data.readers.tables import table_rows
from zlaunch.data.readers.text import text_rows
from zlaunch.errors import UsageError
from zlaunch.spec.paths import DATA_SUFFIXES, data_suffix

__all__ = ["Header", "Report", "Rows", "no_report", "read_file"]

_BINARY_READERS = {".parquet": parquet_rows, ".xlsx": excel_rows, ".xlsm": excel_rows}
_TEXT_READERS = {
    ".jsonl": json_lines,
    ".ndjson": json_lines,
    ".json": json_rows,
    ".csv": table_rows,
    ".tsv": table_rows,
    ".txt": text_rows,
}


def read_file(path: Path, wanted: Header, report: Report = no_report) -> Rows:
    if not (suffix := data_suffix(path)):
        raise UsageError(
            f"{path}: the name must end in one of {', '.join(DATA_SUFFIXES)}, which tells its format. "
            "Unpack an archive first, and save another kind of spreadsheet as .xlsx."
        )
    with reading(path):
        if suffix in _BINARY_READERS:
            yield from _BINARY_READERS[suffix](path, wanted, report)
        else:
            yield from _TEXT_READERS[suffix](TextFile(path, report), wanted)
