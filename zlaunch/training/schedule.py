"""The learning rate of each step."""

import math
from collections.abc import Callable
from functools import cache
from typing import cast

import torch
from transformers import get_scheduler

from zlaunch.spec.schema import TrainSpec


def learning_rate(train: TrainSpec, steps: int, updates: int) -> float | dict[str, float]:
    """The rate follows from the updates made, so the schedule needs no state and ignores the number of ranks."""
    warmup = warmup_steps(train, steps)
    factor = _schedule(train.schedule, warmup, steps)(updates)
    if updates >= warmup:
        factor = factor * (1 - train.min_lr_ratio) + train.min_lr_ratio
    if isinstance(rates := train.learning_rate, dict):
        return {name: rate * factor for name, rate in rates.items()}
    return cast(float, rates) * factor


def warmup_steps(train: TrainSpec, steps: int) -> int:
    """A ratio is rounded up in floating point, as transformers does it."""
    return train.warmup_steps if train.warmup_ratio is None else math.ceil(steps * train.warmup_ratio)


@cache
def _schedule(schedule: str, warmup: int, steps: int) -> Callable[[int], float]:
    name = "constant_with_warmup" if schedule == "constant" else schedule
    unused_optimizer = torch.optim.SGD([torch.zeros(1)])
    return get_scheduler(name, unused_optimizer, warmup, steps).lr_lambdas[0]
