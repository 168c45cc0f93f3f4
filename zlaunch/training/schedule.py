"""The learning rate of each step."""

from collections.abc import Callable
from functools import cache
from typing import cast

import torch
from transformers import get_scheduler

from zlaunch.spec.schema import TrainSpec


def learning_rate(train: TrainSpec, steps: int, updates: int) -> float | dict[str, float]:
    """The rate follows from the updates made, so the schedule needs no state and ignores the number of ranks."""
    factor = _schedule(train.schedule, train.warmup_steps, steps)(updates)
    if isinstance(rates := train.learning_rate, dict):
        return {name: rate * factor for name, rate in rates.items()}
    return cast(float, rates) * factor


@cache
def _schedule(schedule: str, warmup_steps: int, steps: int) -> Callable[[int], float]:
    name = "constant_with_warmup" if schedule == "constant" else schedule
    unused_optimizer = torch.optim.SGD([torch.zeros(1)])
    return get_scheduler(name, unused_optimizer, warmup_steps, steps).lr_lambdas[0]
