"""When one rank dies, the others fail too. This finds the death that came first."""

import json
import re
import shutil
import signal
from typing import Any

from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.run_folder import RunFolder

NO_ROOM = 1 << 20  # bytes
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited|NCCL communicator was aborted")
_LESS_MEMORY = (
    "Lower train.micro_batch_size or data.max_length, or set zero.resident: false or train.gradient_checkpointing: true"
)
_ADVICE = {
    re.compile(r"out of memory|can't allocate memory", re.IGNORECASE): f"{_LESS_MEMORY}, or zero.offload.",
    re.compile(r"Timed out|collective operation timeout"): "A rank waited too long for another. See launch.timeout.",
    re.compile(r"No space left"): "Make room on the disk.",
}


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
        advice = _advice(message)
        message = f"Rank {rank} failed: {message[:2000].rstrip()}\n{advice}The traceback is in {run.rank_log(rank)}."
    error = ZlaunchError(message)
    error.exit_status = report["exit_status"]
    error.add_note(report["traceback"])
    return error


def _silent(run: RunFolder, rank: int, code: int) -> ZlaunchError:
    log = run.rank_log(rank) if run.rank_log(rank).exists() else run.launcher_log
    if code == -signal.SIGKILL:
        return ZlaunchError(
            f"Rank {rank} was killed (SIGKILL), most often by the system when it runs out of RAM. {_LESS_MEMORY}; "
            "zero.offload needs more RAM, not less."
        )
    if shutil.disk_usage(run.path).free < NO_ROOM:  # which also kept the rank from saying so
        return ZlaunchError(f"Rank {rank} failed: No space left on the disk of {run.path}. Make room on it.")
    how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    # NCCL's watchdog, for one, aborts the process and leaves only a line in the log.
    last_words = log.read_text(errors="replace")[-20_000:] if log.exists() else ""
    return ZlaunchError(f"Rank {rank} {how}. {_advice(last_words)}Its last words are in {log}.")


def _advice(error: str) -> str:
    return "".join(f"{text} " for pattern, text in _ADVICE.items() if pattern.search(error))
