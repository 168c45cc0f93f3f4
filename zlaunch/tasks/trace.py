"""Counts the memory that a training pass would take, from a run of the model on hollow tensors."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from zlaunch.compat.pytorch import (
    tree_leaves,
    tree_map_only,
)
from zlaunch.tasks.hollow import Hollow, as_meta
from zlaunch.weights.component import Component, trains


@dataclass(frozen=True)
class Trace:
    """In bytes."""

    peak: int  # the most that is alive at once, in the forward pass or the backward one
    checkpointed: int  # the same, if only each block's inputs are kept, and one block is run again at a time
    checkpointed_at_end: int  # the same, after the last block
    of_weights: int  # further bytes that are made of weights alone, and so are the same for any batch
    of_weights_checkpointed: int


def traced(work: Callable[[], Any], components: Iterable[Component], dtype: torch.dtype) -> Trace:
    """`work` is a forward pass. The models are in the mode and the type that they train in, and are left as found.

    Each kind of block also runs its backward pass. The gradients of the weights are not counted.
    """
    components = list(components)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for component in components:
            stack.enter_context(_as_in_training(component, dtype))
        hollow = Hollow(own for component in components for own in component.module.parameters())
        ledger = _Ledger(hollow)
        for block in {block for component in components for block in component.blocks()}:
            stack.enter_context(ledger.watching(block))
        with torch.autograd.graph.saved_tensors_hooks(ledger.keep, lambda _: _), hollow:
            work()
    return ledger.trace()


@contextmanager
def _as_in_training(component: Component, dtype: torch.dtype) -> Iterator[None]:
    modes = {module: module.training for module in component.module.modules()}
    new = {own: own.data for own in component.module.parameters() if own.requires_grad and own not in component.origins}
    training = trains(component.module)
    for module in modes:
        module.training = training
    for parameter in new:
        parameter.data = torch.zeros((), dtype=dtype, device=parameter.device).expand(parameter.shape)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for parameter, values in new.items():
            parameter.data = values


@dataclass
class _Call:
    """Of a block, in bytes, with the look of what it returned."""

    kept: int = 0  # for the backward pass
    of_weights: int = 0  # likewise
    peak: int = 0  # beyond what was alive before it
    outputs: Any = None


class _Ledger:
    """Adds up what autograd keeps. Nothing is really kept beyond a block, so a deep model costs no more to trace."""

    def __init__(self, hollow: Hollow) -> None:
        self._hollow = hollow
        self._call = self._between = _Call()  # the latter stands for all that is outside the blocks
        self._calls: list[_Call] = []
        self._known: dict[Any, _Call] = {}
        self._kept = self._kept_inputs = self._peak = self._checkpointed_peak = 0
        self._seen = weakref.WeakSet[torch.UntypedStorage]()
        self._seen_inputs = weakref.WeakSet[torch.UntypedStorage]()

    @contextmanager
    def watching(self, block: nn.Module) -> Iterator[None]:
        own = vars(block).get("forward")
        vars(block)["forward"] = partial(self._run, block, block.forward)
        try:
            yield
        finally:
            del block.forward
            vars(block).update({"forward": own} if own else {})

    def keep(self, tensor: torch.Tensor) -> torch.Tensor | None:
        storage = tensor.untyped_storage()
        if storage not in self._seen and storage not in self._hollow.weights:
            self._seen.add(storage)
            if storage in self._hollow.of_weights.storages:
                self._call.of_weights += storage.nbytes()
            else:
                self._call.kept += storage.nbytes()
        return None if self._call is self._between else tensor.detach()

    def trace(self) -> Trace:
        self._note_peak(at_end := self._hollow.activations.take_peak())
        of_weights = [call.of_weights for call in self._calls]
        # What a block makes of its weights is alive in it, and may get a gradient of its own size.
        in_one_block = self._between.of_weights + self._hollow.of_weights.take_peak()
        return Trace(
            peak=self._peak,
            checkpointed=self._checkpointed_peak,
            checkpointed_at_end=self._between.kept + self._kept_inputs + at_end,
            of_weights=in_one_block + sum(of_weights),
            of_weights_checkpointed=in_one_block + max(of_weights, default=0),
        )

    def _note_peak(self, alive: int) -> None:
        self._peak = max(self._peak, self._between.kept + self._kept + alive)
        self._checkpointed_peak = max(self._checkpointed_peak, self._between.kept + self._kept_inputs + alive)

    def _run(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A block that is built and called like an earlier one is not run again."""
        self._note_peak(self._hollow.activations.take_peak())
        before = self._hollow.activations.alive
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        inputs = [(tensor.shape, tensor.requires_grad, tensor.untyped_storage() in self._seen) for tensor in tensors]
        if call := self._known.get(signature := (torch.is_grad_enabled(), *inputs, *_build_of(block))):
            outputs = tree_map_only(_Look, lambda look: look.made(self._hollow), call.outputs)
        else:
            self._call = call = self._known[signature] = _Call()
            outputs = self._both_passes(block, forward, args, kwargs)
            call.peak = self._hollow.activations.take_peak() - before
            call.outputs = tree_map_only(torch.Tensor, _Look, outputs)
            self._call = self._between
        self._note_peak(before + call.peak)
        self._hollow.activations.take_peak()
        self._calls.append(call)
        self._kept += call.kept
        if call.kept:
            new = {own: one.nbytes for one in tensors if (own := one.untyped_storage()) not in self._seen_inputs}
            self._seen_inputs.update(new)
            self._kept_inputs += sum(new.values())
        return outputs

    def _both_passes(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        given = [one for one in (*args, *kwargs.values()) if torch.is_tensor(one) and one.is_floating_point()]
        # The ranks too give a block that trains an input that has a gradient.
        wanted = [one for one in given if one.requires_grad] + (given[:1] if trains(block) else [])
        leaves = {id(one): one.detach().requires_grad_() for one in wanted if torch.is_grad_enabled()}
        args = [leaves.get(id(one), one) for one in args]
        outputs = forward(*args, **{name: leaves.get(id(one), one) for name, one in kwargs.items()})
        ends = [one for one in tree_leaves(outputs) if torch.is_tensor(one) and one.requires_grad]
        if leaves and ends:
            torch.autograd.grad(ends, list(leaves.values()), list(map(torch.empty_like, ends)), allow_unused=True)
        return outputs


class _Look:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._like, self._requires_grad = as_meta(tensor), tensor.requires_grad

    def made(self, hollow: Hollow) -> torch.Tensor:
        return hollow.new(self._like).requires_grad_(self._requires_grad).clone()


def _build_of(block: nn.Module) -> Iterator[Any]:
    """With its switches, such as whether it has a window or shares its keys, but not its number."""
    for module in block.modules():
        yield type(module), *(value for value in vars(module).values() if isinstance(value, bool | str | None))
    yield from ((parameter.shape, parameter.requires_grad) for parameter in block.parameters())
