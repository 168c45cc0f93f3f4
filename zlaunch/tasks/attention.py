"""Attention over packed rows, in memory that grows with a row's length and never with its square."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.integrations import sdpa_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward, use_gqa_in_sdpa

from zlaunch.compat import patch
from zlaunch.compat.pytorch import varlen_attention

QUERIES_AT_ONCE = 256  # where attention needs a mask, or holds its scores


@dataclass(frozen=True)
class Kernels:
    """The attention kernels that a device has for a type. A plan traces those of a GPU that it does not run on."""

    on_gpu: bool
    has_flash: bool

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Kernels":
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
    kernels: Kernels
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
