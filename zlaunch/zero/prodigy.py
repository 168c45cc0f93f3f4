"""Prodigy. Its rate comes from two sums over all weights, so it makes one step, once every gradient has come."""

from typing import Any

import prodigyopt
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from zlaunch.plan.workload import OPTIMIZER_SLICE
from zlaunch.spec.schema import TrainSpec
from zlaunch.zero.optimizers import Groups, settings_of
from zlaunch.zero.sharded import Sharded

SCALARS = ("d", "d_max", "d_numerator")


class Prodigy(Sharded):
    def __init__(self, groups: Groups, train: TrainSpec) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._settings = settings_of(train)
        self._arrived: list[tuple[torch.Tensor, torch.Tensor, dict[str, Any]]] = []  # master, gradient and group

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self._arrived += [(master, master.grad, group) for group in self.param_groups for master in group["params"]]
        if len(self._arrived) < len(self.stage.masters()):
            return
        groups = []
        states: dict[torch.Tensor, dict[str, Any]] = {}
        for master, gradient, group in self._arrived:
            parts = self._parts(master, gradient)
            groups.append({"params": list(parts), "lr": group["lr"], "weight_decay": group["weight_decay"]})
            states |= parts
        self._arrived.clear()
        stock = prodigyopt.Prodigy([group | self.scalars for group in groups], **self._settings)
        stock.state.update(states)
        with _SummingOverRanks(self.device):
            stock.step()
        self.scalars.update({name: stock.param_groups[0][name] for name in SCALARS})
        self.stage.compute_with_masters()  # DeepSpeed has passed the earlier masters on already, unchanged.

    def _parts(self, master: torch.Tensor, gradient: torch.Tensor) -> dict[torch.Tensor, dict[str, Any]]:
        """Views of a master, each with its gradient and state. The library copies what it steps, so they are short."""
        state = self.state[master]
        if not state:
            state.update({kind: torch.zeros_like(master) for kind in ("exp_avg", "exp_avg_sq", "s")}, p0=master.clone())
        parts = {}
        for start in range(0, len(master), OPTIMIZER_SLICE):
            span = slice(start, start + OPTIMIZER_SLICE)
            part = master.data[span]
            part.grad = gradient[span]
            parts[part] = {"step": 0} | {kind: values[span] for kind, values in state.items() if kind != "step"}
        return parts


class _SummingOverRanks(TorchFunctionMode):
    """Inside, `item` gives the sum over all ranks. Those two sums are all that prodigyopt reads with it.

    Its own `fsdp_in_use` needs a GPU for the weights, and fails at a rate of 0, with which a warm-up begins.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.item:
            return function(*args, **(kwargs or {}))
        total = args[0].to(self._device, torch.float64)
        dist.all_reduce(total)
        return total.item()
