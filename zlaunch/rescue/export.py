"""From any examined path to a folder that loads."""

import tempfile
from dataclasses import replace
from pathlib import Path

from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.progress import Progress
from zlaunch.rescue import keys
from zlaunch.rescue.adapter import export_adapter
from zlaunch.rescue.base import base_of, required
from zlaunch.rescue.examine import examine
from zlaunch.rescue.finding import Options, Pipeline, Remedy, Tensors, origin_of
from zlaunch.rescue.merge import merge_model, merge_pipeline
from zlaunch.rescue.model import export_model, export_pipeline
from zlaunch.rescue.own import base_of_run, export_checkpoint, facts_of, located_notes
from zlaunch.rescue.unread import about_unread
from zlaunch.spec import paths
from zlaunch.spec.schema import ModelSpec
from zlaunch.tasks.task import Result
from zlaunch.weights.checkpoint import Checkpoint
from zlaunch.weights.download import fetch_settings
from zlaunch.weights.verify import draft_of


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


def sound_weights(path: Path, progress: Progress) -> Remedy:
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


def write_plain_adapter(remedy: Remedy, out: Path, options: Options, progress: Progress) -> None:
    """With no rounding, for merging or for training on."""
    if isinstance(remedy, Checkpoint) and _holds_a_lora(remedy):
        export_checkpoint(remedy, out, replace(options, dtype="auto"), Progress())
    elif isinstance(remedy, Tensors) and remedy.kind != "model":
        export_adapter(remedy, out, replace(options, dtype="auto"), progress, check=False)
    else:
        raise UsageError(f"{origin_of(remedy)} holds a whole model, not a LoRA.")


def _holds_a_lora(checkpoint: Checkpoint) -> bool:
    if not (spec := checkpoint.run.parsed_spec).is_own_code:
        return bool(spec.lora)
    if len(models := checkpoint.run.export["models"]) > 1:
        raise UsageError(
            f"{checkpoint.folder} holds several models. Export it as it is, then give the adapter's folder."
        )
    return any(model.get("lora") for model in models.values())


def _merge(remedy: Remedy, out: Path, options: Options, progress: Progress) -> Result:
    with tempfile.TemporaryDirectory(prefix="zlaunch-") as scratch:
        write_plain_adapter(remedy, adapter := Path(scratch, "adapter"), options, progress)
        if isinstance(remedy, Checkpoint) and remedy.run.parsed_spec.is_own_code:
            (origin,) = (model["origin"] for model in located_notes(remedy, options)["models"].values())
            is_of_a_pipeline = origin["library"] == "diffusers"
            base = ModelSpec(
                path=origin["path"], revision=origin["revision"], trust_remote_code=options.trust_remote_code
            )
            if origin["subfolder"] and not is_of_a_pipeline:  # the adapter's export has fetched it
                base = base.but(path=str(fetch_settings(base) / origin["subfolder"]), revision=None)
        elif isinstance(remedy, Checkpoint):
            base = base_of_run(remedy.run, remedy.folder, options)
            is_of_a_pipeline = remedy.run.parsed_spec.task == "diffusion"
        elif isinstance(remedy, Tensors):
            base = required(base_of(remedy, options), "Merging")
            is_of_a_pipeline = remedy.kind == "LoRA" or bool(keys.denoiser_of(remedy.weights.layout))
        facts = facts_of(remedy) if isinstance(remedy, Checkpoint) else None
        if is_of_a_pipeline:
            return merge_pipeline(adapter, base, out, options, progress, facts)
        home = remedy.home_of("config.json") if isinstance(remedy, Tensors) else None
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
