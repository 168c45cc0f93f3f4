"""Video files as cameras, editors and other programs write them."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.clips import random_frames, write_clip
from zlaunch.data.images.clips import ClipLengths, checked_clip, read_frames
from zlaunch.data.images.decode import BadImage
from zlaunch.errors import UsageError

LENGTHS = ClipLengths((5, 9), 16)
SHADE = 6  # Frame n of a lossy clip is this many times n bright.
MILLISECOND = Fraction(1, 1000)


def grey(count, size=(32, 16)):
    return [np.full((size[1], size[0], 3), SHADE * number, np.uint8) for number in range(count)]


def encoded(path, frames, codec="libx264", pix_fmt="yuv420p", fps=16, times=None, prepare=None, muxer=None, **fields):
    """`times` are the frames' timestamps in milliseconds, and `fields` are those of the encoder."""
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, fps)
        frames = [one if isinstance(one, av.VideoFrame) else av.VideoFrame.from_ndarray(one) for one in frames]
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, pix_fmt
        if times:
            stream.codec_context.time_base = MILLISECOND
        for name, value in fields.items():
            setattr(stream.codec_context, name, value)
        if prepare:
            prepare(container, stream)
        for number, frame in enumerate(frames):
            if times:
                frame.pts, frame.time_base = times[number], MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def pixels(path, count=1, fps=16):
    return np.stack(list(read_frames(path, count, fps, Image.Image.copy)))


def numbers(path, count, fps=16):
    return (pixels(path, count, fps).mean(axis=(1, 2, 3)) / SHADE).round().astype(int).tolist()


def refusal(path, lengths=LENGTHS):
    with pytest.raises(BadImage) as caught:
        checked_clip(path, lengths)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("a.m4v", "libx264", "yuv420p10le"),
        ("a.mov", "prores_ks", "yuv422p10le"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.mkv", "ffv1", "gray"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("b.avi", "libx264", "yuv420p"),  # Its frames are stored out of order, with no time at which to show them.
    ],
)
def test_each_format_gives_its_frames_in_order(tmp_path, name, codec, pix_fmt):
    path = encoded(tmp_path / name, grey(20), codec, pix_fmt)

    assert checked_clip(path, LENGTHS) == ((32, 16), pytest.approx(20 / 16, abs=0.002), pytest.approx(16, abs=0.03))
    assert numbers(path, 20) == list(range(20))


def test_a_lossless_clip_of_an_odd_size_comes_out_as_it_went_in(tmp_path):
    frames = random_frames(5, (33, 17))

    assert np.array_equal(pixels(write_clip(tmp_path / "a: b%d.mp4", frames), 5), frames)


@pytest.mark.parametrize(
    ("own", "fps", "expected"),
    [
        (32, 16, [0, 2, 4, 6, 8, 10]),
        (30, 16, [0, 2, 4, 6, 7, 9, 11, 13, 15]),
        (25, 15, [0, 2, 3, 5, 7, 8]),
        (8, 16, [0, 0, 1, 1, 2, 2]),
        (Fraction(24000, 1001), 24, list(range(40))),
    ],
)
def test_frames_are_resampled_to_the_nearest_in_time(tmp_path, own, fps, expected):
    assert numbers(encoded(tmp_path / "a.mp4", grey(40), fps=own), len(expected), fps) == expected


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("start", [0, 7000])
def test_a_variable_frame_rate_goes_by_the_timestamps_from_the_first_frame(tmp_path, name, start):
    times = [start + time for time in (0, 20, 40, 103, 197, 700, 800, 900)]
    path = encoded(tmp_path / name, grey(8), fps=10, times=times, max_b_frames=0)

    assert numbers(path, 10, fps=10) == [0, 3, 4, 4, 4, 4, 4, 5, 6, 7]
    assert checked_clip(path, LENGTHS).seconds == pytest.approx(1, abs=0.1)


def test_a_gif_holds_its_frames_and_is_white_where_it_is_transparent(tmp_path):
    frames = [Image.new("RGBA", (9, 7), colour) for colour in ("red", "blue", "lime")]
    for frame in frames:
        frame.putpixel((0, 0), (0, 0, 0, 0))
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:], duration=[100, 300, 200], disposal=2)

    read = pixels(tmp_path / "a.gif", 6, fps=10)

    assert checked_clip(tmp_path / "a.gif", LENGTHS).seconds == pytest.approx(0.6)
    assert read[:, 3, 3].tolist() == [[255, 0, 0]] + [[0, 0, 255]] * 3 + [[0, 255, 0]] * 2
    assert (read[:, 0, 0] == 255).all()


@pytest.mark.parametrize(("name", "codec", "pix_fmt"), [("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "png", "rgba")])
def test_what_is_transparent_is_white(tmp_path, name, codec, pix_fmt):
    values = np.zeros((16, 32, 4), np.uint8)
    values[:, 16:, 3] = 255
    path = encoded(tmp_path / name, [av.VideoFrame.from_ndarray(values, "rgba") for _ in range(3)], codec, pix_fmt)

    np.testing.assert_allclose(pixels(path, 3)[:, 8, [2, 29], 0], [[255, 0]] * 3, atol=3)


@pytest.mark.parametrize(("milliseconds", "end"), [(1000, 26), (2500, 40)])
def test_an_edit_list_hides_what_was_trimmed_and_may_outlast_the_frames(tmp_path, milliseconds, end):
    """A trim without a new encoding leaves the frames in the file."""
    path = encoded(tmp_path / "a.mp4", grey(40), max_b_frames=0, muxer={"video_track_timescale": "1600"})
    content = bytearray(path.read_bytes())
    struct.pack_into(">Ii", content, content.index(b"elst") + 12, milliseconds, 10 * 100)  # from frame 10
    path.write_bytes(content)

    assert checked_clip(path, LENGTHS).seconds == (end - 10) / 16
    assert numbers(path, end - 10) == list(range(10, end))


def with_matrix(path, a, b, c, d):
    """Writes the matrix of the track's header, by which a player takes (x, y) to (ax + cy, bx + dy)."""
    content = bytearray(path.read_bytes())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, *(round(one * 65536) for one in (a, b, 0, c, d)))
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    "matrix", [(0, 1, -1, 0), (0, -1, 1, 0), (-1, 0, 0, -1), (-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0), (0, -1, -1, 0)]
)
def test_a_turned_or_mirrored_clip_comes_out_as_it_is_shown(tmp_path, matrix):
    frames = random_frames(3, (6, 4))
    path = with_matrix(write_clip(tmp_path / "a.mp4", frames), *matrix)
    a, b, c, d = matrix
    y, x = np.mgrid[:4, :6]
    shown_x, shown_y = (values - values.min() for values in (a * x + c * y, b * x + d * y))

    assert checked_clip(path, LENGTHS).size == (shown_x.max() + 1, shown_y.max() + 1)
    assert np.array_equal(pixels(path, 3)[:, shown_y, shown_x], frames)


def test_a_slanted_clip_is_refused(tmp_path):
    assert "90 degrees" in refusal(with_matrix(encoded(tmp_path / "a.mp4", grey(3)), 0.7, 0.7, -0.7, 0.7))


def test_pixels_are_made_square_before_the_clip_is_turned(tmp_path):
    path = encoded(tmp_path / "a.mp4", grey(3), sample_aspect_ratio=Fraction(3, 2))

    assert checked_clip(path, LENGTHS).size == (48, 16)
    assert checked_clip(with_matrix(path, 0, 1, -1, 0), LENGTHS).size == (16, 48)


BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)


@pytest.mark.parametrize(
    ("weights", "is_full", "width", "tags"),
    [
        (BT709, False, 32, {"colorspace": 1, "color_range": 1}),
        (BT709, True, 32, {"colorspace": 1, "color_range": 2}),
        (BT601, False, 1280, {"colorspace": 6, "color_range": 1}),
        (BT601, True, 32, {"colorspace": 5, "color_range": 2}),
        (BT2020, False, 32, {"colorspace": 9, "color_range": 1}),
        (BT601, False, 32, {}),
        (BT709, False, 1280, {}),
    ],
)
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "ffv1")])
def test_colours_follow_the_range_and_the_matrix(tmp_path, name, codec, weights, is_full, width, tags):
    red, green, blue = colour = np.array([40, 200, 90])
    luma = weights[0] * red + (1 - sum(weights)) * green + weights[1] * blue
    chroma = np.array([(blue - luma) / (1 - weights[1]), (red - luma) / (1 - weights[0])]) / 2
    stored = [luma, *chroma + 128] if is_full else [16 + luma * 219 / 255, *chroma * 224 / 255 + 128]
    frame = av.VideoFrame(width, 16, "yuv420p")
    for plane, value in zip(frame.planes, stored, strict=True):
        plane.update(bytes([round(value)]) * plane.buffer_size)

    read = pixels(encoded(tmp_path / name, [frame], codec, options={"qp": "0"}, **tags))

    np.testing.assert_allclose(read[0, 8, 8], colour, atol=1)


@pytest.mark.parametrize("tags", [{"color_trc": 16}, {"color_trc": 18}, {"color_primaries": 11}])
def test_hdr_is_refused(tmp_path, tags):
    assert "HDR" in refusal(encoded(tmp_path / "a.mp4", grey(3), pix_fmt="yuv420p10le", **tags))


# The x and y of red, green and blue, by FFmpeg's numbers for BT.709, BT.2020 and Display P3.
PRIMARIES = {
    1: [(0.64, 0.33), (0.3, 0.6), (0.15, 0.06)],
    9: [(0.708, 0.292), (0.17, 0.797), (0.131, 0.046)],
    12: [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)],
}


def to_xyz(primaries):
    *columns, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*PRIMARIES[primaries], (0.3127, 0.329)))
    return np.transpose(columns) * np.linalg.solve(np.transpose(columns), white)


@pytest.mark.parametrize("primaries", PRIMARIES)
def test_wide_gamut_colours_become_those_of_srgb(tmp_path, primaries):
    colours = np.random.default_rng(0).integers(90, 256, (16, 16, 3))
    light = ((colours / 255 + 0.055) / 1.055) ** 2.4 @ np.linalg.solve(to_xyz(primaries), to_xyz(1)).T
    stored = (255 * (1.055 * light ** (1 / 2.4) - 0.055)).round().astype(np.uint8)
    path = encoded(tmp_path / "a.mp4", [stored], "libx264rgb", "rgb24", options={"qp": "0"}, color_primaries=primaries)

    np.testing.assert_allclose(pixels(path)[0], colours, atol=3)


def test_an_interlaced_clip_has_no_combing(tmp_path):
    combed = np.zeros((32, 32, 3), np.uint8)
    combed[::2] = 200

    path = encoded(tmp_path / "a.mp4", [combed] * 3, options={"x264-params": "tff=1", "qp": "1"})

    assert pixels(path).std() < 2


def add_cover(container, _stream=None):
    cover = container.add_stream("mjpeg")
    cover.width, cover.height, cover.pix_fmt = 64, 64, "yuvj420p"
    cover.disposition = av.stream.Disposition.attached_pic
    container.mux([*cover.encode(av.VideoFrame.from_ndarray(grey(1, (64, 64))[0])), *cover.encode()])


def add_stills(container, stream):
    """As a phone adds them to a motion photo, in a larger size."""
    stills = container.add_stream("mpeg4", 1, width=64, height=64)
    stills.disposition = stream.disposition = av.stream.Disposition.default
    container.mux([*stills.encode(av.VideoFrame.from_ndarray(grey(1, (64, 64))[0])), *stills.encode()])


def add_sound(container, _stream=None):
    """Three seconds of it."""
    sound = container.add_stream("aac", 8000, layout="mono")
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.float32), "fltp", "mono")
    silence.sample_rate, silence.pts = 8000, 0
    container.mux([*sound.encode(silence), *sound.encode()])


@pytest.mark.parametrize(
    ("name", "other"), [("a.mp4", add_cover), ("a.mp4", add_stills), ("a.mp4", add_sound), ("a.mkv", add_sound)]
)
def test_cover_art_and_longer_sound_change_nothing(tmp_path, name, other):
    path = encoded(tmp_path / name, grey(16), prepare=other)

    assert checked_clip(path, LENGTHS)[:2] == ((32, 16), pytest.approx(1, abs=0.002))
    assert numbers(path, 16) == list(range(16))


def test_sound_alone_is_refused(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        add_sound(container)

    assert refusal(tmp_path / "a.mp4") == "it has no video"


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [("a.webm", "libvpx", {"live": "1"}), ("a.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"})],
)
def test_a_recording_whose_header_has_no_length_is_measured(tmp_path, name, codec, muxer):
    path = encoded(tmp_path / name, grey(32), codec, muxer=muxer)

    assert checked_clip(path, LENGTHS).seconds == pytest.approx(2, abs=0.002)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt", "muxer"),
    [
        ("a.mp4", "libx264", "yuv420p", {}),
        ("a.mp4", "libx264", "yuv420p", {"movflags": "faststart"}),
        ("a.webm", "libvpx", "yuv420p", {}),
        ("a.avi", "mpeg4", "yuv420p", {}),
        ("a.gif", "gif", "rgb8", {}),
    ],
)
def test_a_file_that_is_cut_short_is_refused(tmp_path, name, codec, pix_fmt, muxer):
    path = encoded(tmp_path / name, random_frames(40, (64, 64)), codec, pix_fmt, muxer=muxer)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])

    assert "cut short" in refusal(path, ClipLengths((33,), 16))


def test_an_mp4_that_is_cut_between_two_frames_is_refused(tmp_path):
    path = encoded(tmp_path / "a.mp4", random_frames(40, (16, 16)), muxer={"movflags": "faststart"})
    with av.open(str(path)) as container:
        end = list(container.demux())[30].pos
    path.write_bytes(path.read_bytes()[:end])

    assert "cut short" in refusal(path)


def test_damage_is_refused_where_it_would_train(tmp_path):
    path = encoded(tmp_path / "a.mp4", random_frames(40, (64, 64)), max_b_frames=0)
    with av.open(str(path)) as container:
        packet = list(container.demux())[30]
    content = bytearray(path.read_bytes())
    content[packet.pos + 40 : packet.pos + packet.size] = bytes(packet.size - 40)
    path.write_bytes(content)

    assert "damaged" in refusal(path, ClipLengths((33,), 16))
    assert checked_clip(path, LENGTHS).seconds == 2.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is no MP4"),
        ("ffconcat version 1.0\nfile other.mp4\n", "is no MP4"),
        ("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp4\n#EXT-X-ENDLIST\n", "is no MP4"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_only_names_another_is_refused(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    encoded(tmp_path / "other.mp4", grey(9))
    (tmp_path / "a.mp4").write_text(text)

    assert message in refusal(tmp_path / "a.mp4")


def test_only_the_frames_that_are_used_are_converted(tmp_path):
    path = encoded(tmp_path / "a.mp4", grey(40), fps=64)
    resized = []

    assert len(list(read_frames(path, 5, 16, resized.append))) == len(resized) == 5


def test_without_pyav_the_message_says_how_to_install_it(tmp_path, monkeypatch):
    path = encoded(tmp_path / "a.mp4", grey(3))
    monkeypatch.setattr("zlaunch.compat.versions._version", lambda _name: None)

    with pytest.raises(UsageError, match=r"a\.mp4 is a clip.*pip install '?av"):
        checked_clip(path, LENGTHS)
