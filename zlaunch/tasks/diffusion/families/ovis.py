"""Ovis-Image."""

from typing import Any

import torch
from torch import Tensor

from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import LanguageModelEncoder, TextEmbeddings, TextEncoder, as_chat
from zlaunch.tasks.diffusion.family import JOINT_ATTENTION, Family
from zlaunch.tasks.diffusion.latents import predict_on_patches


class OvisImage(Family):
    name = "Ovis-Image"
    lora_targets = JOINT_ATTENTION
    default_length = 256

    def text_encoders(self) -> list[TextEncoder]:
        stock = self.base.assemble({})

        def template(tokenizer: Any, caption: str) -> str:
            return as_chat(tokenizer, stock.system_prompt + caption, thinking=False)

        skipped = stock.user_prompt_begin_id
        return [LanguageModelEncoder(self.base, self.length, template, (-1,), skipped, keeps_padding=True)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return {"prompt_embeds": batch.zero_padded("text_encoder")}

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        diagonal = torch.arange(self.length)[:, None] * torch.tensor([0, 1, 1])
        return predict_on_patches(
            model,
            noisy,
            timestep=timesteps / 1000,
            encoder_hidden_states=given.text["prompt_embeds"],
            txt_ids=diagonal.to(noisy, non_blocking=True),
        )
