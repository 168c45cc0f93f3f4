"""FLUX.2 dev, and klein, which has another text encoder and takes no guidance value."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

from zlaunch.export.architecture import Architecture
from zlaunch.models.miniature import WIDTH, Settings, small_transformer
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.conditioning import Conditioning, ControlRule, PromptArguments
from zlaunch.tasks.diffusion.encoders import LanguageModelEncoder, TextEmbeddings, TextEncoder, as_chat
from zlaunch.tasks.diffusion.family import ATTENTION, SamplerSettings
from zlaunch.tasks.diffusion.latents import patch_positions, patchify_all, per_channel, positions, unpatchify
from zlaunch.tasks.diffusion.references import MOST_REFERENCES, TakesReferences
from zlaunch.tensors.upload import upload

TEXT_LAYERS = (10, 20, 30)
KLEIN_TEXT_LAYERS = (9, 18, 27)  # These are the pipeline's. diffusers' training script has others.
REFERENCE_SPACING = 10  # on the axis of time, between the image and each further reference


class Flux2(TakesReferences):
    name = "FLUX.2 dev"
    lora_targets = (*ATTENTION, "to_qkv_mlp_proj", "attn.to_out")
    default_length = 512
    samples_latents = False
    control_rule = ControlRule(0, MOST_REFERENCES)
    comfyui = Architecture("flux-2", "flux2", unnamed=r"time_guidance_embed|\w+_stream_modulation")

    def text_encoders(self) -> list[TextEncoder]:
        return [_Mistral(self.base, self.length, _with_system_message, TEXT_LAYERS, keeps_padding=True)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return {"prompt_embeds": batch.stacked("text_encoder")}

    def normalize_latents(self, vae: Any, latents: Tensor) -> Tensor:
        return batch_normalized(vae, latents, vae.config.batch_norm_eps)

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        latents = [noisy, *given.latents]
        places = pad(patch_positions(latents, REFERENCE_SPACING), (0, 1))  # The fourth axis is the text's.
        tokens = model(
            hidden_states=patchify_all(latents),
            timestep=timesteps / 1000,
            guidance=self._guidance_for(noisy),
            encoder_hidden_states=given.text["prompt_embeds"],
            txt_ids=positions(1, 1, 1, self.length).to(noisy.device, non_blocking=True).expand(len(noisy), -1, -1),
            img_ids=upload(places, noisy.device).expand(len(noisy), -1, -1),
        ).sample
        return unpatchify(tokens, noisy)

    def small_denoiser(self, real: Settings) -> Settings:
        return small_transformer(real, joint_attention_dim=len(TEXT_LAYERS) * WIDTH)


class Flux2Klein(Flux2):
    name = "FLUX.2 klein"
    comfyui = Flux2.comfyui._replace(modelspec="flux-2-klein")

    @classmethod
    def distilled_sampling(cls, base: PipelineFolder) -> SamplerSettings | None:
        return SamplerSettings(4, 1.0) if base.flag("is_distilled", default=False) else None

    def text_encoders(self) -> list[TextEncoder]:
        template = partial(as_chat, thinking=False)
        return [LanguageModelEncoder(self.base, self.length, template, KLEIN_TEXT_LAYERS, keeps_padding=True)]

    @property
    def embeds_guidance(self) -> bool:
        """The stock pipeline passes no guidance value, whatever the config says."""
        return False


def batch_normalized(vae: Any, latents: Tensor, epsilon: float) -> Tensor:
    """FLUX.2's VAE keeps the statistics of each place in a 2 x 2 patch."""
    mean = per_channel(vae.bn.running_mean, latents)
    variance = per_channel(vae.bn.running_var, latents)
    return pixel_shuffle((pixel_unshuffle(latents, 2) - mean) / (variance + epsilon).sqrt(), 2)


class _Mistral(LanguageModelEncoder):
    def _tokens(self, captions: list[str], device: torch.device, **padding: Any) -> Any:
        """The chat template has written the first token already."""
        return super()._tokens(captions, device, padding="max_length", add_special_tokens=False)


def _with_system_message(processor: Any, caption: str) -> str:
    from diffusers.pipelines.flux2.pipeline_flux2 import format_input  # It is slow, and no other family needs it.

    return processor.apply_chat_template(format_input([caption])[0], tokenize=False, add_generation_prompt=False)
