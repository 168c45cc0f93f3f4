"""Trains a few tokens' rows of a frozen embedding and head, and saves them as peft's `trainable_token_indices`."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import set_additional_trainable_modules
from torch import nn

from zlaunch.adapters.methods import ADAPTER
from zlaunch.errors import UsageError
from zlaunch.models.component import Component, make_placeholder, trains
from zlaunch.models.pretrained import Pretrained

# One Adam step moves a logit in proportion to the model's width. At a LoRA's rate, a narrow model would take hundreds
# of steps to lift a new token. So the rows get the rate that moves their logits as fast as at this width.
_WIDTH = 8192
_MOST_RATE_SCALE = 16


class SavedRows(NamedTuple):
    ids: list[int]
    read: Callable[[], torch.Tensor]


class TokenRows(TrainableTokensLayer):
    """peft's layer for trainable tokens, made fit for ZeRO-3: it calls the frozen layer, and adds what the rows learnt.

    peft's own reads a weight that is not gathered, and copies the whole table for each call.
    """

    rows: nn.Parameter  # also registered on this module, so that it is gathered when this is called
    ids: torch.Tensor  # in ascending order

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        output = self.base_layer(inputs)
        if self.disable_adapters:
            return output
        if isinstance(self.base_layer, nn.Linear):
            return output.index_add(-1, self.ids, self.added_logits(inputs))
        places = torch.searchsorted(self.ids, inputs.contiguous()).clamp(max=len(self.ids) - 1)
        added = nn.functional.embedding(places, self._learnt()) * getattr(self.base_layer, "embed_scale", 1)
        return output + added.to(output.dtype) * (self.ids[places] == inputs)[..., None]

    def added_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(hidden, self._learnt().to(hidden.dtype))

    def get_merged_weights(self, active_adapters: Any) -> torch.Tensor:
        """What a model gets as this layer's `weight`, which it asks for to find its type or device."""
        return self.base_layer.weight

    def _learnt(self) -> torch.Tensor:
        return self.rows - self.trainable_tokens_original[ADAPTER]


def frozen_tables(base: Pretrained) -> list[str]:
    """The names of the embedding and the head, of those that peft can give rows of their own."""
    model = base.module
    names = {module: name for name, module in model.named_modules()}
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    has_head = type(head) is nn.Linear and not trains(head) and base.name_of(head.weight) not in base.fresh
    # Of a subclass's forward, peft keeps only the scale.
    is_scaled = isinstance(embedding, nn.Embedding) and hasattr(embedding, "embed_scale")
    is_plain = type(embedding) is nn.Embedding or is_scaled
    # peft gives the embedding's rows to the head as well wherever config.json ties them.
    spoils_head = base.untied or (not has_head and is_plain and base.is_tied(base.name_of(embedding.weight)))
    usable = {embedding: is_plain and not trains(embedding) and not spoils_head, head: has_head}
    return [names[table] for table, is_usable in usable.items() if is_usable]


def add_token_rows(base: Pretrained, component: Component, ids: list[int], saved: dict[str, SavedRows]) -> None:
    """Makes these tokens' rows train. Each starts from the base's, or from `saved`, which is by the table's name."""
    ids = sorted(ids)
    tables = {name: base.module.get_submodule(name) for name in frozen_tables(base)}
    if not tables:
        raise UsageError(
            "the embedding and the head already train, or can't take rows. Remove it.", "lora.train_tokens"
        )
    config = LoraConfig(trainable_token_indices=dict.fromkeys(tables, ids))
    set_additional_trainable_modules(base.module, config, base.module.config.to_dict(), ADAPTER)
    cast(PeftModel, component.module).peft_config[ADAPTER].trainable_token_indices = config.trainable_token_indices

    starts: dict[str, tuple[str, SavedRows | None]] = {}
    strays = set(saved)
    for name, table in tables.items():
        layer = base.module.get_submodule(name).token_adapter
        layer.__class__ = TokenRows
        layer.rows = layer.trainable_tokens_delta[ADAPTER]
        layer.register_buffer("ids", torch.tensor(ids), persistent=False)
        if not layer.tied_adapter:
            make_placeholder(layer.rows, table.weight.dtype)
            component.rate_scales[layer.rows] = min(max(_WIDTH / table.weight.shape[1], 1), _MOST_RATE_SCALE)
            for tensor, origin, start in (
                (layer.rows, f"{name} rows", saved.get(name)),
                (layer.trainable_tokens_original[ADAPTER], f"{name} original rows", None),
            ):
                component.origins[tensor] = origin
                starts[origin] = (base.name_of(table.weight), start)
            strays.discard(name)
    if strays:
        raise UsageError(f"the adapter's rows of {min(strays)} can't train on. Merge it, and train on that model.")

    def read(origin: str, of_the_rest: Callable[[str], torch.Tensor] = component.read) -> torch.Tensor:
        if origin not in starts:
            return of_the_rest(origin)
        name, start = starts[origin]
        rows = base.read(name)[ids].float()
        if start:
            rows[[ids.index(token) for token in start.ids]] = start.read().float()
        return rows

    component.read = read
