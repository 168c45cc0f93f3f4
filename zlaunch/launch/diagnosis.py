"""When one rank dies, the others fail too. This finds the death that came first."""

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

from zlaunch.advice import advice, is_full_gpu, killed, would_recur
from zlaunch.errors import Activity, Stopped, ZlaunchError, some_of
from zlaunch.launch.layout import look_afresh
from zlaunch.run.folder import RunFolder
from zlaunch.run.heartbeat import Stall, spin_limit
from zlaunch.training.worker import STACK_SIGNAL

# MERGED launch.stacks: Reads Python's dump of a process's threads, and picks the frames that tell a person where it
# stood.

_OURS = f"{Path(__file__).parents[1]}/"
_LIBRARY = re.compile(rf"^<|/(site|dist)-packages/|^{re.escape(sysconfig.get_path('stdlib'))}/")
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_COLLECTIVE = re.compile(r"/torch/(distributed/|cuda/streams)|/deepspeed/(comm/|utils/nvtx\.py)|/scripts/meetings\.py")
_FOR_A_THREAD = re.compile(r"/(threading|queue)\.py|/torch/autograd/graph\.py")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, in {self.function}"

    @property
    def is_ours(self) -> bool:
        return self.file.startswith(_OURS)

    @property
    def is_the_users(self) -> bool:
        return not self.is_ours and not _LIBRARY.search(self.file)


Stack = list[Frame]  # the innermost first


def threads_in(dump: str) -> list[Stack]:
    """faulthandler lists the main thread last, and escapes what is not ASCII."""
    return [
        [Frame(_unescaped(file), int(line), _unescaped(name)) for file, line, name in _FRAME.findall(thread)]
        for thread in _THREAD.findall(dump)
    ]


def telling_stack(threads: list[Stack]) -> Stack:
    """The main thread's, unless that waits for another, such as the one that loads data or a GPU's backward pass."""
    *others, main = [stack for stack in threads if stack] or [[]]
    if main and _FOR_A_THREAD.search(main[0].file):
        busy = [stack for stack in others if not _FOR_A_THREAD.search(stack[0].file)]
        users = [stack for stack in busy if any(frame.is_the_users for frame in stack)]
        ours = [stack for stack in busy if any(f.is_ours and "/launch/" not in f.file[len(_OURS) - 1 :] for f in stack)]
        return [*users, *filter(is_in_a_collective, busy), *ours, main][0]
    return main


def is_in_a_collective(stack: Stack) -> bool:
    if not stack:
        return False
    file, _, function = stack[0]
    waits = ("/deepspeed/" in file or "/torch/cuda/" in file) and ("wait" in function or "synchronize" in function)
    return waits or bool(_COLLECTIVE.search(file))


def place_of(stack: Stack) -> str:
    """The user's own line, or else zlaunch's, and what that had called."""
    if not stack:
        return ""
    own = [*(frame for frame in stack if frame.is_the_users), *(frame for frame in stack if frame.is_ours), stack[0]][0]
    inner = stack[0]._replace(file=stack[0].file.rpartition("-packages/")[2])
    return str(own) if own == stack[0] else f"{own} (inside {inner})"


def _unescaped(text: str) -> str:
    return re.sub(
        r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(000[0-9a-f]{5}))",
        lambda code: chr(int(code[code.lastindex or 0], 16)),
        text,
    )


# MERGED launch.endings: How each of this node's ranks stood when the job failed. One that still runs is made to write
# its stack.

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

RankState = Literal["finished", "failed", "timed out", "waiting", "busy", "suspended"]


class RankExit(BaseModel):
    rank: int
    code: int | None  # None if it still ran
    state: RankState
    place: str = ""


def examine_ranks(run: RunFolder, pids: Mapping[int, int], codes: Mapping[int, int | None]) -> list[RankExit]:
    reports = {rank: report_of(run, rank) for rank in pids}  # first: a suspended rank that goes on will fail too
    living = {rank: pid for rank, pid in pids.items() if codes[rank] is None and not reports[rank]}
    suspended = _have_stacks_written(run, living)
    endings = []
    for rank, code in codes.items():
        report, words = reports[rank], last_words(run, rank)
        stack = [Frame(*f) for f in report.get("stack", ())] if report else telling_stack(threads_in(words))
        state = "suspended" if rank in suspended else _state(code, report, words, stack)
        endings.append(RankExit(rank=rank, code=code, state=state, place=place_of(stack)))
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


def _state(code: int | None, report: dict[str, Any], words: str, stack: Stack) -> RankState:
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


# MERGED launch.hangs: Tells a hang from other failures, and says who was behind.

MOST_PLACES_SHOWN = 6
_WAITING = ("timed out", "waiting")


def hang(
    run: RunFolder, endings: list[RankExit], stall: Stall, timeout: int | None, name: Callable[[int], str]
) -> Died | None:
    """`name` gives a rank's number, with its node where there are several."""
    states = {ending.state for ending in endings}
    if "failed" in states or not (stall or "timed out" in states):
        return None
    waiting = [ending for ending in endings if ending.state in _WAITING]
    behind = [ending for ending in endings if ending.state in ("busy", "suspended")]
    # With nobody else to wait for, the ranks waited for one that had left.
    behind = behind or [ending for ending in endings if ending.state == "finished"]
    limit = f"{timeout:,} s (launch.timeout)" if timeout else "too long"
    fix = "If that is slow work and no fault, raise launch.timeout."
    if stall == "spinning" and timeout and not (waiting and behind):
        what = f"the ranks were busy, but made no progress for {spin_limit(timeout):,} s (set by launch.timeout)"
    elif not waiting:
        what = f"no rank did any work for {limit}"
    elif behind:
        what = f"{_ranks(behind, name)} {'was' if len(behind) == 1 else 'were'} behind, and the rest waited for {limit}"
        fix = f"Every rank must make the same calls. {fix}"
    elif len({ending.place for ending in waiting}) > 1:
        what = f"all ranks waited for {limit}, in different calls"
        fix = "Every rank must make the same collective calls, in the same order."
    else:
        what = f"all ranks waited for {limit}, in the same call"
        fix = "Check that they give it the same arguments, and the links (`zlaunch doctor` tries one machine's)."
    if "suspended" in states:
        fix = "Find what suspended it: SIGSTOP, a debugger or a scheduler."
    places = list(_places([*behind, *waiting], name))[:MOST_PLACES_SHOWN]
    return Died(
        "\n".join([f"The job hung{_when(run)}: {what}.", *places, f"{fix} All stacks are in {run.logs}/rank-*.log."])
    )


def _places(endings: list[RankExit], name: Callable[[int], str]) -> Iterator[str]:
    alike = defaultdict(list)
    for ending in endings:
        alike["waiting" if ending.state in _WAITING else ending.state, ending.place].append(ending)
    for (state, place), those in alike.items():
        where = f"at {place}" if place else "at an unknown place: it did not answer, as when a disk or a driver hangs"
        did = {
            "finished": "had ended",
            "waiting": f"waited {where}",
            "busy": f"stood {where}",
            "suspended": f"had been suspended {where}",
        }[state]
        yield f"  {_ranks(those, name)} {did}"


def _ranks(endings: list[RankExit], name: Callable[[int], str]) -> str:
    return f"rank{'s' * (len(endings) > 1)} {some_of(name(ending.rank) for ending in endings)}"


def _when(run: RunFolder) -> str:
    """The ranks go in step, so rank 0's count is everyone's. Nothing counts the steps of an unchanged script."""
    if not (run.record.exists() and run.events.exists()):
        return ""
    with run.events.open("rb") as events:
        steps = (line for line in events if line.startswith(b'{"event": "step"') and line.endswith(b"\n"))
        last = next(iter(deque(steps, maxlen=1)), None)
    if last:
        return f" after step {json.loads(last)['step']:,}"
    return f" before step {json.loads(run.job.read_bytes())['start'] + 1:,} was done"
