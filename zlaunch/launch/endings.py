"""How each of this node's ranks stood when the job failed. One that still runs is made to write its stack."""

import json
import re
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import psutil
from pydantic import BaseModel

from zlaunch.launch.stacks import Frame, Stack, is_in_a_collective, place_of, telling_stack, threads_in
from zlaunch.launch.worker import STACK_SIGNAL
from zlaunch.run_folder import RunFolder

STACK_SECONDS = 3
LAST_WORDS = 200_000  # bytes: a dump of many threads may follow them
LOST_PEER = re.compile(
    r"Connection (closed|reset|was likely closed)|Broken pipe|remote process exited|NCCL communicator was aborted"
)
# In the words of gloo, of torch's store, and of NCCL's watchdog.
_TIMED_OUT = re.compile(
    r"Timed out waiting \d+ms|Application timeout caused|Operation timed out!|failed to pass monitoredBarrier"
    r"|wait timeout after \d+ms|Timed out after \d+ seconds waiting for clients|caught collective operation timeout"
)

State = Literal["finished", "failed", "timed out", "waiting", "busy", "suspended"]


class Ending(BaseModel):
    rank: int
    code: int | None  # None if it still ran
    state: State
    place: str = ""


def examine(run: RunFolder, pids: Mapping[int, int], codes: Mapping[int, int | None]) -> list[Ending]:
    reports = {rank: report_of(run, rank) for rank in pids}  # first: a suspended rank that goes on will fail too
    living = {rank: pid for rank, pid in pids.items() if codes[rank] is None and not reports[rank]}
    suspended = _have_stacks_written(run, living)
    endings = []
    for rank, code in codes.items():
        report, words = reports[rank], last_words(run, rank)
        stack = [Frame(*f) for f in report.get("stack", ())] if report else telling_stack(threads_in(words))
        state = "suspended" if rank in suspended else _state(code, report, words, stack)
        endings.append(Ending(rank=rank, code=code, state=state, place=place_of(stack)))
    return endings


def report_of(run: RunFolder, rank: int) -> dict[str, Any]:
    return json.loads(run.rank_error(rank).read_bytes()) if run.rank_error(rank).exists() else {}


def last_words(run: RunFolder, rank: int) -> str:
    """The end of the rank's log, with nothing of an earlier start."""
    if not run.rank_start(rank).exists():
        return ""
    with run.rank_log(rank).open("rb") as log:
        log.seek(max(json.loads(run.rank_start(rank).read_bytes())["log_bytes"], log.seek(0, 2) - LAST_WORDS))
        return log.read().decode(errors="replace")


def _state(code: int | None, report: dict[str, Any], words: str, stack: Stack) -> State:
    if code == 0:
        return "finished"
    # NCCL's watchdog raises nothing. It writes to the log, and a minute later it aborts the process.
    if _TIMED_OUT.search(report["message"] if report else words):
        return "timed out"
    if report:
        return "waiting" if LOST_PEER.search(report["message"]) else "failed"
    if code is not None:
        return "failed"
    return "waiting" if is_in_a_collective(stack) else "busy"


def _have_stacks_written(run: RunFolder, pids: Mapping[int, int]) -> set[int]:
    """A handler in C writes them, so it works in a rank that holds the GIL. Returns the ranks that were suspended."""
    pids = {rank: pid for rank, pid in pids.items() if run.rank_start(rank).exists()}
    before, suspended = {rank: last_words(run, rank) for rank in pids}, set()
    for rank, pid in pids.items():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                suspended.add(rank)
            process.send_signal(STACK_SIGNAL)
            process.send_signal(signal.SIGCONT)
    deadline, last = time.monotonic() + STACK_SECONDS, before
    while pids and time.monotonic() < deadline:
        time.sleep(0.1)
        now = {rank: last_words(run, rank) for rank in pids}
        if all(before[rank] != now[rank] == last[rank] for rank in pids):
            break
        last = now
    return suspended
