"""Writes video clips whose frames are known."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np


def random_frames(count: int, size: tuple[int, int], seed: int = 0) -> np.ndarray:
    """Frames of noise, as (frame, y, x, RGB) in 8 bits."""
    width, height = size
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), dtype=np.uint8)


def write_clip(path: Path, frames: Sequence[np.ndarray] | np.ndarray, fps: int | Fraction = 16) -> Path:
    """Writes RGB frames of any size without loss, to an .mp4, .mov or .mkv."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", fps, {"qp": "0", "preset": "ultrafast"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "rgb24"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())
    return path
