"""FLUX.1."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from zlaunch.export.architecture import Architecture
from zlaunch.models.miniature import T5_WIDTH, WIDTH, Settings, small_transformer
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import T5, Clip, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.family import BYPASS, JOINT_ATTENTION, Family, SamplerSettings
from zlaunch.tasks.diffusion.latents import predict_on_patches


class Flux(Family):
    name = "FLUX.1"
    lora_targets = (*JOINT_ATTENTION, "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2")
    default_length = 512
    can_bypass_guidance = True
    comfyui = Architecture("flux-1-dev", "flux1", ("lora_te1", "lora_te3"))

    @classmethod
    def distilled_sampling(cls, base: PipelineFolder) -> SamplerSettings | None:
        """The distilled model is schnell, which alone takes no guidance value."""
        return None if base.config(cls.denoiser).guidance_embeds else SamplerSettings(4, 0.0)

    def text_encoders(self) -> list[TextEncoder]:
        return [Clip(self.base, "text_encoder", layer=None, pooled=True), T5(self.base, "text_encoder_2", self.length)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return {
            "prompt_embeds": batch.stacked("text_encoder_2"),
            "pooled_prompt_embeds": batch.stacked("text_encoder", "pooled"),
        }

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        return self._denoise(model, noisy, timesteps, given.text)

    def _denoise(
        self, model: Any, noisy: Tensor, timesteps: Tensor, text: PromptArguments, references: Sequence[Tensor] = ()
    ) -> Tensor:
        with _silenced(model.time_text_embed.guidance_embedder) if self.guidance == BYPASS else nullcontext():
            return predict_on_patches(
                model,
                noisy,
                references,
                timestep=timesteps / 1000,
                guidance=self._guidance_for(noisy),
                encoder_hidden_states=text["prompt_embeds"],
                pooled_projections=text["pooled_prompt_embeds"],
                txt_ids=noisy.new_zeros(self.length, 3),
            )

    def adapt_denoiser(self, denoiser: Any) -> None:
        """Samples go through a bypassed embedder, so weight decay must not reach it."""
        if self.guidance == BYPASS and not self._spec.lora:
            denoiser.time_text_embed.guidance_embedder.requires_grad_(False)

    def small_denoiser(self, real: Settings) -> Settings:
        return small_transformer(real, joint_attention_dim=T5_WIDTH, pooled_projection_dim=WIDTH)


def _silenced(module: Any) -> AbstractContextManager[Any]:
    return module.register_forward_hook(lambda _module, _args, output: output * 0)
