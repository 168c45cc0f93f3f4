"""Each check of `doctor --full` passes what is right, and fails on a planted fault."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.mistral import modeling_mistral
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from zlaunch.doctor import full, jobs, kernels
from zlaunch.doctor.rank import Usage
from zlaunch.doctor.stock import write_job
from zlaunch.doctor.training import Trained
from zlaunch.plan.hardware import Machine
from zlaunch.plan.memory import PROCESS, Memory
from zlaunch.tasks.language import loss, packing
from zlaunch.tasks.language.packing import RowMasks
from zlaunch.tasks.language.sampling import prefix_cache

GB = 10**9
NO_GPU = Machine(gpus=0, gpu_name="", gpu_memory=0, gpus_have_bf16=True, host_memory=16 * GB)
STEPS = [{"loss": 7.0, "grad_norm": 2.0, "seconds": 1.0}] * 4


@pytest.fixture
def job(tmp_path):
    return jobs.exact_job(tmp_path, NO_GPU, 2)


def checked(name, job):
    torch.manual_seed(0)
    return full.kernel(name, [kernels.KERNELS[name].check(job, torch.device("cpu"))])


def rows_that_leak(monkeypatch):
    stock = packing.packed_inputs
    monkeypatch.setattr(
        packing, "packed_inputs", lambda model, rows, on: stock(model, [rows[0] + rows[1], *rows[2:]], on)
    )


def window_too_wide(monkeypatch):
    stock = packing.packed_inputs

    def widened(model, *rest):
        if isinstance(model, modeling_mistral.MistralForCausalLM):
            model.config.sliding_window += 1
        return stock(model, *rest)

    monkeypatch.setattr(packing, "packed_inputs", widened)


def gradient_too_small(monkeypatch):
    monkeypatch.setattr(loss.LogitTransform, "slope", lambda *_: 0.9)


def last_chunk_repeats_the_first(monkeypatch):
    chunks = loss._chunks

    def wrong(*arguments):
        first, *others = chunks(*arguments)
        return [first, *((slice(0, len(raw)), raw, logits) for _, raw, logits in others)]

    monkeypatch.setattr(loss, "_chunks", wrong)


def decay_in_the_gradient(monkeypatch):
    monkeypatch.setattr(torch.optim, "AdamW", torch.optim.Adam)


def masks_without_offsets(monkeypatch):
    right = RowMasks.mask
    monkeypatch.setattr(RowMasks, "mask", lambda self, part, keys: right(self, slice(0, part.stop - part.start), keys))


def logsumexp_to_base_two(monkeypatch):
    right = prefix_cache.attention_with_logsumexp

    def wrong(*arguments):
        attended, logsumexp = right(*arguments)
        return attended, logsumexp / math.log(2)

    monkeypatch.setattr(prefix_cache, "attention_with_logsumexp", wrong)


def bias_ignored(monkeypatch):
    monkeypatch.setattr(prefix_cache.PrefixCache, "prompt_bias", lambda *_: None)


def experts_that_drift_in_16_bits(monkeypatch):
    right = Qwen3MoeExperts.forward
    monkeypatch.setattr(Qwen3MoeExperts, "forward", lambda self, x, *more: right(self, x, *more) * (4 / x.itemsize))


def scales_of_other_blocks(monkeypatch):
    from bitsandbytes import functional

    right = functional.dequantize_4bit

    def wrong(codes, state):
        state.absmax = state.absmax.roll(1)
        return right(codes, state)

    monkeypatch.setattr(functional, "dequantize_4bit", wrong)


@pytest.mark.parametrize(
    ("name", "plant"),
    [
        ("Attention", rows_that_leak),
        ("Attention", window_too_wide),
        ("Chunked loss", gradient_too_small),
        ("Chunked loss", last_chunk_repeats_the_first),
        ("Fused AdamW", decay_in_the_gradient),
        ("bitsandbytes", scales_of_other_blocks),
        ("Masks", masks_without_offsets),
        ("Sampling", logsumexp_to_base_two),
        ("Sampling", bias_ignored),
        ("Experts", experts_that_drift_in_16_bits),
    ],
)
def test_a_wrong_kernel_fails_even_within_the_limits_of_bf16(job, monkeypatch, name, plant):
    """test_full.py shows that the right ones pass."""
    plant(monkeypatch)
    result = checked(name, replace(job, precision="bf16"))

    assert (result.verdict, result.fix) == ("FAIL", kernels.KERNELS[name].fix)
    assert max(figure.value for figure in result.figures) > kernels.LIMITS["bf16"]


@pytest.mark.gpu
@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_gpus_attention_kernel_samples_rightly_at_each_width_of_a_head(job, precision):
    if precision == "bf16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with bf16")
    figures = kernels.sampling(replace(job, precision=precision), torch.device("cuda", 0))

    assert len(figures) >= len(kernels.HEADS)
    assert [figure for figure in figures if not figure.holds] == []


def test_a_wrong_liger_kernel_fails(job, monkeypatch):
    def wrong_norms(model):
        model.model.norm.variance_epsilon = 1

    monkeypatch.setattr(kernels, "liger_obstacle", lambda *_: None)
    monkeypatch.setattr(kernels, "use_liger", wrong_norms)

    assert checked("Liger", job).verdict == "FAIL"


@pytest.mark.parametrize("wrong", [0.2, math.inf])
def test_one_wrong_gpu_of_eight_is_named(wrong):
    answers = [[["bf16", wrong if rank == 5 else 0.002, 0.01, ""]] for rank in range(8)]
    result = full.kernel("Matmul", answers)

    assert (result.verdict, "on rank 5" in result.text) == ("FAIL", True)


def finished(job, update, metrics=STEPS, resumed_from=jobs.CHECKPOINT_STEP):
    """Leaves what a run would, whose weights all moved by `update`."""
    write_job(job)
    shutil.rmtree(job.run.path, ignore_errors=True)
    job.run.model.mkdir(parents=True)
    weights = load_file(job.model / "model.safetensors")
    save_file({name: tensor + update for name, tensor in weights.items()}, job.run.model / "model.safetensors")
    job.run.metrics.write_text("".join(json.dumps(step) + "\n" for step in metrics))
    job.run.summary.write_text(json.dumps({"resumed_from": resumed_from}))
    return job


@pytest.mark.parametrize(
    ("update", "last_step", "failing"),
    [
        (1e-3, {}, []),
        (1.05e-3, {}, ["error of the update"]),
        (math.nan, {}, ["error of the update"]),
        (1e-3, {"loss": 7.01}, ["error of loss"]),
        (1e-3, {"grad_norm": None}, ["error of grad_norm"]),
    ],
)
def test_parity_and_resume_fail_on_any_difference(job, update, last_step, failing):
    reference = Trained.by_zlaunch(finished(replace(job, name="reference"), 1e-3))
    finished(job, update, [*STEPS[:3], STEPS[3] | last_step])

    for result in (full.parity("Parity", job, reference), full.resume(job, reference)):
        assert [figure.name for figure in result.figures if not figure.holds] == failing
        assert result.verdict == ("FAIL" if failing else "ok")


def test_a_run_that_started_again_has_not_resumed(job):
    finished(job, 1e-3, resumed_from=0)

    assert full.resume(job, Trained.by_zlaunch(job)).verdict == "FAIL"


def test_a_large_job_must_start_as_the_plain_loop_does(job):
    job = finished(replace(job, precision="bf16"), 0)

    assert full.first_steps(job, STEPS).verdict == "ok"
    assert full.first_steps(job, [STEPS[0] | {"grad_norm": 1.8}, *STEPS[1:]]).verdict == "FAIL"


def test_speed_leaves_the_warm_up_out(job):
    finished(job, 0, [STEPS[0] | {"seconds": 60.0}] * 3 + STEPS[:1])

    assert "1.00 x" in full.speed(job, STEPS).text
    assert full.speed(job, [step | {"seconds": 0.5} for step in STEPS]).verdict == "note"


@pytest.mark.parametrize(
    ("over", "failing"),
    [
        ({}, []),
        ({"peak": 12 * GB}, ["a rank's peak"]),
        ({"allocated": 10.2 * GB}, ["its tensors"]),
        ({"host": 12 * GB}, ["RAM of all ranks"]),
    ],
)
def test_a_plan_below_any_peak_fails(job, over, failing):
    rank = {"weights": 10 * GB, "runtime": GB}
    host = {"optimizer": 20 * GB, "runtime": PROCESS}
    plan = Memory(rank, host, room=80 * GB, host_room=None, on_gpus=True, knows_activations=True, micro_batch_tokens=1)
    fitting = Usage(peak=10.5 * GB, host=9 * GB, allocated=9 * GB)
    result = full.memory(replace(job, device="cuda", offload=True), plan, [fitting, fitting._replace(**over)])

    assert [figure.name for figure in result.figures if not figure.holds] == failing
    assert result.verdict == ("FAIL" if failing else "ok")


@pytest.mark.parametrize(
    ("gpus", "memory", "has_bf16", "ram", "disk", "millions"),
    [
        (8, 85, True, 1000, 500, [1236, 1236, 1236]),
        (1, 25, True, 32, 500, [1236, 375, 375]),
        (1, 15.6, False, 13, 500, [1236, 375, 86]),
        (1, 85, True, 200, 5, [375, 375, 375]),
        (1, 2, True, 200, 500, [0, 0, 0]),
    ],
    ids=["8 x H100", "RTX 4090", "T4", "small disk", "no room"],
)
def test_the_measured_models_are_sized_to_the_machine(tmp_path, gpus, memory, has_bf16, ram, disk, millions):
    machine = replace(NO_GPU, gpus=gpus, gpu_memory=int(memory * GB), gpus_have_bf16=has_bf16, host_memory=ram * GB)
    usual = jobs.usual_job(jobs.exact_job(tmp_path, machine, gpus), machine)
    measured = jobs.measured_jobs(usual, machine, disk * GB)

    assert [round(job.shape.parameters / 1e6) for job in measured] == millions
    assert {job.precision for job in measured} == {"bf16" if has_bf16 else "fp16"}
