"""Reads a model that is stored quantized as if it were not: its files list and give dequantized weights.

The keys beside a weight say how it is packed. config.json says only which method to look for.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from zlaunch.compat.versions import install_command
from zlaunch.errors import UsageError
from zlaunch.models.naming import Naming
from zlaunch.models.schemes import SCHEMES, EightBit, FourBit, Mxfp4, Packed, Packing, Scheme
from zlaunch.tensors.reader import (
    FP8_DTYPES,
    TensorInfo,
    UnreadableWeights,
    WeightFiles,
    WeightLayout,
    WeightSource,
    is_finite,
)

Settings = dict[str, Any]

_ADVICE = "Give the 16-bit model that it was made from. With model.quantize, it takes as little memory in training."
_FP8_NAMES = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8 e5m2"}
_FP8_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")
_FOUR_BIT_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
# Servers quantize activations and the KV cache by these. Training does not, and no result has them.
_OF_ACTIVATIONS = re.compile(r"(\.|_proj_)((activation|input|output|k|v|kv)_scale(_ub)?|qscale_act)$")


class StoredQuantization(NamedTuple):
    """What a config.json's `quantization_config` says."""

    method: str  # a key of `_FINDERS`
    scheme: Scheme  # that of most weights
    settings: Settings

    def expects(self, name: str, is_linear: bool) -> bool:
        """Whether the method quantizes this weight of a linear layer or of experts, by the config alone."""
        if self.method == "mxfp4":
            return not is_linear
        lists = (self.settings.get(key) or () for key in ("llm_int8_skip_modules", "modules_to_not_convert", "ignore"))
        skipped = [pattern.removeprefix("re:") for patterns in lists for pattern in patterns]
        return should_convert_module(name.rpartition(".")[0], skipped)


UNDECLARED_FP8 = StoredQuantization("fp8", EightBit("fp8", None, None), {})


def quantization_settings(folder: Path) -> Any:
    config = json.loads((folder / "config.json").read_bytes())
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")


def stored_quantization(folder: Path, advice: str = _ADVICE) -> StoredQuantization | None:
    """How the model in `folder` is quantized, if it is. A method that can't be read is refused."""
    if not (settings := quantization_settings(folder)):
        return None
    if not isinstance(settings, dict):
        raise UsageError(f"the quantization_config of {folder} names no method. {advice}", "model.path")
    method = str(settings.get("quant_method")).lower()
    if settings.get("load_in_4bit"):
        if not find_spec("bitsandbytes"):
            install = install_command("bitsandbytes")
            raise UsageError(f"{folder} is stored in 4 bits, and needs bitsandbytes. Run {install}", "model.path")
        return StoredQuantization("bitsandbytes", FourBit(settings.get("bnb_4bit_quant_type", "fp4")), settings)
    if settings.get("load_in_8bit"):
        return StoredQuantization("bitsandbytes", SCHEMES["int8"], settings)
    if method == "mxfp4":
        return StoredQuantization("mxfp4", Mxfp4("mxfp4"), settings)
    if method in ("fp8", "fbgemm_fp8"):
        return StoredQuantization("fp8", EightBit("fp8", *settings.get("weight_block_size") or (1, None)), settings)
    if method == "compressed-tensors":
        weights = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        is_rotated_or_reordered = settings.get("transform_config") or any(one.get("actorder") for one in weights)
        is_fp8 = {(one.get("type"), one.get("num_bits")) for one in weights} == {("float", 8)}
        if is_fp8 and not is_rotated_or_reordered:
            return StoredQuantization("fp8", EightBit("fp8", *weights[0].get("block_structure") or (1, None)), settings)
        method += f" ({settings.get('format')})"
    raise UsageError(
        f"{folder} is quantized with {method}, and zlaunch reads only bitsandbytes, FP8 and MXFP4. {advice}",
        "model.path",
    )


def without_quantization(config: transformers.PreTrainedConfig) -> transformers.PreTrainedConfig:
    config = deepcopy(config)
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    return config


def drop_quantization(folder: Path) -> None:
    """Has config.json say that the weights beside it are not quantized."""
    config = json.loads((folder / "config.json").read_bytes())
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section.pop("quantization_config", None)
        section |= {key: "bfloat16" for key in ("dtype", "torch_dtype") if "float8" in str(section.get(key))}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


class StoredWeight(NamedTuple):
    """One quantized weight: the keys that hold it, and the function that makes their tensors `Packed`."""

    scheme: Scheme
    shape: tuple[int, ...]
    keys: list[str]
    pack: Callable[..., tuple[torch.Tensor, torch.Tensor]]


class DequantizedFiles:
    """A quantized model's weight files. They list a weight in the type of the plain ones, and read it in `dtype`.

    With shapes only, the layout is left empty, to be taken from the config, unless that does not declare the method.
    """

    def __init__(self, source: WeightSource, quantization: StoredQuantization, dtype: torch.dtype) -> None:
        self._source = source
        self._quantization = quantization
        self._dtype = dtype
        # bitsandbytes quantizes experts only where they were saved as linear layers.
        self._has_plain_experts = quantization.method == "bitsandbytes" and not any(
            ".experts." in key and key.endswith((".absmax", ".SCB")) for key in source.layout
        )
        self.files = source.files
        self._is_listed = bool(source.files) or quantization is UNDECLARED_FP8
        self.quantized = dict(_FINDERS[quantization.method](source, quantization.scheme)) if self._is_listed else {}
        used = {key for weight in self.quantized.values() for key in weight.keys}
        listed = source.layout if self._is_listed else {}
        plain = {key: info for key, info in listed.items() if key not in used and not _OF_ACTIVATIONS.search(key)}
        for key, info in plain.items():
            if info.dtype in FP8_DTYPES.values() or (key.endswith(".weight") and not info.dtype.is_floating_point):
                raise UnreadableWeights(f"{key} is quantized, and has no scales that zlaunch knows")
            if key.endswith(("_scale_inv", ".weight_scale")):  # Its weight may or may not have been multiplied by it.
                raise UnreadableWeights(f"{key} is the scale of a weight that is not in FP8")
        floats = [info for info in plain.values() if info.dtype.is_floating_point]
        usual = max(floats, key=lambda info: info.nbytes).dtype if floats else dtype
        self.layout = plain | {key: TensorInfo(weight.shape, usual) for key, weight in self.quantized.items()}

    def read(self, key: str) -> torch.Tensor:
        if not (weight := self.quantized.get(key)):
            return self._source.read(key)
        return weight.scheme.dequantize(self._read_packed(key), weight.shape, self._dtype)

    def check(self, model: nn.Module) -> None:
        if self._quantization.method == "bitsandbytes" and any(isinstance(one, Conv1D) for one in model.modules()):
            raise UsageError(
                "bitsandbytes has transposed this model's Conv1D layers, which zlaunch can't undo. "
                "Give the 16-bit model that it was made from.",
                "model.path",
            )
        if self.files and not self.quantized and self._quantization.settings:
            raise UsageError(
                f"no weight in {self.files[0].parent} is quantized. Take quantization_config out of its config.json.",
                "model.path",
            )

    def holds(self, naming: Naming, name: str) -> bool:
        """Whether the files hold this tensor of the model quantized."""
        group = naming.groups[name]
        if self._is_listed:
            return all(key in self.quantized for key in group.patterns)
        is_linear = len(group.loads[name].shape) == 2
        return (is_linear or not self._has_plain_experts) and self._quantization.expects(name, is_linear)

    def packing(self, naming: Naming, name: str) -> Packing | None:
        """The stored codes and scales of a tensor that it `holds`. Experts that are stored one by one are joined."""
        if not self._is_listed:  # A plan has no files to read, and must still know that nothing is quantized anew.
            return Packing(self._quantization.scheme, partial(self._read_packed, name))
        group = naming.groups[name]
        shape = group.loads[name].shape
        (scheme, part), *others = {(self.quantized[key].scheme, self.quantized[key].shape) for key in group.patterns}
        keeps_rows = group.only_joins and not others and part[-1] == shape[-1]
        if not keeps_rows or not (part[-2] == shape[-2] or scheme.can_join(part)):
            return None

        def read() -> Packed:
            parts = {key: self._read_packed(key) for key in group.patterns}
            codes = naming.load(group, lambda key: parts[key].codes)[name]
            scales = naming.load(group, lambda key: parts[key].scales)[name]
            return scheme.packed(codes, scales, shape)

        return Packing(scheme, read) if len(part) == 2 or not group.converter else None

    def _read_packed(self, key: str) -> Packed:
        weight = self.quantized[key]
        tensors = _read_all(self._source, weight.keys)
        codes, scales = weight.pack(*(tensors[part] for part in weight.keys))
        sizes = [math.prod(info.shape) for info in weight.scheme.layout(weight.shape)]
        if [codes.nbytes, scales.numel()] != sizes or not is_finite(scales):
            raise UsageError(
                f"the scales of {key} in {self.files[0].parent} do not fit it, or hold NaN or infinity. "
                "Give a sound copy of the model."
            )
        return weight.scheme.packed(codes.flatten().view(torch.uint8), scales, weight.shape)


def _bitsandbytes_weights(source: WeightSource, _scheme: Scheme) -> Iterator[tuple[str, StoredWeight]]:
    layout = source.layout
    for state_key, text in _read_all(source, filter(_FOUR_BIT_STATE.fullmatch, layout)).items():
        key = _FOUR_BIT_STATE.sub(r"\1", state_key)
        state = json.loads(text.numpy().tobytes())
        levels = ("", "nested_") if "nested_offset" in state else ("",)
        parts = [state_key, *(f"{key}.{level}{part}" for level in levels for part in ("absmax", "quant_map"))]
        _require(layout, key, *parts)
        scheme = FourBit(state["quant_type"], state["blocksize"], state["dtype"])
        yield key, StoredWeight(scheme, tuple(state["shape"]), [key, *parts], partial(_pack_4_bits, parts))
    for layer in (key.removesuffix(".SCB") for key in layout if key.endswith(".SCB")):
        key = f"{layer}.weight"
        _require(layout, key)
        keys = [key, f"{layer}.SCB", *({f"{layer}.weight_format"} & layout.keys())]
        yield key, StoredWeight(SCHEMES["int8"], layout[key].shape, keys, _pack_int8)


def _pack_4_bits(names: list[str], codes: torch.Tensor, *parts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Double quantization is undone here, once. It gives the very scales that bitsandbytes computes on every use."""
    from bitsandbytes.functional import QuantState, dequantize_blockwise

    state = QuantState.from_dict(dict(zip(names, parts, strict=True)), codes.device)
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    return codes, scales.float()


def _pack_int8(
    codes: torch.Tensor, largest: torch.Tensor, order: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    if order is not None and order.any():
        raise UsageError("its int8 weights are tiled for one kind of GPU. Give the 16-bit model.", "model.path")
    return codes, largest.float() / 127


def _fp8_weights(source: WeightSource, declared: Scheme) -> Iterator[tuple[str, StoredWeight]]:
    assert isinstance(declared, EightBit)
    layout = source.layout
    for key, info in layout.items():
        names = [key.removesuffix("weight") + name for name in _FP8_SCALES] if key.endswith(".weight") else []
        scales = next((name for name in (*names, f"{key}_scale_inv", f"{key}_scale") if name in layout), None)
        if info.dtype in _FP8_NAMES and len(info.shape) > 1 and scales:
            *stack, rows, columns = info.shape
            down, across = (*layout[scales].shape[len(stack) :], 1, 1)[:2]
            block = _block(key, rows, down, declared.height), _block(key, columns, across, declared.width)
            yield key, StoredWeight(EightBit(_FP8_NAMES[info.dtype], *block), info.shape, [key, scales], _pack_fp8)


def _block(key: str, size: int, blocks: int, declared: int | None) -> int:
    """One side of a block. Only the declared size can leave a smaller block at the edge."""
    if declared and math.ceil(size / declared) == blocks:
        return min(declared, size)
    if size % blocks:
        raise UnreadableWeights(f"the scales of {key} do not fit its shape")
    return size // blocks


def _pack_fp8(codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales that are stored as bytes are exponents."""
    return codes, (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _mxfp4_weights(source: WeightSource, scheme: Scheme) -> Iterator[tuple[str, StoredWeight]]:
    layout = source.layout
    for key in (key.removesuffix("_blocks") for key in layout if key.endswith("_blocks")):
        keys = [f"{key}_blocks", f"{key}_scales"]
        _require(layout, *keys)
        *stack, columns, blocks, _ = layout[keys[0]].shape
        yield key, StoredWeight(scheme, (*stack, blocks * Mxfp4.block, columns), keys, Packed)


def _read_all(source: WeightSource, keys: Iterable[str]) -> dict[str, torch.Tensor]:
    return source.read_all(keys) if isinstance(source, WeightFiles) else {key: source.read(key) for key in keys}


def _require(layout: WeightLayout, *keys: str) -> None:
    if missing := [key for key in keys if key not in layout]:
        raise UnreadableWeights(f"it has no {missing[0]}")


_FINDERS = {"bitsandbytes": _bitsandbytes_weights, "fp8": _fp8_weights, "mxfp4": _mxfp4_weights}
