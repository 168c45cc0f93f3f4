"""A step that overflows is skipped, and a run whose steps keep overflowing stops."""

from functools import partial

import pytest

from tests.support import jobs, oracle
from zlaunch.tasks.language.sft import Sft
from zlaunch.training.loop import train_rank


def overflowing_on_last_rank(steps, run):
    """With one micro-batch a step, the loss of those steps becomes infinite on rank 1 alone."""
    import torch.distributed as dist

    true_loss, calls = Sft.loss, iter(range(1, 1000))

    def loss(*arguments):
        return true_loss(*arguments) * (float("inf") if next(calls) in steps and dist.get_rank() == 1 else 1)

    Sft.loss = loss
    train_rank(run)


@pytest.mark.parametrize("offload", ["none", "all"])
def test_an_overflowed_step_uses_its_batch_and_leaves_weights_and_schedule(tmp_path, llama, data, rows, offload):
    spec = jobs.write_spec(tmp_path, llama, data, train={"steps": 4, "schedule": "linear"})
    job = jobs.forked(spec, f"zero.offload={offload}", work=partial(overflowing_on_last_rank, {2}))

    assert job.column("skipped") == [None, True, None, None]
    assert job.column("learning_rate") == pytest.approx([0.1, 0.075, 0.075, 0.05])
    assert (job.metrics[1]["loss"], job.metrics[1]["grad_norm"]) == (None, None)
    expected = oracle.train(llama, [rows[:4], rows[:4], rows[4:]], [0.1, 0.075, 0.05], clip=1)
    oracle.assert_same_weights(oracle.load(job.output / "model"), expected.model)


@pytest.mark.parametrize(
    ("precision", "steps", "overflows", "advice"),
    [
        ("bf16", 30, 10, "Lower train.learning_rate"),
        ("fp16", 30, 13, "Set train.precision to bf16"),  # from a scale of 2**12 down to 1, and once more
    ],
)
def test_a_run_that_keeps_overflowing_stops_with_advice(tmp_path, llama, data, precision, steps, overflows, advice):
    spec = jobs.write_spec(tmp_path, llama, data, train={"steps": steps, "precision": precision})
    error = jobs.failure(spec, work=partial(overflowing_on_last_rank, range(2, 100)))

    assert error.exit_status == 1
    assert f"in the last {overflows} steps" in str(error)
    assert advice in str(error)
    assert not list((tmp_path / "run").glob("model*"))


def test_a_run_that_never_updated_is_no_success(tmp_path, llama, data):
    error = jobs.failure(jobs.write_spec(tmp_path, llama, data), work=partial(overflowing_on_last_rank, {1, 2}))

    assert "nothing is being learnt" in str(error)


def test_overflows_push_out_no_checkpoint_and_the_advice_can_be_followed(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, train={"steps": 14}, checkpoint={"every": 1})
    error = jobs.failure(spec, work=partial(overflowing_on_last_rank, range(3, 100)))

    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step-1", "step-2"]
    assert "--accept-changes" in str(error)
    advised = ["train.learning_rate=0.01", "train.max_grad_norm=0.5", "train.warmup_steps=4", "launch.processes=1"]
    job = jobs.forked(spec, *advised, accept_changes=True)
    assert (job.summary["resumed_from"], job.summary["skipped_steps"]) == (2, 0)
