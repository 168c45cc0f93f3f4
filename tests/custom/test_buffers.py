"""Buffers that training changes are saved, restored and exported."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import faults, jobs, oracle, tiny
from tests.support.files import flip_a_bit, tensors_in
from tests.support.rescue import exported, problems
from tests.support.sweeps import sweep
from zlaunch.errors import Stopped
from zlaunch.tensors.checkpoint import Checkpoint, write_manifest

# Beside BatchNorm: a random constant, a buffer that is replaced, one that grows, one that appears late and one that is
# not persistent. The loss also depends on a buffer of a model that does not train.
MODELS = """
import torch, zlaunch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))
        self.register_buffer("projection", torch.randn(1, 3))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("first", None)
        self.register_buffer("scratch", torch.zeros(1), persistent=False)

    def forward(self, numbers):
        if self.training:
            self.scale = 0.9 * self.scale + 0.1 * numbers.mean()
            self.seen = torch.cat([self.seen, numbers])
            self.first = numbers[0].clone() if self.first is None else self.first
            self.scratch += 1
        return self.layers((numbers[:, None] @ self.projection).sin()) * self.scale

def build():
    torch.manual_seed(0)
    clock = nn.Module()
    clock.register_buffer("ticks", torch.zeros(()))
    return {"clock": clock, "net": Net()}

def loss_of(models, numbers):
    models["clock"].ticks += 0.1
    return (models["net"](torch.tensor(numbers)) - models["clock"].ticks).square().sum()

NUMBERS = [0.3 * number for number in range(12)]

class Mine(zlaunch.CustomTask):
    def models(self):
        self.both = build()
        return self.both

    def data(self, rows):
        return NUMBERS

    def loss(self, batch, device):
        return loss_of(self.both, batch.examples)
"""
REMOTE_MODEL = """
import torch
from transformers import LlamaForCausalLM

class RemoteModel(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm = torch.nn.Sequential(self.model.norm, Statistics(config.hidden_size))
        self.post_init()

class Statistics(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.batch_norm = torch.nn.BatchNorm1d(width)
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, hidden):
        self.calls += self.training
        return self.batch_norm(hidden.transpose(1, 2)).transpose(1, 2)
"""


@pytest.fixture
def spec(tmp_path, llama, data):
    (tmp_path / "mine.py").write_text(MODELS)
    train = {"max_grad_norm": 0, "batch_size": 12, "learning_rate": 0.01, "steps": 3}
    return jobs.write_spec(tmp_path, llama, data, task=f"{tmp_path}/mine.py:Mine", train=train)


def plain_loop(steps, micro_batch_size=12, stepper=torch.optim.SGD):
    exec(MODELS, scope := {})
    models = scope["build"]()
    optimizer = stepper(models["net"].parameters(), lr=0.01)
    for _ in range(steps):
        for start in range(0, 12, micro_batch_size):
            (scope["loss_of"](models, scope["NUMBERS"][start : start + micro_batch_size]) / 12).backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(models["net"].state_dict())


def test_a_run_that_is_stopped_within_a_step_ends_as_the_plain_loop(tmp_path, spec):
    settings = ["launch.processes=1", "train.micro_batch_size=6"]
    in_third_micro_batch = faults.at_call("zlaunch.models.component:Root.forward", 3, faults.ask_to_stop)
    assert isinstance(jobs.failure(spec, *settings, work=in_third_micro_batch), Stopped)
    early = exported(tmp_path / "run/checkpoints/step-1", tmp_path / "early")
    job = jobs.forked(spec, *settings)

    torch.testing.assert_close(tensors_in(early), plain_loop(1, 6))
    torch.testing.assert_close(tensors_in(job.output / "model"), plain_loop(3, 6))


@pytest.mark.sweep
def test_a_failed_write_within_a_step_saves_the_buffers_of_the_step_before(tmp_path, spec):
    """Step 2's line is written after the first micro-batch of step 3."""
    at_line_2 = faults.at_call("zlaunch.run.metrics:append_line", 2, faults.full_disk)
    assert "No space left" in str(jobs.failure(spec, "launch.processes=1", "train.micro_batch_size=6", work=at_line_2))

    saved = exported(tmp_path / "run/checkpoints/step-2", tmp_path / "saved")
    torch.testing.assert_close(tensors_in(saved), plain_loop(2, 6))


def test_a_step_that_overflows_leaves_the_statistics_alone(tmp_path, spec):
    spoilt = MODELS.replace("self.both, batch.examples", "self.both, [torch.nan] * 2 if batch.step == 2 else NUMBERS")
    (tmp_path / "mine.py").write_text(spoilt)
    job = jobs.forked(spec, "launch.processes=1")

    assert job.summary["skipped_steps"] == 1
    torch.testing.assert_close(tensors_in(job.output / "model"), plain_loop(2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_adamw_the_device_puts_them_back(tmp_path, spec, device):
    """The host then learns of the overflow only after the next forward pass."""
    on_device = "torch.tensor(numbers).to(models['clock'].ticks, non_blocking=True)"
    spoilt = MODELS.replace("self.both, batch.examples", "self.both, [torch.nan] * 2 if batch.step == 2 else NUMBERS")
    (tmp_path / "mine.py").write_text(spoilt.replace("torch.tensor(numbers)", on_device))
    adamw = ["train.optimizer=adamw", "train.weight_decay=0", "train.epsilon=1e-2", "train.precision=fp32"]
    job = jobs.forked(spec, "launch.processes=1", f"launch.device={device}", *adamw)

    assert job.summary["skipped_steps"] == 1
    expected = plain_loop(2, stepper=partial(torch.optim.Adam, eps=1e-2))
    torch.testing.assert_close(tensors_in(job.output / "model"), expected)


def test_each_rank_gets_its_own_back_and_other_ranks_get_rank_0s(tmp_path, spec):
    unbroken = jobs.forked(spec, f"output={tmp_path / 'unbroken'}")
    expected = tensors_in(unbroken.output / "model")
    jobs.forked(spec, "train.steps=1")
    job = jobs.forked(spec)
    assert (job.column("loss"), expected["layers.1.num_batches_tracked"]) == (unbroken.column("loss"), 3)
    torch.testing.assert_close(tensors_in(job.output / "model"), expected, atol=0, rtol=0)

    # Exporting a finished run again once reset its statistics.
    jobs.forked(spec, "launch.processes=3", "export.dtype=fp32")
    checkpoint = job.output / "checkpoints/step-3"
    for folder in (job.output / "model", exported(checkpoint, tmp_path / "again")):
        torch.testing.assert_close(tensors_in(folder), expected, atol=0, rtol=0)

    # Releases that know no buffers would take another kind of file for damage.
    assert json.loads((checkpoint / "manifest.json").read_text())["kinds"] == ["weights"]
    flip_a_bit(checkpoint / "buffers-0.safetensors")
    assert "buffers-0.safetensors does not match its checksum" in problems(checkpoint)


def test_a_checkpoint_from_before_buffers_were_saved_says_so(spec):
    job = jobs.forked(spec, *(settings := ["launch.processes=1", "train.steps=1"]))
    manifest = Checkpoint(folder := job.output / "checkpoints/step-1").manifest
    del manifest.files["buffers-0.safetensors"]
    write_manifest(folder, manifest)

    assert "from before buffers were saved" in jobs.forked(spec, *settings, "export.dtype=fp32").out


LORAS = {
    "full": None,
    "whole": {"targets": ["q_proj"], "also_train": ["model.norm"]},
    "frozen": {"targets": ["q_proj"]},
}


@pytest.mark.parametrize("lora", LORAS.values(), ids=LORAS)
def test_a_loaded_model_saves_what_changed_and_keeps_batch_norms_statistics(tmp_path, data, lora):
    base, trust = tiny.save_model(tmp_path / "base"), {"trust_remote_code": True}
    (base / "remote.py").write_text(REMOTE_MODEL)
    config = tiny.config(auto_map={"AutoModelForCausalLM": "remote.RemoteModel"}, name_or_path=str(base))
    AutoModelForCausalLM.from_config(config, **trust).save_pretrained(base)
    spec = jobs.write_spec(tmp_path, base, data, 1, model_keys=trust, lora=lora)
    jobs.forked(spec, "train.steps=1")
    job = jobs.forked(spec, "train.steps=3")

    saved = tensors_in(job.output / "model")
    again = exported(job.output / "checkpoints/step-3", tmp_path / "again", **trust)
    torch.testing.assert_close(tensors_in(again), saved, atol=0, rtol=0)
    loaded = [oracle.load(again, lora and base, **trust)]
    if lora:
        loaded.append(oracle.load(exported(again, tmp_path / "merged", merge=True, base=base, **trust), **trust))
    for model in loaded:
        assert statistics_of(model).calls == 3
        mean = load_file(base / "model.safetensors")["model.norm.1.batch_norm.running_mean"]
        assert statistics_of(model).batch_norm.running_mean.equal(mean)
        torch.testing.assert_close(oracle.logits(model), oracle.logits(loaded[0]))
    if lora:
        further = jobs.forked(spec, "train.steps=2", f"lora={{init: {again}}}", f"output={tmp_path / 'further'}")
        assert statistics_of(oracle.load(further.output / "model", base, **trust)).calls == 5


def statistics_of(model):
    """Where peft has wrapped it, the copy that trains comes last."""
    return [module for module in model.modules() if type(module).__name__ == "Statistics"][-1]


SHIFTING = """
import torch, zlaunch
from diffusers import SD3Transformer2DModel

class Shifting(zlaunch.CustomTask):
    def models(self):
        self.model = self.load(SD3Transformer2DModel, self.spec.model.path, subfolder="transformer")
        return {"transformer": self.model}

    def loss(self, batch, device):
        config = self.model.config
        self.model.pos_embed.pos_embed += self.spec.options["shift"]
        latents = torch.ones(1, config.in_channels, 4, 4)
        text, pooled = torch.ones(1, 3, config.joint_attention_dim), torch.ones(1, config.pooled_projection_dim)
        return self.model(latents, text, pooled, torch.ones(1)).sample.square().mean()
"""


@pytest.mark.parametrize("shift", [1, sweep(0)])
def test_a_changed_buffer_that_a_lora_of_diffusers_cannot_hold_is_named(tmp_path, pipeline_of, data, shift):
    (tmp_path / "mine.py").write_text(SHIFTING)
    keys = {"task": f"{tmp_path}/mine.py:Shifting", "options": {"shift": shift}, "lora": {"targets": ["to_q"]}}
    job = jobs.forked(jobs.write_spec(tmp_path, pipeline_of("sd3"), data, 1, train={"steps": 1}, **keys))

    assert ("changed the buffers pos_embed.pos_embed" in job.out) == bool(shift)
