"""HunyuanVideo and LTX-Video, against a plain loop around their stock pipelines."""

import io
import math
import shutil

import av
import diffusers
import numpy as np
import peft
import pytest
import torch
from diffusers.pipelines.ltx.pipeline_ltx import calculate_shift
from PIL import Image
from tokenizers import Tokenizer

from tests.diffusion.test_parity import AUGMENTED, BATCHES, assert_equals_plain_loop
from tests.support import clips, exports, jobs, launchers, pipelines, video_families
from tests.support import diffusion_oracle as oracle
from tests.support.sweeps import each, sweep
from tests.support.tasks import checked_task
from zlaunch.errors import UsageError
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.models.side_files import amend_config
from zlaunch.run.video import Video
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.families import family_of

KINDS = list(video_families.KINDS)
FPS = 10  # not the models' own, since LTX-Video is told it
STEPS = {"steps": 3, "batch_size": 5}
UNCACHED = ["data.cache=false", "train.gradient_checkpointing=true"]


def shapes_of(kind):
    """The resolution, and two lengths. HunyuanVideo's VAE cuts the longer into three tiles."""
    return (32, [5, 25]) if kind == "hunyuan_video" else (64, [9, 17])


def save_clips(folder, kind, count=7):
    side, (short, long) = shapes_of(kind)
    square, wide = (side, side), (2 * side, side // 2)
    shapes = [(square, short), (square, long), (wide, 1), (wide, short), (square, short), (square, 1), (wide, short)]
    folder.mkdir()
    rows = []
    for row, (size, length) in enumerate(shapes[:count]):
        frames = clips.random_frames(length, size, row)
        if length == 1:
            Image.fromarray(frames[0]).save(folder / f"{row}.png")
        else:
            clips.write_clip(folder / f"{row}.mp4", frames, FPS)
        rows.append((oracle.Clip.of(frames), f"a {'{red} ' * (row % 3)}fox {row}"))
        (folder / f"{row}.txt").write_text(rows[-1][1])
    return rows


def write_spec(folder, base, kind, ranks, data=None, train=None, **sections):
    side, lengths = shapes_of(kind)
    data = {"resolution": side, "frames": lengths, "fps": FPS} | (data or {})
    train = ({"guidance": 2.5} if kind == "hunyuan_video" else {"timestep_sampling": "uniform"}) | (train or {})
    return pipelines.write_spec(folder, base, folder / "data", ranks, data, train, **sections)


def played(content):
    with av.open(io.BytesIO(content)) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]).astype(float)


def ltx_noise_level(pipeline, clip, index):
    """By the stock scheduler, which would also stretch the schedule to end at its `shift_terminal`."""
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    tokens = oracle.posterior(pipeline, clip).mean[0, 0].numel()
    return oracle.shifted(scheduler, tokens, index, lambda count: calculate_shift(count, 1024, 4096, 0.95, 2.05))


def loss_of(kind):
    if kind == "hunyuan_video":
        return oracle.VideoLoss(samples_latents=True, guidance_scale=2.5)
    no_picture = {"image": None} if kind == "ltx_condition" else {}
    return oracle.VideoLoss(samples_latents=True, noise_level=ltx_noise_level, frame_rate=FPS, **no_picture)


@pytest.mark.parametrize(
    ("kind", "ranks", "settings"),
    [
        ("hunyuan_video", 1, []),
        ("ltx_condition", 1, []),
        sweep("ltx", 1, UNCACHED),
        sweep("hunyuan_video", 3, UNCACHED),
        sweep("ltx", 3, []),
        sweep("ltx_condition", 3, UNCACHED),
    ],
    ids=str,
)
def test_mixed_lengths_in_one_step_equal_the_plain_loop(tmp_path, pipeline_of, kind, ranks, settings):
    rows = save_clips(tmp_path / "data", kind)
    job = jobs.forked(write_spec(tmp_path, pipeline_of(kind), kind, ranks, AUGMENTED, STEPS), *settings)

    loop = oracle.Loop(pipelines.load(pipeline_of(kind)), loss_of(kind), rows, **AUGMENTED)
    assert_equals_plain_loop(job, loop.train(BATCHES, {"transformer": 0.1}))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["hunyuan_video", "ltx_condition"])
def test_a_lora_with_an_ema_resumes_on_other_ranks_and_equals_pefts(tmp_path, pipeline_of, kind):
    rows = save_clips(tmp_path / "data", kind)
    sections = {"lora": {"rank": 3, "alpha": 5}, "export": {"merge": True}}
    spec = write_spec(tmp_path, pipeline_of(kind), kind, 1, {}, STEPS | {"ema": 0.6, "learning_rate": 1.0}, **sections)
    jobs.forked(spec, "train.steps=2")
    job = jobs.forked(spec, "launch.processes=2")

    pipeline = pipelines.load(pipeline_of(kind))
    targets = r".*\.(to_(q|k|v|out\.0|add_out)|add_._proj)"
    targets += r"|.*\.ff(_context)?\.net\.(0\.proj|2)" if kind == "hunyuan_video" else ""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(pipeline.transformer, peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets))
    loop = oracle.Loop(pipeline, loss_of(kind), rows).train(BATCHES, {"transformer": 1.0}, ema=0.6)
    adapted.merge_and_unload()
    assert_equals_plain_loop(job, loop, "merged")
    assert job.summary["resumed_from"]


@pytest.mark.parametrize("kind", each(KINDS, always=["ltx"]))
def test_a_sample_is_the_stock_pipelines_in_training_and_afterwards(tmp_path, pipeline_of, kind):
    """It has the size of most clips, which here is not that of most files."""
    save_clips(tmp_path / "data", kind)
    (tmp_path / "data/0.mp4").unlink()
    (tmp_path / "data/4.mp4").unlink()
    for name in ("7", "8", "9"):
        for suffix in (".png", ".txt"):
            shutil.copy(tmp_path / f"data/5{suffix}", tmp_path / f"data/{name}{suffix}")
    side, (frames, _) = shapes_of(kind)
    samples = {"prompts": ["a hen"], "frames": frames, "inference_steps": 3}
    job = jobs.forked(write_spec(tmp_path, pipeline_of(kind), kind, 1, train={"steps": 1}, lora={}, eval=samples))
    done = launchers.zlaunch("sample", job.output, "a hen", "--out", tmp_path / "later.mp4")
    assert done.returncode == 0, done.stderr

    options = {"num_frames": frames, "num_inference_steps": 3, "width": 2 * side, "height": side // 2}
    options |= {} if kind == "hunyuan_video" else {"frame_rate": FPS}
    options |= {"decode_timestep": 0.05, "decode_noise_scale": 0.025} if kind == "ltx_condition" else {}

    def drawn(**changes):
        generator = torch.Generator().manual_seed(0)
        output = pipelines.loaded_as_told(job)(prompt="a hen", generator=generator, **options | changes)
        return played(Video.of(output.frames[0], FPS).content)

    expected = drawn()
    other = drawn(guidance_scale=2) if kind == "hunyuan_video" else drawn(frame_rate=25)
    for file in (job.output / "samples/step-1/0.mp4", tmp_path / "later.mp4"):
        assert np.abs(played(file.read_bytes()) - expected).mean() < np.abs(other - expected).mean() / 4


@pytest.mark.parametrize("kind", each(KINDS, always=["ltx_condition"]))
def test_the_plan_traces_the_models(tmp_path, pipeline_of, kind):
    save_clips(tmp_path / "data", kind, 2)
    task, *_ = checked_task(write_spec(tmp_path, pipeline_of(kind), kind, 1, eval={"prompts": ["a hen"]}))
    assert not task.activations.guessed
    assert task.activations.sampling


@pytest.mark.gpu
@pytest.mark.parametrize("kind", each(KINDS, always=["hunyuan_video"]))
def test_a_lora_on_an_fp8_base_trains_and_draws_on_gpus(tmp_path, pipeline_of, kind):
    save_clips(tmp_path / "data", kind, 3)
    sections = {"lora": {}, "launch": {"device": "cuda"}, "model_keys": {"quantize": "fp8"}}
    samples = {"prompts": ["a hen"], "inference_steps": 2, "frames": shapes_of(kind)[1][0]}
    job = jobs.forked(write_spec(tmp_path, pipeline_of(kind), kind, "auto", eval=samples, **sections))

    assert all(0 < norm < math.inf for norm in job.column("grad_norm"))
    assert (job.output / "samples/step-2/0.mp4").stat().st_size


def test_ltx_095_is_run_by_the_later_pipeline_though_its_index_names_the_first(tmp_path, pipeline_of):
    """That is how diffusers' conversion script saves it."""
    base = shutil.copytree(pipeline_of("ltx_condition"), tmp_path / "base")
    index = base / "model_index.json"
    index.write_text(index.read_text().replace("LTXConditionPipeline", "LTXPipeline"))
    assert type(pipelines.load(base)) is diffusers.LTXPipeline

    assert family_of(PipelineFolder(base), Spec(task="diffusion", output=".")).length == 256
    results = exports.save(exports.models_of(base, tmp_path / "run", ["transformer"], lora={}, export={"merge": True}))
    for kind in ("LoRA", "merged pipeline"):
        exec(results[kind].python, scope := {})
        assert type(scope["pipeline"]) is diffusers.LTXConditionPipeline


def test_hunyuan_encodes_large_frames_in_tiles(pipeline_of):
    family = family_of(PipelineFolder(pipeline_of("hunyuan_video")), Spec(task="diffusion", output="."))
    vae, pixels = pipelines.load(pipeline_of("hunyuan_video")).vae, torch.rand(1, 3, 5, 16, 320)
    with torch.no_grad():
        whole = vae.encode(pixels).latent_dist.mean
        tiled = vae.tiled_encode(pixels)[:, :4]
        assert torch.equal(family.posterior(vae, pixels)[0], tiled)
    assert not torch.equal(whole, tiled)


def test_ltx_draws_timesteps_as_its_makers_do_unless_a_shift_is_given(pipeline_of):
    """The median of their logit-normal lies at 0.95 for 1,024 tokens, and at 2.05 for 4,096."""

    def logit(frames, **train):
        spec = Spec.model_validate({"task": "diffusion", "output": ".", "train": train})
        latents = torch.zeros(1, 4, frames, 32, 32)
        objective = family_of(PipelineFolder(pipeline_of("ltx_condition")), spec).objective
        one_deviation = torch.special.ndtr(torch.tensor([-1.0]))
        return (objective.add_noise(latents, latents, one_deviation).timesteps / 1000).logit().item() - 1

    assert [logit(1), logit(4), logit(4, timestep_shift=math.e)] == pytest.approx([0.95, 2.05, 1], abs=0.01)


@pytest.mark.parametrize("name", ["HunyuanVideoImageToVideoPipeline", "HunyuanVideo15Pipeline", "LTX2Pipeline"])
def test_other_variants_are_refused_by_name(tmp_path, name):
    (tmp_path / "model_index.json").write_text(f'{{"_class_name": "{name}"}}')
    with pytest.raises(UsageError, match=f"it is a {name}"):
        family_of(PipelineFolder(tmp_path), Spec(task="diffusion", output="."))


def test_hunyuans_published_tokenizer_keeps_its_spaces(tmp_path, pipeline_of):
    """The index names LlamaTokenizerFast, which transformers 5 builds with Llama 2's rules."""
    base = shutil.copytree(pipeline_of("hunyuan_video"), tmp_path / "base")
    for file in (base / "model_index.json", base / "tokenizer/tokenizer_config.json"):
        file.write_text(file.read_text().replace("TokenizersBackend", "LlamaTokenizerFast"))
    expected = Tokenizer.from_file(str(base / "tokenizer/tokenizer.json")).encode("a red fox").ids
    assert pipelines.load(base).tokenizer("a red fox").input_ids != expected

    assert PipelineFolder(base).load("tokenizer")("a red fox").input_ids == expected
    results = exports.save(exports.models_of(base, tmp_path / "run", ["transformer"], lora={}, export={"merge": True}))
    for kind in ("LoRA", "merged pipeline"):
        exec(results[kind].python, scope := {})
        assert scope["pipeline"].tokenizer("a red fox").input_ids == expected


def test_hunyuans_image_to_video_denoiser_is_refused_in_the_text_pipeline(tmp_path, pipeline_of):
    base = shutil.copytree(pipeline_of("hunyuan_video"), tmp_path / "base")
    amend_config(base / "transformer", image_condition_type="token_replace")
    with pytest.raises(UsageError, match="image-to-video"):
        family_of(PipelineFolder(base), Spec(task="diffusion", output="."))
