"""Generates an image from a pipeline or its LoRA, with the settings of its run's samples."""

import inspect
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoModel
from huggingface_hub.repocard import metadata_load
from peft import PeftModel
from PIL.Image import Image

from zlaunch.adapters.lora_files import LOADER_ERRORS, add_lora_file
from zlaunch.adapters.methods import is_adapter_tensor
from zlaunch.adapters.saved import ADAPTER_FILE
from zlaunch.data.images.decode import Size
from zlaunch.errors import UsageError, in_one_line
from zlaunch.generate.result import LoadableResult, explain_loader_errors
from zlaunch.models.bases import fetch_parts, fetch_pipeline
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.base import base_of, require_base
from zlaunch.rescue.export import base_of_run
from zlaunch.spec import Spec
from zlaunch.spec.schema import TRIGGER, ModelSpec
from zlaunch.tasks.diffusion.families import FAMILIES
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.samples import check_size, parsed_size, why_negative_is_ignored
from zlaunch.tensors.reader import LORA_FILE

FILL = 0.8  # of a GPU's free memory, the most that a part's weights may take


def load_pipeline(
    result: LoadableResult, options: ExportOptions, progress: Progress, sizes: Collection[Size] = ()
) -> Any:
    """It first refuses any of `sizes` that the pipeline would not draw."""
    base = PipelineFolder(result.folder) if result.kind == "pipeline" else _fetched_base(result, options, progress)
    if sizes and base.class_name in FAMILIES:
        family = FAMILIES[base.class_name](base, Spec(task="diffusion", output="."))
        for size in sizes:
            check_size(size, family)
    on_gpu = torch.cuda.is_available()
    dtype = torch.float32
    if on_gpu:
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    progress.stage(f"Loading {base.folder}")
    with explain_loader_errors("diffusers", base.folder, AttributeError):
        parts = {}
        if result.kind == "part":
            parts[base.denoiser] = AutoModel.from_pretrained(str(result.folder), dtype=dtype)
        pipeline = base.with_weights(dtype, trust_remote_code=options.trust_remote_code, **parts)
    if result.kind == "LoRA":
        _add_lora(pipeline, result, base.denoiser)
    if on_gpu:
        _offload(pipeline)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate_image(
    pipeline: Any,
    result: LoadableResult,
    prompt: str,
    seed: int,
    steps: int | None = None,
    guidance: float | None = None,
    negative: str | None = None,
    size: Size | None = None,
) -> Image:
    """What is None is as in the samples of the result's run, or else as the model has it."""
    family = FAMILIES.get(type(pipeline).__name__)
    known = inspect.signature(pipeline.__call__).parameters
    spec = result.record.parsed_spec if family and result.record else None
    sides = size
    options: dict[str, Any] = {}
    if family and spec:
        prompt = TRIGGER.sub(lambda mark: spec.data.trigger or mark[0], prompt)
        side = spec.data.largest_resolution
        sides = sides or parsed_size(spec.eval.size) or ((side, side) if side else None)
        options = {
            "max_sequence_length": spec.data.max_length,
            "guidance_scale": spec.train.guidance,
        } | family.clip_skip_arguments(pipeline, spec.model.clip_skip)
    if family:
        usual_steps, usual_guidance = _sampling(pipeline, result, family)
        guidance = usual_guidance if guidance is None else guidance
        options |= family.sampling_arguments(pipeline, sides, steps or usual_steps, guidance)
    else:
        width, height = sides or (None, None)
        options |= {"width": width, "height": height, "num_inference_steps": steps, "guidance_scale": guidance}
    argument = family.guidance_argument if family else "guidance_scale"
    if guidance is None:
        guidance = known[argument].default if argument in known else 0
    ignored = why_negative_is_ignored(pipeline, argument, guidance or 0)
    if negative and ignored:
        raise UsageError(f"The negative prompt would change nothing: {ignored}. Remove it.")
    if not ignored:
        negative = spec.eval.negative if spec and negative is None else negative
        options |= _negative_arguments(pipeline, negative, options.get("max_sequence_length"))
    options = {name: value for name, value in options.items() if name in known and value is not None}
    image = pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), **options).images[0]
    if size and image.size != size:  # The sizes of a pipeline that has no family are not known beforehand.
        raise UsageError(f"{type(pipeline).__name__} draws {image.width}x{image.height} instead. Give another size.")
    return image


def _offload(pipeline: Any) -> None:
    """The GPU holds one part at a time, or one layer if the largest part would leave too little for the activations."""
    models = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
    largest = max(sum(weight.nbytes for weight in model.parameters()) for model in models)
    if largest <= FILL * torch.cuda.mem_get_info()[0]:
        pipeline.enable_model_cpu_offload()
    else:
        pipeline.enable_sequential_cpu_offload()


def _negative_arguments(pipeline: Any, negative: str | None, max_length: int | None) -> dict[str, Any]:
    known = inspect.signature(pipeline.__call__).parameters
    if not negative:  # Without an empty one, a pipeline passes over its `true_cfg_scale`.
        return {"negative_prompt": ""} if "true_cfg_scale" in known else {}
    if "negative_prompt" in known:
        return {"negative_prompt": negative}
    length = {"max_sequence_length": max_length} if max_length else {}
    with torch.no_grad():
        return {"negative_prompt_embeds": pipeline.encode_prompt(negative, **length)[0]}


def may_need_other_settings(pipeline: Any, result: LoadableResult, options: ExportOptions) -> bool:
    """Whether the model may be a distilled one, and would get the pipeline's defaults."""
    if not (family := FAMILIES.get(type(pipeline).__name__)):
        return False
    base = PipelineFolder(Path(pipeline.name_or_path))
    if result.record:
        path = result.record.parsed_spec.model.denoiser_path
    elif result.kind != "pipeline" and (named := _named_base(result, options)):
        path = named.path
    else:
        path = str(result.folder.resolve())
    if not family.is_sampling_unknown(base, path):
        return False
    return _sampling(pipeline, result, family) == family.default_sampling(base)


def _sampling(pipeline: Any, result: LoadableResult, family: type[Family]) -> tuple[int, float]:
    """The steps and the guidance of the result's run, or else the model's usual ones."""
    settings = result.record.parsed_spec.eval if result.record else None
    if settings and settings.inference_steps:
        return settings.inference_steps, settings.guidance or 0
    return family.default_sampling(PipelineFolder(Path(pipeline.name_or_path)))


def _add_lora(pipeline: Any, result: LoadableResult, denoiser: str) -> None:
    folder = result.folder
    file = result.tensors.origin if result.tensors else folder / LORA_FILE
    peft_folders = {path.parent.name: path.parent for path in folder.glob(f"text_encoder*/{ADAPTER_FILE}")}
    if result.tensors and result.tensors.stands_alone:
        peft_folders = {}
    is_peft_file = file.name.startswith("adapter_model")
    if is_peft_file:
        peft_folders[file.parent.name if file.parent.name.startswith("text_encoder") else denoiser] = file.parent
    try:
        if not is_peft_file:
            add_lora_file(pipeline, file)
        for name, adapter in peft_folders.items():
            if name == denoiser:
                PeftModel.from_pretrained(getattr(pipeline, name), adapter)
            else:
                getattr(pipeline, name).load_adapter(str(adapter))
        models = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
        if not any(is_adapter_tensor(name) for model in models for name, _ in model.named_parameters()):
            raise ValueError("none of its layers is in the pipeline")
    except LOADER_ERRORS as error:
        raise UsageError(
            f"The LoRA does not fit this {type(pipeline).__name__} ({in_one_line(error)}). Give its base with --base."
        ) from error


def _fetched_base(result: LoadableResult, options: ExportOptions, progress: Progress) -> PipelineFolder:
    base = require_base(_named_base(result, options), f"A {'LoRA' if result.kind == 'LoRA' else 'part of a pipeline'}")
    folder = fetch_pipeline(base, progress)
    if not (folder / "model_index.json").exists():
        raise UsageError(f"{base.path} has no model_index.json. Give a diffusers pipeline with --base.")
    fetch_parts(base, PipelineFolder(folder), progress)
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
