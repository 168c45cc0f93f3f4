"""All that `zlaunch plan` found out."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from zlaunch.errors import UsageError
from zlaunch.plan.hardware import Machine
from zlaunch.plan.memory import Memory
from zlaunch.plan.needs import unpacked_surplus
from zlaunch.plan.plan import Plan
from zlaunch.plan.remedies import Remedy
from zlaunch.progress import Progress
from zlaunch.run.folder import RunFolder
from zlaunch.spec import SpecFile
from zlaunch.tasks.base import DataPreview, Task
from zlaunch.tensors.stream import PRECISIONS

# MERGED plan.disk: Whether what a run will write fits on the disk of its `output`.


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


_NAMES = {dtype: name for name, dtype in PRECISIONS.items()}


class ComponentFacts(NamedTuple):
    name: str
    parameters: int
    trainable_parameters: int
    dtype: str  # of most of its bytes
    freed_before_step_1: bool


class Disk(NamedTuple):
    """In bytes."""

    download: int
    checkpoint: int
    export: int
    least: int  # in `output`, at its fullest
    most: int
    free: int | None  # None for another machine


class Outlook(NamedTuple):
    """What `train` would do with what `output` holds."""

    action: Literal["start", "continue", "nothing", "refuse"]
    step: int
    text: str


@dataclass(frozen=True)
class Forecast:
    spec_file: SpecFile
    machine: Machine
    task: Task
    plan: Plan
    preview: DataPreview | None
    notes: list[str]
    remedies: list[Remedy]
    download: int
    assumed: list[Path]  # the folders whose shapes come from their config alone
    outlook: Outlook

    @property
    def memory(self) -> Memory:
        assert self.plan.memory
        return self.plan.memory

    @property
    def least_memory(self) -> Memory:
        assert self.plan.least_memory
        return self.plan.least_memory

    @property
    def components(self) -> list[ComponentFacts]:
        facts = []
        for name, component in self.task.components.items():
            if not (parameters := list(component.module.parameters())):
                continue
            types = Counter[str]()
            for own in parameters:
                dtype = self.plan.spec.train.precision if own.requires_grad else _NAMES.get(own.dtype, str(own.dtype))
                types[dtype] += own.nbytes
            count = sum(own.numel() for own in parameters) + unpacked_surplus(component.packed)
            trained = sum(own.numel() for own in parameters if own.requires_grad)
            dtype = "nf4" if component.packed else max(types, key=types.__getitem__)
            facts.append(ComponentFacts(name, count, trained, dtype, not component.is_kept))
        return facts

    @property
    def disk(self) -> Disk:
        plan, output = self.plan, Path(self.plan.spec.output).absolute()
        export = self.task.exporter.bytes + plan.samplings_after(0) * self.task.snapshot_bytes
        existing = next(folder for folder in (output, *output.parents) if folder.exists())
        free = shutil.disk_usage(existing).free if self.machine.host_memory else None
        checkpoint = plan.checkpoint_bytes * (plan.spec.checkpoint.every != "never")
        return Disk(self.download, checkpoint, export, *disk_needed(plan, export), free)
