"""Cheaper forwards for a language model's layers. Each computes what the layer's own does, up to rounding."""

import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations import sdpa_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward, use_gqa_in_sdpa
from transformers.masking_utils import eager_mask, sdpa_mask

from zlaunch.adapters.lora import ADAPTER, lora_layers
from zlaunch.compat import patch
from zlaunch.compat.huggingface import attention_implementation, set_attention_implementation
from zlaunch.compat.pytorch import varlen_attention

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


# MERGED tasks.attention: Attention over packed rows, in memory that grows with a row's length and never with its
# square.

QUERIES_AT_ONCE = 256  # where attention needs a mask, or holds its scores


@dataclass(frozen=True)
class AttentionKernels:
    """The attention kernels that a device has for a type. A plan traces those of a GPU that it does not run on."""

    on_gpu: bool
    has_flash: bool

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "AttentionKernels":
        on_gpu = device.type == "cuda"
        return cls(on_gpu, on_gpu and dtype.itemsize == 2 and torch.cuda.get_device_capability(device) >= (8, 0))

    def choose(self) -> None:
        """Steers SDPA, for the whole process, away from the kernels that suit text badly."""
        if self.on_gpu:
            torch.backends.cuda.enable_cudnn_sdp(False)  # it takes about a second to plan for each new length
        # Without flash attention, shared key heads go to a kernel that keeps every score. Repeated ones do not.
        repeats_keys = self.on_gpu and not self.has_flash
        patch(sdpa_attention, "use_gqa_in_sdpa", (lambda *_, **__: False) if repeats_keys else use_gqa_in_sdpa)


@dataclass
class RowMasks:
    """Stands in for the mask of a packed sequence. Each row gets the one that the model would make for it alone."""

    lengths: list[int]
    device: torch.device
    kernels: AttentionKernels
    make: Callable[..., torch.Tensor | None]  # the model's mask for some queries and keys; None if plainly causal
    is_causal: bool = True  # False if the model lays a pattern of its own over the mask
    window: int | None = None  # the most tokens that one can see, itself included

    @cached_property
    def bounds(self) -> torch.Tensor:
        bounds = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32)
        return bounds.to(self.device, non_blocking=True)

    def mask(self, queries: slice, keys: slice) -> torch.Tensor | None:
        return self.make(
            q_length=queries.stop - queries.start,
            kv_length=keys.stop - keys.start,
            q_offset=queries.start,
            kv_offset=keys.start,
            allow_is_causal_skip=self.is_causal and queries == keys,
        )


def attend(
    stock: Callable[..., Any],
    layer: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    """An attention function for transformers. `stock` is the one that it replaces."""
    if not isinstance(rows := attention_mask, RowMasks):
        return stock(layer, query, key, value, attention_mask, **options)
    is_fused = stock is sdpa_attention_forward
    if is_fused and fits_one_kernel(layer, query, value, rows, options):
        return in_one_kernel(query, key, value, rows, options.get("scaling")), None

    def part(queries: slice, keys: slice, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return stock(layer, query, key, value, rows.mask(queries, keys), **options)[0]

    # On a CPU, the backward pass of torch's 16-bit kernel takes several times as long as that of its fp32 one.
    dtype = torch.float32 if is_fused and not rows.kernels.on_gpu else query.dtype
    attended = []
    for row in zip(*(states.to(dtype).split(rows.lengths, dim=2) for states in (query, key, value)), strict=True):
        length = row[0].shape[2]
        needs_no_mask = is_fused and not (rows.window and length >= rows.window)
        if needs_no_mask or not rows.is_causal:
            attended.append(part(slice(0, length), slice(0, length), *row))
        else:
            attended += _in_chunks(part, row, rows.window, has_dropout=bool(options.get("dropout")))
    return torch.cat(attended, dim=1).to(query.dtype), None


def fits_one_kernel(
    layer: nn.Module, query: torch.Tensor, value: torch.Tensor, rows: RowMasks, options: dict[str, Any]
) -> bool:
    """Whether flash attention computes this: causal attention, at most with a sliding window, at a width it takes."""
    is_causal = rows.is_causal and getattr(layer, "is_causal", True) and options.get("is_causal") is not False
    is_plain = not options.get("dropout") and options.get("softcap") is None and options.get("position_bias") is None
    # A window that the layer does not call sliding may be of fixed chunks.
    knows_window = not rows.window or max(rows.lengths) <= rows.window or options.get("sliding_window") == rows.window
    width = query.shape[-1]
    takes_width = width == value.shape[-1] and width % 8 == 0 and (width <= 192 or width == 256)  # on sm86 and sm89 too
    return rows.kernels.has_flash and is_causal and is_plain and knows_window and takes_width


def in_one_kernel(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rows: RowMasks, scale: float | None
) -> torch.Tensor:
    query, key, value = (states[0].transpose(0, 1).contiguous() for states in (query, key, value))
    longest = max(rows.lengths)
    window = rows.window if rows.window and rows.window < longest else None
    return varlen_attention(query, key, value, rows.bounds, longest, scale, window)[None]


def _in_chunks(
    part: Callable[..., torch.Tensor], row: tuple[torch.Tensor, ...], window: int | None, has_dropout: bool
) -> list[torch.Tensor]:
    """Each chunk of queries meets only the keys that it can see. The backward pass makes its mask and scores again."""
    query, key, value = row
    attended = []
    for number, chunk in enumerate(query.split(QUERIES_AT_ONCE, dim=2)):
        start = number * QUERIES_AT_ONCE
        queries = slice(start, start + chunk.shape[2])
        keys = slice(max(0, start - window + 1) if window else 0, queries.stop)
        run = partial(part, queries, keys)
        if torch.is_grad_enabled():
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=has_dropout)
        attended.append(run(chunk, key[:, :, keys], value[:, :, keys]))
    return attended


# MERGED tasks.packable: The architectures whose rows can be joined. For each, tests/tasks/test_packing.py compares
# joined and single rows.  Read the model's code too before you add one, since some config may turn on what a tiny one
# lacks. Nothing may pass between tokens outside attention (as in lfm2), and every position must come from
# `position_ids` (unlike in llama4).

_NAMES = """
apertus arcee bitnet codegen cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone exaone4 flex_olmo
gemma gemma2 gemma3 gemma3_text gemma4_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss gptj
granite granitemoe granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe internlm3 jais2 llama minicpm3 minimax_m2
ministral ministral3 mistral mixtral nanochat nemotron olmo olmo2 olmo3 olmoe opt persimmon phi phi3 phimoe qwen2
qwen2_moe qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2 vaultgemma
"""
PACKABLE = frozenset(_NAMES.split())


# MERGED tasks.packing: Runs a micro-batch's rows as one sequence, with no padding. Attention never crosses from one
# row to another.

BY_ROW = "_by_row"
_PACKED: ContextVar[tuple[list[int], AttentionKernels | None] | None] = ContextVar("packed", default=None)


def packing_obstacle(model: PreTrainedModel, has_images: bool) -> str | None:
    """Why this model's rows must be padded, if they must."""
    if has_images:
        return "rows with images can't be joined"
    if model.is_custom_code():
        return "the model's own code might mix joined rows"
    if model.config.model_type not in PACKABLE:
        return f"{model.config.model_type} is not known to keep joined rows apart"
    if attention_implementation(model.config) not in ("sdpa", "eager"):
        return "only sdpa and eager attention keep joined rows apart"
    return None


@contextmanager
def packed_inputs(
    model: PreTrainedModel, rows: list[list[int]], device: torch.device, kernels: AttentionKernels | None = None
) -> Iterator[dict[str, Any]]:
    """The inputs for one call of `model`, which must be made inside. `kernels` replace those of `device`."""
    if not (attention := attention_implementation(model.config)).endswith(BY_ROW):
        # This is for good, since checkpointing runs the blocks again later.
        set_attention_implementation(model.config, attention + BY_ROW)
    tokens = torch.tensor([list(itertools.chain.from_iterable(rows))])
    positions = torch.cat([torch.arange(len(row)) for row in rows])[None]
    # Without a mask, transformers would wait for the device to find the rows, and then mask the whole square.
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}
    before = _PACKED.set(([len(row) for row in rows], kernels))
    try:
        yield {name: values.to(device, non_blocking=True) for name, values in inputs.items()}
    finally:
        _PACKED.reset(before)


def _mask(stock: Callable[..., Any], **settings: Any) -> Any:
    if (packed := _PACKED.get()) is None:
        return stock(**settings)
    lengths, kernels = packed
    return RowMasks(
        lengths,
        settings["device"],
        kernels or AttentionKernels.of(settings["device"], settings["dtype"]),
        partial(stock, **settings | {"attention_mask": None}),
        is_causal=settings.get("allow_is_causal_skip", True),
        window=settings.get("local_size"),
    )


def _own_eager(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Each architecture has one beside its layers, with its soft-capping or sinks."""
    return sys.modules[type(layer).__module__].eager_attention_forward(layer, *arguments, **options)


for _name, _attention, _stock_mask in (("sdpa", sdpa_attention_forward, sdpa_mask), ("eager", _own_eager, eager_mask)):
    AttentionInterface.register(_name + BY_ROW, partial(attend, _attention))
    AttentionMaskInterface.register(_name + BY_ROW, partial(_mask, _stock_mask))
