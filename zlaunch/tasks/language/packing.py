"""Sequence packing: a micro-batch's rows run as one sequence with no padding, and attention stays within each row.

No mask and no scores span a long row, so attention's memory grows with its length. padded_rows.py shares that.
A group of ranks may split the sequence. Each rank then attends over all of it, with some of the heads.
"""

import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from zlaunch.compat.huggingface import attention_implementation, set_attention_implementation
from zlaunch.compat.pytorch import varlen_attention
from zlaunch.tasks.language import cpu_attention
from zlaunch.tasks.language.kernels import AttentionKernels
from zlaunch.tasks.language.rope import packed_rope
from zlaunch.tasks.language.split_rows import held_of_each, with_fillers, with_heads
from zlaunch.tasks.sequence_parallel import ALONE, SequenceGroup
from zlaunch.tensors.upload import upload

# The architectures whose sequences can be packed. For each, tests/tasks/test_packing.py compares packed and single
# rows. Read the model's code too before you add one, since some config may turn on what a tiny one lacks. Nothing may
# pass between tokens outside attention (as in lfm2), and every position must come from `position_ids` (unlike llama4).
_NAMES = """
apertus arcee bitnet codegen cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone exaone4 flex_olmo
gemma gemma2 gemma3 gemma3_text gemma4_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss gptj
granite granitemoe granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe internlm3 jais2 llama minicpm3 minimax_m2
ministral ministral3 mistral mixtral nanochat nemotron olmo olmo2 olmo3 olmoe opt persimmon phi phi3 phimoe qwen2
qwen2_moe qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2 vaultgemma
"""
PACKABLE = frozenset(_NAMES.split())

QUERIES_AT_ONCE = 256  # where attention needs a mask, or holds its scores
LONGEST_MASKED = 2048  # Up to this length, SDPA may get a row's whole mask, which is faster than chunks.
BY_ROW = "_by_row"  # the suffix under which the packed attention functions are registered

MaskMaker = Callable[[Callable[..., Any], dict[str, Any]], Any]  # It gets the stock mask function, and its arguments.
KeyStore = Callable[[nn.Module, torch.Tensor, torch.Tensor], None]  # It gets a layer, and its keys and values.
_MASK_MAKER: ContextVar[MaskMaker | None] = ContextVar("mask maker", default=None)


def packing_obstacle(model: PreTrainedModel, has_images: bool) -> str | None:
    """Why this model's rows must be padded, if they must."""
    if has_images:
        return "rows with images can't be packed"
    if model.is_custom_code():
        return "the model's remote code might mix packed sequences"
    if model.config.model_type not in PACKABLE:
        return f"{model.config.model_type} is not known to keep packed sequences apart"
    if attention_implementation(model.config).removesuffix(BY_ROW) not in ("sdpa", "eager"):
        return "only sdpa and eager attention keep packed sequences apart"
    return None


@contextmanager
def packed_inputs(
    model: PreTrainedModel,
    rows: list[list[int]],
    device: torch.device,
    kernels: AttentionKernels | None = None,
    group: SequenceGroup = ALONE,
    store: KeyStore | None = None,
) -> Iterator[dict[str, Any]]:
    """This rank's inputs for one call of `model`, which must be made inside. `kernels` replace those of `device`."""
    attend_by_row(model.config)
    lengths = with_fillers([len(row) for row in rows], group)
    fillers = [rows[0][0]] * (len(lengths) - len(rows))
    tokens = torch.tensor([list(itertools.chain(*rows, fillers))[group.part(sum(lengths))]])
    positions = group.split(torch.cat([torch.arange(length) for length in lengths])[None], dim=1)
    # Without a mask, transformers would wait for the device to find the rows, and then mask the whole square.
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}
    with (
        masks_from(partial(_packed_mask, lengths, kernels, group, store)),
        packed_rope(model, lengths, held_of_each(lengths, group)),
    ):
        yield {name: upload(values, device) for name, values in inputs.items()}


def attend_by_row(config: Any) -> None:
    """Lets the attention take `RowMasks`. This is never undone, since checkpointing runs the blocks again later."""
    attention = attention_implementation(config)
    if not attention.endswith(BY_ROW):
        set_attention_implementation(config, attention + BY_ROW)


@contextmanager
def masks_from(maker: MaskMaker) -> Iterator[None]:
    before = _MASK_MAKER.set(maker)
    try:
        yield
    finally:
        _MASK_MAKER.reset(before)


def _mask(stock: Callable[..., Any], **settings: Any) -> Any:
    """A mask function for transformers. `stock` is the one that it replaces."""
    maker = _MASK_MAKER.get()
    return maker(stock, settings) if maker else stock(**settings)


def _packed_mask(
    lengths: list[int],
    kernels: AttentionKernels | None,
    group: SequenceGroup,
    store: KeyStore | None,
    stock: Callable[..., Any],
    settings: dict[str, Any],
) -> "RowMasks":
    return RowMasks(
        lengths,
        settings["device"],
        kernels or AttentionKernels.of(settings["device"], settings["dtype"]),
        partial(stock, **settings | {"attention_mask": None}),
        is_causal=settings.get("allow_is_causal_skip", True),
        window=settings.get("local_size"),
        group=group,
        store=store,
    )


def _eager_attention(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    """The eager attention that each architecture has beside its layers, with its soft-capping or sinks."""
    return sys.modules[type(layer).__module__].eager_attention_forward(layer, *arguments, **options)


class OwnAttention(ABC):
    """Stands in for a mask, and does the attention itself."""

    @abstractmethod
    def attend(
        self, layer: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        """From (rows, heads, tokens, width) to (rows, tokens, heads, width)."""


@dataclass
class RowMasks:
    """Stands in for the mask of a packed sequence. Each row gets the one that the model would make for it alone."""

    lengths: list[int]
    device: torch.device
    kernels: AttentionKernels
    make: Callable[..., torch.Tensor | None]  # the model's mask for some queries and keys; None if plainly causal
    is_causal: bool = True  # False if the model lays a further pattern over the mask
    window: int | None = None  # the most tokens that one can see, itself included
    group: SequenceGroup = ALONE  # It comes with the mask, since no context is set when a block is recomputed.
    is_symmetric: bool = False  # True for an encoder with no further pattern. Its window reaches as far each way.
    batch: int = 1  # Padded rows lie side by side, and count as one length.
    store: KeyStore | None = None  # a KV cache that this call fills

    @cached_property
    def bounds(self) -> torch.Tensor:
        bounds = torch.tensor([0, *itertools.accumulate(self.lengths * self.batch)], dtype=torch.int32)
        return bounds.to(self.device, non_blocking=True)

    def mask(self, queries: slice, keys: slice) -> torch.Tensor | None:
        return self.make(
            q_length=queries.stop - queries.start,
            kv_length=keys.stop - keys.start,
            q_offset=queries.start,
            kv_offset=keys.start,
            allow_is_causal_skip=self.is_causal and queries == keys,
        )

    def keys_for(self, queries: slice, length: int) -> slice:
        """All those that the queries may see, in a row of this length."""
        if self.is_causal:
            return slice(max(0, queries.start - self.window + 1) if self.window else 0, queries.stop)
        if self.is_symmetric and self.window:
            return slice(max(0, queries.start - self.window), min(length, queries.stop + self.window))
        return slice(0, length)


@torch.compiler.disable  # A graph would be compiled anew for each list of lengths.
def _packed_attention(
    stock: Callable[..., Any],
    layer: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    """An attention function for transformers. `stock` is the one that it replaces."""
    if isinstance(attention_mask, OwnAttention):
        return attention_mask.attend(layer, query, key, value, options), None
    if not isinstance(attention_mask, RowMasks):
        return stock(layer, query, key, value, attention_mask, **options)
    rows = attention_mask
    if rows.store:
        rows.store(layer, key, value)
    group = rows.group
    if group.size == 1:
        return _attention_by_row(stock, layer, query, key, value, rows, options), None
    heads = query.shape[1]
    sizes = group.sizes(sum(rows.lengths))
    whole = group.to_heads(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), sizes)
    query, key, value = (states.transpose(1, 2) for states in whole)
    layer, options = with_heads(layer, options, group.heads(heads), key.shape[1])
    return group.to_tokens(_attention_by_row(stock, layer, query, key, value, rows, options), heads, sizes), None


def _attention_by_row(
    stock: Callable[..., Any],
    layer: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rows: RowMasks,
    options: dict[str, Any],
) -> torch.Tensor:
    is_fused = stock is sdpa_attention_forward
    if is_fused and _fits_varlen_kernel(layer, query, value, rows, options):
        return _varlen_attention(query, key, value, rows, options.get("scaling"))
    if is_fused and _fits_cpu_kernel(layer, query, rows, options):
        each = zip(*(states.split(rows.lengths, dim=2) for states in (query, key, value)), strict=True)
        attend = partial(cpu_attention.causal_attention, scale=options.get("scaling"))
        return torch.cat(list(itertools.starmap(attend, each)), dim=1)

    def part(queries: slice, keys: slice, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return stock(layer, query, key, value, rows.mask(queries, keys), **options)[0]

    # On a CPU, the backward pass of torch's 16-bit kernel takes several times as long as that of its fp32 one.
    dtype = torch.float32 if is_fused and not rows.kernels.on_gpu else query.dtype
    # With dropout, or values of another width, a CPU has only the kernel that holds every score.
    holds_scores = not rows.kernels.on_gpu and (options.get("dropout") or query.shape[-1] != value.shape[-1])
    attended = []
    for row in zip(*(states.to(dtype).split(rows.lengths, dim=2) for states in (query, key, value)), strict=True):
        length = row[0].shape[2]
        whole = slice(0, length)
        is_short = length <= LONGEST_MASKED
        is_whole = is_fused and (is_short or not holds_scores)
        has_window = rows.window and length >= rows.window
        if is_whole and rows.is_symmetric and not has_window:  # All queries have the same mask, or none.
            attended.append(part(slice(0, 1), whole, *row))
        elif is_whole and (not has_window if rows.is_causal else is_short):
            attended.append(part(whole, whole, *row))
        else:
            attended += _in_chunks(part, row, rows, has_dropout=bool(options.get("dropout")))
    return torch.cat(attended, dim=1).to(query.dtype)


def _fits_varlen_kernel(
    layer: nn.Module, query: torch.Tensor, value: torch.Tensor, rows: RowMasks, options: dict[str, Any]
) -> bool:
    """Whether flash attention computes this: causal attention, at most with a sliding window, at a width it takes."""
    # A window that the layer does not call sliding may be of fixed chunks.
    knows_window = not rows.window or max(rows.lengths) <= rows.window or options.get("sliding_window") == rows.window
    width = query.shape[-1]
    takes_width = width == value.shape[-1] and width % 8 == 0 and (width <= 192 or width == 256)  # on sm86 and sm89 too
    return rows.kernels.has_flash and _is_plainly_causal(layer, rows, options) and knows_window and takes_width


def _fits_cpu_kernel(layer: nn.Module, query: torch.Tensor, rows: RowMasks, options: dict[str, Any]) -> bool:
    if not rows.kernels.has_cpu_bf16 or query.dtype != torch.bfloat16 or rows.batch > 1:
        return False
    sees_whole_rows = not rows.window or max(rows.lengths) <= rows.window
    return sees_whole_rows and _is_plainly_causal(layer, rows, options) and cpu_attention.pays(query, rows.lengths)


def _is_plainly_causal(layer: nn.Module, rows: RowMasks, options: dict[str, Any]) -> bool:
    is_causal = rows.is_causal and getattr(layer, "is_causal", True) and options.get("is_causal") is not False
    is_plain = not options.get("dropout") and options.get("softcap") is None and options.get("position_bias") is None
    return is_causal and is_plain


def _varlen_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rows: RowMasks, scale: float | None
) -> torch.Tensor:
    query, key, value = (states.transpose(1, 2).flatten(0, 1).contiguous() for states in (query, key, value))
    longest = max(rows.lengths)
    window = rows.window if rows.window and rows.window < longest else None
    return varlen_attention(query, key, value, rows.bounds, longest, scale, window).unflatten(0, (rows.batch, -1))


def _in_chunks(
    part: Callable[..., torch.Tensor], row: tuple[torch.Tensor, ...], rows: RowMasks, has_dropout: bool
) -> list[torch.Tensor]:
    """Attends each chunk of queries to only the keys that it can see. The backward pass recomputes mask and scores."""
    query, key, value = row
    attended = []
    for number, chunk in enumerate(query.split(QUERIES_AT_ONCE, dim=2)):
        start = number * QUERIES_AT_ONCE
        queries = slice(start, start + chunk.shape[2])
        keys = rows.keys_for(queries, key.shape[2])
        run = partial(part, queries, keys)
        if torch.is_grad_enabled():
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=has_dropout)
        attended.append(run(chunk, key[:, :, keys], value[:, :, keys]))
    return attended


for _name, _attention, _stock_mask in (
    ("sdpa", sdpa_attention_forward, sdpa_mask),
    ("eager", _eager_attention, eager_mask),
):
    AttentionInterface.register(_name + BY_ROW, partial(_packed_attention, _attention))
    AttentionMaskInterface.register(_name + BY_ROW, partial(_mask, _stock_mask))
AttentionMaskInterface.register("sdpa", partial(_mask, sdpa_mask))  # Any model's padded rows may need no mask.
