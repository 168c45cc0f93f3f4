"""Proves that all ranks call the same modules. Where they do not, ZeRO-3 hangs, or mixes up weights in silence."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from deepspeed.utils import z3_leaf_module
from torch import nn

from zlaunch.compat.pytorch import is_in_backward_pass
from zlaunch.errors import ZlaunchError
from zlaunch.zero.exchange import gather

Value = TypeVar("Value")

_RULE = "Every rank must make each call of the session, with the same examples."


class Lockstep:
    """Before a module's weights are gathered, the ranks compare its number. That is one tiny collective a call."""

    def __init__(self, root: nn.Module, timeout_seconds: int) -> None:
        # A group of its own, so that a rank which has gone astray meets no other collective there.
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))
        self._names, self._is_inside = ["nothing more"], False
        for name, module in _gathering(root):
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
            calls = gather(call, self._group)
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


def _gathering(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The leaves, and the modules outside them that have weights of their own."""
    leaf = None
    for name, module in root.named_modules():
        if leaf and name.startswith(leaf):
            continue
        if z3_leaf_module(module):
            leaf = f"{name}."
            yield name, module
        elif any(True for _ in module.parameters(recurse=False)):
            yield name, module
