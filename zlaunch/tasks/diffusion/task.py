"""Fine-tuning of a diffusers pipeline: its parts, its images and its cache, as one task."""

import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from zlaunch.adapters.fused import fuse_loras
from zlaunch.api import Batch, Runner
from zlaunch.cache import digest_of
from zlaunch.data.images.catalog import write_catalog
from zlaunch.data.images.splits import find_images
from zlaunch.data.timetable import Timetable
from zlaunch.errors import UsageError, some_of
from zlaunch.models.bases import fetch_parts, fetch_pipeline
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.progress import Progress
from zlaunch.run.folder import RunFolder
from zlaunch.run.metrics import INPUTS, NEGATIVE_PROMPT
from zlaunch.run.video import Video
from zlaunch.spec import Spec
from zlaunch.spec.schema import CONTROLNET
from zlaunch.tasks.base import Activations, DataPreview, Inputs, Stager, Task
from zlaunch.tasks.diffusion.activations import guessed_activations, traced_activations
from zlaunch.tasks.diffusion.cache import Precompute, class_images_to_generate, latent_caches, part_identities
from zlaunch.tasks.diffusion.conditioning import Prompt
from zlaunch.tasks.diffusion.controlnet_export import exporter_for
from zlaunch.tasks.diffusion.controls import check_control_keys, check_controls
from zlaunch.tasks.diffusion.dataset import ImageDataset
from zlaunch.tasks.diffusion.defaults import check_sampling, with_family_defaults
from zlaunch.tasks.diffusion.export import DiffusionExport
from zlaunch.tasks.diffusion.families import family_of
from zlaunch.tasks.diffusion.family import VAE, Family
from zlaunch.tasks.diffusion.initial_lora import build_models, read_initial_lora, with_parts_of
from zlaunch.tasks.diffusion.limits import checked_clip_lengths, with_own_resolution
from zlaunch.tasks.diffusion.models import CachedOutputs, PipelineModels
from zlaunch.tasks.diffusion.notes import clips_and_stills, note_on_caching, notes_on
from zlaunch.tasks.diffusion.quantization import quantized
from zlaunch.tasks.diffusion.samples import check_samples, commonest_size, sample_requests, shown_inputs
from zlaunch.tasks.diffusion.sequence_parallel import obstacle_in
from zlaunch.tasks.diffusion.training_adapter import find_training_adapter, read_training_adapter
from zlaunch.tasks.quantization import description
from zlaunch.tensors.reader import TensorStream


class Diffusion(Task):
    """`task: diffusion`. What differs between pipelines is in their `Family`."""

    exporter: DiffusionExport

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, subsample: bool = False) -> Inputs:
        """Returns "model", the pipeline's folder, and "train" and "held_out", the catalogs of the images.

        The last "class_images" of "train" are those of `data.prior`. The other keys are for `__init__` alone.
        """
        family = family_of(PipelineFolder(fetch_pipeline(spec.model, progress)), spec)
        check_control_keys(spec, family)
        check_sampling(spec, family, progress)
        check_samples(spec, family)
        if not (spec.lora and spec.lora.init):  # Otherwise that LoRA decides what trains.
            with_family_defaults(spec, family)  # It refuses before the long download.
        found = find_images(spec, progress, subsample, checked_clip_lengths(spec, family))
        check_controls(found, family, progress)
        spec = with_own_resolution(spec, found.train, family)
        training_adapter = find_training_adapter(spec, family, progress)
        _fetch_weights(spec, family, progress)
        initial_lora = read_initial_lora(family, spec.lora)
        spec = with_family_defaults(with_parts_of(spec, initial_lora), family)
        identities = part_identities(spec, family, progress)
        if initial_lora:  # It takes part in drawing the class images.
            identities["lora.init"] = initial_lora["digest"]
        prior_images = found.prior_images or class_images_to_generate(spec, family, identities)
        return {
            "model": str(family.base.folder),
            "start": initial_lora,
            "training_adapter": training_adapter and read_training_adapter(family, training_adapter),
            "identities": identities,
            "train": write_catalog(found.train + prior_images),
            "class_images": len(prior_images),
            "held_out": write_catalog(found.validation) if found.validation else None,
            "captions": found.origins,
            "resolution": spec.data.resolution,
            "frames": spec.data.frames,
        }

    @staticmethod
    def exporter_of(spec: Spec, notes: dict[str, Any], progress: Progress) -> DiffusionExport:
        family = family_of(PipelineFolder(fetch_pipeline(spec.model, progress)), spec)
        _fetch_weights(spec, family, progress)
        return exporter_for(PipelineModels(family, spec, notes["lora_layers"]))

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        found = {name: getattr(spec.data, name) or inputs.get(name) for name in ("resolution", "frames")}
        spec = spec.but(data=spec.data.but(**found))  # A dataset config may have decided them.
        family = family_of(PipelineFolder(Path(inputs["model"])), spec)
        self._progress = progress
        self._initial_lora = initial = inputs["start"]
        self._pipeline = build_models(family, with_family_defaults(with_parts_of(spec, initial), family), initial)
        spec = self._pipeline.spec
        self._turns = turns = self._pipeline.turns

        self._caches = latent_caches(spec, family, inputs["identities"])
        self._training = ImageDataset(inputs["train"], inputs["class_images"], family, spec, self._caches, trains=True)
        self._datasets = [self._training]
        if family.is_video:
            self._pipeline.clip_size = commonest_size(self._training.bucket_counts())
            self.unit_name = "clips"
        self.examples = self._training.examples
        self.validation = None
        if inputs["held_out"]:
            validation = ImageDataset(inputs["held_out"], 0, family, spec, self._caches, trains=False)
            self._datasets.append(validation)
            self.validation = validation.examples
            if not isinstance(spec.data.eval, str | list):
                self.validation_places = list(map(os.fsdecode, validation.images.column("path")))
        if all(dataset.resolutions == {spec.data.largest_resolution} for dataset in self._datasets):
            # The run records its shift where it has only one.
            spec = spec.but(train=spec.train.but(timestep_shift=family.objective.shift))
        if self._training.draws_too_many_captions:
            for name in family.encoders:
                self._caches.pop(name, None)
        self._precompute = Precompute(self._pipeline, self._caches, self._datasets)
        if spec.data.cache == "auto" and not self._precompute.pays(progress):
            self._caches.clear()  # The datasets and `Precompute` share this dict.
        self.spec = spec.but(data=spec.data.but(cache=bool(self._caches)))

        self.exporter = exporter_for(self._pipeline)  # first, since it goes by the stored layers
        self.components = quantized(self._pipeline, progress)
        self._training_adapter = inputs.get("training_adapter")
        if self._training_adapter:
            denoiser, values = self.components[family.denoiser], Path(self._training_adapter["values"])
            self.components[family.denoiser] = self._pipeline.training_adapter.added_to(denoiser, values)
        if spec.zero.ranks_per_row > 1 and not self.split_obstacle():  # The plan refuses the others.
            self._pipeline.allow_splitting()
        for name in self._caches.keys() - {VAE}:
            self.components[name].is_kept = False
        if not (spec.eval.prompts or spec.data.generates_class_images):
            for_samples = {*family.sampler_parts, *turns.unused}
            self.components = {name: one for name, one in self.components.items() if name not in for_samples}
        self.export_notes = {"model": inputs["model"], "lora_layers": initial and initial["layers"]}
        self.export_notes |= {"clip_size": self._pipeline.clip_size} if family.is_video else {}
        self.snapshot_bytes = self.exporter.snapshot_bytes
        self.counts = {
            "train": len(self._training.images) - inputs["class_images"],
            "held_out": len(self._datasets[1].images) if self.validation else 0,
            "class": inputs["class_images"],
        }
        self.described = self._description(inputs["captions"])
        if turns.has_two:
            self.described["Timesteps"] = turns.description()
            self.measures = tuple(f"{name}_loss" for name in turns.denoisers)
        if packed := description(self.components.values()):
            self.described["Quantized"] = packed
        if self._training_adapter:
            self.described["Adapter"] = f"{spec.model.training_adapter}, frozen; samples and results go without it"

    @cached_property
    def activations(self) -> Activations:
        try:
            return traced_activations(self._pipeline, self.components, self._caches, self._training)
        except Exception as error:  # A model's code can fail in any way without its values, and must still train.
            return guessed_activations(self._pipeline, self.components, type(error).__name__)

    def split_obstacle(self) -> str | None:
        return obstacle_in(self._pipeline.family, self._pipeline.denoiser)

    def attention_heads(self) -> tuple[int, int]:
        heads = self._pipeline.denoiser.config.num_attention_heads
        return heads, heads

    def sample_size(self) -> tuple[int, int]:
        requests = zip(self.spec.eval.prompts, sample_requests(self.spec, self._pipeline.family), strict=True)
        sizes = (
            self._pipeline.view(request).size for entry, request in requests if isinstance(entry, str) or not entry.size
        )
        return max(sizes, key=math.prod, default=(0, 0))

    def load_in_words(self, size: int) -> str:
        view = self._training.costliest()
        if view.frames < 2:
            return super().load_in_words(size)
        count = size // int(self.examples.sizes.max())
        clips = "1 clip" if count == 1 else f"{count:,} clips"
        return f"{clips} of {view.size[0]}x{view.size[1]} and {view.frames} frames"

    def data_preview(self, progress: Progress) -> DataPreview:
        self._note_data(progress)
        words = [len(caption.split()) for caption in self._training.written_captions()]
        first = next(self._training.placements())
        span = " to ".join(f"{count:,}" for count in sorted({min(words), max(words)}))
        return DataPreview(
            f"captions of {span} word{'' if max(words) == 1 else 's'}", first.where, [(first.captions[0], False)]
        )

    def identity(self) -> dict[str, str]:
        rows = self._training.identity()
        if not all(rows[0]):  # Generated class images have no digest, and depend on the sampler's settings.
            rows.append([self.spec.eval.inference_steps, float(self.spec.eval.guidance or 0)])
        if self._pipeline.family.base.repairs.pads_left:  # A run that padded on the right had other tokens.
            rows.append("padded on the left")
        adapters = {"lora.init": self._initial_lora, "model.training_adapter": self._training_adapter}
        init = {key: adapter["digest"] for key, adapter in adapters.items() if adapter}
        return {"model": self.exporter.base_identity(), "data": digest_of(rows)} | init

    def check(self) -> None:
        if self._caches and (shortfall := self._precompute.shortfall()):
            raise UsageError(f"{shortfall} Make room, or set it to false.", "data.cache")
        self.exporter.rehearse()
        for name, stored in self._pipeline.stored.items():
            if stored.unused:
                self._progress.note(f"The {name} stores weights that it does not use: {some_of(stored.unused, 3)}.")
        self._note_data(self._progress)

    def enable_checkpointing(self) -> None:
        pipeline = self._pipeline
        for name in {*pipeline.family.denoisers, *pipeline.trained} - pipeline.family.encoders.keys():
            pipeline.models[name].enable_gradient_checkpointing()
        for name in pipeline.family.encoders.keys() & pipeline.trained:
            pipeline.models[name].activation_checkpointing_enable()

    def encode(self, stager: Stager, progress: Progress) -> None:
        self._precompute.encode(self.components, stager, progress)

    def precompute(self, runner: Runner, progress: Progress) -> None:
        self._precompute.generate_class_images(runner, progress)
        for component in self.components.values():
            fuse_loras(component.module)

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        turns = self._turns
        # Validation has step 0. There every denoiser takes each example, and counts by its share of the timesteps.
        shares = {turns.of_step(batch.step): 1.0} if batch.step else turns.shares
        losses = {name: self._pipeline.loss(batch.examples, device, name, self.sequence_group) for name in shares}
        if turns.has_two:
            batch.measured.update({f"{name}_loss": loss.detach() for name, loss in losses.items()})
        return torch.stack([shares[name] * loss for name, loss in losses.items()]).sum()

    def idle(self, step: int) -> frozenset[str]:
        return frozenset(self._turns.denoisers) - {self._turns.of_step(step)}

    def step_labels(self, step: int) -> dict[str, str]:
        return {"denoiser": self._turns.of_step(step)} if self._turns.has_two else {}

    def step_measures(self, step: int) -> tuple[str, ...]:
        return (f"{self._turns.of_step(step)}_loss",) if self._turns.has_two else ()

    def sample(self, prompts: list[str], runner: Runner) -> list[Image | Video]:
        pipeline = self._pipeline
        requests = sample_requests(self.spec, pipeline.family)  # They have the prompts, with their settings.

        def load(number: int) -> tuple[int, list[CachedOutputs]]:
            """Reads the cache outside the engine, so that the ranks can still save if it has gone."""
            return number, self._precompute.cached(requests[number])

        def generate(loaded: tuple[int, list[CachedOutputs]]) -> Image | Video:
            number, cached = loaded
            return pipeline.generate(requests[number], cached, self.spec.train.seed + number, runner.device)

        inputs = [shown_inputs(pipeline.view(request)) for request in requests]
        samples = runner.map(generate, range(len(prompts)), load)
        for sample, request, shown in zip(samples, requests, inputs, strict=True):  # Only pixels cross machines.
            sample.info[NEGATIVE_PROMPT] = request.negative
            sample.info[INPUTS] = shown
        return samples

    def save_snapshot(self, trained: TensorStream, run: RunFolder, step: int) -> None:
        self.exporter.save_snapshot(trained, run, step)

    @cached_property
    def _paired(self) -> int:
        """How many of the training images have a control."""
        return sum(map(bool, self._training.images.column("controls")))

    def _note_data(self, progress: Progress) -> None:
        for note in notes_on(self._datasets, self._pipeline.family):
            progress.note(note)
        for name in self._turns.left_out(Timetable(self.spec, self.examples).steps):
            progress.note(f"The run is so short that no step trains the {name}. Raise train.steps.")
        family = self._pipeline.family
        bare = [f'"{one.prompt[:30]}"' for one in sample_requests(self.spec, family) if not one.pictures]
        if bare and self._paired == self.counts["train"]:
            progress.note(
                "Every example has a control, but these of eval.prompts have no `image`, so "
                f"they draw from text alone: {some_of(bare, 3)}."
            )
        longest = Prompt(
            max(self._training.written_captions(), key=len), family.controls(self._training.costliest()).seen
        )
        elements = sum(family.encoders[name].most_elements_of(longest) for name in self._caches.keys() - {VAE})
        caching = note_on_caching(self._training, elements * self._pipeline.dtype.itemsize)
        if self.spec.data.cache and caching:
            progress.note(caching)

    def _description(self, origins: dict[str, int]) -> dict[str, str]:
        family = self._pipeline.family
        counts = self.counts
        data = [f"{counts['train']:,} images" if counts["train"] > 1 else "1 image"]
        if family.is_video:
            data = [clips_and_stills(self._training.images.column("seconds")[: counts["train"]], family.fps)]
        if family.control_rule.most:
            data.append(f"{self._paired:,} with controls" if self._paired else "no controls")
        if len(self.examples) > counts["train"]:
            resolutions = " and resolutions" if len(self._training.resolutions) > 1 else ""
            data.append(f"{len(self.examples):,} rows with their repeats{resolutions}")
        if counts["held_out"]:
            data.append(f"{counts['held_out']:,} for validation")
        if counts["class"]:
            data.append(f"{counts['class']:,} class images")
        buckets = self._training.bucket_counts().most_common()
        frozen = [name for name in self.components if name not in self._pipeline.trained]
        state = {name: " (cached)" if name == VAE else " (cached, then freed)" for name in self._caches}
        return {
            "Data": ", ".join(data),
            "Captions": ", ".join(f"{origin} ({count:,})" for origin, count in origins.items()),
            "Buckets": some_of((f"{'x'.join(map(str, shape))} ({count:,})" for shape, count in buckets), 8),
            "Family": f"{family.name}, {family.objective.name}",
            "Parts": f"{', '.join(self._pipeline.trained)} to train; "
            f"frozen: {', '.join(name + state.get(name, '') for name in frozen)}",
        }


def _fetch_weights(spec: Spec, family: Family, progress: Progress) -> None:
    saves_all = not (spec.lora or CONTROLNET in family.trainable_parts) or spec.export.merge
    fetch_parts(spec.model, family.base, progress, () if saves_all else family.parts)
