"""The quantization schemes: how a matrix, or a stack of them, becomes codes and scales, and back.

Each matrix is packed by itself, into one row of `codes` and one row of `scales`. Codes are bytes whatever they stand
for, since every collective can carry those.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch

from zlaunch.tensors.reader import TensorInfo

Shape = Sequence[int]

_CHUNK = 1 << 26  # weights that are converted at once, which bounds the memory of the steps in between
_CODE_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "fp8 e5m2": torch.float8_e5m2}
_FP4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_FP4_PAIRS = [(low, high) for high in _FP4 for low in _FP4]  # by the byte that holds them


class Packed(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor


@dataclass(frozen=True)
class Scheme(ABC):
    """A subclass converts stacks, of shape (matrices, rows, columns)."""

    name: str

    bits = 8
    working_bytes = 16  # for each weight that is being quantized
    scale_type = torch.float32

    def layout(self, shape: Shape) -> tuple[TensorInfo, TensorInfo]:
        """The codes and the scales of a weight of this shape."""
        matrices, rows, columns = _stacked(shape)
        codes = TensorInfo((matrices, math.ceil(rows * columns * self.bits / 8)), torch.uint8)
        return codes, TensorInfo((matrices, self._blocks_in(rows, columns)), self.scale_type)

    def packed(self, codes: torch.Tensor, scales: torch.Tensor, shape: Shape) -> Packed:
        """Codes and scales that are in the right order, in the shapes of `layout`."""
        return Packed(codes.reshape(math.prod(shape[:-2]), -1), scales.reshape(math.prod(shape[:-2]), -1))

    def quantize(self, weight: torch.Tensor, device: str) -> Packed:
        """Converts on `device`, which never holds more than a chunk of the weight."""
        chunks = weight.reshape(_stacked(weight.shape)).split(self._matrices_at_once(weight.shape))
        return Packed(*map(torch.cat, zip(*(self._quantize(chunk.to(device)) for chunk in chunks), strict=True)))

    def quantizing_bytes(self, shape: Shape) -> int:
        """What `quantize` holds on the device beside its result: a chunk, and the fp32 copies that it makes of that."""
        matrices, rows, columns = _stacked(shape)
        return min(matrices, self._matrices_at_once(shape)) * rows * columns * self.working_bytes

    def dequantize(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return torch.ops.zlaunch.dequantize(*packed, self._description, shape, dtype)

    @abstractmethod
    def can_join(self, shape: Shape) -> bool:
        """Whether packed matrices of this shape, end to end, are the packed matrix that has all their rows."""

    @abstractmethod
    def _blocks_in(self, rows: int, columns: int) -> int: ...

    @abstractmethod
    def _dequantize(self, packed: Packed, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor: ...

    def _quantize(self, stack: torch.Tensor) -> Packed:
        raise NotImplementedError(f"{self.name} is only read")

    def _matrices_at_once(self, shape: Shape) -> int:
        return max(1, _CHUNK // math.prod(shape[-2:]))

    @cached_property
    def _description(self) -> str:
        return json.dumps([type(self).__name__, *astuple(self)])


@dataclass(frozen=True)
class FourBit(Scheme):
    """bitsandbytes' nf4 and fp4, with a scale for each run of `block` weights. As an extra, it is imported late."""

    block: int = 64
    dtype: str | None = None  # the type that a stored weight's state names, to which bitsandbytes rounds it

    bits = 4
    working_bytes = 4

    def can_join(self, shape: Shape) -> bool:
        return math.prod(shape[-2:]) % self.block == 0

    def _blocks_in(self, rows: int, columns: int) -> int:
        return math.ceil(rows * columns / self.block)

    def _matrices_at_once(self, shape: Shape) -> int:
        return super()._matrices_at_once(shape) if self.can_join(shape) else 1

    def _quantize(self, stack: torch.Tensor) -> Packed:
        from bitsandbytes.functional import quantize_4bit

        codes, state = quantize_4bit(stack.flatten(0, 1).contiguous(), blocksize=self.block, quant_type=self.name)
        return Packed(codes.view(len(stack), -1), state.absmax.view(len(stack), -1))

    def _dequantize(self, packed: Packed, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        shape = torch.Size([len(packed.codes) * rows, columns])
        rounded_to = getattr(torch, self.dtype) if self.dtype else dtype
        state = QuantState(packed.scales.flatten(), shape, blocksize=self.block, quant_type=self.name, dtype=rounded_to)
        return dequantize_4bit(packed.codes.view(-1, 1), state).to(dtype)


@dataclass(frozen=True)
class EightBit(Scheme):
    """int8 or fp8 values, times a scale for each block of `height` rows and `width` columns. None stands for all."""

    height: int | None
    width: int | None

    def can_join(self, shape: Shape) -> bool:
        return self.height is not None and shape[-2] % self.height == 0

    def _blocks_in(self, rows: int, columns: int) -> int:
        return math.ceil(rows / (self.height or rows)) * math.ceil(columns / (self.width or columns))

    def _quantize(self, stack: torch.Tensor) -> Packed:
        code_type = _CODE_TYPES[self.name]
        most = torch.finfo(code_type).max if code_type.is_floating_point else torch.iinfo(code_type).max
        blocks = self._in_blocks(stack.float())
        largest = blocks.abs().amax((2, 4), keepdim=True)
        factors = torch.where(largest > 0, most / largest, 1)
        values = self._joined(blocks * factors, *stack.shape[1:]).clamp(-most, most)
        codes = (values if code_type.is_floating_point else values.round()).to(code_type)
        return Packed(codes.view(torch.uint8).flatten(1), (1 / factors).flatten(1))

    def _dequantize(self, packed: Packed, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        # A code is exact in 16 bits, and the product is taken in fp32, so the weight is rounded only once.
        blocks = self._in_blocks(packed.codes.view(_CODE_TYPES[self.name]).view(-1, rows, columns).to(dtype))
        blocks.mul_(packed.scales.view(len(blocks), blocks.shape[1], 1, blocks.shape[3], 1))
        return self._joined(blocks, rows, columns)

    def _in_blocks(self, stack: torch.Tensor) -> torch.Tensor:
        """Gives the shape (matrices, blocks, height, blocks, width). Zeros fill the blocks at the edges."""
        _, rows, columns = stack.shape
        height = min(self.height or rows, rows)
        width = min(self.width or columns, columns)
        if rows % height or columns % width:
            stack = torch.nn.functional.pad(stack, (0, -columns % width, 0, -rows % height))
        return stack.unflatten(2, (-1, width)).unflatten(1, (-1, height))

    def _joined(self, blocks: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        return blocks.flatten(3).flatten(1, 2)[:, :rows, :columns]


@dataclass(frozen=True)
class Mxfp4(Scheme):
    """gpt-oss's experts: fp4 values, times a power of two for each 32 of a column."""

    bits = 4
    scale_type = torch.uint8
    block = 32

    def can_join(self, shape: Shape) -> bool:
        return False

    def _blocks_in(self, rows: int, columns: int) -> int:
        return rows * columns // self.block

    def _dequantize(self, packed: Packed, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        """transformers' own function would make the host wait for the GPU."""
        pairs = torch.tensor(_FP4_PAIRS, dtype=dtype).to(packed.codes.device, non_blocking=True)
        blocks = torch.nn.functional.embedding(packed.codes.int(), pairs).view(-1, self.block)
        blocks.mul_((packed.scales.view(-1, 1).float() - 127).exp2())
        return blocks.view(-1, columns, rows).mT


class Packing(NamedTuple):
    """How one weight is to be kept. Without `read`, which gives its stored codes and scales, it is quantized."""

    scheme: Scheme
    read: Callable[[], Packed] | None = None


# The choices of `model.quantize`. They round as bitsandbytes does, and as transformers' FineGrainedFP8Config does.
SCHEMES: dict[str, Scheme] = {
    "nf4": FourBit("nf4"),
    "int8": EightBit("int8", 1, None),
    "fp8": EightBit("fp8", 128, 128),
}


def _stacked(shape: Shape) -> tuple[int, int, int]:
    return math.prod(shape[:-2]), shape[-2], shape[-1]


@cache
def _described_by(description: str) -> Scheme:
    kind, *fields = json.loads(description)
    return {scheme.__name__: scheme for scheme in Scheme.__subclasses__()}[kind](*fields)


# As one operator with a known shape, it takes no arithmetic when the plan traces a model.
torch.library.define(
    "zlaunch::dequantize", "(Tensor codes, Tensor scales, str scheme, int[] shape, ScalarType dtype) -> Tensor"
)


@torch.library.impl("zlaunch::dequantize", "default")
def _dequantize(
    codes: torch.Tensor, scales: torch.Tensor, description: str, shape: Shape, dtype: torch.dtype
) -> torch.Tensor:
    scheme = _described_by(description)
    matrices, rows, columns = _stacked(shape)
    step = scheme._matrices_at_once(shape)
    if matrices <= step:
        return scheme._dequantize(Packed(codes, scales), rows, columns, dtype).reshape(shape).contiguous()
    weight = codes.new_empty((matrices, rows, columns), dtype=dtype)
    for part, *packed in zip(weight.split(step), codes.split(step), scales.split(step), strict=True):
        part.copy_(scheme._dequantize(Packed(*packed), rows, columns, dtype).view_as(part))
    return weight.view(shape)


@torch.library.register_fake("zlaunch::dequantize")
def _dequantized_shape(
    codes: torch.Tensor, _scales: torch.Tensor, _description: str, shape: Shape, dtype: torch.dtype
) -> torch.Tensor:
    return codes.new_empty(shape, dtype=dtype)
