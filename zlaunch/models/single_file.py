"""Gives any pipeline a folder. diffusers converts a single-file SD or SDXL checkpoint once, into the cache.

This file's digest is part of a conversion's name, so it holds nothing else.
"""

import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders.single_file_utils import (
    DIFFUSERS_DEFAULT_PIPELINE_PATHS,
    LDM_UNET_KEY,
    infer_diffusers_model_type,
    load_single_file_checkpoint,
)

from zlaunch.cache import cache_folder, digest_of, remembered_digest
from zlaunch.compat.huggingface import configure_scheduler
from zlaunch.errors import UsageError, in_one_line
from zlaunch.files import atomic_write
from zlaunch.models.download import fetch_side_files
from zlaunch.models.pipeline import PIPELINE_SIDE_FILES, PipelineFolder
from zlaunch.models.side_files import files_in
from zlaunch.progress import Progress
from zlaunch.spec.paths import CHECKPOINT_SUFFIXES, exists
from zlaunch.spec.schema import ModelSpec
from zlaunch.tensors.reader import PRECISIONS, known_shapes

_CONVERTIBLE = ("StableDiffusionPipeline", "StableDiffusionXLPipeline")
_PREFIXES = {
    "unet": (LDM_UNET_KEY,),
    "vae": ("first_stage_model.", "vae."),
    "text_encoder": ("cond_stage_model.", "conditioner.embedders.0."),
    "text_encoder_2": ("conditioner.embedders.1.",),
}


def fetch_pipeline(model: ModelSpec, progress: Progress) -> Path:
    """The folder of the pipeline that `model` names. Of one on the hub, only the side files are fetched."""
    if exists(model.path) and Path(model.path).is_file():
        return convert_single_file(model, progress)
    return fetch_side_files(model, PIPELINE_SIDE_FILES)


def convert_single_file(model: ModelSpec, progress: Progress) -> Path:
    """The pipeline folder of the single file at `model.path`. It is converted unless the cache has it."""
    path = Path(model.path)
    checkpoint = _read(path)
    settings = PipelineFolder(_fetch_configs(model, checkpoint))
    if settings.class_name not in _CONVERTIBLE:
        raise UsageError(f"it is a {settings.class_name}. Give one of {', '.join(_CONVERTIBLE)}.", "model.config")
    if known_shapes():  # the settings give the shapes
        return settings.folder
    files = (path, Path(__file__), *files_in(settings.folder, PIPELINE_SIDE_FILES))
    folder = cache_folder() / "pipelines" / digest_of([list(map(remembered_digest, files)), diffusers.__version__])
    if not folder.exists():
        progress.stage(f"Converting {path} into {folder}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(folder.parent).free < path.stat().st_size:
            raise UsageError(f"the disk of {folder.parent} has no room to convert it. Make some.", "model.path")
        with atomic_write(folder) as draft:
            _convert(path, checkpoint, settings, draft)
    return folder


def _read(path: Path) -> dict[str, Any]:
    """Memory-maps the file. diffusers unpickles nothing but weights."""
    if path.suffix not in CHECKPOINT_SUFFIXES:
        raise UsageError(f"a single file's name ends in {' or '.join(CHECKPOINT_SUFFIXES)}.", "model.path")
    try:
        checkpoint = load_single_file_checkpoint(str(path))
    except (OSError, ValueError, TypeError) as error:
        fix = "Download it again, as .safetensors."
        raise UsageError(f"{path} is cut short, or holds more than plain weights. {fix}", "model.path") from error
    if not any(str(key).startswith(f"{LDM_UNET_KEY}input_blocks.") for key in checkpoint):
        raise UsageError(
            f"{path} is no whole SD or SDXL checkpoint: it may be a LoRA, a VAE or another family. "
            "Give the base model, and for other families their diffusers folder or hub id.",
            "model.path",
        )
    return checkpoint


def _fetch_configs(model: ModelSpec, checkpoint: dict[str, Any]) -> Path:
    """Fetches the configs and tokenizers, which a single file lacks, from the pipeline that it was made from."""
    kind = infer_diffusers_model_type(checkpoint)
    if not model.config and kind not in ("v1", "xl_base"):
        raise UsageError(
            f"diffusers takes this file for the kind {kind}, whose settings can't be told from its weights. "
            "Set model.config to the folder or hub id of the pipeline that it was made from.",
            "model.path",
        )
    place = model.config or DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]["pretrained_model_name_or_path"]
    try:
        return fetch_side_files(ModelSpec(path=place), PIPELINE_SIDE_FILES)
    except UsageError as error:
        raise UsageError(
            f"a single file needs the configs and tokenizers of its pipeline, but {error} "
            "model.config can name a folder that has them.",
            "model.config" if model.config else "model.path",
        ) from error


def _usual_dtype(checkpoint: dict[str, Any], prefixes: tuple[str, ...]) -> torch.dtype:
    counts = Counter(value.dtype for key, value in checkpoint.items() if str(key).startswith(prefixes))
    return max(PRECISIONS.values(), key=lambda dtype: counts[dtype])


def _convert(path: Path, checkpoint: dict[str, Any], settings: PipelineFolder, folder: Path) -> None:
    dtypes = {name: _usual_dtype(checkpoint, _PREFIXES[name]) for name in settings.parts if name in _PREFIXES}
    dtype = dtypes["unet"] if len(set(dtypes.values())) == 1 else torch.float32  # which holds any of them exactly
    try:
        pipeline = settings.pipeline_class.from_single_file(
            str(path), config=str(settings.folder), torch_dtype=dtype, local_files_only=True
        )
        # The community marks such checkpoints with an empty tensor, which diffusers passes over.
        if "ztsnr" in checkpoint and "rescale_betas_zero_snr" not in pipeline.scheduler.config:  # SD 1.5's PNDM
            pipeline.scheduler = diffusers.DDIMScheduler.from_config(
                pipeline.scheduler.config, timestep_spacing="trailing"
            )
        if "v_pred" in checkpoint:
            configure_scheduler(
                pipeline.scheduler, prediction_type="v_prediction", rescale_betas_zero_snr="ztsnr" in checkpoint
            )
        for name, part in pipeline.components.items():
            if isinstance(part, torch.nn.Module) and any(parameter.is_meta for parameter in part.parameters()):
                raise ValueError(f"it lacks weights of the {name}")
        for name, stored_dtype in dtypes.items():
            getattr(pipeline, name).to(stored_dtype)
        pipeline.save_pretrained(folder)
    except Exception as error:  # its converters fail in many ways on a file of another build
        cause = f"{type(error).__name__}: {in_one_line(error)}"
        raise UsageError(
            f"diffusers can't convert {path} with the configs of {settings.folder} ({cause}). Give a checkpoint "
            "with its VAE and text encoders, and in model.config the pipeline that it was made from.",
            "model.path",
        ) from error
