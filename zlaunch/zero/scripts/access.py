"""Notices where a script's own code touches a partitioned parameter, as through `.data`, an index or a formula.

Such a parameter is an empty tensor, on which most operations succeed and do nothing.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from zlaunch.compat.pytorch import set_torch_function, tree_leaves, tree_map_only, without_torch_function
from zlaunch.zero.internals import is_partitioned, whole

# These know of partitions, and gather what they need themselves.
_LIBRARIES = ("accelerate", "bitsandbytes", "deepspeed", "peft", "transformers", "trl", "zlaunch")
_OF_THE_SHAPE = ("__len__", "dim", "ndim", "ndimension", "nelement", "numel", "shape", "size")
_VIEWS = ("H", "T", "data", "mH", "mT")
_WITHOUT_VALUES = (
    "element_size", "get_device", "is_complex", "is_floating_point", "register_hook",
    "register_post_accumulate_grad_hook", "requires_grad_",
)  # fmt: skip


class WatchedParameter(nn.Parameter):
    """The class of a partitioned parameter. While `Access` does not watch, it behaves as its base, at no cost."""

    ds_shape: torch.Size


class Access:
    def __init__(self, hold: Callable[[list[Any]], dict[int, torch.Tensor]], can_hold: Callable[[], bool]) -> None:
        """`hold` makes parameters whole, and returns the tensors that stand in for any of them, by `id`."""
        self._hold = hold
        self._can_hold = can_hold

    def watch(self, is_on: bool) -> None:
        """It is off within the engine's passes, which touch every parameter many times."""
        set_torch_function(WatchedParameter, self._call if is_on else None)

    def _call(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_torch_function():
            is_property = function.__name__ in ("__get__", "__set__")
            name = function.__self__.__name__ if is_property else function.__name__
            uses_values = name in _VIEWS if is_property else name not in _WITHOUT_VALUES
            if not (uses_values or name in _OF_THE_SHAPE) or not _is_called_by_the_script() or not self._can_hold():
                return function(*args, **kwargs)
            found = [one for one in tree_leaves((args, kwargs)) if isinstance(one, WatchedParameter)]
            found = [one for one in found if is_partitioned(one)]
            if name in _OF_THE_SHAPE and found:
                return function(torch.empty(found[0].ds_shape, device="meta"), *args[1:], **kwargs)
            masters = self._hold(found)
            if function.__name__ == "__set__":
                return function(*args, **kwargs)
            needs_graph = torch.is_grad_enabled() and name not in ("data", "detach")
            given = args[0] if args else None
            stand_in = partial(_stand_in, masters, needs_graph)
            args, kwargs = tree_map_only(WatchedParameter, stand_in, (args, kwargs))
            result = function(*args, **kwargs)
            is_in_place = name.endswith("_") and args and result is args[0]
            return given if is_in_place else result


def _stand_in(masters: dict[int, torch.Tensor], needs_graph: bool, parameter: Any) -> torch.Tensor:
    """The parameter itself is empty again by the backward pass, and must be gathered to take its gradient."""
    master = masters.get(id(parameter))
    if not (needs_graph and parameter.requires_grad and is_partitioned(parameter)):
        return parameter if master is None else master
    view = parameter.view_as(parameter)
    view.register_hook(lambda _gradient: whole.gather_in_place(parameter))
    return view if master is None else master + (view - view.detach())  # the master's values, with the view's gradient


def _is_called_by_the_script() -> bool:
    """It may be through functions of torch, but not through a module's own methods, such as `to` and `state_dict`."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("torch.nn.modules.", "torch.optim.optimizer", "torch._dynamo.")):
            return False
        if module != __name__ and (package := module.partition(".")[0]) != "torch":
            return package not in _LIBRARIES
    return False
