"""Clips and images that are split over ranks, against a plain loop. Few of their tokens and heads divide evenly."""

import numpy as np
import peft
import pytest
import torch

from tests.diffusion import test_editing, test_two_denoisers, test_video_families
from tests.diffusion.test_parity import AUGMENTED, BATCHES, SIZES, assert_equals_plain_loop
from tests.diffusion.test_wan import STEPS, frames_of
from tests.support import diffusion_oracle as oracle
from tests.support import editing, jobs, pipelines, wan
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError
from zlaunch.run.video import Video
from zlaunch.tasks.diffusion.sequence_parallel import TokenSplit
from zlaunch.tasks.sequence_parallel import SequenceGroup
from zlaunch.training.loop import train_rank

CHECKPOINTED = "train.gradient_checkpointing=true"
OFFLOADED = "zero.offload_activations=true"
TILED = "train.tiled_mlp=true"
ON_GPUS = ["launch.device=cuda", "train.precision=fp32", "zero.deepspeed=null"]


@pytest.fixture(autouse=True)
def without_ftfy(monkeypatch):
    wan.mend_prompt_cleaning(monkeypatch)


def split(spec, size, *settings):
    """Runs the job. An unsplit one would equal the plain loop too, so every rank must have exchanged tokens."""
    job = jobs.forked(spec, f"zero.sequence_parallel={size}", *settings, work=counting_exchanges)
    assert len(list(job.output.glob("exchanged-*"))) >= size
    return job


def counting_exchanges(run):
    to_heads = SequenceGroup.to_heads

    def noting(group, *arguments):
        (run.path / f"exchanged-{group.rank}").touch()
        return to_heads(group, *arguments)

    SequenceGroup.to_heads = noting
    train_rank(run)


@pytest.mark.parametrize(
    ("kind", "ranks", "size", "settings"),
    [
        ("wan22_5b", 3, 3, [CHECKPOINTED]),
        sweep("wan21", 4, 2, ["train.micro_batch_size=1", "train.components=transformer,text_encoder"]),
        sweep("wan21_i2v", 2, 2, [CHECKPOINTED, "data.cache=false", "zero.offload=all"]),
        sweep("wan21", 3, 3, ["zero.stage=2", "zero.deepspeed=null", "zero.resident=true"]),
        sweep("wan21", 2, 2, [CHECKPOINTED, "train.compile=true"]),
        pytest.param("wan22_5b", 2, 2, [CHECKPOINTED, OFFLOADED, TILED, *ON_GPUS], marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_wan_equals_the_plain_loop(tmp_path, pipeline_of, kind, ranks, size, settings):
    base, rows = pipeline_of(kind), wan.save_clips(tmp_path / "data", kind)
    validation = wan.save_clips(tmp_path / "held", kind, count=2, seed=20)
    share = {"first_frame": 0.5} if kind == "wan22_5b" else {}
    keys = AUGMENTED | {"eval": str(tmp_path / "held")}
    job = split(wan.write_spec(tmp_path, base, tmp_path / "data", ranks, keys, STEPS | share), size, *settings)

    parts = dict(setting.split("=", 1) for setting in settings).get("train.components", "transformer").split(",")
    loop = oracle.Loop(pipelines.load(base), wan.loss(**share), rows, **AUGMENTED)
    assert_equals_plain_loop(job, loop.train(BATCHES, dict.fromkeys(parts, 0.1)))
    expected = oracle.Loop(loop.pipeline, loop.loss, validation).mean_loss(0, [0, 1]).item()
    assert job.metrics[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("kind", "size"), [sweep("wan22", 3), sweep("wan22_i2v", 2)])
def test_two_denoisers_equal_the_plain_loop_and_resume_split(tmp_path, pipeline_of, kind, size):
    spec, rows, validation = test_two_denoisers.write_job(tmp_path, pipeline_of(kind), kind)
    jobs.forked(spec, "train.steps=1", "launch.processes=1")
    job = split(spec, size, f"launch.processes={size}", CHECKPOINTED)

    loop, _ = test_two_denoisers.plain_loop(pipeline_of(kind), rows, test_two_denoisers.BOTH)
    assert_equals_plain_loop(job, loop)
    for name in test_two_denoisers.BOTH:
        expected = test_two_denoisers.mean_loss(loop.pipeline, validation, 0, [0, 1], name).item()
        assert job.metrics[-1][f"eval_{name}_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("size", [sweep(2), sweep(3)])
def test_a_lora_equals_pefts_and_each_rank_draws_its_own_sample(tmp_path, pipeline_of, size):
    base, rows = pipeline_of("wan21"), wan.save_clips(tmp_path / "data", "wan21")
    targets, prompts = ["to_q", "to_k", "to_v", "proj_out"], ["a hen", "a red fox"]
    sections = {"lora": {"rank": 3, "alpha": 5, "targets": targets}, "export": {"merge": True}}
    sections["eval"] = {"prompts": prompts, "frames": 5, "inference_steps": 2, "every": 2}
    spec = wan.write_spec(tmp_path, base, tmp_path / "data", size, {}, STEPS | {"learning_rate": 1.0}, **sections)
    job = split(spec, size, CHECKPOINTED)

    pipeline = pipelines.load(base)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(pipeline.transformer, peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets))
    loop = oracle.Loop(pipeline, wan.loss(), rows).train(BATCHES, {"transformer": 1.0})
    adapted.merge_and_unload()
    assert_equals_plain_loop(job, loop, "merged")
    stock = []
    for seed, prompt in enumerate(prompts):
        options = {"num_frames": 5, "num_inference_steps": 2, "generator": torch.Generator().manual_seed(seed)}
        frames = pipeline(prompt, "", wan.SIDE, wan.SIDE, output_type="pil", **options).frames[0]
        Video.of(frames, wan.FPS).save(tmp_path / "stock.mp4")
        stock.append(frames_of(tmp_path / "stock.mp4"))
    for number, expected in enumerate(stock):
        sample = frames_of(job.output / f"samples/step-3/{number}.mp4")
        assert np.abs(sample - expected).mean() < 0.3 * np.abs(stock[0] - stock[1]).mean()


@pytest.mark.parametrize(
    ("kind", "size", "settings"),
    [
        ("hunyuan_video", 3, [CHECKPOINTED]),
        sweep("hunyuan_video", 2, []),
        sweep("ltx", 3, [CHECKPOINTED]),
        sweep("ltx_condition", 2, []),
        pytest.param("hunyuan_video", 2, [CHECKPOINTED, OFFLOADED, *ON_GPUS], marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_masked_caption_equals_the_plain_loop(tmp_path, pipeline_of, kind, size, settings):
    base, rows = pipeline_of(kind), test_video_families.save_clips(tmp_path / "data", kind)
    job = split(test_video_families.write_spec(tmp_path, base, kind, size, AUGMENTED, STEPS), size, *settings)

    loop = oracle.Loop(pipelines.load(base), test_video_families.loss_of(kind), rows, **AUGMENTED)
    assert_equals_plain_loop(job, loop.train(BATCHES, {"transformer": 0.1}))


@pytest.mark.sweep
def test_a_clip_with_fewer_tokens_than_ranks_runs_whole_beside_longer_ones(tmp_path, monkeypatch, pipeline_of):
    """A latent frame is one token here."""
    monkeypatch.setattr(wan, "ROWS", [((16, 16), frames, frames) for frames in (9, 1, 5)])
    base, rows = pipeline_of("wan22_5b"), wan.save_clips(tmp_path / "data", "wan22_5b")
    spec = wan.write_spec(tmp_path, base, tmp_path / "data", 3, {"resolution": 16}, {"batch_size": 3})
    job = split(spec, 3, CHECKPOINTED)

    loop = oracle.Loop(pipelines.load(base), wan.loss(), rows)
    assert_equals_plain_loop(job, loop.train([[0, 1, 2]] * 2, {"transformer": 0.1}))


@pytest.mark.parametrize("family", [sweep(name) for name in ("flux", "flux2", "qwen_image", "bria", "longcat", "ovis")])
def test_an_image_family_equals_the_plain_loop(tmp_path, pipeline_of, family):
    base = pipeline_of(family)
    rows = pipelines.save_images(tmp_path / "data", pipelines.sizes_for(base, SIZES))
    job = split(pipelines.write_spec(tmp_path, base, tmp_path / "data", 3, AUGMENTED, STEPS), 3, CHECKPOINTED)

    loss = oracle.flux_loss if family == "flux" else oracle.stock_loss(family)
    loop = oracle.Loop(pipelines.load(base), loss, rows, **AUGMENTED)
    assert_equals_plain_loop(job, loop.train(BATCHES, {"transformer": 0.1}))


@pytest.mark.parametrize(("name", "size"), [sweep("qwen_2511", 3), sweep("kontext", 2), sweep("flux2_dev", 2)])
def test_an_edits_references_are_split_with_its_image(tmp_path, name, size):
    base = editing.save(tmp_path / "base", name)
    rows = editing.save_pairs(tmp_path / "data", editing.shapes_for(name))
    job = split(editing.write_spec(tmp_path, name, base, size, AUGMENTED, train={"batch_size": 5}), size, CHECKPOINTED)

    loop = oracle.Loop(pipelines.load(base), editing.stock_loss(name), rows, **AUGMENTED)
    assert_equals_plain_loop(job, loop.train(test_editing.BATCHES, {"transformer": 0.1}))


@pytest.mark.parametrize(
    ("family", "settings", "refusal"),
    [
        ("sd", [], "the unet of SD 1.5/2"),
        sweep("krea2", [], "the transformer of Krea 2"),
        ("flux", ["data.control={images}"], "a ControlNet"),
    ],
)
def test_what_cant_be_split_is_refused_by_name(tmp_path, pipeline_of, images, family, settings, refusal):
    pipelines.save_images(tmp_path / "data", [(16, 16)] * 5)
    spec = pipelines.write_spec(tmp_path, pipeline_of(family), tmp_path / "data", zero={"sequence_parallel": 2})
    with pytest.raises(UsageError, match=f"{refusal}.* can't be split"):
        jobs.prepared(spec, *(setting.format(images=images) for setting in settings))


def test_an_attention_that_exchanges_nothing_is_an_error(pipeline_of):
    denoiser = pipelines.load(pipeline_of("wan21")).transformer
    TokenSplit(denoiser).group = SequenceGroup(1, 2, lambda values, _sent, received: values.new_zeros(sum(received)))
    attention = denoiser.blocks[1].attn1
    attention.set_processor(type(attention.processor)())
    with pytest.raises(RuntimeError, match="only 1 of 2 attentions"):
        denoiser(torch.ones(1, 4, 2, 4, 4), torch.ones(1), torch.ones(1, 5, 13))
