"""Finds each image's loss mask, and tells masks from images."""

import re
from collections.abc import Iterable
from pathlib import Path

from zlaunch.data.images.catalog import FoundImage, find_file, normalized_name
from zlaunch.data.images.decode import BadImage
from zlaunch.data.images.partners import MASK_OF, PartnerFolder, folders_between
from zlaunch.spec.schema import ALPHA

MaskSetting = bool | str  # a value of `data.masks`

MASK_LABEL = "-masklabel"
_ONETRAINER = (MASK_LABEL, "-condlabel")
_MASK_FOLDER = re.compile(r"(.+[-_ ])?masks?([-_ ](images|imgs?))?|conditioning([-_ ](images|data))?")


class MaskFinder:
    """Gives images their masks. It lists a folder of masks once."""

    def __init__(self) -> None:
        self._folders: dict[str, PartnerFolder] = {}

    def attach(self, found: FoundImage, setting: MaskSetting) -> None:
        image = found.content
        if setting == ALPHA:
            found.has_alpha_mask = True
        elif isinstance(image, Path) and setting is True:
            found.mask = mask_label_of(image)
        elif isinstance(image, Path) and isinstance(setting, str):
            if setting not in self._folders:
                self._folders[setting] = PartnerFolder(setting, "mask")
            try:
                found.mask = self._folders[setting].partner_of(image)
            except BadImage as error:
                found.problem = str(error)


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
        if match := MASK_OF.fullmatch(stem):
            return (match[1] or match[2]) in self._stems
        return self._in_mask_folder(image) and stem in self._stems

    def _in_mask_folder(self, image: Path) -> bool:
        return any(_MASK_FOLDER.fullmatch(normalized_name(name)) for name in folders_between(self._top, image))
