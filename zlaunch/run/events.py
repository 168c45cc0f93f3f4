"""The event log, in which rank 0 tells the launcher what happens, and summary.json, which the launcher keeps."""

import json
import math
import platform
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from zlaunch import __version__
from zlaunch.errors import Stopped
from zlaunch.files import write_json
from zlaunch.progress import Progress
from zlaunch.run.folder import RunFolder

Event = dict[str, Any]

POLL_SECONDS = 0.1
LIBRARIES = ("torch", "deepspeed", "accelerate", "transformers", "diffusers", "peft", "datasets", "safetensors")
PROGRESS_KEYS = (
    "resumed_from", "steps", "skipped_steps", "loss", "eval_loss", "best_step", "best_eval_loss", "warning", "results",
    "peak_memory_bytes", "exported_step", "stopped_early",
)  # fmt: skip


def with_null_for_nan(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}


def append_line(path: Path, values: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(with_null_for_nan(values), ensure_ascii=False) + "\n")


class EventLog(Progress):
    """Appends events to a file, as lines of JSON."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def emit(self, event: str, **values: Any) -> None:
        append_line(self._path, {"event": event} | values)

    def stage(self, text: str) -> None:
        self.emit("stage", text=text)

    def advance(self, done: float, total: float, unit: str = "") -> None:
        self.emit("advance", done=done, total=total, unit=unit)

    def note(self, text: str) -> None:
        self.emit("note", text=text)


@contextmanager
def tailing_events(path: Path, *handlers: Callable[[Event], None]) -> Iterator[None]:
    """Gives the handlers each event as it is written, and all of them by the end of the block."""
    done = threading.Event()

    def tail() -> None:
        with path.open("rb") as file:
            unfinished = b""
            is_last = False
            while not is_last:
                is_last = done.wait(POLL_SECONDS)
                *lines, unfinished = (unfinished + file.read()).split(b"\n")
                for event in map(json.loads, lines):
                    for handle in handlers:
                        handle(event)

    path.touch()
    thread = threading.Thread(target=tail, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def stored_summary(run: RunFolder) -> dict[str, Any]:
    try:
        return dict(json.loads(run.summary.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


class Summary:
    """summary.json: how the run stands. The launcher writes it, since it outlives any rank."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._started = time.monotonic()
        self._is_ours = not run.holds_work  # A stored run's summary stands until this one is sure to resume it.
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
        with suppress(OSError):  # A full disk must not hide the error that it caused.
            self.update(status="stopped" if isinstance(error, Stopped) else "failed", seconds=seconds, error=str(error))

    def update(self, **values: Any) -> None:
        self._is_ours = True
        self.values |= values
        self._run.check_is_ours()
        write_json(self._run.summary, self.values)

    def forget_progress(self) -> None:
        """Drops what the ranks have reported, for when they start again."""
        self.values = {key: value for key, value in self.values.items() if key not in PROGRESS_KEYS}

    def absorb(self, event: Event) -> None:
        if event["event"] == "summary":
            self.values |= {key: value for key, value in event.items() if key != "event"}
