"""A spec's training, validation and class images, found and checked once in the launcher."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from zlaunch.data.batches import RowIndices, validation_split
from zlaunch.data.images.catalog import OWN, PROMPT, FoundImage, ImageRecord, check_images
from zlaunch.data.images.clips import ClipLengths
from zlaunch.data.images.finder import PRIOR, Finder, image_header
from zlaunch.data.mixture import repeated
from zlaunch.data.sources import Opener
from zlaunch.data.subsample import SubsampleOpener, spread
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.schema import DataSpec

SUBSAMPLE_IMAGES = 64


class ImageSplits(NamedTuple):
    train: list[ImageRecord]
    validation: list[ImageRecord]
    prior_images: list[ImageRecord]
    origins: Counter[str]  # how many training captions came from where


def find_images(
    spec: Spec, progress: Progress, subsample: bool = False, clips: ClipLengths | None = None
) -> ImageSplits:
    """Finds and checks the spec's images, and its clips if `clips` has their lengths.

    With `subsample`, only a few are opened, which is enough for a plan.
    """
    data = spec.data
    header = image_header(data.columns, bool(clips))
    opener = Opener(header, progress=progress)
    if subsample:
        opener = SubsampleOpener(header, SUBSAMPLE_IMAGES, progress=progress)
    finder = Finder(spec, progress, opener, bool(clips))
    check = partial(_check_subsample, progress, clips=clips) if subsample else partial(check_images, clips=clips)
    kind = "clips" if clips else "images"
    progress.stage(f"Finding the {kind}")
    parts, others = finder.mixture()
    progress.stage(f"Checking the {kind}")
    found, counts = finder.images(parts)
    images, origins = check(found, data, "data.path")
    kept: RowIndices = np.arange(len(images))
    validation: list[ImageRecord] = []
    listed_validation, listed_class_images = finder.set_aside()
    if listed_validation and data.eval:
        raise UsageError("kohya's config has a validation_split. Remove one of the two.", "data.eval")
    if listed_validation:
        validation, _ = check(listed_validation, data, "data.path")
    elif others:
        validation, _ = check(finder.images(others)[0], data, "data.eval")
    elif isinstance(data.eval, int | float):  # The split precedes the repeats, or a validation image would train too.
        kept, held_out = _split(images, data.eval, spec.train.seed)
        validation = [images[row] for row in held_out]
    if data.prompt and not origins[PROMPT]:
        progress.note("Every image has a caption of its own, so data.prompt is not used.")
    elif data.prompt and origins[OWN]:
        prompted = [
            str(image.file)
            for image in (*(images[row] for row in kept), *validation)
            if image.captions == [data.prompt]
        ]
        progress.note(f"These have no caption of their own, and get data.prompt: {some_of(prompted, 3)}.")
    prior_images: list[ImageRecord] = []
    if listed_class_images and data.generates_class_images:
        raise UsageError("kohya's config has class images, so none are drawn. Keep only its weight.", "data.prior")
    if listed_class_images:
        prior_images, _ = check(listed_class_images, data, "data.path")
    if data.prior and data.prior.path:
        class_images, _ = finder.images([finder.prior(data.prior.path)])
        prior_images += check((replace(one, is_class=True) for one in class_images), data, PRIOR)[0]
    if data.prior and not (prior_images or data.prior.count):
        raise UsageError("there are no class images. Give their path, or the prompt to draw them from.", "data.prior")
    are_named = data.prior or others or listed_validation or listed_class_images
    apart = {image.path for image in (*validation, *prior_images)} if are_named else ()
    if twice := [str(images[row].file) for row in kept if images[row].path in apart]:
        kept = kept[[images[row].path not in apart for row in kept]]
        if not len(kept):
            raise UsageError("every image here is also held out, or a class image. Keep them apart.", "data.path")
        progress.note(f"Left out of training, as validation or class images: {some_of(twice, 3)}.")
    part_of = np.repeat(np.arange(len(parts)), counts)[kept]
    times = Counter(kept[repeated([part.weight for part in parts], part_of, spec.train.seed, progress)].tolist())
    train = [images[row]._replace(repeats=images[row].repeats * times[row]) for row in sorted(times)]
    _check_masks(train, data, progress)
    for note in () if subsample else finder.controls.notes():
        progress.note(note)
    return ImageSplits(train, [image._replace(repeats=1) for image in validation], prior_images, origins)


def _split(images: list[ImageRecord], size: int | float, seed: int) -> tuple[RowIndices, RowIndices]:
    """The training and the validation rows. An image that is listed under several options stays on one side."""
    numbers: dict[bytes | int, int] = {}
    listed_again = {image.path for image in images if image.options}
    keys = (image.path if image.path in listed_again else row for row, image in enumerate(images))
    group_of = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    is_held_out = np.isin(group_of, validation_split(len(numbers), size, seed)[1])
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def _check_masks(images: list[ImageRecord], data: DataSpec, progress: Progress) -> None:
    bare = [str(image.file) for image in images if not image.mask]
    if len(bare) < len(images):
        rest = f" These have none, and train whole: {some_of(bare, 3)}." if bare else ""
        progress.note(f"Masks weight the loss of {len(images) - len(bare):,} of {len(images):,} images.{rest}")
    elif data.masks or any(entry.masks for entry in data.datasets):
        raise UsageError(
            "no image has a mask. Set it to true for a-masklabel.png beside a.png, to alpha for images with "
            "transparency, or to a folder of masks with the images' names.",
            "data.masks",
        )
    elif data.unmasked_weight:
        raise UsageError("no image has a mask. Set data.masks, or remove it.", "data.unmasked_weight")


def _check_subsample(
    progress: Progress, found: Iterable[FoundImage], data: DataSpec, key: str, clips: ClipLengths | None
) -> tuple[list[ImageRecord], Counter[str]]:
    """Checks a few of the images. Each of the others is taken to have the size of the last one that was opened."""
    listed = list(found)
    opened, origins = check_images(spread(listed, SUBSAMPLE_IMAGES), data, key, clips)
    if len(opened) == len(listed):
        return opened, origins
    progress.note(f"Only {len(opened)} of the {len(listed):,} images of {key} were opened, to stand for them all.")
    images = [_standing_for(one, opened[at * len(opened) // len(listed)]) for at, one in enumerate(listed)]
    return images, Counter({origin: count * len(listed) // len(opened) for origin, count in origins.items()})


def _standing_for(found: FoundImage, opened: ImageRecord) -> ImageRecord:
    path = os.fsencode(found.where if isinstance(found.content, bytes) else os.path.realpath(found.content))
    mask = path if found.has_alpha_mask else os.fsencode(found.mask or "")
    return opened._replace(path=path, repeats=found.repeats, options=found.own_options, mask=mask)
