"""The optimizers. ZeRO hands them flat slices, so only element-wise ones can be offered."""

from collections.abc import Iterable

import torch
from torch import nn

from zlaunch.spec.schema import TrainSpec


def parameter_groups(trained: Iterable[nn.Parameter], weight_decay: float) -> list[dict[str, object]]:
    """As in transformers' Trainer, biases and norms are spared the decay. Call it while shapes are still whole."""
    groups: dict[float, list[nn.Parameter]] = {}
    for parameter in trained:
        groups.setdefault(weight_decay if parameter.ndim > 1 else 0.0, []).append(parameter)
    return [{"params": parameters, "weight_decay": decay} for decay, parameters in groups.items()]


def make_optimizer(groups: list[dict[str, object]], train: TrainSpec) -> torch.optim.Optimizer:
    """The learning rate is set at each step."""
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=0.0)
    return torch.optim.AdamW(groups, lr=0.0, fused=True)
