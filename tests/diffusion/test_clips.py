"""Clips as training data: their layouts, their lengths, and what the screen says of them."""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from tests.diffusion.test_clip_files import encoded, grey
from tests.diffusion.test_datasets import config, task_of
from tests.diffusion.test_images import Notes, found, note_with, saved, write
from tests.support import pipelines, wan
from tests.support.clips import random_frames, write_clip
from zlaunch.data.images import catalog
from zlaunch.data.images.clips import ClipLengths
from zlaunch.data.images.splits import find_images
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.init.from_data import IMAGE_MODEL, VIDEO_MODEL, from_data
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import View

SIZE = wan.SIDE, wan.SIDE


def clip(folder, count=9, fps=16, size=(8, 8)):
    return write_clip(folder / "scratch.mp4", random_frames(count, size, seed=count), fps).read_bytes()


def animation(kind="GIF", count=6):
    frames = [pipelines.image((8, 8), seed) for seed in range(count)]
    return saved(frames[0], kind, save_all=True, append_images=frames[1:], duration=100)


def found_clips(path, notes=None, subsample=False, **keys):
    spec = {"task": "diffusion", "model": {"path": "m"}, "data": {"path": str(path), **keys}, "output": "o"}
    notes = Progress() if notes is None else notes
    return find_images(Spec.model_validate(spec), notes, subsample, ClipLengths((5, 9), 16))


def lengths(images):
    return sorted((*image.captions, round(image.seconds * 16), image.repeats) for image in images)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return wan.save(tmp_path_factory.mktemp("wan"), "wan21")


def test_only_a_video_family_reads_the_clips_among_images(tmp_path):
    files = {"a.MP4": clip(tmp_path), "b.gif": animation(), "c.gif": animation(count=1), "d.png": 1, "e.mts": "?"}
    folder = write(tmp_path / "data", files | {f"{name}.txt": name for name in "abcd"})

    of_video, of_images = found_clips(folder, for_video := Notes()), found(folder, for_images := Notes())

    assert lengths(of_video.train) == [("a", 9, 1), ("b", 10, 1), ("c", 0, 1), ("d", 0, 1)]
    assert for_video == [f"Skipped 1 as MTS clips, which must first be converted to MP4: {folder / 'e.mts'}."]
    assert lengths(of_images.train) == [("b", 0, 1), ("c", 0, 1), ("d", 0, 1)]
    assert "a.MP4" in note_with(for_images, "neither images nor captions")


def test_a_family_of_images_says_what_a_folder_of_clips_needs(tmp_path):
    with pytest.raises(UsageError, match="Clips need a video model"):
        found(write(tmp_path / "data", {"a.mp4": clip(tmp_path)}))


ROWS = [{"video": "a.mp4", "image": None, "caption": "a fox"}, {"video": None, "image": "b.png", "caption": "a hen"}]
LAYOUTS = {
    "a pattern": ("*", {"a.mp4.txt": "a fox", "b.caption": "a hen"}, {}),
    "videofolder": ("", {"metadata.csv": "file_name,text\na.mp4,a fox\nb.png,a hen\n"}, {}),
    "DiffSynth": ("", {"metadata.csv": "\ufeffVideo,prompt\r\nA.MP4,a fox\r\nb.png,a hen\r\n"}, {}),
    "a column for each": ("rows.jsonl", {"rows.jsonl": "\n".join(map(json.dumps, ROWS))}, {}),
    "mapped": ("rows.csv", {"rows.csv": "take,says\na.mp4,a fox\nb.png,a hen"}, {"take": "video", "says": "text"}),
    "kohya": ("set.toml", {"set.toml": config("image_dir = '.'"), "a.txt": "a fox", "b.txt": "a hen"}, {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_clips_come_in_the_layouts_of_images(tmp_path, layout):
    place, files, columns = LAYOUTS[layout]
    folder = write(tmp_path / "data", {"a.mp4": clip(tmp_path), "b.png": 1} | files)

    assert lengths(found_clips(folder / place, columns=columns).train) == [("a fox", 9, 1), ("a hen", 0, 1)]


@pytest.mark.parametrize("subsample", [False, True])
def test_parquet_holds_clips_gifs_and_stills(tmp_path, subsample):
    contents = clip(tmp_path), animation(), saved(pipelines.image((8, 8), 1))
    table = datasets.Dataset.from_dict({"video": [{"bytes": one, "path": None} for one in contents], "text": [*"abc"]})
    table.cast_column("video", datasets.Video(decode=False)).to_parquet(tmp_path / "rows.parquet")

    images = found_clips(tmp_path / "rows.parquet", subsample=subsample).train

    assert lengths(images) == [("a", 9, 1), ("b", 10, 1), ("c", 0, 1)]
    assert np.array_equal(np.stack(list(images[0].open_frames(9, 16))), random_frames(9, (8, 8), seed=9))


def test_kohyas_folders_repeat_clips_and_some_are_held_out_or_of_the_class(tmp_path):
    files = {"data/3_a fox/a.mp4": clip(tmp_path), "val/b.mp4": clip(tmp_path, 5), "reg/c.mp4": clip(tmp_path, 6)}
    write(tmp_path, files | {"val/b.txt": "a hen"})

    prior = {"path": str(tmp_path / "reg"), "prompt": "a dog"}
    train, validation, of_class, _ = found_clips(tmp_path / "data", eval=str(tmp_path / "val"), prior=prior)

    assert list(map(lengths, (train, validation, of_class))) == [
        [("a fox", 9, 3)],
        [("a hen", 5, 1)],
        [("a dog", 6, 1)],
    ]


def test_every_clip_that_cannot_train_is_named_at_once(tmp_path):
    good = clip(tmp_path)
    files = {
        "good.mp4": good,
        "short.mp4": clip(tmp_path, 8, fps=32),
        "cut.mp4": good[:900],
        "a.webp": animation("WEBP"),
        "phone.mp4": encoded(tmp_path / "hlg.mp4", grey(9), color_trc=18).read_bytes(),
    }

    with pytest.raises(UsageError) as caught:
        found_clips(write(tmp_path / "data", files), prompt="a fox")

    message = str(caught.value)
    assert "4 of 5 files can't be used" in message
    assert (
        "short.mp4: it is too short: 0.25 seconds are 4 frames at 16 fps, and the shortest of data.frames is 5"
        in message
    )
    assert "cut.mp4: it is cut short" in message
    assert "a.webp: it is an animated WEBP" in message
    assert "phone.mp4: it is HDR" in message
    assert "ffmpeg -i" in message


def test_a_clip_is_never_read_whole_so_the_limit_of_images_does_not_hold(tmp_path, monkeypatch):
    folder = write(tmp_path / "data", {"a.mp4": clip(tmp_path)})
    monkeypatch.setattr(catalog, "MAX_BYTES", 100)
    monkeypatch.delattr(Path, "read_bytes")

    (image,) = found_clips(folder, prompt="a fox").train

    assert View(image, (8, 8), frames=9, fps=16).pixels().shape == (3, 9, 8, 8)


def test_the_crop_the_flip_and_the_mask_hold_for_all_frames(tmp_path):
    frames = random_frames(18, (16, 8))
    mask = np.zeros((8, 16), np.uint8)
    mask[:, :8] = 255
    write_clip(tmp_path / "data/a.mp4", frames, fps=32)
    write(tmp_path / "data", {"a-masklabel.png": saved(Image.fromarray(mask))})
    (image,) = found_clips(tmp_path / "data", prompt="a fox", masks=True).train

    view = View(image, (8, 8), is_flipped=True, frames=9, fps=16)

    expected = frames[::2, :, 4:12][:, :, ::-1]
    assert torch.equal(view.pixels(), torch.from_numpy(expected.copy()).permute(3, 0, 1, 2) / 127.5 - 1)
    assert np.array_equal(view.picture(), expected[0])
    assert view.loss_mask(4, 0).expand(1, 3, 2, 2).tolist() == [[[[0, 1], [0, 1]]] * 3]
    with pytest.raises(UsageError, match="transparency can't be its mask"):
        found_clips(tmp_path / "data", prompt="a fox", masks="alpha")


@pytest.mark.parametrize("change", ["other frames", "cut short", "gone"])
def test_a_clip_that_changes_during_the_run_is_named(tmp_path, change):
    file = write(tmp_path / "data", {"a.mp4": clip(tmp_path)}) / "a.mp4"
    (image,) = found_clips(file.parent, prompt="a fox").train
    file.unlink()
    if change != "gone":
        file.write_bytes(clip(tmp_path, 10)[: 900 if change == "cut short" else None])

    for read in (View(image, (8, 8), frames=9, fps=16).pixels, image.open):
        with pytest.raises(ZlaunchError, match=r"a\.mp4 can no longer be read"):
            read()


@pytest.fixture
def spec(tmp_path, model):
    files = {"long.mp4": clip(tmp_path, 41, size=SIZE), "exact.mp4": clip(tmp_path, 18, 32, SIZE)}
    files |= {"slow.mp4": clip(tmp_path, 4, 8, (64, 16)), "long.png": saved(pipelines.image(SIZE, 1))}
    keys = {"frames": [9, 5], "resolution": wan.SIDE, "prompt": "a fox"}
    return pipelines.write_spec(tmp_path, model, write(tmp_path / "data", files), data_keys=keys)


def test_a_clip_takes_the_longest_length_that_it_has_and_the_rest_is_counted(spec):
    task = task_of(spec, "data.cache=false")
    task.data_preview(notes := Notes())

    examples = task.examples.load(list(range(4)), 1)

    assert [one.encoded[0].shape[1:] for one in examples] == [(9, 32, 32), (9, 32, 32), (1, 32, 32), (5, 16, 64)]
    assert [one.noise.shape[1] for one in examples] == [3, 3, 1, 2]
    assert (task.spec.data.frames, task.spec.data.fps) == ([5, 9], 16)
    assert task.described["Data"] == "3 clips at 16 fps and 1 still"
    assert task.described["Buckets"] == "32x32x9 (2), 32x32x1 (1), 64x16x5 (1)"
    unused = note_with(notes, "2 of 3 clips are cut")
    assert "Of 3.6 seconds, 2.2 are left unused" in unused
    assert "long.mp4 (2.0 s)" in unused
    assert "slow.mp4 (8 fps)" in note_with(notes, "1 of 3 clips have under 16 fps")
    assert "long.png" in note_with(notes, "thumbnails")


def test_clips_of_whole_seconds_reach_the_models_lengths_by_holding_their_last_frame(tmp_path, model):
    files = {"5s.mp4": (80, 16), "5s at 30.mp4": (150, 30), "two short.mp4": (79, 16), "whole.mp4": (81, 16)}
    folder = write(tmp_path / "data", {name: clip(tmp_path, *made, (16, 16)) for name, made in files.items()})
    keys = {"resolution": 16, "prompt": "a fox", "cache": False}
    task = task_of(pipelines.write_spec(tmp_path, model, folder, data_keys=keys))
    task.data_preview(notes := Notes())

    views = {view.image.file.name: view for view in task._training.views()}

    assert [views[name].frames for name in files] == [81, 81, 65, 81]
    assert np.array_equal(list(views["5s.mp4"].pictures()), random_frames(80, (16, 16), 80)[[*range(80), 79]])
    assert np.array_equal(list(views["5s at 30.mp4"].pictures())[-2:], random_frames(150, (16, 16), 150)[-2:])
    assert "5s.mp4 (81 frames)" in note_with(notes, "2 of 4 clips are one frame short")
    assert "two short.mp4 (0.9 s)" in note_with(notes, "1 of 4 clips are cut")


def test_wide_clips_train_at_the_size_that_wan_was_trained_at(tmp_path, model):
    files = {f"{width}.mp4": clip(tmp_path, 5, size=(width, 90)) for width in (156, 160)}
    keys = {"resolution": 640, "frames": 5, "prompt": "a fox"}
    settings = shutil.copytree(model, tmp_path / "base") / "transformer/config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"rope_max_seq_len": 1024}))
    spec = pipelines.write_spec(tmp_path, tmp_path / "base", write(tmp_path / "data", files), data_keys=keys)

    assert task_of(spec, "data.cache=false").described["Buckets"] == "832x480x5 (2)"


def test_the_checkpoint_and_the_cache_know_the_frames_and_the_frame_rate(spec):
    tasks = [task_of(spec, *keys) for keys in ([], ["data.frames=[5, 9, 101]"], ["data.frames=5"], ["data.fps=17"])]

    for identify in (lambda task: task.identity()["data"], lambda task: task._training.costliest().key):
        first, same, *others = map(identify, tasks)
        assert first == same
        assert len({first, *others}) == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.frames=[5, 32]", "multiple of 4 frames, and one more. Change 32 to 33"),
        ("data.frames=null", "exact.mp4: it is too short.*shortest of data.frames is 17"),
        ("data.prior={prompt: a dog, count: 2}", "draws no class images"),
    ],
)
def test_what_a_video_family_cannot_do_is_refused(spec, override, message):
    with pytest.raises(UsageError, match=message):
        task_of(spec, override)


@pytest.mark.parametrize("key", ["data.frames", "data.fps"])
def test_a_family_of_images_refuses_the_keys_of_clips(tmp_path, pipeline_of, key):
    spec = pipelines.write_spec(tmp_path, pipeline_of("sd"), write(tmp_path / "data", {"a.png": 1, "a.txt": "a fox"}))

    with pytest.raises(UsageError, match="no video model") as caught:
        task_of(spec, f"{key}=9")

    assert caught.value.key == key


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.mp4": "", "b.MOV": ""}, VIDEO_MODEL),
        ({"a.mp4": "", "a.txt": "a fox", "b.png": 1, "c.png": 2}, VIDEO_MODEL),
        ({"a.gif": animation(), "a.txt": "a fox"}, VIDEO_MODEL),
        ({"a.mp4": "", "b.png": 1, "metadata.csv": "file_name,text\na.mp4,a fox\nb.png,a hen"}, VIDEO_MODEL),
        ({"rows.jsonl": json.dumps({"video": "../a.mp4", "prompt": "a fox"})}, VIDEO_MODEL),
        ({"stray.mp4": "", "b.png": 1, "c.gif": animation(count=1)}, IMAGE_MODEL),
        ({"live.mov": "", "live.png": 1, "live.txt": "a fox"}, IMAGE_MODEL),
    ],
)
def test_init_starts_a_video_spec_from_clips(tmp_path, files, expected):
    values = from_data(str(write(tmp_path / "data", files)), None).values

    assert (values["task"], values["model"]["path"]) == ("diffusion", expected)
