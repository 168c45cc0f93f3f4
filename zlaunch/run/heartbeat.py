"""A rank's signs of life, by which its launcher tells slow work from a rank that spins."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from zlaunch.run.folder import RunFolder

BEAT_SECONDS = 1
_OURS = f"{Path(__file__).parents[1]}/"


def start_beating(run: RunFolder, rank: int) -> None:
    """Touches the rank's start file whenever its threads are found in other library code than before.

    A loop in the user's own code does not count, nor does one call that never returns, such as a wait for a stuck GPU.
    """

    def beat() -> None:
        before = None
        while True:
            if (now := _places_in_libraries()) != before:
                with suppress(OSError):
                    os.utime(run.rank_start(rank))
            before = now
            time.sleep(BEAT_SECONDS)

    threading.Thread(target=beat, daemon=True).start()


def last_beat(run: RunFolder, rank: int) -> int:
    try:
        return run.rank_start(rank).stat().st_mtime_ns
    except OSError:
        return 0


@contextmanager
def exporting(run: RunFolder) -> Iterator[None]:
    """On rank 0. Inside, it may wait for a slow disk for any time."""
    mark = _export_mark(run, os.getpid())
    with suppress(OSError):
        mark.touch()
    try:
        yield
    finally:
        with suppress(OSError):
            mark.unlink()


def is_exporting(run: RunFolder, pid: int) -> bool:
    return _export_mark(run, pid).exists()


def _export_mark(run: RunFolder, pid: int) -> Path:
    """It has the process's id, so that one which a killed rank left means nothing."""
    return run.logs / f"exporting-{pid}"


def _places_in_libraries() -> list[tuple[str, int]]:
    """Daemon threads are left out: those of trackers and progress bars poll whatever the job does."""
    frames = sys._current_frames()
    # This frame holds `frames`. In that cycle, the others' tensors would stay on the GPU until the next collection.
    del frames[threading.get_ident()]
    working = [frames[thread.ident] for thread in threading.enumerate() if not thread.daemon and thread.ident in frames]
    places = [(frame.f_code.co_filename, line) for top in working for frame, line in traceback.walk_stack(top)]
    return [(file, line) for file, line in places if "-packages/" in file or file.startswith(_OURS)]


# MERGED launch.idleness: Where no rank waits in a collective, nothing times out. Such a hang shows in ranks that do
# nothing, or only spin.

BUSY_SHARE = 0.03  # of a core; the libraries' polling threads stay well below it
TICKS_SECONDS = 0.02  # the error of a reading of CPU time
LOOKS = 30  # in one timeout
MARGIN_SECONDS = 2  # so that a collective's own timeout comes first
SPIN_MARGIN_SECONDS = 10

Stall = Literal["", "idle", "spinning"]


def spin_limit(timeout: int) -> int:
    """Busy ranks get longer than idle ones, since one long computation looks the same."""
    return 2 * timeout + SPIN_MARGIN_SECONDS


class _Counters(NamedTuple):
    cpu_seconds: float
    traffic: str
    progress: tuple[int, int] | None  # a rank's heartbeat and peak memory; None for a process that a rank has started


class Idleness:
    """Work is CPU time, reading or writing, by a rank or by any process that it started.

    Progress is all of that but a rank's own CPU time, and also its heartbeat and a new peak of its memory.
    """

    def __init__(self, run: RunFolder, pids: Mapping[int, int], timeout: int) -> None:
        self._run = run
        self._pids = pids
        self._timeout = timeout
        self._every = max(1, timeout / LOOKS)
        self._idle_seconds = self._stalled_seconds = 0.0
        self._looked_at = time.monotonic()
        self._peaks = dict.fromkeys(pids, 0)  # in MiB
        self._counters = self._read()

    def stall(self) -> Stall:
        """Empty until it has lasted too long."""
        if (passed := time.monotonic() - self._looked_at) >= self._every:
            self._look(passed)
        if self._idle_seconds > self._timeout + MARGIN_SECONDS:
            return "idle"
        return "spinning" if self._stalled_seconds > spin_limit(self._timeout) else ""

    def _look(self, passed: float) -> None:
        before, now = self._counters, self._read()
        self._counters = now
        self._looked_at = time.monotonic()
        # A longer gap means that the launcher was suspended, and perhaps the whole job with it.
        is_quiet = passed < 5 * self._every and before.keys() == now.keys()
        is_quiet = is_quiet and all(now[pid].traffic == before[pid].traffic for pid in now)
        if not is_quiet or (0 in self._pids and is_exporting(self._run, self._pids[0])):
            self._idle_seconds = self._stalled_seconds = 0
            return
        busy = [
            pid for pid in now if now[pid].cpu_seconds - before[pid].cpu_seconds > BUSY_SHARE * passed + TICKS_SECONDS
        ]
        progresses = any(now[pid].progress is None or now[pid].progress != before[pid].progress for pid in busy)
        self._idle_seconds = 0 if busy else self._idle_seconds + passed
        self._stalled_seconds = 0 if progresses else self._stalled_seconds + passed

    def _read(self) -> dict[int, _Counters]:
        counters = {}
        for rank, pid in self._pids.items():
            with suppress(psutil.Error):
                main = psutil.Process(pid)
                self._peaks[rank] = max(self._peaks[rank], main.memory_info().rss >> 20)
                for process in (main, *main.children(recursive=True)):
                    traffic = ""
                    with suppress(OSError):  # as text, since sandboxes spell its fields in ways that psutil refuses
                        traffic = Path(f"/proc/{process.pid}/io").read_text()
                    progress = (last_beat(self._run, rank), self._peaks[rank]) if process is main else None
                    counters[process.pid] = _Counters(sum(process.cpu_times()[:4]), traffic, progress)
        return counters
