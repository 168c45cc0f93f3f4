"""This rank's request to stop. Signals belong to the whole process, so there is one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn


@dataclass
class StopRequest:
    number: int = 0  # of the signal
    can_wait: bool = False  # true while there are steps to save; otherwise a signal ends the rank at once
    # An unchanged script's rank is asked at the first signal instead. It is given the function that ends it.
    give_time: Callable[[Callable[[int], NoReturn]], bool] | None = None


STOP = StopRequest()
