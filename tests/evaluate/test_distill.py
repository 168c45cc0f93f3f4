"""`zlaunch eval` of a student."""

import pytest

from tests.support import jobs, tiny
from tests.support.sweeps import sweep
from tests.tasks.test_distill import BARE, WIDER, write_spec


@pytest.mark.parametrize(
    ("distill", "lora"), [sweep({}, None), sweep({"on_policy": 1, "max_new_tokens": 4}, {"rank": 3})]
)
def test_it_measures_against_the_teacher_as_the_run_did(tmp_path, llama, evaluated, distill, lora):
    teacher = tiny.save_model(tmp_path / "teacher", **WIDER)
    keys = {"distill": distill, "lora": lora, "data": BARE | {"eval": 3}, "eval": {"max_new_tokens": 2}}
    spec = write_spec(tmp_path, llama, teacher, ranks=1, **keys)
    job = jobs.forked(spec)

    report = evaluated(spec, "base", job.output)
    assert report["models"]["base"]["loss"] == pytest.approx(job.summary["eval_loss_before"], rel=1e-4)
    for name in ("loss", "kl", "agreement"):
        assert report[name] == pytest.approx(job.metrics[-1][f"eval_{name}"], rel=1e-4)
    assert (report["token_accuracy"] is None) == bool(distill)
