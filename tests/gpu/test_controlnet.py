"""A ControlNet on every GPU of the machine, in 16 bits."""

import numpy as np
import pytest
from PIL import Image

from tests.support import controlnets, jobs, launchers, pipelines
from tests.support import diffusion_oracle as oracle
from tests.support.sweeps import sweep

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("family", "precision"), [("flux", "bf16"), sweep("sdxl", "fp16")])
def test_gpus_train_and_sample_a_controlnet(tmp_path, pipeline_of, family, precision):
    base, rows = pipeline_of(family), controlnets.save_pairs(tmp_path, [(16, 16)] * 4)
    control = tmp_path / "controls/00.png"
    samples = {"prompts": [{"prompt": "a hen", "image": str(control)}], "inference_steps": 2}
    train = {"gradient_checkpointing": True, "precision": precision}
    spec = controlnets.write_spec(tmp_path, base, tmp_path, "auto", train=train, eval=samples)
    job = jobs.forked(spec, "launch.device=cuda")
    done = launchers.zlaunch("sample", job.output, "a hen", "--image", control, "--out", tmp_path / "sampled.png")

    pipeline = pipelines.load(base)
    loop = oracle.Loop(controlnets.around(pipeline, controlnets.stock_start(pipeline)), controlnets.loss, rows)
    assert job.column("loss") == pytest.approx(loop.train([range(4)] * 2, {"controlnet": 0.1}).losses, rel=0.05)
    assert (done.returncode, done.stderr) == (0, "")
    in_training = np.asarray(Image.open(job.output / "samples/step-2/0.png"), float)
    assert np.abs(in_training - np.asarray(Image.open(tmp_path / "sampled.png"))).mean() < 0.2 * in_training.std()
