"""Rank 0 tells the launcher what happens through a file of JSON lines."""

import json
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zlaunch.progress import Progress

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
