"""Whether what a run will write fits on the disk of its `output`."""

import shutil

from zlaunch.errors import UsageError
from zlaunch.plan.plan import Plan
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder


def check_disk(run: RunFolder, plan: Plan, results: int, start: int, progress: Progress) -> None:
    """Refuses a run that is sure to fill the disk, and warns of one that will if it lasts. `results` is in bytes."""
    free, present = shutil.disk_usage(run.path).free, sum(step <= start for step in run.saved_steps())
    least, most = disk_needed(plan, results, start, present)
    room = f"the disk of {run.path} has {free / 1e9:.2f} GB free"
    if free < least:
        fewer = (
            f" That is with checkpoints of {plan.checkpoint_bytes / 1e9:.2f} GB each: all but the newest can be "
            "deleted, and see checkpoint.keep and checkpoint.every."
        )
        raise UsageError(
            f"the result needs {least / 1e9:.2f} GB, and {room}. Make room, or choose a folder on another disk."
            + fewer * (least > results),
            "output",
        )
    if free < most:
        progress.note(f"With its checkpoints the run may need {most / 1e9:.2f} GB, and {room}. See checkpoint.keep.")


def disk_needed(plan: Plan, results: int, start: int = 0, present: int = 0) -> tuple[int, int]:
    """At the fullest moment: at least, and at most. `present` checkpoints are there already."""
    least, most = (_peak(plan, present, written, results) for written in _checkpoints_to_come(plan, start))
    spec = plan.spec
    if spec.data.eval and spec.checkpoint.every != "never" and start < plan.steps and spec.eval.every < plan.steps:
        most += plan.checkpoint_bytes  # that of the lowest validation loss
    return least, most


def _checkpoints_to_come(plan: Plan, start: int) -> tuple[int, int]:
    """At least, and at most."""
    every, keep = plan.spec.checkpoint.every, plan.spec.checkpoint.keep
    if every == "never" or start == plan.steps:
        return 0, 0
    if isinstance(every, int):
        count = (plan.steps - 1) // every - start // every + 1
        return count, count
    return 1, 1 if keep == "all" else keep + 1


def _peak(plan: Plan, present: int, written: int, results: int) -> int:
    """An old checkpoint goes once a new one is whole, and before the result is written."""
    keep, total = plan.spec.checkpoint.keep, present + written
    if keep == "all" or not written:
        return written * plan.checkpoint_bytes + results
    most, last = min(total, max(keep, present) + 1), min(total, keep)
    return max((most - present) * plan.checkpoint_bytes, (last - present) * plan.checkpoint_bytes + results)
