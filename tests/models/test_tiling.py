"""Tiled layers against the same model with none, and the proof that a layer treats each token alone."""

import copy
from collections import Counter

import peft
import pytest
import torch
from diffusers.models.attention import FeedForward
from torch import nn
from transformers import AutoModelForCausalLM

from tests.support import sweeps, tiny
from zlaunch.models.component import Component
from zlaunch.models.per_token import is_per_token
from zlaunch.models.tiling import TiledLayer, tile, tiled_layers
from zlaunch.tasks.language.packing import PACKABLE

TOKENS = torch.randint(5, tiny.VOCABULARY, (2, 77), generator=torch.Generator().manual_seed(0))  # 3 or 4 uneven tiles
OTHERS = ["lfm2", "qwen3_next", "qwen3_5_text", "llama4_text", "falcon_h1", "jamba"]
UNTILED = {"opt"}  # Its block calls the linear layers itself.


def model_of(architecture="llama", **options):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny.config(architecture), **options).train()


def tiled(model):
    layers = tiled_layers([Component(model, {}, None)])
    tile(layers)
    return layers


def outcome(model, tokens=TOKENS):
    torch.manual_seed(1)
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss, {name: parameter.grad for name, parameter in model.named_parameters()}


def calls_of(layer):
    """A list that gets the rows of each call of a linear layer."""
    calls = []
    layer.register_forward_pre_hook(lambda _layer, args: calls.append(args[0].shape[:-1].numel()))
    return calls


@pytest.mark.parametrize(
    "architecture", sweeps.each([*sorted(PACKABLE), *OTHERS], always=["llama", "gemma3_text", "gpt2", "qwen2_moe"])
)
def test_tiles_change_neither_the_loss_nor_any_gradient(architecture):
    model = model_of(architecture)
    expected = outcome(copy.deepcopy(model))
    assert bool(tiled(model)) == (architecture not in UNTILED)
    model.activation_checkpointing_enable()
    torch.testing.assert_close(outcome(model), expected, atol=2e-6, rtol=1e-4)


def test_experts_and_norms_are_tiled_and_a_router_is_not():
    model = model_of("qwen3_moe")
    names = {module: name for name, module in model.model.layers[0].named_modules()}
    assert {names[layer.module] for layer in tiled(model) if layer.module in names} == {
        "mlp.experts", "input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm",
    }  # fmt: skip
    recorded = model(input_ids=TOKENS, output_router_logits=True, use_cache=False).router_logits
    assert [len(logits) for logits in recorded] == [TOKENS.numel()] * 4


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        ("llama", {"target_modules": ["down_proj"]}),  # Nothing before the first of them has a gradient.
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_adapters_get_the_same_gradients(architecture, settings):
    def adapted():
        return peft.get_peft_model(model_of(architecture), peft.LoraConfig(r=3, init_lora_weights=False, **settings))

    model = adapted()
    tiled(model)
    torch.testing.assert_close(outcome(model), outcome(adapted()), atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_dropout_draws_in_the_backward_pass_what_it_drew_in_the_forward_pass(checkpoints):
    def adapted():
        config = peft.LoraConfig(r=3, init_lora_weights=False, target_modules="all-linear", lora_dropout=0.5)
        return peft.get_peft_model(model_of(), config)

    def in_parts(forward):
        return lambda hidden: torch.cat([forward(part) for part in hidden.flatten(0, 1).split(40)]).view_as(hidden)

    plain, model = adapted(), adapted()
    for block in plain.get_decoder().layers:
        block.mlp.forward = in_parts(block.mlp.forward)
    tiled(model)
    if checkpoints:
        model.activation_checkpointing_enable()
    expected = outcome(plain), torch.rand(3)
    torch.testing.assert_close((outcome(model), torch.rand(3)), expected, atol=2e-6, rtol=1e-4)


def test_under_checkpointing_an_mlp_runs_twice_and_a_short_row_is_not_tiled():
    model = model_of()
    tiled(model)
    model.activation_checkpointing_enable()
    calls = calls_of(model.model.layers[0].mlp.up_proj)
    outcome(model)
    assert Counter(calls) == {40: 2 * 3, 34: 2}

    calls.clear()
    model.activation_checkpointing_disable()
    outcome(model, TOKENS[:, :20])
    assert calls == [40]


@pytest.mark.sweep
def test_a_compiled_block_leaves_its_tiles_to_python():
    model = model_of()
    expected = outcome(copy.deepcopy(model))
    tiled(model)
    model.activation_checkpointing_enable()
    for block in model.model.layers:
        block.compile(backend="aot_eager")
    torch.testing.assert_close(outcome(model), expected, atol=2e-6, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_moe"])
def test_tiles_lower_the_peak_on_a_gpu(architecture):
    def peak(model):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model.model(input_ids=TOKENS.repeat(4, 1).cuda(), use_cache=False).last_hidden_state.sum().backward()
        return torch.cuda.max_memory_allocated() - before

    sizes = {"intermediate_size": 112, "moe_intermediate_size": 56, "num_hidden_layers": 1}
    model = AutoModelForCausalLM.from_config(tiny.config(architecture, **sizes), dtype=torch.bfloat16).cuda().train()
    model.activation_checkpointing_enable()
    whole = peak(model)
    tiled(model)
    assert peak(model) < 0.75 * whole


def test_the_gradients_of_many_tiles_are_summed_in_fp32():
    """In bf16, a sum of equal terms stops growing at 256 of them."""
    mlp = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)).bfloat16()
    for weight in mlp.parameters():
        nn.init.ones_(weight)
    tile([TiledLayer(mlp, width=1)])
    mlp(torch.ones(1024, 1, dtype=torch.bfloat16)).sum().backward()
    assert [weight.grad.item() for weight in mlp.parameters()] == [1024, 1024]


class Custom(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(4, 6), nn.Linear(6, 4), between

    def forward(self, hidden):
        return self.down(self.between(self.up(hidden)))


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x.cumsum(1),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x * x.chunk(2, dim=1)[0].mean(-1, keepdim=True),
        lambda x: x / x.shape[1],
        lambda x: x + torch.ones(5, 6),
        lambda x: x if x.abs().max() > 1 else -x,
        lambda x: x[:, :1] + x,
        nn.LayerNorm([5, 6]),
        nn.BatchNorm1d(5),
        nn.ZeroPad2d((0, 0, 1, -1)),  # as in RWKV
        nn.Conv1d(5, 5, 1),  # as in SANA
    ],
)
def test_a_layer_that_mixes_tokens_or_knows_their_places_is_not_tiled(between):
    assert not is_per_token(Custom(between))


def test_a_layer_is_judged_by_what_it_does_in_training_too():
    class DropsRows(nn.Module):
        def forward(self, hidden):
            return hidden * torch.rand(len(hidden), 1, 1).round() if self.training else hidden

    assert not is_per_token(Custom(DropsRows()).eval())


def test_layers_are_known_by_what_they_do():
    assert is_per_token(Custom(lambda x: 0.5 * x * (1 + torch.tanh(x**3)) / x.pow(2).mean(-1, keepdim=True)))
    assert is_per_token(Custom(nn.LayerNorm(6)))
    assert all(is_per_token(FeedForward(4, activation_fn=name)) for name in ("gelu-approximate", "geglu", "swiglu"))
