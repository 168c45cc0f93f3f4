"""FLUX.1 Kontext."""

import math
from typing import Any

from torch import Tensor

from zlaunch.compat.huggingface import KONTEXT_KEEPS_SIZE
from zlaunch.tasks.diffusion.conditioning import Conditioning, ControlRule, View
from zlaunch.tasks.diffusion.families.flux import Flux
from zlaunch.tasks.diffusion.references import TakesReferences

FOR_KONTEXT = (
    "For an edit, give black-forest-labs/FLUX.1-Kontext-dev as model.path, or as a single file's model.config."
)


class FluxKontext(TakesReferences, Flux):
    name = "FLUX.1 Kontext"
    control_rule = ControlRule(0, 1)

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        return self._denoise(model, noisy, timesteps, given.text, given.latents)

    def input_arguments(self, view: View) -> dict[str, Any]:
        """The stock pipeline would scale the sample, too, to a megapixel."""
        return super().input_arguments(view) | KONTEXT_KEEPS_SIZE | {"max_area": math.prod(view.size)}
