"""Quantized weights, stored or made on loading, are those that the libraries' own functions give."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.support import oracle, quantized, tiny
from zlaunch.errors import UsageError
from zlaunch.export.base_loading import base_lines
from zlaunch.export.result import Loader
from zlaunch.models import schemes
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.quantized import quantize
from zlaunch.models.schemes import SCHEMES
from zlaunch.models.stock_loading import StockLoading


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    made = {}
    return lambda kind: (
        made.get(kind) or made.setdefault(kind, quantized.save_stored(tmp_path_factory.mktemp("q"), kind))
    )


def opened(folder):
    return Pretrained(folder, AutoModelForCausalLM, AutoConfig.from_pretrained(folder), torch.float32)


def kept_as_stored(folder):
    base = opened(folder)
    base.module.requires_grad_(False).eval()
    component = quantize(base.component(), lambda weight: base.stored_packing(base.name_of(weight)), "cpu")
    for parameter in base.module.parameters():
        parameter.data = component.read(component.origins[parameter])
    return component


def edited(folder, copy, change):
    shutil.copytree(folder, copy)
    tensors = load_file(copy / "model.safetensors")
    change(tensors)
    save_file(tensors, copy / "model.safetensors")
    return copy


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("shape", [(130, 257), (5, 6, 64), (3, 7, 9)], ids=str)
def test_a_scheme_rounds_each_matrix_as_its_library_does(monkeypatch, name, shape):
    monkeypatch.setattr(schemes, "_CHUNK", 800)  # two experts at a time
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed = SCHEMES[name].quantize(weight, "cpu")

    assert [(part.shape, part.dtype) for part in packed] == list(SCHEMES[name].layout(shape))
    expected = torch.stack([quantized.round_trip(matrix, name) for matrix in weight.view(-1, *shape[-2:])]).view(shape)
    torch.testing.assert_close(SCHEMES[name].dequantize(packed, shape, torch.float32), expected, atol=0, rtol=1e-6)
    torch.testing.assert_close(SCHEMES[name].dequantize(packed, shape, torch.bfloat16), expected.bfloat16())


@pytest.mark.parametrize("name", SCHEMES)
def test_zeros_stay_zeros(name):
    zeros = torch.zeros(4, 64)
    assert torch.equal(SCHEMES[name].dequantize(SCHEMES[name].quantize(zeros, "cpu"), (4, 64), torch.float32), zeros)


@pytest.mark.parametrize("kind", quantized.KINDS)
def test_a_stored_model_is_read_and_kept_with_the_stock_weights(stored, kind):
    folder, dense = stored(kind)
    expected = oracle.load(dense)
    base = opened(folder)
    torch.testing.assert_close(
        {name: base.read(name) for name in base.shapes}, expected.state_dict(), atol=0, rtol=1e-6
    )
    assert not base.unused
    assert base.load_on_meta(folder)  # as the trial of a model's remote code does

    component = kept_as_stored(folder)
    torch.testing.assert_close(oracle.logits(component.module), oracle.logits(expected))
    packed = [
        weight.numel()
        for name, weight in expected.named_parameters()
        if weight.ndim == 3 or (kind != "mxfp4" and quantized.PROJECTION.search(name))
        if not (kind == "nf4" and name.startswith(quantized.SKIPPED))
    ]
    assert component.quantized == {kind.split()[0]: sum(packed)}


def test_fp8_blocks_at_an_edge_are_smaller_and_experts_that_they_cut_are_not_joined(tmp_path):
    """48 rows make two blocks of 24 by the scales alone, and the config says 32 and 16."""
    folder = tiny.save_model(tmp_path, "qwen3_moe", **quantized.EXPERTS | {"moe_intermediate_size": 48})
    tensors = load_file(folder / "model.safetensors")
    for key in list(filter(quantized.PROJECTION.search, tensors)):
        tensors[key] = torch.ones_like(tensors[key]).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    save_file(tensors, folder / "model.safetensors")
    quantized.amend(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})

    base = opened(folder)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert base.read(name)[0, :, 0].tolist() == ([1] * 32 + [3] * 16) * 2
    assert base.stored_packing(name) is None
    assert base.stored_packing("model.layers.0.mlp.experts.down_proj")
    assert "partial block" in StockLoading.of(folder, False).obstacle


@pytest.mark.parametrize("kind", ["fp8", "mxfp4", *quantized.BEYOND_TRANSFORMERS])
def test_the_lines_load_a_base_with_its_weights_or_ask_for_another(stored, kind):
    folder, dense = stored(kind)
    lines = "\n".join(base_lines(Loader("transformers", "AutoModelForCausalLM"), str(folder), folder))
    assert ("16-BIT MODEL" in lines) == (kind in quantized.BEYOND_TRANSFORMERS)
    exec(re.sub("THE 16-BIT MODEL[A-Z ]*", str(dense), lines), scope := {})
    torch.testing.assert_close(oracle.logits(scope["base"]), oracle.logits(oracle.load(dense)))


@pytest.mark.parametrize(("kind", "loads"), [("nf4", False), ("fp4", True)])
def test_the_lines_put_a_new_head_only_on_a_base_that_spares_it(stored, kind, loads):
    folder, _ = stored(kind)
    lines = base_lines(Loader("transformers", "AutoModelForSequenceClassification"), str(folder), folder)
    assert ("16-BIT MODEL" not in lines[-1]) == loads
    if loads:
        assert AutoModelForSequenceClassification.from_pretrained(folder).score.weight.is_floating_point()


@pytest.mark.sweep
def test_importing_bitsandbytes_asks_the_hub_for_no_kernel():
    program = """
import kernels, sys
kernels.get_kernel = lambda *_, **__: sys.exit("It asked for a kernel.")
import zlaunch.models, bitsandbytes
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("fp8", lambda t: t.pop(f"{UP}.weight_scale_inv"), "up_proj.weight is quantized, and has no scales"),
        ("fp8", lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].float()}), "a weight that is not in FP8"),
        ("int8", lambda t: t.pop(f"{UP}.SCB"), "up_proj.weight is quantized, and has no scales"),
        ("nf4", lambda t: t.pop(f"{UP}.weight.absmax"), "has no .*absmax"),
        ("nf4", lambda t: t.pop(f"{UP}.weight.nested_quant_map"), "has no .*nested_quant_map"),
        ("fp8", lambda t: t.update({f"{UP}.weight_scale_inv": torch.ones(3, 4)}), "do not fit its shape"),
        ("fp8", lambda t: t[f"{UP}.weight_scale_inv"].fill_(torch.inf), "NaN or infinity"),
        ("int8", lambda t: t[f"{UP}.weight_format"].fill_(2), "tiled"),
    ],
)
def test_broken_scales_are_refused(tmp_path, stored, kind, change, message):
    with pytest.raises(UsageError, match=message):
        kept_as_stored(edited(stored(kind)[0], tmp_path / "broken", change))


def test_fp8_values_are_refused_where_the_config_does_not_declare_them(tmp_path, stored):
    folder = shutil.copytree(stored("fp8")[0], tmp_path / "undeclared")
    quantized.amend(folder, quantization_config=None)
    with pytest.raises(UsageError, match="F8_E4M3, a quantized type"):
        opened(folder)


INT4 = {"format": "pack-quantized", "config_groups": {"all": {"weights": {"type": "int", "num_bits": 4}}}}


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("llama", {"quant_method": "gptq"}, "quantized with gptq.*16-bit model.*model.quantize"),
        ("llama", {"quant_method": "AWQ"}, "quantized with awq"),
        ("llama", {"quant_method": "compressed-tensors"} | INT4, r"compressed-tensors \(pack-quantized\)"),
        ("llama", "nf4", "quantization_config"),
        ("gpt2", {"load_in_8bit": True}, "Conv1D"),
        ("llama", {"quant_method": "fp8"}, "Take quantization_config out"),
    ],
)
def test_other_methods_are_refused_by_name(tmp_path, architecture, settings, message):
    config = AutoConfig.from_pretrained(tiny.save_model(tmp_path, architecture))
    quantized.amend(tmp_path, quantization_config=settings)
    with pytest.raises(UsageError, match=message):
        Pretrained(tmp_path, AutoModelForCausalLM, config, torch.float32)
