"""Reads a data file of any format, as rows that know their line.

JSON and CSV are parsed here because Arrow's readers can't name a bad row's line, and guess types: they turn the
answer "007" into 7 and "2024-01-01" into a timestamp.
"""

import json
import re
from pathlib import Path

from zlaunch.data.readers.files import BOM, Header, LocatedRows, OnProgress, TextFile, no_report, reading
from zlaunch.data.readers.json_rows import json_lines, json_rows
from zlaunch.data.readers.tables import HEADER_SEARCH_LINES, excel_rows, filled, find_layout, parquet_rows, table_rows
from zlaunch.errors import UsageError
from zlaunch.spec.paths import DATA_SUFFIXES, data_suffix

PIECE_CHARACTERS = 250_000  # A longer document is read in pieces.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_COLUMN_NAME = re.compile(r"[^\W\d][\w-]*( [\w-]+){0,2}")


def read_file(path: Path, wanted: Header, report: OnProgress = no_report) -> LocatedRows:
    if not (suffix := data_suffix(path)):
        raise UsageError(
            f"{path}: the name must end in one of {', '.join(DATA_SUFFIXES)}, which tells its format. "
            "Unpack an archive first, and save another kind of spreadsheet as .xlsx."
        )
    with reading(path):
        match suffix:
            case ".parquet":
                yield from parquet_rows(path, wanted, report)
            case ".xlsx" | ".xlsm":
                yield from excel_rows(path, wanted, report)
            case ".jsonl" | ".ndjson":
                yield from json_lines(TextFile(path, report), wanted)
            case ".json":
                yield from json_rows(TextFile(path, report), wanted)
            case ".csv" | ".tsv":
                yield from table_rows(TextFile(path, report), wanted)
            case _:
                yield from _txt_rows(TextFile(path, report), wanted)


def _txt_rows(file: TextFile, wanted: Header) -> LocatedRows:
    """The rows of a .txt file, which is running text unless it holds JSON or a table."""
    if wanted.verbatim:
        lines = enumerate(file.lines(), 1)
        return ((f"{file.path}:{number}", {"text": line.rstrip("\n")}) for number, line in lines if line.strip())
    start = file.start()
    if _is_json(start):
        return json_rows(file, wanted)
    return table_rows(file, wanted) if _is_table(start, wanted) else _pieces(file)


def _is_json(start: str) -> bool:
    """Whether a file that begins so is JSON. An article that only opens with some JSON is not."""
    if not _JSON_START.match(start):
        return False
    start = start.lstrip()
    try:
        _, end = json.JSONDecoder().raw_decode(start)
    except (ValueError, RecursionError):
        return True  # It is long or damaged, which its reader tells apart.
    return start[end:].lstrip()[:1] in ("", "{", "[", ",", BOM)


def _is_table(start: str, wanted: Header) -> bool:
    lines = start.split("\n")[:HEADER_SEARCH_LINES]
    if layout := find_layout(lines, "\t,;|", wanted):
        # In prose, words such as "text", "input" and "answer" may well stand between commas, or alone as a heading.
        names = filled(layout.names)
        if layout.dialect["delimiter"] == "\t":
            if layout.line == 1 or len(names) > 1:
                return True
        elif layout.line == 1 and " " not in lines[0].strip() and not lines[0].startswith("|"):
            return True
    # A table whose columns are unknown is refused by its reader, and does not train as text.
    names, *rows = [line.split("\t") for line in lines if line.strip()] or [[]]
    is_named = len(names) > 1 and all(_COLUMN_NAME.fullmatch(name.strip()) for name in names)
    return is_named and bool(rows) and all(len(cells) == len(names) for cells in rows[:2])


def _pieces(file: TextFile) -> LocatedRows:
    """A document as one row, or a long one as several, of which all but the last say that it continues."""
    text = ""
    line = 1
    for chunk in file.chunks():
        text += chunk
        # The rest is long enough that the last piece is no scrap.
        while len(text) > PIECE_CHARACTERS * 3 // 2:
            cut = _last_break(text, PIECE_CHARACTERS // 2, PIECE_CHARACTERS)
            yield f"{file.path}:{line}", {"text": text[:cut], "continues": True}
            line += text.count("\n", 0, cut)
            text = text[cut:]
    if text.strip():
        yield f"{file.path}:{line}", {"text": text, "continues": False}


def _last_break(text: str, start: int, end: int) -> int:
    for ending in ("\n\n", "\n", "。"):
        if (found := text.rfind(ending, start, end)) >= 0:
            return found + len(ending)
    space = text.rfind(" ", start, end)  # Tokenizers join a space to the word after it.
    return space if space >= 0 else end
