"""The learning rate as a function of the updates made, so that it needs no state and ignores the number of ranks."""

from collections.abc import Callable

import torch
from transformers import get_scheduler

from zlaunch.spec.schema import TrainSpec


def learning_rates(train: TrainSpec, steps: int) -> Callable[[int], float | dict[str, float]]:
    name = "constant_with_warmup" if train.schedule == "constant" else train.schedule
    unused_optimizer = torch.optim.SGD([torch.zeros(1)])
    (factor,) = get_scheduler(name, unused_optimizer, train.warmup_steps, steps).lr_lambdas
    if isinstance(rates := train.learning_rate, dict):
        return lambda updates: {name: rate * factor(updates) for name, rate in rates.items()}
    return lambda updates: rates * factor(updates)
