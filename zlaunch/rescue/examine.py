"""`zlaunch inspect`: says what any path is, what is wrong with it, and where sound weights can be had."""

import itertools
import json
import re
import shlex
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from zlaunch.adapters.lora_files import with_partner
from zlaunch.adapters.saved import ADAPTER_FILE
from zlaunch.errors import UsageError, some_of
from zlaunch.models.pretrained import remote_code_message
from zlaunch.rescue.base import base_of_result, bases_of_run, known_base
from zlaunch.rescue.contents import FoundPipeline, FoundTensors, Inspection, origin_of
from zlaunch.rescue.third_party import (
    SHARD_NAME,
    config_folders_of,
    examine_saved,
    examine_state,
    file_sets,
    holds_a_save,
    numbered_checkpoints,
    older_checkpoint_note,
)
from zlaunch.run.folder import RunFolder, first_free
from zlaunch.spec import paths
from zlaunch.spec.schema import DENOISERS
from zlaunch.tensors.checkpoint import MANIFEST, Checkpoint, Damaged
from zlaunch.tensors.reader import PICKLE_SUFFIXES
from zlaunch.tensors.training_state import DCP_METADATA, dcp_files, shard_files

InspectReport = dict[str, Any]  # what `inspect --json` prints

_DEEPEST_SAVE = 3
_DEEPEST_UNREAD = 4
_MOST_FILES = 20_000  # A broken file may lie in a home folder.
_PLACEHOLDERS = {"--alpha": ["LORA_ALPHA"], "--base": ["BASE_MODEL"]}
_SUFFIXES = (".safetensors", *PICKLE_SUFFIXES)
_ANY_WEIGHT_SUFFIXES = {*_SUFFIXES, ".distcp", ".gguf", ".h5", ".msgpack", ".npz", ".onnx", ".nemo", ".sft"}
_NO_WEIGHTS = re.compile(r"optim|scheduler|rng_state|random_states|training_args|scaler|sampler|exp_avg|\.")
_RANK_FILE = re.compile(r"\.distcp$|_(optim|model)_states\.pt$")


def examine(path: Path) -> Inspection:
    if not paths.exists(str(path)):
        raise UsageError(f"There is no {path}. Give a folder or a file on this machine.")
    try:
        inspection = _examine_folder(path) if path.is_dir() else _examine_file(path)
        if not inspection.sound_weights and not inspection.loads:
            inspection.unread = _unread_weights(path, inspection.read)
        return inspection
    except OSError as error:
        raise UsageError(f"{error.filename or path} can't be read ({error.strerror}).") from error


def _examine_file(path: Path) -> Inspection:
    folder = path.parent
    is_rank_file = path in (*shard_files(folder), *dcp_files(folder), folder / DCP_METADATA)
    if _is_zlaunch_checkpoint(folder) or is_rank_file or SHARD_NAME.search(path.name) or path.suffix == ".json":
        return _examine_folder(folder)
    if not path.is_file() or path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"{path} is no file of weights ({', '.join(_SUFFIXES)}). Give one, or its folder.")
    return _with_other_denoiser(examine_saved(folder, path))


def _examine_folder(folder: Path) -> Inspection:
    # A script under `zlaunch run` may save into the run's folder itself.
    run = RunFolder(folder)
    if run.is_run and (run.is_recorded or not holds_a_save(folder)):
        return _examine_run(run)
    if _is_zlaunch_checkpoint(folder):
        return _examine_checkpoint(folder)
    if (folder / "model_index.json").exists():
        return _examine_pipeline(folder)
    if shard_files(folder) or (dcp_files(folder) and not any(file_sets(folder))):
        tag = folder.resolve() if folder.name in ("", "..") else folder
        nearest = [tag] if (tag / "config.json").exists() else []
        return examine_state(tag, nearest + config_folders_of(tag.parent))
    if holds_a_save(folder):
        return _with_adapters_of_parts(_with_other_denoiser(examine_saved(folder)), folder)
    if parts := sorted(folder.glob(f"text_encoder*/{ADAPTER_FILE}")):
        return _examine_folder(parts[0].parent)
    files = sorted(folder.glob("*.safetensors"))
    if files and set(files) <= set(with_partner(files[0])):
        return _with_other_denoiser(examine_saved(folder, files[0]))
    inner = [path.name for path in sorted(folder.glob("*/")) if _is_zlaunch_checkpoint(path) or holds_a_save(path)]
    others = [path.relative_to(folder) for path in _unread_weights(folder, ())]
    choices = [*inner, *(str(path) for path in others if not any(map(path.is_relative_to, inner)))]
    hint = f"Name one of these in it: {some_of(choices)}." if choices else "Check the path."
    raise UsageError(f"{folder} is no model, pipeline, adapter, run or checkpoint. {hint}")


def _is_zlaunch_checkpoint(folder: Path) -> bool:
    has_slices = any(folder.glob("weights-[0-9]*.safetensors")) or any(folder.glob("exp_avg-[0-9]*.safetensors"))
    return has_slices or (folder.name.startswith("step-") and (folder / MANIFEST).exists())


def _examine_checkpoint(folder: Path) -> Inspection:
    inspection = Inspection("a zlaunch checkpoint", read={file.resolve() for file in folder.glob("*.safetensors")})
    try:
        checkpoint = Checkpoint(folder)
        spec = checkpoint.run.parsed_spec
        method = f"{'a LoRA' if spec.lora else 'a full fine-tune'} of {spec.model.path}"
        trained = some_of(checkpoint.run.export["models"]) if spec.is_custom else method
        inspection.what += f" of {trained}, at step {checkpoint.step:,} of {checkpoint.run.steps:,}"
        checkpoint.check(checkpoint.result_kind)
        inspection.sound_weights = checkpoint
        if spec.model.trust_remote_code:
            inspection.needs["--trust-remote-code"] = remote_code_message("Its base model")
        for kind in set(checkpoint.manifest.kinds) - {checkpoint.result_kind}:
            checkpoint.check(kind)
    except Damaged as error:
        inspection.problems.append(f"{error}, so training can't resume from it.")
        run = RunFolder(folder.resolve().parents[1])
        if len(run.saved_steps()) > 1:
            inspection.notes.append(f"Its run has other checkpoints: inspect {run.path}.")
    return inspection


def saves_in(run: RunFolder) -> list[Path]:
    """A run's results, or whatever a script has saved in its folder."""

    def within(folder: Path, depth: int) -> Iterator[Path]:
        for path in sorted(folder.glob("*/")):
            if (path / "model_index.json").exists() or holds_a_save(path):
                yield path
            elif depth:
                yield from within(path, depth - 1)

    if not run.is_recorded:
        return list(within(run.path, _DEEPEST_SAVE))
    several = sorted(card.parent for card in run.model.glob("*/README.md") if not (run.model / "README.md").exists())
    return several or [path for path in (run.model, run.merged) if path.is_dir()]


def _examine_run(run: RunFolder) -> Inspection:
    steps = run.saved_steps() if run.is_recorded else []
    checkpoints = {step: _examine_checkpoint(run.checkpoint(step)) for step in reversed(steps)}
    results = {str(path.relative_to(run.path)): _examine_folder(path) for path in saves_in(run)}
    newest = next((found for found in checkpoints.values() if found.sound_weights), None)
    inspection = Inspection("a zlaunch run")
    for name, found in (results | {f"checkpoints/step-{step}": found for step, found in checkpoints.items()}).items():
        inspection.include(found, name)
        inspection.notes.append(f"{name} is {found.what}.")
    saved = newest.sound_weights if newest else None
    is_last = isinstance(saved, Checkpoint) and saved.step == saved.run.steps
    # The last checkpoint is in fp32, where the result may be rounded.
    sources = (is_last and newest, results.get("model"), newest)
    best = next((found for found in sources if found and found.sound_weights), None)
    if not results:
        inspection.what += " that has not finished"
        if newest:
            inspection.notes.append("The command that began it continues it.")
        if not checkpoints:
            inspection.problems.append("It has no result and no checkpoint: it ended before its first save.")
        inspection.notes += [f"{path.parent} has a LoRA." for path in sorted(run.samples.glob("*/pytorch_lora*"))[-3:]]
    inspection.loads = bool(results) and all(found.loads for found in results.values())
    return replace(inspection, sound_weights=best.sound_weights, needs=best.needs) if best else inspection


def _examine_pipeline(folder: Path) -> Inspection:
    inspection = Inspection("a diffusers pipeline")
    try:
        index = json.loads((folder / "model_index.json").read_bytes())
        inspection.what += f" ({index['_class_name']})"
        lists = {name: entry for name, entry in index.items() if name.isidentifier() and isinstance(entry, list)}
        names = [name for name, entry in lists.items() if isinstance(entry[0], str)]  # A list of numbers is a setting.
    except (ValueError, KeyError, TypeError, IndexError):
        return replace(inspection, problems=["model_index.json is garbled. Copy in its base model's."])
    inspection.problems += [f"{name} is missing." for name in names if name[0] != "_" and not (folder / name).is_dir()]
    is_whole = not inspection.problems
    pipeline = FoundPipeline(folder, {}, [])
    for name in (name for name in names if (folder / name / "config.json").exists() or any(file_sets(folder / name))):
        part = examine_saved(folder / name)
        inspection.include(part, name)
        tensors = part.sound_weights or _from_a_checkpoint(folder, name, inspection)
        if isinstance(tensors, FoundTensors):
            pipeline.parts[name] = tensors
        elif not part.loads:
            pipeline.lost.append(name)
    inspection.loads = not inspection.problems
    inspection.sound_weights = pipeline if is_whole and set(pipeline.lost).isdisjoint(DENOISERS) else None
    if inspection.sound_weights and pipeline.lost:
        inspection.needs["--base"] = (
            f"The {some_of(pipeline.lost)} can be had from the base pipeline. If it trained, that is lost."
        )
    return inspection


def _from_a_checkpoint(folder: Path, part: str, inspection: Inspection) -> FoundTensors | None:
    """A part's weights from the newest sound checkpoint. The diffusers scripts give DeepSpeed the denoiser alone."""
    for checkpoint in numbered_checkpoints(folder) if part in DENOISERS else ():
        older = examine_saved(checkpoint)
        if isinstance(older.sound_weights, FoundTensors) and older.sound_weights.kind == "model":
            inspection.notes.append(older_checkpoint_note(checkpoint, part))
            return replace(older.sound_weights, folders=[folder / part])
        inspection.include(older, checkpoint.name)
    return None


def _with_other_denoiser(inspection: Inspection) -> Inspection:
    """Examines too the second file of a LoRA of Wan 2.2."""
    tensors = inspection.listed
    for file in with_partner(tensors.origin) if tensors and tensors.kind == "LoRA" else ():
        if tensors and not file.samefile(tensors.origin):
            other = examine_saved(file.parent, file)
            inspection.include(other, file.parent.name if file.name == tensors.origin.name else file.name)
            inspection.notes.append(f"{file} is for the other denoiser, and goes with it.")
            if other.problems or not isinstance(other.sound_weights, FoundTensors):
                return replace(inspection, sound_weights=None, loads=False)
            tensors.partner = other.sound_weights
    return inspection


def _with_adapters_of_parts(inspection: Inspection, folder: Path) -> Inspection:
    """Examines too the subfolders in which zlaunch keeps text encoder LoRAs that `load_lora_weights` can't load."""
    for file in sorted(folder.glob(f"text_encoder*/{ADAPTER_FILE}")):
        part = examine_saved(file.parent)
        inspection.include(part, file.parent.name)
        if part.problems:
            inspection = replace(inspection, sound_weights=None, loads=False)
    return inspection


def _unread_weights(path: Path, read: Container[Path]) -> list[Path]:
    """The files in a folder, or beside a file, that may hold weights and are not among the resolved paths `read`.

    While there are any, nothing is called lost. A folder stands for its ranks' files.
    """
    files = _files(path, _DEEPEST_UNREAD) if path.is_dir() else _files(path.parent, 1)
    weights = (file for file in itertools.islice(files, _MOST_FILES) if file.suffix.lower() in _ANY_WEIGHT_SUFFIXES)
    unread = (file for file in weights if file.resolve() not in read and file.stat().st_size)
    return list(dict.fromkeys(file.parent if _RANK_FILE.search(file.name) else file for file in unread))


def about_unread(paths: Sequence[Path | str]) -> str:
    return (
        f"These may hold some, and were not read: {some_of(map(str, paths), 8)}. Delete nothing. "
        "Inspect each by its own path, or convert it with the tool that wrote it."
    )


def _files(folder: Path, depth: int) -> Iterator[Path]:
    entries = sorted(path for path in folder.glob("*") if not _NO_WEIGHTS.match(path.name))
    yield from (path for path in entries if path.is_file())
    for inner in (path for path in entries if depth and path.is_dir()):
        yield from _files(inner, depth - 1)


def report_on(path: Path) -> InspectReport:
    """Examines `path`, and gives the outcome as JSON values."""
    inspection = examine(path)
    if (run := RunFolder(path)).is_recorded:  # Nothing is exported from the files for ComfyUI, so only this reads them.
        for file in filter(Path.is_file, [*run.results, *run.kept_loras()]):
            inspection.problems += [
                f"{file.relative_to(path)}: {one}" for one in examine_saved(file.parent, file).problems
            ]
    _look_for_bases(path, inspection)
    needs_base = inspection.problems and "--base" in inspection.needs
    wants_export = inspection.sound_weights and (not inspection.loads or needs_base)
    return {
        "path": str(path),
        "what": inspection.what,
        "problems": inspection.problems,
        "notes": [*inspection.notes, *inspection.needs.values()],
        "loads": inspection.loads,
        "recoverable": None if inspection.unread else bool(inspection.sound_weights or inspection.loads),
        "unread": list(map(str, inspection.unread)),
        "weights_from": str(origin_of(inspection.sound_weights)) if inspection.sound_weights else None,
        "command": rescue_command(path, inspection) if wants_export else None,
    }


def _look_for_bases(path: Path, inspection: Inspection) -> None:
    """Looks for the local base models that zlaunch's saves need, and notes any that has moved or is gone."""
    weights = inspection.sound_weights
    run = RunFolder(path)
    if inspection.loads and run.is_recorded:
        bases = [base_of_result(result) for result in saves_in(run)]
    elif isinstance(weights, Checkpoint):
        bases = list(bases_of_run(weights.run).values())
    else:
        bases = [known_base(weights)] if isinstance(weights, FoundTensors) else []
    for base in filter(None, bases):
        try:
            place = base.find(origin_of(weights) if weights else path)
            if place != base.folder:
                inspection.notes.append(f"Its base model is now at {place.absolute()}.")
        except UsageError as error:
            inspection.problems.append(str(error))
            if isinstance(weights, Checkpoint) and not inspection.loads:
                inspection.needs["--base"] = "Name the model that training began from."


def format_report(report: InspectReport) -> str:
    lines = [f"{report['path']} is {report['what']}.", ""]
    lines += [f"Problem: {problem}" for problem in report["problems"]] or ["Nothing is wrong with it."]
    lines += [f"Note: {note}" for note in report["notes"]]
    if report["command"]:
        verdict = "It can be recovered" if report["problems"] else "A loadable copy can be made"
        lines += ["", f"{verdict}, from {report['weights_from']}:", "", f"    {report['command']}"]
    elif any("`git lfs pull`" in problem for problem in report["problems"]):
        lines += ["", "Run this in its repository:", "", "    git lfs pull"]
    elif report["unread"]:
        lines += ["", f"No sound weights were found. {about_unread(report['unread'])}"]
    elif not report["recoverable"]:
        lines += ["", "It can't be recovered from what is here. Look for another copy, or an earlier checkpoint."]
    elif report["problems"]:
        lines += ["", "Its weights load all the same."]
    return "\n".join(lines)


def rescue_command(path: Path, inspection: Inspection) -> str:
    """The `zlaunch export` command that makes a loadable copy of `path`, in a free folder beside it."""
    folder = path if path.is_dir() else path.parent
    folder = folder.resolve() if folder.name in ("", "..") else folder
    # Not `checkpoint-8-export`, which a Trainer would count among its checkpoints, and delete.
    name = f"rescued-{folder.name.removeprefix('checkpoint-')}"
    out = first_free(lambda number: folder.with_name(f"{name}-{number}" if number > 1 else name))
    places = [f"./{place}" if str(place).startswith("-") else str(place) for place in (path, out)]
    options = [word for option in inspection.needs for word in (option, *_PLACEHOLDERS.get(option, ()))]
    return shlex.join(["zlaunch", "export", *places, *options])
