"""Classifiers, reward models and encoder-decoders on every GPU of the machine, against plain loops on the CPU."""

import pytest
import trl

from tests.support import heads, jobs, rewarding, tiny, trl_oracle
from tests.support.sweeps import sweep

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "has_lora", "settings"),
    [
        ("distilbert", True, "train.precision=fp16"),
        ("flan-t5", False, "train.precision=fp32 zero.offload=all train.gradient_checkpointing=true"),
        sweep("llama", False, "train.precision=fp32"),
        sweep("roberta", False, "train.precision=auto zero.resident=auto zero.stage=2"),
        sweep("t5", True, "train.precision=auto"),
        sweep("bart", False, "train.precision=auto"),
    ],
)
def test_the_result_is_the_plain_loops(tmp_path, name, has_lora, settings):
    base = heads.save_base(tmp_path / "base", name)
    classifies = heads.BASES[name][1] != "Seq2SeqLM"
    rows = heads.labelled(7) if classifies else tiny.rows(7)
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    held_out = tiny.save_rows(tmp_path / "held.jsonl", rows[:3])
    spec = jobs.write_spec(
        tmp_path, base, data, task="classify" if classifies else "sft", lora={"rank": 3} if has_lora else None,
        launch={"device": "cuda", "processes": "auto"}, data_keys={"eval": str(held_out)},
        eval={"prompts": ["a"]} | ({} if classifies else {"max_new_tokens": 2}),
    )  # fmt: skip
    job = jobs.forked(spec, "zero.deepspeed=null", *settings.split())

    lora = {"task_type": "SEQ_CLS" if classifies else "SEQ_2_SEQ_LM"} if has_lora else None
    expected = heads.train(base, [rows[:4], rows[4:]], lora)
    tolerance = 1e-4 if "fp32" in settings else 5e-2
    assert job.column("loss") == pytest.approx(expected.losses, rel=tolerance)
    heads.assert_same_logits(heads.loaded(job.summary["results"][0])[0], expected.model, base, rows, tolerance)


@pytest.mark.parametrize(
    ("has_lora", "settings"),
    [
        (True, "train.precision=auto zero.offload_activations=true train.gradient_checkpointing=true"),
        sweep(False, "train.precision=fp16"),
        sweep(False, "train.precision=fp32 zero.offload=all"),
    ],
)
def test_a_reward_model_trains_as_trls(tmp_path, llama, has_lora, settings):
    rows = [row | {"margin": 0.5} for row in rewarding.pairs(7)]
    spec = rewarding.spec_of(
        tmp_path, llama, rows, lora={"rank": 3} if has_lora else None, launch={"device": "cuda", "processes": "auto"},
        data_keys={"eval": str(tiny.save_rows(tmp_path / "held.jsonl", rows[:3]))}, eval={"prompts": ["a"]},
    )  # fmt: skip
    job = jobs.forked(spec, "zero.deepspeed=null", *settings.split())

    model = rewarding.with_new_head(llama)
    model = trl_oracle.with_lora(model, task_type="SEQ_CLS") if has_lora else model
    theirs = trl_oracle.train(trl.RewardTrainer, trl.RewardConfig, tmp_path, model, rows, max_steps=2)
    assert job.column("loss") == pytest.approx(theirs.column("loss"), rel=1e-4 if "fp32" in settings else 5e-2)
