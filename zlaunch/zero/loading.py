"""Loads models straight into partitions. Rank 0 reads one block at a time, and every rank keeps its slice."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from zlaunch.models.component import Component
from zlaunch.zero import group
from zlaunch.zero.internals.flats import Flat
from zlaunch.zero.internals.stage import Stage


class Rounded(NamedTuple):
    component: Component
    parameter: nn.Parameter
    shape: torch.Size  # before it was partitioned


def load_models(
    stage: Stage,
    components: Iterable[Component],
    config: dict[str, Any],
    device: torch.device,
    dtype: torch.dtype,
    group_of: Mapping[nn.Parameter, Hashable],
) -> list[Rounded]:
    """Returns the stored parameters that had to take a narrower type than their own, for `unround_masters`.

    `group_of` gives the optimizer's group of each parameter that trains.
    """
    rounded = []
    placed: set[torch.Tensor] = set()  # One may be shared with an earlier model.
    block_of = {parameter: block for block in stage.flats for parameter in block.parameters()}
    # DeepSpeed keeps the parameters that train in one buffer of one type, if they are offloaded or whole.
    one_type = "offload_param" in config["zero_optimization"] or config["zero_optimization"]["stage"] < 3
    for component in components:
        types = {}
        for parameter in (one for one in component.module.parameters() if one not in placed):
            # A new adapter computes in the training type too. Its fp32 master copy is the one that is saved.
            casts = parameter.requires_grad and (one_type or parameter not in component.origins)
            if casts and parameter in component.origins and parameter.itemsize > dtype.itemsize:
                rounded.append(Rounded(component, parameter, parameter.shape))
            types[parameter] = dtype if casts else parameter.dtype
        placed.update(types)
        for block, found in itertools.groupby(types, block_of.get):
            parameters = list(found)
            if block is not None:
                by_kind = defaultdict(list)
                for parameter in filter(stage.takes, parameters):
                    by_kind[types[parameter], group_of.get(parameter)].append(parameter)
                for (kind, _), members in by_kind.items():
                    stage.add_flat(block, Flat(members, kind, device))
            _load(stage, component, {parameter: types[parameter] for parameter in parameters}, device)
        _replicate(component, component.module.buffers(), device)
    return rounded


def _load(stage: Stage, component: Component, types: dict[nn.Parameter, torch.dtype], device: torch.device) -> None:
    """Loads a block, or what lies between two. The order is the model's, since codes and scales come from one read."""
    flats = [holder for holder in stage.holders(types) if isinstance(holder, Flat)]
    views = {member: view for flat in flats for member, view in flat.views(flat.data)}
    for parameter, dtype in types.items():
        if parameter in views:
            _fill(component, parameter, views.pop(parameter))
        elif stage.takes(parameter):
            parameter.data = _fill(component, parameter, torch.empty(parameter.shape, dtype=dtype, device=device))
            stage.place(parameter)
            group.catch_up(device)
        else:
            _replicate(component, [parameter], device)
    for flat in flats:
        flat.release()
        stage.place(flat)
    group.catch_up(device)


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
        tensor.data = _fill(component, tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device=device))
        if tensor.numel():
            dist.broadcast(tensor.data.view(-1).view(torch.uint8), src=0)


def _fill(component: Component, tensor: torch.Tensor, room: torch.Tensor) -> torch.Tensor:
    """On rank 0, puts the tensor's first values into `room`. Returns that."""
    if dist.get_rank() == 0:
        room.copy_(component.read(component.origins[tensor]) if tensor in component.origins else tensor.data)
    return room
