"""From what the spec names to the pictures there."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from zlaunch.data.pictures.folders import METADATA, Sidecars, apply_kohya_name, files_under, is_picture
from zlaunch.data.pictures.found import Found
from zlaunch.data.pictures.tables import pictures_in_table
from zlaunch.data.sources import TRAIN_SPLIT, file_source, has_card, sources_at
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec import paths
from zlaunch.spec.schema import DataSpec


class Finder:
    def __init__(self, data: DataSpec, progress: Progress) -> None:
        self._data, self._progress = data, progress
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
            pictures = [path for path in matched if is_picture(path)]
            yield from self._in_files(pictures, None) if pictures else self._in_dataset(place, key, None, None)
        elif not any(map(is_picture, files_under(folder, self._left_out))):
            yield from self._in_tables_of(folder, key, split)
        else:
            top = self._split_of(folder, split, key)
            yield from self._in_files(files_under(top, self._left_out), top)

    def _in_tables_of(self, folder: Path, key: str, split: str | None) -> Iterator[Found]:
        files = files_under(folder, self._left_out)
        if not any(path.suffix.lower() in (".parquet", ".arrow", ".jsonl", ".csv") for path in files):
            has = f"only {some_of(path.name for path in files)}" if files else "no files"
            raise UsageError(f"{folder} has no pictures (PNG, JPEG, WebP, BMP, TIFF, GIF or AVIF): {has}.", key)
        return self._in_dataset(str(folder), key, None, split)

    def _in_dataset(self, place: str, key: str, subset: str | None, split: str | None) -> Iterator[Found]:
        for source in sources_at(place, subset, split, key):
            yield from pictures_in_table(source, self._data.columns)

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

    def _in_files(self, files: list[Path], top: Path | None) -> Iterator[Found]:
        tables = [path for path in files if path.name.lower() in METADATA]
        per_folder = Counter(path.parent for path in tables)
        if twice := [path for path in tables if per_folder[path.parent] > 1]:
            raise UsageError(f"{some_of(map(str, twice))} lie in one folder. Keep one, or give it as data.path.")
        rows = [found for table in tables for found in pictures_in_table(file_source(table), self._data.columns)]
        listed = {os.path.realpath(found.content) for found in rows if isinstance(found.content, Path)}
        loose = [Found(str(path), path) for path in files if is_picture(path) and os.path.realpath(path) not in listed]
        for found in (*rows, *loose):
            if isinstance(found.content, Path):
                if not found.captions:
                    self._sidecars.caption(found, found.content)
                if top and not tables:  # an imagefolder's 0_cat and 1_dog are classes
                    apply_kohya_name(found, found.content, top)
            yield found
        used = {*tables, *self._sidecars.used}
        if strays := [str(path) for path in files if not is_picture(path) and path not in used]:
            self._progress.note(f"Passed over, as no picture or caption: {some_of(strays, 3)}.")
