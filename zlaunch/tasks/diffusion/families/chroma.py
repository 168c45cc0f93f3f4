"""Chroma, which is FLUX.1 schnell without CLIP, retrained for true guidance.

It was trained not to attend to padding. diffusers' pipeline makes a mask of floats, which attention adds to its scores,
so that short prompts draw badly (huggingface/diffusers#12116). Here that mask is boolean, in training and in samples.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from zlaunch.compat.huggingface import checkpoint_function, set_checkpoint_function
from zlaunch.data.images.decode import Size
from zlaunch.export.architecture import Architecture
from zlaunch.models.miniature import T5_WIDTH, WIDTH, Settings, small_transformer
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import T5, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.families.flux import Flux
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.latents import patch_grid, predict_on_patches


class Chroma(Family):
    name = "Chroma"
    lora_targets = Flux.lora_targets
    default_length = 512
    comfyui = Architecture("chroma", "chroma", ("lora_te1",), r"distilled_guidance_layer")

    @classmethod
    def sampling_arguments(cls, pipeline: Any, size: Size | None, steps: int, guidance: float) -> dict[str, Any]:
        pipeline.encode_prompt = partial(_with_boolean_masks, pipeline)
        return super().sampling_arguments(pipeline, size, steps, guidance)

    def text_encoders(self) -> list[TextEncoder]:
        return [T5(self.base, "text_encoder", self.length, masked=True)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        """The mask takes in the first token of the padding."""
        mask = pad(batch.stacked("text_encoder", "mask")[:, :-1], (1, 0), value=1).bool()
        return {"prompt_embeds": batch.stacked("text_encoder"), "prompt_attention_mask": mask}

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        mask = pad(given.text["prompt_attention_mask"], (0, math.prod(patch_grid(noisy))), value=1)
        with _checkpointing_with(mask, model):
            return predict_on_patches(
                model,
                noisy,
                timestep=timesteps / 1000,
                encoder_hidden_states=given.text["prompt_embeds"],
                txt_ids=noisy.new_zeros(self.length, 3),
                attention_mask=mask,
            )

    def adapt_denoiser(self, denoiser: Any) -> None:
        for block in (*denoiser.transformer_blocks, *denoiser.single_transformer_blocks):
            block.attn.register_forward_pre_hook(_masking_keys_alone, with_kwargs=True)

    def small_denoiser(self, real: Settings) -> Settings:
        return small_transformer(real, joint_attention_dim=T5_WIDTH, approximator_hidden_dim=WIDTH)


def _with_boolean_masks(pipeline: Any, *args: Any, **kwargs: Any) -> list[Any]:
    encoded = type(pipeline).encode_prompt(pipeline, *args, **kwargs)
    return [one.bool() if at in (2, 5) and one is not None else one for at, one in enumerate(encoded)]


def _masking_keys_alone(_attention: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The blocks mask the padding's queries too, and a query with no keys is NaN in some kernels."""
    return args, kwargs | {"attention_mask": kwargs["attention_mask"][:, :, :1]}


@contextmanager
def _checkpointing_with(mask: Tensor, model: Any) -> Iterator[None]:
    """Under gradient checkpointing diffusers gives the single blocks no mask, which would train another model."""
    stock = checkpoint_function(model)

    def checkpoint(block: torch.nn.Module, *args: Any) -> Any:
        return stock(block, *((*args[:3], mask) if block in model.single_transformer_blocks else args))

    set_checkpoint_function(model, checkpoint)
    try:
        yield
    finally:
        set_checkpoint_function(model, stock)
