"""`Engine` with models that are no language models. Assertions inside `work` run on every rank."""

from functools import partial

import pytest
import torch
import yaml
from torch import nn

from tests.support import jobs, oracle, tiny
from zlaunch.models.component import Component
from zlaunch.progress import Progress
from zlaunch.spec import Spec


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, hidden, go_left):
        return hidden + (self.left if go_left else self.right)(hidden).tanh()


class Branching(nn.Module):
    """Calls its blocks by keyword, on inputs that need no gradient, and has a branch that only some steps take."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.optional, self.out = nn.Linear(7, 7), nn.Linear(7, 3)

    def forward(self, hidden, go_left, detour):
        for block in self.blocks:
            hidden = block(hidden=hidden, go_left=go_left)
        return self.out(self.optional(hidden) if detour else hidden)


def two_models():
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Embedding(11, 7), nn.Dropout(0.5)).requires_grad_(False)
    return {"encoder": encoder, "network": Branching()}


def loss_of(models, rank, step):
    hidden = models["encoder"](torch.tensor([rank, step, 10]))
    return models["network"](hidden, go_left=rank % 2, detour=step in (2, 5)).square().mean()


def begin(run):
    from zlaunch.zero.engine import Engine

    spec = Spec.model_validate(yaml.safe_load(run.spec.read_text()))
    return Engine(run.accelerate_config, spec.launch, spec.train), spec


def components(models):
    return {name: Component(model, {}, read=None) for name, model in models.items()}


def train_two_models(run):
    engine, _ = begin(run)
    models, plain = two_models(), two_models()
    plain["encoder"].eval()
    optimizer = torch.optim.SGD(plain["network"].parameters(), lr=0.1)
    engine.prepare(components(models))

    for step in range(7):
        outcome = engine.step([partial(loss_of, models, engine.rank, step)], 0.1)
        expected = sum(loss_of(plain, rank, step) for rank in range(engine.ranks))
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert outcome.loss == pytest.approx(expected.item(), rel=1e-5)
        assert oracle.is_released(*models.values())
        if step in (3, 4):
            evaluated = engine.run(partial(loss_of, models, engine.rank, 0))
            torch.testing.assert_close(evaluated, loss_of(plain, engine.rank, 0))
            weights = {f"network.{name}": parameter for name, parameter in plain["network"].named_parameters()}
            torch.testing.assert_close(dict(engine.trained_weights()), weights, atol=1e-5, rtol=0)


def test_a_frozen_and_a_trained_model_with_varying_paths_equal_the_plain_loop(tmp_path, llama, data):
    """No prefetched weight stays in flight: train, evaluate, gather and train on, while the call order changes."""
    spec = jobs.write_spec(tmp_path, llama, data, ranks=3, train={"max_grad_norm": 0})
    jobs.on_ranks(spec, "zero.deepspeed=null", work=train_two_models)


class Leaky(nn.Module):
    """Saves views of its weight, and hands a result out beside its output, where DeepSpeed's hooks don't see it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 7, 7), requires_grad=False)

    def forward(self, hidden):
        self.leaked = hidden @ self.weight[2].T
        return hidden @ self.weight[1, :, 1:]


def train_through_views_of_a_weight(run):
    def build():
        torch.manual_seed(0)
        return nn.ModuleDict({"first": nn.Linear(7, 7), "leaky": Leaky()})

    def loss(network, uses_output):
        output = network.leaky(network.first(torch.ones(2, 7)))
        assert (next(network.leaky.parameters()).numel() == 0) == (network is partitioned)
        return (output if uses_output else network.leaky.leaked).square().mean()

    def changed_in_place():
        hidden = partitioned.first(torch.ones(2, 7)).exp()
        return hidden.add_(1).sum()

    engine, _ = begin(run)
    partitioned, plain = build(), build()
    engine.prepare(components({"network": partitioned}))
    for uses_output in (True, False):
        plain.zero_grad()
        (loss(plain, uses_output) * engine.ranks).backward()
        norm = torch.nn.utils.get_total_norm([one.grad for one in plain.first.parameters()]).item()
        assert engine.step([partial(loss, partitioned, uses_output)], 0.0).grad_norm == pytest.approx(norm, rel=1e-5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.step([changed_in_place], 0.0)


def test_saved_views_of_a_weight_are_made_again_and_a_change_in_place_is_still_seen(tmp_path, llama, data):
    jobs.on_ranks(jobs.write_spec(tmp_path, llama, data), work=train_through_views_of_a_weight)


def build_differently(difference, run):
    engine, _ = begin(run)
    models = two_models()
    if engine.rank == 1 and difference == "shape":
        models["network"].out = nn.Linear(7, 4)
    if engine.rank == 1 and difference == "frozen":
        models["network"].out.requires_grad_(False)
    engine.prepare(components(models))


@pytest.mark.parametrize(
    ("difference", "found"), [("shape", "(4, 7) torch.float32 trained"), ("frozen", "(3, 7) torch.float32 frozen")]
)
def test_the_audit_names_what_the_ranks_disagree_on(tmp_path, llama, data, difference, found):
    error = jobs.failure(jobs.write_spec(tmp_path, llama, data), work=partial(build_differently, difference))

    assert (
        f"rank 0 has network.out.weight (3, 7) torch.float32 trained where rank 1 has network.out.weight {found}"
        in str(error)
    )


class TakesDict(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs["hidden"])


def train_a_block_that_hides_its_input(run):
    engine, _ = begin(run)
    blocks = nn.ModuleList([TakesDict(3, 3)])
    engine.prepare(components({"network": blocks}))
    engine.step([lambda: blocks[0]({"hidden": torch.ones(3)}).sum()], 0.1)


def test_gradients_that_deepspeed_would_drop_are_an_error(tmp_path, llama, data):
    error = jobs.failure(jobs.write_spec(tmp_path, llama, data), work=train_a_block_that_hides_its_input)

    assert "The gradients of network.0.weight, network.0.bias were not reduced" in str(error)


def leave_a_model_out(run):
    import deepspeed

    engine, _ = begin(run)
    forgotten = Branching()
    deepspeed.zero.Init(module=forgotten)
    engine.prepare(components(two_models()))


def test_the_audit_names_a_partitioned_model_that_is_left_out(tmp_path, llama, data):
    error = jobs.failure(jobs.write_spec(tmp_path, llama, data), work=leave_a_model_out)

    assert str(error).startswith("Branching is partitioned but not in the engine")


def load_in_bf16(run):
    import json

    from transformers import AutoModelForCausalLM

    from zlaunch.tasks.language.sft import Sft

    engine, spec = begin(run)
    task = Sft(spec, json.loads(run.job.read_text())["inputs"], Progress())
    engine.prepare(task.components)

    model, stock = task.components["language_model"].module, AutoModelForCausalLM.from_pretrained(spec.model.path)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert torch.equal(model.model.rotary_emb.inv_freq, stock.model.rotary_emb.inv_freq)
    assert oracle.is_released(model)
    stage = engine.state.stage
    stored = dict(zip(model.parameters(), stock.parameters(), strict=True))
    holders = stage.holders(stored)
    assert len(holders) == 3 + len(model.model.layers)  # the embedding, the last norm, the head, and a flat a block
    for holder in holders:
        parts = [stored[one].detach().bfloat16().flatten() for one in stored if stage.holder(one) is holder]
        whole = torch.cat([nn.functional.pad(part, (0, -len(part) % 8 if len(parts) > 1 else 0)) for part in parts])
        share = -(-len(whole) // 3)
        local = whole[engine.rank * share :][:share]
        assert len(holder.ds_tensor) == share
        assert torch.equal(holder.ds_tensor[: len(local)], local)


def test_each_rank_holds_its_slice_and_fp32_buffers_stay_fp32(tmp_path, llama, data):
    """Loading in bf16 must not cast fp32 buffers down."""
    jobs.on_ranks(jobs.write_spec(tmp_path, llama, data, ranks=3, train={"precision": "bf16"}), work=load_in_bf16)


def count_whole_weights(run):
    """Watches, as each tensor is read or gathered, how many of those before it are still alive."""
    import weakref

    from zlaunch.tensors.reader import WeightFiles
    from zlaunch.training.loop import train_rank
    from zlaunch.zero.internals.stage import Stage

    storages, alive = [], []

    def watched(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))
        return tensor

    read, gathered = WeightFiles.read, Stage.gathered
    WeightFiles.read = lambda *arguments: watched(read(*arguments))
    Stage.gathered = lambda *arguments: map(watched, gathered(*arguments))
    train_rank(run)
    assert len(alive) >= 75
    assert max(alive) <= 4


def test_loading_and_saving_hold_a_few_tensors_at_a_time(tmp_path, data):
    base = tiny.save_model(tmp_path / "base", num_hidden_layers=8)
    jobs.on_ranks(jobs.write_spec(tmp_path, base, data), work=count_whole_weights)
