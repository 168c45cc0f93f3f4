"""Keeps autograd from holding on to gathered weights.

An operation may save a view of a weight for the backward pass, as a linear layer does its transpose. That view would
keep the gathered storage alive after DeepSpeed has released it, and by the end of the pass the whole model's.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from zlaunch.compat.pytorch import all_gather_single, version_of, view_base
from zlaunch.zero.internals import is_partitioned


class _ViewOfWeight(NamedTuple):
    parameter: Any
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


def saving_no_weights() -> torch.autograd.graph.saved_tensors_hooks:
    """Inside, such a view is saved as its place in the parameter, and is made again from the next gathered copy."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: torch.Tensor) -> Any:
    base = view_base(tensor)
    weight = tensor if base is None else base
    # A view that was taken of an earlier gathered copy is kept as it is.
    if is_partitioned(weight) and weight.dtype == tensor.dtype and weight.untyped_storage() is tensor.untyped_storage():
        offset = int(tensor.storage_offset() - weight.storage_offset())
        return _ViewOfWeight(weight, tensor.shape, tensor.stride(), offset)
    return tensor.detach(), version_of(tensor)


def _unpack(saved: Any) -> torch.Tensor:
    if isinstance(saved, _ViewOfWeight):
        whole = _whole(saved.parameter)
        return whole.as_strided(saved.shape, saved.stride, whole.storage_offset() + saved.offset)
    tensor, version = saved
    if version_of(tensor) != version:  # torch leaves this check to the hooks
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} that the backward pass needs has been modified by an inplace "
            "operation. Change a copy of it instead."
        )
    return tensor


def _whole(parameter: Any) -> torch.Tensor:
    if parameter.ds_status == ZeroParamStatus.AVAILABLE:
        return parameter.data
    # The gradient has come around the module's output, where DeepSpeed would have gathered its weights.
    own = parameter.ds_tensor.to(parameter.device)
    whole = own.new_empty(dist.get_world_size() * len(own))
    all_gather_single(whole, own)
    return whole
