"""LoKr on layers that may be partitioned or quantized. Its update is the Kronecker product of `w1` and `w2`."""

from collections.abc import Collection
from typing import Any

import torch
from peft.tuners import lokr
from peft.tuners.lokr.layer import factorization
from torch.nn import functional

from zlaunch.adapters.methods import ADAPTER


class Linear(lokr.Linear):
    """peft's LoKr of a linear layer, with the same arithmetic in less time and memory.

    peft's own forms the product, which is as large as the weight, and reads the weight to learn its shape.
    """

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        result = self.base_layer(inputs)
        small = self.lokr_w1[ADAPTER] * self.scaling[ADAPTER]
        groups = inputs.to(small.dtype).unflatten(-1, (small.shape[1], -1))
        for factor in (self.lokr_w2,) if is_full(self) else (self.lokr_w2_b, self.lokr_w2_a):
            groups = functional.linear(groups, factor[ADAPTER])
        return result + torch.einsum("oi,...ik->...ok", small, groups).flatten(-2).to(result.dtype)


class Conv2d(lokr.Conv2d):
    """peft's LoKr of a convolution, without reading the weight."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        conv = self.base_layer
        result = conv(inputs)
        large = self.lokr_w2[ADAPTER].flatten(1) if is_full(self) else self.lokr_w2_a[ADAPTER] @ self.lokr_w2_b[ADAPTER]
        product = torch.kron(self.lokr_w1[ADAPTER] * self.scaling[ADAPTER], large)
        kernel = product.unflatten(1, (-1, *conv.kernel_size))
        geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        return result + functional.conv2d(inputs.to(kernel.dtype), kernel, None, *geometry).to(result.dtype)


def make_trainable(layer: Any) -> None:
    """Readies a layer that peft has just adapted. As in LyCORIS, and unlike in peft, alpha spares full matrices."""
    layer.__class__ = Linear if isinstance(layer, lokr.Linear) else Conv2d
    if is_full(layer):
        layer.alpha[ADAPTER] = layer.r[ADAPTER]
        layer.scaling[ADAPTER] = 1.0


def is_full(layer: Any) -> bool:
    """Whether this is a LoKr's layer whose `w2` is one matrix, and no product of two of a low rank."""
    return isinstance(layer, lokr.LoKrLayer) and ADAPTER in layer.lokr_w2


def factor_of(layers: Collection[Any], expected: int | None) -> int | None:
    """The `lora.factor` that gives these layers their `w1`. If there is none, it returns the `expected` one."""
    shapes = {
        (layer.out_features, layer.in_features, tuple(small.shape))
        for layer in layers
        for small in layer.lokr_w1.values()
    }

    def fits(factor: int | None) -> bool:
        return all(small == tuple(factorization(side, factor or -1)[0] for side in sides) for *sides, small in shapes)

    longest = max((max(small) for *_, small in shapes), default=None)
    return next(filter(fits, (expected, longest, None)), expected)
