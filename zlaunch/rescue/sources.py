"""Examines one source of weights: a file with its shards, or one folder of DeepSpeed's."""

from dataclasses import replace
from pathlib import Path

from zlaunch.errors import some_of
from zlaunch.rescue.architecture import Architecture, RemoteCode, UnknownArchitecture
from zlaunch.rescue.faults import file_fault, tensor_faults
from zlaunch.rescue.finding import KINDS, Finding, Tensors
from zlaunch.rescue.folders import USUAL_NAMES, adapter_settings
from zlaunch.rescue.recognise import recognise
from zlaunch.weights.saved_adapter import ADAPTER_CONFIG, LORA_KEY
from zlaunch.weights.source import Source, UnreadableWeights
from zlaunch.weights.zero_shards import ZeroShards, shard_files


def kind_by_name(name: str) -> str:
    return "adapter" if name.startswith("adapter") else "LoRA" if "lora" in name.lower() else "model"


def examine_files(names: list[str], homes: list[Path]) -> Finding:
    folder, label = homes[0], names[0] if len(names) == 1 else f"{names[0]}, with the other shards,"
    finding = Finding(f"a {KINDS[kind_by_name(names[0])]}", [f for name in names if (f := file_fault(folder / name))])
    if finding.problems:
        return finding
    try:
        source = Source(folder, tuple(names), exactly=True)
    except UnreadableWeights as error:
        if "quantised" in str(error):
            return replace(finding, loads=True, notes=[f"Its files are whole. Its values were not read: {error}."])
        return replace(finding, problems=[f"{error}."])
    finding.listed = tensors = recognise(source, folder / names[0], homes)
    finding.what = f"a {tensors.described}" if source.layout else finding.what
    finding.problems = [f"{label} {fault}" for fault in tensor_faults(tensors.weights)]
    is_what_loads = names[0] in USUAL_NAMES or len(names) > 1
    if tensors.kind == "model" and is_what_loads and not finding.problems and (folder / "config.json").exists():
        _check_against_config(finding, tensors, label)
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
    return finding


def examine_shards(tag: Path, homes: list[Path]) -> Finding:
    try:
        shards = ZeroShards(tag)
    except UnreadableWeights as error:
        faults = [fault for path in shard_files(tag) if path.name in str(error) and (fault := file_fault(path))]
        return Finding("a DeepSpeed ZeRO checkpoint", [f"{tag.name}: {faults[0] if faults else f'{error}.'}"])
    tensors, stage = recognise(shards, tag, homes), "ZeRO-3" if shards.is_stage_3 else "ZeRO-1 or ZeRO-2"
    finding = Finding(f"a DeepSpeed {stage} checkpoint of a {tensors.described}")
    finding.problems = [f"{tag.name} {fault}" for fault in tensor_faults(tensors.weights)]
    if (method := (tensors.settings or {}).get("peft_type", "LORA")) != "LORA":
        finding.problems.append(f"Its adapter is {method}, and only a LoRA is rebuilt from shards.")
    if not finding.problems:
        _accept(finding, tensors)
        if shards.shortfall:
            finding.notes.append(f"Only the 16-bit weights in {tag.name} can be read, since {shards.shortfall}.")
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


def _note_what_the_base_must_give(finding: Finding, tensors: Tensors) -> None:
    advice = "Name the model that training began from."
    if not (home := tensors.home_of("config.json")):
        finding.needs["--base"] = f"It has no config.json. {advice}"
        return
    try:
        if missing := set(Architecture(home).missing(tensors.weights.layout)) - tensors.aliases.keys():
            finding.needs["--base"] = f"It lacks frozen weights, such as {min(missing)}. {advice}"
    except RemoteCode as error:
        finding.needs["--trust-remote-code"] = str(error)
    except UnknownArchitecture as error:
        finding.notes.append(f"Its keys were not held against its config. {error}")
