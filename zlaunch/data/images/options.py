"""How an image trains: the spec's settings, under those of its entry or its kohya subset."""

import json
import math
from functools import lru_cache
from typing import NamedTuple, Self

from zlaunch.data.images.decode import BUCKET_STEP, Size, bucket_sizes, bucket_step, nearest
from zlaunch.spec.schema import DataSpec

# These keys of the spec's `data` are options under the same name.
SPEC_OPTIONS = ("buckets", "flip", "caption_dropout", "shuffle_tags", "keep_tags", "tag_dropout", "trigger")


class ImageOptions(NamedTuple):
    """An image stores the fields that it has values of its own for, so their names never change."""

    resolutions: tuple[Size, ...] = ()
    buckets: bool = True
    bucket_step: int = 0  # This and the next two are 0 where zlaunch chooses.
    shortest_side: int = 0
    longest_side: int = 0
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
    most_frames: int = 0  # of a clip; 0 where `data.frames` alone decides
    widest_step: int = BUCKET_STEP  # the family's, where zlaunch chooses the step

    @classmethod
    def of(cls, data: DataSpec, own: str) -> Self:
        """The spec's options under an image's `own`, which are JSON."""
        values = {name: getattr(data, name) for name in SPEC_OPTIONS} | json.loads(own or "{}")
        sizes = values.pop("resolutions", squares(data.resolutions))
        return cls(tuple((width, height) for width, height in sizes), **values)

    def without_augmentation(self) -> Self:
        return self._replace(flip=False, caption_dropout=0, captionless_epochs=0, shuffle_tags=False, tag_dropout=0)

    def bucket_of(self, original: Size, resolution: Size, multiple: int, limit: float = math.inf) -> Size:
        """The size at which an image trains. The model takes sides that divide by `multiple`, up to `limit`."""
        if not (self.buckets and self.never_enlarge):
            sizes = self.buckets_at(resolution, multiple, limit)
            return sizes[nearest(original, sizes)]
        step = self._step(resolution, multiple)
        scale = min(1, math.sqrt(math.prod(resolution) / math.prod(original)), limit / max(original))
        if scale < 1:  # Scaling the short side to a whole step leaves less of the long one to crop.
            scale = min(scale, _rounded_down(round(min(original) * scale), step, multiple) / min(original))
        width, height = (_rounded_down(round(side * scale), step, multiple) for side in original)
        return width, height

    @lru_cache(maxsize=256)  # noqa: B019 (a tuple of a few numbers)
    def buckets_at(self, resolution: Size, multiple: int, limit: float = math.inf) -> list[Size]:
        if not self.buckets:
            return [resolution]
        is_kohyas = self.bucket_step or self.shortest_side or self.longest_side or resolution[0] != resolution[1]
        if is_kohyas:
            sizes = self._kohya_buckets(resolution, multiple)
        else:
            sizes = bucket_sizes(resolution[0], multiple, self.widest_step)
        return [size for size in sizes if max(size) <= limit]

    def _kohya_buckets(self, resolution: Size, multiple: int) -> list[Size]:
        """A bound on the long side makes the oblong buckets smaller. It does not remove them."""
        step = self._step(resolution, multiple)
        side = side_of(resolution, multiple)
        shortest = max(1, (self.shortest_side or side // 2) // step) * step
        longest = math.ceil(min(self.longest_side or 2 * side, math.prod(resolution) / shortest) / step) * step
        square = min(longest, _rounded_down(side, step, multiple))
        sizes = [(square, square)]
        for one in range(shortest, longest + 1, step):
            if (other := min(longest, math.prod(resolution) // one // step * step)) >= shortest:
                sizes += [(one, other), (other, one)]
        return list(dict.fromkeys(sizes))

    def _step(self, resolution: Size, multiple: int) -> int:
        step = self.bucket_step or bucket_step(side_of(resolution, multiple), multiple, self.widest_step)
        return math.lcm(step, multiple)


def squares(sides: int | list[int]) -> list[Size]:
    return [(side, side) for side in ([sides] if isinstance(sides, int) else sorted(set(sides)))]


def side_of(resolution: Size, multiple: int) -> int:
    """The side of the square that has about this area."""
    return math.isqrt(math.prod(resolution)) // multiple * multiple


def _rounded_down(side: int, step: int, multiple: int) -> int:
    return side // step * step or max(multiple, side // multiple * multiple)
