"""ERNIE-Image, which has FLUX.2's VAE."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle
from torch.nn.utils.rnn import pad_sequence

from zlaunch.data.images.decode import Size
from zlaunch.export.architecture import Architecture
from zlaunch.models.miniature import WIDTH, Settings, small_transformer
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import LanguageModelEncoder, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.families.flux2 import batch_normalized
from zlaunch.tasks.diffusion.family import Family

BATCH_NORM_EPSILON = 1e-5  # the pipeline's, which is not the VAE's


class ErnieImage(Family):
    name = "ERNIE-Image"
    default_length = 2048
    samples_latents = False
    comfyui = Architecture("ernie-image", "ernie_image")

    @classmethod
    def may_be_distilled(cls, base: PipelineFolder) -> bool:
        """ERNIE-Image-Turbo has the same architecture."""
        return True

    @classmethod
    def sampling_arguments(cls, pipeline: Any, size: Size | None, steps: int, guidance: float) -> dict[str, Any]:
        """Its prompt enhancer would rewrite the prompt."""
        return super().sampling_arguments(pipeline, size, steps, guidance) | {"use_pe": False}

    def text_encoders(self) -> list[TextEncoder]:
        return [LanguageModelEncoder(self.base, self.length, _never_empty, (-2,))]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return {"prompt_embeds": batch.rows("text_encoder")}

    def normalize_latents(self, vae: Any, latents: Tensor) -> Tensor:
        return batch_normalized(vae, latents, BATCH_NORM_EPSILON)

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        rows = given.text["prompt_embeds"]
        patches = model(
            hidden_states=pixel_unshuffle(noisy, 2),
            timestep=timesteps,
            text_bth=pad_sequence(rows, batch_first=True),
            text_lens=torch.tensor([len(row) for row in rows]).to(noisy.device, non_blocking=True),
        ).sample
        return pixel_shuffle(patches, 2)

    def small_denoiser(self, real: Settings) -> Settings:
        return small_transformer(real, hidden_size=WIDTH, ffn_hidden_size=2 * WIDTH, text_in_dim=WIDTH)


def _never_empty(tokenizer: Any, caption: str) -> str:
    return caption if caption or tokenizer("").input_ids else tokenizer.bos_token
