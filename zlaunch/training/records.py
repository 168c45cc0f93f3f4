"""What a run writes down as it goes."""

import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zlaunch.run_folder import RunFolder
from zlaunch.tasks.task import Sample
from zlaunch.training.events import EventLog, append_line
from zlaunch.weights.tensors import Stream


class Records(EventLog):
    """Every rank may call it; rank 0 alone writes."""

    def __init__(self, run: RunFolder, rank: int) -> None:
        super().__init__(run.events)
        self._run = run
        self.writes = rank == 0
        self.eval_loss_before: float | None = None
        self._subscribers: list[threading.Event] = []

    def subscribe(self) -> threading.Event:
        """It is set now, and after each line of metrics."""
        self._subscribers.append(has_news := threading.Event())
        has_news.set()
        return has_news

    def emit(self, event: str, **values: Any) -> None:
        if self.writes:
            super().emit(event, **values)

    def metrics(self, values: dict[str, Any]) -> None:
        if self.writes:
            append_line(self._run.metrics, values)
            for has_news in self._subscribers:
                has_news.set()

    def baseline(self, eval_loss: float | None) -> None:
        """The held-out loss at step 0, which has no line."""
        if eval_loss is not None:
            self.eval_loss_before = eval_loss
            self.emit("summary", eval_loss_before=eval_loss)

    def sample(self, step: int, number: int, prompt: str, sample: Sample) -> None:
        if not self.writes:
            return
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

    def snapshot(self, step: int, weights: Stream, save: Callable[[Stream, Path], None]) -> None:
        if self.writes:
            save(weights, self._run.sample_folder(step))
        else:
            deque(weights, maxlen=0)  # gathering takes every rank
