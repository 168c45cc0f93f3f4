"""A pipeline's LoRA under the keys that ComfyUI reads.

ComfyUI takes no alpha from a file's header. So alpha / rank is folded into B, and alpha is given as the rank.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from zlaunch.tensors.stream import Layout, TensorInfo
from zlaunch.tensors.writer import verify_tensors, write_tensors


def write_comfyui(
    path: Path, values: Mapping[str, torch.Tensor], scale: float, prefixes: Mapping[str, str], dtype: torch.dtype
) -> Layout:
    """`values` are named `part.layer.lora_A.weight`. `prefixes` gives each text encoder's prefix in kohya's keys."""
    tensors = dict(_renamed(values, scale, {"unet": "lora_unet", **prefixes}))
    layout = {
        key: TensorInfo(tuple(value.shape), dtype if value.ndim else value.dtype) for key, value in tensors.items()
    }
    verify_tensors(path, layout, write_tensors(path, layout, tensors.items(), float("inf")))
    return layout


def _renamed(
    values: Mapping[str, torch.Tensor], scale: float, prefixes: Mapping[str, str]
) -> Iterator[tuple[str, torch.Tensor]]:
    for stem in (key.removesuffix(".lora_A.weight") for key in values if key.endswith(".lora_A.weight")):
        down, up = values[f"{stem}.lora_A.weight"], values[f"{stem}.lora_B.weight"] * scale
        part, _, layer = stem.partition(".")
        if part == "transformer":  # kohya's names for these are not diffusers'. With no alpha, it is the rank.
            yield from ((f"{stem}.lora_A.weight", down), (f"{stem}.lora_B.weight", up))
            continue
        layer = re.sub(r"^encoder\.layers\.", r"text_model.\g<0>", layer)
        layer = re.sub(r"^model\.(language_model\.)?", "", layer)
        name = f"{prefixes[part]}_{layer.replace('.', '_')}"
        yield from ((f"{name}.lora_down.weight", down), (f"{name}.lora_up.weight", up))
        yield f"{name}.alpha", torch.tensor(float(len(down)))
