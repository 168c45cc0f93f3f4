"""The results of `diffusion`: a whole pipeline, or a LoRA for diffusers and for ComfyUI, and perhaps its merge."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zlaunch.adapters.saved import read_diffusers_lora
from zlaunch.errors import UsageError, about
from zlaunch.export.comfyui import save_single_files, single_files
from zlaunch.export.comfyui_lora import comfyui_loras
from zlaunch.export.diffusers_lora import PipelineLora
from zlaunch.export.modelspec import lora_metadata, model_metadata
from zlaunch.export.pipeline import MergedPipeline, TrainedPipeline
from zlaunch.export.result import SIDE_FILE_BYTES, Card, Exporter, Result, following, save_result
from zlaunch.models.component import trainable
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.progress import Progress
from zlaunch.run.folder import ResultPaths, RunFolder, lora_file_name
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.base_lines import base_loading
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.models import PipelineModels, pipeline_identity
from zlaunch.tensors.reader import TensorStream, size_of
from zlaunch.tensors.writer import VerificationError, staged


class DiffusionExport(Exporter):
    """The exporter of a diffusion task. It keeps a LoRA also at each checkpoint, and with each step's samples."""

    def __init__(self, pipeline: PipelineModels) -> None:
        self._pipeline = pipeline
        self._base = pipeline.family.base
        self._architecture = pipeline.family.architecture(self._base)
        spec = pipeline.spec
        self._format: TrainedPipeline | PipelineLora
        self.bytes = self.snapshot_bytes = 0
        if not spec.lora:
            changed = {name: list(trainable(pipeline.models[name])) for name in pipeline.trained}
            self._format = TrainedPipeline(
                self._base, pipeline.stored, changed, spec.export.dtype, spec.train.precision
            )
            self._make_room_for(self._format)
            return
        precision = "fp32" if spec.export.merge or spec.export.dtype == "auto" else spec.export.dtype
        lines = base_loading(spec.model, self._base)
        self._format = PipelineLora(self._base, pipeline.stored, spec.lora, precision, lines)
        dtype = torch.bfloat16 if spec.export.dtype == "bf16" else torch.float16
        self._named = comfyui_loras(self._base, self._architecture, pipeline.stored, self._format.layout, dtype)
        self.kept_bytes = sum(size_of(file.layout) for file in self._named.values())
        self.snapshot_bytes = size_of(self._format.layout) + self.kept_bytes
        self.bytes = self.snapshot_bytes + self.kept_bytes  # with the copy under a fixed name
        if spec.export.merge:
            self._make_room_for(MergedPipeline(self._base, pipeline.stored, spec.export.dtype))

    def base_identity(self) -> str:
        return pipeline_identity(self._pipeline.family, (stored.files for stored in self._pipeline.stored.values()))

    def bases(self) -> dict[str, Callable[[], str]]:
        return {str(self._base.folder): self.base_identity}

    def save(
        self, trained: TensorStream, places: ResultPaths, facts: dict[str, Any], progress: Progress
    ) -> list[Result]:
        progress.stage(f"Saving and verifying {places.model}")
        spec = self._pipeline.spec
        metadata = {
            "pipeline_tag": pipeline_tag(self._pipeline.family, spec),
            "instance_prompt": spec.data.trigger or spec.data.prompt,
        }
        card = Card(spec.model.denoiser_path, facts, metadata, self._pipeline.family.name)
        step = facts["outcome"].get("exported_step") or facts["outcome"]["steps"]
        if not isinstance(self._format, PipelineLora):
            whole = save_result(self._format, trained, places.model, card)
            with following(whole):
                return [whole, *self._save_single_files(places.model, places, step, progress)]
        values = self._format.collect(trained).items()
        results = [save_result(self._format, values, places.model, card)]
        with following(results[0]):
            for level, named in self._save_named(values, places, step).items():
                results.append(named)
                if self._architecture.has_lora:
                    with staged(places.final_lora(level), is_folder=False) as draft:
                        shutil.copyfile(named.path, draft)
            if spec.export.merge:
                progress.stage(f"Merging into {places.merged}")
                models = self._pipeline.stored | read_diffusers_lora(self._base, places.model)
                merged = MergedPipeline(self._base, models, spec.export.dtype)
                results.append(save_result(merged, (), places.merged, card))
                results += self._save_single_files(places.merged, places, step, progress)
        return results

    def keep(self, trained: TensorStream, places: ResultPaths, step: int) -> None:
        assert isinstance(self._format, PipelineLora)
        self._save_named(self._format.collect(trained).items(), places, step)

    def rehearse(self) -> None:
        """Saves an untrained LoRA, so that one which the stock loader would not take costs no training."""
        self._check_comfyui_runs_what_trains()
        if isinstance(self._format, PipelineLora):
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    self._format.write(Path(scratch), trainable(nn.ModuleDict(self._pipeline.models)).items())
                    self._format.check_stock_loader(Path(scratch))
                except VerificationError as error:
                    refusal = f"this LoRA could not be used: {error}. Name other layers."
                    raise UsageError(refusal, "lora.targets") from error

    def save_snapshot(self, trained: TensorStream, run: RunFolder, step: int) -> None:
        if isinstance(self._format, PipelineLora):
            values = self._format.collect(trained).items()
            with staged(run.sample_folder(step)) as folder:
                self._format.write(folder, values)
            if step:
                self._save_named(values, run.results, step)

    def _check_comfyui_runs_what_trains(self) -> None:
        """A run that has a checkpoint goes on, since what trains in it can't change."""
        spec = self._pipeline.spec
        if (spec.lora or spec.export.comfyui) and not RunFolder(Path(spec.output)).saved_steps():
            ignored = self._architecture.ignored
            if ignored and any(name.startswith(ignored) for name in trainable(nn.ModuleDict(self._pipeline.models))):
                remedy = f"Add {ignored.partition('.')[2]}, so that it does not train."
                raise UsageError(f"ComfyUI skips {ignored}, and would lose what it learns. {remedy}", "train.freeze")

    def _make_room_for(self, whole: TrainedPipeline) -> None:
        """Counts a whole result, and its single files. Whatever ComfyUI could not load is refused."""
        self.bytes += size_of(whole.layout) + SIDE_FILE_BYTES
        if self._pipeline.spec.export.comfyui:
            with about("export.comfyui"):
                files = single_files(self._base, self._architecture, self._pipeline.trained)
            parts = {part for file in files.values() for part in file.parts}
            self.bytes += sum(info.nbytes for key, info in whole.layout.items() if key.partition(".")[0] in parts)

    def _save_single_files(self, folder: Path, places: ResultPaths, step: int, progress: Progress) -> list[Result]:
        spec = self._pipeline.spec
        if not spec.export.comfyui:
            return []
        whole, metadata = PipelineFolder(folder), model_metadata(spec, step)
        return save_single_files(whole, self._architecture, self._pipeline.trained, places, metadata, progress)

    def _save_named(self, values: TensorStream, places: ResultPaths, step: int) -> dict[str, Result]:
        """Saves the LoRA for ComfyUI, or that of each noise level. `values` is read once for each."""
        spec = self._pipeline.spec
        places.loras.mkdir(exist_ok=True)
        results = {}
        for level, form in self._named.items():
            final = places.loras / lora_file_name(Path(spec.output), step, level)
            final.unlink(missing_ok=True)  # A step may have a checkpoint, samples and the result.
            form.metadata = lora_metadata(spec, step)
            results[level] = save_result(form, values, final)
        return results


def pipeline_tag(family: Family, spec: Spec) -> str:
    """The Hub's name for the task that the result was trained for."""
    takes_pictures = 0 not in family.sample_pictures or spec.data.has_controls
    return f"{'image' if takes_pictures else 'text'}-to-{'video' if family.is_video else 'image'}"
