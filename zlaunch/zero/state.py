"""All that training has changed on one rank, as slices by parameter name. Nothing is gathered."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zlaunch.weights.checkpoint import Checkpoint, Counters, Kind, Slices, span
from zlaunch.zero import internals
from zlaunch.zero.average import MovingAverage

MOMENTS: tuple[Kind, ...] = ("exp_avg", "exp_avg_sq")


@dataclass
class State:
    engine: Any
    trained: Mapping[str, nn.Parameter]
    shapes: dict[str, torch.Size]  # of the whole parameters
    average: MovingAverage | None
    has_moments: bool
    updates: int = 0
    overflows: int = 0  # in a row

    def counters(self) -> Counters:
        scale = internals.loss_scale_state(self.engine)
        return Counters(updates=self.updates, overflows=self.overflows, loss_scale=scale)

    def slices(self) -> Slices:
        """Views, without the padding. There must have been an update."""
        flats: dict[Kind, list[torch.Tensor]] = {"weights": internals.master_slices(self.engine)}
        if self.has_moments:
            flats |= {kind: [state[kind] for state in internals.adam_states(self.engine)] for kind in MOMENTS}
        if self.average:
            flats["ema"] = self.average.slices
        return {
            kind: {
                name: internals.slice_within(self.engine, pieces, parameter)[: len(self._span(name))]
                for name, parameter in self.trained.items()
            }
            for kind, pieces in flats.items()
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.check_shapes(self.shapes)
        counters = checkpoint.manifest.counters
        self.updates, self.overflows = counters.updates, counters.overflows
        internals.set_loss_scale_state(self.engine, counters.loss_scale)
        if self.has_moments:
            for state, flat in zip(
                internals.adam_states(self.engine), internals.master_slices(self.engine), strict=True
            ):
                state["step"] = flat.new_tensor(self.updates)
                state.update({kind: torch.zeros_like(flat) for kind in MOMENTS})
        for kind, slices in self.slices().items():
            for name, own in slices.items():
                own.copy_(checkpoint.read(kind, name, self._span(name)))
        internals.compute_with_masters(self.engine)

    def _span(self, name: str) -> range:
        return span(self.shapes[name].numel(), dist.get_rank(), dist.get_world_size())
