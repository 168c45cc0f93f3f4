"""LTX-Video, from text to video."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from zlaunch.export.architecture import EVERY_LAYER, Architecture
from zlaunch.models.miniature import CHANNELS, T5_WIDTH, WIDTH, Settings, small_transformer
from zlaunch.spec import Spec
from zlaunch.spec.schema import TrainSpec
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments, View
from zlaunch.tasks.diffusion.encoders import T5, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.latents import per_channel, positions
from zlaunch.tasks.diffusion.objectives import FlowMatching, NoisyLatents, Objective
from zlaunch.tensors.upload import upload

DECODING = {"decode_timestep": 0.05, "decode_noise_scale": 0.025}  # the makers', for a VAE that denoises as it decodes


class ShiftedByTokens(FlowMatching):
    """Each clip has the timestep shift of its number of tokens, unless `train.timestep_shift` gives one for all."""

    def __init__(self, scheduler: Any, train: TrainSpec, shift_of: Callable[[int], float]) -> None:
        super().__init__(scheduler, train, 1.0, "logit_normal")
        self.shift = train.timestep_shift
        self._at = cache(lambda tokens: FlowMatching(scheduler, self.train, shift_of(tokens)))

    def add_noise(self, latents: Tensor, noise: Tensor, uniform: Tensor) -> NoisyLatents:
        return self._at(math.prod(latents.shape[2:])).add_noise(latents, noise, uniform)


class Ltx(Family):
    """A token is one latent pixel."""

    name = "LTX-Video"
    default_length = 128
    takes_patches = False
    stock_multiple = 32
    frame_stride = 8
    default_fps = 25.0
    default_frames = (25, 49, 73, 97, 121)
    masks_padding = False  # in T5. The denoiser always does.
    comfyui = Architecture("ltx-video", "ltx_video", ("lora_te1",), EVERY_LAYER)

    def text_encoders(self) -> list[TextEncoder]:
        return [T5(self.base, "text_encoder", self.length, masked=self.masks_padding)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return batch.with_mask("text_encoder")

    def make_objective(self, scheduler: Any, spec: Spec) -> Objective:
        return ShiftedByTokens(scheduler, spec.train, self._stock_shift)

    def normalize_latents(self, vae: Any, latents: Tensor) -> Tensor:
        centered = latents - per_channel(vae.latents_mean, latents)
        return centered * vae.config.scaling_factor / per_channel(vae.latents_std, latents)

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        tokens = model(
            hidden_states=noisy.flatten(2).transpose(1, 2),
            encoder_hidden_states=given.text["prompt_embeds"],
            encoder_attention_mask=given.text["prompt_attention_mask"],
            timestep=timesteps,
            **self._places(noisy),
        ).sample
        return tokens.transpose(1, 2).reshape(noisy.shape)

    def input_arguments(self, view: View) -> dict[str, Any]:
        decoding = DECODING if self.vae_config.timestep_conditioning else {}
        return super().input_arguments(view) | {"frame_rate": self.fps} | decoding

    def small_denoiser(self, real: Settings) -> Settings:
        return small_transformer(real, cross_attention_dim=WIDTH, caption_channels=T5_WIDTH)

    def small_vae(self, real: Settings) -> Settings:
        """Its resamplers fold pixels into channels, so the widths keep their ratios."""
        small: Settings = {}
        for half in ("", "decoder_"):
            widths = real[f"{half}block_out_channels"]
            small[f"{half}block_out_channels"] = [width * CHANNELS // 2 // min(widths) for width in widths]
            small[f"{half}layers_per_block"] = [1] * len(real[f"{half}layers_per_block"])
        return small

    @property
    def vae_scale(self) -> int:
        vae = self.vae_config
        return vae.spatial_compression_ratio or vae.patch_size * 2 ** sum(vae.spatio_temporal_scaling)

    @property
    def patch(self) -> int:
        return self.vae_scale

    @property
    def default_resolution(self) -> int:
        return 608  # about the area of 704x512

    def _places(self, noisy: Tensor) -> dict[str, Any]:
        """RoPE counts in seconds and pixels, so the model knows the frame rate."""
        scale = (self.frame_stride / self.fps, self.vae_scale, self.vae_scale)
        frames, height, width = noisy.shape[2:]
        return {"num_frames": frames, "height": height, "width": width, "rope_interpolation_scale": scale}


class LtxCondition(Ltx):
    """The pipeline that later versions name. It encodes captions and places frames in its own way."""

    default_length = 256
    masks_padding = True
    comfyui = Ltx.comfyui._replace(settings='{"transformer": {"causal_temporal_positioning": true}}')

    def _places(self, noisy: Tensor) -> dict[str, Any]:
        """A latent frame stands at the first of its frames, and the first latent frame has only one."""
        frame, y, x = positions(*noisy.shape[2:]).T.float()
        seconds = ((frame - 1) * self.frame_stride + 1).clamp(min=0) * (1 / self.fps)
        places = torch.stack([seconds, y * self.vae_scale, x * self.vae_scale])
        return {"video_coords": upload(places, noisy.device).expand(len(noisy), -1, -1)}

    def _stock_shift(self, tokens: int) -> float:
        """Its pipeline has a fixed schedule and no shift. This is that of the makers' trainer, and of version 0.9.0."""
        return math.exp(0.95 + (2.05 - 0.95) * (tokens - 1024) / (4096 - 1024))
