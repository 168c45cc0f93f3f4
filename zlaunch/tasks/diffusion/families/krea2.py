"""Krea 2, which has Qwen-Image's VAE and reads many layers of Qwen3-VL."""

from typing import Any

import torch
from torch import Tensor

from zlaunch.export.architecture import Architecture
from zlaunch.models.miniature import HEADS, WIDTH, Settings, small_transformer
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import EncoderOutputs, LanguageModelEncoder, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.families.qwen_image import QwenImage
from zlaunch.tasks.diffusion.family import SamplerSettings, checkpoint_too
from zlaunch.tasks.diffusion.latents import patch_grid, patchify, positions, unpatchify
from zlaunch.tensors.upload import upload

DISTILLED_MU = 1.15


class Krea2(QwenImage):
    name = "Krea 2"
    guidance_argument = "guidance_scale"
    comfyui = Architecture("krea-2", "krea2")

    @classmethod
    def distilled_sampling(cls, base: PipelineFolder) -> SamplerSettings | None:
        return SamplerSettings(8, 0.0) if base.flag("is_distilled", default=False) else None

    def text_encoders(self) -> list[TextEncoder]:
        return [_Qwen3(self.base, self.length)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return {
            "prompt_embeds": batch.stacked("text_encoder").unflatten(-1, (self.config.num_text_layers, -1)),
            "prompt_embeds_mask": batch.stacked("text_encoder", "mask").bool(),
        }

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        places = torch.cat([torch.zeros(given.text["prompt_embeds"].shape[1], 3), positions(1, *patch_grid(noisy))])
        tokens = model(
            hidden_states=patchify(noisy),
            encoder_hidden_states=given.text["prompt_embeds"],
            timestep=timesteps / 1000,
            position_ids=upload(places, noisy.device),
            encoder_attention_mask=given.text["prompt_embeds_mask"],
        ).sample
        return unpatchify(tokens, noisy)

    def adapt_denoiser(self, denoiser: Any) -> None:
        checkpoint_too(denoiser, [*denoiser.text_fusion.layerwise_blocks, *denoiser.text_fusion.refiner_blocks])

    def pipeline_options(self) -> dict[str, Any]:
        return {}

    def small_denoiser(self, real: Settings) -> Settings:
        text = {"text_hidden_dim": WIDTH, "text_num_attention_heads": HEADS, "text_num_key_value_heads": HEADS}
        inner = dict.fromkeys(["intermediate_size", "text_intermediate_size"], 2 * WIDTH)
        return small_transformer(real, num_key_value_heads=1, **text, **inner)

    def _mu(self, tokens: int) -> float:
        return DISTILLED_MU if self.distilled_sampling(self.base) else super()._mu(tokens)


class _Qwen3(LanguageModelEncoder):
    """The end of its prompt comes after the padding, which takes up no positions."""

    def __init__(self, base: PipelineFolder, length: int) -> None:
        stock = base.assemble({})
        super().__init__(
            base,
            length - stock.prompt_template_encode_num_suffix_tokens,
            lambda _, caption: stock.prompt_template_encode_prefix + caption,
            stock.text_encoder_select_layers,
            stock.prompt_template_encode_start_idx,
            keeps_padding=True,
        )
        self._suffix = stock.prompt_template_encode_suffix

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        start = self._tokens(captions, device)
        end = self._tokenizer([self._suffix] * len(captions), return_tensors="pt").to(device, non_blocking=True)
        tokens, mask = (torch.cat([start[name], end[name]], dim=1) for name in ("input_ids", "attention_mask"))
        places = (mask.cumsum(dim=1) - 1).clamp(min=0).expand(3, -1, -1)
        return self._with_masks(self._states(model, tokens, mask, position_ids=places), mask)
