"""Proves, before step 1, that every model is in the one engine and that the ranks agree."""

import gc
import itertools
from typing import Any

import torch.distributed as dist
from torch import nn

from zlaunch.errors import ZlaunchError, some_of
from zlaunch.zero.internals import is_partitioned, optimized_parameters


def check_ranks_agree(root: nn.Module) -> None:
    """Call it before partitioning: after that, a difference is a hang or mixed-up weights."""
    own = [
        f"{name} {tuple(tensor.shape)} {tensor.dtype} {'trained' if tensor.requires_grad else 'frozen'}"
        for name, tensor in itertools.chain(root.named_parameters(), root.named_buffers())
    ]
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    for rank, theirs in enumerate(everyones):
        for expected, found in itertools.zip_longest(everyones[0], theirs, fillvalue="nothing"):
            if expected != found:
                raise ZlaunchError(
                    f"The ranks built different models: rank 0 has {expected} where rank {rank} has {found}. "
                    "Build the same models, in the same order, on every rank."
                )


def check_engine(engine: Any) -> None:
    parameters = dict(engine.module.named_parameters())
    if whole := [name for name, parameter in parameters.items() if not is_partitioned(parameter)]:
        raise ZlaunchError(f"These parameters are not partitioned: {some_of(whole)}. Add them before `prepare`.")
    optimized = optimized_parameters(engine)
    if strays := [
        name for name, parameter in parameters.items() if parameter.requires_grad != (parameter in optimized)
    ]:
        raise ZlaunchError(f"The optimizer and requires_grad disagree on {some_of(strays)}. Freeze before `prepare`.")
    if outside := _partitioned_outside(set(parameters.values())):
        raise ZlaunchError(
            f"{some_of(outside)} is partitioned but not in the engine, so its weights would be empty when it runs. "
            "Prepare it together with the other models."
        )


def check_gradients_were_reduced(trained: dict[str, nn.Parameter]) -> None:
    """DeepSpeed takes each gradient away as it reduces it. One that is left would be dropped in silence."""
    if left := [name for name, parameter in trained.items() if parameter.grad is not None]:
        raise ZlaunchError(
            f"The gradients of {some_of(left, 2)} were not reduced, so they would not train. "
            "Each of the model's blocks must take a floating-point tensor as an argument of its own."
        )


def _partitioned_outside(inside: set[nn.Parameter]) -> list[str]:
    gc.collect()
    # `type`, since isinstance would wake the lazy modules and proxies among all objects.
    modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]
    holders = [m for m in modules if any(is_partitioned(p) and p not in inside for p in m.parameters())]
    children = {id(child) for holder in holders for child in holder.children()}
    return sorted(type(holder).__name__ for holder in holders if id(holder) not in children)
