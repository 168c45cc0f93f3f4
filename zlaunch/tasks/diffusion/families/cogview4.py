"""CogView4."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zlaunch.models.miniature import WIDTH, Settings, small_transformer
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import EncoderOutputs, LanguageModelEncoder, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.latents import patch_grid

TOKEN_MULTIPLE = 16


class CogView4(Family):
    name = "CogView4"
    default_length = 1024
    takes_patches = False
    shifts_latents = False

    def text_encoders(self) -> list[TextEncoder]:
        return [_Glm(self.base, self.length, lambda _, caption: caption, (-2,))]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        """Only a batch to train on can have rows of several lengths."""
        rows = batch.rows("text_encoder")
        lengths = [len(row) for row in rows]
        uneven = {"attention_kwargs": {"lengths": lengths}} if len(set(lengths)) > 1 else {}
        return {"prompt_embeds": pad_sequence(rows, batch_first=True)} | uneven

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        sigmas = timesteps / 1000
        shift = self._stock_shift(math.prod(patch_grid(noisy)))
        unshifted = sigmas / (shift - (shift - 1) * sigmas)  # Its pipeline shifts the noise, but not the timestep.
        heights_first = [[crop.original[::-1], crop.size[::-1], crop.corner[::-1]] for crop in given.crops]
        original, target, corner = torch.tensor(heights_first).to(noisy, non_blocking=True).unbind(1)
        return model(
            hidden_states=noisy,
            encoder_hidden_states=given.text["prompt_embeds"],
            timestep=1000 * unshifted,
            original_size=original,
            target_size=target,
            crop_coords=corner,
            attention_kwargs=given.text.get("attention_kwargs"),
        ).sample

    def adapt_denoiser(self, denoiser: Any) -> None:
        for block in denoiser.transformer_blocks:
            block.attn1.forward = partial(_attend_by_row, block.attn1.forward)

    def small_denoiser(self, real: Settings) -> Settings:
        """Its `rope_axes_dim` counts positions, not features."""
        widths = {"text_embed_dim": WIDTH, "time_embed_dim": WIDTH, "condition_dim": 8}
        return small_transformer(real, rope_axes_dim=real["rope_axes_dim"], **widths)

    @property
    def default_resolution(self) -> int:
        return self.config.sample_size * self.vae_scale

    def _mu(self, tokens: int) -> float:
        scheduler = self._scheduler.config
        return math.sqrt(tokens / scheduler.base_image_seq_len) * scheduler.max_shift + scheduler.base_shift


class _Glm(LanguageModelEncoder):
    """Each caption is padded on the left to a multiple of 16 tokens, and both models attend to that padding."""

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        rows = self._tokenizer(captions, max_length=self.length, truncation=True).input_ids
        rows = [[self._tokenizer.pad_token_id] * (-len(row) % TOKEN_MULTIPLE) + row for row in rows]
        tokens = self._tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
        tokens = tokens.to(device, non_blocking=True)
        states = self._states(model, tokens.input_ids, tokens.attention_mask)
        return [{"states": padded[: len(row)]} for padded, row in zip(states, rows, strict=True)]


@torch.compiler.disable  # A graph would hold for one batch's rows alone.
def _attend_by_row(
    attend: Callable[..., Any],
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    lengths: list[int] | None = None,
    **given: Any,
) -> Any:
    """The stock attention adds its mask to the scores, which would not hide the padding of a batch."""
    if not lengths:
        return attend(hidden_states, encoder_hidden_states, **given)
    rows = zip(hidden_states, encoder_hidden_states, lengths, strict=True)
    outputs = [attend(image[None], text[None, :length], **given) for image, text, length in rows]
    return torch.cat([image for image, _ in outputs]), pad_sequence([text[0] for _, text in outputs], batch_first=True)
