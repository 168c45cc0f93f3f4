"""AuraFlow, on which Pony V7 is built."""

import math
from typing import Any

from torch import Tensor

from zlaunch.export.architecture import Architecture
from zlaunch.models.miniature import T5_WIDTH, WIDTH, Settings, small_transformer
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import T5, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.family import JOINT_ATTENTION, Family


class AuraFlow(Family):
    name = "AuraFlow"
    lora_targets = JOINT_ATTENTION
    default_length = 256
    takes_patches = False
    shifts_latents = False
    comfyui = Architecture("auraflow", "auraflow", ("text_encoders.pile_t5xl.transformer",))

    def text_encoders(self) -> list[TextEncoder]:
        return [T5(self.base, "text_encoder", self.length, masked=True)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return batch.with_mask("text_encoder") | {"prompt_embeds": batch.zero_padded("text_encoder")}

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        return model(noisy, encoder_hidden_states=given.text["prompt_embeds"], timestep=timesteps / 1000).sample

    def small_denoiser(self, real: Settings) -> Settings:
        return small_transformer(real, joint_attention_dim=T5_WIDTH, caption_projection_dim=WIDTH)

    @property
    def longest_side(self) -> float:
        """The position embeddings are cropped from a square table."""
        return math.isqrt(self.config.pos_embed_max_size) * self.patch

    @property
    def default_resolution(self) -> int:
        return int(min(1024, self.longest_side))
