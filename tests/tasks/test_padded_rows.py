"""Padded rows with no square mask, against the stock model. The largest tensor at most doubles with the length."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoProcessor

from tests.support import sweeps, tiny, vision
from zlaunch.progress import Progress
from zlaunch.tasks.language import kernels, packing
from zlaunch.tasks.language.classify import class_logits
from zlaunch.tasks.language.generation import Generator, Prompt
from zlaunch.tasks.language.loss import TokenLosses
from zlaunch.tasks.language.model import text_inputs
from zlaunch.tasks.language.padded_rows import CHUNKABLE, padded_attention

CPU = torch.device("cpu")
ENCODERS = ["bert", "eurobert", "modernbert", "roberta", "xlm-roberta"]
WITH_IMAGES = ["gemma3", "idefics3", "llava"]
DECODERS = sorted(CHUNKABLE - {*ENCODERS, "idefics3", "llava"})
TELLING = {"initializer_range": 0.2, "sliding_window": 7, "attention_chunk_size": 9, "local_attention": 8}
# By default, so few layers of these would have no attention.
HYBRIDS = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}
LONG = 768  # Its square is more than any other tensor of these models.


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(packing, "QUERIES_AT_ONCE", 11)
    monkeypatch.setattr(packing, "LONGEST_MASKED", 12)


def rows_of(*lengths):
    draws = torch.Generator().manual_seed(0)
    return [torch.randint(5, tiny.VOCABULARY, (length,), generator=draws).tolist() for length in lengths]


def model_of(architecture, attention=None, settings=None, **options):
    config = tiny.config(architecture, **HYBRIDS.get(architecture, {}) | (settings or {}))
    text = config.get_text_config()
    vars(text).update({key: value for key, value in TELLING.items() if vars(text).get(key)})
    kind = AutoModelForSequenceClassification if architecture in ENCODERS else AutoModelForCausalLM
    if architecture in ENCODERS:
        config.is_decoder = False
    torch.manual_seed(0)
    return kind.from_config(config, attn_implementation=attention, **options).train()


def losses_of(model, rows, device=CPU, packs=False):
    if model.config.model_type in ENCODERS:
        return class_logits(model, {"tokens": rows}, device)
    return TokenLosses(model, tiny.EOS, packs)(rows, [[at > 0 for at in range(len(row))] for row in rows], device)


def stock_losses(model, rows, device=CPU):
    alone = [torch.tensor([row], device=device) for row in rows]
    if model.config.model_type in ENCODERS:
        return torch.cat([model(input_ids=tokens).logits for tokens in alone])
    logits = [model(input_ids=tokens, use_cache=False).logits[0, :-1].float() for tokens in alone]
    targets = torch.cat([tokens[0, 1:] for tokens in alone])
    return torch.nn.functional.cross_entropy(torch.cat(logits), targets, reduction="none")


def assert_same(actual, model, expected, stock, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    for each in (actual, expected):
        each.mean().backward()
    gradients = [{name: p.grad for name, p in each.named_parameters()} for each in (model, stock)]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=10 * tolerance)


class Shapes(TorchDispatchMode):
    """Notes the last two sizes of every tensor that is made, and the elements of the largest."""

    def __init__(self):
        super().__init__()
        self.made, self.largest = set(), 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if torch.is_tensor(result := function(*args, **kwargs or {})):
            self.made.add(tuple(result.shape[-2:]))
            self.largest = max(self.largest, result.untyped_storage().nbytes() // result.itemsize)
        return result


ALWAYS = [("mistral", None), ("gpt_oss", "eager"), ("llama4_text", None), ("modernbert", None), ("bert", "eager")]
EVERY = [(name, attention) for name in (*DECODERS, *ENCODERS) for attention in (None, "eager")]


@pytest.mark.parametrize(("architecture", "attention"), [one if one in ALWAYS else sweeps.sweep(*one) for one in EVERY])
def test_padded_rows_have_the_losses_and_gradients_of_single_ones(architecture, attention):
    model, rows = model_of(architecture, attention), rows_of(23, 2, 13)
    stock = copy.deepcopy(model)
    model.activation_checkpointing_enable()
    with Shapes() as shapes:
        losses = losses_of(model, rows)
    assert_same(losses, model, stock_losses(stock, rows), stock)
    assert (23, 23) not in shapes.made


@pytest.mark.parametrize("architecture", sweeps.each(["falcon", "mamba", "doge"], always=["falcon"]))
def test_any_other_model_gets_the_same_losses(architecture):
    model, rows = model_of(architecture), rows_of(23, 2, 13)
    stock = copy.deepcopy(model)
    assert_same(losses_of(model, rows), model, stock_losses(stock, rows), stock)


def test_a_gemma_whose_layers_are_not_causal_never_sees_the_padding():
    config = tiny.config("gemma", use_bidirectional_attention=True, initializer_range=0.2)
    model, rows = AutoModelForSequenceClassification.from_config(config), rows_of(23, 2, 13)
    expected = model(**text_inputs(rows, config.pad_token_id, CPU)).logits
    torch.testing.assert_close(class_logits(model, {"tokens": rows}, CPU), expected)


@pytest.mark.parametrize("architecture", sweeps.each(WITH_IMAGES, always=["gemma3"]))
def test_images_keep_their_pattern_across_chunks(tmp_path, architecture):
    """Gemma 3's image tokens see each other, and here lie on both sides of a chunk's end."""
    folder = vision.save_model(tmp_path, architecture, {"sliding_window": 7} if architecture == "gemma3" else {})
    processor, image = AutoProcessor.from_pretrained(folder), vision.Image.effect_noise((16, 16), 50).convert("RGB")
    token = "<soi>" if architecture == "gemma3" else "<image>"
    texts = [f"abcde{token} a red fox", f"{token} hen"]
    inputs = processor(text=texts, images=[[image]] * 2, padding=True, padding_side="right", return_tensors="pt")
    present = inputs.attention_mask.bool()
    model, stock = vision.load(folder).train(), vision.load(folder).train()
    with Shapes() as shapes, padded_attention(model, present.sum(1).tolist()):
        logits = model(**inputs, use_cache=False).logits
    assert_same(logits[present], model, stock(**inputs, use_cache=False).logits[present], stock)
    assert (present.shape[1],) * 2 not in shapes.made


@pytest.mark.parametrize(
    ("architecture", "attention", "settings", "packs"),
    [
        ("mistral", None, {}, False),
        ("modernbert", None, {}, False),
        ("gpt2", None, {"attn_pdrop": 0.1, "n_positions": 2 * LONG}, True),
        sweeps.sweep("gpt_oss", "eager", {}, False),
        sweeps.sweep("deepseek_v3", None, {}, True),
        sweeps.sweep("gemma3_text", None, {"use_bidirectional_attention": True}, True),
        sweeps.sweep("diffllama", None, {}, False),  # It is in no list, and needs no mask.
    ],
)
def test_the_largest_tensor_at_most_doubles_with_the_length(monkeypatch, architecture, attention, settings, packs):
    def largest(length):
        with Shapes() as shapes:
            losses_of(model, rows_of(length, 5), packs=packs).sum().backward()
        return shapes.largest

    monkeypatch.setattr(packing, "QUERIES_AT_ONCE", 128)
    model = model_of(architecture, attention, settings | {"num_hidden_layers": 2})
    assert largest(2 * LONG) <= 2.01 * largest(LONG)


@pytest.mark.parametrize("architecture", sweeps.each(DECODERS, always=["mistral", "gpt_oss"]))
def test_a_long_prompt_is_answered_without_its_square(architecture):
    model, (prompt,), tokenizer = model_of(architecture).eval(), rows_of(23), tiny.tokenizer()
    inputs = text_inputs([prompt], tiny.EOS, CPU)
    expected = copy.deepcopy(model).generate(**inputs, max_new_tokens=3, do_sample=False, eos_token_id=tiny.EOS)
    model.generation_config.cache_implementation = "static"  # It would have the masks made outside the model.
    generator = Generator(model, tokenizer, None, SimpleNamespace(device=CPU, run=lambda work: work()), 3)
    with Shapes() as shapes:
        answers = generator._tokens([Prompt(prompt)], Progress())
    assert answers == [[token for token in expected[0, 23:].tolist() if token != tiny.EOS]]
    assert (23, 23) not in shapes.made


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("mistral", torch.bfloat16), ("mistral", torch.float32), ("qwen3", torch.float32), ("modernbert", torch.bfloat16)],
)
def test_padded_rows_on_a_gpu_with_and_without_flash_attention(architecture, dtype):
    settings = {"num_key_value_heads": 1} if architecture not in ENCODERS else {}
    model, rows, device = model_of(architecture, None, settings, dtype=dtype).cuda(), rows_of(23, 2, 13), "cuda"
    stock = copy.deepcopy(model)
    kernels.AttentionKernels.of(torch.device(device), dtype).choose()
    try:
        with Shapes() as shapes:
            losses = losses_of(model, rows, torch.device(device))
    finally:
        kernels.AttentionKernels.of(CPU, torch.float32).choose()
    assert_same(losses, model, stock_losses(stock, rows, device), stock, 0.1 if dtype.itemsize == 2 else 2e-4)
    assert (23, 23) not in shapes.made
