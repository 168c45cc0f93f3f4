"""Images in folders, and the caption files beside them."""

import itertools
import os
import re
import tomllib
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from zlaunch.data.images.catalog import MAX_CAPTION_CHARACTERS, FoundImage
from zlaunch.data.images.decode import SUFFIXES
from zlaunch.errors import UsageError

# MERGED data.images.names: Finds a file by a name that was typed, or saved on a system that ignores letter case and
# the form of accents.


def find_file(*paths: Path) -> Path | None:
    """The first of `paths` that is a file, or else one that differs only in letter case or Unicode normalization."""
    candidates = itertools.chain(paths, filter(None, map(_as_stored, paths)))
    return next(filter(os.path.isfile, candidates), None)  # Path.is_file raises on an overlong name


def normalized_name(name: str) -> str:
    return _composed(name).casefold()


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _as_stored(path: Path) -> Path | None:
    existing = next((folder for folder in path.parents if os.path.isdir(folder)), path)  # noqa: PTH112 (as above)
    for part in path.relative_to(existing).parts:
        if not (name := _closest(part, existing)):
            return None
        existing /= name
    return existing


def _closest(wanted: str, folder: Path) -> str | None:
    """None where two names are equally close, since either could be the wrong image."""
    try:
        alike = _listing(folder.absolute(), folder.stat().st_mtime_ns).get(normalized_name(wanted), [])
    except (OSError, ValueError):
        return None
    if wanted in alike:
        return wanted
    same_name = [name for name in alike if _composed(name) == _composed(wanted)]
    same_stem = [name for name in alike if _composed(Path(name).stem) == _composed(Path(wanted).stem)]
    closest = same_name or same_stem or alike
    return closest[0] if len(closest) == 1 else None


@lru_cache(maxsize=256)
def _listing(folder: Path, _modified: int) -> dict[str, list[str]]:
    """By folded name. It is cached, since every row of a table may need it."""
    names = defaultdict(list)
    for path in folder.iterdir():
        names[normalized_name(path.name)].append(path.name)
    return names


METADATA = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.json", "metadata.parquet")
CAPTION_SUFFIXES = (".txt", ".caption")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def folders_between(top: Path, file: Path) -> tuple[str, ...]:
    return file.parent.relative_to(top).parts if file.is_relative_to(top) else ()


def read_sidecars(found: FoundImage, image: Path, suffixes: Collection[str]) -> list[Path]:
    """Captions `found` from a.txt or a.png.txt beside a.png, and returns the files that it read."""
    names = [image.with_name(stem + suffix) for suffix in suffixes for stem in (image.stem, image.name)]
    files = [file for file in map(find_file, names) if file]
    for file in files:
        try:
            with file.open(encoding="utf-8-sig") as text:
                found.add_caption(text.read(MAX_CAPTION_CHARACTERS + 1))
        except UnicodeDecodeError:
            found.problem = f"{file.name} is not UTF-8 text; save it with that encoding"
        except OSError as error:
            found.problem = f"{file.name} can't be read ({error.strerror})"
    if len(set(found.captions)) > 1:
        found.problem = f"{' and '.join(file.name for file in files)} give it different captions; keep one"
    del found.captions[1:]
    return files


# MERGED data.images.masks: Tells the loss masks that other trainers keep among images from the images themselves.

_ONETRAINER = ("-masklabel", "-condlabel")
_MASK_OF = re.compile(r"(.+)[-_. ]mask|mask[-_. ](.+)")
_MASK_FOLDER = re.compile(r"(.+[-_ ])?masks?([-_ ](images|imgs?))?|conditioning([-_ ](images|data))?")


class Masks:
    """Of the images under `top`. The names of the folders above that say nothing about them."""

    def __init__(self, images: Iterable[Path], top: Path) -> None:
        self._top = top
        plain = [image for image in images if not self._in_mask_folder(image)]
        self._stems = {normalized_name(name) for image in plain for name in (image.stem, image.name)}

    def includes(self, image: Path, has_caption: bool) -> bool:
        """A photo may show a mask, so most names count only where they lead to another image, and have no caption."""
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


# MERGED data.images.kohya: What a folder that was made for kohya's sd-scripts says about its images, by its names and
# its dataset.toml.

KOHYA_NAME = re.compile(r"([1-9][0-9]{0,2}|1000)_(.+)")  # 001_intro and 2024_holiday are ordinary names
MAX_TOML_BYTES = 1_000_000
_CLASS_FOLDER = re.compile(r"reg(ulari[sz]ation)?([-_ ]?(images|imgs?|data))?|class[-_ ]?(images|imgs?)")


def apply_kohya_name(found: FoundImage, image: Path, top: Path) -> str | None:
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
        return any(_CLASS_FOLDER.fullmatch(normalized_name(name)) for name in folders_between(self._top, image))

    def caption_suffixes(self, image: Path) -> tuple[str, ...]:
        named = sorted({subset.caption_extension for subset in self._of(image) if subset.caption_extension})
        return tuple(named) or CAPTION_SUFFIXES

    def _of(self, image: Path) -> Iterator[_Subset]:
        """Only the ends of the paths are compared, since image_dir is often one on another machine."""
        if self._subsets:
            folder = [normalized_name(name) for name in folders_between(self._top, image) or [self._top.resolve().name]]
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
                folder=[normalized_name(name) for name in PureWindowsPath(keys["image_dir"]).parts or here],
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
