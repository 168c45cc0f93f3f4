"""Loads models straight into partitions. Rank 0 reads one tensor at a time, and every rank keeps its slice."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from zlaunch.models.component import Component
from zlaunch.zero import group
from zlaunch.zero.internals import is_partitioned
from zlaunch.zero.internals.stage import Stage


class Rounded(NamedTuple):
    component: Component
    parameter: nn.Parameter
    shape: torch.Size  # before it was partitioned


def load_models(
    stage: Stage, components: Iterable[Component], config: dict[str, Any], device: torch.device, dtype: torch.dtype
) -> list[Rounded]:
    """Returns the stored parameters that had to take a narrower type than their own, for `unround_masters`."""
    rounded = []
    placed: set[torch.Tensor] = set()
    # DeepSpeed keeps the parameters that train in one buffer of one type, if they are offloaded or whole.
    one_type = "offload_param" in config["zero_optimization"] or config["zero_optimization"]["stage"] < 3
    for component in components:
        for parameter in component.module.parameters():
            if parameter in placed or is_partitioned(parameter):
                continue  # It is shared with an earlier model.
            # A new adapter computes in the training type too. Its fp32 master copy is the one that is saved.
            casts = parameter.requires_grad and (one_type or parameter not in component.origins)
            if casts and parameter in component.origins and parameter.itemsize > dtype.itemsize:
                rounded.append(Rounded(component, parameter, parameter.shape))
            parameter.data = _initial_value(component, parameter, device, dtype if casts else parameter.dtype)
            stage.place(parameter)
            placed.add(parameter)
            group.catch_up(device)
        _replicate(component, component.module.buffers(), device)
    return rounded


def unround_masters(stage: Stage, rounded: Iterable[Rounded], device: torch.device) -> None:
    """DeepSpeed has made its fp32 master copies from the rounded values. This starts them from the stored ones."""
    for component, parameter, shape in rounded:
        stored = torch.empty(shape, dtype=torch.float32, device=device)
        if dist.get_rank() == 0:
            stored.copy_(component.read(component.origins[parameter]))
        dist.broadcast(stored, src=0)
        piece = stage.piece(parameter)
        piece.view(stage.masters()[piece.master]).copy_(stored.view(-1)[piece.elements.start : piece.elements.stop])
        group.catch_up(device)


def load_whole(component: Component, device: torch.device) -> None:
    """Gives every rank all of a frozen model. DeepSpeed never sees it, so the ranks may call it as they like."""
    module = component.module.eval()
    _replicate(component, (*module.parameters(), *module.buffers()), device)


def _replicate(component: Component, tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """The tensors keep their own types: RoPE's frequencies must stay fp32."""
    for tensor in tensors:
        tensor.data = _initial_value(component, tensor, device, tensor.dtype)
        if tensor.numel():
            dist.broadcast(tensor.data.view(-1).view(torch.uint8), src=0)


def _initial_value(
    component: Component, tensor: torch.Tensor, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    if dist.get_rank() != 0:
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    value = component.read(component.origins[tensor]) if tensor in component.origins else tensor.data
    return value.to(device, dtype).contiguous()
