"""The sizes and the lengths that a family takes, in training and in samples."""

import math

from zlaunch.data.images import musubi
from zlaunch.data.images.catalog import ImageRecord
from zlaunch.data.images.clips import ClipLengths
from zlaunch.data.images.decode import Size
from zlaunch.data.images.options import ImageOptions, side_of
from zlaunch.errors import UsageError, about
from zlaunch.spec import Spec
from zlaunch.spec.schema import DataSpec
from zlaunch.tasks.diffusion.family import Family


def with_own_resolution(spec: Spec, images: list[ImageRecord], family: Family) -> Spec:
    """The spec, with an unset resolution at the largest of the images' own, if all have one. Samples go by it."""
    own = [ImageOptions.of(DataSpec(), options).resolutions for options in {image.options for image in images}]
    if spec.data.resolution or not all(own):
        return spec
    for size in set().union(*own):
        check_resolution(size, family, "data.path")
    side = max(side_of(size, family.multiple) for sizes in own for size in sizes)
    return spec.but(data=spec.data.but(resolution=side))


def check_resolution(size: Size, family: Family, key: str) -> None:
    multiple = family.multiple
    for side in size:
        if side % multiple:
            close = max(1, round(side / multiple)) * multiple
            raise UsageError(
                f"{family.name} needs a multiple of {multiple}. Set it to {close}, not a resolution of {side}.", key
            )
    if max(size) > family.longest_side or math.prod(size) > family.largest_resolution**2:
        raise UsageError(
            f"this model has positions for {family.largest_resolution} pixels. Lower the resolution of {max(size)}.",
            key,
        )


def check_size(size: Size, family: Family) -> None:
    """Most stock pipelines would draw another size, and say so only in their log."""
    multiple = family.multiple
    asked = "x".join(map(str, size))
    if any(side % multiple for side in size):
        close = "x".join(str(max(1, round(side / multiple)) * multiple) for side in size)
        raise UsageError(f"{family.name} needs sides that are multiples of {multiple}. Change {asked} to {close}.")
    if max(size) > family.longest_side:
        raise UsageError(f"{family.name} has positions for {family.longest_side} pixels here. Lower {asked}.")
    if size[0] * size[1] > family.largest_resolution**2:
        side = family.largest_resolution
        raise UsageError(f"{family.name} draws at most the area of {side}x{side}. Lower {asked}.")


def checked_clip_lengths(spec: Spec, family: Family) -> ClipLengths | None:
    """The lengths at which clips train, or None for a family of images, which reads no clips."""
    if not family.is_video:
        for key, value in {"data.frames": spec.data.frames, "data.fps": spec.data.fps}.items():
            if value:
                raise UsageError(f"{family.name} is no video model, and trains on stills. Remove it.", key)
        return None
    lengths = spec.data.lengths or musubi.target_frames(spec.data.places) or family.default_frames
    with about("data.frames"):
        for count in lengths:
            check_frames(count, family)
    if spec.data.generates_class_images:
        raise UsageError(
            f"{family.name} is a video model, and draws no class images. Give stills or clips as data.prior.path.",
            "data.prior",
        )
    return ClipLengths(tuple(lengths), family.fps)


def check_frames(frames: int, family: Family) -> None:
    """The stock pipelines would draw fewer frames, and say so only in their log."""
    stride = family.frame_stride
    if not stride:
        raise UsageError(f"{family.name} draws no video. Remove the frames.")
    if frames > family.most_frames:
        raise UsageError(f"{family.name} has positions for {family.most_frames} frames here. Lower {frames}.")
    if (frames - 1) % stride:
        close = round((frames - 1) / stride) * stride + 1
        raise UsageError(
            f"{family.name} takes a multiple of {stride} frames, and one more. Change {frames} to {close}."
        )
