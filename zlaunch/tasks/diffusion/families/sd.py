"""Stable Diffusion 1.5 and 2, and SDXL, which is a variant of them."""

from typing import Any

import torch
from torch import Tensor

from zlaunch.export.architecture import TWO_CLIPS, Architecture
from zlaunch.models.miniature import CHANNELS, GROUPS, HEADS, WIDTH, Settings
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import Clip, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.family import Family, SamplerSettings
from zlaunch.tasks.diffusion.latents import per_channel
from zlaunch.tasks.diffusion.objectives import Ddpm, Objective

OPEN_CLIP_WIDTH = 1024  # ComfyUI knows SD 2 by it.
SD2 = Architecture("stable-diffusion-v2", "sd_v2", is_open_clip=True)


class StableDiffusion(Family):
    name = "SD 1.5/2"
    denoiser = "unet"
    default_clip_skip = 1
    takes_patches = False
    stock_multiple = 8
    shifts_latents = False
    comfyui = Architecture("stable-diffusion-v1", "sd_v1")

    @classmethod
    def architecture(cls, base: PipelineFolder) -> Architecture:
        return SD2 if base.config(cls.denoiser).cross_attention_dim == OPEN_CLIP_WIDTH else super().architecture(base)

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
        return [Clip(self.base, "text_encoder", layer=-self.clip_skip, normalized=True)]

    def make_objective(self, scheduler: Any, spec: Spec) -> Objective:
        return Ddpm(scheduler, spec.train)

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return {"prompt_embeds": batch.stacked("text_encoder")}

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        return model(noisy, timesteps, encoder_hidden_states=given.text["prompt_embeds"]).sample

    def small_denoiser(self, real: Settings) -> Settings:
        """Keeps the levels. A ControlNet has most of a UNet's keys."""
        small = {
            "block_out_channels": [CHANNELS * min(level + 1, 2) for level in range(len(real["block_out_channels"]))],
            "norm_num_groups": GROUPS,
            "attention_head_dim": HEADS,  # Despite its name, it counts the heads.
            "cross_attention_dim": len(self.encoders) * WIDTH,
            **dict.fromkeys(["layers_per_block", "transformer_layers_per_block"], 1),
            **dict.fromkeys(["num_attention_heads", "reverse_transformer_layers_per_block"]),
        }
        if real["addition_embed_type"] == "text_time":  # six numbers of the crop, and the pooled text
            small |= {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 6 * 8 + WIDTH}
        return {key: value for key, value in small.items() if key in real}

    @property
    def patch(self) -> int:
        return self.vae_scale

    @property
    def default_resolution(self) -> int:
        side = self.config.sample_size or 64
        return (side if isinstance(side, int) else min(side)) * self.vae_scale


class StableDiffusionXL(StableDiffusion):
    name = "SDXL"
    default_clip_skip = 2
    comfyui = Architecture("stable-diffusion-xl-v1-base", "sdxl_base_v1-0", TWO_CLIPS)

    def text_encoders(self) -> list[TextEncoder]:
        layer = -self.clip_skip
        return [Clip(self.base, "text_encoder", layer), Clip(self.base, "text_encoder_2", layer, pooled=True)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        states = torch.cat([batch.stacked("text_encoder"), batch.stacked("text_encoder_2")], dim=-1)
        pooled = batch.stacked("text_encoder_2", "pooled")
        if self.base.flag("force_zeros_for_empty_prompt", default=True):
            kept = torch.tensor([bool(caption) for caption in batch.captions]).to(states, non_blocking=True)
            states = states * kept[:, None, None]
            pooled = pooled * kept[:, None]
        return {"prompt_embeds": states, "pooled_prompt_embeds": pooled}

    def normalize_latents(self, vae: Any, latents: Tensor) -> Tensor:
        if vae.config.latents_mean and vae.config.latents_std:
            mean = per_channel(vae.config.latents_mean, latents)
            latents = (latents - mean) / per_channel(vae.config.latents_std, latents)
        return latents * vae.config.scaling_factor

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        heights_first = [[*crop.original[::-1], *crop.corner[::-1], *crop.size[::-1]] for crop in given.crops]
        time_ids = torch.tensor(heights_first).to(noisy, non_blocking=True)
        added = {"text_embeds": given.text["pooled_prompt_embeds"], "time_ids": time_ids}
        return model(
            noisy, timesteps, encoder_hidden_states=given.text["prompt_embeds"], added_cond_kwargs=added
        ).sample
