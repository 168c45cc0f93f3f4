"""Pictures in folders, captioned by the files beside them, by a metadata table, or by a kohya folder's name."""

import re
from collections.abc import Iterator
from pathlib import Path

from zlaunch.data.pictures.decode import SUFFIXES
from zlaunch.data.pictures.found import MAX_CAPTION_CHARACTERS, Found

METADATA = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.json", "metadata.parquet")
CAPTION_SUFFIXES = (".txt", ".caption")
KOHYA_NAME = re.compile(r"([1-9][0-9]{0,2}|1000)_(.+)")  # 001_intro and 2024_holiday are ordinary names


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


class Sidecars:
    """The caption files beside pictures: a.txt or a.png.txt for a.png, in any letter case."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, Path]] = {}
        self.used: set[Path] = set()

    def caption(self, found: Found, picture: Path) -> None:
        if picture.parent not in self._folders:
            listed = sorted(picture.parent.glob("*"))
            exact = {path.stem + path.suffix.lower(): path for path in listed}
            self._folders[picture.parent] = {path.name.lower(): path for path in listed} | exact
        beside = self._folders[picture.parent]
        names = [stem + suffix for suffix in CAPTION_SUFFIXES for stem in (picture.stem, picture.name)]
        if not (file := next((beside[name] for name in (*names, *map(str.lower, names)) if name in beside), None)):
            return
        self.used.add(file)
        try:
            with file.open(encoding="utf-8-sig") as text:
                found.add_caption(text.read(MAX_CAPTION_CHARACTERS + 1))
        except UnicodeDecodeError:
            found.problem = f"{file.name} is not UTF-8 text; save it with that encoding"
        except OSError as error:
            found.problem = f"{file.name} can't be read ({error.strerror})"


def apply_kohya_name(found: Found, picture: Path, top: Path) -> str | None:
    """`10_sks dog`, as `top` or right under it, repeats its pictures 10 times, and captions those that need it.

    Returns that name.
    """
    for name in _candidates(picture, top):
        if match := KOHYA_NAME.fullmatch(name):
            found.repeats, found.folder_caption = int(match[1]), match[2].strip()
            return name
    return None


def _candidates(picture: Path, top: Path) -> Iterator[str]:
    if picture.is_relative_to(top):
        yield from picture.parent.relative_to(top).parts[:1]
        yield top.resolve().name
