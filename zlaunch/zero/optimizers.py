"""The optimizers. ZeRO hands them flat slices, so only element-wise ones can be offered."""

from collections.abc import Mapping

import torch
from torch import nn

from zlaunch.spec.schema import TrainSpec


def parameter_groups(
    trained: Mapping[str, nn.Parameter], weight_decay: float, rate_scales: Mapping[torch.Tensor, float]
) -> list[dict[str, object]]:
    """By component. As in transformers' Trainer, biases and norms are spared the decay, so shapes must be whole."""
    groups: dict[tuple[str, float, float], list[nn.Parameter]] = {}
    for name, parameter in trained.items():
        decay = weight_decay if parameter.ndim > 1 else 0.0
        groups.setdefault((name.partition(".")[0], decay, rate_scales.get(parameter, 1)), []).append(parameter)
    return [
        {"params": params, "component": name, "weight_decay": decay / scale, "rate_scale": scale}
        for (name, decay, scale), params in groups.items()
    ]


def make_optimizer(groups: list[dict[str, object]], train: TrainSpec) -> torch.optim.Optimizer:
    """The learning rate is set at each step."""
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=0.0)
    return torch.optim.AdamW(groups, lr=0.0, fused=True)
