"""What follows from Wan's VAE, which Qwen-Image has too."""

from typing import Any

from torch import Tensor

from zlaunch.models.miniature import Settings
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.latents import per_channel


class HasWanVae(Family):
    has_video_vae = True

    def normalize_latents(self, vae: Any, latents: Tensor) -> Tensor:
        return (latents - per_channel(vae.config.latents_mean, latents)) / per_channel(vae.config.latents_std, latents)

    def small_vae(self, real: Settings) -> Settings:
        return {key: 4 for key in ("base_dim", "decoder_base_dim") if key in real} | {"num_res_blocks": 1}

    @property
    def latent_channels(self) -> int:
        return self.vae_config.z_dim
