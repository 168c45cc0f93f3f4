"""Fine-tuning of a diffusers pipeline: its denoiser, text encoders and VAE in one engine."""

import difflib
import os
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from rich.filesize import decimal

from zlaunch.api import Batch, Runner
from zlaunch.cache import cache_folder, digest_of
from zlaunch.data.images.catalog import write_catalog
from zlaunch.errors import UsageError, some_of
from zlaunch.models.download import fetch_side_files, fetch_weights
from zlaunch.models.pipeline import PIPELINE_SIDE_FILES, PipelineFolder
from zlaunch.models.single_file import convert_single_file
from zlaunch.progress import Progress
from zlaunch.spec import Spec, paths
from zlaunch.tasks.base import Activations, DataPreview, Inputs, Task
from zlaunch.tasks.diffusion import memory
from zlaunch.tasks.diffusion.cache import LatentCache, encoder_identity
from zlaunch.tasks.diffusion.dataset import ImageDataset, class_images_to_generate, find_images, notes_on
from zlaunch.tasks.diffusion.export import DiffusionExport
from zlaunch.tasks.diffusion.families import family_of
from zlaunch.tasks.diffusion.family import VAE, Family
from zlaunch.tasks.diffusion.models import CachedOutputs, PipelineModels, build_models, read_initial_lora, with_parts_of
from zlaunch.tasks.diffusion.precompute import Precompute
from zlaunch.tensors.reader import TensorStream, known_shapes

LONGEST_CAPTION = 1024  # tokens
ALWAYS_WORTH_CACHING = 1000  # images


class Diffusion(Task):
    """`task: diffusion`. What differs between pipelines is in their `Family`."""

    exporter: DiffusionExport

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, subsample: bool = False) -> Inputs:
        """Returns "model", the pipeline's folder, and "train" and "held_out", the catalogs of the images.

        The last "class_images" of "train" are those of `data.prior`. The other keys are for `__init__` alone.
        """
        family = _fetched_family(spec, progress)
        _check_sampling(spec, family, progress)
        init = spec.lora and spec.lora.init
        if not init:  # Otherwise that LoRA decides what trains.
            _with_family_defaults(spec, family)  # It refuses before the long download.
        found = find_images(spec, progress, subsample)
        _fetch_weights(spec, family, progress)
        initial_lora = read_initial_lora(family, Path(init)) if init else None
        spec = _with_family_defaults(with_parts_of(spec, initial_lora), family)
        generates_class_images = spec.data.prior and not spec.data.prior.path
        named = family.parts if generates_class_images else _cached_parts(family, spec)
        if named and not known_shapes():
            progress.stage("Fingerprinting the model, for the cache")
        identities = {name: "unread" if known_shapes() else encoder_identity(family, name) for name in named}
        prior_images = found.prior_images or class_images_to_generate(spec, family, identities)
        return {
            "model": str(family.base.folder),
            "start": initial_lora,
            "identities": identities,
            "train": write_catalog(found.train + prior_images),
            "class_images": len(prior_images),
            "held_out": write_catalog(found.validation) if found.validation else None,
            "captions": found.origins,
        }

    @staticmethod
    def exporter_of(spec: Spec, notes: dict[str, Any], progress: Progress) -> DiffusionExport:
        family = _fetched_family(spec, progress)
        _fetch_weights(spec, family, progress)
        return DiffusionExport(PipelineModels(family, spec, notes["lora_layers"]))

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        family = family_of(PipelineFolder(Path(inputs["model"])), spec)
        self._progress = progress
        self._initial_lora = initial = inputs["start"]
        self._pipeline = build_models(family, _with_family_defaults(with_parts_of(spec, initial), family), initial)
        spec = self._pipeline.spec

        text_settings = [spec.train.precision, family.length]
        self._caches = {
            name: LatentCache(inputs["identities"][name], spec.launch.device, [] if name == VAE else text_settings)
            for name in _cached_parts(family, spec)
        }
        self._training = ImageDataset(inputs["train"], inputs["class_images"], family, spec, self._caches, trains=True)
        self._datasets = [self._training]
        self.examples = self._training.examples
        self.validation = None
        if inputs["held_out"]:
            validation = ImageDataset(inputs["held_out"], 0, family, spec, self._caches, trains=False)
            self._datasets.append(validation)
            self.validation = validation.examples
            if isinstance(spec.data.eval, float):
                self.validation_places = list(map(os.fsdecode, validation.images.column("path")))
        self._precompute = Precompute(self._pipeline, self._caches, self._datasets)
        if spec.data.cache == "auto" and not self._cache_pays(spec):
            self._caches.clear()  # The datasets and `Precompute` share this dict.
        self.spec = spec.but(data=spec.data.but(cache=bool(self._caches)))

        self.components = {name: stored.component() for name, stored in self._pipeline.stored.items()}
        for name in self._caches.keys() - {VAE}:
            self.components[name].is_kept = False
        self.exporter = DiffusionExport(self._pipeline)
        self.export_notes = {"model": inputs["model"], "lora_layers": initial and initial["layers"]}
        self.snapshot_bytes = self.exporter.snapshot_bytes
        self.counts = {
            "train": len(self._training.images) - inputs["class_images"],
            "held_out": len(self.validation or ()),
            "class": inputs["class_images"],
        }
        self.described = self._description(inputs["captions"])

    @cached_property
    def activations(self) -> Activations:
        return memory.activations(self._pipeline, self.components, self._caches, self._training)

    def data_preview(self, progress: Progress) -> DataPreview:
        for note in notes_on(self._datasets, self._pipeline.family):
            progress.note(note)
        dataset = self._training
        words = [len(caption.split()) for caption in dataset.captions()]
        image = dataset.images[0]
        width, height = dataset.buckets[dataset.bucket_of[0]]
        where = f"{image.file}, {image.width}x{image.height}, trained at {width}x{height}"
        return DataPreview(f"captions of {min(words):,} to {max(words):,} words", where, [(image.captions[0], False)])

    def identity(self) -> dict[str, str]:
        rows = [self._training.images.column(name) for name in ("digest", "captions", "repeats")]
        if not all(rows[0]):  # Generated class images have no digest, and depend on the sampler's settings.
            rows.append([self.spec.eval.inference_steps, float(self.spec.eval.guidance or 0)])
        init = {"lora.init": self._initial_lora["digest"]} if self._initial_lora else {}
        return {"model": self.exporter.base_identity(), "data": digest_of(rows)} | init

    def check(self) -> None:
        shortfall = self._precompute.shortfall() if self._caches else None
        if shortfall:
            raise UsageError(f"{_no_room(*shortfall)} Make room, or set it to false.", "data.cache")
        self.exporter.rehearse()
        for name, stored in self._pipeline.stored.items():
            if stored.unused:
                self._progress.note(f"The {name} stores weights that it does not use: {some_of(stored.unused, 3)}.")
        for note in notes_on(self._datasets, self._pipeline.family):
            self._progress.note(note)

    def enable_checkpointing(self) -> None:
        self._pipeline.enable_checkpointing()

    def precompute(self, runner: Runner, progress: Progress) -> None:
        self._precompute.run(runner, progress)

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        return self._pipeline.loss(batch.examples, device)

    def sample(self, prompts: list[str], runner: Runner) -> list[Image]:
        def load(number: int) -> tuple[int, list[CachedOutputs]]:
            """Reads the cache outside the engine, so that the ranks can still save if the cache has gone."""
            return number, self._precompute.cached(prompts[number])

        def generate(loaded: tuple[int, list[CachedOutputs]]) -> Image:
            number, cached = loaded
            return self._pipeline.generate(prompts[number], cached, self.spec.train.seed + number, runner.device)

        return runner.map(generate, range(len(prompts)), load)

    def save_snapshot(self, trained: TensorStream, folder: Path) -> None:
        self.exporter.save_snapshot(trained, folder)

    def _cache_pays(self, spec: Spec) -> bool:
        """Whether `data.cache: auto` is on: the run will see all the images or they are few, and the disk has room."""
        train = spec.train
        seen = train.steps * train.batch_size if train.steps else (train.epochs or 1) * len(self.examples)
        if seen < len(self._training.images) > ALWAYS_WORTH_CACHING:
            return False
        if shortfall := self._precompute.shortfall():
            self._progress.note(f"Nothing is cached: {_no_room(*shortfall)}")
        return not shortfall

    def _description(self, origins: dict[str, int]) -> dict[str, str]:
        family = self._pipeline.family
        counts = self.counts
        data = [f"{counts['train']:,} images" if counts["train"] > 1 else "1 image"]
        if len(self.examples) > counts["train"]:
            data.append(f"{len(self.examples):,} rows with their repeats")
        if counts["held_out"]:
            data.append(f"{counts['held_out']:,} for validation")
        if counts["class"]:
            data.append(f"{counts['class']:,} class images")
        buckets = Counter(self._training.buckets[bucket] for bucket in self._training.bucket_of).most_common()
        frozen = [name for name in self.components if name not in self._pipeline.trained]
        state = {name: " (cached)" if name == VAE else " (cached, then freed)" for name in self._caches}
        return {
            "Data": ", ".join(data),
            "Captions": ", ".join(f"{origin} ({count:,})" for origin, count in origins.items()),
            "Buckets": some_of((f"{width}x{height} ({count:,})" for (width, height), count in buckets), 8),
            "Family": f"{family.name}, {family.objective.name}",
            "Parts": f"{', '.join(self._pipeline.trained)} to train; "
            f"frozen: {', '.join(name + state.get(name, '') for name in frozen)}",
        }


def _with_family_defaults(spec: Spec, family: Family) -> Spec:
    """The spec, with the keys filled in and checked whose defaults and limits depend on the family."""
    trained = _components(spec, family)
    train = family.objective.train.but(
        components=trained, learning_rate=_learning_rate(spec, trained), guidance=family.guidance
    )
    if family.length > LONGEST_CAPTION:
        raise UsageError(f"a caption is at most {LONGEST_CAPTION} tokens. Lower it.", "data.max_length")
    data = spec.data.but(resolution=_resolution(spec, family), max_length=family.length or None)
    defaults = family.default_sampling(family.base)
    given = spec.eval
    sampler = given.but(
        inference_steps=given.inference_steps or defaults.inference_steps,
        guidance=defaults.guidance if given.guidance is None else given.guidance,
    )
    return spec.but(train=train, data=data, eval=sampler)


def _check_sampling(spec: Spec, family: Family, progress: Progress) -> None:
    """Asks for the sampler's settings where the spec has none and the model may be distilled.

    With the pipeline's defaults, a distilled model gives noise or burnt images.
    """
    is_given = spec.eval.inference_steps and spec.eval.guidance is not None
    if is_given or not family.is_sampling_unknown(family.base, spec.model.path):
        return
    defaults = family.default_sampling(family.base)
    advice = (
        "This model may be a distilled one, such as a Turbo, and its config does not say. Set eval.inference_steps and "
        f"eval.guidance as its model card says; one that is not distilled takes {defaults.inference_steps} and "
        f"{defaults.guidance:g}."
    )
    if spec.data.prior and not spec.data.prior.path:
        raise UsageError(
            f"the class images are trained on, so they must be generated right. {advice} Or give data.prior.path.",
            "data.prior",
        )
    if spec.eval.prompts:
        progress.note(advice)


def _components(spec: Spec, family: Family) -> list[str]:
    trainable = [family.denoiser, *family.encoders]
    wanted = spec.train.components or [family.denoiser]
    for name in wanted:
        if name not in trainable:
            is_a_denoiser = name in ("unet", "transformer")
            close = [family.denoiser] if is_a_denoiser else difflib.get_close_matches(name, trainable, 1)
            cause = "the VAE stays frozen" if name == VAE else f"{family.name} has no {name}"
            guess = f"Did you mean {close[0]}? " if close else ""
            raise UsageError(f"{cause}. {guess}These can train: {', '.join(trainable)}.", "train.components")
    return [name for name in trainable if name in wanted]


def _learning_rate(spec: Spec, trained: list[str]) -> float | dict[str, float] | None:
    rates = spec.train.learning_rate
    if not isinstance(rates, dict):
        return rates
    if strays := rates.keys() - trained:
        raise UsageError(
            f"{min(strays)} does not train; {', '.join(trained)} does. Add it to train.components, or remove it here.",
            "train.learning_rate",
        )
    return {name: rates.get(name, spec.default_learning_rate) for name in trained}


def _resolution(spec: Spec, family: Family) -> int:
    side = spec.data.resolution or family.default_resolution
    multiple = family.multiple
    if side % multiple:
        close = max(1, round(side / multiple)) * multiple
        raise UsageError(f"{family.name} needs a multiple of {multiple}. Set it to {close}.", "data.resolution")
    if side > family.longest_side:
        raise UsageError(f"this model has positions for {family.longest_side} pixels. Lower it.", "data.resolution")
    return side


def _fetched_family(spec: Spec, progress: Progress) -> Family:
    is_single_file = paths.exists(spec.model.path) and Path(spec.model.path).is_file()
    folder = (
        convert_single_file(spec.model, progress)
        if is_single_file
        else fetch_side_files(spec.model, PIPELINE_SIDE_FILES)
    )
    return family_of(PipelineFolder(folder), spec)


def _fetch_weights(spec: Spec, family: Family, progress: Progress) -> None:
    saves_all = not spec.lora or spec.export.merge
    needed = {name: files for name, files in family.base.weight_names().items() if saves_all or name in family.parts}
    fetch_weights(spec.model, family.base.folder, progress, needed)


def _cached_parts(family: Family, spec: Spec) -> list[str]:
    """The parts whose outputs go into the latent cache: the frozen text encoders and the VAE."""
    frozen = [name for name in (*family.encoders, VAE) if name not in (spec.train.components or ())]
    return frozen if spec.data.cache else []


def _no_room(needed: int, free: int) -> str:
    return f"it may take {decimal(needed)}, and the disk of {cache_folder()} has {decimal(free)} free."
