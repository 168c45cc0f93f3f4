"""Proves that a module treats each token alone, by following its forward pass with a stand-in for its input.

The stand-in allows only operations on single values, and along the last dimension. It has no shape and no values, so
no branch and no position can depend on them. A class's name would prove nothing: RWKV's "feed-forward" shifts tokens.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from zlaunch.compat.pytorch import tree_leaves
from zlaunch.models.quantized import QuantizedLinear

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
_NAMES = """
clamp clip contiguous div dropout erf exp expm1 float gelu mish neg relu rsqrt sigmoid silu softplus sqrt square tanh to
type_as
"""
_ON_SINGLE_VALUES = frozenset([*_ARITHMETIC, *_NAMES.split()])
_LINEAR_LAYERS = (nn.Linear, Conv1D, QuantizedLinear)


def is_linear(module: nn.Module) -> bool:
    """Whether this is a linear layer, with or without an adapter. A subclass may compute anything."""
    return type(module.get_base_layer() if isinstance(module, BaseTunerLayer) else module) in _LINEAR_LAYERS


def is_per_token(module: nn.Module) -> bool:
    """Whether the module maps one tensor to one, and each token's result depends on that token alone."""
    try:
        return all(isinstance(_follower(module, training)(_Tokens()), _Tokens) for training in (True, False))
    except Exception:  # The module's code can fail in any way on what is no tensor.
        return False


def _follower(module: nn.Module, training: bool) -> Any:
    """What stands for a module while it is followed. No hook runs, and no faster kernel that replaces its forward."""
    if is_linear(module):
        return _checked
    if isinstance(module, nn.ModuleList):
        return [_follower(layer, training) for layer in module]
    if type(module) is nn.Sequential:
        return partial(_in_turn, [_follower(layer, training) for layer in module])
    twin = copy.copy(module)
    vars(twin).update({name: _follower(child, training) for name, child in module.named_children()}, training=training)
    return partial(type(module).forward, twin)


def _in_turn(layers: list[Callable[[Any], Any]], tokens: Any) -> Any:
    for layer in layers:
        tokens = layer(tokens)
    return tokens


def _checked(tokens: Any) -> "_Tokens":
    if not isinstance(tokens, _Tokens):
        raise TypeError("a layer was given something other than the tokens")
    return tokens


def _operate(name: str, *args: Any, **kwargs: Any) -> Any:
    tokens = _Tokens()
    # A tensor with more dimensions might hold a value for each position.
    if all(one.ndim <= 1 for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)):
        if name in _ON_SINGLE_VALUES:
            return tokens
        if name == "where" and len(args) == 3:
            return tokens
        if name in ("min", "max") and isinstance(_argument(args, kwargs, 1, "other"), torch.Tensor):
            return tokens
        if name == "mean" and _argument(args, kwargs, 1, "dim") == -1 and _argument(args, kwargs, 2, "keepdim"):
            return tokens
        if name == "chunk" and _argument(args, kwargs, 2, "dim") == -1:
            return (tokens,) * _argument(args, kwargs, 1, "chunks")
        if name in ("layer_norm", "rms_norm") and len(_argument(args, kwargs, 1, "normalized_shape")) == 1:
            return tokens
    raise TypeError(f"{name} may mix tokens")


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, name: str) -> Any:
    return args[place] if place < len(args) else kwargs.get(name)


class _Tokens:
    """Stands for a tensor whose last dimension is a token's."""

    dtype = torch.float32
    device = torch.device("cpu")

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _operate(function.__name__.strip("_"), *args, **kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in (*_ON_SINGLE_VALUES, "mean", "chunk"):
            raise AttributeError(name)
        return partial(_operate, name, self)

    def __bool__(self) -> bool:
        raise TypeError("a branch depends on the tokens")


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "gt", "lt"):
    setattr(_Tokens, f"__{_name}__", lambda *operands: _operate("add", *operands))
