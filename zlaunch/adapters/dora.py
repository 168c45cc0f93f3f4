"""DoRA on a model that is not loaded yet, and whose layers may come to be partitioned or quantized."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from peft.tuners.lora.dora import DoraLinearLayer
from peft.utils.other import transpose
from torch import nn

from zlaunch.adapters.methods import adapter_layers
from zlaunch.compat import patch
from zlaunch.models.component import Component, is_placeholder, make_placeholder, placeholder
from zlaunch.models.quantized import read_weight

_LEAST_NORM = 1e-6  # A smaller row is all zeros in fp16.


class Dora(DoraLinearLayer):
    """peft's DoRA of a linear layer, with the same arithmetic in less memory.

    peft's own multiplies an identity matrix through the LoRA, and makes several tensors of the weight's size.
    """

    def forward(
        self,
        inputs: torch.Tensor,
        *,
        lora_A: nn.Linear,
        lora_B: nn.Linear,
        scaling: float,
        base_layer: Any,
        base_result: torch.Tensor | None = None,
        **_: Any,
    ) -> torch.Tensor:
        """What DoRA adds to the base layer's output. With dropout, peft gives no `base_result`."""
        with torch.no_grad():  # As in the paper, the norm is a constant.
            weight = transpose(base_layer.weight, self.fan_in_fan_out)
            norms = _row_norms(weight, lora_A.weight.to(weight.dtype), lora_B.weight.float() * scaling)
            bias = None if base_layer.bias is None else base_layer.bias.clone()  # A call may release the gathered one.
        dtype = weight.dtype
        del weight  # It may be a dequantized copy.
        ratios = self.weight.float() / norms
        product = base_layer(inputs.to(dtype)) if base_result is None else base_result
        product = product if bias is None else product - bias
        update = lora_B(lora_A(inputs).to(lora_B.weight.dtype))
        return (ratios - 1).to(product.dtype) * product + (ratios * scaling).to(update.dtype) * update


@contextmanager
def magnitudes_as_placeholders() -> Iterator[None]:
    """Inside, peft adds a DoRA without taking the norms of placeholders, which costs minutes for a large model."""
    stock = DoraLinearLayer.update_layer

    def update_layer(dora: DoraLinearLayer, *, lora_B: torch.Tensor, **others: Any) -> None:
        if type(dora) is DoraLinearLayer:
            dora.weight = placeholder([len(lora_B)], lora_B.dtype, requires_grad=True)
        else:
            stock(dora, lora_B=lora_B, **others)

    patch(DoraLinearLayer, "update_layer", update_layer)
    try:
        yield
    finally:
        patch(DoraLinearLayer, "update_layer", stock)


def with_magnitudes(component: Component) -> Component:
    """Has each new magnitude start as the norm of its weights, so that the adapter starts by changing nothing.

    Call it again once layers are quantized, since that changes their norms.
    """
    origins = dict(component.origins)
    starts: dict[str, Callable[[], torch.Tensor]] = {}

    def start(parameter: nn.Parameter, dtype: torch.dtype, origin: str, read: Callable[[], torch.Tensor]) -> None:
        if parameter not in origins:  # peft has made it fp32, and a stored tensor would keep its type.
            make_placeholder(parameter, dtype)
        origins[parameter] = origin
        starts[origin] = read

    for name, layer in adapter_layers(component.module).items():
        for adapter, dora in layer.lora_magnitude_vector.items():
            if type(dora) is DoraLinearLayer:
                dora.__class__ = Dora
            if not is_placeholder(dora.weight):
                continue
            base = layer.get_base_layer()
            dtype = dora.weight.dtype if dora.weight in origins else base.weight.dtype
            norms = cache(partial(_initial_magnitudes, component, dora, base))
            start(dora.weight, dtype, f"{name} magnitudes", norms)
            if type(dora) is Dora and (is_placeholder(up := layer.lora_B[adapter].weight) or not up.any()):
                start(up, dtype, f"{name} B", partial(_initial_up, norms, up.shape))
    if not starts:
        return component
    return replace(component, origins=origins, read=lambda at: starts[at]() if at in starts else component.read(at))


def _initial_magnitudes(component: Component, dora: DoraLinearLayer, layer: nn.Module) -> torch.Tensor:
    """The norms of the weight as it will be rounded for training."""
    return dora.get_weight_norm(read_weight(component, layer).to(dora.weight.dtype).float(), 0, 0)


def _initial_up(norms: Callable[[], torch.Tensor], shape: torch.Size) -> torch.Tensor:
    """B is zero, but gives a direction to each pruned or padded row, where DoRA would divide 0 by 0, in peft too.

    Such a row's magnitude keeps it at zero.
    """
    return (norms() < _LEAST_NORM)[:, None].expand(shape).float()


def _row_norms(weight: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """The norms of the rows of weight + up @ down, in fp32, without forming that matrix."""
    crossed = 2 * (weight @ down.T).float() + up @ (down.float() @ down.float().T)
    return (torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square() + (crossed * up).sum(1)).sqrt()
