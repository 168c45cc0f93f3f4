"""Other trainers' datasets: kohya's config, masks, tags, triggers and resolutions, and `zlaunch data` on them."""

import base64
import io
import json
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tests.diffusion.test_images import Notes, found, listed, note_with, saved, write
from tests.support import diffusion_oracle as oracle
from tests.support import jobs, pipelines
from tests.support.sweeps import sweep
from zlaunch.cache import digest_of
from zlaunch.data.images import kohya
from zlaunch.data.images.captions import drawn, varies
from zlaunch.data.images.options import ImageOptions
from zlaunch.errors import UsageError
from zlaunch.job.images import show_images
from zlaunch.progress import Progress
from zlaunch.spec import SpecFile
from zlaunch.tasks.diffusion import dataset
from zlaunch.tasks.diffusion.task import Diffusion


def config(*subsets, general="", dataset=""):
    return f"[general]\n{general}\n[[datasets]]\n{dataset}\n" + "".join(f"[[datasets.subsets]]\n{s}\n" for s in subsets)


def grey(shade, size=(8, 8)):
    return saved(Image.new("L", size, shade))


def task_of(spec, *overrides, notes=None):
    spec = SpecFile(spec, ["train.precision=fp32", *overrides]).spec
    notes = Progress() if notes is None else notes
    return Diffusion(spec, Diffusion.prepare(spec, notes), notes)


@pytest.mark.parametrize("name", ["dataset.toml", "Dataset.JSON"])
def test_a_subset_inherits_from_its_dataset_and_from_general(tmp_path, name):
    subsets = [
        {"image_dir": "near", "num_repeats": 3, "caption_prefix": "ohwx,"},
        {"image_dir": ".\\far away", "caption_extension": "tags", "flip_aug": False, "class_tokens": "an owl"},
        {"image_dir": "reg", "is_reg": True, "class_tokens": "a bird"},
        {"image_dir": "gone", "num_repeats": 0},
        {"image_dir": "near"},
    ]
    general = {"caption_extension": ".caption", "flip_aug": True, "num_repeats": 7, "cache_info": True}
    own = {"num_repeats": 2, "resolution": [32, 16], "batch_size": 5, "color_aug": False}

    def toml(keys):
        return "\n".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())

    text = config(*map(toml, subsets), general=toml(general), dataset=toml(own))
    if name.endswith("JSON"):
        text = json.dumps({"general": general, "datasets": [own | {"subsets": subsets}]}, indent=1)
    files = {name: "\ufeff" + text.replace("\n", "\r\n"), "near/a.png": 1, "near/a.caption": "a fox\r\nin the snow"}
    files |= {"near/a.txt": "stale", "near/old/e.png": 5, "far away/b.png": 2, "far away/b.tags": "a hen"}
    files |= {"far away/c.png": 3, "reg/d.png": 4, "unlisted/f.png": 6}
    images = found(write(tmp_path, files) / name, notes := Notes(), prompt="sks", resolution=8)

    assert listed(images.train) == [(1, "ohwx, a fox"), (2, "a hen"), (3, "an owl")]
    assert listed(images.prior_images) == [(4, "a bird")]
    assert [image.repeats for image in images.train] == [3, 2, 2]
    assert [json.loads(image.options) for image in images.train[:2]] == [
        {"flip": flip, "resolutions": [[32, 16]]} for flip in (True, False)
    ]
    for words in ("first line", "a.txt", "old/e.png", "num_repeats is 0", "lists it twice", "train.batch_size"):
        assert note_with(notes, words)
    assert note_with(notes, "resolution in place of data.resolution")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        *((config(f"image_dir = 'a'\n{key} = 2"), f"subset 1: {key} can't be applied") for key in kohya.REFUSED),
        (config("image_dir = 'a'", general="shuffle_captions = true"), "Did you mean shuffle_caption?"),
        (config("image_dir = 'a'") + "[[subsets]]\nimage_dir = 'b'", "no key subsets"),
        (config("image_dir = 'a'") + "[[datasets]]\nimage_folder = 'b'", "dataset 2, subset 1: kohya's"),
        (config("image_dir = 'a'\nresolution = '512x768'"), "resolution is '512x768'"),
        (config("image_dir = 'a'\nvalidation_split = 1.0"), "no subset to train on"),
        (config("image_dir = 'a'", "image_dir = 'a'\nnum_repeats = 'ten'"), "subset 2: num_repeats is 'ten'"),
        (config("image_dir = 'a'\nnum_repeats = 1000000000"), "less than or equal to 10000"),
        (config("image_dir = '/workspace/a'"), "there is no folder /workspace/a"),
        (config(r"image_dir = 'C:\Users\me'"), "that is a Windows path"),
        (config(r'image_dir = "C:\Users\me"'), "of a path as /"),
        (config(r'image_dir = "img\10_fox"'), "of a path as /"),
        (config("image_dir = '.'"), "has no images"),
        (config("num_repeats = 2"), "neither image_dir nor metadata_file"),
        (config("image_dir = 'a'\nis_reg = true"), "no subset to train on"),
        (config("image_dir = 'a'\nconditioning_data_dir = 'a'"), "set data.masks: true"),
        (config("metadata_file = 'a/a.txt'"), "can't be read as a metadata_file"),
        ("learning_rate = 1e-4", "zlaunch init --from"),
        ("[datasets]\nsubsets = 3", "lists of tables"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, text, problem):
    with pytest.raises(UsageError, match=re.escape(problem)):
        found(write(tmp_path, {"a/a.png": 1, "a/a.txt": "a fox", "set.toml": text}) / "set.toml")


def test_the_manual_says_what_becomes_of_each_key():
    manual = (Path(__file__).parents[2] / "docs/images.md").read_text()

    keys = [*kohya.SubsetKeys.model_fields, *kohya.WITHOUT_EFFECT, *kohya.REFUSED]
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize("name", ["meta.json", "meta.jsonl"])
def test_a_metadata_file_gives_captions_and_tags(tmp_path, name):
    rows = {"a": {"caption": "a fox\na vixen", "tags": "red"}, "more/b.png": {"tags": "hen, brown"}}
    lines = "".join(json.dumps(row | {"image_path": key}) + "\n" for key, row in rows.items())
    files = {"img/a.png": 1, "img/more/b.png": 2, "img/c.png": 3, name: lines if "jsonl" in name else json.dumps(rows)}
    files["set.toml"] = config(f"image_dir = 'img'\nmetadata_file = '{name}'\nenable_wildcard = true")

    images = found(write(tmp_path, files) / "set.toml", notes := Notes()).train
    assert listed(images) == [(1, "a fox,red", "a vixen,red"), (2, "hen, brown")]
    assert note_with(notes, "c.png").startswith("Skipped 1 as")


@pytest.mark.parametrize(("general", "keys"), [("validation_split = 0.25", {}), ("", {"eval": 0.25})])
def test_an_image_of_two_datasets_is_held_out_of_both(tmp_path, general, keys):
    twice = "".join(f"[[datasets]]\nresolution = {side}\n[[datasets.subsets]]\nimage_dir = 'a'\n" for side in (8, 16))
    write(tmp_path, {f"a/{n}.png": n for n in range(8)} | {"set.toml": f"[general]\n{general}\n{twice}"})
    images = found(tmp_path / "set.toml", prompt="sks", **keys)

    train, validation = (Counter(image.path for image in side) for side in images[:2])
    assert (list(train.values()), list(validation.values())) == ([2] * 6, [2] * 2)
    assert not train.keys() & validation.keys()


def test_the_forms_in_kohyas_manual(tmp_path):
    """Those are a key above every table, a resolution as text, and a subset that only validates."""
    text = config("image_dir = 'a'", "image_dir = 'b'\nvalidation_split = 1.0", dataset="resolution = '32,16'")
    write(tmp_path, {"a/a.png": 1, "b/b.png": 2, "b/c.png": 3, "set.toml": f"class_tokens = 'sks'\n{text}"})
    images = found(tmp_path / "set.toml")

    assert (listed(images.train), listed(images.validation)) == ([(1, "sks")], [(2, "sks"), (3, "sks")])
    assert json.loads(images.train[0].options) == {"resolutions": [[32, 16]]}


def test_each_entry_has_its_own_way_to_caption(tmp_path):
    write(tmp_path, {"a/a.png": 1, "b/b.png": 2, "b/b.txt": "stale", "c/red_hen.png": 3, "d/d.png": 4, "e/e.png": 5})
    (tmp_path / "e/e.txt").write_text("a [Trigger] at dusk")
    entries = [{"prompt": "a fox"}, {"prompt": "an owl", "captions": "prompt"}, {"captions": "filename"}, {}, {}]
    path = [{"path": str(tmp_path / name), **keys} for name, keys in zip("abcde", entries, strict=True)]

    assert listed(found(path, trigger=r"oh\1wx").train) == [
        (1, "a fox"), (2, "an owl"), (3, "red hen"), (4, r"oh\1wx"), (5, r"a oh\1wx at dusk"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("caption", "options", "outcomes"),
    [
        ("a,b , c", {"shuffle_tags": True, "keep_tags": 1}, {"a, b, c", "a, c, b"}),
        ("a, b, c", {"tag_dropout": 0.5, "keep_tags": 1}, {"a", "a, b", "a, c", "a, b, c"}),
        ("a ||| b, c ||| d", {"shuffle_tags": True, "keep_separator": "|||"}, {"a, b, c, d", "a, c, b, d"}),
        ("a;;;b, c", {"shuffle_tags": True, "secondary_separator": ";;;"}, {"a,b, c", "c, a,b"}),
        ("a, b. c", {"shuffle_tags": True, "separator": "."}, {"a, b, c", "c, a, b"}),
        ("{a|b|} fox {{c|d}}", {"wildcards": True}, {"a fox {c|d}", "b fox {c|d}", "fox {c|d}"}),
        (" {a|b},c\n", {}, {" {a|b},c\n"}),
        ("cat, red", {"tag_dropout": 0.5, "trigger": "cat"}, {"cat, red", "cat", "cat red"}),
        ("a category", {"trigger": "cat"}, {"cat a category"}),
        ("赤いcatの写真", {"trigger": "cat"}, {"赤いcatの写真"}),
    ],
)
def test_every_way_that_a_caption_comes_out(caption, options, outcomes):
    options = ImageOptions(**options)

    assert {drawn(caption, options, random.Random(seed).random) for seed in range(60)} == outcomes
    assert varies(caption, options) == (len(outcomes) > 1)


@pytest.mark.parametrize(
    ("original", "resolution", "options", "bucket"),
    [
        ((3000, 1000), (1024, 1024), {}, (1792, 576)),
        ((3000, 1000), (1024, 1024), {"longest_side": 1280}, (1280, 512)),
        ((1000, 1500), (1024, 1024), {"shortest_side": 256, "longest_side": 1024}, (704, 1024)),
        ((4000, 500), (1024, 1024), {"shortest_side": 256, "longest_side": 2048}, (2048, 256)),
        ((3000, 1000), (1024, 1024), {"shortest_side": 768}, (1344, 768)),
        ((1060, 1000), (1024, 1024), {"bucket_step": 32}, (1056, 992)),
        ((3000, 1000), (768, 512), {"buckets": False}, (768, 512)),
        ((1500, 1000), (768, 512), {}, (768, 512)),
        ((700, 500), (1024, 1024), {"never_enlarge": True}, (640, 448)),
        ((2400, 400), (1024, 1024), {"never_enlarge": True}, (2368, 384)),
        ((3000, 1000), (1024, 1024), {"never_enlarge": True}, (1728, 576)),
    ],
)
def test_kohyas_bucket_settings(original, resolution, options, bucket):
    assert ImageOptions(**options).bucket_of(original, resolution, 16) == bucket


def shades(images):
    return [image.open_mask().getpixel((0, 0)) if image.mask else None for image in images]


@pytest.mark.parametrize(
    ("masks", "files"),
    [
        (True, {"x/a-MaskLabel.png": grey(10), "y/a-masklabel.png": grey(20, (16, 16))}),
        ("m", {"m/x/A.png": grey(10), "m/y/a_mask.png": saved(Image.new("RGB", (8, 8), (0, 20, 0)))}),
        ("m", {"m/a.png": grey(10), "m/y/a.jpg.png": saved(Image.new("LA", (8, 8), (255, 20)))}),
        (
            "alpha",
            {f"{name}/a.jpg": saved(Image.new("RGBA", (8, 8), (0, 0, 0, a))) for name, a in (("x", 10), ("y", 20))},
        ),
    ],
)
def test_each_image_gets_its_own_mask(tmp_path, masks, files):
    write(tmp_path, {"x/a.jpg": 1, "y/a.jpg": 2, "y/b.png": 3} | files)
    images = found(tmp_path, notes := Notes(), prompt="sks", masks=str(tmp_path / "m") if masks == "m" else masks).train

    assert shades(images) == [10, 20, None]
    assert notes == [f"Masks weight the loss of 2 of 3 images. These have none, and train whole: {tmp_path}/y/b.png."]
    assert masks != "alpha" or images[0].open().getpixel((0, 0)) == (0, 0, 0)


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"m/z.png": grey(255)}, "no image has a mask"),
        ({"m/x/a.png": grey(255, (16, 8))}, "it is 16x8, and the image 8x8"),
        ({"m/x/a.png": grey(0)}, "all black"),
        ({"m/x/a.png": grey(3)}, "label map"),
        ({"x/a_mask.png": 3, "x/a_mask.txt": "a mask", "m/x/a_mask.png": grey(255)}, "could also be the mask of"),
        ({"m/x/a.png": grey(255)[:40]}, "of its mask"),
        ({"m/a.png": grey(255)}, "could also be the mask of"),
        ({"m/x/a.png": grey(255), "m/x/a.bmp": grey(9)}, "keep one mask"),
    ],
)
def test_a_mask_that_may_be_the_wrong_one_is_refused(tmp_path, files, problem):
    with pytest.raises(UsageError, match=problem):
        found(write(tmp_path, {"x/a.png": 1, "y/a.png": 2} | files), prompt="sks", masks=str(tmp_path / "m"))


def test_an_image_is_not_its_own_mask(tmp_path):
    write(tmp_path, {"a/a.png": 1, "set.toml": config("image_dir = 'a'\nconditioning_data_dir = 'a'")})

    with pytest.raises(UsageError, match="its own mask"):
        found(tmp_path / "set.toml", prompt="sks", masks=True)


def test_a_run_is_told_by_its_masks_and_its_config_only_where_they_apply(tmp_path, pipeline_of):
    """A checkpoint from before masks and configs were applied holds the first digest."""
    files = {"a/a.png": 1, "a/a.txt": "a fox", "a/a-masklabel.png": grey(9), "set.toml": config("image_dir = 'a'")}
    folder = write(tmp_path / "data", files)
    spec = pipelines.write_spec(tmp_path, pipeline_of("sd"), folder, data_keys={"cache": False})
    masked, by_config = ["data.masks=true"], [f"data.path={folder}/set.toml"]

    def digest(*overrides):
        return task_of(spec, *overrides).identity()["data"]

    before = [digest(), digest(*masked), digest(*by_config)]
    write(folder, {"a/a-masklabel.png": grey(99), "set.toml": config("image_dir = 'a'\nflip_aug = true")})
    assert before[0] == digest() == digest_of([[digest_of((folder / "a/a.png").read_bytes())], [["a fox"]], [1]])
    assert len({*before[:2], digest(*masked), digest(*by_config)}) == 4


def test_a_run_is_told_by_which_subsets_are_class_images(tmp_path, pipeline_of):
    folder = write(tmp_path / "data", {"a/a.png": 1, "b/b.png": 2})
    spec = pipelines.write_spec(tmp_path, pipeline_of("sd"), folder / "set.toml", data_keys={"cache": False})

    def digest(is_reg):
        subsets = "image_dir = 'a'", f"image_dir = 'b'\nis_reg = {is_reg}"
        write(folder, {"set.toml": config(*subsets, general="class_tokens = 'a fox'")})
        return task_of(spec).identity()["data"]

    assert digest("true") != digest("false")


def test_captions_that_vary_are_cached_as_drawn_or_encoded_at_each_step(tmp_path, pipeline_of, monkeypatch):
    text = config("image_dir = 'a'\nresolution = 8\nshuffle_caption = true\ncaption_dropout_every_n_epochs = 3")
    folder = write(tmp_path / "data", {"a/a.png": 1, "a/a.txt": "a, b, c, d, e, f", "set.toml": text})
    spec = pipelines.write_spec(tmp_path, pipeline_of("sd"), folder / "set.toml", train={"steps": 4, "batch_size": 1})

    cached = task_of(spec, "data.resolution=null")
    monkeypatch.setattr(dataset, "MOST_DRAWN_CAPTIONS", 3)
    live = task_of(spec)
    live.data_preview(notes := Notes())
    uncached = task_of(spec, "data.cache=false")
    steps = [uncached.examples.load([0], step)[0].prompt.caption for step in (1, 2, 3, 4)]

    assert [len(caption) for caption in steps] == [16, 16, 0, 16]
    assert sorted(cached._training.captions()) == sorted(set(steps)) == sorted(steps)
    assert [task.components["text_encoder"].is_kept for task in (cached, live)] == [False, True]
    assert note_with(notes, "encoders stay loaded")
    assert cached.spec.data.resolution == 8


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A kohya config, and each of its rows as (crop, mask, tags). Two are of class images."""
    folder = tmp_path_factory.mktemp("mixed")
    wide, square, other = (pipelines.image(size, seed) for seed, size in enumerate([(24, 16), (32, 32), (16, 16)]))
    mask = pipelines.image((24, 16), 3).convert("L")
    alpha = pipelines.image((32, 32), 4).convert("L")
    text = config(
        "image_dir = 'small'\nnum_repeats = 2",
        "image_dir = 'reg'\nis_reg = true\nclass_tokens = 'a, dog'\nnum_repeats = 2",
        general="shuffle_caption = true\nkeep_tokens = 1\nenable_bucket = false",
    )
    text += "[[datasets]]\nresolution = 32\n[[datasets.subsets]]\nimage_dir = 'large'\nalpha_mask = true\n"
    files = {"small/a.png": saved(wide), "small/a-masklabel.png": saved(mask), "small/a.txt": "fox, red, a, hen"}
    files |= {"large/b.png": saved(Image.merge("RGBA", [*square.split(), alpha])), "reg/c.png": saved(other)}
    write(folder, files | {"large/b.txt": "[trigger], <b>hen</b>, red", "dataset.toml": text})
    middle = (4, 0, 20, 16)
    small = wide.crop(middle), mask.crop(middle), ["fox", "red", "a", "hen"]
    rows = [small, small, (square, alpha, ["sks", "<b>hen</b>", "red"]), *[(other, None, ["a", "dog"])] * 2]
    return folder / "dataset.toml", rows


MIXED_KEYS = {"masks": True, "unmasked_weight": 0.3, "flip": True, "tag_dropout": 0.3, "trigger": "sks"}
MIXED_BATCHES = [[0, 1, 3, 4], [2, 3], [0, 1, 4, 3], [2, 4]]


class MixedLoop(oracle.Loop):
    """FLUX on `mixed`, by the recipe in docs/images.md."""

    def mean_loss(self, step, batch):
        total = 0
        for row in batch:
            image, mask, (first, *tags) = self.rows[row]
            draws = oracle.Draws(step, row, image.size)
            words = np.random.SeedSequence([0, step, row]).generate_state(2).tolist()
            generator = torch.Generator().manual_seed(words[0])
            for draw, shape in [(torch.rand, 4), *[(torch.randn, draws.noise.shape)] * 2]:
                draw(shape, generator=generator)
            draws.noise += 0.2 * torch.randn(4, 1, 1, generator=generator)
            uniform = random.Random(words[1]).random
            tags = [tag for _, tag in sorted((uniform(), tag) for tag in tags)]
            caption = ", ".join([first, *(tag for tag in tags if uniform() >= 0.3)])
            mask = mask or Image.new("L", image.size, 255)
            image, mask = map(ImageOps.mirror, (image, mask)) if draws.flip < 0.5 else (image, mask)
            weights = torch.nn.functional.interpolate(
                torch.tensor(np.array(mask))[None, None] / 255, scale_factor=0.5, mode="area"
            )

            def masked_error(prediction, target, weights=weights):
                return ((prediction - target) ** 2 * weights.clamp(0.3, 1)).mean()

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(torch.nn.functional, "mse_loss", masked_error)
                loss = oracle.flux_loss(self.pipeline, image, f"sks {caption}" if row < 2 else caption, draws)
            total = total + self.weights.get(row, 1) * loss
        return total / sum(row not in self.weights for row in batch)


def mixed_spec(folder, base, data, ranks, **train):
    train |= {"steps": 4, "batch_size": 2, "noise_offset": 0.2}
    return pipelines.write_spec(folder, base, data, ranks, MIXED_KEYS | {"prior": {"weight": 0.5}}, train)


def assert_equals_mixed_loop(job, base, rows):
    loop = MixedLoop(pipelines.load(base), None, rows, weights={3: 0.5, 4: 0.5})
    loop.train(MIXED_BATCHES, {"transformer": 0.1})
    assert job.column("loss") == pytest.approx(loop.losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(loop.norms, rel=1e-4)


@pytest.mark.parametrize(("ranks", "cache"), [(3, "auto"), sweep(1, "false")])
def test_a_kohya_config_with_every_option_equals_the_plain_loop(tmp_path, pipeline_of, mixed, ranks, cache):
    base, (data, rows) = pipeline_of("flux"), mixed
    job = jobs.forked(mixed_spec(tmp_path, base, data, ranks), f"data.cache={cache}")

    assert_equals_mixed_loop(job, base, rows)
    assert ("cached, then freed" in job.out) == (cache == "auto")


@pytest.mark.sweep
def test_a_longer_run_on_other_ranks_draws_what_an_unbroken_one_would(tmp_path, pipeline_of, mixed):
    base, (data, rows) = pipeline_of("flux"), mixed
    spec = mixed_spec(tmp_path, base, data, 1)
    jobs.forked(spec, "train.steps=1")
    job = jobs.forked(spec, "launch.processes=2")

    assert job.summary["resumed_from"]
    assert_equals_mixed_loop(job, base, rows)


@pytest.mark.gpu
def test_a_kohya_config_on_a_gpu_equals_the_plain_loop(tmp_path, pipeline_of, mixed):
    base, (data, rows) = pipeline_of("flux"), mixed
    job = jobs.forked(mixed_spec(tmp_path, base, data, "auto"), "launch.device=cuda", "train.precision=fp32")

    assert_equals_mixed_loop(job, base, rows)


@pytest.mark.sweep
def test_captions_that_vary_are_cached_for_class_images_and_validation_too(tmp_path, pipeline_of):
    """The class prompt has no space after its comma, so no step draws it as the class images need it."""
    text = config("image_dir = 'a'\nvalidation_split = 0.4\nenable_wildcard = true\nclass_tokens = '{a|b|c|d}, e, f'")
    folder = write(tmp_path / "data", {f"a/{n}.png": n for n in range(5)} | {"set.toml": text})
    keys = {"shuffle_tags": True, "prior": {"prompt": "a,dog", "count": 2}}

    def losses(cache):
        sections = {"data_keys": keys | {"cache": cache}, "eval": {"inference_steps": 1}}
        spec = pipelines.write_spec(tmp_path / str(cache), pipeline_of("sd"), folder / "set.toml", 1, **sections)
        job = jobs.forked(spec)
        return list(filter(None, job.column("loss") + job.column("eval_loss")))

    cached = losses(True)
    assert len(cached) >= 4
    assert cached == pytest.approx(losses(False), rel=1e-5)


def test_each_image_trains_at_each_resolution_under_its_shift(tmp_path, pipeline_of):
    pipelines.save_images(tmp_path / "data", [(32, 32), (64, 16)])
    spec = pipelines.write_spec(tmp_path, pipeline_of("flux"), tmp_path / "data", data_keys={"resolution": [32, 16]})
    task = task_of(spec, "data.cache=false")

    examples = task.examples.load(list(range(len(task.examples))), 1)
    assert [(one.resolution, one.encoded[0].shape[1:]) for one in examples] == [
        (16, (16, 16)), (32, (32, 32)), (16, (8, 32)), (32, (16, 64)),
    ]  # fmt: skip
    assert (task.spec.data.resolution, task.spec.train.timestep_shift) == ([16, 32], None)
    with pytest.raises(UsageError, match="Set it to 20, not a resolution of 19"):
        task_of(spec, "data.resolution=[19, 32]")


def test_data_lists_the_examples_and_draws_their_crops_with_no_weights(tmp_path, pipeline_of, mixed):
    base, (data, rows) = tmp_path / "base", mixed
    for file in pipeline_of("flux").rglob("*"):
        if file.is_file() and file.suffix != ".safetensors":
            write(base, {file.relative_to(pipeline_of("flux")): file.read_bytes()})
    spec, sheet = SpecFile(mixed_spec(tmp_path, base, data, 1), ()), tmp_path / "sheet.html"

    def shown(ranges, as_json):
        show_images(spec, ranges, as_json, sheet, out := io.StringIO(), io.StringIO())
        return out.getvalue()

    assert shown([range(3, 4)], False).startswith(f"Image 3 ({data.parent}/reg/c.png, 16x16, trained at 16x16, 2 times")
    assert "drawn as: a, dog" not in shown(None, False)
    lines = list(map(json.loads, shown(None, True).splitlines()))
    assert [(line["pieces"][0]["text"], line["size"], bool(line["mask"]), line["class_image"]) for line in lines] == [
        ("sks fox, red, a, hen", [16, 16], True, False),
        ("sks, <b>hen</b>, red", [32, 32], True, False),
        ("a, dog", [16, 16], False, True),
    ]
    assert all(len(line["drawn"]) == 2 for line in lines)
    page = sheet.read_text()
    assert "sks, &lt;b&gt;hen" in page
    assert "<b>" not in page
    tiles = [Image.open(io.BytesIO(base64.b64decode(code))) for code in re.findall(r'jpeg;base64,([^"]+)', page)]
    for tile, (crop, mask, _) in zip(tiles, rows[1:4], strict=True):
        weights = np.array((mask or Image.new("L", crop.size, 255)).reduce(2)).repeat(2, 0).repeat(2, 1) / 255
        hidden = 0.65 * (1 - weights.clip(0.3)[..., None])
        expected = np.array(crop) * (1 - hidden) + np.array([200, 0, 160]) * hidden
        assert np.abs(np.array(tile.resize(crop.size, Image.Resampling.NEAREST)) - expected).mean() < 6
    with pytest.raises(UsageError, match="no image 4"):
        shown([range(4, 5)], False)
    sheet.write_text("mine")
    with pytest.raises(UsageError, match="another program's file"):
        shown(None, False)
