"""`zlaunch eval` computes with the quantized weights that a run trained on."""

import pytest

from tests.support import jobs, quantized, tiny

pytestmark = pytest.mark.sweep


def assert_has_the_runs_loss(evaluated, folder, base, data, *trained_with):
    keys = {"data_keys": {"eval": 3}, "lora": {"rank": 3}, "eval": {"max_new_tokens": 1}}
    spec = jobs.write_spec(folder, base, data, ranks=1, **keys)
    job = jobs.forked(spec, *trained_with)
    (measures,) = evaluated(spec, job.output)["models"].values()
    assert measures["loss"] == pytest.approx(job.summary["eval_loss"], rel=1e-5)


def test_on_stored_experts_that_transformers_cannot_load(tmp_path, data, evaluated):
    assert_has_the_runs_loss(evaluated, tmp_path, quantized.save_stored(tmp_path, "nf4 experts")[0], data)


def test_experts_that_the_run_spared_stay_whole(tmp_path, data, evaluated):
    base = tiny.save_model(tmp_path / "base", "qwen3_moe", **quantized.EXPERTS)
    assert_has_the_runs_loss(evaluated, tmp_path, base, data, "model.quantize=nf4", "model.quantize_experts=false")
