"""The finding of a check that ended in an error. Its logs go with the scratch folder, so their ends are kept."""

import re
from collections.abc import Callable, Iterable
from traceback import format_exception
from typing import Any

from zlaunch.advice import unforeseen
from zlaunch.doctor.finding import Finding
from zlaunch.errors import ZlaunchError
from zlaunch.launch.endings import last_words
from zlaunch.run_folder import RunFolder

LOG_LINES = 60
_POINTERS = re.compile(r"(The traceback is|Its last words are|All stacks are) in .*")


def crashed(topic: str, subject: str, error: Exception, fix: str, run: RunFolder | None = None) -> Finding:
    """`run` is the folder of the ranks that it had started."""
    cause = _POINTERS.sub("", str(error) if isinstance(error, ZlaunchError) else unforeseen(error))
    return Finding(topic, f"{subject}:\n{cause.strip()}", "FAIL", fix, log=_log(error, run))


def guarded(topic: str, check: Callable[..., Finding | Iterable[Finding]], *arguments: Any) -> list[Finding]:
    """The findings of a quick check, or that of its crash."""
    try:
        found = check(*arguments)
        return [found] if isinstance(found, Finding) else list(found)
    except Exception as error:
        return [crashed(topic, "the check crashed", error, "")]


def _log(error: Exception, run: RunFolder | None) -> str:
    if not isinstance(error, ZlaunchError) or not run:
        return _tail("".join(format_exception(error)))
    by_ending: dict[str, str] = {}  # ranks often fail alike
    for rank in range(len(list(run.logs.glob("rank-*.log")))):
        if words := last_words(run, rank).strip():
            by_ending.setdefault(_tail(words).splitlines()[-1], f"Rank {rank}:\n{_tail(words)}")
    return "\n".join(by_ending.values())


def _tail(text: str) -> str:
    """A dump of stacks, after a crash or a hang, is cut first. The cause stands before it, and its top frame first."""
    lines = text.splitlines()
    dump = next((number for number, line in enumerate(lines) if line.endswith("(most recent call first):")), len(lines))
    return "\n".join(line[:500] for line in lines[: dump + LOG_LINES * 2 // 3][-LOG_LINES:])
