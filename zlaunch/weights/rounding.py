"""Rounds trained weights to 16 bits without erasing what they learnt.

A base's weights lie on the 16-bit grid, so rounding to the nearest value undoes any update of less than half a step.
"""

import math

import torch
import xxhash

LEAST_KEPT = 0.98  # of a tensor's update; below it, the tensor is rounded stochastically
_MEASURED = 1 << 20  # elements
_AT_ONCE = 1 << 18  # few enough to stay in the cache


def rounded(value: torch.Tensor, start: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """`value` in `dtype`, where training began at `start`. The same arguments always give the same result."""
    value = value.cpu()
    if share_kept(value, start, dtype) >= LEAST_KEPT:
        return value.to(dtype)
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
    result = torch.empty(value.shape, dtype=dtype)
    for part, place in zip(value.flatten().split(_AT_ONCE), result.view(-1).split(_AT_ONCE), strict=True):
        place.copy_(_stochastic(part, dtype, generator))
    return result


def share_kept(value: torch.Tensor, start: torch.Tensor, dtype: torch.dtype) -> float:
    """The share of the update's size that survives rounding to the nearest value, on a sample of the elements."""
    stride = math.ceil(value.numel() / _MEASURED) | 1  # an odd one visits every column
    value, start = value.flatten()[::stride].float(), start.flatten()[::stride].float()
    update = value - start
    # From a start that is off the grid, rounding errs as often with the update as against it.
    lost = ((value - value.to(dtype)) * update.sign())[start == start.to(dtype)]
    return 1 - float(lost.sum() / update.abs().sum()) if update.any() else 1.0


def _stochastic(value: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """One of each value's two neighbours on the grid, with odds that make the expected result the value itself."""
    nearest = value.to(dtype)
    error = value - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, math.inf).copysign(error.to(dtype)))
    odds = error / (other.float() - nearest)
    return torch.where(torch.rand(value.shape, generator=generator) < odds, other, nearest)
