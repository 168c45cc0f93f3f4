"""Explains why the ranks failed, from their exit statuses, error reports, logs and stack dumps.

When one rank dies, the others fail too, so this finds the death that came first. For a hang, it says who was behind.
"""

import json
import re
import shutil
import signal
import sysconfig
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil
from pydantic import BaseModel

from zlaunch.advice import advice, explain_sigkill, is_full_gpu, would_recur
from zlaunch.errors import Activity, Stopped, ZlaunchError, some_of
from zlaunch.run.folder import RunFolder, refresh_listing
from zlaunch.run.heartbeat import PACKAGE_FOLDER, Stall, spin_limit
from zlaunch.training.worker import STACK_SIGNAL

STACK_SECONDS = 3
LOG_TAIL_BYTES = 200_000  # A dump of many threads may follow the last message.
FULL_DISK_BYTES = 1 << 20  # A disk with less free counts as full.
MOST_PLACES_SHOWN = 6

_LOST_PEER = re.compile(
    r"Connection (closed|reset|was likely closed)|Broken pipe|remote process exited|NCCL communicator was aborted"
)
# These are the messages of gloo, of torch's store, and of NCCL's watchdog.
_TIMED_OUT = re.compile(
    r"Timed out waiting \d+ms|Application timeout caused|Operation timed out!|failed to pass monitoredBarrier"
    r"|wait timeout after \d+ms|Timed out after \d+ seconds waiting for clients|caught collective operation timeout"
)
_LIBRARY = re.compile(rf"^<|/(site|dist)-packages/|^{re.escape(sysconfig.get_path('stdlib'))}/")
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_COLLECTIVE = re.compile(
    r"/torch/(distributed/|cuda/streams)|/deepspeed/(comm/|utils/nvtx\.py)|/scripts/sync_points\.py"
)
_FOR_A_THREAD = re.compile(r"/(threading|queue)\.py|/torch/autograd/graph\.py")
_SUPERVISION = (f"{PACKAGE_FOLDER}run/heartbeat.py", f"{PACKAGE_FOLDER}signals.py")  # Every rank has their threads.
_WAITING = ("timed out", "waiting")

RankState = Literal["finished", "failed", "timed out", "waiting", "busy", "suspended"]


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
        self.rank = rank
        self.activity = activity
        self.what = f"Rank {rank} ran out of GPU memory while {activity}."


class NeedsCache(RankFailure):
    """A rank's cache was deleted or damaged under it."""

    cause = "cache"


class NoAnswers(RankFailure):
    """The model could not answer the report's rows, whatever the reason. A run can do without them."""

    cause = "answers"


class RankExit(BaseModel):
    """How a rank stood when the job failed."""

    rank: int
    code: int | None  # None if it still ran
    state: RankState
    place: str = ""


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, in {self.function}"

    @property
    def is_ours(self) -> bool:
        return self.file.startswith(PACKAGE_FOLDER)

    @property
    def is_user_code(self) -> bool:
        return not self.is_ours and not _LIBRARY.search(self.file)


Stack = list[Frame]  # the innermost first


def _parse_stack_dump(dump: str) -> list[Stack]:
    """The stack of each thread. faulthandler lists the main thread last, and escapes what is not ASCII."""
    return [
        [Frame(_unescaped(file), int(line), _unescaped(name)) for file, line, name in _FRAME.findall(thread)]
        for thread in _THREAD.findall(dump)
    ]


def _relevant_stack(threads: list[Stack]) -> Stack:
    """The main thread's stack, unless it waits for another thread, such as prefetch or a GPU's backward pass."""
    *others, main = [stack for stack in threads if stack] or [[]]
    if main and _FOR_A_THREAD.search(main[0].file):
        busy = [stack for stack in others if not _FOR_A_THREAD.search(stack[0].file)]
        users = [stack for stack in busy if any(frame.is_user_code for frame in stack)]
        ours = [stack for stack in busy if any(one.is_ours and one.file not in _SUPERVISION for one in stack)]
        return [*users, *filter(_is_in_a_collective, busy), *ours, main][0]
    return main


def _is_in_a_collective(stack: Stack) -> bool:
    if not stack:
        return False
    file, _, function = stack[0]
    waits = ("/deepspeed/" in file or "/torch/cuda/" in file) and ("wait" in function or "synchronize" in function)
    return waits or bool(_COLLECTIVE.search(file))


def _place_of(stack: Stack) -> str:
    """The user's own line, or else zlaunch's, and what that had called."""
    if not stack:
        return ""
    users = [frame for frame in stack if frame.is_user_code]
    ours = [frame for frame in stack if frame.is_ours]
    caller = (users or ours or stack)[0]
    inner = stack[0]._replace(file=stack[0].file.rpartition("-packages/")[2])
    return str(caller) if caller == stack[0] else f"{caller} (inside {inner})"


def _unescaped(text: str) -> str:
    return re.sub(
        r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(000[0-9a-f]{5}))",
        lambda code: chr(int(code[code.lastindex or 0], 16)),
        text,
    )


def examine_ranks(run: RunFolder, pids: Mapping[int, int], codes: Mapping[int, int | None]) -> list[RankExit]:
    """How each of this node's ranks stands. One that still runs is made to dump its stack."""
    # The reports are read first, since a suspended rank that is woken will fail too.
    reports = {rank: error_report(run, rank) for rank in pids}
    living = {rank: pid for rank, pid in pids.items() if codes[rank] is None and not reports[rank]}
    suspended = _dump_stacks(run, living)
    exits = []
    for rank, code in codes.items():
        report = reports[rank]
        log = log_tail(run, rank)
        stack = [Frame(*f) for f in report.get("stack", ())] if report else _relevant_stack(_parse_stack_dump(log))
        state = "suspended" if rank in suspended else _state(code, report, log, stack)
        exits.append(RankExit(rank=rank, code=code, state=state, place=_place_of(stack)))
    return exits


def error_report(run: RunFolder, rank: int) -> dict[str, Any]:
    return json.loads(run.rank_error(rank).read_bytes()) if run.rank_error(rank).exists() else {}


def log_tail(run: RunFolder, rank: int) -> str:
    """The end of the rank's log, with nothing of an earlier start."""
    if not run.rank_start(rank).exists():
        return ""
    with run.rank_log(rank).open("rb") as log:
        log.seek(max(json.loads(run.rank_start(rank).read_bytes())["log_bytes"], log.seek(0, 2) - LOG_TAIL_BYTES))
        return log.read().decode(errors="replace")


def _state(code: int | None, report: dict[str, Any], log: str, stack: Stack) -> RankState:
    if code == 0:
        return "finished"
    # NCCL's watchdog raises nothing. It writes to the log, and a minute later it aborts the process.
    if _TIMED_OUT.search(report["message"] if report else log):
        return "timed out"
    if report:
        return "waiting" if _LOST_PEER.search(report["message"]) else "failed"
    if code is not None:
        return "failed"
    return "waiting" if _is_in_a_collective(stack) else "busy"


def _dump_stacks(run: RunFolder, pids: Mapping[int, int]) -> set[int]:
    """Has the ranks log their stacks, and returns those that were suspended. The handler is in C, and needs no GIL."""
    pids = {rank: pid for rank, pid in pids.items() if run.rank_start(rank).exists()}
    before = last = {rank: log_tail(run, rank) for rank in pids}
    suspended = set()
    for rank, pid in pids.items():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                suspended.add(rank)
            process.send_signal(STACK_SIGNAL)
            process.send_signal(signal.SIGCONT)
    deadline = time.monotonic() + STACK_SECONDS
    while pids and time.monotonic() < deadline:
        time.sleep(0.1)
        now = {rank: log_tail(run, rank) for rank in pids}
        if all(before[rank] != now[rank] == last[rank] for rank in pids):
            break
        last = now
    return suspended


def first_cause(
    run: RunFolder, exit_codes: dict[int, int], node_of: Mapping[int, tuple[int, str]] | None = None
) -> ZlaunchError | Stopped:
    """The error of the rank that failed first.

    `exit_codes` are by rank, in the order in which the deaths were noticed. A negative one is a signal. `node_of` has
    the number and the name of each rank's node, where there are several.
    """
    refresh_listing(run.logs)
    reports = {rank: report for rank in exit_codes if (report := error_report(run, rank))}
    earliest = sorted(reports, key=lambda rank: reports[rank]["time"])
    original_errors = [rank for rank in earliest if not _LOST_PEER.search(reports[rank]["message"])]
    original_errors.sort(key=lambda rank: "signal" in reports[rank])
    # The launcher ends the survivors with SIGTERM, so any other death says more.
    silent = [rank for rank, code in exit_codes.items() if rank not in reports and code != -signal.SIGTERM]
    rank = [*original_errors, *silent, *earliest, *exit_codes][0]
    node, name = node_of[rank] if node_of else (0, "")
    if rank in reports:
        cause = _reported(run, rank, reports[rank])
    else:
        cause = _unreported(run, rank, exit_codes[rank], RunFolder(run.path, node).launcher_log)
    if name and isinstance(cause, ZlaunchError):
        cause.args = (f"{cause}\nThat was on {name}.",)
    return cause


def _reported(run: RunFolder, rank: int, report: dict[str, Any]) -> ZlaunchError | Stopped:
    if "signal" in report:
        return Stopped(report["signal"])
    message = report["message"]
    error = NeedsCache(message) if report.get("cache_lost") else ZlaunchError(message)
    if report.get("activity") == Activity.ANSWERING:
        error = NoAnswers(
            f"Rank {rank} failed while {Activity.ANSWERING}: {' '.join(message.split())[:300]}\n"
            f"The traceback is in {run.rank_log(rank)}."
        )
    elif not report["explained"]:
        fix = advice(message)
        text = f"Rank {rank} failed: {message[:2000].rstrip()}\n{fix}The traceback is in {run.rank_log(rank)}."
        error = _classified(text, message, rank, Activity(report.get("activity") or Activity.TRAINING))
    error.exit_status = report["exit_status"]
    error.has_resume_advice = report.get("has_resume_advice", False)
    error.add_note(report["traceback"])
    return error


def _unreported(run: RunFolder, rank: int, code: int, launcher_log: Path) -> ZlaunchError:
    log = run.rank_log(rank) if run.rank_start(rank).exists() else launcher_log
    if code == -signal.SIGKILL:
        return Died(explain_sigkill(rank))
    if shutil.disk_usage(run.path).free < FULL_DISK_BYTES:  # That also kept the rank from writing a report.
        return ZlaunchError(f"Rank {rank} failed: No space left on the disk of {run.path}. Make room on it.")
    if problem := run.write_problem():  # So did this.
        return ZlaunchError(f"Rank {rank} failed: {problem}")
    how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    # Code in C that aborts the process leaves only a line in the log.
    message = f"{how} {log_tail(run, rank)[-20_000:]}"
    text = f"Rank {rank} {how}. {advice(message)}Its last output is in {log}."
    return _classified(text, message, rank, Activity.TRAINING)


def _classified(text: str, message: str, rank: int, activity: Activity) -> ZlaunchError:
    """The error that says `text`, of the kind that the library's `message` shows."""
    if not is_full_gpu(message):
        return ZlaunchError(text) if would_recur(message) else Died(text)
    # NCCL and cuBLAS allocate beside torch, whose cache still holds the memory of the heaviest pass.
    if "OutOfMemoryError" not in message and activity not in (Activity.LOADING, Activity.PRECOMPUTE):
        activity = Activity.TRAINING
    return OutOfMemory(text, rank, activity)


def explain_hang(
    run: RunFolder, exits: list[RankExit], stall: Stall, timeout: int, name: Callable[[int], str]
) -> Died | None:
    """The error for a hang, or None for any other failure. `name` names a rank, with its node if there are several."""
    states = {one.state for one in exits}
    if "failed" in states or not (stall or "timed out" in states):
        return None
    waiting = [one for one in exits if one.state in _WAITING]
    behind = [one for one in exits if one.state in ("busy", "suspended")]
    # With nobody else to wait for, the ranks waited for one that had left.
    behind = behind or [one for one in exits if one.state == "finished"]
    limit = f"{timeout:,} s (launch.timeout)" if timeout else "too long"
    fix = "If that is slow work and no fault, raise launch.timeout."
    if stall == "spinning" and timeout and not (waiting and behind):
        what = f"the ranks were busy, but made no progress for {spin_limit(timeout):,} s (set by launch.timeout)"
    elif not waiting:
        what = f"no rank did any work for {limit}"
    elif behind:
        what = f"{_ranks(behind, name)} {'was' if len(behind) == 1 else 'were'} behind, and the rest waited for {limit}"
        fix = f"Every rank must make the same calls. {fix}"
    elif len({one.place for one in waiting}) > 1:
        what = f"all ranks waited for {limit}, in different calls"
        fix = "Every rank must make the same collective calls, in the same order."
    else:
        what = f"all ranks waited for {limit}, in the same call"
        fix = "Check that they give it the same arguments, and the links (`zlaunch doctor` tries one machine's)."
    if "suspended" in states:
        fix = "Find what suspended it: SIGSTOP, a debugger or a scheduler."
    places = list(_places([*behind, *waiting], name))[:MOST_PLACES_SHOWN]
    lines = [f"The job hung{_when(run)}: {what}.", *places, f"{fix} All stacks are in {run.logs}/rank-*.log."]
    return Died("\n".join(lines))


def _places(exits: list[RankExit], name: Callable[[int], str]) -> Iterator[str]:
    alike = defaultdict(list)
    for one in exits:
        alike["waiting" if one.state in _WAITING else one.state, one.place].append(one)
    for (state, place), those in alike.items():
        where = f"at {place}" if place else "at an unknown place: it did not answer, as when a disk or a driver hangs"
        did = {
            "finished": "had ended",
            "waiting": f"waited {where}",
            "busy": f"stood {where}",
            "suspended": f"had been suspended {where}",
        }[state]
        yield f"  {_ranks(those, name)} {did}"


def _ranks(exits: list[RankExit], name: Callable[[int], str]) -> str:
    noun = "ranks" if len(exits) > 1 else "rank"
    return f"{noun} {some_of(name(one.rank) for one in exits)}"


def _when(run: RunFolder) -> str:
    """The step of the hang. Rank 0's count is everyone's, and nothing counts the steps of an unchanged script."""
    if not (run.record.exists() and run.events.exists()):
        return ""
    with run.events.open("rb") as events:
        steps = (line for line in events if line.startswith(b'{"event": "step"') and line.endswith(b"\n"))
        last = next(iter(deque(steps, maxlen=1)), None)
    if last:
        return f" after step {json.loads(last)['step']:,}"
    return f" before step {json.loads(run.job.read_bytes())['start'] + 1:,} was done"
