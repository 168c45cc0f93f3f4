"""The memory that a language model's training holds for each token, from a trace of the model itself."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel

from zlaunch.compat.huggingface import attention_implementation, set_attention_implementation
from zlaunch.models.component import Component, trains
from zlaunch.models.tiling import TiledLayer, tiled_layers
from zlaunch.models.trace import trace_memory
from zlaunch.spec import Spec
from zlaunch.tasks.base import CPU, FP32, Activations, GenerationSizes
from zlaunch.tasks.language.export import COMPONENT
from zlaunch.tasks.language.kernels import AttentionKernels
from zlaunch.tasks.language.loss import LOGITS_AT_ONCE, ExtraInputs, LogitTransform, TokenLosses, linear_head
from zlaunch.tasks.language.packing import QUERIES_AT_ONCE
from zlaunch.tasks.language.padded_rows import has_no_square_masks
from zlaunch.tasks.language.rope import same_rope_until
from zlaunch.tasks.language.sampling.decoders import SharedPrefix, Uncached, decoder_for
from zlaunch.tasks.language.sampling.lean_layers import packed_bytes
from zlaunch.tasks.language.shape import Shape
from zlaunch.tasks.language.tokenizer import position_limit
from zlaunch.tensors.reader import PRECISIONS

LONGEST_TRACED = 2048  # Masks are really computed, and grow with the square of the length.
MOST_PATCHES_PER_TOKEN = 16
# Without gradients, transformers copies each token's experts where that is quicker than a grouped product.
MOST_EXPERT_COPIES = 1_200_000_000  # the bytes at which it no longer is, by its estimate for an H100
SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")

ImageRows = tuple[list[list[int]], ExtraInputs]
Trial = Callable[[list[list[int]]], torch.Tensor]  # a forward pass on rows as long as these


def activations(
    model: PreTrainedModel,
    component: Component,
    precision: str,
    longest: int,
    device: str,
    packs: bool = True,
    image_rows: ImageRows | None = None,
    longest_validation: int = 0,
    trial: Trial | None = None,
) -> Activations:
    """The activations for rows of up to `longest` tokens. `image_rows` are those with the most images.

    A model that is not a causal one needs a `trial`.
    """
    dtype = PRECISIONS[precision]
    config = model.config.get_text_config()
    # A job is in fp16 where its GPUs have no bf16, and those have no flash attention either.
    kernels = AttentionKernels(on_gpu=device == "cuda", has_flash=device == "cuda" and precision == "bf16")
    losses = TokenLosses(model, 0, packs, LogitTransform() if linear_head(model) else None, kernels)
    attention = attention_implementation(model.config)
    traced = partial(_traced, losses, component, dtype, image_rows, trial, tiled_layers([component]))

    def both_passes(is_tiled: bool) -> Activations:
        body = traced(longest, is_tiled)
        if not trial and any(map(trains, head := linear_head(model))):
            # The trace trains one token. The loss copies each one's hidden state, and sums its gradient in fp32.
            body = replace(body, kept=body.kept + head[0].in_features * (2 * dtype.itemsize + FP32))
        if not model.supports_gradient_checkpointing:
            body = replace(body, checkpointed=None)
        if not longest_validation:
            return body
        return replace(body, evaluation=traced(longest_validation, is_tiled, with_gradients=False).kept)

    try:
        kernels.choose()
        body = both_passes(is_tiled=False)
        if 0 < body.tile < longest:
            body = replace(body, tiled=both_passes(is_tiled=True))
    except Exception as error:  # A model's code can fail in any way without its values, and must still train.
        body = replace(_guessed(model, dtype.itemsize, longest, bool(image_rows)), guessed=type(error).__name__)
        body = replace(body, evaluation=body.checkpointed or 0)
    finally:
        AttentionKernels.of(CPU, dtype).choose()
        set_attention_implementation(model.config, attention)
    if not model.supports_gradient_checkpointing:
        body = replace(body, checkpointed=None)
    shape = Shape.of(config)
    body = replace(body, queries=shape.heads * shape.head_width * dtype.itemsize, attention_layers=shape.layers)
    if trial:  # The trace has the logits, but not their two gradients.
        return replace(body, logits=config.vocab_size * 2 * FP32 if model.get_output_embeddings() else 0)
    if linear_head(model):
        logit = FP32 if dtype == torch.float32 else dtype.itemsize + FP32
        if any(getattr(config, key, None) for key in SOFT_CAPS):
            logit += FP32  # for the slope of the cap
        return replace(body, logits=config.vocab_size * logit, most_logits=LOGITS_AT_ONCE[device] * logit)
    return replace(body, logits=config.vocab_size * (dtype.itemsize + 3 * FP32))  # the softmax and two gradients


def sampling_bytes(model: PreTrainedModel, dtype: torch.dtype, prompts: list[list[int]], new_tokens: int) -> int:
    """What `generate` holds: the KV cache, one block's work on the prompts, and a few logits."""
    config = model.config.get_text_config()
    layers, width, heads, key_heads, head_width, inner_width = Shape.of(config)
    prompt = max(map(len, prompts))
    # One layer's cache is copied as it grows, and is repeated for every head.
    cache = 2 * head_width * ((layers + 1) * key_heads + heads) * min(prompt + new_tokens, position_limit(model.config))
    prefill = prompt * (8 * width + 3 * inner_width)
    return len(prompts) * ((cache + prefill) * dtype.itemsize + config.vocab_size * 16)


def generation_sizes(
    model: PreTrainedModel,
    spec: Spec,
    longest_prompt: int,
    max_new_tokens: int,
    prompts: int,
    generations: int,
) -> GenerationSizes:
    """What a `ModelSampler` holds, where a step has so many `prompts`. All of it is spread over the cache's tokens."""
    config = model.config.get_text_config()
    layers, width, heads, key_heads, head_width, inner_width = Shape.of(config)

    def setting(*names: str) -> int:
        return next((value for name in names if isinstance(value := vars(config).get(name), int)), 0)

    dtype = PRECISIONS[spec.train.precision]
    decoder = decoder_for(model)
    longest = longest_prompt + max_new_tokens
    # Latent attention's keys and values are counted as they are after their projection.
    latent = setting("qk_nope_head_dim") + setting("qk_rope_head_dim") + setting("v_head_dim")
    of_layer = (heads * latent if setting("kv_lora_rank") else 2 * key_heads * head_width) * dtype.itemsize
    # One layer is copied as rows leave. transformers' attention may also repeat it for every head.
    copies = 1 if decoder is SharedPrefix else 1 + heads // key_heads
    token = (layers + copies) * of_layer + heads * 3 * FP32
    # A row has its logits, what a draw makes of them, and the states of linear attention or Mamba.
    state = setting("linear_num_value_heads") * setting("linear_key_head_dim") * setting("linear_value_head_dim")
    state += 2 * width * setting("mamba_d_state", "ssm_state_size", "state_size")
    row = config.vocab_size * (dtype.itemsize + 6 * FP32) + (layers + 1) * state * FP32
    # Without a cache, or once the rotary frequencies change, each completion is read as a prompt of its own.
    rereads = decoder is Uncached or same_rope_until(model, 1) < longest
    prefill = ((8 + 3 * setting("num_experts_per_tok")) * width + 3 * inner_width) * dtype.itemsize
    scores = heads * 3 * FP32 if attention_implementation(config).startswith("eager") else 0
    if rereads or decoder is not SharedPrefix:
        prefill += (longest if rereads else longest_prompt) * (scores or 1 + dtype.itemsize)
    # A batch may begin and end inside a group.
    fixed = longest_prompt * (2 * prefill + min(longest_prompt, QUERIES_AT_ONCE) * scores)
    if setting("num_experts_per_tok") and spec.launch.device == "cuda":
        most_in_a_call = prompts * (generations * longest if rereads else max(longest_prompt, generations))
        fixed += min(most_in_a_call * 3 * width * inner_width * dtype.itemsize, MOST_EXPERT_COPIES)
    group = longest_prompt * (1 if decoder is SharedPrefix else generations) + generations * max_new_tokens
    return GenerationSizes(
        COMPONENT,
        fixed=fixed + packed_bytes(model, dtype, torch.device(spec.launch.device)),
        per_token=token + math.ceil(row / max_new_tokens + prefill * (1 if rereads else longest_prompt / group)),
        least_tokens=longest,
        tokens=prompts * group,
    )


def _traced(
    losses: TokenLosses,
    component: Component,
    dtype: torch.dtype,
    image_rows: ImageRows | None,
    trial: Trial | None,
    layers: list[TiledLayer],
    longest: int,
    is_tiled: bool,
    with_gradients: bool = True,
) -> Activations:
    def of_length(length: int, image_rows: ImageRows | None = None) -> Activations:
        # Padded rows are traced as two of unequal length, since padding needs a mask.
        rows, images = image_rows or ([[0]] if losses.packs else [[0], [0]], lambda _tokens: {})
        rows = [row + [0] * (length - number - len(row)) for number, row in enumerate(rows)]
        trained = [[at == len(row) - 1 for at in range(len(row))] for row in rows]  # Logits are counted apart.
        with torch.set_grad_enabled(with_gradients):
            work = partial(trial, rows) if trial else partial(losses, rows, trained, CPU, images)
            trace = trace_memory(work, [component], dtype, layers, length / longest if is_tiled else math.inf)
        return Activations.of(trace, len(rows) * length)

    length = max(min(longest, LONGEST_TRACED), max(map(len, image_rows[0])) + 1 if image_rows else 3)
    each = of_length(length, image_rows)
    if longest <= length or losses.packs or has_no_square_masks(losses.model):
        return each
    # Its attention may keep a mask or its scores, and then a token costs more in a longer row.
    short = of_length(length // 2)
    long = of_length(length) if image_rows else each
    further = 2 * (longest / length - 1)
    assert each.checkpointed and long.checkpointed and short.checkpointed
    return replace(
        each,
        kept=each.kept + math.ceil(further * max(0, long.kept - short.kept)),
        checkpointed=each.checkpointed + math.ceil(further * max(0, long.checkpointed - short.checkpointed)),
    )


def _guessed(model: PreTrainedModel, itemsize: int, longest: int, has_images: bool) -> Activations:
    """A cautious guess at the activations, from the widths alone."""
    config = model.config.get_text_config()
    layers, width, heads, _, _, inner_width = Shape.of(config)
    block = max(40 * width, 22 * width + 5 * inner_width) * itemsize
    if attention_implementation(config) == "eager":  # It keeps every score: in fp32, rounded, and soft-capped.
        block += heads * longest * (FP32 + 2 * itemsize)
    kept = layers * block
    checkpointed = layers * width * itemsize + 2 * block
    vision = getattr(model.config, "vision_config", None)
    if has_images and vision:
        patches = MOST_PATCHES_PER_TOKEN * getattr(vision, "hidden_size", 1024) * itemsize
        depth = getattr(vision, "num_hidden_layers", None) or getattr(vision, "depth", 32)
        kept += 40 * patches * (depth if trains(model.get_encoder(modality="image")) else 1)
        checkpointed += (80 + depth) * patches
    return Activations(kept, checkpointed)
