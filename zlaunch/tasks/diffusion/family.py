"""`Family`, which holds what tells one kind of pipeline from another.

A family is built from configs alone, and holds no model. Each is a class in families/, and one row of `FAMILIES`.
"""

import inspect
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from zlaunch.compat.huggingface import checkpoint_function
from zlaunch.data.images.decode import BUCKET_STEP, CLIP_BUCKET_STEP, Size
from zlaunch.errors import UsageError
from zlaunch.export.architecture import Architecture
from zlaunch.models.miniature import CHANNELS, GROUPS, Settings, small_transformer
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.models.stored import StoredModel
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import Conditioning, ControlRule, Controls, PromptArguments, View
from zlaunch.tasks.diffusion.encoders import TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.objectives import FlowMatching, Objective

VAE = "vae"
ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
JOINT_ATTENTION = (*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
DEFAULT_GUIDANCE = 1.0  # Training has no guided target, and 1 preserves the model's distilled guidance.
BYPASS = "bypass"  # in train.guidance
DISTILLED_NAME = re.compile(r"turbo|lightning|schnell|distill|(?<![a-z])(lcm|hyper|dmd|flash)(?![a-z])", re.I)


class SamplerSettings(NamedTuple):
    """The defaults of `eval.inference_steps` and `eval.guidance`."""

    inference_steps: int
    guidance: float


class Family(ABC):
    """A kind of pipeline. A subclass sets `name` and defines the three abstract methods.

    The other defaults are those of a flow-matching transformer that reads latents in 2 x 2 patches. Latents have the
    shape (batch, channel, y, x), or for video (batch, channel, frame, y, x).
    """

    name: ClassVar[str]
    denoiser = "transformer"  # its folder in the pipeline
    lora_targets: tuple[str, ...] = ATTENTION
    takes_lora = True  # False where diffusers can load none into the denoiser
    can_bypass_guidance = False
    default_length: int | None = None  # of a caption, in tokens; None where CLIP fixes it
    default_clip_skip: int | None = None  # None where the denoiser reads none of CLIP's hidden states
    control_rule = ControlRule()
    comfyui: Architecture | None = None  # None where no file for ComfyUI is known

    # Latents
    takes_patches = True  # False where the denoiser is given the latents as they are, with a quarter of the channels
    samples_latents = True  # False where the VAE's mean is taken
    samples_controls = False  # True where the stock pipeline draws a sample of a control's latents
    shifts_latents = True  # False where the pipeline passes over the VAE's `shift_factor`
    has_video_vae = False  # True where a family of images must add an axis of time for its VAE

    # Video
    frame_stride = 0  # A clip has a multiple of this many frames, and one more. 0 for a family of images.
    default_fps = 0.0
    default_frames: tuple[int, ...] = (17, 33, 49, 65, 81)  # of `data.frames`
    encodes_in_tiles = False  # True where the VAE would take tens of gigabytes for whole frames
    takes_first_frame = False  # True where the first latent frame may be given without noise: `train.first_frame`
    default_first_frame = 0.0

    # Samples
    sampler_parts: tuple[str, ...] = ()  # further models, which only samples need
    guidance_argument = "guidance_scale"  # the stock pipeline's name for `eval.guidance`
    stock_multiple = 1  # what the stock pipeline wants an image's sides divisible by, whatever the model's patch

    def __init__(self, base: PipelineFolder, spec: Spec) -> None:
        self.base = base
        self.config = base.config(self.denoiser)
        self.vae_config = base.config(VAE)
        if spec.data.max_length and not self.default_length:
            raise UsageError(f"the text encoders of {self.name} read a fixed length. Remove it.", "data.max_length")
        self.length = spec.data.max_length or self.default_length or 0
        if spec.model.clip_skip and not self.default_clip_skip:
            raise UsageError(f"{self.name} reads none of CLIP's hidden states. Remove it.", "model.clip_skip")
        self.clip_skip = spec.model.clip_skip or self.default_clip_skip or 0
        self.guidance = spec.train.guidance
        if self.embeds_guidance:
            self.guidance = DEFAULT_GUIDANCE if self.guidance is None else self.guidance
        elif self.guidance is not None:
            raise UsageError(
                "this model takes no guidance value. For the samples, set eval.guidance.", "train.guidance"
            )
        if self.guidance == BYPASS and not self.can_bypass_guidance:
            raise UsageError(
                f"the guidance embedder of {self.name} can't be bypassed. Give a number.", "train.guidance"
            )
        if spec.lora and not self.takes_lora:
            raise UsageError(f"diffusers loads no LoRA into {self.name}. Remove it, to fine-tune in full.", "lora")
        self.first_frame = spec.train.first_frame
        if self.takes_first_frame:
            self.first_frame = self.default_first_frame if self.first_frame is None else self.first_frame
        elif self.first_frame is not None:
            raise UsageError(
                "it is for a video model that draws both with a first frame and without one. Remove it.",
                "train.first_frame",
            )
        self.encoders = {encoder.name: encoder for encoder in self.text_encoders()}
        self.fps = spec.data.fps or self.default_fps
        self._spec = spec
        self._scheduler = base.load("scheduler")
        self.objective = self.make_objective(self._scheduler, spec)
        self._objectives: dict[int | None, Objective] = {None: self.objective}
        if self.config.in_channels != self.input_channels:
            raise UsageError(
                f"its {self.denoiser} takes {self.config.in_channels} channels, and that of {self.name} takes "
                f"{self.input_channels}. Give a model whose model_index.json names its own pipeline.",
                "model.path",
            )

    @abstractmethod
    def text_encoders(self) -> list[TextEncoder]:
        """The text encoders, each as the stock pipeline runs it."""

    @abstractmethod
    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        """The text encoders' outputs as the stock pipeline's arguments, such as `prompt_embeds`."""

    @abstractmethod
    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        """Calls the denoiser as the stock pipeline does. The prediction has the shape of `noisy`."""

    @classmethod
    def architecture(cls, base: PipelineFolder) -> Architecture:
        """What ComfyUI reads of this model."""
        return cls.comfyui or Architecture.unknown(base.class_name)

    @classmethod
    def distilled_sampling(cls, base: PipelineFolder) -> SamplerSettings | None:
        """The settings of a step-distilled model, where its config shows that it is one."""
        return None

    @classmethod
    def may_be_distilled(cls, base: PipelineFolder) -> bool:
        """Whether step-distilled models are known to have a config like this one."""
        return False

    @classmethod
    def default_sampling(cls, base: PipelineFolder) -> SamplerSettings:
        """The settings of a distilled model, or else the stock pipeline's defaults."""
        stock = inspect.signature(base.pipeline_class.__call__).parameters
        defaults = SamplerSettings(stock["num_inference_steps"].default, stock[cls.guidance_argument].default)
        return cls.distilled_sampling(base) or defaults

    @classmethod
    def is_sampling_unknown(cls, base: PipelineFolder, path: str) -> bool:
        """Whether `default_sampling` may be far off. `path` is the model as the user named it."""
        has_a_sign = cls.may_be_distilled(base) or bool(DISTILLED_NAME.search(Path(path).name))
        return has_a_sign and not cls.distilled_sampling(base)

    @classmethod
    def sampling_arguments(cls, pipeline: Any, size: Size | None, steps: int, guidance: float) -> dict[str, Any]:
        """The arguments with which this stock pipeline draws at these settings. None leaves the size to it."""
        sides = {"width": size[0], "height": size[1]} if size else {}
        return sides | {"num_inference_steps": steps, cls.guidance_argument: guidance}

    @classmethod
    def clip_skip_arguments(cls, pipeline: Any, clip_skip: int | None) -> dict[str, int]:
        """The arguments with which a loaded pipeline follows `model.clip_skip`. It counts from its default layer."""
        if not clip_skip or not cls.default_clip_skip or clip_skip == cls.default_clip_skip:
            return {}
        if cls.default_clip_skip > 1:
            return {"clip_skip": clip_skip - cls.default_clip_skip}
        # SD's own `clip_skip` fails under transformers 5, so its CLIP loses the skipped layers instead.
        clip = pipeline.text_encoder
        del clip.encoder.layers[clip.config.num_hidden_layers - clip_skip + 1 :]
        return {}

    def as_negative(self, prompt: str) -> str:
        """The caption that is encoded as the stock pipeline encodes this negative prompt."""
        return prompt

    def make_objective(self, scheduler: Any, spec: Spec) -> Objective:
        return FlowMatching(scheduler, spec.train, self._default_shift(spec))

    def objective_at(self, resolution: int | None) -> Objective:
        """The objective of the examples of one resolution, on which a flow model's default timestep shift depends."""
        if resolution not in self._objectives:
            spec = self._spec.but(data=self._spec.data.but(resolution=resolution))
            self._objectives[resolution] = self.make_objective(self._scheduler, spec)
        return self._objectives[resolution]

    def controls(self, view: View) -> Controls:
        """The pictures that condition the example of this view, made from `view.image.controls` or from itself."""
        return Controls()

    def note_on_controls(self) -> str | None:
        """Says what job the controls make, where the user may have meant another."""
        return None

    def input_arguments(self, view: View) -> dict[str, Any]:
        """The stock pipeline's arguments for a sample's pictures and length. See `SampleRequest.view`."""
        arguments: dict[str, Any] = {"num_frames": view.frames} if view.frames else {}
        if pictures := [View(one, view.size).picture() for one in view.image.controls]:
            arguments["image"] = pictures if len(pictures) > 1 else pictures[0]
        return arguments

    def run_pipeline(self, pipeline: Any, arguments: dict[str, Any]) -> Any:
        """Draws a sample with the stock pipeline, or with the sibling of it that takes these arguments."""
        return pipeline(**arguments)

    def check_view(self, view: View) -> None:  # noqa: B027 (most take any)
        """Refuses a still or a clip that a video family can learn nothing from."""

    def latent_shape(self, view: View) -> tuple[int, ...]:
        width, height = view.size
        frames = [(view.frames - 1) // self.frame_stride + 1] if view.frames else []
        return self.latent_channels, *frames, height // self.vae_scale, width // self.vae_scale

    def with_new_models(self, stored: dict[str, StoredModel], dtype: torch.dtype) -> dict[str, StoredModel]:
        """The models of `parts`, and any that the job makes from them."""
        return stored

    def with_residuals(self, denoiser: Any, models: Mapping[str, Any], given: Conditioning) -> Any:
        """What `predict` calls: the denoiser, with whatever another of the `models` adds to its states."""
        return denoiser

    def adapt_denoiser(self, denoiser: Any) -> None:  # noqa: B027 (most need nothing)
        """Readies the denoiser for an engine, without changing what it computes."""

    def posterior(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of the VAE's latents."""
        if self.encodes_in_tiles:
            vae.enable_tiling()
        if self.has_video_vae and not self.is_video:
            posterior = vae.encode(pixels.unsqueeze(2)).latent_dist
            return posterior.mean.squeeze(2), posterior.std.squeeze(2)
        posterior = vae.encode(pixels).latent_dist
        return posterior.mean, posterior.std

    def normalize_latents(self, vae: Any, latents: Tensor) -> Tensor:
        """The VAE's latents, shifted and scaled as the denoiser expects them."""
        shift = vae.config.shift_factor if self.shifts_latents else None
        return (latents - (shift or 0)) * vae.config.scaling_factor

    def pipeline_options(self) -> dict[str, Any]:
        """Further arguments for a call of the stock pipeline. A default negative prompt can clash with embeddings."""
        known = inspect.signature(self.base.pipeline_class.__call__).parameters
        return {"negative_prompt": None} if "negative_prompt" in known else {}

    def small_denoiser(self, real: Settings) -> Settings:
        """What changes in the denoiser's config for the miniature of `zlaunch rehearse`."""
        return small_transformer(real)

    def small_vae(self, real: Settings) -> Settings:
        """What changes in the VAE's. It keeps its scale and its latent channels."""
        channels = [CHANNELS // 2] * len(real["block_out_channels"])
        decoder = {"decoder_block_out_channels": channels} if real.get("decoder_block_out_channels") else {}
        return {"block_out_channels": channels, "layers_per_block": 1, "norm_num_groups": GROUPS} | decoder

    @property
    def pipeline_class(self) -> Any:
        """The stock pipeline that draws a run's samples."""
        return self.base.pipeline_class

    @property
    def parts(self) -> list[str]:
        """The names of the models that training uses."""
        return [*self.denoisers, *self.encoders, VAE, *self.sampler_parts]

    @property
    def denoisers(self) -> list[str]:
        """The parts that run on the noisy latents."""
        return [self.denoiser]

    @property
    def trainable_parts(self) -> list[str]:
        return [*self.denoisers, *self.encoders]

    @property
    def sample_pictures(self) -> range:
        """How many pictures a sample's prompt may have."""
        return range(self.control_rule.fewest, self.control_rule.most + 1)

    @property
    def whole_parts(self) -> list[str]:
        """The frozen parts that are never partitioned, since their calls depend on the frames or on the pictures."""
        return [VAE] if self.is_video or any(self.sample_pictures) else []

    @property
    def is_video(self) -> bool:
        return bool(self.frame_stride)

    @property
    def input_channels(self) -> int:
        """The `in_channels` of the denoiser's config."""
        return self.latent_channels * (4 if self.takes_patches else 1)

    @property
    def text_settings(self) -> list[Any]:
        """What the text encoders' outputs depend on, besides their files. Krea 2's index picks the layers."""
        return [self.length, self.clip_skip, self.base.settings]

    @property
    def embeds_guidance(self) -> bool:
        """Whether the denoiser takes the guidance scale as an input, as a guidance-distilled one does."""
        return getattr(self.config, "guidance_embeds", False)

    @property
    def latent_channels(self) -> int:
        return self.vae_config.latent_channels

    @property
    def vae_scale(self) -> int:
        return 2 ** (len(self.vae_config.block_out_channels) - 1)

    @property
    def patch(self) -> int:
        """The side of one of the denoiser's tokens, in pixels."""
        return self.vae_scale * 2

    @property
    def multiple(self) -> int:
        """What an image's sides must be divisible by."""
        return math.lcm(self.patch, self.stock_multiple)

    @property
    def bucket_step(self) -> int:
        return CLIP_BUCKET_STEP if self.is_video else BUCKET_STEP

    @property
    def longest_side(self) -> float:
        return torch.inf

    @property
    def most_frames(self) -> float:
        return torch.inf

    @property
    def largest_resolution(self) -> float:
        return self.longest_side

    @property
    def default_resolution(self) -> int:
        return 1024

    def _default_shift(self, spec: Spec) -> float:
        """That of a square image of the spec's resolution. Every bucket has about as many tokens."""
        return self._stock_shift(((spec.data.largest_resolution or self.default_resolution) // self.patch) ** 2)

    def _stock_shift(self, tokens: int) -> float:
        """The timestep shift with which the stock pipeline draws an image of this many tokens."""
        scheduler = self._scheduler.config
        if not scheduler.get("use_dynamic_shifting"):
            return float(scheduler.get("shift", scheduler.get("flow_shift", 1.0)))
        return self._mu(tokens) if scheduler.get("time_shift_type") == "linear" else math.exp(self._mu(tokens))

    def _mu(self, tokens: int) -> float:
        """What the stock pipeline hands a scheduler that has `use_dynamic_shifting`."""
        scheduler = self._scheduler.config
        fewest, most = scheduler.get("base_image_seq_len", 256), scheduler.get("max_image_seq_len", 4096)
        lowest, highest = scheduler.get("base_shift", 0.5), scheduler.get("max_shift", 1.15)
        return lowest + (highest - lowest) * (tokens - fewest) / (most - fewest)

    def _guidance_for(self, noisy: Tensor) -> Tensor | None:
        if self.guidance is None:
            return None
        return torch.full((len(noisy),), 0.0 if self.guidance == BYPASS else float(self.guidance), device=noisy.device)


def checkpoint_too(denoiser: Any, blocks: Iterable[Any]) -> None:
    """Extends gradient checkpointing to blocks that diffusers leaves out of it. The plan counts on all of them."""

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if denoiser.gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint_function(denoiser)(partial(forward, **kwargs), *args)
        return forward(*args, **kwargs)

    for block in blocks:
        block.forward = partial(run, block.forward)
