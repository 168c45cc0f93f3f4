"""Supervised fine-tuning of a causal language model, with or without images."""

from functools import partial

import torch

from zlaunch.api import Batch
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.inputs import image_inputs


class Sft(LanguageTask):
    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        tokens, trained = batch.examples["tokens"], batch.examples["trained"]
        images = partial(image_inputs, batch.examples.get("processed", {}), dtype=self.dtype)
        with self.balancing.recording() as router_logits:
            loss = self.token_losses(tokens, trained, device, images).sum()
        return loss + self.balancing.loss(router_logits, tokens, [sum(row) for row in trained], batch)
