"""An exponential moving average of what trains. Each rank keeps that of its own slices, in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager

from zlaunch.errors import Stopped
from zlaunch.zero.internals.stage import Stage


def decay_at(update: int, final: float) -> float:
    """The warm-up of diffusers' `EMAModel`. It begins at 0, so the untrained weights have no share in the average."""
    return 0.0 if update == 1 else min(final, update / (update + 9))


class Ema:
    def __init__(self, stage: Stage, decay: float, warms_up: bool) -> None:
        self._stage = stage
        self._decay = decay
        self._warms_up = warms_up
        self._masters = [master.data for master in stage.masters()]
        self.slices = [master.clone() for master in self._masters]
        self.is_swapped = False
        self.is_half_swapped = False

    def update(self, number: int) -> None:
        """Call it after each update of the weights. The first has number 1."""
        decay = decay_at(number, self._decay) if self._warms_up else self._decay
        for average, master in zip(self.slices, self._masters, strict=True):
            average.lerp_(master, 1 - decay)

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
        self.is_half_swapped = True
        for average, master in zip(self.slices, self._masters, strict=True):
            held = master.clone()
            master.copy_(average)
            average.copy_(held)
        self.is_half_swapped = False
        self.is_swapped = not self.is_swapped
        self._stage.compute_with_masters()
