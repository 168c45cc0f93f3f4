"""Images and captions as people have them."""

import io
import json
import math
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from tests.support import pipelines
from zlaunch.data.batches import group_by_shape
from zlaunch.data.images import decode as decoding
from zlaunch.data.images.decode import BadImage, Crop, bucket_sizes, checked_size, decode, nearest
from zlaunch.data.images.splits import find_images
from zlaunch.data.text.vision import with_image_files
from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.spec import Spec

UPRIGHT = pipelines.image((6, 4), seed=0)
GREY = np.asarray(UPRIGHT)[..., 0]


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = saved(pipelines.image((8, 8), content)) if isinstance(content, int) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


class Notes(Progress, list):
    note = list.append


def found(path, notes=None, **keys):
    data = {"path": path if isinstance(path, list) else str(path), **keys}
    spec = {"task": "diffusion", "model": {"path": "m"}, "data": data, "output": "o"}
    return find_images(Spec.model_validate(spec), Progress() if notes is None else notes)


def listed(images):
    """Each as the number that `write` made it from, and its captions."""
    numbers = {pipelines.image((8, 8), seed).tobytes(): seed for seed in range(10)}
    return [(numbers[image.open().tobytes()], *image.captions) for image in images]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize(
    ("orientation", "undone"),
    [(3, Image.Transpose.ROTATE_180), (6, Image.Transpose.ROTATE_90), (8, Image.Transpose.ROTATE_270)],
)
def test_a_rotated_photo_comes_out_upright(kind, orientation, undone):
    upright, exif = UPRIGHT.resize((48, 32), Image.Resampling.NEAREST), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    content = saved(upright.transpose(undone), kind, exif=exif, **options)

    assert checked_size(content) == (48, 32)
    np.testing.assert_allclose(np.asarray(decode(content), int), upright, atol=3 if kind == "JPEG" else 0)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (saved(Image.fromarray(GREY)), np.dstack([GREY] * 3)),
        (saved(Image.fromarray(GREY.astype(np.uint16) * 257)), np.dstack([GREY] * 3)),
        (saved(Image.fromarray(GREY.astype(np.uint16) * 257), "TIFF"), np.dstack([GREY] * 3)),
        (saved(UPRIGHT.convert("CMYK"), "TIFF"), np.asarray(UPRIGHT)),
        (saved(Image.new("CMYK", (6, 4), (0, 255, 255, 0)), "JPEG", quality=100), np.full((4, 6, 3), (255, 0, 0))),
        (saved(Image.new("RGBA", (6, 4), (0, 0, 0, 0))), np.full((4, 6, 3), 255)),
        (saved(Image.new("RGBA", (6, 4), (255, 0, 0, 51))), np.full((4, 6, 3), (255, 204, 204))),
        (saved(Image.new("LA", (6, 4), (0, 51))), np.full((4, 6, 3), 204)),
        (saved(Image.new("P", (6, 4)), "GIF", transparency=0), np.full((4, 6, 3), 255)),
    ],
    ids=["grey", "16-bit", "16-bit tiff", "cmyk", "cmyk jpeg", "clear", "translucent", "grey alpha", "palette"],
)
def test_every_mode_becomes_rgb_on_white(content, expected):
    np.testing.assert_allclose(np.asarray(decode(content), int), expected, atol=1)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "BMP"])
def test_an_image_that_is_cut_short_is_found_by_the_check(kind):
    content = saved(pipelines.image((64, 64), seed=0), kind)
    with pytest.raises(BadImage):
        checked_size(content[: len(content) * 3 // 4])


def test_an_iphones_photo_comes_out_upright(tmp_path):
    """The file stores a 32x48 image, red above blue, and a quarter turn to the right."""
    pytest.importorskip("pi_heif")
    write(tmp_path, {"IMG_1.HEIC": (Path(__file__).parent / "turned.heic").read_bytes()})
    (photo,) = found(tmp_path, prompt="a").train

    assert photo.size == photo.open().size == (48, 32)
    np.testing.assert_allclose(np.asarray(photo.open(), int)[16, [8, 40]], [(0, 0, 255), (255, 0, 0)], atol=8)


def test_a_huge_image_is_refused_by_its_header():
    with pytest.raises(BadImage, match="over 150 megapixels"):
        checked_size(saved(Image.new("1", (13_000, 12_000))))


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": 1, "a.txt": "a fox", "b.png": 2, "b.txt": "a hen"},
        {"a.PNG": 1, "a.TXT": "\ufeffa fox\r\n", "b.JPG": 2, "B.txt": "\r\na\r\nhen ", ".DS_Store": "", "._a.png": ""},
        {"a.png": 1, "a.caption": "a fox", "more/b.png": 2, "more/b.png.txt": "a hen", "Thumbs.db": "", "a.npz": ""},
        {
            "a.png": 1,
            "x/b.png": 2,
            "metadata.csv": "\ufeffMy set\r\nFile_Name;Text\r\na.png;a fox\r\n\r\nx\\b.png;a hen",
        },
        {"a.png": 1, "b.png": 2, "metadata.csv": "image,prompt\na.png,a fox\nb.png,a hen\n"},
        {"train/a.png": 1, "train/metadata.jsonl": '{"file_name": "a.png", "text": "a fox"}\n', "test/c.png": 3}
        | {"train/b.png": 2, "train/b.txt": "a hen"},
        {"1_a fox/a.png": 1, "1_other/b.png": 2, "1_other/b.txt": "a hen"},
        {"train/a.png": 1, "train/b.png": 2, "test/c.png": 3}
        | {"metadata.csv": "file_name,text\ntrain/a.png,a fox\ntrain/b.png,a hen\ntest/c.png,an owl"},
    ],
    ids=["sidecars", "untidy", "nested", "spreadsheet", "diffsynth", "splits", "kohya", "metadata above"],
)
def test_every_layout_gives_the_same_images(tmp_path, files):
    assert listed(found(write(tmp_path, files)).train) == [(1, "a fox"), (2, "a hen")]


@pytest.mark.parametrize("place", ["data/train.parquet", "data", "data/*.parquet", "saved"])
def test_images_inside_a_dataset(tmp_path, place):
    photos = [pipelines.image((8, 8), seed) for seed in (1, 2)]
    rows = datasets.Dataset.from_dict({"photo": photos, "title": [["a fox", "a vixen"], ["a hen"]]})
    rows.to_parquet(tmp_path / "data/train.parquet")
    rows.save_to_disk(tmp_path / "saved")

    images = found(tmp_path / place, columns={"photo": "image", "title": "text"}).train
    assert listed(images) == [(1, "a fox", "a vixen"), (2, "a hen")]
    with pytest.raises(UsageError, match=r"photo, title.*data\.columns"):
        found(tmp_path / place)


def test_repeats_come_after_the_validation_split(tmp_path):
    images = found(write(tmp_path, {f"10_sks dog/{number}.png": number for number in range(4)}), eval=0.25)

    assert [image.repeats for image in (*images.train, *images.validation)] == [10, 10, 10, 1]
    assert sorted(listed(images.train + images.validation)) == [(number, "sks dog") for number in range(4)]


def test_validation_and_class_images_inside_the_folder_do_not_train(tmp_path):
    write(tmp_path, {"a.png": 1, "held/b.png": 2, "class/c.png": 3, "notes.pdf": ""})
    prior, notes = {"path": str(tmp_path / "class"), "prompt": "a dog"}, Notes()
    images = found(tmp_path, notes, prompt="sks", eval=str(tmp_path / "held"), prior=prior)

    assert list(map(listed, images[:3])) == [[(1, "sks")], [(2, "sks")], [(3, "a dog")]]
    assert notes == [f"Skipped 1 as neither images nor captions: {tmp_path}/notes.pdf."]


@pytest.mark.parametrize(
    ("validation", "files"), [("val", {}), ("{}/val/*.png", {}), ("{}/val", {"metadata.csv": "image\nval/b.png"})]
)
def test_a_validation_image_never_trains_however_it_is_named(tmp_path, validation, files):
    images = found(
        write(tmp_path, {"a.png": 1, "val/b.png": 2} | files), prompt="sks", eval=validation.format(tmp_path)
    )

    assert list(map(listed, images[:2])) == [[(1, "sks")], [(2, "sks")]]


def test_a_pattern_takes_the_metadata_beside_its_images(tmp_path):
    write(tmp_path, {"a.png": 1, "b.jpg": 2, "metadata.csv": "file_name,text\na.png,a fox\nb.jpg,a hen"})

    assert listed(found(tmp_path / "*.png", prompt="sks").train) == [(1, "a fox")]


@pytest.mark.parametrize(
    ("files", "repeats", "note"),
    [
        ({"001_intro/a.png": 1, "2024_trip/b.png": 2, "100_FUJI/c.png": 3}, [1, 100, 1], "100_FUJI (100 times)"),
        ({"img/10_sks dog/a.png": 1, "more/1_dog/b.png": 2}, [1, 1], "read as ordinary folders"),
        ({"a.png": 1, "metadata.csv": "file_name,description\na.png,a fox"}, [1], "has no captions in a text"),
        ({"a.png": 1, "b.png": 2, "metadata.csv": "file_name,text\na.png,a fox"}, [1, 1], "get data.prompt: "),
    ],
)
def test_what_may_be_a_misreading_is_noted(tmp_path, files, repeats, note):
    images = found(write(tmp_path, files), notes := Notes(), prompt="sks")

    assert [image.repeats for image in images.train] == repeats
    assert [note in said for said in notes] == [True]


def note_with(notes, words):
    (note,) = [note for note in notes if words in note]
    return note


@pytest.mark.parametrize(
    ("mask", "more"),
    [
        ("a-masklabel.png", {}),
        ("a-MaskLabel.png", {"a-MaskLabel.txt": "a white square"}),
        ("a-condlabel.png", {}),
        ("a_mask.png", {}),
        ("a.jpg.mask.png", {}),
        ("masks/a.png", {}),
        ("Mask/close/A.png", {}),
        ("conditioning_images/a.png", {}),
        ("m/7.png", {"metadata.csv": "file_name,text,mask\na.jpg,a fox,m/7.png"}),
        ("a-masklabel.png", {"metadata.csv": "file_name,text\na.jpg,a fox\na-masklabel.png,a white square"}),
    ],
)
@pytest.mark.parametrize("place", ["", "**/*"])
def test_a_mask_never_trains_and_is_named(tmp_path, mask, more, place):
    folder = write(tmp_path / "masks", {"a.jpg": 1, "a.txt": "a fox", mask: 2} | more)

    assert listed(found(folder / place, notes := Notes(), prompt="sks").train) == [(1, "a fox")]
    assert note_with(notes, "Skipped 1 as masks").endswith(f"{folder / mask}.")


@pytest.mark.parametrize("files", [{"a_mask.png": 2, "a_mask.txt": "sks"}, {"ski_mask.png": 2}, {"masks/b.png": 2}])
def test_a_photo_of_a_mask_trains(tmp_path, files):
    assert listed(found(write(tmp_path, {"a.png": 1} | files), prompt="sks").train) == [(1, "sks"), (2, "sks")]


@pytest.mark.parametrize("place", ["", "**/*.png"])
def test_class_images_train_as_the_prior_whatever_their_folders_are_called(tmp_path, place):
    instance = write(tmp_path / "own", {"a.png": 1})
    others = write(tmp_path / "others", {"reg_images/b.png": 2, "class_images/c.png": 3})
    prior = found(instance, prompt="sks", prior={"path": str(others / place), "prompt": "a fox"}).prior_images

    assert sorted(listed(prior)) == [(2, "a fox"), (3, "a fox")]


SUBSETS = """[general]
caption_extension = ".caption"
[[datasets]]
[[datasets.subsets]]
image_dir = "/workspace/me/close up"
[[datasets.subsets]]
image_dir = 'D:\\set\\far'
caption_extension = "tags"
[[datasets.subsets]]
image_dir = "./others/near"
is_reg = true
"""


def test_kohyas_config_decides_the_captions_and_the_class_images(tmp_path):
    files = {"close up/a.png": 1, "close up/a.caption": "a fox", "close up/a.txt": "stale", "config.toml": SUBSETS}
    files |= {"far/b.png": 2, "far/b.tags": "a hen", "others/near/c.png": 3, "pyproject.toml": "["}
    notes = Notes()

    assert listed(found(write(tmp_path, files), notes, prompt="sks").train) == [(1, "a fox"), (2, "a hen")]
    assert "num_repeats" in note_with(notes, "config.toml")
    assert "data.prior.path" in note_with(notes, "c.png")
    assert "captions that no image uses" in note_with(notes, "a.txt")
    with pytest.raises(UsageError, match=r"config\.toml can't be read as kohya's"):
        found(write(tmp_path, {"config.toml": SUBSETS + "is_reg = ="}))


@pytest.mark.parametrize("folder", ["reg/1_dog", "Regularization images", "class_images"])
def test_class_images_train_only_as_the_prior(tmp_path, folder):
    write(tmp_path, {"img/a.png": 1, f"{folder}/b.png": 2})
    images = found(tmp_path, prompt="sks", prior={"path": str(tmp_path / folder), "prompt": "dog"})

    assert listed(found(tmp_path, notes := Notes(), prompt="sks").train) == listed(images.train) == [(1, "sks")]
    assert "as class images" in note_with(notes, "b.png")
    assert listed(images.prior_images) == [(2, "dog")]


def test_every_file_is_read_or_named(tmp_path):
    unread = ["train/b.HEIC", "train/b.txt", "train/z.mp4", "train/rows.parquet", "train/.c.png", "notes.pdf"]
    files = {"train/a.png": 1, "train/a.txt": "a fox", "train/a.caption": "a fox\n", "train/.old/d.png": 2}
    files |= {f"train/{number}.npz": "" for number in range(9)} | dict.fromkeys(unread, "")

    assert listed(found(write(tmp_path, files), notes := Notes()).train) == [(1, "a fox")]
    assert all(note_with(notes, name.removeprefix("train")) for name in [*unread, "/.old", "/0.npz"])
    assert "Skipped 1 as HEIC images" in note_with(notes, "b.HEIC")
    assert "Skipped 11 as neither" in note_with(notes, "z.mp4")
    found(tmp_path / "train/[ab].*", notes := Notes())
    assert note_with(notes, "b.HEIC")
    datasets.Dataset.from_dict({"image": [UPRIGHT]}).to_parquet(tmp_path / "tables/rows.parquet")
    found(write(tmp_path / "tables", {"more.zip": ""}), notes := Notes(), prompt="sks")
    assert note_with(notes, "more.zip")


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"a.txt": "a fox", "a.caption": "a hen"}, "a.txt and a.caption give it different captions"),
        ({"a.txt": "a fox", "a.png.txt": "a hen"}, "a.txt and a.png.txt give it different captions"),
        ({"a.txt": "[trigger], in red"}, "its caption has the placeholder [trigger]"),
        ({"metadata.csv": "image,text\na.png,a [Trigger]"}, "its caption has the placeholder [trigger]"),
        ({"b.jpg": b"\0\0\0\x18ftypheic" + bytes(99)}, "b.jpg: it is a HEIC photo"),
        ({"Bb.png": 2, "bB.png": 3, "metadata.csv": "image\nbb.png"}, "(bb.png): there is no such file"),
    ],
)
def test_what_could_train_the_wrong_thing_is_refused(tmp_path, files, problem):
    with pytest.raises(UsageError) as error:
        found(write(tmp_path, {"a.png": 1} | files), prompt="sks")

    assert problem in str(error.value)


def decomposed(name):
    return unicodedata.normalize("NFD", name)


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        (decomposed("café.png"), "café.png"),
        ("한글.png", decomposed("한글.png")),
        ("IMG_1.JPG", "IMG_1.jpg"),
        (decomposed("Été/Über.png"), "été\\über.PNG"),
    ],
)
def test_a_name_from_another_system_is_found(tmp_path, stored, typed):
    table = write(tmp_path / "table", {stored: 1, "metadata.csv": f"file_name,text\n{typed},a fox"})
    sidecar = unicodedata.normalize("NFC", stored).rpartition(".")[0] + ".TXT"

    assert with_image_files({"images": [typed]}, table) == {"images": [str(table / stored)]}
    assert listed(found(table, notes := Notes()).train) == [(1, "a fox")]
    if "/" not in stored:
        assert listed(found(write(tmp_path / "plain", {stored: 1, sidecar: "a fox"}), notes).train) == [(1, "a fox")]
    assert notes == []


def test_the_closest_name_wins(tmp_path):
    write(tmp_path, {"a.PNG": 1, "A.png": 2, "metadata.csv": "file_name,text\na.png,a fox\nA.png,a hen"})

    assert listed(found(tmp_path).train) == [(1, "a fox"), (2, "a hen")]


@pytest.mark.parametrize("place", ["folder", "rows.parquet"])
def test_the_check_counts_its_images(tmp_path, place):
    write(tmp_path / "folder", {f"{number}.png": number for number in range(3)})
    datasets.Dataset.from_dict({"image": [UPRIGHT] * 3}).to_parquet(tmp_path / "rows.parquet")
    progress, shown = Progress(), []
    progress.advance = lambda *counts: shown.append(counts)
    found(tmp_path / place, progress, prompt="sks")

    assert shown == [(done, 3, "images") for done in (1, 2, 3)]


def test_threads_together_decode_no_more_pixels_than_the_budget(monkeypatch):
    monkeypatch.setattr(decoding, "_PIXELS", decoding.DecodeBudget(2 * UPRIGHT.width * UPRIGHT.height))
    two_at_once, open_now, most = threading.Barrier(2, timeout=60), set(), []

    def resize(image):
        open_now.add(threading.get_ident())
        two_at_once.wait()
        threading.Event().wait(0.02)  # time for a third thread to get in
        most.append(len(open_now))
        open_now.remove(threading.get_ident())
        return image.resize((1, 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(decode, [saved(UPRIGHT)] * 8, [resize] * 8))
    assert max(most) == 2


def test_every_bad_image_is_named_at_once(tmp_path):
    rows = [{"file_name": "gone.png", "text": "x"}, {"file_name": "number.png", "text": 7}]
    files = {"good.png": 1, "bare.png": 2, "blank.png": 3, "blank.txt": " \n", "latin.png": 4, "latin.txt": b"caf\xe9"}
    files |= {"empty.png": "", "lfs.jpg": "version https://git-lfs.github.com/spec/v1", "cut.png": saved(UPRIGHT)[:70]}
    files |= {"good.txt": "fine", "number.png": 5, "metadata.jsonl": "\n".join(map(json.dumps, rows))}
    with pytest.raises(UsageError) as error:
        found(write(tmp_path, files))

    for expected in [
        "8 of 9 images",
        "metadata.jsonl:1 (gone.png): there is no such file",
        "metadata.jsonl:2 (number.png): its caption is 7",
        "bare.png: it has no caption",
        "blank.png: it has no caption",
        "latin.png: latin.txt is not UTF-8",
        "empty.png: it is no image",
        "lfs.jpg: it is a Git LFS pointer",
        "cut.png: it is damaged",
        "data.prompt",
    ]:
        assert expected in str(error.value)


@given(st.sampled_from([256, 512, 768, 1024]), st.sampled_from([8, 16]), st.integers(200, 800), st.integers(200, 800))
def test_a_bucket_keeps_the_area_and_crops_little(resolution, multiple, width, height):
    buckets = bucket_sizes(resolution, multiple)
    size = buckets[nearest((width, height), buckets)]

    assert size[0] % multiple == size[1] % multiple == 0
    assert 0.85 <= math.prod(size) / resolution**2 <= 1
    assert math.prod(size) / (width * height * Crop((width, height), size).scale ** 2) > 0.77


def test_a_crop_takes_the_middle():
    image = pipelines.image((20, 8), seed=0)
    crop = Crop(image.size, (8, 8))

    assert crop.corner == (6, 0)
    assert crop.of(image).tobytes() == image.crop((6, 0, 14, 8)).tobytes()


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(1, 5), st.integers(1, 6))
def test_grouping_by_shape_loses_no_row_and_keeps_the_ranks_in_step(shapes, ranks, most_rows):
    by_rank = group_by_shape(np.arange(len(shapes)), np.array(shapes), ranks, most_rows)
    micro_batches = [batch for share in by_rank for batch in share]

    assert len({len(share) for share in by_rank}) == 1
    assert sorted(row for batch in micro_batches if batch.counts for row in batch.rows) == list(range(len(shapes)))
    assert all(
        0 < len(batch.rows) <= most_rows and len({shapes[row] for row in batch.rows}) == 1 for batch in micro_batches
    )
