"""Fine-tuning of a diffusers pipeline: its parts in one engine, the defaults of its spec, and its activation memory."""

import difflib
import math
import os
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import nn

from zlaunch.api import Batch, Runner
from zlaunch.cache import digest_of
from zlaunch.data.images.catalog import write_catalog
from zlaunch.data.images.decode import Crop
from zlaunch.errors import UsageError, some_of
from zlaunch.models.component import Component
from zlaunch.models.download import fetch_weights
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.models.single_file import fetch_pipeline
from zlaunch.models.trace import Trace, trace_memory
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.base import CPU, Activations, DataPreview, Inputs, Task
from zlaunch.tasks.diffusion.cache import CAPTIONS_AT_ONCE, LatentCache, Precompute, encoder_identity, images_at_once
from zlaunch.tasks.diffusion.dataset import ImageDataset, ImageExample, class_images_to_generate, find_images, notes_on
from zlaunch.tasks.diffusion.export import DiffusionExport
from zlaunch.tasks.diffusion.families import family_of
from zlaunch.tasks.diffusion.family import VAE, Family
from zlaunch.tasks.diffusion.models import CachedOutputs, PipelineModels, build_models, read_initial_lora, with_parts_of
from zlaunch.tensors.reader import TensorStream, known_shapes

LONGEST_CAPTION = 1024  # tokens
ALWAYS_WORTH_CACHING = 1000  # images
GUESS_MARGIN = 1.5  # for the norms and activation functions between the layers that are counted
VAE_BYTES = 2500  # for each pixel: four fp32 maps of 128 channels, and some to spare


class Diffusion(Task):
    """`task: diffusion`. What differs between pipelines is in their `Family`."""

    exporter: DiffusionExport

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, subsample: bool = False) -> Inputs:
        """Returns "model", the pipeline's folder, and "train" and "held_out", the catalogs of the images.

        The last "class_images" of "train" are those of `data.prior`. The other keys are for `__init__` alone.
        """
        family = family_of(PipelineFolder(fetch_pipeline(spec.model, progress)), spec)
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
        family = family_of(PipelineFolder(fetch_pipeline(spec.model, progress)), spec)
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
            if isinstance(spec.data.eval, int | float):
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
        try:
            return _traced_activations(self._pipeline, self.components, self._caches, self._training)
        except Exception as error:  # A model's code can fail in any way without its values, and must still train.
            return _guessed_activations(self._pipeline, self.components, type(error).__name__)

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
        if self._caches and (shortfall := self._precompute.shortfall()):
            raise UsageError(f"{shortfall} Make room, or set it to false.", "data.cache")
        self.exporter.rehearse()
        for name, stored in self._pipeline.stored.items():
            if stored.unused:
                self._progress.note(f"The {name} stores weights that it does not use: {some_of(stored.unused, 3)}.")
        for note in notes_on(self._datasets, self._pipeline.family):
            self._progress.note(note)

    def enable_checkpointing(self) -> None:
        pipeline = self._pipeline
        pipeline.models[pipeline.family.denoiser].enable_gradient_checkpointing()
        for name in pipeline.family.encoders.keys() & pipeline.trained:
            pipeline.models[name].activation_checkpointing_enable()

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
            self._progress.note(f"Nothing is cached: {shortfall}")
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
    rates = _learning_rate(spec, trained)
    train = family.objective.train.but(components=trained, learning_rate=rates, guidance=family.guidance)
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
    side = spec.data.largest_resolution or family.default_resolution
    multiple = family.multiple
    if side % multiple:
        close = max(1, round(side / multiple)) * multiple
        raise UsageError(f"{family.name} needs a multiple of {multiple}. Set it to {close}.", "data.resolution")
    if side > family.longest_side:
        raise UsageError(f"this model has positions for {family.longest_side} pixels. Lower it.", "data.resolution")
    return side


def _fetch_weights(spec: Spec, family: Family, progress: Progress) -> None:
    saves_all = not spec.lora or spec.export.merge
    needed = {name: files for name, files in family.base.weight_names().items() if saves_all or name in family.parts}
    fetch_weights(spec.model, family.base.folder, progress, needed)


def _cached_parts(family: Family, spec: Spec) -> list[str]:
    """The parts whose outputs go into the latent cache: the frozen text encoders and the VAE."""
    frozen = [name for name in (*family.encoders, VAE) if name not in (spec.train.components or ())]
    return frozen if spec.data.cache else []


def _traced_activations(
    pipeline: PipelineModels, components: dict[str, Component], cached: Collection[str], dataset: ImageDataset
) -> Activations:
    """The activations for the largest bucket and the longest caption. The `cached` parts run only before step 1."""
    width, height = size = max((dataset.buckets[at] for at in set(dataset.bucket_of)), key=math.prod)
    pixels = torch.zeros(3, height, width)
    captions = set(dataset.captions())
    caption = max(sorted(captions), key=len)
    outputs: CachedOutputs = {}

    def trace(work: Callable[[], Any], *names: str) -> Trace:
        return trace_memory(work, [components[name] for name in names], pipeline.dtype)

    def run(name: str) -> None:
        count = at_once[name]
        with torch.no_grad():
            if name == VAE:
                output = pipeline.posteriors([pixels] * count, CPU)[0]
            else:
                output = pipeline.encode(name, [caption] * count, CPU)[0]
        outputs[name] = {key: torch.zeros(value.shape, dtype=value.dtype) for key, value in output.items()}

    def decode() -> None:
        vae = pipeline.models[VAE]
        latents = outputs[VAE]["mean"][None]
        with torch.no_grad():
            vae.decode(latents.unsqueeze(2) if any(isinstance(m, nn.Conv3d) for m in vae.modules()) else latents)

    images = min(images_at_once(size), len(dataset.images) * (2 if pipeline.spec.data.flip else 1))
    at_once = dict.fromkeys(cached, min(CAPTIONS_AT_ONCE, len(captions) + 1)) | {VAE: images}
    once = {name: trace(partial(run, name), name).peak for name in {*cached, VAE}}
    noise = torch.zeros_like(outputs[VAE]["mean"])
    encoded = {name: outputs[name] for name in at_once}
    example = ImageExample(Crop(size, size), caption, encoded, None, 1, 0.5, noise, noise)
    running = components.keys() - cached | {VAE}
    step = Activations.of(trace(lambda: pipeline.loss([example], CPU), *running), width * height)
    encoding = 0 if VAE in cached else once[VAE] // (images * width * height)  # before the denoiser holds anything
    prior = pipeline.spec.data.prior
    sampling = 0
    if pipeline.spec.eval.prompts or (prior and not prior.path):  # Guidance runs the denoiser on two at once.
        denoising = trace(torch.no_grad()(lambda: pipeline.loss([example], CPU)), *running)
        sampling = max(trace(decode, VAE).peak, 2 * denoising.peak)
    return replace(
        step,
        kept=max(step.kept, encoding),
        checkpointed=max(step.checkpointed or 0, encoding),
        precompute=max([sampling, *(once[name] for name in cached)]),
        sampling=sampling if pipeline.spec.eval.prompts else 0,
    )


def _guessed_activations(pipeline: PipelineModels, components: dict[str, Component], cause: str) -> Activations:
    """A cautious guess: that every layer of the denoiser keeps its input and output for each patch of the latents."""
    family = pipeline.family
    denoiser = components[family.denoiser]
    tokens_a_pixel = 1 / family.patch**2 + family.length / (pipeline.spec.data.largest_resolution or 1) ** 2
    scale = tokens_a_pixel * pipeline.dtype.itemsize * GUESS_MARGIN
    blocks = [widths for widths in map(_widths, denoiser.blocks()) if widths]
    kept = sum(_widths(denoiser.module)) * scale
    checkpointed = (sum(map(min, blocks)) + 2 * max(map(sum, blocks), default=0)) * scale
    return Activations(math.ceil(max(kept, VAE_BYTES)), math.ceil(max(checkpointed, VAE_BYTES)), guessed=cause)


def _widths(module: nn.Module) -> list[int]:
    linear = [one.in_features + one.out_features for one in module.modules() if isinstance(one, nn.Linear)]
    return linear + [one.in_channels + one.out_channels for one in module.modules() if isinstance(one, nn.Conv2d)]
