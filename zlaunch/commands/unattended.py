"""Trains a job as `zlaunch train` does, for a command that checks something with it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from zlaunch.commands.train_job import run_job
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.plan.hardware import Machine
from zlaunch.plan.plan import Plan
from zlaunch.run_folder import RunFolder
from zlaunch.screen.screen import Screen
from zlaunch.spec import SpecFile
from zlaunch.training.summary import Summary


def train_unattended(
    spec: Path, run: RunFolder, log: Path, launch: Callable[..., None], machine: Machine | None = None
) -> Plan:
    """The screen goes to `log`. The ranks' first failure is raised as it is, with no restart and no way to go on."""
    failures: list[str] = []

    def launch_once(*arguments: Any) -> None:
        try:
            launch(*arguments)
        except Stopped as stop:
            failures.append(str(stop))
            raise
        except ZlaunchError as error:
            failures.append(str(error))
            final = ZlaunchError(str(error))  # of no kind that the launcher recovers from
            final.exit_status = error.exit_status
            raise final from error

    try:
        with run.claimed(), Summary(run) as summary, log.open("a") as file:
            plan = run_job(SpecFile(spec), run, Screen(file), summary, launch_once, machine=machine)
    except (ZlaunchError, Stopped) as error:
        error.args = tuple(failures) or error.args
        raise
    assert plan, "the run was finished already"
    return plan
