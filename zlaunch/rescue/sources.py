"""Examines one source of weights: a file with its shards, or a training state, such as DeepSpeed's."""

import json
import re
import zipfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from zlaunch.adapters.saved import ADAPTER_CONFIG, LORA_KEY, PEFT_PREFIX
from zlaunch.errors import UsageError, some_of
from zlaunch.rescue import finding
from zlaunch.rescue.architecture import Architecture, RemoteCode, UnknownArchitecture
from zlaunch.rescue.finding import FSDP_FILE, KINDS, USUAL_NAMES, Finding, FoundTensors, Rekeyed, adapter_settings
from zlaunch.tensors.foreign import (
    NOT_THE_RESULT,
    DcpShards,
    PickledState,
    UnknownFormat,
    ZeroShards,
    dcp_files,
    shard_files,
)
from zlaunch.tensors.stream import LORA_FILE, PICKLE_SUFFIXES, Layout, Source, UnreadableWeights, Weights, is_finite

# MERGED rescue.faults: What can be wrong with a file of weights, and with the tensors in it. Each fault is a
# sentence.

MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_STARTS_AT_ZERO = re.compile(r"lora_B\.weight$|lora[_.]up\.weight$|lora_embedding_A$")
_HALF_OF_A_LORA = re.compile(r"lora_(embedding_)?([AB])(?=\.weight$|$)")


def file_fault(path: Path) -> str | None:
    if not path.is_file():
        return f"{path.name} is missing."
    with path.open("rb") as file:
        start, size = file.read(200), path.stat().st_size
    if start.startswith(b"version https://git-lfs"):
        return f"{path.name} is a Git LFS pointer of {size} bytes, not the weights. `git lfs pull` fetches those."
    if not start.strip(b"\0"):
        return f"{path.name} {'begins with nothing but zeros' if size else 'is empty'}: its writing never finished."
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return f"{path.name} is a web page, not the weights. Download it again."
    if path.suffix in PICKLE_SUFFIXES:
        is_cut = start.startswith(b"PK") and not zipfile.is_zipfile(path)
        return f"{path.name} is truncated, as by a kill, a full disk or a broken copy." if is_cut else None
    return _safetensors_fault(path, start, size)


def header_of(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return dict(json.loads(file.read(int.from_bytes(file.read(8), "little"))))


def _safetensors_fault(path: Path, start: bytes, size: int) -> str | None:
    length = int.from_bytes(start[:8], "little")
    if start[8:].startswith(b'{},"__metadata__"'):
        return (
            f"{path.name} is {size} bytes and holds no tensors, under a header that is not JSON "
            "(InvalidHeaderDeserialization). An empty state dict was saved: under ZeRO-3 the weights were not gathered."
        )
    if length > MOST_HEADER_BYTES:
        return f"{path.name} is not a safetensors file."
    needed = 8 + length
    if size >= needed:
        try:
            entries = (entry for key, entry in header_of(path).items() if key != "__metadata__")
            needed += max((entry["data_offsets"][1] for entry in entries), default=0)
        except (ValueError, TypeError, KeyError, IndexError, RecursionError):
            return f"{path.name} has a garbled header."
    if size < needed:
        return f"{path.name} is truncated, at {size:,} of {needed:,} bytes, as by a kill, a full disk or a broken copy."
    return None


def tensor_faults(weights: Weights) -> list[str]:
    """They follow the name of what holds the tensors. All of them are read."""
    layout = weights.layout
    if not layout:
        return ["is valid, but holds no tensors. An empty state dict was saved: the weights were not gathered."]
    if empty := [key for key, info in layout.items() if info.shape == (0,)]:
        return [
            f"has {len(empty):,} of {len(layout):,} tensors empty, with shape (0,): {some_of(empty, 2)}. "
            "They are ZeRO-3's placeholders, saved without being gathered."
        ]
    halves = [key for key in layout if _HALF_OF_A_LORA.search(key)]
    if flat := [key for key in halves if len(layout[key].shape) < 2]:
        return [f"holds flat pieces in place of matrices: {some_of(flat, 2)}. They were saved without being gathered."]
    if lone := [key for key in halves if _other_half(key) not in layout]:
        return [f"has only half of the LoRA of {len(lone):,} layers: it lacks {_other_half(lone[0])}."]
    unsound, untrained = [], []
    for key in layout:
        value = weights.read(key)
        if not is_finite(value) and (not may_be_infinite(key) or value.isnan().any()):
            unsound.append(key)
        if _STARTS_AT_ZERO.search(key):
            untrained.append(not torch.count_nonzero(value))
    if unsound:
        return [f"has NaN or infinity in {len(unsound):,} of {len(layout):,} tensors: {some_of(unsound, 2)}."]
    if untrained and all(untrained):
        return [
            "has B matrices that are all zero, so the LoRA changes nothing. It was saved untrained, or never learnt."
        ]
    return []


def may_be_infinite(key: str) -> bool:
    """Older models store their attention masks."""
    return "mask" in key.rpartition(".")[2]


def _other_half(key: str) -> str:
    return _HALF_OF_A_LORA.sub(lambda found: found[0][:-1] + {"A": "B", "B": "A"}[found[2]], key)


# MERGED rescue.recognize: Tells from their names whether stored tensors are a model, a peft adapter or a pipeline's
# LoRA.

LORA_SETTINGS = "lora_adapter_metadata"
_EMBEDDING = re.compile(r"\.(embed_tokens|lm_head|wte|embed_in|embed_out|word_embeddings)(\.base_layer)?\.weight$")


def recognize(weights: Weights, origin: Path, homes: list[Path]) -> FoundTensors:
    names, settings = list(weights.layout), adapter_settings(homes)
    trained, aliases = (weights.trained, weights.aliases) if isinstance(weights, ZeroShards) else ([], {})
    is_state = not isinstance(weights, Source)  # which has the live model's names, and no metadata
    is_pefts = origin.name.startswith("adapter_model") or (settings is not None and is_state)
    if not finding.is_lora(names):
        if is_pefts:  # one of peft's other methods
            return FoundTensors("adapter", Rekeyed.of(weights, {name: name for name in names}), origin, homes, settings)
        return _whole_model(weights, origin, homes, trained, aliases)

    # kohya's alphas are buffers, and so are some tensors of the modules that peft trains whole.
    untrained = [name for name in names if ".modules_to_save." in name or finding.KOHYA_KEY.search(name)]
    chosen = [*trained, *untrained] if trained else finding.adapter_part(names, settings)
    own = {name: name for name in chosen}
    own |= {alias: owner for alias, owner in aliases.items() if owner in own and ".modules_to_save." in alias}
    if not is_pefts and (is_state or not origin.name.startswith("pytorch_lora")):
        own = finding.without_pipeline_wrapper(own)
    file = homes[0] / LORA_FILE if is_state else origin
    if not is_pefts and (finding.is_of_a_pipeline(own) or (file.name.startswith("pytorch_lora") and file.exists())):
        return _pipeline_lora(weights, own, origin, homes, file)
    if not is_pefts and not any(map(LORA_KEY.search, own)):  # a LoRA of the script's own making, which no loader knows
        return _whole_model(weights, origin, homes, trained, aliases)

    tensors = FoundTensors("adapter", Rekeyed({}), origin, homes, settings, lacks_alpha=not settings)
    if any(PEFT_PREFIX in name for name in own if LORA_KEY.search(name)):
        outside = {finding.bare(name): own.pop(name) for name in list(own) if PEFT_PREFIX not in name}
        tensors.extras = Rekeyed.of(weights, outside) if outside else None
    tensors.weights = Rekeyed.of(weights, finding.adapter_keys(own, PEFT_PREFIX))
    frozen = {name: name for name in names if name not in own and _EMBEDDING.search(name)}
    tensors.embeddings = Rekeyed.of(weights, finding.adapter_keys(frozen, PEFT_PREFIX)) if frozen else None
    return tensors


def _whole_model(
    weights: Weights, origin: Path, homes: list[Path], trained: list[str], aliases: dict[str, str]
) -> FoundTensors:
    rekeyed = Rekeyed.of(weights, {finding.bare(name): name for name in weights.layout})
    shared = {finding.bare(alias): finding.bare(owner) for alias, owner in aliases.items()}
    return FoundTensors("model", rekeyed, origin, homes, aliases=shared, trained=list(map(finding.bare, trained)))


def _pipeline_lora(weights: Weights, own: dict[str, str], origin: Path, homes: list[Path], file: Path) -> FoundTensors:
    """In shards, the names are those within the denoiser."""
    has_parts = any(finding.bare(name).startswith(finding.PARTS) for name in own)
    part = finding.denoiser_of(own) or (None if has_parts else "transformer")
    rekeyed = Rekeyed.of(weights, finding.adapter_keys(own, f"{part}." if part else ""))
    is_readable = file.suffix == ".safetensors" and not file_fault(file)
    metadata = (header_of(file).get("__metadata__") or {}) if is_readable else {}
    has_alpha = any(LORA_KEY.search(name) for name in own)  # before diffusers used peft, it was the rank
    lacks_alpha = file != origin and has_alpha and LORA_SETTINGS not in metadata
    return FoundTensors("LoRA", rekeyed, origin, homes, metadata=metadata, lacks_alpha=lacks_alpha)


# MERGED rescue.wrappers: Takes off the attribute under which a training module holds its model, such as `model.` or
# `net.`.  Any word can be one, so only the model's own class can tell.

DEEPEST_WRAPPER = 3


def unwrap_model(tensors: FoundTensors, architecture: Architecture) -> list[str]:
    """Gives the tensors the keys of this architecture, and moves the wrapper's own to `extras`. Returns notes."""
    layout = tensors.weights.layout
    fits = _better_prefixes(layout, architecture)
    trained = [prefix for prefix in fits if any(name.startswith(prefix) for name in tensors.trained)]
    if not (candidates := trained or [prefix for prefix in fits if not NOT_THE_RESULT.search(prefix)] or list(fits)):
        return []
    prefix = max(candidates, key=lambda prefix: (fits[prefix], -len(prefix)))
    apart = [other for other in fits if not other.startswith(prefix) and not prefix.startswith(other)]
    if twins := [other for other in apart if other in candidates and fits[other] == fits[prefix]]:
        raise UsageError(f"It holds several models ({some_of([prefix, *twins])}), and nothing says which is meant.")

    origins, other_models = tensors.weights.origins, [one for one in apart if 2 * fits[one][0] > fits[prefix][0]]
    inner = {key.removeprefix(prefix): origin for key, origin in origins.items() if key.startswith(prefix)}
    outer = {key: origin for key, origin in origins.items() if not key.startswith((prefix, *other_models))}
    # A wrapper may hold the model's head beside its body.
    unused = set(architecture.naming({key: layout[key] for key in outer}).unused) | inner.keys()
    tensors.weights = Rekeyed({key: origin for key, origin in outer.items() if key not in unused} | inner)
    extras = {key: origin for key, origin in outer.items() if key in unused}
    tensors.extras = Rekeyed(extras) if extras else None
    tensors.aliases = {name.removeprefix(prefix): key.removeprefix(prefix) for name, key in tensors.aliases.items()}
    others = f", and not the one under `{min(other_models, key=len)}`" if other_models else ""
    return [f"The model is the one under `{prefix}`{others}."]


def unwrap_adapter(tensors: FoundTensors, architecture: Architecture) -> None:
    """For a LoRA that was put into a model with no PeftModel around it, whose prefix would mark where that begins."""
    modules = {name for name, _ in architecture.module.named_modules()}
    names = {key.removeprefix(PEFT_PREFIX): origin for key, origin in tensors.weights.origins.items()}
    layers = {name[: found.start()] for name in names if (found := LORA_KEY.search(name))}
    for prefix in ("", *sorted(_prefixes(layers), key=len)):
        if all(layer.startswith(prefix) and layer.removeprefix(prefix) in modules for layer in layers):
            inner = {name.removeprefix(prefix): origin for name, origin in names.items() if name.startswith(prefix)}
            outer = {name: origin for name, origin in names.items() if not name.startswith(prefix)}
            if prefix:
                tensors.weights = Rekeyed({PEFT_PREFIX + name: origin for name, origin in inner.items()})
                tensors.extras = Rekeyed(outer) if outer else tensors.extras
            return


def _better_prefixes(layout: Layout, architecture: Architecture) -> dict[str, tuple[int, int]]:
    """Those without which the keys fit better: how many tensors then load, and how many have exactly their names."""
    names = architecture.module.state_dict().keys()
    if names & layout.keys() and not architecture.missing(layout):
        return {}

    def fit(prefix: str) -> tuple[int, int]:
        inner = {key.removeprefix(prefix): info for key, info in layout.items() if key.startswith(prefix)}
        return len(architecture.naming(inner).groups), len(names & inner.keys())

    as_it_is, fits = fit(""), {prefix: fit(prefix) for prefix in _prefixes(layout)}
    # transformers takes a doubled `model.` off as it loads, and servers do not. So then the exact names count too.
    body = f"{getattr(architecture.module, 'base_model_prefix', '')}."
    is_doubled = any(key.startswith(2 * body) for key in layout)
    return {prefix: own for prefix, own in fits.items() if own[0] > as_it_is[0] or (is_doubled and own > as_it_is)}


def _prefixes(names: Collection[str]) -> list[str]:
    starts = {tuple(name.split(".")[:-1][:depth]) for name in names for depth in range(1, DEEPEST_WRAPPER + 1)}
    return sorted(".".join(words) + "." for words in starts if words and all(map(str.isidentifier, words)))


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


def _accept(finding: Finding, tensors: FoundTensors) -> None:
    finding.remedy = tensors
    if ranks := _ranks_against_settings(tensors):
        finding.problems.append(f"Its {ADAPTER_CONFIG} is another run's: it knows no rank of {min(ranks)}.")
        tensors.settings, tensors.lacks_alpha = None, True
    if tensors.lacks_alpha:
        finding.needs["--alpha"] = "Its alpha is stored nowhere. Take it from the script or config that trained it."


def _ranks_against_settings(tensors: FoundTensors) -> set[int]:
    """Those that the config does not give. Fused experts stack theirs."""
    if (settings := tensors.settings or {}).get("peft_type") != "LORA" or settings.get("target_parameters"):
        return set()
    layout = tensors.weights.layout
    ranks = {info.shape[0] for key, info in layout.items() if key.endswith(".lora_A.weight") and "experts" not in key}
    return ranks - {settings.get("r", 8), *(settings.get("rank_pattern") or {}).values()}


def _architecture_of(finding: Finding, tensors: FoundTensors, home: Path) -> Architecture | None:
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


def _check_for_mtp_head(finding: Finding, tensors: FoundTensors, architecture: Architecture) -> None:
    if architecture.lacks_mtp_head(tensors.weights.layout):
        finding.problems.append(
            "config.json calls for a multi-token prediction head, which transformers drops on saving. "
            "A server's speculative decoding and a conversion to GGUF may need it."
        )
        finding.needs.setdefault("--base", "The model that training began from has that head. Name it.")


def _check_against_config(finding: Finding, tensors: FoundTensors, architecture: Architecture, label: str) -> None:
    if missing := architecture.missing(tensors.weights.layout):
        finding.problems.append(f"{label} lacks {some_of(missing, 3)}, which config.json calls for.")
    if misshapen := architecture.misshapen(tensors.weights.layout):
        finding.problems.append(f"{label} does not match config.json: {some_of(misshapen, 2)}.")


def _note_what_the_base_must_give(finding: Finding, tensors: FoundTensors) -> None:
    advice = "Name the model that training began from."
    if not (home := tensors.home_of("config.json")):
        finding.needs["--base"] = f"It has no config.json. {advice}"
        return
    if architecture := _architecture_of(finding, tensors, home):
        if missing := set(architecture.missing(tensors.weights.layout)) - tensors.aliases.keys():
            finding.needs["--base"] = f"It lacks frozen weights, such as {min(missing)}. {advice}"
        _check_for_mtp_head(finding, tensors, architecture)
