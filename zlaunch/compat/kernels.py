"""torch's private names that the fused kernels and `train.compile` need."""

from collections.abc import Callable

import torch
import torch._dynamo
import torch._functorch.config
import torch.fx.experimental._config

from zlaunch.compat import patch

BIAS_MULTIPLE = 16  # On a GPU, the rows of attention's bias must begin at multiples of this.
_TYPICAL_ROWS = 32


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def softmax_backward(upstream: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """The gradient of a softmax over the last axis. It computes in fp32, and rounds once."""
    return torch._softmax_backward_data(upstream, result, -1, result.dtype)


def attention_with_logsumexp(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """SDPA's fused kernel, and the fp32 logsumexp of each query's scores. The width must be a multiple of 8."""
    if query.is_cpu:
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=bias, scale=scale)
    bias = None if bias is None else bias.expand(*query.shape[:3], -1)
    attended, logsumexp, _, _ = torch._scaled_dot_product_efficient_attention(
        query, key, value, bias, True, scale=scale
    )
    return attended, logsumexp[:, :, : query.shape[2]]  # The kernel pads it.


def packed_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Callable[[torch.Tensor], torch.Tensor]:
    """A linear layer on a CPU, with a copy of its weight in the layout of oneDNN's kernels."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: product(inputs, packed, bias, "none", [], "")


def configure_compiler(most_graphs: int) -> None:
    patch(torch._dynamo.config, "recompile_limit", most_graphs)
    # Otherwise a block with hooks, such as a training adapter's, would run the graph of one without.
    patch(torch._dynamo.config, "skip_nnmodule_hook_guards", False)
    # Otherwise two sizes that happen to be equal at first, such as a square's sides, would be taken for one.
    patch(torch.fx.experimental._config, "use_duck_shape", False)
    # Otherwise a graph saves a weight's transpose, detached, which keeps every gathered block alive for the pass.
    patch(torch._functorch.config, "recompute_views", True)
