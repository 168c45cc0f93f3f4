"""Tells the loss masks that other trainers keep among images from the images themselves."""

import re
from collections.abc import Iterable
from pathlib import Path

from zlaunch.data.images.folders import folders_between
from zlaunch.data.images.names import folded

_ONETRAINER = ("-masklabel", "-condlabel")
_MASK_OF = re.compile(r"(.+)[-_. ]mask|mask[-_. ](.+)")
_MASK_FOLDER = re.compile(r"(.+[-_ ])?masks?([-_ ](images|imgs?))?|conditioning([-_ ](images|data))?")


class Masks:
    """Of the images under `top`. The names of the folders above that say nothing about them."""

    def __init__(self, images: Iterable[Path], top: Path) -> None:
        self._top = top
        plain = [image for image in images if not self._in_mask_folder(image)]
        self._stems = {folded(name) for image in plain for name in (image.stem, image.name)}

    def includes(self, image: Path, has_caption: bool) -> bool:
        """A photo may show a mask, so most names count only where they lead to another image, and have no caption."""
        stem = folded(image.stem)
        if stem.endswith(_ONETRAINER):
            return True
        if has_caption:
            return False
        if match := _MASK_OF.fullmatch(stem):
            return (match[1] or match[2]) in self._stems
        return self._in_mask_folder(image) and stem in self._stems

    def _in_mask_folder(self, image: Path) -> bool:
        return any(_MASK_FOLDER.fullmatch(folded(name)) for name in folders_between(self._top, image))
