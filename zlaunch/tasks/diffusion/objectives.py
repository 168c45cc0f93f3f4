"""The training objectives: how latents are noised, and what the denoiser must predict from them."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from zlaunch.errors import UsageError
from zlaunch.spec.schema import TrainSpec
from zlaunch.tasks.diffusion.latents import per_example


class NoisyLatents(NamedTuple):
    noisy: Tensor
    timesteps: Tensor
    target: Tensor
    weights: Tensor  # of each example in the loss


class Objective(ABC):
    """How latents are noised, and what the denoiser must predict from them. Everything here is fp32."""

    name: str
    train: TrainSpec  # with this objective's sampling filled in
    shift: float | None = None  # of a flow model's timesteps, unless it differs by example
    share = 1.0  # of the family's distribution of timesteps, which this objective draws from
    before = 0.0  # the share that lies before that
    indices: range | None = None  # of its timesteps, unless it has all

    @abstractmethod
    def add_noise(self, latents: Tensor, noise: Tensor, uniform: Tensor) -> NoisyLatents:
        """Noises the latents. `uniform` has a random number in [0, 1) for each example, which picks its timestep."""

    def _settle(self, train: TrainSpec, sampling: str) -> None:
        self.train = train.but(timestep_sampling=train.timestep_sampling or sampling)
        if train.logit_std and self.train.timestep_sampling != "logit_normal":
            raise UsageError("it needs `train.timestep_sampling: logit_normal`. Set that too.", "train.logit_std")

    def _timestep_indices(self, uniform: Tensor, count: int) -> Tensor:
        uniform = self.before + self.share * uniform
        if self.train.timestep_sampling == "logit_normal":
            uniform = (torch.special.ndtri(uniform.clamp(max=1)) * (self.train.logit_std or 1)).sigmoid()
        indices = self.indices or range(count)
        return (uniform * count).long().clamp(indices[0], indices[-1])

    def _share_before(self, index: int, count: int) -> float:
        """The chance that `_timestep_indices` gives a lower index, when it draws from all."""
        if self.train.timestep_sampling != "logit_normal":
            return index / count
        place = torch.tensor(index / count, dtype=torch.float64)
        return float(torch.special.ndtr(place.logit() / (self.train.logit_std or 1)))


class Ddpm(Objective):
    """DDPM: the target is the noise (epsilon) or the velocity (v-prediction), as the scheduler's config says."""

    def __init__(self, scheduler: Any, train: TrainSpec) -> None:
        self.name = scheduler.config.get("prediction_type", "epsilon")
        if self.name not in ("epsilon", "v_prediction") or not hasattr(scheduler, "alphas_cumprod"):
            raise UsageError(
                f"its {type(scheduler).__name__} predicts {self.name}. Only epsilon and v_prediction, on a schedule "
                "of betas, can be trained.",
                "model.path",
            )
        if train.timestep_shift or train.loss_weighting == "sigma_squared":
            key = "train.timestep_shift" if train.timestep_shift else "train.loss_weighting"
            raise UsageError(f"it is for flow models, and this one predicts {self.name}.", key)
        self._settle(train, "uniform")
        self._alphas_cumprod = scheduler.alphas_cumprod.float()

    def add_noise(self, latents: Tensor, noise: Tensor, uniform: Tensor) -> NoisyLatents:
        timesteps = self._timestep_indices(uniform, len(self._alphas_cumprod))
        alphas_cumprod = self._alphas_cumprod.to(latents.device, non_blocking=True)[timesteps]
        alpha = per_example(alphas_cumprod.sqrt(), latents)
        sigma = per_example((1 - alphas_cumprod).sqrt(), latents)
        is_velocity = self.name == "v_prediction"
        snr = alphas_cumprod / (1 - alphas_cumprod)
        weights = torch.ones_like(snr)
        if gamma := self.train.snr_gamma:  # Min-SNR weighting
            weights = snr.clamp(max=gamma) / (snr + 1) if is_velocity else (gamma / snr).clamp(max=1)
        target = alpha * noise - sigma * latents if is_velocity else noise
        return NoisyLatents(alpha * latents + sigma * noise, timesteps, target, weights)


class FlowMatching(Objective):
    """Flow matching: the target is the velocity, noise - latents.

    Weighted by sigma squared, the loss is that of the latents that the velocity implies.
    """

    name = "flow matching"

    def __init__(
        self, scheduler: Any, train: TrainSpec, shift: float, sampling: str = "uniform", weighting: str = "none"
    ) -> None:
        if train.snr_gamma:
            raise UsageError("it is not for flow models. They have train.timestep_shift.", "train.snr_gamma")
        self.shift = shift = train.timestep_shift or shift
        self._settle(train, sampling)
        self._is_weighted = (train.loss_weighting or weighting) == "sigma_squared"
        count = scheduler.config.num_train_timesteps
        even = torch.arange(count, 0, -1) / count
        self._sigmas = shift * even / (1 + (shift - 1) * even)

    def add_noise(self, latents: Tensor, noise: Tensor, uniform: Tensor) -> NoisyLatents:
        sigmas = self._sigmas.to(latents.device, non_blocking=True)[self._timestep_indices(uniform, len(self._sigmas))]
        weights = sigmas**2 if self._is_weighted else torch.ones_like(sigmas)
        noisy = (1 - per_example(sigmas, latents)) * latents + per_example(sigmas, latents) * noise
        return NoisyLatents(noisy, sigmas * len(self._sigmas), noise - latents, weights)

    def between(self, lowest: float, end: float) -> Self:
        """Draws only the timesteps from `lowest` up to `end`, which are ratios of their number, with the same odds.

        They are compared as the stock pipeline compares them with its boundary.
        """
        count = len(self._sigmas)
        start, stop = (int((self._sigmas * count >= ratio * count).sum()) for ratio in (end, lowest))
        part = copy(self)
        part.indices = range(start, stop)
        part.before = self._share_before(start, count)
        part.share = self._share_before(stop, count) - part.before
        return part
