"""From what the spec names to the images there."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from zlaunch.data.folders import Listing, list_folder
from zlaunch.data.images.folders import CAPTION_SUFFIXES, METADATA, is_image, read_sidecars
from zlaunch.data.images.found import Found
from zlaunch.data.images.kohya import KOHYA_NAME, Subsets, apply_kohya_name
from zlaunch.data.images.masks import Masks
from zlaunch.data.images.tables import header_of, images_in_table
from zlaunch.data.sources import TRAIN_SPLIT, WHOLE, Opener, file_source, has_card, sources_at
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec import paths
from zlaunch.spec.schema import DataSpec

OTHER_IMAGE_SUFFIXES = (".heic", ".heif", ".jxl", ".psd", ".svg", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw")


class Finder:
    def __init__(self, data: DataSpec, progress: Progress, opener: Opener = WHOLE) -> None:
        self._data, self._progress, self._opener = data, progress, opener
        # Validation or class images may lie inside the training folder.
        others = (data.eval, data.prior and data.prior.path)
        self._left_out = [Path(place) for place in others if isinstance(place, str) and paths.exists(place)]

    def training(self) -> Iterator[Found]:
        for place in self._data.path:
            yield from self._at(place, "data.path", self._data.subset, self._data.split)

    def validation(self, named: str) -> Iterator[Found]:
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
            if above := {path.parent for path in matched if is_image(path)}:
                yield from self._in_files(Listing(matched, []), None, above, key)
            else:
                yield from self._in_dataset(place, key, None, None)
        elif not any(map(is_image, files := list_folder(folder, self._left_out).files)):
            yield from self._in_tables_of(folder, files, key, split)
        else:
            top = self._split_of(folder, split, key)
            yield from self._in_files(list_folder(top, self._left_out), top, {folder} - {top}, key)

    def _in_tables_of(self, folder: Path, files: list[Path], key: str, split: str | None) -> Iterator[Found]:
        if not any(path.suffix.lower() in (".parquet", ".arrow", ".jsonl", ".csv") for path in files):
            has = f"only {some_of(path.name for path in files)}" if files else "no files"
            raise UsageError(f"{folder} has no images (PNG, JPEG, WebP, BMP, TIFF, GIF or AVIF): {has}.", key)
        return self._in_dataset(str(folder), key, None, split)

    def _in_dataset(self, place: str, key: str, subset: str | None, split: str | None) -> Iterator[Found]:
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

    def _counted(self, images: Iterable[Found], total: int) -> Iterator[Found]:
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

    def _in_files(self, listing: Listing, top: Path | None, above: Collection[Path], key: str) -> Iterator[Found]:
        """`top` is None for a pattern's files. The metadata in the folders `above` may also list other images."""
        images = [path for path in listing.files if is_image(path)]
        tables, chosen = _tables(listing.files), set(map(os.path.realpath, images))
        outer = _tables(sorted(path for folder in above for path in folder.iterdir() if path not in tables))
        rows = [*self._rows(tables), *(found for found in self._rows(outer) if _real(found) in chosen)]
        listed = set(map(_real, rows))
        companions = {os.path.realpath(path) for found in rows for path in found.companions} - listed
        loose = [Found(str(path), path) for path in images if os.path.realpath(path) not in listed]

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

    def _rows(self, tables: list[Path]) -> Iterator[Found]:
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


def _real(found: Found) -> str | None:
    return os.path.realpath(found.content) if isinstance(found.content, Path) else None
