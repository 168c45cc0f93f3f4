"""What `train` and `run` share: the claim on `output`, the screen, the log, the summary and the report."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zlaunch.commands.failures import locating_keys, logging_surprises
from zlaunch.launch.layout import note_on_idle_nodes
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
    with locating_keys(spec_file):
        check_installed(spec_file.spec.report_to)
        aside = run.move_aside() if restart else None
        with (
            run.claimed(),
            noise_to(run.launcher_log) as out,
            Screen(out, run.report) as screen,
            logging_surprises(run.launcher_log),
            Report(run, summary := Summary(run), screen),
            summary,
        ):
            if aside:
                screen.note(f"Moved the earlier run to {aside}.")
            if idle := note_on_idle_nodes(spec_file.spec.launch, os.environ):
                screen.note(idle)
            screen.stage("Starting")
            yield run, screen, summary
