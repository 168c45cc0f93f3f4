"""What is computed once, before step 1: the frozen parts' outputs, and the class images of a DreamBooth prior."""

import itertools
import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from PIL import Image

from zlaunch.api import Runner
from zlaunch.cache import cache_folder
from zlaunch.data.images.catalog import ImageRecord
from zlaunch.files import atomic_write
from zlaunch.progress import Progress
from zlaunch.tasks.diffusion.cache import LatentCache
from zlaunch.tasks.diffusion.dataset import ImageDataset, View
from zlaunch.tasks.diffusion.family import VAE
from zlaunch.tasks.diffusion.models import Cached, PipelineModels

CAPTIONS_AT_ONCE = 8
PIXELS_AT_ONCE = 1024**2
IMAGES_AT_ONCE = 64
ENTRIES_CHECKED_AT_ONCE = 64
CLASS_SEEDS = 2**31  # far from those of the samples


class Precompute:
    def __init__(self, parts: PipelineModels, shelves: dict[str, LatentCache], feeds: list[ImageDataset]) -> None:
        self._parts, self._shelves, self._feeds = parts, shelves, feeds

    def run(self, runner: Runner, progress: Progress) -> None:
        def each(what: str, work: Any, items: list[Any], load: Any = lambda item: item) -> None:
            progress.stage(what)
            runner.map(partial(work, device=runner.device), items, load, progress)

        # Every rank takes part in every map. Rank 0's list of what is lacking is the one that counts.
        for name, shelf in self._shelves.items():
            keys = list(self._views()) if name == VAE else self._captions()
            lacking = set(shelf.lacking(keys))
            batches = list(_batched([key for key in keys if key not in lacking], ENTRIES_CHECKED_AT_ONCE))
            each(f"Checking the cache of the {name}", lambda _checked, device: None, batches, shelf.drop_damaged)
        for name in self._encoders():
            batches = list(_batched(self._lacking_captions(name), CAPTIONS_AT_ONCE))
            each(f"Caching the captions of the {name}", partial(self._encode_captions, name), batches)
        if class_images := self._class_images():
            undrawn = [(number, one) for number, one in enumerate(class_images) if not _is_whole(one)]
            each("Drawing the class images", self._draw, undrawn)
        if VAE in self._shelves:
            each("Caching the images' latents", self._encode_views, list(self._view_batches()), _with_pixels)

    def shortfall(self) -> tuple[int, int] | None:
        """The most bytes that the cache is yet to take and the bytes that are free, if those are too few."""
        family, needed = self._parts.family, 0
        for name in self._encoders():
            needed += len(self._lacking_captions(name)) * family.encoders[name].most_values * self._parts.dtype.itemsize
        pixels = sum(view.size[0] * view.size[1] for view in self._lacking_views())
        needed += pixels // family.vae_scale**2 * family.latent_channels * 2 * torch.float32.itemsize
        free = shutil.disk_usage(cache_folder()).free
        return (needed, free) if needed > free else None

    def cached(self, prompt: str) -> list[Cached]:
        """What `PipelineModels.draw` needs."""
        return [{name: self._shelves[name].get(text) for name in self._encoders()} for text in (prompt, "")]

    def _encoders(self) -> list[str]:
        return [name for name in self._shelves if name != VAE]

    def _captions(self) -> list[str]:
        captions = itertools.chain([""], self._parts.spec.eval.prompts, *(feed.captions() for feed in self._feeds))
        return sorted(set(captions), key=lambda caption: (len(caption), caption))

    def _lacking_captions(self, name: str) -> list[str]:
        return self._shelves[name].lacking(self._captions())

    def _views(self) -> dict[Any, View]:
        return {view.key: view for feed in self._feeds for view in feed.views()}

    def _lacking_views(self) -> list[View]:
        views = self._views()
        return [views[key] for key in self._shelves[VAE].lacking(views)]

    def _view_batches(self) -> Iterator[list[View]]:
        by_size = sorted(self._lacking_views(), key=lambda view: view.size)
        for size, views in itertools.groupby(by_size, key=lambda view: view.size):
            yield from _batched(list(views), images_at_once(size))

    def _class_images(self) -> list[ImageRecord]:
        images, count = self._feeds[0].images, self._feeds[0].class_images
        return [one for row in range(len(images) - count, len(images)) if not (one := images[row]).digest]

    def _encode_captions(self, name: str, captions: list[str], device: torch.device) -> None:
        for caption, encoded in zip(captions, self._parts.encode(name, captions, device), strict=True):
            self._shelves[name].put(caption, encoded)

    def _encode_views(self, loaded: tuple[list[View], list[torch.Tensor]], device: torch.device) -> None:
        views, pixels = loaded
        for view, posterior in zip(views, self._parts.posteriors(pixels, device), strict=True):
            self._shelves[VAE].put(view.key, posterior)

    def _draw(self, numbered: tuple[int, ImageRecord], device: torch.device) -> None:
        number, image = numbered
        seed, (prompt,) = self._parts.spec.train.seed + CLASS_SEEDS + number, image.captions
        drawn = self._parts.draw(prompt, self.cached(prompt), seed, device)
        with atomic_write(image.file) as draft:
            drawn.save(draft)


def images_at_once(size: tuple[int, int]) -> int:
    return min(IMAGES_AT_ONCE, max(1, PIXELS_AT_ONCE // (size[0] * size[1])))


def _is_whole(drawn: ImageRecord) -> bool:
    try:
        with Image.open(drawn.file) as image:
            image.verify()  # PNG has a checksum for each chunk
    except (OSError, SyntaxError, ValueError):
        return False
    return True


def _with_pixels(views: list[View]) -> tuple[list[View], list[torch.Tensor]]:
    return views, [view.pixels() for view in views]


def _batched(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))
