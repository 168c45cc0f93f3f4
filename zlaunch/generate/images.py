"""Generates an image from a pipeline or its LoRA, with the settings of its run's samples. diffusers alone loads it."""

import inspect
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoModel, DiffusionPipeline
from huggingface_hub.repocard import metadata_load
from peft import PeftModel
from PIL.Image import Image

from zlaunch.adapters.methods import is_adapter_tensor
from zlaunch.adapters.saved import ADAPTER_FILE
from zlaunch.errors import UsageError, in_one_line
from zlaunch.generate.result import LoadableResult, explain_loader_errors
from zlaunch.models.download import fetch_weights
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.models.single_file import fetch_pipeline
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.base import base_of, require_base
from zlaunch.rescue.export import base_of_run
from zlaunch.spec.schema import ModelSpec
from zlaunch.tasks.diffusion.families import FAMILIES
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tensors.reader import LORA_FILE


def load_pipeline(result: LoadableResult, options: ExportOptions, progress: Progress) -> Any:
    base = PipelineFolder(result.folder) if result.kind == "pipeline" else _fetched_base(result, options, progress)
    denoiser = "unet" if "unet" in base.parts else "transformer"
    on_gpu = torch.cuda.is_available()
    dtype = torch.float32
    if on_gpu:
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    progress.stage(f"Loading {base.folder}")
    with explain_loader_errors("diffusers", base.folder, AttributeError):
        parts = {}
        if result.kind == "part":
            parts[denoiser] = AutoModel.from_pretrained(str(result.folder), torch_dtype=dtype)
        pipeline = DiffusionPipeline.from_pretrained(
            base.folder,
            torch_dtype=dtype,
            variant=_variant(base.folder / denoiser),
            trust_remote_code=options.trust_remote_code,
            **parts,
        )
    if result.kind == "LoRA":
        _add_lora(pipeline, result, denoiser)
    if on_gpu:
        pipeline.enable_model_cpu_offload()  # the GPU then needs room for the largest part alone
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate_image(
    pipeline: Any,
    result: LoadableResult,
    prompt: str,
    seed: int,
    steps: int | None = None,
    guidance: float | None = None,
) -> Image:
    family = FAMILIES.get(type(pipeline).__name__)
    options: dict[str, Any] = {}
    if family and result.record:
        spec = result.record.parsed_spec
        options = {
            "width": spec.data.largest_resolution,
            "height": spec.data.largest_resolution,
            "max_sequence_length": spec.data.max_length,
            "guidance_scale": spec.train.guidance,
        }
    if family:
        usual_steps, usual_guidance = _sampling(pipeline, result, family)
        steps = steps or usual_steps
        guidance = usual_guidance if guidance is None else guidance
    guidance_argument = family.guidance_argument if family else "guidance_scale"
    options |= {"num_inference_steps": steps, guidance_argument: guidance}
    if guidance_argument == "true_cfg_scale":
        options["negative_prompt"] = ""  # with none, the pipeline passes over the scale
    known = inspect.signature(pipeline.__call__).parameters
    options = {name: value for name, value in options.items() if name in known and value is not None}
    return pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), **options).images[0]


def may_need_other_settings(pipeline: Any, result: LoadableResult, options: ExportOptions) -> bool:
    """Whether the model may be a distilled one, and would get the pipeline's defaults."""
    if not (family := FAMILIES.get(type(pipeline).__name__)):
        return False
    base = PipelineFolder(Path(pipeline.name_or_path))
    if result.record:
        path = result.record.parsed_spec.model.path
    elif result.kind != "pipeline" and (named := _named_base(result, options)):
        path = named.path
    else:
        path = str(result.folder.resolve())
    if not family.is_sampling_unknown(base, path):
        return False
    return _sampling(pipeline, result, family) == family.default_sampling(base)


def _sampling(pipeline: Any, result: LoadableResult, family: type[Family]) -> tuple[int | None, float | None]:
    """The steps and the guidance of the result's run, or else the model's usual ones."""
    settings = result.record.parsed_spec.eval if result.record else None
    if settings and settings.inference_steps:
        return settings.inference_steps, settings.guidance
    return family.default_sampling(PipelineFolder(Path(pipeline.name_or_path)))


def _add_lora(pipeline: Any, result: LoadableResult, denoiser: str) -> None:
    folder = result.folder
    file = result.tensors.origin if result.tensors else folder / LORA_FILE
    peft_folders = {path.parent.name: path.parent for path in folder.glob(f"text_encoder*/{ADAPTER_FILE}")}
    is_peft_file = file.name.startswith("adapter_model")
    if is_peft_file:
        peft_folders[file.parent.name if file.parent.name.startswith("text_encoder") else denoiser] = file.parent
    try:
        if not is_peft_file:
            pipeline.load_lora_weights(file.parent, weight_name=file.name)
        for name, adapter in peft_folders.items():
            if name == denoiser:
                PeftModel.from_pretrained(getattr(pipeline, name), adapter)
            else:
                getattr(pipeline, name).load_adapter(str(adapter))
        models = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
        if not any(is_adapter_tensor(name) for model in models for name, _ in model.named_parameters()):
            raise ValueError("none of its layers is in the pipeline")
    except (ValueError, RuntimeError, KeyError, IndexError, AttributeError) as error:
        raise UsageError(
            f"The LoRA does not fit this {type(pipeline).__name__} ({in_one_line(error)}). Give its base with --base."
        ) from error


def _fetched_base(result: LoadableResult, options: ExportOptions, progress: Progress) -> PipelineFolder:
    base = require_base(_named_base(result, options), f"A {'LoRA' if result.kind == 'LoRA' else 'part of a pipeline'}")
    folder = fetch_pipeline(base, progress)
    if not (folder / "model_index.json").exists():
        raise UsageError(f"{base.path} has no model_index.json. Give a diffusers pipeline with --base.")
    fetch_weights(base, folder, progress, PipelineFolder(folder).weight_names())
    return PipelineFolder(folder)


def _named_base(result: LoadableResult, options: ExportOptions) -> ModelSpec | None:
    """The base that --base, the run, the model card or peft's config names."""
    if record := result.record:
        return base_of_run(record, result.folder, options)
    card = result.folder / "README.md"
    name = options.base or (card.is_file() and (metadata_load(card) or {}).get("base_model"))
    if isinstance(name, str) and name:
        return ModelSpec(path=name)
    return base_of(result.tensors, options) if result.tensors else None


def _variant(folder: Path) -> str | None:
    """The variant to load where there are no plain weights. A pipeline is often downloaded in 16 bits alone."""
    files = [path for path in folder.glob("diffusion_pytorch_model*") if path.suffix != ".json"]
    variants = [path.name.split(".")[1:-1] for path in files]
    return min(variants)[0].partition("-")[0] if variants and all(variants) else None
