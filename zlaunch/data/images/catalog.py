"""Finds an image's file, checks it before training, and lists all images in an Arrow file that the ranks map."""

import itertools
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.feather
from PIL import Image

from zlaunch.cache import cache_folder, digest_of, file_digest, writing_cache
from zlaunch.data.images.decode import FILE_BYTES, MAX_BYTES, BadImage, Size, checked_size, decode
from zlaunch.data.prefetch import prefetch
from zlaunch.errors import CacheLost, UsageError, ZlaunchError
from zlaunch.files import atomic_write
from zlaunch.host import usable_cpus

MAX_CAPTION_CHARACTERS = 100_000
TRIGGER = "[trigger]"  # ai-toolkit replaces this placeholder.

MOST_PROBLEMS_SHOWN = 20
NO_CAPTION = "it has no caption"


@dataclass
class FoundImage:
    """An image as its source lists it, before anything has been checked."""

    where: str
    content: Path | bytes
    captions: list[str] = field(default_factory=list)  # One of them is chosen each time.
    folder_caption: str = ""
    repeats: int = 1
    problem: str = ""
    companions: list[Path] = field(default_factory=list)  # the images in its row's other columns, such as its mask

    def add_caption(self, text: str) -> None:
        """Adds a caption without its line breaks and runs of spaces, which are only how it was saved."""
        if len(text) > MAX_CAPTION_CHARACTERS:
            self.problem = f"its caption has over {MAX_CAPTION_CHARACTERS:,} characters"
        elif "\0" in text:
            self.problem = "its caption is not UTF-8 text"
        elif TRIGGER in text.lower():
            self.problem = f"its caption has the placeholder {TRIGGER}; write your trigger word in its place"
        elif caption := " ".join(text.split()):
            self.captions.append(caption)


class ImageRecord(NamedTuple):
    """An image that has been checked. It is one row of a catalog."""

    path: bytes  # A file's name need not be text.
    digest: str  # empty for a class image that the model is yet to generate
    width: int
    height: int
    captions: list[str]
    repeats: int = 1

    @property
    def file(self) -> Path:
        return Path(os.fsdecode(self.path))

    @property
    def size(self) -> Size:
        return self.width, self.height

    def open(self, resize: Callable[[Image.Image], Image.Image] = Image.Image.copy) -> Image.Image:
        try:
            with _read(self.file) as content:
                if self.digest and digest_of(content) != self.digest:
                    raise BadImage("it has changed since the run began")
                return decode(content, resize)
        except BadImage as error:
            if self.file.is_relative_to(cache_folder()):  # a class image, or one from a table
                raise CacheLost(f"{self.file} has gone from the cache, or can't be read.") from None
            raise ZlaunchError(
                f"{self.file} can no longer be read: {error}. Leave the data alone while it trains."
            ) from None


class Catalog:
    """The images that `write_catalog` has listed."""

    def __init__(self, path: str) -> None:
        self._table = pyarrow.feather.read_table(path, memory_map=True)

    def __len__(self) -> int:
        return self._table.num_rows

    def __getitem__(self, row: int) -> ImageRecord:
        return ImageRecord(**self._table.slice(row, 1).to_pylist()[0])

    def column(self, name: str) -> list[Any]:
        return self._table.column(name).to_pylist()


def write_catalog(images: list[ImageRecord]) -> str:
    table = pyarrow.table(dict(zip(ImageRecord._fields, map(list, zip(*images, strict=True)), strict=True)))
    path = cache_folder() / "catalogs" / f"{digest_of(repr(images))}.arrow"
    with writing_cache(), atomic_write(path) as draft:
        pyarrow.feather.write_feather(table, str(draft), compression="uncompressed")
    return str(path)


def check_images(found: Iterable[FoundImage], prompt: str | None, key: str) -> tuple[list[ImageRecord], Counter[str]]:
    """Checks the images, and counts where their captions came from. `prompt` is for those that have none."""
    images: list[ImageRecord] = []
    problems: list[tuple[str, str]] = []
    origins: Counter[str] = Counter()

    def checked(one: FoundImage) -> tuple[FoundImage, ImageRecord | str]:
        try:
            return one, _checked(one, one.captions or [prompt or one.folder_caption])
        except BadImage as error:
            return one, str(error)

    for one, outcome in prefetch(checked, found, threads=min(32, usable_cpus())):
        if isinstance(outcome, str):
            problems.append((one.where, outcome))
        else:
            images.append(outcome)
            origins["their own" if one.captions else "the prompt" if prompt else "their folder's name"] += 1
    if problems:
        raise UsageError(_problem_list(problems, len(images), key), key)
    if not images:
        raise UsageError("there are no images here. Give a place that has some.", key)
    return images, origins


def cached_image(content: bytes) -> Path:
    """A file in the cache for an image from a table. Ranks read images in any order, which Parquet is bad at."""
    digest = digest_of(content)
    path = cache_folder() / "images" / digest
    if not path.exists() or file_digest(path) != digest:
        with writing_cache(), atomic_write(path) as draft:
            draft.write_bytes(content)
    return path


def _checked(found: FoundImage, captions: list[str]) -> ImageRecord:
    if found.problem:
        raise BadImage(found.problem)
    with nullcontext(found.content) if isinstance(found.content, bytes) else _read(found.content) as content:
        size = checked_size(content)
        digest = digest_of(content)
    if not all(captions):
        raise BadImage(NO_CAPTION)
    path = found.content.resolve() if isinstance(found.content, Path) else cached_image(content)
    return ImageRecord(os.fsencode(path), digest, *size, captions, found.repeats)


@contextmanager
def _read(path: Path) -> Iterator[bytes]:
    try:
        if not path.is_file():
            raise BadImage("there is no such file")
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise BadImage(f"it is larger than {MAX_BYTES // 10**9} GB; scale it down")
        with FILE_BYTES.taking(size):
            yield path.read_bytes()
    except OSError as error:
        raise BadImage(f"it can't be read ({error.strerror})") from None


def _problem_list(problems: list[tuple[str, str]], sound: int, key: str) -> str:
    lines = [f"{len(problems):,} of {len(problems) + sound:,} images can't be used. Fix or remove them:"]
    lines += [f"  {where}: {problem}." for where, problem in problems[:MOST_PROBLEMS_SHOWN]]
    if len(problems) > MOST_PROBLEMS_SHOWN:
        lines.append(f"  ... and {len(problems) - MOST_PROBLEMS_SHOWN:,} more.")
    if any(problem == NO_CAPTION for _, problem in problems):
        prompt = "data.prior.prompt" if key == "data.prior.path" else "data.prompt"
        lines.append(
            "A caption is a .txt file of the image's name, or the `text` of its row (see data.columns). "
            f"{prompt} captions all images that have none."
        )
    return "\n".join(lines)


def find_file(*paths: Path) -> Path | None:
    """The first of `paths` that is a file, or else one that differs only in letter case or Unicode normalization.

    A name may have been typed, or saved on a system that ignores those.
    """
    candidates = itertools.chain(paths, filter(None, map(_as_stored, paths)))
    return next(filter(os.path.isfile, candidates), None)  # Path.is_file raises on an overlong name.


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
    """The folder's name that is closest to `wanted`. It is None for a tie, since either could be the wrong image."""
    try:
        alike = _names_in(folder.absolute(), folder.stat().st_mtime_ns).get(normalized_name(wanted), [])
    except (OSError, ValueError):
        return None
    if wanted in alike:
        return wanted
    same_name = [name for name in alike if _composed(name) == _composed(wanted)]
    same_stem = [name for name in alike if _composed(Path(name).stem) == _composed(Path(wanted).stem)]
    closest = same_name or same_stem or alike
    return closest[0] if len(closest) == 1 else None


@lru_cache(maxsize=256)
def _names_in(folder: Path, _modified: int) -> dict[str, list[str]]:
    """A folder's names by their normalized form. It is cached, since every row of a table may need it."""
    names = defaultdict(list)
    for path in folder.iterdir():
        names[normalized_name(path.name)].append(path.name)
    return names
