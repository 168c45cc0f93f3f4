"""How the result of `diffusion` is laid out: a LoRA for diffusers and for ComfyUI, a whole pipeline, or both."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from zlaunch.adapters.lora import Merge, lora_layers
from zlaunch.adapters.pipeline import LoraExport
from zlaunch.compat.huggingface import lora_loadable_parts
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.export.comfyui import write_comfyui
from zlaunch.export.pipeline import PipelineExport
from zlaunch.export.result import READ_BACK, Result, commit_of, hide_config_paths, write_card
from zlaunch.models.stored import Stored
from zlaunch.progress import Progress
from zlaunch.run.folder import Places, RunFolder
from zlaunch.spec.paths import is_hub_id
from zlaunch.spec.schema import LoraSpec
from zlaunch.tasks.diffusion.models import PipelineModels
from zlaunch.tensors.stream import LORA_FILE, PRECISIONS, Layout, Stream, size_of
from zlaunch.tensors.writer import VerificationError, staged

SIDE_FILE_BYTES = 50_000_000

Values = Mapping[str, torch.Tensor]


def exporter_for(parts: PipelineModels) -> "PipelineLoraExport | WholeExport":
    return PipelineLoraExport(parts, parts.spec.lora) if parts.spec.lora else WholeExport.of_what_trains(parts)


class WholeExport:
    """A pipeline folder, with new values for the `changed` names of some parts."""

    def __init__(self, parts: PipelineModels, models: Mapping[str, Stored], changed: Mapping[str, Any]) -> None:
        self._parts = parts
        trained_in = None if parts.spec.lora else parts.spec.train.precision  # nothing has computed with a merge
        self._export = PipelineExport(parts.family.base, models, changed, parts.spec.export.dtype, trained_in)
        self.bytes = size_of(self._export.layout) + SIDE_FILE_BYTES

    @classmethod
    def of_what_trains(cls, parts: PipelineModels) -> "WholeExport":
        changed = {
            name: [key for key, parameter in parts.models[name].named_parameters() if parameter.requires_grad]
            for name in parts.trained
        }
        return cls(parts, parts.stored, changed)

    def base_identity(self) -> str:
        return self._parts.base_identity()

    def bases(self) -> dict[str, Callable[[], str]]:
        return {str(self._parts.family.base.folder): self.base_identity}

    def save(self, trained: Stream, places: Places, facts: dict[str, Any], progress: Progress) -> list[Result]:
        progress.stage(f"Saving and verifying {places.model}")
        return [self.write(trained, places.model, "pipeline", facts)]

    def write(self, values: Stream, final: Path, kind: str, facts: dict[str, Any]) -> Result:
        python = (
            f"from diffusers import DiffusionPipeline\n\npipeline = DiffusionPipeline.from_pretrained({str(final)!r})"
        )
        with staged(final) as folder:
            self._export.write(folder, values)
            _write_card(self._parts, folder, final, kind, facts, python)
            self._export.check_stock_loader(folder)
        return _result(final, kind, self._export.layout, python)


class PipelineLoraExport:
    def __init__(self, parts: PipelineModels, lora: LoraSpec) -> None:
        self._parts, self._scale, base, export = (
            parts,
            (lora.alpha or 0) / lora.rank,
            parts.family.base,
            parts.spec.export,
        )
        self._precision = "fp32" if export.merge or export.dtype == "auto" else export.dtype
        loadable = lora_loadable_parts(base.pipeline_class)
        self._export = LoraExport(base, parts.stored, lora, loadable, self._precision)
        self.snapshot_bytes = 2 * size_of(self._export.layout)
        self.bytes = self.snapshot_bytes + (self._merger(parts.stored)[0].bytes if export.merge else 0)

    def rehearse(self) -> None:
        """Saves the untrained adapter, so that one which the stock loader would not take costs no training."""
        models = self._parts.models
        named = [(f"{part}.{key}", value) for part in models for key, value in models[part].named_parameters()]
        values = self._export.collect((name, value) for name, value in named if value.requires_grad)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                self._export.write(Path(scratch), values)
                self._export.load_with_stock_loader(Path(scratch), values)
            except VerificationError as error:
                raise UsageError(f"this LoRA could not be used: {error}. Name other layers.", "lora.targets") from error

    def save_snapshot(self, trained: Stream, final: Path) -> None:
        values = self._export.collect(trained)
        with staged(final) as folder:
            self._export.write(folder, values)
            self._write_comfyui(RunFolder(folder).comfyui, values)

    def base_identity(self) -> str:
        return self._parts.base_identity()

    def bases(self) -> dict[str, Callable[[], str]]:
        return {str(self._parts.family.base.folder): self.base_identity}

    def save(self, trained: Stream, places: Places, facts: dict[str, Any], progress: Progress) -> list[Result]:
        progress.stage(f"Saving and verifying {places.model}")
        values, python = self._export.collect(trained), self._loading_lines(places.model)
        with staged(places.model) as folder:
            self._export.write(folder, values)
            _write_card(self._parts, folder, places.model, "LoRA", facts, python)
            adapted = self._export.load_with_stock_loader(folder, values)
        results = [_result(places.model, "LoRA", self._export.layout, python)]
        try:
            with staged(places.comfyui, is_folder=False) as file:
                results.append(_result(places.comfyui, "LoRA for ComfyUI", self._write_comfyui(file, values), ""))
            if self._parts.spec.export.merge:
                progress.stage(f"Merging into {places.merged}")
                export, merged = self._merger(self._parts.stored | adapted)
                results.append(export.write(merged, places.merged, "merged pipeline", facts))
        except ZlaunchError as error:
            raise ZlaunchError(f"{error} The LoRA in {places.model} is whole and verified.") from error
        return results

    def _merger(self, models: Mapping[str, Stored]) -> tuple[WholeExport, Stream]:
        merges = {name: Merge(models[name], lora_layers(models[name].module).values()) for name in self._parts.trained}
        values = ((f"{name}.{key}", value) for name, merge in merges.items() for key, value in merge.values())
        return WholeExport(self._parts, models, {name: merge.changed for name, merge in merges.items()}), values

    def _write_comfyui(self, path: Path, values: Values) -> Layout:
        return write_comfyui(
            path, values, self._scale, self._parts.family.comfyui_prefixes, PRECISIONS[self._precision]
        )

    def _loading_lines(self, final: Path) -> str:
        lines = _base_lines(self._parts)
        if self._export.in_file:
            lines.append(f"pipeline.load_lora_weights({str(final)!r}, weight_name={LORA_FILE!r})")
        return "\n".join(
            lines + [f"pipeline.{part}.load_adapter({str(final / part)!r})" for part in self._export.apart]
        )


def _base_lines(parts: PipelineModels) -> list[str]:
    model, base = parts.spec.model, parts.family.base
    if not is_hub_id(model.path) and Path(model.path).is_file():  # its conversion is only in the cache
        config = f", config={model.config!r}" if model.config else ""
        lines = ["import diffusers", ""]
        lines.append(
            f"pipeline = diffusers.{base.class_name}.from_single_file({str(Path(model.path).resolve())!r}{config})"
        )
        scheduler = base.load("scheduler")
        if scheduler.config.prediction_type == "v_prediction":
            names = ("prediction_type", "rescale_betas_zero_snr", "timestep_spacing")
            keys = ", ".join(f"{name}={scheduler.config[name]!r}" for name in names if name in scheduler.config)
            kind = type(scheduler).__name__
            lines.append(f"pipeline.scheduler = diffusers.{kind}.from_config(pipeline.scheduler.config, {keys})")
        return lines
    arguments = [repr(model.path if is_hub_id(model.path) else str(base.folder))]
    if is_hub_id(model.path):
        arguments.append(f"revision={commit_of(base.folder)!r}")
    files = " ".join(file.name for stored in parts.stored.values() for file in stored.files)
    arguments += [f"variant={variant!r}" for variant in ("fp16", "bf16") if f".{variant}" in files][:1]
    loading = f"pipeline = DiffusionPipeline.from_pretrained({', '.join(arguments)})"
    return ["from diffusers import DiffusionPipeline", "", loading]


def _write_card(
    parts: PipelineModels, folder: Path, final: Path, kind: str, facts: dict[str, Any], python: str
) -> None:
    header, base = {"library_name": "diffusers", "pipeline_tag": "text-to-image"}, parts.spec.model.path
    header |= {"base_model": base} if is_hub_id(base) else {}
    header |= {"instance_prompt": parts.spec.data.prompt} if parts.spec.data.prompt else {}
    if not is_hub_id(base):
        hide_config_paths(folder)
    write_card(folder, final, header, f"Fine-tuned {parts.family.name} {kind}", facts, python)


def _result(path: Path, kind: str, layout: Layout, python: str) -> Result:
    return Result(str(path), kind, len(layout), size_of(layout), READ_BACK + ["stock loader"] * bool(python), python)
