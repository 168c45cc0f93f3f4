"""HiDream-I1, whose feed-forward layers are mixtures of experts."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zlaunch.data.images.decode import Size
from zlaunch.errors import UsageError
from zlaunch.export.architecture import TWO_CLIPS, Architecture, decoder_prefix
from zlaunch.models.miniature import T5_WIDTH, WIDTH, Settings, small_transformer
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import T5, Clip, LanguageModelEncoder, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.family import Family

CLIPS = ("text_encoder", "text_encoder_2")
LLAMA = "text_encoder_4"
MOST_CLIP_TOKENS = 218
MINIATURE_LATENTS = 32  # on a side


class HiDream(Family):
    name = "HiDream"
    lora_targets = ("to_q", "to_k", "to_v", "attn1.to_out", "to_q_t", "to_k_t", "to_v_t", "to_out_t")
    default_length = 128
    takes_patches = False
    comfyui = Architecture("hidream-i1", "hidream", (*TWO_CLIPS, "lora_te3", decoder_prefix("llama")))

    @classmethod
    def may_be_distilled(cls, base: PipelineFolder) -> bool:
        """Dev and Fast differ from Full in their scheduler alone."""
        return base.parts["scheduler"][1] != "UniPCMultistepScheduler"

    @classmethod
    def sampling_arguments(cls, pipeline: Any, size: Size | None, steps: int, guidance: float) -> dict[str, Any]:
        """The pipeline scales every size to the area of its default one, and rounds down."""
        if size:
            pipeline.default_sample_size = math.sqrt(math.prod(size) + 1) / pipeline.vae_scale_factor
        return super().sampling_arguments(pipeline, size, steps, guidance)

    def text_encoders(self) -> list[TextEncoder]:
        if not (self.base.folder / LLAMA / "config.json").exists():
            raise UsageError(
                f"HiDream's repository does not hold its Llama. Add `{LLAMA}: meta-llama/Llama-3.1-8B-Instruct`.",
                "model.parts",
            )
        clip_length = min(self.length, MOST_CLIP_TOKENS)
        layers = tuple(range(1, self.base.config(LLAMA).num_hidden_layers + 1))
        return [
            *(Clip(self.base, name, layer=None, pooled=True, length=clip_length) for name in CLIPS),
            T5(self.base, "text_encoder_3", self.length, masked=True),
            _Llama(self.base, self.length, lambda _, caption: caption, layers, keeps_padding=True, name=LLAMA),
        ]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return {
            "prompt_embeds_t5": batch.stacked("text_encoder_3"),
            "prompt_embeds_llama3": torch.stack(batch.stacked(LLAMA).split(self.config.caption_channels[1], dim=-1)),
            "pooled_prompt_embeds": torch.cat([batch.stacked(name, "pooled") for name in CLIPS], dim=-1),
        }

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        return -model(
            hidden_states=noisy,
            timesteps=timesteps,
            encoder_hidden_states_t5=given.text["prompt_embeds_t5"],
            encoder_hidden_states_llama3=given.text["prompt_embeds_llama3"],
            pooled_embeds=given.text["pooled_prompt_embeds"],
        ).sample

    def adapt_denoiser(self, denoiser: Any) -> None:
        """In training mode it would return patches, and in eval mode it would cut the gradient off at the experts."""
        unpatchify = denoiser.unpatchify
        denoiser.unpatchify = lambda patches, sizes, _is_training: unpatchify(patches, sizes, False)
        for module in denoiser.modules():
            if hasattr(module, "moe_infer"):
                module.moe_infer = partial(_mixture, module.experts)

    def small_denoiser(self, real: Settings) -> Settings:
        """An image that is not square is padded to `max_resolution`, so that shrinks too."""
        small = small_transformer(real, caption_channels=[T5_WIDTH, WIDTH], text_emb_dim=2 * WIDTH)
        small["max_resolution"] = [min(side, MINIATURE_LATENTS) for side in real["max_resolution"]]
        return small | {"llama_layers": real["llama_layers"][: small["num_layers"] + small["num_single_layers"]]}

    @property
    def largest_resolution(self) -> float:
        """Every image that is not square is padded to the tokens of `max_resolution`."""
        return math.isqrt(math.prod(self.config.max_resolution)) * self.vae_scale


class _Llama(LanguageModelEncoder):
    def _tokens(self, captions: list[str], device: torch.device, **padding: Any) -> Any:
        self._tokenizer.pad_token = self._tokenizer.eos_token
        return super()._tokens(captions, device)


def _mixture(experts: Any, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Each expert runs, even on no tokens, so that all ranks make the same calls."""
    inputs = tokens.repeat_interleave(len(chosen) // len(tokens), dim=0)
    outputs = torch.empty_like(inputs)
    for number, expert in enumerate(experts):
        outputs[chosen == number] = expert(inputs[chosen == number])
    return (outputs * weights).unflatten(0, (len(tokens), -1)).sum(dim=1)
