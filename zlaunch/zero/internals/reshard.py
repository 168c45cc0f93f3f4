"""Loads a stage 3 checkpoint of DeepSpeed's on another number of ranks than wrote it."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zlaunch.errors import ZlaunchError, some_of
from zlaunch.weights.pickles import Lazy, outline
from zlaunch.weights.source import UnreadableWeights
from zlaunch.weights.zero_shards import ZeroShards
from zlaunch.zero.internals import whole

_FIRST_MODEL_FILE = "zero_pp_rank_0_mp_rank_00_model_states.pt"


def ranks_that_wrote(folder: Path) -> int | None:
    """None unless it is a checkpoint of stage 3 that can be read safely."""
    try:
        return outline(folder / _FIRST_MODEL_FILE)["dp_world_size"]
    except UnreadableWeights:
        return None


def load_resharded(engine: Any, folder: Path, with_optimizer: bool) -> dict[str, Any]:
    """Returns the first rank's state, with any of the script's own."""
    shards, state = ZeroShards(folder), outline(folder / _FIRST_MODEL_FILE)
    optimizer = engine.optimizer
    trained = {engine.param_names[parameter]: parameter for group in optimizer.fp16_groups for parameter in group}
    shapes = {name: tuple(shape) for group in state["param_shapes"] for name, shape in group.items()}
    if differing := shapes.items() ^ {name: tuple(parameter.ds_shape) for name, parameter in trained.items()}.items():
        raise ZlaunchError(f"{folder} trained other weights than this script does: {some_of(sorted(dict(differing)))}.")

    optimizer.checkpoint_event_prologue()
    files = [next(folder.glob(f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")) for rank in range(shards.ranks)]
    saved = {file: outline(file)["optimizer_state_dict"] for file in files}
    for name, group, start in _places(shapes, saved[files[0]]["fp32_flat_groups"], shards.ranks):
        parameter = trained[name]
        index, offset, size = optimizer.grad_position[optimizer.get_param_id(parameter)]
        master = optimizer.fp32_partitioned_groups_flat[index]
        weights = [Lazy(file, own["fp32_flat_groups"][group]) for file, own in saved.items()]
        master.data[offset : offset + size] = _own_slice(weights, start, parameter.ds_numel)
        states = [own["optimizer_state_dict"]["state"].get(group, {}) for own in saved.values()]
        target = optimizer.optimizer.state[master]
        for key, value in states[0].items() if with_optimizer else ():
            if not torch.is_tensor(value):
                target[key] = value
            elif not value.ndim:
                is_fused = any(optimizer.optimizer.defaults.get(option) for option in ("fused", "capturable"))
                target[key] = Lazy(files[0], value).read().to(master.device if is_fused else "cpu")
            elif value.shape == weights[0].meta.shape and value.is_floating_point():
                if key not in target:
                    target[key] = torch.zeros_like(master)
                moments = [Lazy(file, own[key]) for file, own in zip(files, states, strict=True)]
                target[key][offset : offset + size] = _own_slice(moments, start, parameter.ds_numel)
            else:
                raise ZlaunchError(
                    f"The optimizer's `{key}` in {folder} is tied to the {shards.ranks} ranks that wrote it. Resume on "
                    "as many, or start a new run from the weights, which `zlaunch export` gives."
                )
    for index in range(len(optimizer.fp32_partitioned_groups_flat)):
        optimizer._reassign_or_swap_out_partitioned_parameters(index)
    for name, parameter in engine.module.named_parameters():
        if name in shards.layout and name not in trained:
            whole.write(parameter, shards.read(name))
    for name, buffer in engine.module.named_buffers():
        if name in shards.layout:
            buffer.copy_(shards.read(name))
    get_accelerator().synchronize()  # the stream that gathers does not wait for the one that wrote
    optimizer.checkpoint_event_epilogue()

    if with_optimizer:
        stored_groups = saved[files[0]]["optimizer_state_dict"]["param_groups"]
        for own, stored in zip(optimizer.optimizer.param_groups, stored_groups, strict=True):
            own.update({key: value for key, value in stored.items() if key in ("lr", "initial_lr")})
        if engine.lr_scheduler:
            engine.lr_scheduler.load_state_dict(state["lr_scheduler"])
    for counter in ("global_steps", "global_samples", "skipped_steps"):
        setattr(engine, counter, state[counter])
    return state


def _places(shapes: dict[str, Any], flats: list[torch.Tensor], ranks: int) -> Iterator[tuple[str, int, int]]:
    """Each parameter's flat tensor in a rank's file, and its start there."""
    group = start = 0
    for name, shape in shapes.items():
        while start == len(flats[group]):
            group, start = group + 1, 0
        yield name, group, start
        start += math.ceil(math.prod(shape) / ranks)


def _own_slice(flats: list[Lazy], start: int, elements: int) -> torch.Tensor:
    """`flats` are by the ranks that wrote them."""
    size, stored_size = math.ceil(elements / dist.get_world_size()), math.ceil(elements / len(flats))
    values, first = torch.zeros(size), dist.get_rank() * size
    for rank, flat in enumerate(flats):
        low, high = max(first, rank * stored_size), min(first + size, (rank + 1) * stored_size, elements)
        if low < high:
            flat.read_into(values[low - first : high - first], start + low - rank * stored_size)
    return values
