"""Lets one rank of a script do alone what takes all ranks under ZeRO, such as gathering a state dict.

Before each call that may block on the others comes a sync point, where the ranks tell each other what they are about to
do. If one has a request, the rest serve it from wherever they stand, and then sync again. A sync point is one tiny
collective between the hosts, and never waits for a GPU.
"""

import os
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from zlaunch.compat import wrap
from zlaunch.compat.pytorch import is_in_backward_pass
from zlaunch.errors import ZlaunchError
from zlaunch.signals import STOP
from zlaunch.zero import group

COLLECTIVES = (
    "all_gather", "all_gather_into_tensor", "all_gather_object", "all_gather_single", "all_reduce", "all_to_all",
    "all_to_all_single", "barrier", "broadcast", "broadcast_object_list", "gather", "gather_object",
    "monitored_barrier", "new_group", "reduce", "reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor",
    "scatter", "scatter_object_list",
)  # fmt: skip


class Call(IntEnum):
    """What a rank is about to do. Where the ranks differ, the highest goes first."""

    END = 0
    COLLECTIVE = 1
    FORWARD = 2  # with gradients; it is optional unless another rank trains
    TRAINING = 3
    OPTIONAL = 4  # it can be done in another way by the ranks that come to it alone
    REQUEST = 5


_DOING = {
    Call.END: "has ended",
    Call.COLLECTIVE: "is in a collective call",
    Call.FORWARD: "runs the model",
    Call.TRAINING: "trains",
}


class SyncPoints:
    def __init__(self, timeout_seconds: int) -> None:
        self.is_open = False
        self.agreed_signal = 0  # any rank's, as of the last sync point
        self.holds_weights = False  # whether this rank has whole copies of partitioned weights
        self.any_holds_weights = False  # as of the last sync point
        self.on_script_running: Callable[[bool], None] = lambda _: None  # false while suspended
        self.services: dict[str, Callable[..., Any]] = {}
        self._group = group.new_host_group(timeout_seconds=None)
        self._timeout = timedelta(seconds=timeout_seconds)
        self._depth = 0
        self._pid = os.getpid()

    def wrap_collectives(self) -> None:
        """Puts a sync point before each collective. Call it before the script imports any of them by name."""
        for name in COLLECTIVES:
            if hasattr(dist, name):
                wrap(dist, name, self._collective)
        wrap(dist, "destroy_process_group", self._destroy)

    @property
    def is_busy(self) -> bool:
        """Whether this is the main thread, in a sync point or in a call that followed one."""
        return self._depth > 0 and self._is_main_thread

    @property
    def can_sync(self) -> bool:
        return self.is_open and self._is_main_thread and not self._depth and not is_in_backward_pass()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Goes around a call that the ranks have agreed on. The collectives inside it need no sync point."""
        self._depth += 1
        self.on_script_running(False)
        try:
            yield
        finally:
            self._depth -= 1
            self.on_script_running(not self._depth)

    def sync(self, call: Call, about: object = None) -> bool:
        """Serves any requests, and returns whether all ranks make this call. Only an optional one may differ."""
        with self.suspended(), torch.inference_mode(False), torch.no_grad():
            while True:
                calls, leader = self._exchange(call, about)
                if calls[leader][0] == Call.REQUEST:
                    self._serve(calls, leader)
                elif len(set(calls)) == 1:
                    return True
                elif calls[leader][0] not in (Call.FORWARD, Call.OPTIONAL):
                    raise _out_of_step(calls, leader)
                elif calls[dist.get_rank()] == calls[leader]:
                    return False

    def request(self, service: str, *details: Any, payload: Any = True) -> Any:
        """Has all ranks call `services[service](asker, payload, *details)`. `payload` is None on any that did not ask.

        `details` are small, and go to all. Ranks that make the same request at once are served together.
        """
        if not self._is_main_thread:
            raise ZlaunchError("Partitioned weights can be read, saved or loaded only in the script's main thread.")
        with self.suspended(), torch.inference_mode(False), torch.no_grad():
            while True:
                calls, leader = self._exchange(Call.REQUEST, (service, details))
                if calls[dist.get_rank()] == calls[leader]:
                    return self._serve(calls, leader, [service, *details], payload)
                self._serve(calls, leader)

    def share(self, value: Any) -> list[Any]:
        """Every rank's small value. All must be here, as they are after a sync point."""
        with self.suspended():
            return group.all_gather_objects(value, self._group)

    def close(self) -> None:
        """Serves the others until they have ended too, however long that takes."""
        if self.is_open:
            self.sync(Call.END)
            self.is_open = False

    def _exchange(self, call: Call, about: object) -> tuple[list[tuple[int, int]], int]:
        """Returns each rank's call, and the rank whose call goes first."""
        row = torch.tensor([call, zlib.crc32(repr(about).encode()), STOP.number, self.holds_weights], device="cpu")
        rows = torch.empty(dist.get_world_size(), len(row), dtype=row.dtype, device="cpu")
        work = dist.all_gather(list(rows), row, self._group, async_op=True)
        work.wait(timedelta(0) if call == Call.END else self._timeout)
        kinds, subjects, signals, holders = rows.T.tolist()
        self.agreed_signal = max(signals)
        self.any_holds_weights = any(holders)
        return list(zip(kinds, subjects, strict=True)), kinds.index(max(kinds))

    def _serve(self, calls: list[tuple[int, int]], leader: int, request: Any = None, payload: Any = None) -> Any:
        if len(set(calls)) > 1:
            request = self.share(request)[leader]
        service, *details = request
        return self.services[service](leader, payload, *details)

    def _collective(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        if self.can_sync:
            groups = [value for value in (*args, *kwargs.values()) if isinstance(value, dist.ProcessGroup)]
            if all(one.size() == dist.get_world_size() for one in groups):
                self.sync(Call.COLLECTIVE)
        return stock(*args, **kwargs)

    def _destroy(self, stock: Any, group: Any = None) -> None:
        """Scripts save after `Accelerator.end_training`, and that still takes the other ranks."""
        if not self.is_open or group not in (None, dist.group.WORLD):
            stock(group)

    @property
    def _is_main_thread(self) -> bool:
        return threading.current_thread() is threading.main_thread() and os.getpid() == self._pid


def _out_of_step(calls: list[tuple[int, int]], leader: int) -> ZlaunchError:
    other = next(rank for rank, call in enumerate(calls) if call != calls[leader])
    first, second = (_DOING[Call(calls[rank][0])] for rank in (leader, other))
    return ZlaunchError(
        f"The script's ranks are out of step: rank {leader} {first} where rank {other} "
        f"{'is at another stage of its step' if first == second else second}. Every rank must run equally many "
        "batches, and make the same collective calls."
    )
