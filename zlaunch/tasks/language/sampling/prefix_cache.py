"""A KV cache that holds each prompt once, however many completions continue it.

A new token attends to its prompt and to its own completion apart, and the two results are merged by their logsumexps.
The queries of all of a prompt's completions share one product, so its keys and values are read once too.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zlaunch.compat.kernels import BIAS_MULTIPLE, attention_with_logsumexp
from zlaunch.tasks.language.packing import OwnAttention
from zlaunch.tensors.upload import upload


class _Layer(NamedTuple):
    """Each is (prompts or rows, key heads, tokens, width)."""

    prompt_keys: Tensor
    prompt_values: Tensor
    keys: Tensor
    values: Tensor


class PrefixCache:
    """For prompts of these `lengths`, and a row for each of `owners`, which continues that prompt by up to `steps`."""

    def __init__(self, lengths: list[int], owners: list[int], steps: int, device: torch.device) -> None:
        self.lengths = lengths
        self.owners = owners
        self.filled = 0  # the tokens that each row has in the cache
        self.layers: dict[nn.Module, _Layer] = {}
        self._steps = steps
        self._device = device
        self._places: dict[int, tuple[Tensor, Tensor]] = {}
        # Each prompt is padded on the right, with copies of its last token.
        ends = torch.tensor(list(itertools.accumulate(lengths)))[:, None]
        starts = ends - torch.tensor(lengths)[:, None]
        self._padded = upload((starts + torch.arange(max(lengths))).minimum(ends - 1), device)
        self._lengths = upload(torch.tensor(lengths)[:, None], device)

    def store_prompts(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        """Takes a layer's keys and values of the packed prompts."""
        prompts = [states[0][:, self._padded].transpose(0, 1).contiguous() for states in (key, value)]
        rows = [one.new_empty(len(self.owners), one.shape[1], self._steps, one.shape[3]) for one in (key, value)]
        self.layers[layer] = _Layer(*prompts, *rows)

    def mask(self, _stock: Callable[..., Any], settings: dict[str, Any]) -> OwnAttention:
        """A `MaskMaker`, for a call on one new token of each row."""
        return _Step(self, settings.get("local_size"), settings["dtype"])

    def keep(self, rows: list[int]) -> None:
        """Keeps these rows, in this order, and their prompts. Only those whose place changes are copied."""
        prompts = filling_gaps(sorted({self.owners[row] for row in rows}))
        keep_prompts = _keeping(prompts, max(self.lengths), self._device)
        keep_rows = _keeping(rows, self.filled, self._device)
        for layer, held in self.layers.items():
            self.layers[layer] = _Layer(*map(keep_prompts, held[:2]), *map(keep_rows, held[2:]))
        self.owners = [prompts.index(self.owners[row]) for row in rows]
        self.lengths = [self.lengths[prompt] for prompt in prompts]
        self._lengths = upload(torch.tensor(self.lengths)[:, None], self._device)
        self._places = {}

    def places(self, key_heads: int) -> tuple[Tensor, Tensor]:
        """The indices that lay (rows, key heads) out as (prompts, key heads, most rows of a prompt), and back."""
        if key_heads not in self._places:
            counters = [itertools.count() for _ in self.lengths]
            seats = torch.tensor([next(counters[owner]) for owner in self.owners])[:, None]
            most = int(seats.max()) + 1
            back = ((torch.tensor(self.owners)[:, None] * key_heads + torch.arange(key_heads)) * most + seats).flatten()
            forth = torch.zeros(len(self.lengths) * key_heads * most, dtype=torch.long)
            forth[back] = torch.arange(len(back))
            self._places[key_heads] = upload(forth, self._device), upload(back, self._device)
        return self._places[key_heads]

    def prompt_bias(self, seen: int, dtype: torch.dtype) -> Tensor | None:
        """What hides each prompt's padding, and all but the last `seen` of its tokens."""
        longest = max(self.lengths)
        if min(self.lengths) == longest <= seen:
            return None
        to_end = self._lengths - torch.arange(longest + -longest % BIAS_MULTIPLE, device=self._device)
        bias = torch.zeros_like(to_end, dtype=dtype)
        # A GPU's kernel is written to expect -inf where a whole tile of keys is hidden. No row has all of them hidden.
        return bias.masked_fill_((to_end < 1) | (to_end > seen), -torch.inf)[:, None, None, :longest]


def filling_gaps(kept: list[int]) -> list[int]:
    """These ascending numbers, each at its own index if there is one. The others fill the gaps."""
    staying = set(kept)
    moving = (number for number in kept if number >= len(kept))
    return [at if at in staying else next(moving) for at in range(len(kept))]


def _keeping(order: list[int], tokens: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    moves = [(target, source) for target, source in enumerate(order) if target != source]
    targets, sources = upload(torch.tensor(moves, dtype=torch.long).view(-1, 2).T.contiguous(), device)

    def keep(states: Tensor) -> Tensor:
        if moves and tokens:
            used = states[:, :, :tokens]
            used.index_copy_(0, targets, used.index_select(0, sources))
        return states[: len(order)]

    return keep


@dataclass
class _Step(OwnAttention):
    """The attention of one call of the model, for its layers that have this window."""

    cache: PrefixCache
    window: int | None
    dtype: torch.dtype

    @cached_property
    def _seen(self) -> int:
        """How many of its prompt's last tokens a row still sees."""
        return self.window - self.cache.filled - 1 if self.window else max(self.cache.lengths)

    @cached_property
    def _bias(self) -> Tensor | None:
        return self.cache.prompt_bias(self._seen, self.dtype)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        cache = self.cache
        held = cache.layers[layer]
        rows, heads, _, width = query.shape
        key_heads = key.shape[1]
        sharing = heads // key_heads
        scale = options.get("scaling") or width**-0.5
        cap = options.get("softcap")
        end = cache.filled + 1
        count = min(end, self.window or end)
        held.keys.narrow(2, end - 1, 1).copy_(key)
        held.values.narrow(2, end - 1, 1).copy_(value)
        # The heads that share a key head stand in the place of tokens.
        queries = query.reshape(rows, key_heads, sharing, width)
        own = held.keys.narrow(2, end - count, count), held.values.narrow(2, end - count, count)
        attended, logsumexp = _attention(queries, *own, None, scale, cap)
        if self._seen > 0:
            forth, back = cache.places(key_heads)
            longest = max(cache.lengths)
            by_prompt = queries.reshape(-1, sharing * width).index_select(0, forth)
            by_prompt = by_prompt.view(len(cache.lengths), key_heads, -1, width)
            prompts = held.prompt_keys.narrow(2, 0, longest), held.prompt_values.narrow(2, 0, longest)
            other, other_sum = _attention(by_prompt, *prompts, self._bias, scale, cap)
            other = other.reshape(len(forth), -1).index_select(0, back).view(attended.shape)
            other_sum = other_sum.reshape(len(forth), -1).index_select(0, back).view(logsumexp.shape)
            share = (other_sum - logsumexp).sigmoid_().unsqueeze(3)
            attended = attended.float().lerp_(other.float(), share)
            if options.get("s_aux") is not None:
                logsumexp = logsumexp.logaddexp(other_sum)
        if (sinks := options.get("s_aux")) is not None:  # A sink is a further score, whose value is 0.
            attended = attended * (logsumexp - sinks.view(key_heads, sharing)).sigmoid_().unsqueeze(3)
        return attended.to(value.dtype).reshape(rows, 1, heads, -1)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, cap: float | None
) -> tuple[Tensor, Tensor]:
    """Attention in which each query sees all keys, and the logsumexp of its scores."""
    width = query.shape[3]
    if not cap and query.dtype == key.dtype == value.dtype and width == value.shape[3] and width % 8 == 0:
        return attention_with_logsumexp(query, key, value, bias, scale)
    scores = (query.to(key.dtype) @ key.mT).float().mul_(scale)
    if cap:
        scores.div_(cap).tanh_().mul_(cap)
    if bias is not None:
        scores.add_(bias)
    return scores.softmax(3).to(value.dtype) @ value, scores.logsumexp(3)
