"""The loss of any causal language model, with no work spent on padding or on logits that have no label."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from zlaunch.tasks import head, lm_calls, packing
from zlaunch.tasks.attention import Kernels


@dataclass
class TokenLosses:
    """The model runs its own forward. No labels go in, so a router's auxiliary loss is off."""

    model: PreTrainedModel
    padding: int
    packs: bool = False
    finish: head.Finish | None = None  # where it is known, the head works in chunks
    kernels: Kernels | None = None  # for a trace, those of the device that is planned for

    def observe_head(self, device: torch.device) -> None:
        """It calls the model, so the weights must be there."""
        if head.plain_layers(self.model):
            inputs = lm_calls.text_inputs([[self.padding] * 2], self.padding, device)
            self.finish = head.observed_finish(self.model, inputs)

    def __call__(
        self,
        rows: list[list[int]],
        trained: list[list[bool]],
        device: torch.device,
        further_inputs: Callable[[torch.Tensor], dict[str, Any]] = lambda _tokens: {},
    ) -> torch.Tensor:
        """The fp32 cross-entropy of each `trained` token, row after row."""
        marks = [[mark for row in trained for mark in row]] if self.packs else trained
        # On the host, so that nothing waits for the device. A row's first token is never trained.
        places = lm_calls.padded(marks, False, torch.device("cpu")).flatten().nonzero()[:, 0]
        places = places.to(device, non_blocking=True)
        with self._inputs(rows, device) as inputs:
            tokens = inputs["input_ids"]
            return self._losses(inputs | further_inputs(tokens), places - 1, tokens.flatten()[places])

    def _inputs(self, rows: list[list[int]], device: torch.device) -> AbstractContextManager[dict[str, Any]]:
        if self.packs:
            return packing.joined(self.model, rows, device, self.kernels)
        return nullcontext(lm_calls.text_inputs(rows, self.padding, device))

    def _losses(self, inputs: dict[str, Any], predicting: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        narrowed = False

        def narrow(_head: nn.Module, hidden: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            nonlocal narrowed
            narrowed = len(hidden) == 1 and hidden[0].shape[:-1] == inputs["input_ids"].shape
            return (hidden[0].flatten(0, 1).index_select(0, predicting)[None],) if narrowed else hidden

        with (self.model.get_output_embeddings() or nn.Identity()).register_forward_pre_hook(narrow, prepend=True):
            if self.finish:
                with head.giving_losses(self.model, self.finish, targets) as losses:
                    lm_calls.logits(self.model, inputs)
                return losses[0]
            logits = lm_calls.logits(self.model, inputs).flatten(0, 1)
        return nn.functional.cross_entropy(
            (logits if narrowed else logits[predicting]).float(), targets, reduction="none"
        )
