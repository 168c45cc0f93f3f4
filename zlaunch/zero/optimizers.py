"""The element-wise optimizers of `registry.OPTIMIZERS`, which step ZeRO's flat slices as they are.

Those that need more are `Sharded`, and have a file each.
"""

import pkgutil
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn

from zlaunch.spec.schema import TrainSpec

Groups = list[dict[str, Any]]  # torch's parameter groups


def parameter_groups(
    trained: Mapping[str, nn.Parameter],
    weight_decay: float,
    rate_scales: Mapping[torch.Tensor, float],
    plus_ratios: Mapping[torch.Tensor, float],
    taken: Container[nn.Parameter],
) -> Groups:
    """Groups the parameters by component, weight decay, rate scale and whether a `Hybrid` takes them.

    As in transformers' Trainer, biases and norms get no decay. So call it before partitioning, while shapes are whole.
    A rate scale leaves the decay as it is, while LoRA+ speeds that up too, as in peft.
    """
    groups: dict[tuple[str, float, float, bool], list[nn.Parameter]] = {}
    for name, parameter in trained.items():
        decay = weight_decay if parameter.ndim > 1 else 0.0
        scale = rate_scales.get(parameter, 1)
        key = (name.partition(".")[0], decay / scale, scale * plus_ratios.get(parameter, 1), parameter in taken)
        groups.setdefault(key, []).append(parameter)
    return [
        {"params": params, "component": name, "weight_decay": decay, "rate_scale": scale, "is_taken": is_taken}
        for (name, decay, scale, is_taken), params in groups.items()
    ]


def make_optimizer(groups: Groups, train: TrainSpec) -> torch.optim.Optimizer:
    """Builds the optimizer of `train.optimizer`'s row. The engine sets the learning rate at each step."""
    optimizer = pkgutil.resolve_name(train.optimizer_row.code)(groups, train)
    optimizer.state.clear()  # Adagrad has made state for the whole weights, and will step only slices.
    return optimizer


def clip_values(limit: float, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A hook before a step. ZeRO has put its slices into the groups, with their gradients reduced and unscaled."""
    for group in optimizer.param_groups:
        for master in group["params"]:
            if master.grad is not None:
                master.grad.clamp_(-limit, limit)


def settings_of(train: TrainSpec) -> dict[str, Any]:
    """The arguments `betas` and `eps`, of those that the optimizer takes."""
    row = train.optimizer_row
    settings = {"betas": tuple(train.betas or row.betas or ()), "eps": train.epsilon or row.epsilon}
    return {name: value for name, value in settings.items() if value}


def adamw(groups: Groups, train: TrainSpec) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr=0.0, fused=True, **settings_of(train))


def lion(groups: Groups, train: TrainSpec) -> torch.optim.Optimizer:
    from lion_pytorch import Lion

    return Lion(groups, **settings_of(train))


def sgd(groups: Groups, train: TrainSpec) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups, lr=0.0)
