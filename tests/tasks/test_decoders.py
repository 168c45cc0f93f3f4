"""Each decoder's logits, against those of the stock model when it reads a row whole and alone."""

import copy

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import sweeps, tiny
from tests.support.sampling import CPU, next_logits
from tests.tasks.test_packing import LATENT_ATTENTION
from tests.tasks.test_padded_rows import HYBRIDS, rows_of
from zlaunch.tasks.language.packing import PACKABLE
from zlaunch.tasks.language.sampling.decoders import (
    CACHEABLE,
    SharedPrefix,
    StockCache,
    Uncached,
    decoder_for,
    takes_unequal_prompts,
)

# A window ends inside the prompts at first, and then inside the completions. No scale or cap is neutral.
TELLING = {
    "initializer_range": 0.2, "sliding_window": 6, "attention_chunk_size": 9, "window_size": 6, "logit_scale": 0.3,
    "logits_scaling": 1.7, "final_logit_softcapping": 2.5, "attn_logit_softcapping": 1.5, "attention_window_size": 6,
}  # fmt: skip
_TEXT = {key: tiny.SMALL[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "head_dim", "pad_token_id")}
_TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = _TOWER | {"depth": 1, "embed_dim": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TEXT = _TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MULTIMODAL = {
    "gemma4": {"text_config": tiny.config("gemma4_text")},
    **{name: {"text_config": _TEXT, "vision_config": _TOWER} for name in ("idefics3", "llava", "mistral3", "smolvlm")},
    **{
        name: {"text_config": _QWEN_TEXT, "vision_config": _QWEN_TOWER}
        for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
    },
    "qwen3_vl_moe": {"text_config": _QWEN_TEXT | _EXPERTS, "vision_config": _QWEN_TOWER},
}
SETTINGS = HYBRIDS | MULTIMODAL | {
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 2},
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 8},
}  # fmt: skip
OWNERS = [0, 0, 1, 2, 2, 2]
KEPT = {2: [0, 5, 2, 3], 4: [3, 1, 2], 6: [1, 0]}  # by step. The longest prompt loses its last row at the second.
STEPS = 8


def model_of(architecture, attention=None, settings=None, **options):
    if architecture not in CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    config = tiny.config(architecture, **copy.deepcopy(SETTINGS.get(architecture, {})) | (settings or {}))
    text = config.get_text_config()
    vars(text).update({key: value for key, value in TELLING.items() if vars(text).get(key)})
    if architecture in PACKABLE - {*LATENT_ATTENTION} and vars(text).get("num_key_value_heads") and not settings:
        text.num_key_value_heads = 1
    torch.manual_seed(0)
    loader = AutoModelForImageTextToText if architecture in MULTIMODAL else AutoModelForCausalLM
    model = loader.from_config(config, attn_implementation=attention, **options).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith((".bias", "sinks")):  # At 0, they would hide padding that reaches a state.
            parameter.normal_(std=0.5)
    return model


@torch.no_grad()
def assert_decodes_as_the_stock_model(model, kind, lengths=(11, 1, 4), device=CPU, tolerance=3e-4):
    stock = copy.deepcopy(model).float()
    prompts = rows_of(*lengths)
    rows = [list(prompts[owner]) for owner in OWNERS]
    decoder = kind(model.to(device), tiny.EOS, device)
    logits = decoder.start(prompts, OWNERS, STEPS)
    draws = torch.Generator().manual_seed(1)
    for step in range(STEPS + 1):
        expected = torch.stack([next_logits(stock, row) for row in rows])
        torch.testing.assert_close(logits.cpu().float(), expected, atol=tolerance * expected.abs().max().item(), rtol=0)
        if step == STEPS or kind is Uncached:
            return
        if step in KEPT:
            decoder.keep(KEPT[step])
            rows = [rows[at] for at in KEPT[step]]
        tokens = torch.randint(5, tiny.VOCABULARY, (len(rows),), generator=draws)
        rows = [[*row, token] for row, token in zip(rows, tokens.tolist(), strict=True)]
        logits = decoder.step(tokens.to(device))


ALWAYS = ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3", "gpt2", "gemma4_text"]
ALWAYS += ["qwen3_next", "lfm2", "bloom", "mamba", "llava", "qwen2_5_vl"]


@pytest.mark.parametrize("architecture", sweeps.each(sorted(CACHEABLE), ALWAYS))
def test_each_listed_architecture_has_the_logits_of_whole_rows(architecture):
    model = model_of(architecture)
    kind = decoder_for(model)
    assert kind is (SharedPrefix if architecture in PACKABLE else StockCache)
    assert_decodes_as_the_stock_model(model, kind, (11, 1, 4) if takes_unequal_prompts(model, kind) else (7, 7, 7))
    assert decoder_for(model) is kind


@pytest.mark.parametrize("architecture", sweeps.each(sorted(PACKABLE), ["mistral"]))
@pytest.mark.parametrize("kind", [SharedPrefix, StockCache])
def test_so_it_has_with_eager_attention_and_through_the_stock_cache(architecture, kind):
    """The stock cache serves these under flash attention."""
    assert_decodes_as_the_stock_model(model_of(architecture, "eager"), kind)


@pytest.mark.parametrize("lengths", [(11, 1, 4), (3, 3, 3)])
def test_several_heads_share_each_of_several_key_heads(lengths):
    settings = {"num_attention_heads": 6, "num_key_value_heads": 2}
    assert_decodes_as_the_stock_model(model_of("gpt_oss", settings=settings), SharedPrefix, lengths)


@pytest.mark.parametrize("architecture", sweeps.each(["openai-gpt", "rwkv", "minimax", "roberta"], ["openai-gpt"]))
def test_any_other_model_is_read_whole(architecture):
    model = model_of(architecture)
    assert decoder_for(model) is Uncached
    assert_decodes_as_the_stock_model(model, Uncached)


def test_the_comparison_sees_a_model_that_counts_its_padding():
    with pytest.raises(AssertionError, match="not close"):
        assert_decodes_as_the_stock_model(model_of("mamba"), StockCache)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("mistral", torch.float32), ("mistral", torch.bfloat16), ("gemma2", torch.float32), ("lfm2", torch.float32)],
)
def test_on_a_gpu(architecture, dtype):
    model = model_of(architecture, dtype=dtype)
    tolerance = 3e-3 if dtype == torch.float32 else 0.1
    assert_decodes_as_the_stock_model(model, decoder_for(model), device=torch.device("cuda", 0), tolerance=tolerance)
