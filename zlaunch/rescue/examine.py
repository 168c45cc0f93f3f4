"""Says what a path is, what is wrong with it, and where sound weights can be had."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from zlaunch.errors import UsageError, some_of
from zlaunch.rescue.finding import Finding, Pipeline, Tensors
from zlaunch.rescue.folders import SHARD_NAME, file_sets, holds_a_save, homes_of, numbered_checkpoints, step_of
from zlaunch.rescue.saved import examine_saved
from zlaunch.rescue.sources import examine_state
from zlaunch.rescue.unread import unread_weights
from zlaunch.run_folder import RunFolder
from zlaunch.spec import paths
from zlaunch.weights.checkpoint import MANIFEST, Checkpoint, Damaged
from zlaunch.weights.saved_adapter import ADAPTER_FILE
from zlaunch.weights.source import PICKLE_SUFFIXES
from zlaunch.weights.training_state import DCP_METADATA, dcp_files
from zlaunch.weights.zero_shards import shard_files

DEEPEST_SAVE = 3
_DENOISERS = {"unet", "transformer"}
_SUFFIXES = (".safetensors", *PICKLE_SUFFIXES)


def examine(path: Path) -> Finding:
    if not paths.exists(str(path)):
        raise UsageError(f"There is no {path}. Give a folder or a file on this machine.")
    try:
        finding = _examine_folder(path) if path.is_dir() else _examine_file(path)
        if not finding.remedy and not finding.loads:
            finding.unread = unread_weights(path, finding.read)
        return finding
    except OSError as error:
        raise UsageError(f"{error.filename or path} can't be read ({error.strerror}).") from error


def _examine_file(path: Path) -> Finding:
    folder = path.parent
    is_one_ranks = path in (*shard_files(folder), *dcp_files(folder), folder / DCP_METADATA)
    if _is_ours(folder) or is_one_ranks or SHARD_NAME.search(path.name) or path.suffix == ".json":
        return _examine_folder(folder)
    if not path.is_file() or path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"{path} is no file of weights ({', '.join(_SUFFIXES)}). Give one, or its folder.")
    return examine_saved(folder, path)


def _examine_folder(folder: Path) -> Finding:
    # A script under `zlaunch run` may save into the run's folder itself.
    if (run := RunFolder(folder)).is_run and (run.is_recorded or not holds_a_save(folder)):
        return _examine_run(run)
    if _is_ours(folder):
        return _examine_ours(folder)
    if (folder / "model_index.json").exists():
        return _examine_pipeline(folder)
    if shard_files(folder) or (dcp_files(folder) and not any(file_sets(folder))):
        tag = folder.resolve() if folder.name in ("", "..") else folder
        own_home = [tag] if (tag / "config.json").exists() else []
        return examine_state(tag, own_home + homes_of(tag.parent))
    if holds_a_save(folder):
        return _with_adapters_of_parts(examine_saved(folder), folder)
    if parts := sorted(folder.glob(f"text_encoder*/{ADAPTER_FILE}")):
        return _examine_folder(parts[0].parent)
    files = sorted(path for path in folder.glob("*.safetensors"))
    if len(files) == 1:
        return examine_saved(folder, files[0])
    inner = [path.name for path in sorted(folder.glob("*/")) if _is_ours(path) or holds_a_save(path)]
    others = [path.relative_to(folder) for path in unread_weights(folder, ())]
    choices = [*inner, *(str(path) for path in others if not any(map(path.is_relative_to, inner)))]
    hint = f"Name one of these in it: {some_of(choices)}." if choices else "Check the path."
    raise UsageError(f"{folder} is no model, pipeline, adapter, run or checkpoint. {hint}")


def _is_ours(folder: Path) -> bool:
    has_slices = any(folder.glob("weights-[0-9]*.safetensors")) or any(folder.glob("exp_avg-[0-9]*.safetensors"))
    return has_slices or (folder.name.startswith("step-") and (folder / MANIFEST).exists())


def _examine_ours(folder: Path) -> Finding:
    finding = Finding("a zlaunch checkpoint", read={file.resolve() for file in folder.glob("*.safetensors")})
    try:
        checkpoint = Checkpoint(folder)
        spec = checkpoint.run.parsed_spec
        method = f"{'a LoRA' if spec.lora else 'a full fine-tune'} of {spec.model.path}"
        trained = some_of(checkpoint.run.export["models"]) if spec.is_own_code else method
        finding.what += f" of {trained}, at step {checkpoint.step:,} of {checkpoint.run.steps:,}"
        checkpoint.check(checkpoint.result_kind)
        finding.remedy = checkpoint
        if spec.model.trust_remote_code:
            finding.needs["--trust-remote-code"] = "Its base model comes with Python code of its own. Read that first."
        for kind in set(checkpoint.manifest.kinds) - {checkpoint.result_kind}:
            checkpoint.check(kind)
    except Damaged as error:
        finding.problems.append(f"{error}, so training can't go on from it.")
        if (run := RunFolder(folder.resolve().parents[1])).saved_steps()[1:]:
            finding.notes.append(f"Its run has other checkpoints: inspect {run.path}.")
    return finding


def saves_in(run: RunFolder) -> list[Path]:
    """Its results, and whatever a script has saved there."""

    def within(folder: Path, depth: int) -> Iterator[Path]:
        for path in sorted(folder.glob("*/")):
            if (path / "model_index.json").exists() or holds_a_save(path):
                yield path
            elif depth:
                yield from within(path, depth - 1)

    if not run.is_recorded:
        return list(within(run.path, DEEPEST_SAVE))
    several = sorted(card.parent for card in run.model.glob("*/README.md") if not (run.model / "README.md").exists())
    return several or [path for path in (run.model, run.merged) if path.is_dir()]


def _examine_run(run: RunFolder) -> Finding:
    checkpoints = {step: _examine_ours(run.checkpoint(step)) for step in reversed(run.saved_steps()) if run.is_recorded}
    results = {str(path.relative_to(run.path)): _examine_folder(path) for path in saves_in(run)}
    newest = next((found for found in checkpoints.values() if found.remedy), None)
    finding = Finding("a zlaunch run")
    for name, found in (results | {f"checkpoints/step-{step}": found for step, found in checkpoints.items()}).items():
        finding.include(found, name)
        finding.notes.append(f"{name} is {found.what}.")
    saved = newest.remedy if newest else None
    is_last = isinstance(saved, Checkpoint) and saved.step == saved.run.steps
    # The last checkpoint is in fp32, where the result may be rounded.
    best = next((found for found in (is_last and newest, results.get("model"), newest) if found and found.remedy), None)
    if not results:
        finding.what += " that has not finished"
        finding.notes += ["The command that began it continues it."] * bool(newest)
        finding.problems += ["It has no result and no checkpoint: it ended before its first save."] * (not checkpoints)
        finding.notes += [f"{path.parent} has a LoRA." for path in sorted(run.samples.glob("*/pytorch_lora*"))[-3:]]
    finding.loads = bool(results) and all(found.loads for found in results.values())
    return replace(finding, remedy=best.remedy, needs=best.needs) if best else finding


def _examine_pipeline(folder: Path) -> Finding:
    finding = Finding("a diffusers pipeline")
    try:
        index = json.loads((folder / "model_index.json").read_bytes())
        finding.what += f" ({index['_class_name']})"
        names = [name for name, entry in index.items() if name.isidentifier() and isinstance(entry, list) and entry[0]]
    except (ValueError, KeyError, TypeError, IndexError):
        return replace(finding, problems=["model_index.json is garbled. Copy in its base model's."])
    finding.problems += [f"{name} is missing." for name in names if name[0] != "_" and not (folder / name).is_dir()]
    is_whole, pipeline = not finding.problems, Pipeline(folder, {}, [])
    for name in (name for name in names if (folder / name / "config.json").exists() or any(file_sets(folder / name))):
        part = examine_saved(folder / name)
        finding.include(part, name)
        if isinstance(tensors := part.remedy or _from_a_checkpoint(folder, name, finding), Tensors):
            pipeline.parts[name] = tensors
        elif not part.loads:
            pipeline.lost.append(name)
    finding.loads = not finding.problems
    finding.remedy = pipeline if is_whole and not _DENOISERS & set(pipeline.lost) else None
    if finding.remedy and pipeline.lost:
        finding.needs["--base"] = (
            f"The {some_of(pipeline.lost)} can be had from the base pipeline. If it trained, that is lost."
        )
    return finding


def _from_a_checkpoint(folder: Path, part: str, finding: Finding) -> Tensors | None:
    """The diffusers scripts give DeepSpeed the denoiser alone."""
    for checkpoint in numbered_checkpoints(folder) if part in _DENOISERS else ():
        older = examine_saved(checkpoint)
        if isinstance(older.remedy, Tensors) and older.remedy.kind == "model":
            finding.notes.append(
                f"{checkpoint.name} has the {part} of step {step_of(checkpoint):,}, and nothing learnt later."
            )
            return replace(older.remedy, homes=[folder / part])
        finding.include(older, checkpoint.name)
    return None


def _with_adapters_of_parts(finding: Finding, folder: Path) -> Finding:
    """zlaunch keeps the LoRA of a text encoder that `load_lora_weights` does not reach in a folder of its own."""
    for file in sorted(folder.glob(f"text_encoder*/{ADAPTER_FILE}")):
        finding.include(part := examine_saved(file.parent), file.parent.name)
        if part.problems:
            finding = replace(finding, remedy=None, loads=False)
    return finding
