"""Two models that train in turns. Assertions inside `work` run on every rank."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.support import jobs, oracle
from tests.support.sweeps import sweep
from tests.zero.test_engine import begin
from zlaunch.models.component import Component, make_placeholder
from zlaunch.tensors.reader import PRECISIONS

TURNS = "ababbaab"
RATE = 0.01
DECAY = 0.1
CLIP = 0.2
EMA = 0.5


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(67, 67) for _ in range(3))  # large enough for 8-bit moments
        self.out = nn.Linear(67, 3)
        self.gain = nn.Parameter(torch.rand(67) + 0.5)  # It is stored and kept in fp32.

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden).tanh()
        return self.out((hidden * self.gain).to(hidden.dtype))


def two_stacks(dtype=torch.float32):
    torch.manual_seed(0)
    return {name: Stack().to(dtype) for name in "ab"}


def unloaded(model, stored):
    make_placeholder(model.gain, torch.float32)
    return Component(model, {model.gain: "gain"}, {"gain": stored.gain.detach().clone()}.__getitem__)


def loss_of(model, step, rank, part):
    values = torch.randn(2, 67, generator=torch.Generator().manual_seed(100 * step + 10 * rank + part))
    return model(values.to(model.out.weight.dtype)).float().square().mean()


def plain_optimizer(name, models):
    parameters = list(nn.ModuleDict(models).parameters())
    groups = [
        {"params": [one for one in parameters if (one.ndim > 1) == decays], "weight_decay": DECAY * decays}
        for decays in (True, False)
    ]
    if name == "prodigy":
        return pytest.importorskip("prodigyopt").Prodigy(groups, lr=1)
    if name == "lion":
        return pytest.importorskip("lion_pytorch").Lion(groups, lr=RATE)
    return torch.optim.AdamW(groups, lr=RATE, eps=1e-4) if name == "adamw" else None


def train_in_turns(run):
    engine, spec = begin(run)
    name = spec.train.optimizer
    is_exact = spec.train.precision == "fp32"
    models, plain = two_stacks(PRECISIONS[spec.train.precision]), two_stacks()
    optimizer = plain_optimizer(name, plain) if is_exact else None
    engine.prepare({key: unloaded(models[key], plain[key]) for key in models}, resident=spec.zero.resident)
    has_prefetched = []

    def loss(turn, step, part):
        value = loss_of(models[turn], step, engine.rank, part)
        if spec.zero.stage == 3:
            coordinator = engine.state.stage.engine.optimizer.parameter_offload.get_param_coordinator()
            has_prefetched.append(coordinator.is_complete_trace())
        return value

    before = {key: value.clone() for key, value in engine.trained_weights()}
    assert all(before[f"{key}.gain"].equal(plain[key].gain) for key in plain)
    average = before
    for step, turn in enumerate(TURNS):
        if step == 6:  # The model that then idles overflows, on one rank and in the first of two micro-batches.
            scales = [torch.inf if engine.rank == 1 else 1, 1]
            losses = [lambda scale=scale: loss("b", 0, 0) * scale for scale in scales]
            assert engine.step(losses, RATE, frozenset("a")).grad_norm is None
        if step == 7:  # as validation and samples do
            with engine.with_ema_weights():
                engine.run(lambda: [loss_of(model, 0, 0, 0) for model in models.values()])
        parts = range(2 if step > 4 else 1)
        losses = [partial(loss, turn, step, part) for part in parts]
        outcome = engine.step(losses, 1 if name == "prodigy" else RATE, frozenset(models) - {turn})
        assert spec.zero.resident or oracle.is_released(*models.values())
        for kind in engine.state.kinds:  # what a checkpoint reads
            assert all(values.isfinite().all() for _, values in engine.state.slices(kind))

        # The plain models take the engine's weights if they have no optimizer, and so still give the gradient's norm.
        sum(loss_of(plain[turn], step, rank, part) for rank in range(engine.ranks) for part in parts).backward()
        norm = torch.nn.utils.get_total_norm([one.grad for one in plain[turn].parameters()])
        assert outcome.grad_norm == pytest.approx(norm.item(), rel=1e-4 if is_exact else 0.03)
        nn.utils.clip_grad_norm_(plain[turn].parameters(), CLIP)
        after = {key: value.clone() for key, value in engine.trained_weights()}
        if name == "prodigy":
            for one in nn.ModuleDict(plain).parameters():
                one.grad = torch.zeros_like(one) if one.grad is None else one.grad
        else:
            assert {key[0] for key in after if not after[key].equal(before[key])} == {turn}
        if optimizer:
            optimizer.step()
            torch.testing.assert_close(after, dict(nn.ModuleDict(plain).named_parameters()), atol=1e-5, rtol=0)
        else:
            nn.ModuleDict(plain).load_state_dict(after)
        nn.ModuleDict(plain).zero_grad()
        before = after
        average = {key: value.lerp(after[key], 1 - EMA) for key, value in average.items()}
    with engine.with_ema_weights():
        torch.testing.assert_close({key: value.clone() for key, value in engine.trained_weights()}, average)
    assert engine.state.idle == ({} if name == "prodigy" else {"a": 4, "b": 4})
    # DeepSpeed records each model's order in its first pass.
    assert spec.zero.stage < 3 or has_prefetched[:11] == [False] * 2 + [True] * 9


@pytest.mark.parametrize(
    ("optimizer", "stage", "offload", "precision"),
    [
        ("adamw", 3, "none", "fp32"),
        ("adamw", 2, "optimizer", "fp16"),
        sweep("adamw", 2, "optimizer", "fp32"),
        sweep("adamw", 3, "none", "fp16"),
        sweep("adamw", 3, "all", "fp16"),
        sweep("adamw", 1, "none", "fp16"),
        sweep("adamw", 3, "optimizer", "fp32"),
        sweep("adamw", 3, "all", "bf16"),
        sweep("adamw", 2, "none", "fp32"),
        sweep("adamw", 1, "none", "fp32"),
        sweep("adamw", 1, "none", "bf16"),
        sweep("adamw", 1, "optimizer", "bf16"),
        sweep("lion", 3, "none", "fp32"),
        sweep("prodigy", 3, "optimizer", "fp32"),
        sweep("prodigy", 2, "optimizer", "fp32"),
        sweep("muon", 3, "none", "fp32"),
        sweep("muon", 2, "optimizer", "bf16"),
        sweep("sgd", 3, "all", "fp32"),
        sweep("adamw_8bit", 3, "none", "fp32"),
    ],
)
def test_the_idle_model_stays_as_it_is_and_both_keep_their_prefetch(
    tmp_path, llama, data, optimizer, stage, offload, precision
):
    train = {"optimizer": optimizer, "precision": precision, "max_grad_norm": CLIP, "weight_decay": DECAY}
    train |= {"ema": EMA, "ema_warmup": False}
    train |= {"epsilon": 1e-4} if optimizer == "adamw" else {}
    zero = {
        "stage": stage,
        "offload": offload,
        "resident": stage < 3 or (offload == "optimizer" and 0.7),
        "deepspeed": {},
    }
    jobs.on_ranks(jobs.write_spec(tmp_path, llama, data, ranks=3, zero=zero, train=train), work=train_in_turns)
