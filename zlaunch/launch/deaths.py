"""When one rank dies, the others fail too. This finds the death that came first."""

import json
import re
import shutil
import signal
from typing import Any

from zlaunch.advice import advice, killed
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.run_folder import RunFolder

NO_ROOM = 1 << 20  # bytes
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited|NCCL communicator was aborted")


def first_cause(run: RunFolder, exit_codes: dict[int, int]) -> ZlaunchError | Stopped:
    """`exit_codes` are by rank, in the order in which the deaths were noticed. A negative one is a signal."""
    reports = {r: json.loads(run.rank_error(r).read_bytes()) for r in exit_codes if run.rank_error(r).exists()}
    earliest = sorted(reports, key=lambda rank: reports[rank]["time"])
    own_errors = [rank for rank in earliest if not _LOST_PEER.search(reports[rank]["message"])]
    own_errors.sort(key=lambda rank: "signal" in reports[rank])
    # The launcher ends the survivors with SIGTERM, so any other silent death says more.
    silent = sorted(exit_codes.keys() - reports.keys(), key=list(exit_codes).index)
    silent.sort(key=lambda rank: exit_codes[rank] == -signal.SIGTERM)
    rank = [*own_errors, *silent, *earliest][0]
    return _reported(run, rank, reports[rank]) if rank in reports else _silent(run, rank, exit_codes[rank])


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


def _silent(run: RunFolder, rank: int, code: int) -> ZlaunchError:
    log = run.rank_log(rank) if run.rank_log(rank).exists() else run.launcher_log
    if code == -signal.SIGKILL:
        return ZlaunchError(killed(rank))
    if shutil.disk_usage(run.path).free < NO_ROOM:  # which also kept the rank from saying so
        return ZlaunchError(f"Rank {rank} failed: No space left on the disk of {run.path}. Make room on it.")
    how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    # NCCL's watchdog, for one, aborts the process and leaves only a line in the log.
    last_words = log.read_text(errors="replace")[-20_000:] if log.exists() else ""
    return ZlaunchError(f"Rank {rank} {how}. {advice(last_words)}Its last words are in {log}.")
