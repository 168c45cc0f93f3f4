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
from zlaunch.rescue.own import base_of_checkpoint, export_checkpoint
from zlaunch.spec import paths
from zlaunch.tasks.task import Result
from zlaunch.weights.checkpoint import Checkpoint
from zlaunch.weights.verify import draft_of


def export(path: Path, out: Path, options: Options, progress: Progress) -> list[Result]:
    out = _checked_output(out, path, options)
    remedy = sound_weights(path, progress)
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
        raise ZlaunchError(f"{path} has no sound weights to export, so nothing was written.{causes}")
    if (origin := origin_of(finding.remedy)) != path:
        progress.note(f"The weights come from {origin}.")
    for note in finding.notes:
        progress.note(note)
    return finding.remedy


def write_plain_adapter(remedy: Remedy, out: Path, options: Options, progress: Progress) -> None:
    """With no rounding, for merging or for training on."""
    if isinstance(remedy, Checkpoint) and remedy.run.parsed_spec.is_own_code:
        raise UsageError(
            f"{remedy.folder} may hold several models. Export it as it is, then give the adapter's folder."
        )
    if isinstance(remedy, Checkpoint) and remedy.run.parsed_spec.lora:
        export_checkpoint(remedy, out, replace(options, dtype="auto"), Progress())
    elif isinstance(remedy, Tensors) and remedy.kind != "model":
        export_adapter(remedy, out, replace(options, dtype="auto"), progress, check=False)
    else:
        raise UsageError(f"{origin_of(remedy)} holds a whole model, not a LoRA.")


def _merge(remedy: Remedy, out: Path, options: Options, progress: Progress) -> Result:
    with tempfile.TemporaryDirectory(prefix="zlaunch-") as scratch:
        write_plain_adapter(remedy, adapter := Path(scratch, "adapter"), options, progress)
        if isinstance(remedy, Checkpoint):
            base, is_of_a_pipeline = base_of_checkpoint(remedy, options), remedy.run.parsed_spec.task == "diffusion"
        elif isinstance(remedy, Tensors):
            base = required(base_of(remedy, options), "Merging")
            is_of_a_pipeline = remedy.kind == "LoRA" or bool(keys.denoiser_of(remedy.weights.layout))
        return (merge_pipeline if is_of_a_pipeline else merge_model)(adapter, base, out, options, progress)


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
