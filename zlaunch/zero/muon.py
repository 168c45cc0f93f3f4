"""Muon. The momentum stays partitioned, and each matrix goes whole to one rank, where torch orthogonalizes it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zlaunch.spec.optimizer import check_muon_has_work
from zlaunch.zero.internals.stage import Stage
from zlaunch.zero.mesh import all_to_all
from zlaunch.zero.sharded import Hybrid

MOMENTUM = 0.95  # torch's default, as is Nesterov's form


class Muon(Hybrid):
    def attach(self, stage: Stage, shapes: Mapping[nn.Parameter, torch.Size], device: torch.device) -> None:
        super().attach(stage, shapes, device)
        check_muon_has_work(len(self.pieces))  # A script's models are in no plan.
        lengths = torch.tensor([len(piece.elements) for piece in self.pieces.values()], device=device)
        # NCCL allocates its buffers for this collective at the first call. By step 1, torch may hold all the memory.
        each = [len(lengths)] * dist.get_world_size()
        by_rank = all_to_all(lengths.repeat(len(each)), each, each).view(len(each), -1)
        self._lengths = dict(zip(self.pieces, by_rank.T.tolist(), strict=True))  # of each rank's piece
        self._momenta: dict[torch.Tensor, torch.Tensor] = {}  # by master

    def update(self, master: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        momentum = self._momentum(master).lerp_(gradient, 1 - MOMENTUM)
        master.mul_(1 - group["lr"] * group["weight_decay"])
        # The ranks take a matrix each, and wait the least for each other if those are of one size.
        matrices = sorted(self.taken[master], key=lambda matrix: self.shapes[matrix].numel())
        ranks = dist.get_world_size()
        for start in range(0, len(matrices), ranks):
            self._update_one_each(matrices[start : start + ranks], gradient, momentum, group["lr"])

    def read(self, kind: str, parameter: nn.Parameter) -> torch.Tensor:
        momentum = self.pieces[parameter].view(self._momentum(self.master_of(parameter)))
        return momentum if kind == "exp_avg" else torch.zeros(()).expand(len(momentum))  # It has no second moment.

    def write(self, parameter: nn.Parameter, stored: Callable[[str], torch.Tensor], updates: int) -> None:
        self.read("exp_avg", parameter).copy_(stored("exp_avg"))

    def _momentum(self, master: torch.Tensor) -> torch.Tensor:
        if master not in self._momenta:
            self._momenta[master] = torch.zeros_like(master)
        return self._momenta[master]

    def _update_one_each(
        self, matrices: list[nn.Parameter], gradient: torch.Tensor, momentum: torch.Tensor, rate: float
    ) -> None:
        """Rank n gets the nth matrix, if there is one, and every rank gets its piece of each change back."""
        pieces = [self.pieces[matrix] for matrix in matrices]
        ranks = dist.get_world_size()
        own = matrices[dist.get_rank()] if dist.get_rank() < len(matrices) else None
        held = [len(piece.elements) for piece in pieces] + [0] * (ranks - len(pieces))
        owned = [0] * ranks if own is None else self._lengths[own]
        # torch orthogonalizes in bf16, so nothing is lost by sending that.
        values = torch.cat([piece.view(gradient).lerp(piece.view(momentum), MOMENTUM).bfloat16() for piece in pieces])
        values = all_to_all(values.to(self.device), held, owned)
        values = values.float() if own is None else _change(values.view(self.shapes[own]), rate).flatten()
        changes = all_to_all(values, owned, held).to(gradient.device).split(held)
        for matrix, piece, change in zip(matrices, pieces, changes, strict=False):
            piece.view(self.master_of(matrix)).add_(change)


def _change(direction: torch.Tensor, rate: float) -> torch.Tensor:
    """What torch's Muon adds to a matrix, or to each of a stack. It is scaled so that AdamW's rates suit it."""
    change = torch.zeros_like(direction, dtype=torch.float32)
    shape = (-1, *direction.shape[-2:])
    matrices = change.view(shape).unbind()
    for matrix, gradient in zip(matrices, direction.view(shape), strict=True):
        matrix.grad_dtype = gradient.dtype
        matrix.grad = gradient
    torch.optim.Muon(matrices, rate, weight_decay=0, momentum=0, nesterov=False, adjust_lr_fn="match_rms_adamw").step()
    return change
