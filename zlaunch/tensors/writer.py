"""Writes a stream of tensors as sharded safetensors, holding one tensor at a time, and reads them back.

The safetensors library wants a whole shard in memory. Here the layout is known first, so the headers are written
up front and each tensor goes to its place as it arrives, in any order.

Trained weights are rounded to 16 bits without erasing what they learnt. A base's weights lie on the 16-bit grid, so
rounding to the nearest value undoes any update of less than half a step. Such a tensor is rounded stochastically.
"""

import json
import math
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import xxhash

from zlaunch.errors import ZlaunchError, some_of
from zlaunch.files import draft_of, publish
from zlaunch.tensors.reader import (
    FP8_DTYPES,
    PRECISIONS,
    SAFETENSORS_DTYPES,
    TensorInfo,
    TensorStream,
    UnreadableWeights,
    WeightFiles,
    WeightLayout,
    checksum,
    index_name,
    is_finite,
    raw_bytes,
    size_of,
)

SHARD_BYTES = 5 * 10**9
_LEAST_KEPT = 0.98  # of a tensor's update; below it, the tensor is rounded stochastically
_MEASURED = 1 << 18  # elements
_AT_ONCE = 1 << 16  # few enough to stay in the cache
_EXPONENT_BITS = 0x7F800000  # of an fp32 value
_DTYPE_NAMES = {dtype: name for name, dtype in (SAFETENSORS_DTYPES | FP8_DTYPES).items()}


class VerificationError(ZlaunchError):
    """What was written does not read back, or does not load."""


def save_tensors(
    path: Path,
    layout: WeightLayout,
    stream: TensorStream,
    shard_bytes: float = SHARD_BYTES,
    metadata: dict[str, str] | None = None,
    verbatim: Container[str] = (),
) -> None:
    """Writes the tensors of a result, and verifies them."""
    verify_tensors(path, layout, write_tensors(path, layout, stream, shard_bytes, metadata), verbatim)


def write_tensors(
    path: Path,
    layout: WeightLayout,
    stream: TensorStream,
    shard_bytes: float = SHARD_BYTES,
    metadata: dict[str, str] | None = None,
) -> dict[str, str]:
    """Writes `path`, or its shards and their index, casting to the layout's dtypes. Returns each key's checksum."""
    shards = _split(layout, shard_bytes)
    places: dict[str, tuple[Path, int]] = {}
    for number, shard in enumerate(shards, 1):
        file = path.with_stem(f"{path.stem}-{number:05}-of-{len(shards):05}") if len(shards) > 1 else path
        places |= {key: (file, offset) for key, offset in _write_header(file, shard, metadata or {}).items()}
    if len(shards) > 1:
        index = {"metadata": {"total_size": size_of(layout)}, "weight_map": {k: f.name for k, (f, _) in places.items()}}
        path.with_name(index_name(path.name)).write_text(json.dumps(index, indent=2) + "\n")

    checksums: dict[str, str] = {}
    for key, tensor in stream:
        if key not in layout or key in checksums:
            raise ZlaunchError(f"Saving {path} met {key}, which it did not expect or already has.")
        if tensor.shape != layout[key].shape:
            raise ZlaunchError(f"Saving {path} met {key} with shape {tuple(tensor.shape)}, not {layout[key].shape}.")
        tensor = tensor.to("cpu", layout[key].dtype).contiguous()
        file, offset = places[key]
        with file.open("r+b") as opened:
            opened.seek(offset)
            opened.write(raw_bytes(tensor))
        checksums[key] = checksum(tensor)
    if missing := sorted(layout.keys() - checksums.keys()):
        raise ZlaunchError(f"Saving {path} never got {some_of(missing)}.")
    return checksums


def verify_tensors(path: Path, layout: WeightLayout, checksums: dict[str, str], verbatim: Container[str] = ()) -> None:
    """Reads `path` or its shards back. The `verbatim` keys, such as a source's masks, may hold infinities."""
    try:
        saved = WeightFiles(path.parent, (path.name,))
    except UnreadableWeights as error:
        raise VerificationError(str(error)) from error
    if differing := sorted(saved.layout.keys() ^ layout.keys()):
        raise VerificationError(f"these keys are missing or not expected: {some_of(differing)}")
    for key, expected in layout.items():
        tensor = saved.read(key)
        if TensorInfo.of(tensor) != expected:
            raise VerificationError(f"{key} is {TensorInfo.of(tensor)}, not {expected}")
        if checksum(tensor) != checksums[key]:
            raise VerificationError(f"{key} reads back with other values than were written")
        if key not in verbatim and not is_finite(tensor):
            raise VerificationError(f"{key} holds NaN or infinity as {expected.dtype}")


@contextmanager
def staged(final: Path, is_folder: bool = True) -> Iterator[Path]:
    """Yields a new folder or file, and renames it to `final` if the block ends well. Otherwise it is kept as it is."""
    draft = draft_of(final)
    try:
        if is_folder:
            draft.mkdir(parents=True)
        yield draft
        if final.is_file():
            raise FileExistsError(f"{final} exists")
        publish(draft, final, durable=True)
    except VerificationError as error:
        raise ZlaunchError(f"{final} failed its check: {error}. What was written is kept in {draft}.") from error
    except OSError as error:
        raise ZlaunchError(f"Writing {final} failed: {error}. What was written is kept in {draft}.") from error


def may_erase(value: torch.Tensor, dtype: torch.dtype, trained_in: str | None = None) -> bool:
    """Whether saving in `dtype` could lose something that the model, which computed in `trained_in`, made use of.

    Weights that trained in the saved type round to the nearest value, since that is the model whose loss was reported.
    """
    return value.is_floating_point() and dtype.itemsize < value.itemsize and dtype != PRECISIONS.get(trained_in or "")


def rounded(value: torch.Tensor, start: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """`value` in `dtype`, where training began at `start`. `name` is the seed, so equal weights give equal files."""
    value = value.cpu()
    if share_kept(value, start, dtype) >= _LEAST_KEPT:
        return value.to(dtype)
    return _stochastic(value, dtype, name)


def rounded_without_start(values: TensorStream, layout: WeightLayout, trained_in: str | None = None) -> TensorStream:
    """Rounds weights whose start is not known. Those that crowd around the grid began there and moved little."""
    for key, value in values:
        dtype = layout[key].dtype
        if may_erase(value, dtype, trained_in) and _hugs_the_grid(value.cpu(), dtype):
            # The shape is the seed, since the copies of a tied tensor must stay equal.
            value = _stochastic(value.cpu(), dtype, str(list(value.shape)))
        yield key, value


def share_kept(value: torch.Tensor, start: torch.Tensor, dtype: torch.dtype) -> float:
    """The share of the update's size that survives rounding to the nearest value, on a sample of the elements."""
    value = _sample(value)
    start = _sample(start)
    update = value - start
    # From a start that is off the grid, rounding errs as often with the update as against it.
    lost = ((value - value.to(dtype)) * update.sign())[start == start.to(dtype)]
    return 1 - float(lost.sum() / update.abs().sum()) if update.any() else 1.0


def _split(layout: WeightLayout, shard_bytes: float) -> list[WeightLayout]:
    """Unlike huggingface_hub's, it keeps an oversized tensor in its place, and gives an empty layout a file."""
    shards: list[WeightLayout] = [{}]
    filled = 0
    for key, info in layout.items():
        if shards[-1] and filled + info.nbytes > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][key] = info
        filled += info.nbytes
    return shards


def _write_header(file: Path, shard: WeightLayout, metadata: dict[str, str]) -> dict[str, int]:
    """Returns the position in the file of each tensor's first byte."""
    entries = {}
    starts = {}
    end = 0
    # Widest types first, so that every tensor is aligned.
    for key, info in sorted(shard.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[key] = end
        end += info.nbytes
        entries[key] = {"dtype": _DTYPE_NAMES[info.dtype], "shape": info.shape, "data_offsets": (starts[key], end)}
    header = json.dumps({"__metadata__": {"format": "pt"} | metadata} | entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    file.write_bytes(len(header).to_bytes(8, "little") + header)
    return {key: 8 + len(header) + start for key, start in starts.items()}


def _hugs_the_grid(value: torch.Tensor, dtype: torch.dtype) -> bool:
    """Values that ignore the grid lie a quarter of a step from it on average, give or take 0.144 each."""
    steps, _ = _in_steps(_sample(value), dtype)
    distances = (steps - steps.round()).abs()
    return bool(distances.mean() < 0.24 - 4 * 0.144 / math.sqrt(len(distances) or 1))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    stride = math.ceil(tensor.numel() / _MEASURED) | 1  # An even one would miss most columns.
    return tensor.flatten()[::stride].float()


def _stochastic(value: torch.Tensor, dtype: torch.dtype, seed: str) -> torch.Tensor:
    """One of each value's two neighbours, with odds that make the expected result the value itself."""
    generator = np.random.SFC64(xxhash.xxh32_intdigest(seed.encode()))  # It is several times as fast as torch's.
    result = torch.empty(value.shape, dtype=dtype)
    for part, place in zip(value.detach().flatten().split(_AT_ONCE), result.view(-1).split(_AT_ONCE), strict=True):
        draws = torch.from_numpy(generator.random_raw(math.ceil(len(part) / 4)).view(np.uint16)[: len(part)])
        steps, scale = _in_steps(part.float(), dtype)
        below = steps.floor()
        goes_up = steps.sub_(below).add_(draws.float(), alpha=2**-16).floor_()
        place.copy_(below.add_(goes_up).mul_(torch.finfo(dtype).eps).mul_(scale))
    return result


def _in_steps(value: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Each fp32 value in steps of the grid, and its scale: the power of two, of which a step is the share `eps`."""
    grid = torch.finfo(dtype)
    scale = (value.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=grid.tiny)
    return (value / scale).div_(grid.eps), scale
