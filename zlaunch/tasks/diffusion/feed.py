"""Images as a step's examples. What is random about one comes from the seed, the step and its row alone."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from zlaunch.cache import digest_of
from zlaunch.data.batches import Examples
from zlaunch.data.images.buckets import Crop, bucket_sizes, nearest
from zlaunch.data.images.catalog import Catalog, ImageRecord
from zlaunch.data.images.decode import Size
from zlaunch.limits import usable_cpus
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.encoders import Tensors
from zlaunch.tasks.diffusion.family import VAE, Family
from zlaunch.tasks.diffusion.frozen import Shelf

_DECODERS = ThreadPoolExecutor(min(8, usable_cpus()))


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
        # A drawn class image's path already says all that it was made from.
        return self.image.digest or digest_of(self.image.path), self.size, self.is_flipped

    def pixels(self) -> torch.Tensor:
        values = torch.from_numpy(np.array(self.image.open(self.crop.of))).permute(2, 0, 1) / 127.5 - 1
        return values.flip(2) if self.is_flipped else values


class Example(NamedTuple):
    crop: Crop
    caption: str  # empty if it was dropped
    cached: dict[str, Tensors]  # by part: what it made of the image or the caption
    pixels: torch.Tensor | None  # None if the VAE's output is cached
    weight: float
    time: float  # uniform in [0, 1)
    latent_noise: torch.Tensor
    noise: torch.Tensor


class Feed:
    """A catalog's images, each as often as it is repeated. The last `class_images` are companions."""

    def __init__(
        self, catalog: str, class_images: int, family: Family, spec: Spec, shelves: dict[str, Shelf], trains: bool
    ) -> None:
        self.images, self.class_images = Catalog(catalog), class_images
        self._family, self._spec, self._shelves = family, spec, shelves
        self._flips, self._dropout = trains and spec.data.flip, spec.data.caption_dropout if trains else 0

        side = spec.data.resolution or family.usual_resolution
        sizes = bucket_sizes(side, family.multiple) if spec.data.buckets else [(side, side)]
        self.buckets = [size for size in sizes if max(size) <= family.longest_side]
        originals = list(zip(self.images.column("width"), self.images.column("height"), strict=True))
        known = {size: nearest(size, self.buckets) for size in set(originals)}
        self.bucket_of = np.array([known[size] for size in originals])

        self._image_of = np.repeat(np.arange(len(self.images)), self.images.column("repeats"))
        self._is_own = self._image_of < len(self.images) - class_images
        shapes = self.bucket_of[self._image_of]
        pixels = np.prod(self.buckets, axis=1)[shapes]
        self.examples = Examples(self._load, pixels, self._is_own.astype(int), shapes, int((~self._is_own).sum()))

    def views(self) -> Iterator[View]:
        """All that a run may ask for."""
        for index, bucket in enumerate(self.bucket_of):
            for is_flipped in (False, True) if self._flips else (False,):
                yield View(self.images[index], self.buckets[bucket], is_flipped)

    def captions(self) -> Iterator[str]:
        return (caption for own in self.images.column("captions") for caption in own)

    def _load(self, rows: list[int], step: int) -> list[Example]:
        return list(_DECODERS.map(partial(self._example, step=step), rows))

    def _example(self, row: int, step: int) -> Example:
        seed = np.random.SeedSequence([self._spec.train.seed, step, row]).generate_state(1)[0]
        generator = torch.Generator().manual_seed(int(seed))
        flip, drop, choice, time = torch.rand(4, generator=generator).tolist()

        index, prior = int(self._image_of[row]), self._spec.data.prior
        image, size = self.images[index], self.buckets[self.bucket_of[index]]
        view = View(image, size, self._flips and flip < 0.5)
        caption = "" if drop < self._dropout else image.captions[int(choice * len(image.captions))]
        cached = {part: shelf.get(view.key if part == VAE else caption) for part, shelf in self._shelves.items()}
        shape = (self._family.latent_channels, size[1] // self._family.vae_scale, size[0] // self._family.vae_scale)
        return Example(
            view.crop,
            caption,
            cached,
            pixels=None if VAE in cached else view.pixels(),
            weight=prior.weight if prior and not self._is_own[row] else 1.0,
            time=time,
            latent_noise=torch.randn(shape, generator=generator),
            noise=torch.randn(shape, generator=generator),
        )
