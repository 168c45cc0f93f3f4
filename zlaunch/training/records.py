"""What a run writes down as it goes."""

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
        self._writes = rank == 0

    def emit(self, event: str, **values: Any) -> None:
        if self._writes:
            super().emit(event, **values)

    def metrics(self, values: dict[str, Any]) -> None:
        if self._writes:
            append_line(self._run.metrics, values)

    def sample(self, step: int, number: int, prompt: str, sample: Sample) -> None:
        if not self._writes:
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
        if self._writes:
            save(weights, self._run.sample_folder(step))
        else:
            deque(weights, maxlen=0)  # gathering takes every rank
