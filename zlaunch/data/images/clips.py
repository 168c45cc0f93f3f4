"""Reads video clips with PyAV: upright, with square pixels, in sRGB, and at the model's frame rate."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from zlaunch.compat.versions import install_command
from zlaunch.data.images.decode import BadImage, Resize, Size
from zlaunch.errors import UsageError

CLIP_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi")
# FFmpeg goes by a file's content, and a playlist or a concat list would have it open other files and URLs.
ONLY_THIS_FILE = {"format_whitelist": "mov,matroska,avi,gif", "protocol_whitelist": "none"}


class ClipLengths(NamedTuple):
    """The lengths at which clips train."""

    frames: tuple[int, ...]  # from the shortest
    fps: float

    def frames_in(self, seconds: float) -> int:
        """How many frames a clip has at this frame rate."""
        return max(1, math.floor(seconds * self.fps + 0.5))

    def longest_in(self, seconds: float) -> int:
        """The length that a clip takes, or 0 if it is too short for all."""
        return max((count for count in self.frames if count <= self.frames_in(seconds)), default=0)


class Clip(NamedTuple):
    size: Size  # as it is shown
    seconds: float


def checked_clip(path: Path, lengths: ClipLengths) -> Clip:
    """What a clip holds, once all of it that can train is known to decode."""
    with _opened(path) as video:
        frames = [(time, frame.duration) for time, frame in video.frames()]
        size = next(read_frames(path, 1, lengths.fps, Image.Image.copy)).size
        return Clip(size, float(frames[-1][0] + frames[-1][1] * video.stream.time_base))


def read_frames(path: Path, count: int, fps: float, resize: Resize) -> Iterator[Image.Image]:
    """The clip's first `count` frames at this frame rate. Only these are converted, and each is resized at once.

    Each is the frame that is nearest in time, but a frame that is held is never left over half a step early.
    """
    step = 1 / Fraction(fps or 1)
    done = 0
    with _opened(path) as video:
        for (time, frame), (following, _) in itertools.pairwise(itertools.chain(video.frames(), [(None, None)])):
            last = count * step if following is None else following - min(following - time, step) / 2
            if times := min(count, math.floor(last / step) + 1) - done:
                yield from itertools.repeat(resize(frame.to_image()), times)
                done += times
            if done == count:
                return


class _Video:
    def __init__(self, container: Any) -> None:
        self._container = container
        self.stream = container.streams.video[0]

    def frames(self) -> Iterator[tuple[Any, Any]]:
        first = None
        for frame in self._container.decode(self.stream):
            first = frame.pts if first is None else first
            yield (frame.pts - first) * self.stream.time_base, frame


@contextmanager
def _opened(path: Path) -> Iterator[_Video]:
    if not find_spec("av"):
        raise UsageError(f"{path} is a clip, and reading it takes PyAV. Run `{install_command('av')}`.")
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", container_options=ONLY_THIS_FILE) as container:
            yield _Video(container)
    except (av.FFmpegError, OSError) as error:
        raise BadImage(f"it is damaged or cut short ({error.strerror})") from None
