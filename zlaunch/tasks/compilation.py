"""`train.compile`: `torch.compile` for each repeated block. Blocks that are built alike share their graphs."""

import os
import shutil
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from zlaunch.adapters.inject import is_mixer
from zlaunch.compat.huggingface import checkpoint_function, set_checkpoint_function
from zlaunch.compat.kernels import configure_compiler
from zlaunch.errors import UsageError
from zlaunch.models.component import Component
from zlaunch.models.quantized import QuantizedWeight

# All kinds of block share this. SDXL's take 8, and 8 more for a batch of one. A further case runs uncompiled.
MOST_GRAPHS = 32
TRITON_CAPABILITY = (8, 0)  # Triton supports no older GPU.

Forward = Callable[..., Any]


def check_can_compile(components: Iterable[Component], device: str) -> None:
    """Refuses what is sure to fail. A trial would take as long as the compiling itself."""
    obstacle = _missing_tool(device) if _repeated_blocks(components) else "no block of the model is repeated"
    if obstacle:
        raise UsageError(f"{obstacle}. To train without compiling, remove this key.", "train.compile")


def compile_blocks(components: Iterable[Component]) -> None:
    """Has the blocks compiled at their first pass with gradients. Call it after all that replaces a layer's forward.

    Gradient checkpointing and a block's hooks, such as those that gather its weights, stay outside the graphs.
    """
    configure_compiler(MOST_GRAPHS)
    compiled = torch.compile(_call, dynamic=True)  # Each micro-batch has another length or bucket.

    def with_gradients(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        # Evaluation and generation are brief, and their caches and shapes would each need a graph.
        return (compiled if torch.is_grad_enabled() else _call)(forward, *args, **kwargs)

    def checkpoint(stock: Forward, forward: partial[Any], *args: Any) -> Any:
        return stock(partial(with_gradients, forward.func, *forward.args, **forward.keywords), *args)

    for block in _repeated_blocks(components):
        for name, layer in list(block.named_modules())[1:]:
            if name == "experts" or _loops_over_data(layer) or _is_quantized(layer):
                layer.forward = _as_function(partial(_call_uncompiled, layer.forward))
            elif "forward" in vars(layer):
                layer.forward = _as_function(layer.forward)
        if isinstance(block, GradientCheckpointingLayer) and block.gradient_checkpointing:  # inside its forward
            set_checkpoint_function(block, partial(checkpoint, checkpoint_function(block)))
        elif "forward" not in vars(block):  # Otherwise it checkpoints itself, as a few of diffusers' are made to.
            block.forward = partial(with_gradients, block.forward)


def _missing_tool(device: str) -> str | None:
    compiler = os.environ.get("CXX", "g++")
    if device == "cuda":
        if not find_spec("triton"):
            return "on a GPU it needs Triton, which comes with PyTorch's CUDA builds and is not installed"
        for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
            if (gpu.major, gpu.minor) < TRITON_CAPABILITY:
                return f"Triton does not support the {gpu.name}"
        compiler = os.environ.get("CC") or ("clang" if shutil.which("clang") else "gcc")
    if not shutil.which(compiler):
        return f"it needs a compiler, and {compiler} is not on the PATH (apt install g++)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "it needs Python's headers (apt install python3-dev)"
    return None


def _repeated_blocks(components: Iterable[Component]) -> list[nn.Module]:
    """The blocks that have a twin. Many of a UNet's have none, and would each take a graph."""
    alike = defaultdict(list)
    for number, component in enumerate(components):
        for block in component.blocks() if component.is_kept and not component.is_whole else ():
            alike[number, type(block), *(weight.shape for weight in block.parameters())].append(block)
    return [block for blocks in alike.values() if len(blocks) > 1 for block in blocks]


def _loops_over_data(module: nn.Module) -> bool:
    """Experts loop over their tokens, and linear attention over chunks. A graph would hold for one batch alone."""
    children = dict(module.named_children())
    return "experts" in children or is_mixer(module) or any(isinstance(one, nn.Conv1d) for one in children.values())


def _is_quantized(module: nn.Module) -> bool:
    """Or it wraps such a layer. A graph would dequantize once for both passes, and keep the result in between."""
    return any(isinstance(one, QuantizedWeight) for one in (module, *module.children()))


def _call(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@torch.compiler.disable
def _call_uncompiled(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _as_function(replaced: Forward) -> Forward:
    """Dynamo knows a function by its code. Any other callable it knows by identity, so no graph would be shared."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return replaced(*args, **kwargs)

    return forward
