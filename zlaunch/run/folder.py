"""The layout of a run's `output`, and the rule that zlaunch changes only what it wrote."""

import errno
import fcntl
import itertools
import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TextIO

from zlaunch.errors import UsageError, ZlaunchError, some_of, unreadable
from zlaunch.noise_levels import NOISE_LEVELS

if TYPE_CHECKING:  # A rank imports this module in its first moment.
    from zlaunch.spec import Spec

FORMAT_VERSION = 1
MARKER = ".zlaunch"
# File systems, git and file browsers leave these in a folder that its owner would call empty.
CLUTTER = (
    "lost+found", ".snapshot", ".Trash*", ".nfs*", ".gitkeep", ".keep", ".gitignore", ".gitattributes", ".DS_Store",
    "._*", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints",
)  # fmt: skip
_LONGEST_NAME = 200  # bytes, which leaves room for the rest of a file's name
_TEXT_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3", "text_encoder_4")


def name_of(path: Path) -> str:
    """The name of a run or a model, as the files that are named after it begin."""
    name = (path.resolve() if path.name in ("", "..") else path).name
    return name.encode(errors="ignore")[:_LONGEST_NAME].decode(errors="ignore")  # A UI lists only whole characters.


@dataclass(frozen=True)
class ResultPaths:
    """Where each kind of result is written. Iterating gives those that a later step's results replace."""

    model: Path
    merged: Path
    comfyui: Path  # the final LoRA under a fixed name; the single files are beside it

    def __iter__(self) -> Iterator[Path]:
        single_files = map(self.single_file, ("", *NOISE_LEVELS.values(), *_TEXT_ENCODERS))
        return iter([self.model, self.merged, *self.final_loras, *single_files])

    @property
    def final_loras(self) -> list[Path]:
        return [self.final_lora(level) for level in ("", *NOISE_LEVELS.values())]

    def final_lora(self, level: str = "") -> Path:
        """The LoRA for ComfyUI under its fixed name. Two denoisers have one for each noise `level`."""
        return self.comfyui.with_stem(f"{self.comfyui.stem}-{level}") if level else self.comfyui

    @property
    def loras(self) -> Path:
        """The folder of the LoRAs that are named after their run and step."""
        return self.comfyui.with_name("loras")

    def single_file(self, part: str = "") -> Path:
        """The file of a whole diffusion model, or of the `part` that a text encoder's name or a noise level gives."""
        stem = "-".join(filter(None, [name_of(self.comfyui.parent), part]))
        is_taken = stem.lower() in (lora.stem for lora in self.final_loras)
        return self.comfyui.with_name(f"{stem}-model.safetensors" if is_taken else f"{stem}.safetensors")


class RunFolder:
    """Every path in a run's `output`, as one node sees it, and the lock on it."""

    def __init__(self, path: Path, node: int = 0) -> None:
        of_node = f"-{node}" if node else ""
        self.path = path
        self.model = path / "model"
        self.merged = path / "merged"
        self.comfyui = path / "comfyui.safetensors"
        self.results = ResultPaths(self.model, self.merged, self.comfyui)
        self.loras = self.results.loras
        self.checkpoints = path / "checkpoints"
        self.earlier = path / "earlier"  # what a resumed run has moved out of its way
        self.metrics = path / "metrics.jsonl"
        self.completions = path / "completions.jsonl"
        self.summary = path / "summary.json"
        self.validation = path / "held-out.txt"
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
        self.job = self.logs / f"job{of_node}.json"  # It names files in that node's caches.
        self.events = self.logs / "events.jsonl"
        self._marker = path / MARKER
        self._held: dict[Path, int] = {}

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def rank_start(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.start.json"

    def rank_error(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.error.json"

    def answers(self, when: Literal["before", "after"]) -> Path:
        """A few validation rows with the model's answers, for the report."""
        return self.logs / f"answers-{when}.json"

    def sample(self, step: int) -> Path:
        return self.samples / f"step-{step}.jsonl"

    def sample_folder(self, step: int) -> Path:
        return self.samples / f"step-{step}"

    def kept_loras(self) -> dict[Path, int]:
        """Each LoRA that is kept under its run's name and its step, with that step."""
        names = ((path, re.fullmatch(r".*-step-([0-9]+)\.safetensors", path.name)) for path in self.loras.glob("*"))
        return {path: int(name[1]) for path, name in sorted(names) if name}

    def bookmark(self, tracker: str) -> Path:
        return self.path.resolve() / "trackers" / tracker / "bookmark.json"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def saved_steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        try:
            folders = [path.name for path in self.checkpoints.iterdir() if path.is_dir()]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise unreadable(self.checkpoints, error) from error
        names = (re.fullmatch(r"step-([1-9][0-9]*)", name) for name in folders)
        return sorted(int(name[1]) for name in names if name)

    @property
    def is_run(self) -> bool:
        """Whether this is a run folder. The marker may be missing, since `cp run/* elsewhere` leaves it behind."""
        return self._marker.exists() or self.is_recorded

    @property
    def is_recorded(self) -> bool:
        """Whether zlaunch itself has trained here. Under `zlaunch run`, a script may lay the folder out as it likes."""
        if self.record.exists() and (self._marker.exists() or self.stored_record()):
            return True
        return any(self.checkpoints.glob("step-*/weights-0.safetensors"))

    def stored_record(self) -> dict[str, Any]:
        """The values of config/run.json. Empty if it is missing, garbled or another program's."""
        try:
            values = json.loads(self.record.read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
            return {}
        except OSError as error:
            raise unreadable(self.record, error) from error
        match values:
            case {"spec": dict(), "identity": dict(), "versions": {"zlaunch": _}}:
                return values
        return {}

    @property
    def holds_result(self) -> bool:
        return self.model.is_file() or any(path.is_file() for path in self.model.rglob("*"))

    @property
    def holds_work(self) -> bool:
        return bool(self.saved_steps()) or self.holds_result

    def move_aside(self) -> Path | None:
        """Moves a stored run to the first free `NAME.old-N`, and returns that. Its memory limits still apply."""
        with self._refusing_os_errors():
            if not self.is_run:
                return None
            with self._locked():
                folder = self.path.resolve()
                aside = _rename_aside(folder) or _move_contents_aside(folder)
                limits = RunFolder(aside).memory_limits
                if limits.exists():
                    self._marker.touch()
                    self.config.mkdir()
                    shutil.copy(limits, self.memory_limits)
                return aside

    def contents(self) -> list[str]:
        """The names in the folder, apart from clutter."""
        return sorted(path.name for path in self.path.glob("*") if not _is_clutter(path))

    def check_is_usable(self) -> None:
        """The folder must be new, empty or a stored run's. This writes nothing."""
        with self._refusing_os_errors():
            present = self.contents()
            if present and not self.is_run:
                raise UsageError(
                    f"{self.path} holds files that zlaunch did not write ({some_of(present)}). "
                    "Choose a new or empty folder.",
                    "output",
                )
            folders = (self.checkpoints, self.samples, self.loras, self.logs)
            for path in (*folders, *self.results, *self.checkpoints.glob("step-*")):
                if path.is_symlink() and not path.exists():
                    raise UsageError(
                        f"{path} is a link to {path.readlink()}, which is not there. "
                        "Mount its disk, or remove the link.",
                        "output",
                    )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for one run. If the run fails because the folder has gone, the error says that."""
        self.check_is_usable()
        with self._refusing_os_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._locked()
        with lock, ExitStack() as stack:
            stack.callback(self._release)
            with self._refusing_os_errors():
                self.hold()
                self._mark()
                self.config.mkdir(exist_ok=True)
                self.logs.mkdir(exist_ok=True)
            if problem := self.write_problem():
                raise UsageError(problem, "output")
            try:
                yield
            except Exception:
                self.check_is_ours()
                raise

    def hold(self) -> None:
        """From now on, `is_lost` and `is_taken` compare with the folder as it is now.

        It and its marker are kept open, so that no new file can get their inode numbers.
        """
        self._held = {path: os.open(path, os.O_RDONLY) for path in (self.path, self._marker) if path.exists()}

    @property
    def is_taken(self) -> bool:
        """Whether another job has begun at this path."""
        return self._has_changed(self._marker) and self._marker.exists()

    @property
    def is_lost(self) -> bool:
        """Whether the folder was deleted, moved or taken."""
        return self._has_changed(self.path) or self.is_taken

    def check_is_ours(self) -> None:
        if self.is_lost:
            what = ", and another job has begun there" if self.is_taken else ""
            raise ZlaunchError(f"{self.path} was deleted or moved while this job ran{what}. So this job has stopped.")

    def write_problem(self) -> str | None:
        """Why the run can't write to its folders, if so. A full disk is left to those who know what is needed."""
        for folder in (self.path, self.config, self.logs, self.checkpoints):
            try:
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOSPC, errno.EDQUOT):
                    return f"{folder} can't be written to ({error.strerror}). Make it a writable folder."
        return None

    def _release(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    def _has_changed(self, path: Path) -> bool:
        try:
            return path in self._held and not os.path.samestat(os.fstat(self._held[path]), path.stat())
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def _mark(self) -> None:
        stored = re.search(r'"format_version": (\d+)', self._marker.read_text(errors="replace"))
        if not stored:
            self._marker.write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n")
        elif int(stored[1]) > FORMAT_VERSION:
            raise UsageError(f"a newer zlaunch wrote {self.path}. Upgrade zlaunch to resume it.", "output")

    def _locked(self) -> TextIO:
        """The open marker file. The lock lasts until it is closed, or its holder dies."""
        marker = self._marker.open("a")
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


def lora_file_name(output: Path, step: int, level: str = "") -> str:
    """The zeros make a UI's list run in the order of the steps."""
    return "-".join(filter(None, [name_of(output), level, f"step-{step:06}.safetensors"]))


def export_command(run: RunFolder, step: int, spec: "Spec", *options: str) -> str:
    """The command that the user can type to get a checkpoint's result, in a folder beside the run's."""
    command = ["zlaunch", "export", str(run.checkpoint(step)), f"{run.path.resolve()}-step-{step}", *options]
    if spec.export.merge:
        command.append("--merge")
    if spec.export.comfyui:
        command.append("--comfyui")
    if spec.model.trust_remote_code:
        command.append("--trust-remote-code")
    return shlex.join(command)


def first_free(numbered: Callable[[int], Path]) -> Path:
    return next(path for path in map(numbered, itertools.count(1)) if not path.exists())


def refresh_listing(*folders: Path) -> None:
    """Lists the folders, since NFS otherwise remembers for up to a minute that a name was absent."""
    for folder in folders:
        with suppress(OSError):
            next(folder.iterdir(), None)


def _is_clutter(path: Path) -> bool:
    return any(path.match(pattern) for pattern in CLUTTER)


def _rename_aside(folder: Path) -> Path | None:
    """Returns the new name, or None if the folder is a mount point, or its parent is not ours to change."""
    try:
        aside = folder.rename(first_free(lambda number: folder.parent / f"{folder.name}.old-{number}"))
    except OSError:
        return None
    folder.mkdir()  # `output` may be a link to it.
    return aside


def _move_contents_aside(folder: Path) -> Path:
    """Moves the run into `NAME.old-N` inside the folder, and returns that."""
    prefix = f"{folder.name}.old-"
    moved = [path for path in folder.iterdir() if not (_is_clutter(path) or path.name.startswith((prefix, MARKER)))]
    aside = first_free(lambda number: folder / f"{prefix}{number}")
    aside.mkdir()
    shutil.copyfile(folder / MARKER, aside / MARKER)
    for path in moved:
        shutil.move(path, aside)
    return aside
