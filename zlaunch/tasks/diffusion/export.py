"""The results of `diffusion`: a whole pipeline, or a LoRA for diffusers and for ComfyUI, and perhaps its merge."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from zlaunch.adapters.saved import read_diffusers_lora
from zlaunch.errors import UsageError
from zlaunch.export.diffusers_lora import ComfyuiLora, PipelineLora
from zlaunch.export.pipeline import PIPELINE_LOADER, MergedPipeline, TrainedPipeline
from zlaunch.export.result import SIDE_FILE_BYTES, Card, Result, following, save_result
from zlaunch.models.component import trainable
from zlaunch.progress import Progress
from zlaunch.run.folder import ResultPaths, RunFolder
from zlaunch.spec.paths import hub_commit, is_hub_id
from zlaunch.tasks.diffusion.models import PipelineModels, pipeline_identity
from zlaunch.tensors.reader import TensorStream, size_of
from zlaunch.tensors.writer import VerificationError, staged


class DiffusionExport:
    """The exporter of a diffusion task. With a LoRA, it also saves the snapshots that go with the samples."""

    def __init__(self, pipeline: PipelineModels) -> None:
        self._pipeline = pipeline
        self._base = pipeline.family.base
        spec = pipeline.spec
        self._format: TrainedPipeline | PipelineLora
        if not spec.lora:
            changed = {name: list(trainable(pipeline.models[name])) for name in pipeline.trained}
            self._format = TrainedPipeline(
                self._base, pipeline.stored, changed, spec.export.dtype, spec.train.precision
            )
            self.snapshot_bytes = 0
            self.bytes = size_of(self._format.layout) + SIDE_FILE_BYTES
            return
        precision = "fp32" if spec.export.merge or spec.export.dtype == "auto" else spec.export.dtype
        self._format = PipelineLora(self._base, pipeline.stored, spec.lora, precision, self._base_loading())
        self._comfyui = ComfyuiLora(self._format.layout, self._format.scale, pipeline.family.comfyui_prefixes)
        self.bytes = self.snapshot_bytes = 2 * size_of(self._format.layout)
        if spec.export.merge:
            self.bytes += (
                size_of(MergedPipeline(self._base, pipeline.stored, spec.export.dtype).layout) + SIDE_FILE_BYTES
            )

    def base_identity(self) -> str:
        return pipeline_identity(self._pipeline.family, (stored.files for stored in self._pipeline.stored.values()))

    def bases(self) -> dict[str, Callable[[], str]]:
        return {str(self._base.folder): self.base_identity}

    def save(
        self, trained: TensorStream, places: ResultPaths, facts: dict[str, Any], progress: Progress
    ) -> list[Result]:
        progress.stage(f"Saving and verifying {places.model}")
        spec = self._pipeline.spec
        metadata = {"pipeline_tag": "text-to-image", "instance_prompt": spec.data.prompt or None}
        card = Card(spec.model.path, facts, metadata, self._pipeline.family.name)
        if not isinstance(self._format, PipelineLora):
            return [save_result(self._format, trained, places.model, card)]
        values = self._format.collect(trained).items()
        results = [save_result(self._format, values, places.model, card)]
        with following(results[0]):
            results.append(save_result(self._comfyui, values, places.comfyui))
            if spec.export.merge:
                progress.stage(f"Merging into {places.merged}")
                models = self._pipeline.stored | read_diffusers_lora(self._base, places.model)
                merged = MergedPipeline(self._base, models, spec.export.dtype)
                results.append(save_result(merged, (), places.merged, card))
        return results

    def rehearse(self) -> None:
        """Saves an untrained LoRA, so that one which the stock loader would not take costs no training."""
        if isinstance(self._format, PipelineLora):
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    self._format.write(Path(scratch), trainable(nn.ModuleDict(self._pipeline.models)).items())
                    self._format.check_stock_loader(Path(scratch))
                except VerificationError as error:
                    refusal = f"this LoRA could not be used: {error}. Name other layers."
                    raise UsageError(refusal, "lora.targets") from error

    def save_snapshot(self, trained: TensorStream, final: Path) -> None:
        if isinstance(self._format, PipelineLora):
            values = self._format.collect(trained).items()
            with staged(final) as folder:
                self._format.write(folder, values)
                self._comfyui.write(RunFolder(folder).comfyui, values)

    def _base_loading(self) -> list[str]:
        path = self._pipeline.spec.model.path
        if Path(path).is_file():
            return self._single_file_loading(Path(path))
        options = {"revision": hub_commit(path, self._base.folder)} if is_hub_id(path) else {}
        files = " ".join(file.name for stored in self._pipeline.stored.values() for file in stored.files)
        if variants := [variant for variant in ("fp16", "bf16") if f".{variant}" in files]:
            options["variant"] = variants[0]
        return PIPELINE_LOADER._replace(options=options).lines(path if is_hub_id(path) else self._base.folder)

    def _single_file_loading(self, file: Path) -> list[str]:
        """The folder that was trained on is the file's conversion, which is only in the cache."""
        config = self._pipeline.spec.model.config
        loader = PIPELINE_LOADER._replace(model_class=self._base.class_name, method="from_single_file")
        lines = loader._replace(options={"config": config} if config else {}).lines(file.resolve())
        scheduler = self._base.load("scheduler")
        if scheduler.config.prediction_type == "v_prediction":
            names = ("prediction_type", "rescale_betas_zero_snr", "timestep_spacing")
            keys = ", ".join(f"{name}={scheduler.config[name]!r}" for name in names if name in scheduler.config)
            kind = type(scheduler).__name__
            lines.append(f"from diffusers import {kind}")
            lines.append(f"pipeline.scheduler = {kind}.from_config(pipeline.scheduler.config, {keys})")
        return lines
