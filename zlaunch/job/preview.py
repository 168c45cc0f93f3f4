"""Builds a spec's task as `train` does, but from outlines and a sample, and plans it. Then again, if it must change."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO, cast

import numpy as np
from rich.console import Console
from rich.text import Text

from zlaunch.data.batches import RowIndices
from zlaunch.data.text.cache import TokenCache
from zlaunch.data.text.encode import pieces_of
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.job.context import joined
from zlaunch.job.resume import StoredRun
from zlaunch.models.download import fetch_settings
from zlaunch.plan.budget import Budget
from zlaunch.plan.forecast import Forecast, Outlook
from zlaunch.plan.hardware import Machine
from zlaunch.plan.needs import Needs
from zlaunch.plan.plan import Plan, plan_for
from zlaunch.plan.remedies import SHORTEST, Change, remedies
from zlaunch.progress import Progress
from zlaunch.rescue.export import with_plain_adapter
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.tasks import task_class
from zlaunch.tasks.base import Activations, Task
from zlaunch.tasks.language import data
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.tokenizer import Tokenization, position_limit
from zlaunch.tensors.stream import shapes_only
from zlaunch.ui.plan import CLOSES, OPENS, example_values, marked
from zlaunch.ui.screen import Screen
from zlaunch.ui.text import printable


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
        self._packs = False  # Packed rows can be cut without building the task again.
        given = SpecFile(spec_path, overrides).spec
        self._run = RunFolder(Path(given.output))
        self._earlier: StoredRun | None = None
        self._refusal: ZlaunchError | None = None  # of the run folder; it does not keep the job from being planned
        try:
            self._run.check_is_usable()
            self._earlier = StoredRun.find(self._run, self._notes, sizes_only=True)
        except ZlaunchError as error:
            self._refusal = error
        if gpus and given.launch.device == "cpu":
            self._overrides = joined(overrides, on_gpus := ["launch.device=cuda", "launch.processes=auto"])
            self._notes.note(f"The spec asks for CPU ranks. For --gpus, this plan is with {' '.join(on_gpus)}.")

    def forecast(self) -> Forecast:
        spec_file, notes = SpecFile(self._path, self._overrides), self._notes
        with shapes_only() as outlines:
            task = self._task(self._continued(spec_file), notes)
            needs, preview = Needs.of(task), task.data_preview(notes)
            budget = Budget(self._run, spec_file.spec)
            plan, self._built[()] = budget.plan(task, needs, self._machine), (task.spec, needs)
            notes.texts += budget.notes()
            download, assumed = sum(outlines.to_download.values()), sorted(outlines.assumed)
            self._packs = task.spec.train.packing is True
            longest = needs.longest // task.spec.task_row.sequences
            found = [] if plan.memory and plan.memory.fits else remedies(spec_file.spec, plan, longest, self._replan)
        try:
            outlook = self._outlook(plan)
        except ZlaunchError as error:
            outlook = Outlook("refuse", self._earlier.step if self._earlier else 0, f"`train` would refuse: {error}")
        return Forecast(spec_file, self._machine, task, plan, preview, notes.texts, found, download, assumed, outlook)

    def _outlook(self, plan: Plan) -> Outlook:
        """It goes by the settings alone. Only `train` reads all of the model and the data."""
        if self._refusal:
            raise self._refusal
        if not (earlier := self._earlier):
            return Outlook("start", 0, f"`train` would start a new run in {self._run.path}.")
        was, now = earlier.record.parsed_spec.train, plan.spec.train
        # A plan may count the rows from a sample, and the run has counted them all.
        is_as_long = (was.steps, was.epochs, was.batch_size) == (now.steps, now.epochs, now.batch_size)
        steps = earlier.record.steps if is_as_long else plan.steps
        wanted = earlier.record.model_copy(update={"spec": plan.spec.as_written(), "steps": steps})
        wanted = earlier.continued_as(wanted, accept_changes=False)
        proviso = "if the base model and the data are unchanged"
        if earlier.is_finished(wanted):
            return Outlook(
                "nothing", steps, f"The run in {self._run.path} is finished. `train` would say so, {proviso}."
            )
        earlier.check_can_go_on()
        self._notes.texts += earlier.notes_on(wanted)
        if not earlier.step:
            return Outlook("start", 0, f"`train` would start the run in {self._run.path} anew.")
        where = f"step {earlier.step:,} of {steps:,}, in {self._run.checkpoint(earlier.step)}"
        return Outlook("continue", earlier.step, f"`train` would continue from {where}, {proviso}.")

    def _task(self, spec: Spec, progress: Progress) -> Task:
        spec, kind = with_plain_adapter(self._machine.resolve(spec), progress), task_class(spec)
        return kind(spec, kind.prepare_sample(spec, progress), progress)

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
            if self._packs:  # a packed token costs the same in a row of any length
                return plan_of(settled, needs.cut_to(spec.task_row.sequences * (spec.data.max_length or 0)))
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
                cast(LanguageTask, task).quantize()  # which is quicker than adding its LoRA again
            else:
                task = self._unpacked[changes] = self._task(self._spec_with(changes), Progress())
            self._built[changes] = task.spec, Needs.of(task)
        if not (built := self._built[changes]):
            raise UsageError("these changes were refused before.")
        return built

    def _spec_with(self, changes: tuple[Change, ...]) -> Spec:
        return self._continued(SpecFile(self._path, joined(self._overrides, [change.override for change in changes])))

    def _continued(self, spec_file: SpecFile) -> Spec:
        return self._earlier.with_its_choices(spec_file) if self._earlier else spec_file.spec


# MERGED commands.data_job: Tokenizes a spec's data as `train` does, and prints the sequences that would train.

RECORDS_AT_ONCE = 16


def show_data(spec_file: SpecFile, ranges: list[range] | None, as_json: bool, out: TextIO, notes: TextIO) -> None:
    """`ranges` are of rows, which count from 1 through all the data's files."""
    with Screen(notes) as screen:
        earlier = None
        with suppress(ZlaunchError):  # what is wrong with `output` is for `train` to say
            earlier = StoredRun.find(RunFolder(Path(spec_file.spec.output)), Progress(), sizes_only=True)
        spec = earlier.with_its_choices(spec_file) if earlier else spec_file.spec
        reader = Tokenization(spec, fetch_settings(spec.model))
        given = spec_file.spec.data
        if spec.data not in (given, given.but(max_length=position_limit(reader.config))):
            screen.note(f"These are the sequences of the run in {spec.output}, under the settings that it began with.")
        prepared = data.prepare(spec, reader, cast(type[LanguageTask], task_class(spec)).layouts, screen)
        records = TokenCache.open(Path(prepared["train"]))
        row_of = records.row_numbers()
        shown, validation = data.split(spec, prepared)
        if validation is not None:
            screen.note(f"{len(np.unique(row_of[validation])):,} rows have validation sequences, which are not shown.")
        if ranges:
            shown = _of_rows(shown, row_of, ranges, screen)
        if not as_json:
            screen.note(f"The trained tokens are in {OPENS} {CLOSES}.")
    console = Console(file=out, soft_wrap=True, highlight=False)
    try:
        for start in range(0, len(shown), RECORDS_AT_ONCE):
            numbers = shown[start : start + RECORDS_AT_ONCE]
            for row, record in zip(row_of[numbers], records.table.data.table.take(numbers).to_pylist(), strict=True):
                pieces = pieces_of(record, reader.tokenizer)
                if as_json:
                    print(json.dumps(example_values(record["where"], pieces)), file=out)
                else:
                    sizes = f"{len(record['tokens']):,} tokens, {sum(record['trained']):,} trained"
                    console.print(Text(f"Row {row} ({printable(record['where'])}): {sizes}", "bold"))
                    console.print(marked(pieces), end="\n\n")
        out.flush()
    except BrokenPipeError:  # as under `| head`; what is still buffered must go somewhere
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())


def _of_rows(records: RowIndices, row_of: RowIndices, ranges: list[range], progress: Progress) -> RowIndices:
    if (last := max(numbers[-1] for numbers in ranges)) > row_of[-1]:
        raise UsageError(f"--rows: there is no row {last:,}. The data has {row_of[-1]:,}.")
    asked = np.unique(np.concatenate([np.arange(numbers.start, numbers.stop) for numbers in ranges]))
    if len(absent := np.setdiff1d(asked, row_of[records])):
        progress.note(f"These rows are dropped or held out: {some_of(map(str, absent))}.")
    return records[np.isin(row_of[records], asked)]
