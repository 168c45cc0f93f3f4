"""Stable Diffusion 3 and 3.5."""

from typing import Any

import torch
from torch import Tensor

from zlaunch.export.architecture import TWO_CLIPS, Architecture
from zlaunch.models.miniature import BLOCKS, T5_WIDTH, WIDTH, Settings, small_transformer
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import T5, Clip, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.family import JOINT_ATTENTION, Family
from zlaunch.tasks.diffusion.objectives import FlowMatching, Objective

CLIPS = ("text_encoder", "text_encoder_2")
OPTIONAL_T5 = "text_encoder_3"
LAYERS_OF_LARGE = 38


class StableDiffusion3(Family):
    name = "SD3"
    lora_targets = JOINT_ATTENTION
    default_length = 256
    default_clip_skip = 2
    takes_patches = False
    comfyui = Architecture(
        "stable-diffusion-3", "sd3", (*TWO_CLIPS, "lora_te3"), ignored="text_encoder.text_projection"
    )

    @classmethod
    def may_be_distilled(cls, base: PipelineFolder) -> bool:
        """SD 3.5 Large has a Turbo version."""
        return base.config(cls.denoiser).num_layers == LAYERS_OF_LARGE

    def text_encoders(self) -> list[TextEncoder]:
        clips: list[TextEncoder] = [Clip(self.base, name, layer=-self.clip_skip, pooled=True) for name in CLIPS]
        return [*clips, T5(self.base, OPTIONAL_T5, self.length)] if OPTIONAL_T5 in self.base.parts else clips

    def make_objective(self, scheduler: Any, spec: Spec) -> Objective:
        shift = self._default_shift(spec)
        return FlowMatching(scheduler, spec.train, shift, sampling="logit_normal", weighting="sigma_squared")

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        clip = torch.cat([batch.stacked(name) for name in CLIPS], dim=-1)
        width = self.config.joint_attention_dim
        if OPTIONAL_T5 in self.encoders:
            t5 = batch.stacked(OPTIONAL_T5)
        else:
            t5 = clip.new_zeros(len(clip), self.length, width)
        return {
            "prompt_embeds": torch.cat([torch.nn.functional.pad(clip, (0, width - clip.shape[-1])), t5], dim=1),
            "pooled_prompt_embeds": torch.cat([batch.stacked(name, "pooled") for name in CLIPS], dim=-1),
        }

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        return model(
            hidden_states=noisy,
            timestep=timesteps,
            encoder_hidden_states=given.text["prompt_embeds"],
            pooled_projections=given.text["pooled_prompt_embeds"],
        ).sample

    def small_denoiser(self, real: Settings) -> Settings:
        """Keeps three kinds of blocks: SD3.5's first have dual attention, and any last one gives no text states."""
        return small_transformer(
            real,
            num_layers=min(real["num_layers"], BLOCKS + 1),
            dual_attention_layers=[0] if real["dual_attention_layers"] else [],
            joint_attention_dim=T5_WIDTH,
            caption_projection_dim=WIDTH,
            pooled_projection_dim=2 * WIDTH,
        )

    @property
    def patch(self) -> int:
        return self.vae_scale * self.config.patch_size

    @property
    def longest_side(self) -> float:
        """The position embeddings are cropped from a table of this size."""
        return (self.config.pos_embed_max_size or torch.inf) * self.patch

    @property
    def default_resolution(self) -> int:
        return self.config.sample_size * self.vae_scale
