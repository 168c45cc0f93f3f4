"""This rank's request to stop. Signals belong to the whole process, so there is one."""

from dataclasses import dataclass


@dataclass
class StopRequest:
    number: int = 0  # of the signal
    can_wait: bool = False  # true while there are steps to save; otherwise a signal ends the rank at once


STOP = StopRequest()
