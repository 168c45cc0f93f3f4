"""Finds a spec's images and captions: in folders, kohya's layouts, metadata files, Parquet files and hub datasets."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from zlaunch.cache import digest_of
from zlaunch.data.images import kohya
from zlaunch.data.images.catalog import CAPTION_SUFFIXES, FoundImage, find_file, normalized_name
from zlaunch.data.images.clips import CLIP_SUFFIXES, can_train
from zlaunch.data.images.controls import CONTROL, ControlFinder
from zlaunch.data.images.decode import HEIC_ADVICE, HEIC_SUFFIXES, SUFFIXES
from zlaunch.data.images.masks import MaskFinder, MaskNames, for_class_images, mask_label_of
from zlaunch.data.images.options import squares
from zlaunch.data.images.partners import folders_between
from zlaunch.data.images.skipped import Skipped
from zlaunch.data.images.subsets import ConfigImages
from zlaunch.data.mixture import Mixture, Part, open_mixture
from zlaunch.data.readers import Header
from zlaunch.data.readers.files import LocatedRows, OnProgress, folded
from zlaunch.data.sources import Listing, Opener, RowSource, file_source, is_repository, list_folder, sources_at
from zlaunch.errors import UsageError, about, some_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec, paths
from zlaunch.spec.entries import TRAIN_SPLIT, partner_folders, slices_of, validation_entries
from zlaunch.spec.schema import DatasetSpec

PRIOR = "data.prior.path"
IMAGE_COLUMNS = ("image", "file_name")
VIDEO_COLUMNS = ("video", "video_path", "file_name", "image", "image_path")
FILE_ROLES = ("video", "image")  # in data.columns
CAPTION_COLUMNS = ("text", "caption", "prompt")
_ADVICE = "Name them file_name and text, or map yours with data.columns, as in {photo: image, title: text}."
METADATA = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.json", "metadata.parquet")

KOHYA_NAME = re.compile(r"([1-9][0-9]{0,2}|1000)_(.+)")  # 001_intro and 2024_holiday are ordinary names.
_CLASS_FOLDER = re.compile(r"reg(ulari[sz]ation)?([-_ ]?(images|imgs?|data))?|class[-_ ]?(images|imgs?)")


class Finder:
    """Lists the training, validation and class images, and notes every file that it skips."""

    def __init__(self, spec: Spec, progress: Progress, opener: Opener, reads_clips: bool) -> None:
        self._spec = spec
        self._reads_clips = reads_clips
        self._data = data = spec.data
        self._masks = MaskFinder()
        self.controls = ControlFinder(opener)
        self._configs: dict[tuple[str, str], tuple[DatasetSpec, ConfigImages]] = {}
        self._progress = progress
        self._opener = opener
        validation = validation_entries(data, prefers_folder=True)
        self._validation_splits = {one.split for entry in validation if entry.split for one in slices_of(entry.split)}
        # Validation or class images may lie inside the training folder.
        self._others = [entry.path for entry in validation if not entry.split]
        self._others += [data.prior.path] if data.prior and data.prior.path else []
        self._others += partner_folders(data)

    def mixture(self) -> Mixture:
        return open_mixture(self._data, self._opener, self._header_of, self._sources, of_images=True)

    def prior(self, place: str) -> Part:
        masks = for_class_images(self._data.masks)
        entry = DatasetSpec.model_construct(path=place, columns=self._data.columns, masks=masks)
        return Part(entry, self._sources(entry, PRIOR, self._opener))

    def set_aside(self) -> tuple[list[FoundImage], list[FoundImage]]:
        """The validation images and the class images of the kohya configs that `mixture` has read."""
        configs = [pair for (key, _), pair in self._configs.items() if key == "data.path"]
        return (
            [found for entry, config in configs for found in self._paired(config.validation, entry)],
            [_at_resolution(entry, found) for entry, config in configs for found in config.class_images],
        )

    def images(self, parts: Sequence[Part]) -> tuple[Iterator[FoundImage], list[int]]:
        """The parts' images, and how many each has."""
        sources = [(source, part.entry) for part in parts for source in part.sources]
        # Rows may hold their images, so they are read twice and not kept. That costs little beside decoding.
        counts = [
            source.subsample.total if source.subsample else sum(1 for _ in source.rows(self._header_of(entry)))
            for source, entry in sources
        ]
        tables = (self._paired(_images_in_table(source, entry, self._reads_clips), entry) for source, entry in sources)
        images = (
            itertools.islice(itertools.cycle(table), count) if source.subsample else table
            for (source, _), table, count in zip(sources, tables, counts, strict=True)
        )
        remaining = iter(counts)
        of_parts = [sum(itertools.islice(remaining, len(part.sources))) for part in parts]
        return self._counted(itertools.chain.from_iterable(images), sum(counts)), of_parts

    def _header_of(self, entry: DatasetSpec) -> Header:
        return image_header(entry.columns or {}, self._reads_clips)

    def _can_train(self, path: Path) -> bool:
        return can_train(path, self._reads_clips)

    def _paired(self, images: Iterable[FoundImage], entry: DatasetSpec) -> Iterator[FoundImage]:
        """The images under their entry's settings, with their masks and controls."""
        for found in self.controls.attached((_in_entry(entry, listed) for listed in images), entry):
            if not (found.mask or found.has_alpha_mask):
                self._masks.attach(found, entry.masks or False)
            yield found

    def _in_config(self, file: Path, entry: DatasetSpec, key: str) -> list[FoundImage]:
        """The images of kohya's dataset config. Only under `data.path` does it set some aside."""
        known = key, entry.but(split=None).model_dump_json()
        if known not in self._configs:
            with about(key):
                config = ConfigImages(file, self._spec, entry, self._left_out(), self._progress, self._reads_clips)
            self._configs[known] = entry, config
            for note in config.skipped.notes():
                self._progress.note(note)
        _, config = self._configs[known]
        if key == "data.path":
            if not config.train:
                raise UsageError(f"{file} has only class or validation images, and no subset to train on.", key)
            return config.train
        if config.class_images and key != PRIOR:
            self._progress.note(f"The class images of {file} are not validated on.")
        return config.train + config.validation + (config.class_images if key == PRIOR else [])

    def _left_out(self) -> list[Path]:
        return [Path(place) for place in self._others if paths.exists(place)]

    def _sources(self, entry: DatasetSpec, key: str, opener: Opener, _beside: Sequence[str] = ()) -> list[RowSource]:
        """One split of an entry: tables of images, or one source whose rows are the images among some files."""
        local = entry.but(path=opener.local(entry.path, key))
        folder = Path(local.path)
        if is_repository(local):
            return sources_at(entry, key, opener)
        if kohya.is_config(folder):
            return [_listed(local.path, self._in_config(folder, entry, key))]
        if not folder.is_dir():
            matched = paths.matches(local.path)
            if not (above := {path.parent for path in matched if self._can_train(path)}):
                return sources_at(entry, key, opener)
            if paths.is_url(entry.path):
                raise UsageError(
                    f"{entry.path} names images without their captions. Give the URL of their folder.", key
                )
            return [_listed(local.path, list(self._in_files(Listing(matched, []), None, above, key, entry)))]
        left_out = self._left_out()
        url = f"{entry.path.rstrip('/')}/"  # The copy of a URL holds those under it too.
        left_out += [folder / place.removeprefix(url) for place in self._others if place.startswith(url)]
        files = list_folder(folder, left_out).files
        if any(map(self._can_train, files)):
            top = self._split_of(folder, entry.split, key)
            images = self._in_files(list_folder(top, left_out), top, {folder} - {top}, key, entry)
            return [_listed(str(top), list(images))]
        if not any(path.suffix.lower() in (".parquet", ".arrow", ".jsonl", ".csv") for path in files):
            has = f"only {some_of(path.name for path in files)}" if files else "no files"
            if any(path.suffix.lower() in HEIC_SUFFIXES for path in files):
                raise UsageError(f"{entry.path} has only HEIC images, {HEIC_ADVICE}.", key)
            kinds = "images (PNG, JPEG, WebP, BMP, TIFF, GIF or AVIF)"
            if self._reads_clips:
                kinds = f"clips (MP4, MOV, WebM, MKV or AVI) or {kinds}"
            elif any(path.suffix.lower() in CLIP_SUFFIXES for path in files):
                has += ". Clips need a video model as model.path"
            raise UsageError(f"{entry.path} has no {kinds}: {has}.", key)
        return sources_at(entry, key, opener)

    def _counted(self, images: Iterable[FoundImage], total: int) -> Iterator[FoundImage]:
        """Passes the images on, and reports progress. They are taken as fast as they are checked."""
        for done, found in enumerate(images, 1):
            yield found
            self._progress.advance(done, total, "files" if self._reads_clips else "images")

    def _split_of(self, folder: Path, split: str | None, key: str) -> Path:
        """The folder of a split. Beside a folder named train, the others are other splits."""
        chosen = folder / (split or TRAIN_SPLIT)
        if not chosen.is_dir():
            if split not in (None, TRAIN_SPLIT):
                raise UsageError(f"{folder} has no folder {split}. Name one that it has, or give a path.", key)
            return folder
        read = {os.path.realpath(place) for place in (str(chosen), *partner_folders(self._data))}
        others = [one for one in folder.iterdir() if os.path.realpath(one) not in read]
        others = [path for path in others if path.name.lower() not in METADATA]
        unused = sorted(path.name for path in others if path.name not in self._validation_splits)
        if unused and key == "data.path":
            self._progress.note(f"Only the split {chosen} trains, and not {some_of(unused)} beside it.")
        return chosen

    def _in_files(
        self, listing: Listing, top: Path | None, above: Collection[Path], key: str, entry: DatasetSpec
    ) -> Iterator[FoundImage]:
        """The listing's images. `top` is None for a pattern. Metadata in the folders `above` may list them too."""
        partners = partner_folders(self._data)  # A pattern may reach into them.
        files = [path for path in listing.files if not any(paths.is_within(str(path), one) for one in partners)]
        images = [path for path in files if self._can_train(path)]
        tables = _metadata_files(listing.files)
        chosen = set(map(os.path.realpath, images))
        outer = _metadata_files(sorted(path for folder in above for path in folder.iterdir() if path not in tables))
        rows = list(self._rows(tables, entry))
        rows += (found for found in self._rows(outer, entry) if _real_path(found) in chosen)
        listed = set(map(_real_path, rows))
        companions = {os.path.realpath(path) for found in rows for path in found.companions} - listed
        loose = [FoundImage(str(path), path) for path in images if os.path.realpath(path) not in listed]

        root = top or Path(os.path.commonpath(above))
        subsets = _KohyaSubsets(root, listing.files)
        mask_names = MaskNames(images, root)
        skipped = Skipped(self._reads_clips)
        skipped.listed(Listing(files, listing.ignored))
        skipped.read(*tables, *subsets.files, *(file for found in rows for file in found.control_files))
        trained = set()
        repeated: dict[str | None, int] = {}
        for found in (*rows, *loose):
            path = found.content
            if isinstance(path, Path):
                if not found.captions:
                    text, sidecars = found.sidecar_text(path, subsets.caption_suffixes(path))
                    found.add_caption(text)
                    skipped.read(*sidecars)
                if _real_path(found) in companions or mask_names.includes(path, bool(found.captions or found.problem)):
                    skipped.mask(path)
                    continue
                if key != PRIOR and subsets.is_class_image(path):
                    skipped.skip(path, "class images, which train only if data.prior.path names their folder")
                    continue
                if top and not rows:  # An imagefolder's 0_cat and 1_dog are classes.
                    name = _apply_kohya_name(found, path, top)
                    repeated[name] = found.repeats
                trained.add(path)
                skipped.read(path, entry.masks is True and mask_label_of(path))
            yield found

        if not rows:
            self._note_repeats(repeated, trained)
        for file in subsets.files:
            self._progress.note(
                f"Of {file}, only is_reg and caption_extension are read. For its num_repeats, resolution, class_tokens "
                "and other settings, give that file as data.path, in place of its folder."
            )
        for note in skipped.notes():
            self._progress.note(note)

    def _note_repeats(self, repeated: dict[str | None, int], trained: set[Path]) -> None:
        if names := [f"{name} ({count} times)" for name, count in repeated.items() if name]:
            self._progress.note(f"As in kohya, these folders' names repeat their images: {some_of(names)}.")
        numbered = {path.parent for path in trained if KOHYA_NAME.fullmatch(path.parent.name)}
        if plain := sorted(str(folder) for folder in numbered if folder.name not in repeated):
            self._progress.note(
                f"These are read as ordinary folders, and all their images train: {some_of(plain, 3)}. "
                "For kohya's repeats, give the folder right above them; class images go in data.prior.path."
            )

    def _rows(self, tables: list[Path], entry: DatasetSpec) -> Iterator[FoundImage]:
        for table in tables:
            rows = list(_images_in_table(file_source(table), entry, self._reads_clips))
            if not any(found.captions for found in rows):
                self._progress.note(f"{table} has no captions in a text, caption or prompt column. See data.columns.")
            yield from rows


def _at_resolution(entry: DatasetSpec, listed: FoundImage) -> FoundImage:
    options = {"resolutions": squares(entry.resolution)} if entry.resolution else {}
    return replace(listed, options=options | listed.options)


def _in_entry(entry: DatasetSpec, listed: FoundImage) -> FoundImage:
    """A copy of the image under its entry's settings. A kohya subset's resolution and class_tokens come before them."""
    found = _at_resolution(entry, listed)
    prompt = ("their entry's prompt", entry.prompt) if entry.prompt else None
    if entry.captions == "own":
        return replace(found, fallback=found.fallback or prompt)
    if entry.captions == "prompt":
        return replace(found, captions=[], fallback=prompt)
    if words := " ".join(Path(found.name).stem.replace("_", " ").split()):
        return replace(found, captions=[], fallback=("their file's name", words))
    return replace(found, problem="it has no file name to be its caption")


def image_header(renaming: Mapping[str, str], reads_clips: bool) -> Header:
    columns = _image_columns(renaming, reads_clips)
    return Header(lambda names: _first(columns, map(folded, names)) is not None, _ADVICE)


def _listed(name: str, images: list[FoundImage]) -> RowSource:
    """Images as a source of rows, so that they are sliced and capped as rows are."""

    def read(_wanted: Header, _report: OnProgress) -> LocatedRows:
        yield from ((found.where, found) for found in images)

    return RowSource(name, lambda: digest_of([found.where for found in images]), 0, read)


def _images_in_table(source: RowSource, entry: DatasetSpec, reads_clips: bool) -> Iterator[FoundImage]:
    renaming = entry.columns or {}
    mapped = {folded(theirs): ours for theirs, ours in renaming.items()}
    image_columns = _image_columns(renaming, reads_clips)
    suffixes = SUFFIXES + CLIP_SUFFIXES if reads_clips else SUFFIXES
    caption_columns = [name for name, ours in mapped.items() if ours not in FILE_ROLES] or CAPTION_COLUMNS
    folder = Path(source.name).parent if Path(source.name).is_file() else None

    for where, row in source.rows(image_header(renaming, reads_clips)):
        if isinstance(row, FoundImage):
            yield row
            continue
        cells = {folded(name): value for name, value in row.items()} if isinstance(row, dict) else {}
        if absent := mapped.keys() - cells.keys():
            raise UsageError(f"{where} has no column {min(absent)}. Check its name.", "data.columns")
        # A table of clips and stills may have a column for each.
        filled = [name for name, cell in cells.items() if reads_clips and cell not in (None, "")]
        if not (column := _first(image_columns, filled) or _first(image_columns, cells)):
            raise UsageError(f"{where}: none of its columns ({some_of(cells, 10)}) is an image's. {_ADVICE}")
        found = _image_in_cell(where, cells[column], folder)
        spare = {name for name, cell in cells.items() if isinstance(cell, dict) and "bytes" in cell} - {column}
        for other, cell in cells.items():
            if folder and other != column and isinstance(cell, str) and cell.strip().lower().endswith(suffixes):
                found.companions.append(file := _file(folder, cell))
                if file != found.content and paths.exists(str(file)):
                    spare.add(other)
        for place in entry.control or ():
            # `datasets` makes a column of images from one that has such an ending.
            name = _first([folded(place) + ending for ending in ("", "_file_name", "_file_names")], cells)
            if name == column:
                raise UsageError(
                    f"{place} is the column of the images that train. Map theirs with data.columns, as in "
                    "{edited_image: image, edit_prompt: text}.",
                    CONTROL,
                )
            if name:
                found.control_cells[place] = _controls_in_cell(name, cells[name], folder)
                spare.discard(name)
        found.spare_columns = sorted(spare)
        found.companions += found.control_files
        captions = cells.get(_first(caption_columns, cells) or "")
        for caption in captions if isinstance(captions, list) else [captions]:
            if isinstance(caption, str):
                found.add_caption(caption)
            elif caption is not None:
                found.problem = f"its caption is {str(caption)[:40]}, which is not text"
        yield found


def _image_columns(renaming: Mapping[str, str], reads_clips: bool) -> Sequence[str]:
    named = [folded(theirs) for role in FILE_ROLES for theirs, ours in renaming.items() if ours == role]
    return named or (VIDEO_COLUMNS if reads_clips else IMAGE_COLUMNS)


def _image_in_cell(where: str, cell: Any, folder: Path | None) -> FoundImage:
    name = ""
    if isinstance(cell, dict):  # how `datasets` stores an image
        name = str(cell.get("path") or "")
        cell = cell.get("bytes") or cell.get("path")
    elif folder is None and isinstance(cell, str):
        return FoundImage(where, b"", problem="it holds the name of an image, not the image")
    if isinstance(cell, bytes):
        return FoundImage(where, cell, stored_name=name)
    if not isinstance(cell, str) or not cell.strip():
        return FoundImage(where, b"", problem="it has no image")
    if "://" in cell:
        return FoundImage(where, b"", problem="it names a URL; download the image")
    return FoundImage(f"{where} ({cell[:200]})", _file(folder or Path(), cell))


def _controls_in_cell(column: str, cell: Any, folder: Path | None) -> list[FoundImage]:
    """A cell holds a picture, a list of them, or nothing."""
    pictures = cell if isinstance(cell, list) else [cell]
    filled = [one for one in pictures if one is not None and not (isinstance(one, str) and not one.strip())]
    return [_image_in_cell(column, one, folder) for one in filled]


def _file(folder: Path, cell: str) -> Path:
    path = folder / cell.strip().replace("\\", "/")
    return find_file(path) or path


def _first(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    present = set(names)
    return next((name for name in wanted if name in present), None)


def _metadata_files(files: list[Path]) -> list[Path]:
    tables = [path for path in files if path.name.lower() in METADATA]
    per_folder = Counter(path.parent for path in tables)
    if twice := [path for path in tables if per_folder[path.parent] > 1]:
        raise UsageError(f"{some_of(map(str, twice))} lie in one folder. Keep one, or give it as data.path.")
    return tables


def _real_path(found: FoundImage) -> str | None:
    return os.path.realpath(found.content) if isinstance(found.content, Path) else None


def _apply_kohya_name(found: FoundImage, image: Path, top: Path) -> str | None:
    """Applies and returns the name of a folder such as `10_sks dog`, if that is `top` or right under it.

    That one repeats its images 10 times, and captions those that need it.
    """
    if image.is_relative_to(top):
        for name in (*folders_between(top, image)[:1], top.resolve().name):
            if match := KOHYA_NAME.fullmatch(name):
                found.repeats = int(match[1])
                found.folder_caption = match[2].strip()
                return name
    return None


class _Subset(NamedTuple):
    folder: list[str]  # the folded parts of its image_dir
    is_reg: bool
    caption_extension: str


class _KohyaSubsets:
    """The two settings of a dataset.toml in `top` without which the wrong images or captions would train."""

    def __init__(self, top: Path, files: Iterable[Path]) -> None:
        self._top = top
        tomls = [file for file in files if file.suffix.lower() == ".toml" and file.parent == top]
        by_file = {file: _read_subsets(file) for file in tomls}
        self.files = [file for file, subsets in by_file.items() if subsets]
        self._subsets = [subset for subsets in by_file.values() for subset in subsets]

    def is_class_image(self, image: Path) -> bool:
        if subsets := list(self._of(image)):
            return all(subset.is_reg for subset in subsets)
        return any(_CLASS_FOLDER.fullmatch(normalized_name(name)) for name in folders_between(self._top, image))

    def caption_suffixes(self, image: Path) -> tuple[str, ...]:
        named = sorted({subset.caption_extension for subset in self._of(image) if subset.caption_extension})
        return tuple(named) or CAPTION_SUFFIXES

    def _of(self, image: Path) -> Iterator[_Subset]:
        """The image's subsets. Only the ends of paths are compared, since image_dir is often on another machine."""
        if self._subsets:
            folder = list(map(normalized_name, folders_between(self._top, image) or [self._top.resolve().name]))
            for subset in self._subsets:
                length = min(len(folder), len(subset.folder))
                if folder[-length:] == subset.folder[-length:]:
                    yield subset


def _read_subsets(file: Path) -> list[_Subset]:
    """The subsets of kohya's dataset config. Any other TOML file has none."""
    if not kohya.mentions(file, b"datasets.subsets"):
        return []
    here = [file.parent.resolve().name]
    return [
        _Subset(
            folder=[normalized_name(name) for name in PureWindowsPath(str(keys["image_dir"])).parts or here],
            is_reg=bool(keys.get("is_reg")),
            caption_extension=_as_suffix(str(keys.get("caption_extension", ""))),
        )
        for keys in kohya.inherited_keys(file).values()
        if "image_dir" in keys
    ]


def _as_suffix(extension: str) -> str:
    return extension and Path(f"name.{extension.lstrip('.')}").suffix
