"""The layout of a run's `output`, and the rule that zlaunch changes only what it wrote."""

import fcntl
import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from zlaunch.errors import UsageError, some_of

FORMAT_VERSION = 1
MARKER = ".zlaunch"
STAGING_SUFFIX = ".partial"


def write_json(path: Path, value: Any) -> None:
    """Replaces `path` in one step, so that a reader never sees half of it."""
    draft = path.with_name(path.name + STAGING_SUFFIX)
    draft.write_text(json.dumps(value, indent=2) + "\n")
    draft.replace(path)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.merged = path / "merged"
        self.comfyui = path / "comfyui.safetensors"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.samples = path / "samples"
        self.config = path / "config"
        self.spec = self.config / "spec.yaml"
        self.accelerate_config = self.config / "accelerate.yaml"
        self.deepspeed_config = self.config / "deepspeed.json"
        self.logs = path / "logs"
        self.launcher_log = self.logs / "launcher.log"
        self.job = self.logs / "job.json"
        self.events = self.logs / "events.jsonl"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def rank_error(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.error.json"

    def sample(self, step: int) -> Path:
        return self.samples / f"step-{step}.jsonl"

    def sample_folder(self, step: int) -> Path:
        return self.samples / f"step-{step}"

    def move_aside(self) -> Path | None:
        """Renames an earlier run to the first free `NAME.old-N`, and returns that."""
        with self._refusing_os_errors():
            if not (self.path / MARKER).exists():
                return None
            with self._locked():
                folder = self.path.resolve()
                names = (folder.with_name(f"{folder.name}.old-{number}") for number in itertools.count(1))
                aside = folder.rename(next(name for name in names if not name.exists()))
                folder.mkdir()  # `path` may be a link to it
                return aside

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for one run. It must be new, empty, or left by a run that produced no result."""
        with self._refusing_os_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            present = sorted(entry.name for entry in self.path.iterdir())
            if present and MARKER not in present:
                raise UsageError(
                    f"{self.path} holds files that zlaunch did not write ({some_of(present)}). "
                    "Choose a new or empty folder.",
                    "output",
                )
            lock = self._locked()
        with lock:
            with self._refusing_os_errors():
                self._begin()
            yield

    def require_space(self, needed: int) -> None:
        free = shutil.disk_usage(self.path).free
        if free < needed:
            raise UsageError(
                f"the result needs {needed / 1e9:.2f} GB, and the disk of {self.path} has {free / 1e9:.2f} GB free. "
                "Make room, or choose a folder on another disk.",
                "output",
            )

    def _begin(self) -> None:
        untrained = {*self.samples.glob("step-0/"), *self.samples.glob(f"step-0{STAGING_SUFFIX}/")}
        drawn = sorted(set(self.samples.glob("step-*/")) - untrained)  # they may hold the only adapters of a lost run
        results = [self.model, self.merged, self.comfyui, *self.path.glob(f"*{STAGING_SUFFIX}/"), *drawn]
        if kept := [str(path.relative_to(self.path)) for path in results if path.exists()]:
            raise UsageError(
                f"{self.path} already holds an earlier run's {some_of(kept)}. "
                "Add --restart to move that run aside, or choose another folder.",
                "output",
            )
        (self.path / MARKER).write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n")
        leftovers = (self.samples.glob("step-*.jsonl"), self.logs.glob("rank-*.log"), self.logs.glob("rank-*.json"))
        for path in itertools.chain(*leftovers, (self.metrics, self.events, self.summary)):
            path.unlink(missing_ok=True)
        for folder in untrained:
            shutil.rmtree(folder)
        self.config.mkdir(exist_ok=True)
        self.logs.mkdir(exist_ok=True)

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
