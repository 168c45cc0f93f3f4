"""Decodes an image file to upright sRGB pixels, and crops it to one of the few bucket sizes that make a batch."""

import io
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageOps

from zlaunch.compat.versions import install_command

Size = tuple[int, int]  # width, height
Resize = Callable[[Image.Image], Image.Image]

HEIC_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES: tuple[str, ...] = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif")
if find_spec("pi_heif"):
    import pi_heif

    pi_heif.register_heif_opener()
    SUFFIXES += HEIC_SUFFIXES
    HEIC_ADVICE = "damaged or in a codec that can't be read; convert to JPEG or PNG"
else:
    HEIC_ADVICE = f"read only after `{install_command('pi-heif')}`"
_READABLE = set(Image.registered_extensions().values())  # Older Pillows have no AVIF.
FORMATS = tuple(name for name in ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF") if name in _READABLE)
MAX_PIXELS = 150_000_000
MAX_BYTES = 1_000_000_000
LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "it is a Git LFS pointer; run git lfs pull"
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError)
_TOO_LARGE = f"it has over {MAX_PIXELS // 10**6} megapixels; scale it down"
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

BUCKET_STEP = 64  # pixels between the sides of neighbouring buckets
CLIP_BUCKET_STEP = 32  # It gives the sizes that video models were trained at, such as 832x480.


class BadImage(Exception):
    """What is wrong with an image. The caller adds which one it is."""


class DecodeBudget:
    """A semaphore whose holders take different amounts. They are served in turn, so a large one never starves."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._free = total
        self._turn = threading.Lock()
        self._returned = threading.Condition()

    @contextmanager
    def taking(self, amount: int) -> Iterator[None]:
        amount = min(amount, self._total)
        with self._turn, self._returned:
            self._returned.wait_for(lambda: self._free >= amount)
            self._free -= amount
        try:
            yield
        finally:
            with self._returned:
                self._free += amount
                self._returned.notify()


# All of a process's threads together hold no more than the largest image would alone.
FILE_BYTES = DecodeBudget(MAX_BYTES)
_PIXELS = DecodeBudget(MAX_PIXELS)
# glibc keeps freed blocks of under 32 MB in each thread's own heap, and Pillow's are 16 MB by default.
Image.core.set_block_size(64 << 20)


def is_image(path: Path) -> bool:
    """Whether the file is one to train on. HEIF is a container for many codecs, so its name alone does not tell."""
    if path.suffix.lower() in HEIC_SUFFIXES and "HEIF" in FORMATS:
        try:
            Image.open(path, formats=FORMATS).close()
        except Image.DecompressionBombError:
            return True  # The check refuses it by name.
        except _DECODING_ERRORS:
            return False
    return path.suffix.lower() in SUFFIXES


def animation_of(path: Path) -> str | None:
    """The format of an animated image, "" for a still, and None for a file that is no image."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            is_animated = image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False)
            return str(image.format) if is_animated else ""
    except (Image.DecompressionBombError, IndexError, *_DECODING_ERRORS):  # A GIF that is cut short gives IndexError.
        return None


def checked_size(content: bytes) -> Size:
    """The image's upright size, once all of the file is known to decode."""
    with _opened(content) as image:
        stored = image.size
        image.draft(None, (1, 1))  # A JPEG is still read to its end, but far faster.
        with _loaded(image):
            _in_8_bits(image)
            if image.format == "TIFF":
                return image.size  # Pillow has turned it upright.
            turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    return (stored[1], stored[0]) if turned else stored


def decode(content: bytes, resize: Resize = Image.Image.copy, whitens: bool = True) -> Image.Image:
    """The image in RGB, with what is transparent turned white if it `whitens`. An animation gives its first frame.

    `resize` returns a new image. It is called here, so that the full-sized one is freed before another is decoded.
    """
    with _opened(content) as image, _loaded(image):
        return resize(_in_rgb(image, whitens))


def decode_mask(content: bytes, is_alpha: bool, resize: Resize = Image.Image.copy) -> Image.Image:
    """A grey mask: the image's alpha, or its brightest channel, with what is transparent turned black."""
    with _opened(content) as image, _loaded(image):
        ImageOps.exif_transpose(image, in_place=True)
        *colours, alpha = _in_mode(_in_8_bits(image), "RGBA").split()
        return resize(alpha if is_alpha else ImageChops.multiply(reduce(ImageChops.lighter, colours), alpha))


def bucket_step(resolution: int, multiple: int, widest: int) -> int:
    return multiple * max(1, min(widest, resolution // 8) // multiple)


def bucket_sizes(resolution: int, multiple: int, widest_step: int = BUCKET_STEP) -> list[Size]:
    """The buckets from the square to 4:1 either way, of at most the square's area and divisible by `multiple`."""
    step = bucket_step(resolution, multiple, widest_step)
    shorts = range(math.ceil(resolution / 2 / step) * step, resolution, step)
    wide = [(resolution**2 // short // step * step, short) for short in shorts]
    return [(resolution, resolution), *(size for long, short in wide for size in ((long, short), (short, long)))]


def nearest(size: Size, buckets: list[Size]) -> int:
    """The index of the bucket that crops least."""
    return min(range(len(buckets)), key=lambda at: abs(math.log(size[0] * buckets[at][1] / size[1] / buckets[at][0])))


class Crop(NamedTuple):
    """The middle of an image that was scaled to cover its bucket. Places are in the scaled image's pixels."""

    original: Size
    size: Size

    @property
    def scale(self) -> float:
        return max(wanted / has for wanted, has in zip(self.size, self.original, strict=True))

    @property
    def corner(self) -> tuple[int, int]:
        left, top = (round((has * self.scale - side) / 2) for side, has in zip(self.size, self.original, strict=True))
        return left, top

    def of(self, image: Image.Image) -> Image.Image:
        return ImageOps.fit(image, self.size, Image.Resampling.LANCZOS)

    def over(self, picture: Image.Image) -> Image.Image:
        """The same part of a picture that lies over the image, edge on edge, though their shapes differ a little."""
        (width, height), (wide, high) = self.original, self.size
        if picture.width * height == picture.height * width:
            return self.of(picture)
        left = picture.width * max(0, 1 - wide / (width * self.scale)) / 2
        top = picture.height * max(0, 1 - high / (height * self.scale)) / 2
        box = left, top, picture.width - left, picture.height - top
        return picture.resize(self.size, Image.Resampling.LANCZOS, box)


def _in_rgb(opened: Image.Image, whitens: bool) -> Image.Image:
    profile = opened.info.get("icc_profile")
    ImageOps.exif_transpose(opened, in_place=True)
    image = _in_8_bits(opened)
    alpha = _in_mode(image, "RGBA").getchannel("A") if whitens and image.has_transparency_data else None
    colours = _in_srgb(image if image.mode in ("L", "CMYK") else _in_mode(image, "RGB"), profile)
    if alpha:
        colours.paste("white", mask=ImageOps.invert(alpha))
    return colours


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """The image in that mode, without the copy that `convert` makes if it has the mode already."""
    return image if image.mode == mode else image.convert(mode)


@contextmanager
def _loaded(image: Image.Image) -> Iterator[None]:
    with _PIXELS.taking(image.width * image.height), closing(image):
        image.load()
        yield


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadImage(_TOO_LARGE)
            yield image
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        if content.startswith(LFS_POINTER):
            raise BadImage(LFS_ADVICE) from None
        if content[4:12] in _HEIC_BRANDS:
            raise BadImage(f"it is a HEIC photo, {HEIC_ADVICE}") from None
        raise BadImage(f"it is no image of a known format ({', '.join(FORMATS)})") from None
    except _DECODING_ERRORS as error:
        raise BadImage(f"it is damaged or cut short ({str(error).strip()})") from None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """The image with 8 bits a channel. Pillow's conversion clips deep grey at 255, which leaves a white image."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.array(image, dtype=np.float32)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise BadImage(f"its values do not lie between 0 and {white}; save it with 8 or 16 bits")
    values *= 255 / white
    return Image.fromarray(values.round(out=values).astype(np.uint8))


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return _in_mode(image, "RGB")
