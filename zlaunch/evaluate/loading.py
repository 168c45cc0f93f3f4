"""Loads a task's models into one process, with the values and types that the engine would give them.

Blocks that the first GPU has no room for go to the other GPUs, and then stay in RAM between their calls.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn

from zlaunch.models.component import Root
from zlaunch.progress import Progress
from zlaunch.tasks.base import CPU, Task
from zlaunch.tensors.reader import PRECISIONS

WEIGHTS_SHARE = 0.7  # of a GPU's free memory; the rest is for activations and the KV cache

Readers = Mapping[str, Callable[[], torch.Tensor]]  # by a tensor's name in `Root`


def load(task: Task, trained: Readers, device: torch.device, progress: Progress) -> None:
    """Gives every tensor its value, and puts the models in eval mode. The `trained` ones replace the task's own."""
    root = Root(task.components)
    blocks = [block for component in task.components.values() for block in component.blocks(root)]
    homes = _homes(root, blocks, device) if device.type == "cuda" else {}
    if in_ram := list(homes.values()).count(CPU):
        progress.note(
            f"The GPUs have no room for {in_ram} of {len(blocks)} blocks, so those stay in RAM. That is slow."
        )
    places: dict[torch.Tensor, torch.device] = {}
    for block, home in homes.items():
        places |= dict.fromkeys(block.parameters() if home == CPU else _tensors(block), home)

    names = {tensor: name for name, tensor in (*root.named_parameters(), *root.named_buffers())}
    owners = {tensor: one for one in reversed(task.components.values()) for tensor in _tensors(one.module)}
    for done, (tensor, name) in enumerate(names.items(), 1):
        origins = owners[tensor].origins
        if name in trained:
            value = trained[name]()
        else:
            value = owners[tensor].read(origins[tensor]) if tensor in origins else tensor.data
        is_new = tensor.requires_grad and tensor not in origins
        dtype = PRECISIONS[task.spec.train.precision] if is_new else tensor.dtype
        tensor.data = value.to(places.get(tensor, device), dtype).contiguous()
        progress.advance(done, len(names))

    for block, home in homes.items():
        if home == CPU:
            _fetch_for_each_call(block, device)
        elif home != device:
            add_hook_to_module(block, AlignDevicesHook(home, io_same_device=True))
    root.eval()


def _homes(root: Root, blocks: list[nn.Module], first: torch.device) -> dict[nn.Module, torch.device]:
    """Where each block's weights stay. All other weights are on the first GPU."""
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    homes = {}
    home = next(gpus)
    room = WEIGHTS_SHARE * torch.cuda.mem_get_info(first)[0] - _bytes(root) + sum(map(_bytes, blocks))
    for block in blocks:
        while home != CPU and room < _bytes(block):
            home = next(gpus, CPU)
            room = 0 if home == CPU else WEIGHTS_SHARE * torch.cuda.mem_get_info(home)[0]
        homes[block] = home
        room -= _bytes(block)
    return homes


def _fetch_for_each_call(block: nn.Module, device: torch.device) -> None:
    """accelerate's offloading goes by the parameters' names, which a `Snapshot` trades."""
    stored = {parameter: parameter.data for parameter in block.parameters()}

    def move_to(place: torch.device) -> Callable[..., None]:
        def move(*_: Any) -> None:
            for parameter, value in stored.items():
                parameter.data = value.to(place)

        return move

    block.register_forward_pre_hook(move_to(device), prepend=True)
    block.register_forward_hook(move_to(CPU))


def _tensors(module: nn.Module) -> Iterable[torch.Tensor]:
    return *module.parameters(), *module.buffers()


def _bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())
