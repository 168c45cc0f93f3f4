"""Lumina-Image 2.0."""

from typing import Any

import torch
from torch import Tensor

from zlaunch.errors import UsageError
from zlaunch.export.architecture import EVERY_LAYER, Architecture, decoder_prefix
from zlaunch.models.miniature import WIDTH, Settings, small_transformer
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import (
    NEGATIVE,
    LanguageModelEncoder,
    TextEmbeddings,
    TextEncoder,
    is_unconditional,
)
from zlaunch.tasks.diffusion.family import Family, checkpoint_too


class Lumina2(Family):
    name = "Lumina 2"
    default_length = 256
    takes_patches = False
    comfyui = Architecture(
        "lumina-2", "lumina2", (decoder_prefix("gemma2_2b"),), EVERY_LAYER, spiece_model="tokenizer.model"
    )

    def text_encoders(self) -> list[TextEncoder]:
        if self.length >= (places := self.config.axes_lens[0]):
            raise UsageError(f"this model has positions for {places - 1} tokens. Lower it.", "data.max_length")
        instruction = f"{self.base.assemble({}).system_prompt} <Prompt Start> "

        def template(_tokenizer: Any, caption: str) -> str:
            return caption.removeprefix(NEGATIVE) if is_unconditional(caption) else instruction + caption

        return [_Gemma(self.base, self.length, template, (-2,), keeps_padding=True)]

    def as_negative(self, prompt: str) -> str:
        return prompt and NEGATIVE + prompt

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return batch.with_mask("text_encoder")

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        # Its time runs from the noise to the image, so it predicts the negative of the usual velocity.
        return -model(
            noisy, 1 - timesteps / 1000, given.text["prompt_embeds"], given.text["prompt_attention_mask"]
        ).sample

    def adapt_denoiser(self, denoiser: Any) -> None:
        checkpoint_too(denoiser, [*denoiser.context_refiner, *denoiser.noise_refiner])

    def small_denoiser(self, real: Settings) -> Settings:
        widths = {"hidden_size": WIDTH, "cap_feat_dim": WIDTH, "num_kv_heads": 1, "multiple_of": WIDTH}
        return small_transformer(real, num_refiner_layers=1, **widths)

    @property
    def longest_side(self) -> float:
        return min(self.config.axes_lens[1:]) * self.patch

    @property
    def default_resolution(self) -> int:
        return self.config.sample_size * self.vae_scale


class _Gemma(LanguageModelEncoder):
    def _tokens(self, captions: list[str], device: torch.device, **padding: Any) -> Any:
        """Its tokenizer would pad on the left."""
        return super()._tokens(captions, device, padding="max_length", padding_side="right")
