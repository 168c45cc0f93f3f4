"""`train.loss` and the SFT term, against TRL's trainers."""

import math

import pytest
import torch
import trl
from trl.experimental import cpo, orpo

from tests.support import jobs, oracle, tiny, trl_oracle
from tests.support.older import forget_keys
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError
from zlaunch.spec.load import SpecFile
from zlaunch.spec.schema import TrainSpec
from zlaunch.tasks.language.dpo import pair_losses

PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
    for row, other in zip(tiny.rows(7), tiny.rows(7, seed=1), strict=True)
]
DPO = trl.DPOTrainer, trl.DPOConfig
ORPO = orpo.ORPOTrainer, orpo.ORPOConfig
CPO = cpo.CPOTrainer, cpo.CPOConfig
# Our keys, and the trainer and settings that say the same.
OBJECTIVES = {
    "ipo": ({"loss": "ipo", "beta": 0.4}, DPO, {"loss_type": "ipo", "beta": 0.4}),
    "rpo": ({"sft_weight": 0.7}, DPO, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.7]}),
    "orpo": ({"loss": "orpo", "beta": 0.6}, ORPO, {"beta": 0.6}),
    "simpo": ({"loss": "simpo"}, CPO, {"loss_type": "simpo", "beta": 2, "cpo_alpha": 0}),
    "cpo-simpo": (
        {"loss": "simpo", "beta": 2.5, "margin": 1.4, "label_smoothing": 0.2, "sft_weight": 0.3},
        CPO,
        {"loss_type": "simpo", "beta": 2.5, "simpo_gamma": 1.4, "label_smoothing": 0.2, "cpo_alpha": 0.3},
    ),
}
REWARDS = {
    "reward_margin": "rewards/margins",
    "reward_chosen": "rewards/chosen",
    "reward_rejected": "rewards/rejected",
}
ON_GPUS = "launch.device=cuda launch.processes=auto zero.deepspeed=null"


@pytest.fixture
def pairs(tmp_path):
    return tiny.save_rows(tmp_path / "pairs.jsonl", PAIRS)


@pytest.mark.parametrize(
    ("objective", "lora", "settings"),
    [
        ("orpo", None, "launch.processes=3"),
        ("ipo", {"rank": 3}, "launch.processes=1"),
        ("cpo-simpo", None, "launch.processes=1 train.packing=false"),
        sweep("orpo", None, "launch.processes=1 train.micro_batch_size=4"),
        sweep("orpo", {"rank": 3}, "launch.processes=3 zero.stage=2 zero.resident=auto"),
        sweep("orpo", None, "zero.sequence_parallel=2"),
        sweep("ipo", None, "launch.processes=3"),
        sweep("simpo", {"rank": 3}, "launch.processes=3 train.gradient_checkpointing=true"),
        sweep("rpo", None, "launch.processes=3 zero.offload=all"),
        pytest.param("orpo", {"rank": 3}, ON_GPUS, marks=pytest.mark.gpu),
        pytest.param("ipo", None, ON_GPUS, marks=[pytest.mark.gpu, pytest.mark.sweep]),
        pytest.param("cpo-simpo", None, ON_GPUS, marks=[pytest.mark.gpu, pytest.mark.sweep]),
    ],
)
def test_each_objective_equals_trls(tmp_path, llama, pairs, objective, lora, settings):
    keys, (trainer, config), theirs = OBJECTIVES[objective]
    base = tiny.save_model(tmp_path / "base", attention_dropout=0.5)
    train = {"steps": 3, "micro_batch_size": 1, "precision": "fp32"} | keys
    validation = {"eval": str(tiny.save_rows(tmp_path / "held.jsonl", PAIRS))}
    spec = jobs.write_spec(tmp_path, base, pairs, task="dpo", lora=lora, train=train, data_keys=validation)
    job = jobs.forked(spec, *settings.split())

    model = trl_oracle.with_lora(oracle.load(llama)) if lora else oracle.load(llama)
    arguments = {"processing_class": tiny.tokenizer()}
    if trainer is trl.DPOTrainer and not lora:
        arguments["ref_model"] = oracle.load(llama)
    theirs = theirs | {"max_steps": 3, "per_device_eval_batch_size": len(PAIRS), "remove_unused_columns": False}
    expected = trl_oracle.train(trainer, config, tmp_path / "trl", model, PAIRS, arguments, **theirs)
    for name in ("loss", "grad_norm"):
        assert job.column(name) == pytest.approx(expected.column(name), rel=1e-5), name
    for ours, name in REWARDS.items():  # Each is a small difference of large sums.
        assert job.column(ours) == pytest.approx(expected.column(name), abs=5e-5), ours
    assert job.column("reward_accuracy")[1:] == pytest.approx(expected.column("rewards/accuracies")[1:])
    if objective in ("orpo", "cpo-simpo"):
        assert job.column("sft_loss") == pytest.approx(expected.column("nll_loss"), rel=1e-5)
    held_out = expected.trainer.evaluate(expected.trainer.train_dataset)
    for ours, name in (REWARDS | {"loss": "loss"}).items():
        assert job.summary[f"eval_{ours}"] == pytest.approx(held_out[f"eval_{name}"], abs=5e-5), ours
    result = oracle.load(job.output / "model", lora and base)
    torch.testing.assert_close(oracle.logits(result), oracle.logits(expected.model), atol=1e-4, rtol=0)


def test_orpos_sft_term_can_leave_the_prompts_out(tmp_path, llama, pairs):
    train = {"loss": "orpo", "sft_prompts": False, "steps": 1}
    job = jobs.forked(jobs.write_spec(tmp_path, llama, pairs, 1, task="dpo", train=train))

    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS[:4]]
    expected = oracle.mean_loss(oracle.load(llama), tiny.tokenizer(), rows)
    assert job.column("sft_loss") == pytest.approx([expected.item()], rel=1e-5)


def test_label_smoothing_makes_the_given_share_the_best_odds_of_a_flipped_pair():
    sums = torch.tensor([[math.log(0.8 / 0.2) / 0.5, 0]], requires_grad=True)
    loss = pair_losses(TrainSpec(beta=0.5, label_smoothing=0.2), sums, sums / 3)
    loss.backward()
    assert loss.item() == pytest.approx(-0.8 * math.log(0.8) - 0.2 * math.log(0.2))
    assert sums.grad.abs().max() < 1e-6


def test_orpo_stays_finite_where_an_answer_is_certain_or_hopeless():
    means = torch.tensor([[0, -1], [-1, 0], [0, 0], [-1e-9, 1e-7], [-200, -1e-3]], requires_grad=True)
    losses = pair_losses(TrainSpec(loss="orpo", beta=1), means, means)
    losses.sum().backward()

    assert losses[:3].tolist() == pytest.approx([0, 14.357, math.log(2)], abs=1e-3)
    assert losses.isfinite().all()
    assert means.grad.isfinite().all()
    assert (means.grad[:, 1] > 0).all()  # A rejected answer is pushed down even where it is certain.


@pytest.mark.parametrize(
    ("loss", "beta", "full", "with_lora", "has_reference"),
    [
        ("sigmoid", 0.1, 1e-6, 1e-5, True),
        ("ipo", 0.1, 1e-6, 1e-5, True),
        ("orpo", 0.1, 8e-6, 5e-5, False),
        ("simpo", 2, 1e-6, 1e-5, False),
    ],
)
def test_each_loss_has_its_defaults_and_only_some_a_reference(
    tmp_path, llama, pairs, loss, beta, full, with_lora, has_reference
):
    spec = jobs.write_spec(tmp_path, llama, pairs, task="dpo", train={"loss": loss, "learning_rate": None})
    plan = jobs.prepared(spec)[1]

    assert (plan.spec.train.beta, plan.spec.train.learning_rate) == (beta, full)
    assert SpecFile(spec, ["lora.rank=2"]).spec.train.learning_rate == with_lora
    assert bool(plan.sizes.frozen_bytes) == has_reference


@pytest.mark.parametrize(
    ("loss", "setting"),
    [
        ("orpo", "reference=base"),
        ("simpo", "reference=base"),
        ("sigmoid", "margin=1"),
        ("orpo", "margin=1"),
        ("ipo", "label_smoothing=0.1"),
        ("orpo", "label_smoothing=0.1"),
        ("simpo", "sft_prompts=true"),
    ],
)
def test_a_key_of_another_loss_is_refused(tmp_path, llama, pairs, loss, setting):
    spec = jobs.write_spec(tmp_path, llama, pairs, task="dpo", train={"loss": loss})
    with pytest.raises(UsageError, match=rf"`train\.{setting.split('=')[0]}` has no meaning for `train\.loss: {loss}`"):
        SpecFile(spec, [f"train.{setting}"])


@pytest.mark.sweep
def test_a_resumed_orpo_run_equals_an_unbroken_one_with_steps_sized_by_tokens(tmp_path, llama, pairs):
    train = {"loss": "orpo", "batch_size": None, "batch_tokens": 150, "ema": 0.5}
    spec = jobs.write_spec(tmp_path, llama, pairs, 1, task="dpo", train=train)
    unbroken = jobs.forked(spec, "train.steps=3", f"output={tmp_path / 'unbroken'}")
    jobs.forked(spec, "train.steps=1")

    resumed = jobs.forked(spec, "train.steps=3", "launch.processes=3")
    assert resumed.summary["resumed_from"] == 1
    assert resumed.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-5)


@pytest.mark.parametrize("loss", ["sigmoid", sweep("orpo")])
def test_a_run_resumes_under_its_own_loss_alone(tmp_path, llama, pairs, loss):
    spec = jobs.write_spec(tmp_path, llama, pairs, 1, task="dpo", train={"loss": loss, "steps": 1})
    job = jobs.forked(spec)
    if loss == "sigmoid":  # as a release that had no other loss stored it
        forget_keys(job.output, "train.loss", "train.label_smoothing", "train.sft_weight")

    run, _, shown = jobs.prepared(spec, "train.steps=2")
    assert "step 1" in shown
    assert SpecFile(run.spec).spec.train.loss == loss
    with pytest.raises(UsageError, match=rf'`train\.loss` was "{loss}", and is now "simpo"'):
        jobs.prepared(spec, "train.steps=2", "train.loss=simpo")
