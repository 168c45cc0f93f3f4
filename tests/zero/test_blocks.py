"""When a block's gradients are reduced."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from zlaunch.zero.internals.stage import after_last_use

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
    (expected,) = torch.autograd.grad(loss(block, inputs).sum(), block.weight)
    after_last_use(block, lambda: reduced.append(block.weight.grad.clone()))

    for _ in range(2):
        block.zero_grad()
        loss(block, inputs).sum().backward()

    torch.testing.assert_close(reduced, [expected, expected])
