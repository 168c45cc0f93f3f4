"""Cheaper forwards for a language model's layers. Each computes what the layer's own does, up to rounding."""

import inspect
import re
import sys
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import nn

from zlaunch.weights.lora import ADAPTER, lora_layers

LIGER_VERSION = "0.8."
KERNEL_PACKAGES = {"fla": "fla-core", "mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"}
LIKE_LLAMA = {"llama", "mistral", "qwen2", "qwen3", "smollm3"}  # in their norms and MLPs


def scale_loras_where_narrow(model: nn.Module) -> None:
    """peft scales each adapter's output, in a pass over it forwards and another backwards. Its r inner values do."""

    def forward(layer: Linear, inputs: torch.Tensor, *more: Any, **options: Any) -> torch.Tensor:
        if layer.disable_adapters or more or options:
            return Linear.forward(layer, inputs, *more, **options)
        result, first = layer.base_layer(inputs), layer.lora_A[ADAPTER]
        inner = first(layer.lora_dropout[ADAPTER](inputs.to(first.weight.dtype)))
        return (result + layer.lora_B[ADAPTER](inner * layer.scaling[ADAPTER])).to(result.dtype)

    for layer in lora_layers(model).values():
        if type(layer) is Linear and not layer.lora_variant and not layer.lora_bias[ADAPTER]:
            layer.forward = partial(forward, layer)


def missing_packages(model: nn.Module) -> list[str]:
    """Those that are not installed, and whose kernels transformers would use for linear attention or Mamba's layers."""
    homes = {type(layer).__module__ for layer in model.modules()}
    code = "".join(inspect.getsource(sys.modules[home]) for home in homes if home.startswith("transformers.models."))
    wanted = set(re.findall(r'_with_fallback\(\s*"\w+",\s*"(\w+)"', code))
    return [package for module, package in KERNEL_PACKAGES.items() if module in wanted and not find_spec(module)]


def liger_obstacle(model: nn.Module, device: str) -> str | None:
    if device != "cuda":
        return "Liger's kernels need a GPU"
    if not find_spec("liger_kernel") or not metadata.version("liger-kernel").startswith(LIGER_VERSION):
        return f"it needs liger-kernel {LIGER_VERSION}x, from pip install 'zlaunch[liger]'"
    if not any(map(_kind, model.modules())):
        return f"Liger's kernels are used only for {', '.join(sorted(LIKE_LLAMA))}"
    return None


def use_liger(model: nn.Module) -> None:
    """Liger's own patching would also replace transformers' classes, which the export is verified with."""
    from liger_kernel.transformers.functional import liger_rms_norm, liger_swiglu

    def norm(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
        return liger_rms_norm(hidden, layer.weight, layer.variance_epsilon, in_place=False)

    def mlp(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
        return layer.down_proj(liger_swiglu(layer.gate_proj(hidden), layer.up_proj(hidden)))

    for layer in model.modules():
        if kind := _kind(layer):
            vars(layer)["forward"] = partial({"norm": norm, "mlp": mlp}[kind], layer)


def _kind(layer: Any) -> str | None:
    name, home = type(layer).__name__, type(layer).__module__.removeprefix("transformers.models.").partition(".")[0]
    if home not in LIKE_LLAMA:
        return None
    if name.endswith("MLP") and layer.config.hidden_act == "silu":
        return "mlp"
    return "norm" if name.endswith("RMSNorm") else None
