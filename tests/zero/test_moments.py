"""8-bit moments, to fp32 and back."""

import torch
from bitsandbytes.optim import AdamW8bit

from zlaunch.compat.moments import read_moment, write_moments


def test_an_optimizer_with_restored_moments_goes_on_as_the_first_does():
    torch.manual_seed(0)
    first = torch.randn(4999)
    gradients = torch.randn(4, 4999) * torch.logspace(-6, 0, 4999)
    gradients[:, 256:600] = 0
    stepped = AdamW8bit([first])
    for first.grad in gradients[:3]:
        stepped.step()
    second = first.clone()
    restored = AdamW8bit([second])

    moments = [read_moment(stepped, first, number) for number in (1, 2)]
    write_moments(restored, second, moments, updates=3)

    exact = sum(0.1 * 0.9 ** (2 - step) * gradients[step] for step in range(3))
    assert (moments[0] - exact).norm() < 0.03 * exact.norm()
    torch.testing.assert_close([read_moment(restored, second, number) for number in (1, 2)], moments, rtol=1e-6, atol=0)
    first.grad = second.grad = gradients[3]
    stepped.step()
    restored.step()
    torch.testing.assert_close(second, first, rtol=0, atol=1e-6)
