"""Flat parameters: DeepSpeed gathers, reduces and updates one tensor in place of a block's many.

The models keep their own parameters, as views of it. Those get ordinary gradients, which are joined once the backward
pass has left the block.
"""

import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import nn

ALIGNMENT = 16  # bytes; cuBLAS's fastest kernels need it, and those of quantized weights may too


class Flat(nn.Parameter):
    """The `members`, end to end. While it is partitioned, they are NaN in their full shapes."""

    def __new__(cls, members: Sequence[nn.Parameter], dtype: torch.dtype, device: torch.device) -> "Flat":
        size = sum(_aligned(member.numel(), dtype) for member in members)
        flat: Any = super().__new__(cls, torch.zeros(size, dtype=dtype, device=device), members[0].requires_grad)
        return flat

    def __init__(self, members: Sequence[nn.Parameter], dtype: torch.dtype, device: torch.device) -> None:
        self.size_in_all = len(self)
        starts = itertools.accumulate((_aligned(member.numel(), dtype) for member in members), initial=0)
        self.places = {one: range(start, start + one.numel()) for one, start in zip(members, starts, strict=False)}
        missing = torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)
        self._placeholders = [missing.expand(member.shape) for member in members]
        self._layouts = [(one.shape, _strides(one.shape), place.start) for one, place in self.places.items()]
        zero = torch.zeros((), dtype=dtype, device=device)
        self._gaps = [zero.expand(_aligned(member.numel(), dtype) - member.numel()) for member in members]
        self._anchor: torch.Tensor | None = None

    @property
    def ds_status(self) -> ZeroParamStatus:
        """As for any parameter, it exists only once DeepSpeed has partitioned this."""
        return self._status

    @ds_status.setter
    def ds_status(self, status: ZeroParamStatus) -> None:
        """DeepSpeed sets this after every gather and release, by whichever path."""
        self._status = status
        if status == ZeroParamStatus.AVAILABLE:
            self.bind()
        elif status == ZeroParamStatus.NOT_AVAILABLE:
            self.release()

    def bind(self) -> None:
        """Makes the members views of the values that this has now."""
        for member, view in self.views(self.data):
            member.data = view

    def release(self) -> None:
        for member, placeholder in zip(self.places, self._placeholders, strict=True):
            member.data = placeholder

    def views(self, values: torch.Tensor) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """Each member, with its part of anything that is laid out like this."""
        offset = values.storage_offset()
        for member, (shape, strides, start) in zip(self.places, self._layouts, strict=True):
            yield member, values.as_strided(shape, strides, offset + start)

    def anchor(self) -> torch.Tensor:
        """An empty tensor, whose backward pass gives this the members' gradients. Autograd waits for all its uses."""
        if self._anchor is None:
            self._anchor = _Join.apply(self)
        return self._anchor

    def take_gradients(self) -> torch.Tensor:
        """A member that this rank did not use, such as an expert, has a gradient of 0. So all ranks reduce alike."""
        self._anchor = None
        parts = []
        for member, gap in zip(self.places, self._gaps, strict=True):
            gradient, member.grad = member.grad, None
            parts.append(gap.new_zeros(member.numel()) if gradient is None else gradient.reshape(-1))
            if len(gap):
                parts.append(gap)
        return torch.cat(parts)


def _aligned(size: int, dtype: torch.dtype) -> int:
    return math.ceil(size * dtype.itemsize / ALIGNMENT) * ALIGNMENT // dtype.itemsize


def _strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def give_watchable_inputs(block: nn.Module, trains: bool) -> None:
    """The end of a block's backward pass shows only in the gradient of a positional input. Register this first."""
    block.register_forward_pre_hook(partial(_watchable, inspect.signature(block.forward), trains), with_kwargs=True)


def join_gradients(block: nn.Module, flats: Sequence[Flat]) -> None:
    """Has each backward pass give the flats their gradients, after the block's last use in it.

    torch's backward hook needs the gradient to come through what the block returned, and a hidden state that
    transformers has recorded goes around that. It also fires for each use of a looped block.
    """

    def tie(_block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        places = [at for at, value in enumerate(args) if isinstance(value, torch.Tensor) and value.requires_grad]
        if not places or not torch.is_grad_enabled():
            return None
        anchors = [flat.anchor() for flat in flats]
        tied = dict(zip(places, _Tie.apply(len(anchors), *anchors, *(args[at] for at in places)), strict=True))
        return tuple(tied.get(at, value) for at, value in enumerate(args))

    block.register_forward_pre_hook(torch.compiler.disable(tie))


def _watchable(signature: inspect.Signature, trains: bool, _block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled():
        return None
    if not args:
        bound = signature.bind(**kwargs)
        args, kwargs = bound.args, bound.kwargs
    floats = (at for at, value in enumerate(args) if isinstance(value, torch.Tensor) and value.is_floating_point())
    if trains and (first := next(floats, None)) is not None and not args[first].requires_grad:
        args = (*args[:first], args[first].detach().requires_grad_(), *args[first + 1 :])
    return args, kwargs


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, flat: Flat) -> torch.Tensor:
        context.take_gradients = flat.take_gradients
        return flat.new_empty(0)

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> Any:
        return context.take_gradients()


class _Tie(torch.autograd.Function):
    """Passes a block's inputs through, and makes the anchors before them wait for their gradients.

    Autograd runs later operations first, so by then the block's weights have theirs.
    """

    @staticmethod
    def forward(context: Any, anchors: int, *tensors: torch.Tensor) -> Any:
        context.set_materialize_grads(False)
        # With None for a gradient, an anchor could run on the CPU's thread, beside the GPU's.
        context.of_anchors = [anchor.detach() for anchor in tensors[:anchors]]
        return tuple(tensor.detach() for tensor in tensors[anchors:])

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return None, *context.of_anchors, *gradients
