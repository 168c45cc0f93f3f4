"""What `train` and `run` share: the claim on `output`, the screen, the log, the summary and the report."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zlaunch.advice import unforeseen
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.launch.signals import stop_at_once
from zlaunch.libraries import check_versions
from zlaunch.report.live import Report
from zlaunch.run_folder import RunFolder
from zlaunch.screen.noise import noise_to
from zlaunch.screen.screen import Screen
from zlaunch.spec import SpecFile
from zlaunch.training.summary import Summary
from zlaunch.training.trackers import check_installed


@contextmanager
def opened(spec_file: SpecFile, restart: bool) -> Iterator[tuple[RunFolder, Screen, Summary]]:
    check_versions()
    run = RunFolder(Path(spec_file.spec.output))
    stop_at_once()
    try:
        check_installed(spec_file.spec.report_to)
        aside = run.move_aside() if restart else None
        with (
            run.claimed(),
            noise_to(run.launcher_log) as out,
            Screen(out, run.report) as screen,
            _logging_surprises(run),
            Report(run, summary := Summary(run), screen),
            summary,
        ):
            if aside:
                screen.note(f"Moved the earlier run to {aside}.")
            screen.stage("Starting")
            yield run, screen, summary
    except UsageError as error:
        if error.key:
            error.args = (f"{spec_file.origin(error.key)}: `{error.key}`: {error}",)
        raise


@contextmanager
def _logging_surprises(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except ZlaunchError:
        raise
    except Exception as error:
        traceback.print_exc()
        raise ZlaunchError(f"{unforeseen(error)}The traceback is in {run.launcher_log}.") from error
