"""Loads a catalog's images as each step's examples.

What is random about an example comes from the seed, the step and its row alone.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from zlaunch.data.batches import Examples
from zlaunch.data.images.captions import as_written, drawn, varies
from zlaunch.data.images.catalog import Catalog
from zlaunch.data.images.clips import ClipLengths
from zlaunch.data.images.decode import Crop, Size
from zlaunch.data.images.options import ImageOptions, side_of
from zlaunch.data.timetable import Timetable
from zlaunch.host import usable_cpus
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import Prompt, View
from zlaunch.tasks.diffusion.encoders import EncoderOutputs
from zlaunch.tasks.diffusion.family import VAE, Family
from zlaunch.tasks.diffusion.limits import check_resolution

if TYPE_CHECKING:
    from zlaunch.tasks.diffusion.cache import LatentCaches

_DECODERS = ThreadPoolExecutor(min(8, usable_cpus()))
STEPS_SEARCHED = 10_000  # for a preview of the captions that vary
MOST_DRAWN_CAPTIONS = 100_000  # Each rank lists them before step 1.


class ImageExample(NamedTuple):
    crop: Crop
    prompt: Prompt
    embeddings: dict[str, EncoderOutputs]  # of the encoders that are cached
    encoded: list[EncoderOutputs | torch.Tensor]  # its view, then `Controls.encoded`: cached posteriors, or else pixels
    raw: list[torch.Tensor]  # the pixels of `Controls.raw`
    weight: float
    time: float  # uniform in [0, 1)
    latent_noise: torch.Tensor
    noise: torch.Tensor
    mask: torch.Tensor | None = None  # the weight of each latent pixel in the loss, with 1 channel
    resolution: int | None = None  # the one that its bucket belongs to
    gives_first_frame: bool = False
    control_noise: torch.Tensor | None = None  # for a sample of its control's latents

    @property
    def loss_mask(self) -> torch.Tensor:
        return torch.ones_like(self.noise[:1]) if self.mask is None else self.mask.expand_as(self.noise[:1])

    @property
    def is_clean(self) -> torch.Tensor:
        """Whether each of a clip's latent frames is given without noise."""
        return (torch.arange(self.noise.shape[1]) < int(self.gives_first_frame)).view(1, -1, 1, 1)


class Placement(NamedTuple):
    """One of a catalog's images at one of its resolutions."""

    number: int  # of the image, from 0
    view: View
    options: ImageOptions
    is_class: bool

    @property
    def where(self) -> str:
        image, (width, height) = self.view.image, self.view.size
        return f"{image.file}, {image.width}x{image.height}, trained at {width}x{height}"

    @property
    def views(self) -> list[View]:
        return [self.view, replace(self.view, is_flipped=True)] if self.options.flip else [self.view]

    @property
    def captions(self) -> list[str]:
        return [as_written(caption, self.options) for caption in self.view.image.captions]


class _Draws(NamedTuple):
    """What is random about an example, but for its noise, which `generator` gives next."""

    is_flipped: bool
    caption: str
    time: float
    gives_first_frame: bool
    generator: torch.Generator
    control_seed: int


class ImageDataset:
    """A catalog's images, each at each of its resolutions and as often as it is repeated.

    The last `class_images` are DreamBooth's prior.
    """

    def __init__(
        self, catalog: str, class_images: int, family: Family, spec: Spec, caches: "LatentCaches", trains: bool
    ) -> None:
        self.images = Catalog(catalog)
        self.class_images = class_images
        self._family = family
        self._spec = spec
        self._caches = caches
        self._trains = trains
        self._lengths = ClipLengths(tuple(spec.data.lengths), family.fps)
        self._instances = len(self.images) - class_images
        options_of = cache(self._checked_options)
        self._options = [options_of(own, at >= self._instances) for at, own in enumerate(self.images.column("options"))]

        # Two resolutions may share a bucket's size, and still differ in their timesteps. So a shape is the two of them.
        shapes: dict[tuple[int, Size], int] = {}

        @cache
        def shapes_of(original: Size, options: ImageOptions) -> list[int]:
            found = []
            for resolution in options.resolutions:
                side = side_of(resolution, family.multiple)
                own = options.bucket_of(original, resolution, family.multiple, family.longest_side)
                for size in (*options.buckets_at(resolution, family.multiple, family.longest_side), own):
                    shapes.setdefault((side, size), len(shapes))
                found.append(shapes[side, own])
            return found

        originals = zip(self.images.column("width"), self.images.column("height"), strict=True)
        by_image = list(map(shapes_of, originals, self._options))
        self.buckets = [size for _, size in shapes]
        self._resolutions = [side for side, _ in shapes]
        # These two have an entry for each image at each of its resolutions.
        self.bucket_of = np.array([shape for found in by_image for shape in found])
        self._placed = np.repeat(np.arange(len(by_image)), list(map(len, by_image)))
        shape_of, self._costs = self._shapes_and_costs()

        repeats = np.array(self.images.column("repeats"))[self._placed]
        self._placement_of = np.repeat(np.arange(len(repeats)), repeats)  # This and those below have one for each row.
        self._image_of = self._placed[self._placement_of]
        self._is_instance = self._image_of < self._instances
        companions = int((~self._is_instance).sum())
        costs, shapes_of_rows = self._costs[self._placement_of], shape_of[self._placement_of]
        self.examples = Examples(self._load, costs, self._is_instance.astype(int), shapes_of_rows, companions)
        self._timetable = Timetable(spec, self.examples)

    @property
    def resolutions(self) -> set[int]:
        return set(self._resolutions)

    def identity(self) -> list[Any]:
        """What trains, for a checkpoint's digest. A column that came later counts only where it holds something."""
        later = {name: column for name in ("options", "mask_digest") if any(column := self.images.column(name))}
        if any(controls := self.images.column("controls")):
            later["controls"] = [[control["digest"] for control in of_one] for of_one in controls]
        if any(self.images.column("seconds")):
            later["frames"] = [self._family.fps, *(placement.view.frames for placement in self.placements())]
        prior = self._spec.data.prior
        if self.class_images and not (prior and (prior.path or prior.count)):  # Then no key of the spec tells them.
            later["class_images"] = [self.class_images]
        return [self.images.column(name) for name in ("digest", "captions", "repeats")] + ([later] if later else [])

    def placements(self) -> Iterator[Placement]:
        for at, number in enumerate(self._placed.tolist()):
            yield Placement(number, self._view(at), self._options[number], number >= self._instances)

    def bucket_counts(self) -> Counter[tuple[int, ...]]:
        """How many placements have each width and height, and under a video family each number of frames."""
        if self._family.is_video:
            return Counter((*placement.view.size, placement.view.frames) for placement in self.placements())
        return Counter(self.buckets[bucket] for bucket in self.bucket_of)

    def costliest(self) -> View:
        return self._view(index_of_costliest(self._costs, np.array(self.buckets)[self.bucket_of]))

    def views(self) -> Iterator[View]:
        """Every view that a run may ask the VAE's cache for."""
        for placement in self.placements():
            for view in placement.views:
                yield from (one for one in (view, *self._family.controls(view).encoded) if not one.is_random)

    @cached_property
    def has_random_controls(self) -> bool:
        """Whether the VAE runs at each step, even with a cache."""
        views = (placement.view for placement in self.placements()) if self._family.control_rule.most else ()
        return any(one.is_random for view in views for one in self._family.controls(view).encoded)

    def loss_mask(self, view: View) -> torch.Tensor | None:
        return view.loss_mask(self._family.vae_scale, self._spec.data.unmasked_weight)

    def written_captions(self) -> Iterator[str]:
        """The images' captions, before any tag is moved or dropped."""
        for captions, options in zip(self.images.column("captions"), self._options, strict=True):
            yield from (as_written(caption, options) for caption in captions)

    def captions(self) -> Iterator[str]:
        """Every caption that the run may ask for, unless it `draws_too_many_captions`."""
        if self.draws_too_many_captions:
            yield from self.written_captions()
            return
        for number, captions in enumerate(self.images.column("captions")):
            if not self._varies[number]:
                yield from (as_written(caption, self._options[number]) for caption in captions)
        yield from self.drawn_captions

    def prompts(self, with_pictures: bool) -> Iterator[Prompt]:
        """Every prompt that the run may ask an encoder for, and the empty one."""
        if not with_pictures:
            yield from map(Prompt, ["", *self.captions()])
            return
        for placement in self.placements():
            options = placement.options
            fixed = [] if self._varies[placement.number] else placement.captions
            dropped = [""] if options.caption_dropout or options.captionless_epochs else []
            yield from (self._prompt(caption, view) for view in placement.views for caption in fixed + dropped)
        for row, draws in self._varying_draws():
            yield self._prompt(draws.caption, self._view(int(self._placement_of[row]), draws.is_flipped))

    @cached_property
    def draws_too_many_captions(self) -> bool:
        """Whether the captions that vary are too many to list ahead. The text encoders must then run at each step."""
        varying = self._varies[self._image_of]
        if not (self._trains and varying.any()):
            return False
        # A step has as many class images as others, however many there are of each.
        share = sum(kind.mean() for kind in np.split(varying, [len(self.examples)]) if len(kind))
        return bool(self._timetable.steps * self._timetable.examples_per_step * share > MOST_DRAWN_CAPTIONS)

    @cached_property
    def drawn_captions(self) -> list[str]:
        """What each step makes of the captions that vary. It follows from the seed, so it can be cached ahead."""
        return sorted({draws.caption for _, draws in self._varying_draws()})

    def count_drawn_prompts(self) -> int:
        """How many entries the captions that vary take in a cache. One that holds pictures has each caption anew."""
        if not any(encoder.sees_pictures for encoder in self._family.encoders.values()):
            return len(self.drawn_captions)
        return len({(self._placement_of[row], one.is_flipped, one.caption) for row, one in self._varying_draws()})

    def first_captions(self, placements: list[int], most: int) -> list[list[str]]:
        """What these placements' first few steps make of their captions, where those vary."""
        found: dict[int, list[str]] = {at: [] for at in placements if self._varies[self._placed[at]]}
        wanted = set(found)
        for step, rows in itertools.islice(self._timetable.rows(), STEPS_SEARCHED):
            if not wanted:
                break
            for row in rows.tolist():
                if (at := int(self._placement_of[row])) in wanted:
                    found[at].append(self._draws(row, step, self.images[int(self._placed[at])].captions).caption)
                    wanted -= {at} if len(found[at]) == most else set()
        return [found.get(at, []) for at in placements]

    def _varying_draws(self) -> Iterator[tuple[int, _Draws]]:
        varying = self._varies[self._image_of]
        if varying.any():
            captions = self.images.column("captions")
            for step, rows in self._timetable.rows() if self._trains else [(0, np.arange(len(varying)))]:
                for row in rows[varying[rows]].tolist():
                    yield row, self._draws(row, step, captions[self._image_of[row]])

    def _view(self, placement: int, is_flipped: bool = False) -> View:
        number = int(self._placed[placement])
        image = self.images[number]
        frames = int(self._family.is_video)
        if image.is_clip:
            frames = self._lengths.longest_in(image.seconds, self._options[number].most_frames or math.inf)
        return View(image, self.buckets[self.bucket_of[placement]], is_flipped, frames, self._family.fps)

    def _prompt(self, caption: str, view: View) -> Prompt:
        return Prompt(caption, self._family.controls(view).seen)

    def _shapes_and_costs(self) -> tuple[np.ndarray, np.ndarray]:
        """For each placement, a number that it shares with those that can be in its micro-batch, and its pixels."""
        family = self._family
        if not (family.is_video or any(self.images.column("controls"))):  # Then a million images take a moment.
            return self.bucket_of, np.prod(self.buckets, axis=1)[self.bucket_of]
        numbers: dict[Any, int] = {}
        shapes, costs = [], []
        for at, bucket in enumerate(self.bucket_of.tolist()):
            view = self._view(at)
            family.check_view(view)
            controls = family.controls(view)
            shape = bucket, view.frames, *(tuple((one.shape, one.is_random) for one in views) for views in controls)
            shapes.append(numbers.setdefault(shape, len(numbers)))
            costs.append(cost_of(view, family))
        return np.array(shapes), np.array(costs)

    @cached_property
    def _varies(self) -> np.ndarray:
        pairs = zip(self.images.column("captions"), self._options, strict=True)
        return np.array([any(varies(caption, options) for caption in captions) for captions, options in pairs])

    def _checked_options(self, own: str, is_class: bool) -> ImageOptions:
        family = self._family
        data = self._spec.data
        options = ImageOptions.of(data.but(resolution=data.resolution or family.default_resolution), own)
        options = options._replace(widest_step=family.bucket_step)
        for size in options.resolutions:
            check_resolution(size, family, "data.path")
        if is_class:  # It stands for what the trigger word does not mean.
            options = options._replace(trigger=None)
        return options if self._trains else options.without_augmentation()

    def _load(self, rows: list[int], step: int) -> list[ImageExample]:
        return list(_DECODERS.map(partial(self._example, step=step), rows))

    def _draws(self, row: int, step: int, captions: list[str]) -> _Draws:
        seeds = np.random.SeedSequence([self._spec.train.seed, step, row])
        seed, caption_seed, first_frame, control_seed = seeds.generate_state(4).tolist()
        generator = torch.Generator().manual_seed(seed)
        flip, drop, choice, time = torch.rand(4, generator=generator).tolist()
        options = self._options[self._image_of[row]]
        caption = ""
        if drop >= options.caption_dropout and not self._is_captionless(step, options.captionless_epochs):
            # Python promises that `random` gives the same numbers in every version.
            caption = drawn(captions[int(choice * len(captions))], options, random.Random(caption_seed).random)
        gives_first_frame = first_frame / 2**32 < (self._family.first_frame or 0)
        return _Draws(options.flip and flip < 0.5, caption, time, gives_first_frame, generator, control_seed)

    def _is_captionless(self, step: int, every: int) -> bool:
        return bool(every) and math.ceil(step / self._timetable.steps_per_epoch) % every == 0

    def _example(self, row: int, step: int) -> ImageExample:
        family = self._family
        image = self.images[int(self._image_of[row])]
        is_flipped, caption, time, gives_first_frame, generator, control_seed = self._draws(row, step, image.captions)
        placement = int(self._placement_of[row])
        view = replace(self._view(placement, is_flipped), seed=control_seed)
        controls = family.controls(view)
        prompt = Prompt(caption, controls.seen)
        caches = self._caches
        shape = family.latent_shape(view)
        latent_noise = torch.randn(shape, generator=generator)
        noise = torch.randn(shape, generator=generator)
        if offset := self._spec.train.noise_offset:
            noise += offset * torch.randn((shape[0], *[1] * len(view.shape)), generator=generator)
        prior = self._spec.data.prior
        return ImageExample(
            view.crop,
            prompt,
            {name: caches[name].get(one.key(prompt)) for name, one in family.encoders.items() if name in caches},
            [
                caches[VAE].get(one.key) if VAE in caches and not one.is_random else one.pixels()
                for one in (view, *controls.encoded)
            ],
            [one.pixels() for one in controls.raw],
            weight=prior.weight if prior and not self._is_instance[row] else 1.0,
            time=time,
            latent_noise=latent_noise,
            noise=noise,
            mask=self.loss_mask(view),
            resolution=self._resolutions[self.bucket_of[placement]],
            gives_first_frame=gives_first_frame and view.frames > 1,
            control_noise=torch.randn(shape, generator=generator) if family.samples_controls else None,
        )


def index_of_costliest(costs: ArrayLike, sizes: ArrayLike) -> int:
    """Buckets of one resolution have nearly one area, and some models pad an image that is not square."""
    widths, heights = np.transpose(sizes)
    return int(np.argmax(np.multiply(costs, np.where(widths == heights, 1, 1.1))))


def cost_of(view: View, family: Family) -> int:
    """The pixels that the denoiser works on: those of each latent frame, and of the controls that the VAE encodes."""
    views = view, *family.controls(view).encoded
    return sum(math.prod(family.latent_shape(one)[1:]) for one in views) * family.vae_scale**2
