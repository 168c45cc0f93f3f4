"""The inpainting models of SD and SDXL, whose UNet is also given a mask and the latents of what that leaves."""

import random
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torch.nn.functional import interpolate

from zlaunch.data.images.decode import Size
from zlaunch.errors import UsageError
from zlaunch.export.architecture import Architecture
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import AlignedView, Conditioning, ControlRule, Controls, View
from zlaunch.tasks.diffusion.families.sd import StableDiffusion, StableDiffusionXL

WHOLE_SHARE = 0.25  # of the random masks, which hide all of the image
MOST_SHAPES = 3


class StableDiffusionInpaint(StableDiffusion):
    name = "SD 1.5/2 inpainting"
    control_rule = ControlRule(0, 1, aligned=True, are_masks=True)
    sample_pictures = range(1, 2)
    samples_controls = True

    @classmethod
    def architecture(cls, base: PipelineFolder) -> Architecture:
        plain = super().architecture(base)
        return plain._replace(modelspec=f"{plain.modelspec}-inpainting")

    def controls(self, view: View) -> Controls:
        return Controls(encoded=[MaskedView.of(view)], raw=[MaskView.of(view)])

    def input_arguments(self, view: View) -> dict[str, Any]:
        return {"image": view.picture(), "mask_image": MaskView.of(view).picture()}

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        mask = interpolate((given.pixels[0][:, :1] + 1) / 2, noisy.shape[2:])
        return super().predict(model, torch.cat([noisy, mask, given.latents[0]], dim=1), timesteps, given)

    @property
    def input_channels(self) -> int:
        return 2 * self.latent_channels + 1


class StableDiffusionXLInpaint(StableDiffusionInpaint, StableDiffusionXL):
    name = "SDXL inpainting"

    def __init__(self, base: PipelineFolder, spec: Spec) -> None:
        super().__init__(base, spec)
        if self.vae_config.latents_mean:
            raise UsageError(
                "its VAE has a latents_mean, which diffusers' inpainting applies to the result and not to the given "
                "picture. Give the model with SDXL's own VAE.",
                "model.path",
            )

    @classmethod
    def sampling_arguments(cls, pipeline: Any, size: Size | None, steps: int, guidance: float) -> dict[str, Any]:
        """The stock pipeline's default strength skips the first step, which would leave none of one."""
        return super().sampling_arguments(pipeline, size, steps, guidance) | ({} if steps > 1 else {"strength": 1.0})


@dataclass(frozen=True)
class MaskView(View):
    """White where the image is to be repainted: by its control, or else at random."""

    @classmethod
    def of(cls, view: View) -> Self:
        return cls(view.image, view.size, view.is_flipped, seed=view.seed)

    @property
    def is_random(self) -> bool:
        return not self.image.controls

    @property
    def key(self) -> tuple[Any, ...]:
        mask = self.seed if self.is_random else AlignedView.of(self)[0].key
        return *super().key, type(self).__name__, mask

    def mask(self) -> Image.Image:
        if self.is_random:
            return random_mask(self.size, self.seed)
        mask = self.image.controls[0].open_as_mask(self.crop.over).point(lambda shade: 255 * (shade > 127))
        return ImageOps.mirror(mask) if self.is_flipped else mask

    def picture(self) -> Image.Image:
        return self.mask().convert("RGB")


class MaskedView(MaskView):
    """The image, with the middle grey where it is to be repainted."""

    def picture(self) -> Image.Image:
        picture = View.picture(self)
        picture.paste((128, 128, 128), mask=self.mask())
        return picture

    def pixels(self) -> Tensor:
        """The stock pipeline's grey is 0, which lies between two shades of a picture."""
        return View(self.image, self.size, self.is_flipped).pixels() * torch.from_numpy(np.array(self.mask()) == 0)


def random_mask(size: Size, seed: int) -> Image.Image:
    """All of the image, or a few boxes, ellipses and brush strokes."""
    uniform = random.Random(seed).random  # Python promises that `random` gives the same numbers in every version.
    if uniform() < WHOLE_SHARE:
        return Image.new("L", size, 255)
    mask = Image.new("L", size)
    draw = ImageDraw.Draw(mask)
    width, height = size

    def box() -> tuple[float, float, float, float]:
        wide, high = (side * (0.2 + 0.5 * uniform()) for side in size)
        left, top = (width - wide) * uniform(), (height - high) * uniform()
        return left, top, left + wide, top + high

    for _ in range(1 + int(uniform() * MOST_SHAPES)):
        kind = int(uniform() * 3)
        if kind < 2:
            (draw.rectangle, draw.ellipse)[kind](box(), fill=255)
        else:
            corners = [(width * uniform(), height * uniform()) for _ in range(3 + int(uniform() * 3))]
            draw.line(corners, fill=255, width=1 + int(min(size) * (0.05 + 0.15 * uniform())), joint="curve")
    return mask
