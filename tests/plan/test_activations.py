"""The traced activations, against what autograd keeps in a real pass with real weights."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support import pipelines, tiny
from zlaunch.commands.plan_job import Planner
from zlaunch.tasks import lm_memory
from zlaunch.tasks.diffusion.parts import Parts
from zlaunch.tasks.trace import traced
from zlaunch.weights.component import Component

LENGTH = 101


def really_kept(model, work):
    weights, kept = {parameter.untyped_storage() for parameter in model.parameters()}, set()

    def keep(tensor):
        kept.add(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        work()
    return sum(storage.nbytes() for storage in kept - weights)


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
def test_a_trace_counts_what_autograd_keeps_and_changes_nothing(architecture, lora):
    model, tokens = built(architecture, lora), torch.randint(tiny.VOCABULARY, (1, LENGTH))

    def work():
        return model.base_model(tokens, use_cache=False).last_hidden_state

    before = work()
    trace = traced(work, [Component(model, {}, None)], torch.float32)

    assert trace.kept + trace.of_weights == pytest.approx(really_kept(model, work), rel=0.05)
    assert torch.equal(work(), before)


def test_with_checkpointing_it_counts_the_inputs_and_one_block():
    model, tokens = built("llama", num_hidden_layers=9), torch.randint(tiny.VOCABULARY, (1, LENGTH))

    def work(model=model):
        return model.base_model(tokens, use_cache=False)

    trace = traced(work, [Component(model, {}, None)], torch.float32)
    shallower = built("llama", num_hidden_layers=8)
    block = really_kept(model, work) - really_kept(shallower, lambda: work(shallower))
    model.activation_checkpointing_enable()

    assert trace.checkpointed == pytest.approx(really_kept(model, work) + block, rel=0.1)


def test_eager_attention_beyond_the_traced_length_is_extrapolated(monkeypatch):
    model = built("gemma2")
    model.config._attn_implementation = "eager"
    whole = lm_memory.activations(model, "fp32", 512, "cpu", has_images=False)
    monkeypatch.setattr(lm_memory, "LONGEST_TRACED", 128)

    assert not whole.guessed
    assert lm_memory.activations(model, "fp32", 512, "cpu", has_images=False).kept == pytest.approx(
        whole.kept, rel=0.05
    )


def test_a_model_that_cannot_be_traced_gets_a_cautious_guess():
    model, tokens = built("llama"), torch.ones(1, LENGTH, dtype=torch.long)
    real = really_kept(model, lambda: model.base_model(tokens, use_cache=False)) / LENGTH
    model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    guess = lm_memory.activations(model, "fp32", LENGTH, "cpu", has_images=False)

    assert guess.guessed == "ZeroDivisionError"
    assert real < guess.kept < 3 * real


@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_every_family_is_traced(tmp_path, pipeline_of, pictures, family):
    spec = pipelines.write_spec(tmp_path, pipeline_of(family), pictures, lora={}, eval={"prompts": ["a fox"]})
    each = Planner(spec).forecast().task.activations

    assert not each.guessed
    assert each.kept > each.checkpointed > 0
    assert each.warm_up >= each.sampling > 0


@pytest.mark.parametrize("family", ["sd", "flux"])
def test_a_pipeline_that_cannot_be_traced_gets_a_cautious_guess(tmp_path, pipeline_of, pictures, monkeypatch, family):
    spec = pipelines.write_spec(tmp_path, pipeline_of(family), pictures, lora={})
    real = Planner(spec).forecast().task.activations
    monkeypatch.setattr(Parts, "loss", lambda *_: 1 / 0)
    guess = Planner(spec).forecast().task.activations

    assert guess.guessed == "ZeroDivisionError"
    assert real.kept / 2 < guess.kept
