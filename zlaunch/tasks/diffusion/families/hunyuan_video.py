"""HunyuanVideo, from text to video."""

from typing import Any

from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE
from torch import Tensor

from zlaunch.errors import UsageError
from zlaunch.export.architecture import EVERY_LAYER, Architecture, decoder_prefix
from zlaunch.models.miniature import WIDTH, Settings, small_transformer
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import Clip, LanguageModelEncoder, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.families.flux import Flux
from zlaunch.tasks.diffusion.family import Family

TEMPLATE: Any = DEFAULT_PROMPT_TEMPLATE  # It also says how many tokens come before the caption.


class HunyuanVideo(Family):
    name = "HunyuanVideo"
    lora_targets = Flux.lora_targets
    default_length = 256
    takes_patches = False
    stock_multiple = 16
    encodes_in_tiles = True
    frame_stride = 4
    default_fps = 24.0
    default_frames = (17, 33, 65, 97, 129)
    shifts_latents = False
    comfyui = Architecture(
        "hunyuan-video",
        "hunyuan_video",
        (decoder_prefix("llama"), "lora_te1"),
        EVERY_LAYER,
        renamed=r"(\w+_in|txt_in\.._embedder)\.(mlp|linear)",
    )

    def __init__(self, base: PipelineFolder, spec: Spec) -> None:
        if base.config(self.denoiser).image_condition_type:
            raise UsageError("it is HunyuanVideo's image-to-video model. Give the text-to-video one.", "model.path")
        super().__init__(base, spec)

    def text_encoders(self) -> list[TextEncoder]:
        llama = LanguageModelEncoder(
            self.base,
            self.length,
            lambda _, caption: TEMPLATE["template"].format(caption),
            layers=(-3,),
            skipped=TEMPLATE["crop_start"],
            keeps_padding=True,
        )
        return [llama, Clip(self.base, "text_encoder_2", layer=None, pooled=True, length=77)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return batch.with_mask("text_encoder") | {"pooled_prompt_embeds": batch.stacked("text_encoder_2", "pooled")}

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        guidance = self._guidance_for(noisy)
        return model(
            hidden_states=noisy,
            timestep=timesteps,
            encoder_hidden_states=given.text["prompt_embeds"],
            encoder_attention_mask=given.text["prompt_attention_mask"],
            pooled_projections=given.text["pooled_prompt_embeds"],
            guidance=None if guidance is None else guidance * 1000,  # FLUX.1's denoiser multiplies it itself.
        ).sample

    def small_denoiser(self, real: Settings) -> Settings:
        return small_transformer(real, text_embed_dim=WIDTH, pooled_projection_dim=WIDTH, num_refiner_layers=1)

    @property
    def vae_scale(self) -> int:
        return self.vae_config.spatial_compression_ratio

    @property
    def default_resolution(self) -> int:
        return 720  # about the area of 960x544, the smaller of its two sizes
