"""`lora.init` for a pipeline: a saved LoRA or LoKr, whose shape and values a run starts from."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lokr import LoKrLayer
from safetensors.torch import load_file

from zlaunch.adapters.inject import convolution_layers, inherit_lora_settings, is_convolution
from zlaunch.adapters.lokr import factor_of, is_full
from zlaunch.adapters.methods import ADAPTER, adapter_layers, is_adapter_tensor
from zlaunch.adapters.saved import cached_values, read_diffusers_lora
from zlaunch.adapters.selection import names_layer
from zlaunch.errors import UsageError, about
from zlaunch.models.component import trainable
from zlaunch.spec import Spec
from zlaunch.spec.adapter_checks import NOT_FOR_LOKR
from zlaunch.spec.schema import LoraSpec
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.models import PipelineModels

InitialLora = dict[str, Any]  # the LoRA of `lora.init`, as JSON values

_MERGE_IT = "Merge it with zlaunch export --merge, and train on that pipeline."


def read_initial_lora(family: Family, lora: LoraSpec | None) -> InitialLora | None:
    """Reads `lora.init`. It returns the LoRA's shape, and a cache file of its values under the names used here."""
    if not lora or not lora.init:
        return None
    with about("lora.init"):
        models = read_diffusers_lora(family.base, Path(lora.init))
        adapted = {part: adapter_layers(model.module) for part, model in models.items()}
        shape = _shape_of([layer for layers in adapted.values() for layer in layers.values()], lora)
    layers = {
        part: [name for name, layer in found.items() if not (_is_unused(family, part, name) or _is_blank(layer))]
        for part, found in adapted.items()
    }
    values = {
        f"{part}.{name}.{key}": value
        for part, names in layers.items()
        for name in names
        for key, value in _values_of(adapted[part][name]).items()
    }
    return cached_values(values) | shape | {"layers": layers}


def with_parts_of(spec: Spec, initial: InitialLora | None) -> Spec:
    """The spec, with `train.components` set to the parts that the initial LoRA adapts."""
    if not initial:
        return spec
    parts = list(initial["layers"])
    if set(spec.train.components or parts) != set(parts):
        raise UsageError(f"the LoRA of lora.init is for {', '.join(parts)}. Remove it.", "train.components")
    return spec.but(train=spec.train.but(components=parts))


def build_models(family: Family, spec: Spec, initial: InitialLora | None) -> PipelineModels:
    """The models, with the layers and the values of the initial LoRA if there is one."""
    if not initial or not spec.lora:
        return PipelineModels(family, spec)
    rank, alpha = initial["rank"], initial["alpha"]
    variant = dict(initial["variant"])
    if spec.lora.rslora:  # The initial alpha is that of a plain LoRA of the same scale.
        alpha = round(alpha / math.sqrt(rank), 6)
        if variant.get("conv_rank"):
            variant["conv_alpha"] = round(variant["conv_alpha"] / math.sqrt(variant["conv_rank"]), 6)
    shaped = spec.lora.but(rank=rank, alpha=alpha, **variant)
    pipeline = PipelineModels(family, spec.but(lora=shaped), initial["layers"])
    adapted = [name for names in initial["layers"].values() for name in names]
    left_out = [
        name
        for part in pipeline.trained
        for name, layer in pipeline.models[part].named_modules()
        if isinstance(layer, torch.nn.Linear)
        and not _is_unused(family, part, name)
        and "base_layer" not in name.split(".")
        and not is_adapter_tensor(name)
    ]
    if variant.get("conv_rank"):  # That key stands for its layers, so the targets need not.
        implied = set(convolution_layers(pipeline.models[family.denoiser]))
        named = [
            name for name in adapted if name not in implied or any(names_layer(t, name) for t in spec.lora.targets)
        ]
        adapted = named or adapted
    pipeline.spec = spec.but(lora=inherit_lora_settings(spec.lora, rank, alpha, adapted, left_out, **variant))
    parameters = trainable(torch.nn.ModuleDict(pipeline.models))
    for name, value in load_file(initial["values"]).items():
        if name not in parameters or parameters[name].shape != value.shape:
            raise UsageError(f"no one factor and rank give the shapes of all its layers. {_MERGE_IT}", "lora.init")
        parameters[name].data = value.clone()
    return pipeline


def _shape_of(layers: Collection[Any], lora: LoraSpec) -> dict[str, Any]:
    """The rank, alpha and further keys of the `lora` section that give these layers."""
    kinds = {isinstance(layer, LoKrLayer) for layer in layers}
    if len(kinds) > 1:
        raise UsageError(f"it mixes LoRA and LoKr, and a run trains one of them. {_MERGE_IT}")
    is_lokr = kinds.pop()
    if is_lokr and (refused := [key for key in NOT_FOR_LOKR if getattr(lora, key)]):
        raise UsageError("lora.init is a LoKr, which takes none. Remove it.", f"lora.{refused[0]}")
    convolutions = [layer for layer in layers if is_convolution(layer.get_base_layer())]
    others = [layer for layer in layers if not is_convolution(layer.get_base_layer())]
    given_rank = lora.rank if "rank" in lora.model_fields_set else None
    rank, alpha = _rank_and_alpha(others or convolutions, given_rank, lora.alpha)
    variant: dict[str, Any] = {
        "method": "lokr" if is_lokr else "lora",
        "factor": factor_of(layers, lora.factor) if is_lokr else None,
        "conv_rank": None,
        "conv_alpha": None,
    }
    if convolutions:
        conv_rank, conv_alpha = _rank_and_alpha(convolutions, lora.conv_rank, lora.conv_alpha)
        if lora.conv_rank or (conv_rank, conv_alpha) != (rank, alpha):
            variant |= {"conv_rank": conv_rank, "conv_alpha": conv_alpha}
    return {"rank": rank, "alpha": alpha, "variant": variant}


def _rank_and_alpha(layers: Collection[Any], given_rank: int | None, given_alpha: float | None) -> tuple[int, float]:
    """A LoKr's full matrices have neither, so there the spec's stand."""
    if not (low := [layer for layer in layers if not is_full(layer)]):
        rank = given_rank or max(layer.r[ADAPTER] for layer in layers)
        return rank, given_alpha or rank
    shapes = {(layer.r[ADAPTER], round(layer.scaling[ADAPTER] * layer.r[ADAPTER], 9)) for layer in low}
    if len(shapes) > 1 or any(
        not isinstance(one, LoKrLayer) and (one.lora_variant or one.lora_bias[ADAPTER]) for one in low
    ):
        raise UsageError(
            "its layers differ in rank or alpha, or have DoRA or biases, and a diffusion run trains one plain LoRA. "
            + _MERGE_IT
        )
    ((rank, alpha),) = shapes
    return rank, int(alpha) if alpha == int(alpha) else alpha


def _values_of(layer: Any) -> dict[str, torch.Tensor]:
    values = {name: value.detach().float() for name, value in layer.named_parameters() if is_adapter_tensor(name)}
    if is_full(layer):  # They train unscaled, and peft may have scaled them.
        values[f"lokr_w2.{ADAPTER}"] = values[f"lokr_w2.{ADAPTER}"] * layer.scaling[ADAPTER]
    return values


def _is_blank(layer: Any) -> bool:
    """Whether it is all zeros, and so could never learn. Wan's loader adds such layers to a LoRA that lacks them."""
    return not any(value.any() for value in _values_of(layer).values())


def _is_unused(family: Family, part: str, layer: str) -> bool:
    """Whether this is a text encoder's layer whose output is never used. Other tools adapt those too."""
    return part in family.encoders and family.encoders[part].is_unused(f"{layer}.weight")
