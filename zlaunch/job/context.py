"""What a command sets up around its work: the spec that its arguments mean, the claim on `output`, the screen, the
log, and the wording of errors. It imports no torch, so that a refusal comes at once.
"""

import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from zlaunch.advice import explain_unexpected
from zlaunch.compat.versions import check_versions
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.launch.nodes import note_on_idle_nodes
from zlaunch.run.events import Summary
from zlaunch.run.folder import RunFolder
from zlaunch.signals import stop_at_once
from zlaunch.spec import Spec, SpecFile, paths
from zlaunch.spec.checks import input_paths
from zlaunch.spec.load import stored_spec
from zlaunch.training.trackers import check_installed
from zlaunch.ui.report import LiveReport
from zlaunch.ui.screen import Screen, noise_to
from zlaunch.ui.text import printable


@contextmanager
def open_run(spec_file: SpecFile, restart: bool) -> Iterator[tuple[RunFolder, Screen, Summary]]:
    """The frame of `train` and `run` on node 0: it claims `output`, and keeps the log, the summary and the report."""
    check_versions()
    run = RunFolder(Path(spec_file.spec.output))
    stop_at_once()
    with locating_keys(spec_file):
        check_installed(spec_file.spec.report_to)
        aside = run.move_aside() if restart else None
        with run.claimed(), logged_screen(run, run.report) as screen:
            summary = Summary(run)
            with LiveReport(run, summary, screen), summary:
                if aside:
                    screen.note(f"Moved the stored run to {aside}.")
                if idle := note_on_idle_nodes(spec_file.spec.launch, os.environ):
                    screen.note(idle)
                screen.stage("Starting")
                yield run, screen, summary


@contextmanager
def logged_screen(run: RunFolder, report: Path | None = None) -> Iterator[Screen]:
    """A screen, with the libraries' output and any traceback going to this node's launcher log."""
    with noise_to(run.launcher_log) as out, Screen(out, report) as screen, logging_unexpected(run.launcher_log):
        yield screen


@contextmanager
def quietly(gpus: bool = False) -> Iterator[TextIO]:
    """The frame of a command that has no run folder, and so no log. It yields stdout, and drops all other output."""
    stop_at_once()
    if not gpus:  # A job may be training on them.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        with noise_to(Path(os.devnull)) as out:
            yield out
    except ZlaunchError:
        raise
    except Exception as error:
        raise ZlaunchError(f"{explain_unexpected(error)}Add --debug for the traceback.") from error


@contextmanager
def locating_keys(spec_file: SpecFile) -> Iterator[None]:
    """Puts a UsageError's spec key, and the line or override that set it, before its message."""
    try:
        yield
    except UsageError as error:
        if error.key:
            error.args = (f"{spec_file.origin(error.key)}: `{error.key}`: {error}",)
        raise


@contextmanager
def logging_unexpected(log: Path) -> Iterator[None]:
    """Turns a library's error into one for the user, and prints its traceback. Stderr must be going to `log`."""
    try:
        yield
    except ZlaunchError:
        raise
    except Exception as error:
        traceback.print_exc()
        raise ZlaunchError(f"{explain_unexpected(error)}The traceback is in {log}.") from error


def locate_spec(path: Path, overrides: Sequence[str]) -> tuple[Path, list[str]]:
    """The spec file and the overrides that a command's arguments stand for.

    A run folder stands for the spec of its run. This then changes to the directory at which its relative paths start.
    """
    if not paths.exists(f"{path}/"):
        return path, list(overrides)
    run = RunFolder(path.absolute())
    record = run.stored_record()
    if not record or not run.spec.is_file():
        raise UsageError(f"{path} is a folder, and no run is recorded in it. Give a spec, or the `output` of a run.")
    spec = stored_spec(record["spec"])
    start = _starting_directory(run, spec, record.get("directory"))
    if start != Path.cwd():
        os.chdir(start)
        print(printable(f"Note: Relative paths start at {start}, as they did for this run."), file=sys.stderr)
    implied = [f"{key}=auto" for key in record.get("auto_keys", ())]
    if Path(spec.output).resolve() != run.path.resolve():
        implied.append(f"output={json.dumps(str(run.path), ensure_ascii=False)}")
    return run.spec, merge_overrides(implied, overrides)


def merge_overrides(overrides: Sequence[str], further: Sequence[str]) -> list[str]:
    """Both lists of overrides as one. A key may be overridden only once, so `further` wins."""
    keys = {override.partition("=")[0] for override in further}
    return [*(override for override in overrides if override.partition("=")[0] not in keys), *further]


def _starting_directory(run: RunFolder, spec: Spec, recorded: str | None) -> Path:
    """The likeliest directory that has the most of the run's inputs. The run may have moved, alone or with them."""
    folder = run.path.resolve()
    relative = [place for _, place in input_paths(spec) if not Path(place).is_absolute()]

    def found(directory: Path) -> int:
        return sum(bool(paths.matches(str(directory / place))) for place in relative)

    around = [parent for parent in folder.parents if parent / spec.output == folder != Path(spec.output)]
    likeliest = max([*around, *([Path(recorded)] if recorded else []), Path.cwd(), *folder.parents], key=found)
    return likeliest if found(likeliest) else Path.cwd()
