"""The ways in which models use their blocks, whose weights DeepSpeed has as flats."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.simulated_gpu.known_syncs import KNOWN_SYNCS
from tests.support import jobs, oracle
from tests.support.sweeps import sweep
from tests.zero.test_engine import begin, components
from zlaunch.errors import ZlaunchError


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.frozen, self.linear = nn.LayerNorm(7), nn.Linear(7, 7).requires_grad_(False), nn.Linear(7, 7)
        self.gain = nn.Parameter(torch.rand(()))

    def forward(self, hidden):
        return hidden + self.gain * self.linear(self.frozen(self.norm(hidden))).tanh()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.rand(7))  # around the blocks
        self.first, self.last = nn.Linear(5, 7), nn.Linear(7, 3)
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, values, call=lambda block, hidden: block(hidden)):
        hidden = self.first(values) + self.shift
        for block in self.blocks:
            hidden = call(block, hidden)
        return self.last(hidden).square().mean()


def penalty(network):
    return network.blocks[2].linear.weight.square().sum()


def with_moved_weights(network):
    """cuDNN's RNNs give their weights other memory, as does a cast to another type and back."""
    for weight in (network.blocks[0].linear.weight, network.last.weight):
        weight.data = weight.data.clone()
    return network


USES = {
    "moved": lambda network, x: with_moved_weights(network)(x),
    "plainly": lambda network, x: network(x),
    "looped": lambda network, x: network(x, lambda block, hidden: block(block(hidden))),
    "twice": lambda network, x: network(x) * network(2 * x),
    "detached first": lambda network, x: network(x).detach() * network(2 * x),
    "detached last": lambda network, x: network(x) * network(2 * x).detach(),
    "recomputed": lambda network, x: network(x, partial(checkpoint, use_reentrant=False)),
    "recomputed the old way": lambda network, x: network(x, partial(checkpoint, use_reentrant=True)),
    "skipping a block": lambda network, x: network(x, lambda one, x: x if one is network.blocks[1] else one(x)),
    "read after": lambda network, x: network(x) + penalty(network) + network.last.weight.square().sum(),
    "read on the way": lambda network, x: network(x, lambda block, hidden: block(hidden + block.frozen.bias)),
    "by way of the host": lambda network, x: network(x, lambda block, x: block(x.cpu().sin().to(x.device))),
    "read before": lambda network, x: penalty(network) + network(x),
}
BY_WAY_OF_THE_HOST = {
    "tests/zero/test_flats.py:<lambda>",
    "autograd:ToCopyBackward0",
    "deepspeed/runtime/engine.py:backward",
}


def use_in_every_way(run):
    def build():
        torch.manual_seed(0)
        return Network()

    def values(rank, step):
        return torch.randn(2, 5, generator=torch.Generator().manual_seed(10 * step + rank))

    engine, spec = begin(run)
    network, plain = build(), build()
    engine.prepare(components({"network": network}), resident=spec.zero.resident)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
    whole = [not oracle.is_released(block) for block in network.blocks]
    assert whole == {False: [False] * 4, 0.5: [True, True, False, False], True: [True] * 4}[spec.zero.resident]
    if not whole[3]:
        with pytest.raises(ZlaunchError, match="a copy would hold no weights"):
            copy.deepcopy(network)
    # Each use has three steps, so that DeepSpeed records its order, and then prefetches by that.
    for step, (name, use) in enumerate(one for one in USES.items() for _ in range(3)):
        loss = partial(use, network, values(engine.rank, step).to(engine.device))
        if name == "read before" and spec.zero.resident is True:
            with pytest.raises(Exception, match=r"gradients of network\.blocks\.2\.linear\.weight were not reduced"):
                engine.step([loss], 0.01)
            return
        engine.step([loss, loss], 0.01)
        sum(2 * use(plain, values(rank, step)) for rank in range(engine.ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected = {f"network.{key}": one for key, one in plain.named_parameters() if one.requires_grad}
        trained = {key: one.cpu() for key, one in engine.trained_weights()}
        torch.testing.assert_close(trained, expected, atol=1e-5, rtol=0, msg=lambda text, name=name: f"{name}: {text}")
        assert [not oracle.is_released(block) for block in network.blocks] == whole
        if name == "plainly":
            for key, stored in engine.state.slices("weights"):
                shares = trained[key].flatten().chunk(engine.ranks)
                assert stored.tolist() == (shares[engine.rank].tolist() if engine.rank < len(shares) else [])


@pytest.mark.parametrize(
    ("device", "resident", "stage"),
    [
        ("cpu", 0.5, 3),
        pytest.param("cuda", False, 3, marks=pytest.mark.gpu),
        sweep("cpu", False, 3),
        sweep("cpu", True, 3),
        sweep("cpu", True, 2),
        sweep("cpu", True, 1),
        pytest.param("cuda", True, 3, marks=[pytest.mark.gpu, pytest.mark.sweep]),
    ],
)
def test_every_use_equals_the_plain_loop(tmp_path, monkeypatch, llama, data, device, resident, stage):
    if device == "cuda":
        monkeypatch.setattr("tests.simulated_gpu.plugin.KNOWN_SYNCS", KNOWN_SYNCS | BY_WAY_OF_THE_HOST)
    keys = {
        "train": {"max_grad_norm": 0, "precision": "fp32"},
        "zero": {"resident": resident, "stage": stage, "deepspeed": {}},
        "launch": {"device": device, "processes": 3 if device == "cpu" else "auto"},
    }
    jobs.on_ranks(jobs.write_spec(tmp_path, llama, data, **keys), work=use_in_every_way)


@pytest.mark.gpu
@pytest.mark.sweep
def test_one_gpu_waits_for_the_upload_of_a_weight_that_is_read_outside_its_block(tmp_path, monkeypatch, llama, data):
    """The simulated GPU fails this with a race if it does not."""
    uploads = {"zlaunch/zero/internals/gathering.py:_whole"}  # of a weight that was read outside its block
    monkeypatch.setattr("tests.simulated_gpu.plugin.KNOWN_SYNCS", KNOWN_SYNCS | BY_WAY_OF_THE_HOST | uploads)
    keys = {
        "train": {"max_grad_norm": 0, "precision": "fp32"},
        "zero": {"offload": "all", "deepspeed": {}},
        "launch": {"device": "cuda"},
    }
    jobs.on_ranks(jobs.write_spec(tmp_path, llama, data, 1, **keys), work=use_in_every_way)
