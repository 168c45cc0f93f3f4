"""Runs a micro-batch's rows as one sequence, with no padding. Attention never crosses from one row to another."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from zlaunch.compat.huggingface import attention_implementation, set_attention_implementation
from zlaunch.tasks.attention import Kernels, RowMasks, attend
from zlaunch.tasks.packable import PACKABLE

BY_ROW = "_by_row"
_PACKED: ContextVar[tuple[list[int], Kernels | None] | None] = ContextVar("packed", default=None)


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
def joined(
    model: PreTrainedModel, rows: list[list[int]], device: torch.device, kernels: Kernels | None = None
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
        kernels or Kernels.of(settings["device"], settings["dtype"]),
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
