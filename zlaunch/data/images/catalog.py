"""Finds an image's file, checks it before training, and lists all images in an Arrow file that the ranks map."""

import itertools
import json
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.feather
from PIL import Image

from zlaunch.cache import cache_folder, digest_of, file_digest, remembered_digest, writing_cache
from zlaunch.data.images.clips import HDR, HDR_ADVICE, ClipLengths, checked_clip, frames_in, is_clip, read_frames
from zlaunch.data.images.decode import FILE_BYTES, MAX_BYTES, BadImage, Resize, Size, checked_size, decode, decode_mask
from zlaunch.data.prefetch import prefetch
from zlaunch.errors import CacheLost, UsageError, ZlaunchError
from zlaunch.files import atomic_write
from zlaunch.host import usable_cpus
from zlaunch.spec.schema import TRIGGER, DataSpec

MAX_CAPTION_CHARACTERS = 100_000
CAPTION_SUFFIXES = (".txt", ".caption")
SHAPE_TOLERANCE = 0.02  # A mask or a control of another size may differ so much in aspect ratio, from rounding.
MOST_LABELS = 8  # A mask with no brighter shade holds class numbers, not weights.

CONTROL_FIELDS = ("path", "digest", "width", "height")

MOST_PROBLEMS_SHOWN = 20
CHANGED = "it has changed since the run began"
NO_CAPTION = "it has no caption"
LONG_CAPTION = f"its caption has over {MAX_CAPTION_CHARACTERS:,} characters"
OWN = "their own"
PROMPT = "the prompt"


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
    fallback: tuple[str, str] | None = None  # a caption that comes before `data.prompt`, after the name of its origin
    affixes: tuple[str, str] = "", ""  # what goes before and after each caption
    options: dict[str, Any] = field(default_factory=dict)  # its own values of `ImageOptions`
    mask: Path | None = None
    has_alpha_mask: bool = False
    is_class: bool = False
    stored_name: str = ""  # what a table that holds the image calls it
    control_cells: dict[str, list["FoundImage"]] = field(default_factory=dict)  # by the column's name in `data.control`
    controls: list["FoundImage"] = field(default_factory=list)
    spare_columns: list[str] = field(default_factory=list)  # Its row holds pictures there, which nothing uses.

    @property
    def control_files(self) -> list[Path]:
        """The files that its row names as controls."""
        return [one.content for cell in self.control_cells.values() for one in cell if isinstance(one.content, Path)]

    @property
    def name(self) -> str:
        return self.content.name if isinstance(self.content, Path) else self.stored_name

    def add_caption(self, text: str) -> None:
        """Adds a caption without its line breaks and runs of spaces, which are only how it was saved."""
        if len(text) > MAX_CAPTION_CHARACTERS:
            self.problem = LONG_CAPTION
        elif "\0" in text:
            self.problem = "its caption is not UTF-8 text"
        elif caption := " ".join(text.split()):
            self.captions.append(caption)

    def sidecar_text(self, image: Path, suffixes: Collection[str]) -> tuple[str, list[Path]]:
        """The text of a.txt or a.png.txt beside a.png, and the files that were read."""
        names = [image.with_name(stem + suffix) for suffix in suffixes for stem in (image.stem, image.name)]
        files = [file for file in map(find_file, names) if file]
        texts = []
        for file in files:
            try:
                with file.open(encoding="utf-8-sig") as opened:
                    texts.append(opened.read(MAX_CAPTION_CHARACTERS + 1))
            except UnicodeDecodeError:
                self.problem = f"{file.name} is not UTF-8 text; save it with that encoding"
            except OSError as error:
                self.problem = f"{file.name} can't be read ({error.strerror})"
        if len({" ".join(text.split()) for text in texts} - {""}) > 1:
            self.problem = f"{' and '.join(file.name for file in files)} give it different captions; keep one"
        return max(texts, key=len, default=""), files

    @property
    def own_options(self) -> str:
        """Its options as an `ImageRecord` holds them."""
        return json.dumps(self.options, sort_keys=True) if self.options else ""


class ImageRecord(NamedTuple):
    """An image that has been checked. It is one row of a catalog."""

    path: bytes  # A file's name need not be text.
    digest: str  # empty for a class image that the model is yet to generate
    width: int
    height: int
    captions: list[str]
    repeats: int = 1
    options: str = ""  # its own values of `ImageOptions`, as JSON
    mask: bytes = b""  # the path of its mask; its own path, if that is its alpha channel
    mask_digest: str = ""
    controls: tuple["ImageRecord", ...] = ()  # its pictures of `data.control`
    seconds: float = 0.0  # the length of a clip; 0 for a still
    fps: float = 0.0  # a clip's own, on average

    @property
    def has_alpha_mask(self) -> bool:
        return self.mask == self.path

    @property
    def is_clip(self) -> bool:
        return self.seconds > 0

    @property
    def file(self) -> Path:
        return Path(os.fsdecode(self.path))

    @property
    def size(self) -> Size:
        return self.width, self.height

    def open(self, resize: Resize = Image.Image.copy) -> Image.Image:
        """The image, or a clip's first frame."""
        if self.is_clip:
            (first,) = self.open_frames(1, 1, resize)
            return first
        with _unchanged(self.file, self.digest) as content:
            return decode(content, resize, whitens=not self.has_alpha_mask)

    def open_frames(self, count: int, fps: float, resize: Resize = Image.Image.copy) -> Iterator[Image.Image]:
        """A clip's first frames at this frame rate. A clip is never read into memory whole."""
        with _during_the_run(self.file):
            yield from read_frames(self.file, count, fps, resize)
            if remembered_digest(self.file) != self.digest:  # It comes last, to show a change during the reading too.
                raise BadImage(CHANGED)

    def open_as_mask(self, resize: Resize = Image.Image.copy) -> Image.Image:
        with _unchanged(self.file, self.digest) as content:
            return decode_mask(content, False, resize)

    def open_mask(self, resize: Resize = Image.Image.copy) -> Image.Image:
        with _unchanged(Path(os.fsdecode(self.mask)), self.mask_digest) as content:
            return decode_mask(content, self.has_alpha_mask, resize)


@contextmanager
def _unchanged(file: Path, digest: str) -> Iterator[bytes]:
    """The content of a file that was checked before the run."""
    with _during_the_run(file), read_picture(file) as content:
        if digest and digest_of(content) != digest:
            raise BadImage(CHANGED)
        yield content


@contextmanager
def _during_the_run(file: Path) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        if file.is_relative_to(cache_folder()):  # a class image, or one from a table
            raise CacheLost(f"{file} has gone from the cache, or can't be read.") from None
        raise ZlaunchError(f"{file} can no longer be read: {error}. Leave the data alone while it trains.") from None


class Catalog:
    """The images that `write_catalog` has listed."""

    def __init__(self, path: str) -> None:
        self._table = pyarrow.feather.read_table(path, memory_map=True)

    def __len__(self) -> int:
        return self._table.num_rows

    def __getitem__(self, row: int) -> ImageRecord:
        values = self._table.slice(row, 1).to_pylist()[0]
        controls = tuple(ImageRecord(**control, captions=[]) for control in values["controls"])
        return ImageRecord(**values | {"controls": controls})

    def column(self, name: str) -> list[Any]:
        return self._table.column(name).to_pylist()


def write_catalog(images: list[ImageRecord]) -> str:
    columns = dict(zip(ImageRecord._fields, map(list, zip(*images, strict=True)), strict=True))
    columns["controls"] = [
        [{name: getattr(control, name) for name in CONTROL_FIELDS} for control in image.controls] for image in images
    ]
    table = pyarrow.table(columns)
    path = cache_folder() / "catalogs" / f"{digest_of(repr(images))}.arrow"
    with writing_cache(), atomic_write(path) as draft:
        pyarrow.feather.write_feather(table, str(draft), compression="uncompressed")
    return str(path)


def check_images(
    found: Iterable[FoundImage], data: DataSpec, key: str, clips: ClipLengths | None = None
) -> tuple[list[ImageRecord], Counter[str]]:
    """Checks the images, their masks and their controls, and counts where their captions came from.

    Without `clips`, every file is taken for a still.
    """
    images: list[ImageRecord] = []
    problems: list[tuple[str, str]] = []
    origins: Counter[str] = Counter()

    def checked(one: FoundImage) -> tuple[FoundImage, ImageRecord | str]:
        try:
            return one, _checked(one, data, clips)
        except BadImage as error:
            return one, str(error)

    for one, outcome in prefetch(checked, found, threads=min(32, usable_cpus())):
        if isinstance(outcome, str):
            problems.append((one.where, outcome))
        else:
            images.append(outcome)
            origins[_captions(one, data)[0]] += 1
    if problems:
        raise UsageError(problem_list(problems, len(images), key, "files" if clips else "images"), key)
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


def _captions(found: FoundImage, data: DataSpec) -> tuple[str, list[str]]:
    """Where the image's captions come from, and what they are."""
    if found.captions:
        return OWN, found.captions
    prompt = data.prior and data.prior.prompt if found.is_class else data.prompt
    trigger = None if found.is_class else data.trigger
    choices = [(PROMPT, prompt), ("their folder's name", found.folder_caption), ("the trigger", trigger)]
    for origin, caption in [found.fallback, *choices] if found.fallback else choices:
        if caption:
            return origin, [caption]
    raise BadImage(NO_CAPTION)


def _checked(found: FoundImage, data: DataSpec, clips: ClipLengths | None) -> ImageRecord:
    if found.problem:
        raise BadImage(found.problem)
    image = (clips and _checked_clip(found, clips)) or _checked_still(found, data)
    prefix, suffix = found.affixes
    captions = [" ".join(filter(None, (prefix, caption, suffix))) for caption in _captions(found, data)[1]]
    if not data.trigger and any(map(TRIGGER.search, captions)):
        raise BadImage("its caption has the placeholder [trigger]; set data.trigger to the word that goes there")
    captions = [TRIGGER.sub(lambda _: data.trigger or "", caption) for caption in captions]
    image = image._replace(captions=captions, repeats=found.repeats, options=found.own_options)
    image = image._replace(controls=tuple(_checked_control(control, data) for control in found.controls))
    if not found.mask:
        return image
    try:
        with read_picture(found.mask) as content:
            _checked_mask(content, False, image.size, data)
            return image._replace(mask=os.fsencode(found.mask.resolve()), mask_digest=digest_of(content))
    except BadImage as error:
        raise BadImage(f"of its mask {found.mask}: {error}") from None


def _checked_still(found: FoundImage, data: DataSpec) -> ImageRecord:
    with nullcontext(found.content) if isinstance(found.content, bytes) else read_picture(found.content) as content:
        size = checked_size(content)
        is_cut_out = found.has_alpha_mask and _checked_mask(content, True, size, data)
        file = found.content.resolve() if isinstance(found.content, Path) else cached_image(content)
        image = ImageRecord(os.fsencode(file), digest_of(content), *size, [])
    return image._replace(mask=image.path, mask_digest=image.digest) if is_cut_out else image


def _checked_clip(found: FoundImage, lengths: ClipLengths) -> ImageRecord | None:
    """None if the file is no clip. A clip is streamed, so it may be of any size."""
    file = found.content if isinstance(found.content, Path) else cached_image(found.content)
    if not (os.path.isfile(file) and is_clip(file)):  # noqa: PTH113 (Path.is_file raises on an overlong name.)
        return None
    if found.has_alpha_mask:
        raise BadImage("a clip's transparency can't be its mask; give it a picture as the mask of all its frames")
    clip = checked_clip(file, lengths)
    if not lengths.longest_in(clip.seconds):
        raise BadImage(
            f"it is too short: {clip.seconds:.2f} seconds are {frames_in(clip.seconds, lengths.fps)} frames at "
            f"{lengths.fps:g} fps, and the shortest of data.frames is {lengths.frames[0]}"
        )
    path = os.fsencode(file.resolve())
    return ImageRecord(path, remembered_digest(file), *clip.size, [], seconds=clip.seconds, fps=clip.fps)


def _checked_control(found: FoundImage, data: DataSpec) -> ImageRecord:
    try:
        if found.problem:
            raise BadImage(found.problem)
        return _checked_still(found, data)
    except BadImage as error:
        raise BadImage(f"of its control {found.where}: {error}") from None


def shape_problem(partner: Size, image: Size) -> str | None:
    """Says so if a mask or a control can't be laid over its image."""
    if abs(partner[0] * image[1] / (partner[1] * image[0]) - 1) <= SHAPE_TOLERANCE:
        return None
    return f"it is {partner[0]}x{partner[1]}, and the image {image[0]}x{image[1]}; give them one shape"


def _checked_mask(content: bytes, is_alpha: bool, size: Size, data: DataSpec) -> bool:
    """Checks the mask of an image of this size, and returns whether it hides anything."""
    mask = decode_mask(content, is_alpha)
    if problem := shape_problem(mask.size, size):
        raise BadImage(problem)
    shades = [shade for shade, count in enumerate(mask.histogram()) if count]
    if 0 < shades[-1] <= MOST_LABELS:
        raise BadImage(f"its brightest shade is {shades[-1]} of 255, as in a label map; make white what should train")
    if not (shades[-1] or data.unmasked_weight):
        raise BadImage(f"it is all {'transparent' if is_alpha else 'black'}, so nothing of the image would train")
    return shades[0] < 255


@contextmanager
def read_picture(path: Path) -> Iterator[bytes]:
    try:
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            raise BadImage("there is no such file")
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise BadImage(f"it is larger than {MAX_BYTES // 10**9} GB; scale it down")
        with FILE_BYTES.taking(size):
            yield path.read_bytes()
    except OSError as error:
        raise BadImage(f"it can't be read ({error.strerror})") from None


def problem_list(problems: list[tuple[str, str]], sound: int, key: str, kind: str = "images") -> str:
    lines = [f"{len(problems):,} of {len(problems) + sound:,} {kind} can't be used. Fix or remove them:"]
    lines += [f"  {where}: {problem}." for where, problem in problems[:MOST_PROBLEMS_SHOWN]]
    if len(problems) > MOST_PROBLEMS_SHOWN:
        lines.append(f"  ... and {len(problems) - MOST_PROBLEMS_SHOWN:,} more.")
    if any(problem == NO_CAPTION for _, problem in problems):
        prompt = "data.prior.prompt" if key == "data.prior.path" else "data.prompt"
        lines.append(
            "A caption is a .txt file of the image's name, or the `text` of its row (see data.columns). "
            f"{prompt}, or class_tokens in kohya's config, captions all images that have none."
        )
        if key == "data.path" and kind == "images":
            lines.append("The pictures that an edit or a ControlNet starts from need none, and go in data.control.")
    if any(problem == HDR for _, problem in problems):
        lines.append(HDR_ADVICE)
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
