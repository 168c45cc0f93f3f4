"""Ideogram 4. Its samples are guided by a second, unconditional transformer, which stays as it is."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from zlaunch.data.images.decode import Size
from zlaunch.export.architecture import EVERY_LAYER, Architecture
from zlaunch.models.miniature import HEAD_WIDTH, WIDTH, Settings, sections, small_transformer
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import LanguageModelEncoder, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.family import Family, SamplerSettings
from zlaunch.tasks.diffusion.latents import patch_grid, positions
from zlaunch.tensors.upload import upload

TEXT_LAYERS = (*range(1, 35, 3), 36)
UNSHIFTED_RESOLUTION = 512
FINAL_GUIDANCE = 3.0  # in the last sixteenth of the steps
IMAGE_POSITION = 65536
IMAGE, TEXT = 2, 3  # the values of `indicator`


class Ideogram4(Family):
    name = "Ideogram 4"
    default_length = 2048
    samples_latents = False
    sampler_parts = ("unconditional_transformer",)
    comfyui = Architecture("ideogram-4", "ideogram4", unnamed=EVERY_LAYER, has_single_file=False)

    @classmethod
    def default_sampling(cls, base: PipelineFolder) -> SamplerSettings:
        return SamplerSettings(48, 7.0)

    @classmethod
    def sampling_arguments(cls, pipeline: Any, size: Size | None, steps: int, guidance: float) -> dict[str, Any]:
        if pipeline.text_encoder is None:  # The pipeline has no argument for embeddings, so they come as its prompt.
            pipeline.encode_prompt = _as_encoded
        final = steps // 16
        schedule = [guidance] * (steps - final) + [min(guidance, FINAL_GUIDANCE)] * final
        usual = super().sampling_arguments(pipeline, size, steps, guidance)
        return usual | {"guidance_scale": None, "guidance_schedule": schedule}

    def text_encoders(self) -> list[TextEncoder]:
        return [_Qwen3(self.base, self.length, _as_chat, TEXT_LAYERS)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        """The layers of each feature lie side by side."""
        rows = [row.unflatten(1, (len(TEXT_LAYERS), -1)) for row in batch.rows("text_encoder")]
        return {"prompt": [row.transpose(1, 2).flatten(1) for row in rows]}

    def normalize_latents(self, vae: Any, latents: Tensor) -> Tensor:
        deviation = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
        return _unpacked((_packed(latents) - vae.bn.running_mean.to(latents)) / deviation.to(latents), latents)

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        rows = given.text["prompt"]
        longest = max(map(len, rows))  # Nothing attends to the padding, of which the pipeline has far more.
        features, places, segments, indicator = _as_encoded(rows, *patch_grid(noisy), longest, noisy.device)
        tokens = model(
            hidden_states=pad(_packed(noisy), (0, 0, longest, 0)),
            timestep=(1 - timesteps / 1000).to(noisy),
            encoder_hidden_states=features,
            position_ids=places,
            segment_ids=segments,
            indicator=indicator,
        ).sample
        return -_unpacked(tokens[:, longest:], noisy)  # Its time runs from the noise to the image.

    def pipeline_options(self) -> dict[str, Any]:
        return {"max_sequence_length": self.length}

    def small_denoiser(self, real: Settings) -> Settings:
        widths = {"intermediate_size": 2 * WIDTH, "adaln_dim": WIDTH, "llm_features_dim": len(TEXT_LAYERS) * WIDTH}
        return small_transformer(real, mrope_section=sections(HEAD_WIDTH // 2, real["mrope_section"]), **widths)

    def _stock_shift(self, tokens: int) -> float:
        return math.sqrt(tokens) * self.patch / UNSHIFTED_RESOLUTION


class _Qwen3(LanguageModelEncoder):
    reads_final_norm = False


def _as_chat(tokenizer: Any, caption: str) -> str:
    turn = {"role": "user", "content": [{"type": "text", "text": caption}]}
    return tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)


def _as_encoded(
    prompt: list[Tensor], grid_h: int, grid_w: int, max_sequence_length: int, device: torch.device
) -> tuple[Tensor, ...]:
    """What the pipeline's `encode_prompt` gives for these features: rows of padding, then text, then the image."""
    image = positions(1, grid_h, grid_w) + IMAGE_POSITION

    def inputs(features: Tensor) -> tuple[Tensor, ...]:
        padding = max_sequence_length - len(features)
        places = torch.cat([torch.arange(len(features))[:, None].expand(-1, 3), image])
        indicator = torch.tensor([0] * padding + [TEXT] * len(features) + [IMAGE] * len(image))
        segments = torch.where(indicator > 0, 1, -1)
        return pad(features, (0, 0, padding, len(image))), pad(places, (0, 0, padding, 0)), segments, indicator

    return tuple(upload(torch.stack(rows), device) for rows in zip(*map(inputs, prompt), strict=True))


def _packed(latents: Tensor) -> Tensor:
    """A token for each 2 x 2 patch. Unlike FLUX's, it has the channels running fastest."""
    return latents.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def _unpacked(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.reshape(len(like), *patch_grid(like), 2, 2, -1).permute(0, 5, 1, 3, 2, 4).reshape(like.shape)
