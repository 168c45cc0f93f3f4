"""Copies a micro-batch's tensors to the GPU, without waiting for the work that is queued there."""

from functools import cache

import torch

INLINE_BYTES = 64 * 1024  # CUDA takes a copy of up to this size into its queue at once.


def upload(values: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A larger copy from pageable memory may wait for all the work on its stream, even if it is `non_blocking`.

    So it gets a stream that has no other work. Pinning it would not do, since freeing pinned memory waits too.
    """
    if device.type != "cuda" or values.is_cuda or values.nbytes <= INLINE_BYTES:
        return values.to(device, dtype, non_blocking=True)
    stream = _stream(device)
    with torch.cuda.stream(stream):
        uploaded = values.to(device, dtype, non_blocking=True)
    computing = torch.cuda.current_stream(device)
    computing.wait_stream(stream)
    uploaded.record_stream(computing)  # Otherwise the next upload could take its memory while kernels still read it.
    return uploaded


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
