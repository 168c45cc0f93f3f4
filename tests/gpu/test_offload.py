"""Offloaded activations on one GPU, against plain gradient checkpointing. The simulated one also looks for races."""

import copy
import gc
from functools import partial

import pytest
import torch
from diffusers import WanTransformer3DModel
from transformers import AutoModelForCausalLM

from tests.support import tiny
from zlaunch.models import offload
from zlaunch.models.component import Component
from zlaunch.models.offload import offload_activations
from zlaunch.models.tiling import tile, tiled_layers
from zlaunch.tasks.compilation import compile_blocks

pytestmark = pytest.mark.gpu

TOKENS = 301
INPUT_BYTES = TOKENS * 20 * 4


@pytest.fixture(autouse=True)
def copies(monkeypatch):
    """The bytes of each copy to or from the host. A tensor takes several pages, and does not fill the last."""
    stock, sizes = offload._Link.copy, []

    def counted(link, pairs):
        pairs = list(pairs)
        sizes.append(sum(len(source) for _, source in pairs))
        return stock(link, pairs)

    monkeypatch.setattr(offload, "PAGE", 4096)
    monkeypatch.setattr(offload._Link, "copy", counted)
    return sizes


def llama(layers, offloads):
    torch.manual_seed(0)
    model = (
        AutoModelForCausalLM.from_config(tiny.config(num_hidden_layers=layers, num_key_value_heads=2)).cuda().train()
    )
    model.activation_checkpointing_enable()
    if offloads:
        offload_activations([model])
    return model


def loss_of(model, seed=0):
    tokens = torch.randint(5, 99, (1, TOKENS), generator=torch.Generator().manual_seed(seed)).cuda()
    return model.model(input_ids=tokens, use_cache=False).last_hidden_state[..., 0].sum()


def gradients(model):
    return {name: parameter.grad.cpu() for name, parameter in model.named_parameters() if parameter.grad is not None}


def test_gradients_are_the_same_also_where_passes_overlap_or_are_given_up():
    def run(model):
        loss_of(model, 3)
        (loss_of(model, 0) + 2 * loss_of(model, 1)).backward()
        loss_of(model, 2).backward()
        return gradients(model)

    torch.testing.assert_close(run(llama(4, offloads=True)), run(llama(4, offloads=False)))


@pytest.mark.parametrize("offloads", [False, True])
def test_an_input_that_is_changed_in_place_is_an_error(offloads):
    model, inputs = llama(3, offloads), []
    model.model.layers[1].register_forward_pre_hook(lambda _block, given: inputs.extend(given))
    loss = loss_of(model)
    inputs[0].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.sweep
@pytest.mark.parametrize("tiles", [False, True])
def test_compiled_blocks_are_offloaded_too(copies, monkeypatch, tiles):
    plain, model = llama(4, offloads=False), llama(4, offloads=True)
    components = [Component(model, {}, None)]
    if tiles:
        tile(tiled_layers(components))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # Inductor would need Triton.
    for name in ("_exchange_device", "_maybe_exchange_device"):  # Dynamo can't hash the simulated ones.
        monkeypatch.setattr(torch.cuda, name, partial(getattr(torch.cuda, name)))
    compile_blocks(components)
    for each in (plain, model):
        loss_of(each).backward()

    torch.testing.assert_close(gradients(model), gradients(plain), atol=1e-3, rtol=1e-3)
    assert copies.count(INPUT_BYTES) == 4 + 3


def test_the_peak_does_not_grow_with_the_depth_and_pinned_pages_are_used_again(copies, monkeypatch):
    def peak(model):
        loss_of(model).backward()  # The weights' gradients stay.
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss_of(model).backward()
        assert torch.cuda.memory_allocated() == before
        return torch.cuda.max_memory_allocated() - before

    assert peak(llama(7, offloads=False)) - peak(llama(3, offloads=False)) >= 4 * INPUT_BYTES
    model = llama(7, offloads=True)
    assert peak(llama(3, offloads=True)) == peak(model)

    copies.clear()
    stock = offload._Link.page
    monkeypatch.setattr(offload._Link, "page", lambda link: stock(link) if link.pages else pytest.fail("a new page"))
    loss_of(model).backward()
    assert copies.count(INPUT_BYTES) == 7 + 6  # The last block's input stays.


def test_what_all_blocks_take_is_copied_once_and_stays(copies):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "ffn_dim": 19}
    plain = WanTransformer3DModel(**sizes, text_dim=8, freq_dim=8, num_layers=5, rope_max_seq_len=32).cuda()
    inputs = torch.randn(2, 4, 3, 6, 10).cuda(), torch.tensor([5, 700]).cuda(), torch.randn(2, 7, 8).cuda()
    model = copy.deepcopy(plain)
    for each in (plain, model):
        each.enable_gradient_checkpointing()
    offload_activations([model])
    for each in (plain, model):
        each(*inputs).sample.square().sum().backward()

    torch.testing.assert_close(gradients(model), gradients(plain))
    hidden, text, timestep = (2 * rows * 24 * 4 for rows in (45, 7, 6))
    assert sorted(copies) == [timestep, text, *[hidden] * (5 + 4)]
