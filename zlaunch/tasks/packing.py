"""Runs a micro-batch's rows as one sequence, with no padding. Attention never crosses from one row to another."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from zlaunch.compat.huggingface import attention_implementation, set_attention_implementation
from zlaunch.compat.pytorch import varlen_attention
from zlaunch.tasks.packable import PACKABLE

BY_ROW = "_by_row"
_LENGTHS: ContextVar[list[int] | None] = ContextVar("lengths", default=None)


def obstacle(model: PreTrainedModel, has_images: bool) -> str | None:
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
def joined(model: PreTrainedModel, rows: list[list[int]], device: torch.device) -> Iterator[dict[str, Any]]:
    """The inputs for one call of `model`, which must be made inside."""
    if not (attention := attention_implementation(model.config)).endswith(BY_ROW):
        # This is for good, since checkpointing runs the blocks again later.
        set_attention_implementation(model.config, attention + BY_ROW)
    tokens = torch.tensor([list(itertools.chain.from_iterable(rows))])
    positions = torch.cat([torch.arange(len(row)) for row in rows])[None]
    # Without a mask, transformers would wait for the device to find the rows, and then mask the whole square.
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}
    before = _LENGTHS.set([len(row) for row in rows])
    try:
        yield {name: values.to(device, non_blocking=True) for name, values in inputs.items()}
    finally:
        _LENGTHS.reset(before)


@dataclass
class RowMasks:
    """Stands in for the mask of a joined sequence. Each is the one that the model would make for that row alone."""

    lengths: list[int]
    masks: list[torch.Tensor | None]  # None: plainly causal
    device: torch.device

    @cached_property
    def bounds(self) -> torch.Tensor:
        bounds = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32)
        return bounds.to(self.device, non_blocking=True)


def _mask(stock: Callable[..., Any], **settings: Any) -> Any:
    if (lengths := _LENGTHS.get()) is None:
        return stock(**settings)
    if settings["device"].type == "cuda" and settings["dtype"] != torch.bfloat16:
        # With no mask, shared key heads go to flash attention, and where that can't run, to one that keeps all scores.
        settings["allow_is_causal_skip"] = False
    masks = [stock(**settings | {"q_length": n, "kv_length": n, "attention_mask": None}) for n in lengths]
    return RowMasks(lengths, masks, settings["device"])


def _attend(
    stock: Callable[..., Any],
    layer: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    if not isinstance(rows := attention_mask, RowMasks):
        return stock(layer, query, key, value, attention_mask, **options)
    if stock is sdpa_attention_forward and query.is_cuda and fits_one_kernel(layer, query, value, rows, options):
        return in_one_kernel(query, key, value, rows, options.get("scaling")), None
    # On a CPU, the backward pass of torch's 16-bit kernel takes several times as long as that of its fp32 one.
    dtype = torch.float32 if stock is sdpa_attention_forward and query.is_cpu else query.dtype
    parts = zip(*(each.to(dtype).split(rows.lengths, dim=2) for each in (query, key, value)), rows.masks, strict=True)
    return torch.cat([stock(layer, *part, **options)[0] for part in parts], dim=1).to(query.dtype), None


def fits_one_kernel(
    layer: nn.Module, query: torch.Tensor, value: torch.Tensor, rows: RowMasks, options: dict[str, Any]
) -> bool:
    """Whether this is plain causal attention, of a type and size that flash attention takes on every GPU with bf16."""
    is_causal = getattr(layer, "is_causal", True) and options.get("is_causal") is not False
    is_plain = not options.get("dropout") and options.get("softcap") is None and options.get("position_bias") is None
    width = query.shape[-1]
    has_kernel = query.dtype == torch.bfloat16 and width == value.shape[-1] <= 128 and width % 8 == 0
    return is_causal and is_plain and has_kernel and all(mask is None for mask in rows.masks)


def in_one_kernel(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rows: RowMasks, scale: float | None
) -> torch.Tensor:
    query, key, value = (states[0].transpose(0, 1).contiguous() for states in (query, key, value))
    return varlen_attention(query, key, value, rows.bounds, max(rows.lengths), scale)[None]


def _own_eager(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Each architecture has one beside its layers, with its soft-capping or sinks."""
    return sys.modules[type(layer).__module__].eager_attention_forward(layer, *arguments, **options)


for _name, _attention, _stock_mask in (("sdpa", sdpa_attention_forward, sdpa_mask), ("eager", _own_eager, eager_mask)):
    AttentionInterface.register(_name + BY_ROW, partial(_attend, _attention))
    AttentionMaskInterface.register(_name + BY_ROW, partial(_mask, _stock_mask))
