"""A ControlNet: a folder for `from_pretrained`, and the single file that ComfyUI opens."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

import diffusers
import torch

from zlaunch.errors import UsageError
from zlaunch.export.comfyui import SingleFile, layout_of
from zlaunch.export.model import TrainedModel
from zlaunch.export.result import Loader, Result, save_result
from zlaunch.models.controlnet import UNET_CONTROLNET
from zlaunch.models.original_keys import CONTROLNET_PREFIX, original_keys
from zlaunch.models.pipeline import DiffusersModel
from zlaunch.models.stored import StoredModel
from zlaunch.progress import Progress
from zlaunch.run.folder import ResultPaths
from zlaunch.spec.schema import CONTROLNET


class TrainedControlNet(TrainedModel):
    """`base_lines` leave the base in `pipeline`. `pipeline_class` draws with the two."""

    kind = "ControlNet"

    def __init__(
        self,
        start: StoredModel,
        changed: Collection[str],
        precision: str,
        trained_in: str,
        base_lines: list[str],
        pipeline_class: str,
    ) -> None:
        loader = Loader("diffusers", type(start.module).__name__, variable=CONTROLNET)
        super().__init__(start, changed, precision, trained_in, loader)
        self._base_lines = base_lines
        self._pipeline_class = pipeline_class

    def loading(self, path: Path) -> list[str]:
        return [
            *super().loading(path),
            *self._base_lines,
            f"from diffusers import {self._pipeline_class}",
            f"pipeline = {self._pipeline_class}.from_pipe(pipeline, controlnet={CONTROLNET})",
        ]


def controlnet_file(model: StoredModel, metadata: Mapping[str, str] = {}) -> SingleFile:
    """That of SD or SDXL has the original keys. ComfyUI knows that of FLUX.1 only by diffusers' keys."""
    kind = type(model.module).__name__
    config = model.module.config
    if config.get("global_pool_conditions") or config.get("controlnet_conditioning_channel_order") == "bgr":
        raise UsageError(
            "this ControlNet pools its residuals or reads BGR, which a single file can't tell ComfyUI. Do without one."
        )
    keys = original_keys(kind, layout_of(model))
    if not keys or model.unused or config.get("conditioning_embedding_channels"):
        raise UsageError(f"zlaunch knows no single file of this kind of {kind} that ComfyUI loads. Do without one.")
    prefix = CONTROLNET_PREFIX if kind == UNET_CONTROLNET else ""
    parts = {CONTROLNET: (model, {prefix + key: fused for key, fused in keys.items()})}
    return SingleFile("ControlNet for ComfyUI", parts, {}, metadata)


def save_controlnet_file(folder: Path, places: ResultPaths, metadata: Mapping[str, str], progress: Progress) -> Result:
    """Writes the ControlNet in `folder` for ComfyUI, one tensor at a time."""
    progress.stage(f"Writing and verifying {places.single_file()}")
    model_class = getattr(diffusers, json.loads((folder / "config.json").read_bytes())["_class_name"])
    form = controlnet_file(DiffusersModel(folder, model_class, torch.float32), metadata)
    return save_result(form, (), places.single_file())
