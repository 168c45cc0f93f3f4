"""The disk cache of latents and text embeddings, and what fills it before step 1, class images included.

Every name in the cache is a digest of content.
"""

import itertools
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from operator import attrgetter
from pathlib import Path
from typing import Any

import diffusers
import PIL
import torch
import transformers
from PIL import Image
from rich.filesize import decimal
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from zlaunch.api import Runner
from zlaunch.cache import cache_entry, cache_folder, code_digest, digest_of, file_digest, remembered_digest
from zlaunch.compat.versions import has_extra
from zlaunch.data.batches import batches
from zlaunch.data.images.catalog import ImageRecord
from zlaunch.errors import CacheLost, ZlaunchError
from zlaunch.files import atomic_write
from zlaunch.models.component import Component
from zlaunch.models.side_files import files_in
from zlaunch.models.stored import model_files
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.base import Stager
from zlaunch.tasks.diffusion.conditioning import Prompt, View
from zlaunch.tasks.diffusion.dataset import ImageDataset
from zlaunch.tasks.diffusion.encoders import EncoderOutputs, TextEncoder
from zlaunch.tasks.diffusion.family import VAE, Family
from zlaunch.tasks.diffusion.models import CachedOutputs, PipelineModels
from zlaunch.tasks.diffusion.quantization import scheme_of
from zlaunch.tasks.diffusion.samples import SampleRequest, sample_requests
from zlaunch.tensors.reader import checksum, known_shapes

# With what they import, these compute every latent and text embedding.
ENCODING_CODE = (__name__, "zlaunch.tasks.diffusion.families", "zlaunch.tasks.diffusion.quantization")
ALWAYS_WORTH_CACHING = 1000  # images
CAPTIONS_AT_ONCE = 8
PIXELS_AT_ONCE = 1024**2
IMAGES_AT_ONCE = 64
ENTRIES_CHECKED_AT_ONCE = 64
CLASS_SEEDS = 2**31  # the first class image's seed, far from those of the samples


class LatentCache:
    """The cached outputs of one frozen component under one set of settings. A key is any JSON value."""

    def __init__(self, *settings: Any) -> None:
        self._folder = cache_entry(cache_folder() / "encoded", code_digest(*ENCODING_CODE), settings)

    def missing(self, keys: Iterable[Any]) -> list[Any]:
        return [key for key in keys if not self._has(key)]

    def put(self, key: Any, tensors: EncoderOutputs) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        try:
            with atomic_write(self._path(key)) as draft:
                save_file(tensors, draft, {"checksum": _checksum(tensors)})
        except (OSError, SafetensorError) as error:
            fix = "Make room, move it with HF_DATASETS_CACHE, or set data.cache to false."
            raise ZlaunchError(f"Writing to the cache {self._folder} failed ({error}). {fix}") from error

    def get(self, key: Any) -> EncoderOutputs:
        path = self._path(key)
        try:
            if not path.exists():  # NFS remembers a miss until the folder is opened again.
                os.scandir(self._folder).close()
            with safe_open(path, "pt", backend="pread") as file:
                tensors = file.get_tensors()
                if file.metadata() == {"checksum": _checksum(tensors)}:
                    return tensors
        except (OSError, SafetensorError) as error:
            raise CacheLost(f"{path} has gone from the cache, or can't be read.") from error
        raise CacheLost(f"{path} is damaged.")

    def drop_damaged(self, keys: Iterable[Any]) -> None:
        """Reads these entries and deletes those that fail their checksum, so that they are `missing` afterwards."""
        for key in keys:
            try:
                self.get(key)
            except CacheLost:
                with suppress(OSError):
                    self._path(key).unlink()

    def _has(self, key: Any) -> bool:
        try:
            with safe_open(self._path(key), "pt"):
                return True
        except (OSError, SafetensorError):  # A crash may have cut it short.
            return False

    def _path(self, key: Any) -> Path:
        return self._folder / f"{digest_of(key)}.safetensors"


LatentCaches = dict[str, LatentCache]  # by part


def part_identities(spec: Spec, family: Family, progress: Progress) -> dict[str, str]:
    """The digests of the parts whose outputs are cached. Class images are an output of all of them."""
    parts = family.parts if spec.data.generates_class_images else _cached_parts(spec, family)
    if known_shapes():
        return dict.fromkeys(parts, "unread")
    if parts:
        progress.stage("Fingerprinting the model, for the cache")
    return {name: _identity(spec, family, name) for name in parts}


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
    sampling += [spec.model.clip_skip] if spec.model.clip_skip else []
    key = [sorted(identities.items()), scheduler, prior.prompt, sampling, spec.train.seed, spec.train.precision]
    folder = cache_folder() / "class-images" / digest_of(key)
    return [ImageRecord(os.fsencode(folder / f"{n}.png"), "", side, side, [prior.prompt]) for n in range(prior.count)]


def latent_caches(spec: Spec, family: Family, identities: Mapping[str, str]) -> LatentCaches:
    text_settings = [spec.train.precision, *family.text_settings]
    return {
        name: LatentCache(identities[name], spec.launch.device, [] if name == VAE else text_settings)
        for name in _cached_parts(spec, family)
    }


def _cached_parts(spec: Spec, family: Family) -> list[str]:
    """The parts whose outputs go into the latent cache: the frozen text encoders and the VAE."""
    frozen = [name for name in (*family.encoders, VAE) if name not in (spec.train.components or ())]
    return frozen if spec.data.cache else []


def _identity(spec: Spec, family: Family, component: str) -> str:
    """The digest of a pipeline component's files, its quantization, and the versions of the libraries that run it."""
    base = family.base
    files = model_files(base.folder / component, base.weight_names()[component])
    if component in family.encoders:
        files += files_in(base.folder / family.encoders[component].tokenizer_name, ["*"])
    versions = [library.__version__ for library in (diffusers, transformers, torch, PIL)]
    if family.is_video and has_extra("av"):
        versions.append(metadata.version("av"))
    identity = digest_of([base.class_name, component, versions, [remembered_digest(file) for file in files]])
    scheme = scheme_of(spec, family, component)
    return f"{identity} {scheme.name}" if scheme else identity


def _checksum(tensors: EncoderOutputs) -> str:
    return digest_of(sorted((name, str(value.dtype), value.shape, checksum(value)) for name, value in tensors.items()))


class Precompute:
    """Fills the latent cache of each frozen component, and generates the class images that are missing."""

    def __init__(self, models: PipelineModels, caches: LatentCaches, datasets: list[ImageDataset]) -> None:
        self._models = models
        self._caches = caches
        self._datasets = datasets

    def encode(self, components: Mapping[str, Component], stager: Stager, progress: Progress) -> None:
        """Encodes the captions and the user's images. A part is loaded only if its cache lacks something."""
        # Every rank takes part in every map. Rank 0's list of what is missing is the one that counts.
        device = stager.device
        for name, cache in self._caches.items():
            progress.stage(f"Checking the cache of the {name}")
            keys = list(self._views() if name == VAE else self._prompts(name))
            missing = set(cache.missing(keys))
            present = batches([key for key in keys if key not in missing], ENTRIES_CHECKED_AT_ONCE)
            stager.map(None, lambda _checked: None, list(present), cache.drop_damaged, progress)
        for name in self._encoders():
            progress.stage(f"Caching the captions of the {name}")
            absent = self._missing_prompts(name)
            at_once = prompts_at_once(self._models.family.encoders[name])
            work = partial(self._encode_prompts, name, device)
            stager.map(components[name], work, list(batches(absent, at_once)), list, progress)
        if VAE in self._caches:
            progress.stage("Caching the images' latents")
            vae = self._models.family.base.model(VAE, torch.float32)  # The engine needs the other one, for samples.
            views = _in_batches(view for view in self._missing_views() if view.image.digest)
            encode = partial(self._encode_views, vae.module, device)
            component = replace(vae.component(), is_whole=components[VAE].is_whole)
            stager.map(component, encode, list(views), _with_pixels, progress)

    def generate_class_images(self, runner: Runner, progress: Progress) -> None:
        """Draws the class images that are missing, which takes the denoiser, and encodes them."""
        if not (class_images := self._class_images()):
            return
        progress.stage("Generating the class images")
        absent = [(number, image) for number, image in enumerate(class_images) if not _is_whole(image)]
        runner.map(partial(self._generate_class_image, runner.device), absent, progress=progress)
        if VAE in self._caches:
            progress.stage("Caching the class images' latents")
            work = partial(self._encode_views, self._models.models[VAE], runner.device)
            runner.map(work, list(_in_batches(self._missing_views())), _with_pixels, progress)

    def pays(self, progress: Progress) -> bool:
        """Whether `data.cache: auto` is on: the run will see all the images or they are few, and the disk has room."""
        train = self._models.spec.train
        training = self._datasets[0]
        seen = train.steps * train.batch_size if train.steps else (train.epochs or 1) * len(training.examples)
        if seen < len(training.images) > ALWAYS_WORTH_CACHING:
            return False
        if shortfall := self.shortfall():
            progress.note(f"Nothing is cached: {shortfall}")
        return not shortfall

    def shortfall(self) -> str | None:
        """Says so if the disk may lack room for what the cache is yet to take."""
        family = self._models.family
        needed = 0
        for name in self._encoders():
            values = sum(map(family.encoders[name].most_elements_of, self._missing_prompts(name)))
            needed += values * self._models.dtype.itemsize
        needed += (
            sum(math.prod(family.latent_shape(view)) for view in self._missing_views()) * 2 * torch.float32.itemsize
        )
        free = shutil.disk_usage(cache_folder()).free
        sizes = f"it may take {decimal(needed)}, and the disk of {cache_folder()} has {decimal(free)} free."
        return sizes if needed > free else None

    def cached(self, request: SampleRequest) -> list[CachedOutputs]:
        """The cached text embeddings of a sample's prompt and of its negative one."""
        encoders = self._models.family.encoders
        return [
            {name: self._caches[name].get(encoders[name].key(prompt)) for name in self._encoders()}
            for prompt in self._models.prompts(request)
        ]

    def _encoders(self) -> list[str]:
        return [name for name in self._caches if name != VAE]

    def _prompts(self, name: str) -> dict[Any, Prompt]:
        """The prompts of one encoder, by their keys in its cache, with the shortest captions first."""
        encoder = self._models.family.encoders[name]
        # A class image trains on captions that may vary, and is drawn from its prompt as it was written.
        for_class_images = {SampleRequest(image.captions[0]) for image in self._class_images()}
        requests = sample_requests(self._models.spec, self._models.family)
        of_samples = map(self._models.prompts, [*requests, *for_class_images])
        prompts = itertools.chain(*of_samples, *(dataset.prompts(encoder.sees_pictures) for dataset in self._datasets))
        return {encoder.key(one): one for one in sorted(prompts, key=lambda one: (len(one.caption), one.caption))}

    def _missing_prompts(self, name: str) -> list[Prompt]:
        prompts = self._prompts(name)
        return [prompts[key] for key in self._caches[name].missing(prompts)]

    def _views(self) -> dict[Any, View]:
        return {view.key: view for dataset in self._datasets for view in dataset.views()}

    def _missing_views(self) -> list[View]:
        views = self._views()
        return [views[key] for key in self._caches[VAE].missing(views)]

    def _class_images(self) -> list[ImageRecord]:
        """The class images that the base model generates. The user's have a digest."""
        images = self._datasets[0].images
        last = (images[row] for row in range(len(images) - self._datasets[0].class_images, len(images)))
        return [image for image in last if not image.digest]

    def _encode_prompts(self, name: str, device: torch.device, prompts: list[Prompt]) -> None:
        encoder = self._models.family.encoders[name]
        for prompt, encoded in zip(prompts, self._models.encode(name, prompts, device), strict=True):
            self._caches[name].put(encoder.key(prompt), encoded)

    def _encode_views(self, vae: Any, device: torch.device, loaded: tuple[list[View], list[torch.Tensor]]) -> None:
        views, pixels = loaded
        for view, posterior in zip(views, self._models.posteriors(pixels, device, vae), strict=True):
            self._caches[VAE].put(view.key, posterior)

    def _generate_class_image(self, device: torch.device, numbered: tuple[int, ImageRecord]) -> None:
        number, image = numbered
        request = SampleRequest(image.captions[0])
        seed = self._models.spec.train.seed + CLASS_SEEDS + number
        generated = self._models.generate(request, self.cached(request), seed, device)
        with atomic_write(image.file) as draft:
            generated.save(draft)


def prompts_at_once(encoder: TextEncoder) -> int:
    """Prompts with pictures differ in the calls that they make, so each rank takes one at a time."""
    return 1 if encoder.sees_pictures else CAPTIONS_AT_ONCE


def views_at_once(shape: tuple[int, ...]) -> int:
    return min(IMAGES_AT_ONCE, max(1, PIXELS_AT_ONCE // math.prod(shape)))


def _in_batches(views: Iterable[View]) -> Iterator[list[View]]:
    shape_of = attrgetter("shape")
    for shape, of_a_shape in itertools.groupby(sorted(views, key=shape_of), key=shape_of):
        yield from batches(list(of_a_shape), views_at_once(shape))


def _with_pixels(views: list[View]) -> tuple[list[View], list[torch.Tensor]]:
    return views, [view.pixels() for view in views]


def _is_whole(record: ImageRecord) -> bool:
    try:
        with Image.open(record.file) as image:
            image.verify()  # PNG has a checksum for each chunk.
    except (OSError, SyntaxError, ValueError):
        return False
    return True
