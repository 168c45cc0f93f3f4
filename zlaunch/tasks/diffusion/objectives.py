"""What the denoiser is shown, and what it must answer. Everything here is fp32."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from zlaunch.errors import UsageError
from zlaunch.spec.schema import TrainSpec


class Exercise(NamedTuple):
    noisy: torch.Tensor
    timesteps: torch.Tensor
    target: torch.Tensor
    weights: torch.Tensor


class Objective(ABC):
    name: str
    train: TrainSpec  # with this objective's defaults filled in

    @abstractmethod
    def pose(self, clean: torch.Tensor, noise: torch.Tensor, draws: torch.Tensor) -> Exercise:
        """`draws` are uniform in [0, 1), one for each example."""

    def _indices(self, draws: torch.Tensor, count: int) -> torch.Tensor:
        if self.train.timestep_sampling == "logit_normal":
            draws = torch.special.ndtri(draws).sigmoid()
        return (draws * count).long().clamp(max=count - 1)


class Ddpm(Objective):
    """The denoiser predicts the noise or the velocity, as the scheduler's config says."""

    def __init__(self, scheduler: Any, train: TrainSpec) -> None:
        self.name = scheduler.config.get("prediction_type", "epsilon")
        if self.name not in ("epsilon", "v_prediction") or not hasattr(scheduler, "alphas_cumprod"):
            raise UsageError(
                f"its {type(scheduler).__name__} predicts {self.name}. Only epsilon and v_prediction, on a schedule "
                "of betas, can be trained.",
                "model.path",
            )
        if train.timestep_shift:
            raise UsageError(f"it is for flow models, and this one predicts {self.name}.", "train.timestep_shift")
        self.train = train.but(timestep_sampling=train.timestep_sampling or "uniform")
        self._signal = scheduler.alphas_cumprod.float()

    def pose(self, clean: torch.Tensor, noise: torch.Tensor, draws: torch.Tensor) -> Exercise:
        timesteps = self._indices(draws, len(self._signal))
        signal = self._signal.to(clean.device, non_blocking=True)[timesteps]
        kept, added = _each(signal.sqrt()), _each((1 - signal).sqrt())
        is_velocity, snr = self.name == "v_prediction", signal / (1 - signal)
        weights = torch.ones_like(snr)
        if gamma := self.train.snr_gamma:
            weights = snr.clamp(max=gamma) / (snr + 1) if is_velocity else (gamma / snr).clamp(max=1)
        target = kept * noise - added * clean if is_velocity else noise
        return Exercise(kept * clean + added * noise, timesteps, target, weights)


class Flow(Objective):
    """The denoiser predicts the straight way from the image to the noise.

    Where it is `preconditioned`, the error counts as that of the image which the prediction implies.
    """

    name = "flow matching"

    def __init__(
        self, scheduler: Any, train: TrainSpec, tokens: int, sampling: str = "uniform", preconditioned: bool = False
    ) -> None:
        if train.snr_gamma:
            raise UsageError("it is not for flow models. They have train.timestep_shift.", "train.snr_gamma")
        config = scheduler.config
        shift = train.timestep_shift or _scheduler_shift(config, tokens)
        self.train = train.but(timestep_sampling=train.timestep_sampling or sampling, timestep_shift=shift)
        self._preconditioned, count = preconditioned, config.num_train_timesteps
        even = torch.arange(count, 0, -1) / count
        self._sigmas = shift * even / (1 + (shift - 1) * even)

    def pose(self, clean: torch.Tensor, noise: torch.Tensor, draws: torch.Tensor) -> Exercise:
        sigmas = self._sigmas.to(clean.device, non_blocking=True)[self._indices(draws, len(self._sigmas))]
        weights = sigmas**2 if self._preconditioned else torch.ones_like(sigmas)
        noisy = (1 - _each(sigmas)) * clean + _each(sigmas) * noise
        return Exercise(noisy, sigmas * len(self._sigmas), noise - clean, weights)


def _scheduler_shift(config: Any, tokens: int) -> float:
    """The timestep shift that a scheduler's config gives an image of this many tokens."""
    if not config.get("use_dynamic_shifting"):
        return float(config.get("shift", config.get("flow_shift", 1.0)))
    fewest, most = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
    lowest, highest = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
    mu = lowest + (highest - lowest) * (tokens - fewest) / (most - fewest)
    return mu if config.get("time_shift_type") == "linear" else math.exp(mu)


def _each(values: torch.Tensor) -> torch.Tensor:
    return values.view(-1, 1, 1, 1)
