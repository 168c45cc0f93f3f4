"""How transformers itself loads a model that is stored quantized, for `sample` and for a result's loading lines."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from zlaunch.errors import UsageError
from zlaunch.models.prequantized import DequantizedFiles, quantization_settings, stored_quantization
from zlaunch.models.schemes import EightBit
from zlaunch.tensors.reader import UnreadableWeights, WeightFiles

# Left quantized, these would download kernels, and have layers that peft can't adapt.
_DEQUANTIZERS = {
    "fp8": "FineGrainedFP8Config",
    "mxfp4": "Mxfp4Config",
    "compressed-tensors": "CompressedTensorsConfig",
}


class StockLoading(NamedTuple):
    dequantizer: str | None = None  # the class of the `quantization_config` that is given `dequantize=True`
    obstacle: str | None = None  # what transformers would fail on, or misread

    @classmethod
    def of(cls, folder: Path, trust_remote_code: bool, model_class: str = "") -> "StockLoading":
        settings = quantization_settings(folder)
        if not isinstance(settings, dict):
            return cls()
        if model_class.endswith("ForSequenceClassification") and _quantizes_a_new_head(folder, settings):
            return cls(obstacle="bitsandbytes settings that would quantize a new classification head")
        method = str(settings.get("quant_method")).lower()
        with suppress(UsageError, UnreadableWeights):  # What zlaunch can't read is left to transformers.
            if obstacle := _obstacle(folder, method, trust_remote_code):
                return cls(obstacle=obstacle)
        return cls(_DEQUANTIZERS.get(method))

    @property
    def options(self) -> dict[str, Any]:
        """For `from_pretrained`. In fp32, the model would take up to eight times the size of its files."""
        if not self.dequantizer:
            return {}
        return {"quantization_config": getattr(transformers, self.dequantizer)(dequantize=True), "dtype": "auto"}


def _quantizes_a_new_head(folder: Path, settings: dict[str, Any]) -> bool:
    """With no list of layers to skip, only the last is spared. That is all of a causal model's new head."""
    (stored, *_) = json.loads((folder / "config.json").read_bytes()).get("architectures") or [""]
    if not (settings.get("load_in_4bit") or settings.get("load_in_8bit")) or stored.endswith("Classification"):
        return False
    skipped = settings.get("llm_int8_skip_modules")
    return not stored.endswith("ForCausalLM") or (skipped is not None and "score" not in skipped)


def _obstacle(folder: Path, method: str, trust_remote_code: bool) -> str | None:
    if method == "fbgemm_fp8":
        return "FBGEMM's FP8 layers"
    if not (quantization := stored_quantization(folder)):
        return None
    files = DequantizedFiles(WeightFiles(folder, allows_fp8=True), quantization, torch.float32)
    fuses_experts = not (trust_remote_code and any(folder.glob("modeling*.py")))
    for key, weight in files.quantized.items():
        if quantization.method == "bitsandbytes" and fuses_experts and re.search(r"\.experts\.\d+\.", key):
            return "experts that bitsandbytes quantized one by one"
        if method == "fp8" and isinstance(scheme := weight.scheme, EightBit):
            # In the first two cases, it passes over the scales and takes the bare codes for weights.
            if len(weight.shape) > 2:
                return "fused experts in FP8"
            if weight.keys[1].endswith("_scale"):
                return "FP8 weights whose scales are named weight_scale"
            if weight.shape[-2] % (scheme.height or 1) or weight.shape[-1] % (scheme.width or 1):
                return "FP8 weights that end in a partial block"
    return None
