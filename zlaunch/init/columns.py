"""Looks at the first rows of a data file, to tell its columns."""

from itertools import islice
from pathlib import Path
from typing import Any

from zlaunch.errors import UsageError
from zlaunch.spec import paths


def first_rows(file: Path, count: int) -> list[dict[str, Any]]:
    """Rows as training reads them. A table's header is a known one, or else its first line of several cells."""
    # The readers import `datasets`, which takes a second.
    from zlaunch.data.readers import read_file
    from zlaunch.data.readers.files import Header
    from zlaunch.data.text.layouts import PREFERENCE_ROWS, Columns
    from zlaunch.data.text.prompts import PROMPT_ROWS

    def read(header: Header) -> list[dict[str, Any]]:
        return [row for _, row in islice(read_file(file, header), count) if isinstance(row, dict)]

    known = (Columns({}), Columns({}, PREFERENCE_ROWS))
    advice = "Put the names of the columns in its first line."
    try:
        return read(Header(lambda names: any(columns.is_header(names) for columns in known), advice))
    except UsageError:
        names_a_prompt = Columns({}, PROMPT_ROWS).is_header
        return read(
            Header(lambda names: sum(bool(name.strip()) for name in names) > 1 or names_a_prompt(names), advice)
        )


def data_files(place: str) -> list[Path]:
    """The data files of a file, a pattern or a folder, with those of the training split first."""
    found = [file for path in paths.matches(place) for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    files = [file for file in found if paths.data_suffix(file) and file.is_file() and not file.name.startswith(".")]
    return sorted(files, key=lambda file: ("train" not in file.name.lower(), paths.data_suffix(file) == ".txt"))


def first_rows_at(place: str) -> list[dict[str, Any]]:
    """Some rows of local data. It has none if it is elsewhere or can't be read, which training will then explain."""
    if "\0" in place or not (files := data_files(place)):
        return []
    try:
        return first_rows(files[0], 100)
    except UsageError:
        return []


def columns_at(place: str) -> set[str] | None:
    return {name for row in first_rows_at(place) for name in row} or None


def marks_bad_answers(rows: list[dict[str, Any]]) -> bool:
    """Whether these are rows for KTO: answers whose labels are all true or false, and not all true."""
    if not rows:
        return False
    from zlaunch.data.readers.files import folded
    from zlaunch.data.text.layouts import LABELS, suited_task
    from zlaunch.data.text.rows import label_of

    labels = {label_of(cell) for row in rows for name, cell in row.items() if folded(name) in LABELS}
    return suited_task(rows[0]) == "kto" and labels in ({False}, {True, False})
