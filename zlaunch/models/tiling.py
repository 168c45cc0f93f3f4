"""`train.tiled_mlp`: MLPs, experts and norms run on a tile of the tokens at a time, in both passes.

Such a layer keeps only its input. The backward pass runs each tile again, and then that tile's own backward pass.
Only layers inside blocks are tiled. Their weights are gathered with the block, so ranks may run different numbers of
tiles.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import nn
from torch.utils.checkpoint import get_device_states, set_device_states
from transformers.pytorch_utils import Conv1D

from zlaunch.compat.huggingface import has_experts_interface
from zlaunch.models.component import Component
from zlaunch.models.per_token import is_linear, is_per_token

# A tile has this many times as many tokens as the model is wide. Its activations are then a few times the MLP's
# weights, and its products far outweigh the reading of those and the summing of their gradients.
TOKENS_PER_WIDTH = 2

Forward = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class TiledLayer:
    """A module that treats each token alone."""

    module: nn.Module
    width: int  # of the block's hidden states
    inputs: int = 1  # Experts also get each token's choice of experts, and their weights.

    def rows_of_a_tile(self, hidden: torch.Tensor) -> int:
        """A norm of each head has several rows for a token."""
        return TOKENS_PER_WIDTH * self.width * max(1, self.width // hidden.shape[-1])

    def tiles_in(self, args: Sequence[Any], kwargs: dict[str, Any]) -> float:
        """How many tiles a call fills. It is 0 unless the call is of the kind known to treat each token alone."""
        if kwargs or len(args) != self.inputs or not all(torch.is_tensor(one) and one.ndim >= 2 for one in args):
            return 0
        if self.inputs > 1 and any(one.ndim != 2 or len(one) != len(args[0]) for one in args):
            return 0
        return math.prod(args[0].shape[:-1]) / self.rows_of_a_tile(args[0])

    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]


def tiled_layers(components: Iterable[Component]) -> list[TiledLayer]:
    """The MLPs and experts of the models' blocks, and the norms of the blocks that have any."""
    layers = []
    for block in (block for one in components if one.is_kept and not one.is_whole for block in one.blocks()):
        found = list(_per_token_parts(block))
        if widths := [width for _, width, _ in found if width]:
            layers += [TiledLayer(module, max(widths), inputs) for module, _, inputs in found]
    return layers


def tile(layers: Iterable[TiledLayer]) -> None:
    """Wraps each layer's forward. Call it after anything that replaces those."""
    in_tiles = torch.compiler.disable(_in_tiles)

    def forward(layer: TiledLayer, whole: Forward, *args: Any, **kwargs: Any) -> Any:
        if layer.tiles_in(args, kwargs) > 1:
            return in_tiles(layer, whole, *args)
        return whole(*args, **kwargs)

    for layer in layers:
        vars(layer.module)["forward"] = partial(forward, layer, layer.module.forward)


def _per_token_parts(parent: nn.Module) -> Iterator[tuple[nn.Module, int, int]]:
    """The outermost of them, each with the width of its input (0 for a norm) and the number of its inputs."""
    for name, child in parent.named_children():
        # A router's logits are recorded by hooks, which must see each token once.
        if is_linear(child) or re.search("router|^gate$", name):
            continue
        inner: Any = child.get_base_layer() if isinstance(child, ParamWrapper) else child
        if has_experts_interface(inner):
            yield child, inner.config.hidden_size, 3
            continue
        linear = [one for one in child.modules() if is_linear(one)]
        if (len(linear) > 1 or "Norm" in type(child).__name__) and is_per_token(child):
            yield child, _input_width(linear[0]) if linear else 0, 1
        else:
            yield from _per_token_parts(child)


def _input_width(linear: Any) -> int:
    return linear.nx if isinstance(linear, Conv1D) else linear.in_features


def _in_tiles(layer: TiledLayer, forward: Forward, *inputs: torch.Tensor) -> torch.Tensor:
    rows = [one.flatten(0, -2) for one in inputs]
    # Gradient checkpointing stops recomputing a block once all is saved. With the inputs saved beforehand, it does not
    # run an MLP that ends the block, so that MLP runs twice in all, as it does without tiles.
    saved = _Saved.apply(torch.empty(0, requires_grad=True), *rows)
    tiles = _Tiles(forward, layer.rows_of_a_tile(inputs[0]), layer.trained(), saved, torch.is_grad_enabled())
    return _Tiled.apply(tiles, *rows, *tiles.weights).unflatten(0, inputs[0].shape[:-1])


class _Saved(torch.autograd.Function):
    """Saves tensors for another function's backward pass, for as long as its result lives."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(*tensors)
        return anchor.clone()


@dataclass
class _Tiles:
    """One call of a layer."""

    forward: Forward
    size: int
    weights: list[nn.Parameter]
    saved: Any  # the result of `_Saved`
    has_gradients: bool

    def parts(self, rows: int) -> Iterator[slice]:
        return (slice(start, start + self.size) for start in range(0, rows, self.size))

    def run(self, inputs: Sequence[torch.Tensor], needed: Sequence[bool]) -> tuple[list[torch.Tensor], torch.Tensor]:
        """One tile's inputs as leaves, and its result.

        Both passes come here, and so take the same kernels. Without gradients, transformers may copy an expert for
        each token.
        """
        leaves = [one.detach().requires_grad_(is_needed) for one, is_needed in zip(inputs, needed, strict=False)]
        with torch.set_grad_enabled(self.has_gradients):
            return leaves, self.forward(*leaves)


class _Tiled(torch.autograd.Function):
    """Takes the layer's inputs, and then its weights that train. Their gradients are summed in fp32."""

    @staticmethod
    def forward(context: Any, tiles: _Tiles, *tensors: torch.Tensor) -> torch.Tensor:
        inputs = tensors[: len(tensors) - len(tiles.weights)]
        context.tiles = tiles
        context.random_state = torch.get_rng_state(), *get_device_states(inputs[0])
        output = None
        for part in tiles.parts(len(inputs[0])):
            with torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing):
                _, result = tiles.run([one[part] for one in inputs], context.needs_input_grad[1:])
            if output is None:
                output = result.new_empty(len(inputs[0]), result.shape[-1])
            output[part] = result
        assert output is not None
        return output

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tiles: _Tiles = context.tiles
        inputs = tiles.saved.grad_fn.saved_tensors
        del context.tiles  # The inputs would live as long as the graph.
        needed = context.needs_input_grad[1 : 1 + len(inputs)]
        input_grads = {at: torch.zeros_like(one) for at, one in enumerate(inputs) if needed[at]}
        sums: dict[nn.Parameter, torch.Tensor] = {}

        def add_gradients_of(part: slice) -> None:
            leaves, result = tiles.run([one[part] for one in inputs], needed)
            if not result.requires_grad:  # The tile chose no expert that trains.
                return
            sources = [*(leaves[at] for at in input_grads), *tiles.weights]
            grads = torch.autograd.grad(result, sources, upstream[part], allow_unused=True)
            for whole, grad in zip(input_grads.values(), grads, strict=False):
                if grad is not None:
                    whole[part] = grad
            for weight, grad in zip(tiles.weights, grads[len(input_grads) :], strict=True):
                if grad is not None:
                    sums[weight] = sums[weight].add_(grad) if weight in sums else grad.to(torch.float32, copy=True)

        with _replaying(upstream.device.type, *context.random_state):
            for part in tiles.parts(len(upstream)):
                add_gradients_of(part)
        weight_grads = [sums.pop(weight).to(weight.dtype) if weight in sums else None for weight in tiles.weights]
        return None, *map(input_grads.get, range(len(inputs))), *weight_grads


def _nothing(_saved: Any) -> Any:
    return None


@contextmanager
def _replaying(kind: str, host: torch.Tensor, devices: list[int], states: list[torch.Tensor]) -> Iterator[None]:
    """Inside, dropout draws what it drew in the forward pass."""
    with torch.random.fork_rng(devices):
        torch.set_rng_state(host)
        if devices:
            set_device_states(devices, states, device_type=kind)
        yield
