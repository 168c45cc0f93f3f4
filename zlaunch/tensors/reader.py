"""Reads weight files, safetensors or pickles, one tensor at a time, and says why a file can't be read.

Inside `shapes_only`, a model is known by its tensors' shapes alone: no weight is downloaded or read.
"""

import itertools
import json
import math
import pickle
import zipfile
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import xxhash
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from zlaunch.errors import ZlaunchError, in_one_line

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
# These mean nothing without their scales, so only a reader that applies those may see them.
FP8_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
# A pipeline is often downloaded in its 16-bit variant alone.
MODEL_FILES = ("model.safetensors", "pytorch_model.bin", "model.fp16.safetensors", "model.bf16.safetensors")
DIFFUSERS_FILES = tuple(f"diffusion_pytorch_model.{name.partition('.')[2]}" for name in MODEL_FILES)
LORA_FILE = "pytorch_lora_weights.safetensors"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


class UnreadableWeights(ZlaunchError):
    """Weight files can't be read. The message is a clause, for the caller to build a sentence around."""


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorInfo":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


WeightLayout = dict[str, TensorInfo]
TensorStream = Iterable[tuple[str, torch.Tensor]]


class TensorReader(Protocol):
    """Anything that lists named tensors, and reads them one at a time."""

    @property
    def layout(self) -> WeightLayout: ...

    def read(self, key: str, /) -> torch.Tensor: ...


class WeightSource(Protocol):
    """A model's weight files, or a view of them."""

    files: list[Path]
    layout: WeightLayout

    def read(self, key: str) -> torch.Tensor: ...


def streamed(weights: TensorReader) -> TensorStream:
    return ((key, weights.read(key)) for key in weights.layout)


def split_buffers(trained: TensorStream, parameters: Container[str]) -> tuple[dict[str, torch.Tensor], TensorStream]:
    """Splits a stream of trained tensors into the buffers, with which it begins, and the rest."""
    buffers: dict[str, torch.Tensor] = {}
    stream = iter(trained)
    for name, value in stream:
        if name in parameters:
            return buffers, itertools.chain([(name, value)], stream)
        buffers[name] = value
    return buffers, ()


def size_of(layout: WeightLayout) -> int:
    return sum(info.nbytes for info in layout.values())


def cast_layout(layout: WeightLayout, dtype: torch.dtype | None, spared: Container[str] = ()) -> WeightLayout:
    """The layout with its floating-point tensors in `dtype`, if there is one."""
    floats = [key for key, info in layout.items() if info.dtype.is_floating_point and key not in spared]
    return layout | {key: layout[key]._replace(dtype=dtype) for key in floats if dtype}


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data


def checksum(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(raw_bytes(tensor))


def is_finite(tensor: torch.Tensor) -> bool:
    # The extremes show any NaN or infinity, with no second tensor of the same size.
    return not tensor.numel() or not tensor.is_floating_point() or all(map(math.isfinite, tensor.aminmax()))


@dataclass
class KnownShapes:
    """What `shapes_only` has learned about weights that are not on this machine."""

    layouts: dict[Path, WeightLayout] = field(default_factory=dict)  # by folder, from the headers on the hub
    assumed: set[Path] = field(default_factory=set)  # folders with no headers, whose shapes come from their config
    to_download: dict[tuple[str, str], int] = field(default_factory=dict)  # the bytes of each repository's file


_KNOWN_SHAPES: ContextVar[KnownShapes | None] = ContextVar("known_shapes", default=None)


def known_shapes() -> KnownShapes | None:
    """The state of the enclosing `shapes_only`, or None where the weights themselves are wanted."""
    return _KNOWN_SHAPES.get()


@contextmanager
def shapes_only() -> Iterator[KnownShapes]:
    shapes = KnownShapes()
    token = _KNOWN_SHAPES.set(shapes)
    try:
        yield shapes
    finally:
        _KNOWN_SHAPES.reset(token)


class WeightFiles:
    """The weight files of one folder: those that the stock loader would choose among `names`, or `exactly` those."""

    def __init__(
        self, folder: Path, names: tuple[str, ...] = MODEL_FILES, exactly: bool = False, allows_fp8: bool = False
    ) -> None:
        self.layout: WeightLayout = {}
        self.files: list[Path] = []
        self._file_of: dict[str, Path] = {}
        self._list(folder, names, exactly)
        refused = {} if allows_fp8 else {dtype: name for name, dtype in FP8_DTYPES.items()}
        for key, info in self.layout.items():
            if info.dtype in refused:
                raise UnreadableWeights(f"{key} is stored as {refused[info.dtype]}, a quantized type")

    def read(self, key: str) -> torch.Tensor:
        return self.read_all([key])[key]

    def read_all(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        """Reads several tensors, and opens each file once."""
        tensors: dict[str, torch.Tensor] = {}
        for path, own in itertools.groupby(sorted(keys, key=self._file_of.__getitem__), self._file_of.__getitem__):
            # No mapping stays open: its pages would count against this process until the whole model had been read.
            if path.suffix in PICKLE_SUFFIXES:
                stored = _unpickled(path)
                tensors |= {key: stored[key].clone() for key in own}
            else:
                with safe_open(path, "pt", backend="pread") as file:
                    tensors |= {key: file.get_tensor(key) for key in own}
        return tensors

    def _list(self, folder: Path, names: tuple[str, ...], exactly: bool) -> None:
        shapes = None if exactly else known_shapes()
        if shapes and folder in shapes.layouts:
            self.layout = dict(shapes.layouts[folder])
            return
        if shapes and not has_weights(folder, names) and not _is_half_copied(folder, names):
            shapes.assumed.add(folder)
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
                cause = in_one_line(error)
                raise UnreadableWeights(f"{name} is missing, cut short or not plain weights ({cause})") from error
            self.layout |= layout
            self._file_of |= dict.fromkeys(layout, folder / name)


def weight_files(folder: Path, present: Container[str], names: tuple[str, ...]) -> list[str]:
    """The files that the stock loader would read, given the names that are `present`. Indexes are in `folder`."""
    for name in names:
        if name in present:
            return [name]
        if (index := index_name(name)) in present:
            return sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))
    raise UnreadableWeights(f"it has no {' or '.join(names[:2])}")


def has_weights(folder: Path, names: tuple[str, ...]) -> bool:
    return all(_shards_present(folder, names))


def _is_half_copied(folder: Path, names: tuple[str, ...]) -> bool:
    """Whether the folder has only some of its shards. In the hub's cache, `train` would fetch the rest."""
    return any(_shards_present(folder, names)) and not folder.is_relative_to(constants.HF_HUB_CACHE)


def _shards_present(folder: Path, names: tuple[str, ...]) -> list[bool]:
    try:
        return [(folder / name).exists() for name in weight_files(folder, {p.name for p in folder.glob("*")}, names)]
    except UnreadableWeights:
        return [False]


def tensor_info(key: str, shape: Sequence[int], dtype: str) -> TensorInfo:
    """Converts an entry of a safetensors header."""
    if not (known := SAFETENSORS_DTYPES.get(dtype) or FP8_DTYPES.get(dtype)):
        raise UnreadableWeights(f"{key} is stored as {dtype}, a quantized type")
    return TensorInfo(tuple(shape), known)


def index_name(name: str) -> str:
    stem, *variant, suffix = name.split(".")
    return ".".join([stem, suffix, "index", *variant, "json"])


def header_of(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return dict(json.loads(file.read(int.from_bytes(file.read(8), "little"))))


def file_fault(path: Path) -> str | None:
    """A sentence that says what is wrong with a weight file, if anything is. No tensor is read."""
    if not path.is_file():
        return f"{path.name} is missing."
    with path.open("rb") as file:
        start = file.read(200)
    size = path.stat().st_size
    if start.startswith(b"version https://git-lfs"):
        return f"{path.name} is a Git LFS pointer of {size} bytes, not the weights. `git lfs pull` fetches those."
    if not start.strip(b"\0"):
        return f"{path.name} {'begins with nothing but zeros' if size else 'is empty'}: its writing never finished."
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return f"{path.name} is a web page, not the weights. Download it again."
    if path.suffix.lower() in PICKLE_SUFFIXES:
        is_cut = start.startswith(b"PK") and not zipfile.is_zipfile(path)
        return f"{path.name} is truncated, as by a kill, a full disk or a broken copy." if is_cut else None
    return _safetensors_fault(path, start, size)


def _safetensors_fault(path: Path, start: bytes, size: int) -> str | None:
    length = int.from_bytes(start[:8], "little")
    if start[8:].startswith(b'{},"__metadata__"'):
        return (
            f"{path.name} is {size} bytes and holds no tensors, under a header that is not JSON "
            "(InvalidHeaderDeserialization). An empty state dict was saved: under ZeRO-3 the weights were not gathered."
        )
    if length > MAX_HEADER_BYTES:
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


def _unpickled(path: Path) -> dict[str, torch.Tensor]:
    return torch.load(path, "cpu", weights_only=True, mmap=True) if zipfile.is_zipfile(path) else _read_whole(path)


@lru_cache(maxsize=1)
def _read_whole(path: Path) -> dict[str, torch.Tensor]:
    """Loads a file from before torch 1.6, which can't be memory-mapped."""
    return torch.load(path, "cpu", weights_only=True)


def _layout_of(path: Path) -> WeightLayout:
    if path.suffix in PICKLE_SUFFIXES:
        return {key: TensorInfo.of(tensor) for key, tensor in _unpickled(path).items()}
    layout = {}
    with safe_open(path, "pt", backend="pread") as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            entry = file.get_slice(key)
            layout[key] = tensor_info(key, entry.get_shape(), entry.get_dtype())
    return layout
