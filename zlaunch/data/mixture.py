"""The spec's datasets together: the rows that each gives, those that are held out, and how often the others come."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zlaunch.data.batches import RowIndices, shuffled
from zlaunch.data.readers import Header
from zlaunch.data.slices import Taken, take
from zlaunch.data.sources import EVERY_ROW, Opener, RowSource, sources_at
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec.data_checks import MOST_SAMPLED
from zlaunch.spec.entries import (
    TRAIN_SPLIT,
    Slice,
    names_a_split,
    slices_of,
    training_entries,
    validation_entries,
    way_of_reading,
)
from zlaunch.spec.schema import DatasetSpec, DataSpec

# It opens one whole split of an entry. Its last argument names the splits and files that are read beside it.
OpenSplit = Callable[[DatasetSpec, str, Opener, Sequence[str]], list[RowSource]]


class Weight(NamedTuple):
    """How often a part's examples come in an epoch. It holds only JSON values, so that ranks can be told."""

    name: str
    repeat: float = 1
    sample: int | None = None

    @property
    def is_plain(self) -> bool:
        return self.repeat == 1 and not self.sample


@dataclass(frozen=True)
class Part:
    """The rows of one entry, or of neighbouring entries that are read alike and come once."""

    entry: DatasetSpec
    sources: list[RowSource]

    @property
    def weight(self) -> Weight:
        return Weight(self.entry.path, self.entry.repeat, self.entry.sample)


class Mixture(NamedTuple):
    training: list[Part]
    validation: list[Part]  # of a `data.eval` that names rows of its own


def open_mixture(
    data: DataSpec,
    opener: Opener,
    header_of: Callable[[DatasetSpec], Header] | None = None,
    open_split: OpenSplit = sources_at,
    of_images: bool = False,
) -> Mixture:
    """Opens `data.path` and `data.eval`, and notes the rows that slices and caps leave out."""
    is_named = isinstance(data.eval, str | list)
    training = training_entries(data)
    validation = validation_entries(data, prefers_folder=of_images)
    if names_a_split(data, of_images) and any(_same_rows(one, other) for one in training for other in validation):
        raise UsageError(f"the split {data.eval} is the one that trains. Hold out another.", "data.eval")

    def parts(entries: list[DatasetSpec], key: str, most: int | None = None) -> list[Part]:
        opened = []
        for entry in entries:
            own = replace(opener, header=header_of(entry)) if header_of else opener
            beside = [name for other in (entry, *validation) for name in _names_of(other, entry)]
            sources = _rows_of(entry, key, own, open_split, beside)
            if most is not None:
                taken = _taken(sources, Slice("", stop=most), entry, "data.limit", own)
                sources = taken.sources
                most -= taken.rows
            opened.append(Part(entry, sources))
        return [part for part in _joined(opened) if part.sources]

    mixture = Mixture(parts(training, "data.path", data.limit), parts(validation, "data.eval"))
    for key, given, found in (("data.path", data.path, mixture.training), ("data.eval", is_named, mixture.validation)):
        if given and not found:
            raise UsageError("there are no rows here. Give a file with some.", key)
    if not (of_images and is_named):  # Validation images are told by their files, and left out of training.
        _check_overlaps(mixture, data, opener.progress)
    return mixture


def sources_of(parts: Sequence[Part]) -> list[RowSource]:
    return [source for part in parts for source in part.sources]


def repeated(
    weights: Sequence[Weight], part_of: RowIndices, seed: int, progress: Progress, groups: RowIndices | None = None
) -> RowIndices:
    """An epoch's examples, by their places in `part_of`, which has each one's part. Those of a group stay together.

    Validation rows must be gone already, or they would train too.
    """
    epoch = []
    for number, weight in enumerate(weights):
        places = np.flatnonzero(part_of == number)
        if weight.is_plain or not len(places):
            epoch.append(places)
            continue
        distinct, group_of = np.unique(places if groups is None else groups[places], return_inverse=True)
        count = len(distinct)
        wanted = weight.sample or max(1, round(weight.repeat * count))
        if wanted > max(count, MOST_SAMPLED):
            raise UsageError(
                f"{weight.name} would give {wanted:,} rows an epoch, and the limit is {MOST_SAMPLED:,}. "
                "Lower `repeat`, and raise train.epochs.",
                "data.path",
            )
        times, rest = divmod(wanted, count)
        share = shuffled(count, seed, number, 1)[:rest]  # The third number sets this apart from an epoch's order.
        epoch += [np.tile(places, times), places[np.isin(group_of, share)]]
        why = f"sample: {weight.sample}" if weight.sample else f"repeat: {weight.repeat:g}"
        progress.note(f"Rows of {weight.name} in an epoch: {wanted:,}, from its {count:,} ({why}).")
    return np.concatenate(epoch)


def _rows_of(entry: DatasetSpec, key: str, opener: Opener, open_split: OpenSplit, beside: list[str]) -> list[RowSource]:
    """The entry's sources, under its slices and then its cap."""
    sources = []
    for wanted in slices_of(entry.split):
        whole = open_split(entry.but(split=entry.split and wanted.split), key, opener, beside)
        whole = [replace(source, origin=_origin(source, entry, wanted.split)) for source in whole]
        if not wanted.is_whole:
            taken = _taken(whole, wanted, entry, str(entry.split), opener)
            if not taken.rows:
                raise UsageError(f"{entry.split} takes no row of {entry.path}, which has {taken.total}.", key)
            whole = taken.sources
        sources += whole
    return _taken(sources, Slice("", stop=entry.limit), entry, "limit", opener).sources if entry.limit else sources


def _taken(sources: list[RowSource], wanted: Slice, entry: DatasetSpec, why: str, opener: Opener) -> Taken:
    opener.progress.stage(f"Counting the rows of {entry.path}")
    taken = take(sources, wanted, opener.header)
    if taken.total != taken.rows:
        about = "" if taken.is_counted else "about "
        rest = "the rest, which can't all be read" if taken.total is None else f"{about}{taken.total - taken.rows:,}"
        rows = "1 row" if taken.rows == 1 else f"{taken.rows:,} rows"
        opener.progress.note(f"{why} takes {rows} of {entry.path}, and leaves out {rest}.")
    return taken


def _joined(parts: list[Part]) -> Iterator[Part]:
    """Joins the neighbours that are read alike and come once, so that a long list of files is one part."""

    def kind(numbered: tuple[int, Part]) -> object:
        number, part = numbered
        return way_of_reading(part.entry) if part.weight.is_plain else number

    for _, alike in itertools.groupby(enumerate(parts), kind):
        joined = [part for _, part in alike]
        yield Part(joined[0].entry, sources_of(joined))


def _names_of(other: DatasetSpec, entry: DatasetSpec) -> list[str]:
    """What the `other` entry reads, as the folder of `entry` knows it: its own splits, or a path."""
    return [one.split for one in slices_of(other.split)] if other.path == entry.path else [other.path]


def _same_rows(one: DatasetSpec, other: DatasetSpec) -> bool:
    return (one.path, one.subset, one.split or TRAIN_SPLIT) == (other.path, other.subset, other.split)


def _origin(source: RowSource, entry: DatasetSpec, split: str) -> str:
    place = os.path.realpath(source.name)
    return place if Path(place).is_file() else repr([place, entry.subset, entry.revision, entry.files, split])


def _check_overlaps(mixture: Mixture, data: DataSpec, progress: Progress) -> None:
    """Refuses slices and entries that both train and validate. A whole file of a folder, or a copy, gets a note."""
    spans: dict[str, list[range]] = defaultdict(list)

    def shared(source: RowSource) -> list[range]:
        own = source.span
        return [span for span in spans[source.origin] if max(span.start, own.start) < min(span.stop, own.stop)]

    training = sources_of(mixture.training)
    twice = []
    for source in training:
        if shared(source):
            twice.append(source.name)
        spans[source.origin].append(source.span)
    if twice and isinstance(data.eval, int | float):
        progress.note(
            f"Rows of {some_of(twice, 3)} are listed twice, so a validation row may be trained on too. Use `repeat`."
        )
    is_plain_name = isinstance(data.eval, str) and ":" not in data.eval
    for source in sources_of(mixture.validation):
        both = shared(source)
        is_whole = is_plain_name and all(span == EVERY_ROW for span in both)
        is_estimate = source.subsample and not source.subsample.is_counted
        if both and not (is_whole or is_estimate):
            raise UsageError(
                f"row {max(both[0].start, source.span.start) + 1:,} of {source.name} would both train and validate. "
                "Take slices that lie apart, such as train[:90%] and train[90%:], or give a share such as 0.05.",
                "data.eval",
            )
        if both or any(source.fingerprint == one.fingerprint for one in training):
            progress.note(
                f"The rows of {source.name} are trained on too, so the validation loss will flatter the model."
            )
            return
