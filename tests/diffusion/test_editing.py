"""The editing families against their stock pipelines, and on ranks against a plain loop."""

import functools
import json
import re
import shutil

import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from transformers.utils import is_torchvision_available

from tests.diffusion.test_conditioning import family_for
from tests.diffusion.test_parity import AUGMENTED
from tests.support import diffusion_oracle as oracle
from tests.support import editing, jobs, launchers, pipelines
from tests.support.editing import EDITING, SQUARE, TALL, WIDE
from tests.support.sweeps import each, sweep
from zlaunch.errors import UsageError
from zlaunch.tasks.base import CPU
from zlaunch.tasks.diffusion.conditioning import Conditioning, Prompt, View
from zlaunch.tasks.diffusion.encoders import TextEmbeddings
from zlaunch.tasks.diffusion.samples import SampleRequest, checked_picture

MARK = "__index_timestep_zero__"
BATCHES = [[0, 1, 2, 3, 4]] * 2


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return functools.cache(lambda family: editing.save(tmp_path_factory.mktemp(family), family))


def family_with_controls(base, **data):
    return family_for(base, data={"control": "before", "resolution": 64} | data)


def view_of(folder, pictures, size=None, is_flipped=False):
    """That of the first picture, with the others as its controls."""
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number}.png")
    image, *controls = (checked_picture(str(folder / f"{number}.png")) for number in range(len(pictures)))
    return View(image._replace(controls=tuple(controls)), size or image.size, is_flipped)


def losses(family, pipeline, view, captions, draws):
    def latents(view, noise=0):
        mean, deviation = family.posterior(pipeline.vae, view.pixels().expand(len(captions), -1, -1, -1))
        return family.normalize_latents(pipeline.vae, mean + deviation * noise)

    controls = family.controls(view)
    prompts = [Prompt(caption, controls.seen) for caption in captions]
    with torch.no_grad():
        clean = latents(view, family.samples_latents * torch.cat([one.latent_noise for one in draws]))
        references = list(map(latents, controls.encoded))
        encoders = family.encoders.items()
        encoded = {name: one.encode_prompts(getattr(pipeline, name), prompts, CPU) for name, one in encoders}
    times = torch.tensor([one.time for one in draws])
    noised = family.objective.add_noise(clean, torch.cat([one.noise for one in draws]), times)
    given = Conditioning(family.prompt_arguments(TextEmbeddings(captions, encoded)), [], references)
    prediction = family.predict(pipeline.transformer, noised.noisy, noised.timesteps, given)
    return (prediction - noised.target).square().mean(dim=(1, 2, 3))


@pytest.mark.parametrize("name", each(EDITING, always=["kontext", "qwen_edit", "qwen_2511", "flux2", "qwen_image21"]))
def test_the_denoiser_is_given_what_the_stock_pipeline_gives_it(tmp_path, base_of, name):
    """One row at a time. Then a batch, whose captions differ in length, has each row's loss."""
    base, captions, fed = base_of(name), ["Make the fox in the snow red", ""], []
    family, pipeline = family_with_controls(base, resolution=editing.side_of(name)), pipelines.load(base)
    image, *references = pictures = [pipelines.image(size, at) for at, size in enumerate(editing.shapes_for(name)[1])]
    draws = [oracle.draws_for(pipeline, 1, row, image.size) for row in range(2)]
    rows, stock_loss, view = (
        list(zip(captions, draws, strict=True)),
        editing.stock_loss(name),
        view_of(tmp_path, pictures),
    )
    pipeline.transformer.register_forward_pre_hook(lambda *call: fed.append(oracle.arguments(*call)), with_kwargs=True)

    expected = torch.stack([stock_loss(pipeline, oracle.Pair(image, references), *row) for row in rows])
    stock_fed = fed[-2:]
    family.adapt_denoiser(pipeline.transformer)
    for caption, own in rows:
        losses(family, pipeline, view, [caption], [own])
    torch.testing.assert_close(fed[-2:], stock_fed, atol=2e-5, rtol=1e-5)
    torch.testing.assert_close(losses(family, pipeline, view, captions, draws), expected, atol=0, rtol=1e-5)


def test_a_reference_is_cropped_with_an_image_of_its_shape_and_otherwise_keeps_its_own(tmp_path, base_of):
    image, other = pipelines.image((300, 100), 0), pipelines.image((50, 200), 1)
    view = view_of(tmp_path, [image, image, other, image.resize((151, 50))], SQUARE, is_flipped=True)
    family = family_with_controls(base_of("flux2"))
    same, tall, rounded = family.controls(view).encoded

    assert same.pixels().equal(view.pixels())
    assert oracle.difference(tall.picture(), ImageOps.mirror(other.resize(TALL, Image.Resampling.LANCZOS))) == 0
    assert rounded.size == SQUARE
    request = SampleRequest("a", size=WIDE, pictures=(str(tmp_path / "2.png"),))
    assert family.input_arguments(request.view(family, family._spec))["image"][0].size == TALL


@pytest.mark.parametrize("name", each(["qwen_edit", "qwen_2509", "qwen_image21"], always=["qwen_2509"]))
def test_only_the_caption_is_cut_and_the_caches_estimate_counts_the_pictures(tmp_path, base_of, name):
    pipeline, side = pipelines.load(base_of(name)), 1024
    encoder = family_with_controls(base_of(name), max_length=5).encoders["text_encoder"]
    count = 1 if name == "qwen_edit" else 3
    seen = [view_of(tmp_path, [pipelines.image((side, side // 2), 0)])] * count
    with torch.no_grad():
        prompts = [Prompt(caption, seen) for caption in ("a red fox", "a red", "<|image_pad|>")]
        cut, whole, spelled = (one["states"] for one in encoder.encode_prompts(pipeline.text_encoder, prompts, CPU))

    torch.testing.assert_close(cut, whole)
    assert spelled.shape == whole.shape
    assert [encoder.truncates(prompt.caption) for prompt in prompts[:2]] == [True, False]
    assert encoder.most_elements_of(Prompt("a red fox")) < cut.numel() <= encoder.most_elements_of(prompts[0])


def assert_equals_plain_loop(job, loop):
    assert job.column("loss") == pytest.approx(loop.losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(loop.norms, rel=1e-4)
    result = pipelines.load(job.output / "model")
    torch.testing.assert_close(oracle.weights(result), oracle.weights(loop.pipeline), atol=1e-5, rtol=0)


UNCACHED = "data.cache=false"
CASES = [
    ("qwen_2511", 3, "data.cache=true"),
    sweep("qwen_2511", 3, UNCACHED),
    sweep("qwen_2509", 1, "train.gradient_checkpointing=true"),
    sweep("qwen_edit", 3, "train.components=transformer,text_encoder"),
    sweep("qwen_edit", 1, "data.cache=true"),
    sweep("kontext", 3, UNCACHED),
    sweep("kontext", 1, "data.cache=true"),
    sweep("flux2", 3, UNCACHED),
    sweep("flux2", 1, "data.cache=true"),
    sweep("flux2_dev", 3, "train.ema=0.6"),
    sweep("flux2_dev", 1, UNCACHED),
    ("qwen_image21", 3, UNCACHED),
    sweep("qwen_image21", 3, "train.gradient_checkpointing=true"),
    sweep("qwen_image21", 1, "data.cache=true"),
]


@pytest.mark.parametrize(("name", "ranks", "setting"), CASES)
def test_ranks_with_unequal_references_equal_the_plain_loop(tmp_path, base_of, name, ranks, setting):
    """So do their samples, which differ in their pictures too."""
    base, shapes = base_of(name), editing.shapes_for(name)
    rows = editing.save_pairs(tmp_path / "data", shapes)
    pictures = {row: [str(tmp_path / f"data/{row}-{at}.png") for at in range(1, len(shapes[row]))] for row in (1, 3)}
    samples = {"prompts": [{"prompt": "a hen", "image": one} for one in pictures.values()], "inference_steps": 2}
    keys = {"train": {"batch_size": 5}, "eval": samples, "export": {"comfyui": True}}
    job = jobs.forked(editing.write_spec(tmp_path, name, base, ranks, AUGMENTED, **keys), setting)

    key, value = setting.split("=")
    pipeline = pipelines.load(base)
    rates = dict.fromkeys(value.split(",") if key == "train.components" else ["transformer"], 0.1)
    if "text_encoder" in rates:
        pipeline.text_encoder.model.visual.requires_grad_(False)
    loop = oracle.Loop(pipeline, editing.stock_loss(name), rows, **AUGMENTED)
    assert_equals_plain_loop(job, loop.train(BATCHES, rates, ema=float(value) if key == "train.ema" else None))
    pair = rows[1][0]
    stock = editing.edited(pipeline, "a hen", pair.references, pair.size)
    assert oracle.difference(Image.open(job.output / "samples/step-2/0.png"), stock) <= 1
    assert (MARK in load_file(job.summary["results"][1]["path"])) == (name == "qwen_2511")


@pytest.mark.parametrize("name", each(["kontext", "qwen_edit", "qwen_2511", "flux2", "qwen_image21"], always=[]))
def test_a_lora_resumes_on_other_ranks_and_draws_alike_everywhere(tmp_path, base_of, name):
    """With captions that vary, which the cache must have for each picture and flip."""
    shapes = editing.shapes_for(name)
    pair = editing.save_pairs(tmp_path / "data", shapes)[1][0]
    table = tmp_path / "data/metadata.jsonl"
    table.write_text(table.read_text().replace(" like", ", like"))
    pictures = [str(tmp_path / f"data/1-{at}.png") for at in range(1, len(shapes[1]))]
    spec = editing.write_spec(
        tmp_path, name, base_of(name), 2, AUGMENTED | {"shuffle_tags": True}, lora={"rank": 2, "alpha": 8},
        train={"steps": 3, "batch_size": 3, "optimizer": "adamw", "learning_rate": 0.05}, checkpoint={"every": 2},
        eval={"prompts": [{"prompt": "a hen", "image": pictures}], "inference_steps": 2},
    )  # fmt: skip
    job = jobs.forked(spec)
    last_loss = job.column("loss")[-1]
    for path in ("checkpoints/step-3", "model"):
        shutil.rmtree(job.output / path)
    (job.output / "summary.json").unlink()
    job = jobs.forked(spec, "launch.processes=1", UNCACHED)
    assert job.summary["resumed_from"]
    assert job.column("loss")[-1] == pytest.approx(last_loss, rel=1e-5)

    images = [word for picture in pictures for word in ("--image", picture)]
    done = launchers.zlaunch("sample", job.output, "a hen", *images, "--out", tmp_path / "sampled.png")
    assert (done.returncode, done.stderr) == (0, "")
    stock = editing.edited(pipelines.loaded_as_told(job), "a hen", pair.references, pair.size)
    assert (
        oracle.difference(editing.edited(pipelines.load(base_of(name)), "a hen", pair.references, pair.size), stock) > 2
    )
    for file in (job.output / "samples/step-3/0.png", tmp_path / "sampled.png"):
        assert oracle.difference(Image.open(file), stock) <= 1
    assert (job.output / "comfyui.safetensors").is_file()
    assert re.search(r"data:\n +resolution: \d+\n", (job.output / "model/README.md").read_text())
    bare = launchers.zlaunch("sample", job.output, "a hen", "--out", tmp_path / "bare.png")
    assert "--image" in bare.stderr  # It is a note, or a refusal where the pipeline needs a picture.


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        sweep("qwen_2511", "model.quantize=fp8"),
        sweep("qwen_edit", UNCACHED),
        ("kontext", "model.quantize=fp8"),
        sweep("flux2", UNCACHED),
        sweep("qwen_image21", UNCACHED),
    ],
)
def test_gpus_train_and_sample_in_bf16(tmp_path, base_of, name, setting):
    rows = editing.save_pairs(tmp_path / "data", editing.shapes_for(name)[:2])
    samples = {"prompts": [{"prompt": "a hen", "image": str(tmp_path / "data/0-1.png")}], "inference_steps": 2}
    train = {"batch_size": 2, "precision": "bf16", "gradient_checkpointing": True}
    spec = editing.write_spec(tmp_path, name, base_of(name), "auto", train=train, lora={}, eval=samples)
    job = jobs.forked(spec, "launch.device=cuda", setting)

    pipeline = pipelines.load(base_of(name))
    expected = oracle.Loop(pipeline, editing.stock_loss(name), rows).mean_loss(1, [0, 1]).item()
    assert job.column("loss")[0] == pytest.approx(expected, rel=0.03)
    assert Image.open(job.output / "samples/step-2/0.png").size == rows[0][0].size


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("kontext", [SQUARE] * 3, "it has 2 controls, and FLUX.1 Kontext takes 0 to 1"),
        ("qwen_edit", [SQUARE], "it has no control, and Qwen-Image-Edit takes 1"),
    ],
)
def test_a_number_of_references_that_the_pipeline_cannot_take_is_refused(tmp_path, base_of, name, shapes, message):
    editing.save_pairs(tmp_path / "data", [[SQUARE, SQUARE], shapes])
    with pytest.raises(UsageError, match=message):
        jobs.prepared(editing.write_spec(tmp_path, name, base_of(name)))


@pytest.mark.skipif(is_torchvision_available(), reason="torchvision is installed")
def test_the_published_processor_names_the_command_that_installs_torchvision(tmp_path, base_of):
    base = shutil.copytree(base_of("qwen_edit"), tmp_path / "base")
    index = json.loads((base / "model_index.json").read_text()) | {"processor": ["transformers", "Qwen2VLProcessor"]}
    (base / "model_index.json").write_text(json.dumps(index))
    (base / "processor/video_preprocessor_config.json").write_text('{"video_processor_type": "Qwen2VLVideoProcessor"}')
    with pytest.raises(UsageError, match=r"its processor needs torchvision\. Run `pip install torchvision torch==2\."):
        family_with_controls(base)


def denoiser_file(base, file, **extras):
    save_file(load_file(base / "transformer/diffusion_pytorch_model.safetensors") | extras, file)
    return file


def test_a_single_file_of_2511_needs_its_own_pipeline(tmp_path, base_of):
    file = denoiser_file(base_of("qwen_2511"), tmp_path / "mine.safetensors", **{MARK: torch.empty(0)})
    editing.save_pairs(tmp_path / "data", [[SQUARE, SQUARE]])
    spec = editing.write_spec(tmp_path, "qwen_2511", file, lora={}, model_keys={"config": str(base_of("qwen_2511"))})
    jobs.prepared(spec)
    with pytest.raises(UsageError, match="is marked as Qwen-Image-Edit-2511"):
        jobs.prepared(spec, f"model.config={base_of('qwen_2509')}")


def test_a_kontext_file_never_trains_a_controlnet_in_silence(tmp_path, base_of, pipeline_of):
    editing.save_pairs(tmp_path / "data", [[SQUARE, SQUARE]])
    named = denoiser_file(base_of("kontext"), tmp_path / "flux1-Kontext-dev.safetensors")
    renamed = shutil.copy(named, tmp_path / "mine.safetensors")
    spec = editing.write_spec(tmp_path, "kontext", named, model_keys={"config": str(pipeline_of("flux"))})

    with pytest.raises(UsageError, match=r"is named as Kontext.*model\.config"):
        jobs.prepared(spec)
    assert "tells FLUX.1 from Kontext" in " ".join(jobs.prepared(spec, f"model.path={renamed}")[2].split())
    assert "FLUX.1 Kontext" in jobs.prepared(spec, f"model.config={base_of('kontext')}", f"output={tmp_path}/edit")[2]
