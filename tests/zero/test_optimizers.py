"""An optimizer is one function and one row. The tests' rows take the place of `sgd`, whose name the spec accepts."""

from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support import jobs, oracle
from tests.support.sweeps import sweep
from tests.training.test_parity import assert_equals_plain_loop
from zlaunch.errors import ZlaunchError
from zlaunch.registry import OPTIMIZERS, OptimizerRow
from zlaunch.run.folder import RunFolder
from zlaunch.tensors.checkpoint import Checkpoint, Damaged, write_manifest
from zlaunch.training.loop import train_rank

RATE = 0.01
STORED = Path(__file__).parents[1] / "training/format-1/sft/run/checkpoints/step-2"


def momentum(groups, _train=None):
    return torch.optim.SGD(groups, momentum=0.9)


def rmsprop(groups, _train=None):
    return torch.optim.RMSprop(groups, eps=1e-2, momentum=0.5)


def adagrad(groups, _train=None):
    """DeepSpeed builds this one anew, and its decay needs `step`."""
    return torch.optim.Adagrad(groups, lr_decay=0.5, initial_accumulator_value=0.1)


def nadam(groups, _train):
    return torch.optim.NAdam(groups)


class CountsInItsGroups(torch.optim.SGD):
    def __init__(self, groups, _train):
        super().__init__(groups)

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
        super().step()


def _train_with(row, run):
    OPTIMIZERS["sgd"] = row
    train_rank(run)


def train(spec, factory, state, *overrides):
    row = OptimizerRow(f"{__name__}:{factory.__name__}", "", state)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(OPTIMIZERS, "sgd", row)
        return jobs.forked(spec, *overrides, work=partial(_train_with, row))


@pytest.mark.parametrize(
    ("factory", "state", "stage"),
    [sweep(rmsprop, ("square_avg", "momentum_buffer"), 3), (adagrad, ("sum",), 3), (momentum, ("momentum_buffer",), 2)],
)
def test_a_new_optimizer_resumes_on_more_ranks_and_equals_the_plain_loop(
    tmp_path, llama, data, rows, factory, state, stage
):
    spec = jobs.write_spec(
        tmp_path, llama, data, train={"learning_rate": RATE}, zero={"stage": stage, "resident": "auto"}
    )
    train(spec, factory, state, "train.steps=2")
    job = train(spec, factory, state, "train.steps=4", "launch.processes=3")

    assert job.summary["resumed_from"] == 2
    assert Checkpoint(job.output / "checkpoints/step-4").manifest.kinds == ["weights", *state]
    assert_equals_plain_loop(job, oracle.train(llama, [rows[:4], rows[4:]] * 2, [RATE] * 4, 1, optimizer=factory))


@pytest.mark.parametrize(
    ("factory", "state", "settings"),
    [
        (adagrad, ("sum",), ""),
        sweep(momentum, ("momentum_buffer",), "launch.processes=3 zero.offload=all"),
        sweep(momentum, ("momentum_buffer",), "zero.stage=2 zero.resident=auto zero.offload=optimizer"),
        sweep(momentum, ("momentum_buffer",), "zero.stage=1 zero.resident=auto"),
    ],
)
def test_clipping_by_value_equals_the_plain_loop(tmp_path, llama, data, rows, factory, state, settings):
    limit = 1e-3

    def clip(optimizer, *_):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        assert max(parameter.grad.max() for parameter in parameters) > 10 * limit, "the limit must bind"
        torch.nn.utils.clip_grad_value_(parameters, limit)

    def clipping(groups, **_):
        optimizer = factory(groups)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    spec = jobs.write_spec(tmp_path, llama, data, train={"steps": 2, "max_grad_value": limit})
    job = train(spec, factory, state, *settings.split())

    assert_equals_plain_loop(job, oracle.train(llama, [rows[:4], rows[4:]], [0.1] * 2, 1, optimizer=clipping))


@pytest.mark.sweep
@pytest.mark.parametrize(("optimizer", "share"), [("adamw_8bit", 0.1), ("muon", 0.1), ("prodigy", 0.1 * 1e-6)])
def test_clipping_by_value_reaches_the_optimizers_that_step_by_themselves(tmp_path, llama, data, optimizer, share):
    """After one step, the first moment is a known share of the gradient."""
    limit = 1e-5
    train = {"steps": 1, "optimizer": optimizer, "max_grad_value": limit}
    job = jobs.forked(jobs.write_spec(tmp_path, llama, data, train=train))

    moments = Checkpoint(job.output / "checkpoints/step-1").result("exp_avg")
    assert max(moment.abs().max().item() for _, moment in moments) == pytest.approx(share * limit, rel=0.02, abs=0)


@pytest.mark.gpu
def test_a_dry_run_leaves_a_new_optimizers_state_alone(tmp_path, llama, data, rows):
    spec = jobs.write_spec(tmp_path, llama, data, 1, train={"learning_rate": RATE}, launch={"device": "cuda"})
    train(spec, adagrad, ("sum",), "train.steps=2", "train.precision=fp32")
    job = train(spec, adagrad, ("sum",), "train.steps=4", "train.precision=fp32")

    assert_equals_plain_loop(job, oracle.train(llama, [rows[:4], rows[4:]] * 2, [RATE] * 4, 1, optimizer=adagrad))


@pytest.mark.parametrize(
    ("factory", "state", "message"),
    [
        (momentum, (), r"lists \[\]. Set its `state` to \('momentum_buffer',\)"),
        (momentum, ("momentum_buffer", "more"), r"Set its `state` to \('momentum_buffer',\)"),
        (nadam, ("exp_avg", "exp_avg_sq"), "keeps `mu_product`, which is not one fp32 number for each weight"),
        (CountsInItsGroups, (), "keeps `count` in its parameter groups"),
        (momentum, ("ema",), "has state named 'ema'"),
    ],
)
def test_state_that_a_checkpoint_would_lack_is_an_error(tmp_path, llama, data, factory, state, message):
    with pytest.raises(ZlaunchError, match=message):
        train(jobs.write_spec(tmp_path, llama, data, 1, checkpoint={"every": 1}), factory, state)

    assert not RunFolder(tmp_path / "run").saved_steps()


def test_optimizer_state_is_never_filled_from_the_weights(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, 1)
    jobs.forked(spec, "train.steps=1")

    with pytest.raises(ZlaunchError, match=r"has the optimizer state \[\], and sgd needs \['momentum_buffer'\]"):
        train(spec, momentum, ("momentum_buffer",), "train.steps=2")


@pytest.mark.parametrize("kind", ["../weights", "/weights", "", "buffers", "exp_avg\n"])
def test_a_manifests_kinds_are_plain_file_names(tmp_path, kind):
    manifest = Checkpoint(STORED).manifest
    write_manifest(tmp_path, manifest)
    assert Checkpoint(tmp_path).manifest.kinds == manifest.kinds

    write_manifest(tmp_path, manifest.model_copy(update={"kinds": ["weights", kind]}))
    with pytest.raises(Damaged, match="garbled"):
        Checkpoint(tmp_path)
