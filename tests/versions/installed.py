"""The command that pip installed. Only `make test-versions` runs this file."""

import sys
from pathlib import Path

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.support import jobs, oracle


def test_a_lora_on_two_ranks_equals_the_plain_loop(tmp_path, llama, data, rows):
    spec = jobs.write_spec(tmp_path, llama, data, lora={"rank": 3}, train={"max_grad_norm": 1.0})
    job = jobs.command(
        spec, "zero.resident=true", "report_to=[tensorboard]", program=[Path(sys.executable).with_name("zlaunch")]
    )
    assert (job.status, job.err) == (0, "")

    expected = oracle.train(llama, [rows[:4], rows[4:]], [0.1] * 2, 1, {"r": 3, "lora_alpha": 6})
    trained = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), job.output / "model")
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    oracle.assert_same_weights(trained.merge_and_unload(), expected.model.merge_and_unload())
    assert "2 on the CPU (gloo), ZeRO-3" in job.out
    assert "<svg" in (job.output / "report.html").read_text()
    assert list(job.output.rglob("events.out.tfevents.*"))
