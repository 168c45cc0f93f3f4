"""From what the spec names (a file, a pattern, a folder or a hub dataset) to rows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from datasets.data_files import DataFilesDict, EmptyDatasetError, get_data_patterns, resolve_pattern

from zlaunch.cache import file_digest
from zlaunch.compat.huggingface import fingerprint
from zlaunch.data.readers import Header, Rows, from_arrow, read_file
from zlaunch.errors import UsageError, some_of
from zlaunch.spec import paths
from zlaunch.spec.schema import DataSpec
from zlaunch.weights.hub import denial, is_full_disk, refusal, unreachable

TRAIN_SPLIT = "train"


class Sample(NamedTuple):
    rows: list[tuple[str, Any]]
    total: int
    is_counted: bool = True  # False where the total is worked out from the file's size
    is_spread: bool = True  # False where only the first rows could be had


@dataclass(frozen=True)
class RowSource:
    name: str
    fingerprint: str  # of the content
    rows: Callable[[Header], Rows]
    sample: Sample | None = None  # where `rows` may be only some of them


class Opener:
    """Gives every row."""

    def files(self, files: list[Path]) -> list[RowSource]:
        return [file_source(file) for file in files]

    def dataset(self, name: str, dataset: datasets.Dataset) -> RowSource:
        dataset = undecoded(dataset)

        def rows(_: Header) -> Rows:
            return ((f"{name}, row {number}", from_arrow(row)) for number, row in enumerate(dataset, 1))

        return RowSource(name, fingerprint(dataset), rows)

    def repository(self, place: str, subset: str | None, split: str) -> RowSource:
        return self.dataset(place, datasets.load_dataset(place, subset, split=split))

    def together(self, sources: list[RowSource]) -> list[RowSource]:
        return sources


WHOLE = Opener()


def training_sources(data: DataSpec, opener: Opener = WHOLE) -> list[RowSource]:
    return _at_all(data.path, data.subset, data.split, "data.path", opener)


def held_out_sources(data: DataSpec, opener: Opener = WHOLE) -> list[RowSource]:
    if not isinstance(data.eval, str):
        return []
    with_splits = [place for place in data.path if paths.is_hub_id(place) or Path(place).is_dir()]
    if not with_splits or "/" in data.eval or any(path.is_file() for path in paths.matches(data.eval)):
        return _at_all([data.eval], None, None, "data.eval", opener)
    if data.eval == (data.split or TRAIN_SPLIT):
        raise UsageError(f"the split {data.eval} is the one that trains. Hold out another.", "data.eval")
    return _at_all(with_splits, data.subset, data.eval, "data.eval", opener)


def _at_all(places: list[str], subset: str | None, split: str | None, key: str, opener: Opener) -> list[RowSource]:
    return opener.together([source for place in places for source in sources_at(place, subset, split, key, opener)])


def file_source(path: Path) -> RowSource:
    return RowSource(str(path), file_digest(path), partial(read_file, path))


def sources_at(place: str, subset: str | None, split: str | None, key: str, opener: Opener = WHOLE) -> list[RowSource]:
    folder = Path(place)
    try:
        if paths.is_hub_id(place):
            with _from_the_hub(place, key):
                return [opener.repository(place, subset, split or TRAIN_SPLIT)]
        if folder.is_dir() and (subset or has_card(folder)):
            return [opener.repository(place, subset, split or TRAIN_SPLIT)]
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            saved = datasets.load_from_disk(place)
            return [opener.dataset(place, saved if isinstance(saved, datasets.Dataset) else _pick(saved, split))]
        files = _files_of_split(folder, split) if folder.is_dir() else paths.matches(place)
        return opener.files(files)
    except (OSError, ValueError, RuntimeError, EmptyDatasetError, datasets.exceptions.DatasetsError) as error:
        if is_full_disk(error):
            raise error.__cause__ or error from None
        if paths.is_hub_id(place):
            raise UsageError(
                f"{place} is no file here, and can't be loaded from the Hugging Face Hub: {error} "
                "Check data.subset and data.split.",
                key,
            ) from error
        raise UsageError(f"{place} can't be read: {error}", key) from error


@contextmanager
def _from_the_hub(place: str, key: str) -> Iterator[None]:
    """With no network, from the cache at once."""
    cut_off, was_offline = unreachable(place, "dataset"), datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = was_offline or bool(cut_off)
    try:
        yield
    except Exception as error:
        cause: Exception = cut_off if cut_off and isinstance(error, ConnectionError) else error
        if isinstance(error, datasets.exceptions.DatasetNotFoundError):  # which has dropped its cause
            cause = denial(place, "dataset") or error
        if explained := refusal(cause, place, "dataset", key):
            raise explained from error
        raise
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def has_card(folder: Path) -> bool:
    """Whether this is a copy of a hub dataset, whose README says which files make which split."""
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def _pick(splits: dict[str, Any], split: str | None) -> Any:
    if (wanted := split or TRAIN_SPLIT) not in splits:
        raise ValueError(f"it has no split {wanted}, only {some_of(map(str, splits))}. Name one of those.")
    return splits[wanted]


def _files_of_split(folder: Path, split: str | None) -> list[Path]:
    """As on the hub, names such as train.jsonl and test/ make splits, so that test files are never trained on."""
    base = str(folder.resolve())

    def local(files: Iterable[str]) -> list[Path]:
        return sorted(folder / Path(file).relative_to(base) for file in files)

    tables = [file for file in local(resolve_pattern("**", base)) if file.suffix.lower() in paths.DATA_SUFFIXES]
    # Beside other data, a .txt file is a note or a licence.
    data = {file for file in tables if file.suffix.lower() != ".txt"} or set(tables)
    splits = {name: local(files) for name, files in DataFilesDict.from_patterns(get_data_patterns(base), base).items()}
    if strays := sorted(data.difference(*splits.values())):
        raise ValueError(
            f"some of its files are named as splits ({some_of(map(str, splits))}), and these are in none: "
            f"{some_of(map(str, strays))}. List the files that you mean, or give a pattern such as {folder}/*.jsonl."
        )
    if not (files := [file for file in _pick(splits, split) if file in data]):
        raise ValueError(f"it has no file that ends in one of {', '.join(paths.DATA_SUFFIXES)}.")
    return files


def undecoded(dataset: Any) -> Any:
    """With its pictures left as bytes."""
    for column, feature in (dataset.features or {}).items():
        if isinstance(feature, datasets.Image):
            dataset = dataset.cast_column(column, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            dataset = dataset.cast_column(column, datasets.List(datasets.Image(decode=False)))
    return dataset
