"""The plan against the exact peak of a full fine-tune with short rows, where the optimizer takes the most."""

import os

import pytest
import torch

from tests.gpu.test_plan import CHECKPOINTED, DENSE, ONE_GPU, PARTITIONED, write_job
from tests.support import jobs, tiny
from tests.support.sweeps import crossed
from zlaunch.job.plan import Planner
from zlaunch.plan import workload

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("SIMULATED_GPUS" not in os.environ, reason="a real GPU's peak includes what is no tensor"),
]

LAYOUTS = {"partitioned": PARTITIONED, "stage 2": "zero.stage=2", "offloaded": f"{ONE_GPU} zero.offload=optimizer"}
ALWAYS = [("adamw_8bit", "partitioned"), ("lion", "stage 2"), ("prodigy", "partitioned"), ("muon", "offloaded")]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("dense"), "llama", torch.bfloat16, **DENSE)


@pytest.mark.parametrize(("name", "layout"), crossed([name for name, _ in ALWAYS], list(LAYOUTS), always=ALWAYS))
def test_the_plan_is_never_too_low_and_at_most_30_percent_too_high(tmp_path, monkeypatch, dense, name, layout):
    monkeypatch.setattr(workload, "LEAST_BUCKET", 0)
    settings = f"train.optimizer={name} train.learning_rate=null train.steps=2 {CHECKPOINTED} {LAYOUTS[layout]}"
    spec, overrides = write_job(tmp_path, lambda _: dense, "dense", 8, settings)
    memory = Planner(spec, overrides).forecast().memory
    peak = jobs.forked(spec, *overrides).summary["peak_memory_bytes"]

    planned = memory.peak - memory.rank["runtime"]
    print(f"{name}, {layout}: {planned / 1e6:.2f} MB planned, {peak / 1e6:.2f} MB at the peak: {planned / peak:.2f}")
    assert 1.0 <= planned / peak <= 1.3
