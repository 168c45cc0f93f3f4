"""Examines one source of weights: a file with its shards, or a training state, such as DeepSpeed's."""

import zipfile
from dataclasses import replace
from pathlib import Path

from zlaunch.errors import some_of
from zlaunch.rescue.architecture import Architecture, RemoteCode, UnknownArchitecture
from zlaunch.rescue.faults import file_fault, tensor_faults
from zlaunch.rescue.finding import KINDS, Finding, Tensors
from zlaunch.rescue.folders import FSDP_FILE, USUAL_NAMES, adapter_settings
from zlaunch.rescue.recognize import recognize
from zlaunch.rescue.wrappers import unwrap_model
from zlaunch.weights.pickles import UnknownFormat
from zlaunch.weights.saved_adapter import ADAPTER_CONFIG, LORA_KEY
from zlaunch.weights.source import PICKLE_SUFFIXES, Source, UnreadableWeights
from zlaunch.weights.training_state import DcpShards, PickledState, dcp_files
from zlaunch.weights.zero_shards import ZeroShards, shard_files


def kind_by_name(name: str) -> str:
    return "adapter" if name.startswith("adapter") else "LoRA" if "lora" in name.lower() else "model"


def examine_files(names: list[str], homes: list[Path]) -> Finding:
    folder, label = homes[0], names[0] if len(names) == 1 else f"{names[0]}, with the other shards,"
    finding = Finding(f"a {KINDS[kind_by_name(names[0])]}", [f for name in names if (f := file_fault(folder / name))])
    finding.read = {(folder / name).resolve() for name in names}
    if finding.problems:
        return finding
    try:
        source = Source(folder, tuple(names), exactly=True)
    except UnreadableWeights as error:
        if "quantized" in str(error):
            return replace(finding, loads=True, notes=[f"Its files are whole. Its values were not read: {error}."])
        if (path := folder / names[0]).suffix not in PICKLE_SUFFIXES:
            return replace(finding, problems=[f"{error}."])
        if len(names) == 1 and zipfile.is_zipfile(path) and (nested := examine_state(path, homes)).read:
            nested.problems.append(f"{label} holds more than a state dict, so no stock loader takes it.")
            return nested
        return replace(finding, problems=[f"{error}."], read=set())
    finding.listed = tensors = recognize(source, folder / names[0], homes)
    finding.what = f"a {tensors.described}" if source.layout else finding.what
    finding.problems = [f"{label} {fault}" for fault in tensor_faults(tensors.weights)]
    is_what_loads = names[0] in USUAL_NAMES or len(names) > 1
    architecture = None
    if tensors.kind == "model" and not finding.problems and (folder / "config.json").exists():
        architecture = _architecture_of(finding, tensors, folder)
    if architecture and is_what_loads:
        _check_against_config(finding, tensors, architecture, label)
    if finding.problems:
        return finding
    if wrapped := [(old, key) for key, (_, old) in tensors.weights.origins.items() if key != old]:
        finding.problems.append(
            f"{label} has keys with a wrapper's prefix or the adapter's name, which the stock loader passes over: "
            f"{wrapped[0][0]} should be {wrapped[0][1]}."
        )
    if len(names) > 1 and not any(folder.glob("*.index*.json")):
        finding.problems.append("The index of its shards is missing.")
    if tensors.kind == "adapter" and not adapter_settings([folder]):
        finding.problems.append(f"Its {ADAPTER_CONFIG} is missing or garbled.")
        if not tensors.settings and not any(map(LORA_KEY.search, tensors.weights.layout)):
            return replace(finding, notes=["Only a LoRA's config can be rebuilt from its weights. Put it back."])
    _accept(finding, tensors)
    finding.loads = not finding.problems
    if architecture and is_what_loads:
        _check_for_mtp_head(finding, tensors, architecture)
    return finding


def examine_state(path: Path, homes: list[Path]) -> Finding:
    """`path` is a folder of DeepSpeed's or FSDP's shards, or one file of a whole training state."""
    files = (shard_files(path) or dcp_files(path)) if path.is_dir() else [path]
    is_zero, is_fsdp = bool(shard_files(path)), path.is_dir() or path.name == FSDP_FILE
    what = "a DeepSpeed ZeRO checkpoint" if is_zero else "an FSDP checkpoint" if is_fsdp else "a training checkpoint"
    finding = Finding(what, read={file.resolve() for file in files})
    try:
        state = ZeroShards(path) if is_zero else DcpShards(path) if path.is_dir() else PickledState(path)
        tensors = recognize(state, path, homes)
        finding.problems = [f"{path.name} {fault}" for fault in tensor_faults(tensors.weights)]
    except UnreadableWeights as error:
        pickles = [file for file in files if file.suffix in PICKLE_SUFFIXES and file.name in str(error)]
        finding.problems = [f"{path.name}: {next(filter(None, map(file_fault, pickles)), f'{error}.')}"]
        return replace(finding, read=set()) if isinstance(error, UnknownFormat) else finding
    if isinstance(state, ZeroShards):
        what = f"a DeepSpeed {'ZeRO-3' if state.is_stage_3 else 'ZeRO-1 or ZeRO-2'} checkpoint"
    finding.what = f"{what} of a {tensors.described}"
    if (method := (tensors.settings or {}).get("peft_type", "LORA")) != "LORA":
        finding.problems.append(f"Its adapter is {method}, and only a LoRA is rebuilt from shards.")
        finding.read = set()
    if finding.problems:
        return finding
    _accept(finding, tensors)
    if isinstance(state, ZeroShards) and state.shortfall:
        finding.notes.append(f"Only the 16-bit weights in {path.name} can be read, since {state.shortfall}.")
    if not isinstance(state, ZeroShards) and state.left_out:
        finding.notes.append(f"{path.name} also holds {some_of(state.left_out)}, which an export leaves out.")
    if tensors.kind == "model":
        _note_what_the_base_must_give(finding, tensors)
    return finding


def _accept(finding: Finding, tensors: Tensors) -> None:
    finding.remedy = tensors
    if ranks := _ranks_against_settings(tensors):
        finding.problems.append(f"Its {ADAPTER_CONFIG} is another run's: it knows no rank of {min(ranks)}.")
        tensors.settings, tensors.lacks_alpha = None, True
    if tensors.lacks_alpha:
        finding.needs["--alpha"] = "Its alpha is stored nowhere. Take it from the script or config that trained it."


def _ranks_against_settings(tensors: Tensors) -> set[int]:
    """Those that the config does not give. Fused experts stack theirs."""
    if (settings := tensors.settings or {}).get("peft_type") != "LORA" or settings.get("target_parameters"):
        return set()
    layout = tensors.weights.layout
    ranks = {info.shape[0] for key, info in layout.items() if key.endswith(".lora_A.weight") and "experts" not in key}
    return ranks - {settings.get("r", 8), *(settings.get("rank_pattern") or {}).values()}


def _architecture_of(finding: Finding, tensors: Tensors, home: Path) -> Architecture | None:
    """The tensors get its keys, if a wrapper has given them others."""
    try:
        architecture = Architecture(home)
    except UnknownArchitecture as error:
        if isinstance(error, RemoteCode) and finding.remedy:
            finding.needs["--trust-remote-code"] = str(error)
        else:
            finding.notes.append(f"Its keys were not held against its config. {error}")
        return None
    finding.notes += unwrap_model(tensors, architecture)
    return architecture


def _check_for_mtp_head(finding: Finding, tensors: Tensors, architecture: Architecture) -> None:
    if architecture.lacks_mtp_head(tensors.weights.layout):
        finding.problems.append(
            "config.json calls for a multi-token prediction head, which transformers drops on saving. "
            "A server's speculative decoding and a conversion to GGUF may need it."
        )
        finding.needs.setdefault("--base", "The model that training began from has that head. Name it.")


def _check_against_config(finding: Finding, tensors: Tensors, architecture: Architecture, label: str) -> None:
    if missing := architecture.missing(tensors.weights.layout):
        finding.problems.append(f"{label} lacks {some_of(missing, 3)}, which config.json calls for.")
    if misshapen := architecture.misshapen(tensors.weights.layout):
        finding.problems.append(f"{label} does not match config.json: {some_of(misshapen, 2)}.")


def _note_what_the_base_must_give(finding: Finding, tensors: Tensors) -> None:
    advice = "Name the model that training began from."
    if not (home := tensors.home_of("config.json")):
        finding.needs["--base"] = f"It has no config.json. {advice}"
        return
    if architecture := _architecture_of(finding, tensors, home):
        if missing := set(architecture.missing(tensors.weights.layout)) - tensors.aliases.keys():
            finding.needs["--base"] = f"It lacks frozen weights, such as {min(missing)}. {advice}"
        _check_for_mtp_head(finding, tensors, architecture)
