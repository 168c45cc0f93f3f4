"""Runs a model without its weights and without its arithmetic.

What depends on a weight is hollow: it has its shape and type, and memory that is never touched. All else, such as
positions and masks, is computed, so the model's code takes the branches that it would.
"""

import re
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from zlaunch.compat.pytorch import (
    GROUPED_MM,
    UNSAFE_VIEW,
    TorchDispatchMode,
    operator_schema,
    tree_map_only,
)

MOST_OPERATIONS = 80_000  # a scan that loops over the tokens in Python would take minutes
MOST_VALUES = 1 << 27  # of a tensor that must really be computed with
_ATTENTION_BACKWARD = re.compile(r"(attn|attention).*_backward")


class TooCostly(Exception):
    pass


class Tally:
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


class Hollow(TorchDispatchMode):
    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.weights = {parameter.untyped_storage() for parameter in parameters}
        self.activations = Tally()
        self.of_weights = Tally()
        self._operations = 0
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
        result = self._result(operation, args, kwargs, given, storages)
        of_weights = storages and all(one in self.weights or one in self.of_weights.storages for one in storages)
        for tensor in _listed(result):
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage() not in storages:
                (self.of_weights if of_weights else self.activations).add(tensor.untyped_storage())
        if _ATTENTION_BACKWARD.search(operation.name()):
            self.activations.change(workspace := _attention_workspace(query=args[1], key=args[2]))
            self.activations.change(-workspace)
        return result

    def new(self, like: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
        if not (like.is_floating_point() or like.is_complex()):
            return tensor.zero_()  # such as a router's choice of experts, which must be a valid one
        self._hollow.add(tensor.untyped_storage())
        return tensor

    def _result(self, operation: Any, args: Any, kwargs: Any, given: list[Any], storages: list[Any]) -> Any:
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
        if isinstance(shapes, torch.Tensor):
            return self.new(shapes)
        return type(shapes)(shape if shape is None else self.new(shape) for shape in shapes)

    def _with_values(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() > MOST_VALUES:
            raise TooCostly
        return torch.zeros_like(tensor) if tensor.untyped_storage() in self._hollow else tensor


def _attention_workspace(query: torch.Tensor, key: torch.Tensor) -> int:
    """Flash attention adds the queries' gradient up in fp32, and has those of shared keys and values for each head."""
    return query.numel() * 4 + (2 * query.nbytes if key.numel() < query.numel() else 0)


def _listed(value: Any) -> Iterable[Any]:
    return (len(value), *value) if isinstance(value, list | tuple) else (value,)


def _described(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else (type(value), value)


def as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_meta(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, as_meta, (args, kwargs))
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
