"""`zlaunch train`: check the spec, claim the output, and run the job."""

from collections.abc import Sequence
from pathlib import Path

from zlaunch.commands.imports import uncollected
from zlaunch.commands.job import opened
from zlaunch.spec import SpecFile


def train(spec_path: Path, overrides: Sequence[str] = (), restart: bool = False) -> None:
    spec_file = SpecFile(spec_path, overrides)
    with opened(spec_file, restart) as (run, screen, summary):
        with uncollected():
            from zlaunch.commands.train_job import run_job  # imports torch, which nothing above needs

        run_job(spec_file, run, screen, summary)
