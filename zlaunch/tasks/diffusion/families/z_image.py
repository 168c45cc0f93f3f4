"""Z-Image."""

from functools import partial
from typing import Any

import torch

from zlaunch.data.images.decode import Crop
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.encoders import LanguageModel, TextEmbeddings, TextEncoder, as_chat
from zlaunch.tasks.diffusion.family import Family, Text


class ZImage(Family):
    name = "Z-Image"
    usual_length = 512
    samples_latents = False

    @classmethod
    def may_be_distilled(cls, base: PipelineFolder) -> bool:
        """Z-Image-Turbo has the same architecture."""
        return True

    def text_encoders(self) -> list[TextEncoder]:
        return [LanguageModel(self.base, self.length, partial(as_chat, thinking=True), (-2,))]

    def text(self, batch: TextEmbeddings) -> Text:
        return {"prompt_embeds": batch.rows("text_encoder")}

    def predict(
        self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, text: Text, crops: list[Crop]
    ) -> torch.Tensor:
        # Its time runs from the noise to the image, and so does its answer.
        rows, times = list(noisy.unsqueeze(2)), (1000 - timesteps) / 1000
        return -model(rows, times, text["prompt_embeds"], return_dict=False)[0].squeeze(2)

    def adjust(self, denoiser: Any) -> None:
        """It returns a tensor for each row. ZeRO-3 acts on each, so ranks with unequal rows would fall out of step."""
        denoiser.register_forward_hook(lambda _model, _args, output: (torch.stack(output[0]),))

    @property
    def denoiser_channels(self) -> int:
        return self.latent_channels
