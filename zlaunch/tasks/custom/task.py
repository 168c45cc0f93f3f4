"""The base of `task: my_task.py:MyTask`: a `Task` with all filled in but its models, its data and its loss."""

import importlib.util
import sys
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import nn
from transformers import set_seed

from zlaunch.cache import digest_of
from zlaunch.data.batches import Examples, RowIndices, validation_split
from zlaunch.data.readers import Header
from zlaunch.data.sources import Opener, RowSource, training_sources, validation_sources
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.paths import expand_home
from zlaunch.spec.schema import Precision
from zlaunch.tasks.base import Activations, Inputs, Runner, Sample, Task
from zlaunch.tasks.custom.export import CustomExport
from zlaunch.tasks.custom.models import CustomModels

_OURS = Task.__annotations__.keys() - {"spec", "unit"} | {"activations"}


class CustomTask(Task):
    """The launcher builds it once, to check it, and each rank again. `self.spec` is there in every method."""

    unit = "examples"
    checks_calls = True
    columns: ClassVar[Sequence[str]] = ()  # those that every row must have; a CSV file's header is found by them

    @abstractmethod
    def models(self) -> Mapping[str, nn.Module]:
        """Every model, trained or frozen, by name. What requires grad trains."""

    def data(self, rows: list[dict[str, Any]]) -> Sequence[Any]:
        """The examples, from the rows of `data.path` or `data.eval`. With no `data`, there are no rows."""
        return rows

    def targets(self, example: Any) -> int:
        """How many terms the example adds to `loss`. A step's loss is the mean over all its terms."""
        return 1

    def load(
        self,
        model_class: type,
        path: str | Path,
        *,
        subfolder: str = "",
        precision: Precision | None = None,
        **config: Any,
    ) -> Any:
        """A model of transformers or diffusers, whose weights will go from its files straight into partitions."""
        return self._models.load(model_class, path, subfolder, precision, config)

    def sample(self, prompts: list[str], runner: Runner) -> Sequence[Sample]:
        """A text or image for each of `eval.prompts`. Use the models inside `runner.run`."""
        raise NotImplementedError

    @classmethod
    def prepare(cls, spec: Spec, progress: Progress) -> Inputs:
        if spec.eval.prompts and cls.sample is CustomTask.sample:
            raise UsageError(f"{cls.__name__} has no `sample` method to answer them. Add one.", "eval.prompts")
        return {}

    @staticmethod
    def exporter_of(spec: Spec, notes: dict[str, Any], progress: Progress) -> CustomExport:
        return CustomExport(spec, notes, progress)

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        self.spec, self._models = spec, CustomModels(spec, progress)
        self.dtype = self._models.dtype
        if not isinstance(models := self.models(), Mapping):
            raise UsageError("`models` must return a dict of names and modules.", "task")
        examples, validation = self._training_and_validation(progress)
        if taken := vars(self).keys() & _OURS:
            raise UsageError(f"zlaunch itself sets `self.{min(taken)}` on a task. Give yours another name.", "task")
        self.examples, self.validation = examples, validation
        self.counts = {"train": len(examples), "held_out": len(validation or ())}
        self.components = self._models.components(models)
        self.described = {"Models": ", ".join(self.components)}
        self.exporter = exporter = CustomExport.of(spec, self._models)
        self.export_notes = exporter.notes
        self._models.cast()
        self.activations = Activations(1, 1 if self._models.checkpointable() else None)  # not known, so never cut

    def identity(self) -> dict[str, str]:
        return {"model": self.exporter.base_identity(), "data": self._data_identity}

    def enable_checkpointing(self) -> None:
        self._models.enable_checkpointing()

    def _training_and_validation(self, progress: Progress) -> tuple[Examples, Examples | None]:
        spec = self.spec
        opener = Opener(_header(self.columns), progress=progress)
        sources = training_sources(spec.data, opener)
        examples = self._examples_of(sources, "data.path")
        trained: RowIndices = np.arange(len(examples))
        validation = None
        if isinstance(spec.data.eval, float):
            trained, held = validation_split(len(examples), spec.data.eval, spec.train.seed)
            validation = self._as_examples(examples, held)
        elif others := validation_sources(spec.data, opener):
            own = self._examples_of(others, "data.eval")
            validation = self._as_examples(own, np.arange(len(own)))
        recipes = [source.recipe() if source.recipe else source.fingerprint for source in sources]
        self._data_identity = digest_of([recipes, trained.tolist()])
        if any(source.recipe for source in sources):  # Older checkpoints have only the part before the colon.
            self._data_identity += ":" + digest_of([source.fingerprint for source in sources])
        return self._as_examples(examples, trained), validation

    def _examples_of(self, sources: list[RowSource], key: str) -> Sequence[Any]:
        rows = [row for source in sources for row in self._rows(source)]
        set_seed(self.spec.train.seed)  # so that a shuffle is the same on every rank, and on resuming
        examples = self.data(rows)
        if not hasattr(examples, "__getitem__") or not len(examples):
            raise UsageError("the task has no examples. Give it rows, or return a list from its `data`.", key)
        return examples

    def _rows(self, source: RowSource) -> Iterator[dict[str, Any]]:
        for where, row in source.rows(_header(self.columns)):
            if not isinstance(row, dict):
                raise UsageError(f"{where}: a row must be an object.")
            row = {_spelt(name, self.columns): value for name, value in row.items()}
            if lacking := [name for name in self.columns if name not in row]:
                raise UsageError(f"{where}: this row has no {lacking[0]}, which the task needs.")
            yield row

    def _as_examples(self, examples: Sequence[Any], rows: RowIndices) -> Examples:
        targets = np.ones(len(rows), int)
        if type(self).targets is not CustomTask.targets:  # examples may be slow to load
            targets = np.array([self.targets(examples[row]) for row in rows.tolist()])
        if targets.min() < 1:
            raise UsageError(f"example {rows[targets.argmin()]} has no targets. Leave it out in `data`.", "task")
        return Examples(lambda wanted, _step: [examples[row] for row in rows[wanted].tolist()], targets, targets)


@cache
def task_in_file(place: str, name: str) -> type[Task]:
    """The file may import its neighbours, as a script could."""
    path = Path(expand_home(place)).resolve()
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(f"zlaunch_task_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    task = getattr(module, name, None)
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise UsageError(f"{place} has no class {name} that derives from zlaunch.CustomTask.", "task")
    if lacking := sorted(task.__abstractmethods__):
        raise UsageError(f"{name} has no method {' or '.join(lacking)}. Add it.", "task")
    return task


def _header(columns: Sequence[str]) -> Header:
    def matches(names: list[str]) -> bool:
        return bool(columns) and {_spelt(name, columns) for name in names} >= set(columns)

    advice = f"Name them {some_of(columns)}." if columns else "List yours in the task's `columns`."
    return Header(matches, advice, verbatim=True)


def _spelt(name: str, columns: Sequence[str]) -> str:
    """As the task spells it, whatever its letter case in the file."""
    return next((ours for ours in columns if ours.lower() == name.strip().lower()), name)
