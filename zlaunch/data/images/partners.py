"""Pairs images with the pictures of their names in another folder, such as masks and controls."""

import os
import re
from collections import defaultdict
from pathlib import Path

from zlaunch.data.images.catalog import normalized_name
from zlaunch.data.images.decode import BadImage, is_image
from zlaunch.data.sources import list_folder

MASK_OF = re.compile(r"(.+)[-_. ]mask(?:label)?|mask[-_. ](.+)")


class PartnerFolder:
    """A folder of partners, listed once. `kind` is what messages call one."""

    def __init__(self, place: str, kind: str) -> None:
        self.top = Path(place)
        self._kind = kind
        self.listing = list_folder(self.top, ())
        self.users: dict[Path, Path] = {}  # an image of each partner that has been given out
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for file in filter(is_image, self.listing.files):
            stem = normalized_name(file.stem)
            match = MASK_OF.fullmatch(stem)
            for name in (stem, match[1] or match[2]) if match else (stem,):
                self._by_name[name].append(file)

    def partner_of(self, image: Path) -> Path | None:
        """Raises BadImage if the image could have another partner, or its partner another image."""
        kind = self._kind
        if not (named := self._named_as(image)):
            return None
        if len(named) > 1:
            raise BadImage(f"{named[0]} and {named[1]} both have its name; keep one {kind}")
        partner = named[0]
        other = self.users.setdefault(partner, image)
        if os.path.realpath(partner) == os.path.realpath(image):
            raise BadImage(f"it would be its own {kind}; keep only {kind}s in {self.top}")
        if (os.path.realpath(other.parent), other.stem) != (os.path.realpath(image.parent), image.stem):
            raise BadImage(
                f"{partner} could also be the {kind} of {other}; give each {kind} its image's name and subfolder"
            )
        return partner

    def _named_as(self, image: Path) -> list[Path]:
        """The files of the image's name. One in a subfolder is only for an image in a folder of that name."""
        above = list(map(normalized_name, image.absolute().parent.parts))
        by_depth = defaultdict(list)
        for name in dict.fromkeys(map(normalized_name, (image.stem, image.name))):
            for file in self._by_name.get(name, ()):
                folders = list(map(normalized_name, folders_between(self.top, file)))
                if above[len(above) - len(folders) :] == folders:
                    by_depth[len(folders), normalized_name(file.stem) == name].append(file)
        return by_depth[max(by_depth)] if by_depth else []


def folders_between(top: Path, file: Path) -> tuple[str, ...]:
    return file.parent.relative_to(top).parts if file.is_relative_to(top) else ()
