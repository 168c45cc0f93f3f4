"""Exports a zlaunch checkpoint, with the task's own exporter: the result is what the run would have saved."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.rescue.base import required
from zlaunch.rescue.finding import Options
from zlaunch.run_folder import Places, RunFolder
from zlaunch.spec import paths
from zlaunch.spec.schema import ExportSpec, ModelSpec
from zlaunch.tasks import task_class
from zlaunch.tasks.task import Result
from zlaunch.weights.card import card_facts
from zlaunch.weights.checkpoint import Checkpoint, RunRecord


def base_of_checkpoint(checkpoint: Checkpoint, options: Options) -> ModelSpec:
    return base_of_run(checkpoint.run, options)


def base_of_run(record: RunRecord, options: Options) -> ModelSpec:
    """Code runs only if this command asks for it, whatever the run says."""
    model = record.parsed_spec.model.but(trust_remote_code=options.trust_remote_code)
    folder = Path(record.export["model"])
    if options.base:
        return model.but(path=paths.expand_home(options.base), revision=None)
    if commit := record.hub_commit:
        return model.but(revision=commit)
    return model if paths.exists(model.path) and not folder.exists() else model.but(path=str(folder), config=None)


def export_checkpoint(checkpoint: Checkpoint, out: Path, options: Options, progress: Progress) -> list[Result]:
    record, spec = checkpoint.run, checkpoint.run.parsed_spec
    if spec.model.trust_remote_code and not options.trust_remote_code:
        raise UsageError(f"{spec.model.path} comes with Python code of its own. Read it, then add --trust-remote-code.")
    facts = card_facts(spec, {"steps": checkpoint.step, "loss": checkpoint.manifest.position.metrics.get("loss")})
    places = Places(out, out, RunFolder(out).comfyui)
    if spec.is_own_code:
        from zlaunch.tasks.own.task import CustomTask  # imports diffusers

        notes = _with_base(record.export, options.base) if options.base else record.export
        spec = spec.but(export=spec.export.but(dtype=spec.export.dtype if options.dtype == "auto" else options.dtype))
        return CustomTask.exporter_of(spec, notes, progress).save(checkpoint.result(), places, facts, progress)
    base = required(base_of_checkpoint(checkpoint, options), "The export")
    dtype = "fp32" if spec.lora and options.dtype == "auto" else options.dtype
    settings = ExportSpec.model_validate({"dtype": spec.export.dtype if dtype == "auto" else dtype})
    progress.stage(f"Checking {base.path}")
    exporter = task_class(spec.task).exporter_of(spec.but(model=base, export=settings), record.export, progress)
    if exporter.base_identity() != record.identity["model"]:
        raise UsageError(f"{base.path} is not the model that this checkpoint was trained on. Give that with --base.")
    return exporter.save(checkpoint.result(), places, facts, progress)


def _with_base(notes: dict[str, Any], base: str) -> dict[str, Any]:
    notes = deepcopy(notes)
    origins = [model["origin"] for model in notes["models"].values() if "origin" in model]
    if len(places := {origin["path"] for origin in origins}) != 1:
        raise UsageError(f"--base can stand for one base, and this checkpoint has {some_of(sorted(places)) or 'none'}.")
    for origin in origins:
        origin |= {"path": paths.expand_home(base), "revision": None}
    return notes
