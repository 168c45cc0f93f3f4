"""Joins this process to the job's ranks, and exchanges small Python values between them.

What crosses a network is JSON, since a pickle could run a stranger's code. `torch.load(weights_only=True)` would not do
in its place: it refuses the named tuples, paths, ranges, arrays and images that tasks exchange.
"""

import base64
import io
import json
import os
import sys
from dataclasses import fields, is_dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs, PartialState
from accelerate.commands.config.config_args import load_config_from_file
from PIL import Image

from zlaunch.compat.huggingface import accelerate_on_cpu_ranks
from zlaunch.compat.pytorch import tree_leaves, tree_map_only
from zlaunch.errors import ZlaunchError
from zlaunch.zero import internals

_LONGEST_TIMEOUT = timedelta(days=20)  # about the most milliseconds that 32 bits hold


def catch_up(device: torch.device) -> None:
    """Waits for the collectives queued on a GPU. A rank that ran far ahead of rank 0's disk would time out."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def new_host_group(timeout_seconds: int | None) -> Any:
    """A new group for CPU tensors. Even with no timeout, a rank that dies ends the wait."""
    timeout = _LONGEST_TIMEOUT if timeout_seconds is None else timedelta(seconds=timeout_seconds)
    return dist.new_group(backend="gloo", timeout=timeout)


def ready_for_a_script(device: str, timeout_seconds: int) -> None:
    """Joins the ranks, for code that sets accelerate up by itself."""
    if device == "cpu":
        internals.allow_cpu_ranks()
        accelerate_on_cpu_ranks()
    else:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    timeout = timedelta(seconds=timeout_seconds)
    internals.limit_waits_in_new_groups(timeout)
    deepspeed.init_distributed("gloo" if device == "cpu" else "nccl", auto_mpi_discovery=False, timeout=timeout)


def share_first_gpu(timeout_seconds: int) -> None:
    """Puts all ranks on GPU 0, for the doctor. Call it before `join`, which then keeps this group.

    NCCL refuses two ranks on a GPU, so they talk over gloo. DeepSpeed then copies its tensors through the host.
    gloo itself takes CUDA tensors in the collectives that zlaunch calls: all-reduce, broadcast and all-gather.
    """
    os.environ["LOCAL_RANK"] = "0"
    torch.cuda.set_device(0)
    internals.allow_gloo_on_gpus()
    dist.init_process_group("gloo", timeout=timedelta(seconds=timeout_seconds))


def join(accelerate_config: Path, device: str, timeout_seconds: int) -> Accelerator:
    """Joins the ranks as the run's accelerate config says."""
    config = load_config_from_file(str(accelerate_config))
    timeout = timedelta(seconds=timeout_seconds)
    internals.limit_waits_in_new_groups(timeout)
    internals.import_muon_uncompiled()
    if device == "cpu":
        internals.allow_cpu_ranks()
        # Without these two, accelerate and DeepSpeed each take a CPU rank to be alone.
        PartialState(cpu=True, timeout=timeout)
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False, timeout=timeout)
    else:
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    plugin = DeepSpeedPlugin(
        hf_ds_config=config.deepspeed_config["deepspeed_config_file"],
        zero3_init_flag=config.deepspeed_config["zero3_init_flag"],
    )
    accelerator = Accelerator(deepspeed_plugin=plugin, kwargs_handlers=[InitProcessGroupKwargs(timeout=timeout)])
    if not config.num_processes == accelerator.num_processes == dist.get_world_size():
        raise ZlaunchError(
            f"{accelerate_config} asks for {config.num_processes} ranks, but accelerate sees "
            f"{accelerator.num_processes} and torch {dist.get_world_size()}. Start the job with zlaunch train."
        )
    return accelerator


def all_gather_objects(value: Any, group: Any) -> list[Any]:
    """Every rank's value. `group` is one for CPU tensors."""
    by_rank: list[Any] = [None] * dist.get_world_size()
    if _is_one_machine():
        dist.all_gather_object(by_rank, _on_cpu(value), group)
        return by_rank
    encoded = _encode(value)
    sizes = torch.empty(len(by_rank), dtype=torch.long)
    dist.all_gather(list(sizes.split(1)), torch.tensor([len(encoded)]), group)
    rows = torch.empty(len(by_rank), int(sizes.max()), dtype=torch.uint8)
    dist.all_gather(list(rows), torch.nn.functional.pad(encoded, (0, rows.shape[1] - len(encoded))), group)
    return [_decode(row[:size]) for row, size in zip(rows, sizes.tolist(), strict=True)]


def broadcast_object(value: Any, group: Any) -> Any:
    if _is_one_machine():
        box = [_on_cpu(value)]
        dist.broadcast_object_list(box, 0, group)
        return box[0]
    encoded = _encode(value if dist.get_rank() == 0 else None)
    size = torch.tensor(len(encoded))
    dist.broadcast(size, 0, group)
    dist.broadcast(encoded.resize_(int(size)), 0, group)
    return _decode(encoded)


def _is_one_machine() -> bool:
    """On one machine the ranks listen on loopback alone, so they can pickle any object that a task gives them."""
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")


def _on_cpu(value: Any) -> Any:
    """A pickled CUDA tensor would open a context on its own GPU in every rank that reads it."""
    has_gpu_tensors = any(torch.is_tensor(leaf) and leaf.is_cuda for leaf in tree_leaves(value))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, value) if has_gpu_tensors else value


def _encode(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(to_json(value)).encode()), dtype=torch.uint8).clone()


def _decode(encoded: torch.Tensor) -> Any:
    return from_json(json.loads(encoded.numpy().tobytes()))


def to_json(value: Any) -> Any:
    """Turns a value into JSON values. Whatever is no scalar becomes a list that starts with the name of its kind."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return ["bytes", base64.b64encode(value).decode()]
        case tuple() if hasattr(value, "_fields"):
            return ["record", type(value).__module__, type(value).__name__, *map(to_json, value)]
        case tuple() | list() | set():
            kind = next(kind for kind in (tuple, list, set) if isinstance(value, kind))
            return [kind.__name__, *map(to_json, value)]
        case dict():
            return ["dict", *map(to_json, value.items())]
        case range():
            return ["range", value.start, value.stop, value.step]
        case Path():
            return ["path", str(value)]
        case torch.Tensor():
            return ["tensor", to_json(safetensors.torch.save({"": value.detach().cpu().contiguous()}))]
        case np.ndarray() | np.generic() if not value.dtype.hasobject:
            np.save(file := io.BytesIO(), value, allow_pickle=False)
            return ["array", to_json(file.getvalue())]
        case Image.Image():
            image = value.convert("RGBA") if value.palette else value
            return ["image", image.mode, to_json(image.size), to_json(image.tobytes())]
        case _ if is_dataclass(value) and not isinstance(value, type):
            values = (getattr(value, field.name) for field in fields(value))
            return ["dataclass", type(value).__module__, type(value).__name__, *map(to_json, values)]
    raise ZlaunchError(
        f"A {type(value).__name__} can't go from one machine to another. Use numbers, text, bytes, paths, tensors, "
        "arrays and images, in lists, tuples, named tuples, dataclasses, sets and dicts."
    )


def from_json(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind = value[0]
    parts = [from_json(part) for part in value[1:]]
    match kind:
        case "tuple" | "list" | "set" | "dict":
            return {"tuple": tuple, "list": list, "set": set, "dict": dict}[kind](parts)
        case "bytes":
            return base64.b64decode(*parts)
        case "record":
            return _named_tuple(*parts)
        case "dataclass":
            return _dataclass(*parts)
        case "range":
            return range(*parts)
        case "path":
            return Path(*parts)
        case "tensor":
            return safetensors.torch.load(*parts)[""]
        case "array":
            return np.load(io.BytesIO(*parts), allow_pickle=False)[()]
        case "image":
            return Image.frombytes(*parts[:3])
    raise ZlaunchError(f"Another rank sent a value of the unknown kind {str(kind)[:100]}.")


def _named_tuple(module: str, name: str, *values: Any) -> tuple[Any, ...]:
    kind = _imported(module, name)
    if not (isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")):
        raise ZlaunchError(f"The named tuple {name} can't go to another machine. Define it at the top of its file.")
    return tuple.__new__(kind, values)


def _dataclass(module: str, name: str, *values: Any) -> Any:
    kind = _imported(module, name)
    if not (isinstance(kind, type) and is_dataclass(kind)):
        raise ZlaunchError(f"The dataclass {name} can't go to another machine. Define it at the top of its file.")
    rebuilt = object.__new__(kind)
    for field, value in zip(fields(kind), values, strict=True):
        object.__setattr__(rebuilt, field.name, value)
    return rebuilt


def _imported(module: str, name: str) -> Any:
    """The class that another rank names. Nothing is imported for it, and its constructor is never called."""
    return vars(sys.modules[module]).get(name) if module in sys.modules else None
