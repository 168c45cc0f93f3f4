import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from zlaunch.data.batches import deal, global_batches


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 2**32 - 1), st.booleans())
def test_each_epoch_has_every_row_once(count, batch_size, seed, shuffle):
    stream = global_batches(count, batch_size, seed, shuffle)
    for _ in range(2):
        epoch = [batch.tolist() for batch in itertools.islice(stream, -(-count // batch_size))]
        rows = [row for batch in epoch for row in batch]
        assert (sorted(rows) if shuffle else rows) == list(range(count))
        assert all(len(batch) == batch_size for batch in epoch[:-1])


def test_the_order_of_a_seed_never_changes():
    """A run that is continued by a later release must meet the same rows."""
    assert [batch.tolist() for batch in itertools.islice(global_batches(5, 5, 0, True), 2)] == [
        [2, 0, 3, 4, 1],
        [0, 1, 3, 2, 4],
    ]


@given(st.lists(st.integers(1, 99), min_size=1, max_size=30), st.integers(1, 5), st.integers(1, 6))
def test_dealing_counts_each_row_once_in_equally_many_micro_batches(sizes, ranks, most_rows):
    """Failure kind 29."""
    hands = deal(np.arange(len(sizes)), np.array(sizes), ranks, most_rows)

    parts = [part for hand in hands for part in hand]
    assert sorted(row for part in parts if part.counts for row in part.rows) == list(range(len(sizes)))
    assert [len(hand) for hand in hands] == [-(-len(sizes) // (ranks * most_rows))] * ranks
    assert all(1 <= len(part.rows) <= most_rows for part in parts)
    loads = [sum(sizes[row] for part in hand if part.counts for row in part.rows) for hand in hands]
    assert max(loads) - min(loads) <= max(sizes)
