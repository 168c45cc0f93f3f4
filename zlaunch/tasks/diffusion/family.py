"""`Family`, which holds what tells one kind of pipeline from another, and the training objectives that they share.

A family is built from configs alone, and holds no model. Each is a class in families/, and one row of `FAMILIES`.
"""

import inspect
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle
from torch.utils.checkpoint import checkpoint

from zlaunch.data.images.decode import Crop, Size
from zlaunch.errors import UsageError
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import Spec
from zlaunch.spec.schema import TrainSpec
from zlaunch.tasks.diffusion.encoders import TextEmbeddings, TextEncoder

PromptArguments = dict[str, Any]  # the stock pipeline's arguments that stand in for its prompt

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
    """A kind of text-to-image pipeline. A subclass sets `name` and defines the three abstract methods.

    The other defaults are those of a flow-matching transformer that reads latents in 2 x 2 patches. Latents have the
    shape (batch, channel, y, x).
    """

    name: ClassVar[str]
    denoiser = "transformer"  # its folder in the pipeline
    lora_targets: tuple[str, ...] = ATTENTION
    default_length: int | None = None  # of a caption, in tokens; None where CLIP fixes it
    default_clip_skip: int | None = None  # None where the denoiser reads none of CLIP's hidden states
    takes_patches = True  # False where the denoiser is given the latents as they are, with a quarter of the channels
    takes_frames = False  # True where the VAE is one for video
    samples_latents = True  # False where the VAE's mean is taken
    shifts_latents = True  # False where the pipeline passes over the VAE's `shift_factor`
    can_bypass_guidance = False
    takes_lora = True  # False where diffusers can load none into the denoiser
    sampler_parts: tuple[str, ...] = ()  # further models, which only samples need
    guidance_argument = "guidance_scale"  # the stock pipeline's name for `eval.guidance`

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
        self.encoders = {encoder.name: encoder for encoder in self.text_encoders()}
        self._spec = spec
        self._scheduler = base.load("scheduler")
        self.objective = self.make_objective(self._scheduler, spec)
        self._objectives: dict[int | None, Objective] = {None: self.objective}
        channels = self.latent_channels * (4 if self.takes_patches else 1)
        if self.config.in_channels != channels:
            raise UsageError(
                f"its {self.denoiser} takes {self.config.in_channels} channels where an image has "
                f"{channels}, as an inpainting model does. Give a text-to-image model.",
                "model.path",
            )

    @abstractmethod
    def text_encoders(self) -> list[TextEncoder]:
        """The text encoders, each as the stock pipeline runs it."""

    @abstractmethod
    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        """The text encoders' outputs as the stock pipeline's arguments, such as `prompt_embeds`."""

    @abstractmethod
    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, text: PromptArguments, crops: list[Crop]) -> Tensor:
        """Calls the denoiser as the stock pipeline does. The prediction has the shape of `noisy`."""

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

    def make_objective(self, scheduler: Any, spec: Spec) -> "Objective":
        return FlowMatching(scheduler, spec.train, self._default_shift(spec))

    def objective_at(self, resolution: int | None) -> "Objective":
        """The objective of the examples of one resolution, on which a flow model's default timestep shift depends."""
        if resolution not in self._objectives:
            spec = self._spec.but(data=self._spec.data.but(resolution=resolution))
            self._objectives[resolution] = self.make_objective(self._scheduler, spec)
        return self._objectives[resolution]

    def adapt_denoiser(self, denoiser: Any) -> None:  # noqa: B027 (most need nothing)
        """Readies the denoiser for an engine, without changing what it computes."""

    def posterior(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of the VAE's latents."""
        if self.takes_frames:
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

    @property
    def parts(self) -> list[str]:
        """The names of the models that training uses."""
        return [self.denoiser, *self.encoders, VAE, *self.sampler_parts]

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
        return self.patch

    @property
    def longest_side(self) -> float:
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


class NoisyLatents(NamedTuple):
    noisy: Tensor
    timesteps: Tensor
    target: Tensor
    weights: Tensor  # of each example in the loss


class Objective(ABC):
    """How latents are noised, and what the denoiser must predict from them. Everything here is fp32."""

    name: str
    train: TrainSpec  # with this objective's defaults filled in

    @abstractmethod
    def add_noise(self, latents: Tensor, noise: Tensor, uniform: Tensor) -> NoisyLatents:
        """Noises the latents. `uniform` has a random number in [0, 1) for each example, which picks its timestep."""

    def _settle(self, train: TrainSpec, sampling: str) -> None:
        self.train = train.but(timestep_sampling=train.timestep_sampling or sampling)
        if train.logit_std and self.train.timestep_sampling != "logit_normal":
            raise UsageError("it needs `train.timestep_sampling: logit_normal`. Set that too.", "train.logit_std")

    def _timestep_indices(self, uniform: Tensor, count: int) -> Tensor:
        if self.train.timestep_sampling == "logit_normal":
            uniform = (torch.special.ndtri(uniform) * (self.train.logit_std or 1)).sigmoid()
        return (uniform * count).long().clamp(max=count - 1)


class Ddpm(Objective):
    """DDPM: the target is the noise (epsilon) or the velocity (v-prediction), as the scheduler's config says."""

    def __init__(self, scheduler: Any, train: TrainSpec) -> None:
        self.name = scheduler.config.get("prediction_type", "epsilon")
        if self.name not in ("epsilon", "v_prediction") or not hasattr(scheduler, "alphas_cumprod"):
            raise UsageError(
                f"its {type(scheduler).__name__} predicts {self.name}. Only epsilon and v_prediction, on a schedule "
                "of betas, can be trained.",
                "model.path",
            )
        if train.timestep_shift or train.loss_weighting == "sigma_squared":
            key = "train.timestep_shift" if train.timestep_shift else "train.loss_weighting"
            raise UsageError(f"it is for flow models, and this one predicts {self.name}.", key)
        self._settle(train, "uniform")
        self._alphas_cumprod = scheduler.alphas_cumprod.float()

    def add_noise(self, latents: Tensor, noise: Tensor, uniform: Tensor) -> NoisyLatents:
        timesteps = self._timestep_indices(uniform, len(self._alphas_cumprod))
        alphas_cumprod = self._alphas_cumprod.to(latents.device, non_blocking=True)[timesteps]
        alpha = _per_example(alphas_cumprod.sqrt())
        sigma = _per_example((1 - alphas_cumprod).sqrt())
        is_velocity = self.name == "v_prediction"
        snr = alphas_cumprod / (1 - alphas_cumprod)
        weights = torch.ones_like(snr)
        if gamma := self.train.snr_gamma:  # Min-SNR weighting
            weights = snr.clamp(max=gamma) / (snr + 1) if is_velocity else (gamma / snr).clamp(max=1)
        target = alpha * noise - sigma * latents if is_velocity else noise
        return NoisyLatents(alpha * latents + sigma * noise, timesteps, target, weights)


class FlowMatching(Objective):
    """Flow matching: the target is the velocity, noise - latents.

    Weighted by sigma squared, the loss is that of the latents that the velocity implies.
    """

    name = "flow matching"

    def __init__(
        self, scheduler: Any, train: TrainSpec, shift: float, sampling: str = "uniform", weighting: str = "none"
    ) -> None:
        if train.snr_gamma:
            raise UsageError("it is not for flow models. They have train.timestep_shift.", "train.snr_gamma")
        shift = train.timestep_shift or shift
        self._settle(train.but(timestep_shift=shift), sampling)
        self._is_weighted = (train.loss_weighting or weighting) == "sigma_squared"
        count = scheduler.config.num_train_timesteps
        even = torch.arange(count, 0, -1) / count
        self._sigmas = shift * even / (1 + (shift - 1) * even)

    def add_noise(self, latents: Tensor, noise: Tensor, uniform: Tensor) -> NoisyLatents:
        sigmas = self._sigmas.to(latents.device, non_blocking=True)[self._timestep_indices(uniform, len(self._sigmas))]
        weights = sigmas**2 if self._is_weighted else torch.ones_like(sigmas)
        noisy = (1 - _per_example(sigmas)) * latents + _per_example(sigmas) * noise
        return NoisyLatents(noisy, sigmas * len(self._sigmas), noise - latents, weights)


def checkpoint_too(denoiser: Any, blocks: Iterable[Any]) -> None:
    """Extends gradient checkpointing to blocks that diffusers leaves out of it. The plan counts on all of them."""

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if denoiser.gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    for block in blocks:
        block.forward = partial(run, block.forward)


def predict_on_patches(model: Any, noisy: Tensor, **inputs: Any) -> Tensor:
    """Calls a denoiser that takes patches and their positions as FLUX.1 does, and gives latents back."""
    places = positions(1, *patch_grid(noisy)).to(noisy, non_blocking=True)
    return unpatchify(model(hidden_states=patchify(noisy), img_ids=places, **inputs).sample, noisy)


def patchify(latents: Tensor) -> Tensor:
    """Turns latents into a sequence with a token for each 2 x 2 patch."""
    return pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def unpatchify(tokens: Tensor, like: Tensor) -> Tensor:
    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, patch_grid(like)), 2)


def patch_grid(latents: Tensor) -> tuple[int, int]:
    return latents.shape[2] // 2, latents.shape[3] // 2


def positions(*extents: int) -> Tensor:
    """The coordinates of each cell of a grid, with the last axis running fastest."""
    return torch.cartesian_prod(*map(torch.arange, extents))


def per_channel(values: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(values).to(like, non_blocking=True).view(1, -1, 1, 1)


def _per_example(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)
