"""The moment in a backward pass at which all of a block's gradients exist."""

import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from zlaunch.compat.pytorch import backward_pass_id, is_in_backward_pass, will_run


def give_watchable_inputs(block: nn.Module, trains: bool) -> None:
    block.register_forward_pre_hook(_with_positional_inputs, with_kwargs=True)
    if trains:
        block.register_forward_pre_hook(_with_differentiable_input)


def after_last_use(block: nn.Module, reduce: Callable[[], None]) -> RemovableHandle:
    """torch's backward hook needs the gradient to come through what the block returned, and a hidden state that
    transformers has recorded goes around that. It also fires for each use of a looped block."""
    uses: WeakSet[Any] = WeakSet()  # autograd's node for each, which lives as long as its graph

    def reduce_if_last(use: Any) -> None:
        """The backward pass never reaches a use whose output was detached or dropped."""
        use.done_in = backward_pass_id()
        if not any(other.done_in != use.done_in and will_run(other) for other in uses):
            reduce()

    def watch(_block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        places = [at for at, value in enumerate(args) if torch.is_tensor(value) and value.requires_grad]
        if not places or not torch.is_grad_enabled():
            return args
        watched = dict(zip(places, _OnGradients.apply(reduce_if_last, *(args[at] for at in places)), strict=True))
        if not is_in_backward_pass():  # not when a checkpoint is recomputed
            uses.add(watched[places[0]].grad_fn)
        return tuple(watched.get(at, value) for at, value in enumerate(args))

    return block.register_forward_pre_hook(watch)


class _OnGradients(torch.autograd.Function):
    """Passes tensors through, and calls back once their gradients exist."""

    @staticmethod
    def forward(context: Any, callback: Callable[[Any], None], *tensors: torch.Tensor) -> Any:
        context.callback = callback
        context.done_in = None
        context.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        context.callback(context)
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
