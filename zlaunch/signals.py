"""What a signal does to a job: the ranks save their last whole step, and a second Ctrl-C ends them at once.

The launcher's handlers come first, then a rank's, then those of a rank that runs an unchanged script.
"""

import ctypes
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from zlaunch.errors import Stopped

SAME_KEYPRESS_SECONDS = 0.1  # A wrapper such as `uv run` passes on the Ctrl-C that the terminal has sent already.
BLOCKED_SECONDS = 1
NEXT_STEP_SECONDS = 10
HANDLER_SIGNAL = signal.SIGRTMIN + 3  # It brings the main thread out of a sleep, to call the script's handler.
WAKE_SIGNAL = signal.SIGRTMIN + 4
# The launcher passes each signal on as another, since its own SIGTERM ends a rank at once.
RELAYED = {
    number: signal.SIGRTMIN + 5 + index
    for index, number in enumerate((signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP))
}

_terminal: list[os.stat_result] = []  # what standard output and error were before anything redirected them


@dataclass
class StopRequest:
    """This rank's request to stop. Signals belong to the whole process, so there is one: `STOP`."""

    number: int = 0  # of the signal
    can_wait: bool = False  # It is true while there are steps to save. Otherwise a signal ends the rank at once.
    # An unchanged script's rank is asked at the first signal instead. It is given the function that ends it.
    give_time: Callable[[Callable[[int], NoReturn]], bool] | None = None


STOP = StopRequest()


def _stop_signals() -> set[signal.Signals]:
    """The signals that stop a job. Under nohup, a closed SSH session must not end it."""
    hang_up = set() if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else {signal.SIGHUP}
    return {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1} | hang_up


def stop_at_once() -> None:
    """Makes each stop signal raise `Stopped` in the launcher, for while it has no ranks."""

    def stop(number: int, _frame: object) -> NoReturn:
        _keep_output_from_blocking()
        raise Stopped(number)

    if not _terminal:
        for descriptor in (1, 2):
            with suppress(OSError):
                _terminal.append(os.fstat(descriptor))
    for number in _stop_signals():
        signal.signal(number, stop)


@contextmanager
def recording_signals() -> Iterator[list[int]]:
    """Yields the list of the signals that the launcher gets while its ranks run. Only a second Ctrl-C raises."""
    received: list[int] = []
    first_at = 0.0

    def record(number: int, _frame: object) -> None:
        nonlocal first_at
        received.append(number)
        if len(received) == 1:
            first_at = time.monotonic()
            _keep_output_from_blocking()
        elif number == signal.SIGINT and time.monotonic() - first_at > SAME_KEYPRESS_SECONDS:
            raise Stopped(number)

    for number in _stop_signals():
        signal.signal(number, record)
    try:
        yield received
    finally:
        stop_at_once()


def _keep_output_from_blocking() -> None:
    """After Ctrl-S, or behind a full pipe, a write never returns. A job that must stop then drops its output."""

    def watch() -> None:
        while True:
            time.sleep(BLOCKED_SECONDS)
            if blocked := [descriptor for descriptor in _terminal_descriptors() if _is_blocked(descriptor)]:
                with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                    for descriptor in blocked:
                        os.dup2(nowhere.fileno(), descriptor)
                for thread in threading.enumerate():  # Python then repeats the write that this interrupts.
                    signal.pthread_kill(thread.ident or 0, WAKE_SIGNAL)

    signal.signal(WAKE_SIGNAL, lambda *_: None)
    threading.Thread(target=watch, daemon=True).start()


def _terminal_descriptors() -> Iterator[int]:
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            descriptor = int(path.name)
            if descriptor and any(os.path.samestat(os.fstat(descriptor), one) for one in _terminal):
                yield descriptor


def _is_blocked(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT)
    return not poll.poll(BLOCKED_SECONDS * 1000 // 2)


def listen_for_signals(launcher: int, leave: Callable[[int], NoReturn]) -> None:
    """Starts the thread that takes a rank's signals. The rank must have no other thread yet.

    A scheduler sends SIGTERM to every process, and that asks for a checkpoint. The launcher sends it when a rank has
    died, and then no checkpoint can be made. Only `sigwaitinfo` tells the two apart.
    """
    originals = {relayed: int(number) for number, relayed in RELAYED.items()}
    numbers = _stop_signals() | originals.keys()

    def wait() -> None:
        while True:
            got = signal.sigwaitinfo(numbers)
            if got.si_pid == launcher and got.si_signo == signal.SIGTERM:
                _terminate()
            is_first = not STOP.number
            STOP.number = STOP.number or originals.get(got.si_signo, got.si_signo)
            if is_first and STOP.give_time and not STOP.can_wait:
                STOP.can_wait = STOP.give_time(leave)
            if not STOP.can_wait:
                leave(STOP.number)

    def wait_in_a_worker() -> None:
        """A script's DataLoader workers end when it tells them to. A scheduler's SIGTERM would cost it its save."""
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid not in (launcher, os.getppid(), os.getpid()):
            pass
        _terminate()

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    os.register_at_fork(after_in_child=lambda: threading.Thread(target=wait_in_a_worker, daemon=True).start())
    threading.Thread(target=wait, daemon=True).start()


def _terminate() -> None:
    """The script may have set a handler of its own, and Python lets only the main thread take it away."""
    ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    signal.raise_signal(signal.SIGTERM)


class ScriptSignals:
    """What a stop signal does to a rank of an unchanged script.

    The script's handler is called between two steps, so that all ranks see its effect at the same one.
    """

    def __init__(self, timeout_seconds: int, is_training: Callable[[], bool], is_in_a_step: Callable[[], bool]) -> None:
        self.handled = 0  # the signal whose handler has been called
        self._is_training = is_training
        self._is_in_a_step = is_in_a_step
        self._timeout = timeout_seconds
        signal.signal(HANDLER_SIGNAL, self._on_wake)

    def give_time(self, leave: Callable[[int], NoReturn]) -> bool:
        """Returns whether the script has anything to save. It then has launch.timeout to end."""
        if not self._is_training() and not _script_handler(STOP.number):
            return False
        threading.Thread(target=self._wait_for_script, args=(leave,), daemon=True).start()
        return True

    def call_handler(self, number: int, frame: FrameType | None = None) -> bool:
        """Calls the script's own handler, at most once. Returns whether it has one."""
        if not self.handled and (handler := _script_handler(number)):
            self.handled = number
            handler(number, frame)
        return bool(self.handled)

    def _on_wake(self, _number: int, frame: FrameType | None) -> None:
        if not self._is_in_a_step():
            self.call_handler(STOP.number, frame)

    def _wait_for_script(self, leave: Callable[[int], NoReturn]) -> None:
        started = time.monotonic()
        while (passed := time.monotonic() - started) < self._timeout + NEXT_STEP_SECONDS:
            step_may_come = self._is_training() and passed < NEXT_STEP_SECONDS
            if not (self.handled or step_may_come) and _script_handler(STOP.number):
                signal.pthread_kill(threading.main_thread().ident or 0, HANDLER_SIGNAL)
            time.sleep(0.1)
        leave(STOP.number)


def _script_handler(number: int) -> Any:
    """The script's handler, if any. That of the Trainer's `enable_jit_checkpoint` could save at different steps."""
    handler = signal.getsignal(number)
    module = getattr(handler, "__module__", None) or ""
    is_custom = handler is not signal.default_int_handler and not module.startswith(("transformers.", "zlaunch."))
    return handler if callable(handler) and is_custom else None
