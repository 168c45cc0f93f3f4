"""`lora.init`: the LoRA that a run starts from."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from zlaunch.cache import cache_folder, digest_of, drafted
from zlaunch.errors import UsageError, about
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.diffusion.parts import Parts
from zlaunch.weights.lora import lora_layers
from zlaunch.weights.lora_init import following
from zlaunch.weights.saved_lora import adapted_parts, rank_and_alpha
from zlaunch.weights.tensors import checksum

Start = dict[str, Any]  # JSON values


def read_start(family: Family, folder: Path) -> Start:
    """Its shape, and a file of its values under the names that they have here."""
    with about("lora.init"):
        models = adapted_parts(family.base, folder)
        rank, alpha = rank_and_alpha(models)
    layers = {
        part: [name for name in lora_layers(model.module) if not _is_idle(family, part, name)]
        for part, model in models.items()
    }
    values = {
        f"{part}.{layer}.{name}": value.detach().float().contiguous()
        for part, own in layers.items()
        for layer in own
        for name, value in models[part].module.get_submodule(layer).named_parameters()
        if name.startswith("lora_")
    }
    digest = digest_of(sorted((name, checksum(value)) for name, value in values.items()))
    with drafted(path := cache_folder() / "adapters" / f"{digest}.safetensors") as draft:
        save_file(values, draft)
    return {"values": str(path), "digest": digest, "rank": rank, "alpha": alpha, "layers": layers}


def with_its_parts(spec: Spec, start: Start | None) -> Spec:
    if not start:
        return spec
    parts = list(start["layers"])
    if set(spec.train.components or parts) != set(parts):
        raise UsageError(f"the LoRA of lora.init is for {', '.join(parts)}. Remove it.", "train.components")
    return spec.but(train=spec.train.but(components=parts))


def started_parts(family: Family, spec: Spec, start: Start | None) -> Parts:
    if not start or not spec.lora:
        return Parts(family, spec)
    parts = Parts(family, spec.but(lora=spec.lora.but(rank=start["rank"], alpha=start["alpha"])), start["layers"])
    adapted = [name for own in start["layers"].values() for name in own]
    left_out = [
        name
        for part in parts.trained
        for name, layer in parts.models[part].named_modules()
        if isinstance(layer, torch.nn.Linear)
        and not _is_idle(family, part, name)
        and not {"base_layer", "lora_A", "lora_B"} & set(name.split("."))
    ]
    parts.spec = spec.but(lora=following(spec.lora, start["rank"], start["alpha"], adapted, left_out))
    for name, value in load_file(start["values"]).items():
        part, _, key = name.partition(".")
        parts.models[part].get_parameter(key).data = value.clone()
    return parts


def _is_idle(family: Family, part: str, layer: str) -> bool:
    """Other tools also adapt the layers of a text encoder whose output is never used."""
    return part in family.encoders and family.encoders[part].is_idle(f"{layer}.weight")
