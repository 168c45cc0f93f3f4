"""A rough, cautious estimate of the memory that training holds for each pixel."""

import math
import re
from typing import Any

from torch import nn

from zlaunch.tasks.diffusion.parts import Parts
from zlaunch.tasks.task import Activations
from zlaunch.weights.component import Component

MARGIN = 1.5  # for the norms and activation functions between the layers that are counted
VAE_BYTES = 2500  # four fp32 maps of 128 channels at full size, and some to spare


def activations(parts: Parts, components: dict[str, Component], cached: bool) -> Activations:
    family, pixels = parts.family, (parts.spec.data.resolution or 1) ** 2
    tokens_a_pixel = {name: one.length / pixels for name, one in family.encoders.items() if name in parts.trained}
    tokens_a_pixel[family.denoiser] = (
        1 / family.patch**2 + family.length / pixels
    )  # a joint transformer also takes the text
    kept = inputs = largest = 0.0
    for part, tokens in tokens_a_pixel.items():
        model, blocks = parts.models[part], set(components[part].blocks())
        for name, module in model.named_modules():
            scale = tokens * _share_of_the_tokens(name, model) * parts.dtype.itemsize * MARGIN
            kept += _features(module) * scale
            if module in blocks and (own := [count for layer in module.modules() if (count := _features(layer))]):
                inputs, largest = inputs + min(own) * scale, max(largest, sum(own) * scale)
    least = 0 if cached else VAE_BYTES
    return Activations(math.ceil(max(kept, least)), math.ceil(max(inputs + 2 * largest, least)))


def _features(layer: nn.Module) -> int:
    if isinstance(layer, nn.Linear):
        return layer.in_features + layer.out_features
    return layer.in_channels + layer.out_channels if isinstance(layer, nn.Conv2d) else 0


def _share_of_the_tokens(name: str, model: Any) -> float:
    """Each level of a UNet has a quarter of those of the level above."""
    if not (level := re.match(r"(down|mid|up)_blocks?(?:\.(\d+))?", name)):
        return 1
    deepest, number = len(model.down_blocks) - 1, int(level[2] or 0)
    return 0.25 ** {"down": number, "mid": deepest, "up": deepest - number}[level[1]]
