"""What an example shows its models: views of its pictures, its prompt, and from those the denoiser's conditioning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn.functional import avg_pool2d

from zlaunch.cache import digest_of
from zlaunch.data.images.catalog import ImageRecord
from zlaunch.data.images.decode import Crop, Size

PromptArguments = dict[str, Any]  # the stock pipeline's arguments that stand in for its prompt


@dataclass(frozen=True)
class View:
    """An image or a clip as a model sees it. A subclass that changes `pixels` must change `key` too."""

    image: ImageRecord
    size: Size
    is_flipped: bool = False
    frames: int = 0  # 0 where the model has no axis of time. For one that has, a still is 1 frame.
    fps: float = 0
    seed: int = field(default=0, kw_only=True)  # for a control that is drawn at random

    @property
    def is_random(self) -> bool:
        """Whether its pixels depend on `seed`, and so differ at each step. No cache holds such a view."""
        return False

    @property
    def crop(self) -> Crop:
        return Crop(self.image.size, self.size)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `pixels`, without the channels."""
        width, height = self.size
        return (self.frames, height, width) if self.frames else (height, width)

    @property
    def key(self) -> tuple[Any, ...]:
        """All that `pixels` depends on, for the cache."""
        # A generated class image's path already says all that it was made from.
        content = self.image.digest or digest_of(self.image.path)
        whitened = f"{content} unwhitened" if self.image.has_alpha_mask else content
        return whitened, self.size, self.is_flipped, self.frames, self.fps

    def picture(self) -> Image.Image:
        """The image, or a clip's first frame."""
        picture = self.image.open(self.crop.of)
        return ImageOps.mirror(picture) if self.is_flipped else picture

    def pictures(self) -> Iterator[Image.Image]:
        """Each of its frames. A still is repeated."""
        if self.frames > 1 and self.image.is_clip:
            frames = self.image.open_frames(self.frames, self.fps, self.crop.of)
            return map(ImageOps.mirror, frames) if self.is_flipped else frames
        return iter([self.picture()] * max(1, self.frames))

    def pixels(self) -> torch.Tensor:
        """The values from -1 to 1, with the channels first."""
        values = torch.empty(max(1, self.frames), *self.shape[-2:], 3)
        for frame, picture in zip(values, self.pictures(), strict=True):  # A clip is too large to copy.
            frame.copy_(torch.from_numpy(np.array(picture)) / 127.5 - 1)
        return values.permute(3, 0, 1, 2) if self.frames else values[0].permute(2, 0, 1)

    def loss_mask(self, vae_scale: int, least: float) -> torch.Tensor | None:
        """The weight of each latent pixel: the mean of the mask over it, from `least` to 1."""
        if not self.image.mask:
            return None
        values = avg_pool2d(torch.from_numpy(np.array(self.image.open_mask(self.crop.of)))[None] / 255, vae_scale)
        values = (values.flip(2) if self.is_flipped else values).clamp(min=least)
        return values[:, None] if self.frames else values


@dataclass(frozen=True, kw_only=True)
class AlignedView(View):
    """A control that lies over its image, cropped and flipped as that is."""

    original: Size  # the size of that image

    @classmethod
    def of(cls, view: View) -> list[Self]:
        """One for each control of the view's image."""
        return [cls(control, view.size, view.is_flipped, original=view.image.size) for control in view.image.controls]

    @property
    def crop(self) -> Crop:
        return Crop(self.original, self.size)

    @property
    def key(self) -> tuple[Any, ...]:
        return *super().key, self.original

    def picture(self) -> Image.Image:
        picture = self.image.open(self.crop.over)
        return ImageOps.mirror(picture) if self.is_flipped else picture


class ControlRule(NamedTuple):
    """How many pictures of `data.control` a family takes for each example."""

    fewest: int = 0
    most: int = 0
    aligned: bool = False  # True where they lie over the image, and must have its shape
    are_masks: bool = False  # True where they mark what to repaint. A sample's prompt then needs a `mask`.


class Controls(NamedTuple):
    """The pictures that condition an example, by the way in which each reaches the denoiser."""

    encoded: Sequence[View] = ()  # through the VAE
    raw: Sequence[View] = ()  # as pixels
    seen: Sequence[View] = ()  # through an encoder that `sees_pictures`


class Prompt(NamedTuple):
    """What the encoders are given."""

    caption: str  # empty if it was dropped
    pictures: Sequence[View] = ()


class Conditioning(NamedTuple):
    """What the denoiser is given for a micro-batch, beside the noisy latents and their timesteps."""

    text: PromptArguments
    crops: list[Crop]
    latents: Sequence[torch.Tensor] = ()  # a batch for each of `Controls.encoded`, normalized
    pixels: Sequence[torch.Tensor] = ()  # a batch for each of `Controls.raw`
    is_clean: torch.Tensor | None = None  # the latent frames that are given without noise: (batch, 1, frame, 1, 1)
