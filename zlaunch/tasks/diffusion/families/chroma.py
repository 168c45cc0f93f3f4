"""Chroma, which is FLUX.1 schnell without CLIP, retrained for true guidance."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from zlaunch.data.images.decode import Crop
from zlaunch.tasks.diffusion.encoders import T5, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.families.flux import Flux
from zlaunch.tasks.diffusion.family import Family, PromptArguments, patch_grid, patchify, positions, unpatchify


class Chroma(Family):
    name = "Chroma"
    lora_targets = Flux.lora_targets
    default_length = 512

    def text_encoders(self) -> list[TextEncoder]:
        return [T5(self.base, "text_encoder", self.length, masked=True)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        """The mask takes in the first token of the padding. It has the states' type, as in the stock pipeline."""
        mask = pad(batch.stacked("text_encoder", "mask")[:, :-1], (1, 0), value=1)
        return {"prompt_embeds": batch.stacked("text_encoder"), "prompt_attention_mask": mask}

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, text: PromptArguments, crops: list[Crop]) -> Tensor:
        patches = patchify(noisy)
        mask = pad(text["prompt_attention_mask"], (0, patches.shape[1]), value=1)
        if model.gradient_checkpointing:
            model.enable_gradient_checkpointing(partial(_checkpoint, model.single_transformer_blocks, mask))
        tokens = model(
            hidden_states=patches,
            timestep=timesteps / 1000,
            encoder_hidden_states=text["prompt_embeds"],
            txt_ids=noisy.new_zeros(self.length, 3),
            img_ids=positions(1, *patch_grid(noisy)).to(noisy, non_blocking=True),
            attention_mask=mask,
        ).sample
        return unpatchify(tokens, noisy)


def _checkpoint(single_blocks: Any, mask: Tensor, block: torch.nn.Module, *args: Any) -> Any:
    """Under gradient checkpointing diffusers gives the single blocks no mask, which would train another model."""
    return checkpoint(block, *((*args[:3], mask) if block in single_blocks else args), use_reentrant=False)
