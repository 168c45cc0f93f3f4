"""The 8-bit moments inside an optimizer of bitsandbytes, to and from fp32 on the host."""

from collections.abc import Iterable
from typing import Any

import torch
from bitsandbytes.functional import dequantize_blockwise

BLOCK = 256  # So many values share a scale.


def read_moment(optimizer: Any, weight: torch.Tensor, number: int) -> torch.Tensor:
    """A weight's first or second moment."""
    codes, scales, levels = (optimizer.state[weight][f"{name}{number}"].cpu() for name in ("state", "absmax", "qmap"))
    return dequantize_blockwise(codes, absmax=scales, code=levels, blocksize=BLOCK)


def write_moments(optimizer: Any, weight: torch.Tensor, moments: Iterable[torch.Tensor], updates: int) -> None:
    optimizer.init_state(optimizer.param_groups[0], weight, 0, 0)
    state = optimizer.state[weight]
    state["step"] = updates
    for number, moment in enumerate(moments, 1):
        codes, scales = _quantize(moment, state[f"qmap{number}"].cpu())
        state[f"state{number}"].copy_(codes)
        state[f"absmax{number}"].copy_(scales)


def _quantize(values: torch.Tensor, levels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Undoes `read_moment`. The library's own function would not, since the signed levels stop short of -1."""
    blocks = torch.nn.functional.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
    scales = blocks.amax(1) / levels[-1]
    if levels[0] < 0:
        scales = scales.maximum(blocks.amin(1) / levels[0])
    shares = (blocks / scales[:, None]).nan_to_num_().flatten()[: len(values)]
    return torch.bucketize(shares, (levels[1:] + levels[:-1]) / 2, out_int32=True), scales
