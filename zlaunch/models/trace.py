"""Measures the activation memory of a training pass, by running the model on fake tensors.

What depends on a weight is fake, much as under torch's `FakeTensorMode`: it has the shape and dtype that the meta
kernel gives, and memory that is never touched. All else, such as positions and masks, is really computed, so the
model's code takes the branches that it would in training.
"""

import math
import re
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
from zlaunch.models.component import Component, trains
from zlaunch.models.tiling import TiledLayer

_MOST_OPERATIONS = 80_000  # a scan that loops over the tokens in Python would take minutes
_MOST_VALUES = 1 << 27  # of a tensor that must really be computed with
_ATTENTION_BACKWARD = re.compile(r"(attn|attention).*_backward")


@dataclass(frozen=True)
class Trace:
    """The activation memory of one pass, in bytes."""

    peak: int  # the most that is alive at once, in the forward pass or the backward one
    checkpointed: int  # the same under gradient checkpointing, which keeps only each block's inputs
    checkpointed_at_end: int  # the same, after the last block
    of_weights: int  # further bytes that are made of weights alone, and so are the same for any batch
    of_weights_checkpointed: int
    offloaded: int  # by which `checkpointed` shrinks when the blocks' inputs are on the host
    pinned: int  # what they take there
    tiles: float  # the most that a call of a layer fills; 0 if none can be tiled


def trace_memory(
    work: Callable[[], Any],
    components: Iterable[Component],
    dtype: torch.dtype,
    layers: Iterable[TiledLayer] = (),
    tiled_above: float = math.inf,
) -> Trace:
    """Traces `work`, a forward pass, with the models in the mode and dtype that they train in. They are left as found.

    Each kind of block also runs its backward pass. The gradients of the weights are not counted.
    A call of one of `layers` is tiled if it fills more than `tiled_above` tiles. One tile counts among `of_weights`.
    """
    components = list(components)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for component in components:
            stack.enter_context(_as_in_training(component, dtype))
        mode = _FakeWeightsMode(parameter for component in components for parameter in component.module.parameters())
        counter = _SavedTensorCounter(mode)
        # A block that repeats another is skipped. Those of a whole model may have state, as a video VAE's frame cache.
        for block in {block for component in components if not component.is_whole for block in component.blocks()}:
            stack.enter_context(_wrapped(block, partial(counter.run_block, block)))
        for layer in layers:
            stack.enter_context(_wrapped(layer.module, partial(counter.run_layer, layer, tiled_above)))
        with torch.autograd.graph.saved_tensors_hooks(counter.keep, lambda _: _), mode:
            work()
    return counter.trace()


class _TooCostly(Exception):
    """Tracing this model would take too much time or memory."""


class _LiveBytes:
    """The bytes of the storages that it was shown, for as long as they live."""

    def __init__(self) -> None:
        self.storages = weakref.WeakSet[torch.UntypedStorage]()
        self.alive = 0
        self._most = 0

    def add(self, storage: torch.UntypedStorage) -> None:
        if storage not in self.storages:
            self.storages.add(storage)
            self.change(storage.nbytes())
            weakref.finalize(storage, self.change, -storage.nbytes())

    def change(self, size: int) -> None:
        self.alive += size
        self._most = max(self._most, self.alive)

    def take_peak(self) -> int:
        """The most that was alive since the last call."""
        most, self._most = self._most, self.alive
        return most


class _FakeWeightsMode(TorchDispatchMode):
    """Skips the arithmetic of every operation that depends on a weight, and counts the bytes of its results."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.weights = {parameter.untyped_storage() for parameter in parameters}
        self.activations = _LiveBytes()
        self.of_weights = _LiveBytes()
        self._operations = 0
        self._fake = weakref.WeakSet[torch.UntypedStorage](self.weights)
        self._shapes: dict[Any, Any] = {}  # blocks repeat, and torch works many shapes out in Python

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise _TooCostly
        if operation.is_view or operation is UNSAFE_VIEW:
            return operation(*args, **kwargs)
        given = [value for argument in (*args, *kwargs.values()) for value in _listed(argument)]
        storages = [value.untyped_storage() for value in given if isinstance(value, torch.Tensor)]
        result = self._result(operation, args, kwargs, given, storages)
        of_weights = storages and all(one in self.weights or one in self.of_weights.storages for one in storages)
        for tensor in _listed(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and tensor.untyped_storage() not in storages:
                (self.of_weights if of_weights else self.activations).add(tensor.untyped_storage())
        if _ATTENTION_BACKWARD.search(operation.name()):
            workspace = _attention_workspace(query=args[1], key=args[2])
            self.activations.change(workspace)
            self.activations.change(-workspace)
        return result

    def new(self, like: torch.Tensor) -> torch.Tensor:
        """A fake tensor with the shape, strides and dtype of `like`."""
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
        if not (like.is_floating_point() or like.is_complex()):
            return tensor.zero_()  # such as a router's choice of experts, which must be a valid one
        self._fake.add(tensor.untyped_storage())
        return tensor

    def _result(self, operation: Any, args: Any, kwargs: Any, given: list[Any], storages: list[Any]) -> Any:
        if not any(storage in self._fake for storage in storages):
            return operation(*args, **kwargs)
        signature = (operation, *kwargs, *map(_described, given))
        if signature not in self._shapes:
            self._shapes[signature] = _on_meta(operation, args, kwargs)
        if (shapes := self._shapes[signature]) is None:  # it depends on the values
            args, kwargs = tree_map_only(torch.Tensor, self._with_values, (args, kwargs))
            return operation(*args, **kwargs)
        if written := _written(operation, args, kwargs):
            self._fake.update(tensor.untyped_storage() for tensor in written if tensor.is_floating_point())
            return written[0] if len(written) == 1 else tuple(written)
        if isinstance(shapes, torch.Tensor):
            return self.new(shapes)
        return type(shapes)(shape if shape is None else self.new(shape) for shape in shapes)

    def _with_values(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() > _MOST_VALUES:
            raise _TooCostly
        return torch.zeros_like(tensor) if tensor.untyped_storage() in self._fake else tensor


def _attention_workspace(query: torch.Tensor, key: torch.Tensor) -> int:
    """Flash attention adds the queries' gradient up in fp32, and has those of shared keys and values for each head."""
    return query.numel() * 4 + (2 * query.nbytes if key.numel() < query.numel() else 0)


def _listed(value: Any) -> Iterable[Any]:
    return (len(value), *value) if isinstance(value, list | tuple) else (value,)


def _described(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else (type(value), value)


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_meta(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, _as_meta, (args, kwargs))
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


@contextmanager
def _as_in_training(component: Component, dtype: torch.dtype) -> Iterator[None]:
    modes = {module: module.training for module in component.module.modules()}
    trained = (parameter for parameter in component.module.parameters() if parameter.requires_grad)
    new = {parameter: parameter.data for parameter in trained if parameter not in component.origins}
    training = trains(component.module)
    for module in modes:
        module.training = training
    for parameter in new:
        parameter.data = torch.zeros((), dtype=dtype, device=parameter.device).expand(parameter.shape)
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training
        for parameter, values in new.items():
            parameter.data = values


@contextmanager
def _wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, `wrapper` gets the module's forward and its arguments."""
    earlier_patch = vars(module).get("forward")
    vars(module)["forward"] = partial(wrapper, module.forward)
    try:
        yield
    finally:
        del module.forward
        if earlier_patch:
            vars(module)["forward"] = earlier_patch


@dataclass
class _BlockCall:
    """The bytes that one call of a block takes, and the shapes of what it returned."""

    kept: int = 0  # for the backward pass
    of_weights: int = 0  # likewise
    peak: int = 0  # beyond what was alive before it
    outputs: Any = None


class _SavedTensorCounter:
    """Adds up what autograd saves. Nothing is really kept beyond a block, so a deep model costs no more to trace."""

    def __init__(self, mode: _FakeWeightsMode) -> None:
        self._mode = mode
        self._call = self._between = _BlockCall()  # the latter stands for all that is outside the blocks
        self._calls: list[_BlockCall] = []
        self._known: dict[Any, _BlockCall] = {}
        self._kept = self._kept_inputs = self._peak = self._checkpointed_peak = 0
        self._seen = weakref.WeakSet[torch.UntypedStorage]()
        self._seen_inputs = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()  # the bytes of one block alone
        self._shared_inputs = self._largest_inputs = self._pinned = self._peak_without_inputs = 0
        self._tiles = 0.0
        self._of_a_tile = 0

    def keep(self, tensor: torch.Tensor) -> torch.Tensor | None:
        storage = tensor.untyped_storage()
        if storage not in self._seen and storage not in self._mode.weights:
            self._seen.add(storage)
            if storage in self._mode.of_weights.storages:
                self._call.of_weights += storage.nbytes()
            else:
                self._call.kept += storage.nbytes()
        return None if self._call is self._between else tensor.detach()

    def trace(self) -> Trace:
        at_end = self._mode.activations.take_peak()
        self._note_peak(at_end)
        of_weights = [call.of_weights for call in self._calls]
        # What a block makes of its weights is alive in it, and may get a gradient of its own size.
        in_one_block = self._between.of_weights + self._mode.of_weights.take_peak() + self._of_a_tile
        # With offload, the inputs that blocks share stay, and those of the next block are on their way.
        with_offload = self._peak_without_inputs + self._shared_inputs + self._largest_inputs
        return Trace(
            peak=self._peak,
            checkpointed=self._checkpointed_peak,
            checkpointed_at_end=self._between.kept + self._kept_inputs + at_end,
            of_weights=in_one_block + sum(of_weights),
            of_weights_checkpointed=in_one_block + max(of_weights, default=0),
            offloaded=max(0, self._checkpointed_peak - with_offload),
            pinned=self._pinned,
            tiles=self._tiles,
        )

    def _note_peak(self, alive: int) -> None:
        self._peak = max(self._peak, self._between.kept + self._kept + alive)
        self._checkpointed_peak = max(self._checkpointed_peak, self._between.kept + self._kept_inputs + alive)
        self._peak_without_inputs = max(self._peak_without_inputs, self._between.kept + alive)

    def run_layer(
        self, layer: TiledLayer, tiled_above: float, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """A tiled call keeps only its inputs. What it takes while it runs is counted apart, and scaled to one tile."""
        tiles = layer.tiles_in(args, kwargs)
        self._tiles = max(self._tiles, tiles)
        if tiles <= tiled_above:
            return forward(*args, **kwargs)
        if torch.is_grad_enabled():
            for tensor in args:
                self.keep(tensor)
        outside = self._mode.activations, self._call
        self._mode.activations, self._call = _LiveBytes(), _BlockCall()
        output = _OutputMeta(self._both_passes(layer.module, forward, args, kwargs).detach())
        peak = self._mode.activations.take_peak()
        self._mode.activations, self._call = outside
        weights = layer.trained() if torch.is_grad_enabled() else []
        gradients = sum(weight.nbytes + weight.numel() * torch.float32.itemsize for weight in weights)  # and their sums
        self._of_a_tile = max(self._of_a_tile, math.ceil(peak / tiles) + gradients)
        anchor = torch.empty(0, requires_grad=bool(weights))
        return _KeepingInputs.apply(partial(output.as_fake, self._mode), anchor, *args)

    def run_block(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a block, unless one that is built and called alike has run before."""
        self._note_peak(self._mode.activations.take_peak())
        before = self._mode.activations.alive
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        inputs = [(tensor.shape, tensor.requires_grad, tensor.untyped_storage() in self._seen) for tensor in tensors]
        signature = (torch.is_grad_enabled(), *inputs, *_structure_of(block))
        if call := self._known.get(signature):
            outputs = tree_map_only(_OutputMeta, lambda output: output.as_fake(self._mode), call.outputs)
        else:
            self._call = call = self._known[signature] = _BlockCall()
            outputs = self._both_passes(block, forward, args, kwargs)
            call.peak = self._mode.activations.take_peak() - before
            call.outputs = tree_map_only(torch.Tensor, _OutputMeta, outputs)
            self._call = self._between
        self._note_peak(before + call.peak)
        self._mode.activations.take_peak()
        self._calls.append(call)
        self._kept += call.kept
        if call.kept:
            self._keep_inputs(tensors, [*args, *kwargs.values()])
        return outputs

    def _keep_inputs(self, tensors: list[torch.Tensor], arguments: list[Any]) -> None:
        """Only a tensor that is an argument itself is offloaded, and only until a second block takes it."""
        sizes = {tensor.untyped_storage(): tensor.nbytes for tensor in tensors}
        movable = {one.untyped_storage() for one in arguments if isinstance(one, torch.Tensor)}
        own = 0
        for storage, size in sizes.items():
            if storage in self._seen_inputs:
                self._shared_inputs += self._seen_inputs[storage]
                self._seen_inputs[storage] = 0
                continue
            self._kept_inputs += size
            self._seen_inputs[storage] = size if storage in movable else 0
            if storage in movable:
                own += storage.nbytes()
            else:
                self._shared_inputs += size
        self._pinned += own
        self._largest_inputs = max(self._largest_inputs, own)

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


class _KeepingInputs(torch.autograd.Function):
    """Stands for a tiled layer."""

    @staticmethod
    def forward(context: Any, output: Callable[[], torch.Tensor], _anchor: torch.Tensor, *inputs: torch.Tensor) -> Any:
        context.save_for_backward(*inputs)
        return output()

    @staticmethod
    def backward(context: Any, _upstream: torch.Tensor) -> Any:
        inputs = zip(context.saved_tensors, context.needs_input_grad[2:], strict=True)
        return None, None, *(torch.empty_like(one) if is_needed else None for one, is_needed in inputs)


class _OutputMeta:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._like = _as_meta(tensor)
        self._requires_grad = tensor.requires_grad

    def as_fake(self, mode: _FakeWeightsMode) -> torch.Tensor:
        return mode.new(self._like).requires_grad_(self._requires_grad).clone()


def _structure_of(block: nn.Module) -> Iterator[Any]:
    """A block's classes, shapes and switches, such as whether it has a window or shares its keys, but not its index."""
    for module in block.modules():
        yield type(module), *(value for value in vars(module).values() if isinstance(value, bool | str | None))
    yield from ((parameter.shape, parameter.requires_grad) for parameter in block.parameters())
