"""The one module that the engine sees, and the blocks within it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from deepspeed.utils import set_z3_leaf_module
from torch import nn

from zlaunch.weights.component import Component
from zlaunch.zero.internals import reduce_after_last_use


class Root(nn.ModuleDict):
    """Holds every model by name. Partitioned weights can be used only inside its forward, so that runs any work."""

    def __init__(self, components: Mapping[str, Component]) -> None:
        super().__init__({name: component.module for name, component in components.items()})
        self._in_eval_mode = [module for component in components.values() for module in component.in_eval_mode]

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()

    def train(self, mode: bool = True) -> Self:
        """Frozen models stay in eval mode, with their dropout off."""
        self.training = mode
        for model in self.values():
            model.train(mode and _trains(model))
        for module in self._in_eval_mode:
            module.training = False
        return self


def make_leaf(block: nn.Module) -> None:
    """A leaf is gathered in one collective, so ranks may take different paths through it, as experts do."""
    set_z3_leaf_module(block, True)
    block.register_forward_pre_hook(_with_positional_inputs, with_kwargs=True)
    if _trains(block):
        block.register_forward_pre_hook(_with_differentiable_input)
        reduce_after_last_use(block)


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _with_positional_inputs(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """DeepSpeed sees the end of a leaf's backward pass only by its positional inputs. Without one, a frozen leaf
    would stay gathered until the step ends."""
    if args or not torch.is_grad_enabled():
        return None
    bound = inspect.signature(block.forward).bind(**kwargs)
    return bound.args, bound.kwargs


def _with_differentiable_input(_block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A leaf's gradients are reduced once those of its inputs exist, so it needs an input that has one."""
    floats = [at for at, value in enumerate(args) if torch.is_tensor(value) and value.is_floating_point()]
    if torch.is_grad_enabled() and floats and not args[first := floats[0]].requires_grad:
        return (*args[:first], args[first].detach().requires_grad_(), *args[first + 1 :])
    return args
