"""Samples that have pictures or frames, in a run and from `zlaunch sample`. Each family's tests have its own inputs."""

import io

import av
import diffusers
import numpy as np
import pytest
import torch
from huggingface_hub.repocard import metadata_load
from PIL import Image

from tests.support import diffusion_oracle as oracle
from tests.support import jobs, launchers, pipelines, wan
from tests.support.clips import random_frames, write_clip
from tests.support.tasks import checked_task
from zlaunch.errors import UsageError
from zlaunch.generate.command import Request, run_sample
from zlaunch.generate.images import Sampler
from zlaunch.generate.result import loadable_result
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.run import video
from zlaunch.run.folder import RunFolder
from zlaunch.run.metrics import samples_at
from zlaunch.training.loop import train_rank


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two pipelines, three clips and two pictures."""
    folder = tmp_path_factory.mktemp("made")
    for kind in ("wan21", "wan22_i2v"):
        wan.save(folder / kind, kind)
    for number in range(3):
        write_clip(folder / f"clips/{number}.mp4", random_frames(9, (32, 32), number)).with_suffix(".txt").write_text(
            "a"
        )
    pipelines.image((64, 16), 1).save(folder / "wide.png")
    pipelines.image((32, 32), 2).save(folder / "square.png")
    (folder / "torn.png").write_bytes((folder / "square.png").read_bytes()[:200])
    return folder


@pytest.fixture
def spec_for(made, tmp_path, monkeypatch):
    monkeypatch.chdir(made)
    monkeypatch.setattr(video, "QUALITY", 0)

    def write(base, ranks=1, **settings):
        data = {"resolution": 32, "frames": [5, 9], "max_length": 8, "fps": 12}
        train = {"steps": 2, "batch_size": 3, "learning_rate": 0.1, "optimizer": "adamw"}
        settings |= {"inference_steps": 3}
        return pipelines.write_spec(tmp_path, made / base, made / "clips", ranks, data, train, eval=settings, lora={})

    return write


def without_loss(run):
    """H.264 would turn a value that is rounded the other way into differences all over a frame."""
    video.QUALITY = 0
    train_rank(run)


def frames_in(content):
    with av.open(io.BytesIO(content)) as container:
        rate = container.streams.video[0].average_rate
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()]), rate


def stock_frames(pipeline, prompt, seed, size, frames, picture):
    """From the stock encoder's embeddings, since this pipeline reads no text without ftfy."""
    texts = diffusers.WanPipeline(pipeline.tokenizer, pipeline.text_encoder, pipeline.vae, pipeline.scheduler)
    embeds, negative = texts.encode_prompt(prompt, "", max_sequence_length=512)
    settings = {"width": size[0], "height": size[1], "num_frames": frames, "num_inference_steps": 3}
    settings |= {"prompt_embeds": embeds, "negative_prompt_embeds": negative, "generator": torch.manual_seed(seed)}
    return pipeline(Image.open(picture), **settings, output_type="pil").frames[0]


def assert_is_video_of(file, expected, other, times=20):
    """The file is so many times nearer to the `expected` frames than to the `other` ones."""
    (got, rate), (near, _), (far, _) = map(
        frames_in, (file.read_bytes(), *(video.Video.of(x, 12).content for x in (expected, other)))
    )
    assert (got.shape, rate) == (near.shape, 12)
    assert np.abs(got - near.astype(int)).mean() * times < np.abs(got - far.astype(int)).mean()


def sampled(path, out=None, prompt="a hen", prompts=None, images=None, **settings):
    said = io.StringIO()
    request = Request(prompt, prompts, None, images, out, 0, None, None, 1, **settings)
    run_sample(path, request, ExportOptions(), said, io.StringIO())
    return said.getvalue().split()


def test_ranks_draw_unlike_samples_at_once_and_sample_draws_them_again(made, spec_for, tmp_path, monkeypatch):
    prompts = [
        {"prompt": "a hen", "image": "wide.png"},
        {"prompt": "a fox", "image": ["square.png"], "frames": 5},
        {"prompt": "a still", "image": "square.png", "frames": 1},
    ]
    job = jobs.forked(spec_for("wan22_i2v", 2, prompts=prompts), work=without_loss)
    base, trained = pipelines.load(made / "wan22_i2v"), pipelines.loaded_as_told(job)

    def both(prompt, seed, *settings):
        return [stock_frames(pipeline, prompt, seed, *settings) for pipeline in (trained, base)]

    wide = (64, 16), 9, made / "wide.png"
    square = (32, 32), 5, made / "square.png"
    assert_is_video_of(job.output / "samples/step-2/0.mp4", *both("a hen", 0, *wide))
    assert_is_video_of(job.output / "samples/step-2/1.mp4", *both("a fox", 1, *square))
    (still,) = stock_frames(trained, "a still", 2, (32, 32), 1, made / "square.png")
    assert oracle.difference(Image.open(job.output / "samples/step-2/2.png"), still) <= 1
    assert metadata_load(job.output / "model/README.md")["pipeline_tag"] == "image-to-video"
    (shown,) = next(samples_at(RunFolder(job.output), 2)).inputs
    assert oracle.difference(Image.open(shown), Image.open(made / "wide.png")) == 0

    monkeypatch.chdir(tmp_path)
    (table := made / "prompts.csv").write_text("\ufeffPrompt,Image,Frames\r\na hen,,\r\na fox,square.png,5\r\n")
    files = sampled(job.output, prompt=None, prompts=table, images=[made / "wide.png"])
    assert files == ["sample-1.mp4", "sample-2.mp4"]
    assert_is_video_of(tmp_path / files[0], *both("a hen", 0, *wide))
    assert_is_video_of(tmp_path / files[1], *both("a fox", 0, *square))


@pytest.mark.parametrize(
    ("base", "settings", "refusal"),
    [
        ("wan22_i2v", {}, 'draws from a picture. Give "a hen" an'),
        ("wan22_i2v", {"image": ["wide.png", "square.png"]}, 'takes 1 picture, and "a hen" has 2'),
        ("wan22_i2v", {"image": ["absent.png"]}, "absent.png can't be used as a picture: there is no such file"),
        ("wan22_i2v", {"image": ["torn.png"]}, "torn.png can't be used as a picture: it is damaged"),
        ("wan22_i2v", {"image": ["wide.png"], "mask": "wide.png"}, "no inpainting model"),
        ("wan21", {"image": ["wide.png"]}, "from text alone"),
        ("wan21", {"frames": 8}, "Change 8 to 9"),
        ("sd", {"frames": 5}, "draws no video"),
    ],
)
def test_what_a_pipeline_would_ignore_or_fail_on_is_refused(
    made, spec_for, pipeline_of, images, tmp_path, base, settings, refusal
):
    prompts = [{"prompt": "a hen"} | settings]
    folder = pipeline_of(base) if base == "sd" else made / base
    spec = (
        pipelines.write_spec(tmp_path, folder, images, eval={"prompts": prompts})
        if base == "sd"
        else spec_for(base, prompts=prompts)
    )
    with pytest.raises(UsageError, match=refusal) as refused:
        jobs.prepared(spec)
    assert refused.value.key == "eval.prompts"
    with pytest.raises(UsageError, match=refusal):
        sampled(folder, images=settings.get("image"), mask=settings.get("mask"), frames=settings.get("frames"))


def test_the_name_of_the_file_must_suit_what_is_drawn(made, tmp_path):
    with pytest.raises(UsageError, match=r"must end in \.mp4"):
        sampled(made / "wan21", tmp_path / "a.png")
    with pytest.raises(UsageError, match=r"must end in one of \.png"):
        sampled(made / "wan21", tmp_path / "a.mp4", frames=1)


def test_sample_keeps_wans_vae_in_fp32_on_a_gpu(made, monkeypatch):
    sampler = Sampler(loadable_result(made / "wan21"), ExportOptions(), Progress())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: True)
    monkeypatch.setattr("zlaunch.generate.images._offload", lambda _: None)
    pipeline = sampler.load()
    assert pipeline.transformer.proj_out.weight.dtype == torch.bfloat16
    stock = pipelines.load(made / "wan21").vae.state_dict()
    torch.testing.assert_close(pipeline.vae.state_dict(), stock, rtol=0, atol=0)


def test_the_plan_counts_a_samples_frames(spec_for):
    short, long = (checked_task(spec_for("wan21", prompts=["a"], frames=count))[0].activations for count in (5, 33))
    assert not (short.guessed or long.guessed)
    assert long.sampling - short.sampling >= 28 * 32 * 32 * 3 * 4  # the further frames, in fp32
    assert long.kept == short.kept


def test_a_video_is_decoded_in_tiles_and_encoded_whole(made, spec_for):
    task, _ = checked_task(spec_for("wan21"))
    component = task.components["vae"]
    for tensor, origin in component.origins.items():
        tensor.data = component.read(origin)
    vae, stock = component.module, pipelines.load(made / "wan21").vae
    latents = torch.randn(1, 4, 2, 4, 80)  # wider than a tile
    with torch.no_grad():
        whole = stock.decode(latents).sample
        posterior = stock.encode(whole).latent_dist.mean
        stock.enable_tiling()
        assert torch.equal(vae.decode(latents).sample, stock.decode(latents).sample)
        assert not torch.equal(vae.decode(latents).sample, whole)
        assert torch.equal(vae.encode(whole).latent_dist.mean, posterior)


@pytest.mark.sweep
def test_ranks_with_no_picture_one_and_two_draw_as_one_rank_does(made, tmp_path, pipeline_of, images):
    pictures = [str(made / "wide.png"), str(made / "square.png")]
    settings = {"prompts": [{"prompt": "a hen", "image": pictures[:count]} for count in (0, 1, 2, 0)]}
    settings |= {"inference_steps": 2}
    spec = pipelines.write_spec(tmp_path, pipeline_of("flux2"), images, 3, train={"steps": 1}, eval=settings)
    three, one = (jobs.forked(spec, f"launch.processes={ranks}", f"output={tmp_path / str(ranks)}") for ranks in (3, 1))
    for number, size in enumerate([(16, 16), (32, 8), (32, 8), (16, 16)]):
        drawn, expected = (Image.open(job.output / f"samples/step-1/{number}.png") for job in (three, one))
        assert drawn.size == size
        assert oracle.difference(drawn, expected) <= 1


@pytest.mark.gpu
def test_gpus_draw_a_video_in_bf16_in_a_run_and_outside_it(made, spec_for, tmp_path):
    spec = spec_for("wan22_i2v", "auto", prompts=[{"prompt": "a hen", "image": "wide.png"}])
    job = jobs.forked(spec, "launch.device=cuda", "train.precision=bf16", work=without_loss)
    done = launchers.zlaunch("sample", job.output, "a hen", "--image", made / "wide.png", "--out", tmp_path / "a.mp4")

    assert (done.returncode, done.stderr) == (0, "")
    trained = pipelines.loaded_as_told(job)
    expected = [stock_frames(trained, "a hen", seed, (64, 16), 9, made / "wide.png") for seed in (0, 1)]
    assert_is_video_of(job.output / "samples/step-2/0.mp4", *expected, times=3)
    assert_is_video_of(tmp_path / "a.mp4", *expected, times=1.3)
