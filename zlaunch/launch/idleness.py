"""Where no rank waits in a collective, nothing times out. Such a hang shows in ranks that do nothing at all."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

BUSY_SHARE = 0.03  # of a core; the libraries' polling threads stay well below it
TICKS_SECONDS = 0.02  # the error of a reading of CPU time
LOOKS = 30  # in one timeout
MARGIN_SECONDS = 2  # so that a collective's own timeout comes first


class Idleness:
    """Work is CPU time, reading or writing, by a rank or by any process that it started."""

    def __init__(self, pids: Iterable[int], timeout: int) -> None:
        self._pids, self._timeout, self._every = list(pids), timeout, max(1, timeout / LOOKS)
        self._seconds, self._looked_at, self._counters = 0.0, time.monotonic(), self._read()

    def is_too_long(self) -> bool:
        if (passed := time.monotonic() - self._looked_at) >= self._every:
            before, self._counters, self._looked_at = self._counters, self._read(), time.monotonic()
            is_idle = before.keys() == self._counters.keys() and all(
                cpu - before[pid][0] <= BUSY_SHARE * passed + TICKS_SECONDS and traffic == before[pid][1]
                for pid, (cpu, traffic) in self._counters.items()
            )
            # A longer gap means that the launcher was suspended, and perhaps the whole job with it.
            self._seconds = self._seconds + passed if is_idle and passed < 5 * self._every else 0
        return self._seconds > self._timeout + MARGIN_SECONDS

    def _read(self) -> dict[int, tuple[float, str]]:
        counters = {}
        for pid in self._pids:
            with suppress(psutil.Error):
                rank = psutil.Process(pid)
                for process in (rank, *rank.children(recursive=True)):
                    traffic = ""
                    with suppress(OSError):  # as text, since sandboxes spell its fields in ways that psutil refuses
                        traffic = Path(f"/proc/{process.pid}/io").read_text()
                    counters[process.pid] = sum(process.cpu_times()[:4]), traffic
        return counters
