"""Where other tools put things."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zlaunch.weights.saved_adapter import ADAPTER_CONFIG, ADAPTER_FILE
from zlaunch.weights.source import DIFFUSERS_FILES, LORA_FILE, MODEL_FILES, index_name
from zlaunch.weights.zero_shards import shard_files

USUAL_NAMES = (ADAPTER_FILE, "adapter_model.bin", LORA_FILE, "pytorch_lora_weights.bin", *MODEL_FILES, *DIFFUSERS_FILES)
SHARD_NAME = re.compile(r"-[0-9]{5}-of-([0-9]{5})\.")


def holds_a_save(folder: Path) -> bool:
    has_config = any((folder / name).exists() for name in (ADAPTER_CONFIG, "config.json"))
    return bool(has_config or any(file_sets(folder)) or tags(folder) or numbered_checkpoints(folder))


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
    latest = (folder / "latest").read_text("utf-8-sig", "replace").strip() if (folder / "latest").is_file() else None
    found = [path for path in folder.glob("*/") if shard_files(path)]
    return sorted(found, key=lambda tag: (tag.name == latest, step_of(tag), tag.name), reverse=True)


def numbered_checkpoints(folder: Path) -> list[Path]:
    """The `checkpoint-N` folders of a Trainer or a diffusers script, newest first."""
    return sorted(folder.glob("checkpoint-[0-9]*/"), key=step_of, reverse=True)


def step_of(folder: Path) -> int:
    return int((re.findall(r"[0-9]+", folder.name) or [0])[-1])


def homes_of(folder: Path) -> list[Path]:
    """Older Trainers leave the config out of a checkpoint, and write it at the end, one level up."""
    return [folder, folder.resolve().parent] if folder.resolve().name.startswith("checkpoint-") else [folder]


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
