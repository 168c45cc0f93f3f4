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


def columns_at(place: str) -> set[str] | None:
    """The columns of local data. None if it is elsewhere or can't be read, which training will then explain."""
    if "\0" in place or not (files := data_files(place)):
        return None
    try:
        return {name for row in first_rows(files[0], 100) for name in row}
    except UsageError:
        return None
