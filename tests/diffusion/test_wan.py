"""The Wan families, against a plain loop around their stock pipelines."""

import math
import shutil

import diffusers
import numpy as np
import peft
import pytest
import torch
from diffusers.pipelines.wan import pipeline_wan

from tests.diffusion.test_parity import AUGMENTED, BATCHES, assert_equals_plain_loop
from tests.support import diffusion_oracle as oracle
from tests.support import jobs, pipelines, wan
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.models.side_files import amend_config
from zlaunch.run.video import Preview, Video
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import Prompt
from zlaunch.tasks.diffusion.families import family_of

STEPS = {"steps": 3, "batch_size": 5}
UNCACHED = ["data.cache=false", "train.gradient_checkpointing=true"]


@pytest.fixture(autouse=True)
def without_ftfy(monkeypatch):
    wan.mend_prompt_cleaning(monkeypatch)


@pytest.mark.parametrize(
    ("kind", "ranks", "settings"),
    [
        ("wan21", 3, []),
        ("wan21_i2v", 1, []),
        ("wan22_5b", 1, UNCACHED),
        sweep("wan21", 1, UNCACHED),
        sweep("wan21_i2v", 3, []),
        sweep("wan21_i2v", 3, UNCACHED),
        sweep("wan22_5b", 3, []),
    ],
    ids=str,
)
def test_mixed_lengths_in_one_step_equal_the_plain_loop(tmp_path, pipeline_of, kind, ranks, settings):
    base = pipeline_of(kind)
    rows = wan.save_clips(tmp_path / "data", kind)
    validation = wan.save_clips(tmp_path / "held", kind, count=2, seed=20)
    share = {"first_frame": 0.5} if kind == "wan22_5b" else {}
    keys = AUGMENTED | {"eval": str(tmp_path / "held")}
    job = jobs.forked(wan.write_spec(tmp_path, base, tmp_path / "data", ranks, keys, STEPS | share), *settings)

    loop = oracle.Loop(pipelines.load(base), wan.loss(**share), rows, **AUGMENTED)
    assert_equals_plain_loop(job, loop.train(BATCHES, {"transformer": 0.1}))
    expected = oracle.Loop(loop.pipeline, loop.loss, validation).mean_loss(0, [0, 1]).item()
    assert job.metrics[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert " clips/s" in job.out


@pytest.mark.sweep
def test_ti2v_is_given_every_first_frame_where_its_index_names_the_image_pipeline(tmp_path, pipeline_of):
    base = shutil.copytree(pipeline_of("wan22_5b"), tmp_path / "base")
    index = base / "model_index.json"
    index.write_text(index.read_text().replace("WanPipeline", "WanImageToVideoPipeline"))
    rows = wan.save_clips(tmp_path / "data", "wan22_5b")
    job = jobs.forked(wan.write_spec(tmp_path, base, tmp_path / "data", 1, train=STEPS))

    loop = oracle.Loop(pipelines.load(pipeline_of("wan22_5b")), wan.loss(first_frame=1), rows)
    assert_equals_plain_loop(job, loop.train(BATCHES, {"transformer": 0.1}))


@pytest.mark.sweep
def test_a_lora_equals_pefts_and_loads_as_told(tmp_path, pipeline_of):
    base, rows = pipeline_of("wan21_i2v"), wan.save_clips(tmp_path / "data", "wan21_i2v")
    sections = {"lora": {"rank": 3, "alpha": 5}, "export": {"merge": True}}
    job = jobs.forked(
        wan.write_spec(tmp_path, base, tmp_path / "data", 2, {}, STEPS | {"learning_rate": 1.0}, **sections)
    )

    pipeline = pipelines.load(base)
    targets = r"blocks\.\d\.(attn\d\.(to_(q|k|v|out\.0)|add_[kv]_proj)|ffn\.net\.(0\.proj|2))"
    torch.manual_seed(0)
    adapted = peft.get_peft_model(pipeline.transformer, peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets))
    loop = oracle.Loop(pipeline, wan.loss(), rows).train(BATCHES, {"transformer": 1.0})
    adapted.merge_and_unload()
    assert_equals_plain_loop(job, loop, "merged")
    told = oracle.Loop(pipelines.loaded_as_told(job), wan.loss(), rows)
    assert told.mean_loss(1, [0, 1]).item() == pytest.approx(loop.mean_loss(1, [0, 1]).item(), rel=1e-5)


@pytest.mark.sweep
def test_a_run_with_its_text_encoder_and_an_ema_resumes_on_other_ranks(tmp_path, pipeline_of):
    base, rows = pipeline_of("wan22_5b"), wan.save_clips(tmp_path / "data", "wan22_5b")
    train = STEPS | {"first_frame": 0.5, "ema": 0.6, "components": ["transformer", "text_encoder"]}
    spec = wan.write_spec(tmp_path, base, tmp_path / "data", 1, train=train)
    jobs.forked(spec, "train.steps=2")
    job = jobs.forked(spec, "launch.processes=3")

    loop = oracle.Loop(pipelines.load(base), wan.loss(first_frame=0.5), rows)
    assert_equals_plain_loop(job, loop.train(BATCHES, dict.fromkeys(train["components"], 0.1), ema=0.6))
    assert job.summary["resumed_from"]


@pytest.mark.sweep
def test_two_loras_with_an_ema_resume_on_other_ranks_and_merge_as_pefts(tmp_path, pipeline_of):
    """The EMA goes by the job's steps, also for the denoiser that is idle."""
    base, rows = pipeline_of("wan22_i2v"), wan.save_clips(tmp_path / "data", "wan22_i2v")
    sections = {"lora": {"rank": 3, "alpha": 5, "targets": ["to_v", "ffn.net.2"]}, "export": {"merge": True}}
    train = STEPS | {"ema": 0.6, "learning_rate": 1.0}
    spec = wan.write_spec(tmp_path, base, tmp_path / "data", 1, train=train, **sections)
    jobs.forked(spec, "train.steps=2")
    job = jobs.forked(spec, "launch.processes=2")

    pipeline, stock_loss, adapted = pipelines.load(base), wan.loss(), []
    for denoiser in (pipeline.transformer, pipeline.transformer_2):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["to_v", "ffn.net.2"])
        adapted.append(peft.get_peft_model(denoiser, config))
    share = (diffusers.FlowMatchEulerDiscreteScheduler(shift=3).timesteps >= 900).double().mean().item()

    def loss(pipeline, clip, caption, draws):
        is_high = (len(loop.losses) + 1) * (math.sqrt(5) - 1) / 2 % 1 < share
        draws.time = share * draws.time if is_high else share + (1 - share) * draws.time
        return stock_loss(pipeline, clip, caption, draws)

    loop = oracle.Loop(pipeline, loss, rows)
    loop.train(BATCHES, {"transformer": 1.0, "transformer_2": 1.0}, ema=0.6)
    for model in adapted:
        model.merge_and_unload()
    assert job.column("denoiser") == ["transformer_2", "transformer", "transformer_2"]
    assert_equals_plain_loop(job, loop, "merged")


def frames_of(path):
    return np.array(Preview.of(path, wan.SIDE).frames, float)


@pytest.mark.parametrize("kind", ["wan21_i2v", sweep("wan22_5b"), sweep("wan22_i2v")])
def test_a_sample_from_a_picture_is_the_stock_pipelines(tmp_path, pipeline_of, kind):
    wan.save_clips(tmp_path / "data", kind, count=1)
    picture = pipelines.image((wan.SIDE, wan.SIDE), 5)
    picture.save(tmp_path / "first.png")
    samples = {"prompts": [{"prompt": "a hen", "image": str(tmp_path / "first.png")}], "frames": 5}
    samples |= {"negative": "blur", "inference_steps": 3}
    spec = wan.write_spec(tmp_path, pipeline_of(kind), tmp_path / "data", 1, train={"steps": 1}, eval=samples)
    job = jobs.forked(spec)

    def drawn(picture):
        pipeline = wan.with_picture(pipelines.loaded_as_told(job))
        options = {"num_frames": 5, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(0)}
        frames = pipeline(picture, "a hen", "blur", wan.SIDE, wan.SIDE, output_type="pil", **options).frames[0]
        Video.of(frames, wan.FPS).save(tmp_path / "stock.mp4")
        return frames_of(tmp_path / "stock.mp4")

    sample = frames_of(job.output / "samples/step-1/0.mp4")
    own, other = (np.abs(sample - drawn(one)).mean() for one in (picture, pipelines.image(picture.size, 6)))
    assert own < 0.3 * other


def test_a_caption_is_cleaned_cut_and_padded_as_the_stock_pipeline_does(pipeline_of):
    pipeline = pipelines.load(pipeline_of("wan21"))
    captions = ["a &amp;amp; b&#99;\n\t fox ", "", "fox " * 200]
    family = family_of(PipelineFolder(pipeline_of("wan21")), Spec(task="diffusion", output="."))
    encoder = family.encoders["text_encoder"]
    outputs = encoder.encode(pipeline.text_encoder, captions, torch.device("cpu"))

    stock, _ = pipeline.encode_prompt(captions, do_classifier_free_guidance=False, max_sequence_length=512)
    for ours, theirs in zip(outputs, stock, strict=True):
        torch.testing.assert_close(ours["states"], theirs[theirs.any(dim=1)])


def test_the_cache_tells_a_caption_that_ftfy_has_mended(pipeline_of, monkeypatch):
    family = family_of(PipelineFolder(pipeline_of("wan21")), Spec(task="diffusion", output="."))
    key = family.encoders["text_encoder"].key
    without = key(Prompt("cafÃ©")), key(Prompt("fox"))
    monkeypatch.setattr(pipeline_wan, "basic_clean", lambda text: text.replace("cafÃ©", "mended"))

    assert key(Prompt("cafÃ©")) != without[0]
    assert key(Prompt("fox")) == without[1]


@pytest.mark.parametrize(
    ("kind", "setting", "refusal"),
    [
        ("wan21_i2v", "train.steps=1", r"02\.png, a still"),
        ("wan21_i2v", "train.components=image_encoder", "These can train: transformer, text_encoder"),
        ("wan21", "train.first_frame=0.5", "both with a first frame and without"),
        ("wan21", "data.max_length=513", "at most 512 tokens"),
        ("wan21", "data.resolution=40", "a multiple of 16"),
        ("wan21", "data.resolution=272", "positions for 256 pixels"),
        ("wan21", "data.frames=129", "positions for 125 frames"),
        ("wan21", "eval.frames=129", "positions for 125 frames"),
    ],
)
def test_what_wan_would_not_train_as_meant_is_refused(tmp_path, pipeline_of, kind, setting, refusal):
    wan.save_clips(tmp_path / "data", "wan21", count=3)
    spec = wan.write_spec(tmp_path, pipeline_of(kind), tmp_path / "data", eval={"prompts": ["a"] * (kind == "wan21")})
    with pytest.raises(UsageError, match=refusal):
        jobs.prepared(spec, setting)


@pytest.mark.parametrize("name", ["FLF2V", diffusers.WanVACEPipeline.__name__, diffusers.WanAnimatePipeline.__name__])
def test_wans_other_models_are_refused_by_name(tmp_path, pipeline_of, name):
    base = shutil.copytree(pipeline_of("wan21_i2v"), tmp_path / "base")
    if name == "FLF2V":
        amend_config(base / "transformer", pos_embed_seq_len=514)
    else:
        index = base / "model_index.json"
        index.write_text(index.read_text().replace("WanImageToVideoPipeline", name))
    with pytest.raises(UsageError, match=f"it is .{{2,6}}{name}"):
        family_of(PipelineFolder(base), Spec(task="diffusion", output="."))
