"""A rank's heartbeat, and the launcher's check of it.

Where no rank waits in a collective, nothing times out. Such a hang shows in ranks that do nothing, or only spin.
"""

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
PACKAGE_FOLDER = f"{Path(__file__).parents[1]}/"
BUSY_SHARE = 0.03  # of a core; the libraries' polling threads stay well below it
TICKS_SECONDS = 0.02  # the error of a reading of CPU time
POLLS = 30  # in one timeout
MARGIN_SECONDS = 2  # so that a collective's own timeout comes first
SPIN_MARGIN_SECONDS = 10

Stall = Literal["", "idle", "spinning"]


def start_heartbeat(run: RunFolder, rank: int) -> None:
    """Touches the rank's start file whenever its threads are found in other library code than before.

    A loop in the user's own code does not count, nor does one call that never returns, such as a wait for a stuck GPU.
    """

    def beat() -> None:
        before = None
        while True:
            now = _library_frames()
            if now != before:
                with suppress(OSError):
                    os.utime(run.rank_start(rank))
            before = now
            time.sleep(BEAT_SECONDS)

    threading.Thread(target=beat, daemon=True).start()


@contextmanager
def exporting(run: RunFolder) -> Iterator[None]:
    """Exempts rank 0 from the stall check, since an export may wait for a slow disk for any time."""
    mark = _export_mark(run, os.getpid())
    with suppress(OSError):
        mark.touch()
    try:
        yield
    finally:
        with suppress(OSError):
            mark.unlink()


def _export_mark(run: RunFolder, pid: int) -> Path:
    """The mark has the process's id, so that one which a killed rank left means nothing."""
    return run.logs / f"exporting-{pid}"


def _library_frames() -> list[tuple[str, int]]:
    """The library lines that threads are in. Daemons are left out: trackers and progress bars always poll."""
    frames = sys._current_frames()
    # This frame holds `frames`. In that cycle, the others' tensors would stay on the GPU until the next collection.
    del frames[threading.get_ident()]
    working = [frames[thread.ident] for thread in threading.enumerate() if not thread.daemon and thread.ident in frames]
    places = [(frame.f_code.co_filename, line) for top in working for frame, line in traceback.walk_stack(top)]
    return [(file, line) for file, line in places if "-packages/" in file or file.startswith(PACKAGE_FOLDER)]


def spin_limit(timeout: int) -> int:
    """Busy ranks get longer than idle ones, since one long computation looks the same."""
    return 2 * timeout + SPIN_MARGIN_SECONDS


class _Counters(NamedTuple):
    cpu_seconds: float
    traffic: str
    progress: tuple[int, int] | None  # a rank's heartbeat and peak memory; None for a process that a rank has started


class StallDetector:
    """Finds ranks that are idle, or busy without progress.

    Work is CPU time, reading or writing, by a rank or by any process that it started. Progress is all of that but a
    rank's own CPU time, and also its heartbeat and a new peak of its memory. So a loop that keeps printing is never
    ended, one silent computation past the limit is, and a lone rank that only waits on the network counts as hung.
    """

    def __init__(self, run: RunFolder, pids: Mapping[int, int], timeout: int) -> None:
        self._run = run
        self._pids = pids
        self._timeout = timeout
        self._every = max(1, timeout / POLLS)
        self._idle_seconds = self._stalled_seconds = 0.0
        self._polled_at = time.monotonic()
        self._peaks = dict.fromkeys(pids, 0)  # in MiB
        self._counters = self._read()

    def stall(self) -> Stall:
        """The kind of stall, once it has lasted too long. It is empty until then."""
        passed = time.monotonic() - self._polled_at
        if passed >= self._every:
            self._poll(passed)
        if self._idle_seconds > self._timeout + MARGIN_SECONDS:
            return "idle"
        return "spinning" if self._stalled_seconds > spin_limit(self._timeout) else ""

    def _poll(self, passed: float) -> None:
        before = self._counters
        now = self._counters = self._read()
        self._polled_at = time.monotonic()
        # A longer gap means that the launcher was suspended, and perhaps the whole job with it.
        is_quiet = passed < 5 * self._every and before.keys() == now.keys()
        is_quiet = is_quiet and all(now[pid].traffic == before[pid].traffic for pid in now)
        if not is_quiet or (0 in self._pids and _export_mark(self._run, self._pids[0]).exists()):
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
                    with suppress(OSError):  # It is read as text, since psutil refuses some sandboxes' spelling.
                        traffic = Path(f"/proc/{process.pid}/io").read_text()
                    progress = (self._last_heartbeat(rank), self._peaks[rank]) if process is main else None
                    counters[process.pid] = _Counters(sum(process.cpu_times()[:4]), traffic, progress)
        return counters

    def _last_heartbeat(self, rank: int) -> int:
        try:
            return self._run.rank_start(rank).stat().st_mtime_ns
        except OSError:
            return 0
