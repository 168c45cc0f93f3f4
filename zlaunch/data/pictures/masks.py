"""Tells the loss masks that other trainers keep among pictures from the pictures themselves."""

import re
from collections.abc import Iterable
from pathlib import Path

from zlaunch.data.pictures.folders import folders_between
from zlaunch.data.pictures.names import folded

_ONETRAINER = ("-masklabel", "-condlabel")
_MASK_OF = re.compile(r"(.+)[-_. ]mask|mask[-_. ](.+)")
_MASK_FOLDER = re.compile(r"(.+[-_ ])?masks?([-_ ](images|imgs?))?|conditioning([-_ ](images|data))?")


class Masks:
    """Of the pictures under `top`. The names of the folders above that say nothing about them."""

    def __init__(self, pictures: Iterable[Path], top: Path) -> None:
        self._top = top
        plain = [picture for picture in pictures if not self._in_mask_folder(picture)]
        self._stems = {folded(name) for picture in plain for name in (picture.stem, picture.name)}

    def includes(self, picture: Path, has_caption: bool) -> bool:
        """A photo may show a mask, so most names count only where they lead to another picture, and have no caption."""
        stem = folded(picture.stem)
        if stem.endswith(_ONETRAINER):
            return True
        if has_caption:
            return False
        if match := _MASK_OF.fullmatch(stem):
            return (match[1] or match[2]) in self._stems
        return self._in_mask_folder(picture) and stem in self._stems

    def _in_mask_folder(self, picture: Path) -> bool:
        return any(_MASK_FOLDER.fullmatch(folded(name)) for name in folders_between(self._top, picture))
