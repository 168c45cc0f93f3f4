"""The files of a data folder."""

import os
from collections.abc import Collection
from pathlib import Path

from zlaunch.errors import UsageError
from zlaunch.run_folder import MARKER


def files_under(folder: Path, left_out: Collection[Path]) -> list[Path]:
    """In name order, without hidden files, run folders and the `left_out` folders. A link is followed once."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"{error.filename} can't be read ({error.strerror}). Check the folder.")

    files, seen = [], {path.resolve() for path in left_out} - {folder.resolve()}
    for parent, children, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen or (MARKER in names and Path(parent) != folder):
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not child.startswith(".") and child != "__MACOSX")
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)
