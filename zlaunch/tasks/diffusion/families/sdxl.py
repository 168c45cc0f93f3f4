"""Stable Diffusion XL."""

from collections.abc import Mapping
from typing import Any

import torch

from zlaunch.data.images.decode import Crop
from zlaunch.tasks.diffusion.encoders import Clip, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.families.sd import StableDiffusion
from zlaunch.tasks.diffusion.family import PromptArguments, per_channel


class StableDiffusionXL(StableDiffusion):
    name = "SDXL"
    comfyui_prefixes: Mapping[str, str] = {"text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}

    def text_encoders(self) -> list[TextEncoder]:
        return [Clip(self.base, "text_encoder", layer=-2), Clip(self.base, "text_encoder_2", layer=-2, pooled=True)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        states = torch.cat([batch.stacked("text_encoder"), batch.stacked("text_encoder_2")], dim=-1)
        pooled = batch.stacked("text_encoder_2", "pooled")
        if self.base.flag("force_zeros_for_empty_prompt", default=True):
            kept = torch.tensor([bool(caption) for caption in batch.captions]).to(states, non_blocking=True)
            states = states * kept[:, None, None]
            pooled = pooled * kept[:, None]
        return {"prompt_embeds": states, "pooled_prompt_embeds": pooled}

    def normalize_latents(self, vae: Any, latents: torch.Tensor) -> torch.Tensor:
        if vae.config.latents_mean and vae.config.latents_std:
            mean = per_channel(vae.config.latents_mean, latents)
            latents = (latents - mean) / per_channel(vae.config.latents_std, latents)
        return latents * vae.config.scaling_factor

    def predict(
        self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, text: PromptArguments, crops: list[Crop]
    ) -> torch.Tensor:
        heights_first = [[*crop.original[::-1], *crop.corner[::-1], *crop.size[::-1]] for crop in crops]
        time_ids = torch.tensor(heights_first).to(noisy, non_blocking=True)
        added = {"text_embeds": text["pooled_prompt_embeds"], "time_ids": time_ids}
        return model(noisy, timesteps, encoder_hidden_states=text["prompt_embeds"], added_cond_kwargs=added).sample
