"""When one rank dies, the others fail too. This finds the death that came first."""

import shutil
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zlaunch.advice import advice, is_full_gpu, killed, would_recur
from zlaunch.errors import Activity, Stopped, ZlaunchError
from zlaunch.launch.endings import LOST_PEER, last_words, report_of
from zlaunch.launch.sharing import look_afresh
from zlaunch.run_folder import RunFolder

NO_ROOM = 1 << 20  # bytes


class RankFailure(ZlaunchError):
    """A failure that new ranks may get past."""

    cause: str  # for summary.json
    was_stopping = False  # whether a signal had asked the job to stop


class Died(RankFailure):
    """A rank was killed, crashed or hung, and nothing says that it would again."""

    cause = "death"


class OutOfMemory(RankFailure):
    """A rank's GPU was full."""

    cause = "out_of_memory"

    def __init__(self, message: str, rank: int, activity: Activity) -> None:
        super().__init__(message)
        self.rank, self.activity = rank, activity
        self.what = f"Rank {rank} ran out of GPU memory while {activity}."


class NeedsCache(RankFailure):
    """A rank's cache was deleted or damaged under it."""

    cause = "cache"


def first_cause(
    run: RunFolder, exit_codes: dict[int, int], homes: Mapping[int, tuple[int, str]] | None = None
) -> ZlaunchError | Stopped:
    """`exit_codes` are by rank, in the order in which the deaths were noticed. A negative one is a signal.

    `homes` has the number and the name of each rank's node, where there are several.
    """
    look_afresh(run.logs)
    reports = {rank: report for rank in exit_codes if (report := report_of(run, rank))}
    earliest = sorted(reports, key=lambda rank: reports[rank]["time"])
    own_errors = [rank for rank in earliest if not LOST_PEER.search(reports[rank]["message"])]
    own_errors.sort(key=lambda rank: "signal" in reports[rank])
    # The launcher ends the survivors with SIGTERM, so any other death says more.
    silent = [rank for rank, code in exit_codes.items() if rank not in reports and code != -signal.SIGTERM]
    rank = [*own_errors, *silent, *earliest, *exit_codes][0]
    node, name = homes[rank] if homes else (0, "")
    if rank in reports:
        cause = _reported(run, rank, reports[rank])
    else:
        cause = _silent(run, rank, exit_codes[rank], RunFolder(run.path, node).launcher_log)
    if name and isinstance(cause, ZlaunchError):
        cause.args = (f"{cause}\nThat was on {name}.",)
    return cause


def _reported(run: RunFolder, rank: int, report: dict[str, Any]) -> ZlaunchError | Stopped:
    if "signal" in report:
        return Stopped(report["signal"])
    message = report["message"]
    error = NeedsCache(message) if report.get("cache_lost") else ZlaunchError(message)
    if not report["explained"]:
        fix = advice(message)
        text = f"Rank {rank} failed: {message[:2000].rstrip()}\n{fix}The traceback is in {run.rank_log(rank)}."
        error = _classified(text, message, rank, Activity(report.get("activity") or Activity.TRAINING))
    error.exit_status = report["exit_status"]
    error.add_note(report["traceback"])
    return error


def _silent(run: RunFolder, rank: int, code: int, launcher_log: Path) -> ZlaunchError:
    log = run.rank_log(rank) if run.rank_start(rank).exists() else launcher_log
    if code == -signal.SIGKILL:
        return Died(killed(rank))
    if shutil.disk_usage(run.path).free < NO_ROOM:  # which also kept the rank from saying so
        return ZlaunchError(f"Rank {rank} failed: No space left on the disk of {run.path}. Make room on it.")
    if problem := run.write_problem():  # and so did this
        return ZlaunchError(f"Rank {rank} failed: {problem}")
    how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    # Code in C that aborts the process leaves only a line in the log.
    words = f"{how} {last_words(run, rank)[-20_000:]}"
    return _classified(
        f"Rank {rank} {how}. {advice(words)}Its last words are in {log}.", words, rank, Activity.TRAINING
    )


def _classified(text: str, words: str, rank: int, activity: Activity) -> ZlaunchError:
    """The error that says `text`, of the kind that the library's `words` make it."""
    if not is_full_gpu(words):
        return ZlaunchError(text) if would_recur(words) else Died(text)
    # NCCL and cuBLAS allocate beside torch, whose cache still holds the memory of the heaviest pass.
    if "OutOfMemoryError" not in words and activity not in (Activity.LOADING, Activity.WARM_UP):
        activity = Activity.TRAINING
    return OutOfMemory(text, rank, activity)
