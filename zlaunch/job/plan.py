"""The launcher's part of `zlaunch plan`: builds the task from shapes only and a sample of the data, and plans it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.job.context import merge_overrides
from zlaunch.job.resume import StoredRun
from zlaunch.plan.budget import Budget
from zlaunch.plan.forecast import SHORTEST, Change, Forecast, NextAction, remedies
from zlaunch.plan.hardware import Machine
from zlaunch.plan.plan import Plan, plan_for
from zlaunch.plan.workload import Workload
from zlaunch.progress import Progress
from zlaunch.rescue.export import with_plain_adapter
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.tasks import task_class
from zlaunch.tasks.base import Activations, Task
from zlaunch.tensors.reader import shapes_only


class _Notes(Progress):
    def __init__(self) -> None:
        self.texts: list[str] = []

    def note(self, text: str) -> None:
        self.texts.append(text)


class Planner:
    """Plans a spec's job as `train` would. If it does not fit, it plans it again with each remedy."""

    def __init__(self, spec_path: Path, overrides: Sequence[str] = (), gpus: str | None = None) -> None:
        self._machine = Machine.detect() if gpus is None else Machine.described(gpus)
        self._path = spec_path
        self._overrides = list(overrides)
        self._notes = _Notes()
        self._built: dict[tuple[Change, ...], tuple[Spec, Workload] | None] = {}
        self._unquantized: dict[tuple[Change, ...], Task] = {}
        self._packs = False  # Packed rows can be cut without building the task again.
        given = SpecFile(spec_path, overrides).spec
        self._run = RunFolder(Path(given.output))
        self._stored: StoredRun | None = None
        self._refusal: ZlaunchError | None = None  # A fault of the run folder does not keep the job from being planned.
        try:
            self._run.check_is_usable()
            self._stored = StoredRun.find(self._run, self._notes, sizes_only=True)
        except ZlaunchError as error:
            self._refusal = error
        if gpus and given.launch.device == "cpu":
            on_gpus = ["launch.device=cuda", "launch.processes=auto"]
            self._overrides = merge_overrides(overrides, on_gpus)
            self._notes.note(f"The spec asks for CPU ranks. For --gpus, this plan is with {' '.join(on_gpus)}.")

    def forecast(self) -> Forecast:
        spec_file = SpecFile(self._path, self._overrides)
        notes = self._notes
        with shapes_only() as shapes:
            task = self._task(self._pinned(spec_file), notes)
            workload = Workload.of(task)
            preview = task.data_preview(notes)
            budget = Budget(self._run, spec_file.spec)
            plan = budget.plan(task, workload, self._machine)
            self._built[()] = task.spec, workload
            notes.texts += budget.notes()
            download = sum(shapes.to_download.values())
            assumed = sorted(shapes.assumed)
            self._packs = task.spec.train.packing is True
            found = [] if plan.memory and plan.memory.fits else remedies(spec_file.spec, plan, workload, self._replan)
        try:
            next_action = self._next_action(plan)
        except ZlaunchError as error:
            step = self._stored.step if self._stored else 0
            next_action = NextAction("refuse", step, f"`train` would refuse: {error}")
        return Forecast(
            spec_file, self._machine, task, plan, preview, notes.texts, found, download, assumed, next_action
        )

    def _next_action(self, plan: Plan) -> NextAction:
        """What `train` would do with `output`, by the settings alone. Only it reads all of the model and the data."""
        if self._refusal:
            raise self._refusal
        stored = self._stored
        if not stored:
            return NextAction("start", 0, f"`train` would start a new run in {self._run.path}.")
        was = stored.record.parsed_spec.train
        now = plan.spec.train
        # A plan may count the rows from a sample, and the run has counted them all.
        is_as_long = all(
            getattr(was, key) == getattr(now, key) for key in ("steps", "epochs", "batch_size", "batch_tokens")
        )
        steps = stored.record.steps if is_as_long else plan.steps
        wanted = stored.record.model_copy(update={"spec": plan.spec.as_written(), "steps": steps})
        wanted = stored.resumed_as(wanted, accept_changes=False)
        proviso = "if the base model and the data are unchanged"
        if stored.is_finished(wanted):
            return NextAction(
                "nothing", steps, f"The run in {self._run.path} is finished. `train` would say so, {proviso}."
            )
        stored.check_can_resume()
        self._notes.texts += stored.notes_on(wanted)
        if not stored.step:
            return NextAction("start", 0, f"`train` would start the run in {self._run.path} anew.")
        where = f"step {stored.step:,} of {steps:,}, in {self._run.checkpoint(stored.step)}"
        return NextAction("continue", stored.step, f"`train` would continue from {where}, {proviso}.")

    def _task(self, spec: Spec, progress: Progress) -> Task:
        spec = with_plain_adapter(self._machine.resolve(spec), progress)
        kind = task_class(spec)
        return kind(spec, kind.prepare(spec, progress, subsample=True), progress)

    def _replan(self, results: tuple[Change, ...], speed: tuple[Change, ...]) -> Plan | None:
        def plan_of(settled: Spec, workload: Workload) -> Plan:
            keys = ("micro_batch_size", "gradient_checkpointing", "tiled_mlp", "cache_tokens")
            train = settled.train.but(**{key: getattr(spec.train, key) for key in keys})
            return plan_for(settled.but(train=train, zero=spec.zero, launch=spec.launch), workload, self._machine)

        try:
            spec = self._machine.resolve(self._spec_with(results + speed))
            of_models = tuple(change for change in results if change.key not in SHORTEST)
            settled, workload = self._workload(of_models)
            if of_models == results:
                return plan_of(settled, workload)
            if self._packs:  # A packed token costs the same in a row of any length.
                return plan_of(settled, workload.cut_to(workload.sequences * (spec.data.max_length or 0)))
            idle = replace(workload, activations=Activations(0, 0))
            memory = plan_of(settled, idle).memory
            if memory and not memory.fits:  # This spares building the task in vain.
                return None
            return plan_of(*self._workload(results))
        except UsageError:
            return None

    def _workload(self, changes: tuple[Change, ...]) -> tuple[Spec, Workload]:
        if changes not in self._built:
            self._built[changes] = None
            task = self._unquantized.pop(changes[:-1], None) if changes[-1].key == "model.quantize" else None
            if (
                task
                and task.spec.is_language_model
                and not any(component.quantized for component in task.components.values())
            ):
                task.quantize()  # This is quicker than adding its LoRA again.
            else:
                task = self._unquantized[changes] = self._task(self._spec_with(changes), Progress())
            self._built[changes] = task.spec, Workload.of(task)
        built = self._built[changes]
        if not built:
            raise UsageError("these changes were refused before.")
        return built

    def _spec_with(self, changes: tuple[Change, ...]) -> Spec:
        overrides = merge_overrides(self._overrides, [change.override for change in changes])
        return self._pinned(SpecFile(self._path, overrides))

    def _pinned(self, spec_file: SpecFile) -> Spec:
        return self._stored.pinned_spec(spec_file) if self._stored else spec_file.spec
