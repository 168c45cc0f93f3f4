"""From what the spec names to the images there."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from zlaunch.data.cells import folded
from zlaunch.data.images.catalog import FoundImage
from zlaunch.data.images.decode import SUFFIXES
from zlaunch.data.images.folders import (
    CAPTION_SUFFIXES,
    KOHYA_NAME,
    METADATA,
    Masks,
    Subsets,
    apply_kohya_name,
    find_file,
    is_image,
    read_sidecars,
)
from zlaunch.data.readers import Header
from zlaunch.data.sources import (
    TRAIN_SPLIT,
    WHOLE,
    Listing,
    Opener,
    RowSource,
    file_source,
    has_card,
    list_folder,
    sources_at,
)
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec import paths
from zlaunch.spec.schema import DataSpec

# MERGED data.images.tables: Images that rows name or hold: an imagefolder's metadata, Parquet files and hub datasets.

IMAGE_COLUMNS = ("image", "file_name")
CAPTION_COLUMNS = ("text", "caption", "prompt")
_ADVICE = "Name them file_name and text, or map yours with data.columns, as in {photo: image, title: text}."


def header_of(renaming: Mapping[str, str]) -> Header:
    return Header(lambda names: _first(_image_columns(renaming), map(folded, names)) is not None, _ADVICE)


def _image_columns(renaming: Mapping[str, str]) -> Iterable[str]:
    return [folded(theirs) for theirs, ours in renaming.items() if ours == "image"] or IMAGE_COLUMNS


def images_in_table(source: RowSource, renaming: Mapping[str, str]) -> Iterator[FoundImage]:
    mapped = {folded(theirs): ours for theirs, ours in renaming.items()}
    image_columns = _image_columns(renaming)
    caption_columns = [name for name, ours in mapped.items() if ours != "image"] or CAPTION_COLUMNS
    folder = Path(source.name).parent if Path(source.name).is_file() else None

    for where, row in source.rows(header_of(renaming)):
        cells = {folded(name): value for name, value in row.items()} if isinstance(row, dict) else {}
        if absent := mapped.keys() - cells.keys():
            raise UsageError(f"{where} has no column {min(absent)}. Check its name.", "data.columns")
        if not (column := _first(image_columns, cells)):
            raise UsageError(f"{where}: none of its columns ({some_of(cells, 10)}) is an image's. {_ADVICE}")
        found = _image(where, cells[column], folder)
        others = [cell for name, cell in cells.items() if name != column and isinstance(cell, str)]
        if folder:
            found.companions = [_file(folder, cell) for cell in others if cell.strip().lower().endswith(SUFFIXES)]
        captions = cells.get(_first(caption_columns, cells) or "")
        for caption in captions if isinstance(captions, list) else [captions]:
            if isinstance(caption, str):
                found.add_caption(caption)
            elif caption is not None:
                found.problem = f"its caption is {str(caption)[:40]}, which is not text"
        yield found


def _image(where: str, cell: Any, folder: Path | None) -> FoundImage:
    if isinstance(cell, dict):  # how `datasets` stores an image
        cell = cell.get("bytes") or cell.get("path")
    elif folder is None and isinstance(cell, str):
        return FoundImage(where, b"", problem="it holds the name of an image, not the image")
    if isinstance(cell, bytes):
        return FoundImage(where, cell)
    if not isinstance(cell, str) or not cell.strip():
        return FoundImage(where, b"", problem="it has no image")
    if "://" in cell:
        return FoundImage(where, b"", problem="it names a URL; download the image")
    return FoundImage(f"{where} ({cell[:200]})", _file(folder or Path(), cell))


def _file(folder: Path, cell: str) -> Path:
    path = folder / cell.strip().replace("\\", "/")
    return find_file(path) or path


def _first(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    present = set(names)
    return next((name for name in wanted if name in present), None)


OTHER_IMAGE_SUFFIXES = (".heic", ".heif", ".jxl", ".psd", ".svg", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw")


class Finder:
    def __init__(self, data: DataSpec, progress: Progress, opener: Opener = WHOLE) -> None:
        self._data, self._progress, self._opener = data, progress, opener
        # Validation or class images may lie inside the training folder.
        others = (data.eval, data.prior and data.prior.path)
        self._left_out = [Path(place) for place in others if isinstance(place, str) and paths.exists(place)]

    def training(self) -> Iterator[FoundImage]:
        for place in self._data.path:
            yield from self._at(place, "data.path", self._data.subset, self._data.split)

    def validation(self, named: str) -> Iterator[FoundImage]:
        if "/" in named or paths.matches(named):
            yield from self._at(named, "data.eval")
        elif named == (self._data.split or TRAIN_SPLIT):
            raise UsageError(f"the split {named} is the one that trains. Hold out another.", "data.eval")
        else:
            for place in self._data.path:
                yield from self._at(place, "data.eval", self._data.subset, named)

    def prior(self, place: str) -> Iterator[FoundImage]:
        return self._at(place, "data.prior.path")

    def _at(self, place: str, key: str, subset: str | None = None, split: str | None = None) -> Iterator[FoundImage]:
        folder = Path(place)
        if paths.is_hub_id(place) or (folder.is_dir() and (subset or has_card(folder))):
            yield from self._in_dataset(place, key, subset, split)
        elif not folder.is_dir():
            matched = paths.matches(place)
            if above := {path.parent for path in matched if is_image(path)}:
                yield from self._in_files(Listing(matched, []), None, above, key)
            else:
                yield from self._in_dataset(place, key, None, None)
        elif not any(map(is_image, files := list_folder(folder, self._left_out).files)):
            yield from self._in_tables_of(folder, files, key, split)
        else:
            top = self._split_of(folder, split, key)
            yield from self._in_files(list_folder(top, self._left_out), top, {folder} - {top}, key)

    def _in_tables_of(self, folder: Path, files: list[Path], key: str, split: str | None) -> Iterator[FoundImage]:
        if not any(path.suffix.lower() in (".parquet", ".arrow", ".jsonl", ".csv") for path in files):
            has = f"only {some_of(path.name for path in files)}" if files else "no files"
            raise UsageError(f"{folder} has no images (PNG, JPEG, WebP, BMP, TIFF, GIF or AVIF): {has}.", key)
        return self._in_dataset(str(folder), key, None, split)

    def _in_dataset(self, place: str, key: str, subset: str | None, split: str | None) -> Iterator[FoundImage]:
        columns, sources = self._data.columns, sources_at(place, subset, split, key, self._opener)
        # Rows may hold their images, so they are read twice and not kept. That costs little beside decoding.
        counts = [one.sample.total if one.sample else sum(1 for _ in one.rows(header_of(columns))) for one in sources]
        tables = (
            itertools.islice(itertools.cycle(images_in_table(source, columns)), count)
            if source.sample
            else images_in_table(source, columns)
            for source, count in zip(sources, counts, strict=True)
        )
        return self._counted(itertools.chain.from_iterable(tables), sum(counts))

    def _counted(self, images: Iterable[FoundImage], total: int) -> Iterator[FoundImage]:
        """They are taken as fast as they are checked."""
        for done, found in enumerate(images, 1):
            yield found
            self._progress.advance(done, total, "images")

    def _split_of(self, folder: Path, split: str | None, key: str) -> Path:
        """Beside a folder named train, the others are other splits."""
        if not (chosen := folder / (split or TRAIN_SPLIT)).is_dir():
            if split:
                raise UsageError(f"{folder} has no folder {split}. Name one that it has, or give a path.", key)
            return folder
        others = [path for path in folder.iterdir() if path != chosen and path.name.lower() not in METADATA]
        unused = sorted(path.name for path in others if path.name != self._data.eval)
        if unused and key == "data.path":
            self._progress.note(f"Only the split {chosen} trains, and not {some_of(unused)} beside it.")
        return chosen

    def _in_files(self, listing: Listing, top: Path | None, above: Collection[Path], key: str) -> Iterator[FoundImage]:
        """`top` is None for a pattern's files. The metadata in the folders `above` may also list other images."""
        images = [path for path in listing.files if is_image(path)]
        tables, chosen = _tables(listing.files), set(map(os.path.realpath, images))
        outer = _tables(sorted(path for folder in above for path in folder.iterdir() if path not in tables))
        rows = [*self._rows(tables), *(found for found in self._rows(outer) if _real(found) in chosen)]
        listed = set(map(_real, rows))
        companions = {os.path.realpath(path) for found in rows for path in found.companions} - listed
        loose = [FoundImage(str(path), path) for path in images if os.path.realpath(path) not in listed]

        root = top or Path(os.path.commonpath(above))
        subsets, masks = Subsets(root, listing.files), Masks(images, root)
        read = {*images, *tables, *subsets.files}
        skipped: dict[str, list[Path]] = defaultdict(list)
        repeated: dict[str | None, int] = {}
        for found in self._counted((*rows, *loose), len(rows) + len(loose)):
            if isinstance(path := found.content, Path):
                if not found.captions:
                    read.update(read_sidecars(found, path, subsets.caption_suffixes(path)))
                if _real(found) in companions or masks.includes(path, bool(found.captions or found.problem)):
                    skipped["masks or control images, which are not applied"].append(path)
                    continue
                if key != "data.prior.path" and subsets.is_class_image(path):
                    skipped["class images, which train only if data.prior.path names their folder"].append(path)
                    continue
                if top and not rows:  # an imagefolder's 0_cat and 1_dog are classes
                    name = apply_kohya_name(found, path, top)
                    repeated[name] = found.repeats
            yield found

        if not rows:
            self._note_repeats(repeated, set(images).difference(*skipped.values()))
        for file in subsets.files:
            self._progress.note(
                f"Of {file}, only is_reg and caption_extension are read. Its num_repeats, resolution, class_tokens, "
                "shuffle_caption and other settings have no effect."
            )
        for path in listing.files:
            if path not in read:
                skipped[_why_unread(path)].append(path)
        skipped["hidden, or run folders"] = listing.ignored
        for reason, files in skipped.items():
            if files:
                self._progress.note(f"Skipped {len(files):,} as {reason}: {_examples(files)}.")

    def _note_repeats(self, repeated: dict[str | None, int], trained: set[Path]) -> None:
        if names := [f"{name} ({count} times)" for name, count in repeated.items() if name]:
            self._progress.note(f"As in kohya, these folders' names repeat their images: {some_of(names)}.")
        numbered = {path.parent for path in trained if KOHYA_NAME.fullmatch(path.parent.name)}
        if plain := sorted(str(folder) for folder in numbered if folder.name not in repeated):
            self._progress.note(
                f"These are read as ordinary folders, and all their images train: {some_of(plain, 3)}. "
                "For kohya's repeats, give the folder right above them; class images go in data.prior.path."
            )

    def _rows(self, tables: list[Path]) -> Iterator[FoundImage]:
        for table in tables:
            rows = list(images_in_table(file_source(table), self._data.columns))
            if not any(found.captions for found in rows):
                self._progress.note(f"{table} has no captions in a text, caption or prompt column. See data.columns.")
            yield from rows


def _tables(files: list[Path]) -> list[Path]:
    tables = [path for path in files if path.name.lower() in METADATA]
    per_folder = Counter(path.parent for path in tables)
    if twice := [path for path in tables if per_folder[path.parent] > 1]:
        raise UsageError(f"{some_of(map(str, twice))} lie in one folder. Keep one, or give it as data.path.")
    return tables


def _why_unread(file: Path) -> str:
    if (suffix := file.suffix.lower()) in OTHER_IMAGE_SUFFIXES:
        return f"{suffix[1:].upper()} images, which must first be converted to JPEG or PNG"
    return "captions that no image uses" if suffix in CAPTION_SUFFIXES else "neither images nor captions"


def _examples(files: list[Path]) -> str:
    """At least one of each kind, so that a thousand cached latents don't hide a video."""
    of_each_kind = {file.suffix.lower(): file for file in reversed(files)}.values()
    ordered = dict.fromkeys([*sorted(of_each_kind), *files])
    return some_of(map(str, ordered), max(3, min(len(of_each_kind), 20)))


def _real(found: FoundImage) -> str | None:
    return os.path.realpath(found.content) if isinstance(found.content, Path) else None
