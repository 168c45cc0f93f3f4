"""From what the spec names to the pictures there."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from zlaunch.data.folders import files_under
from zlaunch.data.pictures.folders import KOHYA_NAME, METADATA, Sidecars, apply_kohya_name, is_picture
from zlaunch.data.pictures.found import Found
from zlaunch.data.pictures.tables import pictures_in_table
from zlaunch.data.sources import TRAIN_SPLIT, WHOLE, Opener, file_source, has_card, sources_at
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec import paths
from zlaunch.spec.schema import DataSpec


class Finder:
    def __init__(self, data: DataSpec, progress: Progress, opener: Opener = WHOLE) -> None:
        self._data, self._progress, self._opener = data, progress, opener
        self._sidecars = Sidecars()
        # Held-out or class pictures may lie inside the training folder.
        others = (data.eval, data.prior and data.prior.path)
        self._left_out = [Path(place) for place in others if isinstance(place, str) and paths.exists(place)]

    def training(self) -> Iterator[Found]:
        for place in self._data.path:
            yield from self._at(place, "data.path", self._data.subset, self._data.split)

    def held_out(self, named: str) -> Iterator[Found]:
        if "/" in named or paths.matches(named):
            yield from self._at(named, "data.eval")
        elif named == (self._data.split or TRAIN_SPLIT):
            raise UsageError(f"the split {named} is the one that trains. Hold out another.", "data.eval")
        else:
            for place in self._data.path:
                yield from self._at(place, "data.eval", self._data.subset, named)

    def prior(self, place: str) -> Iterator[Found]:
        return self._at(place, "data.prior.path")

    def _at(self, place: str, key: str, subset: str | None = None, split: str | None = None) -> Iterator[Found]:
        folder = Path(place)
        if paths.is_hub_id(place) or (folder.is_dir() and (subset or has_card(folder))):
            yield from self._in_dataset(place, key, subset, split)
        elif not folder.is_dir():
            matched = paths.matches(place)
            if pictures := [path for path in matched if is_picture(path)]:
                yield from self._in_files(pictures, None, above={path.parent for path in pictures})
            else:
                yield from self._in_dataset(place, key, None, None)
        elif not any(map(is_picture, files_under(folder, self._left_out))):
            yield from self._in_tables_of(folder, key, split)
        else:
            top = self._split_of(folder, split, key)
            yield from self._in_files(files_under(top, self._left_out), top, above={folder} - {top})

    def _in_tables_of(self, folder: Path, key: str, split: str | None) -> Iterator[Found]:
        files = files_under(folder, self._left_out)
        if not any(path.suffix.lower() in (".parquet", ".arrow", ".jsonl", ".csv") for path in files):
            has = f"only {some_of(path.name for path in files)}" if files else "no files"
            raise UsageError(f"{folder} has no pictures (PNG, JPEG, WebP, BMP, TIFF, GIF or AVIF): {has}.", key)
        return self._in_dataset(str(folder), key, None, split)

    def _in_dataset(self, place: str, key: str, subset: str | None, split: str | None) -> Iterator[Found]:
        for source in sources_at(place, subset, split, key, self._opener):
            found = pictures_in_table(source, self._data.columns)
            yield from itertools.islice(itertools.cycle(found), source.sample.total) if source.sample else found

    def _split_of(self, folder: Path, split: str | None, key: str) -> Path:
        """Beside a folder named train, the others are other splits."""
        if not (chosen := folder / (split or TRAIN_SPLIT)).is_dir():
            if split:
                raise UsageError(f"{folder} has no folder {split}. Name one that it has, or give a path.", key)
            return folder
        others = [path for path in folder.iterdir() if (path.is_dir() or is_picture(path)) and path != chosen]
        unused = sorted(path.name for path in others if path.name != self._data.eval and path.name[0] != ".")
        if unused and key == "data.path":
            self._progress.note(f"Only the split {chosen} trains, and not {some_of(unused)} beside it.")
        return chosen

    def _in_files(self, files: list[Path], top: Path | None, above: Iterable[Path]) -> Iterator[Found]:
        """The metadata in the folders `above` may also list other pictures than `files`."""
        tables, chosen = _tables(files), {os.path.realpath(path) for path in files}
        outer = _tables(sorted(path for folder in above for path in folder.iterdir()))
        rows = [*self._rows(tables), *(found for found in self._rows(outer) if _real(found) in chosen)]
        listed = set(map(_real, rows))
        loose = [Found(str(path), path) for path in files if is_picture(path) and os.path.realpath(path) not in listed]
        repeated: dict[str | None, int] = {}
        for found in (*rows, *loose):
            if isinstance(found.content, Path):
                if not found.captions:
                    self._sidecars.caption(found, found.content)
                if top and not rows:  # an imagefolder's 0_cat and 1_dog are classes
                    name = apply_kohya_name(found, found.content, top)
                    repeated[name] = found.repeats
            yield found
        if names := [f"{name} ({count} times)" for name, count in repeated.items() if name]:
            self._progress.note(f"As in kohya, these folders' names repeat their pictures: {some_of(names)}.")
        numbered = {path.parent for path in files if is_picture(path) and KOHYA_NAME.fullmatch(path.parent.name)}
        if not rows and (plain := sorted(str(folder) for folder in numbered if folder.name not in repeated)):
            self._progress.note(
                f"These are read as ordinary folders, and all their pictures train: {some_of(plain, 3)}. "
                "For kohya's repeats, give the folder right above them; class pictures go in data.prior.path."
            )
        used = {*tables, *self._sidecars.used}
        if strays := [str(path) for path in files if not is_picture(path) and path not in used]:
            self._progress.note(f"Passed over, as no picture or caption: {some_of(strays, 3)}.")

    def _rows(self, tables: list[Path]) -> Iterator[Found]:
        for table in tables:
            rows = list(pictures_in_table(file_source(table), self._data.columns))
            if not any(found.captions for found in rows):
                self._progress.note(f"{table} has no captions in a text, caption or prompt column. See data.columns.")
            yield from rows


def _tables(files: list[Path]) -> list[Path]:
    tables = [path for path in files if path.name.lower() in METADATA]
    per_folder = Counter(path.parent for path in tables)
    if twice := [path for path in tables if per_folder[path.parent] > 1]:
        raise UsageError(f"{some_of(map(str, twice))} lie in one folder. Keep one, or give it as data.path.")
    return tables


def _real(found: Found) -> str | None:
    return os.path.realpath(found.content) if isinstance(found.content, Path) else None
