"""The memory that a language model's training holds for each token, from a trace of the model itself."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from zlaunch.compat.huggingface import attention_implementation, set_attention_implementation
from zlaunch.tasks.head import LOGITS_AT_ONCE, Finish, plain_layers
from zlaunch.tasks.task import Activations
from zlaunch.tasks.token_losses import TokenLosses
from zlaunch.tasks.trace import traced
from zlaunch.weights.component import Component, is_placeholder
from zlaunch.weights.tensors import PRECISIONS

LONGEST_TRACED = 2048  # masks are really computed, and grow with the square of the length
MOST_PATCHES_PER_TOKEN = 16
CPU = torch.device("cpu")

Row = tuple[list[list[int]], Callable[[torch.Tensor], dict[str, Any]]]  # its tokens, and the inputs of its images


def activations(
    model: PreTrainedModel,
    precision: str,
    longest: int,
    device: str,
    has_images: bool,
    packs: bool = True,
    row: Row | None = None,
) -> Activations:
    """For rows of up to `longest` tokens. `row` is the longest one, where its images count."""
    dtype, config = PRECISIONS[precision], model.config.get_text_config()
    attention = attention_implementation(model.config)
    try:
        body = _traced(model, dtype, longest, device, packs, row)
    except Exception as error:  # a model's code can fail in any way without its values, and must train all the same
        body = replace(_guessed(model, dtype.itemsize, longest, has_images), guessed=type(error).__name__)
    finally:
        set_attention_implementation(model.config, attention)
    if not model.supports_gradient_checkpointing:
        body = replace(body, checkpointed=None)
    if plain_layers(model):
        logit = 4 if dtype == torch.float32 else dtype.itemsize + 4
        return replace(body, logits=config.vocab_size * logit, most_logits=LOGITS_AT_ONCE[device] * logit)
    return replace(body, logits=config.vocab_size * (dtype.itemsize + 12))  # fp32 for the softmax and two gradients


def _traced(
    model: PreTrainedModel, dtype: torch.dtype, longest: int, device: str, packs: bool, row: Row | None
) -> Activations:
    component = Component(model, {own: "" for own in model.parameters() if is_placeholder(own)}, torch.empty)  # type: ignore[arg-type]
    # On a GPU, joined rows go through one kernel, which keeps what plain attention keeps for a single row.
    losses = TokenLosses(model, 0, packs and device == "cpu", Finish() if plain_layers(model) else None)

    def each_token(rows: list[list[int]], images: Any = lambda _tokens: {}) -> Activations:
        trained = [[at == len(tokens) - 1 for at in range(len(tokens))] for tokens in rows]  # logits are counted apart
        trace = traced(lambda: losses(rows, trained, CPU, images), [component], dtype)
        return Activations.of(trace, len(rows) * len(rows[0]))

    def of_length(length: int) -> Activations:
        return each_token([[0] * length] + [[0] * (length - 1)] * (not packs and length > 2))  # padding needs a mask

    if row:
        return each_token(*row)
    long = of_length(max(2, min(longest, LONGEST_TRACED)))
    if longest <= LONGEST_TRACED or attention_implementation(model.config).startswith("sdpa"):
        return long
    # Eager attention keeps every score, so a token costs more in a longer row.
    short, further = of_length(LONGEST_TRACED // 2), 2 * (longest / LONGEST_TRACED - 1)
    assert long.checkpointed and short.checkpointed
    return replace(
        long,
        kept=long.kept + round(further * max(0, long.kept - short.kept)),
        checkpointed=long.checkpointed + round(further * max(0, long.checkpointed - short.checkpointed)),
    )


def _guessed(model: PreTrainedModel, itemsize: int, longest: int, has_images: bool) -> Activations:
    """Cautiously, from the widths alone."""
    config = model.config.get_text_config()
    width, layers = getattr(config, "hidden_size", 4096), getattr(config, "num_hidden_layers", 32)
    block = max(40 * width, 22 * width + 5 * _inner_width(config)) * itemsize
    if attention_implementation(config) == "eager":  # which keeps every score: in fp32, rounded, and soft-capped
        block += getattr(config, "num_attention_heads", 0) * longest * (4 + 2 * itemsize)
    kept, checkpointed = layers * block, layers * width * itemsize + 2 * block
    if has_images and (vision := getattr(model.config, "vision_config", None)):
        patches = MOST_PATCHES_PER_TOKEN * getattr(vision, "hidden_size", 1024) * itemsize
        depth = getattr(vision, "num_hidden_layers", None) or getattr(vision, "depth", 32)
        trains = any(parameter.requires_grad for parameter in model.get_encoder(modality="image").parameters())
        kept, checkpointed = kept + 40 * patches * (depth if trains else 1), checkpointed + (80 + depth) * patches
    return Activations(kept, checkpointed)


def _inner_width(config: PreTrainedConfig) -> int:
    """Of the MLPs that a token passes through in one block. Some models give a width for each block."""
    widths = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 0
    return int(np.max(widths) * np.max(getattr(config, "num_experts_per_tok", None) or 1))
