"""The layout of a run's `output`, and the rule that zlaunch changes only what it wrote."""

import fcntl
import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from zlaunch.errors import UsageError, some_of

FORMAT_VERSION = 1
MARKER = ".zlaunch"
STAGING_SUFFIX = ".partial"


def write_json(path: Path, value: Any) -> None:
    """Replaces `path` in one step, so that a reader never sees half of it."""
    draft = path.with_name(path.name + STAGING_SUFFIX)
    draft.write_text(json.dumps(value, indent=2) + "\n")
    draft.replace(path)


def first_free(numbered: Callable[[int], Path]) -> Path:
    return next(path for path in map(numbered, itertools.count(1)) if not path.exists())


class Places(NamedTuple):
    """Where the results go."""

    model: Path
    merged: Path
    comfyui: Path


class RunFolder:
    def __init__(self, path: Path, node: int = 0) -> None:
        self.path, of_node = path, f"-{node}" if node else ""
        self.model = path / "model"
        self.merged = path / "merged"
        self.comfyui = path / "comfyui.safetensors"
        self.results = Places(self.model, self.merged, self.comfyui)
        self.checkpoints = path / "checkpoints"
        self.earlier = path / "earlier"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.samples = path / "samples"
        self.cache = path / "cache"  # only where the nodes need one together, and share no other
        self.config = path / "config"
        self.spec = self.config / "spec.yaml"
        self.record = self.config / "run.json"
        self.accelerate_config = self.config / "accelerate.yaml"
        self.deepspeed_config = self.config / "deepspeed.json"
        self.memory_limits = self.config / "memory-limits.json"
        self.logs = path / "logs"
        self.launcher_log = self.logs / f"launcher{of_node}.log"
        self.job = self.logs / f"job{of_node}.json"  # it names files of that node's own
        self.events = self.logs / "events.jsonl"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def rank_start(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.start.json"

    def rank_error(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.error.json"

    def sample(self, step: int) -> Path:
        return self.samples / f"step-{step}.jsonl"

    def sample_folder(self, step: int) -> Path:
        return self.samples / f"step-{step}"

    def bookmark(self, tracker: str) -> Path:
        return self.path.resolve() / "trackers" / tracker / "bookmark.json"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def saved_steps(self) -> list[int]:
        """Those that have a checkpoint, oldest first."""
        names = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in self.checkpoints.glob("step-*/"))
        return sorted(int(name[1]) for name in names if name)

    @property
    def is_run(self) -> bool:
        """`cp run/* elsewhere` leaves the marker behind."""
        return (self.path / MARKER).exists() or self.is_recorded

    @property
    def is_recorded(self) -> bool:
        """Whether zlaunch itself has trained here. Under `zlaunch run`, a script may lay the folder out as it likes."""
        return self.record.exists() or any(self.checkpoints.glob("step-*/weights-0.safetensors"))

    @property
    def holds_work(self) -> bool:
        return bool(self.saved_steps()) or self.model.exists()

    def move_aside(self) -> Path | None:
        """Renames an earlier run to the first free `NAME.old-N`, and returns that. Its memory limits hold on."""
        with self._refusing_os_errors():
            if not self.is_run:
                return None
            with self._locked():
                folder = self.path.resolve()
                aside = folder.rename(first_free(lambda number: folder.with_name(f"{folder.name}.old-{number}")))
                folder.mkdir()  # `path` may be a link to it
                if (limits := RunFolder(aside).memory_limits).exists():
                    (folder / MARKER).touch()
                    self.config.mkdir()
                    shutil.copy(limits, self.memory_limits)
                return aside

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for one run. It must be new, empty or an earlier run's."""
        with self._refusing_os_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            present = sorted(entry.name for entry in self.path.iterdir())
            if present and not self.is_run:
                raise UsageError(
                    f"{self.path} holds files that zlaunch did not write ({some_of(present)}). "
                    "Choose a new or empty folder.",
                    "output",
                )
            lock = self._locked()
        with lock:
            with self._refusing_os_errors():
                self._mark()
                self.config.mkdir(exist_ok=True)
                self.logs.mkdir(exist_ok=True)
            yield

    def _mark(self) -> None:
        marker = self.path / MARKER
        if not (stored := re.search(r'"format_version": (\d+)', marker.read_text(errors="replace"))):
            marker.write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n")
        elif int(stored[1]) > FORMAT_VERSION:
            raise UsageError(f"a newer zlaunch wrote {self.path}. Upgrade zlaunch to go on with it.", "output")

    def _locked(self) -> TextIO:
        """The open marker file. The lock lasts until it is closed, or its holder dies."""
        marker = (self.path / MARKER).open("a")
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            marker.close()
            raise UsageError(f"another run is using {self.path}. Choose another folder.", "output") from None
        return marker

    @contextmanager
    def _refusing_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"can't write to {self.path} ({error.strerror}). Choose a folder that you can write to.", "output"
            ) from None
