"""Shrinks a transformers model to a miniature with random weights.

It keeps the classes, the tokenizer, the vocabulary and any tied weights, and about the fewest layers that include every
kind of layer.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, GenerationConfig, PreTrainedConfig

from zlaunch.errors import ZlaunchError
from zlaunch.models.component import parameters_on_meta
from zlaunch.models.miniature import HEAD_WIDTH, HEADS, Settings, sections
from zlaunch.models.prequantized import without_quantization
from zlaunch.models.side_files import CODE_FILES, MODEL_SETTINGS, TOKENIZER_FILES, copy_files
from zlaunch.spec import Spec
from zlaunch.tasks.base import CPU
from zlaunch.tasks.language.classify import class_logits, trial_tokens
from zlaunch.tasks.language.kinds import CAUSAL, CLASSIFIER, REWARD, SEQ2SEQ, Kind
from zlaunch.tasks.language.model import generate, greedy, image_inputs, logits_of, text_inputs
from zlaunch.tasks.language.seq2seq import Seq2SeqLosses
from zlaunch.tasks.language.tokenizer import Tokenization, has_vision

Trial = Callable[[Any], None]

DEPTHS = (2, 3, 4, 6, 8, 12, 16, 24, 1000)
MOST_PARAMETERS = 200_000_000
EXPERTS = 4

# Architectures name the same things in many ways.
_DEPTH = re.compile(
    r"(num_|n_)(hidden_|decoder_|encoder_|transformer_)?(layers?|blocks)|(decoder|encoder)_layers|depth|layers"
    r"|conf_num_hidden_layers|num_layers_per_stack"
)
_WIDTH = re.compile(
    r"(text_|vision_|audio_|out_|mm_|attention_|encoder_|decoder_)?hidden_(size|dim)|d_model|n_embd|emb(ed|edding)?_(dim|size)"
    r"|word_embed_proj_dim|(project|projection|vision_output|output_proj|projector_(in|out)put)_dims?|dim_model"
    r"|lru_width|(in|out)put_embedding_size|hidden_size_global|conv_dim(_out)?|block_dim|dim|pooler_hidden_size"
)
_HEADS = re.compile(
    r"(\w+_)?(num_|n_)(\w+_)?heads?(_per_layer)?|\w+_attention_heads|attention_heads|multi_query_group_num"
)
_HEAD_WIDTH = re.compile(r"(\w+_)?head_(dim|size)|d_kv|d_head|dim_head|kv_channels|mamba_d_head")
# The most that each of the others may be.
_LIMITS = {
    r"(\w+_)?(intermediate|ffn|ffn_hidden|ff|feed_forward|mlp)_(size|dim)(_\w+)?|d_ff|dff|dim_ff|n_inner|d_inner": 64,
    r"\w+_lora_rank|(\w+_)?d_state|(ssm_)?state_size|laurel_rank|time_step_rank|mamba_dt_rank|adapter_rank": 16,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": EXPERTS,
    r"(num_)?experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|num_selected_experts|experts_top_k": 2,
    r"n_groups?|topk_group|mamba_n_groups|num_expert_group|first_k_dense_replace|(num|n)_dense_layers": 1,
    r"(mamba_)?chunk_size": 32,
    r"hidden_size_per_layer_input": 4,  # Each layer has an embedding table, with a row for each token.
    r"rotary_dim": HEAD_WIDTH // 2,
    r"num_kv_shared_layers": 0,
}
# The key that counts a Mamba layer's heads, and the key of their size.
_MAMBA_HEADS = {"mamba_n_heads": "mamba_d_head", "n_mamba_heads": "mamba_headdim", "num_heads": "head_dim"}
_LAYER_NUMBERS = ("deepstack_visual_indexes", "vision_feature_layer", "intermediate_layers_indices")


class CannotShrink(ZlaunchError):
    def __init__(self, what: str, error: Exception) -> None:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        super().__init__(f"no miniature of this {what} works ({cause}).")


def save_language_model(spec: Spec, tokenization: Tokenization, folder: Path, has_images: bool, seed: int = 0) -> Any:
    """Saves a miniature in `folder`, with the real tokenizer's files, and returns it."""
    trust_remote_code = spec.model.trust_remote_code
    kind = tokenization.kind

    def trial(model: Any) -> None:
        _TRIALS[kind](model)
        if spec.eval.prompts and not kind.pools:
            model.generation_config = greedy(tokenization.generation_config or model.generation_config)
            generate(model, text_inputs([[5, 6]], 5, CPU), 0, 2)
        if has_images and tokenization.vision:
            tokens = tokenization.vision.stand_in["input_ids"]
            images = image_inputs(tokenization.vision.stand_in, tokens, torch.float32)
            logits_of(model, {"input_ids": tokens} | images)

    folder.mkdir()
    code = CODE_FILES if trust_remote_code else ()
    copy_files(tokenization.folder, folder, (*MODEL_SETTINGS, *TOKENIZER_FILES, *code))
    model = shrunk(tokenization.config, folder, trial, trust_remote_code, kind, seed)
    model.generation_config = GenerationConfig()  # A published one may be too lax to be saved.
    # transformers refuses to save tensors that remote code shares without declaring it.
    tensors = model.to(tokenization.config.dtype or torch.float32).state_dict()
    untied = {name: tensor.clone() for name, tensor in tensors.items() if name not in model.all_tied_weights_keys}
    model.save_pretrained(folder, state_dict=untied)
    (folder / "generation_config.json").unlink(missing_ok=True)
    copy_files(tokenization.folder, folder, ["generation_config.json"])
    return model


def shrunk(
    config: PreTrainedConfig,
    folder: Path,
    trial: Trial,
    trust_remote_code: bool = False,
    kind: Kind = CAUSAL,
    seed: int = 0,
) -> Any:
    """The smallest model that has every kind of layer and passes `trial`. Its config.json is left in `folder`."""
    auto = AutoModelForImageTextToText if kind is CAUSAL and has_vision(config) else kind.auto_class
    real = json.loads(without_quantization(config).to_json_string(use_diff=False))

    def built(settings: Settings) -> Any:
        # The config goes through its file, as it will for the ranks.
        (folder / "config.json").write_text(json.dumps(settings))
        small = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        return auto.from_config(small, dtype=torch.float32, trust_remote_code=trust_remote_code)

    def kinds_and_size(settings: Settings) -> tuple[set[Any], int]:
        with parameters_on_meta():
            model = built(settings)
        names = {re.sub(r"\d+", "", name) for name, _ in model.named_parameters()}
        return names | set(_layer_kinds(settings)), model.num_parameters()

    failures: list[Exception] = []
    for keeps_heads in (False, True):
        narrow = narrowed(real, keeps_heads)
        wanted = None
        for depth in DEPTHS:
            try:
                wanted = wanted or kinds_and_size(narrow)[0]
                settings = shallow(narrow, depth)
                kinds, size = kinds_and_size(settings)
                if size > MOST_PARAMETERS:
                    raise ValueError(f"it still has {size:,} parameters")
                if kinds >= wanted:
                    torch.manual_seed(seed)
                    with torch.no_grad():
                        model = built(settings).eval()
                        trial(model)
                    return model
            except Exception as error:  # A config's validation, a constructor and a forward can raise anything.
                failures.append(error)
                if not wanted or shallow(narrow, depth) == narrow:
                    break
    raise CannotShrink(config.model_type, failures[0])


def try_text(model: Any) -> None:
    _require_finite(logits_of(model, text_inputs([[5, 6, 7, 8, 9], [5, 6]], 5, CPU))[0])


def _try_seq2seq(model: Any) -> None:
    _require_finite(Seq2SeqLosses(model, 5)([[5, 6, 7, 8, 9]], [[False] * 3 + [True] * 2], CPU))


def _try_classifier(model: Any) -> None:
    _require_finite(class_logits(model, {"tokens": [trial_tokens(model, 9)]}, CPU))


def _require_finite(values: torch.Tensor) -> None:
    if not values.isfinite().all():
        raise ValueError("its logits are not finite")


_TRIALS: dict[Kind, Trial] = {
    CAUSAL: try_text,
    SEQ2SEQ: _try_seq2seq,
    CLASSIFIER: _try_classifier,
    REWARD: _try_classifier,
}


def narrowed(settings: Settings, keeps_heads: bool = False) -> Settings:
    """Makes a config's widths small. `keeps_heads` spares the head size, from which some models derive other sizes."""
    head = _head_width(settings) if keeps_heads else HEAD_WIDTH
    small = {key: _narrowed(key, value, head, keeps_heads) for key, value in settings.items()}
    return small | _derived(settings, small) | ({} if keeps_heads else _rope_settings(settings))


def shallow(settings: Settings, most: int) -> Settings:
    """Cuts each stack in a config to its first `most` layers."""
    depths = {value for key, value in settings.items() if _DEPTH.fullmatch(key) and _is_count(value)}

    def cut(key: str, value: Any) -> Any:
        if key == "per_layer_config" and value:
            return {number: layer for number, layer in value.items() if int(number) < most}
        if isinstance(value, dict):
            return shallow(value, most)
        if _DEPTH.fullmatch(key) and _is_count(value):
            return min(value, most)
        if key in _LAYER_NUMBERS and isinstance(value, list):
            return [max(-most, min(number, place)) for place, number in enumerate(value[:most])]
        if isinstance(value, list | tuple | str) and len(value) in depths and _is_by_layer(key, value):
            return value[:most]
        if isinstance(value, list) and re.search(r"layers?(_ids|_idx|_indices)?$|_idxs$|_indexes$", key):
            return [number for number in value if not isinstance(number, int) or number < most]
        return value

    return {key: cut(key, value) for key, value in settings.items()}


def _layer_kinds(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields the kinds of layers that no weight's name tells apart, such as sliding and full attention."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _layer_kinds(value)
        elif key.endswith(("layer_types", "block_type", "no_rope_layers", "attention_layers")) and value:
            yield from ((key, str(kind)) for kind in value if isinstance(kind, str) or kind in (0, 1))


def _narrowed(key: str, value: Any, head: int, keeps_heads: bool) -> Any:
    if isinstance(value, dict):
        return narrowed(value, keeps_heads)
    if isinstance(value, list | tuple) and value and all(map(_is_count, value)):
        return [_narrowed(key, one, head, keeps_heads) for one in value]
    if not _is_count(value):
        return value
    if _WIDTH.fullmatch(key):
        return HEADS * head
    if _HEADS.fullmatch(key):
        return min(value, HEADS)
    if _HEAD_WIDTH.fullmatch(key):
        return value if keeps_heads else HEAD_WIDTH
    if key == "rotary_dim" and keeps_heads:
        return value
    return min([value, *(most for pattern, most in _LIMITS.items() if re.fullmatch(pattern, key))])


def _derived(real: Settings, small: Settings) -> Settings:
    """The values that must agree with others that were narrowed."""
    derived: Settings = {}
    counts = {key: value for key, value in real.items() if _is_count(value)}
    if 0 < counts.get("num_key_value_heads", 0) < counts.get("num_attention_heads", 0):
        derived["num_key_value_heads"] = 1
    if counts.get("attention_hidden_size") == 2 * counts.get("hidden_size", 0):  # It attends to the embedding too.
        derived["attention_hidden_size"] = 2 * small["hidden_size"]
        derived["attention_head_dim"] = 2 * small["hidden_size"] // HEADS
    for prefix in (key.removesuffix("qk_nope_head_dim") for key in real if key.endswith("qk_nope_head_dim")):
        parts = [f"{prefix}qk_nope_head_dim", f"{prefix}qk_rope_head_dim"]
        for whole in (f"{prefix}qk_head_dim", f"{prefix}head_dim"):
            if real.get(whole) == sum(real.get(part) or 0 for part in parts):
                derived[whole] = sum(small[part] for part in parts)
    inner = small.get("hidden_size", 0) * (small.get("mamba_expand") or small.get("expand") or 0)
    if small.get("mamba_d_ssm"):
        derived["mamba_d_ssm"] = inner
    for count, width in _MAMBA_HEADS.items():
        if inner and _is_count(small.get(count)) and _is_count(small.get(width)):
            derived[width] = int(inner) // small[count]
    return derived


def _rope_settings(real: Settings) -> Settings:
    """The RoPE settings, with their lists cut to one value for each pair of a small head's features."""

    def fitted(rope: Settings) -> Settings:
        share = rope.get("partial_rotary_factor") or real.get("partial_rotary_factor") or 1
        pairs = int(HEAD_WIDTH * share) // 2
        changed = {key: fitted(value) for key, value in rope.items() if isinstance(value, dict)}
        changed |= {key: rope[key][:pairs] for key in ("short_factor", "long_factor") if rope.get(key)}
        return rope | changed | {key: sections(pairs, rope[key]) for key in ("mrope_section",) if rope.get(key)}

    return {key: fitted(real[key]) for key in ("rope_parameters", "rope_scaling") if isinstance(real.get(key), dict)}


def _head_width(settings: Settings) -> int:
    """The head size of the text model, so that a vision tower's output is as wide as the text."""
    settings = settings.get("text_config") or settings
    counts = {key: value for key, value in settings.items() if _is_count(value)}
    widths = [counts[key] for key in counts if key in ("hidden_size", "d_model", "n_embd")]
    heads = [counts[key] for key in counts if key in ("num_attention_heads", "n_head", "n_heads", "num_heads")]
    derived = (width // count for width, count in itertools.product(widths, heads))
    return settings.get("head_dim") or next(derived, HEAD_WIDTH)


def _is_by_layer(key: str, value: Any) -> bool:
    return "pattern" in key if isinstance(value, str) else not re.search("token|section|factor|architectures", key)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
