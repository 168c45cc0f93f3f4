"""A spec's images, checked and listed before any rank starts."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from zlaunch.cache import cache_folder, digest_of, file_digest
from zlaunch.data.batches import hold_out
from zlaunch.data.images.catalog import ImageRecord, check_images
from zlaunch.data.images.finder import Finder
from zlaunch.data.images.found import Found as FoundImage
from zlaunch.data.images.tables import header_of
from zlaunch.data.sampling import Sampled, spread
from zlaunch.data.sources import Opener
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.feed import Feed
from zlaunch.weights.side_files import files_in

MUCH_ENLARGED = 1.5
SAMPLED_IMAGES = 64


class Found(NamedTuple):
    train: list[ImageRecord]
    validation: list[ImageRecord]
    of_class: list[ImageRecord]
    origins: Counter[str]  # of the captions


def find_images(spec: Spec, progress: Progress, sampled: bool = False) -> Found:
    data = spec.data
    header = header_of(data.columns)
    opener = Sampled(header, SAMPLED_IMAGES, progress=progress) if sampled else Opener(header, progress=progress)
    finder = Finder(data, progress, opener)
    check = partial(_check_some, progress) if sampled else check_images
    progress.stage("Checking the images")
    train, origins = check(finder.training(), data.prompt, "data.path")
    validation: list[ImageRecord] = []
    if isinstance(data.eval, str):
        validation, _ = check(finder.validation(data.eval), data.prompt, "data.eval")
    elif data.eval:  # before the repeats, or the same image would train too
        kept, held = hold_out(len(train), data.eval, spec.train.seed)
        train, validation = [train[row] for row in kept], [train[row] for row in held]
    if data.prompt and not origins["the prompt"]:
        progress.note("Every image has a caption of its own, so data.prompt is not used.")
    elif data.prompt and origins["their own"]:
        prompted = [str(image.file) for image in (*train, *validation) if image.captions == [data.prompt]]
        progress.note(f"These have no caption of their own, and get data.prompt: {some_of(prompted, 3)}.")
    of_class: list[ImageRecord] = []
    if data.prior and data.prior.path:
        of_class, _ = check(finder.prior(data.prior.path), data.prior.prompt, "data.prior.path")
    others = {image.path for image in (*validation, *of_class)} if data.prior or isinstance(data.eval, str) else ()
    if twice := [str(image.file) for image in train if image.path in others]:
        if not (train := [image for image in train if image.path not in others]):
            raise UsageError("every image here is also held out, or a class image. Keep them apart.", "data.path")
        progress.note(f"Left out of training, as validation or class images: {some_of(twice, 3)}.")
    return Found(train, [image._replace(repeats=1) for image in validation], of_class, origins)


def _check_some(
    progress: Progress, found: Iterable[FoundImage], prompt: str | None, key: str
) -> tuple[list[ImageRecord], Counter[str]]:
    """Each image that was not opened is taken to be of the size of the last one that was."""
    listed = list(found)
    opened, origins = check_images(spread(listed, SAMPLED_IMAGES), prompt, key)
    if len(opened) == len(listed):
        return opened, origins
    progress.note(f"Only {len(opened)} of the {len(listed):,} images of {key} were opened, to stand for them all.")
    images = [
        opened[at * len(opened) // len(listed)]._replace(path=os.fsencode(_name_of(one)), repeats=one.repeats)
        for at, one in enumerate(listed)
    ]
    return images, Counter({origin: count * len(listed) // len(opened) for origin, count in origins.items()})


def _name_of(found: FoundImage) -> str:
    return found.where if isinstance(found.content, bytes) else os.path.realpath(found.content)


def images_to_draw(spec: Spec, family: Family, identities: dict[str, str]) -> list[ImageRecord]:
    """The class images that the base model will draw, in a folder named after all that decides them."""
    if not (prior := spec.data.prior) or not prior.prompt or not prior.count:
        return []
    scheduler = [file_digest(file) for file in files_in(family.base.folder, ["model_index.json", "scheduler/*"])]
    side, train = spec.data.resolution or 0, spec.train
    settings = [side, spec.data.max_length, spec.eval.inference_steps, spec.eval.guidance, train.seed, train.precision]
    folder = (
        cache_folder() / "class-pictures" / digest_of([sorted(identities.items()), scheduler, prior.prompt, settings])
    )
    return [ImageRecord(os.fsencode(folder / f"{n}.png"), "", side, side, [prior.prompt]) for n in range(prior.count)]


def notes_on(feeds: list[Feed], family: Family) -> Iterator[str]:
    captions = sorted({caption for feed in feeds for caption in feed.captions()})
    longest: Any = max(family.encoders.values(), key=lambda encoder: encoder.length)
    if cut := [caption for caption in captions if longest.cuts(caption)]:
        fix = " (data.max_length)" if longest.length >= family.length > 0 else ""
        yield (f"{len(cut):,} of {len(captions):,} captions are cut at {longest.length} tokens{fix}: {_quoted(cut)}")
    views = [view for feed in feeds for view in feed.views() if not view.is_flipped]
    if small := [str(view.image.file) for view in views if view.crop.scale > MUCH_ENLARGED]:
        yield (
            f"{len(small):,} of {len(views):,} images are enlarged over {MUCH_ENLARGED} times, which teaches blur "
            f"(data.resolution): {some_of(small, 3)}"
        )


def _quoted(captions: Iterable[str]) -> str:
    return some_of((f'"{caption[:30]}..."' for caption in captions), 3)
