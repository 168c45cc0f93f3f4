"""The one module that the engine sees, and the blocks within it."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from deepspeed.utils import set_z3_leaf_module
from torch import nn

from zlaunch.zero.internals import reduce_after_last_use


class Root(nn.ModuleDict):
    """Holds every model by name. Partitioned weights can be used only inside its forward, so that runs any work."""

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()

    def train(self, mode: bool = True) -> Self:
        """Frozen models stay in eval mode, with their dropout off."""
        self.training = mode
        for model in self.values():
            model.train(mode and _trains(model))
        return self


def make_leaf(block: nn.Module) -> None:
    """A leaf is gathered in one collective, so ranks may take different paths through it, as experts do."""
    set_z3_leaf_module(block, True)
    if _trains(block):
        block.register_forward_pre_hook(_with_differentiable_input, with_kwargs=True)
        # torch's backward hooks, which DeepSpeed reduces in, can't see into a list.
        block.register_forward_hook(lambda _block, _args, output: tuple(output) if isinstance(output, list) else None)
        reduce_after_last_use(block)


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _with_differentiable_input(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """DeepSpeed reduces a leaf's gradients once those of its positional inputs exist, so it needs such an input."""
    if not torch.is_grad_enabled():
        return None
    if not args:
        bound = inspect.signature(block.forward).bind(**kwargs)
        args, kwargs = bound.args, bound.kwargs
    floats = [at for at, value in enumerate(args) if torch.is_tensor(value) and value.is_floating_point()]
    if floats and not args[first := floats[0]].requires_grad:
        args = (*args[:first], args[first].detach().requires_grad_(), *args[first + 1 :])
    return args, kwargs
