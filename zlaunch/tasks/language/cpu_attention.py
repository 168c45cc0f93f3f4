"""Causal attention in bf16 on a CPU, by batched matrix products.

torch's CPU kernel computes a short row's whole square, and at the pace of fp32 whatever the type.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import nn

from zlaunch.compat.kernels import softmax_backward

QUERIES_AT_ONCE = 128
MULTIPLE = 16  # Rows are padded to this. It fills the vector registers, and oneDNN builds a kernel for each new shape.
SMALLEST_ROW = 1 << 15  # of tokens x heads x width. Below it, the many calls cost more than they save.
LONGEST_ROW = 2048  # Beyond it, the scores and oneDNN's kernels for each chunk take more memory than the plan counts.


def pays(query: torch.Tensor, lengths: Sequence[int]) -> bool:
    """Whether `causal_attention` is better than torch's kernel, for the queries of rows of these lengths."""
    return query.numel() >= len(lengths) * SMALLEST_ROW and max(lengths) <= LONGEST_ROW


def causal_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
    """One row's attention, from (1, heads, tokens, width) to (1, tokens, heads, width). Key heads may be shared."""
    return _CausalAttention.apply(query[0], key[0], value[0], scale or query.shape[-1] ** -0.5)[None]


class _CausalAttention(torch.autograd.Function):
    """Each chunk of queries attends to the keys up to its end. As in flash attention, no scores are kept.

    A product adds up in fp32 and is then rounded to bf16, which is too coarse for large scores. So each query's
    highest score is subtracted within the product, and those that matter are rounded near zero.
    """

    @staticmethod
    def forward(
        context: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        context.length = query.shape[1]
        query = _by_key_head(query, len(key))
        key = _by_key_head(key, len(key))
        value = _by_key_head(value, len(key))
        key_heads, length, _ = key.shape
        group = query.shape[1] // length
        result = query.new_empty(length, key_heads * group, value.shape[-1])
        offsets = query.new_zeros(*query.shape[:2], 1)
        for tokens, rows in _chunks(length, group):
            keys = key[:, : tokens.stop]
            rough = _scores(query[:, rows], keys, offsets[:, rows], scale, group)
            offsets[:, rows] = rough.float().amax(-1, keepdim=True).neg_()
            weights = _scores(query[:, rows], keys, offsets[:, rows], scale, group).softmax(-1)
            _store(result[tokens], weights @ value[:, : tokens.stop])
        context.save_for_backward(query, key, value, offsets)
        context.scale = scale
        return result[: context.length]

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, offsets = context.saved_tensors
        key_heads, length, _ = key.shape
        heads = upstream.shape[1]
        group = heads // key_heads
        upstream = _by_key_head(upstream.transpose(0, 1), key_heads)
        query_grad = query.new_empty(length, heads, query.shape[-1])
        key_grad = torch.zeros_like(key, dtype=torch.float32)
        value_grad = torch.zeros_like(value, dtype=torch.float32)
        for tokens, rows in _chunks(length, group):
            keys = key[:, : tokens.stop]
            values = value[:, : tokens.stop]
            weights = _scores(query[:, rows], keys, offsets[:, rows], context.scale, group).softmax(-1)
            value_grad[:, : tokens.stop].add_(weights.mT @ upstream[:, rows])
            errors = softmax_backward(upstream[:, rows] @ values.mT, weights)
            _store(query_grad[tokens], errors @ keys)
            key_grad[:, : tokens.stop].add_(errors.mT @ query[:, rows])
        grads = query_grad.mul_(context.scale).transpose(0, 1), key_grad.mul_(context.scale), value_grad
        return *(grad[:, : context.length].to(query.dtype) for grad in grads), None


def _chunks(length: int, group: int) -> Iterator[tuple[slice, slice]]:
    """Each chunk's tokens, and its rows in the layout of `_by_key_head`."""
    for start in range(0, length, QUERIES_AT_ONCE):
        stop = min(length, start + QUERIES_AT_ONCE)
        yield slice(start, stop), slice(start * group, stop * group)


def _by_key_head(states: torch.Tensor, key_heads: int) -> torch.Tensor:
    """From (heads, tokens, width) to (key heads, padded tokens x group, width), so that a group shares one product."""
    grouped = states.unflatten(0, (key_heads, -1)).transpose(1, 2)
    return nn.functional.pad(grouped, (0, 0, 0, 0, 0, -states.shape[1] % MULTIPLE)).flatten(1, 2).contiguous()


def _store(target: torch.Tensor, states: torch.Tensor) -> None:
    """Copies from the layout of `_by_key_head` into (tokens, heads, width)."""
    target.unflatten(1, (len(states), -1)).copy_(states.unflatten(1, (len(target), -1)).transpose(0, 1))


def _scores(queries: torch.Tensor, keys: torch.Tensor, offsets: torch.Tensor, scale: float, group: int) -> torch.Tensor:
    """The masked scores of the last tokens of `keys`, plus `offsets`."""
    scores = torch.baddbmm(offsets, queries, keys.mT, alpha=scale)
    count = queries.shape[1] // group
    scores[:, :, -count:].add_(_mask(group)[: count * group, :count])
    return scores


@cache
def _mask(group: int) -> torch.Tensor:
    square = torch.full((QUERIES_AT_ONCE, QUERIES_AT_ONCE), -torch.inf, dtype=torch.bfloat16)
    return square.triu(1).repeat_interleave(group, 0)
