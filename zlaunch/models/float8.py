"""Weights in fp8 that no config declares, as a pipeline's often are: plain casts, and ComfyUI's scaled fp8."""

import math
import re

import torch

from zlaunch.errors import UsageError
from zlaunch.tensors.reader import FP8_DTYPES, TensorInfo, WeightLayout, WeightSource

SCALE = ".weight_scale"
_SCALES = (SCALE, ".scale_weight")
# ComfyUI's markers, and the scales of activations, which training does not quantize.
_NO_WEIGHT = re.compile(r"(^|\.)(scaled_fp8|comfy_quant|scale_input|input_scale)$")


def is_quantized(layout: WeightLayout) -> bool:
    """Whether these tensors mean something else than their plain values in 16 or 32 bits."""
    return any(
        info.dtype in FP8_DTYPES.values() or key.endswith(_SCALES) or _is_coded(key, info)
        for key, info in layout.items()
    )


def weights_and_scales(layout: WeightLayout, place: object) -> tuple[WeightLayout, dict[str, str]]:
    """The model's own tensors, and the key of the scale of each that has one. Any other quantization is refused."""
    scales = {f"{key.rpartition('.')[0]}.weight": key for key in layout if key.endswith(_SCALES)}
    of_scales = set(scales.values())
    weights = {key: info for key, info in layout.items() if key not in of_scales and not _NO_WEIGHT.search(key)}
    packed = {key.removesuffix(".weight") for key, info in weights.items() if _is_fp8_matrix(key, info)}
    strange = [
        *(key for key, info in weights.items() if _is_coded(key, info)),
        *(key for key in weights if key.rpartition(".")[0] in packed and not key.endswith((".weight", ".bias"))),
        *(scale for key, scale in scales.items() if key not in weights or not _fits(layout[scale], weights[key])),
    ]
    if strange:
        raise unknown_quantization(place, strange[0])
    return weights, scales


def unknown_quantization(place: object, key: str) -> UsageError:
    return UsageError(
        f"{place} is quantized in a way that zlaunch does not read, by its {key}. Give the model in 16 bits, in plain "
        "or scaled fp8, or as a diffusers folder that was saved with bitsandbytes.",
        "model.path",
    )


class Float8Files:
    """Shows such files as those of a declared FP8 model: each matrix in fp8 has a scale, and nothing else is in fp8."""

    def __init__(self, source: WeightSource, place: object) -> None:
        self._source = source
        self.files = source.files
        weights, self._scales = weights_and_scales(source.layout, place)
        self._scaled: dict[str, str] = {}  # each matrix in fp8, by the key of its scale
        self.layout = dict(weights)
        for key, info in weights.items():
            if _is_fp8_matrix(key, info):
                scale = key.removesuffix(".weight") + SCALE
                shape = source.layout[self._scales[key]].shape if key in self._scales else ()
                self._scaled[scale] = key
                self.layout[scale] = TensorInfo(shape, torch.float32)
            elif info.dtype in FP8_DTYPES.values():
                self.layout[key] = info._replace(dtype=torch.bfloat16)  # It holds every fp8 value.

    def read(self, key: str) -> torch.Tensor:
        if weight := self._scaled.get(key):
            return self._source.read(self._scales[weight]).float() if weight in self._scales else torch.ones(())
        value = self._source.read(key)
        if key in self._scales and not _is_fp8_matrix(key, self.layout[key]):  # a layer that was spared
            value = value.float() * self._source.read(self._scales[key]).float().reshape(-1, *[1] * (value.ndim - 1))
        return value.to(self.layout[key].dtype)


def _is_fp8_matrix(key: str, info: TensorInfo) -> bool:
    return info.dtype in FP8_DTYPES.values() and len(info.shape) == 2 and key.endswith(".weight")


def _is_coded(key: str, info: TensorInfo) -> bool:
    return key.endswith(".weight") and not info.dtype.is_floating_point


def _fits(scale: TensorInfo, weight: TensorInfo) -> bool:
    """Whether this is a scale for the whole weight, or a matrix's rows. Blocks may be stored in a GPU's own order."""
    is_plain = scale.dtype.is_floating_point and scale.dtype not in FP8_DTYPES.values()
    is_by_row = len(weight.shape) == 2 and scale.shape in (weight.shape[:1], (weight.shape[0], 1))
    return is_plain and (math.prod(scale.shape) == 1 or is_by_row)
