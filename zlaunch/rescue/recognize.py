"""Tells from their names whether stored tensors are a model, a peft adapter or a pipeline's LoRA."""

import re
from pathlib import Path

from zlaunch.rescue import keys
from zlaunch.rescue.faults import file_fault, header_of
from zlaunch.rescue.finding import Tensors
from zlaunch.rescue.folders import adapter_settings
from zlaunch.rescue.keys import Rekeyed
from zlaunch.weights.saved_adapter import LORA_KEY, PEFT_PREFIX
from zlaunch.weights.source import LORA_FILE, Source
from zlaunch.weights.tensors import Weights
from zlaunch.weights.zero_shards import ZeroShards

LORA_SETTINGS = "lora_adapter_metadata"
_EMBEDDING = re.compile(r"\.(embed_tokens|lm_head|wte|embed_in|embed_out|word_embeddings)(\.base_layer)?\.weight$")


def recognize(weights: Weights, origin: Path, homes: list[Path]) -> Tensors:
    names, settings = list(weights.layout), adapter_settings(homes)
    trained, aliases = (weights.trained, weights.aliases) if isinstance(weights, ZeroShards) else ([], {})
    is_state = not isinstance(weights, Source)  # which has the live model's names, and no metadata
    is_pefts = origin.name.startswith("adapter_model") or (settings is not None and is_state)
    if not keys.is_lora(names):
        if is_pefts:  # one of peft's other methods
            return Tensors("adapter", Rekeyed.of(weights, {name: name for name in names}), origin, homes, settings)
        return _whole_model(weights, origin, homes, trained, aliases)

    # kohya's alphas are buffers, and so are some tensors of the modules that peft trains whole.
    untrained = [name for name in names if ".modules_to_save." in name or keys.KOHYA_KEY.search(name)]
    chosen = [*trained, *untrained] if trained else keys.adapter_part(names, settings)
    own = {name: name for name in chosen}
    own |= {alias: owner for alias, owner in aliases.items() if owner in own and ".modules_to_save." in alias}
    if not is_pefts and (is_state or not origin.name.startswith("pytorch_lora")):
        own = keys.without_pipeline_wrapper(own)
    file = homes[0] / LORA_FILE if is_state else origin
    if not is_pefts and (keys.is_of_a_pipeline(own) or (file.name.startswith("pytorch_lora") and file.exists())):
        return _pipeline_lora(weights, own, origin, homes, file)
    if not is_pefts and not any(map(LORA_KEY.search, own)):  # a LoRA of the script's own making, which no loader knows
        return _whole_model(weights, origin, homes, trained, aliases)

    tensors = Tensors("adapter", Rekeyed({}), origin, homes, settings, lacks_alpha=not settings)
    if any(PEFT_PREFIX in name for name in own if LORA_KEY.search(name)):
        outside = {keys.bare(name): own.pop(name) for name in list(own) if PEFT_PREFIX not in name}
        tensors.extras = Rekeyed.of(weights, outside) if outside else None
    tensors.weights = Rekeyed.of(weights, keys.adapter_keys(own, PEFT_PREFIX))
    frozen = {name: name for name in names if name not in own and _EMBEDDING.search(name)}
    tensors.embeddings = Rekeyed.of(weights, keys.adapter_keys(frozen, PEFT_PREFIX)) if frozen else None
    return tensors


def _whole_model(
    weights: Weights, origin: Path, homes: list[Path], trained: list[str], aliases: dict[str, str]
) -> Tensors:
    rekeyed = Rekeyed.of(weights, {keys.bare(name): name for name in weights.layout})
    shared = {keys.bare(alias): keys.bare(owner) for alias, owner in aliases.items()}
    return Tensors("model", rekeyed, origin, homes, aliases=shared, trained=list(map(keys.bare, trained)))


def _pipeline_lora(weights: Weights, own: dict[str, str], origin: Path, homes: list[Path], file: Path) -> Tensors:
    """In shards, the names are those within the denoiser."""
    has_parts = any(keys.bare(name).startswith(keys.PARTS) for name in own)
    part = keys.denoiser_of(own) or (None if has_parts else "transformer")
    rekeyed = Rekeyed.of(weights, keys.adapter_keys(own, f"{part}." if part else ""))
    is_readable = file.suffix == ".safetensors" and not file_fault(file)
    metadata = (header_of(file).get("__metadata__") or {}) if is_readable else {}
    has_alpha = any(LORA_KEY.search(name) for name in own)  # before diffusers used peft, it was the rank
    lacks_alpha = file != origin and has_alpha and LORA_SETTINGS not in metadata
    return Tensors("LoRA", rekeyed, origin, homes, metadata=metadata, lacks_alpha=lacks_alpha)
