"""What every reader takes and gives."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from zlaunch.errors import UsageError

Rows = Iterator[tuple[str, Any]]  # where it stands, and the row
Report = Callable[[float], None]  # is told, now and then, the share of the file that has been read

MAX_ROW_CHARACTERS = 16_000_000
MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # in UTF-8


class Header(NamedTuple):
    """How to tell the columns that a task needs, and what to say if a file has none."""

    matches: Callable[[list[str]], bool]
    advice: str
    # A custom task interprets its own rows, so numbers stay numbers and a .txt file gives its lines.
    verbatim: bool = False


def no_report(share: float) -> None:
    """For a caller that shows no progress."""


def too_long(where: str, what: str = "row") -> UsageError:
    return UsageError(f"{where}: a {what} is at most {MAX_ROW_CHARACTERS:,} characters. Split it.")
