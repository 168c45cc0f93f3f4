"""One step, with its seed, its learning rate and its line of metrics."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from zlaunch.spec.schema import TrainSpec
from zlaunch.training.schedule import learning_rate
from zlaunch.zero.session import Session

Losses = Sequence[Callable[[], torch.Tensor]]


def take_step(
    session: Session, train: TrainSpec, steps: int, step: int, losses: Losses, started: float
) -> dict[str, Any]:
    entropy = np.random.SeedSequence([train.seed, step, session.rank])
    torch.manual_seed(int(entropy.generate_state(1)[0]))  # for dropout
    rate = learning_rate(train, steps, session.state.updates)
    outcome = session.step(losses, rate)
    return {
        "step": step,
        "loss": outcome.loss,
        **_rate_metrics(rate),
        "grad_norm": outcome.grad_norm,
        "seconds": time.perf_counter() - started,
        "peak_memory_bytes": outcome.peak_memory_bytes,
    } | ({"skipped": True} if outcome.grad_norm is None else {})


def _rate_metrics(rate: float | dict[str, float]) -> dict[str, Any]:
    if isinstance(rate, dict):
        return {"learning_rate": next(iter(rate.values())), "learning_rates": rate}
    return {"learning_rate": rate}
