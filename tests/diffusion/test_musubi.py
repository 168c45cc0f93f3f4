"""musubi-tuner's dataset config as `data.path`. These configs are model-written, after the forms in its manual."""

import json
from pathlib import Path

import pytest

from tests.support import clips, pipelines, wan
from zlaunch.data.images.catalog import write_catalog
from zlaunch.data.images.splits import find_images
from zlaunch.errors import UsageError
from zlaunch.init.project import initialize
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.progress import Progress
from zlaunch.spec import Spec, SpecFile
from zlaunch.tasks.diffusion.dataset import ImageDataset
from zlaunch.tasks.diffusion.defaults import with_family_defaults
from zlaunch.tasks.diffusion.families import family_of
from zlaunch.tasks.diffusion.limits import checked_clip_lengths

GENERAL = "[general]\nresolution = [48, 32]\ncaption_extension = '.txt'\nenable_bucket = true\nbatch_size = 1\n"
CLIPS = "video_directory = 'clips'\ncache_directory = 'cache'\n"
PAIRS = "image_directory = 'after'\ncontrol_directory = 'before'\n"


class Notes(Progress):
    text = ""

    def note(self, note):
        self.text += f"{note}\n"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return PipelineFolder(wan.save(tmp_path_factory.mktemp("wan"), "wan21"))


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("clips/still", "after/a", "after/a_1", "before/a_10", "before/a_2", "before/a", "before/a_1"):
        Path(name).parent.mkdir(exist_ok=True)
        pipelines.image((48, 32), len(name)).save(f"{name}.png")
    for name, count in (("long", 15), ("short", 7)):
        clips.write_clip(Path(f"clips/{name}.mp4"), clips.random_frames(count, (48, 32)))
    for name in ("clips/still", "clips/long", "clips/short", "after/a", "after/a_1"):
        Path(f"{name}.txt").write_text("a fox\nin the snow")


def spec_of(*datasets, **data):
    text = GENERAL + "".join(f"[[datasets]]\n{dataset}\n" for dataset in datasets)
    Path("set.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return Spec.model_validate({"task": "diffusion", "output": "out", "data": {"path": "set.toml"} | data})


def lengths(base, spec):
    """Each file with its frames and repeats, and what the screen says."""
    family, notes = family_of(base, spec), Notes()
    found = find_images(spec, notes, clips=checked_clip_lengths(spec, family)).train
    assert all(image.captions == ["a fox in the snow"] for image in found)
    dataset = ImageDataset(write_catalog(found), 0, family, with_family_defaults(spec, family), {}, trains=True)
    return [(view.image.file.stem, view.frames, view.image.repeats) for view in dataset.views()], notes.text


def test_each_dataset_has_its_own_lengths(base):
    datasets = CLIPS + "target_frames = [5, 14]", CLIPS + "target_frames = [5]\nnum_repeats = 2\nsource_fps = 30.0"
    rows, notes = lengths(base, spec_of(*datasets, "image_directory = 'clips'"))
    assert rows == [("long", 13, 1), ("short", 5, 1), ("long", 5, 2), ("short", 5, 2), ("still", 1, 1)]
    assert all(words in notes for words in ("takes it at each", "source_fps of set.toml", "as they are stored"))


@pytest.mark.parametrize(
    ("keys", "data", "expected"),
    [
        ("frame_extraction = 'full'\nmax_frames = 12", {}, [9, 5]),
        ("frame_extraction = 'uniform'", {}, [1, 1]),
        ("target_frames = [13]", {"frames": [1, 9, 17]}, [9, 1]),
    ],
)
def test_a_clip_takes_the_longest_that_it_may(base, keys, data, expected):
    rows, notes = lengths(base, spec_of(CLIPS + keys, **data))
    assert [frames for _, frames, _ in rows] == expected
    assert "the videos of one folder: clips/still.png" in notes


def test_json_lines_name_clips_from_the_working_directory(base):
    Path("cache").mkdir()
    Path("cache/rows.jsonl").write_text(json.dumps({"video_path": "clips/long.mp4", "caption": "a fox in the snow"}))
    assert lengths(base, spec_of("video_jsonl_file = 'cache/rows.jsonl'\ntarget_frames = [9]"))[0] == [("long", 9, 1)]


def test_controls_come_in_the_order_of_their_numbers():
    row = {"image_path": "after/a.png", "caption": "a", "control_path_1": "before/a.png", "control_path_2": None}
    Path("rows.jsonl").write_text(json.dumps(row | {"control_path_0": "before/a_2.png"}))
    datasets = PAIRS + "qwen_image_edit_control_resolution = [64, 64]", "image_jsonl_file = 'rows.jsonl'"
    notes = Notes()
    found = find_images(spec_of(*datasets, control="control_directory"), notes).train
    assert [[one.file.stem for one in image.controls] for image in found] == [
        ["a", "a_2", "a_10"],
        ["a_1"],
        ["a_2", "a"],
    ]
    assert "Not used from set.toml: control_resolution." in notes.text
    assert "Skipped" not in notes.text


@pytest.mark.parametrize(
    ("dataset", "data", "message"),
    [
        (CLIPS + "frame_extraction = 'chunk'", {}, "dataset 1: frame_extraction = 'chunk' can't be applied"),
        (CLIPS + "frame_extraction = 'uniform'\nframe_sample = 4", {}, "frame_extraction = 'uniform'"),
        (CLIPS + "control_directory = 'before'", {}, "no video model here takes a control"),
        (CLIPS + "target_frame = [5]", {}, "Did you mean target_frames"),
        (CLIPS + "flip_aug = true", {}, "has no key flip_aug"),
        (CLIPS + "target_frames = []", {}, r"target_frames is '\[\]'"),
        (CLIPS + "target_frames = [5]", {"frames": 9}, "at most 5 frames"),
        (CLIPS + "target_frames = [9]", {}, "short.mp4: it is too short"),
        (CLIPS + "image_directory = 'after'", {}, "just one of image_directory, video_directory"),
        ("video_directory = 'gone'", {}, "no folder gone. Check its video_directory"),
        (PAIRS, {}, "set data.control: control_directory"),
        (PAIRS + "fp_1f_target_index = 1", {}, "fp_1f_target_index can't be applied"),
        (PAIRS.replace("before", "clips"), {"control": "control_directory"}, "clips has no control of its name"),
    ],
)
def test_what_differs_is_refused_by_name(base, dataset, data, message):
    with pytest.raises(UsageError, match=message):
        lengths(base, spec_of(dataset, **data))


def test_clips_need_a_video_model():
    with pytest.raises(UsageError, match="dataset 1 has clips, which need a video model"):
        find_images(spec_of(CLIPS), Notes())


@pytest.mark.parametrize(("dataset", "model", "control"), [(CLIPS, "Wan", []), (PAIRS, "Edit", ["control_directory"])])
def test_it_starts_a_spec(dataset, model, control):
    spec_of(dataset)
    initialize(Path("spec.yaml"), None, None, "set.toml", None)
    spec = SpecFile(Path("spec.yaml")).spec
    assert model in spec.model.path
    assert (spec.data.control, spec.data.frames) == (control, None)
