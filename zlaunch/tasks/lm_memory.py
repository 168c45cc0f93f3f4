"""A rough, cautious estimate of the memory that a language model's training holds for each token."""

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel

from zlaunch.tasks.head import LOGITS_AT_ONCE, plain_layers
from zlaunch.tasks.task import Activations
from zlaunch.weights.tensors import PRECISIONS

MOST_PATCHES_PER_TOKEN = 16


def activations(model: PreTrainedModel, precision: str, longest: int, device: str, has_images: bool) -> Activations:
    config, itemsize = model.config.get_text_config(), PRECISIONS[precision].itemsize
    width, layers = getattr(config, "hidden_size", 4096), getattr(config, "num_hidden_layers", 32)
    block, block_input = max(40 * width, 22 * width + 5 * _inner_width(config)) * itemsize, width * itemsize
    if config._attn_implementation == "eager":  # which keeps every score: in fp32, rounded, and soft-capped
        block += getattr(config, "num_attention_heads", 0) * longest * (4 + 2 * itemsize)
    logit = itemsize + 12  # with fp32 copies for the softmax and its gradient
    logits, chunk = (0, LOGITS_AT_ONCE[device] * logit) if plain_layers(model) else (config.vocab_size * logit, 0)
    kept, checkpointed = layers * block + logits, layers * block_input + 2 * block + logits
    if has_images and (vision := getattr(model.config, "vision_config", None)):
        patches = MOST_PATCHES_PER_TOKEN * getattr(vision, "hidden_size", 1024) * itemsize
        depth = getattr(vision, "num_hidden_layers", None) or getattr(vision, "depth", 32)
        trains = any(parameter.requires_grad for parameter in model.get_encoder(modality="image").parameters())
        kept, checkpointed = kept + 40 * patches * (depth if trains else 1), checkpointed + (80 + depth) * patches
    return Activations(kept, checkpointed if model.supports_gradient_checkpointing else None, chunk)


def _inner_width(config: PreTrainedConfig) -> int:
    """Of the MLPs that a token passes through in one block. Some models give a width for each block."""
    widths = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 0
    return int(np.max(widths) * np.max(getattr(config, "num_experts_per_tok", None) or 1))
