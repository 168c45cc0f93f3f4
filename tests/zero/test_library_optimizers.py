"""8-bit AdamW, Lion, Prodigy and Muon, against their libraries' own in a plain loop over whole weights."""

import copy
from importlib import import_module

import bitsandbytes
import pytest
import torch
import yaml
from torch import nn

from tests.rehearse.test_rehearse import rehearsed
from tests.support import jobs, oracle, pipelines, tiny
from tests.support.files import tensors_in
from tests.support.rescue import exported, problems
from tests.support.sweeps import each, sweep
from tests.zero import known_gradients as known
from zlaunch.registry import OPTIMIZERS
from zlaunch.tensors.checkpoint import Checkpoint
from zlaunch.tensors.reader import PRECISIONS
from zlaunch.training.loop import train_rank

STEPS, RESUMED_AT, CLIP, DECAY, EMA = 12, 7, 1.5, 0.5, 0.5
BETAS, EPSILON = (0.8, 0.95), 1e-3
NAMES = ["adamw_8bit", "lion", "prodigy", "muon"]


class Together:
    def __init__(self, *optimizers):
        self._optimizers = optimizers
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def step(self):
        for optimizer in self._optimizers:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self._optimizers:
            optimizer.zero_grad()


def library(name):
    """A machine that is borrowed for the GPU tests may lack an extra, and must still collect this file."""
    return pytest.importorskip(OPTIMIZERS[name].package.replace("-", "_") or "torch")


def stock(name, groups, is_hidden, is_embedding, **settings):
    """Each group has one weight. A stack of matrices is several to Muon, which takes nothing else."""
    if name == "lion":
        return library(name).Lion(groups, betas=settings.get("betas", (0.9, 0.99)))
    if name == "prodigy":
        return library(name).Prodigy(groups, **settings)
    if name == "adamw":
        return torch.optim.AdamW(groups, **settings)
    if name == "adamw_8bit":
        wide = bitsandbytes.optim.AdamW32bit([group for group in groups if is_embedding(group["name"])], **settings)
        narrow = bitsandbytes.optim.AdamW8bit([one for one in groups if not is_embedding(one["name"])], **settings)
        return Together(wide, narrow)
    muon = torch.optim.Muon([group for group in groups if is_hidden(group["name"])], adjust_lr_fn="match_rms_adamw")
    return Together(muon, torch.optim.AdamW([group for group in groups if not is_hidden(group["name"])], **settings))


def rates_of(name):
    return {"body": 4.0, "side": 4.0} if name == "prodigy" else {"body": 0.01, "side": 0.003}


def plain_loop(name, device, dtype):
    """The losses with weights cast to `dtype`, the weights, their EMA and the optimizer."""
    models = nn.ModuleDict(known.models()).to(device)
    weights = {name: weight.data for name, weight in models.named_parameters()}
    parts = {key: list(weight) if name == "muon" and "experts" in key else [weight] for key, weight in weights.items()}
    groups = [
        {"params": parts[key], "name": key, "weight_decay": DECAY * (one.ndim > 1)} for key, one in weights.items()
    ]
    optimizer = stock(name, groups, known.HIDDEN.__contains__, "body.table.weight".__eq__, betas=BETAS, eps=EPSILON)
    losses, ema, updates = [], {key: weight.clone() for key, weight in weights.items()}, 0
    for step in range(1, STEPS + 1):
        if step == known.OVERFLOWING_STEP:
            continue
        losses.append(known.loss_of(copy.deepcopy(models).to(dtype), step).item())
        for key, weight in weights.items():
            for part, values in zip(parts[key], known.gradient(weight.shape, step).chunk(len(parts[key])), strict=True):
                part.grad = values.reshape(part.shape).to(device, copy=True)
        torch.nn.utils.clip_grad_norm_([part for some in parts.values() for part in some], CLIP)
        for group in optimizer.param_groups:
            group["lr"] = rates_of(name)[group["name"].partition(".")[0]] * min(1, updates / 2)
        optimizer.step()
        updates += 1
        ema = {key: ema[key].lerp(weight, 1 - EMA) for key, weight in weights.items()}
    return losses, weights, ema, optimizer


def known_spec(folder, name, device="cpu"):
    train = {
        "optimizer": name, "betas": list(BETAS), "max_grad_norm": CLIP, "weight_decay": DECAY, "warmup_steps": 2,
        "schedule": "constant", "batch_size": 4, "ema": EMA, "ema_warmup": False, "precision": "fp32",
    }  # fmt: skip
    train |= {} if name == "lion" else {"epsilon": EPSILON}
    train |= {"learning_rate": rates_of(name)["body"] if name == "prodigy" else rates_of(name)}
    spec = {"task": f"{known.__file__}:KnownGradients", "output": str(folder / "run"), "train": train}
    folder.mkdir(exist_ok=True)
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec | {"launch": {"device": device}}))
    return folder / "spec.yaml"


def train_in_short_parts(run):
    if run.stored_record()["spec"]["train"]["optimizer"] == "prodigy":
        import_module("zlaunch.zero.prodigy").OPTIMIZER_SLICE = 1000
    train_rank(run)


def leg(spec, steps, ranks, overrides):
    settings = [f"train.steps={steps}", f"launch.processes={ranks}", *overrides.split()]
    job = jobs.forked(spec, *settings, work=train_in_short_parts)
    return job, Checkpoint(job.output / f"checkpoints/step-{steps}")


def assert_equals_the_library(folder, name, ranks, overrides, device="cpu"):
    library(name)
    spec = known_spec(folder, name, device)
    leg(spec, RESUMED_AT, ranks[0], overrides)
    job, checkpoint = leg(spec, STEPS, ranks[1], overrides)

    losses, weights, ema, optimizer = plain_loop(name, device, PRECISIONS[checkpoint.run.spec["train"]["precision"]])
    assert job.summary["resumed_from"] == RESUMED_AT
    norms = [norm for norm in job.column("grad_norm") if norm]
    assert min(norms) < CLIP < max(norms), "the limit must bind in some steps, or these optimizers would not see it"
    applied = [line["loss"] for line in job.metrics if line["step"] != known.OVERFLOWING_STEP]
    assert applied == pytest.approx(losses, rel=2e-2 if name == "adamw_8bit" else 1e-3, abs=1e-3)
    start = dict(nn.ModuleDict(known.models()).named_parameters())
    for kind, expected in (("weights", weights), ("ema", ema)):
        for key, values in checkpoint.result(kind):
            has_other_blocks = name == "adamw_8bit" and max(ranks) > 1 and ("odd" in key or "zero.stage" in overrides)
            error = (values - expected[key].cpu()).norm() / (expected[key].cpu() - start[key]).norm()
            assert error < (0.05 if has_other_blocks else 1e-4), f"the {kind} of {key}"
    if name == "prodigy":
        assert checkpoint.manifest.counters.optimizer["d"] == pytest.approx(optimizer.param_groups[0]["d"], rel=1e-4)
        assert job.metrics[-1]["estimated_rate"] == checkpoint.manifest.counters.optimizer["d"]
        assert optimizer.param_groups[0]["d"] > 1e-4, "it must have left its first guess"


SUB_GROUPS = "zero.deepspeed.sub_group_size=3000"
LAYOUTS = {
    "stage 3": ((1, 3), SUB_GROUPS),
    "stage 2": ((3, 2), "zero.stage=2 train.precision=fp16"),
    "stage 1": ((2, 3), "zero.stage=1 train.precision=bf16"),
    "offloaded": ((3, 1), f"zero.offload=all train.precision=bf16 {SUB_GROUPS}"),
    "stage 2, offloaded": ((2, 3), "zero.stage=2 zero.offload=optimizer"),
    "resident": ((3, 3), f"zero.resident=true train.precision=fp16 {SUB_GROUPS}"),
}


def cases(names, layouts, always):
    every = [(name, layout) for name in names for layout in layouts]
    return [case if case in always else sweep(*case) for case in every]


@pytest.mark.parametrize(("name", "layout"), cases([*NAMES, "adamw"], LAYOUTS, [(name, "stage 3") for name in NAMES]))
def test_it_equals_the_library_across_an_overflow_and_a_resume_on_other_ranks(tmp_path, name, layout):
    assert_equals_the_library(tmp_path, name, *LAYOUTS[layout])


GPU_LAYOUTS = {
    "stage 3": ((2, 1), f"train.precision=bf16 {SUB_GROUPS}"),
    "offloaded": ((1, 2), f"train.precision=bf16 zero.offload=optimizer {SUB_GROUPS}"),
    "stage 2": ((1, 2), "train.precision=fp16 zero.stage=2"),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "layout"),
    cases(NAMES, GPU_LAYOUTS, [("adamw_8bit", "stage 3"), ("prodigy", "offloaded"), ("muon", "stage 2")]),
)
def test_it_equals_the_library_on_gpus(tmp_path, name, layout):
    assert_equals_the_library(tmp_path, name, *GPU_LAYOUTS[layout], device="cuda")


@pytest.mark.parametrize("name", [sweep(name) for name in NAMES])
def test_a_language_model_follows_the_library(tmp_path, tied_llama, data, rows, name):
    """Muon computes in bf16, and Lion takes signs, so both magnify the rounding of real gradients."""
    rate = 1.0 if name == "prodigy" else 1e-3
    train = {"optimizer": name, "learning_rate": rate, "steps": 6}
    job = jobs.forked(jobs.write_spec(tmp_path, tied_llama, data, 3, train=train))

    names = [name for name, _ in oracle.load(tied_llama).named_parameters()]

    def optimizer(parameters):
        groups = [{"params": [one], "name": key, "weight_decay": 0} for key, one in zip(names, parameters, strict=True)]
        return stock(name, groups, lambda key: "proj" in key, lambda key: "embed" in key)

    expected = oracle.train(tied_llama, [rows[:4], rows[4:]] * 3, [rate] * 6, 1, optimizer=optimizer)
    assert job.column("loss") == pytest.approx(expected.losses, rel=1e-3 if name == "muon" else 1e-5)
    flat = torch.nn.utils.parameters_to_vector
    start, got = (flat(oracle.load(folder).parameters()) for folder in (tied_llama, job.output / "model"))
    wanted = flat(expected.model.parameters())
    assert (got - wanted).norm() < 0.03 * (wanted - start).norm()


@pytest.mark.parametrize("name", each(NAMES, always=["prodigy"]))
def test_a_lora_with_new_tokens_trains_them_all_and_its_checkpoint_exports(tmp_path, llama, name):
    """The new tokens' rows have a rate of their own, which Prodigy would not take."""
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": "a<new>", "completion": "<new>b"}] * 4)
    train = {"optimizer": name, "learning_rate": None, "steps": 2}
    spec = jobs.write_spec(tmp_path, llama, data, train=train, lora={"rank": 3}, checkpoint={"every": 1})
    job = jobs.forked(spec, "model.add_tokens=<new>")

    first, second = (dict(Checkpoint(job.output / f"checkpoints/step-{step}").result()) for step in (1, 2))
    assert any("token" in key for key in first)
    assert all(not torch.equal(first[key], second[key]) for key in first if "lora_A" not in key)
    assert not problems(job.output / "checkpoints/step-2")
    exported(job.output / "checkpoints/step-2", tmp_path / "exported")
    torch.testing.assert_close(tensors_in(tmp_path / "exported"), tensors_in(job.output / "model"), atol=0, rtol=0)


@pytest.mark.parametrize("name", [sweep(name) for name in NAMES])
def test_a_unet_and_its_text_encoder_train_alike_on_one_rank_and_three(tmp_path, pipeline_of, name):
    pipelines.save_images(tmp_path / "images", [(16, 16)] * 4)
    train = {"optimizer": name, "learning_rate": None, "steps": 4, "components": ["unet", "text_encoder"]}
    one, three = (
        jobs.forked(
            pipelines.write_spec(tmp_path / str(ranks), pipeline_of("sd2"), tmp_path / "images", ranks, {}, train)
        )
        for ranks in (1, 3)
    )

    assert three.column("loss") == pytest.approx(one.column("loss"), rel=1e-4)


@pytest.mark.parametrize("name", [sweep(name) for name in NAMES])
def test_a_rehearsal_finds_the_resumed_run_equal_to_the_uninterrupted(tmp_path, data, name):
    base = tiny.save_model(tmp_path / "base", hidden_size=96, intermediate_size=131)
    spec = jobs.write_spec(tmp_path, base, data, train={"optimizer": name, "learning_rate": None})

    assert "Reloaded" in rehearsed(spec)
