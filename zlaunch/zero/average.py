"""An exponential moving average of what trains. Each rank keeps that of its own slices, in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager

from zlaunch.errors import Stopped
from zlaunch.zero.internals.stage import Stage


class MovingAverage:
    def __init__(self, stage: Stage, decay: float) -> None:
        self._stage, self._decay = stage, decay
        self._masters = [master.data for master in stage.masters()]
        self.slices = [master.clone() for master in self._masters]

    def update(self) -> None:
        for average, master in zip(self.slices, self._masters, strict=True):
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
        for average, master in zip(self.slices, self._masters, strict=True):
            held = master.clone()
            master.copy_(average)
            average.copy_(held)
        self._stage.compute_with_masters()
