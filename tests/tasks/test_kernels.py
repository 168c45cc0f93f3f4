"""The fused norm and the CPU's bf16 attention, against the stock ones."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AutoModelForCausalLM

from tests.support import tiny
from zlaunch.tasks.language import cpu_attention
from zlaunch.tasks.language.kernels import AttentionKernels
from zlaunch.tasks.language.loss import TokenLosses
from zlaunch.tasks.language.norms import fuse_norms

CPU = torch.device("cpu")


def model_of(architecture, **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny.config(architecture, **settings)).train()


def error(actual, expected):
    return float((actual.detach().float() - expected.detach()).norm() / expected.detach().norm())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("architecture", "is_fused"), [("qwen3", True), ("gemma2", False), ("olmo2", False)])
def test_only_llamas_norm_is_fused_and_the_gradients_stay(architecture, is_fused, device):
    stock = model_of(architecture, rms_norm_eps=1e-3)
    for weight in stock.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    fused = copy.deepcopy(stock.to(device))
    fuse_norms(fused)
    tokens = torch.randint(tiny.VOCABULARY, (2, 7)).to(device)
    outcomes = []
    for model in (fused, stock):
        logits = model(input_ids=tokens).logits
        outcomes.append([logits, *torch.autograd.grad(logits.square().mean(), list(model.parameters()))])
    torch.testing.assert_close(*outcomes, atol=1e-5, rtol=1e-4)
    assert ("forward" in vars(fused.model.norm)) is is_fused


def test_a_norm_whose_forward_is_already_replaced_keeps_it():
    norm = model_of("llama").model.norm
    norm.forward = torch.neg
    fuse_norms(norm)
    assert norm.forward is torch.neg


def test_a_bf16_norm_keeps_no_copy_of_its_input():
    stock = model_of("llama").model.norm.bfloat16()
    fused = copy.deepcopy(stock)
    fuse_norms(fused)
    hidden = torch.randn(9, len(stock.weight), dtype=torch.bfloat16, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda _: _):
        result = fused(hidden)
    assert [tensor.data_ptr() for tensor in saved if tensor.shape == hidden.shape] == [hidden.data_ptr()]
    upstream = torch.randn_like(hidden)
    outcomes = [(one, *torch.autograd.grad(one, hidden, upstream)) for one in (result, stock(hidden))]
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize(("length", "key_heads", "value_width"), [(1, 2, 16), (128, 6, 16), (277, 2, 24), (150, 1, 16)])
def test_bf16_attention_is_that_of_fp32_up_to_rounding(length, key_heads, value_width):
    torch.manual_seed(0)
    shapes = (6, 16), (key_heads, 16), (key_heads, value_width)
    states = [torch.randn(1, length, *shape).bfloat16().transpose(1, 2).requires_grad_() for shape in shapes]
    wide = [one.detach().float().requires_grad_() for one in states]
    actual = cpu_attention.causal_attention(*states, scale=0.4)
    expected = scaled_dot_product_attention(*wide, is_causal=True, scale=0.4, enable_gqa=True).transpose(1, 2)
    upstream = torch.randn_like(actual)
    outcomes = [
        torch.cat([one.flatten() for one in (result, *torch.autograd.grad(result, inputs, upstream.to(result)))])
        for result, inputs in ((actual, states), (expected, wide))
    ]
    assert error(*outcomes) < 6e-3


@pytest.mark.skipif(not AttentionKernels.of(CPU, torch.bfloat16).has_cpu_bf16, reason="needs a CPU with bf16")
def test_large_scores_lose_no_precision():
    """Qwen2's keys have large biases. Rounded to bf16, such scores would give an error of several percent."""
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 200, 64)
    states = [one.bfloat16() for one in (query * 2, key + 20 * torch.randn(64), value)]
    expected = scaled_dot_product_attention(*(one.float() for one in states), is_causal=True).transpose(1, 2)
    assert error(cpu_attention.causal_attention(*states, scale=None), expected) < 4e-3


@pytest.mark.parametrize(("window", "longest", "is_used"), [(None, 23, True), (7, 23, False), (None, 22, False)])
def test_packed_rows_take_it_unless_one_is_long_or_a_window_hides_keys(window, longest, is_used, monkeypatch):
    calls = []
    attend = cpu_attention.causal_attention
    monkeypatch.setattr(cpu_attention, "SMALLEST_ROW", 1)
    monkeypatch.setattr(cpu_attention, "LONGEST_ROW", longest)
    monkeypatch.setattr(cpu_attention, "causal_attention", lambda *row, scale: calls.append(1) or attend(*row, scale))
    model = model_of("mistral", sliding_window=window, initializer_range=0.2).bfloat16()
    stock = copy.deepcopy(model).float()
    rows = [torch.randint(tiny.VOCABULARY, (length,)) for length in (23, 2, 11)]
    losses = TokenLosses(model, tiny.EOS, packs=True, kernels=AttentionKernels(False, False, has_cpu_bf16=True))
    actual = losses([row.tolist() for row in rows], [[at > 0 for at in range(len(row))] for row in rows], CPU)
    expected = [cross_entropy(stock(input_ids=row[None]).logits[0, :-1], row[1:], reduction="none") for row in rows]
    assert error(actual, torch.cat(expected)) < 1e-2
    assert bool(calls) is is_used
