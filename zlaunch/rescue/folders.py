"""Where other tools put things."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zlaunch.weights.saved_adapter import ADAPTER_CONFIG, ADAPTER_FILE
from zlaunch.weights.source import DIFFUSERS_FILES, LORA_FILE, MODEL_FILES, index_name
from zlaunch.weights.training_state import dcp_files
from zlaunch.weights.zero_shards import shard_files

USUAL_NAMES = (ADAPTER_FILE, "adapter_model.bin", LORA_FILE, "pytorch_lora_weights.bin", *MODEL_FILES, *DIFFUSERS_FILES)
FSDP_FILE = "pytorch_model_fsdp.bin"
_SUBFOLDERS = ("adapter_model", "unet", "transformer")
SHARD_NAME = re.compile(r"-[0-9]{5}-of-([0-9]{5})\.")


def holds_a_save(folder: Path) -> bool:
    home = homes_of(folder)[0]
    has_config = any((home / name).exists() for name in (ADAPTER_CONFIG, "config.json"))
    return bool(
        has_config or any(file_sets(home)) or tags(folder) or fsdp_states(folder) or numbered_checkpoints(folder)
    )


def file_sets(folder: Path) -> Iterator[list[str]]:
    """Each group of files that should be whole weights, in the order in which the stock loaders look."""
    for name in USUAL_NAMES:
        if (folder / name).is_file() or (folder / name).is_symlink():
            yield [name]
        stem, suffix = name.rsplit(".", 1)
        counts = {found[1] for path in folder.glob(f"{stem}-*.{suffix}") if (found := SHARD_NAME.search(path.name))}
        if listed := _indexed(folder / index_name(name)):
            yield listed
        elif len(counts) == 1 and int(count := min(counts)):
            yield [f"{stem}-{number:05}-of-{count}.{suffix}" for number in range(1, int(count) + 1)]


def tags(folder: Path) -> list[Path]:
    """The folders of DeepSpeed's shards: the one that `latest` names, and then the newest first."""
    found, named = [path for path in folder.glob("*/") if shard_files(path)], latest(folder)
    return sorted(found, key=lambda tag: (tag.name == named, step_of(tag), tag.name), reverse=True)


def fsdp_states(folder: Path) -> list[Path]:
    """The model's, newest first. accelerate numbers the states of further models from 1."""
    sharded = [path for path in folder.glob("*/") if dcp_files(path) and not re.search("optim|fsdp_[1-9]", path.name)]
    return [*folder.glob(FSDP_FILE), *sorted(sharded, key=step_of, reverse=True)]


def latest(folder: Path) -> str | None:
    return (folder / "latest").read_text("utf-8-sig", "replace").strip() if (folder / "latest").is_file() else None


def numbered_checkpoints(folder: Path) -> list[Path]:
    """The `checkpoint-N` folders of a Trainer or a diffusers script, newest first."""
    return sorted(filter(_is_checkpoint, folder.glob("checkpoint-*/")), key=step_of, reverse=True)


def step_of(folder: Path) -> int:
    return int((re.findall(r"[0-9]+", folder.name) or [0])[-1])


def homes_of(folder: Path) -> list[Path]:
    """Where its files lie, and then where else its config may: older Trainers write that at the end, one level up."""
    if not any(file_sets(folder)):
        folder = next((folder / name for name in _SUBFOLDERS if any((folder / name).glob("*"))), folder)
    outer = checkpoint_around(folder)
    return list(dict.fromkeys([folder, outer, *([outer.resolve().parent] if _is_checkpoint(outer.resolve()) else [])]))


def checkpoint_around(folder: Path) -> Path:
    """Save hooks put their files in a subfolder, beside DeepSpeed's."""
    return folder.resolve().parent if folder.resolve().name in _SUBFOLDERS else folder


def _is_checkpoint(folder: Path) -> bool:
    return bool(re.fullmatch(r"checkpoint-[0-9]+", folder.name))


def adapter_settings(homes: list[Path]) -> dict[str, Any] | None:
    try:
        settings = json.loads(next(h / ADAPTER_CONFIG for h in homes if (h / ADAPTER_CONFIG).exists()).read_bytes())
    except (StopIteration, ValueError):
        return None
    return settings if isinstance(settings, dict) and "peft_type" in settings else None


def _indexed(index: Path) -> list[str]:
    try:
        return sorted({Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []
