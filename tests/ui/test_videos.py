"""Video samples and a sample's inputs: their files, the report and the trackers. No ranks."""

import base64
import io
import json
import pickle

import av
import numpy as np
import pytest
from accelerate import PartialState
from PIL import Image, ImageSequence

from tests.support import pages
from tests.ui.test_page import laid_out, reported
from zlaunch.run.metrics import INPUTS, RunRecords, samples_at
from zlaunch.run.video import Video
from zlaunch.training import trackers
from zlaunch.ui import page

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (200, 160, 40), (0, 0, 0), (255, 255, 255)]


def of_colours(size=(48, 32), fps=16):
    return Video.of((Image.new("RGB", size, colour) for colour in COLOURS), fps)


def colours_in(content):
    """Each frame's first pixel, by the equations of BT.709 in the limited range."""
    with av.open(io.BytesIO(content)) as container:
        y, u, v = np.array([[bytes(plane)[0] for plane in frame.planes] for frame in container.decode()], float).T
    y, u, v = (y - 16) / 219, (u - 128) / 224, (v - 128) / 224
    return 255 * np.stack([y + 1.5748 * v, y - 0.1873 * u - 0.4681 * v, y + 1.8556 * u], axis=1)


def embedded(node):
    return [base64.b64decode(video.attributes["src"].split(",")[1]) for video in node.all("video")]


@pytest.mark.parametrize("fps", [16, 29.97, 0.5])
def test_a_video_is_what_browsers_play_with_its_colours_and_rate(fps):
    content = of_colours(fps=fps).content
    with av.open(io.BytesIO(content)) as container:
        (stream,) = container.streams
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 48, 32)
        assert codec.colorspace == codec.color_primaries == codec.color_range == 1  # BT.709, in the limited range
        assert [frame.time for frame in container.decode()] == pytest.approx(np.arange(len(COLOURS)) / fps)
    assert np.abs(colours_in(content) - COLOURS).max() < 4


def test_the_report_plays_a_small_copy_and_links_the_file(tmp_path):
    run = laid_out(tmp_path / "run")
    RunRecords(run, 0).sample(3, 0, "a hen", pickle.loads(pickle.dumps(of_colours((832, 480)))))
    figure = reported(run).one(data_step="3")

    assert figure.one("figcaption").text == "step 3, 832x480x6"
    assert (run.path / figure.one("a").attributes["href"]).read_bytes() == of_colours((832, 480)).content
    (small,) = embedded(figure)
    assert np.abs(colours_in(small) - COLOURS).max() < 10
    with av.open(io.BytesIO(small)) as container:
        stream = container.streams.video[0]
        assert (stream.width, stream.height, stream.average_rate) == (256, 148, 16)


@pytest.mark.parametrize(("frames", "fps"), [(49, 16), (5, 24)])
def test_noise_does_not_swell_the_report(tmp_path, frames, fps):
    run = laid_out(tmp_path / "run")
    blocks = np.random.default_rng(0).integers(0, 256, (frames, 64, 64, 3), dtype=np.uint8)
    video = Video.of((Image.fromarray(frame).resize((256, 256)) for frame in blocks), fps)
    RunRecords(run, 0).sample(0, 0, "noise", video)
    (small,) = embedded(reported(run))
    assert len(small) < 1.1 * page.PREVIEW_BYTES < len(video.content)


@pytest.mark.parametrize("content", [b"", b"not a video", of_colours().content[:900]])
def test_a_damaged_video_costs_the_report_one_cell(tmp_path, content):
    run = laid_out(tmp_path / "run")
    for step, video in enumerate([Video(content), of_colours()]):
        RunRecords(run, 0).sample(step, 0, "a hen", video)
    shown = reported(run)
    assert "can't be read" in shown.one(data_step="0").text
    assert len(embedded(shown)) == 1


def test_inputs_are_kept_once_and_stand_before_their_own_samples(tmp_path):
    run = laid_out(tmp_path / "run")
    red, green, blue = (Image.new("RGB", (24, 16), colour) for colour in COLOURS[:3])
    for step in (0, 5):
        for number, inputs in enumerate([[red, green], [blue]]):
            sample = Image.new("RGB", (8, 8), "white")
            sample.info[INPUTS] = inputs
            RunRecords(run, 0).sample(step, number, "make it white", sample)

    assert len(list(run.samples.glob("inputs/*"))) == 3
    assert json.loads(run.sample(5).read_text().splitlines()[1])["inputs"][0].startswith("inputs/")
    rows = [pages.images(row) for row in reported(run).one(id="samples").all("article")]
    white = COLOURS[-1]
    for row, expected in zip(rows, [[*COLOURS[:2], white, white], [COLOURS[2], white, white]], strict=True):
        assert np.abs(np.subtract([image.getpixel((0, 0)) for image in row], expected)).max() < 4


def sent(tmp_path, kind):
    run = laid_out(tmp_path / "run")
    RunRecords(run, 0).sample(7, 0, "a hen", of_colours(fps=20))
    PartialState()  # A rank has one, and accelerate logs through it.
    tracker = kind(tmp_path, "run", {})
    tracker.start(None, 0)
    tracker.samples(7, list(samples_at(run, 7)))
    tracker.finish("finished")


def test_tensorboard_gets_a_video_as_a_gif(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sent(tmp_path, trackers.TensorBoard)
    (event,) = EventAccumulator(str(tmp_path)).Reload().Images("samples/0")
    gif = Image.open(io.BytesIO(event.encoded_image_string))
    assert (event.step, gif.size, gif.info["duration"]) == (7, (48, 32), 50)
    colours = [frame.convert("RGB").getpixel((0, 0)) for frame in ImageSequence.Iterator(gif)]
    assert np.abs(np.subtract(colours, COLOURS)).max() < 6


@pytest.mark.sweep
def test_wandb_gets_the_mp4(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    sent(tmp_path, trackers.WandB)
    (file,) = tmp_path.glob("wandb/offline-run-*/files/media/videos/**/*.mp4")
    assert file.read_bytes() == of_colours(fps=20).content


@pytest.mark.sweep
def test_mlflow_gets_the_mp4(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    sent(tmp_path, trackers.MLflow)
    (file,) = tmp_path.glob("mlruns/**/samples/step-7/*.mp4")
    assert file.read_bytes() == of_colours(fps=20).content
