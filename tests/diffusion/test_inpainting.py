"""Inpainting for SD and SDXL: the UNet is given what the stock pipeline gives it, with given masks and random ones."""

import functools
import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file

from tests.diffusion.test_datasets import task_of
from tests.diffusion.test_images import Notes, note_with, saved, write
from tests.diffusion.test_parity import AUGMENTED, BATCHES, SIZES, SQUARE, WIDE, assert_equals_plain_loop
from tests.support import diffusion_oracle as oracle
from tests.support import exports, inpainting, jobs, launchers, pipelines, single_file
from tests.support.sweeps import each, sweep
from zlaunch import load_pipeline
from zlaunch.errors import UsageError
from zlaunch.models import bases
from zlaunch.tasks.diffusion.families.sd_inpaint import random_mask


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return functools.cache(lambda *kind: inpainting.save(tmp_path_factory.mktemp("inpainting"), *kind))


def speckled(size, seed):
    """Its shades lie on both sides of the threshold, and it differs within a latent pixel."""
    shades = np.random.RandomState(seed).choice([0, 0, 0, 127, 128, 255, 255], size[::-1])
    return Image.fromarray(shades.astype(np.uint8))


def save_masked(folder, sizes, masked, seed=0):
    """Writes a table in which the rows `masked` have a mask. Returns the images with their captions, and the masks."""
    rows = pipelines.save_images(folder, sizes, seed)
    masks = {row: speckled(sizes[row], row) for row in masked}
    write(folder, {f"masks/{row}.png": saved(mask) for row, mask in masks.items()})
    cells = [f"{row:02}.png,{'' if row not in masks else f'masks/{row}.png'}" for row in range(len(sizes))]
    write(folder, {"metadata.csv": "\n".join(["file_name,hole", *cells])})
    return rows, masks


class Loop(oracle.Loop):
    def __init__(self, pipeline, rows, masks, **options):
        super().__init__(pipeline, None, rows, **options)
        self.masks = masks

    def mean_loss(self, step, batch):
        total = 0
        for row in batch:
            image, caption = self.rows[row]
            draws = oracle.draws_for(self.pipeline, step, row, image.size)
            flipped = ImageOps.mirror if self.flip and draws.flip < 0.5 else Image.Image.copy
            seed = int(np.random.SeedSequence([0, step, row]).generate_state(4)[3])
            mask = flipped(self.masks[row]) if row in self.masks else random_mask(image.size, seed)
            caption = "" if draws.drop < self.caption_dropout else caption
            total = total + inpainting.loss(self.pipeline, flipped(image), mask, caption, draws)
        return total / len(batch)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sd", ["launch.processes=3"]),
        sweep("sd", ["launch.processes=1", "data.cache=false"]),
        sweep("sdxl", ["launch.processes=1"]),
        sweep("sdxl", ["launch.processes=3", "data.cache=false", "train.gradient_checkpointing=true"]),
    ],
)
def test_given_and_random_masks_in_one_step_equal_the_plain_loop(tmp_path, base_of, family, settings):
    """The base is misnamed, and the result is not."""
    rows, masks = save_masked(tmp_path / "data", SIZES, masked=[0, 1, 4, 6])
    validation = save_masked(tmp_path / "held", [WIDE, SQUARE], masked=[0], seed=20)
    keys = {"control": "hole", "eval": str(tmp_path / "held")}
    # An SDXL that is given an empty prompt encodes it, and only its empty negative prompt is zeros.
    options = AUGMENTED if family == "sd" else {"flip": True}
    picture, mask = tmp_path / "held/00.png", tmp_path / "held/masks/0.png"
    prompts = [{"prompt": "a hen", "image": str(picture), "mask": str(mask), "size": "32x8"}]
    sections = {"train": {"steps": 3, "batch_size": 5}, "eval": {"prompts": prompts, "inference_steps": 3}}
    spec = pipelines.write_spec(tmp_path, base_of(family, True), tmp_path / "data", 3, keys | options, **sections)
    job = jobs.forked(spec, *settings)

    loop = Loop(pipelines.load(base_of(family)), rows, masks, **options).train(BATCHES, {"unet": 0.1})
    assert_equals_plain_loop(job, loop)
    expected = Loop(loop.pipeline, *validation).mean_loss(0, [0, 1]).item()
    assert job.metrics[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert type(pipelines.loaded_as_told(job)) is inpainting.CLASSES[family]
    inputs = {"image": Image.open(picture), "mask_image": Image.open(mask), "width": 32, "height": 8}
    stock = loop.pipeline("a hen", num_inference_steps=3, generator=torch.Generator().manual_seed(0), **inputs)
    sample = min(job.output.glob("samples/step-3/*.png"))
    assert oracle.difference(Image.open(sample), stock.images[0]) <= 1


@pytest.mark.parametrize("family", inpainting.CLASSES)
def test_the_unet_is_given_what_the_stock_pipeline_gives_it(tmp_path, base_of, family):
    (row,), masks = save_masked(tmp_path / "data", [WIDE], masked=[0])
    spec = pipelines.write_spec(tmp_path, base_of(family), tmp_path / "data", data_keys={"control": "hole"})
    task, stock = task_of(spec, "data.cache=false"), pipelines.load(base_of(family))
    models = task._pipeline.models
    for name, model in models.items():
        model.load_state_dict(getattr(stock, name).state_dict(), assign=True)
    calls = []
    models["unet"].register_forward_pre_hook(lambda *call: calls.append(oracle.arguments(*call)), with_kwargs=True)
    task._pipeline.loss([task._training._example(0, 1)], torch.device("cpu"))

    def conditioning(given):
        return given | {"sample": given["sample"][:, 4:], "timestep": 0}

    expected = inpainting.given_to_unet(stock, row[0], masks[0], row[1], oracle.draws_for(stock, 1, 0, WIDE))
    torch.testing.assert_close(conditioning(calls[0]), conditioning(expected))


def test_random_masks_hide_all_a_quarter_of_the_time_and_otherwise_a_part():
    masks = np.array([random_mask((96, 64), seed) for seed in range(400)])
    shares = masks.mean(axis=(1, 2)) / 255

    assert set(np.unique(masks)) == {0, 255}
    assert (shares == 1).mean() == pytest.approx(0.25, abs=0.06)
    assert shares.min() > 0.01
    assert len({mask.tobytes() for mask in masks[shares < 1]}) == (shares < 1).sum()
    assert masks[shares < 1].max(axis=0).mean() > 0.99 * 255


@pytest.mark.parametrize(
    ("mask", "problem"),
    [
        (Image.new("L", (16, 16), 1), "nothing in it is white"),
        (Image.new("RGBA", (16, 16), (255, 255, 255, 0)), "nothing in it is white"),
        (pipelines.image((16, 16), 0).convert("L"), "it is mostly neither black nor white"),
        (Image.new("L", (16, 12), 255), "it is 16x12, and the image 16x16"),
    ],
)
def test_what_is_no_mask_of_its_image_is_refused(tmp_path, base_of, mask, problem):
    pipelines.save_images(tmp_path / "data", [SQUARE])
    write(tmp_path, {"masks/00_mask.png": saved(mask)})
    keys = {"control": str(tmp_path / "masks")}
    with pytest.raises(UsageError, match=rf"00\.png: of its control .*00_mask\.png: {problem}"):
        task_of(pipelines.write_spec(tmp_path, base_of("sd"), tmp_path / "data", data_keys=keys))


def test_a_model_that_inpaints_otherwise_is_refused_and_random_masks_are_announced(tmp_path, base_of, images):
    task_of(pipelines.write_spec(tmp_path, base_of("sdxl"), images), notes=(notes := Notes()))
    assert note_with(notes, "5 of 5 images have no mask")

    changes = {"unet": ({"in_channels": 4}, "takes 4 channels"), "vae": (pipelines.STATISTICS, "latents_mean")}
    for part, (change, message) in changes.items():
        file = shutil.copytree(base_of("sdxl"), tmp_path / part) / part / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
        with pytest.raises(UsageError, match=message):
            task_of(pipelines.write_spec(tmp_path, tmp_path / part, images))


@pytest.mark.parametrize("family", each(inpainting.CLASSES, always=["sd"]))
def test_a_single_file_goes_in_and_comes_out(tmp_path, base_of, monkeypatch, family):
    stock = pipelines.load(base_of(family))
    save_file(single_file.checkpoint(stock), tmp_path / "in.safetensors")
    config = str(base_of(family, True))
    monkeypatch.setitem(bases.DIFFUSERS_DEFAULT_PIPELINE_PATHS, "inpainting", {"pretrained_model_name_or_path": config})
    # diffusers knows SDXL by a block that the tiny one lacks.
    read = load_pipeline(tmp_path / "in.safetensors", config=config if family == "sdxl" else None)

    assert type(read) is type(stock)
    torch.testing.assert_close(oracle.weights(read), oracle.weights(stock), atol=0, rtol=0)
    results = exports.save(exports.models_of(base_of(family, True), tmp_path / "run", export={"comfyui": True}))
    file = results["checkpoint for ComfyUI"].path
    read = type(stock).from_single_file(file, config=str(base_of(family)))
    torch.testing.assert_close(oracle.weights(read), oracle.weights(pipelines.load(tmp_path / "run/model")))


def lora_spec(tmp_path, base, **sections):
    save_masked(tmp_path / "data", SIZES[:4], masked=[0, 1])
    prompt = {"prompt": "a hen", "image": str(tmp_path / "data/00.png"), "mask": str(tmp_path / "data/masks/0.png")}
    sections = {"lora": {"rank": 2}, "eval": {"prompts": [prompt], "inference_steps": 1}} | sections
    return pipelines.write_spec(tmp_path, base, tmp_path / "data", data_keys={"control": "hole"}, **sections)


@pytest.mark.sweep
def test_a_lora_resumes_on_other_ranks_and_its_samples_leave_the_vae_in_fp32(tmp_path, base_of, pipeline_of):
    """SDXL's stock pipeline casts its VAE to the denoiser's type, which would change the steps after a sample."""
    train = {"precision": "bf16", "steps": 3, "micro_batch_size": 1, "ema": 0.5}
    sections = {"train": train, "checkpoint": {"every": 1, "keep": "all"}}
    sampled = jobs.forked(lora_spec(tmp_path, base_of("sdxl", True), **sections), "eval.every=1")
    spec = lora_spec(tmp_path / "other", base_of("sdxl", True), **sections | {"eval": {}})
    jobs.forked(spec, "train.steps=1")
    resumed = jobs.forked(spec, "launch.processes=1")

    assert sampled.column("loss")[0] == resumed.column("loss")[0]
    assert sampled.column("loss") == pytest.approx(resumed.column("loss"), rel=2e-3)
    loaded = pipelines.loaded_as_told(sampled)
    assert type(loaded) is diffusers.StableDiffusionXLInpaintPipeline
    assert loaded.get_active_adapters()

    picture, mask, out = tmp_path / "data/00.png", tmp_path / "data/masks/0.png", tmp_path / "drawn.png"
    done = launchers.zlaunch("sample", sampled.output, "a hen", "--image", picture, "--mask", mask, "--out", out)
    assert done.returncode == 0, done.stderr
    options = {"width": 16, "height": 16, "num_inference_steps": 1, "strength": 1.0}
    options |= {"image": Image.open(picture), "mask_image": Image.open(mask)}
    stock = loaded("a hen", generator=torch.Generator().manual_seed(0), **options).images[0]
    assert oracle.difference(Image.open(out), stock) <= 1
    # The run has `data.control`, which on a plain base would mean a ControlNet.
    done = launchers.zlaunch(
        "sample", sampled.output, "a hen", "--base", pipeline_of("sdxl"), "--out", tmp_path / "a.png"
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.sweep
def test_a_rehearsal_has_the_masks_and_a_quantized_base(tmp_path, base_of):
    done = launchers.zlaunch("rehearse", lora_spec(tmp_path, base_of("sd", True)), "model.quantize=int8")
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_inpainting_on_a_gpu_equals_the_plain_loop_and_samples_in_bf16(tmp_path, base_of):
    rows, masks = save_masked(tmp_path / "data", SIZES, masked=[0, 1, 4, 6])
    train = {"steps": 3, "batch_size": 5, "precision": "fp32"}
    spec = pipelines.write_spec(tmp_path, base_of("sdxl"), tmp_path / "data", "auto", {"control": "hole"}, train)
    job = jobs.forked(spec, "launch.device=cuda")

    loop = Loop(pipelines.load(base_of("sdxl")), rows, masks).train(BATCHES, {"unet": 0.1})
    assert job.column("loss") == pytest.approx(loop.losses, rel=1e-3)
    spec = lora_spec(tmp_path / "lora", base_of("sdxl"), ranks="auto")
    job = jobs.forked(spec, "launch.device=cuda", "train.precision=bf16")
    assert np.asarray(Image.open(job.output / "samples/step-2/0.png")).std() > 0
