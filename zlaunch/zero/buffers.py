"""Undoes what a forward pass does to a model's buffers, such as running statistics or a dynamic RoPE's frequencies."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def restoring_buffers(root: nn.Module) -> Iterator[None]:
    """The copies wait on the host, so they take no GPU memory."""
    buffers = [
        (module, name, buffer, buffer.to("cpu", copy=True))
        for module in root.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    # A module may keep a number that describes its buffers, as RoPE does the length that they are for.
    numbers = {
        module: {name: value for name, value in vars(module).items() if type(value) in (int, float)}
        for module, *_ in buffers
    }
    yield
    for module, name, buffer, values in buffers:
        setattr(module, name, buffer)
        if not torch.equal(buffer.cpu(), values):
            buffer.copy_(values)
    for module, own in numbers.items():
        vars(module).update(own)
