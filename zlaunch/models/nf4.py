"""QLoRA's frozen nf4 layers. Quantized weights and their scales are both parameters, so ZeRO-3 partitions both.

bitsandbytes does the arithmetic. Its own layer would keep all the scales on every rank, and quantize a whole model.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit, quantize_4bit
from torch import nn

from zlaunch.models.component import Component, placeholder

BLOCK = 64  # weights for each scale
_SCALES = " scales"


class Nf4Linear(nn.Module):
    """A frozen linear layer whose weight is quantized to nf4, with two values in each byte."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.out_features, self.in_features = self.shape = linear.weight.shape
        self.weight = placeholder([math.ceil(self.shape.numel() / 2)], torch.uint8)
        self.scales = placeholder([math.ceil(self.shape.numel() / BLOCK)], torch.float32)
        self.bias = linear.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        product = _Product.apply(inputs, self)
        return product if self.bias is None else product + self.bias

    def dequantized(self, dtype: torch.dtype) -> torch.Tensor:
        state = QuantState(self.scales.data, self.shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
        return dequantize_4bit(self.weight.data[:, None], state)


class _Product(torch.autograd.Function):
    """Dequantizes again for the backward pass. Autograd would keep every layer's dequantized weights until then."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, layer: Nf4Linear) -> torch.Tensor:
        context.layer = layer
        return inputs @ layer.dequantized(inputs.dtype).T

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ context.layer.dequantized(gradient.dtype), None


def quantize(component: Component, may_quantize: Callable[[torch.Tensor], bool], device: str) -> Component:
    """Swaps the frozen linear layers of its blocks for nf4 ones. Each is quantized on `device` as it is loaded."""
    origins = dict(component.origins)
    quantized = set()
    count = 0
    for parent in [module for block in component.blocks() for module in block.modules()]:
        for name, linear in list(parent.named_children()):
            if type(linear) is nn.Linear and not linear.weight.requires_grad and may_quantize(linear.weight):
                layer = Nf4Linear(linear)
                setattr(parent, name, layer)
                origin = component.origins[linear.weight]
                quantized.add(origin)
                origins |= {layer.weight: origin, layer.scales: origin + _SCALES}
                count += layer.shape.numel()

    @lru_cache(1)
    def weight_and_scales(origin: str) -> tuple[torch.Tensor, torch.Tensor]:
        weight, state = quantize_4bit(component.read(origin).to(device), blocksize=BLOCK, quant_type="nf4")
        return weight.flatten(), state.absmax

    def read(origin: str) -> torch.Tensor:
        stored = origin.removesuffix(_SCALES)
        if stored not in quantized:
            return component.read(origin)
        weight, scales = weight_and_scales(stored)
        return weight if origin == stored else scales

    return replace(component, origins=origins, read=read, quantized={"nf4": count})
