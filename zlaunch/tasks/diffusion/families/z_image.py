"""Z-Image."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from zlaunch.export.architecture import Architecture
from zlaunch.models.miniature import BLOCKS, HEADS, WIDTH, Settings, rope_axes
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.conditioning import Conditioning, PromptArguments
from zlaunch.tasks.diffusion.encoders import LanguageModelEncoder, TextEmbeddings, TextEncoder, as_chat
from zlaunch.tasks.diffusion.family import Family


class ZImage(Family):
    name = "Z-Image"
    default_length = 512
    takes_patches = False
    samples_latents = False
    comfyui = Architecture("z-image", "z_image")

    @classmethod
    def may_be_distilled(cls, base: PipelineFolder) -> bool:
        """Z-Image-Turbo has the same architecture."""
        return True

    def text_encoders(self) -> list[TextEncoder]:
        return [LanguageModelEncoder(self.base, self.length, partial(as_chat, thinking=True), (-2,))]

    def prompt_arguments(self, batch: TextEmbeddings) -> PromptArguments:
        return {"prompt_embeds": batch.rows("text_encoder")}

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        # Its time runs from the noise to the image, so it predicts the negative of the usual velocity.
        times = (1000 - timesteps) / 1000
        return -model(list(noisy.unsqueeze(2)), times, given.text["prompt_embeds"], return_dict=False)[0].squeeze(2)

    def adapt_denoiser(self, denoiser: Any) -> None:
        """Stacks the rows of its output. ZeRO-3 acts on each tensor, so ranks with unequal rows would lose step."""
        denoiser.register_forward_hook(lambda _model, _args, output: (torch.stack(output[0]),))

    def small_denoiser(self, real: Settings) -> Settings:
        widths = {"dim": WIDTH, "cap_feat_dim": WIDTH, "n_heads": HEADS, "n_kv_heads": HEADS}
        return widths | {"n_layers": BLOCKS, "n_refiner_layers": 1, "axes_dims": rope_axes(real["axes_dims"])}
