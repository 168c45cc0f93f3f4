"""Keeps report.html up to date, from a thread of the launcher. Nothing that goes wrong here reaches the run."""

import os
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from zlaunch.errors import Stopped
from zlaunch.files import atomic_write, draft_of
from zlaunch.progress import Progress
from zlaunch.run.events import Summary
from zlaunch.run.folder import RunFolder

if TYPE_CHECKING:
    from zlaunch.ui.page import Page

SIGNATURE = b'<meta name="generator" content="zlaunch">'
POLL_SECONDS = 1
REFRESH_SECONDS = 10
REST = 50  # times the CPU time of a refresh, so that refreshing takes about 2% of one core
LAST_SECONDS = 60
LAST_SECONDS_WHEN_STOPPED = 1.5


def is_foreign(page: Path) -> bool:
    """Whether there is a file that zlaunch did not write, and so must not replace."""
    with suppress(FileNotFoundError), page.open("rb") as file:
        return SIGNATURE not in file.read(1000)
    return False


class LiveReport:
    """Rewrites the report while it is entered. Enter it before the summary, so that it sees the final status."""

    def __init__(self, run: RunFolder, summary: Summary, progress: Progress) -> None:
        self._run = run
        self._summary = summary
        self._progress = progress
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._is_ending = threading.Event()
        self._writing = threading.Lock()
        self._page: Page | None = None
        self._has_left = False
        self._has_complained = False

    def __enter__(self) -> Self:
        # A notebook sets it, and matplotlib won't import where that module is missing.
        if os.environ.get("MPLBACKEND", "").startswith("module://"):
            del os.environ["MPLBACKEND"]
        self._thread.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._is_ending.set()
        try:
            self._thread.join(LAST_SECONDS_WHEN_STOPPED if isinstance(error, Stopped) else LAST_SECONDS)
        finally:
            if self._thread.is_alive():  # The charts may be some steps behind, but the status must be right.
                self._write()
            with self._writing:
                self._has_left = True

    @property
    def _has_begun(self) -> bool:
        """Whether it is known what trains. Until then, the folder may be a plain script's, or hold a refused run."""
        return "trainable_parameters" in self._summary.values

    def _follow(self) -> None:
        due = last_cost = 0.0
        shown_sizes = None
        is_last = False
        while not is_last:
            is_last = self._is_ending.wait(POLL_SECONDS)
            if not self._has_begun or not (is_last or time.monotonic() >= due):
                continue
            started = time.thread_time()
            with self._errors_as_notes():
                sizes = [path.stat().st_size for path in (self._run.metrics, self._run.events) if path.exists()]
                if sizes == shown_sizes and not is_last:
                    continue
                shown_sizes = sizes
                self._opened_page().read(dict(self._summary.values))
            self._write()
            cost = time.thread_time() - started
            # One slow refresh, such as a resumed run's first, says little.
            due = time.monotonic() + max(REFRESH_SECONDS, REST * min(cost, last_cost))
            last_cost = cost

    def _opened_page(self) -> "Page":
        from zlaunch.ui.page import Page  # A spec error should not wait for numpy and jinja.

        self._page = self._page or Page(self._run)
        return self._page

    def _write(self) -> None:
        path = self._run.report
        with self._writing, self._errors_as_notes():
            if self._has_left or not self._has_begun or self._run.is_lost:
                return
            text = self._opened_page().text(dict(self._summary.values))
            if is_foreign(path):
                self._complain(f"{path} is not zlaunch's, so it is left alone, and there is no report.")
                return
            with atomic_write(path, draft_of(path)) as draft:
                draft.write_text(text, "utf-8")

    @contextmanager
    def _errors_as_notes(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_complained and not self._has_left and not self._run.is_lost:
                with suppress(OSError):
                    traceback.print_exc()
                what = f"{type(error).__name__}: {error}"
                problem = self._run.write_problem()
                outlook = f"The run will fail too: {problem}" if problem else "The run is not affected."
                self._complain(f"{self._run.report} could not be brought up to date ({what}). {outlook}")

    def _complain(self, text: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            self._progress.note(text)
