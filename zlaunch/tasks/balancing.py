"""The load-balancing loss of a mixture of experts, computed for each sequence on its own.

transformers computes it over a micro-batch, so it would depend on how a step's rows are split.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from zlaunch.errors import UsageError
from zlaunch.tasks.task import Activations, Batch
from zlaunch.weights.component import trains
from zlaunch.weights.lora import routers_in

MEASURE = "aux_loss"


class Balancing:
    """`weight` is `train.router_aux_loss`. At 0, none of this does anything."""

    def __init__(self, model: PreTrainedModel, weight: float | None, packs: bool) -> None:
        modules = dict(model.named_modules())
        self._routers = [modules[name] for name in routers_in(modules)]
        self._decoder = model.get_decoder()
        self._top_k = _setting(model, "num_experts_per_tok")
        self._packs = packs
        # Doge's logits are for halves of keys, not for experts.
        has_logits = "router_logits" in getattr(self._decoder, "can_record_outputs", {})
        is_possible = self._routers and self._top_k and has_logits and model.config.model_type != "doge"
        if weight and not is_possible:
            raise UsageError("this model gives no router logits to balance. Remove it.", "train.router_aux_loss")
        if weight is None and is_possible and any(map(trains, self._routers)):
            weight = _setting(model, "router_aux_loss_coef") or _setting(model, "aux_loss_coef")
        self.weight = float(weight or 0)

    def added_to(self, activations: Activations, itemsize: int) -> Activations:
        """Every router's logits and their fp32 softmax are kept for the backward pass, checkpointing or not."""
        if not self.weight:
            return activations
        experts = sum(
            max((len(own) for own in router.parameters() if own.ndim == 2), default=0) for router in self._routers
        )
        extra = experts * (itemsize + 4)
        checkpointed = activations.checkpointed and activations.checkpointed + extra
        return replace(activations, kept=activations.kept + extra, checkpointed=checkpointed)

    @contextmanager
    def recording(self) -> Iterator[list[torch.Tensor]]:
        """Yields a list that gets each router's logits from the one call of the model inside, if that call trains."""
        recorded: list[torch.Tensor] = []
        if not self.weight or not torch.is_grad_enabled():
            yield recorded
            return

        def ask(_decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"output_router_logits": True}

        def take(_decoder: nn.Module, _args: Any, output: Any) -> Any:
            recorded.extend(logits for logits in output.router_logits if logits is not None)
            return replace(output, router_logits=None)  # the model would compute a loss of its own from them

        with (
            self._decoder.register_forward_pre_hook(ask, with_kwargs=True),
            self._decoder.register_forward_hook(take, prepend=True),
        ):
            yield recorded

    def loss(
        self, recorded: list[torch.Tensor], rows: list[list[int]], targets: list[float], batch: Batch
    ) -> torch.Tensor | float:
        """What to add to a batch's loss, where each row counts as so many `targets`.

        It has the gradient of the weighted loss and the value 0, so `loss` stays comparable with `eval_loss`.
        """
        if not recorded:
            return 0.0
        losses = self._of_each_row(recorded, [len(row) for row in rows])
        total = (losses * torch.tensor(targets).to(losses, non_blocking=True)).sum()
        batch.measured[MEASURE] = total.detach()
        return self.weight * (total - total.detach())

    def _of_each_row(self, recorded: list[torch.Tensor], lengths: list[int]) -> torch.Tensor:
        """The Switch Transformer's loss, with all layers pooled as transformers pools them."""
        experts = recorded[0].shape[-1]
        probabilities = torch.zeros_like(recorded[0], dtype=torch.float32).view(-1, experts)
        choices = torch.zeros_like(probabilities)
        for logits in (layer.reshape(-1, experts) for layer in recorded):
            probabilities = probabilities + logits.softmax(-1, dtype=torch.float32)
            choices += torch.zeros_like(choices).scatter_(1, logits.detach().topk(self._top_k).indices, 1.0)

        def mean_of_each_row(values: torch.Tensor) -> torch.Tensor:
            rows = values.split(lengths if self._packs else max(lengths))
            means = [row[:length].mean(0) for row, length in zip(rows, lengths, strict=True)]
            return torch.stack(means) / len(recorded)

        return experts * (mean_of_each_row(probabilities) * mean_of_each_row(choices)).sum(1)


def _setting(model: PreTrainedModel, name: str) -> Any:
    """A model has it under this name where its config has another."""
    return getattr(model, name, None) or getattr(model.config.get_text_config(), name, None)
