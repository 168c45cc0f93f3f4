"""Settles the spec and the subjects, evaluates each in turn, and reports. It only reads the run's folder."""

import gc
import io
import itertools
import json
import tempfile
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from zlaunch.errors import UsageError, ZlaunchError, in_one_line
from zlaunch.evaluate import BASE
from zlaunch.evaluate.loading import load
from zlaunch.evaluate.measures import Evaluation, evaluate
from zlaunch.evaluate.subjects import Subject, Subjects
from zlaunch.generate.runner import LocalRunner
from zlaunch.job.resume import StoredRun
from zlaunch.plan.hardware import Machine
from zlaunch.progress import Progress
from zlaunch.rescue.base import usable_record_of
from zlaunch.rescue.export import with_plain_adapter
from zlaunch.run.events import with_null_for_nan
from zlaunch.run.folder import RunFolder, first_free
from zlaunch.run.metrics import is_rewarded
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.schema import ExportSpec
from zlaunch.tasks import task_class
from zlaunch.tasks.base import CPU
from zlaunch.ui.text import plural


@dataclass(frozen=True)
class Report:
    measures: dict[str, dict[str, float | None]]  # by the subject's name
    rows: int
    answers: Path | None

    def as_values(self) -> dict[str, Any]:
        """What --json prints. The last subject's measures stand at the top too."""
        models = {name: with_null_for_nan(measures) for name, measures in self.measures.items()}
        answers = self.answers and str(self.answers)
        return [*models.values()][-1] | {"rows": self.rows, "answers": answers, "models": models}

    def as_text(self) -> str:
        each = list(self.measures.values())
        shown = [name for name in each[0] if any(measures[name] is not None for measures in each)]
        if is_rewarded(each[0]):  # Its loss is only minus its reward.
            shown.remove("loss")
        table = Table(plural(self.rows, "held-out row"), box=None, pad_edge=False)
        for name in shown:
            table.add_column(Text(name), justify="right")
        for name, measures in self.measures.items():
            table.add_row(Text(name), *("" if measures[key] is None else f"{measures[key]:.4f}" for key in shown))
        text = io.StringIO()
        Console(file=text, color_system=None, width=10_000).print(table)  # A narrower one would crop the paths.
        return text.getvalue().rstrip() + (f"\n\nEach row's answers are in {self.answers}." if self.answers else "")


def run_evaluation(spec_file: SpecFile, names: list[str], here: Path, file: Path | None, progress: Progress) -> Report:
    """Relative `names`, and the `file` for the answers, start at `here`."""
    vars(progress)["note"] = cache(progress.note)  # Each subject would repeat the notes on the rows.
    run = RunFolder(Path(spec_file.spec.output))
    stored = _stored_run(run)
    spec = stored.pinned_spec(spec_file) if stored else spec_file.spec
    launch = (stored.record.parsed_spec if stored else spec).launch
    ranks = _count(launch.processes) * _count(launch.nodes)
    spec = _for_one_process(spec)
    if not names and (newest := _newest_of(run)):
        names = [BASE, str(newest if Path.cwd() == here else newest.absolute())]
    with tempfile.TemporaryDirectory(prefix="zlaunch-") as scratch:
        subjects = _subjects(spec, names or [BASE], here, Path(scratch), progress)
        rows = len(next(iter(subjects.values())).task.validation or ())
        evaluations = {name: _evaluated(name, subjects.pop(name), ranks, progress) for name in list(subjects)}

    if any(evaluation.answers for evaluation in evaluations.values()):
        file = file or first_free(lambda number: here / f"answers-{number}.jsonl").relative_to(here)
        _write_answers(here / file, evaluations)
    elif file:
        progress.note(f"This task has no answers for these rows, so {file} was not written.")
        file = None
    return Report({name: evaluation.measures for name, evaluation in evaluations.items()}, rows, file)


def _stored_run(run: RunFolder) -> StoredRun | None:
    """The run in `output`. Its record is there before its first checkpoint is."""
    with suppress(ZlaunchError):  # What is wrong with `output` is for `train` to say.
        if stored := StoredRun.find(run, Progress(), sizes_only=True):
            return stored
    record = usable_record_of(run)
    return StoredRun(run, record) if record else None


def _count(setting: int | str) -> int:
    return setting if isinstance(setting, int) else 1


def _for_one_process(spec: Spec) -> Spec:
    """The spec for this machine, without the keys that bear only on training, its samples and its result."""
    spec = Machine.detect().resolve(spec.but(launch=spec.launch.but(processes=1)))
    if spec.is_custom:  # Its code may read any key.
        return spec
    train = spec.train.but(packing=False, liger=False, freeze=[])
    return spec.but(train=train, eval=spec.eval.but(prompts=[]), export=ExportSpec())


def _newest_of(run: RunFolder) -> Path | None:
    """A run's result, or while it has none, its newest checkpoint."""
    if not run.is_recorded:
        return None
    if run.holds_result:
        return run.model
    return run.checkpoint(steps[-1]) if (steps := run.saved_steps()) else None


def _subjects(spec: Spec, names: list[str], here: Path, scratch: Path, progress: Progress) -> dict[str, Subject]:
    places: dict[str, Path | None] = {}
    for name in names:
        path = Path(name) if Path.cwd() == here else here / name
        if name == BASE:
            places[name] = None
        elif (run := RunFolder(path)).is_recorded:
            if not (newest := _newest_of(run)):
                raise UsageError(f"{name} has no result and no checkpoint yet.")
            places[str(name / newest.relative_to(path))] = newest
        else:
            places[name] = path
    inputs = task_class(spec).prepare(with_plain_adapter(spec, progress), progress)
    progress.stage("Checking the models")
    subjects = Subjects(spec, inputs, scratch, progress)
    return {name: subjects.at(path) if path else subjects.base for name, path in places.items()}


def _evaluated(name: str, subject: Subject, ranks: int, progress: Progress) -> Evaluation:
    gc.collect()  # The subject before this one may still hold its weights.
    torch.cuda.empty_cache()
    spec = subject.task.spec
    device = torch.device("cuda", 0) if spec.launch.device == "cuda" else CPU
    if spec.train.precision == "fp32":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    try:
        progress.stage(f"Loading {name}")
        load(subject.task, subject.trained, device, progress)
        with closing(subject.task):
            return evaluate(subject.task, ranks, LocalRunner(device), progress, name)
    except torch.OutOfMemoryError as error:
        raise ZlaunchError(
            f"The GPU's memory ran out ({in_one_line(error)}). See that no other program holds it (nvidia-smi), "
            "or add launch.device=cpu."
        ) from error


def _write_answers(file: Path, evaluations: dict[str, Evaluation]) -> None:
    """Writes a line for each row and subject, with a row's lines together."""
    lines = (
        [{"model": name, **asdict(answer), "exact_match": answer.is_exact} for answer in evaluation.answers]
        for name, evaluation in evaluations.items()
    )
    try:
        with file.open("w", encoding="utf-8", errors="backslashreplace") as opened:
            for line in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*lines))):
                print(json.dumps(line, ensure_ascii=False), file=opened)
    except OSError as error:
        raise UsageError(f"can't write to {file} ({error.strerror}). Name another file with --out.") from error
