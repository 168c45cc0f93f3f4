"""Examines what another tool saved, and chooses among its files, its training states and its checkpoints."""

from pathlib import Path

import torch

from zlaunch.errors import some_of
from zlaunch.rescue import folders
from zlaunch.rescue.finding import KINDS, Finding, Tensors
from zlaunch.rescue.keys import Rekeyed
from zlaunch.rescue.sources import examine_files, examine_state, kind_by_name
from zlaunch.weights.saved_adapter import ADAPTER_CONFIG, ADAPTER_FILE
from zlaunch.weights.tensors import PRECISIONS, is_finite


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
        if isinstance(finding.remedy, Tensors):
            finding.what += f", with DeepSpeed's shards in {tag.name}"
            finding.problems += [problem for problem in shards.problems if problem not in finding.problems]
            if isinstance(shards.remedy, Tensors):
                _improve(finding, finding.remedy, shards.remedy)
            return
        _consult_state(finding, shards)
        if finding.remedy:
            return


def _consult_state(finding: Finding, state: Finding) -> None:
    finding.problems += state.problems
    finding.read |= state.read
    if isinstance(state.remedy, Tensors):
        finding.what = state.what
        finding.recover_from(state)
        _add_what_only_the_file_has(finding, state.remedy)


def _consult_inner(finding: Finding, inner: Finding, name: str) -> None:
    finding.include(inner, name)
    finding.recover_from(inner)


def _improve(finding: Finding, file: Tensors, shards: Tensors) -> None:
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


def _add_what_only_the_file_has(finding: Finding, shards: Tensors) -> None:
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
    if isinstance(other.remedy, Tensors) and kind_by_name(broken) in ("model", other.remedy.kind):
        finding.recover_from(other)
        finding.notes.append(f"{name} is sound. Check by its date that it is not from an earlier run.")
