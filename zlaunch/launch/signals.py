"""What a signal does to a job: the ranks save their last whole step, and a second Ctrl-C ends them at once."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from zlaunch.errors import Stopped
from zlaunch.training.stop import STOP

SAME_KEYPRESS_SECONDS = 0.1  # a wrapper such as `uv run` passes on the Ctrl-C that the terminal has sent already


def stop_signals() -> set[signal.Signals]:
    """Under nohup, a closed SSH session must not end the job."""
    hang_up = set() if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else {signal.SIGHUP}
    return {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1} | hang_up


def stop_at_once() -> None:
    def stop(number: int, _frame: object) -> NoReturn:
        raise Stopped(number)

    for number in stop_signals():
        signal.signal(number, stop)


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """In the launcher, while its ranks run. Yields the list of the signals that it gets."""
    received: list[int] = []
    first_at = 0.0

    def note(number: int, _frame: object) -> None:
        nonlocal first_at
        received.append(number)
        if len(received) == 1:
            first_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - first_at > SAME_KEYPRESS_SECONDS:
            raise Stopped(number)

    for number in stop_signals():
        signal.signal(number, note)
    try:
        yield received
    finally:
        stop_at_once()


def listen(launcher: int, leave: Callable[[int], NoReturn]) -> None:
    """In a rank, before it has other threads.

    A scheduler sends SIGTERM to every process, and that asks for a checkpoint. The launcher sends it when a rank has
    died, and then no checkpoint can be made. Only `sigwaitinfo` tells the two apart.
    """
    numbers = stop_signals()

    def wait() -> None:
        while True:
            got = signal.sigwaitinfo(numbers)
            if got.si_pid == launcher and got.si_signo == signal.SIGTERM:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
                signal.raise_signal(signal.SIGTERM)
            STOP.number = STOP.number or got.si_signo
            if not STOP.can_wait:
                leave(STOP.number)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    # A script's DataLoader workers must still end when it tells them to.
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM}))
    threading.Thread(target=wait, daemon=True).start()
