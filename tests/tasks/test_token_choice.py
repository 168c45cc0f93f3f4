"""The draws' distribution, against transformers' filters, and how little rounding changes them."""

import math

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.sampling import CPU
from zlaunch.tasks.language.sampling.sampler import Sampling
from zlaunch.tasks.language.sampling.token_choice import NOT_A_NUMBER, TokenChoice, random_stream

SIZE = 150  # three blocks, of which the last is not full
LOGITS = torch.randn(SIZE, generator=torch.Generator().manual_seed(0)) * 1.5
SETTINGS = [
    {},
    {"temperature": 0.6},
    {"top_p": 0.7, "temperature": 1.5},
    {"top_k": 9},
    {"min_p": 0.1},
    {"top_k": 30, "top_p": 0.8, "min_p": 0.15, "temperature": 0.8},
    {"top_k": 1000, "top_p": 1e-9},
]


def probabilities(logits, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0):
    filters = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or SIZE), TopPLogitsWarper(top_p)]
    for one in (*filters, MinPLogitsWarper(min_p)):
        logits = one(None, logits)
    return logits.softmax(1)


def drawn(logits, streams, known=range(SIZE), **settings):
    return TokenChoice(Sampling(1, [], **settings), known, logits.device)(logits, streams)


def assert_follows(tokens, expected):
    """Pearson's test, at five standard deviations. The rare tokens count as one."""
    counts, expected = tokens.bincount(minlength=len(expected)).double(), expected * len(tokens)
    assert not counts[expected == 0].any()
    is_rare = expected < 10
    counts, expected = (torch.cat([one[~is_rare], one[is_rare].sum()[None]]) for one in (counts, expected))
    cells = int((expected > 0).sum())
    assert ((counts - expected) ** 2 / expected)[expected > 0].sum() < cells + 5 * math.sqrt(2 * cells)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_follow_the_distribution_of_transformers_filters(settings):
    expected = probabilities(LOGITS[None], **settings)[0]
    odds = TokenChoice(Sampling(1, [], **settings), range(SIZE), CPU).odds(LOGITS[None])[0]
    torch.testing.assert_close((odds / odds.sum())[:SIZE], expected)
    assert_follows(drawn(LOGITS.expand(20000, -1), [random_stream((0, 1, 2), 0)] * 20000, **settings), expected)


@pytest.mark.parametrize("place", range(4), ids=["seed", "step", "row", "generation"])
def test_each_part_of_the_key_gives_other_draws(place):
    keys = [[number if at == place else 1 for at in range(4)] for number in range(2000)]
    tokens = drawn(LOGITS.expand(2000, -1), [random_stream(key[:3], key[3]) for key in keys])
    assert_follows(tokens, LOGITS.softmax(0))


def test_ids_that_the_tokenizer_lacks_are_never_drawn():
    known = set(range(140)) - {3, 77}
    logits = LOGITS.clone()
    logits[[3, 77, 140, 149]] = 50
    expected = LOGITS.masked_fill(logits == 50, -math.inf).masked_fill(torch.arange(SIZE) >= 140, -math.inf).softmax(0)
    assert_follows(drawn(logits.expand(5000, -1), [random_stream((0, 0, 0), 0)] * 5000, known), expected)


def test_nor_are_those_that_the_model_lacks():
    tokens = drawn(LOGITS.expand(5000, -1), [random_stream((0, 0, 0), 0)] * 5000, range(SIZE + 500))
    assert_follows(tokens, torch.cat([LOGITS.softmax(0), torch.zeros(500)]))


def test_rounding_seldom_changes_a_draw():
    """With a cumulative sum, it would change most of these."""
    logits = torch.randn(300, 20000, generator=torch.Generator().manual_seed(0))
    rough = logits + 0.01 * torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    exact, rounded = (drawn(one, [random_stream((0, 0, 0), 0)] * 300, range(20000)) for one in (logits, rough))
    assert (exact != rounded).float().mean() < 0.03


@pytest.mark.parametrize("settings", [{}, SETTINGS[2], SETTINGS[5]], ids=str)
def test_logits_that_are_not_finite_give_no_token(settings):
    logits = LOGITS.repeat(4, 1)
    logits[0, 70], logits[1, 149], logits[2, 5] = math.nan, math.inf, -math.inf
    tokens = drawn(logits, [random_stream((0, 0, 0), 0)] * 4, **settings)
    assert (tokens == NOT_A_NUMBER).tolist() == [True, True, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_gpu_draws_the_same_tokens(settings):
    logits = LOGITS.expand(300, -1)
    here, there = (drawn(one, [random_stream((0, 0, 0), 0)] * 300, **settings) for one in (logits, logits.cuda()))
    assert here.tolist() == there.tolist()
