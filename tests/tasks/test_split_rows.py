"""Packed rows that three ranks split, against each row alone through the stock model. There is no engine here."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AutoModelForCausalLM

from tests.support import jobs, sweeps, tiny
from zlaunch.data.batches import batches
from zlaunch.tasks.language import packing
from zlaunch.tasks.language.loss import TokenLosses
from zlaunch.tasks.language.packing import PACKABLE
from zlaunch.tasks.language.shape import Shape
from zlaunch.tasks.sequence_parallel import SequenceGroup
from zlaunch.zero.mesh import join_mesh

CPU = torch.device("cpu")
RANKS = 3
LATENT_ATTENTION = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3")  # these need all their heads
# Neither the heads nor the tokens divide by the ranks, and a window reaches over a rank's edge.
TELLING = {
    "initializer_range": 0.2, "sliding_window": 7, "num_attention_heads": 4, "n_head": 4, "num_key_value_heads": 2,
    "attn_logit_softcapping": 1.5,
}  # fmt: skip
LONGROPE = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 16}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}


def model_of(architecture, attention=None, rope=None, **settings):
    config = tiny.config(architecture)
    text = config.get_text_config()
    for key, value in (TELLING | settings).items():
        if vars(text).get(key):
            setattr(text, key, 4 if key == "num_key_value_heads" and architecture in LATENT_ATTENTION else value)
    if architecture == "helium":  # Its heads must add up to its width.
        text.head_dim = 8
    if rope:
        text.max_position_embeddings = 16 if rope is DYNAMIC else 64
        pairs = (getattr(text, "head_dim", None) or 8) // 2
        factors = {"short_factor": [1.0] * pairs, "long_factor": [3.0] * pairs} if rope is LONGROPE else {}
        scales = {"short_mscale": 1.1, "long_mscale": 1.4} if architecture == "phimoe" else {}
        text.rope_parameters = text.rope_parameters | rope | factors | scales
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


def assert_equals_row_by_row(group, model, lengths=(23, 2, 12), checkpointing=False):
    """The first rank holds no trained token of the default rows."""
    draws = torch.Generator().manual_seed(0)
    rows = [torch.randint(5, tiny.VOCABULARY, (length,), generator=draws) for length in lengths]
    trained = [[at >= max(1, len(row) * 3 // 5) for at in range(len(row))] for row in rows]
    stock = copy.deepcopy(model)
    if checkpointing:
        model.activation_checkpointing_enable()
    token_losses = TokenLosses(model, tiny.EOS, packs=True, group=group)
    with torch.no_grad():
        token_losses.observe_head(CPU)

    actual = token_losses([row.tolist() for row in rows], trained, CPU)
    expected = torch.cat([
        cross_entropy(stock(input_ids=row[None], use_cache=False).logits[0, :-1], row[1:], reduction="none")[marks[1:]]
        for row, marks in zip(rows, trained, strict=True)
    ])  # fmt: skip
    weights = torch.linspace(-1, 2, len(actual)) / len(actual)  # DPO weighs tokens unequally
    (actual @ weights / group.size).backward()
    (expected @ weights).backward()
    ours, theirs = (
        torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in each.parameters()])
        for each in (model, stock)
    )
    dist.all_reduce(ours)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def on_a_rank(check, cases, _run):
    dist.init_process_group("gloo")
    packing.QUERIES_AT_ONCE = 11
    group = join_mesh(RANKS, CPU, jobs.TIMEOUT).sequence_group
    for case in cases:
        try:
            check(group, case)
        except Exception as error:
            raise AssertionError(f"{case}: {error}") from error


@pytest.fixture
def on_ranks(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, RANKS)
    return lambda check, cases: jobs.on_ranks(spec, work=partial(on_a_rank, check, cases))


def check_architecture(group, architecture):
    model = model_of(architecture)
    assert Shape.of(model.config).heads == 4
    ropes = [module for module in model.modules() if "rope_type" in vars(module)]
    assert ropes in ([], [getattr(model.get_decoder(), "rotary_emb", None)]), "no other is told of the longest row"
    assert_equals_row_by_row(group, model)
    assert_equals_row_by_row(group, model_of(architecture, "eager"), checkpointing=True)


@pytest.mark.parametrize(
    "architectures",
    [["mistral", "gpt_oss", "minicpm3"], *map(sweeps.sweep, batches(sorted(PACKABLE), 16))],
    ids=lambda names: f"{names[0]} to {names[-1]}",
)
def test_every_packable_architecture_can_be_split(on_ranks, architectures):
    on_ranks(check_architecture, architectures)


def check_edges(group, case):
    settings, lengths = case
    rope = {"longrope": LONGROPE, "dynamic": DYNAMIC}.get(settings.pop("rope", None))
    assert_equals_row_by_row(group, model_of(settings.pop("architecture", "llama"), rope=rope, **settings), lengths)


def test_odd_heads_short_rows_and_rope_that_goes_by_the_length(on_ranks):
    on_ranks(
        check_edges,
        [
            ({"num_attention_heads": 10, "num_key_value_heads": 2}, [23, 2, 12]),  # A rank has parts of two key heads.
            ({"num_attention_heads": 2, "num_key_value_heads": 1}, [23, 2, 12]),  # A rank has no head.
            ({}, [2]),  # A rank has no token.
            ({"rope": "longrope"}, [23]),  # Only the last rank has a position past the original length.
            ({"rope": "longrope"}, [5, 23, 16, 2]),
            ({"rope": "longrope", "architecture": "phimoe"}, [23]),
            ({"rope": "dynamic"}, [23, 5, 19]),
        ],
    )


def check_exchange(group, heads):
    torch.manual_seed(0)
    sizes = [5, 0, 2]
    whole = [torch.randn(2, 7, count, width, requires_grad=True) for count, width in zip(heads, (4, 4, 3), strict=True)]

    def attend(*states):
        return scaled_dot_product_attention(*(each.transpose(1, 2) for each in states), enable_gqa=True).transpose(1, 2)

    parts = [states.split(sizes, dim=1)[group.rank] for states in whole]
    actual = group.gather(group.to_tokens(attend(*group.to_heads(*parts, sizes)), heads[0], sizes), 1, sizes)
    expected = attend(*whole)
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(expected)
    gradients = torch.autograd.grad(actual, whole, weights / group.size)
    for gradient in gradients:
        dist.all_reduce(gradient)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, whole, weights))


def test_the_exchange_takes_batches_and_parts_of_any_size(on_ranks):
    on_ranks(check_exchange, [(1, 1, 1), (5, 5, 5), (14, 2, 2), (6, 3, 3)])


@pytest.mark.parametrize(
    ("heads", "key_heads", "ranks", "expected"), [(32, 8, 4, (8, 2)), (32, 2, 8, (4, 1)), (28, 4, 8, (4, 1))]
)
def test_a_rank_holds_only_the_key_heads_that_it_uses(heads, key_heads, ranks, expected):
    query, key = torch.zeros(1, 3, heads, 2), torch.zeros(1, 3, key_heads, 2)
    last = SequenceGroup(ranks - 1, ranks, lambda _values, _sent, received: torch.zeros(sum(received)))
    query, key, _ = last.to_heads(query, key, key, [3] * ranks)

    assert (query.shape[2], key.shape[2]) == expected
    assert key.untyped_storage().nbytes() == 3 * ranks * (expected[0] + 2 * expected[1]) * 2 * 4
