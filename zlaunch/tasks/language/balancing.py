"""The load-balancing loss of a mixture of experts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from zlaunch.adapters.inject import routers_in
from zlaunch.api import Batch
from zlaunch.errors import UsageError
from zlaunch.models.component import trains
from zlaunch.tasks.base import FP32, Activations
from zlaunch.tasks.language.split_rows import sums_by_row
from zlaunch.tasks.sequence_parallel import ALONE, SequenceGroup

AUX_LOSS = "aux_loss"  # the load-balancing loss, in metrics.jsonl


class LoadBalancing:
    """The auxiliary loss of a mixture of experts. `weight` is `train.router_aux_loss`; at 0, this does nothing.

    It is computed for each sequence alone. transformers computes it over a micro-batch, so there it depends on how a
    step's rows are split.
    """

    def __init__(self, model: PreTrainedModel, weight: float | None, packs: bool) -> None:
        modules = dict(model.named_modules())
        self._routers = [modules[name] for name in routers_in(modules)]
        self._decoder = model.get_decoder()
        self._top_k = _setting(model, "num_experts_per_tok")
        self._packs = packs
        self._passes: list[tuple[Any, list[torch.Tensor]]] = []  # each one's examples and router logits
        # Doge's logits are for halves of keys, not for experts.
        has_logits = "router_logits" in getattr(self._decoder, "can_record_outputs", {})
        is_possible = self._routers and self._top_k and has_logits and model.config.model_type != "doge"
        if weight and not is_possible:
            raise UsageError("this model gives no router logits to balance. Remove it.", "train.router_aux_loss")
        if weight is None and is_possible and any(map(trains, self._routers)):
            weight = _setting(model, "router_aux_loss_coef") or _setting(model, "aux_loss_coef")
        self.weight = float(weight or 0)

    def added_to(self, activations: Activations, itemsize: int) -> Activations:
        """Adds the routers' logits and their fp32 softmax, which are kept even under gradient checkpointing."""
        if not self.weight:
            return activations
        experts = sum(
            max((len(weight) for weight in router.parameters() if weight.ndim == 2), default=0)
            for router in self._routers
        )
        extra = experts * (itemsize + FP32)
        checkpointed = activations.checkpointed and activations.checkpointed + extra
        tiled = activations.tiled and self.added_to(activations.tiled, itemsize)
        return replace(activations, kept=activations.kept + extra, checkpointed=checkpointed, tiled=tiled)

    @contextmanager
    def recording(self, batch: Batch) -> Iterator[None]:
        """Keeps each router's logits from the one call of the model on `batch` inside, if that call trains."""
        if not self.weight or not torch.is_grad_enabled():
            yield
            return
        recorded: list[torch.Tensor] = []

        def ask(_decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"output_router_logits": True}

        def take(_decoder: nn.Module, _args: Any, output: Any) -> Any:
            recorded.extend(logits for logits in output.router_logits if logits is not None)
            return replace(output, router_logits=None)  # The model would compute its own loss from them.

        with (
            self._decoder.register_forward_pre_hook(ask, with_kwargs=True),
            self._decoder.register_forward_hook(take, prepend=True),
        ):
            yield
        self._passes.append((batch.examples, recorded))

    def with_aux_loss(
        self, task_loss: Callable[[], torch.Tensor], batch: Batch, group: SequenceGroup = ALONE
    ) -> torch.Tensor:
        """`task_loss()`, plus the balancing loss of the pass that it records. A sequence has its share of the targets.

        That term has the gradient of the weighted loss and the value 0, so `loss` stays comparable with `eval_loss`.
        """
        try:
            loss = task_loss()
            passes = self._passes
        finally:
            self._passes = []  # They hold the graph, also of a pass that ran out of memory.
        if not self.weight or not torch.is_grad_enabled():
            return loss
        if len(passes) != 1:  # Several may be parts of the batch or repeats of it, which would be weighted differently.
            raise UsageError(
                f"it needs the task's `loss` to call `token_losses` once with gradients, not {len(passes)} times. "
                "Change the task, or set this to 0.",
                "train.router_aux_loss",
            )
        examples, recorded = passes[0]
        if not recorded:
            return loss
        by_example = zip(examples["targets"], examples["lengths"], strict=True)
        shares = [targets / len(lengths) for targets, lengths in by_example for _ in lengths]
        losses = self._of_each_row(recorded, [length for lengths in examples["lengths"] for length in lengths], group)
        total = (losses * torch.tensor(shares).to(losses, non_blocking=True)).sum()
        batch.measured[AUX_LOSS] = total.detach()
        return loss + self.weight * (total - total.detach())

    def _of_each_row(self, recorded: list[torch.Tensor], lengths: list[int], group: SequenceGroup) -> torch.Tensor:
        """The Switch Transformer's loss, with all layers pooled as transformers pools them."""
        experts = recorded[0].shape[-1]
        probabilities = torch.zeros_like(recorded[0], dtype=torch.float32).view(-1, experts)
        choices = torch.zeros_like(probabilities)
        for logits in (layer.reshape(-1, experts) for layer in recorded):
            probabilities = probabilities + logits.softmax(-1, dtype=torch.float32)
            choices += torch.zeros_like(choices).scatter_(1, logits.detach().topk(self._top_k).indices, 1.0)

        def mean_of_each_row(values: torch.Tensor) -> torch.Tensor:
            if self._packs:
                sums = sums_by_row(values, lengths, group)
            else:
                rows = zip(values.split(max(lengths)), lengths, strict=True)
                sums = torch.stack([row[:length].sum(0) for row, length in rows])
            return sums / (torch.tensor(lengths)[:, None] * len(recorded)).to(sums, non_blocking=True)

        return experts * (mean_of_each_row(probabilities) * mean_of_each_row(choices)).sum(1)


def _setting(model: PreTrainedModel, name: str) -> Any:
    """A setting of the model, or else of its config. Some configs know it by another name."""
    return getattr(model, name, None) or getattr(model.config.get_text_config(), name, None)
