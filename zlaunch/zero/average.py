"""An exponential moving average of what trains. Each rank keeps that of its own slices, in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from zlaunch.errors import Stopped
from zlaunch.zero import internals


class MovingAverage:
    def __init__(self, engine: Any, decay: float) -> None:
        self._engine, self._decay = engine, decay
        self.slices = [master.clone() for master in internals.master_slices(engine)]

    def update(self) -> None:
        for average, master in zip(self.slices, internals.master_slices(self._engine), strict=True):
            average.lerp_(master, 1 - self._decay)

    @contextmanager
    def in_place_of_the_weights(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        except Stopped:  # a checkpoint follows. After any other error the engine may be unfit for the swap.
            self._swap()
            raise
        self._swap()

    def _swap(self) -> None:
        for average, master in zip(self.slices, internals.master_slices(self._engine), strict=True):
            held = master.clone()
            master.copy_(average)
            average.copy_(held)
        internals.compute_with_masters(self._engine)
