"""The optimizers. ZeRO hands them flat slices, so only element-wise ones can be offered."""

from collections.abc import Mapping

import torch
from torch import nn

from zlaunch.spec.schema import TrainSpec


def parameter_groups(trained: Mapping[str, nn.Parameter], weight_decay: float) -> list[dict[str, object]]:
    """By component. As in transformers' Trainer, biases and norms are spared the decay, so shapes must be whole."""
    groups: dict[tuple[str, float], list[nn.Parameter]] = {}
    for name, parameter in trained.items():
        groups.setdefault((name.partition(".")[0], weight_decay if parameter.ndim > 1 else 0.0), []).append(parameter)
    return [{"params": params, "component": name, "weight_decay": decay} for (name, decay), params in groups.items()]


def make_optimizer(groups: list[dict[str, object]], train: TrainSpec) -> torch.optim.Optimizer:
    """The learning rate is set at each step."""
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=0.0)
    return torch.optim.AdamW(groups, lr=0.0, fused=True)
