"""Opens what the spec names (a file, a pattern, a folder, a URL or a hub dataset) as sources of rows."""

import mimetypes
import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import datasets
import pyarrow
import xxhash
from datasets.data_files import EmptyDatasetError

from zlaunch.cache import cache_folder, digest_of, file_digest, remembered_digest, writing_cache
from zlaunch.compat.huggingface import fingerprint
from zlaunch.data.readers import read_file
from zlaunch.data.readers.files import Header, LocatedRows, OnProgress, TextFile, no_report, reading, refuse_lfs_pointer
from zlaunch.data.readers.tables import BATCH_ROWS, arrow_rows, has_sheets, reported, skipped_sheets
from zlaunch.data.remote import local_copy
from zlaunch.errors import UsageError, some_of
from zlaunch.hub import access_error, connection_error, explain_hub_error, is_full_disk
from zlaunch.progress import Progress
from zlaunch.run.folder import MARKER
from zlaunch.spec import paths
from zlaunch.spec.entries import TRAIN_SPLIT, slices_of
from zlaunch.spec.paths import DATA_SUFFIXES, data_suffix, uncompressed
from zlaunch.spec.schema import DatasetSpec

Split = TypeVar("Split")
ReadRows = Callable[[Header, OnProgress], LocatedRows]

# The hub's words for each split, in the name of a file or a folder.
SPLIT_WORDS = {
    TRAIN_SPLIT: "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_NOT_DATA = re.compile(
    r"(read_?me|licen[cs]e|copying|requirements|sha\d*sums|md5sums)([-_.]\S*)?\.txt|(notice|changelog|authors)\.txt"
    r"|(config|dataset_infos?|dataset_dict|dataset-metadata|zlaunch\.schema)\.json"
    r"|~\$.*",  # Excel's lock on an open workbook
    re.IGNORECASE,
)

ANY_COLUMNS = Header(any, "")
EVERY_ROW = range(sys.maxsize)


class Subsample(NamedTuple):
    """Some of a source's rows, and how many it has in all."""

    rows: list[tuple[str, Any]]
    total: int
    is_counted: bool = True  # False where the total is worked out from the file's size
    is_spread: bool = True  # False where only the first rows could be had


@dataclass(frozen=True)
class RowSource:
    """One file or dataset, whose rows can be read any number of times."""

    name: str
    digest: Callable[[], str]  # of the content
    size: int  # in bytes
    read: ReadRows
    subsample: Subsample | None = None  # Where it is set, `rows` gives only its rows, and `read` all.
    recipe: Callable[[], str] | None = None  # how a dataset was made, which a custom task's checkpoints hold
    origin: str = ""  # the file or split that it is a part of
    span: range = EVERY_ROW  # the rows that it has of that
    length: int | None = None  # the number of its rows, if that is known without reading them
    select: Callable[[range], "RowSource"] | None = None  # gives some rows without reading those before them

    @cached_property
    def fingerprint(self) -> str:
        return self.digest()

    @property
    def folder(self) -> Path | None:
        """The folder that the names of its images start from."""
        path = Path(self.name).absolute()
        return path.parent if path.is_file() else path if path.is_dir() else None

    def rows(self, wanted: Header, report: OnProgress = no_report) -> LocatedRows:
        return iter(self.subsample.rows) if self.subsample else self.read(wanted, report)


@dataclass
class Opener:
    """Opens sources that give every row. It notes the files that it skips, and the sheets without the `header`."""

    header: Header = ANY_COLUMNS
    progress: Progress = field(default_factory=Progress, kw_only=True)
    copies: dict[str, str] = field(default_factory=dict, kw_only=True)  # of the URLs that have been downloaded

    def local(self, place: str, key: str) -> str:
        """The place itself, or the copy of a URL."""
        if paths.is_url(place) and place not in self.copies:
            self.copies[place] = local_copy(place, key, self.progress)
        return self.copies.get(place, place)

    def files(self, files: list[Path]) -> list[RowSource]:
        return [file_source(file) for file in files]

    def dataset(self, name: str, dataset: datasets.Dataset) -> RowSource:
        return _dataset_source(name, dataset)

    def repository(self, place: str, builder: datasets.DatasetBuilder, split: str) -> RowSource:
        builder.download_and_prepare()
        try:
            dataset = builder.as_dataset(split)
        except (OSError, pyarrow.ArrowException):  # Its files in the cache are cut short or gone.
            builder.download_and_prepare(download_mode=datasets.DownloadMode.REUSE_CACHE_IF_EXISTS)
            dataset = builder.as_dataset(split)
        return self.dataset(place, dataset)

    def local_repository(self, place: str, subset: str | None, split: str, files: list[Path]) -> RowSource:
        """Opens a clone of a hub dataset.

        `datasets` knows its copy of these files by their names and times, so each content gets its own cache.
        """
        stamps = _stamps(files)
        cache = cache_folder() / "repositories" / digest_of([remembered_digest(file) for file in files])
        for file in files:
            if not cache.exists() and data_suffix(file) in (".jsonl", ".ndjson", ".txt"):
                with reading(file):
                    deque(TextFile(file).lines(), maxlen=0)  # `datasets` would read a line of any length.
        source = self.repository(place, datasets.load_dataset_builder(place, subset, cache_dir=str(cache)), split)
        try:
            _check_unchanged(stamps)
        except UsageError:
            shutil.rmtree(cache)
            raise
        return source


def sources_at(entry: DatasetSpec, key: str, opener: Opener, beside: Sequence[str] = ()) -> list[RowSource]:
    """The sources of an entry of the spec's `key`. The splits and files `beside` it are not noted as skipped."""
    place = opener.local(entry.path, key)
    split = entry.split or TRAIN_SPLIT
    try:
        with writing_cache():
            if paths.is_hub_id(place):
                with _from_the_hub(place, key, entry.revision):
                    chosen = {"data_files": entry.files or None, "revision": entry.revision}
                    return [
                        opener.repository(place, datasets.load_dataset_builder(place, entry.subset, **chosen), split)
                    ]
            if not Path(place).is_dir():
                if paths.is_url(entry.path) and (entry.subset or split != TRAIN_SPLIT):
                    raise ValueError("it is no folder, so it has no splits or subsets.")
                return _file_sources(paths.matches(place), opener)
            names_skipped = key != "data.eval" or not entry.split  # For a split, the training side has named them.
            return _folder_sources(place, entry.subset, split, opener, beside, names_skipped)
    except (OSError, ValueError, RuntimeError, EmptyDatasetError, datasets.exceptions.DatasetsError) as error:
        if is_full_disk(error):
            raise error.__cause__ or error from None
        if paths.is_hub_id(place):
            raise UsageError(
                f"{place} is no file here, and can't be loaded from the Hugging Face Hub: {error} "
                "Check data.subset and data.split.",
                key,
            ) from error
        raise UsageError(f"{entry.path} can't be read: {error}", key) from error


def file_source(path: Path) -> RowSource:
    def digest() -> str:
        with reading(path):
            return file_digest(path)

    return RowSource(str(path), digest, path.stat().st_size, _watching([path], partial(read_file, path)))


def _dataset_source(name: str, dataset: datasets.Dataset, before: int = 0) -> RowSource:
    def read(wanted: Header, report: OnProgress) -> LocatedRows:
        return reported(dataset_rows(name, dataset, wanted, before), len(dataset), report)

    return RowSource(
        name,
        partial(_dataset_digest, dataset),
        dataset.data.nbytes,
        _watching([Path(file["filename"]) for file in dataset.cache_files], read),
        recipe=partial(_recipe, dataset),
        length=len(dataset),
        select=lambda rows: _dataset_source(name, dataset.select(rows), before + rows.start),
    )


def is_repository(entry: DatasetSpec) -> bool:
    """Whether `datasets` opens the entry: a hub dataset, or a copy of one."""
    folder = Path(entry.path)
    return paths.is_hub_id(entry.path) or (folder.is_dir() and bool(entry.subset or has_card(folder)))


def dataset_rows(name: str, dataset: datasets.Dataset, wanted: Header, before: int = 0, step: int = 1) -> LocatedRows:
    """A dataset's rows from its Arrow table, so that no image is decoded, whatever format it was saved with."""
    return arrow_rows(name, dataset.with_format("arrow").iter(BATCH_ROWS), dataset.features, wanted, before, step)


def has_card(folder: Path) -> bool:
    """Whether this is a copy of a hub dataset, whose README says which files make which split."""
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def _file_sources(files: list[Path], opener: Opener) -> list[RowSource]:
    for file in files:
        if data_suffix(file) in WORKBOOK_SUFFIXES:
            with reading(file):
                if sheets := skipped_sheets(file, opener.header):
                    opener.progress.note(f"Skipped in {file}, as hidden or without the columns: {some_of(sheets, 20)}.")
    return opener.files(files)


def _folder_sources(
    place: str, subset: str | None, split: str, opener: Opener, beside: Sequence[str], names_skipped: bool
) -> list[RowSource]:
    folder = Path(place)
    is_clone = subset or has_card(folder)
    if not is_clone and ((folder / "state.json").exists() or (folder / "dataset_dict.json").exists()):
        return [opener.dataset(place, _saved_dataset(folder, split))]
    listing = partial(_files_in_card, place, subset) if is_clone else partial(_files_of_split, folder)
    files = listing(split)
    read = [*files, folder / "README.md"] if is_clone else list(files)
    for name in set(beside) - {split}:
        read += paths.matches(name)
        with suppress(ValueError):  # It is no split.
            read += listing(name) if "/" not in name and not data_suffix(Path(name)) else []
    if names_skipped and (skipped := _skipped_files(folder, read)):
        names = some_of((str(path.relative_to(folder)) for path in skipped), 20)
        opener.progress.note(f"Skipped in {place}: {names}. To train on one, list it in data.path.")
    if not is_clone:
        return _file_sources(files, opener)
    files = [file for file in files if file.is_file()]  # A card may also name URLs.
    for file in files:
        refuse_lfs_pointer(file)
    return [opener.local_repository(place, subset, split, files)]


def _saved_dataset(folder: Path, split: str) -> datasets.Dataset:
    for file in (*folder.glob("*.arrow"), *folder.glob("*/*.arrow")):
        refuse_lfs_pointer(file)
    saved = datasets.load_from_disk(str(folder))
    return saved if isinstance(saved, datasets.Dataset) else _pick_split(saved, split)


def _files_in_card(place: str, subset: str | None, split: str) -> list[Path]:
    splits = datasets.load_dataset_builder(place, subset).config.data_files
    names = [one.split for one in slices_of(split)]
    return [Path(file) for name in (splits if names == ["all"] else names) for file in _pick_split(splits, name)]


@contextmanager
def _from_the_hub(place: str, key: str, revision: str | None) -> Iterator[None]:
    """Explains the hub's refusals. With no network, `datasets` goes to its cache at once."""
    outage = connection_error(place, "dataset")
    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = was_offline or bool(outage)
    try:
        yield
    except Exception as error:
        cause: Exception = outage if outage and isinstance(error, ConnectionError) else error
        if isinstance(error, datasets.exceptions.DatasetNotFoundError):  # It has dropped its cause.
            cause = access_error(place, "dataset") or error
        if explained := explain_hub_error(cause, place, "dataset", key, revision):
            raise explained from error
        raise
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def _recipe(dataset: datasets.Dataset) -> str:
    """The fingerprint that `datasets` gives it with its images left as bytes. It must never change."""
    for column, feature in dataset.features.items():
        if isinstance(feature, datasets.Image):
            dataset = dataset.cast_column(column, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            dataset = dataset.cast_column(column, datasets.List(datasets.Image(decode=False)))
    return fingerprint(dataset)


def _dataset_digest(dataset: datasets.Dataset) -> str:
    """The digest of a dataset's rows. The fingerprint of `datasets` is of how they were made, and survives an edit."""
    digest = xxhash.xxh3_128(repr(dataset.features).encode())
    sink = SimpleNamespace(closed=False, write=digest.update)
    with pyarrow.ipc.new_stream(pyarrow.PythonFile(sink, "w"), dataset.data.schema) as writer:
        writer.write_table(dataset.data.table, max_chunksize=1000)
    return digest.hexdigest()


def _watching(files: list[Path], read: ReadRows) -> ReadRows:
    """Wraps `read` so that it fails if the files change. Call it before taking their digest."""
    stamps = _stamps(files)

    def rows(wanted: Header, report: OnProgress) -> LocatedRows:
        _check_unchanged(stamps)
        try:
            yield from read(wanted, report)
        except (UsageError, GeneratorExit):
            _check_unchanged(stamps)  # A half-written file is not at fault for its last row.
            raise
        _check_unchanged(stamps)

    return rows


def _stamps(files: list[Path]) -> dict[Path, Any]:
    """Each file's size and times. The ctime can't be set back, so it shows a file that was overwritten and restored."""
    statuses = {file: file.stat() for file in files if file.exists()}
    return {file: (status.st_size, status.st_mtime_ns, status.st_ctime_ns) for file, status in statuses.items()}


def _check_unchanged(stamps: dict[Path, Any]) -> None:
    now = _stamps(list(stamps))
    if changed := [file for file, stamp in stamps.items() if now.get(file) != stamp]:
        raise UsageError(f"{changed[0]} changed while it was being read. Start again once it is complete.")


class Listing(NamedTuple):
    files: list[Path]
    ignored: list[Path]  # what is hidden, and run folders


def list_folder(folder: Path, left_out: Collection[Path]) -> Listing:
    """Lists a folder's files in name order, without the `left_out` folders. A link is followed once."""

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


def _files_of_split(folder: Path, split: str) -> list[Path]:
    """A folder's data files in one split.

    As on the hub, names such as train.jsonl and test/ make splits, so that test files are never trained on.
    """
    files = list_folder(folder, ()).files
    if not (data := _data_files(files)):
        has = f"only {some_of(path.name for path in files)}" if files else "no files at all"
        raise ValueError(f"it has no data file that ends in one of {', '.join(DATA_SUFFIXES)}: {has}.")
    names = {path: path.relative_to(folder).as_posix() for path in data}
    # Train.csv and Test.csv are splits too, but a capital in "Training manual.txt" among other titles makes none.
    splits = _splits({path: name.lower() for path, name in names.items()})
    if TRAIN_SPLIT not in splits or set(data).difference(*splits.values()):
        splits = _splits(names)
    if strays := sorted(set(data).difference(*splits.values())):
        raise ValueError(
            f"some of its files are named as splits ({some_of(splits)}), and these are in none: "
            f"{some_of(map(str, strays))}. List the files that you mean, or give a pattern such as "
            f"{folder}/*{strays[0].suffix}."
        )
    return _pick_split(splits, split)


def _pick_split(splits: Mapping[str, Split], split: str) -> Split:
    if split not in splits:
        raise ValueError(f"it has no split {split}, only {some_of(map(str, splits))}. Name one of those.")
    return splits[split]


def _skipped_files(folder: Path, read: Iterable[Path]) -> list[Path]:
    """A folder's unread files, with those that look like data first. Rows may name images, so none is listed."""
    listing = list_folder(folder, ())
    hidden = [path for path in listing.ignored if data_suffix(path) and not path.name.startswith("._")]
    parts = (list_folder(path, ()).files if path.is_dir() else [path] for path in read)
    used = {os.path.realpath(file) for files in parts for file in files}
    skipped = [path for path in listing.files + hidden if not _is_image(path) and os.path.realpath(path) not in used]
    return sorted(skipped, key=lambda path: not data_suffix(path))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() == ".webp" or mimetypes.types_map.get(path.suffix.lower(), "").startswith("image/")


def _data_files(files: list[Path]) -> list[Path]:
    data = {path for path in files if data_suffix(path) and not _NOT_DATA.fullmatch(uncompressed(path).name)}
    # Beside a.csv, a.csv.gz holds the same rows, and a.xlsx is what they were exported from.
    data -= {path for path in data if uncompressed(path) != path and uncompressed(path) in data}
    workbooks = {path for path in data if data_suffix(path) in WORKBOOK_SUFFIXES}
    exported = {uncompressed(path).with_suffix("") for path in data - workbooks}
    data -= {path for path in workbooks if path.with_suffix("") in exported or not has_sheets(path)}
    # Beside other data, a .txt file is a note.
    return sorted({path for path in data if data_suffix(path) != ".txt"} or data)


def _splits(names: dict[Path, str]) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for path, name in names.items():
        if shard := _SHARD.fullmatch(name):
            splits.setdefault(shard[1], []).append(path)
    # The names of folders decide, and only where they make no split, those of files.
    for pattern in (r"(^|[-._ \d/])({})([-._ \d][^/]*)?/", r"(^|[-._ \d/])({})[-._ \d][^/]*$"):
        splits = splits or {
            split: files
            for split, words in SPLIT_WORDS.items()
            if (files := [path for path, name in names.items() if re.search(pattern.format(words), name)])
        }
    return splits or {TRAIN_SPLIT: list(names)}
