"""Jobs on a GPU whose memory really runs out."""

import json
import os
from functools import partial

import pytest
import torch

from tests.recovery.test_restarts import first_time
from tests.support import faults, jobs, oracle, pipelines, tiny
from zlaunch.run.folder import RunFolder

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("SIMULATED_GPUS" not in os.environ, reason="it sets the simulated GPU's memory"),
]

# Only the last step has long rows.
ROWS = tiny.rows(16) + [{"prompt": "red?", "completion": " fox" * (40 + row)} for row in range(8)]
STEPS = [ROWS[:8], ROWS[8:16], ROWS[16:]]


def write_spec(folder, llama, **sections):
    train = {"batch_size": 8, "max_grad_norm": 0, "precision": "fp32"}
    folder.mkdir(exist_ok=True)
    data = tiny.save_rows(folder / "rows.jsonl", ROWS)
    return jobs.write_spec(folder, llama, data, train=train, launch={"device": "cuda"}, **sections)


def test_a_job_whose_estimate_is_too_low_recovers_before_step_1_and_remembers(tmp_path, llama, monkeypatch):
    spec = write_spec(tmp_path, llama, zero={"resident": "auto"})
    undisturbed = jobs.forked(spec, f"output={tmp_path / 'undisturbed'}")
    room = 0.6 * undisturbed.summary["peak_memory_bytes"]
    monkeypatch.setenv("SIMULATED_GPU_RUNTIME_BYTES", str(int(80e9 - room)))  # which no plan can see

    job = jobs.forked(spec)
    assert {restart["cause"] for restart in job.summary["restarts"]} == {"out_of_memory"}
    assert "ran out of GPU memory while training on a micro-batch. Starting the ranks again, with" in job.out
    assert job.out.count("step 1/3") == 1
    assert job.column("loss") == pytest.approx(undisturbed.column("loss"), abs=1e-5)
    oracle.assert_same_weights(oracle.load(job.output / "model"), oracle.load(undisturbed.output / "model"))
    oracle.assert_same_weights(oracle.load(job.output / "model"), oracle.train(llama, STEPS, [0.1] * 3).model)

    RunFolder(job.output).move_aside()  # as --restart does
    again = jobs.forked(spec)
    assert (again.summary["status"], "restarts" in again.summary) == ("finished", False)


def exhaust():
    torch.empty(1 << 40, device="cuda")


def plant_in_the_second_evaluation(folder):
    """The one after step 2. Each evaluation is one call."""
    faults.plant("zlaunch.training.loop:validation_batches", 2, partial(first_time, folder / "full", exhaust))


def test_two_nodes_resume_from_the_checkpoint_when_an_evaluation_fills_one(node, tmp_path, llama):
    validation = tiny.save_rows(tmp_path / "validation.jsonl", ROWS[-6:])
    sections = {"checkpoint": {"every": 2}, "eval": {"every": 2}, "data_keys": {"eval": str(validation)}}
    spec = write_spec(tmp_path, llama, ranks=1, **sections)
    both = [node(number, spec, setup=partial(plant_in_the_second_evaluation, tmp_path)) for number in (0, 1)]
    assert [(launcher.status, launcher.err) for launcher in both] == [(0, "")] * 2

    job = jobs.Job(tmp_path / "run")
    assert "Rank 1 ran out of GPU memory while evaluating. Starting the ranks again, with" in both[0].out
    assert json.loads((job.output / "logs/job-1.json").read_text())["most_tokens"] < 3 * 190
    assert (job.summary["resumed_from"], job.column("step")) == (2, [1, 2, 3])
    assert [loss is not None for loss in job.column("eval_loss")] == [False, True, True]
    oracle.assert_same_weights(oracle.load(job.output / "model"), oracle.train(llama, STEPS, [0.1] * 3).model)


def test_weights_that_do_not_fit_are_not_loaded_again(tmp_path, llama, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_RUNTIME_BYTES", str(80 * 10**9 - 30_000))
    error = jobs.failure(write_spec(tmp_path, llama, ranks=1))

    assert str(error).startswith("Rank 0 ran out of GPU memory while loading the weights. No `auto` setting")
    assert "restarts" not in jobs.Job(tmp_path / "run").summary


@pytest.mark.sweep
def test_a_pipeline_that_does_not_load_is_told_of_the_cache_and_fp8(tmp_path, pipeline_of, images, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_RUNTIME_BYTES", str(80 * 10**9 - 30_000))
    spec = pipelines.write_spec(tmp_path, pipeline_of("flux"), images, 1, {"cache": False}, lora={})
    error = str(jobs.failure(spec, "launch.device=cuda"))

    assert error.startswith("Rank 0 ran out of GPU memory while loading the weights.")
    assert "  data.cache=true" in error
    assert "  model.quantize=fp8" in error


COUNTING = """
import torch, zlaunch

class Counting(zlaunch.CustomTask):
    calls = 0

    def models(self):
        self.net = torch.nn.Linear(1, 1)
        return {"net": self.net}

    def loss(self, batch, device):
        self.calls += 1
        return self.net(torch.ones(1, device=device)).sum() * 0 + self.calls * len(batch.rows)

    def sample(self, prompts, runner):
        return [str(torch.empty(self.calls << 40, device=runner.device))]
"""


def test_a_custom_task_gets_no_dry_run_and_its_samples_are_named_as_the_cause(tmp_path, llama):
    (file := tmp_path / "task.py").write_text(COUNTING)
    spec = write_spec(tmp_path, llama, ranks=1, task=f"{file}:Counting", eval={"prompts": ["red"]})
    error = str(jobs.failure(spec))

    assert jobs.Job(tmp_path / "run").column("loss") == [1, 2]
    assert error.startswith("Rank 0 ran out of GPU memory while sampling.")
    assert "  eval.prompts=null" in error
    assert "The trained weights are safe" in error
