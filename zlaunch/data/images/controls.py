"""Gives each image its pictures of `data.control`: from the columns of its row, or by its name from folders."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from zlaunch.data.images.catalog import FoundImage, normalized_name
from zlaunch.data.images.decode import BadImage, is_image
from zlaunch.data.images.partners import PartnerFolder
from zlaunch.data.images.skipped import Skipped
from zlaunch.data.sources import Opener
from zlaunch.errors import UsageError, some_of
from zlaunch.spec import paths
from zlaunch.spec.entries import is_control_folder
from zlaunch.spec.schema import DatasetSpec

CONTROL = "data.control"
UNUSED = "controls that no image uses"
_NUMBERED = re.compile(r"(.+)_([0-9]{1,9})")


class ControlFinder:
    """Gives images their controls. It lists each folder once."""

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self._folders: dict[str, PartnerFolder] = {}
        self._spare_columns: set[str] = set()

    def attached(self, images: Iterable[FoundImage], entry: DatasetSpec) -> Iterator[FoundImage]:
        """Passes on the images of one source. A row may lack a column, but some row must have it."""
        places = entry.control or []
        folders = set(filter(is_control_folder, places))
        unseen = set(places) - folders
        is_empty = True
        for found in images:
            is_empty = False
            self._spare_columns.update(found.spare_columns)
            unseen -= found.control_cells.keys()
            try:
                found.controls = _without_gaps({place: self._at(place, found, place in folders) for place in places})
            except BadImage as error:
                found.problem = found.problem or str(error)
            yield found
        if unseen and not is_empty:
            raise UsageError(_neither(min(unseen), entry.path), CONTROL)

    def notes(self) -> Iterator[str]:
        """Names the pictures of the tables and the folders that were given to no image."""
        if columns := some_of(sorted(self._spare_columns)):
            yield f"The pictures in these columns are not used, unless {CONTROL} names them: {columns}."
        skipped = Skipped()
        for folder in self._folders.values():
            skipped.listed(folder.listing, UNUSED)
            skipped.read(*folder.users)
        yield from skipped.notes()

    def _at(self, place: str, found: FoundImage, is_folder: bool) -> list[FoundImage]:
        if place in found.control_cells or not is_folder:
            return found.control_cells.get(place, [])
        if place not in self._folders:
            self._folders[place] = PartnerFolder(self._opener.local(place, CONTROL), "control")
        return [control_in(self._folders[place], found)]


def control_in(folder: PartnerFolder, found: FoundImage) -> FoundImage:
    if not isinstance(found.content, Path):
        raise BadImage(f"a table holds it, so it has no name to look for in {folder.top}; give a column as its control")
    if not (partner := folder.partner_of(found.content)):
        raise BadImage(f"{folder.top} has no control of its name")
    return FoundImage(str(partner), partner)


def numbered_controls(images: Sequence[FoundImage], files: Iterable[Path]) -> dict[str, list[Path]]:
    """Each image's controls by its stem: a.png, and then a_0.png, a_1.png and so on, unless an image is named so."""
    stems = {stem_of(found) for found in images}
    numbered = defaultdict(list)
    for file in filter(is_image, files):
        stem = normalized_name(file.stem)
        if stem in stems:
            numbered[stem].append((-1, file))
        elif (match := _NUMBERED.fullmatch(stem)) and match[1] in stems:
            numbered[match[1]].append((int(match[2]), file))
    for found in images:
        numbers = [number for number, _ in numbered[stem_of(found)]]
        if len(set(numbers)) < len(numbers):
            found.problem = found.problem or "two of its controls have one name and number; keep one"
    return {stem: [file for _, file in sorted(pairs)] for stem, pairs in numbered.items()}


def stem_of(found: FoundImage) -> str:
    return normalized_name(Path(found.name).stem)


def _without_gaps(by_place: dict[str, list[FoundImage]]) -> list[FoundImage]:
    """Captions speak of the first and the second picture, so a later one may not take an earlier one's place."""
    controls: list[FoundImage] = []
    empty = None
    for place, pictures in by_place.items():
        if pictures and empty:
            raise BadImage(f"its {empty} is empty and its {place} is not; leave only the last controls empty")
        empty = empty or (None if pictures else place)
        controls += pictures
    return controls


def _neither(name: str, path: str) -> str:
    inside = f"{path.rstrip('/')}/{name}"
    advice = f"Did you mean {inside}?" if paths.exists(f"{inside}/") else "Check its name."
    return f"{name} is no column of {path}, and no folder in {Path.cwd()}. {advice}"
