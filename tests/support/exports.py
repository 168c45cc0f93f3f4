"""A diffusion run's results without the run: the task's own exporter, given random updates."""

from pathlib import Path

import torch

from zlaunch.export.result import card_facts
from zlaunch.models.component import trainable
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.progress import Progress
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.export import DiffusionExport
from zlaunch.tasks.diffusion.families import family_of
from zlaunch.tasks.diffusion.models import PipelineModels

STEP = 7


def models_of(base, output, components=None, data=None, **sections):
    """The denoiser and every text encoder train, unless `components` names some."""
    values = {"task": "diffusion", "model": {"path": str(base)}, "output": str(output), **sections}
    spec = Spec.model_validate(values | {"data": {"path": str(base), **(data or {})}})
    spec = spec.but(lora=spec.lora and spec.lora.but(alpha=spec.lora.alpha or spec.lora.rank))
    family = family_of(PipelineFolder(base), spec)
    train = spec.train.but(precision="fp32", components=components or [family.denoiser, *family.encoders])
    return PipelineModels(family, spec.but(train=train))


def save(models):
    """Returns the results, by their kinds."""
    generator = torch.Generator().manual_seed(0)
    trained = [
        (f"{part}.{name}", torch.randn(parameter.shape, generator=generator) / 8)
        for part in models.trained
        for name, parameter in trainable(models.models[part]).items()
    ]
    run = RunFolder(Path(models.spec.output))
    run.path.mkdir(parents=True)
    facts = card_facts(models.spec, {"steps": STEP})
    return {one.kind: one for one in DiffusionExport(models).save(trained, run.results, facts, Progress())}
