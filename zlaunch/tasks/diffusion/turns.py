"""Wan 2.2's two denoisers take turns. A step trains one of them, on its own range of timesteps.

The turn follows from the seed and the step alone, so all ranks call the same model without a word to each other.
"""

import math
from collections.abc import Collection
from typing import cast

from zlaunch.errors import UsageError
from zlaunch.noise_levels import HIGH_NOISE, LOW_NOISE
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.objectives import FlowMatching, Objective

# Its multiples spread evenly over [0, 1) from the first few on, and never fall in with the period of an epoch.
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Turns:
    """The denoisers that run in training. For most families that is one, at every timestep."""

    def __init__(self, family: Family, trained: Collection[str], seed: int) -> None:
        self._family = family
        self._seed = seed
        self._ranges: dict[str, tuple[float, float]] = {}  # as ratios of the number of timesteps
        self.shares = {family.denoiser: 1.0}  # of the steps
        if LOW_NOISE in family.denoisers:
            boundary = family.base.settings["boundary_ratio"]
            self._ranges = {HIGH_NOISE: (boundary, math.inf), LOW_NOISE: (0, boundary)}
            running = [name for name in self._ranges if name in trained] or list(self._ranges)
            shares = {name: self.objective(name, None).share for name in running}
            if empty := [name for name, share in shares.items() if not share]:
                raise UsageError(
                    f"no timestep is drawn on the {empty[0]}'s side of the boundary_ratio of {boundary:g}. Leave it "
                    "out, or change train.timestep_shift.",
                    "train.components",
                )
            self.shares = {name: share / sum(shares.values()) for name, share in shares.items()}
        self.denoisers = list(self.shares)
        self.unused = self._ranges.keys() - self.shares  # Only samples need it.

    @property
    def has_two(self) -> bool:
        """Whether the pipeline has two denoisers, even if only one of them runs."""
        return bool(self._ranges)

    def of_step(self, step: int) -> str:
        first, last = self.denoisers[0], self.denoisers[-1]
        return first if (self._seed + step) * GOLDEN_RATIO % 1 < self.shares[first] else last

    def objective(self, denoiser: str, resolution: int | None) -> Objective:
        objective = self._family.objective_at(resolution)
        return cast(FlowMatching, objective).between(*self._ranges[denoiser]) if self._ranges else objective

    def description(self) -> str:
        boundary = self._ranges[HIGH_NOISE][0] * self._family.base.load("scheduler").config.num_train_timesteps
        sides = {HIGH_NOISE: f"from {boundary:g} up", LOW_NOISE: f"below {boundary:g}"}
        return "; ".join(f"{name} {sides[name]} ({share:.0%} of the steps)" for name, share in self.shares.items())

    def left_out(self, steps: int) -> list[str]:
        """The denoisers that a run of so many steps never comes to."""
        return [name for name in self.denoisers if name not in map(self.of_step, range(1, steps + 1))]
