"""Fine-tuning of a diffusers pipeline: its denoiser, text encoders and VAE in one engine."""

import os
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from zlaunch.cache import cache_folder, digest_of
from zlaunch.data.images.catalog import write_catalog
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec, paths
from zlaunch.tasks.diffusion import memory, settings
from zlaunch.tasks.diffusion.export import AdapterExport, exporter_for
from zlaunch.tasks.diffusion.families import family_of
from zlaunch.tasks.diffusion.family import VAE, Family
from zlaunch.tasks.diffusion.feed import Feed
from zlaunch.tasks.diffusion.frozen import Shelf, identity
from zlaunch.tasks.diffusion.images import find_images, images_to_draw, notes_on
from zlaunch.tasks.diffusion.parts import Cached, Parts
from zlaunch.tasks.diffusion.start import read_start, started_parts, with_its_parts
from zlaunch.tasks.diffusion.warm_up import WarmUp
from zlaunch.tasks.task import Activations, Batch, Exporter, Inputs, Preview, Runner, Task
from zlaunch.weights.download import fetch_settings, fetch_weights
from zlaunch.weights.outline import outlines
from zlaunch.weights.pipeline import SETTINGS, PipelineFolder
from zlaunch.weights.single_file import converted
from zlaunch.weights.tensors import Stream

ALWAYS_WORTH_CACHING = 1000  # images


class Diffusion(Task):
    unit = "images"

    @classmethod
    def fetch(cls, spec: Spec, progress: Progress) -> Inputs:
        return cls._fetch(spec, progress, sampled=False)

    @classmethod
    def glance(cls, spec: Spec, progress: Progress) -> Inputs:
        return cls._fetch(spec, progress, sampled=True)

    @staticmethod
    def _fetch(spec: Spec, progress: Progress, sampled: bool) -> Inputs:
        family = _fetched_family(spec, progress)
        settings.check_sampling(spec, family, progress)
        if not (spec.lora and spec.lora.init):  # which decides what trains
            settings.resolved(spec, family)  # refuses before the long download
        found = find_images(spec, progress, sampled)
        used = _fetch_weights(spec, family, progress)
        start = read_start(family, Path(spec.lora.init)) if spec.lora and spec.lora.init else None
        spec = settings.resolved(with_its_parts(spec, start), family)
        draws = spec.data.prior and not spec.data.prior.path
        named = used if draws else _frozen(family, spec) if spec.data.cache else []
        if named and not outlines():
            progress.stage("Fingerprinting the model, for the cache")
        identities = {name: "unread" if outlines() else identity(family, name) for name in named}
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
        return exporter_for(Parts(family, spec, notes["lora_layers"]))

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        family = family_of(PipelineFolder(Path(inputs["model"])), spec)
        self._start = start = inputs["start"]
        self._parts = parts = started_parts(family, settings.resolved(with_its_parts(spec, start), family), start)
        self._progress, spec = progress, parts.spec

        identities, text_settings = inputs["identities"], [spec.train.precision, family.length]
        self._shelves = {
            name: Shelf(identities[name], spec.launch.device, [] if name == VAE else text_settings)
            for name in (_frozen(family, spec) if spec.data.cache else ())
        }
        self._feeds = [Feed(inputs["train"], inputs["class_images"], family, spec, self._shelves, trains=True)]
        if inputs["held_out"]:
            self._feeds.append(Feed(inputs["held_out"], 0, family, spec, self._shelves, trains=False))
        self.examples, self.validation = (
            self._feeds[0].examples,
            self._feeds[1].examples if inputs["held_out"] else None,
        )
        self._warm_up = WarmUp(parts, self._shelves, self._feeds)
        if spec.data.cache == "auto" and not self._cache_pays(spec):
            self._shelves.clear()
        self.spec = spec.but(data=spec.data.but(cache=bool(self._shelves)))

        self.components = {name: stored.component() for name, stored in parts.stored.items()}
        for name in self._shelves.keys() - {VAE}:
            self.components[name].is_kept = False
        self.exporter = exporter_for(parts)
        self.export_notes = {"model": inputs["model"], "lora_layers": start and start["layers"]}
        self.snapshot_bytes = self.exporter.snapshot_bytes if isinstance(self.exporter, AdapterExport) else 0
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

    def data_preview(self, progress: Progress) -> Preview:
        feed = self._feeds[0]
        for note in notes_on(self._feeds, self._parts.family):
            progress.note(note)
        words = [len(caption.split()) for caption in feed.captions()]
        image, (width, height) = feed.images[0], feed.buckets[feed.bucket_of[0]]
        where = f"{image.file}, {image.width}x{image.height}, trained at {width}x{height}"
        return Preview(f"captions of {min(words):,} to {max(words):,} words", where, [(image.captions[0], False)])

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
        if isinstance(self.exporter, AdapterExport):
            self.exporter.rehearse()
        for name, stored in self._parts.stored.items():
            if stored.unused:
                self._progress.note(f"The {name} stores weights that it does not use: {some_of(stored.unused, 3)}.")
        for note in notes_on(self._feeds, self._parts.family):
            self._progress.note(note)

    def enable_checkpointing(self) -> None:
        self._parts.enable_checkpointing()

    def warm_up(self, runner: Runner, progress: Progress) -> None:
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
        if isinstance(self.exporter, AdapterExport):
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
