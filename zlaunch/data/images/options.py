"""How an image trains: the spec's settings, under those of its entry or its kohya subset."""

import json
import math
from functools import lru_cache
from typing import NamedTuple, Self

from zlaunch.data.images.decode import BUCKET_STEP, Size, bucket_sizes, nearest
from zlaunch.spec.schema import DataSpec

# These keys of the spec's `data` are options under the same name.
SPEC_OPTIONS = ("buckets", "flip", "caption_dropout", "shuffle_tags", "keep_tags", "tag_dropout", "trigger")


class ImageOptions(NamedTuple):
    """An image stores the fields that it has values of its own for, so their names never change."""

    resolutions: tuple[Size, ...] = ()
    buckets: bool = True
    bucket_step: int | None = None
    shortest_side: int = 0
    longest_side: float = math.inf
    never_enlarge: bool = False
    flip: bool = False
    caption_dropout: float = 0
    captionless_epochs: int = 0  # Every so many epochs, all captions are dropped.
    shuffle_tags: bool = False
    keep_tags: int = 0
    tag_dropout: float = 0
    separator: str = ","
    keep_separator: str = ""  # The tags before it, and after a second one, stay in place.
    secondary_separator: str = ""  # It joins tags that are shuffled and dropped as one.
    wildcards: bool = False
    trigger: str | None = None

    @classmethod
    def of(cls, data: DataSpec, own: str) -> Self:
        """The spec's options under an image's `own`, which are JSON."""
        values = {name: getattr(data, name) for name in SPEC_OPTIONS} | {"resolutions": squares(data.resolutions)}
        values |= json.loads(own or "{}")
        return cls(**values | {"resolutions": tuple(map(tuple, values["resolutions"]))})

    def without_augmentation(self) -> Self:
        return self._replace(flip=False, caption_dropout=0, captionless_epochs=0, shuffle_tags=False, tag_dropout=0)

    def bucket_of(self, original: Size, resolution: Size, multiple: int) -> Size:
        """The size at which an image trains."""
        sizes = self.buckets_at(resolution, multiple)
        bucket = sizes[nearest(original, sizes)]
        if not (self.buckets and self.never_enlarge):
            return bucket
        step = math.lcm(self.bucket_step or BUCKET_STEP, multiple)
        width, height = (
            side if has >= side else _rounded_down(has, step, multiple)
            for has, side in zip(original, bucket, strict=True)
        )
        return width, height

    @lru_cache(maxsize=256)  # noqa: B019 (a tuple of a few numbers)
    def buckets_at(self, resolution: Size, multiple: int) -> list[Size]:
        if not self.buckets:
            return [resolution]
        sizes = dict.fromkeys([resolution, *bucket_sizes(side_of(resolution, multiple), multiple, self.bucket_step)])
        allowed = [size for size in sizes if self.shortest_side <= min(size) and max(size) <= self.longest_side]
        return allowed or [resolution]


def squares(sides: int | list[int]) -> list[Size]:
    return [(side, side) for side in ([sides] if isinstance(sides, int) else sorted(set(sides)))]


def side_of(resolution: Size, multiple: int) -> int:
    """The side of the square that has about this area."""
    return math.isqrt(math.prod(resolution)) // multiple * multiple


def _rounded_down(side: int, step: int, multiple: int) -> int:
    return side // step * step or max(multiple, side // multiple * multiple)
