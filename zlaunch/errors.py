"""The errors that users see. Each says what happened, where, and what to do."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path


class ZlaunchError(Exception):
    """The job failed."""

    exit_status = 1
    has_resume_advice = False  # If the message says how to use the last checkpoint, the launcher adds nothing.


class UsageError(ZlaunchError):
    """The command, the spec or the data is wrong. `key` names the spec key at fault, so that its line can be shown."""

    exit_status = 2

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class CacheLost(ZlaunchError):
    """A running job misses an entry of its cache. Preparing the job again would compute it anew."""


class Stopped(BaseException):
    """A signal ended the job. Like KeyboardInterrupt, it passes the `except Exception` of libraries."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number = number
        self.exit_status = 128 + number


class Activity(StrEnum):
    """What a rank is doing. If its memory runs out, that decides which settings can help."""

    LOADING = "loading the weights"
    PRECOMPUTE = "filling the caches before step 1"
    GENERATION = "sampling completions"
    ROLLOUT = "scoring a step's rollout"
    TRAINING = "training on a micro-batch"
    UPDATE = "updating or saving the weights"
    EVALUATION = "evaluating"
    SAMPLING = "sampling"
    ANSWERING = "answering validation rows for the report"
    EXPORT = "exporting"


@contextmanager
def during(activity: Activity) -> Iterator[None]:
    """Tags an error from the block with `activity`, unless an inner block has tagged it."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault("activity", activity)
        raise


@contextmanager
def about(key: str | None) -> Iterator[None]:
    """Blames a UsageError from the block on this spec key, unless it names one."""
    try:
        yield
    except UsageError as error:
        error.key = error.key or key
        raise


def unreadable(path: Path, error: OSError) -> ZlaunchError:
    """The error for a stored run's file that can't be read. The fault may pass, so it must never count as damage."""
    return ZlaunchError(
        f"{path} can't be read ({error.strerror}). Check its permissions and its disk, and run the command again. "
        "If it is lost for good, move it away."
    )


def some_of(names: Iterable[str], most: int = 5) -> str:
    """A list for a message, cut short where it is long."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def in_one_line(error: BaseException) -> str:
    """The message, less transformers' advice to upgrade it, which would install a version that zlaunch refuses."""
    return " ".join(str(error).partition("You can update Transformers")[0].split())[:300]
