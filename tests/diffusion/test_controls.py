"""`data.control`: pairs by name and by column, as people lay them out."""

import base64
import io
import json
import re

import datasets
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.diffusion.test_datasets import config, task_of
from tests.diffusion.test_images import Notes, found, listed, note_with, saved, write
from tests.support import clips, editing, inpainting, jobs, pipelines, wan
from zlaunch.errors import UsageError
from zlaunch.init.from_data import EDITING_MODEL, IMAGE_MODEL, from_data
from zlaunch.job.images import show_images
from zlaunch.spec import SpecFile
from zlaunch.tasks.diffusion.conditioning import AlignedView, View


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pairs(images):
    """Each image and its controls, as the numbers that `write` made them from."""
    return [tuple(number for number, *_ in listed([image, *image.controls])) for image in images]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_pictures_pair_by_name_whatever_their_suffix_case_and_subfolder(tmp_path):
    bitmap = saved(pipelines.image((8, 8), 5), "BMP")
    files = {"data/Fox.png": 0, "data/day/a.png": 1, "data/night/a.png": 2, "data/before/fox.BMP": bitmap}
    files |= {"data/before/Day/a.png": 6, "data/before/night/a.png": 7, "data/before/lonely.png": 8}
    files |= {"style/fox.png": 3, "style/day/a.png": 4, "style/night/a.png": 9, "style/fox.txt": "a stray caption"}
    write(tmp_path, files)

    for path in ("data", "data/**/*.png"):
        images = found(path, notes := Notes(), control=["data/before", "style"], prompt="x")
        assert pairs(images.train) == [(0, 5, 3), (1, 6, 4), (2, 7, 9)]
        assert "lonely.png" in note_with(notes, "Skipped 1 as controls that no image uses")
        assert note_with(notes, "style/fox.txt")


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"data/b.png": 2}, "data/b.png: before has no control of its name"),
        ({"before/a.jpg": 2}, "before/a.jpg and before/a.png both have its name"),
        ({"data/more/a.png": 2}, "before/a.png could also be the control of data/a.png"),
        ({"before/a.png": b"\x89PNG"}, "data/a.png: of its control before/a.png: it is no image"),
    ],
)
def test_a_missing_ambiguous_or_damaged_partner_is_refused_by_name(tmp_path, files, problem):
    write(tmp_path, {"data/a.png": 0, "before/a.png": 1} | files)
    with pytest.raises(UsageError, match=re.escape(problem)):
        found("data", control="before", prompt="x")


def test_the_screen_shows_that_an_edit_lacks_its_controls_or_its_prompts_picture(tmp_path):
    write(tmp_path, {"data/a.png": 0, "data/a.txt": "make it winter", "before/a.png": 1})
    prompts = ["snow", {"prompt": "ice", "image": "before/a.png"}]
    spec = editing.write_spec(
        tmp_path, "kontext", editing.save(tmp_path / "base", "kontext"), eval={"prompts": prompts}
    )
    paired, bare = task_of(spec), task_of(spec, "data.control=[]")

    assert (paired.described["Data"], bare.described["Data"]) == ("1 image, 1 with controls", "1 image, no controls")
    assert paired.data_preview(notes := Notes()).lengths == "captions of 3 words"
    assert note_with(notes, "have no `image`").endswith('from text alone: "snow".')
    bare.data_preview(notes := Notes())
    assert not any("`image`" in note for note in notes)


def test_uncaptioned_pictures_may_be_controls(tmp_path):
    write(tmp_path, {"data/after/a.png": 0, "data/after/a.txt": "make it winter", "data/before/a.png": 1})
    with pytest.raises(UsageError, match=r"go in data\.control"):
        found("data")
    assert pairs(found("data", control="data/before").train) == [(0, 1)]


def test_entries_and_validation_data_have_their_own_controls(tmp_path):
    files = {"one/a.png": 0, "two/b.png": 1, "plain/c.png": 2, "val/a.png": 3}
    write(tmp_path, files | {"before/a.png": 4, "before/b.png": 5, "style/b.png": 6, "val/before/a.png": 7})
    entries = ["one", {"path": "two", "control": ["style", "before"]}, {"path": "plain", "control": []}]

    images = found(entries, control="before", prompt="x", eval=[{"path": "val", "control": "val/before"}])
    assert pairs(images.train) == [(0, 4), (1, 6, 5), (2,)]
    assert pairs(images.validation) == [(3, 7)]
    with pytest.raises(UsageError, match=r"val/a\.png: before/a\.png could also be the control of one/a\.png"):
        found("one", control="before", prompt="x", eval="val/a.png")


@pytest.mark.parametrize("column", ["conditioning_image", "Conditioning_Image_file_name"])
def test_a_metadata_file_names_the_controls_and_those_do_not_train(tmp_path, column):
    rows = [{"file_name": f"images/{n}.png", column: f"edges\\{5 - n}.PNG", "text": "x"} for n in (0, 1)]
    files = {"images/0.png": 0, "images/1.png": 1, "edges/5.png": 5, "edges/4.png": 4, "metadata.jsonl": lines(*rows)}
    write(tmp_path / "data", files)

    for path in ("data", "data/metadata.jsonl"):
        assert pairs(found(path, notes := Notes(), control="conditioning_image").train) == [(0, 5), (1, 4)]
        assert not notes
        found(path, notes := Notes())
        assert note_with(notes, f"unless data.control names them: {column.lower()}.")
    with pytest.raises(UsageError, match=r"edges is no column of data, .* Did you mean data/edges\?"):
        found("data", control="edges")
    with pytest.raises(UsageError, match="file_name is the column of the images that train"):
        found("data", control="file_name")


def test_a_row_may_leave_its_last_controls_empty_or_list_several(tmp_path):
    rows = [{"first": "3.png", "second": " "}, {"first": ["3.png", "4.png"], "second": "5.png"}, {"first": None}]
    rows = [row | {"image": f"{n}.png", "text": "x"} for n, row in enumerate(rows)]
    write(tmp_path, {f"{n}.png": n for n in range(6)} | {"rows.jsonl": lines(*rows)})

    assert pairs(found("rows.jsonl", control=["first", "second"]).train) == [(0, 3), (1, 3, 4, 5), (2,)]
    with pytest.raises(UsageError, match=r"0\.png\): its second is empty and its first is not"):
        found("rows.jsonl", control=["second", "first"])


@pytest.mark.parametrize("path", ["edits/data/train-0.parquet", "edits"])
def test_instructpix2pix_columns_pair_in_parquet_and_in_a_copy_of_a_hub_dataset(tmp_path, path):
    photos = [pipelines.image((8, 8), seed) for seed in range(4)]
    rows = {"input_image": photos[:2], "edit_prompt": ["add snow", "add rain"], "edited_image": photos[2:]}
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: data/train-*\n---\n"
    write(tmp_path, {"edits/README.md": card, "edits/data/.keep": "", "before/a.png": 1})
    datasets.Dataset.from_dict(rows).to_parquet("edits/data/train-0.parquet")
    columns = {"edited_image": "image", "edit_prompt": "text"}

    images = found(path, control="input_image", columns=columns).train
    assert pairs(images) == [(2, 0), (3, 1)]
    assert [image.captions for image in images] == [["add snow"], ["add rain"]]
    with pytest.raises(UsageError, match="a table holds it"):
        found(path, control="before", columns=columns)
    found(path, notes := Notes(), columns=columns)
    assert note_with(notes, "unless data.control names them: input_image.")


def test_the_image_folder_of_a_hub_dataset_pairs_as_datasets_reads_it(tmp_path):
    rows = [{"file_name": f"{n}.png", "before_file_name": f"before/{n}.png", "text": "x"} for n in (0, 1)]
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: train/**\n---\n"
    files = {"0.png": 0, "1.png": 1, "before/0.png": 2, "before/1.png": 3, "metadata.jsonl": lines(*rows)}
    write(write(tmp_path / "hub", {"README.md": card}) / "train", files)

    assert pairs(found("hub", control="before").train) == [(0, 2), (1, 3)]


@pytest.mark.parametrize(
    ("header", "model", "has_lora"),
    [
        ("file_name,conditioning_image,text", IMAGE_MODEL, False),
        ("edited_image,input_image,edit_prompt", EDITING_MODEL, True),
    ],
)
def test_init_starts_a_spec_from_diffusers_layouts_of_pairs(tmp_path, header, model, has_lora):
    write(tmp_path / "data", {"0.png": 0, "1.png": 1, "rows.csv": f"{header}\n0.png,1.png,add snow\n"})
    values = from_data("data/rows.csv", None).values

    assert (values["model"]["path"], "lora" in values) == (model, has_lora)
    assert pairs(found(values["data"].pop("path"), **values["data"]).train) == [(0, 1)]


def test_kohyas_conditioning_folders_are_controls_also_in_its_validation_split(tmp_path):
    subsets = (
        "image_dir = 'a'\nconditioning_data_dir = 'a/edges'",
        "image_dir = 'b'\nconditioning_data_dir = 'depth'\nvalidation_split = 1.0",
    )
    files = {"a/x.png": 0, "a/edges/x.png": 1, "a/edges/y.png": 4, "b/x.png": 2, "depth/x.png": 3}
    write(tmp_path, files | {"set.toml": config(*subsets)})

    images = found("set.toml", notes := Notes(), control="conditioning_data_dir", prompt="x")
    assert (pairs(images.train), pairs(images.validation)) == ([(0, 1)], [(2, 3)])
    assert not images.train[0].mask
    assert "y.png" in note_with(notes, "Skipped 1 as controls that no image uses")


@pytest.mark.parametrize("control_size", [(300, 200), (150, 100), (305, 200), (300, 203)])
def test_an_aligned_control_is_cropped_and_flipped_as_its_image(tmp_path, control_size):
    photo = pipelines.image((15, 10), 0).resize((300, 200), Image.Resampling.BICUBIC)
    write(tmp_path, {"data/a.png": saved(photo), "before/a.png": saved(photo.resize(control_size))})
    (image,) = found("data", control="before", prompt="x").train

    for size in ((160, 40), (40, 80)):
        (control,) = AlignedView.of(View(image, size, is_flipped=True))
        expected = np.asarray(ImageOps.mirror(ImageOps.fit(photo, size, Image.Resampling.LANCZOS)), int)
        assert np.abs(np.asarray(control.picture()) - expected).mean() < 1


@pytest.fixture(scope="module")
def inpainter(tmp_path_factory):
    return inpainting.save(tmp_path_factory.mktemp("inpainting"), "sd")


def halves(size, is_left=True):
    mask = Image.new("L", size)
    mask.paste(255, (0, 0, size[0] // 2, size[1]))
    return mask if is_left else ImageOps.mirror(mask)


def masked_spec(tmp_path, base, size=(16, 16), **sections):
    pipelines.save_images(tmp_path / "data", [size])
    write(tmp_path, {"holes/00.png": saved(halves(size)), "more/00.png": saved(halves(size))})
    return pipelines.write_spec(tmp_path, base, "data", 1, {"control": "holes"}, **sections)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.control=./nowhere", "there is no folder of controls ./nowhere"),
        ("data.control=.", "holds data too"),
        ("data.control=[holes, holes]", "names a folder or a column twice"),
        ("data.control=[holes, more]", "00.png: it has 2 controls, and SD 1.5/2 inpainting takes 0 to 1"),
        ("data.prior.path=more", "class images have no controls"),
        ("output=holes", "`output` holds holes"),
    ],
)
def test_controls_that_cannot_train_are_refused(tmp_path, inpainter, override, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        task_of(masked_spec(tmp_path, inpainter), override)


def test_a_family_that_takes_no_controls_refuses_those_of_an_entry(tmp_path, pipeline_of):
    with pytest.raises(UsageError, match="takes no controls"):
        task_of(
            masked_spec(tmp_path, pipeline_of("sd3")), "data.control=[]", "data.path=[{path: data, control: holes}]"
        )


def test_a_resume_goes_by_the_content_of_the_controls_and_not_by_their_place(tmp_path, inpainter):
    spec = masked_spec(tmp_path, inpainter, train={"steps": 1})
    jobs.forked(spec)
    (tmp_path / "holes").rename("moved")
    jobs.prepared(spec, "train.steps=2", "data.control=moved")

    write(tmp_path, {"holes/00.png": saved(halves((16, 16), is_left=False))})
    with pytest.raises(UsageError, match="has changed, or that of its controls has"):
        jobs.prepared(spec, "train.steps=2")


def shown(spec, tmp_path, *overrides):
    """What `zlaunch data` prints, as text and as JSON, and the pictures of its contact sheet."""
    outputs = io.StringIO(), io.StringIO()
    for as_json, out in enumerate(outputs):
        show_images(SpecFile(spec, overrides), None, bool(as_json), tmp_path / "sheet.html", out, io.StringIO())
    codes = re.findall(r'jpeg;base64,([^"]+)', (tmp_path / "sheet.html").read_text())
    pictures = [Image.open(io.BytesIO(base64.b64decode(code))) for code in codes]
    return outputs[0].getvalue(), list(map(json.loads, outputs[1].getvalue().splitlines())), pictures


def test_data_shows_the_controls_as_the_model_is_given_them(tmp_path, inpainter):
    spec = masked_spec(tmp_path, inpainter, (64, 32))
    write(tmp_path, {"data/00.png": saved(Image.new("RGB", (64, 32), "blue"))})
    text, (line,), pictures = shown(spec, tmp_path, "data.buckets=false")

    assert f"control: {tmp_path}/holes/00.png, 64x32, given at 16x16" in text
    assert line["controls"] == [{"file": f"{tmp_path}/holes/00.png", "size": [16, 16]}]
    sides = [[picture.getpixel((x, 160)) for x in (40, 280)] for picture in pictures]
    blue = 0, 0, 255
    np.testing.assert_allclose(sides, [[(128,) * 3, blue], [(255,) * 3, (0,) * 3], [blue, blue]], atol=3)
    assert "a random mask each time" in shown(spec, tmp_path, "data.control=[]")[0]


def test_data_shows_a_clip_from_its_first_frame_to_the_last_that_trains(tmp_path):
    """The clip has twice the model's frame rate, and goes on after what trains."""
    frames = np.arange(0, 240, 10, dtype=np.uint8)[:, None, None, None] * np.ones((32, 32, 3), np.uint8)
    clips.write_clip(tmp_path / "data/a.mp4", frames, fps=32)
    write(tmp_path, {"data/b.png": 0, "data/a-masklabel.png": saved(halves((32, 32)))})
    keys = {"resolution": 32, "frames": 9, "prompt": "x", "masks": True}
    spec = pipelines.write_spec(tmp_path, wan.save(tmp_path / "base", "wan21"), "data", 1, keys)
    text, (clip, still), pictures = shown(spec, tmp_path)

    assert "9 frames at 16 fps, of 0.8 seconds" in text
    assert [(line["frames"], line["fps"], line["seconds"]) for line in (clip, still)] == [
        (9, 16, 0.75),
        (1, None, None),
    ]
    assert [picture.getpixel((9, 9))[0] for picture in pictures[1:-1]] == pytest.approx([0, 40, 80, 120, 160], abs=2)


def test_a_lora_in_a_controlnets_spec_is_not_only_told_to_merge(tmp_path):
    spec = pipelines.write_spec(tmp_path, "base", "data", lora={"rank": 2}, export={"comfyui": True})
    with pytest.raises(UsageError, match="For a ControlNet, remove `lora`"):
        SpecFile(spec, ["data.control=edges"])
