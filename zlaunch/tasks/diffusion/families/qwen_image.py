"""Qwen-Image."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zlaunch.export.architecture import Architecture, decoder_prefix
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import LanguageModelEncoder, TextEmbeddings, TextEncoder
from zlaunch.tasks.diffusion.families.wan_vae import HasWanVae
from zlaunch.tasks.diffusion.latents import patch_grid, patchify_all, unpatchify


class QwenImage(HasWanVae):
    name = "Qwen-Image"
    default_length = 512
    guidance_argument = "true_cfg_scale"
    comfyui = Architecture("qwen-image", "qwen_image", (decoder_prefix("qwen25_7b"),))

    def text_encoders(self) -> list[TextEncoder]:
        stock = self.base.assemble({})
        skipped = stock.prompt_template_encode_start_idx
        in_prompt = stock.prompt_template_encode.format
        return [LanguageModelEncoder(self.base, self.length, lambda _, caption: in_prompt(caption), (-1,), skipped)]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        rows = batch.rows("text_encoder")
        is_even = len({len(row) for row in rows}) == 1  # Attention is faster with no mask.
        present = [torch.ones(len(row), dtype=torch.long, device=row.device) for row in rows]
        return {
            "prompt_embeds": pad_sequence(rows, batch_first=True),
            "prompt_embeds_mask": None if is_even else pad_sequence(present, batch_first=True),
        }

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        latents = [noisy, *given.latents]
        tokens = model(
            hidden_states=patchify_all(latents),
            timestep=timesteps / 1000,
            guidance=self._guidance_for(noisy),
            encoder_hidden_states=given.text["prompt_embeds"],
            encoder_hidden_states_mask=given.text["prompt_embeds_mask"],
            img_shapes=[[(1, *patch_grid(one)) for one in latents]] * len(noisy),
        ).sample
        return unpatchify(tokens, noisy)

    def pipeline_options(self) -> dict[str, Any]:
        return {"guidance_scale": self.guidance, "max_sequence_length": self.length}

    @property
    def vae_scale(self) -> int:
        return 2 ** len(self.vae_config.temperal_downsample)
