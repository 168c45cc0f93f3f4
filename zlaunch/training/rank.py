"""`python -m zlaunch.training.rank`: what the launcher starts on each rank of `zlaunch train` and `zlaunch run`."""

import io
import json
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from zlaunch.compat import hiding
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.host import SERVER_VARIABLE, freezing_gc
from zlaunch.progress import Progress
from zlaunch.run.events import EventLog
from zlaunch.run.folder import RunFolder
from zlaunch.training.fork_server import serve_forks
from zlaunch.training.worker import SCRIPT_VARIABLE, report_stop, serve


def import_loop() -> Callable[[RunFolder], None]:
    """It is slow, so it comes only once this process is tied to the launcher."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # The launcher has fetched everything.
    with freezing_gc():
        import accelerate  # noqa: F401 (It lists the installed trackers, and must see mlflow.)

        with hiding("mlflow"):  # DeepSpeed takes a second to import it, for its autotuner.
            from zlaunch.training.loop import train_rank

    return train_rank


def main(run: RunFolder) -> None:
    """A rank of `zlaunch train`."""
    import_loop()(run)


def run_script(run: RunFolder) -> None:
    """A rank of `zlaunch run`."""
    launch = json.loads(run.job.read_bytes())["spec"]["launch"]
    rank = int(os.environ["RANK"])
    command, variables = json.loads(os.environ.pop(SCRIPT_VARIABLE))
    os.environ.update(variables)
    with freezing_gc():
        from zlaunch.zero import group  # slow to import, so only once `serve` guards this process
        from zlaunch.zero.scripts import ScriptSupport

    group.ready_for_a_script(launch["device"], launch["timeout"])
    events = EventLog(run.events)
    support = ScriptSupport(run.path, launch["timeout"], events if rank == 0 else Progress())
    if rank == 0:
        sys.stdout = _AlsoOnScreen(events)
    script = command[0]
    sys.argv[:] = command
    sys.path.insert(0, str(Path(script).resolve().parent))
    try:
        runpy.run_path(script, run_name="__main__")
    except (Stopped, KeyboardInterrupt):
        if not support.stopping.signal:
            raise
    except SystemExit as leaving:
        if leaving.code and not support.stopping.signal:
            *_, last_words = run.rank_log(rank).read_text(errors="replace").splitlines() or [""]
            said = f"status {leaving.code}: {last_words}" if isinstance(leaving.code, int) else f"this: {leaving.code}"
            raise ZlaunchError(f"On rank {rank}, {script} exited with {said[:2000]}") from None
    support.sync_points.close()
    if number := support.stopping.signal:
        report_stop(run, rank, number)
    else:
        support.updates.check_some_update_was_made()


class _AlsoOnScreen(io.TextIOWrapper):
    """Rank 0's standard output. Standard error, where libraries print, goes to the log alone."""

    def __init__(self, events: EventLog) -> None:
        super().__init__(sys.stdout.buffer, "utf-8", "replace", write_through=True)
        self._events = events
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            self._events.emit("print", text=line.encode(errors="replace").decode())
        return super().write(text)


if __name__ == "__main__":
    if SERVER_VARIABLE in os.environ:
        serve_forks(import_loop)
    if SCRIPT_VARIABLE in os.environ:
        serve(run_script, tidily=True)
    else:
        serve(main)
