"""bitsandbytes' AdamW. It steps a rank's piece of each weight by itself, so that no block of 8 bits spans two."""

from collections.abc import Callable, Mapping
from typing import Any

import bitsandbytes
import torch
from torch import nn

from zlaunch.compat.moments import read_moment, write_moments
from zlaunch.zero.internals.stage import Stage
from zlaunch.zero.sharded import Hybrid

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW8bit(Hybrid):
    def attach(self, stage: Stage, shapes: Mapping[nn.Parameter, torch.Size], device: torch.device) -> None:
        super().attach(stage, shapes, device)
        self._views = {one: piece.view(self.master_of(one)) for one, piece in self.pieces.items() if piece.elements}
        settings = {name: self.defaults[name] for name in ("betas", "eps")}
        self._stock = {
            master: bitsandbytes.optim.AdamW8bit(
                [{"params": [self._views[one] for one in parameters if one in self._views]}],
                min_8bit_size=0,  # The whole tensors are large, though a piece may not be.
                **settings,
            )
            for master, parameters in self.taken.items()
        }

    def update(self, master: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        for parameter in self._views.keys() & self.taken[master]:
            self._views[parameter].grad = self.pieces[parameter].view(gradient)
        stock = self._stock[master]
        stock.param_groups[0].update(lr=group["lr"], weight_decay=group["weight_decay"])
        stock.step()
        stock.zero_grad()

    def read(self, kind: str, parameter: nn.Parameter) -> torch.Tensor:
        if parameter not in self._views:
            return torch.empty(0)
        return read_moment(self._stock[self.master_of(parameter)], self._views[parameter], MOMENTS.index(kind) + 1)

    def write(self, parameter: nn.Parameter, stored: Callable[[str], torch.Tensor], updates: int) -> None:
        if parameter in self._views:
            write_moments(self._stock[self.master_of(parameter)], self._views[parameter], map(stored, MOMENTS), updates)
