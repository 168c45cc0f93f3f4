"""The traced activations, against a real pass with real weights."""

import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from tests.support import pipelines, tiny
from zlaunch.job.plan import Planner
from zlaunch.models.component import Component
from zlaunch.models.trace import trace_memory
from zlaunch.tasks.diffusion.models import PipelineModels
from zlaunch.tasks.language import memory, padded_rows

LENGTH = 101


def really_kept(model, work):
    weights, kept = {parameter.untyped_storage() for parameter in model.parameters()}, set()

    def keep(tensor):
        kept.add(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        work()
    return sum(storage.nbytes() for storage in kept - weights)


def real_peak(model, work):
    """Of a forward and a backward pass with real values, without the gradients of the weights."""

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            alive.update(tensor.untyped_storage() for tensor in tree_leaves(result) if torch.is_tensor(tensor))
            totals.append(sum(storage.nbytes() for storage in alive if storage not in weights))
            return result

    weights = {tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())}
    alive, totals, embedded = weakref.WeakSet(), [], []
    hook = model.get_input_embeddings().register_forward_hook(lambda _, __, out: embedded.append(out.requires_grad_()))
    with hook, Counter():
        torch.autograd.grad(work().sum(), embedded)
    return max(totals)


def activations(model, length, **options):
    return memory.activations(model, Component(model, {}, None), "fp32", length, "cpu", **options)


def built(architecture, lora=False, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny.config(architecture, **settings)).train()
    if lora:
        get_peft_model(model, LoraConfig(target_modules="all-linear"))
    return model


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    "architecture", ["llama", "gemma2", "gemma3_text", "gpt2", "mixtral", "gpt_oss", "qwen3_5_text"]
)
def test_a_trace_finds_the_peak_of_both_passes_and_changes_nothing(architecture, lora):
    model, tokens = built(architecture, lora), torch.randint(tiny.VOCABULARY, (1, LENGTH))

    def work():
        return model.base_model(tokens, use_cache=False).last_hidden_state

    before = work()
    trace = trace_memory(work, [Component(model, {}, None)], torch.float32)

    assert 0.98 < (trace.peak + trace.of_weights) / real_peak(model, work) < 1.15
    assert torch.equal(work(), before)


def test_with_checkpointing_it_counts_the_inputs_and_one_block():
    model, tokens = built("llama", num_hidden_layers=9), torch.randint(tiny.VOCABULARY, (1, LENGTH))

    def work():
        return model.base_model(tokens, use_cache=False).last_hidden_state

    trace = trace_memory(work, [Component(model, {}, None)], torch.float32)
    model.activation_checkpointing_enable()

    assert 0.98 < trace.checkpointed / real_peak(model, work) < 1.25


@torch.no_grad()
def test_what_a_block_returned_counts_only_while_it_lives():
    """No two of these blocks are alike, as in a UNet or a VAE."""
    model = torch.nn.Module()
    model.blocks = torch.nn.ModuleList(torch.nn.Linear(width, width + 1, bias=False) for width in range(10, 20))

    def work():
        hidden = torch.ones(LENGTH, 10)
        for block in model.blocks:
            hidden = block(hidden)

    assert trace_memory(work, [Component(model, {}, None)], torch.float32).peak == LENGTH * (19 + 20) * 4


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_padded_attention_beyond_the_traced_length_is_extrapolated(monkeypatch, implementation):
    monkeypatch.setattr(padded_rows, "CHUNKABLE", frozenset())
    model = built("mistral", sliding_window=9, hidden_size=20, intermediate_size=37, head_dim=10)
    model.config._attn_implementation = implementation
    whole, short = (activations(model, length, packs=False) for length in (1024, 256))
    monkeypatch.setattr(memory, "LONGEST_TRACED", 256)

    assert not whole.guessed and whole.kept > 1.3 * short.kept
    assert activations(model, 1024, packs=False).kept == pytest.approx(whole.kept, rel=0.05)


@pytest.mark.parametrize("architecture", ["gemma3_text", "gpt_oss"])
def test_a_packed_token_costs_no_more_beyond_the_traced_length(monkeypatch, architecture):
    model = built(architecture, sliding_window=64, num_hidden_layers=2)
    monkeypatch.setattr(memory, "LONGEST_TRACED", 3072)
    short, long = activations(model, 1024), activations(model, 3072)

    assert not long.guessed
    assert long.kept < 1.02 * short.kept and long.checkpointed < 1.02 * short.checkpointed


def test_a_model_that_cannot_be_traced_gets_a_cautious_guess():
    model, tokens = built("llama"), torch.ones(1, LENGTH, dtype=torch.long)
    real = really_kept(model, lambda: model.base_model(tokens, use_cache=False)) / LENGTH
    model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    guess = activations(model, LENGTH)

    assert guess.guessed == "ZeroDivisionError"
    assert real < guess.kept < 3 * real


@pytest.mark.parametrize("family", pipelines.LORA_CASES)
def test_every_family_is_traced(tmp_path, pipeline_of, images, family):
    spec = pipelines.write_spec(tmp_path, pipeline_of(family), images, lora={}, eval={"prompts": ["a fox"]})
    each = Planner(spec).forecast().task.activations

    assert not each.guessed
    assert each.kept > each.checkpointed > 0
    assert each.sampling > 0 < min(each.encoding.values())


@pytest.mark.sweep
@pytest.mark.parametrize("family", pipelines.EVERY)
def test_every_family_is_traced_with_its_text_encoders_loaded(tmp_path, pipeline_of, images, family):
    spec = pipelines.write_spec(tmp_path, pipeline_of(family), images, data_keys={"cache": False})

    assert not Planner(spec).forecast().task.activations.guessed


@pytest.mark.parametrize("family", ["sd", "flux"])
def test_a_pipeline_that_cannot_be_traced_gets_a_cautious_guess(tmp_path, pipeline_of, images, monkeypatch, family):
    spec = pipelines.write_spec(tmp_path, pipeline_of(family), images, lora={})
    real = Planner(spec).forecast().task.activations
    monkeypatch.setattr(PipelineModels, "loss", lambda *_: 1 / 0)
    guess = Planner(spec).forecast().task.activations

    assert guess.guessed == "ZeroDivisionError"
    assert real.kept < guess.kept
    assert real.checkpointed < guess.checkpointed
