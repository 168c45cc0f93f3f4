"""Wan 2.1 and 2.2, from text to video. TI2V-5B may also be given the first frame."""

from typing import Any

import torch
from diffusers import WanImageToVideoPipeline
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor
from torch.nn.functional import pad

from zlaunch.compat.huggingface import wan_without_ftfy
from zlaunch.errors import UsageError
from zlaunch.export.architecture import EVERY_LAYER, Architecture
from zlaunch.models.miniature import T5_WIDTH, WIDTH, Settings, small_transformer
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.noise_levels import LOW_NOISE
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import Conditioning, Prompt, PromptArguments
from zlaunch.tasks.diffusion.encoders import T5, UNWRITTEN_TOKENS, EncoderOutputs, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.families.wan_vae import HasWanVae
from zlaunch.tasks.diffusion.family import ATTENTION
from zlaunch.tasks.diffusion.latents import per_example

TEXT_TOKENS = 512  # The denoiser takes no mask, so the number of zeros after a caption changes what it predicts.


class Umt5(T5):
    """UMT5 on a cleaned caption. It gives the caption's own tokens alone, since Wan has zeros for the padding."""

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        tokens = self._tokens(captions, torch.device("cpu"), padding="longest")
        ends = tokens.attention_mask.sum(dim=1).tolist()
        tokens = tokens.to(device, non_blocking=True)
        states = model(tokens.input_ids, tokens.attention_mask).last_hidden_state
        return [{"states": row[:end]} for row, end in zip(states, ends, strict=True)]

    def key(self, prompt: Prompt) -> str:
        """The cleaning depends on whether ftfy is installed, so the cache goes by its result."""
        return self._prompt(prompt.caption)

    def most_output_elements(self, caption: str) -> int:
        return min(self.length, len(caption.encode()) + UNWRITTEN_TOKENS) * self._config.hidden_size

    def _prompt(self, caption: str) -> str:
        return prompt_clean(caption)


class Wan(HasWanVae):
    name = "Wan"
    lora_targets = (*ATTENTION, "add_k_proj", "add_v_proj", "ffn.net.0.proj", "ffn.net.2")
    default_length = TEXT_TOKENS
    takes_patches = False
    stock_multiple = 16
    frame_stride = 4
    default_fps = 16.0
    samples_latents = False
    comfyui = Architecture(
        "wan", "wan", ("text_encoders.umt5xxl.transformer",), EVERY_LAYER, spiece_model="spiece.model"
    )

    def __init__(self, base: PipelineFolder, spec: Spec) -> None:
        if (spec.data.max_length or 0) > TEXT_TOKENS:
            raise UsageError(f"{self.name} reads at most {TEXT_TOKENS} tokens. Lower it.", "data.max_length")
        self.takes_first_frame = base.flag("expand_timesteps", False)
        if self.takes_first_frame:  # TI2V-5B
            self.default_fps = 24.0
            self.default_frames = (25, 49, 73, 97, 121)
        super().__init__(base, spec)

    def text_encoders(self) -> list[TextEncoder]:
        return [Umt5(self.base, "text_encoder", self.length)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        rows = [pad(row, (0, 0, 0, TEXT_TOKENS - len(row))) for row in batch.rows("text_encoder")]
        return {"prompt_embeds": torch.stack(rows)}

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        if self.takes_first_frame:  # Each token has its own timestep.
            timesteps = per_example(timesteps, noisy).expand_as(noisy[:, :1, :, ::2, ::2])
            timesteps = (timesteps if given.is_clean is None else timesteps * ~given.is_clean).flatten(1)
        return model(noisy, timesteps, given.text["prompt_embeds"]).sample

    def run_pipeline(self, pipeline: Any, arguments: dict[str, Any]) -> Any:
        if "image" in arguments and not isinstance(pipeline, WanImageToVideoPipeline):  # TI2V-5B
            pipeline = self.base.assemble(pipeline.components, WanImageToVideoPipeline)
        # The pipeline pads a text prompt to this length, which must be that of training whatever `data.max_length` is.
        with wan_without_ftfy():
            return pipeline(**arguments | {"max_sequence_length": TEXT_TOKENS})

    def small_denoiser(self, real: Settings) -> Settings:
        of_clip = {key: WIDTH for key in ("image_dim", "added_kv_proj_dim") if real[key]}
        return small_transformer(real, text_dim=T5_WIDTH, ffn_dim=2 * WIDTH, **of_clip)

    @property
    def denoisers(self) -> list[str]:
        return [self.denoiser, LOW_NOISE] if self.base.settings.get("boundary_ratio") else [self.denoiser]

    @property
    def sample_pictures(self) -> range:
        return range(2 if self.takes_first_frame else 1)

    @property
    def vae_scale(self) -> int:
        return self.vae_config.scale_factor_spatial

    @property
    def longest_side(self) -> float:
        return self.config.rope_max_seq_len * self.patch

    @property
    def most_frames(self) -> float:
        return (self.config.rope_max_seq_len - 1) * self.frame_stride + 1

    @property
    def default_resolution(self) -> int:
        """About the area of 832x480, or of 1280x704, which is TI2V-5B's only size."""
        return int(min(960 if self.takes_first_frame else 640, self.longest_side))
