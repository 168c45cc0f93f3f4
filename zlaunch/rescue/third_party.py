"""Examines what another tool saved: its weight files, its DeepSpeed or FSDP shards, and its numbered checkpoints.

Where the files are broken, the best other source of the same weights is chosen.
"""

import json
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from zlaunch.adapters.lora_files import unused_alphas, with_partner
from zlaunch.adapters.methods import ADAPTER_KEY
from zlaunch.adapters.saved import ADAPTER_CONFIG, ADAPTER_FILE
from zlaunch.errors import some_of
from zlaunch.noise_levels import LOW_NOISE
from zlaunch.rescue.architecture import Architecture, RemoteCode, UnknownArchitecture, unwrap_model
from zlaunch.rescue.contents import KINDS, FoundTensors, Inspection, Rekeyed, adapter_settings, recognize
from zlaunch.tensors.reader import (
    DIFFUSERS_FILES,
    LORA_FILE,
    MODEL_FILES,
    PICKLE_SUFFIXES,
    PRECISIONS,
    TensorReader,
    UnreadableWeights,
    WeightFiles,
    file_fault,
    index_name,
    is_finite,
)
from zlaunch.tensors.training_state import DcpShards, PickledState, UnknownFormat, ZeroShards, dcp_files, shard_files

USUAL_NAMES = (ADAPTER_FILE, "adapter_model.bin", LORA_FILE, "pytorch_lora_weights.bin", *MODEL_FILES, *DIFFUSERS_FILES)
_FSDP_FILE = "pytorch_model_fsdp.bin"
_SUBFOLDERS = ("adapter_model", "unet", "transformer", LOW_NOISE)
SHARD_NAME = re.compile(r"-[0-9]{5}-of-([0-9]{5})\.")
_STARTS_AT_ZERO = re.compile(r"lora_B\.weight$|lora[_.]up\.weight$|lora_embedding_A$|lokr_w2(_b)?$")
_UNTRAINED = "has B matrices that are all zero, so the LoRA changes nothing. It was saved untrained, or never learnt."
_MARKS = ("v_pred", "ztsnr")  # These empty tensors tell the objective of an SD or SDXL checkpoint.
_HALF_OF_A_LORA = re.compile(r"lora_(embedding_)?([AB])(?=\.weight$|$)")


def examine_saved(folder: Path, only: Path | None = None) -> Inspection:
    """Examines a folder, or `only` one file in it. No other file stands in for a file with an unusual name."""
    if only and only.name == _FSDP_FILE:
        return examine_state(only, config_folders_of(folder))
    if only and only.name not in USUAL_NAMES:
        inspection = _examine_files([only.name], config_folders_of(folder))
        state = folder / f"{only.stem}-state"  # as kohya names it
        if not inspection.sound_weights and holds_a_save(state):
            inspection.fall_back_on(examine_saved(state), state.name)
        return inspection
    folders = config_folders_of(folder)
    outer = _checkpoint_around(folder)
    sets = [[only.name]] if only else list(file_sets(folders[0]))
    inspection = _examine_files(sets[0], folders) if sets else _without_files(folders[0])
    _consult_shards(inspection, outer, folders)
    for state in _fsdp_states(outer):
        if not inspection.sound_weights and not inspection.loads:
            _consult_state(inspection, examine_state(state, folders))
    for names in sets[1:]:
        if not inspection.sound_weights:
            _consult_neighbor(inspection, sets[0][0], _examine_files(names, folders), names[0])
    for checkpoint in numbered_checkpoints(folder):
        if not inspection.sound_weights:
            older = examine_saved(checkpoint)
            inspection.fall_back_on(older, checkpoint.name)
            if older.sound_weights:
                inspection.notes.append(older_checkpoint_note(checkpoint, "weights"))
    if not inspection.sound_weights and not inspection.problems and not inspection.loads:
        inspection.problems.append("It holds no weights.")
    return inspection


def older_checkpoint_note(checkpoint: Path, what: str) -> str:
    return f"{checkpoint.name} has the {what} of step {_step_of(checkpoint):,}, and nothing learnt later."


def _without_files(folder: Path) -> Inspection:
    lack = "It has no file of weights"
    if (folder / ADAPTER_CONFIG).exists():
        return Inspection("a peft adapter", [f"{lack} ({ADAPTER_FILE})."])
    if (folder / "config.json").exists():
        return Inspection("a model", [f"{lack} (model.safetensors or pytorch_model.bin)."])
    return Inspection("a folder of checkpoints")


def _consult_shards(inspection: Inspection, folder: Path, folders: list[Path]) -> None:
    tags = _deepspeed_tags(folder)
    latest = _latest_tag(folder)
    if tags and latest and latest != tags[0].name and not inspection.sound_weights:
        inspection.problems.append(f"`latest` names {latest[:100]}, which is missing.")
    for tag in tags:
        shards = examine_state(tag, folders)
        if isinstance(inspection.sound_weights, FoundTensors):
            inspection.what += f", with DeepSpeed's shards in {tag.name}"
            inspection.problems += [problem for problem in shards.problems if problem not in inspection.problems]
            if isinstance(shards.sound_weights, FoundTensors):
                _prefer_master_weights(inspection, inspection.sound_weights, shards.sound_weights)
            return
        _consult_state(inspection, shards)
        if inspection.sound_weights:
            return


def _consult_state(inspection: Inspection, state: Inspection) -> None:
    inspection.problems += state.problems
    inspection.read |= state.read
    if isinstance(state.sound_weights, FoundTensors):
        inspection.what = state.what
        inspection.recover_from(state)
        _add_what_only_the_file_has(inspection, state.sound_weights)


def _prefer_master_weights(inspection: Inspection, file: FoundTensors, shards: FoundTensors) -> None:
    """Reads from the shards of the same step, since a sound file may be rounded, or lack some of what trained."""
    rounded = file.weights
    exact = shards.weights
    both = [key for key in rounded.layout if key in exact.layout]

    def rounds_alike(key: str) -> bool:
        value = rounded.read(key).float()
        master = exact.read(key)
        return any(torch.equal(master.to(dtype).float(), value) for dtype in PRECISIONS.values())

    if not both or not all(map(rounds_alike, both)):
        inspection.notes.append(
            f"{shards.origin.name} has other weights than the file. Name that folder to export those."
        )
        return
    if lacking := [key for key in exact.layout if key not in rounded.layout and file.kind != "model"]:
        inspection.problems.append(f"{file.origin.name} lacks {some_of(lacking, 2)}, which trained.")
        inspection.loads = False
    file.weights = Rekeyed(rounded.origins | {key: (exact, key) for key in (*both, *lacking)})
    file.origin = shards.origin
    file.extras = shards.extras or file.extras


def _add_what_only_the_file_has(inspection: Inspection, shards: FoundTensors) -> None:
    """Adds to the shards, say, the LoRA of a text encoder that DeepSpeed was not given, or a saved embedding."""
    if not inspection.listed or inspection.listed.kind != shards.kind or shards.kind == "model":
        return
    file = inspection.listed.weights
    frozen = shards.embeddings or Rekeyed({})
    origins = shards.weights.origins
    lost = []
    for key in (key for key in file.layout if key not in origins):
        if file.layout[key].shape != (0,) and is_finite(file.read(key)):
            origins[key] = file, key
        elif key in frozen.layout:
            origins[key] = frozen, key
        else:
            lost.append(key)
    shards.weights = Rekeyed(origins)
    if lost:
        inspection.notes.append(f"The shards lack {some_of(lost, 2)}, so the export will too.")


def _consult_neighbor(inspection: Inspection, broken: str, other: Inspection, name: str) -> None:
    """Takes another file in place of the broken one. A base model beside a broken adapter is no rescue."""
    inspection.read |= other.read
    if isinstance(other.sound_weights, FoundTensors) and _kind_by_name(broken) in ("model", other.sound_weights.kind):
        inspection.recover_from(other)
        inspection.notes.append(f"{name} is sound. Check by its date that it is not from an earlier run.")


def _kind_by_name(name: str) -> str:
    return "adapter" if name.startswith("adapter") else "LoRA" if "lora" in name.lower() else "model"


def _examine_files(names: list[str], folders: list[Path]) -> Inspection:
    """Examines one weight file, or the shards of one."""
    folder = folders[0]
    label = names[0] if len(names) == 1 else f"{names[0]}, with the other shards,"
    faults = [fault for name in names if (fault := file_fault(folder / name))]
    inspection = Inspection(f"a {KINDS[_kind_by_name(names[0])]}", faults)
    inspection.read = {(folder / name).resolve() for name in names}
    if inspection.problems:
        return inspection
    try:
        source = WeightFiles(folder, tuple(names), exactly=True)
    except UnreadableWeights as error:
        if "quantized" in str(error):
            return replace(inspection, loads=True, notes=[f"Its files are whole. Its values were not read: {error}."])
        path = folder / names[0]
        if path.suffix not in PICKLE_SUFFIXES:
            return replace(inspection, problems=[f"{error}."])
        if len(names) == 1 and zipfile.is_zipfile(path) and (nested := examine_state(path, folders)).read:
            nested.problems.append(f"{label} holds more than a state dict, so no stock loader takes it.")
            return nested
        return replace(inspection, problems=[f"{error}."], read=set())
    inspection.listed = tensors = recognize(source, folder / names[0], folders)
    inspection.what = f"a {tensors.described}" if source.layout else inspection.what
    faults = _tensor_faults(tensors.weights)
    if faults == [_UNTRAINED] and _any_has_learnt(
        [file for file in with_partner(tensors.origin) if file != tensors.origin]
    ):
        # Wan 2.2's denoisers take turns, and a run may end before one has had any.
        inspection.notes.append(f"{tensors.origin} is untrained. Only the other denoiser's LoRA has learnt.")
        faults = []
    inspection.problems = [f"{label} {fault}" for fault in faults]
    is_what_loads = names[0] in USUAL_NAMES or len(names) > 1
    architecture = None
    if tensors.kind == "model" and not inspection.problems and (folder / "config.json").exists():
        architecture = _architecture_of(inspection, tensors, folder)
    if architecture and is_what_loads:
        if missing := architecture.missing(tensors.weights.layout):
            inspection.problems.append(f"{label} lacks {some_of(missing, 3)}, which config.json calls for.")
        if mismatched := architecture.mismatched(tensors.weights.layout):
            inspection.problems.append(f"{label} does not match config.json: {some_of(mismatched, 2)}.")
    if inspection.problems:
        return inspection
    if wrapped := [(old, key) for key, (_, old) in tensors.weights.origins.items() if key != old]:
        inspection.problems.append(
            f"{label} has keys with a wrapper's prefix or the adapter's name, which the stock loader passes over: "
            f"{wrapped[0][0]} should be {wrapped[0][1]}."
        )
    if len(names) > 1 and not any(folder.glob("*.index*.json")):
        inspection.problems.append("The index of its shards is missing.")
    if tensors.kind == "adapter" and not adapter_settings([folder]):
        inspection.problems.append(f"Its {ADAPTER_CONFIG} is missing or garbled.")
        if not tensors.settings and not any(map(ADAPTER_KEY.search, tensors.weights.layout)):
            return replace(inspection, notes=["Only a LoRA's config can be rebuilt from its weights. Put it back."])
    _accept(inspection, tensors)
    inspection.loads = not inspection.problems
    if architecture and is_what_loads:
        _check_for_mtp_head(inspection, tensors, architecture)
    return inspection


def examine_state(path: Path, folders: list[Path]) -> Inspection:
    """Examines a folder of DeepSpeed's or FSDP's shards, or one file of a whole training state."""
    files = (shard_files(path) or dcp_files(path)) if path.is_dir() else [path]
    is_zero = bool(shard_files(path))
    is_fsdp = path.is_dir() or path.name == _FSDP_FILE
    what = "a DeepSpeed ZeRO checkpoint" if is_zero else "an FSDP checkpoint" if is_fsdp else "a training checkpoint"
    inspection = Inspection(what, read={file.resolve() for file in files})
    try:
        state = ZeroShards(path) if is_zero else DcpShards(path) if path.is_dir() else PickledState(path)
        tensors = recognize(state, path, folders)
        inspection.problems = [f"{path.name} {fault}" for fault in _tensor_faults(tensors.weights)]
    except UnreadableWeights as error:
        pickles = [file for file in files if file.suffix in PICKLE_SUFFIXES and file.name in str(error)]
        inspection.problems = [f"{path.name}: {next(filter(None, map(file_fault, pickles)), f'{error}.')}"]
        return replace(inspection, read=set()) if isinstance(error, UnknownFormat) else inspection
    if isinstance(state, ZeroShards):
        what = f"a DeepSpeed {'ZeRO-3' if state.is_stage_3 else 'ZeRO-1 or ZeRO-2'} checkpoint"
    inspection.what = f"{what} of a {tensors.described}"
    if (method := (tensors.settings or {}).get("peft_type", "LORA")) != "LORA":
        inspection.problems.append(f"Its adapter is {method}, and only a LoRA is rebuilt from shards.")
        inspection.read = set()
    if inspection.problems:
        return inspection
    _accept(inspection, tensors)
    if isinstance(state, ZeroShards) and state.shortfall:
        inspection.notes.append(f"Only the 16-bit weights in {path.name} can be read, since {state.shortfall}.")
    if not isinstance(state, ZeroShards) and state.left_out:
        inspection.notes.append(f"{path.name} also holds {some_of(state.left_out)}, which an export leaves out.")
    if tensors.kind == "model":
        _note_what_the_base_must_give(inspection, tensors)
    return inspection


def _accept(inspection: Inspection, tensors: FoundTensors) -> None:
    inspection.sound_weights = tensors
    if ranks := _unknown_ranks(tensors):
        inspection.problems.append(f"Its {ADAPTER_CONFIG} is another run's: it knows no rank of {min(ranks)}.")
        tensors.settings = None
        tensors.lacks_alpha = True
    if tensors.lacks_alpha:
        inspection.needs["--alpha"] = "Its alpha is stored nowhere. Take it from the script or config that trained it."


def _unknown_ranks(tensors: FoundTensors) -> set[int]:
    """The stored LoRA ranks that the config does not give. Fused experts stack theirs, so they do not count."""
    settings = tensors.settings or {}
    if settings.get("peft_type") != "LORA" or settings.get("target_parameters"):
        return set()
    layout = tensors.weights.layout
    ranks = {info.shape[0] for key, info in layout.items() if key.endswith(".lora_A.weight") and "experts" not in key}
    return ranks - {settings.get("r", 8), *(settings.get("rank_pattern") or {}).values()}


def _architecture_of(inspection: Inspection, tensors: FoundTensors, folder: Path) -> Architecture | None:
    """Builds the config's model, and gives the tensors its keys if a wrapper has given them others."""
    try:
        architecture = Architecture(folder)
    except UnknownArchitecture as error:
        if isinstance(error, RemoteCode) and inspection.sound_weights:
            inspection.needs["--trust-remote-code"] = str(error)
        else:
            inspection.notes.append(f"Its keys were not checked against its config. {error}")
        return None
    inspection.notes += unwrap_model(tensors, architecture)
    return architecture


def _check_for_mtp_head(inspection: Inspection, tensors: FoundTensors, architecture: Architecture) -> None:
    if architecture.lacks_mtp_head(tensors.weights.layout):
        inspection.problems.append(
            "config.json calls for a multi-token prediction head, which transformers drops on saving. "
            "A server's speculative decoding and a conversion to GGUF may need it."
        )
        inspection.needs.setdefault("--base", "The model that training began from has that head. Name it.")


def _note_what_the_base_must_give(inspection: Inspection, tensors: FoundTensors) -> None:
    advice = "Name the model that training began from."
    if not (folder := tensors.folder_with("config.json")):
        inspection.needs["--base"] = f"It has no config.json. {advice}"
        return
    if architecture := _architecture_of(inspection, tensors, folder):
        layout = tensors.weights.layout
        if missing := set(architecture.fitted_to(layout).missing(layout)) - tensors.aliases.keys():
            inspection.needs["--base"] = f"It lacks frozen weights, such as {min(missing)}. {advice}"
        _check_for_mtp_head(inspection, tensors, architecture)


def _tensor_faults(weights: TensorReader) -> list[str]:
    """Reads every tensor, and says what is wrong in words that follow the name of their file."""
    layout = weights.layout
    if not layout:
        return ["is valid, but holds no tensors. An empty state dict was saved: the weights were not gathered."]
    if empty := [key for key, info in layout.items() if info.shape == (0,) and key not in _MARKS]:
        return [
            f"has {len(empty):,} of {len(layout):,} tensors empty, with shape (0,): {some_of(empty, 2)}. "
            "They are ZeRO-3's placeholders, saved without being gathered."
        ]
    halves = [key for key in layout if _HALF_OF_A_LORA.search(key)]
    if flat := [key for key in halves if len(layout[key].shape) < 2]:
        return [f"holds flat pieces in place of matrices: {some_of(flat, 2)}. They were saved without being gathered."]
    if lone := [key for key in halves if _other_half(key) not in layout]:
        return [f"has only half of the LoRA of {len(lone):,} layers: it lacks {_other_half(lone[0])}."]
    unsound = []
    untrained = []
    unused = unused_alphas(layout)
    for key in layout:
        value = weights.read(key)
        if not is_finite(value) and key not in unused and (not may_be_infinite(key) or value.isnan().any()):
            unsound.append(key)
        if _STARTS_AT_ZERO.search(key):
            untrained.append(not torch.count_nonzero(value))
    if unsound:
        return [f"has NaN or infinity in {len(unsound):,} of {len(layout):,} tensors: {some_of(unsound, 2)}."]
    if untrained and all(untrained):
        return [_UNTRAINED]
    return []


def _any_has_learnt(files: list[Path]) -> bool:
    readable = (file for file in files if not file_fault(file))
    return any(not _tensor_faults(WeightFiles(file.parent, (file.name,), exactly=True)) for file in readable)


def may_be_infinite(key: str) -> bool:
    """Whether this is an attention mask, which older models store."""
    return "mask" in key.rpartition(".")[2]


def _other_half(key: str) -> str:
    return _HALF_OF_A_LORA.sub(lambda found: found[0][:-1] + {"A": "B", "B": "A"}[found[2]], key)


def holds_a_save(folder: Path) -> bool:
    inner = config_folders_of(folder)[0]
    has_files = any((inner / name).exists() for name in (ADAPTER_CONFIG, "config.json")) or any(file_sets(inner))
    return bool(has_files or _deepspeed_tags(folder) or _fsdp_states(folder) or numbered_checkpoints(folder))


def file_sets(folder: Path) -> Iterator[list[str]]:
    """Yields each group of files that should be whole weights, in the order in which the stock loaders look."""
    for name in USUAL_NAMES:
        if (folder / name).is_file() or (folder / name).is_symlink():
            yield [name]
        stem, suffix = name.rsplit(".", 1)
        counts = {found[1] for path in folder.glob(f"{stem}-*.{suffix}") if (found := SHARD_NAME.search(path.name))}
        if listed := _indexed(folder / index_name(name)):
            yield listed
        elif len(counts) == 1 and int(min(counts)):
            (count,) = counts
            yield [f"{stem}-{number:05}-of-{count}.{suffix}" for number in range(1, int(count) + 1)]


def _deepspeed_tags(folder: Path) -> list[Path]:
    """The folders of DeepSpeed's shards: the one that `latest` names, and then the newest first."""
    found = [path for path in folder.glob("*/") if shard_files(path)]
    named = _latest_tag(folder)
    return sorted(found, key=lambda tag: (tag.name == named, _step_of(tag), tag.name), reverse=True)


def _fsdp_states(folder: Path) -> list[Path]:
    """The model's FSDP states, newest first. accelerate numbers the states of further models from 1."""
    sharded = [path for path in folder.glob("*/") if dcp_files(path) and not re.search("optim|fsdp_[1-9]", path.name)]
    return [*folder.glob(_FSDP_FILE), *sorted(sharded, key=_step_of, reverse=True)]


def _latest_tag(folder: Path) -> str | None:
    return (folder / "latest").read_text("utf-8-sig", "replace").strip() if (folder / "latest").is_file() else None


def numbered_checkpoints(folder: Path) -> list[Path]:
    """The `checkpoint-N` folders of a Trainer or a diffusers script, newest first."""
    return sorted(filter(_is_checkpoint, folder.glob("checkpoint-*/")), key=_step_of, reverse=True)


def _step_of(folder: Path) -> int:
    return int((re.findall(r"[0-9]+", folder.name) or [0])[-1])


def config_folders_of(folder: Path) -> list[Path]:
    """The folder of a save's weights, then others that may have its config: older Trainers write it one level up."""
    if not any(file_sets(folder)):
        folder = next((folder / name for name in _SUBFOLDERS if any((folder / name).glob("*"))), folder)
    outer = _checkpoint_around(folder)
    return list(dict.fromkeys([folder, outer, *([outer.resolve().parent] if _is_checkpoint(outer.resolve()) else [])]))


def _checkpoint_around(folder: Path) -> Path:
    """The checkpoint that a folder is part of. Save hooks put their files in a subfolder, beside DeepSpeed's."""
    return folder.resolve().parent if folder.resolve().name in _SUBFOLDERS else folder


def _is_checkpoint(folder: Path) -> bool:
    return bool(re.fullmatch(r"checkpoint-[0-9]+", folder.name))


def _indexed(index: Path) -> list[str]:
    try:
        return sorted({Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []
