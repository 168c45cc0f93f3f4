"""The vocabulary of weight streams."""

import itertools
import math
from collections.abc import Container, Iterable
from typing import NamedTuple, Protocol

import torch
import xxhash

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


Layout = dict[str, TensorInfo]
Stream = Iterable[tuple[str, torch.Tensor]]


class Weights(Protocol):
    """Named tensors that are read one at a time."""

    @property
    def layout(self) -> Layout: ...

    def read(self, key: str, /) -> torch.Tensor: ...


def streamed(weights: Weights) -> Stream:
    return ((key, weights.read(key)) for key in weights.layout)


def split_buffers(trained: Stream, parameters: Container[str]) -> tuple[dict[str, torch.Tensor], Stream]:
    """A stream of what has trained begins with the buffers. Returns those, and the rest of it."""
    buffers: dict[str, torch.Tensor] = {}
    stream = iter(trained)
    for name, value in stream:
        if name in parameters:
            return buffers, itertools.chain([(name, value)], stream)
        buffers[name] = value
    return buffers, ()


def size_of(layout: Layout) -> int:
    return sum(info.nbytes for info in layout.values())


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data


def checksum(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(raw_bytes(tensor))


def is_finite(tensor: torch.Tensor) -> bool:
    # The extremes show any NaN or infinity, with no second tensor of the same size.
    return not tensor.numel() or not tensor.is_floating_point() or all(map(math.isfinite, tensor.aminmax()))
