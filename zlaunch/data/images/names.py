"""Finds a file by a name that was typed, or saved on a system that ignores letter case and the form of accents."""

import itertools
import os
import unicodedata
from collections import defaultdict
from functools import lru_cache
from pathlib import Path


def find_file(*paths: Path) -> Path | None:
    """The first of `paths` that is a file, or else one that differs only in letter case or Unicode normalization."""
    candidates = itertools.chain(paths, filter(None, map(_as_stored, paths)))
    return next(filter(os.path.isfile, candidates), None)  # Path.is_file raises on an overlong name


def folded(name: str) -> str:
    return _composed(name).casefold()


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _as_stored(path: Path) -> Path | None:
    existing = next((folder for folder in path.parents if os.path.isdir(folder)), path)  # noqa: PTH112 (as above)
    for part in path.relative_to(existing).parts:
        if not (name := _closest(part, existing)):
            return None
        existing /= name
    return existing


def _closest(wanted: str, folder: Path) -> str | None:
    """None where two names are equally close, since either could be the wrong image."""
    try:
        alike = _listing(folder.absolute(), folder.stat().st_mtime_ns).get(folded(wanted), [])
    except (OSError, ValueError):
        return None
    if wanted in alike:
        return wanted
    same_name = [name for name in alike if _composed(name) == _composed(wanted)]
    same_stem = [name for name in alike if _composed(Path(name).stem) == _composed(Path(wanted).stem)]
    closest = same_name or same_stem or alike
    return closest[0] if len(closest) == 1 else None


@lru_cache(maxsize=256)
def _listing(folder: Path, _modified: int) -> dict[str, list[str]]:
    """By folded name. It is cached, since every row of a table may need it."""
    names = defaultdict(list)
    for path in folder.iterdir():
        names[folded(path.name)].append(path.name)
    return names
