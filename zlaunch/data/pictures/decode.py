"""A picture file as people have it, to upright sRGB pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

Size = tuple[int, int]  # width, height

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif")
_READABLE = set(Image.registered_extensions().values())  # older Pillows have no AVIF
FORMATS = tuple(name for name in ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF") if name in _READABLE)
MAX_PIXELS = 150_000_000
MAX_BYTES = 1_000_000_000
_TOO_LARGE = f"it has over {MAX_PIXELS // 10**6} megapixels; scale it down"
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


class BadPicture(Exception):
    """What is wrong with a picture. The caller adds which one it is."""


def checked_size(content: bytes) -> Size:
    """The upright size, once all of the file is known to decode."""
    with _opened(content) as picture:
        if picture.format == "TIFF":
            picture.load()  # Pillow turns it upright by itself, and version 10 has its true size only now
        width, height = picture.size
        turned = picture.format != "TIFF" and picture.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        picture.draft(None, (1, 1))  # a JPEG is still read to its end, but far faster
        _in_8_bits(ImageOps.exif_transpose(picture))
    return (height, width) if turned else (width, height)


def decode(content: bytes) -> Image.Image:
    """What is transparent turns white. Of an animation, the first frame."""
    with _opened(content) as opened:
        profile = opened.info.get("icc_profile")
        picture = _in_8_bits(ImageOps.exif_transpose(opened))
        alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
        colours = _in_srgb(picture if picture.mode in ("L", "CMYK") else picture.convert("RGB"), profile)
    return Image.composite(colours, Image.new("RGB", colours.size, "white"), alpha) if alpha else colours


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise BadPicture(_TOO_LARGE)
            yield picture
    except Image.DecompressionBombError:
        raise BadPicture(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        if content.startswith(b"version https://git-lfs"):
            raise BadPicture("it is a Git LFS pointer; run git lfs pull") from None
        raise BadPicture(f"it is no picture of a known format ({', '.join(FORMATS)})") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadPicture(f"it is damaged or cut short ({error})") from None


def _in_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, which leaves a white picture."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    values, white = np.asarray(picture, dtype=np.float32), 1 if picture.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise BadPicture(f"its values do not lie between 0 and {white}; save it with 8 or 16 bits")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def _in_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers pass over a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    return picture.convert("RGB")
