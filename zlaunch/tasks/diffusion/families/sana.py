"""Sana and Sana 1.5."""

import inspect
from typing import Any

import torch
from torch import Tensor

from zlaunch.data.images.decode import Size
from zlaunch.models.miniature import GROUPS, HEAD_WIDTH, HEADS, WIDTH, Settings, small_transformer
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import (
    NEGATIVE,
    EncoderOutputs,
    LanguageModelEncoder,
    TextEmbeddings,
    TextEncoder,
    is_unconditional,
)
from zlaunch.tasks.diffusion.family import Family


class Sana(Family):
    name = "Sana"
    default_length = 300
    takes_patches = False
    stock_multiple = 32
    shifts_latents = False
    samples_latents = False

    @classmethod
    def sampling_arguments(cls, pipeline: Any, size: Size | None, steps: int, guidance: float) -> dict[str, Any]:
        """With binning, the pipeline would draw at its native resolution and scale the image."""
        return super().sampling_arguments(pipeline, size, steps, guidance) | {"use_resolution_binning": not size}

    def text_encoders(self) -> list[TextEncoder]:
        return [_Gemma(self.base, self.length)]

    def as_negative(self, prompt: str) -> str:
        return prompt and NEGATIVE + prompt

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return batch.with_mask("text_encoder")

    def posterior(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latents = vae.encode(pixels).latent  # Its autoencoder is not variational.
        return latents, torch.zeros_like(latents)

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        return model(
            noisy,
            encoder_hidden_states=given.text["prompt_embeds"],
            encoder_attention_mask=given.text["prompt_attention_mask"],
            timestep=timesteps * self.config.timestep_scale,
        ).sample[:, : self.latent_channels]  # Further channels are a learnt variance.

    def small_denoiser(self, real: Settings) -> Settings:
        heads = {"num_cross_attention_heads": HEADS, "cross_attention_head_dim": HEAD_WIDTH}
        return small_transformer(real, caption_channels=WIDTH, cross_attention_dim=WIDTH, **heads)

    def small_vae(self, real: Settings) -> Settings:
        small: Settings = {"attention_head_dim": GROUPS}
        for half in ("encoder", "decoder"):
            levels = len(real[f"{half}_block_out_channels"])
            small[f"{half}_block_out_channels"] = [real["latent_channels"]] * levels
            small[f"{half}_layers_per_block"] = [min(count, 1) for count in real[f"{half}_layers_per_block"]]
        return small

    @property
    def vae_scale(self) -> int:
        return 2 ** (len(self.vae_config.encoder_block_out_channels) - 1)

    @property
    def patch(self) -> int:
        return self.vae_scale * self.config.patch_size

    @property
    def default_resolution(self) -> int:
        return self.config.sample_size * self.vae_scale


class _Gemma(LanguageModelEncoder):
    """It reads a caption in lower case after a long instruction, and keeps the first token and the last ones."""

    def __init__(self, base: PipelineFolder, length: int) -> None:
        arguments = inspect.signature(base.pipeline_class.__call__).parameters
        self._instruction = "\n".join(arguments["complex_human_instruction"].default)
        super().__init__(base, length, self._instructed, (-1,), keeps_padding=True)
        self._instruction_tokens = len(self._tokenizer.encode(self._instruction)) - 2

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        ends = [self._limit(caption) for caption in captions]
        rows = [
            self._tokenizer(self._prompt(caption), max_length=end, truncation=True).input_ids
            for caption, end in zip(captions, ends, strict=True)
        ]
        tokens = self._tokenizer.pad(
            {"input_ids": rows}, padding="max_length", max_length=max(ends), padding_side="right", return_tensors="pt"
        ).to(device, non_blocking=True)
        states = self._states(model, tokens.input_ids, tokens.attention_mask)
        return [
            {"states": self._kept(row, end), "mask": self._kept(mask, end)}
            for row, mask, end in zip(states, tokens.attention_mask, ends, strict=True)
        ]

    def truncates(self, caption: str) -> bool:
        return len(self._tokenizer(self._prompt(caption), verbose=False).input_ids) > self._limit(caption)

    def _instructed(self, _tokenizer: Any, caption: str) -> str:
        instruction = "" if is_unconditional(caption) else self._instruction
        return instruction + caption.removeprefix(NEGATIVE).lower().strip()

    def _limit(self, caption: str) -> int:
        return self.length + (0 if is_unconditional(caption) else self._instruction_tokens)

    def _kept(self, row: Tensor, end: int) -> Tensor:
        return torch.cat([row[:1], row[end - self.length + 1 : end]])
