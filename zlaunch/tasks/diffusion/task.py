"""Fine-tuning of a diffusers pipeline: its denoiser, text encoders and VAE in one engine."""

import difflib
import os
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from zlaunch.api import Batch, Runner
from zlaunch.cache import cache_folder, digest_of
from zlaunch.data.images.catalog import write_catalog
from zlaunch.errors import UsageError, some_of
from zlaunch.export.result import Exporter
from zlaunch.models.download import fetch_settings, fetch_weights
from zlaunch.models.pipeline import SETTINGS, PipelineFolder
from zlaunch.models.single_file import converted
from zlaunch.progress import Progress
from zlaunch.spec import Spec, paths
from zlaunch.tasks.base import Activations, DataPreview, Inputs, Task
from zlaunch.tasks.diffusion import memory
from zlaunch.tasks.diffusion.cache import LatentCache, encoder_identity
from zlaunch.tasks.diffusion.dataset import ImageDataset, find_images, images_to_draw, notes_on
from zlaunch.tasks.diffusion.export import PipelineLoraExport, exporter_for
from zlaunch.tasks.diffusion.families import family_of
from zlaunch.tasks.diffusion.family import VAE, Family
from zlaunch.tasks.diffusion.models import Cached, PipelineModels, read_start, started_parts, with_its_parts
from zlaunch.tasks.diffusion.precompute import Precompute
from zlaunch.tensors.stream import Stream, known_shapes

# MERGED tasks.diffusion.settings: The keys of a spec whose defaults and limits depend on the family.

LONGEST_CAPTION = 1024


def resolved(spec: Spec, family: Family) -> Spec:
    trained = _components(spec, family)
    train = family.objective.train.but(
        components=trained, learning_rate=_learning_rate(spec, trained), guidance=family.guidance
    )
    if family.length > LONGEST_CAPTION:
        raise UsageError(f"a caption is at most {LONGEST_CAPTION} tokens. Lower it.", "data.max_length")
    data = spec.data.but(resolution=_resolution(spec, family), max_length=family.length or None)
    usual = family.usual_sampling(family.base)
    given = spec.eval
    drawing = given.but(
        inference_steps=given.inference_steps or usual.inference_steps,
        guidance=usual.guidance if given.guidance is None else given.guidance,
    )
    return spec.but(train=train, data=data, eval=drawing)


def check_sampling(spec: Spec, family: Family, progress: Progress) -> None:
    """For the spec as it was given. A distilled model draws noise or burnt images with the pipeline's defaults."""
    is_given = spec.eval.inference_steps and spec.eval.guidance is not None
    if is_given or not family.is_sampling_unknown(family.base, spec.model.path):
        return
    usual = family.usual_sampling(family.base)
    advice = (
        "This model may be a distilled one, such as a Turbo, and its config does not say. Set eval.inference_steps and "
        f"eval.guidance as its model card says; one that is not distilled takes {usual.inference_steps} and "
        f"{usual.guidance:g}."
    )
    if spec.data.prior and not spec.data.prior.path:
        raise UsageError(
            f"the class images are trained on, so they must be drawn right. {advice} Or give data.prior.path.",
            "data.prior",
        )
    if spec.eval.prompts:
        progress.note(advice)


def _components(spec: Spec, family: Family) -> list[str]:
    trainable, wanted = [family.denoiser, *family.encoders], spec.train.components or [family.denoiser]
    for name in wanted:
        if name not in trainable:
            close = (
                [family.denoiser] if name in ("unet", "transformer") else difflib.get_close_matches(name, trainable, 1)
            )
            cause = "the VAE stays frozen" if name == VAE else f"{family.name} has no {name}"
            guess = f"Did you mean {close[0]}? " if close else ""
            raise UsageError(f"{cause}. {guess}These can train: {', '.join(trainable)}.", "train.components")
    return [name for name in trainable if name in wanted]


def _learning_rate(spec: Spec, trained: list[str]) -> float | dict[str, float] | None:
    if not isinstance(rates := spec.train.learning_rate, dict):
        return rates
    if strays := rates.keys() - trained:
        raise UsageError(
            f"{min(strays)} does not train; {', '.join(trained)} does. Add it to train.components, or remove it here.",
            "train.learning_rate",
        )
    return {name: rates.get(name, spec.default_learning_rate) for name in trained}


def _resolution(spec: Spec, family: Family) -> int:
    side, multiple = spec.data.resolution or family.usual_resolution, family.multiple
    if side % multiple:
        close = max(1, round(side / multiple)) * multiple
        raise UsageError(f"{family.name} needs a multiple of {multiple}. Set it to {close}.", "data.resolution")
    if side > family.longest_side:
        raise UsageError(f"this model has positions for {family.longest_side} pixels. Lower it.", "data.resolution")
    return side


ALWAYS_WORTH_CACHING = 1000  # images


class Diffusion(Task):
    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, sampled: bool = False) -> Inputs:
        family = _fetched_family(spec, progress)
        check_sampling(spec, family, progress)
        if not (spec.lora and spec.lora.init):  # which decides what trains
            resolved(spec, family)  # refuses before the long download
        found = find_images(spec, progress, sampled)
        used = _fetch_weights(spec, family, progress)
        start = read_start(family, Path(spec.lora.init)) if spec.lora and spec.lora.init else None
        spec = resolved(with_its_parts(spec, start), family)
        draws = spec.data.prior and not spec.data.prior.path
        named = used if draws else _frozen(family, spec) if spec.data.cache else []
        if named and not known_shapes():
            progress.stage("Fingerprinting the model, for the cache")
        identities = {name: "unread" if known_shapes() else encoder_identity(family, name) for name in named}
        of_class = found.of_class or images_to_draw(spec, family, identities)
        return {
            "model": str(family.base.folder),
            "start": start,
            "identities": identities,
            "train": write_catalog(found.train + of_class),
            "class_images": len(of_class),
            "held_out": write_catalog(found.validation) if found.validation else None,
            "captions": found.origins,
        }

    @staticmethod
    def exporter_of(spec: Spec, notes: dict[str, Any], progress: Progress) -> Exporter:
        family = _fetched_family(spec, progress)
        _fetch_weights(spec, family, progress)
        return exporter_for(PipelineModels(family, spec, notes["lora_layers"]))

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        family = family_of(PipelineFolder(Path(inputs["model"])), spec)
        self._start = start = inputs["start"]
        self._parts = parts = started_parts(family, resolved(with_its_parts(spec, start), family), start)
        self._progress, spec = progress, parts.spec

        identities, text_settings = inputs["identities"], [spec.train.precision, family.length]
        self._shelves = {
            name: LatentCache(identities[name], spec.launch.device, [] if name == VAE else text_settings)
            for name in (_frozen(family, spec) if spec.data.cache else ())
        }
        self._feeds = [ImageDataset(inputs["train"], inputs["class_images"], family, spec, self._shelves, trains=True)]
        if inputs["held_out"]:
            self._feeds.append(ImageDataset(inputs["held_out"], 0, family, spec, self._shelves, trains=False))
        self.examples, self.validation = (
            self._feeds[0].examples,
            self._feeds[1].examples if inputs["held_out"] else None,
        )
        self._warm_up = Precompute(parts, self._shelves, self._feeds)
        if spec.data.cache == "auto" and not self._cache_pays(spec):
            self._shelves.clear()
        self.spec = spec.but(data=spec.data.but(cache=bool(self._shelves)))

        self.components = {name: stored.component() for name, stored in parts.stored.items()}
        for name in self._shelves.keys() - {VAE}:
            self.components[name].is_kept = False
        self.exporter = exporter_for(parts)
        self.export_notes = {"model": inputs["model"], "lora_layers": start and start["layers"]}
        self.snapshot_bytes = self.exporter.snapshot_bytes if isinstance(self.exporter, PipelineLoraExport) else 0
        self.counts = {
            "train": len(self._feeds[0].images) - inputs["class_images"],
            "held_out": len(self.validation or ()),
            "class": inputs["class_images"],
        }
        if isinstance(spec.data.eval, float):
            self.validation_places = list(map(os.fsdecode, self._feeds[1].images.column("path")))
        self.described = self._description(inputs["captions"])

    @cached_property
    def activations(self) -> Activations:
        return memory.activations(self._parts, self.components, self._shelves, self._feeds[0])

    def data_preview(self, progress: Progress) -> DataPreview:
        feed = self._feeds[0]
        for note in notes_on(self._feeds, self._parts.family):
            progress.note(note)
        words = [len(caption.split()) for caption in feed.captions()]
        image, (width, height) = feed.images[0], feed.buckets[feed.bucket_of[0]]
        where = f"{image.file}, {image.width}x{image.height}, trained at {width}x{height}"
        return DataPreview(f"captions of {min(words):,} to {max(words):,} words", where, [(image.captions[0], False)])

    def identity(self) -> dict[str, str]:
        images, drawing = self._feeds[0].images, self.spec.eval
        rows = [images.column(name) for name in ("digest", "captions", "repeats")]
        # The class images that the model draws have no digest, and depend on how it draws.
        data = digest_of(rows + ([] if all(rows[0]) else [[drawing.inference_steps, float(drawing.guidance or 0)]]))
        init = {"lora.init": self._start["digest"]} if self._start else {}
        return {"model": self.exporter.base_identity(), "data": data} | init

    def check(self) -> None:
        if self._shelves and (shortfall := self._warm_up.shortfall()):
            raise UsageError(f"{_no_room(*shortfall)} Make room, or set it to false.", "data.cache")
        if isinstance(self.exporter, PipelineLoraExport):
            self.exporter.rehearse()
        for name, stored in self._parts.stored.items():
            if stored.unused:
                self._progress.note(f"The {name} stores weights that it does not use: {some_of(stored.unused, 3)}.")
        for note in notes_on(self._feeds, self._parts.family):
            self._progress.note(note)

    def enable_checkpointing(self) -> None:
        self._parts.enable_checkpointing()

    def precompute(self, runner: Runner, progress: Progress) -> None:
        self._warm_up.run(runner, progress)

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        return self._parts.loss(batch.examples, device)

    def sample(self, prompts: list[str], runner: Runner) -> list[Image]:
        def load(number: int) -> tuple[int, list[Cached]]:
            """It runs outside the engine, so that the ranks can still save if the cache has gone."""
            return number, self._warm_up.cached(prompts[number])

        def draw(loaded: tuple[int, list[Cached]]) -> Image:
            number, cached = loaded
            return self._parts.draw(prompts[number], cached, self.spec.train.seed + number, runner.device)

        return runner.map(draw, range(len(prompts)), load)

    def save_snapshot(self, trained: Stream, folder: Path) -> None:
        if isinstance(self.exporter, PipelineLoraExport):
            self.exporter.save_snapshot(trained, folder)

    def _cache_pays(self, spec: Spec) -> bool:
        rows, train = len(self.examples), spec.train
        seen = train.steps * train.batch_size if train.steps else (train.epochs or 1) * rows
        if seen < len(self._feeds[0].images) > ALWAYS_WORTH_CACHING:
            return False
        if shortfall := self._warm_up.shortfall():
            self._progress.note(f"Nothing is cached: {_no_room(*shortfall)}")
        return not shortfall

    def _description(self, origins: dict[str, int]) -> dict[str, str]:
        family, feed, counts = self._parts.family, self._feeds[0], self.counts
        data = [f"{counts['train']:,} images" if counts["train"] > 1 else "1 image"]
        data += [f"{len(self.examples):,} rows with their repeats"] * (len(self.examples) > counts["train"])
        data += [f"{counts['held_out']:,} held out"] * bool(counts["held_out"])
        data += [f"{counts['class']:,} class images"] * bool(counts["class"])
        buckets = Counter(feed.buckets[bucket] for bucket in feed.bucket_of).most_common()
        frozen = [name for name in self.components if name not in self._parts.trained]
        state = {name: " (cached)" if name == VAE else " (cached, then freed)" for name in self._shelves}
        return {
            "Data": ", ".join(data),
            "Captions": ", ".join(f"{origin} ({count:,})" for origin, count in origins.items()),
            "Buckets": some_of((f"{width}x{height} ({count:,})" for (width, height), count in buckets), 8),
            "Family": f"{family.name}, {family.objective.name}",
            "Parts": f"{', '.join(self._parts.trained)} to train; "
            f"frozen: {', '.join(name + state.get(name, '') for name in frozen)}",
        }


def _fetched_family(spec: Spec, progress: Progress) -> Family:
    is_single_file = paths.exists(spec.model.path) and Path(spec.model.path).is_file()
    folder = converted(spec.model, progress) if is_single_file else fetch_settings(spec.model, SETTINGS)
    return family_of(PipelineFolder(folder), spec)


def _fetch_weights(spec: Spec, family: Family, progress: Progress) -> list[str]:
    """Returns the parts that training uses."""
    used, saves_all = [family.denoiser, *family.encoders, VAE], not spec.lora or spec.export.merge
    needed = {name: files for name, files in family.base.weight_names().items() if saves_all or name in used}
    fetch_weights(spec.model, family.base.folder, progress, needed)
    return used


def _frozen(family: Family, spec: Spec) -> list[str]:
    return [name for name in (*family.encoders, VAE) if name not in (spec.train.components or ())]


def _no_room(needed: int, free: int) -> str:
    return f"it may take {needed / 1e9:.1f} GB, and the disk of {cache_folder()} has {free / 1e9:.1f} GB free."
