"""A task whose gradients are exact in any precision and on any number of ranks, so that only optimizers can differ."""

import math

import torch
from torch import nn

import zlaunch

OVERFLOWING_STEP = 4
HIDDEN = {"body.even.weight", "body.odd.weight", "body.experts.weight", "side.odd.weight", "side.small.weight"}


def gradient(shape, step):
    """Powers of two. Rows differ in scale and steps in norm, and most signs last, so that Prodigy's rate grows."""
    fixed, fresh = torch.Generator().manual_seed(math.prod(shape)), torch.Generator().manual_seed(step)
    signs = torch.tensor([1.0, -1.0] * 8) * torch.where(torch.rand(16, generator=fresh) < 0.15, -1, 1)
    scales = 0.5 ** torch.randint(5, (*shape[:-1], 1), generator=fixed)
    return signs[torch.randint(16, shape, generator=fixed)] * scales / 2 ** (4 + step % 3)


class Weight(nn.Module):
    def __init__(self, *shape):
        nn.Module.__init__(self)
        self.weight = nn.Parameter(torch.randint(-8, 9, shape) / 64)

    def forward(self, step):
        return (self.weight.float() * gradient(self.weight.shape, step).to(self.weight.device, non_blocking=True)).sum()


class Table(Weight, nn.Embedding):
    extra_repr = nn.Module.extra_repr


def models():
    """Ranks cut `odd` inside a block of 256, and the other large ones between blocks. One of three gets no `pair`."""
    torch.manual_seed(0)
    body = {
        "table": Table(37, 128), "even": Weight(96, 48), "odd": Weight(67, 71), "experts": Weight(3, 32, 48),
        "filter": Weight(5, 3, 3), "norm": Weight(13), "pair": Weight(2), "lm_head": Weight(48, 128),
    }  # fmt: skip
    return {"body": nn.ModuleDict(body), "side": nn.ModuleDict({"odd": Weight(131, 37), "small": Weight(7, 5)})}


def loss_of(models, step):
    return sum(layer(step) for model in models.values() for layer in model.values())


class KnownGradients(zlaunch.CustomTask):
    def models(self):
        self.all = models()
        return self.all

    def data(self, rows):
        return range(4)

    def loss(self, batch, device):
        return loss_of(self.all, batch.step) * len(batch.rows) * (math.inf if batch.step == OVERFLOWING_STEP else 1)
