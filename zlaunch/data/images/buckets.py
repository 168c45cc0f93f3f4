"""The few sizes that images are brought to, so that those of one size make a batch."""

import math
from typing import NamedTuple

from PIL import Image, ImageOps

from zlaunch.data.images.decode import Size

USUAL_STEP = 64


def bucket_sizes(resolution: int, multiple: int) -> list[Size]:
    """From the square to 4:1 either way, each with at most the square's area, and sides divisible by `multiple`."""
    step = multiple * max(1, min(USUAL_STEP, resolution // 8) // multiple)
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
