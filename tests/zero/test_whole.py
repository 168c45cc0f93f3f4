"""Frozen models that every rank holds whole, since their calls differ. Assertions inside `work` run on every rank."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.support import jobs
from tests.support.sweeps import sweep
from tests.zero.test_engine import Branching, begin
from zlaunch.errors import ZlaunchError
from zlaunch.models.component import Component, make_placeholder
from zlaunch.progress import Progress
from zlaunch.tensors.reader import PRECISIONS


class ByFrames(nn.Module):
    """Like a video VAE, it calls its layers once for each frame."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(7, 7), nn.Linear(7, 7)])
        self.dropout = nn.Dropout(0.5)
        self.register_buffer("start", torch.randn(7))

    def forward(self, frames):
        hidden = self.start
        for frame in range(frames):
            hidden = self.dropout(self.layers[frame % 2](hidden))
        return hidden


def plain_and_whole():
    torch.manual_seed(0)
    plain, unloaded = ByFrames().requires_grad_(False).eval(), ByFrames().requires_grad_(False)
    for parameter in unloaded.parameters():
        make_placeholder(parameter, torch.float32)
    origins = {tensor: name for name, tensor in unloaded.state_dict(keep_vars=True).items()}
    return plain, Component(unloaded, origins, plain.state_dict().__getitem__, is_whole=True)


def encode_and_train(run):
    from zlaunch.zero.inference import Inference

    engine, spec = begin(run)
    plain, staged = plain_and_whole()
    done = []

    def encode(frames):
        assert torch.equal(staged.module(frames), plain(frames))
        done.append(frames)

    Inference(engine, spec).map(staged, encode, [1, 4, 2, 5], int, Progress())
    assert set().union(*engine.gather(done)) == {1, 2, 4, 5}
    assert not any(tensor.numel() for tensor in staged.module.state_dict().values())

    dtype = PRECISIONS[spec.train.precision]
    plain, whole = plain_and_whole()
    network = Branching().to(dtype)
    engine.prepare({"vae": whole, "network": Component(network, {}, read=None)}, True, resident=spec.zero.resident)

    def loss(frames):
        encoded = whole.module(frames)
        assert torch.equal(encoded, plain(frames))
        return network(encoded.to(dtype), True, True).float().square().mean()

    losses = [engine.step([partial(loss, 1 + engine.rank)], 0.1).loss for _ in range(4)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]
    assert engine.run(partial(loss, 5 - engine.rank)).isfinite()
    assert all(name.startswith("network.") for name, _ in engine.trained_weights())


@pytest.mark.parametrize(
    ("stage", "offload", "precision"),
    [
        (3, "all", "bf16"),
        sweep(3, "none", "fp32"),
        sweep(3, "optimizer", "bf16"),
        sweep(2, "optimizer", "bf16"),
        sweep(1, "none", "bf16"),
    ],
)
def test_ranks_call_a_whole_model_as_they_like_and_it_stays_in_fp32(tmp_path, llama, data, stage, offload, precision):
    zero = {"stage": stage, "offload": offload, "resident": stage < 3, "deepspeed": {}}
    spec = jobs.write_spec(tmp_path, llama, data, ranks=3, zero=zero, train={"precision": precision})
    jobs.on_ranks(spec, work=encode_and_train)


def test_a_whole_model_that_trains_is_refused():
    from zlaunch.zero.audit import check_can_be_whole

    with pytest.raises(ZlaunchError, match="The vae runs unpartitioned"):
        check_can_be_whole("vae", ByFrames(), Branching())
