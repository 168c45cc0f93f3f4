"""Runs a model without its weights and without its arithmetic, and counts the memory that the real run would take.

What depends on a weight is hollow: it has its shape and type, and memory that is never touched. All else, such as
positions and masks, is computed, so the model's code takes the branches that it would.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from zlaunch.compat.pytorch import (
    GROUPED_MM,
    UNSAFE_VIEW,
    TorchDispatchMode,
    operator_schema,
    tree_leaves,
    tree_map_only,
)
from zlaunch.weights.component import Component, trains

MOST_OPERATIONS = 50_000  # a scan that loops over the tokens in Python would take minutes
MOST_VALUES = 1 << 27  # of a tensor that must really be computed with


class TooCostly(Exception):
    pass


@dataclass(frozen=True)
class Trace:
    """In bytes."""

    kept: int  # for the backward pass
    checkpointed: int  # the same, if only each block's inputs are kept, and one block is run again at a time
    working: int  # the most that is alive at once, apart from what is kept
    of_weights: int  # kept, but made of weights alone, so the same for any batch
    of_weights_checkpointed: int


def traced(work: Callable[[], Any], components: Iterable[Component], dtype: torch.dtype) -> Trace:
    """`work` is a forward pass. The models are in the mode and the type that they train in, and are left as found."""
    components = list(components)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for component in components:
            stack.enter_context(_as_in_training(component, dtype))
        hollow = _Hollow(own for component in components for own in component.module.parameters())
        ledger = _Ledger(hollow)
        for block in {block for component in components for block in component.blocks()}:
            stack.enter_context(ledger.watching(block))
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(ledger.keep, lambda _: _), hollow:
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


class _Hollow(TorchDispatchMode):
    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.weights = {parameter.untyped_storage() for parameter in parameters}
        self.of_weights = weakref.WeakSet[torch.UntypedStorage]()
        self.most_alive = self._alive = self._operations = 0
        self._hollow = weakref.WeakSet[torch.UntypedStorage](self.weights)
        self._shapes: dict[Any, Any] = {}  # blocks repeat, and torch works many shapes out in Python

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._operations += 1
        if self._operations > MOST_OPERATIONS:
            raise TooCostly
        if operation.is_view or operation is UNSAFE_VIEW:
            return operation(*args, **kwargs)
        given = [one for each in (*args, *kwargs.values()) for one in _listed(each)]
        storages = [one.untyped_storage() for one in given if isinstance(one, torch.Tensor)]
        if not any(storage in self._hollow for storage in storages):
            return operation(*args, **kwargs)
        signature = (operation, *kwargs, *map(_described, given))
        if signature not in self._shapes:
            self._shapes[signature] = _on_meta(operation, args, kwargs)
        if (shapes := self._shapes[signature]) is None:  # it depends on the values
            args, kwargs = tree_map_only(torch.Tensor, self._with_values, (args, kwargs))
            return operation(*args, **kwargs)
        if written := _written(operation, args, kwargs):
            self._hollow.update(own.untyped_storage() for own in written if own.is_floating_point())
            return written[0] if len(written) == 1 else tuple(written)
        of_weights = all(storage in self.weights or storage in self.of_weights for storage in storages)
        if isinstance(shapes, torch.Tensor):
            return self.new(shapes, of_weights)
        return type(shapes)(shape if shape is None else self.new(shape, of_weights) for shape in shapes)

    def new(self, like: torch.Tensor, of_weights: bool) -> torch.Tensor:
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
        if not (like.is_floating_point() or like.is_complex()):
            return tensor.zero_()  # such as a router's choice of experts, which must be a valid one
        self._hollow.add(storage := tensor.untyped_storage())
        if of_weights:
            self.of_weights.add(storage)
        else:
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())
        return tensor

    def _count(self, change: int) -> None:
        self._alive += change
        self.most_alive = max(self.most_alive, self._alive)

    def _with_values(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() > MOST_VALUES:
            raise TooCostly
        return torch.zeros_like(tensor) if tensor.untyped_storage() in self._hollow else tensor


def _listed(value: Any) -> Iterable[Any]:
    return (len(value), *value) if isinstance(value, list | tuple) else (value,)


def _described(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else (type(value), value)


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_meta(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, _meta, (args, kwargs))
    if operation is GROUPED_MM and args[0].ndim == 2:  # torch knows its shape in bf16 alone
        return args[0].new_empty(len(args[0]), args[1].shape[-1])
    try:
        return operation(*args, **kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {}))
    except RuntimeError:
        return None


def _written(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments that an operation fills in place, and returns."""
    schema = operator_schema(operation)
    if not schema.is_mutable or not any(result.alias_info for result in schema.returns):
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    return [given[one.name] for one in schema.arguments if one.alias_info and one.alias_info.is_write]


@dataclass
class _Call:
    """Of a block: the bytes that autograd kept in it, and the look of what it returned."""

    kept: int = 0
    of_weights: int = 0
    outputs: Any = None


class _Ledger:
    def __init__(self, hollow: _Hollow) -> None:
        self._hollow, self._inputs = hollow, 0
        self._call = self._between = _Call()
        self._calls: list[_Call] = []
        self._known: dict[Any, _Call] = {}
        self._seen, self._seen_inputs = weakref.WeakSet[torch.UntypedStorage](), weakref.WeakSet[torch.UntypedStorage]()

    @contextmanager
    def watching(self, block: nn.Module) -> Iterator[None]:
        own = vars(block).get("forward")
        vars(block)["forward"] = partial(self._run, block, block.forward)
        try:
            yield
        finally:
            del block.forward
            vars(block).update({"forward": own} if own else {})

    def keep(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage in self._seen or storage in self._hollow.weights:
            return
        self._seen.add(storage)
        if storage in self._hollow.of_weights:
            self._call.of_weights += storage.nbytes()
        else:
            self._call.kept += storage.nbytes()

    def trace(self) -> Trace:
        kept, of_weights = [call.kept for call in self._calls], [call.of_weights for call in self._calls]
        return Trace(
            kept=self._between.kept + sum(kept),
            checkpointed=self._between.kept + self._inputs + max(kept, default=0),
            working=self._hollow.most_alive,
            of_weights=self._between.of_weights + sum(of_weights),
            of_weights_checkpointed=self._between.of_weights + max(of_weights, default=0),
        )

    def _run(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A block that is built and called like an earlier one is not run again."""
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        new = {own: one.nbytes for one in tensors if (own := one.untyped_storage()) not in self._seen_inputs}
        self._seen_inputs.update(new)
        inputs = [(tensor.shape, tensor.requires_grad, tensor.untyped_storage() in self._seen) for tensor in tensors]
        if call := self._known.get(signature := (torch.is_grad_enabled(), *inputs, *_build_of(block))):
            outputs = tree_map_only(_Look, lambda look: look.made(self._hollow), call.outputs)
        else:
            self._call = call = self._known[signature] = _Call()
            outputs = forward(*args, **kwargs)
            call.outputs, self._call = tree_map_only(torch.Tensor, _Look, outputs), self._between
        self._calls.append(call)
        self._inputs += sum(new.values()) * bool(call.kept)
        return outputs


class _Look:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._like, self._requires_grad = _meta(tensor), tensor.requires_grad

    def made(self, hollow: _Hollow) -> torch.Tensor:
        return hollow.new(self._like, of_weights=False).requires_grad_(self._requires_grad).clone()


def _build_of(block: nn.Module) -> Iterator[Any]:
    """With its switches, such as whether it has a window or shares its keys, but not its number."""
    for module in block.modules():
        yield type(module), *(value for value in vars(module).values() if isinstance(value, bool | str))
    yield from ((parameter.shape, parameter.requires_grad) for parameter in block.parameters())
