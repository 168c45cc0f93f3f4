"""All that training has changed on one rank, as slices by parameter name."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from zlaunch.weights.checkpoint import Checkpoint, Counters, Kind
from zlaunch.zero.average import MovingAverage
from zlaunch.zero.buffers import Buffers
from zlaunch.zero.internals.stage import Stage

MOMENTS: tuple[Kind, ...] = ("exp_avg", "exp_avg_sq")


@dataclass
class State:
    stage: Stage
    trained: Mapping[str, nn.Parameter]
    shapes: dict[str, torch.Size]  # of the whole parameters
    average: MovingAverage | None
    has_moments: bool
    buffers: Buffers
    updates: int = 0
    overflows: int = 0  # in a row

    @property
    def kinds(self) -> list[Kind]:
        return list(self._flats())

    @property
    def is_half_swapped(self) -> bool:
        """Whether an error came while the weights and their average were changing places."""
        return bool(self.average and self.average.is_half_swapped)

    def counters(self) -> Counters:
        return Counters(updates=self.updates, overflows=self.overflows, loss_scale=self.stage.loss_scale_state())

    def slices(self, kind: Kind) -> dict[str, torch.Tensor]:
        """Collective, and before stage 3 a copy. There must have been an update."""
        flats = self._flats()[kind]
        return {name: self.stage.stored_slice(flats, parameter) for name, parameter in self.trained.items()}

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.check_shapes(self.shapes)
        counters = checkpoint.manifest.counters
        self.updates, self.overflows = counters.updates, counters.overflows
        if counters.loss_scale:  # only a run in fp16 has one
            self.stage.set_loss_scale_state(counters.loss_scale)
        if self.has_moments:
            for state, flat in zip(self.stage.adam_states(), self.stage.masters(), strict=True):
                state["step"] = flat.new_tensor(self.updates)
                state.update({kind: torch.zeros_like(flat) for kind in MOMENTS})
        for kind, flats in self._flats().items():
            stored = kind if kind in checkpoint.manifest.kinds else "weights"  # an EMA that is new begins from them
            for name, parameter in self.trained.items():
                elements, values = self.stage.piece(flats, parameter)
                values.copy_(checkpoint.read(stored, name, elements))
        self.stage.compute_with_masters()
        has_same_ranks = checkpoint.manifest.ranks == dist.get_world_size()
        self.buffers.restore(checkpoint.buffers(dist.get_rank() if has_same_ranks else 0))

    def _flats(self) -> dict[Kind, list[torch.Tensor]]:
        flats: dict[Kind, list[torch.Tensor]] = {"weights": self.stage.masters()}
        if self.has_moments:
            flats |= {kind: [state[kind] for state in self.stage.adam_states()] for kind in MOMENTS}
        if self.average:
            flats["ema"] = self.average.slices
            if self.average.is_swapped:  # an error has ended an evaluation
                flats["weights"], flats["ema"] = flats["ema"], flats["weights"]
        return flats
