"""A rank's side of a job. It imports nothing heavy, so that a rank is tied to the launcher from its first moment."""

import faulthandler
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from zlaunch.errors import Activity, CacheLost, Stopped, ZlaunchError
from zlaunch.files import write_json
from zlaunch.host import die_with_parent
from zlaunch.run.folder import RunFolder
from zlaunch.run.heartbeat import start_heartbeat
from zlaunch.signals import listen_for_signals

RANK_MODULE = "zlaunch.training.rank"
RUN_VARIABLE = "ZLAUNCH_RUN"
LAUNCHER_VARIABLE = "ZLAUNCH_LAUNCHER_PID"
SCRIPT_VARIABLE = "ZLAUNCH_SCRIPT"
STACK_SIGNAL = signal.SIGRTMIN + 1  # Scripts have their own uses for SIGUSR2.


def serve(work: Callable[[RunFolder], None], tidily: bool = False) -> NoReturn:
    """Runs `work` with all output going to this rank's log, and leaves any error where the launcher looks.

    With `tidily`, a success waits for other threads and for exit handlers, which the user's code may rely on.
    """
    die_with_parent(int(os.environ[LAUNCHER_VARIABLE]))
    run = RunFolder(Path(os.environ[RUN_VARIABLE]), int(os.environ.get("GROUP_RANK", 0)))
    rank = int(os.environ["RANK"])
    run.hold()
    with run.rank_log(rank).open("a") as log:
        earlier_bytes = log.tell()
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL)
    listen_for_signals(int(os.environ[LAUNCHER_VARIABLE]), partial(_leave, run, rank))
    write_json(run.rank_start(rank), {"log_bytes": earlier_bytes})
    start_heartbeat(run, rank)
    status = 1
    try:
        work(run)
        status = 0
    except Stopped as stop:
        _leave(run, rank, stop.number)
    except Exception as error:
        explained = isinstance(error, ZlaunchError)
        activity = vars(error).get("activity")
        report = {
            "time": time.time(),
            "message": str(error) if explained else f"{type(error).__name__}: {error}",
            "explained": explained,
            "exit_status": getattr(error, "exit_status", 1),
            "activity": activity if isinstance(activity, Activity) else None,
            "has_resume_advice": getattr(error, "has_resume_advice", False),
            "cache_lost": isinstance(error, CacheLost),
            "traceback": traceback.format_exc(),
            "stack": [frame[:3] for frame in map(tuple, reversed(traceback.extract_tb(error.__traceback__)))],
        }
        _report(run, rank, report)
        traceback.print_exc()
    except BaseException:
        traceback.print_exc()
    finally:
        if tidily and not status:
            sys.exit()
        # An orderly exit could wait for ever on a collective that the other ranks have left.
        os._exit(status)


def _report(run: RunFolder, rank: int, report: dict[str, Any]) -> None:
    if not run.is_lost:
        run.logs.mkdir(exist_ok=True)  # Its loss may be the error.
        write_json(run.rank_error(rank), report)


def report_stop(run: RunFolder, rank: int, number: int) -> None:
    _report(run, rank, {"time": time.time(), "message": "", "signal": number})


def _leave(run: RunFolder, rank: int, number: int) -> NoReturn:
    try:
        report_stop(run, rank, number)
    finally:
        os._exit(128 + number)
