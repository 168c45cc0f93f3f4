"""Finds, from any path, the result that a stock loader takes, and the run that it belongs to."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Literal

from zlaunch.adapters.saved import ADAPTER_FILE
from zlaunch.errors import UsageError, ZlaunchError, in_one_line, some_of
from zlaunch.models.classifier import outputs_of
from zlaunch.models.pretrained import needs_remote_code, remote_code_message
from zlaunch.rescue.base import usable_record_of
from zlaunch.rescue.contents import FoundTensors, Inspection, denoiser_of
from zlaunch.rescue.examine import examine, rescue_command, saves_in
from zlaunch.rescue.third_party import USUAL_NAMES, config_folders_of
from zlaunch.run.folder import RunFolder
from zlaunch.spec import paths
from zlaunch.tensors.checkpoint import RunRecord

# A part is one model of a pipeline. A LoRA is for a pipeline too, and an adapter for a language model.
_ResultKind = Literal["model", "adapter", "pipeline", "part", "LoRA"]

_DEEPEST_RESULT = 3  # samples/step-N/, or a file in it


@dataclass(frozen=True)
class LoadableResult:
    kind: _ResultKind
    folder: Path
    tensors: FoundTensors | None  # None for a pipeline, and for a quantized model
    run: RunFolder | None  # the run of a built-in task that it lies in

    @property
    def is_diffusion(self) -> bool:
        return self.kind not in ("model", "adapter")

    @property
    def scores(self) -> bool:
        """Whether it is a reward model, or an adapter that makes one."""
        return self.tensors is not None and outputs_of(self.tensors.weights.layout) == 1

    @property
    def record(self) -> RunRecord | None:
        return _built_in_record(self.run) if self.run else None

    @property
    def trained_on_plain_text(self) -> bool:
        try:
            return self.run is not None and not json.loads(self.run.job.read_bytes())["inputs"]["data"]["chat"]
        except (OSError, ValueError, LookupError, TypeError):
            return False


def loadable_result(path: Path) -> LoadableResult:
    """Examines `path`, and refuses it if no stock loader takes it. A run folder stands for its result."""
    if paths.exists(str(path)) and (run := RunFolder(path)).is_run and (saves := saves_in(run)):
        if run.model not in saves and len(saves) > 1:
            raise UsageError(f"{path} holds several results. Name one: {some_of(map(str, saves))}.")
        path = run.model if run.model in saves else saves[0]
    inspection = examine(path)
    if not inspection.loads:
        raise _refusal(path, inspection)
    tensors = inspection.listed
    folder = path if path.is_dir() else path.parent
    if (folder / "model_index.json").exists() and not tensors:
        return LoadableResult("pipeline", folder, None, _run_around(path))
    if any(folder.glob(f"text_encoder*/{ADAPTER_FILE}")):
        return LoadableResult("LoRA", folder, tensors, _run_around(path))
    folder = tensors.origin.parent if tensors else config_folders_of(folder)[0]
    return LoadableResult(_kind(path, folder, tensors), folder, tensors, _run_around(path))


@contextmanager
def explain_loader_errors(library: str, folder: Path, also: type[Exception]) -> Iterator[None]:
    """Turns a stock loader's OSError, ValueError or `also` into a message."""
    try:
        yield
    except (OSError, ValueError, also) as error:
        if needs_remote_code(error):
            raise UsageError(remote_code_message(folder)) from error
        raise ZlaunchError(f"{library} can't load {folder} ({in_one_line(error)}). See `zlaunch inspect`.") from error


def _kind(path: Path, folder: Path, tensors: FoundTensors | None) -> _ResultKind:
    if tensors and tensors.kind != "model":
        return "LoRA" if denoiser_of(tensors.weights.layout) or folder.name.startswith("text_encoder") else tensors.kind
    is_what_loads = path.is_dir() or path.name in USUAL_NAMES or "-of-" in path.name or path.suffix == ".json"
    if (run := RunFolder(folder)).is_recorded and path in run.results:
        whole = run.merged if run.merged.is_dir() else run.model
        raise UsageError(f"{path} is for ComfyUI. Sample {whole}, which has the same weights.")
    if not is_what_loads or not (folder / "config.json").exists():
        raise UsageError(
            f"{path} holds bare weights, and nothing says which model they are for. "
            "Give a folder with a config.json or a model_index.json."
        )
    return "part" if "_class_name" in json.loads((folder / "config.json").read_bytes()) else "model"


def _refusal(path: Path, inspection: Inspection) -> ZlaunchError:
    message = f"{path} is {inspection.what}, and no stock loader takes it."
    message += "".join(f"\n  {problem}" for problem in inspection.problems[:3])
    if inspection.sound_weights:
        message += f"\nMake a loadable copy, and sample that:\n    {rescue_command(path, inspection)}"
    else:
        message += f"\nThis says more:\n    zlaunch inspect {quote(str(path))}"
    return (ZlaunchError if inspection.problems else UsageError)(message)


def _run_around(path: Path) -> RunFolder | None:
    runs = map(RunFolder, path.resolve().parents[:_DEEPEST_RESULT])
    return next((run for run in runs if _built_in_record(run)), None)


def _built_in_record(run: RunFolder) -> RunRecord | None:
    record = usable_record_of(run)
    return record if record and not record.parsed_spec.is_custom else None
