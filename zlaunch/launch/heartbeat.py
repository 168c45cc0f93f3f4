"""A rank's signs of life, by which its launcher tells slow work from a rank that spins."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from zlaunch.run_folder import RunFolder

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
