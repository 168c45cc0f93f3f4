"""Feeds the trackers of `report_to` from the run's own files. Each has a thread on rank 0, so no step waits for one."""

import json
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from zlaunch.errors import Stopped
from zlaunch.run_folder import RunFolder, write_json
from zlaunch.spec import Spec
from zlaunch.training.records import Records
from zlaunch.training.trackers import TRACKERS, Tracker
from zlaunch.training.written import Metrics, samples_at
from zlaunch.zero.session import Session

Place = tuple[int, int]  # a step, and one of these:
NUMBERS, SAMPLES = 0, 1
NOWHERE: Place = (-1, SAMPLES)

CLOSING_SECONDS = 60
STOPPING_SECONDS = 5


class Tracking:
    """Every rank makes one; rank 0 alone sends. Only `close` is sure to flush, since ranks leave by `os._exit`."""

    def __init__(self, session: Session, run: RunFolder, spec: Spec, start: int, records: Records) -> None:
        self._session, self._records, self._is_wanted = session, records, bool(spec.report_to)
        self._feeds: list[_Feed] = []
        for name in dict.fromkeys(spec.report_to if records.writes else ()):
            with _costing_a_note(name, run, records):
                self._feeds.append(_Feed(name, run, spec, start, records))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.close(error)

    def close(self, error: BaseException | None = None) -> None:
        feeds, self._feeds = self._feeds, []
        seconds = STOPPING_SECONDS if error else CLOSING_SECONDS
        deadline = time.monotonic() + seconds
        for feed in feeds:
            feed.end(is_well=not error or isinstance(error, Stopped))
        for feed in feeds:
            feed.join(max(0, deadline - time.monotonic()))
            if feed.is_alive():
                with suppress(OSError):
                    self._records.note(
                        f"{feed.name} did not finish in {seconds} seconds, and may lack some steps. "
                        "metrics.jsonl has them all."
                    )
        if self._is_wanted and isinstance(
            error, Stopped
        ):  # all ranks stop together, and the first to leave ends the rest
            with suppress(RuntimeError):
                self._session.agree(0)

    def close_after_the_main_thread(self) -> None:
        """For a script, which has no last call to make. An exit handler would come after the trackers' own."""

        def wait() -> None:
            threading.main_thread().join()
            self.close()

        if self._feeds:
            threading.Thread(target=wait).start()


class _Feed(threading.Thread):
    """Notes how far its tracker has come, so that a resumed run sends what is missing, and nothing twice."""

    def __init__(self, name: str, run: RunFolder, spec: Spec, start: int, records: Records) -> None:
        super().__init__(name=name, daemon=True)
        self._run, self._spec, self._records, self._from = run, spec, records, start
        self._bookmark = run.bookmark(name)
        self._folder = self._bookmark.parent
        self._tracker: Tracker = TRACKERS[name](self._folder, run.path.resolve().name)
        self._has_news, self._is_ending, self._is_well = records.subscribe(), False, True
        self.start()

    def end(self, is_well: bool) -> None:
        self._is_well, self._is_ending = is_well, True
        self._has_news.set()

    def run(self) -> None:
        with _costing_a_note(self.name, self._run, self._records):
            self._begin()
            metrics, step, is_last = Metrics(self._run.metrics), 0, False
            while not is_last:
                self._has_news.wait()
                self._has_news.clear()
                is_last = self._is_ending
                for later, numbers in metrics.news():
                    self._complete(step)
                    step = later
                    if self._reached < (step, NUMBERS):
                        self._tracker.numbers(step, {name: float(value) for name, value in numbers.items()})
                        self._reach((step, NUMBERS))
            self._complete(step)
            self._tracker.finish(self._is_well)

    def _begin(self) -> None:
        known_as, self._reached = None, NOWHERE
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._bookmark.read_bytes())
            known_as, self._reached = stored["id"], (stored["step"], stored["part"])
        if self._tracker.can_forget:
            self._reached = min(self._reached, (self._from, SAMPLES))
        self._folder.mkdir(parents=True, exist_ok=True)
        self._known_as = self._tracker.start(self._spec.as_written(), known_as, self._reached[0] + 1)
        self._reach(self._reached)

    def _complete(self, step: int) -> None:
        """A step's samples are all there only once the next step has its line."""
        if self._reached < (step, SAMPLES):
            if not step and (loss := self._records.eval_loss_before) is not None:
                self._tracker.numbers(0, {"eval_loss": loss})
            if samples := list(samples_at(self._run, step)):
                self._tracker.samples(step, samples)
                self._reach((step, SAMPLES))

    def _reach(self, place: Place) -> None:
        self._reached = place
        write_json(self._bookmark, {"id": self._known_as, "step": place[0], "part": place[1]})


@contextmanager
def _costing_a_note(name: str, run: RunFolder, records: Records) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(OSError):
            what = f"{type(error).__name__}: {str(error)[:300]}".rstrip(". \n")
            records.note(f"{name} failed, and the run goes on without it ({what}). See {run.rank_log(0)}.")
            traceback.print_exc()
