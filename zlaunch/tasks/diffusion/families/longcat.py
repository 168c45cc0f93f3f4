"""LongCat-Image."""

from typing import Any

import torch
from torch import Tensor

from zlaunch.data.images.decode import Size
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import EncoderOutputs, LanguageModelEncoder, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.family import JOINT_ATTENTION, Family
from zlaunch.tasks.diffusion.latents import patch_grid, patchify, positions, unpatchify
from zlaunch.tensors.upload import upload

LENGTH = 512  # of a caption, in tokens. The image's positions begin there.


class LongCatImage(Family):
    name = "LongCat-Image"
    lora_targets = JOINT_ATTENTION

    @classmethod
    def sampling_arguments(cls, pipeline: Any, size: Size | None, steps: int, guidance: float) -> dict[str, Any]:
        """It would rewrite the prompt, and asks for one even where it is given the embeddings."""
        if pipeline.text_encoder is None:
            encode = pipeline.encode_prompt
            pipeline.encode_prompt = lambda prompt, **embeddings: encode("", **embeddings)
        return super().sampling_arguments(pipeline, size, steps, guidance) | {"enable_prompt_rewrite": False}

    def text_encoders(self) -> list[TextEncoder]:
        return [_Qwen(self.base)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return {"prompt_embeds": batch.stacked("text_encoder")}

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        text_places = torch.arange(LENGTH)[:, None] * torch.tensor([0.0, 1, 1])
        image_places = positions(1, *patch_grid(noisy)) + torch.tensor([1.0, LENGTH, LENGTH])
        tokens = model(
            hidden_states=patchify(noisy),
            timestep=timesteps / 1000,
            encoder_hidden_states=given.text["prompt_embeds"],
            txt_ids=text_places.to(noisy.device, non_blocking=True),
            img_ids=upload(image_places, noisy.device),
        ).sample
        return unpatchify(tokens, noisy)


class _Qwen(LanguageModelEncoder):
    """It reads quoted text a character at a time. The end of its template comes too late to affect the caption."""

    def __init__(self, base: PipelineFolder) -> None:
        super().__init__(base, LENGTH, lambda _, caption: caption, (-1,), keeps_padding=True)
        self._prefix = self._ids(base.assemble({}).prompt_template_encode_prefix)

    def encode(self, model: Any, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        rows = {"input_ids": [self._spelt_out(caption)[:LENGTH] for caption in captions]}
        padded = self._tokenizer.pad(rows, padding="max_length", max_length=LENGTH, return_attention_mask=True)
        tokens = torch.tensor([self._prefix + row for row in padded.input_ids])
        mask = torch.tensor([[1] * len(self._prefix) + row for row in padded.attention_mask])
        states = self._states(model, tokens.to(device, non_blocking=True), mask.to(device, non_blocking=True))
        return [{"states": row[-LENGTH:]} for row in states]

    def truncates(self, caption: str) -> bool:
        return len(self._spelt_out(caption)) > LENGTH

    def _spelt_out(self, caption: str) -> list[int]:
        from diffusers.pipelines.longcat_image.pipeline_longcat_image import split_quotation  # It is slow to import.

        pieces = [piece for text, is_quoted in split_quotation(caption) for piece in (text if is_quoted else [text])]
        return [token for piece in pieces for token in self._ids(piece)]

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
