"""Exports a zlaunch checkpoint, with the task's own exporter: the result is what the run would have saved."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.rescue.base import required
from zlaunch.rescue.finding import Options
from zlaunch.rescue.known_base import bases_of_run
from zlaunch.run_folder import Places, RunFolder
from zlaunch.spec import paths
from zlaunch.spec.schema import ExportSpec, ModelSpec
from zlaunch.tasks import task_class
from zlaunch.tasks.task import Result
from zlaunch.weights.card import card_facts
from zlaunch.weights.checkpoint import Checkpoint, RunRecord


def base_of_run(record: RunRecord, near: Path, options: Options) -> ModelSpec:
    """`near` is the run's checkpoint or result. Code runs only if this command asks for it, whatever the run says."""
    model = record.parsed_spec.model.but(trust_remote_code=options.trust_remote_code)
    if options.base:
        return model.but(path=paths.expand_home(options.base), revision=None)
    if commit := record.hub_commit:
        return model.but(revision=commit)
    place = bases_of_run(record)["model"].find(near)
    return model.but(path=str(place), config=model.config if place.is_file() else None)


def located_notes(checkpoint: Checkpoint, options: Options) -> dict[str, Any]:
    """A custom task's export notes, with each base where it is now. Among several, --base counts where it fits."""
    notes, bases = deepcopy(checkpoint.run.export), bases_of_run(checkpoint.run)
    origins = {name: model["origin"] for name, model in notes["models"].items() if "origin" in model}
    given = options.base and paths.expand_home(options.base)
    has_one_base = len({origin["path"] for origin in origins.values()}) == 1
    meant = [name for name in origins if given and (has_one_base or (name in bases and bases[name].is_at(Path(given))))]
    if given and not meant:
        listed = some_of(sorted({origin["path"] for origin in origins.values()})) or "none"
        raise UsageError(f"{given} is none of this checkpoint's base models, which are: {listed}.")
    for name, origin in origins.items():
        if name in meant:
            origin |= {"path": given, "revision": None}
        elif name in bases:
            origin["path"] = str(bases[name].find(checkpoint.folder).absolute())
    return notes


def facts_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """For a model card."""
    outcome = {"steps": checkpoint.step, "loss": checkpoint.manifest.position.metrics.get("loss")}
    return card_facts(checkpoint.run.parsed_spec, outcome)


def export_checkpoint(checkpoint: Checkpoint, out: Path, options: Options, progress: Progress) -> list[Result]:
    record, spec = checkpoint.run, checkpoint.run.parsed_spec
    if spec.model.trust_remote_code and not options.trust_remote_code:
        raise UsageError(f"{spec.model.path} comes with Python code of its own. Read it, then add --trust-remote-code.")
    facts = facts_of(checkpoint)
    trained = checkpoint.result()
    if options.no_ema:
        checkpoint.check("weights")  # only the average has been checked
        trained = checkpoint.result("weights")
    places = Places(out, out, RunFolder(out).comfyui)
    if spec.is_own_code:
        from zlaunch.tasks.own.task import CustomTask  # imports diffusers

        notes = located_notes(checkpoint, options)
        spec = spec.but(export=spec.export.but(dtype=spec.export.dtype if options.dtype == "auto" else options.dtype))
        return CustomTask.exporter_of(spec, notes, progress).save(trained, places, facts, progress)
    base = required(base_of_run(record, checkpoint.folder, options), "The export")
    dtype = "fp32" if spec.lora and options.dtype == "auto" else options.dtype
    settings = ExportSpec.model_validate({"dtype": spec.export.dtype if dtype == "auto" else dtype})
    progress.stage(f"Checking {base.path}")
    exporter = task_class(spec.task).exporter_of(spec.but(model=base, export=settings), record.export, progress)
    if exporter.base_identity() != record.identity["model"]:
        raise UsageError(f"{base.path} is not the model that this checkpoint was trained on. Give that with --base.")
    return exporter.save(trained, places, facts, progress)
