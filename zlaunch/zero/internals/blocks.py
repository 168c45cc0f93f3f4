"""The moment in a backward pass at which all of a block's gradients exist."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from zlaunch.compat.pytorch import is_in_backward_pass


def give_watchable_inputs(block: nn.Module, trains: bool) -> None:
    block.register_forward_pre_hook(_with_positional_inputs, with_kwargs=True)
    if trains:
        block.register_forward_pre_hook(_with_differentiable_input)


def after_last_use(block: nn.Module, reduce: Callable[[], None]) -> RemovableHandle:
    """torch's backward hook needs the gradient to come through what the block returned, and a hidden state that
    transformers has recorded goes around that. It also fires for each use of a looped block."""
    waiting = 0

    def reduce_if_last() -> None:
        nonlocal waiting
        waiting = max(0, waiting - 1)
        if not waiting:
            reduce()

    def watch(_block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal waiting
        places = [at for at, value in enumerate(args) if torch.is_tensor(value) and value.requires_grad]
        if not places or not torch.is_grad_enabled():
            return args
        waiting += not is_in_backward_pass()  # not when a checkpoint is recomputed
        watched = dict(zip(places, _OnGradients.apply(reduce_if_last, *(args[at] for at in places)), strict=True))
        return tuple(watched.get(at, value) for at, value in enumerate(args))

    return block.register_forward_pre_hook(watch)


class _OnGradients(torch.autograd.Function):
    """Passes tensors through, and calls back once their gradients exist."""

    @staticmethod
    def forward(context: Any, callback: Callable[[], None], *tensors: torch.Tensor) -> Any:
        context.callback = callback
        context.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        context.callback()
        return None, *gradients


def _with_positional_inputs(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """DeepSpeed sees the end of a block's backward pass only by its positional inputs. Without one, a frozen block
    would stay gathered until the step ends."""
    if args or not torch.is_grad_enabled():
        return None
    bound = inspect.signature(block.forward).bind(**kwargs)
    return bound.args, bound.kwargs


def _with_differentiable_input(_block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A block's gradients are reduced once those of its inputs exist, so it needs an input that has one."""
    floats = [at for at, value in enumerate(args) if torch.is_tensor(value) and value.is_floating_point()]
    if torch.is_grad_enabled() and floats and not args[first := floats[0]].requires_grad:
        return (*args[:first], args[first].detach().requires_grad_(), *args[first + 1 :])
    return args
