"""`task: distill` on every GPU of the machine, against a plain loop on the CPU."""

import pytest

from tests.support import jobs, oracle, tiny, trl_oracle
from tests.support.sweeps import sweep
from tests.tasks.test_distill import CAPPED, ROWS, WIDER, plain_training, write_spec

pytestmark = pytest.mark.gpu

ON_GPUS = {"device": "cuda", "processes": "auto"}


@pytest.mark.parametrize(
    ("has_lora", "settings"),
    [
        (False, "train.precision=auto"),
        sweep(False, "train.precision=fp32 zero.offload=all train.gradient_checkpointing=true"),
        sweep(False, "train.precision=fp16 zero.resident=auto train.packing=false"),
        sweep(True, "train.precision=fp32 train.gradient_checkpointing=true zero.offload_activations=true"),
        sweep(True, "train.precision=fp16 zero.offload=all launch.processes=1"),
        sweep(True, "train.precision=auto distill.quantize=int8 zero.resident=0.5"),
    ],
)
def test_it_equals_the_plain_loop(tmp_path, tied_llama, has_lora, settings):
    teacher = tiny.save_model(tmp_path / "teacher", **CAPPED)
    distill = {"kl": 0.5, "temperature": 2, "kl_weight": 9, "ce_weight": 0.1}
    lora = {"rank": 3} if has_lora else None
    spec = write_spec(tmp_path, tied_llama, teacher, distill=distill, lora=lora, launch=ON_GPUS)
    job = jobs.forked(spec, "zero.deepspeed=null", *settings.split())

    model = trl_oracle.with_lora(oracle.load(tied_llama)) if lora else oracle.load(tied_llama)
    lines = plain_training(model, oracle.load(teacher), [ROWS[:4], ROWS[4:]], **distill)
    for name in ("loss", "kl", "grad_norm"):
        wanted = [line[name] for line in lines]
        assert job.column(name) == pytest.approx(wanted, rel=1e-4 if "fp32" in settings else 0.03), name


@pytest.mark.parametrize("share", [sweep(0.5), sweep(1)])
def test_the_student_writes_the_same_answers_on_any_number_of_gpus(tmp_path, llama, share):
    teacher = tiny.save_model(tmp_path / "teacher", **WIDER)
    keys = {"distill": {"on_policy": share, "max_new_tokens": 4}, "train": {"precision": "fp32"}, "launch": ON_GPUS}
    job = jobs.forked(write_spec(tmp_path / "all", llama, teacher, **keys), "zero.deepspeed=null")
    alone = jobs.forked(write_spec(tmp_path / "one", llama, teacher, **keys), "launch.processes=1")
    assert job.column("loss") == pytest.approx(alone.column("loss"), rel=1e-4)
