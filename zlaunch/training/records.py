"""What a run writes down as it goes."""

from typing import Any

from zlaunch.run_folder import RunFolder
from zlaunch.training.events import EventLog, append_line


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

    def sample(self, step: int, prompt: str, answer: str) -> None:
        if self._writes:
            self._run.samples.mkdir(exist_ok=True)
            append_line(self._run.sample(step), {"step": step, "prompt": prompt, "answer": answer})
        self.emit("sample", step=step, prompt=prompt, answer=answer)
