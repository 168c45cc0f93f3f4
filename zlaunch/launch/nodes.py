"""A launcher's view of the job's machines. `Leader` and `Follower` are those of a job that has several."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.launch.diagnosis import RankExit
from zlaunch.launch.layout import LOOPBACK
from zlaunch.progress import Progress
from zlaunch.run.heartbeat import Stall

POLL_SECONDS = 0.05
NEWS_SIGNAL = signal.SIGRTMIN + 2

Failure = ZlaunchError | Stopped


class Restart(Exception):
    """On any node but node 0: the job has failed, and node 0 starts it again."""


class Nodes:
    """One machine, which has nobody to tell anything."""

    count, number = 1, 0
    host, interface = LOOPBACK, "lo"  # node 0's address, and ours that leads to it

    def __init__(self, timeout: int | None = None) -> None:
        self.timeout = timeout
        self._can_interrupt = False

    def name(self, number: int) -> str:
        return f"node {number}"

    def start(self, port: int, progress: Progress) -> int:
        """Waits until all are ready to start their ranks. Node 0 gives the port of torch's store, and all get it."""
        return port

    def share_stop(self, number: int) -> int:
        """Takes the signal that this launcher has been sent, and returns one that any has. 0 is none."""
        return number

    def share_stall(self, stall: Stall) -> Stall:
        """Returns the job's, on node 0. It has none while any node gets on."""
        return stall

    def share_success(self) -> bool:
        """This node's ranks have all succeeded. Returns whether the job's have."""
        return True

    @property
    def is_halting(self) -> bool:
        """Whether the job has failed somewhere."""
        return False

    def halt(self) -> None:
        """Has all examine their ranks, and then end them."""

    def share_endings(self, own: list[RankExit]) -> list[RankExit]:
        """Returns those of all ranks on node 0. On the others, it raises what node 0 makes of them."""
        return own

    def restart(self) -> None:
        """This node's ranks are gone, and the job starts again. On node 0, it waits until those of all nodes are."""

    def check(self) -> None:
        """Raises if another launcher has failed, or is gone."""

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Inside, and until `start`, what `check` would raise breaks into whatever this launcher is doing."""

        def interrupt(_number: int, _frame: object) -> None:
            try:
                if self._can_interrupt:
                    self.check()
            except (ZlaunchError, Stopped) as failure:
                self._can_interrupt = False
                raise _Interruption(failure) from None

        if self.count > 1:
            signal.signal(NEWS_SIGNAL, interrupt)
            self._can_interrupt = True
        try:
            self.check()
            yield
        except _Interruption as interruption:
            raise interruption.args[0] from None
        finally:
            self._can_interrupt = False

    def _wake(self) -> None:
        if self._can_interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, NEWS_SIGNAL)

    def _wait(self, is_there: Callable[[], Any], seconds: float = float("inf")) -> bool:
        deadline = time.monotonic() + seconds
        while not is_there():
            self.check()
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True


class _Interruption(BaseException):
    """It passes the `except Exception` of libraries."""


def in_words(error: BaseException | None) -> dict[str, Any]:
    """How a launcher ended, for the others."""
    status = getattr(error, "exit_status", 1) if error else 0
    return {"status": status, "message": str(error or ""), "signal": error.number if isinstance(error, Stopped) else 0}


def from_words(words: dict[str, Any], prefix: str = "") -> Failure:
    failure = Stopped(words["signal"]) if words["signal"] else ZlaunchError()
    failure.args = (words["message"] if words["signal"] else prefix + words["message"],)
    failure.exit_status = words["status"]
    return failure


def frozen(name: str) -> ZlaunchError:
    return ZlaunchError(
        f"The job hung: the launcher of {name} does not answer. The machine may be frozen, swapping or suspended. "
        "Check it, and run the same command again."
    )


def gone(name: str) -> ZlaunchError:
    return ZlaunchError(
        f"The job lost {name}: its launcher was killed, or the machine or its network went down. "
        "Check it, and run the same command again, with it or without."
    )
