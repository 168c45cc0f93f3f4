"""A step's figures on their way from the device to the host, which meanwhile queues the next step."""

import time
from collections.abc import Mapping

import torch
import torch.distributed as dist

Number = float | torch.Tensor  # A tensor may still be in the device's queue.


class Moment:
    """The time at which the device has done all that was queued before this was made."""

    def __init__(self, device: torch.device) -> None:
        self._on_host = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        """Call it once this moment has come."""
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._on_host - earlier._on_host


class Outcome:
    """Sums the loss and the measures over ranks. Making it is collective, and only `wait` waits for the device.

    All ranks have the same `norm` and `was_applied`. Each rank's peak memory has a slot of its own, so one all-reduce
    and one copy carry everything.
    """

    # `wait` sets these.
    loss: float
    grad_norm: float | None  # before clipping; None if the step overflowed and was skipped
    measures: dict[str, float]
    peak_memory_bytes: int  # the worst rank's, so far

    @torch.no_grad()
    def __init__(
        self, loss: torch.Tensor, norm: Number, was_applied: Number, measures: Mapping[str, Number], peak_memory: int
    ) -> None:
        self._names = list(measures)
        values = [norm, was_applied, loss, *measures.values()]
        slots = torch.zeros(len(values) + dist.get_world_size(), dtype=torch.float64, device=loss.device)
        for place, value in (*enumerate(values), (len(values) + dist.get_rank(), peak_memory)):
            # A number goes to the device as a kernel's argument. Assigning it would wait for a copy.
            slots[place].add_(value.reshape(()) if isinstance(value, torch.Tensor) else value)
        if dist.get_world_size() > 1:
            dist.all_reduce(slots[2:])
        self._slots = torch.empty_like(slots, device="cpu", pin_memory=slots.is_cuda).copy_(slots, non_blocking=True)
        self.ended = Moment(loss.device)

    def wait(self) -> None:
        self.ended.wait()
        norm, was_applied, self.loss, *rest = self._slots.tolist()
        self.grad_norm = norm if was_applied else None
        self.measures = dict(zip(self._names, rest, strict=False))
        self.peak_memory_bytes = int(max(rest[len(self._names) :]))
