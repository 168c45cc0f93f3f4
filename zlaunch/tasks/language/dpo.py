"""Direct preference optimization: the sigmoid loss, against a frozen reference in the same engine."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import torch
from peft import PeftModel
from torch import nn

from zlaunch.data.text.encode import sequences_in
from zlaunch.data.text.layouts import PAIR_LAYOUTS
from zlaunch.models.component import Snapshot
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.base import Batch, Inputs
from zlaunch.tasks.language import model as causal_lm
from zlaunch.tasks.language.export import COMPONENT
from zlaunch.tasks.language.loss import TokenLosses
from zlaunch.tasks.language.sft import Sft
from zlaunch.tensors.stream import PRECISIONS


class Dpo(Sft):
    unit = "pairs"
    layouts = PAIR_LAYOUTS
    sides = 2
    measures: tuple[str, ...] = ("reward_accuracy", "reward_margin")

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        super().__init__(spec, inputs, progress)
        # Its noise would count as a difference from the reference.
        for name, module in self._model.named_modules():
            if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
                module.p = 0.0
            for rate, value in vars(module).items():
                if isinstance(value, float) and re.search("dropout|pdrop|layerdrop", rate):
                    setattr(module, rate, 0.0)
        self._start: Snapshot | None = None
        if not spec.lora:
            self.described["Reference"] = "a frozen copy of the model"
            self.components["reference"] = causal_lm.unloaded(spec, self._reader, has_images=False).component()
            self.components["reference"].module.requires_grad_(False)
        elif spec.train.reference == "init":
            self.described["Reference"] = "the base model, with a frozen copy of lora.init"
            self._start = Snapshot(self.components[COMPONENT], PRECISIONS[spec.train.precision])
        else:
            self.described["Reference"] = "the base model, with the LoRA off"

    def loss(self, batch: Batch, device: torch.device) -> torch.Tensor:
        pairs = [
            dict(zip(batch.examples, values, strict=True)) for values in zip(*batch.examples.values(), strict=True)
        ]
        # A side with several answers may have several sequences.
        rows = [sequence for pair in pairs for sequence in sequences_in(pair, "tokens")]
        trained = [sequence for pair in pairs for sequence in sequences_in(pair, "trained")]
        sides = [
            side for pair in pairs for side in (pair["trained"][: pair["split"]], pair["trained"][pair["split"] :])
        ]

        def preference(losses: TokenLosses) -> torch.Tensor:
            """For each pair, how much likelier the chosen answer is than the other, as a logarithm."""
            by_side = losses(rows, trained, device).split([sum(side) for side in sides])
            chosen, rejected = torch.stack([side.sum() for side in by_side]).view(-1, 2).unbind(1)
            return rejected - chosen

        with torch.no_grad(), self._reference() as reference:
            before = preference(replace(self._losses, model=reference))
        with self._balancing.recording() as router_logits:
            margins = (preference(self._losses) - before) * cast(float, self.spec.train.beta)
        batch.measured.update(reward_accuracy=(margins > 0).sum(), reward_margin=margins.detach().sum())
        shares = [1 / len(pair["lengths"]) for pair in pairs for _ in pair["lengths"]]
        balancing = self._balancing.loss(router_logits, rows, shares, batch)
        return balancing - nn.functional.logsigmoid(margins).sum()

    @contextmanager
    def _reference(self) -> Iterator[nn.Module]:
        if not self.spec.lora:
            yield self.components["reference"].module
        elif self._start:
            with self._start.swapped_in(), _without_dropout(self._model):
                yield self._model
        else:
            with cast(PeftModel, self.components[COMPONENT].module).disable_adapter():
                yield self._model


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """`lora.dropout` is for the adapter that trains."""
    active = [module for module in model.modules() if isinstance(module, nn.Dropout) and module.training]
    for module in active:
        module.eval()
    try:
        yield
    finally:
        for module in active:
            module.train()
