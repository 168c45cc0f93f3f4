"""Video samples, as mp4 files that browsers play, and their small previews. PyAV is imported only when one is used."""

import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Self

from PIL import Image

SUFFIX = ".mp4"
QUALITY = 18  # x264's constant rate factor. Its losses are hard to see.
PREVIEW_QUALITY = 26
# Without these marks, a player guesses the colours by the video's height.
_COLOURS = "colorprim=bt709:transfer=iec61966-2-1:colormatrix=bt709"


@dataclass
class Video:
    """An mp4 file in memory. It is about a hundredth of its frames, so ranks send it to each other as it is."""

    content: bytes
    info: dict[str, Any] = field(default_factory=dict)  # as a PIL image's

    @classmethod
    def of(cls, frames: Iterable[Image.Image], fps: float) -> Self:
        return cls(_encoded(frames, Fraction(fps).limit_denominator(1001), {"crf": QUALITY}))

    def save(self, path: Path) -> None:
        path.write_bytes(self.content)


def suffix_of(sample: Image.Image | Video) -> str:
    return SUFFIX if isinstance(sample, Video) else ".png"


class Preview(NamedTuple):
    """The frames of a video sample, scaled down."""

    frames: list[Image.Image]
    fps: Fraction
    full_size: tuple[int, int]

    @classmethod
    def of(cls, path: Path, longest_side: int) -> Self:
        """Raises `ValueError` or `OSError` for a file that can't be read."""
        import av

        try:
            with path.open("rb") as file, av.open(file, "r", format="mp4") as container:
                stream = container.streams.video[0]
                frames = list(_scaled(container.decode(stream), longest_side))
                fps, size = stream.average_rate, (stream.width, stream.height)
        except (av.FFmpegError, IndexError) as error:
            raise ValueError(f"{path} is damaged") from error
        if not (frames and fps):
            raise ValueError(f"{path} has no frames")
        return cls(frames, fps, size)

    def mp4(self, most_bytes: int) -> bytes:
        """The frames take at most `most_bytes`: a quarter in the encoder's first buffer, and the rest over time."""
        bits = 8 * most_bytes
        rate = round(bits * 3 / 4 * self.fps / len(self.frames))
        return _encoded(self.frames, self.fps, {"crf": PREVIEW_QUALITY, "maxrate": rate, "bufsize": bits // 4})

    def gif(self) -> bytes:
        first, *others = self.frames
        file = io.BytesIO()
        first.save(file, "GIF", save_all=True, append_images=others, duration=round(1000 / self.fps), loop=0)
        return file.getvalue()


def _scaled(frames: Iterable[Any], longest_side: int) -> Iterator[Image.Image]:
    """The frames as images with even sides, which yuv420p needs."""
    for frame in frames:
        scale = min(1, longest_side / max(frame.width, frame.height))
        width, height = (max(2, round(side * scale / 2) * 2) for side in (frame.width, frame.height))
        yield frame.to_image(width=width, height=height, src_colorspace="ITU709", interpolation="AREA")


def _encoded(frames: Iterable[Image.Image], fps: Fraction, rate_control: dict[str, int]) -> bytes:
    import av

    frames = iter(frames)
    first = next(frames)
    options = {name: str(value) for name, value in rate_control.items()} | {"x264-params": _COLOURS}
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", fps, options)
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = first.size
        stream.pix_fmt = "yuv420p"
        stream.codec_context.thread_count = 1  # Otherwise the file would depend on the machine's cores.
        for picture in itertools.chain([first], frames):
            frame = av.VideoFrame.from_image(picture)
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range=1)))
        container.mux(stream.encode())
    return file.getvalue()
