"""A pipeline's LoRA or LoKr as one file for ComfyUI.

ComfyUI knows most layers by diffusers' names, also where they are only some rows of one of its own. It knows all of its
own by their original keys. So a layer that has no name there is written under those.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from zlaunch.adapters.methods import ADAPTER, adapter_layers
from zlaunch.errors import UsageError, some_of
from zlaunch.export.architecture import Architecture
from zlaunch.export.result import Format
from zlaunch.models.original_keys import Change, Fused, comfyui_key, original_keys
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.models.stored import StoredModel
from zlaunch.noise_levels import NOISE_LEVEL_KEY
from zlaunch.tensors.reader import TensorInfo, TensorStream, WeightLayout
from zlaunch.tensors.writer import save_tensors

Factors = dict[str, Tensor]  # the tensors of one layer's adapter, by the ends of their keys

_DOWN = "lora_A.weight"
_UP = "lora_B.weight"
_FACTOR = re.compile(r"(.+)\.(lora_[AB]\.weight|lokr_w[12](?:_[ab])?)")
_SCALED = (_UP, "lokr_w1", "lokr_w1_a")  # A layer has one of these.
# Neither a text encoder's head nor an LCM's guidance layer runs in training, so an adapter on it stays zero.
_NEVER_RUN = (".lm_head", "unet.time_embedding.cond_proj")


class ComfyuiLora(Format):
    """Takes the values of `adapter`, which are named `part.layer.factor`, for the layers that `models` have adapted.

    ComfyUI takes no alpha from a file's header, so each layer's scale is folded into one of its factors. A file is for
    one denoiser, which `models` must hold.
    """

    is_folder = False

    def __init__(
        self,
        base: PipelineFolder,
        architecture: Architecture,
        models: Mapping[str, StoredModel],
        adapter: WeightLayout,
        dtype: torch.dtype,
    ) -> None:
        self.metadata: dict[str, str] = {}
        self.architecture = architecture
        self._denoiser, self._level = next(one for one in base.noise_levels.items() if one[0] in models)
        self.kind = f"{self._level} LoRA for ComfyUI".strip() if self.architecture.has_lora else "LoRA in one file"
        self._scales = {
            f"{part}.{name}": layer.scaling[ADAPTER]
            for part, model in models.items()
            for name, layer in adapter_layers(model.module).items()
        }
        _refuse([key for key in adapter if not _FACTOR.fullmatch(key)], "Train a plain LoRA.")
        self._keys = set(adapter)
        self._originals = self._under_original_keys(models[self._denoiser], any(_UP in key for key in adapter))
        shapes = {key: info.meta() for key, info in adapter.items()}
        self.layout = {key: TensorInfo(tuple(value.shape), dtype) for key, value in self._converted(shapes)}
        self.layout |= {key: TensorInfo((), torch.float32) for key in self.layout if key.endswith(".alpha")}

    def write(self, file: Path, values: TensorStream) -> None:
        metadata = self.metadata | {
            "modelspec.architecture": f"{self.architecture.modelspec}/lora",
            "ss_base_model_version": self.architecture.kohya,
        }
        metadata |= {NOISE_LEVEL_KEY: self._level} if self._level else {}
        own = {key: value for key, value in values if key in self._keys}
        save_tensors(file, self.layout, self._converted(own), math.inf, metadata)

    def _under_original_keys(self, denoiser: StoredModel, is_lora: bool) -> dict[str, Fused]:
        """The denoiser's weights whose adapters go by their original keys, with their parts named as layers are here.

        Other programs read a LoRA only if it keeps to one kind of key. A LoKr can't be stacked, so it mixes them.
        """
        prefix = f"{self._denoiser}."
        adapted = {layer.removeprefix(prefix) for layer in self._scales if layer.startswith(prefix)}
        unnamed = {layer for layer in adapted if re.match(self.architecture.unnamed, layer)}
        if not unnamed:
            return {}
        weights = {f"{layer}.weight" for layer in (adapted if is_lora else unnamed)}
        layout = {name: TensorInfo(shape, torch.float32) for name, shape in denoiser.shapes.items()}
        kind = type(denoiser.module).__name__
        originals = {
            (comfyui_key(kind, key) if re.match(self.architecture.renamed, key) else key).removesuffix(
                ".weight"
            ): Fused({prefix + name.removesuffix(".weight"): info for name, info in fused.parts.items()}, fused.change)
            for key, fused in (original_keys(kind, layout) or {}).items()
            if weights.intersection(fused.parts)
        }
        if not is_lora:
            altered = [fused for fused in originals.values() if len(fused.parts) > 1 or fused.change != Change.NONE]
            _refuse(
                [layer for fused in altered for layer in fused.parts if layer in self._scales],
                "It stacks them with other layers, which a LoKr can't follow. Leave them out of lora.targets, or train "
                "a plain LoRA.",
            )
        return originals

    def _converted(self, values: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        layers: dict[str, Factors] = defaultdict(dict)
        for key, value in values.items():
            layer, factor = _FACTOR.findall(key)[0]
            layers[layer][factor] = value.float() * self._scales[layer] if factor in _SCALED else value
        layers = {layer: factors for layer, factors in layers.items() if not layer.endswith(_NEVER_RUN)}
        for key, fused in self._originals.items():
            factors = _joined(fused, {layer: layers.pop(layer) for layer in fused.parts if layer in layers})
            yield from ((f"diffusion_model.{key}.{factor}", value) for factor, value in factors.items())
        for layer, factors in layers.items():
            name = self._name_of(layer)
            if name.startswith("lora_"):
                name, factors = name.replace(".", "_"), _as_kohya(factors)
            yield from ((f"{name}.{factor}", value) for factor, value in factors.items())

    def _name_of(self, layer: str) -> str:
        """With dots also where kohya's keys have underscores."""
        part, _, name = layer.partition(".")
        if part == self._denoiser:
            return f"lora_unet.{name}" if part == "unet" else layer
        name = re.sub(r"^(text_model\.|model\.)?(language_model\.)?", "", name)
        if name.startswith("encoder.layers."):  # transformers 5 dropped the `text_model` level of a CLIP.
            name = f"text_model.{name}"
        number = int(part.partition("encoder_")[2] or 1)
        return f"{self.architecture.encoders[number - 1]}.{name}"


def comfyui_loras(
    base: PipelineFolder,
    architecture: Architecture,
    models: Mapping[str, StoredModel],
    adapter: WeightLayout,
    dtype: torch.dtype,
) -> dict[str, ComfyuiLora]:
    """The file of each denoiser that has an adapter, by its noise level. The first also holds the text encoders'."""
    levels = base.noise_levels
    adapted = [part for part in levels if any(key.startswith(f"{part}.") for key in adapter)] or [base.denoiser]
    files = {}
    for denoiser in adapted:
        others = [part for part in models if part not in levels and denoiser == adapted[0]]
        parts = {part: models[part] for part in (denoiser, *others)}
        layout = {key: info for key, info in adapter.items() if key.partition(".")[0] in parts}
        files[levels[denoiser]] = ComfyuiLora(base, architecture, parts, layout, dtype)
    return files


def _joined(fused: Fused, adapters: Mapping[str, Factors]) -> Factors:
    """The adapter of a weight, from those of its parts. Each keeps its own columns of B, so their ranks add up."""
    if len(fused.parts) == 1 and fused.change == Change.NONE:
        return adapters[fused.keys[0]]
    down = torch.cat([factors[_DOWN] for factors in adapters.values()])
    blocks = [
        adapters[layer][_UP] if layer in adapters else down.new_zeros(info.shape[0], 0)
        for layer, info in fused.parts.items()
    ]
    up = torch.block_diag(*blocks)
    return {_DOWN: down, _UP: torch.cat(up.chunk(2)[::-1]) if fused.change == Change.SWAPPED else up}


def _as_kohya(factors: Factors) -> Factors:
    if _DOWN not in factors:
        return factors
    down = factors[_DOWN]
    return {"lora_down.weight": down, "lora_up.weight": factors[_UP], "alpha": torch.tensor(float(len(down)))}


def _refuse(layers: list[str], remedy: str) -> None:
    if layers:
        raise UsageError(f"ComfyUI has no key for this adapter of {some_of(layers, 2)}. {remedy}", "lora")
