"""The files of a data folder."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from zlaunch.errors import UsageError
from zlaunch.run_folder import MARKER


class Listing(NamedTuple):
    files: list[Path]
    ignored: list[Path]  # what is hidden, and run folders


def list_folder(folder: Path, left_out: Collection[Path]) -> Listing:
    """In name order, without the `left_out` folders. A link is followed once."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"{error.filename} can't be read ({error.strerror}). Check the folder.")

    files: list[Path] = []
    ignored: list[Path] = []
    seen = {path.resolve() for path in left_out} - {folder.resolve()}
    for parent, children, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        is_run = MARKER in names and here != folder
        if is_run:
            ignored.append(here)
        if is_run or here.resolve() in seen:
            children.clear()
            continue
        seen.add(here.resolve())
        ignored += [here / name for name in (*children, *names) if _is_hidden(name)]
        children[:] = sorted(child for child in children if not _is_hidden(child))
        files += [here / name for name in names if not _is_hidden(name)]
    return Listing(sorted(files), sorted(ignored))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
