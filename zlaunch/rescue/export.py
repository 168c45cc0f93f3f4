"""`zlaunch export`: from any path with sound weights to a folder that loads. `lora.init` takes the same paths."""

import tempfile
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from zlaunch.adapters.saved import ADAPTER_FILE
from zlaunch.cache import cache_folder, digest_of, file_digest
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.export.result import Card, Result, SideFiles, card_facts, save_result
from zlaunch.export.serving import Prompting
from zlaunch.files import draft_of, publish
from zlaunch.models.download import fetch_side_files
from zlaunch.models.pretrained import remote_code_message
from zlaunch.models.side_files import files_in
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.adapter import export_adapter, merged_model, merged_pipeline, saved_config_of
from zlaunch.rescue.base import base_of, base_of_run, bases_of_run, require_base, runs_with_result
from zlaunch.rescue.comfyui import with_single_files
from zlaunch.rescue.contents import FoundPipeline, FoundTensors, Recoverable, denoiser_of, origin_of
from zlaunch.rescue.examine import about_unread, examine
from zlaunch.rescue.model import RescuedModel, rescued_pipeline
from zlaunch.run.events import stored_summary
from zlaunch.run.folder import ResultPaths, RunFolder
from zlaunch.spec import Spec, paths
from zlaunch.spec.schema import ExportSpec, ModelSpec
from zlaunch.tasks import task_class
from zlaunch.tensors.checkpoint import Checkpoint, RunRecord
from zlaunch.tensors.reader import known_shapes

# The keys of summary.json on a card.
_OUTCOME = ("steps", "skipped_steps", "loss", "eval_loss_before", "eval_loss", "eval_reward_before", "eval_reward")


def export(path: Path, out: Path, options: ExportOptions, progress: Progress) -> list[Result]:
    out = _checked_output(out, path, options)
    weights = _sound_weights(path, progress)
    if options.no_ema and not isinstance(weights, Checkpoint):
        raise UsageError("--no-ema takes the raw weights from a zlaunch checkpoint. Give one: checkpoints/step-N.")
    write = partial(_write, weights, out, options, progress)
    return with_single_files(weights, out, options, progress, write) if options.comfyui else write()


def _write(weights: Recoverable, out: Path, options: ExportOptions, progress: Progress) -> list[Result]:
    if options.merge:
        return [_merge(weights, out, options, progress)]
    progress.stage(f"Writing and verifying {out}")
    if isinstance(weights, Checkpoint):
        return _export_checkpoint(weights, out, options, progress)
    if isinstance(weights, FoundPipeline):
        return [save_result(rescued_pipeline(weights, options, progress), (), out)]
    if weights.kind == "model":
        return [save_result(RescuedModel(weights, options, progress), (), out)]
    return [export_adapter(weights, out, options, progress)]


def with_plain_adapter(spec: Spec, progress: Progress) -> Spec:
    """The spec with a `lora.init` that a task can read: whatever it names, exported into the cache."""
    if not spec.lora or not spec.lora.init:
        return spec
    cache = cache_folder() / "adapters"
    cache.mkdir(parents=True, exist_ok=True)
    try:
        weights = _sound_weights(Path(spec.lora.init), progress)
        if known_shapes() and isinstance(weights, Checkpoint) and (earlier := weights.run.parsed_spec).lora:
            # Exporting a checkpoint takes its base's weights, which a model of shapes only lacks.
            if not (result := RunFolder(Path(spec.lora.init)).model).is_dir():
                progress.note("lora.init is a checkpoint. Its shape is used here; `train` checks that it fits.")
                train = spec.train.but(components=spec.train.components or earlier.train.components)
                return spec.but(lora=earlier.lora.but(init=None, dropout=spec.lora.dropout), train=train)
            weights = _sound_weights(result, Progress())
        lacks_alpha = isinstance(weights, FoundTensors) and weights.lacks_alpha
        if lacks_alpha and not spec.lora.alpha:
            raise UsageError("its alpha is stored nowhere. Set lora.alpha to the one that it was trained with.")
        has_moved = isinstance(weights, Checkpoint) and not Path(weights.run.export["model"]).exists()
        options = ExportOptions(
            base=spec.model.path if has_moved else None,
            alpha=float(spec.lora.alpha) if lacks_alpha and spec.lora.alpha else None,
            trust_remote_code=spec.model.trust_remote_code,
        )
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch, "adapter")
            _write_plain_adapter(weights, draft, options, progress)
            if not spec.is_pipeline and not (draft / ADAPTER_FILE).exists():
                raise UsageError("it is a LoRA for a diffusion pipeline. Write `task: diffusion`.")
            files = files_in(draft, ["**/*.safetensors", "**/adapter_config.json"])
            folder = cache / digest_of([file_digest(file) for file in files])
            with suppress(OSError):  # It is there already.
                publish(draft, folder)
    except ZlaunchError as error:
        raise UsageError(str(error), "lora.init") from error
    return spec.but(lora=spec.lora.but(init=str(folder)))


def _sound_weights(path: Path, progress: Progress) -> Recoverable:
    progress.stage(f"Reading {path}")
    inspection = examine(path)
    if not inspection.sound_weights:
        causes = "".join(f"\n  {line}" for line in (*inspection.problems, *inspection.notes))
        if inspection.unread:
            causes += f"\n{about_unread(inspection.unread)}"
            raise ZlaunchError(f"No sound weights were found in {path}, so nothing was written.{causes}")
        raise ZlaunchError(f"{path} has no sound weights to export, so nothing was written.{causes}")
    if (origin := origin_of(inspection.sound_weights)) != path:
        progress.note(f"The weights come from {origin}.")
    for note in inspection.notes:
        progress.note(note)
    return inspection.sound_weights


def _write_plain_adapter(weights: Recoverable, out: Path, options: ExportOptions, progress: Progress) -> None:
    """Writes an adapter for merging or for training on."""
    if isinstance(weights, Checkpoint) and _holds_a_lora(weights):
        _export_checkpoint(weights, out, options, Progress())
    elif isinstance(weights, FoundTensors) and weights.kind != "model":
        export_adapter(weights, out, options, progress, check=False)
    else:
        raise UsageError(f"{origin_of(weights)} holds a whole model, not a LoRA.")


def _holds_a_lora(checkpoint: Checkpoint) -> bool:
    spec = checkpoint.run.parsed_spec
    if not spec.is_custom:
        return bool(spec.lora)
    if len(models := checkpoint.run.export["models"]) > 1:
        raise UsageError(
            f"{checkpoint.folder} holds several models. Export it as it is, then give the adapter's folder."
        )
    return any(model.get("lora") for model in models.values())


def _export_checkpoint(checkpoint: Checkpoint, out: Path, options: ExportOptions, progress: Progress) -> list[Result]:
    """Uses the task's own exporter, so the result is what the run would have saved."""
    record = checkpoint.run
    spec = record.parsed_spec
    if spec.model.trust_remote_code and not options.trust_remote_code:
        raise UsageError(remote_code_message(spec.model.path))
    if options.no_ema:
        checkpoint.check("weights")  # Only the EMA has been checked.
    dtype = spec.export.dtype if options.dtype == "auto" else options.dtype
    notes = record.export
    if spec.is_custom:  # Its notes name its bases, and its spec does not.
        notes = _located_notes(checkpoint, options)
    else:
        spec = spec.but(model=require_base(base_of_run(record, checkpoint.folder, options), "The export"))
        dtype = "fp32" if spec.lora and options.dtype == "auto" else dtype
        progress.stage(f"Checking {spec.model.path}")
    spec = spec.but(export=ExportSpec.model_validate({"dtype": dtype}))
    exporter = task_class(spec).exporter_of(spec, notes, progress)
    if exporter.base_identity() != record.identity["model"]:
        raise UsageError(
            f"{spec.model.path} is not the model that this checkpoint was trained on. Give that with --base."
        )
    trained = checkpoint.result("weights" if options.no_ema else None)
    return exporter.save(trained, ResultPaths(out, out, RunFolder(out).comfyui), _facts_of(checkpoint), progress)


def _merge(weights: Recoverable, out: Path, options: ExportOptions, progress: Progress) -> Result:
    with tempfile.TemporaryDirectory(prefix="zlaunch-") as scratch:
        adapter = Path(scratch, "adapter")
        unrounded = replace(options, dtype="fp32" if isinstance(weights, Checkpoint) else "auto")
        _write_plain_adapter(weights, adapter, unrounded, progress)
        is_peft_adapter = (adapter / ADAPTER_FILE).exists()
        saved_config = None
        if isinstance(weights, Checkpoint):
            base = _base_to_merge_into(weights, options)
            card = Card(base.denoiser_path, _facts_of(weights), prompting=_prompting(weights.run))
        elif isinstance(weights, FoundTensors):
            base = require_base(base_of(weights, options), "Merging")
            card = _card_of_result(base.denoiser_path, weights.folders[0].resolve())
            saved_config = saved_config_of(weights)
            is_peft_adapter = is_peft_adapter and not denoiser_of(weights.weights.layout)
        if is_peft_adapter:
            merged, side_files = merged_model(adapter, base, options, progress, saved_config)
        else:
            merged = merged_pipeline(adapter, base, options, progress)
            side_files = SideFiles()
        progress.stage(f"Merging into {out}")
        return save_result(merged, (), out, card, side_files)


def _base_to_merge_into(checkpoint: Checkpoint, options: ExportOptions) -> ModelSpec:
    if not checkpoint.run.parsed_spec.is_custom:
        return base_of_run(checkpoint.run, checkpoint.folder, options)
    (origin,) = (model["origin"] for model in _located_notes(checkpoint, options)["models"].values())
    base = ModelSpec(path=origin["path"], revision=origin["revision"], trust_remote_code=options.trust_remote_code)
    if origin["subfolder"] and origin["library"] != "diffusers":  # The adapter's export has fetched it.
        return base.but(path=str(fetch_side_files(base) / origin["subfolder"]), revision=None)
    return base


def _located_notes(checkpoint: Checkpoint, options: ExportOptions) -> dict[str, Any]:
    """A custom task's export notes, with each base where it is now. Among several, --base counts where it fits."""
    notes = deepcopy(checkpoint.run.export)
    bases = bases_of_run(checkpoint.run)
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


def _facts_of(checkpoint: Checkpoint) -> dict[str, Any]:
    outcome = {"steps": checkpoint.step, "loss": checkpoint.manifest.position.metrics.get("loss")}
    return card_facts(checkpoint.run.parsed_spec, outcome)


def _card_of_result(base: str, folder: Path) -> Card:
    """The card for an adapter's merge. It has the facts of the run in whose folder the adapter lies."""
    for run, record in runs_with_result(folder):
        outcome = {key: value for key, value in stored_summary(run).items() if key in _OUTCOME}
        return Card(base, card_facts(record.parsed_spec, outcome), prompting=_prompting(record))
    return Card(base, None)


def _prompting(record: RunRecord) -> Prompting:
    return Prompting.of(record.parsed_spec, record.export.get("chat"), record.export.get("ending", ""))


def _checked_output(out: Path, path: Path, options: ExportOptions) -> Path:
    if out.suffix.lower() in paths.CHECKPOINT_SUFFIXES:
        raise UsageError(f"OUT is a folder, and the files are written into it. Give one such as {out.with_suffix('')}.")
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
