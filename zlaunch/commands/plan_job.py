"""Builds a spec's task as `train` does, but from outlines and a sample, and plans it. Then again, if it must change."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from zlaunch.errors import UsageError
from zlaunch.plan.budget import Budget
from zlaunch.plan.forecast import Forecast
from zlaunch.plan.hardware import Machine
from zlaunch.plan.needs import Needs
from zlaunch.plan.plan import Plan, plan_for
from zlaunch.plan.remedies import SHORTEST, Change, remedies
from zlaunch.progress import Progress
from zlaunch.rescue.start import with_plain_adapter
from zlaunch.run_folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.tasks import task_class
from zlaunch.tasks.sft import Sft
from zlaunch.tasks.task import Activations, Task
from zlaunch.training.earlier import Earlier
from zlaunch.weights.outline import outlines_only


class _Notes(Progress):
    def __init__(self) -> None:
        self.texts: list[str] = []

    def note(self, text: str) -> None:
        self.texts.append(text)


class Planner:
    def __init__(self, spec_path: Path, overrides: Sequence[str] = (), gpus: str | None = None) -> None:
        self._machine = Machine.detect() if gpus is None else Machine.described(gpus)
        self._path, self._overrides, self._notes = spec_path, list(overrides), _Notes()
        self._built: dict[tuple[Change, ...], tuple[Spec, Needs] | None] = {}
        self._unpacked: dict[tuple[Change, ...], Task] = {}
        self._sides = 0  # of an example, where its rows can be cut without building the task again
        given = SpecFile(spec_path, overrides).spec
        self._earlier = None
        with suppress(UsageError):
            self._earlier = Earlier.find(RunFolder(Path(given.output)), Progress(), verify=False)
        if gpus and given.launch.device == "cpu":
            self._overrides = _joined(overrides, on_gpus := ["launch.device=cuda", "launch.processes=auto"])
            self._notes.note(f"The spec asks for CPU ranks. For --gpus, this plan is with {' '.join(on_gpus)}.")

    def forecast(self) -> Forecast:
        spec_file, notes = SpecFile(self._path, self._overrides), self._notes
        with outlines_only() as outlines:
            task = self._task(self._continued(spec_file), notes)
            needs, preview = Needs.of(task), task.data_preview(notes)
            budget = Budget(RunFolder(Path(spec_file.spec.output)), spec_file.spec)
            plan, self._built[()] = budget.plan(task, needs, self._machine), (task.spec, needs)
            notes.texts += budget.notes()
            download, assumed = sum(outlines.to_download.values()), sorted(outlines.assumed)
            sides = task.sides if isinstance(task, Sft) else 1
            self._sides = sides if task.spec.train.packing is True else 0
            longest = needs.longest // sides
            found = [] if plan.memory and plan.memory.fits else remedies(spec_file.spec, plan, longest, self._replan)
        return Forecast(spec_file, self._machine, task, plan, preview, notes.texts, found, download, assumed)

    def _task(self, spec: Spec, progress: Progress) -> Task:
        spec, kind = with_plain_adapter(self._machine.resolve(spec), progress), task_class(spec.task)
        return kind(spec, kind.glance(spec, progress), progress)

    def _replan(self, results: tuple[Change, ...], speed: tuple[Change, ...]) -> Plan | None:
        def plan_of(settled: Spec, needs: Needs) -> Plan:
            train = settled.train.but(
                micro_batch_size=spec.train.micro_batch_size, gradient_checkpointing=spec.train.gradient_checkpointing
            )
            return plan_for(settled.but(train=train, zero=spec.zero, launch=spec.launch), needs, self._machine)

        try:
            spec = self._machine.resolve(self._spec_with(results + speed))
            of_models = tuple(change for change in results if change.key not in SHORTEST)
            settled, needs = self._needs(of_models)
            if of_models == results:
                return plan_of(settled, needs)
            if self._sides:  # a packed token costs the same in a row of any length
                return plan_of(settled, needs.cut_to(self._sides * (spec.data.max_length or 0)))
            idle = replace(needs, activations=Activations(0, 0))
            if (memory := plan_of(settled, idle).memory) and not memory.fits:  # spares building it in vain
                return None
            return plan_of(*self._needs(results))
        except UsageError:
            return None

    def _needs(self, changes: tuple[Change, ...]) -> tuple[Spec, Needs]:
        if changes not in self._built:
            self._built[changes] = None
            if changes[-1].key == "model.quantize" and (task := self._unpacked.pop(changes[:-1], None)):
                cast(Sft, task).quantise()  # which is quicker than adding its LoRA again
            else:
                task = self._unpacked[changes] = self._task(self._spec_with(changes), Progress())
            self._built[changes] = task.spec, Needs.of(task)
        if not (built := self._built[changes]):
            raise UsageError("these changes were refused before.")
        return built

    def _spec_with(self, changes: tuple[Change, ...]) -> Spec:
        return self._continued(SpecFile(self._path, _joined(self._overrides, [change.override for change in changes])))

    def _continued(self, spec_file: SpecFile) -> Spec:
        return self._earlier.with_its_choices(spec_file) if self._earlier else spec_file.spec


def _joined(overrides: Sequence[str], further: list[str]) -> list[str]:
    """A key may be overridden only once."""
    keys = {override.partition("=")[0] for override in further}
    return [override for override in overrides if override.partition("=")[0] not in keys] + further
