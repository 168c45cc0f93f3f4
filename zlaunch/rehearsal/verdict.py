"""How a rehearsal that fails says whose fault that is. A fault at full size is the user's, and is raised as it is."""

from pathlib import Path

from zlaunch.errors import ZlaunchError

_CHECKED = "The spec and the data passed the checks of `zlaunch train`, at full size."


class CannotShrink(ZlaunchError):
    def __init__(self, what: str, error: Exception) -> None:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        super().__init__(f"no miniature of this {what} works ({cause}).")


def of_the_shrinking(cause: str, logs: Path) -> ZlaunchError:
    return ZlaunchError(
        f"This job can't be rehearsed: {cause}\n"
        f"That comes from zlaunch's shrinking, and is no fault of yours. {_CHECKED} "
        f"To try the real job briefly, train with train.steps=3 and another output.\n"
        f"The logs are in {logs}."
    )


def of_the_miniature(doing: str, cause: str, logs: Path) -> ZlaunchError:
    return ZlaunchError(
        f"The rehearsal failed while {doing}: {cause}\n"
        f"{_CHECKED} The real job may fail in the same way, or the shrinking may be the cause.\n"
        f"The logs and the miniature's spec are in {logs}."
    )
