"""A spec's images: found and checked in the launcher, then loaded as each step's examples.

What is random about an example comes from the seed, the step and its row alone.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from zlaunch.cache import cache_folder, digest_of, file_digest
from zlaunch.data.batches import Examples, RowIndices, validation_split
from zlaunch.data.images.catalog import Catalog, FoundImage, ImageRecord, check_images
from zlaunch.data.images.decode import Crop, Size, bucket_sizes, nearest
from zlaunch.data.images.finder import Finder, image_header
from zlaunch.data.mixture import repeated
from zlaunch.data.sources import Opener
from zlaunch.data.subsample import SubsampleOpener, spread
from zlaunch.errors import UsageError, some_of
from zlaunch.host import usable_cpus
from zlaunch.models.side_files import files_in
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.encoders import EncoderOutputs
from zlaunch.tasks.diffusion.family import VAE, Family

if TYPE_CHECKING:
    from zlaunch.tasks.diffusion.cache import LatentCaches

_DECODERS = ThreadPoolExecutor(min(8, usable_cpus()))
MUCH_ENLARGED = 1.5  # the scale above which an image is noted as blurry
SUBSAMPLE_IMAGES = 64


class ImageSplits(NamedTuple):
    train: list[ImageRecord]
    validation: list[ImageRecord]
    prior_images: list[ImageRecord]
    origins: Counter[str]  # how many training captions came from where


def find_images(spec: Spec, progress: Progress, subsample: bool = False) -> ImageSplits:
    """Finds and checks the spec's images. With `subsample`, only a few are opened, which is enough for a plan."""
    data = spec.data
    header = image_header(data.columns)
    opener = Opener(header, progress=progress)
    if subsample:
        opener = SubsampleOpener(header, SUBSAMPLE_IMAGES, progress=progress)
    finder = Finder(data, progress, opener)
    check = partial(_check_subsample, progress) if subsample else check_images
    progress.stage("Finding the images")
    parts, others = finder.mixture()
    progress.stage("Checking the images")
    found, counts = finder.images(parts)
    images, origins = check(found, data.prompt, "data.path")
    kept: RowIndices = np.arange(len(images))
    validation: list[ImageRecord] = []
    if others:
        validation, _ = check(finder.images(others)[0], data.prompt, "data.eval")
    elif isinstance(data.eval, int | float):  # The split precedes the repeats, or a validation image would train too.
        kept, held_out = validation_split(len(images), data.eval, spec.train.seed)
        validation = [images[row] for row in held_out]
    if data.prompt and not origins["the prompt"]:
        progress.note("Every image has a caption of its own, so data.prompt is not used.")
    elif data.prompt and origins["their own"]:
        prompted = [
            str(image.file)
            for image in (*(images[row] for row in kept), *validation)
            if image.captions == [data.prompt]
        ]
        progress.note(f"These have no caption of their own, and get data.prompt: {some_of(prompted, 3)}.")
    prior_images: list[ImageRecord] = []
    if data.prior and data.prior.path:
        prior_images, _ = check(finder.images([finder.prior(data.prior.path)])[0], data.prior.prompt, "data.prior.path")
    apart = {image.path for image in (*validation, *prior_images)} if data.prior or others else ()
    if twice := [str(images[row].file) for row in kept if images[row].path in apart]:
        kept = kept[[images[row].path not in apart for row in kept]]
        if not len(kept):
            raise UsageError("every image here is also held out, or a class image. Keep them apart.", "data.path")
        progress.note(f"Left out of training, as validation or class images: {some_of(twice, 3)}.")
    part_of = np.repeat(np.arange(len(parts)), counts)[kept]
    times = Counter(kept[repeated([part.weight for part in parts], part_of, spec.train.seed, progress)].tolist())
    train = [images[row]._replace(repeats=images[row].repeats * times[row]) for row in sorted(times)]
    return ImageSplits(train, [image._replace(repeats=1) for image in validation], prior_images, origins)


def _check_subsample(
    progress: Progress, found: Iterable[FoundImage], prompt: str | None, key: str
) -> tuple[list[ImageRecord], Counter[str]]:
    """Checks a few of the images. Each of the others is taken to have the size of the last one that was opened."""
    listed = list(found)
    opened, origins = check_images(spread(listed, SUBSAMPLE_IMAGES), prompt, key)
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


def class_images_to_generate(spec: Spec, family: Family, identities: dict[str, str]) -> list[ImageRecord]:
    """The class images that the base model will generate, in a folder named after the model and the settings.

    They are training data, and a checkpoint has no digest of them. So zlaunch's source is not in their key, and they
    are never evicted: a run that resumes under a newer zlaunch trains on the images that it began with.
    """
    prior = spec.data.prior
    if not prior or not prior.prompt or not prior.count:
        return []
    scheduler = [file_digest(file) for file in files_in(family.base.folder, ["model_index.json", "scheduler/*"])]
    side = spec.data.largest_resolution or 0
    sampling = [side, spec.data.max_length, spec.eval.inference_steps, spec.eval.guidance]
    key = [sorted(identities.items()), scheduler, prior.prompt, sampling, spec.train.seed, spec.train.precision]
    folder = cache_folder() / "class-images" / digest_of(key)
    return [ImageRecord(os.fsencode(folder / f"{n}.png"), "", side, side, [prior.prompt]) for n in range(prior.count)]


class View(NamedTuple):
    """An image as the VAE sees it."""

    image: ImageRecord
    size: Size
    is_flipped: bool

    @property
    def crop(self) -> Crop:
        return Crop(self.image.size, self.size)

    @property
    def key(self) -> tuple[str, Size, bool]:
        # A generated class image's path already says all that it was made from.
        return self.image.digest or digest_of(self.image.path), self.size, self.is_flipped

    def pixels(self) -> torch.Tensor:
        values = torch.from_numpy(np.array(self.image.open(self.crop.of))).permute(2, 0, 1) / 127.5 - 1
        return values.flip(2) if self.is_flipped else values


class ImageExample(NamedTuple):
    crop: Crop
    caption: str  # empty if it was dropped
    cached: dict[str, EncoderOutputs]  # the latents and text embeddings, by component
    pixels: torch.Tensor | None  # None if the VAE's output is cached
    weight: float
    time: float  # uniform in [0, 1)
    latent_noise: torch.Tensor
    noise: torch.Tensor
    mask: torch.Tensor | None = None  # the weight of each latent pixel in the loss, as (1, y, x)
    resolution: int | None = None  # the one that its bucket belongs to

    @property
    def loss_mask(self) -> torch.Tensor:
        return torch.ones_like(self.noise[:1]) if self.mask is None else self.mask


class ImageDataset:
    """A catalog's images, each as often as it is repeated. The last `class_images` are DreamBooth's prior."""

    def __init__(
        self, catalog: str, class_images: int, family: Family, spec: Spec, caches: "LatentCaches", trains: bool
    ) -> None:
        self.images = Catalog(catalog)
        self.class_images = class_images
        self._family = family
        self._spec = spec
        self._caches = caches
        self._flips = trains and spec.data.flip
        self._dropout = spec.data.caption_dropout if trains else 0

        side = spec.data.largest_resolution or family.default_resolution
        sizes = bucket_sizes(side, family.multiple) if spec.data.buckets else [(side, side)]
        self.buckets = [size for size in sizes if max(size) <= family.longest_side]
        originals = list(zip(self.images.column("width"), self.images.column("height"), strict=True))
        known = {size: nearest(size, self.buckets) for size in set(originals)}
        self.bucket_of = np.array([known[size] for size in originals])

        self._image_of = np.repeat(np.arange(len(self.images)), self.images.column("repeats"))
        self._is_instance = self._image_of < len(self.images) - class_images
        shapes = self.bucket_of[self._image_of]
        pixels = np.prod(self.buckets, axis=1)[shapes]
        companions = int((~self._is_instance).sum())
        self.examples = Examples(self._load, pixels, self._is_instance.astype(int), shapes, companions)

    def views(self) -> Iterator[View]:
        """Every view that a run may ask for."""
        for index, bucket in enumerate(self.bucket_of):
            for is_flipped in (False, True) if self._flips else (False,):
                yield View(self.images[index], self.buckets[bucket], is_flipped)

    def captions(self) -> Iterator[str]:
        return (caption for captions in self.images.column("captions") for caption in captions)

    def _load(self, rows: list[int], step: int) -> list[ImageExample]:
        return list(_DECODERS.map(partial(self._example, step=step), rows))

    def _example(self, row: int, step: int) -> ImageExample:
        seed = np.random.SeedSequence([self._spec.train.seed, step, row]).generate_state(1)[0]
        generator = torch.Generator().manual_seed(int(seed))
        flip, drop, choice, time = torch.rand(4, generator=generator).tolist()

        index = int(self._image_of[row])
        image = self.images[index]
        size = self.buckets[self.bucket_of[index]]
        view = View(image, size, self._flips and flip < 0.5)
        caption = "" if drop < self._dropout else image.captions[int(choice * len(image.captions))]
        cached = {name: cache.get(view.key if name == VAE else caption) for name, cache in self._caches.items()}
        shape = (self._family.latent_channels, size[1] // self._family.vae_scale, size[0] // self._family.vae_scale)
        prior = self._spec.data.prior
        return ImageExample(
            view.crop,
            caption,
            cached,
            pixels=None if VAE in cached else view.pixels(),
            weight=prior.weight if prior and not self._is_instance[row] else 1.0,
            time=time,
            latent_noise=torch.randn(shape, generator=generator),
            noise=torch.randn(shape, generator=generator),
            resolution=self._spec.data.largest_resolution,
        )


def notes_on(datasets: list[ImageDataset], family: Family) -> Iterator[str]:
    """Notes on the captions that are truncated and the images that are much enlarged."""
    captions = sorted({caption for dataset in datasets for caption in dataset.captions()})
    longest: Any = max(family.encoders.values(), key=lambda encoder: encoder.length)
    if cut := [caption for caption in captions if longest.truncates(caption)]:
        fix = " (data.max_length)" if longest.length >= family.length > 0 else ""
        quoted = some_of((f'"{caption[:30]}..."' for caption in cut), 3)
        yield f"{len(cut):,} of {len(captions):,} captions are cut at {longest.length} tokens{fix}: {quoted}"
    views = [view for dataset in datasets for view in dataset.views() if not view.is_flipped]
    if small := [str(view.image.file) for view in views if view.crop.scale > MUCH_ENLARGED]:
        yield (
            f"{len(small):,} of {len(views):,} images are enlarged over {MUCH_ENLARGED} times, which teaches blur "
            f"(data.resolution): {some_of(small, 3)}"
        )
