"""Examines what another tool saved: files of weights, DeepSpeed's shards beside them, and checkpoints below them."""

from dataclasses import replace
from pathlib import Path

import torch

from zlaunch.errors import some_of
from zlaunch.rescue.architecture import Architecture, UnknownArchitecture
from zlaunch.rescue.faults import file_fault, tensor_faults
from zlaunch.rescue.finding import Finding, Tensors
from zlaunch.rescue.folders import (
    USUAL_NAMES,
    adapter_settings,
    file_sets,
    homes_of,
    numbered_checkpoints,
    step_of,
    tags,
)
from zlaunch.rescue.keys import Rekeyed
from zlaunch.rescue.recognise import recognise
from zlaunch.weights.saved_adapter import ADAPTER_CONFIG, ADAPTER_FILE
from zlaunch.weights.source import Source, UnreadableWeights
from zlaunch.weights.tensors import PRECISIONS
from zlaunch.weights.zero_shards import ZeroShards, shard_files

_KINDS = {"model": "model", "adapter": "peft adapter", "LoRA": "LoRA for a diffusion pipeline"}


def examine_saved(folder: Path, only: Path | None = None) -> Finding:
    """`only` is the file that the user asked about. If its name is its own, nothing beside it stands in for it."""
    if only and only.name not in USUAL_NAMES:
        return _with_settings_check(_examine_files(folder, [only.name]), folder)
    sets = [[only.name]] if only else list(file_sets(folder))
    finding = _examine_files(folder, sets[0]) if sets else _without_files(folder)
    for other in (_examine_files(folder, names) for names in sets[1:] if not finding.remedy):
        _recover(finding, other)
    _consult_shards(finding, folder)
    for checkpoint in numbered_checkpoints(folder):
        if not finding.remedy:
            older = examine_saved(checkpoint)
            finding.notes += [] if older.remedy else older.within(checkpoint.name)
            _recover(finding, older, f"It has the weights of step {step_of(checkpoint):,}, and nothing learnt later.")
    return _with_settings_check(finding, folder)


def examine_shards(tag: Path) -> Finding:
    what = "a DeepSpeed ZeRO checkpoint"
    try:
        shards = ZeroShards(tag)
    except UnreadableWeights as error:
        faults = [fault for path in shard_files(tag) if path.name in str(error) and (fault := file_fault(path))]
        return Finding(what, [f"{tag.name}: {some_of(faults, 1) if faults else f'{error}.'}"])
    tensors = recognise(shards, tag, homes_of(tag.parent))
    stage = "ZeRO-3" if shards.is_stage_3 else "ZeRO-1 or ZeRO-2"
    finding = Finding(f"a DeepSpeed {stage} checkpoint of a {_described(tensors)}")
    if tensors.settings and tensors.settings.get("peft_type") != "LORA":
        finding.problems.append(
            f"Its adapter is {tensors.settings.get('peft_type')}, and only a LoRA is rebuilt from shards."
        )
    finding.problems += [f"{tag.name} {fault}" for fault in tensor_faults(tensors.weights)]
    if finding.problems:
        return finding
    finding.remedy = tensors
    if shards.shortfall:
        finding.notes.append(f"Only the 16-bit weights in {tag.name} can be read, since {shards.shortfall}.")
    _note_needs(finding, tensors)
    return finding


def _examine_files(folder: Path, names: list[str]) -> Finding:
    kind = "adapter" if names[0].startswith("adapter") else "LoRA" if "lora" in names[0].lower() else "model"
    finding = Finding(f"a {_KINDS[kind]}", [fault for name in names if (fault := file_fault(folder / name))])
    if finding.problems:
        return finding
    label = names[0] if len(names) == 1 else f"{names[0]}, with the other shards,"
    try:
        source = Source(folder, tuple(names), exactly=True)
    except UnreadableWeights as error:
        if "quantised" in str(error):
            return replace(finding, loads=True, notes=[f"Its files are whole. Its values were not read: {error}."])
        return replace(finding, problems=[f"{error}."])
    tensors = recognise(source, folder / names[0], homes_of(folder))
    finding.what = f"a {_described(tensors)}" if source.layout else finding.what
    finding.problems = [f"{label} {fault}" for fault in tensor_faults(tensors.weights)]
    is_what_loads = names[0] in USUAL_NAMES or len(names) > 1
    if tensors.kind == "model" and is_what_loads and not finding.problems and (folder / "config.json").exists():
        _check_against_config(finding, tensors, label)
    if finding.problems:
        return finding
    finding.remedy = tensors
    if wrapped := [(old, key) for key, (_, old) in tensors.weights.origins.items() if key != old]:
        finding.problems.append(
            f"{label} has keys with a wrapper's prefix or the adapter's name, which the stock loader passes over: "
            f"{wrapped[0][0]} should be {wrapped[0][1]}."
        )
    if len(names) > 1 and not any(folder.glob("*.index*.json")):
        finding.problems.append("The index of its shards is missing.")
    finding.loads = not finding.problems
    _note_needs(finding, tensors)
    return finding


def _without_files(folder: Path) -> Finding:
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    if is_adapter or (folder / "config.json").exists():
        wanted = ADAPTER_FILE if is_adapter else "model.safetensors or pytorch_model.bin"
        return Finding(f"a {_KINDS['adapter' if is_adapter else 'model']}", [f"It has no file of weights ({wanted})."])
    return Finding("a folder of checkpoints")


def _consult_shards(finding: Finding, folder: Path) -> None:
    for tag in tags(folder):
        shards = examine_shards(tag)
        if isinstance(finding.remedy, Tensors):  # the file is sound, and may only be rounder than the shards
            if isinstance(shards.remedy, Tensors):
                _sharpen(finding.remedy, shards.remedy)
            finding.problems += shards.problems
            finding.what += f", with DeepSpeed's shards in {tag.name}"
            return
        if shards.remedy:
            finding.what = shards.what
            _recover(finding, shards)
            return
        finding.problems += shards.problems


def _recover(finding: Finding, other: Finding, *notes: str) -> None:
    if other.remedy:
        finding.remedy, finding.needs = other.remedy, other.needs
        finding.notes += [*other.notes, *notes]


def _check_against_config(finding: Finding, tensors: Tensors, label: str) -> None:
    try:
        architecture = Architecture(tensors.homes[0])
    except UnknownArchitecture as error:
        finding.notes.append(f"Its keys were not held against its config. {error}")
        return
    if missing := architecture.missing(tensors.weights.layout):
        finding.problems.append(f"{label} lacks {some_of(missing, 3)}, which config.json calls for.")
    if misshapen := architecture.misshapen(tensors.weights.layout):
        finding.problems.append(f"{label} does not match config.json: {some_of(misshapen, 2)}.")


def _note_needs(finding: Finding, tensors: Tensors) -> None:
    if tensors.lacks_alpha:
        finding.needs["--alpha"] = "LORA_ALPHA"
        finding.notes.append("Its alpha is stored nowhere. Take it from the script or config that trained it.")
    if tensors.kind != "model" or tensors.origin.is_file():
        return
    if not (home := tensors.home_of("config.json")):
        finding.needs["--base"] = "BASE_MODEL"
        finding.notes.append("It has no config.json. Name the model that training began from, which has one.")
        return
    try:
        missing = set(Architecture(home).missing(tensors.weights.layout)) - tensors.aliases.keys()
    except UnknownArchitecture as error:
        finding.notes.append(str(error))
        finding.needs |= {"--trust-remote-code": ""} if "--trust-remote-code" in str(error) else {}
        return
    if missing:
        finding.needs["--base"] = "BASE_MODEL"
        finding.notes.append(
            f"It lacks frozen weights, such as {min(missing)}. Name the model that training began from."
        )


def _with_settings_check(finding: Finding, folder: Path) -> Finding:
    remedy = finding.remedy
    if isinstance(remedy, Tensors) and remedy.kind == "adapter" and finding.loads and not adapter_settings([folder]):
        finding.problems.append(f"Its {ADAPTER_CONFIG} is missing or garbled.")
        finding.loads = False
    if not remedy and not finding.problems and not finding.loads:
        finding.problems.append("None of its checkpoints holds sound weights.")
    return finding


def _sharpen(tensors: Tensors, shards: Tensors) -> None:
    """Takes the fp32 values in place of a file's rounded ones, unless the shards are of another step."""
    rounded, exact = tensors.weights, shards.weights
    both = [key for key in rounded.layout if key in exact.layout]

    def rounds_alike(key: str) -> bool:
        value, master = rounded.read(key).float(), exact.read(key)
        return any(torch.equal(master.to(dtype).float(), value) for dtype in PRECISIONS.values())

    if both and all(map(rounds_alike, both)):
        tensors.weights = Rekeyed(rounded.origins | {key: (exact, key) for key in both})
        tensors.origin = shards.origin


def _described(tensors: Tensors) -> str:
    return f"{_KINDS[tensors.kind]} with {len(tensors.weights.layout):,} tensors"
