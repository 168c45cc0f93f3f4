"""Wan in 16 bits, where some of its modules stay in fp32, against a plain loop in fp32 on the CPU."""

import numpy as np
import pytest
import torch

from tests.support import diffusion_oracle as oracle
from tests.support import jobs, launchers, pipelines, wan
from tests.support.sweeps import sweep
from zlaunch.run.video import Preview

pytestmark = pytest.mark.gpu

BATCHES = [[0, 1, 2], [3, 4], [0, 1, 2]]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("wan22_5b", []),
        sweep("wan21", ["zero.offload=all"]),
        sweep("wan21_i2v", ["data.cache=false"]),
    ],
    ids=str,
)
def test_a_full_fine_tune_in_bf16_follows_the_plain_loop(tmp_path, monkeypatch, kind, settings):
    wan.mend_prompt_cleaning(monkeypatch)
    base, rows = wan.save(tmp_path / "base", kind), wan.save_clips(tmp_path / "data", kind, count=5)
    share = {"first_frame": 0.5} if kind == "wan22_5b" else {}
    train = {"steps": 3, "batch_size": 3, "precision": "bf16", "gradient_checkpointing": True} | share
    spec = wan.write_spec(tmp_path, base, tmp_path / "data", "auto", train=train)
    job = jobs.forked(spec, "launch.device=cuda", *settings)

    loop = oracle.Loop(pipelines.load(base), wan.loss(**share), rows).train(BATCHES, {"transformer": 0.1})
    assert job.column("loss") == pytest.approx(loop.losses, rel=0.02)
    assert job.column("grad_norm") == pytest.approx(loop.norms, rel=0.05)
    before, ours, theirs = (
        one.transformer.state_dict() for one in (*map(pipelines.load, (base, job.output / "model")), loop.pipeline)
    )
    for name in ("scale_shift_table", "blocks.0.scale_shift_table", "condition_embedder.time_embedder.linear_2.bias"):
        rounding = torch.dist(before[name], before[name].bfloat16()) if "zero.offload=all" in settings else 0
        assert torch.dist(ours[name], theirs[name]) < 0.2 * torch.dist(before[name], theirs[name]) + rounding


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        sweep("wan21_i2v", "model.quantize=fp8"),
        sweep("wan22_5b", "train.precision=fp16"),
        sweep("wan22_i2v", "train.ema=0.5"),
    ],
)
def test_sample_draws_what_a_lora_drew_from_a_picture_in_training(tmp_path, kind, setting):
    wan.save_clips(tmp_path / "data", kind, count=4)
    picture = tmp_path / "first.png"
    pipelines.image((wan.SIDE, wan.SIDE), 5).save(picture)
    samples = {"prompts": [{"prompt": "a hen", "image": str(picture)}], "inference_steps": 3, "frames": 5}
    base, train = wan.save(tmp_path / "base", kind), {"steps": 3, "precision": "bf16"}
    spec = wan.write_spec(tmp_path, base, tmp_path / "data", "auto", train=train, lora={}, eval=samples)
    job = jobs.forked(spec, "launch.device=cuda", setting)
    done = launchers.zlaunch("sample", job.output, "a hen", "--image", picture, "--out", tmp_path / "sampled.mp4")

    assert done.returncode == 0, done.stderr
    files = job.output / "samples/step-3/0.mp4", tmp_path / "sampled.mp4"
    in_training, sampled = (np.array(Preview.of(file, wan.SIDE).frames, float) for file in files)
    assert in_training.shape == (5, wan.SIDE, wan.SIDE, 3)
    assert np.abs(in_training - sampled).mean() < 0.3 * in_training.std()
