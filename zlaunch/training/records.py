"""What a run writes down as it goes: events for the launcher, metrics.jsonl and the samples."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zlaunch.advice import advice
from zlaunch.errors import ZlaunchError
from zlaunch.run.events import EventLog, append_line
from zlaunch.run.folder import RunFolder

if TYPE_CHECKING:  # They need torch.
    from zlaunch.api import Sample
    from zlaunch.tensors.reader import TensorStream


class RunRecords(EventLog):
    """Writes the run's records. Every rank may call it; rank 0 alone writes."""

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
        """Returns an event that is set now, and after each line of metrics."""
        has_news = threading.Event()
        self._subscribers.append(has_news)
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
        """Records the validation loss at step 0, which has no line."""
        if eval_loss is not None:
            self.eval_loss_before = eval_loss
            self.emit("summary", eval_loss_before=eval_loss)

    def sample(self, step: int, number: int, prompt: str, sample: "Sample") -> None:
        if not self.writes:
            return
        with self._writing():
            self._run.samples.mkdir(exist_ok=True)
            if isinstance(sample, str):
                shown = sample
                written = {"answer": sample}
            else:
                path = self._run.sample_folder(step) / f"{number}.png"
                path.parent.mkdir(exist_ok=True)
                sample.save(path)
                shown = str(path)
                written = {"picture": str(path.relative_to(self._run.samples))}
            append_line(self._run.sample(step), {"step": step, "prompt": prompt} | written)
            self.emit("sample", step=step, prompt=prompt, answer=shown)

    def snapshot(self, step: int, weights: "TensorStream", save: Callable[["TensorStream", Path], None]) -> None:
        if self.writes:
            with self._writing():
                save(weights, self._run.sample_folder(step))
        deque(weights, maxlen=0)  # Gathering takes every rank.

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
