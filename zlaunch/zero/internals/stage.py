"""What `Engine` needs of DeepSpeed's optimizers, which lay their state out differently at each ZeRO stage.

The hooks at the end find the moment in a backward pass at which all of a block's gradients exist.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from zlaunch.compat import patch
from zlaunch.compat.pytorch import backward_pass_id, is_in_backward_pass, will_run
from zlaunch.zero.internals import SAVED_COUNTERS

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Piece(NamedTuple):
    """The elements of a flattened parameter that this rank optimizes, and a view of their values."""

    elements: range
    values: torch.Tensor


class Stage(ABC):
    """One ZeRO stage. It is made before the models are loaded, and every method may be collective."""

    engine: Any  # DeepSpeed's

    @abstractmethod
    def add_block(self, block: nn.Module) -> None:
        """Has a block's gradients reduced together, so that ranks may take different paths in it, as experts do."""

    @abstractmethod
    def place(self, parameter: nn.Parameter) -> None:
        """Gives every rank its part of rank 0's values."""

    def start(self, root: nn.Module, make_engine: Callable[[], Any]) -> None:
        self.engine = make_engine()
        if self._scaler:
            # Otherwise it raises a bare Exception in the middle of a step.
            patch(self._scaler, "raise_error_at_min_scale", False)

    def forward_context(self) -> AbstractContextManager[None]:
        """The context that every forward pass runs in."""
        return nullcontext()

    @abstractmethod
    def optimized_parameters(self) -> set[nn.Parameter]: ...

    @abstractmethod
    def is_unreduced(self, parameter: nn.Parameter) -> bool:
        """Whether the last backward pass left this parameter's gradient unreduced."""

    @abstractmethod
    def masters(self) -> list[torch.Tensor]:
        """This rank's fp32 copy of what trains, in a few flat tensors."""

    @abstractmethod
    def piece(self, flats: list[torch.Tensor], parameter: nn.Parameter) -> Piece:
        """Finds a parameter in `masters`, or in anything laid out like them."""

    @abstractmethod
    def stored_slice(self, flats: list[torch.Tensor], parameter: nn.Parameter) -> torch.Tensor:
        """The elements that this rank writes to a checkpoint, which are the same at every stage."""

    @abstractmethod
    def compute_with_masters(self) -> None:
        """Passes a change of `masters` on to the weights that the models use."""

    @abstractmethod
    def keep_gathered(self, parameters: Iterable[nn.Parameter]) -> None: ...

    @abstractmethod
    def release(self) -> None:
        """Frees the weights that were gathered or prefetched."""

    @abstractmethod
    def drop(self, model: nn.Module) -> None:
        """Frees a frozen model that has left the root."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """torch's optimizer inside DeepSpeed's. It need not be the one that was given: DeepSpeed rebuilds Adagrad."""
        return self.engine.optimizer.optimizer

    def optimizer_states(self) -> list[dict[str, Any]]:
        """The optimizer's dictionary for each of `masters`. Most optimizers fill them at the first update."""
        return [self.optimizer.state[flat] for flat in self.masters()]

    @contextmanager
    def without_updating(self) -> Iterator[None]:
        """Inside, DeepSpeed makes its whole step, which is what clears the gradients, but torch's optimizer idles."""
        counters = {name: getattr(self.engine, name) for name in (*SAVED_COUNTERS, "micro_steps")}
        loss_scale = self.loss_scale_state()
        vars(self.optimizer)["step"] = lambda: None
        yield
        del self.optimizer.step
        vars(self.engine).update(counters)
        self.set_loss_scale_state(loss_scale)

    def is_at_min_loss_scale(self) -> bool:
        return bool(self._scaler and self._scaler.cur_scale <= self._scaler.min_scale)

    def loss_scale_state(self) -> dict[str, int | float]:
        return {name: getattr(self._scaler, name) for name in _SCALER_STATE} if self._scaler else {}

    def set_loss_scale_state(self, state: dict[str, int | float]) -> None:
        for name in self.loss_scale_state():
            patch(self._scaler, name, state[name])

    @property
    def _scaler(self) -> Any:
        return self.engine.optimizer.loss_scaler if self.engine.fp16_enabled() else None


def give_watchable_inputs(block: nn.Module, trains: bool) -> None:
    block.register_forward_pre_hook(_with_positional_inputs, with_kwargs=True)
    if trains:
        block.register_forward_pre_hook(_with_differentiable_input)


def after_last_use(block: nn.Module, reduce: Callable[[], None]) -> RemovableHandle:
    """Calls `reduce` in each backward pass, once all of the block's gradients exist.

    torch's backward hook needs the gradient to come through what the block returned, and a hidden state that
    transformers has recorded goes around that. It also fires for each use of a looped block.
    """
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
    if torch.is_grad_enabled() and floats and not args[floats[0]].requires_grad:
        first = floats[0]
        return (*args[:first], args[first].detach().requires_grad_(), *args[first + 1 :])
    return args
