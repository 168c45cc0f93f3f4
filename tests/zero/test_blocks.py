"""When a block's gradients are reduced."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from zlaunch.zero.internals.flats import Flat, join_gradients

LOSSES = {
    "looped": lambda block, x: block(block(x)),
    "detached first": lambda block, x: block(x).detach() * block(x),
    "detached last": lambda block, x: block(x) * block(x).detach(),
    "unused, with its graph alive": lambda block, x: vars(block).update(kept=block(x)) or block(block(x)),
    "recomputed": lambda block, x: block(x).detach() * checkpoint(block, block(x), use_reentrant=False),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_block_is_reduced_once_in_each_pass_with_all_its_gradients(loss):
    torch.manual_seed(0)
    block, inputs, reduced = torch.nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True), []
    block.unused = torch.nn.Parameter(torch.ones(2))
    weight, bias = torch.autograd.grad(loss(block, inputs).sum(), [block.weight, block.bias])
    expected = torch.cat([weight.flatten(), torch.zeros(3), bias, torch.zeros(1 + 4)])  # Each takes whole 16 bytes.
    flat = Flat(list(block.parameters()), torch.float32, torch.device("cpu"))
    for member, view in flat.views(flat.data):
        view.copy_(member.data)
    flat.bind()
    flat.register_hook(lambda gradient: reduced.append(gradient.clone()))
    join_gradients(block, [flat])

    for _ in range(2):
        loss(block, inputs).sum().backward()

    torch.testing.assert_close(reduced, [expected, expected])
    assert all(member.grad is None for member in block.parameters())
