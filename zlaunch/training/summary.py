"""summary.json: how the run stands. The launcher keeps it, since it outlives any rank."""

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


class Summary:
    def __init__(self, run: RunFolder) -> None:
        self._path = run.summary
        self._started = time.monotonic()
        self.values: dict[str, Any] = {}

    def __enter__(self) -> Self:
        versions = {"zlaunch": __version__, "python": platform.python_version()}
        self.update(status="running", versions=versions | {name: metadata.version(name) for name in LIBRARIES})
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        seconds = round(time.monotonic() - self._started, 1)
        if not error:
            self.update(status="finished", seconds=seconds)
            return
        with suppress(OSError):  # a full disk must not hide the error that it caused
            self.update(status="stopped" if isinstance(error, Stopped) else "failed", seconds=seconds, error=str(error))

    def update(self, **values: Any) -> None:
        self.values |= values
        write_json(self._path, self.values)

    def absorb(self, event: Event) -> None:
        if event["event"] == "summary":
            self.values |= {key: value for key, value in event.items() if key != "event"}
