"""The search for the heaviest micro-batch, against dealing every step."""

import itertools

import numpy as np
import pytest

from zlaunch.data import batches
from zlaunch.data.batches import Examples, HeaviestSearch

RANKS, BATCH_SIZE = 3, 11


def examples_of(count, shapes=False):
    generator = np.random.RandomState(0)
    sizes = np.minimum(generator.lognormal(4, 0.8, count).astype(int) + 2, 2000)
    buckets = generator.randint(3, size=count)
    return Examples(None, 900 + buckets, sizes, buckets) if shapes else Examples(None, sizes, sizes)


def schedule(examples, steps):
    return itertools.islice(enumerate(examples.steps(BATCH_SIZE, 0, True), 1), steps)


def heaviest_of_each_rank(examples, steps, most_rows, most_tokens):
    loads = [0] * RANKS
    for _, rows in schedule(examples, steps):
        for rank, hand in enumerate(examples.micro_batches(rows, RANKS, most_rows, most_tokens)):
            for sizes in (examples.sizes[batch.rows] for batch in hand):
                loads[rank] = max(loads[rank], sizes.sum() if most_tokens else len(sizes) * sizes.max())
    return loads


@pytest.mark.parametrize(
    ("shapes", "most_rows", "most_tokens"),
    [(False, 11, 10**6), (False, 11, 200), (False, 1, None), (False, 3, None), (True, 4, None)],
)
def test_each_rank_gets_the_heaviest_that_the_run_will_deal_it(shapes, most_rows, most_tokens):
    """The run ends within an epoch, so the longest rows may never train."""
    examples = examples_of(1000, shapes)
    found = HeaviestSearch(examples, RANKS, most_rows, most_tokens).heaviest(schedule(examples, 40))

    assert [max(heaviest).load for heaviest in found] == heaviest_of_each_rank(examples, 40, most_rows, most_tokens)
    assert len({len(heaviest) for heaviest in found}) == 1
    steps = dict(schedule(examples, 40))
    for rank, heaviest in enumerate(found):
        for _, step, rows in heaviest:
            assert rows in [
                batch.rows for batch in examples.micro_batches(steps[step], RANKS, most_rows, most_tokens)[rank]
            ]


@pytest.mark.parametrize(("most_rows", "most_tokens"), [(11, 10**6), (11, 200), (3, None)])
def test_a_long_run_is_searched_by_its_fullest_steps(monkeypatch, most_rows, most_tokens):
    monkeypatch.setattr(batches, "MOST_ROWS_SEARCHED", 300)
    monkeypatch.setattr(batches, "ROWS_AT_ONCE", 1000)
    examples = examples_of(5000)
    expected = max(heaviest_of_each_rank(examples, 700, most_rows, most_tokens))
    dealt, micro_batches = [], Examples.micro_batches
    monkeypatch.setattr(Examples, "micro_batches", lambda *arguments: dealt.append(1) or micro_batches(*arguments))
    found = HeaviestSearch(examples, RANKS, most_rows, most_tokens).heaviest(schedule(examples, 700))

    assert max(max(heaviest).load for heaviest in found) == expected
    assert len(dealt) <= 300 // BATCH_SIZE


def test_the_search_of_an_endless_run_ends():
    examples = examples_of(7)

    assert (
        max(HeaviestSearch(examples, RANKS, 1, None).heaviest(schedule(examples, None))[0]).load == examples.sizes.max()
    )
