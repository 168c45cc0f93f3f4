"""Faster kernels for a language model: attention's backends and Liger. They change only the rounding."""

import inspect
import re
import sys
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.integrations import sdpa_attention
from transformers.integrations.sdpa_attention import use_gqa_in_sdpa

from zlaunch.compat import patch
from zlaunch.compat.versions import install_command

LIGER_VERSION = "0.8."
KERNEL_PACKAGES = {"fla": "fla-core", "mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"}
LIKE_LLAMA = {"llama", "mistral", "qwen2", "qwen3", "smollm3"}  # in their norms and MLPs


@dataclass(frozen=True)
class AttentionKernels:
    """The attention kernels that a device has for a type. A plan traces those of a GPU that it does not run on."""

    on_gpu: bool
    has_flash: bool
    has_cpu_bf16: bool = False  # A plan leaves it out, since torch's kernel keeps more for the backward pass.

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "AttentionKernels":
        on_gpu = device.type == "cuda"
        has_flash = on_gpu and dtype.itemsize == 2 and torch.cuda.get_device_capability(device) >= (8, 0)
        return cls(on_gpu, has_flash, has_cpu_bf16=not on_gpu and dtype == torch.bfloat16 and _cpu_has_bf16())

    def choose(self) -> None:
        """Steers SDPA, for the whole process, away from the kernels that suit text badly."""
        if self.on_gpu:
            torch.backends.cuda.enable_cudnn_sdp(False)  # It takes about a second to plan for each new length.
        # Without flash attention, shared key heads go to a kernel that keeps every score. Repeated ones do not.
        repeats_keys = self.on_gpu and not self.has_flash
        patch(sdpa_attention, "use_gqa_in_sdpa", (lambda *_, **__: False) if repeats_keys else use_gqa_in_sdpa)


@cache
def _cpu_has_bf16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def missing_packages(model: nn.Module) -> list[str]:
    """The packages that are not installed, and whose kernels transformers would use for linear attention or Mamba."""
    homes = {type(layer).__module__ for layer in model.modules()}
    code = "".join(inspect.getsource(sys.modules[home]) for home in homes if home.startswith("transformers.models."))
    wanted = set(re.findall(r'_with_fallback\(\s*"\w+",\s*"(\w+)"', code))
    return [package for module, package in KERNEL_PACKAGES.items() if module in wanted and not find_spec(module)]


def liger_obstacle(model: nn.Module, device: str) -> str | None:
    """Why Liger's kernels can't be used, if they can't."""
    if device != "cuda":
        return "Liger's kernels need a GPU"
    if not find_spec("liger_kernel") or not metadata.version("liger-kernel").startswith(LIGER_VERSION):
        return f"it needs liger-kernel {LIGER_VERSION}x, from {install_command('liger-kernel')}"
    if not any(map(_liger_kind, model.modules())):
        return f"Liger's kernels are used only for {', '.join(sorted(LIKE_LLAMA))}"
    return None


def use_liger(model: nn.Module) -> None:
    """Gives this model's norms and MLPs Liger's kernels.

    Liger's patching functions would also replace transformers' classes, which the export is verified with.
    """
    from liger_kernel.transformers.functional import liger_rms_norm, liger_swiglu

    def norm(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
        return liger_rms_norm(hidden, layer.weight, layer.variance_epsilon, in_place=False)

    def mlp(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
        return layer.down_proj(liger_swiglu(layer.gate_proj(hidden), layer.up_proj(hidden)))

    for layer in model.modules():
        if kind := _liger_kind(layer):
            vars(layer)["forward"] = partial({"norm": norm, "mlp": mlp}[kind], layer)


def _liger_kind(layer: Any) -> str | None:
    name = type(layer).__name__
    architecture = type(layer).__module__.removeprefix("transformers.models.").partition(".")[0]
    if architecture not in LIKE_LLAMA:
        return None
    if name.endswith("MLP") and layer.config.hidden_act == "silu":
        return "mlp"
    return "norm" if name.endswith("RMSNorm") else None
