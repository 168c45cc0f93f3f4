"""`zlaunch plan`: what the job would do and whether it fits, with no weights loaded and `output` untouched."""

import json
from collections.abc import Sequence
from pathlib import Path

from zlaunch.commands.failures import locating_keys
from zlaunch.commands.imports import uncollected
from zlaunch.commands.quiet import quietly
from zlaunch.commands.run_spec import spec_at
from zlaunch.errors import UsageError
from zlaunch.libraries import check_versions
from zlaunch.spec import SpecFile, paths
from zlaunch.spec.document import Document
from zlaunch.spec.schema import SCRIPT


def plan(
    spec_path: Path,
    overrides: Sequence[str] = (),
    gpus: str | None = None,
    as_json: bool = False,
    emit: Path | None = None,
) -> None:
    if emit and paths.exists(f"{spec_path}/"):
        emit = emit.absolute()  # a run folder may change the working directory
    spec_path, overrides = spec_at(spec_path, overrides)
    if Document.read(spec_path).values.get("task") == SCRIPT:
        raise UsageError(
            f"{spec_path} is for a script, whose models and data are not known until it runs, so there is nothing to "
            "plan. Start it with `zlaunch run SPEC SCRIPT`, or plan a spec with a built-in task and the same model."
        )
    spec_file = SpecFile(spec_path, overrides)
    check_versions()
    with quietly(gpus=True) as out, uncollected():
        from zlaunch.commands.plan_job import Planner  # imports torch, which nothing above needs
        from zlaunch.plan.configs import emit_configs
        from zlaunch.screen.plan import as_values, show

        with locating_keys(spec_file):
            forecast = Planner(spec_path, overrides, gpus).forecast()
        try:
            written = emit_configs(forecast.plan, emit) if emit else []
        except OSError as error:
            raise UsageError(f"--emit {emit}: it can't be written to ({error.strerror}). Give a folder.") from error
        if as_json:
            print(json.dumps(as_values(forecast), indent=2), file=out, flush=True)
        else:
            show(forecast, written, out)
