"""A faster forward and backward pass for plain LoRA layers. It changes only the rounding."""

from functools import partial
from typing import Any, TypeGuard

import torch
from peft.tuners.lora import Linear
from torch import nn

from zlaunch.adapters.methods import ADAPTER, adapter_layers
from zlaunch.compat.kernels import has_hooks


def fuse_loras(model: nn.Module) -> None:
    """Replaces peft's forward in each linear layer that has one plain LoRA. Others, such as DoRA's, keep it."""
    for layer in adapter_layers(model).values():
        if _is_plain(layer):
            layer.forward = partial(_forward, layer)


def plain_lora(layer: Any) -> tuple[nn.Linear, nn.Linear, nn.Linear, float] | None:
    """The base, down and up layers and the scaling, if in eval mode this layer is nothing but their three products."""
    if not _is_plain(layer) or layer.disable_adapters or layer.merged_adapters:
        return None
    parts = layer.base_layer, layer.lora_A[ADAPTER], layer.lora_B[ADAPTER]
    is_plain = all(map(is_bare, parts)) and len({part.weight.dtype for part in parts}) == 1
    return (*parts, layer.scaling[ADAPTER]) if is_plain else None


def _is_plain(layer: Any) -> bool:
    has_one = type(layer) is Linear and list(layer.lora_A) == [ADAPTER]
    return has_one and not layer.lora_variant and not layer.lora_bias[ADAPTER]


def _forward(layer: Linear, inputs: torch.Tensor, *more: Any, **options: Any) -> torch.Tensor:
    if more or options or layer.disable_adapters or layer.merged_adapters:
        return Linear.forward(layer, inputs, *more, **options)
    base = layer.base_layer
    down = layer.lora_A[ADAPTER]
    up = layer.lora_B[ADAPTER]
    dropout = layer.lora_dropout[ADAPTER]
    scaling = layer.scaling[ADAPTER]
    drops = dropout.training and type(dropout) is not nn.Identity
    # ZeRO-3 gathers a weight outside the blocks in a hook, and a quantized layer has a forward of its own.
    if not (drops or torch.compiler.is_compiling()) and is_bare(base) and is_bare(down) and is_bare(up):
        weight, bias, down_weight = base.weight, base.bias, down.weight
        is_frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
        has_one_type = inputs.dtype == weight.dtype == down_weight.dtype
        if is_frozen and has_one_type and not torch.is_autocast_enabled(inputs.device.type):
            return _FusedLora.apply(inputs, weight, bias, down_weight, up.weight, scaling)
    result = base(inputs)
    inner = down(dropout(inputs.to(down.weight.dtype)))
    return (result + up(inner * scaling)).to(result.dtype)  # peft scales the far wider output.


def is_bare(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether calling this layer does nothing but its matrix product."""
    return type(layer) is nn.Linear and "forward" not in vars(layer) and not has_hooks(layer)


class _FusedLora(torch.autograd.Function):
    """A frozen linear layer and its LoRA, in three matrix products forward and five backward, and no other kernel.

    The LoRA's products accumulate into the base's, so the output and the input's gradient are each allocated once.
    """

    @staticmethod
    def forward(
        context: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        down: torch.Tensor,
        up: torch.Tensor,
        scaling: float,
    ) -> torch.Tensor:
        outputs, width = weight.shape
        rows = inputs.reshape(-1, width)
        result = inputs.new_empty((*inputs.shape[:-1], outputs))  # A view could not be changed in place later.
        flat = result.view(-1, outputs)
        if bias is None:
            torch.mm(rows, weight.t(), out=flat)
        else:
            torch.addmm(bias, rows, weight.t(), out=flat)
        inner = rows.mm(down.t())
        flat.addmm_(inner, up.t(), alpha=scaling)
        context.save_for_backward(rows, inner, weight, down, up)
        context.scaling = scaling
        context.shape = inputs.shape
        return result

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, inner, weight, down, up = context.saved_tensors
        for_inputs, _, _, for_down, for_up, _ = context.needs_input_grad
        upstream = upstream.reshape(-1, upstream.shape[-1])
        # With beta=0, `addmm` is a scaled product. Its first argument gives only the shape.
        inner_grad = torch.addmm(inner, upstream, up, beta=0, alpha=context.scaling)
        up_grad = torch.addmm(up, upstream.t(), inner, beta=0, alpha=context.scaling) if for_up else None
        down_grad = inner_grad.t().mm(rows) if for_down else None
        inputs_grad = upstream.mm(weight).addmm_(inner_grad, down).view(context.shape) if for_inputs else None
        return inputs_grad, None, None, down_grad, up_grad, None
