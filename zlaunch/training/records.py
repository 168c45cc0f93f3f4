"""What a run writes down as it goes."""

import json
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from zlaunch.advice import advice
from zlaunch.api import Sample
from zlaunch.errors import Stopped, ZlaunchError, in_one_line
from zlaunch.files import write_json
from zlaunch.run.events import EventLog, append_line
from zlaunch.run.folder import RunFolder
from zlaunch.run.metrics import Metrics, Numbers, samples_at
from zlaunch.spec import Spec
from zlaunch.tensors.stream import Stream
from zlaunch.training.trackers import TRACKERS, Ending, Tracker
from zlaunch.zero.engine import Engine


class RunRecords(EventLog):
    """Every rank may call it; rank 0 alone writes."""

    def __init__(self, run: RunFolder, rank: int) -> None:
        super().__init__(run.events)
        self._run = run
        self.writes = rank == 0
        self.eval_loss_before: float | None = None
        self.failure: ZlaunchError | None = None
        self._defers_failure = False
        self._subscribers: list[threading.Event] = []

    @contextmanager
    def deferring_failure(self) -> Iterator[None]:
        """Inside, a write that fails only sets `failure`, so that rank 0 stays in step and the ranks can save."""
        self._defers_failure = True
        try:
            yield
        finally:
            self._defers_failure = False

    def subscribe(self) -> threading.Event:
        """It is set now, and after each line of metrics."""
        self._subscribers.append(has_news := threading.Event())
        has_news.set()
        return has_news

    def emit(self, event: str, **values: Any) -> None:
        if self.writes:
            with self._writing():
                super().emit(event, **values)

    def metrics(self, values: dict[str, Any]) -> None:
        if self.writes:
            with self._writing():
                append_line(self._run.metrics, values)
            for has_news in self._subscribers:
                has_news.set()

    def baseline(self, eval_loss: float | None) -> None:
        """The validation loss at step 0, which has no line."""
        if eval_loss is not None:
            self.eval_loss_before = eval_loss
            self.emit("summary", eval_loss_before=eval_loss)

    def sample(self, step: int, number: int, prompt: str, sample: Sample) -> None:
        if self.writes:
            with self._writing():
                self._write_sample(step, number, prompt, sample)

    def snapshot(self, step: int, weights: Stream, save: Callable[[Stream, Path], None]) -> None:
        if self.writes:
            with self._writing():
                save(weights, self._run.sample_folder(step))
        deque(weights, maxlen=0)  # gathering takes every rank

    def _write_sample(self, step: int, number: int, prompt: str, sample: Sample) -> None:
        self._run.samples.mkdir(exist_ok=True)
        if isinstance(sample, str):
            shown, written = sample, {"answer": sample}
        else:
            path = self._run.sample_folder(step) / f"{number}.png"
            path.parent.mkdir(exist_ok=True)
            sample.save(path)
            shown, written = str(path), {"picture": str(path.relative_to(self._run.samples))}
        append_line(self._run.sample(step), {"step": step, "prompt": prompt} | written)
        self.emit("sample", step=step, prompt=prompt, answer=shown)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._run.check_is_ours()
        try:
            yield
        except OSError as error:
            if not self._defers_failure:
                raise
            what = f"{error.filename or self._run.path} can't be written to ({error.strerror}). {advice(str(error))}"
            self.failure = self.failure or ZlaunchError(what.strip())


# MERGED training.tracking: Feeds the trackers of `report_to` from the run's own files. Each has a thread on rank 0,
# so no step waits for one.

Place = tuple[int, int]  # a step, and one of these:
NUMBERS, SAMPLES = 0, 1
NOWHERE: Place = (-1, SAMPLES)

CLOSING_SECONDS = 60
STOPPING_SECONDS = 5
RETRY_SECONDS = (5, 15, 60, 300)  # the last one repeats


class Tracking:
    """Every rank makes one; rank 0 alone sends. Only `close` is sure to flush, since ranks leave by `os._exit`."""

    def __init__(self, engine: Engine, run: RunFolder, spec: Spec, start: int, records: RunRecords) -> None:
        self._engine, self._records, self._is_wanted = engine, records, bool(spec.report_to)
        self._feeds: list[_Feed] = []
        for name in dict.fromkeys(spec.report_to if records.writes else ()):
            try:
                self._feeds.append(_Feed(name, run, spec, start, records))
            except Exception as error:
                _report(f"{name} can't be loaded, and the run goes on without it", error, run, records)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.close(error)

    def close(self, error: BaseException | None = None) -> None:
        feeds, self._feeds = self._feeds, []
        seconds = STOPPING_SECONDS if error else CLOSING_SECONDS
        deadline = time.monotonic() + seconds
        for feed in feeds:
            feed.end("stopped" if isinstance(error, Stopped) else "failed" if error else "finished")
        for feed in feeds:
            feed.join(max(0, deadline - time.monotonic()))
            if feed.is_alive():
                with suppress(OSError):
                    self._records.note(
                        f"{feed.name} did not finish in {seconds} seconds, and may lack some steps. "
                        "metrics.jsonl has them all."
                    )
        # All ranks stop together, and the first to leave ends the rest.
        if self._is_wanted and isinstance(error, Stopped):
            with suppress(RuntimeError):
                self._engine.agree(0)

    def close_after_the_main_thread(self) -> None:
        """For a script, which has no last call to make. An exit handler would come after the trackers' own."""

        def wait() -> None:
            threading.main_thread().join()
            self.close()

        if self._feeds:
            threading.Thread(target=wait).start()


class _Entry(NamedTuple):
    place: Place
    send: Callable[[], None]
    is_metrics: bool = False


class _Feed(threading.Thread):
    """Notes how far its tracker has come, so that a retry or a resumed run sends what is missing, and nothing twice."""

    def __init__(self, name: str, run: RunFolder, spec: Spec, start: int, records: RunRecords) -> None:
        super().__init__(name=name, daemon=True)
        self._run, self._records, self._from = run, records, start
        self._bookmark = run.bookmark(name)
        self._tracker: Tracker = TRACKERS[name](self._bookmark.parent, run.path.resolve().name, spec.as_written())
        self._metrics = Metrics(run.metrics)
        self._last_read = 0  # the step
        self._unsent: deque[_Entry] = deque()
        self._known_as = ""  # until the tracker has started
        self._failures = 0  # since it last took anything
        self._reported: set[str] = set()
        self._ending: Ending = "finished"
        self._has_ended = threading.Event()
        self._has_news = records.subscribe()
        self.start()

    def end(self, ending: Ending) -> None:
        self._ending = ending
        self._has_ended.set()
        self._has_news.set()

    def run(self) -> None:
        while not self._has_ended.is_set():
            self._has_news.clear()
            try:
                self._catch_up(is_last=False)
            except Exception as error:
                self._report_once("failed, and will be tried again while the run goes on", error)
                self._has_ended.wait(RETRY_SECONDS[min(self._failures, len(RETRY_SECONDS) - 1)])
                self._failures += 1
            else:
                if not self._has_ended.is_set():
                    self._has_news.wait()
        self._close()

    def _close(self) -> None:
        try:
            try:
                self._catch_up(is_last=True)
            finally:
                if self._known_as:
                    self._tracker.finish(self._ending)
        except Exception as error:
            self._report_once("still fails at the end, and lacks some of the run; metrics.jsonl has every step", error)

    def _catch_up(self, is_last: bool) -> None:
        if not self._known_as:
            self._begin()
        self._read()
        while self._unsent:
            self._send_next(is_last)
            self._read()
        if is_last:
            self._add_samples(self._last_read)
            while self._unsent:
                self._send_next(is_last)

    def _begin(self) -> None:
        known_as, self._reached = None, NOWHERE
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._bookmark.read_bytes())
            known_as, self._reached = stored["id"], (stored["step"], stored["part"])
        if self._tracker.can_forget:
            self._reached = min(self._reached, (self._from, SAMPLES))
        self._bookmark.parent.mkdir(parents=True, exist_ok=True)
        self._known_as = self._tracker.start(known_as, self._reached[0] + 1)
        if self._known_as != known_as and not self._tracker.can_forget:  # a new run gets every step
            self._reached = NOWHERE
        config = partial(self._tracker.config, self._reached[0] + 1)
        self._unsent.append(_Entry(self._reached, config))
        self._reach(self._reached)

    def _read(self) -> None:
        """Reads on to the next metrics to send. A step's samples are all there only once the next step has its line."""
        lines = self._metrics.news()
        while not any(entry.is_metrics for entry in self._unsent) and (line := next(lines, None)):
            self._add_samples(self._last_read)
            self._last_read, numbers = line
            self._add_numbers(self._last_read, numbers)

    def _add_numbers(self, step: int, numbers: Numbers) -> None:
        if self._reached < (step, NUMBERS):
            send = partial(self._tracker.numbers, step, {name: float(value) for name, value in numbers.items()})
            self._unsent.append(_Entry((step, NUMBERS), send, is_metrics=True))

    def _add_samples(self, step: int) -> None:
        if not step and (loss := self._records.eval_loss_before) is not None:
            self._add_numbers(0, {"eval_loss": loss})
        if self._reached < (step, SAMPLES) and (samples := list(samples_at(self._run, step))):
            self._unsent.append(_Entry((step, SAMPLES), partial(self._tracker.samples, step, samples)))

    def _send_next(self, is_last: bool) -> None:
        """The spec and samples get one retry. They are then skipped if the next metrics show the tracker to be up."""
        try:
            self._unsent[0].send()
        except Exception as error:
            metrics = next((entry for entry in self._unsent if entry.is_metrics), None)
            if not metrics or metrics is self._unsent[0] or not (self._failures or is_last):
                raise
            metrics.send()
            while self._unsent[0] is not metrics:
                self._unsent.popleft()
            self._report_once("takes the metrics, but not the spec or some samples", error)
        self._failures = 0
        self._reach(self._unsent.popleft().place)

    def _reach(self, place: Place) -> None:
        self._reached = place
        write_json(self._bookmark, {"id": self._known_as, "step": place[0], "part": place[1]})

    def _report_once(self, what: str, error: Exception) -> None:
        if what not in self._reported:
            self._reported.add(what)
            _report(f"{self.name} {what}", error, self._run, self._records)


def _report(what: str, error: Exception, run: RunFolder, records: RunRecords) -> None:
    with suppress(OSError):
        cause = f"{type(error).__name__}: {in_one_line(error)}".rstrip(". ")
        records.note(f"{what} ({cause}). See {run.rank_log(0)}.")
        traceback.print_exception(error)
