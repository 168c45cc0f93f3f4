"""Bria 3.2."""

from typing import Any

import torch
from torch import Tensor

from zlaunch.models.miniature import T5_WIDTH, Settings, small_transformer
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import T5, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.family import JOINT_ATTENTION, Family
from zlaunch.tasks.diffusion.latents import predict_on_patches


class Bria(Family):
    name = "Bria"
    lora_targets = JOINT_ATTENTION
    default_length = 128

    def text_encoders(self) -> list[TextEncoder]:
        return [T5(self.base, "text_encoder", self.length, masked=True)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        """Its padding is zeros, and so is all of an empty negative prompt."""
        states = batch.zero_padded("text_encoder")
        kept = torch.tensor([bool(caption) for caption in batch.captions]).to(states, non_blocking=True)
        return {"prompt_embeds": states * kept[:, None, None]}

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        return predict_on_patches(
            model,
            noisy,
            timestep=timesteps,
            encoder_hidden_states=given.text["prompt_embeds"],
            txt_ids=noisy.new_zeros(self.length, 3),
        )

    def small_denoiser(self, real: Settings) -> Settings:
        return small_transformer(real, joint_attention_dim=T5_WIDTH)
