"""Direct preference optimization: the sigmoid loss, against a frozen reference in the same engine."""

from typing import cast

import torch
from torch import nn

from zlaunch.api import Batch
from zlaunch.data.text.encode import sequences_in
from zlaunch.data.text.layouts import PAIR_LAYOUTS
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.base import Inputs
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.loss import TokenLosses
from zlaunch.tasks.language.reference import Reference


class Dpo(LanguageTask):
    layouts = PAIR_LAYOUTS
    measures: tuple[str, ...] = ("reward_accuracy", "reward_margin")

    def __init__(self, spec: Spec, inputs: Inputs, progress: Progress) -> None:
        super().__init__(spec, inputs, progress)
        self._reference = Reference(self)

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

        with self._reference.token_losses() as reference_losses:
            before = preference(reference_losses)
        with self.balancing.recording() as router_logits:
            margins = (preference(self.token_losses) - before) * cast(float, self.spec.train.beta)
        batch.measured.update(reward_accuracy=(margins > 0).sum(), reward_margin=margins.detach().sum())
        shares = [1 / len(pair["lengths"]) for pair in pairs for _ in pair["lengths"]]
        balancing = self.balancing.loss(router_logits, rows, shares, batch)
        return balancing - nn.functional.logsigmoid(margins).sum()
