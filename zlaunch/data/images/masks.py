"""Finds each image's loss mask, and tells masks from images."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from zlaunch.data.images.catalog import FoundImage, find_file, normalized_name
from zlaunch.data.images.decode import is_image
from zlaunch.data.sources import list_folder
from zlaunch.spec.schema import ALPHA

MaskSetting = bool | str  # a value of `data.masks`

MASK_LABEL = "-masklabel"
_ONETRAINER = (MASK_LABEL, "-condlabel")
_MASK_OF = re.compile(r"(.+)[-_. ]mask(?:label)?|mask[-_. ](.+)")
_MASK_FOLDER = re.compile(r"(.+[-_ ])?masks?([-_ ](images|imgs?))?|conditioning([-_ ](images|data))?")


class MaskFinder:
    """Gives images their masks. It lists a folder of masks once."""

    def __init__(self) -> None:
        self._folders: dict[str, dict[str, list[Path]]] = {}
        self._users: dict[Path, Path] = {}  # an image of each mask that has been given out

    def attach(self, found: FoundImage, setting: MaskSetting) -> None:
        image = found.content
        if setting == ALPHA:
            found.has_alpha_mask = True
        elif isinstance(image, Path) and setting is True:
            found.mask = mask_label_of(image)
        elif isinstance(image, Path) and isinstance(setting, str):
            masks = self._in_folder(image, setting)
            if len(masks) > 1:
                found.problem = f"{masks[0]} and {masks[1]} both have its name; keep one mask"
            elif masks:
                found.mask = masks[0]
                other = self._users.setdefault(masks[0], image)
                if os.path.realpath(masks[0]) == os.path.realpath(image):
                    found.problem = f"it would be its own mask; keep only masks in {setting}"
                elif (os.path.realpath(other.parent), other.stem) != (os.path.realpath(image.parent), image.stem):
                    found.problem = (
                        f"{masks[0]} could also be the mask of {other}; give each mask its image's name and subfolder"
                    )

    def _in_folder(self, image: Path, place: str) -> list[Path]:
        """The masks of the image's name. One in a subfolder is only for an image in a folder of that name."""
        if place not in self._folders:
            self._folders[place] = defaultdict(list)
            for mask in filter(is_image, list_folder(Path(place), ()).files):
                stem = normalized_name(mask.stem)
                match = _MASK_OF.fullmatch(stem)
                for name in (stem, match[1] or match[2]) if match else (stem,):
                    self._folders[place][name].append(mask)
        above = list(map(normalized_name, image.absolute().parent.parts))
        by_depth = defaultdict(list)
        for name in dict.fromkeys(map(normalized_name, (image.stem, image.name))):
            for mask in self._folders[place].get(name, ()):
                folders = list(map(normalized_name, folders_between(Path(place), mask)))
                if above[len(above) - len(folders) :] == folders:
                    by_depth[len(folders), normalized_name(mask.stem) == name].append(mask)
        return by_depth[max(by_depth)] if by_depth else []


def for_class_images(setting: MaskSetting) -> MaskSetting:
    """A folder has the masks of one's own images. A class image could match one only by the chance of its name."""
    return setting if setting in (True, ALPHA) else False


def mask_label_of(image: Path) -> Path | None:
    """The image's mask under OneTrainer's name."""
    return find_file(image.with_name(f"{image.stem}{MASK_LABEL}.png"))


class MaskNames:
    """Tells other trainers' loss masks from the images under `top`. The folders above that say nothing of them."""

    def __init__(self, images: Iterable[Path], top: Path) -> None:
        self._top = top
        plain = [image for image in images if not self._in_mask_folder(image)]
        self._stems = {normalized_name(name) for image in plain for name in (image.stem, image.name)}

    def includes(self, image: Path, has_caption: bool) -> bool:
        """Whether the image is a mask.

        A photo may show a mask, so most names count only if they lead to another image and it has no caption.
        """
        stem = normalized_name(image.stem)
        if stem.endswith(_ONETRAINER):
            return True
        if has_caption:
            return False
        if match := _MASK_OF.fullmatch(stem):
            return (match[1] or match[2]) in self._stems
        return self._in_mask_folder(image) and stem in self._stems

    def _in_mask_folder(self, image: Path) -> bool:
        return any(_MASK_FOLDER.fullmatch(normalized_name(name)) for name in folders_between(self._top, image))


def folders_between(top: Path, file: Path) -> tuple[str, ...]:
    return file.parent.relative_to(top).parts if file.is_relative_to(top) else ()
