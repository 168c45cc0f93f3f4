"""PixArt-Sigma, a transformer that predicts the noise."""

from typing import Any

from torch import Tensor

from zlaunch.data.images.decode import Size
from zlaunch.export.architecture import Architecture
from zlaunch.models.miniature import T5_WIDTH, WIDTH, Settings, small_transformer
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import T5, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.objectives import Ddpm, Objective


class PixArtSigma(Family):
    name = "PixArt-Sigma"
    default_length = 300
    takes_patches = False
    stock_multiple = 8
    shifts_latents = False
    takes_lora = False
    comfyui = Architecture("pixart-sigma", "pixart_sigma", ("lora_te1",))

    @classmethod
    def sampling_arguments(cls, pipeline: Any, size: Size | None, steps: int, guidance: float) -> dict[str, Any]:
        """Binning would draw at the native resolution, and cleaning a prompt depends on which packages are there."""
        own = {"use_resolution_binning": not size, "clean_caption": False}
        return super().sampling_arguments(pipeline, size, steps, guidance) | own

    def text_encoders(self) -> list[TextEncoder]:
        return [_LowerCaseT5(self.base, "text_encoder", self.length, masked=True)]

    def make_objective(self, scheduler: Any, spec: Spec) -> Objective:
        return Ddpm(scheduler, spec.train)

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return batch.with_mask("text_encoder")

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        return model(
            noisy,
            encoder_hidden_states=given.text["prompt_embeds"],
            encoder_attention_mask=given.text["prompt_attention_mask"],
            timestep=timesteps,
            added_cond_kwargs={"resolution": None, "aspect_ratio": None},
        ).sample[:, : self.latent_channels]  # Further channels are a learnt variance, which the pipeline drops.

    def small_denoiser(self, real: Settings) -> Settings:
        return small_transformer(real, cross_attention_dim=WIDTH, caption_channels=T5_WIDTH)

    @property
    def default_resolution(self) -> int:
        return self.config.sample_size * self.vae_scale


class _LowerCaseT5(T5):
    def _prompt(self, caption: str) -> str:
        return caption.lower().strip()
