"""Checks that every model is in the one engine, and that all ranks build and call the same modules."""

import gc
import itertools
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from zlaunch.compat.pytorch import autograd_nodes, is_in_backward_pass
from zlaunch.errors import ZlaunchError, some_of
from zlaunch.models.component import trains
from zlaunch.zero.group import all_gather_objects, new_host_group
from zlaunch.zero.internals import is_partitioned
from zlaunch.zero.internals.stage import Stage

Value = TypeVar("Value")

_RULE = "Every rank must make each call of the session, with the same examples."


def check_ranks_agree(root: nn.Module, group: Any) -> None:
    """Compares the ranks' models before partitioning. After that, a difference is a hang or mixed-up weights."""
    described = [
        f"{name} {tuple(tensor.shape)} {tensor.dtype} {'trained' if tensor.requires_grad else 'frozen'}"
        for name, tensor in itertools.chain(root.named_parameters(), root.named_buffers())
    ]
    by_rank = all_gather_objects(described, group)
    for rank, theirs in enumerate(by_rank):
        for expected, found in itertools.zip_longest(by_rank[0], theirs, fillvalue="nothing"):
            if expected != found:
                raise ZlaunchError(
                    f"The ranks built different models: rank 0 has {expected} where rank {rank} has {found}. "
                    "Build the same models, in the same order, on every rank."
                )


def check_can_be_whole(name: str, module: nn.Module, root: nn.Module) -> None:
    """A model that stays outside the engine would get no update, and would find a shared weight empty."""
    if trains(module) or set(module.parameters()) & set(root.parameters()):
        raise ZlaunchError(
            f"The {name} runs unpartitioned, since its calls differ between ranks. So it can't train, or share a "
            "weight with another model. Freeze it."
        )


def check_is_unpartitioned(root: nn.Module) -> None:
    if early := [name for name, parameter in root.named_parameters() if is_partitioned(parameter)]:
        raise ZlaunchError(f"{some_of(early)} are partitioned already. Build the models outside `deepspeed.zero.Init`.")


def check_none_is_missed(stage: Stage) -> None:
    """Each weight is partitioned, or resident by the plan."""
    missed = [
        name
        for name, parameter in stage.root.named_parameters()
        if parameter not in stage.resident and not is_partitioned(stage.holder(parameter))
    ]
    if missed:
        raise ZlaunchError(f"These parameters are not partitioned: {some_of(missed)}. Add them before `prepare`.")


def check_engine(stage: Stage) -> None:
    check_none_is_missed(stage)
    parameters = dict(stage.root.named_parameters())
    optimized = stage.optimized_parameters()
    strays = [name for name, one in parameters.items() if one.requires_grad != (stage.holder(one) in optimized)]
    if strays:
        raise ZlaunchError(f"The optimizer and requires_grad disagree on {some_of(strays)}. Freeze before `prepare`.")
    inside = set(stage.holders(parameters.values()))
    if outside := _holders(lambda parameter: is_partitioned(parameter) and parameter not in inside):
        raise ZlaunchError(
            f"{some_of(outside)} is partitioned but not in the engine, so its weights would be empty when it runs. "
            "Prepare it together with the other models."
        )


def check_gradients_were_reduced(stage: Stage, trained: dict[str, nn.Parameter]) -> None:
    """A gradient that is left unreduced would be dropped in silence."""
    if left := [name for name, parameter in trained.items() if stage.is_unreduced(parameter)]:
        raise ZlaunchError(
            f"The gradients of {some_of(left, 2)} were not reduced, so they would not train. "
            "Each of the model's blocks must be called, with a floating-point tensor as an argument of its own, before "
            "its weights are used in any other way."
        )


def check_loss(loss: torch.Tensor, stage: Stage) -> None:
    """A parameter that the loss depends on, and the engine lacks, would gather gradients and never change."""
    if not torch.is_tensor(loss) or loss.ndim or not loss.grad_fn:
        raise ZlaunchError(
            "The loss must be one number, in a tensor that comes from the models that train. Return a sum."
        )
    leaves = (getattr(node, "variable", None) for node in autograd_nodes(loss))
    inside = {*stage.root.parameters(), *stage.flat_of.values()}
    if strays := {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)} - inside:
        raise ZlaunchError(
            f"The loss depends on {some_of(_holders(strays.__contains__)) or 'a parameter'}, which is outside "
            "the engine and would not train. Name it together with the other models, or freeze it."
        )


def refuse_state_dicts(root: nn.Module) -> None:
    def refuse(name: str, *_: object) -> None:
        raise ZlaunchError(f"{name} is partitioned, so its state dict would hold empty tensors. Let zlaunch export it.")

    for name, module in root.named_modules():
        module.register_state_dict_pre_hook(partial(refuse, name))


def _holders(is_wanted: Callable[[nn.Parameter], bool]) -> list[str]:
    """The outermost modules, anywhere in this process, that have such a parameter."""
    gc.collect()
    # `type`, since isinstance would wake the lazy modules and proxies among all objects.
    modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]
    holders = [m for m in modules if any(map(is_wanted, m.parameters()))]
    children = {id(child) for holder in holders for child in holder.children()}
    return sorted(type(holder).__name__ for holder in holders if id(holder) not in children)


class Lockstep:
    """Checks that all ranks call the same modules. Where they do not, ZeRO-3 hangs, or mixes up weights in silence.

    Before a module's weights are gathered, the ranks compare its number. That is one tiny collective a call.
    """

    def __init__(self, root: nn.Module, blocks: Container[nn.Module], timeout_seconds: int) -> None:
        # A group of its own, so that a rank which has gone astray meets no other collective there.
        self._group = new_host_group(timeout_seconds)
        self._names = ["nothing more"]
        self._is_inside = False
        for name, module in _gathering(root, blocks):
            module.register_forward_pre_hook(partial(self._before, len(self._names)), prepend=True)
            self._names.append(name)

    def run(self, work: Callable[[], Value]) -> Value:
        self._is_inside = True
        value = work()
        self._is_inside = False
        self._compare(0)
        return value

    def announce(self, call: str) -> None:
        try:
            calls = all_gather_objects(call, self._group)
        except RuntimeError as error:
            raise ZlaunchError(
                f"Rank {dist.get_rank()} calls {call}, and another rank does not. {_RULE}\n{error}"
            ) from error
        for rank, theirs in enumerate(calls):
            if theirs != calls[0]:
                raise ZlaunchError(f"Rank 0 calls {calls[0]} where rank {rank} calls {theirs}. {_RULE}")

    def _before(self, number: int, _module: nn.Module, _inputs: Any) -> None:
        if is_in_backward_pass():
            return
        if not self._is_inside:
            raise ZlaunchError(
                f"{self._names[number]} was called outside the engine, where its weights are empty. "
                "Call it within the loss, or within `run`."
            )
        self._compare(number)

    def _compare(self, number: int) -> None:
        numbers = torch.empty(dist.get_world_size(), dtype=torch.long)
        dist.all_gather(list(numbers.split(1)), torch.tensor([number]), self._group)
        for rank, theirs in enumerate(numbers.tolist()):
            if theirs != numbers[0]:
                raise ZlaunchError(
                    f"Rank 0 calls {self._names[numbers[0]]} where rank {rank} calls {self._names[theirs]}. Every rank "
                    "must call the same modules in the same order: run them all, and multiply by 0 what is not wanted."
                )


def _gathering(root: nn.Module, blocks: Container[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The modules that ZeRO-3 gathers for: the blocks, and the modules outside them that have weights of their own."""
    block = None
    for name, module in root.named_modules():
        if block and name.startswith(block):
            continue
        if module in blocks:
            block = f"{name}."
            yield name, module
        elif any(True for _ in module.parameters(recurse=False)):
            yield name, module
