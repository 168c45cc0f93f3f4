"""RMS norms in fewer kernels, which keep their input as it is, with no fp32 copy. They change only the rounding."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm


def fuse_norms(model: nn.Module) -> None:
    """Replaces the forward of each norm whose code is Llama's, which most architectures have a copy of."""
    for layer in model.modules():
        if _code_of(type(layer)) == _code_of(LlamaRMSNorm) and "forward" not in vars(layer):
            layer.forward = partial(_forward, layer)


def _code_of(kind: type[nn.Module]) -> Any:
    code = getattr(kind.forward, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _forward(layer: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    weight = layer.weight
    if torch.compiler.is_compiling() or weight.dtype != hidden_states.dtype or weight.shape != hidden_states.shape[-1:]:
        return type(layer).forward(layer, hidden_states)
    if hidden_states.is_cpu:  # torch has a fused kernel only for GPUs.
        return _RmsNorm.apply(hidden_states, weight, layer.variance_epsilon)
    return nn.functional.rms_norm(hidden_states, weight.shape, weight, layer.variance_epsilon)


class _RmsNorm(torch.autograd.Function):
    """It computes in fp32 and rounds where Llama's does, but works in place."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        wide = hidden.to(torch.float32, copy=True)
        squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
        scale = squares.div_(len(weight)).add_(epsilon).rsqrt_()
        context.save_for_backward(hidden, weight, scale)
        return wide.mul_(scale).to(hidden.dtype).mul_(weight)

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, scale = context.saved_tensors
        normed = hidden.to(torch.float32, copy=True).mul_(scale)
        weight_grad = None
        if context.needs_input_grad[1]:
            weight_grad = (upstream * normed.to(hidden.dtype)).reshape(-1, len(weight)).sum(0)
        grad = (upstream * weight).float()
        along = torch.linalg.vecdot(grad, normed).unsqueeze(-1)
        return grad.addcmul_(normed, along, value=-1 / len(weight)).mul_(scale).to(hidden.dtype), weight_grad, None
