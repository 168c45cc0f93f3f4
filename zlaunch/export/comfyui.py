"""A whole pipeline as the single files that ComfyUI opens."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch

from zlaunch.errors import UsageError, some_of
from zlaunch.export.architecture import Architecture
from zlaunch.export.result import Format, Result, save_result
from zlaunch.models.original_keys import DENOISER_PREFIX, Fused, checkpoint_keys, original_keys
from zlaunch.models.pipeline import ZERO_TIME_MARK, PipelineFolder
from zlaunch.models.stored import StoredModel
from zlaunch.noise_levels import NOISE_LEVEL_KEY
from zlaunch.progress import Progress
from zlaunch.run.folder import ResultPaths
from zlaunch.tensors.reader import TensorInfo, TensorStream, WeightLayout
from zlaunch.tensors.writer import save_tensors

_UNET_KEY = re.compile(rf"{DENOISER_PREFIX}(input_blocks|middle_block|output_blocks|time_embed|label_emb|out)\.")


class SingleFile(Format):
    """One file with the tensors of `parts` under their original keys. It has its values, and takes none.

    `extras` are tensors that are no weights.
    """

    is_folder = False

    def __init__(
        self,
        kind: str,
        parts: Mapping[str, tuple[StoredModel, dict[str, Fused]]],
        extras: Mapping[str, torch.Tensor],
        metadata: Mapping[str, str],
    ) -> None:
        self.kind = kind
        self.parts = parts
        self._extras = extras
        self._metadata = dict(metadata)
        self.layout = {key: fused.info for _, keys in parts.values() for key, fused in keys.items()}
        self.layout |= {key: TensorInfo.of(value) for key, value in extras.items()}

    def write(self, file: Path, values: TensorStream) -> None:
        save_tensors(file, self.layout, self._tensors(), math.inf, self._metadata)

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from self._extras.items()
        for model, keys in self.parts.values():
            yield from ((key, fused.join(model.read)) for key, fused in keys.items())


def single_files(
    base: PipelineFolder, architecture: Architecture, trained: Collection[str], metadata: Mapping[str, str] = {}
) -> dict[str, SingleFile]:
    """The files for ComfyUI, by the text encoder that each holds. That of the denoiser is under the empty name.

    Two denoisers are under their noise levels. SD and SDXL are one checkpoint. Other families have a file for each
    denoiser, and one for each `trained` encoder.
    """
    if not architecture.has_single_file:
        raise _refusal(f"this family ({base.class_name})")
    spec = {**metadata, "modelspec.architecture": architecture.modelspec}
    if "unet" in base.parts:
        return {"": _checkpoint(base, architecture.is_open_clip, spec)}
    files = {}
    levels = base.noise_levels
    for part in dict.fromkeys([*levels, *trained]):
        model = base.model(part, torch.float32)
        if not (keys := original_keys(base.parts[part][1], layout_of(model))):
            raise _refusal(f"this {part} ({base.parts[part][1]})")
        if part in levels:
            level = levels[part]
            marked = spec | {NOISE_LEVEL_KEY: level} if level else spec
            if architecture.settings:  # Load Checkpoint reads them, and only for keys with this prefix.
                marked = marked | {"config": architecture.settings}
                keys = {DENOISER_PREFIX + key: fused for key, fused in keys.items()}
            extras = {ZERO_TIME_MARK: torch.empty(0)} if base.has_zero_time(part) else {}
            kind = f"{level} diffusion model for ComfyUI".strip()
            files[level] = SingleFile(kind, {part: (model, keys)}, extras, marked)
        else:
            extras = _tokenizer_of(base, part, architecture.spiece_model) if architecture.spiece_model else {}
            files[part] = SingleFile("text encoder for ComfyUI", {part: (model, keys)}, extras, {})
    return files


def save_single_files(
    base: PipelineFolder,
    architecture: Architecture,
    trained: Collection[str],
    places: ResultPaths,
    metadata: Mapping[str, str],
    progress: Progress,
) -> list[Result]:
    """Writes a pipeline for ComfyUI, one tensor at a time."""
    results = []
    for part, form in single_files(base, architecture, trained, metadata).items():
        progress.stage(f"Writing and verifying {places.single_file(part)}")
        results.append(save_result(form, (), places.single_file(part)))
    return results


def _checkpoint(base: PipelineFolder, is_open_clip: bool, metadata: Mapping[str, str]) -> SingleFile:
    if (vae := base.parts["vae"][1]) != "AutoencoderKL":
        raise _refusal(f"a pipeline with this vae ({vae})")
    names = [name for name in ("unet", "vae", "text_encoder", "text_encoder_2") if name in base.parts]
    models = {name: base.model(name, torch.float32) for name in names}
    keys = checkpoint_keys({name: layout_of(model) for name, model in models.items()}, is_open_clip)
    if homeless := [fused.keys[0] for key, fused in keys["unet"].items() if not _UNET_KEY.match(key)]:
        raise _refusal(f"a unet with {some_of(homeless, 2)}")
    # A checkpoint has no scheduler's config. By convention, empty tensors mark the unusual objectives.
    scheduler = base.load("scheduler").config
    predicts_v = scheduler.get("prediction_type") == "v_prediction"
    marks = {"v_pred": predicts_v, "ztsnr": scheduler.get("rescale_betas_zero_snr")}
    extras = {mark: torch.empty(0) for mark, applies in marks.items() if applies}
    metadata = {**metadata, "modelspec.prediction_type": "v" if predicts_v else "epsilon"}
    return SingleFile("checkpoint for ComfyUI", {name: (models[name], keys[name]) for name in names}, extras, metadata)


def layout_of(model: StoredModel) -> WeightLayout:
    """The stored tensors by the model's names. One that is tied has its first name."""
    keys = {name: model.key_of(name) for name in model.shapes if model.aliases_of(name)[0] == name}
    return {name: TensorInfo(model.shapes[name], model.source.layout[key].dtype) for name, key in keys.items() if key}


def _tokenizer_of(base: PipelineFolder, encoder: str, name: str) -> dict[str, torch.Tensor]:
    file = base.folder / encoder.replace("text_encoder", "tokenizer") / name
    if not file.is_file():
        raise UsageError(f"ComfyUI's file of the {encoder} holds its tokenizer, and {file} is missing.")
    return {"spiece_model": torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8)}


def _refusal(what: str) -> UsageError:
    return UsageError(f"zlaunch knows no single file of {what} that ComfyUI loads. Do without one.")
