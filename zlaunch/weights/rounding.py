"""Rounds trained weights to 16 bits without erasing what they learnt.

A base's weights lie on the 16-bit grid, so rounding to the nearest value undoes any update of less than half a step.
"""

import math

import numpy as np
import torch
import xxhash

from zlaunch.weights.tensors import PRECISIONS, Layout, Stream

LEAST_KEPT = 0.98  # of a tensor's update; below it, the tensor is rounded stochastically
_MEASURED = 1 << 18  # elements
_AT_ONCE = 1 << 16  # few enough to stay in the cache
_EXPONENT_BITS = 0x7F800000  # of an fp32 value


def may_erase(value: torch.Tensor, dtype: torch.dtype, trained_in: str | None = None) -> bool:
    """Whether saving in `dtype` could lose something that the model, which computed in `trained_in`, made use of."""
    return value.is_floating_point() and dtype.itemsize < value.itemsize and dtype != PRECISIONS.get(trained_in or "")


def rounded(value: torch.Tensor, start: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """`value` in `dtype`, where training began at `start`. The same arguments always give the same result."""
    value = value.cpu()
    if share_kept(value, start, dtype) >= LEAST_KEPT:
        return value.to(dtype)
    return _stochastic(value, dtype, name)


def rounded_without_start(values: Stream, layout: Layout, trained_in: str | None = None) -> Stream:
    """For weights whose start is not known. Those that crowd around the grid's points began there and moved little."""
    for key, value in values:
        dtype = layout[key].dtype
        if may_erase(value, dtype, trained_in) and _hugs_the_grid(value := value.cpu(), dtype):
            value = _stochastic(value, dtype, str(list(value.shape)))  # the copies of a tied tensor must stay equal
        yield key, value


def share_kept(value: torch.Tensor, start: torch.Tensor, dtype: torch.dtype) -> float:
    """The share of the update's size that survives rounding to the nearest value, on a sample of the elements."""
    value, start = _sample(value), _sample(start)
    update = value - start
    # From a start that is off the grid, rounding errs as often with the update as against it.
    lost = ((value - value.to(dtype)) * update.sign())[start == start.to(dtype)]
    return 1 - float(lost.sum() / update.abs().sum()) if update.any() else 1.0


def _hugs_the_grid(value: torch.Tensor, dtype: torch.dtype) -> bool:
    """Values that ignore the grid lie a quarter of a step from it on average, give or take 0.144 each."""
    steps, _ = _in_steps(_sample(value), dtype)
    distances = (steps - steps.round()).abs()
    return bool(distances.mean() < 0.24 - 4 * 0.144 / math.sqrt(len(distances) or 1))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    stride = math.ceil(tensor.numel() / _MEASURED) | 1  # an even one would miss most columns
    return tensor.flatten()[::stride].float()


def _stochastic(value: torch.Tensor, dtype: torch.dtype, seed: str) -> torch.Tensor:
    """One of each value's two neighbours, with odds that make the expected result the value itself."""
    generator = np.random.SFC64(xxhash.xxh32_intdigest(seed.encode()))  # several times as fast as torch's
    result = torch.empty(value.shape, dtype=dtype)
    for part, place in zip(value.detach().flatten().split(_AT_ONCE), result.view(-1).split(_AT_ONCE), strict=True):
        draws = torch.from_numpy(generator.random_raw(math.ceil(len(part) / 4)).view(np.uint16)[: len(part)])
        steps, scale = _in_steps(part.float(), dtype)
        below = steps.floor()
        goes_up = steps.sub_(below).add_(draws.float(), alpha=2**-16).floor_()
        place.copy_(below.add_(goes_up).mul_(torch.finfo(dtype).eps).mul_(scale))
    return result


def _in_steps(value: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Each fp32 value in steps of the grid, and its scale: the power of two, of which a step is the share `eps`."""
    grid = torch.finfo(dtype)
    scale = (value.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=grid.tiny)
    return (value / scale).div_(grid.eps), scale
