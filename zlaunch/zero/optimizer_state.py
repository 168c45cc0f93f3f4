"""The optimizer's state on one rank, as a checkpoint has it: fp32 values for each parameter, and a few scalars."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from zlaunch.errors import ZlaunchError
from zlaunch.spec.schema import TrainSpec
from zlaunch.tensors.checkpoint import Checkpoint, is_valid_kind
from zlaunch.zero.internals import step_device
from zlaunch.zero.internals.stage import Stage
from zlaunch.zero.sharded import Hybrid, Sharded


class OptimizerState:
    """It lies in tensors like `Stage.masters`, except for that of the weights which a `Hybrid` takes."""

    def __init__(self, stage: Stage, train: TrainSpec, trained: Mapping[str, nn.Parameter]) -> None:
        self._stage = stage
        self._optimizer: Any = stage.optimizer
        self._name = train.optimizer
        self._row = train.optimizer_row
        self._trained = trained
        self._taken = self._optimizer.taken if isinstance(self._optimizer, Hybrid) else {}
        self._first_settings = self._group_settings()
        self.kinds = self._row.state
        self.scalars = self._optimizer.scalars if isinstance(self._optimizer, Sharded) else {}
        for kind in self.kinds:
            if kind in ("weights", "ema") or not is_valid_kind(kind):
                raise self._unsavable(f"has state named {kind!r}, which can't name a file of its own in a checkpoint")

    def values(self, kind: str, parameter: nn.Parameter) -> torch.Tensor:
        """One kind of state, for this rank's piece of a parameter."""
        piece = self._stage.piece(parameter)
        master = self._stage.masters()[piece.master]
        if master in self._taken:
            return self._optimizer.read(kind, parameter)
        return piece.view(self._optimizer.state[master][kind])

    def restore(self, checkpoint: Checkpoint) -> None:
        stored_kinds = set(checkpoint.manifest.kinds) - {"weights", "ema"}
        if stored_kinds != set(self.kinds):
            raise ZlaunchError(
                f"{checkpoint.folder} has the optimizer state {sorted(stored_kinds)}, and {self._name} "
                f"needs {sorted(self.kinds)}. Resume with the optimizer that wrote it, or add --restart."
            )
        counters = checkpoint.manifest.counters
        self.scalars.update(counters.optimizer)
        for component in dict.fromkeys(map(_component_of, self._trained)):
            self._write(component, checkpoint.read, counters.updates - counters.idle.get(component, 0))

    def start_at_zero(self, components: Collection[str]) -> None:
        """Makes the state of models that the first update has passed over, so that a checkpoint finds it."""
        for component in components:
            self._write(component, lambda _kind, name, wanted: torch.zeros(()).expand(len(wanted)), updates=0)

    def check_is_savable(self) -> None:
        """After an update, raises unless the optimizer keeps just what its row in the registry says, and `step`."""
        for state, master in self._flat_states():
            kept = sorted(state.keys() - {"step"})
            for name in kept:
                value = state[name]
                if not (torch.is_tensor(value) and value.shape == master.shape and value.dtype == torch.float32):
                    raise self._unsavable(f"keeps `{name}`, which is not one fp32 number for each weight")
            if kept != sorted(self.kinds):
                raise ZlaunchError(
                    f"The optimizer {self._name} keeps {kept} for each weight, but its row in "
                    f"zlaunch/registry.py lists {sorted(self.kinds)}. Set its `state` to {tuple(kept)}."
                )
        if changed := self._group_settings() - self._first_settings:
            raise self._unsavable(f"keeps `{min(changed)[1]}` in its parameter groups")

    def room(self) -> list[torch.Tensor]:
        """Before the first update: tensors that take as much of the GPU's memory as the state will."""
        sizes = [(master, master.nbytes) for state, master in self._flat_states() for _ in self.kinds - state.keys()]
        sizes += [(master, math.ceil(len(master) * self._row.bytes_per_taken)) for master in self._taken]
        return [master.new_empty(size, dtype=torch.uint8) for master, size in sizes if master.is_cuda]

    def _write(self, component: str, read: Callable[..., torch.Tensor], updates: int) -> None:
        """Sets one model's state. `read` is like `Checkpoint.read`."""
        trained = {name: parameter for name, parameter in self._trained.items() if _component_of(name) == component}
        masters = {self._stage.masters()[self._stage.piece(parameter).master] for parameter in trained.values()}
        for state, master in self._flat_states():
            if master in masters:
                state["step"] = master.new_tensor(updates, device=step_device(self._optimizer, master))
                state.update({kind: torch.zeros_like(master) for kind in self.kinds if kind not in state})
        for name, parameter in trained.items():
            piece = self._stage.piece(parameter)
            stored = partial(read, name=name, wanted=piece.elements)
            if self._stage.masters()[piece.master] in self._taken:
                self._optimizer.write(parameter, stored, updates)
            else:
                for kind in self.kinds:
                    self.values(kind, parameter).copy_(stored(kind))

    def _flat_states(self) -> list[tuple[dict[str, Any], torch.Tensor]]:
        return [(state, master) for state, master in self._stage.optimizer_states() if master not in self._taken]

    def _group_settings(self) -> set[tuple[int, str, str]]:
        """What the optimizer's parameter groups hold, apart from what DeepSpeed and the engine put there."""
        return {
            (index, key, repr(value))
            for index, group in enumerate(self._optimizer.param_groups)
            for key, value in group.items()
            if key not in ("params", "lr")
        }

    def _unsavable(self, why: str) -> ZlaunchError:
        return ZlaunchError(
            f"The optimizer {self._name} {why}, so a run could not resume. A checkpoint holds only the "
            "optimizer's `step` and its element-wise tensors. Change the optimizer, or choose another."
        )


def _component_of(name: str) -> str:
    return name.partition(".")[0]
