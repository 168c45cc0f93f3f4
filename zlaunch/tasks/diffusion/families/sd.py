"""Stable Diffusion 1.5 and 2."""

import math
from typing import Any

import torch

from zlaunch.data.pictures.buckets import Crop
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.encoders import Captioned, Clip, Encoder
from zlaunch.tasks.diffusion.family import Family, Text
from zlaunch.tasks.diffusion.objectives import Ddpm, Objective


class StableDiffusion(Family):
    name = "SD 1.5/2"
    denoiser = "unet"

    def text_encoders(self) -> list[Encoder]:
        return [Clip(self.base, "text_encoder", layer=-1)]

    def make_objective(self, scheduler: Any, spec: Spec) -> Objective:
        return Ddpm(scheduler, spec.train)

    def text(self, batch: Captioned) -> Text:
        return {"prompt_embeds": batch.stacked("text_encoder")}

    def normalised(self, vae: Any, latents: torch.Tensor) -> torch.Tensor:
        return latents * vae.config.scaling_factor

    def predict(
        self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, text: Text, crops: list[Crop]
    ) -> torch.Tensor:
        return model(noisy, timesteps, encoder_hidden_states=text["prompt_embeds"]).sample

    @property
    def denoiser_channels(self) -> int:
        return self.latent_channels

    @property
    def patch(self) -> int:
        return self.vae_scale

    @property
    def multiple(self) -> int:
        return math.lcm(8, self.vae_scale)

    @property
    def usual_resolution(self) -> int:
        side = self.config.sample_size or 64
        return (side if isinstance(side, int) else min(side)) * self.vae_scale
