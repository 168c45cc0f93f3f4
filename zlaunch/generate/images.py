"""Generates an image or a video from a pipeline or its LoRA, with the settings of its run's samples."""

import inspect
from typing import Any, NamedTuple

import diffusers
import torch
from diffusers import AutoModel
from huggingface_hub.repocard import metadata_load
from peft import PeftModel
from PIL.Image import Image

from zlaunch.adapters.lora_files import LOADER_ERRORS, add_lora_file, with_partner
from zlaunch.adapters.methods import is_adapter_tensor
from zlaunch.adapters.saved import ADAPTER_FILE
from zlaunch.compat.versions import torchvision_command
from zlaunch.data.images.decode import Size
from zlaunch.errors import UsageError, in_one_line
from zlaunch.generate.result import LoadableResult, explain_loader_errors
from zlaunch.models.bases import fetch_parts, fetch_pipeline
from zlaunch.models.controlnet import check_fits, is_controlnet, with_controlnet
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.base import base_of, require_base
from zlaunch.rescue.export import base_of_run
from zlaunch.run.video import Video
from zlaunch.spec import Spec
from zlaunch.spec.schema import TRIGGER, ModelSpec
from zlaunch.tasks.diffusion.families import family_of
from zlaunch.tasks.diffusion.family import VAE, Family
from zlaunch.tasks.diffusion.samples import (
    SampleRequest,
    check_request,
    default_frames,
    drawn_sample,
    parsed_size,
    why_negative_is_ignored,
)
from zlaunch.tasks.diffusion.vae import decode_in_tiles
from zlaunch.tensors.reader import LORA_FILE

FILL = 0.8  # of a GPU's free memory, the most that a part's weights may take
FP32_VAES = ("AutoencoderKLWan",)  # Their model cards ask for it, and their pipelines cast for it.


class Drawing(NamedTuple):
    """What is asked for. What is None is as in the samples of the result's run, or else as the model has it."""

    prompt: str
    negative: str | None = None
    size: Size | None = None
    frames: int | None = None
    pictures: tuple[str, ...] = ()
    mask: str | None = None


class Sampler:
    """Draws with a result's stock pipeline. It knows what that takes before any weight is loaded."""

    def __init__(self, result: LoadableResult, options: ExportOptions, progress: Progress) -> None:
        self._result = result
        self._options = options
        self._progress = progress
        is_whole = result.kind == "pipeline"
        self._base = PipelineFolder(result.folder) if is_whole else _fetched_base(result, options, progress)
        self._run_spec = result.record.parsed_spec if result.record else None
        # The base may be another than the run's, which the keys of its training would not suit.
        self._spec = Spec(task="diffusion", output=".")
        if run := self._run_spec:
            self._spec = self._spec.but(data=run.data.but(max_length=None), eval=run.eval)
        self._is_controlnet = result.kind == "part" and is_controlnet(result.folder)
        if self._is_controlnet:
            check_fits(self._base, result.folder / "config.json", result.folder)
        self._family: Family | None = None
        try:
            self._family = family_of(self._base, self._spec, self._is_controlnet)
        except UsageError as error:  # A pipeline that can't be trained still draws from text, if it loads.
            if torchvision_command() in str(error):
                raise

    def check(self, drawing: Drawing) -> None:
        """Refuses what the pipeline would ignore, round or fail on."""
        if self._family:
            check_request(self._request(drawing, self._family), self._family, "--image", "--mask")
            return
        takes = inspect.signature(self._base.pipeline_class.__call__).parameters if self._is_stock else {}
        if drawing.pictures or drawing.mask or drawing.frames or "num_frames" in takes:
            raise UsageError(
                f"zlaunch can't train this {self._base.class_name}, and so draws no video with it, and gives it no "
                "picture. Call it from Python."
            )

    def with_needed_pictures(self, drawing: Drawing, picture: str) -> Drawing:
        """The drawing with `picture` for each picture that the pipeline needs, and for its mask."""
        if not (family := self._family):
            return drawing
        pictures = (picture,) * family.sample_pictures[0]
        return drawing._replace(pictures=pictures, mask=picture if family.control_rule.are_masks else None)

    def is_video(self, drawing: Drawing) -> bool:
        return self._family is not None and self._request(drawing, self._family).frames > 1

    def load(self) -> Any:
        base, result = self._base, self._result
        on_gpu = torch.cuda.is_available()
        dtype = torch.float32
        if on_gpu:
            dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
        is_video = self._family is not None and self._family.is_video
        self._progress.stage(f"Loading {base.folder}")
        with explain_loader_errors("diffusers", base.folder, AttributeError):
            parts = {}
            if is_video and base.parts[VAE][1] in FP32_VAES:
                parts[VAE] = base.model(VAE, torch.float32).loaded()
            if result.kind == "part" and not self._is_controlnet:
                # Only its folder's name tells one of two denoisers from the other.
                name = result.folder.resolve().name
                part = name if name in base.parts else base.denoiser
                parts[part] = AutoModel.from_pretrained(str(result.folder), dtype=dtype)
            pipeline = base.with_weights(dtype, trust_remote_code=self._options.trust_remote_code, **parts)
            if self._is_controlnet:
                pipeline = with_controlnet(pipeline, AutoModel.from_pretrained(str(result.folder), dtype=dtype))
        if result.kind == "LoRA":
            _add_lora(pipeline, result, base.denoiser)
        if is_video:
            decode_in_tiles(pipeline.vae)
        if on_gpu:
            _offload(pipeline)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def draw(
        self, pipeline: Any, drawing: Drawing, seed: int, steps: int | None = None, guidance: float | None = None
    ) -> Image | Video:
        family = self._family
        known = inspect.signature(pipeline.__call__).parameters
        spec = self._run_spec if family else None
        prompt, negative, size = drawing.prompt, drawing.negative, drawing.size
        options: dict[str, Any] = {"output_type": "pil"}
        inputs: dict[str, Any] = {}
        if family and spec:
            prompt = TRIGGER.sub(lambda mark: spec.data.trigger or mark[0], prompt)
            options |= {"max_sequence_length": spec.data.max_length, "guidance_scale": spec.train.guidance}
            options |= family.clip_skip_arguments(pipeline, spec.model.clip_skip)
        if family:
            view = self._request(drawing, family).view(family, self._spec, self._clip_size)
            usual_steps, usual_guidance = self._sampling(family)
            guidance = usual_guidance if guidance is None else guidance
            sides = view.size if spec or drawing.pictures else size
            options |= family.sampling_arguments(pipeline, sides, steps or usual_steps, guidance)
            inputs = family.input_arguments(view)
        else:
            width, height = size or (None, None)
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
        arguments = {"prompt": prompt, "generator": torch.Generator().manual_seed(seed)} | options | inputs
        output = family.run_pipeline(pipeline, arguments) if family else pipeline(**arguments)
        sample = drawn_sample(output, family)
        if size and isinstance(sample, Image) and sample.size != size:  # Only a family knows its sizes beforehand.
            drawn = f"{sample.width}x{sample.height}"
            raise UsageError(f"{type(pipeline).__name__} draws {drawn} instead. Give another size.")
        return sample

    def may_need_other_settings(self) -> bool:
        """Whether the model may be a distilled one, and would get the pipeline's defaults."""
        if not (family := self._family):
            return False
        result = self._result
        if self._run_spec:
            path = self._run_spec.model.denoiser_path
        elif result.kind != "pipeline" and (named := _named_base(result, self._options)):
            path = named.path
        else:
            path = str(result.folder.resolve())
        is_unknown = family.is_sampling_unknown(self._base, path)
        return is_unknown and self._sampling(family) == family.default_sampling(self._base)

    @property
    def trained_on_pairs(self) -> bool:
        return self._spec.data.has_controls

    @property
    def _is_stock(self) -> bool:
        return hasattr(diffusers, self._base.class_name)

    @property
    def _clip_size(self) -> Size | None:
        """The size at which most clips of the result's run trained."""
        size = self._result.record and self._result.record.export.get("clip_size")
        return (size[0], size[1]) if size else None

    def _request(self, drawing: Drawing, family: Family) -> SampleRequest:
        size = drawing.size or parsed_size(self._spec.eval.size)
        frames = drawing.frames or default_frames(self._spec, family)
        return SampleRequest(drawing.prompt, drawing.negative or "", size, frames, drawing.pictures, drawing.mask)

    def _sampling(self, family: Family) -> tuple[int, float]:
        """The steps and the guidance of the result's run, or else the model's usual ones."""
        settings = self._spec.eval
        if settings.inference_steps:
            return settings.inference_steps, settings.guidance or 0
        return family.default_sampling(self._base)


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


def _add_lora(pipeline: Any, result: LoadableResult, denoiser: str) -> None:
    folder = result.folder
    file = result.tensors.origin if result.tensors else folder / LORA_FILE
    peft_folders = {path.parent.name: path.parent for path in folder.glob(f"text_encoder*/{ADAPTER_FILE}")}
    if result.tensors and result.tensors.stands_alone:
        peft_folders = {}
    is_peft_file = bool(result.tensors and result.tensors.kind == "adapter")
    if is_peft_file:
        peft_folders[file.parent.name if file.parent.name.startswith("text_encoder") else denoiser] = file.parent
    try:
        if not is_peft_file:
            for one in with_partner(file):
                add_lora_file(pipeline, one)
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
