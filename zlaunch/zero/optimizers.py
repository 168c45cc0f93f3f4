"""The optimizers. ZeRO hands them flat slices, so only element-wise ones can be offered."""

import pkgutil
from collections.abc import Mapping

import torch
from torch import nn

from zlaunch.spec.schema import TrainSpec

Groups = list[dict[str, object]]  # torch's parameter groups


def parameter_groups(
    trained: Mapping[str, nn.Parameter], weight_decay: float, rate_scales: Mapping[torch.Tensor, float]
) -> Groups:
    """By component. As in transformers' Trainer, biases and norms are spared the decay, so shapes must be whole."""
    groups: dict[tuple[str, float, float], list[nn.Parameter]] = {}
    for name, parameter in trained.items():
        decay = weight_decay if parameter.ndim > 1 else 0.0
        groups.setdefault((name.partition(".")[0], decay, rate_scales.get(parameter, 1)), []).append(parameter)
    return [
        {"params": params, "component": name, "weight_decay": decay / scale, "rate_scale": scale}
        for (name, decay, scale), params in groups.items()
    ]


def make_optimizer(groups: Groups, train: TrainSpec) -> torch.optim.Optimizer:
    """Builds the optimizer of `train.optimizer`'s row. The engine sets the learning rate at each step."""
    return pkgutil.resolve_name(train.optimizer_row.code)(groups, train)


def adamw(groups: Groups, train: TrainSpec) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr=0.0, fused=True)


def sgd(groups: Groups, train: TrainSpec) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups, lr=0.0)
