"""Stable Diffusion 1.5 and 2."""

import math
from typing import Any

import torch

from zlaunch.data.images.decode import Crop
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.encoders import Clip, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.family import Ddpm, Family, Objective, PromptArguments, SamplerSettings


class StableDiffusion(Family):
    name = "SD 1.5/2"
    denoiser = "unet"

    @classmethod
    def distilled_sampling(cls, base: PipelineFolder) -> SamplerSettings | None:
        if base.config(cls.denoiser).time_cond_proj_dim:  # an LCM, whose guidance is an input of the UNet
            return SamplerSettings(4, 8.0)
        scheduler = type(base.load("scheduler")).__name__
        return SamplerSettings(4, 1.0) if scheduler in ("LCMScheduler", "TCDScheduler") else None

    @classmethod
    def may_be_distilled(cls, base: PipelineFolder) -> bool:
        """Turbo and Lightning have trailing timesteps. So do models with zero terminal SNR, which predict v."""
        config = base.load("scheduler").config
        return config.get("timestep_spacing") == "trailing" and config.get("prediction_type") == "epsilon"

    def text_encoders(self) -> list[TextEncoder]:
        return [Clip(self.base, "text_encoder", layer=-1)]

    def make_objective(self, scheduler: Any, spec: Spec) -> Objective:
        return Ddpm(scheduler, spec.train)

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return {"prompt_embeds": batch.stacked("text_encoder")}

    def normalize_latents(self, vae: Any, latents: torch.Tensor) -> torch.Tensor:
        return latents * vae.config.scaling_factor

    def predict(
        self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, text: PromptArguments, crops: list[Crop]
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
    def default_resolution(self) -> int:
        side = self.config.sample_size or 64
        return (side if isinstance(side, int) else min(side)) * self.vae_scale
