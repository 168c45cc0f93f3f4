"""All that `zlaunch plan` found out."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from zlaunch.plan.disk import disk_needed
from zlaunch.plan.hardware import Machine
from zlaunch.plan.memory import Memory
from zlaunch.plan.plan import Plan
from zlaunch.plan.remedies import Remedy
from zlaunch.plan.sizes import unpacked_surplus
from zlaunch.spec import SpecFile
from zlaunch.tasks.task import Preview, Task
from zlaunch.weights.tensors import PRECISIONS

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
    preview: Preview | None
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
