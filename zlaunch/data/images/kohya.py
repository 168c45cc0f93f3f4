"""What a folder that was made for kohya's sd-scripts says about its images, by its names and its dataset.toml."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from zlaunch.data.images.folders import CAPTION_SUFFIXES, folders_between
from zlaunch.data.images.found import Found
from zlaunch.data.images.names import folded
from zlaunch.errors import UsageError

KOHYA_NAME = re.compile(r"([1-9][0-9]{0,2}|1000)_(.+)")  # 001_intro and 2024_holiday are ordinary names
MAX_TOML_BYTES = 1_000_000
_CLASS_FOLDER = re.compile(r"reg(ulari[sz]ation)?([-_ ]?(images|imgs?|data))?|class[-_ ]?(images|imgs?)")


def apply_kohya_name(found: Found, image: Path, top: Path) -> str | None:
    """`10_sks dog`, as `top` or right under it, repeats its images 10 times, and captions those that need it.

    Returns that name.
    """
    if image.is_relative_to(top):
        for name in (*folders_between(top, image)[:1], top.resolve().name):
            if match := KOHYA_NAME.fullmatch(name):
                found.repeats, found.folder_caption = int(match[1]), match[2].strip()
                return name
    return None


class _Subset(NamedTuple):
    folder: list[str]  # the folded parts of its image_dir
    is_reg: bool
    caption_extension: str | None


class Subsets:
    """The two settings of a dataset.toml in `top` without which the wrong images or captions would train."""

    def __init__(self, top: Path, files: Iterable[Path]) -> None:
        self._top = top
        tomls = [file for file in files if file.suffix.lower() == ".toml" and file.parent == top]
        by_file = {file: _read_subsets(file) for file in tomls}
        self.files = [file for file, subsets in by_file.items() if subsets]
        self._subsets = [subset for subsets in by_file.values() for subset in subsets]

    def is_class_image(self, image: Path) -> bool:
        if subsets := list(self._of(image)):
            return all(subset.is_reg for subset in subsets)
        return any(_CLASS_FOLDER.fullmatch(folded(name)) for name in folders_between(self._top, image))

    def caption_suffixes(self, image: Path) -> tuple[str, ...]:
        named = sorted({subset.caption_extension for subset in self._of(image) if subset.caption_extension})
        return tuple(named) or CAPTION_SUFFIXES

    def _of(self, image: Path) -> Iterator[_Subset]:
        """Only the ends of the paths are compared, since image_dir is often one on another machine."""
        if self._subsets:
            folder = [folded(name) for name in folders_between(self._top, image) or [self._top.resolve().name]]
            for subset in self._subsets:
                length = min(len(folder), len(subset.folder))
                if folder[-length:] == subset.folder[-length:]:
                    yield subset


def _read_subsets(file: Path) -> list[_Subset]:
    """Empty for any other TOML file."""
    try:
        with file.open("rb") as opened:
            content = opened.read(MAX_TOML_BYTES)
        if b"datasets.subsets" not in content:
            return []
        config = tomllib.loads(content.decode("utf-8-sig"))
        inherited = [
            config.get("general", {}) | dataset | subset
            for dataset in config.get("datasets", [])
            for subset in dataset.get("subsets", [])
        ]
        here = [file.parent.resolve().name]
        return [
            _Subset(
                folder=[folded(name) for name in PureWindowsPath(keys["image_dir"]).parts or here],
                is_reg=bool(keys.get("is_reg")),
                caption_extension=_as_suffix(keys.get("caption_extension")),
            )
            for keys in inherited
            if "image_dir" in keys
        ]
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{file} can't be read as kohya's dataset config ({error}). Mend or remove it.") from None


def _as_suffix(extension: str | None) -> str | None:
    return extension and Path(f"name.{extension.lstrip('.')}").suffix
