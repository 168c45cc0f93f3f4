"""When one rank dies, the others fail too. This finds the death that came first."""

import shutil
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zlaunch.advice import advice, killed
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.launch.endings import LOST_PEER, last_words, report_of
from zlaunch.launch.sharing import look_afresh
from zlaunch.run_folder import RunFolder

NO_ROOM = 1 << 20  # bytes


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
    if not report["explained"]:
        fix = advice(message)
        message = f"Rank {rank} failed: {message[:2000].rstrip()}\n{fix}The traceback is in {run.rank_log(rank)}."
    error = ZlaunchError(message)
    error.exit_status = report["exit_status"]
    error.add_note(report["traceback"])
    return error


def _silent(run: RunFolder, rank: int, code: int, launcher_log: Path) -> ZlaunchError:
    log = run.rank_log(rank) if run.rank_start(rank).exists() else launcher_log
    if code == -signal.SIGKILL:
        return ZlaunchError(killed(rank))
    if shutil.disk_usage(run.path).free < NO_ROOM:  # which also kept the rank from saying so
        return ZlaunchError(f"Rank {rank} failed: No space left on the disk of {run.path}. Make room on it.")
    how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    # Code in C that aborts the process leaves only a line in the log.
    fix = advice(f"{how} {last_words(run, rank)[-20_000:]}")
    return ZlaunchError(f"Rank {rank} {how}. {fix}Its last words are in {log}.")
