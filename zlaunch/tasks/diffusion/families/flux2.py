"""FLUX.2 klein."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from zlaunch.data.images.decode import Crop
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.encoders import LanguageModelEncoder, TextEmbeddings, TextEncoder, as_chat
from zlaunch.tasks.diffusion.family import (
    ATTENTION,
    Family,
    PromptArguments,
    SamplerSettings,
    patch_grid,
    patchify,
    per_channel,
    positions,
    unpatchify,
)

TEXT_LAYERS = (9, 18, 27)  # These are the pipeline's. diffusers' training script has others.


class Flux2Klein(Family):
    name = "FLUX.2 klein"
    lora_targets = (*ATTENTION, "to_qkv_mlp_proj", "attn.to_out")
    default_length = 512
    samples_latents = False

    @classmethod
    def distilled_sampling(cls, base: PipelineFolder) -> SamplerSettings | None:
        return SamplerSettings(4, 1.0) if base.flag("is_distilled", default=False) else None

    def text_encoders(self) -> list[TextEncoder]:
        template = partial(as_chat, thinking=False)
        return [LanguageModelEncoder(self.base, self.length, template, TEXT_LAYERS, keeps_padding=True)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return {"prompt_embeds": batch.stacked("text_encoder")}

    def normalize_latents(self, vae: Any, latents: Tensor) -> Tensor:
        mean = per_channel(vae.bn.running_mean, latents)
        variance = per_channel(vae.bn.running_var, latents)
        return pixel_shuffle((pixel_unshuffle(latents, 2) - mean) / (variance + vae.config.batch_norm_eps).sqrt(), 2)

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, text: PromptArguments, crops: list[Crop]) -> Tensor:
        tokens = model(
            hidden_states=patchify(noisy),
            timestep=timesteps / 1000,
            guidance=None,
            encoder_hidden_states=text["prompt_embeds"],
            txt_ids=positions(1, 1, 1, self.length).to(noisy.device, non_blocking=True).expand(len(noisy), -1, -1),
            img_ids=positions(1, *patch_grid(noisy), 1).to(noisy.device, non_blocking=True).expand(len(noisy), -1, -1),
        ).sample
        return unpatchify(tokens, noisy)

    @property
    def embeds_guidance(self) -> bool:
        """The stock pipeline passes no guidance value, whatever the config says."""
        return False
