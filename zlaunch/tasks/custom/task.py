"""`task: my_task.py:MyTask`: makes a whole `Task` of the models, data and loss of a user's `CustomTask`."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
import torch
from transformers import set_seed

from zlaunch.api import Answer, Batch, CustomTask, Runner, Sample
from zlaunch.cache import digest_of
from zlaunch.data.batches import Examples, RowIndices, validation_split
from zlaunch.data.mixture import Part, open_mixture, repeated, sources_of
from zlaunch.data.readers import Header
from zlaunch.data.sources import Opener, RowSource, is_repository, sources_at
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.entries import TRAIN_SPLIT, Slice, slices_of, training_entries, validation_entries
from zlaunch.spec.paths import expand_home, is_url
from zlaunch.spec.schema import DataSpec
from zlaunch.tasks.base import Activations, Inputs, Task
from zlaunch.tasks.custom.export import CustomExport
from zlaunch.tasks.custom.models import CustomModels
from zlaunch.user_code import import_file

Row = dict[str, Any]


class WrappedCustomTask(Task):
    """A `Task` that holds the user's task and shares no base with it, so no method of theirs can replace ours."""

    checks_calls = True
    allows_dry_run = False  # Its sizes are not known, and an extra call might change the user's state.

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress, subsample: bool = False) -> Inputs:
        custom_class = _custom_class(spec.task)
        if spec.eval.prompts and custom_class.sample is CustomTask.sample:
            raise UsageError(f"{custom_class.__name__} has no `sample` method to answer them. Add one.", "eval.prompts")
        opener = Opener(progress=progress)
        for key, entries in {"data.path": spec.data.datasets, "data.eval": validation_entries(spec.data)}.items():
            for entry in entries:
                opener.local(entry.path, key)
        return {"copies": opener.copies}  # Each rank reads the rows, and none downloads them.

    @staticmethod
    def exporter_of(spec: Spec, notes: dict[str, Any], progress: Progress) -> CustomExport:
        return CustomExport(spec, notes, progress)

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        self.spec = spec
        self._models = CustomModels(spec, progress)
        self._custom = _instantiate(_custom_class(spec.task), spec, self._models)
        models = self._custom.models()
        if not isinstance(models, Mapping):
            raise UsageError("`models` must return a dict of names and modules.", "task")
        self.examples, self.validation = self._training_and_validation(inputs.get("copies", {}), progress)
        self.unit = self._custom.unit
        self.measures = tuple(self._custom.measures)
        self.counts = {"train": len(self.examples), "held_out": len(self.validation or ())}
        self.components = self._models.components(models)
        self.described = {"Models": ", ".join(self.components)}
        self.exporter = exporter = CustomExport.of(spec, self._models)
        self.export_notes = exporter.notes
        self._models.cast()
        # The user's activations are not known, so the plan never cuts a micro-batch for them.
        self.activations = Activations(1, 1 if self._models.checkpointable() else None)

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        return self._custom.loss(batch, device)

    def sample(self, prompts: list[str], runner: Runner) -> Sequence[Sample]:
        return self._custom.sample(prompts, runner)

    def own_measures(self, runner: Runner) -> dict[str, float | list[Answer]]:
        """What each method that is marked with `zlaunch.measure` makes of the validation examples."""
        assert self.validation
        values = {}
        for name, method in inspect.getmembers(type(self._custom), lambda one: hasattr(one, "zlaunch_measure")):
            value = method(self._custom, self.validation.load(list(range(len(self.validation))), 0), runner)
            are_answers = isinstance(value, list) and all(isinstance(answer, Answer) for answer in value)
            if not (are_answers or isinstance(value, SupportsFloat)):
                raise UsageError(f"its measure `{name}` must return a number, or a list of zlaunch.Answer.", "task")
            values[name] = value if are_answers else float(value)
        return values

    def identity(self) -> dict[str, str]:
        return {"model": self.exporter.base_identity(), "data": self._data_identity}

    def enable_checkpointing(self) -> None:
        self._models.enable_checkpointing()

    def _training_and_validation(self, copies: dict[str, str], progress: Progress) -> tuple[Examples, Examples | None]:
        spec = self.spec
        opener = Opener(_header(self._custom.columns), progress=progress, copies=copies)
        parts, others = open_mixture(spec.data, opener)
        held_out = spec.data.eval if isinstance(spec.data.eval, int | float) else None
        validation_rows = self._rows_of(others) if others else None
        if all(part.weight.is_plain for part in parts):
            rows, order = self._rows_of(parts), None
        else:  # `data` need not make one example of each row, so it is the rows that are held out and repeated.
            rows, order, held_out_rows = self._repeated_rows(parts, held_out, progress)
            validation_rows = held_out_rows or validation_rows
            held_out = None
        examples = self._examples_of(rows, "data.path")
        trained: RowIndices = np.arange(len(examples))
        validation = None
        if held_out:
            trained, validation_examples = validation_split(len(examples), held_out, spec.train.seed)
            validation = self._as_examples(examples, validation_examples)
        elif validation_rows is not None:
            own_examples = self._examples_of(validation_rows, "data.eval")
            validation = self._as_examples(own_examples, np.arange(len(own_examples)))
        self._data_identity = _data_identity(spec.data, parts, [*trained.tolist(), *(order or ())])
        return self._as_examples(examples, trained), validation

    def _repeated_rows(
        self, parts: list[Part], held_out: int | float | None, progress: Progress
    ) -> tuple[list[Row], list[int], list[Row]]:
        """An epoch's rows, their numbers, and the rows that are held out before any is repeated."""
        seed = self.spec.train.seed
        of_parts = [self._rows_of([part]) for part in parts]
        rows = [row for own in of_parts for row in own]
        part_of = np.repeat(np.arange(len(parts)), list(map(len, of_parts)))
        kept, validation = validation_split(len(rows), held_out, seed) if held_out else (np.arange(len(rows)), ())
        order = kept[repeated([part.weight for part in parts], part_of[kept], seed, progress)].tolist()
        # `data` may change a row in place.
        return [copy.deepcopy(rows[at]) for at in order], order, [rows[at] for at in validation]

    def _rows_of(self, parts: list[Part]) -> list[Row]:
        return [row for source in sources_of(parts) for row in self._rows(source)]

    def _examples_of(self, rows: list[Row], key: str) -> Sequence[Any]:
        set_seed(self.spec.train.seed)  # so that a shuffle is the same on every rank, and on resuming
        examples = self._custom.data(rows)
        if not hasattr(examples, "__getitem__") or not len(examples):
            raise UsageError("the task has no examples. Give it rows, or return a list from its `data`.", key)
        return examples

    def _rows(self, source: RowSource) -> Iterator[Row]:
        for where, row in source.rows(_header(self._custom.columns)):
            if not isinstance(row, dict):
                raise UsageError(f"{where}: a row must be an object.")
            row = {_column_name(name, self._custom.columns): value for name, value in row.items()}
            if lacking := [name for name in self._custom.columns if name not in row]:
                raise UsageError(f"{where}: this row has no {lacking[0]}, which the task needs.")
            yield row

    def _as_examples(self, examples: Sequence[Any], rows: RowIndices) -> Examples:
        targets = np.ones(len(rows), int)
        if type(self._custom).targets is not CustomTask.targets:  # Examples may be slow to load.
            targets = np.array([self._custom.targets(examples[row]) for row in rows.tolist()])
        if targets.min() < 1:
            raise UsageError(f"example {rows[targets.argmin()]} has no targets. Leave it out in `data`.", "task")
        return Examples(lambda wanted, _step: [examples[row] for row in rows[wanted].tolist()], targets, targets)


def _data_identity(data: DataSpec, parts: list[Part], trained: list[int]) -> str:
    """The digest of the rows, and of which ones train. Checkpoints store it, so it must never change."""
    sources = sources_of(parts)
    entries = training_entries(data)
    with_splits = [entry for entry in entries if entry.split]
    has_settings = data.limit or not all(isinstance(entry, str) and not is_url(entry) for entry in data.path)
    is_whole = slices_of(data.split) == [Slice(data.split or TRAIN_SPLIT)]
    if not (is_whole or has_settings) and all(map(is_repository, with_splits)):
        # The slice of a repository is known by the fingerprint that `datasets` gives it.
        sources = [source for entry in entries for source in sources_at(entry, "data.path", Opener())]
    recipes = [source.recipe() if source.recipe else source.fingerprint for source in sources]
    identity = digest_of([recipes, trained])
    if any(source.recipe for source in sources):  # Older checkpoints have only the part before the colon.
        identity += ":" + digest_of([source.fingerprint for source in sources])
    return identity


@cache
def _custom_class(task: str) -> type[CustomTask]:
    """Imports the user's class. Its file may import its neighbours, as a script could."""
    place, name = task.rsplit(":", 1)
    module = import_file(Path(expand_home(place)), "zlaunch_task_")
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, CustomTask)):
        raise UsageError(f"{place} has no class {name} that derives from zlaunch.CustomTask.", "task")
    if lacking := sorted(found.__abstractmethods__):
        raise UsageError(f"{name} has no method {' or '.join(lacking)}. Add it.", "task")
    try:
        inspect.signature(found).bind()
    except TypeError:
        raise UsageError(
            f"`{name}.__init__` must take no arguments. It finds the spec in `self.spec`.", "task"
        ) from None
    return found


def _instantiate(custom_class: type[CustomTask], spec: Spec, models: CustomModels) -> CustomTask:
    """Sets the attributes before `__init__` runs, so that a constructor may use them without calling `super`."""
    custom = custom_class.__new__(custom_class)
    custom.spec = spec
    custom.dtype = models.dtype
    custom.zlaunch_loader = models.load
    custom_class.__init__(custom)
    return custom


def _header(columns: Sequence[str]) -> Header:
    def matches(names: list[str]) -> bool:
        return bool(columns) and {_column_name(name, columns) for name in names} >= set(columns)

    advice = f"Name them {some_of(columns)}." if columns else "List yours in the task's `columns`."
    return Header(matches, advice, verbatim=True)


def _column_name(name: str, columns: Sequence[str]) -> str:
    """A column's name as the task spells it, whatever its letter case in the file."""
    return next((ours for ours in columns if ours.lower() == name.strip().lower()), name)
