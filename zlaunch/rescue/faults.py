"""What can be wrong with a file of weights, and with the tensors in it. Each fault is a sentence."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from zlaunch.errors import some_of
from zlaunch.weights.source import PICKLE_SUFFIXES
from zlaunch.weights.tensors import Weights, is_finite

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
