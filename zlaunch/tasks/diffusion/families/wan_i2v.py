"""Wan 2.1 and 2.2, from a picture to video. A clip trains with its own first frame as that picture."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from zlaunch.compat import patched
from zlaunch.errors import UsageError
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import Conditioning, Controls, Prompt, PromptArguments, View
from zlaunch.tasks.diffusion.encoders import EncoderOutputs, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.families.wan import Wan
from zlaunch.tensors.upload import upload

IMAGE_ENCODER = "image_encoder"


class PaddedFirstFrame(View):
    """A clip whose frames are all gray, but for the first."""

    @property
    def key(self) -> tuple[Any, ...]:
        return *super().key, "first frame"

    def pixels(self) -> Tensor:
        values = torch.zeros(3, *self.shape)
        values[:, :1] = View(self.image, self.size, self.is_flipped, frames=1).pixels()
        return values


class ClipVision(TextEncoder):
    """CLIP's vision tower, which gives the hidden states of its last layer but one. It reads no caption."""

    lora_targets = ()
    length = 0
    sees_pictures = True

    def __init__(self, base: PipelineFolder) -> None:
        self.name = IMAGE_ENCODER
        self.tokenizer_name = "image_processor"
        self._processor = base.load(self.tokenizer_name)
        self._config = base.config(self.name)

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        raise NotImplementedError("It needs the prompts' pictures.")

    def encode_prompts(self, model: Any, prompts: list[Prompt], device: torch.device) -> list[EncoderOutputs]:
        pictures = [prompt.pictures[0].picture() for prompt in prompts]
        pixels = upload(self._processor(images=pictures, return_tensors="pt").pixel_values, device)
        return [{"states": row} for row in model(pixels, output_hidden_states=True).hidden_states[-2]]

    def key(self, prompt: Prompt) -> Any:
        return prompt.pictures[0].key

    def most_output_elements(self, caption: str) -> int:
        return ((self._config.image_size // self._config.patch_size) ** 2 + 1) * self._config.hidden_size


class WanImageToVideo(Wan):
    """The denoiser has further channels for the picture. Wan 2.1's also sees it through CLIP.

    TI2V-5B has neither, and trains as `Wan` does, also where its index names this pipeline.
    """

    name = "Wan image-to-video"
    sample_pictures = range(1, 2)
    default_first_frame = 1.0
    comfyui = Wan.comfyui._replace(modelspec="wan-i2v")

    def __init__(self, base: PipelineFolder, spec: Spec) -> None:
        if base.config(self.denoiser).pos_embed_seq_len:
            raise UsageError(
                "it is Wan's FLF2V, which takes a last frame too, and can't be trained. Give an I2V model.",
                "model.path",
            )
        super().__init__(base, spec)

    def text_encoders(self) -> list[TextEncoder]:
        return super().text_encoders() + ([ClipVision(self.base)] if self.config.image_dim else [])

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        seen = {"image_embeds": batch.stacked(IMAGE_ENCODER)} if self.config.image_dim else {}
        return super().prompt_arguments(batch) | seen

    def controls(self, view: View) -> Controls:
        if self.takes_first_frame:
            return Controls()
        return Controls(
            encoded=[PaddedFirstFrame(view.image, view.size, view.is_flipped, view.frames)],
            seen=[replace(view, frames=0, fps=0)] if self.config.image_dim else [],
        )

    def check_view(self, view: View) -> None:
        if view.frames == 1 and not self.takes_first_frame:
            cause = f"{self.name} is given the first frame, so it would learn nothing from {view.image.file}"
            if view.image.is_clip:
                raise UsageError(f"{cause} at 1 frame. Remove that length.", "data.frames")
            raise UsageError(f"{cause}, a still. Remove all stills, or train a text-to-video model.", "data.path")

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        if self.takes_first_frame:
            return super().predict(model, noisy, timesteps, given)
        # The mask has a channel for each of the frames that make one latent frame.
        mask = noisy.new_zeros(len(noisy), self.frame_stride, *noisy.shape[2:])
        mask[:, :, 0].fill_(1)
        channels = torch.cat([noisy, mask, *given.latents], dim=1)
        return model(channels, timesteps, given.text["prompt_embeds"], given.text.get("image_embeds")).sample

    def run_pipeline(self, pipeline: Any, arguments: dict[str, Any]) -> Any:
        """The stock pipeline needs the picture, and refuses its embeddings beside it."""
        if "image_embeds" not in arguments:
            return super().run_pipeline(pipeline, arguments)
        with patched(pipeline, "encode_image", lambda *_: arguments["image_embeds"]):
            return super().run_pipeline(pipeline, arguments | {"image_embeds": None})

    @property
    def trainable_parts(self) -> list[str]:
        return [name for name in super().trainable_parts if name != IMAGE_ENCODER]

    @property
    def input_channels(self) -> int:
        return self.latent_channels if self.takes_first_frame else 2 * self.latent_channels + self.frame_stride
