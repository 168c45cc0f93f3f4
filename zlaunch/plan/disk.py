"""Whether what a run will write fits on the disk of its `output`."""

import shutil

from zlaunch.errors import UsageError
from zlaunch.plan.plan import Plan
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder
from zlaunch.tasks.task import Task


def check_disk(run: RunFolder, plan: Plan, task: Task, start: int, progress: Progress) -> None:
    """Refuses a run that is sure to fill the disk, and warns of one that will if it lasts."""
    free, each = shutil.disk_usage(run.path).free, plan.checkpoint_bytes
    results = task.exporter.bytes + plan.samplings_after(start) * task.snapshot_bytes
    least, most = (results + count * each for count in _more_checkpoints(plan, start, len(run.saved_steps())))
    room = f"the disk of {run.path} has {free / 1e9:.2f} GB free"
    if free < least:
        fewer = f" A checkpoint takes {each / 1e9:.2f} GB: see checkpoint.keep and checkpoint.every." * (
            least > results
        )
        raise UsageError(
            f"the result needs {least / 1e9:.2f} GB{' with its checkpoints' * (least > results)}, and {room}. "
            f"Make room, or choose a folder on another disk.{fewer}",
            "output",
        )
    if free < most:
        progress.note(f"With its checkpoints the run may need {most / 1e9:.2f} GB, and {room}. See checkpoint.keep.")


def _more_checkpoints(plan: Plan, start: int, present: int) -> tuple[int, int]:
    """The least and the most that will stand beside the `present` ones. An old one goes once a new one is whole."""
    every, keep = plan.spec.checkpoint.every, plan.spec.checkpoint.keep
    if every == "never" or start == plan.steps:
        return 0, 0
    written = (plan.steps - 1) // every - start // every + 1 if isinstance(every, int) else None
    if keep == "all":
        return written or 1, written or 1
    most = max(1, keep + 1 - present)
    return (min(written, most),) * 2 if written else (1, most)
