"""From a job that has been checked at full size to one that two CPU ranks finish in seconds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from zlaunch.data.sources import training_sources, validation_sources
from zlaunch.data.tokenized import Tokenized
from zlaunch.rehearsal import excerpts, settings
from zlaunch.rehearsal.language import save_language_model
from zlaunch.rehearsal.scratch import Scratch
from zlaunch.spec import Spec
from zlaunch.spec.schema import DataSpec
from zlaunch.tasks.reader import Reader
from zlaunch.tasks.task import Inputs, Task

ROWS = settings.STEPS * settings.MOST_ROWS
VALIDATION_ROWS = 3


@dataclass(frozen=True)
class Miniature:
    spec: Spec
    parameters: int
    rows: int
    left_out: list[str]  # the parts of a pipeline that it lacks


def make_miniature(spec: Spec, task: Task, inputs: Inputs, scratch: Scratch) -> Miniature:
    """`task` is the full-size one of `spec`. Writes the model, the data and the spec."""
    shrink = _of_a_pipeline if spec.task == "diffusion" else _of_a_language_model
    models, data, rows, left_out = shrink(spec, task, inputs, scratch)
    small = settings.shortened(spec, can_checkpoint=task.activations.checkpointed is not None)
    # The full-size task has settled what lora.init decides.
    modules = [name for model in models for name, _ in model.named_modules()]
    small = small.but(
        model=spec.model.but(path=str(scratch.model), revision=None, config=None),
        data=data.but(split=None, subset=None, columns={}),
        output=str(scratch.run.path),
        lora=task.spec.lora and settings.fitted_lora(task.spec.lora, modules),
        train=small.train.but(components=task.spec.train.components),
    )
    scratch.spec.write_text(yaml.safe_dump(small.as_written(), sort_keys=False))
    return Miniature(small, sum(model.num_parameters() for model in models), rows, left_out)


def _of_a_language_model(
    spec: Spec, task: Any, inputs: Inputs, scratch: Scratch
) -> tuple[list[Any], DataSpec, int, list[str]]:
    data, prepared = spec.data, inputs["data"]
    model = save_language_model(spec, Reader(spec, Path(inputs["model"])), scratch.model, prepared["images"])

    def saved(name: str, sources: Any, rows: list[int]) -> str:
        return excerpts.save_rows(sources, data.columns, task.layouts, rows, scratch.data / f"{name}.jsonl")

    sources, validation = training_sources(data), None
    rows = excerpts.telling_rows(Tokenized.open(Path(prepared["train"])), ROWS)
    if prepared["held_out"]:
        held = excerpts.telling_rows(Tokenized.open(Path(prepared["held_out"])), VALIDATION_ROWS)
        validation = saved("validation", validation_sources(data), held)
    elif data.eval:
        validation = saved("validation", sources, rows[-VALIDATION_ROWS:])
    return [model], data.but(path=[saved("train", sources, rows)], eval=validation), len(rows), []


def _of_a_pipeline(
    spec: Spec, task: Task, inputs: Inputs, scratch: Scratch
) -> tuple[list[Any], DataSpec, int, list[str]]:
    # These import diffusers, which a language model need not wait for.
    from zlaunch.data.images.catalog import Catalog
    from zlaunch.rehearsal.pipeline import save_pipeline
    from zlaunch.tasks.diffusion.families import family_of
    from zlaunch.weights.pipeline import PipelineFolder

    family = family_of(PipelineFolder(Path(inputs["model"])), spec)
    models = save_pipeline(family, scratch.model)

    def saved(name: str, catalog: Catalog, among: range, count: int) -> str:
        rows = excerpts.telling_images(catalog, among, count)
        return excerpts.save_images(catalog, rows, scratch.data / f"{name}.jsonl")

    data, catalog = spec.data, Catalog(inputs["train"])
    own = len(catalog) - inputs["class_images"]
    if inputs["held_out"]:
        data = data.but(
            eval=saved("validation", held := Catalog(inputs["held_out"]), range(len(held)), VALIDATION_ROWS)
        )
    if (prior := data.prior) and prior.path:
        prior = prior.but(path=saved("class", catalog, range(own, len(catalog)), settings.CLASS_IMAGES))
    elif prior:
        prior = prior.but(count=min(prior.count or 1, settings.CLASS_IMAGES))
    side = min(task.spec.data.resolution or 0, max(1, settings.RESOLUTION // family.multiple) * family.multiple)
    data = data.but(path=[saved("train", catalog, range(own), ROWS)], prior=prior, resolution=side)
    return list(models.values()), data, min(own, ROWS), sorted(family.base.weight_names().keys() - models.keys())
