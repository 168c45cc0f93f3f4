"""What a stop signal does to a rank of an unchanged script."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from zlaunch.training.stop import STOP

HANDLER_SIGNAL = signal.SIGRTMIN + 3  # brings the main thread out of a sleep, to call the script's handler
NEXT_STEP_SECONDS = 10


class ScriptSignals:
    """The script's own handler is called between two steps, so that all ranks see its effect at the same one."""

    def __init__(self, timeout_seconds: int) -> None:
        self.handled = 0  # the signal whose handler has been called
        self.is_training: Callable[[], bool] = lambda: False
        self.is_in_a_step: Callable[[], bool] = lambda: False
        self._timeout = timeout_seconds
        signal.signal(HANDLER_SIGNAL, self._on_wake)

    def give_time(self, leave: Callable[[int], NoReturn]) -> bool:
        """Returns whether the script has anything to save. It then has launch.timeout to end."""
        if not self.is_training() and not _handler(STOP.number):
            return False
        threading.Thread(target=self._follow, args=(leave,), daemon=True).start()
        return True

    def call_handler(self, number: int, frame: FrameType | None = None) -> bool:
        if not self.handled and (handler := _handler(number)):
            self.handled = number
            handler(number, frame)
        return bool(self.handled)

    def _on_wake(self, _number: int, frame: FrameType | None) -> None:
        if not self.is_in_a_step():
            self.call_handler(STOP.number, frame)

    def _follow(self, leave: Callable[[int], NoReturn]) -> None:
        started = time.monotonic()
        while (passed := time.monotonic() - started) < self._timeout + NEXT_STEP_SECONDS:
            step_may_come = self.is_training() and passed < NEXT_STEP_SECONDS
            if not (self.handled or step_may_come) and _handler(STOP.number):
                signal.pthread_kill(threading.main_thread().ident or 0, HANDLER_SIGNAL)
            time.sleep(0.1)
        leave(STOP.number)


def _handler(number: int) -> Any:
    """The script's own. That of the Trainer's `enable_jit_checkpoint` could save at another step on each rank."""
    handler = signal.getsignal(number)
    module = getattr(handler, "__module__", None) or ""
    is_own = handler is not signal.default_int_handler and not module.startswith(("transformers.", "zlaunch."))
    return handler if callable(handler) and is_own else None
