"""Rank 0 tells the launcher what happens through a file of JSON lines."""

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


def with_null_for_nan(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}


def append_line(path: Path, values: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(with_null_for_nan(values), ensure_ascii=False) + "\n")


class EventLog(Progress):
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
def following(path: Path, handle: Callable[[Event], None]) -> Iterator[None]:
    """Hands over each event as it is written, and all of them by the end of the block."""
    done = threading.Event()

    def follow() -> None:
        with path.open("rb") as file:
            unfinished, last = b"", False
            while not last:
                last = done.wait(POLL_SECONDS)
                *lines, unfinished = (unfinished + file.read()).split(b"\n")
                for line in lines:
                    handle(json.loads(line))

    path.touch()
    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


# MERGED training.summary: summary.json: how the run stands. The launcher keeps it, since it outlives any rank.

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
