"""Direct preference optimisation: the sigmoid loss, against a frozen reference in the same engine."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from peft import PeftModel
from torch import nn

from zlaunch.data.pairs import PAIR_LAYOUTS
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks import causal_lm
from zlaunch.tasks.sft import Sft
from zlaunch.tasks.sft_export import COMPONENT
from zlaunch.tasks.task import Batch, Inputs
from zlaunch.tasks.token_losses import TokenLosses


class Dpo(Sft):
    unit = "pairs"
    layouts = PAIR_LAYOUTS
    sides = 2
    measures = ("reward_accuracy", "reward_margin")

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        super().__init__(spec, inputs, progress)
        # Its noise would count as a difference from the reference.
        for name, module in self._model.named_modules():
            if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
                module.p = 0.0
            for rate, value in vars(module).items():
                if isinstance(value, float) and re.search("dropout|pdrop|layerdrop", rate):
                    setattr(module, rate, 0.0)
        self.described["Reference"] = "the base model, with the LoRA off" if spec.lora else "a frozen copy of the model"
        if not spec.lora:
            self.components["reference"] = causal_lm.unloaded(spec, self._reader, has_images=False).component()
            self.components["reference"].module.requires_grad_(False)
        elif spec.lora.init:
            progress.note(
                "The reference lacks lora.init. To stay close to that adapter, merge it and train on the result."
            )

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        def chosen_then_rejected(name: str) -> list[list[Any]]:
            pairs = list(zip(batch.examples[name], batch.examples["split"], strict=True))
            return [pair[:split] for pair, split in pairs] + [pair[split:] for pair, split in pairs]

        rows, trained = chosen_then_rejected("tokens"), chosen_then_rejected("trained")

        def preference(losses: TokenLosses) -> torch.Tensor:
            """For each pair, how much likelier the chosen answer is than the other, as a logarithm."""
            by_row = losses(rows, trained, device).split([sum(row) for row in trained])
            chosen, rejected = torch.stack([row.sum() for row in by_row]).chunk(2)
            return rejected - chosen

        with torch.no_grad(), self._reference() as reference:
            before = preference(replace(self._losses, model=reference))
        margins = (preference(self._losses) - before) * cast(float, self.spec.train.beta)
        batch.measured.update(reward_accuracy=(margins > 0).sum(), reward_margin=margins.detach().sum())
        return -nn.functional.logsigmoid(margins).sum()

    @contextmanager
    def _reference(self) -> Iterator[nn.Module]:
        if not self.spec.lora:
            yield self.components["reference"].module
            return
        with cast(PeftModel, self.components[COMPONENT].module).disable_adapter():
            yield self._model
