"""Says what a path is, what is wrong with it, and where sound weights can be had."""

import itertools
import json
import re
import shlex
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from zlaunch.adapters.saved import ADAPTER_CONFIG, ADAPTER_FILE
from zlaunch.errors import UsageError, some_of
from zlaunch.rescue import finding as folders
from zlaunch.rescue.base import base_of_result, bases_of_run, known_base
from zlaunch.rescue.finding import (
    KINDS,
    SHARD_NAME,
    Finding,
    FoundTensors,
    Pipeline,
    Rekeyed,
    file_sets,
    holds_a_save,
    homes_of,
    numbered_checkpoints,
    origin_of,
    step_of,
)
from zlaunch.rescue.sources import examine_files, examine_state, kind_by_name
from zlaunch.run.folder import RunFolder, first_free
from zlaunch.spec import paths
from zlaunch.tensors.checkpoint import MANIFEST, Checkpoint, Damaged
from zlaunch.tensors.foreign import DCP_METADATA, dcp_files, shard_files
from zlaunch.tensors.stream import PICKLE_SUFFIXES, PRECISIONS, is_finite

# MERGED rescue.saved: Examines what another tool saved, and chooses among its files, its training states and its
# checkpoints.


def examine_saved(folder: Path, only: Path | None = None) -> Finding:
    """`only` is the file that the user asked about. If its name is its own, no other file stands in for it."""
    if only and only.name == folders.FSDP_FILE:
        return examine_state(only, folders.homes_of(folder))
    if only and only.name not in folders.USUAL_NAMES:
        finding = examine_files([only.name], folders.homes_of(folder))
        if not finding.remedy and folders.holds_a_save(state := folder / f"{only.stem}-state"):  # as kohya names it
            _consult_inner(finding, examine_saved(state), state.name)
        return finding
    homes, outer = folders.homes_of(folder), folders.checkpoint_around(folder)
    sets = [[only.name]] if only else list(folders.file_sets(homes[0]))
    finding = examine_files(sets[0], homes) if sets else _without_files(homes[0])
    _consult_shards(finding, outer, homes)
    for state in folders.fsdp_states(outer):
        if not finding.remedy and not finding.loads:
            _consult_state(finding, examine_state(state, homes))
    for names in sets[1:]:
        if not finding.remedy:
            _consult_neighbour(finding, sets[0][0], examine_files(names, homes), names[0])
    for checkpoint in folders.numbered_checkpoints(folder):
        if not finding.remedy:
            _consult_inner(finding, older := examine_saved(checkpoint), checkpoint.name)
            step = (
                f"{checkpoint.name} has the weights of step {folders.step_of(checkpoint):,}, and nothing learnt later."
            )
            finding.notes += [step] * bool(older.remedy)
    if not finding.remedy and not finding.problems and not finding.loads:
        finding.problems.append("It holds no weights.")
    return finding


def _without_files(folder: Path) -> Finding:
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    if is_adapter or (folder / "config.json").exists():
        wanted = ADAPTER_FILE if is_adapter else "model.safetensors or pytorch_model.bin"
        return Finding(f"a {KINDS['adapter' if is_adapter else 'model']}", [f"It has no file of weights ({wanted})."])
    return Finding("a folder of checkpoints")


def _consult_shards(finding: Finding, folder: Path, homes: list[Path]) -> None:
    tags, latest = folders.tags(folder), folders.latest(folder)
    if tags and latest and latest != tags[0].name and not finding.remedy:
        finding.problems.append(f"`latest` names {latest[:100]}, which is missing.")
    for tag in tags:
        shards = examine_state(tag, homes)
        if isinstance(finding.remedy, FoundTensors):
            finding.what += f", with DeepSpeed's shards in {tag.name}"
            finding.problems += [problem for problem in shards.problems if problem not in finding.problems]
            if isinstance(shards.remedy, FoundTensors):
                _improve(finding, finding.remedy, shards.remedy)
            return
        _consult_state(finding, shards)
        if finding.remedy:
            return


def _consult_state(finding: Finding, state: Finding) -> None:
    finding.problems += state.problems
    finding.read |= state.read
    if isinstance(state.remedy, FoundTensors):
        finding.what = state.what
        finding.recover_from(state)
        _add_what_only_the_file_has(finding, state.remedy)


def _consult_inner(finding: Finding, inner: Finding, name: str) -> None:
    finding.include(inner, name)
    finding.recover_from(inner)


def _improve(finding: Finding, file: FoundTensors, shards: FoundTensors) -> None:
    """A sound file may be rounder than the shards of its step, or lack some of what trained."""
    rounded, exact = file.weights, shards.weights
    both = [key for key in rounded.layout if key in exact.layout]

    def rounds_alike(key: str) -> bool:
        value, master = rounded.read(key).float(), exact.read(key)
        return any(torch.equal(master.to(dtype).float(), value) for dtype in PRECISIONS.values())

    if not both or not all(map(rounds_alike, both)):
        finding.notes.append(f"{shards.origin.name} has other weights than the file. Name that folder to export those.")
        return
    if lacking := [key for key in exact.layout if key not in rounded.layout and file.kind != "model"]:
        finding.problems.append(f"{file.origin.name} lacks {some_of(lacking, 2)}, which trained.")
        finding.loads = False
    file.weights = Rekeyed(rounded.origins | {key: (exact, key) for key in (*both, *lacking)})
    file.origin, file.extras = shards.origin, shards.extras or file.extras


def _add_what_only_the_file_has(finding: Finding, shards: FoundTensors) -> None:
    """Such as the LoRA of a text encoder that DeepSpeed was not given, or an embedding that peft saves too."""
    if not finding.listed or finding.listed.kind != shards.kind or shards.kind == "model":
        return
    file, frozen, origins, lost = finding.listed.weights, shards.embeddings or Rekeyed({}), shards.weights.origins, []
    for key in (key for key in file.layout if key not in origins):
        if file.layout[key].shape != (0,) and is_finite(file.read(key)):
            origins[key] = file, key
        elif key in frozen.layout:
            origins[key] = frozen, key
        else:
            lost.append(key)
    shards.weights = Rekeyed(origins)
    finding.notes += [f"The shards lack {some_of(lost, 2)}, so the export will too."] * bool(lost)


def _consult_neighbour(finding: Finding, broken: str, other: Finding, name: str) -> None:
    """A base model beside a broken adapter is no rescue."""
    finding.read |= other.read
    if isinstance(other.remedy, FoundTensors) and kind_by_name(broken) in ("model", other.remedy.kind):
        finding.recover_from(other)
        finding.notes.append(f"{name} is sound. Check by its date that it is not from an earlier run.")


# MERGED rescue.unread: The files that may hold weights, and that an examination did not read. While there are any,
# nothing is lost.

DEEPEST = 4
MOST_FILES = 20_000  # a broken file may lie in a home folder
_ANY_WEIGHT_SUFFIXES = {
    ".safetensors",
    *PICKLE_SUFFIXES,
    ".distcp",
    ".gguf",
    ".h5",
    ".msgpack",
    ".npz",
    ".onnx",
    ".nemo",
    ".sft",
}
_NO_WEIGHTS = re.compile(r"optim|scheduler|rng_state|random_states|training_args|scaler|sampler|exp_avg|\.")
_ONE_RANKS = re.compile(r"\.distcp$|_(optim|model)_states\.pt$")


def unread_weights(path: Path, read: Container[Path]) -> list[Path]:
    """Within a folder, or beside a file. A folder stands for its ranks' files. `read` has resolved paths."""
    files = _files(path, DEEPEST) if path.is_dir() else _files(path.parent, 1)
    weights = (file for file in itertools.islice(files, MOST_FILES) if file.suffix.lower() in _ANY_WEIGHT_SUFFIXES)
    unread = (file for file in weights if file.resolve() not in read and file.stat().st_size)
    return list(dict.fromkeys(file.parent if _ONE_RANKS.search(file.name) else file for file in unread))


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
        trained = some_of(checkpoint.run.export["models"]) if spec.is_custom else method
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
        if isinstance(tensors := part.remedy or _from_a_checkpoint(folder, name, finding), FoundTensors):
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


def _from_a_checkpoint(folder: Path, part: str, finding: Finding) -> FoundTensors | None:
    """The diffusers scripts give DeepSpeed the denoiser alone."""
    for checkpoint in numbered_checkpoints(folder) if part in _DENOISERS else ():
        older = examine_saved(checkpoint)
        if isinstance(older.remedy, FoundTensors) and older.remedy.kind == "model":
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


# MERGED rescue.report: A finding as `inspect` gives it: as JSON values, and in plain words.

InspectReport = dict[str, Any]

_VALUES = {"--alpha": ["LORA_ALPHA"], "--base": ["BASE_MODEL"]}


def report_on(path: Path) -> InspectReport:
    finding = examine(path)
    _look_for_bases(path, finding)
    wants_export = finding.remedy and (not finding.loads or (finding.problems and "--base" in finding.needs))
    return {
        "path": str(path),
        "what": finding.what,
        "problems": finding.problems,
        "notes": [*finding.notes, *finding.needs.values()],
        "loads": finding.loads,
        "recoverable": None if finding.unread else bool(finding.remedy or finding.loads),
        "unread": list(map(str, finding.unread)),
        "weights_from": str(origin_of(finding.remedy)) if finding.remedy else None,
        "command": export_command(path, finding) if wants_export else None,
    }


def _look_for_bases(path: Path, finding: Finding) -> None:
    """The local base models that what zlaunch saved here can't do without."""
    remedy, run = finding.remedy, RunFolder(path)
    if finding.loads and run.is_recorded:
        bases = [base_of_result(result) for result in saves_in(run)]
    elif isinstance(remedy, Checkpoint):
        bases = list(bases_of_run(remedy.run).values())
    else:
        bases = [known_base(remedy)] if isinstance(remedy, FoundTensors) else []
    for base in filter(None, bases):
        try:
            if (place := base.find(origin_of(remedy) if remedy else path)) != base.folder:
                finding.notes.append(f"Its base model is now at {place.absolute()}.")
        except UsageError as error:
            finding.problems.append(str(error))
            if isinstance(remedy, Checkpoint) and not finding.loads:
                finding.needs["--base"] = "Name the model that training began from."


def as_text(report: InspectReport) -> str:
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


def export_command(path: Path, finding: Finding) -> str:
    folder = path if path.is_dir() else path.parent
    folder = folder.resolve() if folder.name in ("", "..") else folder
    # Not `checkpoint-8-export`, which a Trainer would count among its checkpoints, and delete.
    out = first_free(
        lambda number: folder.with_name(
            f"rescued-{folder.name.removeprefix('checkpoint-')}" + f"-{number}" * (number > 1)
        )
    )
    places = [f"./{place}" if str(place).startswith("-") else str(place) for place in (path, out)]
    options = [word for option in finding.needs for word in (option, *_VALUES.get(option, ()))]
    return shlex.join(["zlaunch", "export", *places, *options])
