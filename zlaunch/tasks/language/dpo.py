"""Direct preference optimization: the sigmoid loss, against a frozen reference in the same engine."""

from typing import cast

import torch
from torch import nn

from zlaunch.api import Batch
from zlaunch.data.text.layouts import PREFERENCE_ROWS
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.base import Inputs
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.reference import Reference


class Dpo(LanguageTask):
    """`task: dpo`."""

    row_format = PREFERENCE_ROWS
    measures: tuple[str, ...] = ("reward_accuracy", "reward_margin")

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        super().__init__(spec, inputs, progress)
        self._reference = Reference(self)

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        before = _log_ratios(self._reference.token_losses(batch, device), batch)
        margins = (_log_ratios(self.token_losses(batch, device), batch) - before) * cast(float, self.spec.train.beta)
        batch.measured.update(reward_accuracy=(margins > 0).sum(), reward_margin=margins.detach().sum())
        return -nn.functional.logsigmoid(margins).sum()


def _log_ratios(token_losses: torch.Tensor, batch: Batch) -> torch.Tensor:
    """The log-probability of each pair's chosen answer, minus that of the rejected one."""
    pairs = zip(batch.examples["trained"], batch.examples["split"], strict=True)
    sides = token_losses.split([sum(side) for trained, split in pairs for side in (trained[:split], trained[split:])])
    chosen, rejected = torch.stack([side.sum() for side in sides]).view(-1, 2).unbind(1)
    return rejected - chosen
