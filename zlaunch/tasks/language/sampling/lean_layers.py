"""Linear layers with less work for each call, while a model's weights are whole and do not change.

A step of decoding has few rows, so the host's time for a call counts as much as the product. A LoRA stays apart from
its base, as in training: merged into 16-bit weights, its small updates would be rounded away.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from zlaunch.adapters.fused import is_bare, plain_lora
from zlaunch.compat.kernels import packed_linear
from zlaunch.tasks.language.kernels import AttentionKernels

MOST_PACKED_BYTES = 1 << 30  # The weights of a larger model are not copied.

Forward = Callable[[Tensor], Tensor]


def packed_bytes(model: nn.Module, dtype: torch.dtype, device: torch.device) -> int:
    """In bf16, a CPU lays a weight out anew for each product, which for few rows takes as long as the product itself.

    So a small model's linear layers get a copy in that layout, of this size.
    """
    if device.type != "cpu" or not AttentionKernels.of(device, dtype).has_cpu_bf16:
        return 0
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear]
    size = sum(layer.in_features * layer.out_features for layer in layers) * dtype.itemsize
    return size if size <= MOST_PACKED_BYTES else 0


@contextmanager
def lean_layers(model: nn.Module, packs: bool) -> Iterator[None]:
    """Inside, call the model only in eval mode, and without gradients. `packs` is whether to make those copies."""

    def product(layer: nn.Linear) -> Forward:
        if packs and layer.weight.dtype == torch.bfloat16:
            return packed_linear(layer.weight, layer.bias)
        return partial(nn.functional.linear, weight=layer.weight, bias=layer.bias)

    def replace(module: nn.Module) -> None:
        if lora := plain_lora(module):
            base, down, up, scaling = lora
            forward: Forward = partial(_with_lora, product(base), down.weight.T, up.weight.T, scaling)
        elif is_bare(module):
            forward = product(module)
        else:
            for child in module.children():
                replace(child)
            return
        attributes = vars(module)
        if "forward" in attributes:
            restoring.callback(attributes.update, forward=attributes["forward"])
        else:
            restoring.callback(attributes.pop, "forward")
        attributes["forward"] = forward

    with ExitStack() as restoring:
        replace(model)
        yield


def _with_lora(base: Forward, down: Tensor, up: Tensor, scaling: float, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    return base(rows).addmm_(rows.mm(down), up, alpha=scaling).view(*inputs.shape[:-1], up.shape[1])
