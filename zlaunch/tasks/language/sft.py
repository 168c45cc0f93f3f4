"""Supervised fine-tuning of a causal language model, with or without images."""

import torch

from zlaunch.api import Batch
from zlaunch.tasks.language.base import LanguageTask


class Sft(LanguageTask):
    """`task: sft`."""

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        return self.token_losses(batch, device).sum()
