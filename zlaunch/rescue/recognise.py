"""Tells from their names whether stored tensors are a model, a peft adapter or a pipeline's LoRA."""

from pathlib import Path

from zlaunch.rescue import keys
from zlaunch.rescue.faults import file_fault, header_of
from zlaunch.rescue.finding import Tensors
from zlaunch.rescue.folders import adapter_settings
from zlaunch.rescue.keys import Rekeyed
from zlaunch.weights.saved_adapter import PEFT_PREFIX
from zlaunch.weights.source import LORA_FILE
from zlaunch.weights.tensors import Weights
from zlaunch.weights.zero_shards import ZeroShards

LORA_SETTINGS = "lora_adapter_metadata"


def recognise(weights: Weights, origin: Path, homes: list[Path]) -> Tensors:
    names, settings = list(weights.layout), adapter_settings(homes)
    trained, aliases = (weights.trained, weights.aliases) if isinstance(weights, ZeroShards) else ([], {})
    is_pefts = origin.name.startswith("adapter_model") or (settings is not None and origin.is_dir())
    if not keys.is_lora(names):
        if is_pefts:  # one of peft's other methods
            return Tensors("adapter", Rekeyed.of(weights, {name: name for name in names}), origin, homes, settings)
        shared = {keys.bare(alias): keys.bare(owner) for alias, owner in aliases.items()}
        return Tensors("model", Rekeyed.of(weights, {keys.bare(n): n for n in names}), origin, homes, aliases=shared)

    own = {name: name for name in (*trained, *keys.adapter_part(names, settings))}
    own |= {alias: owner for alias, owner in aliases.items() if owner in own and ".modules_to_save." in alias}
    if is_pefts or not keys.is_of_a_pipeline(own):
        rekeyed = Rekeyed.of(weights, keys.adapter_keys(own, PEFT_PREFIX))
        return Tensors("adapter", rekeyed, origin, homes, settings, lacks_alpha=not settings)
    part, metadata = keys.denoiser_of(own), _metadata(homes[0] / LORA_FILE if origin.is_dir() else origin)
    rekeyed = Rekeyed.of(weights, keys.adapter_keys(own, f"{part}." if part else ""))
    lacks_alpha = origin.is_dir() and LORA_SETTINGS not in metadata
    return Tensors("LoRA", rekeyed, origin, homes, metadata=metadata, lacks_alpha=lacks_alpha)


def _metadata(path: Path) -> dict[str, str]:
    return header_of(path).get("__metadata__") or {} if path.suffix == ".safetensors" and not file_fault(path) else {}
