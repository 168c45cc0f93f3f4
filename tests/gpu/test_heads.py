"""Classifiers and encoder-decoders on every GPU of the machine, against plain loops on the CPU."""

import pytest

from tests.support import heads, jobs, tiny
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
