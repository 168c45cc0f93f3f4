"""What a rank tells the others, apart from weights and gradients: small values, requests to stop, and failures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zlaunch.errors import Stopped
from zlaunch.spec.schema import LaunchSpec
from zlaunch.zero import group

Value = TypeVar("Value")

FAILURE = 1000  # a request to stop that outranks every signal's number
FAILURE_WAIT = timedelta(seconds=10)


class RankFailed(BaseException):
    """A rank has met an error between steps, and asks all ranks to save. Like `Stopped`, it passes libraries."""


class Collectives:
    """Joins the job's ranks. All of them call each method, in one order."""

    def __init__(self, accelerate_config: Path, launch: LaunchSpec) -> None:
        self._accelerator = group.join(accelerate_config, launch.device, launch.timeout)
        self._hosts = None if launch.device == "cpu" else group.new_host_group(launch.timeout)  # for CPU tensors
        # Stops have a group to themselves, so that a rank which has failed can call it wherever the others are.
        self._stops = group.new_host_group(launch.timeout)
        self.stop_request: Callable[[], int] | None = None  # gives the signal that this rank has been sent, or FAILURE
        self.rank: int = self._accelerator.process_index
        self.ranks: int = self._accelerator.num_processes
        self.device: torch.device = self._accelerator.device

    def sum(self, value: float | torch.Tensor) -> float:
        return self._reduce(value, dist.ReduceOp.SUM)

    def max(self, value: float) -> float:
        return self._reduce(value, dist.ReduceOp.MAX)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's small Python value."""
        return group.all_gather_objects(value, self._hosts)

    def agree(self, number: int) -> int:
        """The highest of the ranks' numbers, without waiting for any GPU."""
        return self._highest(number, self._hosts)

    @contextmanager
    def waiting_for_all(self) -> Iterator[None]:
        """The block may take one rank longer than any timeout, as verifying a result does. The others then wait."""
        patient = group.new_host_group(timeout_seconds=None)
        yield
        dist.all_reduce(torch.zeros(1), group=patient)

    def stop_if_asked(self) -> None:
        """Raises on all ranks at once if any was asked to stop. A step that this cuts short changes no weight."""
        if self.stop_request and (number := self._highest(self.stop_request(), self._stops)):
            raise RankFailed() if number == FAILURE else Stopped(number)

    def share_failure(self) -> bool:
        """Tells the other ranks of an error outside a step. Returns whether all have heard, and can save.

        They hear of it in `stop_if_asked`, or fail likewise. One that waits for this rank elsewhere does neither.
        """
        try:
            telling = dist.all_reduce(torch.tensor(FAILURE), dist.ReduceOp.MAX, self._stops, async_op=True)
            return telling.wait(FAILURE_WAIT)
        except RuntimeError:
            return False

    def close(self) -> None:
        dist.destroy_process_group()

    def _highest(self, number: int, hosts: Any) -> int:
        if self.ranks == 1:
            return int(number)
        tensor = torch.tensor(int(number))
        dist.all_reduce(tensor, dist.ReduceOp.MAX, hosts)
        return int(tensor)

    def _reduce(self, value: float | torch.Tensor, operation: Any) -> float:
        tensor = torch.as_tensor(value, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, operation)
        return tensor.item()
