"""Keeps a model's frozen linear layers and fused experts quantized in memory, and dequantizes each as it runs.

Codes and scales are both parameters, so ZeRO-3 partitions both. bitsandbytes' own layer would keep all the scales on
every rank, and quantize a whole model.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import nn

from zlaunch.models.component import Component, placeholder
from zlaunch.models.schemes import Packed, Packing, Scheme


class QuantizedWeight(nn.Module):
    """A frozen matrix, or a stack of them, with placeholders for its codes and scales."""

    def __init__(self, like: torch.Tensor, scheme: Scheme) -> None:
        super().__init__()
        self.scheme = scheme
        self.shape = like.shape
        self.dtype = like.dtype
        codes, scales = scheme.layout(like.shape)
        self.codes = placeholder(*codes)
        self.scales = placeholder(*scales)

    def dequantized(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.scheme.dequantize(Packed(self.codes.data, self.scales.data), self.shape, dtype or self.dtype)


class QuantizedLinear(QuantizedWeight):
    def __init__(self, linear: nn.Linear, scheme: Scheme) -> None:
        super().__init__(linear.weight, scheme)
        self.out_features, self.in_features = self.shape
        self.bias = linear.bias

    @property
    def weight(self) -> torch.Tensor:
        """For code that reads it, as DoRA and T5 do. Like any parameter, it is empty while it is partitioned."""
        return self.dequantized() if self.codes.numel() else self.codes.new_empty(0, dtype=self.dtype)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        product = _Product.apply(inputs, self)
        return product if self.bias is None else product + self.bias


class _Product(torch.autograd.Function):
    """Dequantizes again for the backward pass. Autograd would keep every layer's dequantized weights until then."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, layer: QuantizedLinear) -> torch.Tensor:
        context.layer = layer
        return inputs @ layer.dequantized(inputs.dtype).T

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ context.layer.dequantized(gradient.dtype), None


def quantize(component: Component, packing_of: Callable[[torch.Tensor], Packing | None], device: str) -> Component:
    """Packs those frozen weights in its blocks that have a packing. New codes are made on `device`, on loading."""
    origins = dict(component.origins)
    readers: dict[str, Callable[[], Packed]] = {}  # by the weight's origin
    parts: dict[str, tuple[str, int]] = {}  # by the origin of codes or scales: the weight's, and a place in `Packed`
    counts = Counter[str]()
    elements = working = 0
    for weight, swap in [found for block in component.blocks() for found in _quantizable(block)]:
        if weight.requires_grad or weight not in component.origins or not (packing := packing_of(weight)):
            continue
        origin = component.origins[weight]
        quantized = swap(packing.scheme)
        readers[origin] = packing.read or partial(_quantized, component, origin, packing.scheme, device)
        for place, field in enumerate(Packed._fields):
            origins[getattr(quantized, field)] = f"{origin} {field}"
            parts[f"{origin} {field}"] = origin, place
        counts[packing.scheme.name] += weight.numel()
        elements += quantized.codes.numel() + quantized.scales.numel()
        working = max(working, 0 if packing.read else packing.scheme.quantizing_bytes(weight.shape))

    @lru_cache(1)
    def packed(origin: str) -> Packed:
        return readers[origin]()

    def read(origin: str) -> torch.Tensor:
        if origin not in parts:
            return component.read(origin)
        whole, place = parts[origin]
        value = packed(whole)[place]
        if place:  # The scales come last. A layer's experts are too large to stay on the device for nothing.
            packed.cache_clear()
        return value

    return replace(
        component,
        origins=origins,
        read=read,
        quantized=dict(counts.most_common()),
        packed_elements=elements,
        quantizing_bytes=working,
    )


def has_plain_experts(model: nn.Module) -> bool:
    return any(weight.ndim == 3 for weight, _ in _quantizable(model))


def read_weight(component: Component, layer: Any) -> torch.Tensor:
    """The weight with which a layer that is not loaded yet will compute, whether it is quantized or not."""
    if not isinstance(layer, QuantizedWeight):
        return component.read(component.origins[layer.weight])
    packed = Packed(*(component.read(component.origins[part]) for part in (layer.codes, layer.scales)))
    return layer.scheme.dequantize(packed, layer.shape, layer.dtype)


def _quantized(component: Component, origin: str, scheme: Scheme, device: str) -> Packed:
    return scheme.quantize(component.read(origin), device)


def _quantizable(parent: nn.Module) -> Iterator[tuple[torch.Tensor, Callable[[Scheme], QuantizedWeight]]]:
    """Each weight of a linear layer or of fused experts, with the function that swaps it for a quantized one."""
    for name, child in parent.named_children():
        if type(child) is nn.Linear:
            yield child.weight, partial(_swap_linear, parent, name, child)
            continue
        inner = child.get_base_layer() if isinstance(child, ParamWrapper) else child
        if re.search("experts", f"{name} {type(inner).__name__}", re.IGNORECASE):  # Convolutions are 3-D too.
            for attribute, weight in inner.named_parameters(recurse=False):
                if weight.ndim == 3:
                    yield weight, partial(_swap_experts, child, inner, attribute)
        yield from _quantizable(inner)


def _swap_linear(parent: nn.Module, name: str, linear: nn.Linear, scheme: Scheme) -> QuantizedWeight:
    layer = QuantizedLinear(linear, scheme)
    setattr(parent, name, layer)
    return layer


def _swap_experts(called: nn.Module, experts: nn.Module, name: str, scheme: Scheme) -> QuantizedWeight:
    """The weight becomes a buffer that has values only during a call of the experts, or of the LoRA around them.

    So the model's own code runs, and so does peft's, which adds its update to whatever it finds under that name.
    """
    quantized = QuantizedWeight(getattr(experts, name), scheme)
    delattr(experts, name)
    experts.register_buffer(name, None)
    experts.add_module(f"quantized_{name}", quantized)
    # Hooks would not do: a tiled layer's backward pass calls `forward` alone.
    vars(called)["forward"] = partial(_with_dequantized, experts, name, quantized, called.forward)
    return quantized


def _with_dequantized(
    experts: nn.Module, name: str, quantized: QuantizedWeight, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    setattr(experts, name, quantized.dequantized())
    try:
        return forward(*args, **kwargs)
    finally:
        setattr(experts, name, None)
