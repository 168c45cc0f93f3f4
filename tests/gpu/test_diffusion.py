"""Diffusion jobs on every GPU of the machine, against plain loops and stock pipelines on the CPU."""

import os

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import diffusion_oracle as oracle
from tests.support import jobs, launchers, pipelines, sweeps

pytestmark = pytest.mark.gpu

SAMPLING = {"prompts": ["a hen"], "inference_steps": 2}


@pytest.mark.parametrize("offload", sweeps.each(["none", "all"], always=["all"]))
def test_gpus_equal_the_plain_loop(tmp_path, pipeline_of, offload):
    square, wide, tall = (16, 16), (32, 8), (8, 32)
    rows = pipelines.save_images(tmp_path / "data", [square, wide, tall, square, wide, square, tall])
    base, train = pipeline_of("flux"), {"steps": 3, "batch_size": 5, "precision": "fp32", "ema": 0.6}
    spec = pipelines.write_spec(tmp_path, base, tmp_path / "data", "auto", train=train, eval=SAMPLING)
    job = jobs.forked(spec, "launch.device=cuda", f"zero.offload={offload}")

    batches = [[0, 1, 2, 3, 4], [5, 6], [0, 1, 2, 3, 4]]
    loop = oracle.Loop(pipelines.load(base), oracle.flux_loss, rows).train(batches, {"transformer": 0.1}, ema=0.6)
    result = pipelines.load(job.output / "model")
    torch.testing.assert_close(oracle.weights(result), oracle.weights(loop.pipeline), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        case if case in (("sd", "fp16"), ("z_image", "bf16")) else sweeps.sweep(*case)
        for family in pipelines.EVERY
        for case in ((family, "bf16"), (family, "fp16"))
    ],
)
def test_gpus_train_and_sample_in_16_bits(tmp_path, pipeline_of, images, family, precision):
    train = {"steps": 3, "gradient_checkpointing": True}
    lora = {} if family in pipelines.WITH_LORA else None
    spec = pipelines.write_spec(tmp_path, pipeline_of(family), images, "auto", train=train, lora=lora, eval=SAMPLING)
    job = jobs.forked(spec, "launch.device=cuda", f"train.precision={precision}")
    done = launchers.zlaunch("sample", job.output, "a hen", "--out", tmp_path / "sampled.png")

    assert (done.returncode, done.stderr) == (0, "")
    assert job.summary["skipped_steps"] < 3
    in_training = np.asarray(Image.open(job.output / "samples/step-3/0.png"), float)
    sampled = np.asarray(Image.open(tmp_path / "sampled.png"), float)
    assert in_training.shape == np.asarray(oracle.drawn(pipelines.loaded_as_told(job), "a hen")).shape
    assert np.abs(in_training - sampled).mean() < 0.2 * in_training.std()


@pytest.mark.skipif("SIMULATED_GPUS" not in os.environ, reason="it sets the size of the card")
@pytest.mark.parametrize(("scheme", "precision"), [("fp8", "bf16"), sweeps.sweep("nf4", "fp16")])
def test_a_card_that_is_smaller_than_the_denoiser_trains_and_samples(tmp_path, images, scheme, precision):
    pipeline, base = pipelines.flux(), tmp_path / "base"
    wider = {"attention_head_dim": 32, "axes_dims_rope": (8, 12, 12), "num_attention_heads": 4, "num_layers": 12}
    pipeline.transformer = type(pipeline.transformer).from_config({**pipeline.transformer.config, **wider})
    pipeline.save_pretrained(base)
    card = {"SIMULATED_GPU_BYTES": str(0.95 * pipeline.transformer.num_parameters() * torch.bfloat16.itemsize)}
    train = {"batch_size": 1, "precision": precision, "gradient_checkpointing": True}
    spec = pipelines.write_spec(tmp_path, base, images, 1, {"max_length": 8}, train, lora={"rank": 1}, eval=SAMPLING)
    job = launchers.command(spec, "launch.device=cuda", f"model.quantize={scheme}", env=card)
    assert (job.status, job.err) == (0, "")
    done = launchers.zlaunch("sample", job.output, "a hen", "--out", tmp_path / "sampled.png", env=card)

    assert (done.returncode, done.stderr) == (0, "")
    in_training = np.asarray(Image.open(job.output / "samples/step-2/0.png"), float)
    sampled = np.asarray(Image.open(tmp_path / "sampled.png"), float)
    assert np.abs(in_training - sampled).mean() < 0.2 * in_training.std()
