"""Gives each row the rotary embeddings that it would have alone.

The kinds `longrope` and `dynamic` choose their frequencies by the greatest position of a call. So a long row would set
those of its whole micro-batch, and a rank that holds only its beginning would take it for a short one.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from zlaunch.compat.pytorch import tree_map_only

Angles = Any  # cosines and sines, or one complex tensor, of shape (rows, tokens, width)
Rope = Callable[[Tensor], Angles]  # from positions


def packed_rope(model: PreTrainedModel, lengths: Sequence[int], held: Sequence[int]) -> AbstractContextManager[Any]:
    """Inside, call `model` on packed rows of these lengths. `held` is how many of each one's tokens this rank has."""

    def by_row(rope: Rope, positions: Tensor, threshold: int) -> Angles:
        # The short rows all get the same frequencies, so neighbours share a call.
        runs = itertools.groupby(zip(lengths, held, strict=True), lambda row: max(row[0], threshold - 1))
        counts = [(length, sum(count for _, count in rows)) for length, rows in runs]
        parts = zip(counts, positions.split([count for _, count in counts], -1), strict=True)
        # The row's last position may be on another rank. It is added for the call, and dropped again.
        each = (rope(nn.functional.pad(part, (0, 1), value=length - 1)) for (length, _), part in parts)
        return _joined([tree_map_only(Tensor, lambda angles: angles[..., :-1, :], one) for one in each], -2)

    return _replacing_angles(model, max(lengths), by_row)


def padded_rope(model: PreTrainedModel, lengths: Sequence[int]) -> AbstractContextManager[Any]:
    """Inside, call `model` on rows of these lengths, padded on the right."""

    def by_row(rope: Rope, positions: Tensor, _threshold: int) -> Angles:
        rows = positions.expand(*positions.shape[:-2], len(lengths), -1).split(1, -2)
        return _joined([rope(row.clamp(max=length - 1)) for row, length in zip(rows, lengths, strict=True)], -3)

    return _replacing_angles(model, max(lengths), by_row)


def same_rope_until(model: PreTrainedModel, length: int) -> int:
    """How long a row of this length can grow and keep its frequencies, and so its cached keys."""
    module = getattr(model.get_decoder(), "rotary_emb", None)
    threshold = _threshold(module)
    if threshold is None:
        return sys.maxsize
    if length < threshold:
        return threshold - 1
    return sys.maxsize if length > threshold and getattr(module, "rope_type", None) == "longrope" else length


def _replacing_angles(
    model: PreTrainedModel, longest: int, by_row: Callable[[Rope, Tensor, int], Angles]
) -> AbstractContextManager[Any]:
    module = None if model.config.is_encoder_decoder else getattr(model.get_decoder(), "rotary_emb", None)
    threshold = _threshold(module)
    if module is None or threshold is None or longest < threshold:
        return nullcontext()

    def replace(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _output: Angles) -> Angles:
        states, positions, *others = args if len(args) > 1 else (*args, kwargs["position_ids"])
        forward = partial(module.forward, states, **{key: one for key, one in kwargs.items() if key != "position_ids"})

        def rope(part: Tensor) -> Angles:
            # `dynamic` keeps the frequencies of the longest row so far, until it gets a short one.
            forward(torch.zeros_like(part[..., :1]), *others)
            return forward(part, *others)

        return by_row(rope, positions, threshold)

    return module.register_forward_hook(replace, with_kwargs=True)


def _threshold(module: Any) -> int | None:
    """All rows that are shorter than this get the same frequencies. It is None where rows of any length do."""
    if not hasattr(module, "rope_type") or not (stored := getattr(module.config, "rope_parameters", None)):
        return None
    kinds = [stored[name] for name in module.rope_type] if isinstance(module.rope_type, dict) else [stored]
    lengths = [one["original_max_position_embeddings"] for one in kinds if one.get("rope_type") == "longrope"]
    lengths += [module.config.max_position_embeddings for one in kinds if one.get("rope_type") == "dynamic"]
    return min(lengths, default=None)


def _joined(parts: list[Angles], dim: int) -> Angles:
    if torch.is_tensor(parts[0]):
        return torch.cat(parts, dim)
    return tuple(torch.cat(each, dim) for each in zip(*parts, strict=True))
