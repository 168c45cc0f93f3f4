"""Packed sequences and the chunked head, against each row alone through the stock model."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AutoModelForCausalLM

from tests.support import jobs, sweeps, tiny
from zlaunch.errors import UsageError
from zlaunch.tasks.language import kernels, loss, packing
from zlaunch.tasks.language.loss import TokenLosses
from zlaunch.tasks.language.model import generate, text_inputs
from zlaunch.tasks.language.packing import PACKABLE

CPU = torch.device("cpu")
_DRAWS = torch.Generator().manual_seed(0)
ROWS = [torch.randint(5, tiny.VOCABULARY, (length,), generator=_DRAWS).tolist() for length in (23, 2, 11)]
TRAINED = [[at >= len(row) // 2 for at in range(len(row))] for row in ROWS]
# Windows are shorter than a row, the rows together outrun the positions, and no scale or cap is neutral.
TELLING = {
    "initializer_range": 0.2, "sliding_window": 7, "max_position_embeddings": 30, "num_key_value_heads": 1,
    "logit_scale": 0.3, "logits_scaling": 1.7, "final_logit_softcapping": 2.5,
}  # fmt: skip
LATENT_ATTENTION = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3")  # these need all their heads


def model_of(architecture, **options):
    config = tiny.config(architecture)
    text = config.get_text_config()
    for key, value in TELLING.items():
        if vars(text).get(key) and not (key == "num_key_value_heads" and architecture in LATENT_ATTENTION):
            setattr(text, key, value)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, **options).train()


def row_by_row(model, device=CPU):
    losses = []
    for row, trained in zip(ROWS, TRAINED, strict=True):
        tokens = torch.tensor(row, device=device)
        logits = model(input_ids=tokens[None], use_cache=False).logits[0].float()
        losses.append(cross_entropy(logits[:-1], tokens[1:], reduction="none")[trained[1:]])
    return torch.cat(losses)


def assert_equals_row_by_row(model, packs, tolerance=1e-4, device=CPU, tune=lambda _model: None):
    stock, token_losses = copy.deepcopy(model), TokenLosses(model, tiny.EOS, packs)
    tune(model)
    with torch.no_grad():
        token_losses.observe_head(device)
    actual, expected = token_losses(ROWS, TRAINED, device), row_by_row(stock, device)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    weights = torch.linspace(-1, 2, len(actual), device=device) / len(actual)  # DPO weighs tokens unequally
    for losses in (actual, expected):
        (losses @ weights).backward()
    gradients = [{name: p.grad for name, p in each.named_parameters()} for each in (model, stock)]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=10 * tolerance)
    return token_losses, stock


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", dict.fromkeys(["cpu", "cuda"], 1000))
    monkeypatch.setattr(packing, "QUERIES_AT_ONCE", 11)


@pytest.mark.parametrize("architecture", sorted(PACKABLE))
def test_packed_sequences_have_the_losses_and_gradients_of_single_ones(architecture):
    model = model_of(architecture)
    assert not packing.packing_obstacle(model, has_images=False)
    token_losses, stock = assert_equals_row_by_row(model, packs=True)

    assert token_losses.transform
    prompts = text_inputs([row[:9] for row in ROWS], tiny.EOS, CPU, side="left")
    assert generate(model.eval(), prompts, tiny.EOS, 3) == generate(stock.eval(), prompts, tiny.EOS, 3)


@pytest.mark.parametrize("architecture", sweeps.each(sorted(PACKABLE), always=["llama", "mistral", "gpt2"]))
def test_eager_attention_and_checkpointing_keep_rows_apart(architecture):
    model = model_of(architecture, attn_implementation="eager")
    model.activation_checkpointing_enable()
    assert_equals_row_by_row(model, packs=True)


@pytest.mark.parametrize("architecture", ["mamba", "roberta"])
def test_the_comparison_sees_a_model_that_mixes_or_misplaces_rows(architecture):
    assert packing.packing_obstacle(model_of(architecture), has_images=False)
    assert_equals_row_by_row(model_of(architecture), packs=False)
    with pytest.raises(AssertionError, match="not close"):
        assert_equals_row_by_row(model_of(architecture), packs=True)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "cohere", "granite", "phi"])
def test_a_frozen_head_keeps_its_scale_cap_and_bias(architecture):
    model = model_of(architecture)
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    model.get_output_embeddings().requires_grad_(False)
    assert assert_equals_row_by_row(model, packs=False)[0].transform


def test_logits_that_are_changed_in_an_unknown_way_are_computed_whole():
    model = model_of("llama")
    model.register_forward_hook(lambda _model, _inputs, output: type(output)(logits=output.logits.clamp(-1, 1)))
    assert assert_equals_row_by_row(model, packs=True)[0].transform is None


@pytest.mark.parametrize("trains", [False, True], ids=["frozen head", "trained head"])
def test_tokens_by_vocabulary_never_exists(trains):
    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            if torch.is_tensor(result := function(*args, **kwargs or {})):
                shapes.add(tuple(result.shape[-2:]))
            return result

    token_losses, shapes = TokenLosses(model_of("llama"), tiny.EOS, packs=True), set()
    token_losses.model.lm_head.requires_grad_(trains)
    token_losses.observe_head(CPU)
    with Watcher():
        token_losses(ROWS, TRAINED, CPU).sum().backward()
    widths = {shape[0] for shape in shapes if len(shape) == 2 and shape[1] == tiny.VOCABULARY}
    assert widths - {token_losses.model.config.hidden_size} == {1, 1000 // tiny.VOCABULARY}


def test_the_screen_says_whether_sequences_are_packed_and_a_demand_is_refused(tmp_path, llama, data):
    mamba = tiny.save_model(tmp_path / "mamba", "mamba")

    assert "sequences are packed" in jobs.prepared(jobs.write_spec(tmp_path / "a", llama, data))[2]
    assert jobs.prepared(jobs.write_spec(tmp_path / "b", llama, data), "train.packing=false")[1].most_tokens is None
    assert "off, since mamba" in jobs.prepared(jobs.write_spec(tmp_path / "c", mamba, data))[2]
    with pytest.raises(UsageError, match="mamba is not known"):
        jobs.prepared(jobs.write_spec(tmp_path / "d", mamba, data), "train.packing=true")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "window", "dtype"), [(16, None, torch.bfloat16), (256, 7, torch.bfloat16), (64, 11, torch.float16)]
)
def test_the_variable_length_kernel_is_causal_attention_by_row(width, window, dtype):
    query, key, value = (torch.randn(1, heads, 36, width, device="cuda", dtype=dtype) for heads in (6, 2, 2))
    rows = packing.RowMasks(
        [23, 2, 11], query.device, kernels.AttentionKernels.of(query.device, dtype), None, window=window
    )
    if not rows.kernels.has_flash:
        pytest.skip("this GPU has no flash attention")
    layer, options = torch.nn.Module(), {"sliding_window": window}
    assert packing._fits_varlen_kernel(layer, query, value, rows, options)
    assert not packing._fits_varlen_kernel(layer, query, value, rows, options | {"dropout": 0.1})
    assert packing._fits_varlen_kernel(layer, query, value, rows, {}) == (window is None)

    by_row = []
    for row in zip(*(states.cpu().float().split(rows.lengths, 2) for states in (query, key, value)), strict=True):
        distance = (places := torch.arange(row[0].shape[2]))[:, None] - places
        seen = (distance >= 0) & (distance < (window or 99))
        by_row.append(scaled_dot_product_attention(*row, seen, scale=0.1, enable_gqa=True))
    actual = packing._varlen_attention(query, key, value, rows, 0.1).cpu().float()
    torch.testing.assert_close(actual, torch.cat(by_row, 2).transpose(1, 2), atol=0.02, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen3", "mistral", "gemma2", "gemma3_text"])
def test_packed_sequences_on_a_gpu_in_bf16(architecture):
    model = model_of(architecture, dtype=torch.bfloat16).cuda()
    assert_equals_row_by_row(model, packs=True, tolerance=0.1, device=torch.device("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("packs", [False, True])
def test_without_flash_attention_no_scores_are_kept_for_shared_key_heads(packs):
    model, device, shapes = model_of("llama").cuda(), torch.device("cuda"), set()
    kernels.AttentionKernels.of(device, torch.float32).choose()
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.add(tensor.shape[-2:]), lambda _: None):
            TokenLosses(model, tiny.EOS, packs)(ROWS[:1], TRAINED[:1], device)
    finally:
        kernels.AttentionKernels.of(CPU, torch.float32).choose()
    assert (23, 10) in shapes and (23, 23) not in shapes


@pytest.mark.parametrize(("architecture", "implementation"), [("gemma3_text", "sdpa"), ("gpt_oss", "eager")])
def test_no_mask_or_score_is_kept_and_none_spans_a_long_row(architecture, implementation):
    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            if torch.is_tensor(result := function(*args, **kwargs or {})):
                made.add(tuple(result.shape[-2:]))
            return result

    def keep(tensor):
        kept.add(tuple(tensor.shape[-2:]))
        return tensor.detach()

    model, made, kept = model_of(architecture, attn_implementation=implementation), set(), set()
    with Watcher(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        TokenLosses(model, tiny.EOS, packs=True)(ROWS, TRAINED, CPU).sum().backward()
    in_a_window = (packing.QUERIES_AT_ONCE, packing.QUERIES_AT_ONCE + TELLING["sliding_window"] - 1)
    assert in_a_window in made - kept
    assert (23, 23) not in made


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", sorted(kernels.LIKE_LLAMA))
def test_ligers_kernels_leave_losses_and_gradients_alone(architecture):
    pytest.importorskip("liger_kernel")
    assert_equals_row_by_row(model_of(architecture).cuda(), True, device=torch.device("cuda"), tune=kernels.use_liger)


def test_liger_is_refused_by_name_where_it_cannot_run(tmp_path, llama, data):
    with pytest.raises(UsageError, match="need a GPU"):
        jobs.prepared(jobs.write_spec(tmp_path, llama, data), "train.liger=true")
