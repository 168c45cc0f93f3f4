"""Wan 2.2's two denoisers in one job. In the plain loop, the stock pipeline picks the denoiser by the timestep."""

import math

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.diffusion.test_parity import assert_equals_plain_loop
from tests.support import diffusion_oracle as oracle
from tests.support import jobs, pipelines, wan
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError
from zlaunch.job.plan import Planner
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import SpecFile
from zlaunch.tasks.diffusion.families import family_of
from zlaunch.tasks.diffusion.turns import Turns

HIGH, LOW = BOTH = ["transformer", "transformer_2"]
BATCHES = [[0, 1, 2, 3], [4], [0, 1, 2, 3], [4], [0, 1, 2, 3]]
ADAM = {"optimizer": "adamw", "learning_rate": 0.01, "epsilon": 1e-3, "weight_decay": 0.1, "steps": 5}
STOCK_LOSS = wan.loss()


@pytest.fixture(autouse=True)
def without_ftfy(monkeypatch):
    wan.mend_prompt_cleaning(monkeypatch)


def high_share(pipeline):
    table = diffusers.FlowMatchEulerDiscreteScheduler(shift=pipeline.scheduler.config.flow_shift)
    return (table.timesteps >= pipeline.config.boundary_ratio * 1000).double().mean().item()


def mean_loss(pipeline, rows, step, batch, denoiser):
    """By the recipe in docs/video.md."""
    share = high_share(pipeline)
    start, width = (0, share) if denoiser == HIGH else (share, 1 - share)

    def loss(pipeline, clip, caption, draws):
        draws.time = start + width * draws.time
        return STOCK_LOSS(pipeline, clip, caption, draws)

    return oracle.Loop(pipeline, loss, rows).mean_loss(step, batch)


def plain_loop(base, rows, trained):
    """AdamW passes over the weights that have no gradient. Returns the loop, and the turns."""
    pipeline = pipelines.load(base)
    loop, turns = oracle.Loop(pipeline, None, rows), []
    parameters = [one for name in trained for one in getattr(pipeline, name).parameters()]
    groups = [{"params": [one], "weight_decay": 0.1 * (one.ndim > 1)} for one in parameters]
    optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3)
    for step, batch in enumerate(BATCHES, 1):
        turns.append(trained[0] if step * (math.sqrt(5) - 1) / 2 % 1 < high_share(pipeline) else trained[-1])
        loss = mean_loss(pipeline, rows, step, batch, turns[-1])
        loss.backward(inputs=parameters)
        loop.losses.append(loss.item())
        loop.norms.append(
            torch.nn.utils.get_total_norm([one.grad for one in parameters if one.grad is not None]).item()
        )
        optimizer.step()
        optimizer.zero_grad()
    return loop, turns


def write_job(folder, base, kind="wan22", **sections):
    rows = wan.save_clips(folder / "data", kind, count=5)
    validation = wan.save_clips(folder / "held", kind, count=2, seed=20)
    keys = {"eval": str(folder / "held")}
    return wan.write_spec(folder, base, folder / "data", 3, keys, ADAM, **sections), rows, validation


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("wan22", ["zero.deepspeed=null"]),
        sweep("wan22_i2v", ["data.cache=false", "zero.offload=all", "train.gradient_checkpointing=true"]),
        sweep("wan22", ["zero.stage=2", "zero.deepspeed=null", "zero.resident=true", "train.micro_batch_size=1"]),
        pytest.param(
            "wan22", ["launch.device=cuda", "train.precision=fp32", "zero.deepspeed=null"], marks=pytest.mark.gpu
        ),
    ],
    ids=str,
)
def test_both_equal_the_plain_loop_and_resume_on_other_ranks(tmp_path, pipeline_of, kind, settings):
    """The checkpoint is from before the high-noise one's first turn. On GPUs, each rank's dry run has its own rows."""
    spec, rows, validation = write_job(tmp_path, pipeline_of(kind), kind)
    jobs.forked(spec, *settings, "train.steps=1", "launch.processes=1")
    job = jobs.forked(spec, *settings, f"launch.processes={'auto' if 'launch.device=cuda' in settings else 3}")

    loop, turns = plain_loop(pipeline_of(kind), rows, BOTH)
    assert job.column("denoiser") == turns == [LOW, HIGH, LOW, LOW, HIGH]
    assert_equals_plain_loop(job, loop)
    for line, turn in zip(job.metrics, turns, strict=True):
        assert {key: line[key] for key in line.keys() & {f"{HIGH}_loss", f"{LOW}_loss"}} == pytest.approx(
            {f"{turn}_loss": line["loss"]}
        )
    high, low = (mean_loss(loop.pipeline, validation, 0, [0, 1], name).item() for name in BOTH)
    share = high_share(loop.pipeline)
    expected = {f"eval_{HIGH}_loss": high, f"eval_{LOW}_loss": low, "eval_loss": share * high + (1 - share) * low}
    assert {key: job.metrics[-1][key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", [sweep(HIGH), sweep(LOW)])
def test_one_trains_alone_on_its_range(tmp_path, pipeline_of, name):
    spec, rows, validation = write_job(tmp_path, pipeline_of("wan22"))
    job = jobs.forked(spec, f"train.components={name}", "launch.processes=2")

    loop, _ = plain_loop(pipeline_of("wan22"), rows, [name])
    assert_equals_plain_loop(job, loop)
    expected = mean_loss(loop.pipeline, validation, 0, [0, 1], name).item()
    assert job.metrics[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("settings", [[], ["zero.offload=all"], ["zero.stage=2", "zero.resident=true"]], ids=str)
def test_the_modules_that_wan_keeps_in_fp32_train_beside_bf16(tmp_path, pipeline_of, settings):
    base = pipeline_of("wan22")
    spec, rows, _ = write_job(tmp_path, base)
    job = jobs.forked(spec, "train.precision=bf16", "launch.processes=2", "zero.deepspeed=null", *settings)

    loop, _ = plain_loop(base, rows, BOTH)
    assert job.column("loss") == pytest.approx(loop.losses, rel=0.02)
    for name in BOTH:
        old, new = (
            load_file(one / name / "diffusion_pytorch_model.safetensors") for one in (base, job.output / "model")
        )
        plain = getattr(loop.pipeline, name).state_dict()
        for key in ("blocks.1.scale_shift_table", "blocks.0.norm2.weight", "blocks.0.attn1.to_v.weight"):
            ours, theirs = ((one[key].float() - old[key]).flatten() for one in (new, plain))
            assert torch.cosine_similarity(ours, theirs, dim=0) > 0.95


def test_the_other_denoiser_is_loaded_only_for_samples_and_a_short_run_is_told(tmp_path, pipeline_of):
    spec, _, _ = write_job(tmp_path, pipeline_of("wan22"))
    alone, sampled, short = (
        Planner(spec, settings).forecast()
        for settings in ([f"train.components={LOW}"], [f"train.components={LOW}", "eval.prompts=a"], ["train.steps=1"])
    )

    assert HIGH not in alone.task.components and HIGH in sampled.task.components
    assert not alone.task.activations.guessed
    assert alone.task.described["Timesteps"] == "transformer_2 below 875 (100% of the steps)"
    assert [note for note in short.notes if "no step trains the transformer." in note]


def turns_of(tmp_path, base, *settings):
    spec = SpecFile(wan.write_spec(tmp_path, base, tmp_path), settings).spec
    family = family_of(PipelineFolder(base), spec)
    return family, Turns(family, BOTH, spec.train.seed)


@pytest.mark.parametrize(
    "settings", [["train.timestep_shift=12"], ["train.timestep_sampling=logit_normal", "train.logit_std=1.5"]], ids=str
)
def test_the_turns_leave_the_distribution_of_timesteps_as_it_is(tmp_path, pipeline_of, settings):
    family, turns = turns_of(tmp_path, pipeline_of("wan22"), *settings)
    uniform = torch.cat([torch.arange(100_000) / 100_000, torch.tensor([1 - 2**-24])])
    zeros = torch.zeros(len(uniform))
    whole = family.objective.add_noise(zeros, zeros, uniform).timesteps
    high, low = (turns.objective(name, None).add_noise(zeros, zeros, uniform).timesteps for name in BOTH)

    assert low.max() < 875 <= high.min()
    is_high = np.array([turns.of_step(step) == HIGH for step in range(1, 1001)])
    share = (whole >= 875).double().mean().item()
    assert abs(is_high.cumsum() - share * np.arange(1, 1001)).max() < 3
    for level in range(0, 1000, 25):
        above = [(one >= level).double().mean().item() for one in (whole, high, low)]
        assert above[0] == pytest.approx(share * above[1] + (1 - share) * above[2], abs=1e-4)


def test_a_denoiser_with_no_timestep_and_a_training_adapter_are_refused(tmp_path, pipeline_of):
    with pytest.raises(UsageError, match="no timestep is drawn on the transformer_2's side"):
        turns_of(tmp_path, pipeline_of("wan22"), "train.timestep_shift=10000")
    spec, _, _ = write_job(tmp_path, pipeline_of("wan22"))
    with pytest.raises(UsageError, match="it fits one denoiser"):
        jobs.prepared(spec, f"model.training_adapter={tmp_path}")
