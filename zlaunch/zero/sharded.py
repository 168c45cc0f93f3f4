"""Optimizers that know how ZeRO lays the weights out.

DeepSpeed calls `step` for one or more of a rank's flat masters at a time, in one order on all ranks. Each then has its
unscaled and clipped gradient, and is in the `params` of its group.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from zlaunch.spec.schema import TrainSpec
from zlaunch.zero.internals.stage import Stage
from zlaunch.zero.optimizers import Groups, settings_of


class Sharded(torch.optim.Optimizer):
    """An optimizer that needs more than a flat slice, such as a weight's shape or a sum over all ranks."""

    def attach(self, stage: Stage, shapes: Mapping[nn.Parameter, torch.Size], device: torch.device) -> None:
        """Called on all ranks, once the engine has started. `device` is the one for collectives."""
        self.stage = stage
        self.shapes = shapes
        self.device = device
        self.scalars: dict[str, float] = {}  # the state that is the same for all weights, which checkpoints keep


class Hybrid(Sharded, torch.optim.AdamW, ABC):
    """Updates the weights that its row `takes`, each by itself, and keeps their state. AdamW has all the others."""

    def __init__(self, groups: Groups, train: TrainSpec) -> None:
        super().__init__(groups, lr=0.0, fused=True, **settings_of(train))
        self._taken = {holder for group in groups if group["is_taken"] for holder in group["params"]}

    def attach(self, stage: Stage, shapes: Mapping[nn.Parameter, torch.Size], device: torch.device) -> None:
        super().attach(stage, shapes, device)
        self.pieces = {one: stage.piece(one) for one in shapes if stage.holder(one) in self._taken}
        self.taken: dict[torch.Tensor, list[nn.Parameter]] = {}  # by master
        for parameter in self.pieces:
            self.taken.setdefault(self.master_of(parameter), []).append(parameter)

    def master_of(self, parameter: nn.Parameter) -> torch.Tensor:
        return self.stage.masters()[self.pieces[parameter].master]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups = self.param_groups
        for group in groups:
            for master in group["params"] if group["is_taken"] else ():
                self.update(master, master.grad, group)
        self.param_groups = [group for group in groups if not group["is_taken"]]
        super().step()
        self.param_groups = groups

    @abstractmethod
    def update(self, master: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        """Updates this rank's pieces of the parameters in `taken[master]`."""

    @abstractmethod
    def read(self, kind: str, parameter: nn.Parameter) -> torch.Tensor:
        """One kind of state for this rank's piece of a parameter, in fp32."""

    @abstractmethod
    def write(self, parameter: nn.Parameter, stored: Callable[[str], torch.Tensor], updates: int) -> None:
        """Replaces the state of this rank's piece. `stored` reads each kind from a checkpoint."""
