"""`zlaunch eval`: measures the base, results and checkpoints on a spec's held-out rows, with training's own task.

This module imports no torch, so that a refusal comes at once.
"""

from pathlib import Path

from zlaunch.errors import UsageError
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, paths

BASE = "base"  # the PATH that stands for the models before step 1


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The paths, and the overrides. A sweep's folder may be named like one of those."""
    names = [argument for argument in arguments if argument == BASE or paths.exists(argument)]
    overrides = [argument for argument in arguments if argument not in names]
    for override in overrides:
        if "=" not in override and not override.startswith("-"):
            raise UsageError(f"There is no {override}. Give a result, a checkpoint, a run folder or the word {BASE}.")
    return names, overrides


def check_can_evaluate(spec: Spec, file: Path | None) -> None:
    """`file` is where the answers are to go."""
    if spec.is_pipeline:
        raise UsageError(
            "a diffusion model has no answers to measure. With data.eval, `train` takes its held-out loss, which "
            "`zlaunch compare` shows for several runs. To see a result, use `zlaunch sample`.",
            "task",
        )
    if spec.data.eval is None:
        raise UsageError(
            "no rows are held out. Add data.eval=FILE with rows that were not trained on, or set a share such as 0.05 "
            "before training.",
            "data.eval",
        )
    if not file:
        return
    if file.exists() and any(RunFolder(folder).is_run for folder in file.resolve().parents):
        raise UsageError(f"--out {file} would replace a file in a run folder. Give a new name.")
    if paths.is_within(str(file), spec.output) and not RunFolder(Path(spec.output)).is_run:
        raise UsageError(f"--out {file} lies in {spec.output}, which must be empty when training starts. Give another.")
