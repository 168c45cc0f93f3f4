"""`zlaunch rehearse`: check the spec, and run its job in miniature in a scratch folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from zlaunch.commands.imports import uncollected
from zlaunch.errors import UsageError
from zlaunch.launch.signals import stop_at_once
from zlaunch.libraries import check_versions
from zlaunch.rehearsal.scratch import scratch_folder
from zlaunch.screen.noise import noise_to
from zlaunch.screen.screen import Screen
from zlaunch.spec import SpecFile


def rehearse(spec_path: Path, overrides: Sequence[str] = ()) -> None:
    spec_file = SpecFile(spec_path, overrides)
    if spec_file.spec.is_own_code:
        raise UsageError(
            f"{spec_file.origin('task')}: `task`: your own code builds this job's models, so zlaunch can't shrink "
            "them. Give it small ones, and train with launch.device=cpu train.steps=3 and another output."
        )
    check_versions()
    stop_at_once()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a job may be training on them
    with scratch_folder() as scratch, noise_to(scratch.log) as out, Screen(out) as screen:
        screen.stage("Starting")
        with uncollected():
            from zlaunch.commands.rehearse_job import rehearse_job  # imports torch, which nothing above needs

        rehearse_job(spec_file, scratch, screen)
