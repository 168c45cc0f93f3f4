"""From any examined path to a folder that loads."""

import tempfile
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from zlaunch.adapters.saved import ADAPTER_FILE
from zlaunch.cache import cache_folder, digest_of, file_digest
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.export.result import Result, card_facts
from zlaunch.files import draft_of, publish
from zlaunch.models.download import fetch_settings
from zlaunch.models.side_files import files_in
from zlaunch.progress import Progress
from zlaunch.rescue import finding as keys
from zlaunch.rescue.adapter import export_adapter, merge_model, merge_pipeline
from zlaunch.rescue.base import base_of, bases_of_run, required
from zlaunch.rescue.examine import about_unread, examine
from zlaunch.rescue.finding import FoundTensors, Options, Pipeline, Recoverable, origin_of
from zlaunch.rescue.model import export_model, export_pipeline
from zlaunch.run.folder import Places, RunFolder
from zlaunch.spec import Spec, paths
from zlaunch.spec.schema import ExportSpec, ModelSpec
from zlaunch.tasks import task_class
from zlaunch.tensors.checkpoint import Checkpoint, RunRecord
from zlaunch.tensors.stream import known_shapes

# MERGED rescue.own: Exports a zlaunch checkpoint, with the task's own exporter: the result is what the run would have
# saved.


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
    if spec.is_custom:
        notes = located_notes(checkpoint, options)
        spec = spec.but(export=spec.export.but(dtype=spec.export.dtype if options.dtype == "auto" else options.dtype))
        return task_class(spec).exporter_of(spec, notes, progress).save(trained, places, facts, progress)
    base = required(base_of_run(record, checkpoint.folder, options), "The export")
    dtype = "fp32" if spec.lora and options.dtype == "auto" else options.dtype
    settings = ExportSpec.model_validate({"dtype": spec.export.dtype if dtype == "auto" else dtype})
    progress.stage(f"Checking {base.path}")
    exporter = task_class(spec).exporter_of(spec.but(model=base, export=settings), record.export, progress)
    if exporter.base_identity() != record.identity["model"]:
        raise UsageError(f"{base.path} is not the model that this checkpoint was trained on. Give that with --base.")
    return exporter.save(trained, places, facts, progress)


def export(path: Path, out: Path, options: Options, progress: Progress) -> list[Result]:
    out = _checked_output(out, path, options)
    remedy = sound_weights(path, progress)
    if options.no_ema and not isinstance(remedy, Checkpoint):
        raise UsageError("--no-ema takes the raw weights from a zlaunch checkpoint. Give one: checkpoints/step-N.")
    if options.merge:
        return [_merge(remedy, out, options, progress)]
    progress.stage(f"Writing and verifying {out}")
    if isinstance(remedy, Checkpoint):
        return export_checkpoint(remedy, out, options, progress)
    if isinstance(remedy, Pipeline):
        return [export_pipeline(remedy, out, options, progress)]
    return [(export_model if remedy.kind == "model" else export_adapter)(remedy, out, options, progress)]


def sound_weights(path: Path, progress: Progress) -> Recoverable:
    progress.stage(f"Reading {path}")
    finding = examine(path)
    if not finding.remedy:
        causes = "".join(f"\n  {line}" for line in (*finding.problems, *finding.notes))
        if finding.unread:
            causes += f"\n{about_unread(finding.unread)}"
            raise ZlaunchError(f"No sound weights were found in {path}, so nothing was written.{causes}")
        raise ZlaunchError(f"{path} has no sound weights to export, so nothing was written.{causes}")
    if (origin := origin_of(finding.remedy)) != path:
        progress.note(f"The weights come from {origin}.")
    for note in finding.notes:
        progress.note(note)
    return finding.remedy


def write_plain_adapter(remedy: Recoverable, out: Path, options: Options, progress: Progress) -> None:
    """With no rounding, for merging or for training on."""
    if isinstance(remedy, Checkpoint) and _holds_a_lora(remedy):
        export_checkpoint(remedy, out, replace(options, dtype="auto"), Progress())
    elif isinstance(remedy, FoundTensors) and remedy.kind != "model":
        export_adapter(remedy, out, replace(options, dtype="auto"), progress, check=False)
    else:
        raise UsageError(f"{origin_of(remedy)} holds a whole model, not a LoRA.")


def _holds_a_lora(checkpoint: Checkpoint) -> bool:
    if not (spec := checkpoint.run.parsed_spec).is_custom:
        return bool(spec.lora)
    if len(models := checkpoint.run.export["models"]) > 1:
        raise UsageError(
            f"{checkpoint.folder} holds several models. Export it as it is, then give the adapter's folder."
        )
    return any(model.get("lora") for model in models.values())


def _merge(remedy: Recoverable, out: Path, options: Options, progress: Progress) -> Result:
    with tempfile.TemporaryDirectory(prefix="zlaunch-") as scratch:
        write_plain_adapter(remedy, adapter := Path(scratch, "adapter"), options, progress)
        if isinstance(remedy, Checkpoint) and remedy.run.parsed_spec.is_custom:
            (origin,) = (model["origin"] for model in located_notes(remedy, options)["models"].values())
            is_of_a_pipeline = origin["library"] == "diffusers"
            base = ModelSpec(
                path=origin["path"], revision=origin["revision"], trust_remote_code=options.trust_remote_code
            )
            if origin["subfolder"] and not is_of_a_pipeline:  # the adapter's export has fetched it
                base = base.but(path=str(fetch_settings(base) / origin["subfolder"]), revision=None)
        elif isinstance(remedy, Checkpoint):
            base = base_of_run(remedy.run, remedy.folder, options)
            is_of_a_pipeline = remedy.run.parsed_spec.is_pipeline
        elif isinstance(remedy, FoundTensors):
            base = required(base_of(remedy, options), "Merging")
            is_of_a_pipeline = remedy.kind == "LoRA" or bool(keys.denoiser_of(remedy.weights.layout))
        facts = facts_of(remedy) if isinstance(remedy, Checkpoint) else None
        if is_of_a_pipeline:
            return merge_pipeline(adapter, base, out, options, progress, facts)
        home = remedy.home_of("config.json") if isinstance(remedy, FoundTensors) else None
        return merge_model(adapter, base, out, options, progress, facts, home / "config.json" if home else None)


def _checked_output(out: Path, path: Path, options: Options) -> Path:
    for read in (str(path), options.base):
        if read and paths.exists(read) and paths.is_within(str(out), read):
            raise UsageError(f"{out} is within {read}, which an export never changes. Choose a folder beside it.")
    try:
        out = out.resolve() if out.is_symlink() or out.name in ("", "..") else out
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise UsageError(f"{out} exists, and zlaunch overwrites nothing. Choose a new or empty folder.")
        if draft_of(out).exists():
            raise UsageError(f"{draft_of(out)} is left from an export that did not finish. Delete it first.")
    except OSError as error:
        raise UsageError(f"Can't write to {out} ({error.strerror}).") from error
    return out


# MERGED rescue.start: `lora.init` takes whatever `export` reads. A task is given a plain adapter, in the cache.


def with_plain_adapter(spec: Spec, progress: Progress) -> Spec:
    if not spec.lora or not spec.lora.init:
        return spec
    (shelf := cache_folder() / "adapters").mkdir(parents=True, exist_ok=True)
    try:
        remedy = sound_weights(Path(spec.lora.init), progress)
        if known_shapes() and isinstance(remedy, Checkpoint) and (earlier := remedy.run.parsed_spec).lora:
            # Exporting a checkpoint takes its base's weights, which an outline lacks.
            if not (result := RunFolder(Path(spec.lora.init)).model).is_dir():
                progress.note("lora.init is a checkpoint. Its shape is used here; `train` checks that it fits.")
                train = spec.train.but(components=spec.train.components or earlier.train.components)
                return spec.but(lora=earlier.lora.but(init=None, dropout=spec.lora.dropout), train=train)
            remedy = sound_weights(result, Progress())
        lacks_alpha = isinstance(remedy, FoundTensors) and remedy.lacks_alpha
        if lacks_alpha and not spec.lora.alpha:
            raise UsageError("its alpha is stored nowhere. Set lora.alpha to the one that it was trained with.")
        has_moved = isinstance(remedy, Checkpoint) and not Path(remedy.run.export["model"]).exists()
        options = Options(
            base=spec.model.path if has_moved else None,
            alpha=float(spec.lora.alpha) if lacks_alpha and spec.lora.alpha else None,
            trust_remote_code=spec.model.trust_remote_code,
        )
        with tempfile.TemporaryDirectory(dir=shelf) as scratch:
            write_plain_adapter(remedy, draft := Path(scratch, "adapter"), options, progress)
            if not spec.is_pipeline and not (draft / ADAPTER_FILE).exists():
                raise UsageError("it is a LoRA for a diffusion pipeline. Write `task: diffusion`.")
            files = files_in(draft, ["**/*.safetensors", "**/adapter_config.json"])
            folder = shelf / digest_of([file_digest(file) for file in files])
            with suppress(OSError):  # it is there already
                publish(draft, folder)
    except ZlaunchError as error:
        raise UsageError(str(error), "lora.init") from error
    return spec.but(lora=spec.lora.but(init=str(folder)))
