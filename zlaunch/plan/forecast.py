"""`Forecast`, all that `zlaunch plan` found out, and the disk space of a run, which `train` checks too."""

import shutil
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from rich.filesize import decimal

from zlaunch.errors import UsageError
from zlaunch.plan.hardware import Machine
from zlaunch.plan.memory import Memory
from zlaunch.plan.plan import Plan
from zlaunch.plan.remedies import Remedy
from zlaunch.plan.workload import ModelSizes
from zlaunch.progress import Progress
from zlaunch.run.folder import RunFolder
from zlaunch.spec import SpecFile
from zlaunch.tasks.base import DataPreview, Task
from zlaunch.tensors.reader import PRECISIONS

_size = partial(decimal, precision=2)  # What is needed may be close to what is free.
_PRECISION_NAMES = {dtype: name for name, dtype in PRECISIONS.items()}


class ComponentFacts(NamedTuple):
    """A row of the plan's table of models. `plan --json` prints these fields by name."""

    name: str
    parameters: int
    trainable_parameters: int
    dtype: str  # of most of its bytes
    freed_before_step_1: bool


class Disk(NamedTuple):
    """A run's disk space, in bytes. `plan --json` prints these fields by name."""

    download: int
    checkpoint: int
    export: int
    least: int  # in `output`, at its fullest
    most: int
    free: int | None  # None for another machine


class NextAction(NamedTuple):
    """What `train` would do with what `output` holds. `plan --json` prints these fields by name."""

    action: Literal["start", "continue", "nothing", "refuse"]
    step: int
    text: str


@dataclass(frozen=True)
class Forecast:
    """A job as `train` would run it, worked out with no weights."""

    spec_file: SpecFile
    machine: Machine
    task: Task
    plan: Plan
    preview: DataPreview | None
    notes: list[str]
    remedies: list[Remedy]
    download: int  # bytes
    assumed: list[Path]  # the folders whose shapes come from their config alone
    next_action: NextAction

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
            parameters = list(component.module.parameters())
            if not parameters:
                continue
            types = Counter[str]()
            for parameter in parameters:
                stored = _PRECISION_NAMES.get(parameter.dtype, str(parameter.dtype))
                types[self.plan.spec.train.precision if parameter.requires_grad else stored] += parameter.nbytes
            sizes = ModelSizes.of([component])
            dtype = "nf4" if component.quantized_parameters else max(types, key=types.__getitem__)
            facts.append(ComponentFacts(name, sizes.parameters, sizes.trainable, dtype, not component.is_kept))
        return facts

    @property
    def disk(self) -> Disk:
        plan = self.plan
        output = Path(plan.spec.output).absolute()
        export = self.task.exporter.bytes + plan.samplings_after(0) * self.task.snapshot_bytes
        existing = next(folder for folder in (output, *output.parents) if folder.exists())
        free = shutil.disk_usage(existing).free if self.machine.host_memory else None
        checkpoint = 0 if plan.spec.checkpoint.every == "never" else plan.checkpoint_bytes
        return Disk(self.download, checkpoint, export, *disk_needed(plan, export), free)


def check_disk(run: RunFolder, plan: Plan, results: int, start: int, progress: Progress) -> None:
    """Refuses a run that is sure to fill the disk, and warns of one that will if it lasts. `results` is in bytes."""
    free = shutil.disk_usage(run.path).free
    present = sum(step <= start for step in run.saved_steps())
    least, most = disk_needed(plan, results, start, present)
    room = f"the disk of {run.path} has {_size(free)} free"
    if free < least:
        message = f"the result needs {_size(least)}, and {room}. Make room, or choose a folder on another disk."
        if least > results:
            message += (
                f" That is with checkpoints of {_size(plan.checkpoint_bytes)} each: all but the newest can be "
                "deleted, and see checkpoint.keep and checkpoint.every."
            )
        raise UsageError(message, "output")
    if free < most:
        progress.note(f"With its checkpoints the run may need {_size(most)}, and {room}. See checkpoint.keep.")


def disk_needed(plan: Plan, results: int, start: int = 0, present: int = 0) -> tuple[int, int]:
    """The least and the most bytes that the run adds at its fullest. `present` checkpoints are there already."""
    least, most = (_peak_bytes(plan, present, written, results) for written in _checkpoints_to_come(plan, start))
    spec = plan.spec
    if spec.data.eval and spec.checkpoint.every != "never" and start < plan.steps and spec.eval.every < plan.steps:
        most += plan.checkpoint_bytes  # that of the lowest validation loss
    return least, most


def _checkpoints_to_come(plan: Plan, start: int) -> tuple[int, int]:
    """The fewest and the most checkpoints that the run will write after step `start`."""
    every = plan.spec.checkpoint.every
    keep = plan.spec.checkpoint.keep
    if every == "never" or start == plan.steps:
        return 0, 0
    if isinstance(every, int):
        count = (plan.steps - 1) // every - start // every + 1
        return count, count
    return 1, 1 if keep == "all" else keep + 1


def _peak_bytes(plan: Plan, present: int, written: int, results: int) -> int:
    keep = plan.spec.checkpoint.keep
    if keep == "all" or not written:
        return written * plan.checkpoint_bytes + results
    # An old checkpoint goes once a new one is whole, and before the result is written.
    most = min(present + written, max(keep, present) + 1)
    last = min(present + written, keep)
    return max((most - present) * plan.checkpoint_bytes, (last - present) * plan.checkpoint_bytes + results)
