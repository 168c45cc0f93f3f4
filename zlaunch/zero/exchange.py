"""Small Python values between ranks. What crosses a network is JSON: a pickle could run a stranger's code."""

import base64
import io
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from PIL import Image

from zlaunch.compat.pytorch import tree_leaves, tree_map_only
from zlaunch.errors import ZlaunchError


def gather(value: Any, group: Any) -> list[Any]:
    """Every rank's value. `group` is one for CPU tensors."""
    everyones: list[Any] = [None] * dist.get_world_size()
    if _is_one_machine():
        dist.all_gather_object(everyones, _on_cpu(value), group)
        return everyones
    own, sizes = _packed(value), torch.empty(len(everyones), dtype=torch.long)
    dist.all_gather(list(sizes.split(1)), torch.tensor([len(own)]), group)
    rows = torch.empty(len(everyones), int(sizes.max()), dtype=torch.uint8)
    dist.all_gather(list(rows), torch.nn.functional.pad(own, (0, rows.shape[1] - len(own))), group)
    return [_unpacked(row[:size]) for row, size in zip(rows, sizes.tolist(), strict=True)]


def from_rank_0(value: Any, group: Any) -> Any:
    if _is_one_machine():
        dist.broadcast_object_list(box := [_on_cpu(value)], 0, group)
        return box[0]
    own = _packed(value if dist.get_rank() == 0 else None)
    dist.broadcast(size := torch.tensor(len(own)), 0, group)
    dist.broadcast(own.resize_(int(size)), 0, group)
    return _unpacked(own)


def _is_one_machine() -> bool:
    """Its ranks listen on loopback alone, and a task may give them any object."""
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")


def _on_cpu(value: Any) -> Any:
    """A pickled CUDA tensor would open a context on its own GPU in every rank that reads it."""
    has_gpu_tensors = any(torch.is_tensor(leaf) and leaf.is_cuda for leaf in tree_leaves(value))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, value) if has_gpu_tensors else value


def _packed(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(encoded(value)).encode()), dtype=torch.uint8).clone()


def _unpacked(packed: torch.Tensor) -> Any:
    return decoded(json.loads(packed.numpy().tobytes()))


def encoded(value: Any) -> Any:
    """As JSON values. Whatever is no scalar becomes a list that starts with the name of its kind."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return ["bytes", base64.b64encode(value).decode()]
        case tuple() if hasattr(value, "_fields"):
            return ["record", type(value).__module__, type(value).__name__, *map(encoded, value)]
        case tuple() | list() | set():
            kind = next(kind for kind in (tuple, list, set) if isinstance(value, kind))
            return [kind.__name__, *map(encoded, value)]
        case dict():
            return ["dict", *map(encoded, value.items())]
        case range():
            return ["range", value.start, value.stop, value.step]
        case Path():
            return ["path", str(value)]
        case torch.Tensor():
            return ["tensor", encoded(safetensors.torch.save({"": value.detach().cpu().contiguous()}))]
        case np.ndarray() | np.generic() if not value.dtype.hasobject:
            np.save(file := io.BytesIO(), value, allow_pickle=False)
            return ["array", encoded(file.getvalue())]
        case Image.Image():
            image = value.convert("RGBA") if value.palette else value
            return ["image", image.mode, encoded(image.size), encoded(image.tobytes())]
    raise ZlaunchError(
        f"A {type(value).__name__} can't go from one machine to another. Use numbers, text, bytes, paths, tensors, "
        "arrays and images, in lists, tuples, named tuples, sets and dicts."
    )


def decoded(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, *parts = value[0], *map(decoded, value[1:])
    match kind:
        case "tuple" | "list" | "set" | "dict":
            return {"tuple": tuple, "list": list, "set": set, "dict": dict}[kind](parts)
        case "bytes":
            return base64.b64decode(*parts)
        case "record":
            return _record(*parts)
        case "range":
            return range(*parts)
        case "path":
            return Path(*parts)
        case "tensor":
            return safetensors.torch.load(*parts)[""]
        case "array":
            return np.load(io.BytesIO(*parts), allow_pickle=False)[()]
        case "picture":
            return Image.frombytes(*parts[:3])
    raise ZlaunchError(f"Another rank sent a value of the unknown kind {str(kind)[:100]}.")


def _record(module: str, name: str, *fields: Any) -> tuple[Any, ...]:
    """It imports nothing, and runs no code of the class."""
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not (isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")):
        raise ZlaunchError(f"The named tuple {name} can't go to another machine. Define it at the top of its file.")
    return tuple.__new__(kind, fields)
