"""Attention over padded rows, with no mask that grows with the square of their length.

A causal model needs no mask for padding on the right, since no token sees what comes after it. A sliding window, a
pattern such as Gemma 3's for images, an encoder's padding and eager attention need more. There the batch goes through
the attention of packing.py, as one long row with a batch dimension.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import PreTrainedModel

from zlaunch.compat.huggingface import attention_implementation
from zlaunch.tasks.language import packing
from zlaunch.tasks.language.kernels import AttentionKernels
from zlaunch.tasks.language.packing import BY_ROW, PACKABLE, RowMasks, attend_by_row, masks_from

# The architectures that hand their mask on to the attention function and never look at it. A multimodal model's
# language model must be listed too. tests/tasks/test_padded_rows.py compares each with the stock model.
_NAMES = """
bamba falcon_h1 gemma3n_text granitemoehybrid jamba lfm2 lfm2_moe llama4_text nemotron_h qwen3_5_moe_text qwen3_5_text
qwen3_next
bert eurobert modernbert roberta xlm-roberta
idefics3 llava
"""
CHUNKABLE = PACKABLE | frozenset(_NAMES.split())


def has_no_square_masks(model: PreTrainedModel) -> bool:
    """Whether this is so whatever the model's windows and patterns. Others may need no mask anyway."""
    config = model.config.get_text_config()
    is_known = {model.config.model_type, config.model_type} <= CHUNKABLE and not model.is_custom_code()
    return is_known and attention_implementation(config).removesuffix(BY_ROW) in ("sdpa", "eager")


@contextmanager
def padded_attention(
    model: PreTrainedModel, lengths: Sequence[int], kernels: AttentionKernels | None = None
) -> Iterator[None]:
    """Inside, call `model` on rows of these lengths, padded on the right. `kernels` replace those of its device."""
    if model.config.is_encoder_decoder:  # Its two halves share a config, and not their lengths.
        yield
        return
    config = model.config.get_text_config()
    is_eager = attention_implementation(config).startswith("eager")
    in_chunks = (is_eager or max(lengths) > packing.LONGEST_MASKED) and has_no_square_masks(model)
    if in_chunks:
        attend_by_row(config)
    with masks_from(partial(_mask, config, lengths, kernels, in_chunks)):
        yield


def _mask(
    config: Any,
    lengths: Sequence[int],
    kernels: AttentionKernels | None,
    in_chunks: bool,
    stock: Callable[..., Any],
    settings: dict[str, Any],
) -> Any:
    length = max(lengths)
    sizes = settings["batch_size"], settings["q_length"], settings["kv_length"]
    # It may be a tower's mask, or that of a later step of `generate`.
    if settings.get("config") is not config or sizes != (len(lengths), length, length):
        return stock(**settings)
    is_causal = settings.get("allow_is_causal_skip", True)
    # Such a Gemma asks for a causal mask. Given none, its tokens would see all others, and the padding too.
    if is_causal and getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return stock(**settings)
    is_symmetric = settings.get("allow_is_bidirectional_skip", False)
    if is_causal or min(lengths) == length:
        settings = settings | {"attention_mask": None}
    else:  # transformers would wait for the device, to find out what is known here.
        settings = settings | {"allow_is_bidirectional_skip": False}
    if not in_chunks:
        return stock(**settings)
    kernels = kernels or AttentionKernels.of(settings["device"], settings["dtype"])
    make = partial(stock, **settings)
    window = settings.get("local_size")
    return RowMasks(
        [length], settings["device"], kernels, make, is_causal, window, is_symmetric=is_symmetric, batch=len(lengths)
    )
