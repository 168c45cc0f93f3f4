"""The entries of `data.path` and `data.eval`, with the settings that they inherit, and the slices of their splits."""

import glob
import re
from pathlib import Path
from typing import NamedTuple

from zlaunch.spec import paths
from zlaunch.spec.schema import ALPHA, DatasetSpec, DataSpec

TRAIN_SPLIT = "train"
_BOUND = r"-?\d[\d_]{0,20}(?<!_)%?|-?\d{0,3}\.\d{1,9}%|"
_SLICE = re.compile(
    rf"([^\[\]]+?)\s*(?:\[\s*({_BOUND})\s*:\s*({_BOUND})\s*\](?:\(closest\)|(\(pct1_dropremainder\)))?)?", re.ASCII
)


class Slice(NamedTuple):
    """A split's rows between two bounds, which count as in `datasets`: from the end if negative, or in percent."""

    split: str
    start: float | None = None
    stop: float | None = None
    is_percent: bool = False
    drops_remainder: bool = False  # Each percent then has equally many rows.

    @property
    def is_whole(self) -> bool:
        return self.start is None and self.stop is None

    @property
    def reach(self) -> int | None:
        """How many rows must be read to know its own. It is None if that takes them all."""
        if self.stop is None or self.is_percent or min(self.start or 0, self.stop) < 0:
            return None
        return int(self.stop)

    def rows(self, total: int) -> range:
        whole = total - total % 100 if self.drops_remainder else total
        start, stop = (
            None if bound is None else round(bound * whole / 100 if self.is_percent else bound)
            for bound in (self.start, self.stop)
        )
        return range(total)[start:stop]


def slices_of(split: str | None) -> list[Slice]:
    """Parses a split such as `train[:10%]+test`. Raises ValueError if it is malformed."""
    slices = []
    for part in (split or TRAIN_SPLIT).split("+"):
        if not (match := _SLICE.fullmatch(part.strip())):
            raise ValueError(part)
        bounds = [float(bound.rstrip("%")) if bound else None for bound in match.group(2, 3)]
        is_percent = "%" in part[match.end(1) :]
        if is_percent and any(abs(bound or 0) > 100 for bound in bounds):
            raise ValueError(part)
        slices.append(Slice(match[1], bounds[0], bounds[1], is_percent, bool(match[4])))
    return slices


def has_splits(entry: DatasetSpec) -> bool:
    """Whether the entry is a hub dataset or a folder. Files have the one split `train`."""
    if entry.files:
        return False
    if paths.is_url(entry.path):
        return not (glob.has_magic(entry.path) or paths.data_suffix(Path(entry.path)))
    return paths.is_hub_id(entry.path) or paths.exists(f"{entry.path}/")


def training_entries(data: DataSpec) -> list[DatasetSpec]:
    """The entries of `data.path`. Where some have splits, `data.split` and `data.subset` are for those alone."""
    with_splits = _with_splits(data.datasets)
    return [
        entry.but(
            split=entry.split or (data.split if inherits else None),
            subset=entry.subset or (data.subset if inherits else None),
            columns=data.columns if entry.columns is None else entry.columns,
            masks=data.masks if entry.masks is None else entry.masks,
            control=data.control if entry.control is None else entry.control,
        )
        for entry, inherits in zip(data.datasets, with_splits, strict=True)
    ]


def validation_entries(data: DataSpec, prefers_folder: bool = False) -> list[DatasetSpec]:
    """The entries that `data.eval` stands for. With `prefers_folder`, a name is a folder's before it is a split's."""
    training = training_entries(data)
    if not isinstance(data.eval, str):
        return [_read_alike(entry, training, data) for entry in data.eval_datasets]
    if not names_a_split(data, prefers_folder):
        return [_read_alike(DatasetSpec.model_construct(path=data.eval), training, data)]
    others = [
        entry.but(split=data.eval, limit=None, repeat=1, sample=None)
        for entry, inherits in zip(training, _with_splits(training), strict=True)
        if inherits
    ]
    return [entry for at, entry in enumerate(others) if entry not in others[:at]]


def names_a_split(data: DataSpec, prefers_folder: bool = False) -> bool:
    """Whether `data.eval` is a split of the training data, or a slice of one."""
    if not isinstance(data.eval, str) or "/" in data.eval:
        return False
    if any(prefers_folder or path.is_file() for path in paths.matches(data.eval)):
        return False
    return ":" in data.eval or any(map(has_splits, data.datasets))


def partner_folders(data: DataSpec) -> list[str]:
    """The folders of masks and of controls. Their pictures never train as images."""
    sections: list[DataSpec | DatasetSpec] = [data, *data.datasets, *data.eval_datasets]
    masks = [one.masks for one in sections if isinstance(one.masks, str) and one.masks != ALPHA]
    return masks + [place for one in sections for place in one.control or () if is_control_folder(place)]


def is_control_folder(place: str) -> bool:
    """Whether a value of `data.control` is a folder. Otherwise it can only be a column."""
    return "/" in place or paths.exists(f"{place}/")


def _with_splits(entries: list[DatasetSpec]) -> list[bool]:
    """Which entries a split's name is meant for."""
    found = list(map(has_splits, entries))
    return found if any(found) else [True] * len(entries)


def _read_alike(entry: DatasetSpec, training: list[DatasetSpec], data: DataSpec) -> DatasetSpec:
    """A validation entry that does not say how its rows are read takes each setting on which training entries agree."""
    if training and way_of_reading(entry) == way_of_reading(DatasetSpec.model_construct(path=entry.path)):
        first = way_of_reading(training[0])
        entry = entry.but(
            **{name: own for name, own in first.items() if all(getattr(t, name) == own for t in training)}
        )
    return entry.but(
        columns=data.columns if entry.columns is None else entry.columns,
        masks=data.masks if entry.masks is None else entry.masks,
        control=data.control if entry.control is None else entry.control,
    )


def way_of_reading(entry: DatasetSpec) -> dict[str, object]:
    """The entry's settings that decide what becomes of a row."""
    names = ("columns", "prompt", "prompt_format", "replace", "captions", "resolution", "masks", "control")
    return {name: getattr(entry, name) for name in names}
