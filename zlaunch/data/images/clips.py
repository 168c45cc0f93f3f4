"""Reads video clips with PyAV: upright, with square pixels, in sRGB, and at the model's frame rate."""

import itertools
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from zlaunch.compat.versions import has_extra, install_command
from zlaunch.data.images.decode import LFS_ADVICE, LFS_POINTER, SUFFIXES, BadImage, Resize, Size, animation_of, is_image
from zlaunch.errors import UsageError

CLIP_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi")
# FFmpeg goes by a file's content, and a playlist or a concat list would have it open other files and URLs.
ONLY_THIS_FILE = {"format_whitelist": "mov,matroska,avi,gif", "protocol_whitelist": "none"}
MAX_FRAME_PIXELS = 8192 * 4608
MOST_MISSING = Fraction(1, 4)  # in seconds. A file that ends earlier than its header says is cut short.
FEWEST_TO_HOLD = 16  # frames. In a shorter clip, one that is held would be too large a share.
HDR = "it is HDR, or has colours that can't be read"
HDR_ADVICE = (
    "Export HDR clips as SDR (BT.709), or convert each with FFmpeg 8 or later:\n  ffmpeg -i in.mov -crf 16 -vf "
    "scale=out_primaries=bt709:out_transfer=bt709:out_color_matrix=bt709:intent=perceptual,format=yuv420p out.mp4"
)

# FFmpeg's numbers for a frame's colours.
_RGB, _UNSPECIFIED = 0, 2
_FULL_RANGE = 2
_MATRICES = {1: "ITU709", 4: "FCC", 5: "ITU601", 6: "ITU601", 7: "SMPTE240M", 9: "BT2020"}
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_CINEMA_PRIMARIES = (10, 11)  # XYZ and DCI-P3, which have another white
# From linear BT.2020 and Display P3 to linear sRGB.
_TO_SRGB = {
    9: ((1.6605, -0.5876, -0.0729), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1188)),
    12: ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0982)),
}
_DOLBY_VISION = ("dvhe", "dvh1")  # Without its metadata, such a stream is green and purple.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop the alpha of a WebM.

# What makes a frame upright, by the signs of the four values of its display matrix that turn and mirror it.
_TRANSPOSITIONS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (1, 0, 0, 1): None,
}


class ClipLengths(NamedTuple):
    """The lengths at which clips train."""

    frames: tuple[int, ...]  # from the shortest
    fps: float

    def longest_in(self, seconds: float, most: float = math.inf) -> int:
        """The length that a clip takes, up to `most`, or 0 if it is too short for all.

        Clips are cut to whole seconds, which leaves them one frame short of a model's lengths. That one is made up for.
        """
        has = frames_in(seconds, self.fps)
        most = min(most, has + 1 if has >= FEWEST_TO_HOLD else has)
        return max((count for count in self.frames if count <= most), default=0)


class Clip(NamedTuple):
    size: Size  # as it is shown
    seconds: float
    fps: float  # its own, on average


def frames_in(seconds: float, fps: float) -> int:
    return max(1, math.floor(seconds * fps + 0.5))


def can_train(path: Path, reads_clips: bool) -> bool:
    """Whether the file is an image, or a clip that is to be read."""
    return is_image(path) or (reads_clips and path.suffix.lower() in CLIP_SUFFIXES)


def is_clip(path: Path) -> bool:
    """Whether a video family reads the file as a clip. One from a table has no suffix, and a GIF may be a still."""
    if path.suffix.lower() in CLIP_SUFFIXES:
        return True
    animation = animation_of(path)
    if animation and animation != "GIF":
        raise BadImage(f"it is an animated {animation}, which can't be read as a clip; convert it to mp4 or GIF")
    return path.suffix.lower() not in SUFFIXES if animation is None else bool(animation)


def checked_clip(path: Path, lengths: ClipLengths) -> Clip:
    """What a clip holds, once the frames that can train are known to decode. The rest is read, and not decoded."""
    with _opened(path) as video:
        frames = video.frames()
        _, first = next(frames)
        size = video.picture(first).size
        for time, _ in frames:
            if time * lengths.fps > lengths.frames[-1]:
                break
        seconds, count = video.read_to_end()
        if video.format == "gif" and not _ends_as_a_gif(path):  # It has no header that tells its length.
            raise BadImage("it is cut short")
    return Clip(size, float(seconds), float(count / seconds))


def read_frames(path: Path, count: int, fps: float, resize: Resize) -> Iterator[Image.Image]:
    """The clip's first `count` frames at this frame rate. Only these are converted, and each is resized at once.

    Each is the frame that is nearest in time, but a frame that is held is never left over half a step early.
    """
    step = 1 / Fraction(fps)
    done = 0
    with _opened(path) as video:
        frames = itertools.chain(video.frames(), [((count + 1) * step, None)])  # The last frame is held to the end.
        for (time, frame), (following, _) in itertools.pairwise(frames):
            until = following - min(following - time, step) / 2
            if times := min(count, math.floor(until / step) + 1) - done:
                yield from itertools.repeat(_in_srgb(resize(video.picture(frame)), frame), times)
                done += times
            if done == count:
                return


class _Video:
    """One pass over the video stream of an open file. Times are exact, in seconds."""

    def __init__(self, container: Any) -> None:
        import av

        self._container = container
        self._stream = stream = _main_stream(container)
        self._decoder = stream.codec_context
        _check_stream(stream)
        if {name.lower(): value for name, value in stream.metadata.items()}.get("alpha_mode") == "1":
            self._decoder = av.CodecContext.create(_ALPHA_DECODERS.get(self._decoder.name, self._decoder.name), "r")
        self._decoder.thread_count = 1  # Several clips are read at once, and each thread would hold frames.
        # By default, a decoder paints over damage.
        self._decoder.options = {"err_detect": "crccheck+explode", "max_pixels": str(MAX_FRAME_PIXELS)}
        self.format = container.format.name
        self._has_only_dts = self.format == "avi"
        self._frame_time = 1 / Fraction(stream.guessed_rate or 25)  # for a frame that has no duration
        self._packets = self._demuxed()
        self._transposition: Image.Transpose | None = None
        self._start = Fraction(0)  # of the first frame that is shown
        self._end = Fraction(0)  # of the last frame that has been read
        self._end_of_file = Fraction(0)  # The sound may last longer.
        self._count = 0

    def frames(self) -> Iterator[tuple[Fraction, Any]]:
        """Each frame after its time, which counts from the first frame. The decoder drops what an edit list hides."""
        previous = None
        for frame in self._decoded():
            stamp = frame.dts if self._has_only_dts else frame.pts
            time = (previous or 0) + self._frame_time if stamp is None else stamp * self._stream.time_base
            if previous is None:
                self._start = time
                self._transposition = _transposition_of(frame)
            elif time < previous:
                raise BadImage("its timestamps run backwards; encode it again")
            previous = time
            yield time - self._start, frame
        if previous is None:
            raise BadImage("it has no frames")

    def picture(self, frame: Any) -> Image.Image:
        """The frame as a player shows it, with what is transparent turned white."""
        image = _in_rgb(frame)
        if frame.interlaced_frame:  # Its two fields are of different moments, so one is dropped.
            image = image.resize((image.width, max(1, image.height // 2)), Image.Resampling.NEAREST)
        shown = _shown_size(frame, self._stream.sample_aspect_ratio)
        if image.size != shown:
            image = image.resize(shown, Image.Resampling.LANCZOS)
        return image if self._transposition is None else image.transpose(self._transposition)

    def read_to_end(self) -> tuple[Fraction, int]:
        """The clip's length, and its number of frames. A header may lack them, or promise more than there is."""
        for _ in self._packets:
            pass
        stream = self._stream
        if stream.duration:
            found, promised = self._end, ((stream.start_time or 0) + stream.duration) * stream.time_base
        else:
            found, promised = self._end_of_file, Fraction(self._container.duration or 0, 10**6)
        is_cut = promised - found > MOST_MISSING
        if self.format.startswith("mov"):  # An edit list may outlast the frames, but the index has the place of each.
            is_cut = stream.index_entries[-1].pos >= self._container.size
        if is_cut:
            raise BadImage(f"it is cut short, at {float(found):.1f} of {float(promised):.1f} seconds")
        start = 0 if self._has_only_dts else self._start
        return max(self._end - start, self._frame_time), self._count

    def _decoded(self) -> Iterator[Any]:
        for packet in itertools.chain(self._packets, [None]):  # None asks for the frames that are held back.
            for frame in self._decoder.decode(packet):
                if frame.is_corrupt:
                    raise BadImage("it is damaged")
                yield frame

    def _demuxed(self) -> Iterator[Any]:
        for packet in self._container.demux():
            if packet.is_corrupt:
                raise BadImage("it is damaged or cut short")
            if not packet.size:
                continue
            is_ours = packet.stream.index == self._stream.index
            stamp = packet.dts if self._has_only_dts or packet.pts is None else packet.pts
            if stamp is not None and not packet.is_discard:
                end = stamp * packet.time_base + ((packet.duration or 0) * packet.time_base or self._frame_time)
                self._end_of_file = max(self._end_of_file, end)
                if is_ours:
                    self._end = max(self._end, end)
                    self._count += 1
            if is_ours:
                yield packet


@contextmanager
def _opened(path: Path) -> Iterator[_Video]:
    if not has_extra("av"):
        raise UsageError(f"{path} is a clip, and reading it takes PyAV. Run `{install_command('av')}`.")
    import av

    try:
        with path.open("rb") as file:
            if file.peek().startswith(LFS_POINTER):
                raise BadImage(LFS_ADVICE)
            try:
                container = av.open(file, "r", container_options=ONLY_THIS_FILE, metadata_errors="replace")
            except (av.FFmpegError, OSError):  # It may seek before the start of a short file.
                raise BadImage("it is cut short, or is no MP4, MOV, WebM, MKV, AVI or GIF") from None
            with container:
                yield _Video(container)
    except av.FFmpegError as error:
        raise BadImage(f"it is damaged or cut short ({error.strerror})") from None
    except OSError as error:
        raise BadImage(f"it can't be read ({error.strerror})") from None


def _ends_as_a_gif(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        return file.read().rstrip(b"\0\r\n ").endswith(b";")


def _main_stream(container: Any) -> Any:
    """The video stream that a player shows. Cover art and a motion photo's stills are video streams too."""
    from av.stream import Disposition

    pictures = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
    if not (streams := [stream for stream in container.streams.video if not stream.disposition & pictures]):
        raise BadImage("it has no video")
    if not (known := [stream for stream in streams if stream.codec_context]):
        raise BadImage("its codec can't be read; convert it to H.264")
    return max(known, key=lambda one: (bool(one.disposition & Disposition.default), one.frames, one.width * one.height))


def _check_stream(stream: Any) -> None:
    codec = stream.codec_context
    if math.prod(_shown_size(codec, stream.sample_aspect_ratio)) > MAX_FRAME_PIXELS:
        raise BadImage("its frames are larger than 8K; scale it down")
    is_dolby_vision = codec.codec_tag in _DOLBY_VISION
    if codec.color_trc in _HDR_TRANSFERS or codec.color_primaries in _CINEMA_PRIMARIES or is_dolby_vision:
        raise BadImage(HDR)


def _shown_size(stored: Any, pixel_aspect: Fraction | None) -> Size:
    return max(1, round(stored.width * (pixel_aspect or 1))), stored.height


def _transposition_of(frame: Any) -> Image.Transpose | None:
    if not (matrix := frame.side_data.get("DISPLAYMATRIX")):
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    signs: Any = tuple((value > 0) - (value < 0) for value in (a, b, c, d))
    if signs not in _TRANSPOSITIONS:
        raise BadImage("its rotation is no multiple of 90 degrees; encode it again")
    return _TRANSPOSITIONS[signs]


def _in_rgb(frame: Any) -> Image.Image:
    from av.video.reformatter import Interpolation

    matrix = _MATRICES.get(frame.colorspace)
    if frame.colorspace in (_RGB, _UNSPECIFIED):  # Players guess by the size.
        matrix = "ITU709" if frame.width >= 1280 or frame.height > 576 else "ITU601"
    if not matrix:
        raise BadImage(HDR)
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    values = frame.to_ndarray(
        format="rgba" if has_alpha else "rgb24",
        src_colorspace=matrix,
        src_color_range=frame.color_range,
        dst_color_range=_FULL_RANGE,
        # FFmpeg's fast conversion is too dark by a shade or two, and differs between processors.
        interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT,
        threads=1,
    )
    image = Image.fromarray(values)
    if not has_alpha:
        return image
    colours = image.convert("RGB")
    colours.paste("white", mask=ImageOps.invert(image.getchannel("A")))
    return colours


def _in_srgb(picture: Image.Image, frame: Any) -> Image.Image:
    """The picture of a wide-gamut frame, clipped to sRGB as a photo is. Otherwise it would train washed out."""
    if not (matrix := _TO_SRGB.get(frame.color_primaries)):
        return picture
    shades = np.arange(256, dtype=np.float32) / 255
    light = np.where(shades > 0.04045, ((shades + 0.055) / 1.055) ** 2.4, shades / 12.92)  # sRGB's curve
    mixed = (light[np.asarray(picture)] @ np.array(matrix, np.float32).T).clip(0, 1)
    values = np.where(mixed > 0.0031308, 1.055 * mixed ** (1 / 2.4) - 0.055, mixed * 12.92)
    return Image.fromarray((values * 255).round().astype(np.uint8))
