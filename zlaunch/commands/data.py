"""`zlaunch data`: every sequence as it will be trained, with no weights and `output` untouched."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from zlaunch.commands.failures import locating_keys
from zlaunch.commands.imports import uncollected
from zlaunch.commands.quiet import quietly
from zlaunch.errors import UsageError
from zlaunch.libraries import check_versions
from zlaunch.spec import SpecFile

STDERR = 2


def data(spec_path: Path, overrides: Sequence[str] = (), rows: str | None = None, as_json: bool = False) -> None:
    spec_file = SpecFile(spec_path, overrides)
    if spec_file.spec.task not in ("sft", "dpo"):
        raise UsageError(f"`zlaunch data` shows the sequences of `sft` and `dpo`. For {spec_path}, use `zlaunch plan`.")
    ranges = None if rows is None else [_range(part, rows) for part in rows.split(",")]
    check_versions()
    with os.fdopen(os.dup(STDERR), "w", errors="backslashreplace") as notes, quietly() as out, uncollected():
        from zlaunch.commands.data_job import show_data  # imports torch, which nothing above needs

        with locating_keys(spec_file):
            show_data(spec_file, ranges, as_json, out, notes)


def _range(part: str, rows: str) -> range:
    found = re.fullmatch(r"\s*([1-9][0-9]{0,11})(?:\s*-\s*([1-9][0-9]{0,11}))?\s*", part)
    if not found or not (numbers := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise UsageError(f"--rows {rows[:100]}: give row numbers from 1, as in 3,17 or 20-29.")
    return numbers
