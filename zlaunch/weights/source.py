"""Reads a folder's weight files one tensor at a time."""

import json
import pickle
import zipfile
from collections.abc import Container, Sequence
from functools import lru_cache
from pathlib import Path

import torch
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from zlaunch.errors import ZlaunchError
from zlaunch.weights.outline import outlines
from zlaunch.weights.tensors import SAFETENSORS_DTYPES, Layout, TensorInfo

# A pipeline is often downloaded in its 16-bit variant alone.
MODEL_FILES = ("model.safetensors", "pytorch_model.bin", "model.fp16.safetensors", "model.bf16.safetensors")
DIFFUSERS_FILES = tuple(f"diffusion_pytorch_model.{name.partition('.')[2]}" for name in MODEL_FILES)
LORA_FILE = "pytorch_lora_weights.safetensors"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


class UnreadableWeights(ZlaunchError):
    pass


def weight_files(folder: Path, present: Container[str], names: tuple[str, ...] = MODEL_FILES) -> list[str]:
    """The files that the stock loader would read, given the names that are `present`. Indexes are in `folder`."""
    for name in names:
        if name in present:
            return [name]
        if (index := index_name(name)) in present:
            return sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))
    raise UnreadableWeights(f"it has no {' or '.join(names[:2])}")


def has_weights(folder: Path, names: tuple[str, ...]) -> bool:
    try:
        return all((folder / name).exists() for name in weight_files(folder, {p.name for p in folder.glob("*")}, names))
    except UnreadableWeights:
        return False


def tensor_info(key: str, shape: Sequence[int], dtype: str) -> TensorInfo:
    """Of an entry in a safetensors header."""
    if dtype not in SAFETENSORS_DTYPES:
        raise UnreadableWeights(f"{key} is stored as {dtype}, a quantized type")
    return TensorInfo(tuple(shape), SAFETENSORS_DTYPES[dtype])


def index_name(name: str) -> str:
    stem, *variant, suffix = name.split(".")
    return ".".join([stem, suffix, "index", *variant, "json"])


class Source:
    def __init__(self, folder: Path, names: tuple[str, ...] = MODEL_FILES, exactly: bool = False) -> None:
        """Reads the files that the stock loader would choose by `names`, or `exactly` those."""
        self.layout: Layout = {}
        self._files: dict[str, Path] = {}
        self.files: list[Path] = []
        found = None if exactly else outlines()
        if found and folder in found.layouts:
            self.layout = dict(found.layouts[folder])
            return
        if found and not has_weights(folder, names) and not _is_half_copied(folder, names):
            found.assumed.add(folder)
            return
        chosen = names if exactly else weight_files(folder, {path.name for path in folder.iterdir()}, names)
        self.files = [folder / name for name in chosen]
        for name in chosen:
            try:
                layout = _layout_of(folder / name)
            except (pickle.UnpicklingError, AttributeError, LookupError, ValueError) as error:
                raise UnreadableWeights(
                    f"{name} is not plain weights, and other Python objects are not loaded"
                ) from error
            except (OSError, EOFError, RuntimeError, SafetensorError) as error:
                cause = str(error).partition("\n")[0]
                raise UnreadableWeights(f"{name} is missing, cut short or not plain weights ({cause})") from error
            self.layout |= layout
            self._files |= dict.fromkeys(layout, folder / name)

    def read(self, key: str) -> torch.Tensor:
        # No mapping stays open: its pages would count against this process until the whole model had been read.
        path = self._files[key]
        if path.suffix in PICKLE_SUFFIXES:
            return _unpickled(path)[key].clone()
        with safe_open(path, "pt", backend="pread") as file:
            return file.get_tensor(key)


def _is_half_copied(folder: Path, names: tuple[str, ...]) -> bool:
    """Whether it has only some of its shards. In the hub's cache, `train` would fetch the rest."""
    try:
        shards = weight_files(folder, {path.name for path in folder.glob("*")}, names)
    except UnreadableWeights:
        return False
    return any((folder / name).exists() for name in shards) and not folder.is_relative_to(constants.HF_HUB_CACHE)


def _unpickled(path: Path) -> dict[str, torch.Tensor]:
    return torch.load(path, "cpu", weights_only=True, mmap=True) if zipfile.is_zipfile(path) else _read_whole(path)


@lru_cache(maxsize=1)
def _read_whole(path: Path) -> dict[str, torch.Tensor]:
    """Files from before torch 1.6 can't be mapped."""
    return torch.load(path, "cpu", weights_only=True)


def _layout_of(path: Path) -> Layout:
    if path.suffix in PICKLE_SUFFIXES:
        return {key: TensorInfo.of(tensor) for key, tensor in _unpickled(path).items()}
    layout = {}
    with safe_open(path, "pt", backend="pread") as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            entry = file.get_slice(key)
            layout[key] = tensor_info(key, entry.get_shape(), entry.get_dtype())
    return layout
