"""A language model's sizes, from its config. Where its layers differ, each is the most that one has."""

from typing import NamedTuple, Self

import numpy as np
from transformers import PreTrainedConfig


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    key_heads: int
    head_width: int
    inner_width: int  # of the MLPs that a token passes through in one block

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        config = config.get_text_config()
        # A setting that has a value for each layer is a list, or else raises if it is read from the whole.
        of_layers = list(config.per_layer_config) if config.is_heterogeneous else [config]

        def most(name: str) -> int:
            return max(int(np.max(getattr(one, name, None) or 0)) for one in of_layers)

        width = most("hidden_size") or 4096
        heads = most("num_attention_heads") or 1
        mlp_width = most("moe_intermediate_size") or most("intermediate_size")
        return cls(
            layers=most("num_hidden_layers") or 32,
            width=width,
            heads=heads,
            key_heads=1 if most("multi_query") else most("num_key_value_heads") or heads,
            head_width=most("head_dim") or width // heads,
            inner_width=mlp_width * (most("num_experts_per_tok") or 1),
        )
