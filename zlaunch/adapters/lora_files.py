"""Puts a saved LoRA or LoKr on a diffusers pipeline: with the stock loaders, and by layer name where they can't.

`load_lora_weights` knows the community's keys. But it reaches no T5 or language model, and takes few families' LoKr.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import LoKrConfig, LoraConfig, inject_adapter_in_model, set_peft_model_state_dict
from torch import nn

from zlaunch.adapters.methods import ADAPTER, layers_pattern, patterns_for
from zlaunch.compat.huggingface import lora_loadable_parts
from zlaunch.errors import some_of
from zlaunch.models.original_keys import Change, original_keys
from zlaunch.tensors.reader import TensorInfo, WeightFiles, header_of

LORA_SETTINGS = "lora_adapter_metadata"  # the key of the config in the header of a diffusers LoRA
DENOISERS = ("unet", "transformer")
LOADER_ERRORS = (ValueError, RuntimeError, KeyError, IndexError, AttributeError)
_KEY = re.compile(r"(?P<layer>.+)\.(?P<tensor>lora_(A|B|down|up)\.weight|lokr_\w+|alpha|dora_scale)")
_PEFT_NAMES = {"lora_down.weight": "lora_A.weight", "lora_up.weight": "lora_B.weight"}
# What kohya, LyCORIS, SimpleTuner, ai-toolkit and ComfyUI put before a layer's name, besides the part's.
_PREFIXES = {
    **dict.fromkeys(DENOISERS, ("diffusion_model", "lora_unet", "lora_transformer", "lycoris")),
    "text_encoder": ("lora_te", "lora_te1"),
    "text_encoder_2": ("lora_te2", "lora_te3"),  # The second is FLUX's T5.
    "text_encoder_3": ("lora_te3",),
    "text_encoder_4": ("text_encoders.llama.transformer.model",),
}

_Layers = dict[str, dict[str, torch.Tensor]]  # each layer's tensors, as peft names them, and its alpha


def add_lora_file(pipeline: Any, file: Path) -> None:
    """Adds a LoRA or a LoKr, in any tool's keys, to a pipeline whose parts may be unloaded."""
    source = WeightFiles(file.parent, (file.name,), exactly=True)
    parts = {name: model for name in _PREFIXES if (model := getattr(pipeline, name, None)) is not None}
    is_lokr = any(".lokr_" in key for key in source.layout)
    has_config = file.suffix == ".safetensors" and LORA_SETTINGS in (header_of(file).get("__metadata__") or {})
    if has_config and is_lokr:
        for name in parts.keys() & DENOISERS:
            parts[name].load_lora_adapter(file.parent, prefix=name, weight_name=file.name, adapter_name=ADAPTER)
        return
    loadable = lora_loadable_parts(type(pipeline))
    if any(key.startswith("transformer.") for key in source.layout):  # It takes no mixture of kohya's keys and its own.
        loadable = [name for name in loadable if any(key.startswith(f"{name}.") for key in source.layout)]
    by_name = {name: model for name, model in parts.items() if is_lokr or name not in loadable}
    places = {} if has_config else dict(_spellings(by_name))
    found: dict[str, _Layers] = defaultdict(lambda: defaultdict(dict))
    others = []
    for key in source.layout:
        if (split := _KEY.fullmatch(key)) and (place := places.get(split["layer"].replace(".", "_"))):
            part, layer = place
            found[part][layer][_PEFT_NAMES.get(split["tensor"], split["tensor"])] = source.read(key).float()
        else:
            others.append(key)
    if not found:
        pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name=ADAPTER)
    elif others and is_lokr:
        raise ValueError(f"it has no layer for {some_of(others, 2)}")
    elif others:
        pipeline.load_lora_weights(source.read_all(others), adapter_name=ADAPTER)
    for part, layers in found.items():
        (_add_lokr if is_lokr else _add_lora)(parts[part], layers)


def _spellings(parts: Mapping[str, nn.Module]) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each way in which a file may name a layer, with underscores for dots, and that layer's part and name."""
    for part, model in parts.items():
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
        originals = _original_names(model) if part in DENOISERS else {}
        for name in layers:
            inner = re.sub(r"^(model\.)?(language_model\.)?", "", name)
            for spelt in (name, inner, f"text_model.{name}", originals.get(name, name)):
                for prefix in (part, *_PREFIXES[part]):
                    yield f"{prefix}.{spelt}".replace(".", "_"), (part, name)


def _original_names(denoiser: nn.Module) -> dict[str, str]:
    """What kohya and ComfyUI call those layers that are whole layers there too."""
    layout = {name: TensorInfo.of(value) for name, value in denoiser.state_dict().items()}
    return {
        fused.keys[0].removesuffix(".weight"): key.removesuffix(".weight")
        for key, fused in (original_keys(type(denoiser).__name__, layout) or {}).items()
        if len(fused.parts) == 1 and fused.change == Change.NONE
    }


def _add_lora(model: nn.Module, layers: _Layers) -> None:
    for name, tensors in layers.items():
        if tensors.keys() - {"alpha"} != set(_PEFT_NAMES.values()):
            raise ValueError(f"{name} has {some_of(sorted(tensors))}, which is no plain LoRA")
    ranks = {name: len(tensors["lora_A.weight"]) for name, tensors in layers.items()}
    alphas = {name: float(tensors.pop("alpha", ranks[name])) for name, tensors in layers.items()}
    patterns = {"rank_pattern": patterns_for(ranks), "alpha_pattern": patterns_for(alphas)}
    inject_adapter_in_model(LoraConfig(target_modules=layers_pattern(layers), **patterns), model)
    values = {f"{name}.{key}": value for name, tensors in layers.items() for key, value in tensors.items()}
    set_peft_model_state_dict(model, values)


def _add_lokr(model: nn.Module, layers: _Layers) -> None:
    """Gives each layer the stored matrices, whatever their shapes. A peft config has one factor for all layers."""
    inject_adapter_in_model(LoKrConfig(target_modules=layers_pattern(layers)), model, low_cpu_mem_usage=True)
    for name, tensors in layers.items():
        layer: Any = model.get_submodule(name)
        weight = layer.get_base_layer().weight
        alpha = tensors.pop("alpha", None)
        if not tensors.keys() <= set(layer.adapter_layer_names):
            raise ValueError(f"{name} has {some_of(sorted(tensors))}, which is no plain LoKr")
        for key in layer.adapter_layer_names:
            getattr(layer, key).clear()
        for key, value in tensors.items():
            getattr(layer, key)[ADAPTER] = nn.Parameter(value.to(weight.dtype).contiguous())
        low = tensors.get("lokr_w2_b", tensors.get("lokr_w1_b"))
        rank = max(tensors["lokr_w2"].shape) if low is None else len(low)
        layer.r[ADAPTER] = rank
        layer.alpha[ADAPTER] = rank if low is None or alpha is None else float(alpha)  # It spares full matrices.
        layer.set_scale(ADAPTER, 1)
        sides = [tensors.get(f"lokr_{key}", tensors.get(f"lokr_{key}_a")) for key in ("w1", "w2")]
        if "lokr_t2" not in tensors and math.prod(len(side) for side in sides if side is not None) != len(weight):
            raise ValueError(f"its matrices for {name} are those of a layer of another size")
