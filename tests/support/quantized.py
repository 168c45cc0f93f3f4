"""Tiny models that are stored quantized, and their dense twins, both made by the libraries and not by zlaunch."""

import json
import re
import shutil
from types import SimpleNamespace

import bitsandbytes.functional as bnb
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support import tiny

SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 2, "initializer_range": 0.1}
EXPERTS = SIZES | {"moe_intermediate_size": 32}
PROJECTION = re.compile(r"_proj\.weight$")
SKIPPED = "model.layers.1.mlp"  # unsloth's repositories spare some layers
BITSANDBYTES = {
    "nf4": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "llm_int8_skip_modules": ["lm_head", SKIPPED],
    },
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
    "int8": {"load_in_8bit": True},
}
KINDS = (*BITSANDBYTES, "nf4 experts", "fp8", "fp8 experts", "fp8 fused", "fp8 rows", "fp8 tensors", "mxfp4")
BEYOND_TRANSFORMERS = ("nf4 experts", "fp8 fused", "fp8 tensors")


def save_stored(folder, kind):
    """Returns the folder of a quantized model, and that of the same weights in fp32."""
    stored, dense = folder / "stored", folder / "dense"
    if kind in BITSANDBYTES:
        tiny.save_model(dense, **SIZES, attention_bias=True)
        settings = BitsAndBytesConfig(**BITSANDBYTES[kind])
        model = AutoModelForCausalLM.from_pretrained(dense, quantization_config=settings, device_map="cpu")
        model.save_pretrained(stored)
        tiny.tokenizer().save_pretrained(stored)
        loaded = AutoModelForCausalLM.from_pretrained(stored, device_map="cpu").dequantize(torch.float32)
        save_file(loaded.state_dict(), dense / "model.safetensors")
        return stored, dense
    is_mixture = kind.endswith(("experts", "fused"))
    architecture = "gpt_oss" if kind == "mxfp4" else "qwen3_moe" if is_mixture else "llama"
    tiny.save_model(dense, architecture, **EXPERTS if is_mixture else SIZES)
    if kind == "fp8 fused":
        save_file(AutoModelForCausalLM.from_pretrained(dense).state_dict(), dense / "model.safetensors")
    shutil.copytree(dense, stored)
    tensors = load_file(dense / "model.safetensors")
    settings, expected = _MAKERS[kind](tensors)
    save_file(tensors, stored / "model.safetensors")
    amend(stored, quantization_config=settings)
    if expected:
        save_file(load_file(dense / "model.safetensors") | expected, dense / "model.safetensors")
    else:
        options = Mxfp4Config(dequantize=True) if kind == "mxfp4" else FineGrainedFP8Config(dequantize=True)
        loaded = AutoModelForCausalLM.from_pretrained(stored, quantization_config=options, dtype=torch.float32)
        plain = AutoModelForCausalLM.from_pretrained(dense)
        plain.load_state_dict(loaded.state_dict())
        plain.save_pretrained(dense)
    return stored, dense


def amend(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def round_trip(matrix, scheme):
    """The matrix after the library's own quantization and dequantization."""
    if scheme == "nf4":
        return bnb.dequantize_4bit(*bnb.quantize_4bit(matrix.contiguous(), quant_type="nf4"))
    if scheme == "int8":
        return bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(matrix.contiguous())[:2])
    # transformers takes only whole blocks, and zeros change no block's scale.
    rows, columns = matrix.shape
    codes, scales = _in_fp8_blocks(torch.nn.functional.pad(matrix, (0, -columns % 128, 0, -rows % 128)), 128)
    whole = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
    return whole[:rows, :columns]


@torch.no_grad()
def save_rounded(base, folder, scheme, experts=True):
    """The dense model that has the weights of `model.quantize`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    for name, weight in model.named_parameters():
        if PROJECTION.search(name) or (experts and weight.ndim == 3):
            for matrix in weight.view(-1, *weight.shape[-2:]):
                matrix.copy_(round_trip(matrix, scheme))
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def _in_fp8_blocks(matrix, side):
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(side, side)))
    return tuple(Fp8Quantize(quantizer).convert({"layer.weight": matrix}).values())


def _fp8_blocks(tensors):
    for key in list(filter(PROJECTION.search, tensors)):
        tensors[key], tensors[f"{key}_scale_inv"] = _in_fp8_blocks(tensors[key], 16)
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}, None


def _fp8_fused(tensors):
    """Each layer's experts are stored as two stacks, as Qwen3-VL's are."""
    expected = {}
    for key in [key for key, tensor in tensors.items() if tensor.ndim == 3]:
        codes, scales = map(torch.stack, zip(*(_in_fp8_blocks(matrix, 16) for matrix in tensors[key]), strict=True))
        tensors |= {key: codes, f"{key}_scale_inv": scales}
        expected[key] = codes.float() * scales.repeat_interleave(16, 1).repeat_interleave(16, 2)
    for key in list(filter(PROJECTION.search, tensors)):
        codes, scales = tensors[key], tensors[f"{key}_scale_inv"] = _in_fp8_blocks(tensors[key], 16)
        expected[key] = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}, expected


def _fp8_tensors(tensors):
    """The layout of AutoFP8: one scale for a whole weight."""
    expected = {}
    for key in list(filter(PROJECTION.search, tensors)):
        scale = tensors[f"{key}_scale"] = tensors[key].abs().max() / 440
        tensors[key] = (tensors[key] / scale).to(torch.float8_e4m3fn)
        expected[key] = tensors[key].float() * scale
    return {"quant_method": "fp8", "activation_scheme": "dynamic"}, expected


def _fp8_rows(tensors):
    """The layout of compressed-tensors, which is no dependency: a scale for each row, and one for the inputs."""
    expected = {}
    for key in list(filter(PROJECTION.search, tensors)):
        scales = (tensors[key].abs().amax(1, keepdim=True) / 440).bfloat16()
        tensors[key] = (tensors[key] / scales).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale"] = scales
        tensors[key.replace("weight", "input_scale")] = torch.ones(1)
        expected[key] = tensors[key].float() * scales
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
    return settings | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}, expected


def _mxfp4(tensors):
    """transformers quantizes only with a GPU's kernels, and any bytes are valid weights."""
    for key in [key for key, tensor in tensors.items() if tensor.ndim == 3]:
        experts, rows, columns = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, columns, rows // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(119, 123, (experts, columns, rows // 32), dtype=torch.uint8)
    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}, None


def _nf4_experts(tensors):
    """As transformers 4 saved a mixture of experts, in which each had linear layers of its own."""
    expected = {}
    for key in list(filter(PROJECTION.search, tensors)):
        tensors[key], state = bnb.quantize_4bit(tensors[key], quant_type="nf4", compress_statistics=True)
        tensors |= {f"{key}.{name}": value.clone() for name, value in state.as_dict(packed=True).items()}
        expected[key] = bnb.dequantize_4bit(tensors[key], state)
    return {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, expected


_MAKERS = {
    "nf4 experts": _nf4_experts,
    "fp8": _fp8_blocks,
    "fp8 experts": _fp8_blocks,
    "fp8 fused": _fp8_fused,
    "fp8 rows": _fp8_rows,
    "fp8 tensors": _fp8_tensors,
    "mxfp4": _mxfp4,
}
