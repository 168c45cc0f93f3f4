"""Puts a saved LoRA or LoKr on a diffusers pipeline: by the names of its layers, or else with the stock loader.

Each pipeline's `load_lora_weights` knows only some tools' keys, and passes over the alpha in some of those. It reaches
no T5 or language model, and takes few families' LoKr.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import LoKrConfig, LoraConfig, inject_adapter_in_model, set_peft_model_state_dict
from torch import Tensor, nn

from zlaunch.adapters.methods import ADAPTER, layers_pattern, patterns_for
from zlaunch.compat.huggingface import lora_loadable_parts
from zlaunch.errors import UsageError, some_of
from zlaunch.models.original_keys import Change, Fused, comfyui_key, original_keys
from zlaunch.noise_levels import HIGH_NOISE, LOW_NOISE, NOISE_LEVEL_KEY, NOISE_LEVELS, denoiser_named_by, partner_of
from zlaunch.spec.schema import DENOISERS
from zlaunch.tensors.reader import LORA_FILE, TensorInfo, WeightFiles, file_fault, header_of

LORA_SETTINGS = "lora_adapter_metadata"  # the key of the config in the header of a diffusers LoRA
LOADER_ERRORS = (ValueError, RuntimeError, KeyError, IndexError, AttributeError, AssertionError)
_DOWN = "lora_A.weight"
_UP = "lora_B.weight"
_KEY = re.compile(r"(?P<layer>.+)\.(?P<tensor>lora_(A|B|down|up)\.weight|lokr_\w+|alpha|dora_scale)")
_OF_WAN = re.compile(r"(diffusion_model|lora_unet|(lora_)?transformer|lycoris)[._]blocks[._]\d+[._](\w*attn[12._]|ffn)")
_PEFT_NAMES = {"lora_down.weight": _DOWN, "lora_up.weight": _UP}
# What kohya, LyCORIS, SimpleTuner, ai-toolkit and ComfyUI put before a layer's name, besides the part's.
_PREFIXES = {
    **dict.fromkeys(DENOISERS, ("diffusion_model", "lora_unet", "lora_transformer", "lycoris")),
    "text_encoder": ("lora_te", "lora_te1", "text_encoders"),
    "text_encoder_2": ("lora_te2", "lora_te3", "text_encoders"),  # The second is FLUX's T5.
    "text_encoder_3": ("lora_te3", "text_encoders"),
    "text_encoder_4": ("text_encoders",),
}
# ComfyUI's name of a text encoder. Apart from two CLIPs, a pipeline's encoders differ in the names of their layers.
_COMFYUI_ENCODER = re.compile(r"(?<=^text_encoders\.)(?!clip)\w+\.transformer\.(model\.)?")

_Factors = dict[str, Tensor]  # one layer's tensors, as peft names them, and its alpha


def add_lora_file(pipeline: Any, file: Path) -> bool:
    """Adds a LoRA or a LoKr, in any tool's keys, to a pipeline whose parts may be unloaded.

    Returns whether every key is known to have found its layer. The stock loader may leave some out.
    """
    source = WeightFiles(file.parent, (file.name,), exactly=True)
    parts = {name: model for name in _PREFIXES if (model := getattr(pipeline, name, None)) is not None}
    into = {}
    if getattr(pipeline, LOW_NOISE, None) is not None and _required_denoiser(file) == LOW_NOISE:
        parts[HIGH_NOISE] = getattr(pipeline, LOW_NOISE)  # Its keys are those of a first denoiser.
        into = {"load_into_transformer_2": True}
    is_lokr = is_lokr_file(source.layout)
    loadable = [] if is_lokr else stock_parts(type(pipeline), parts)
    if LORA_SETTINGS in _metadata_of(file):
        if not loadable:
            for name in parts.keys() & DENOISERS:
                parts[name].load_lora_adapter(file.parent, prefix=name, weight_name=file.name, adapter_name=ADAPTER)
        else:
            pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name=ADAPTER, **into)
        return False

    places = dict(_spellings(parts))
    named: dict[str, dict[str, str]] = defaultdict(dict)  # by a layer's spelling: the key of each of its tensors
    unknown = []
    for key in source.layout:
        split = _KEY.fullmatch(_COMFYUI_ENCODER.sub("", key))
        if split and (spelt := split["layer"].replace(".", "_")) in places:
            named[spelt][_PEFT_NAMES.get(split["tensor"], split["tensor"])] = key
        else:
            unknown.append(key)
    own_keys = [key for key in source.layout if key.startswith("transformer.")]
    if unknown and (not loadable or any(key.endswith(".alpha") for key in own_keys)):  # FLUX's loader would drop those.
        raise ValueError(f"it has no layer for {some_of(unknown, 2)}")
    if unknown:
        known = [key for spelt in list(named) if places[spelt][0] in loadable for key in named.pop(spelt).values()]
        pipeline.load_lora_weights(source.read_all([*known, *unknown]), adapter_name=ADAPTER, **into)

    layers: dict[str, dict[str, _Factors]] = defaultdict(dict)
    folds_alpha = "transformer" in parts and not own_keys
    for spelt, keys in named.items():
        part, weight = places[spelt]
        factors = {name: source.read(key) for name, key in keys.items()}
        for layer, own in (_lokr_of(weight, factors) if is_lokr else _lora_of(weight, factors, folds_alpha)).items():
            if layers[part].setdefault(layer, own) is not own:
                raise ValueError(f"it has two adapters of {layer}")
    for part, found in layers.items():
        (_add_lokr if is_lokr else _add_lora)(parts[part], found)
    return not unknown


def lora_file_of(part: str) -> Path:
    """Where a LoRA's folder has the file from which `load_lora_weights` fills this part."""
    return Path(LOW_NOISE if part == LOW_NOISE else "", LORA_FILE)


def lora_files_in(folder: Path) -> list[Path]:
    return [folder / file for file in map(lora_file_of, NOISE_LEVELS) if (folder / file).exists()]


def with_partner(file: Path) -> list[Path]:
    """The files of the LoRA that this one is part of. Those of Wan 2.2's two denoisers are used together."""
    if not denoiser_of_file(file):
        return [file]
    if file.name == LORA_FILE:
        return lora_files_in(lora_folder_of(file))
    return [file, *filter(None, [partner_of(file)])]


def lora_folder_of(file: Path) -> Path:
    return file.parent.resolve().parent if file.parent.resolve().name == LOW_NOISE else file.parent


def denoiser_of_file(file: Path) -> str | None:
    """Which of Wan 2.2's denoisers a LoRA is for, if its header or its name says so.

    A bare `low` may as well be that of `low_poly`, so it counts only beside a file with `high` in its place.
    """
    if not file.is_file() or file.suffix != ".safetensors" or file_fault(file):
        return None
    level = _metadata_of(file).get(NOISE_LEVEL_KEY)
    if not level and not any(map(_OF_WAN.match, header_of(file))):
        return None
    marked = next((part for part in NOISE_LEVELS if NOISE_LEVELS[part] == level), None)
    named = denoiser_named_by(file.name, in_full=not partner_of(file))
    if marked and named and marked != named:
        raise UsageError(
            f"{file} is named as a {NOISE_LEVELS[named]} LoRA, and was trained as a {level} one. Rename it."
        )
    return marked or named


def _required_denoiser(file: Path) -> str:
    if not (denoiser := denoiser_of_file(file)):
        raise UsageError(
            "this model has two denoisers, and nothing says which of them the LoRA is for. Put high_noise or low_noise "
            "into the name of its file. If it is for both, keep a copy under each name."
        )
    return denoiser


def _metadata_of(file: Path) -> dict[str, str]:
    return (header_of(file).get("__metadata__") or {}) if file.suffix == ".safetensors" else {}


def stock_parts(pipeline_class: type, parts: Mapping[str, nn.Module]) -> list[str]:
    """The parts that `load_lora_weights` reaches. It takes a text encoder for a CLIP, even Chroma's T5."""
    listed = (name for name in lora_loadable_parts(pipeline_class) if name in parts)
    return [name for name in listed if name in DENOISERS or type(parts[name]).__name__.startswith("CLIP")]


def is_lokr_file(layout: Mapping[str, TensorInfo]) -> bool:
    return any(".lokr_" in key for key in layout)


def unused_alphas(layout: Mapping[str, TensorInfo]) -> set[str]:
    """The alphas of a LoKr's full matrices, which scale nothing. ai-toolkit's are too large for fp16, so infinite."""
    layers = (key.removesuffix(".alpha") for key in layout if key.endswith(".alpha"))
    return {f"{layer}.alpha" for layer in layers if f"{layer}.lokr_w1" in layout and f"{layer}.lokr_w2" in layout}


def _spellings(parts: Mapping[str, nn.Module]) -> Iterator[tuple[str, tuple[str, Fused]]]:
    """Each way in which a file may name a layer, with underscores for dots, and the part and weight that it means.

    An original key, as kohya and ComfyUI use them, may stand for several layers whose weights are stacked.
    """
    clips = [part for part, model in parts.items() if type(model).__name__.startswith("CLIP")]
    for part, model in parts.items():
        kind = type(model).__name__
        prefixes = (part, *_PREFIXES[part], *(["lora_te1"] if clips == [part] else []))  # HunyuanVideo's is its second.
        layout = {name: TensorInfo.of(value) for name, value in model.state_dict().items()}
        layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        own = {f"{name}.weight": Fused({f"{name}.weight": layout[f"{name}.weight"]}) for name in layers}
        originals = (original_keys(kind, layout) or {}) if part in DENOISERS else {}
        originals |= {comfyui_key(kind, key): weight for key, weight in originals.items()}
        for key, weight in (originals | own).items():
            if weight.parts.keys() <= own.keys() and weight.change in (Change.NONE, Change.SWAPPED):
                name = key.removesuffix(".weight")
                for spelt in (name, re.sub(r"^(model\.)?(language_model\.)?", "", name), f"text_model.{name}"):
                    for prefix in prefixes:
                        yield f"{prefix}.{spelt}".replace(".", "_"), (part, weight)


def _lora_of(weight: Fused, factors: _Factors, folds_alpha: bool) -> dict[str, _Factors]:
    """The LoRA of each layer that is a part of this weight."""
    names = [key.removesuffix(".weight") for key in weight.parts]
    if factors.keys() - {"alpha"} != {_DOWN, _UP}:
        raise ValueError(f"{names[0]} has {some_of(sorted(factors))}, which is no plain LoRA")
    down, up = factors[_DOWN], factors[_UP]
    if (len(up), down.shape[1]) != weight.info.shape[:2]:
        raise ValueError(f"its matrices for {names[0]} are those of a layer of another size")
    scale = float(factors.get("alpha", len(down))) / len(down)
    if folds_alpha and scale > 0:
        # This is how diffusers reads kohya's keys for a transformer. A run's `lora.init` must keep those very values.
        balance = 2 ** max(0, math.ceil(-math.log2(2 * scale) / 2))
        down, up, scale = down * (scale * balance), up / balance, 1.0
    if weight.change == Change.SWAPPED:
        up = torch.cat(up.chunk(2)[::-1])
    blocks = dict(zip(names, up.split([info.shape[0] for info in weight.parts.values()]), strict=True))
    # Where layers were trained apart and then stacked, each has its own columns of B, and the others are zero.
    columns = {name: block.flatten(1).any(0) for name, block in blocks.items()}
    if len(names) == 1 or not up.any() or torch.stack(list(columns.values())).sum(0).max() > 1:
        columns = dict.fromkeys(names, torch.ones(len(down), dtype=torch.bool))
    return {
        name: {_DOWN: down[used], _UP: blocks[name][:, used], "alpha": used.sum().double() * scale}
        for name, used in columns.items()
        if used.any()
    }


def _lokr_of(weight: Fused, factors: _Factors) -> dict[str, _Factors]:
    name = weight.keys[0].removesuffix(".weight")
    if len(weight.parts) > 1 or weight.change != Change.NONE:
        raise ValueError(f"its LoKr of {name} is for a weight that diffusers stores in pieces, and can't be split")
    return {name: factors}


def _add_lora(model: nn.Module, layers: Mapping[str, _Factors]) -> None:
    ranks = {name: len(factors[_DOWN]) for name, factors in layers.items()}
    alphas = {name: float(factors.pop("alpha")) for name, factors in layers.items()}
    patterns = {"rank_pattern": patterns_for(ranks), "alpha_pattern": patterns_for(alphas)}
    inject_adapter_in_model(LoraConfig(target_modules=layers_pattern(layers), **patterns), model)
    values = {f"{name}.{key}": value for name, factors in layers.items() for key, value in factors.items()}
    set_peft_model_state_dict(model, values)


def _add_lokr(model: nn.Module, layers: Mapping[str, _Factors]) -> None:
    """Gives each layer the stored matrices, whatever their shapes. A peft config has one factor for all layers."""
    inject_adapter_in_model(LoKrConfig(target_modules=layers_pattern(layers)), model, low_cpu_mem_usage=True)
    for name, factors in layers.items():
        layer: Any = model.get_submodule(name)
        weight = layer.get_base_layer().weight
        alpha = factors.pop("alpha", None)
        if not factors.keys() <= set(layer.adapter_layer_names):
            raise ValueError(f"{name} has {some_of(sorted(factors))}, which is no plain LoKr")
        if _size_of_product(factors) != (len(weight), weight[0].numel()):
            raise ValueError(f"its matrices for {name} are those of a layer of another size")
        for key in layer.adapter_layer_names:
            getattr(layer, key).clear()
        for key, value in factors.items():
            getattr(layer, key)[ADAPTER] = nn.Parameter(value.to(weight.dtype).contiguous())
        low = factors.get("lokr_w2_b", factors.get("lokr_w1_b"))
        rank = max(factors["lokr_w2"].shape) if low is None else len(low)
        layer.r[ADAPTER] = rank
        layer.alpha[ADAPTER] = rank if low is None or alpha is None else float(alpha)  # It spares full matrices.
        layer.set_scale(ADAPTER, 1)


def _size_of_product(factors: _Factors) -> tuple[int, int]:
    """The rows of a LoKr's update, and the elements of each. `lokr_t2` is the core of a Tucker decomposition."""
    rows = columns = 1
    for side in ("lokr_w1", "lokr_w2"):
        first, last = (factors[side],) * 2 if side in factors else (factors[f"{side}_a"], factors[f"{side}_b"])
        rows *= first.shape[1 if side == "lokr_w2" and "lokr_t2" in factors else 0]
        columns *= last[0].numel()
    return rows, columns * (factors["lokr_t2"][0, 0].numel() if "lokr_t2" in factors else 1)
