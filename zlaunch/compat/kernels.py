"""torch's private names that the fused kernels and `train.compile` need."""

import torch
import torch._dynamo

from zlaunch.compat import patch


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def softmax_backward(upstream: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """The gradient of a softmax over the last axis. It computes in fp32, and rounds once."""
    return torch._softmax_backward_data(upstream, result, -1, result.dtype)


def set_recompile_limit(graphs: int) -> None:
    patch(torch._dynamo.config, "recompile_limit", graphs)
