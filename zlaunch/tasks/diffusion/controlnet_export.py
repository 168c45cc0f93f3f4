"""The results of a job that trains a ControlNet. The base is no part of them."""

from pathlib import Path
from typing import Any

from zlaunch.errors import about
from zlaunch.export.controlnet import TrainedControlNet, controlnet_file, save_controlnet_file
from zlaunch.export.modelspec import model_metadata
from zlaunch.export.result import Card, Result, following, save_result
from zlaunch.models.component import trainable
from zlaunch.models.controlnet import CLASSES
from zlaunch.progress import Progress
from zlaunch.run.folder import ResultPaths, RunFolder
from zlaunch.spec.schema import CONTROLNET
from zlaunch.tasks.diffusion.base_lines import base_loading
from zlaunch.tasks.diffusion.export import DiffusionExport, pipeline_tag
from zlaunch.tasks.diffusion.models import PipelineModels
from zlaunch.tensors.reader import TensorStream, size_of


class ControlNetExport(DiffusionExport):
    def __init__(self, pipeline: PipelineModels) -> None:
        self._pipeline = pipeline
        self._base = base = pipeline.family.base
        spec = pipeline.spec
        start = pipeline.stored[CONTROLNET]
        self._controlnet = TrainedControlNet(
            start,
            list(trainable(start.module)),
            spec.export.dtype,
            spec.train.precision,
            base_loading(spec.model, base),
            CLASSES[base.class_name][1],
        )
        self.snapshot_bytes = 0
        self.bytes = size_of(self._controlnet.layout) * (2 if spec.export.comfyui else 1)

    def save(
        self, trained: TensorStream, places: ResultPaths, facts: dict[str, Any], progress: Progress
    ) -> list[Result]:
        progress.stage(f"Saving and verifying {places.model}")
        spec = self._pipeline.spec
        metadata = {"pipeline_tag": pipeline_tag(self._pipeline.family, spec), "base_model_relation": "adapter"}
        family = self._pipeline.family.name.removesuffix(f" {self._controlnet.kind}")
        values = ((name.removeprefix(f"{CONTROLNET}."), value) for name, value in trained)
        card = Card(spec.model.denoiser_path, facts, metadata, family)
        folder = save_result(self._controlnet, values, places.model, card)
        if not spec.export.comfyui:
            return [folder]
        step = facts["outcome"].get("exported_step") or facts["outcome"]["steps"]
        with following(folder):
            return [folder, save_controlnet_file(Path(folder.path), places, model_metadata(spec, step), progress)]

    def rehearse(self) -> None:
        if self._pipeline.spec.export.comfyui:
            with about("export.comfyui"):
                controlnet_file(self._pipeline.stored[CONTROLNET])

    def save_snapshot(self, trained: TensorStream, run: RunFolder, step: int) -> None:
        """As for a full fine-tune, the samples get no copy of the weights."""


def exporter_for(pipeline: PipelineModels) -> DiffusionExport:
    return ControlNetExport(pipeline) if CONTROLNET in pipeline.trained else DiffusionExport(pipeline)
