"""Stages 1 and 2, and weights that stay gathered, give what strict ZeRO-3 and a plain loop give."""

import json
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.support import jobs, oracle, pipelines, tiny
from tests.support.files import tensors_in
from tests.support.sweeps import crossed, sweep
from tests.training.test_overflow import overflowing_on_last_rank
from tests.training.test_parity import LORA, PEFT_LORA, assert_equals_plain_loop, two_epochs

STAGES = {stage: ["zero.resident=auto", f"zero.stage={stage}"] for stage in (1, 2)}
STAGE_1, STAGE_2 = STAGES.values()
SMALL_BUCKETS = "zero.deepspeed.reduce_bucket_size=900"
TRAIN = {"batch_size": 5, "epochs": 2, "micro_batch_size": 1}


@pytest.mark.parametrize(
    ("lora", "settings"),
    [
        (True, ["zero.resident=auto", "zero.deepspeed=null"]),
        sweep(False, ["zero.resident=auto", "train.gradient_checkpointing=true"]),
        sweep(True, ["zero.resident=0.6", "zero.deepspeed=null", "train.gradient_checkpointing=true"]),
        (False, ["zero.resident=0.6", "zero.offload=optimizer"]),
        sweep(True, [*STAGE_1, "zero.offload=optimizer"]),
        (False, [*STAGE_1, SMALL_BUCKETS]),
        (True, [*STAGE_2, "train.gradient_checkpointing=true"]),
        sweep(False, [*STAGE_2, SMALL_BUCKETS]),
        (False, [*STAGE_2, "zero.offload=optimizer"]),
    ],
    ids=str,
)
def test_training_and_evaluation_equal_the_plain_loop(tmp_path, tied_llama, data, rows, lora, settings):
    validation = {"eval": str(tiny.save_rows(tmp_path / "validation.jsonl", rows[:2]))}
    keys = {"train": TRAIN, "lora": LORA if lora else None, "data_keys": validation, "eval": {"every": 2}}
    job = jobs.forked(jobs.write_spec(tmp_path, tied_llama, data, 3, **keys), *settings)

    expected = oracle.train(tied_llama, two_epochs(rows), [0.1] * 4, 1, PEFT_LORA if lora else None)
    assert_equals_plain_loop(job, expected, tied_llama if lora else None)
    validation_loss = oracle.mean_loss(expected.model, tiny.tokenizer(), rows[:2]).item()
    assert job.metrics[-1]["eval_loss"] == pytest.approx(validation_loss, rel=1e-5)
    stage = json.loads((job.output / "config/deepspeed.json").read_text())["zero_optimization"]["stage"]
    assert stage == (1 if "zero.stage=1" in settings else 2 if "zero.stage=2" in settings else 3)
    assert f"ZeRO-{stage}" in job.out


@pytest.mark.parametrize(("stage", "precision"), crossed(STAGES, ["bf16", "fp16"], always=[(1, "fp16"), (2, "bf16")]))
def test_half_precision_follows_the_fp32_loop(tmp_path, llama, data, rows, stage, precision):
    train = {"precision": precision, "micro_batch_size": 1}
    job = jobs.forked(jobs.write_spec(tmp_path, llama, data, train=train), *STAGES[stage])

    expected = oracle.train(llama, [rows[:4], rows[4:]], [0.1] * 2, 1)
    assert job.column("loss") == pytest.approx(expected.losses, rel=0.01)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=0.03)
    oracle.assert_same_weights(oracle.load(job.output / "model"), expected.model, 5e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), sweep("bf16", 1e-3)])
def test_a_run_resumes_from_one_stages_checkpoint_at_another(tmp_path, llama, data, precision, tolerance):
    train = {"optimizer": "adamw", "learning_rate": 1e-3, "weight_decay": 0.1, "ema": 0.5, "precision": precision}
    unbroken = jobs.forked(jobs.write_spec(tmp_path / "unbroken", llama, data, train=train | {"steps": 4}))

    spec = jobs.write_spec(tmp_path / "in parts", llama, data, train=train)
    for steps, (ranks, stage) in enumerate([(2, []), (3, STAGE_1), (2, STAGE_2), (3, ["zero.resident=true"])], 1):
        job = jobs.forked(spec, f"train.steps={steps}", f"launch.processes={ranks}", *stage)
    assert job.summary["resumed_from"] == 3
    assert job.column("loss") == pytest.approx(unbroken.column("loss"), rel=tolerance)
    if precision == "fp32":
        torch.testing.assert_close(*(tensors_in(each.output / "model") for each in (job, unbroken)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("ranks", [1, sweep(2)])
def test_a_pipeline_keeps_its_fp32_vae_and_frees_its_encoder(tmp_path, pipeline_of, images, ranks):
    keys = {"train": {"precision": "bf16"}, "lora": LORA, "eval": {"prompts": ["a fox"], "inference_steps": 2}}
    strict, *others = (
        jobs.forked(pipelines.write_spec(tmp_path / name, pipeline_of("sd"), images, ranks, **keys), *overrides)
        for name, overrides in (("strict", []), ("stage 2", STAGE_2), ("resident", ["zero.resident=true"]))
    )

    for job in others:
        assert job.column("loss") == pytest.approx(strict.column("loss"), rel=1e-3)
        torch.testing.assert_close(*(tensors_in(one.output / "model") for one in (job, strict)), atol=5e-4, rtol=0)
        assert (job.output / "samples/step-2/0.png").exists()


@pytest.mark.parametrize(
    ("stage", "precision"), crossed(STAGES, ["fp32", "bf16", "fp16"], always=[(1, "fp32"), (1, "bf16"), (2, "fp16")])
)
def test_an_overflow_on_one_rank_is_skipped_by_all(tmp_path, llama, data, rows, stage, precision):
    spec = jobs.write_spec(tmp_path, llama, data, train={"steps": 3, "precision": precision})
    job = jobs.forked(spec, *STAGES[stage], work=partial(overflowing_on_last_rank, {2}))

    assert job.column("skipped") == [None, True, None]
    expected = oracle.train(llama, [rows[:4]] * 2, [0.1] * 2, clip=1)
    oracle.assert_same_weights(oracle.load(job.output / "model"), expected.model, 5e-3)


def count_gathered(expected, run):
    """Guards the use of DeepSpeed's private names: how many values the ranks gather in the third step."""
    from zlaunch.training.loop import train_rank
    from zlaunch.zero.engine import Engine

    gather, step, counts = dist.ProcessGroup.all_gather_single, Engine.step, [0]

    def counted(group, whole, *rest):
        counts[-1] += whole.numel()
        return gather(group, whole, *rest)

    def counted_step(*arguments):
        counts.append(0)
        outcome = step(*arguments)
        counts.append(0)
        return outcome

    dist.ProcessGroup.all_gather_single, Engine.step = counted, counted_step
    train_rank(run)
    assert counts[5] in expected, counts


def test_resident_weights_are_not_gathered_again(tmp_path, llama, data):
    def check(name, resident, expected):
        spec = jobs.write_spec(tmp_path / name, llama, data, train=TRAIN, lora={"rank": 2})
        return jobs.forked(spec, f"zero.resident={resident}", work=partial(count_gathered, expected))

    adapter = 2 * 2 * (4 * (20 + 20) + 3 * (20 + 38))  # In its flat, 2 x 37 values take the room of 2 x 38.
    whole = oracle.load(llama).num_parameters()
    assert "all stay gathered" in check("auto", "auto", range(adapter, adapter + 1)).out
    assert "partitioned, and gathered" in check("strict", "false", range(3 * whole, 7 * whole)).out
