"""summary.json: how the run stands. The launcher keeps it, since it outlives any rank."""

import json
import platform
import time
from contextlib import suppress
from importlib import metadata
from typing import Any, Self

from zlaunch import __version__
from zlaunch.errors import Stopped
from zlaunch.run_folder import RunFolder, write_json
from zlaunch.training.events import Event

LIBRARIES = ("torch", "deepspeed", "accelerate", "transformers", "diffusers", "peft", "datasets", "safetensors")
PROGRESS = (
    "resumed_from", "steps", "skipped_steps", "loss", "eval_loss", "best_step", "best_eval_loss", "warning", "results",
    "peak_memory_bytes",
)  # fmt: skip


def stored_summary(run: RunFolder) -> dict[str, Any]:
    try:
        return dict(json.loads(run.summary.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


class Summary:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._started = time.monotonic()
        self._is_ours = not run.holds_work  # an earlier run's summary stands until this one is sure to go on
        versions = {"zlaunch": __version__, "python": platform.python_version()}
        self.values: dict[str, Any] = {
            "status": "running",
            "versions": versions | {name: metadata.version(name) for name in LIBRARIES},
        }

    def __enter__(self) -> Self:
        if self._is_ours:
            self.update()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not self._is_ours or self._run.is_lost:
            return
        seconds = round(time.monotonic() - self._started, 1)
        if not error:
            self.update(status="finished", seconds=seconds)
            return
        with suppress(OSError):  # a full disk must not hide the error that it caused
            self.update(status="stopped" if isinstance(error, Stopped) else "failed", seconds=seconds, error=str(error))

    def update(self, **values: Any) -> None:
        self._is_ours = True
        self.values |= values
        self._run.check_is_ours()
        write_json(self._run.summary, self.values)

    def forget_progress(self) -> None:
        """The ranks start again, and will say how far they come."""
        self.values = {key: value for key, value in self.values.items() if key not in PROGRESS}

    def absorb(self, event: Event) -> None:
        if event["event"] == "summary":
            self.values |= {key: value for key, value in event.items() if key != "event"}
