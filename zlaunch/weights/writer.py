"""Writes a stream of tensors as sharded safetensors, holding one tensor at a time.

The safetensors library wants a whole shard in memory. Here the layout is known first, so the headers are written
up front and each tensor goes to its place as it arrives, in any order.
"""

import json
from pathlib import Path

from zlaunch.errors import ZlaunchError, some_of
from zlaunch.weights.source import index_name
from zlaunch.weights.tensors import SAFETENSORS_DTYPES, Layout, Stream, checksum, raw_bytes, size_of

SHARD_BYTES = 5 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}


def write_tensors(
    path: Path, layout: Layout, stream: Stream, shard_bytes: float = SHARD_BYTES, metadata: dict[str, str] | None = None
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


def _split(layout: Layout, shard_bytes: float) -> list[Layout]:
    shards: list[Layout] = [{}]
    filled = 0
    for key, info in layout.items():
        if shards[-1] and filled + info.nbytes > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][key] = info
        filled += info.nbytes
    return shards


def _write_header(file: Path, shard: Layout, metadata: dict[str, str]) -> dict[str, int]:
    """Returns the position in the file of each tensor's first byte."""
    entries, starts, end = {}, {}, 0
    # Widest types first, so that every tensor is aligned.
    for key, info in sorted(shard.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[key], end = end, end + info.nbytes
        entries[key] = {"dtype": _DTYPE_NAMES[info.dtype], "shape": info.shape, "data_offsets": (starts[key], end)}
    header = json.dumps({"__metadata__": {"format": "pt"} | metadata} | entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    file.write_bytes(len(header).to_bytes(8, "little") + header)
    return {key: 8 + len(header) + start for key, start in starts.items()}
