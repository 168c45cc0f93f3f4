import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from zlaunch.data.batches import balance_by_tokens, global_batches, split_over_ranks


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 2**32 - 1), st.booleans())
def test_each_epoch_has_every_row_once(count, batch_size, seed, shuffle):
    stream = global_batches(count, batch_size, seed, shuffle)
    for _ in range(2):
        epoch = [batch.tolist() for batch in itertools.islice(stream, -(-count // batch_size))]
        rows = [row for batch in epoch for row in batch]
        assert (sorted(rows) if shuffle else rows) == list(range(count))
        assert all(len(batch) == batch_size for batch in epoch[:-1])


def test_the_order_of_a_seed_never_changes():
    """A run that is resumed by a later release must meet the same rows."""
    assert [batch.tolist() for batch in itertools.islice(global_batches(5, 5, 0, True), 2)] == [
        [2, 0, 3, 4, 1],
        [0, 1, 3, 2, 4],
    ]


@given(st.lists(st.integers(1, 99), min_size=1, max_size=30), st.integers(1, 5), st.integers(1, 6))
def test_splitting_over_ranks_counts_each_row_once_in_equally_many_micro_batches(sizes, ranks, most_rows):
    """Otherwise an uneven last batch would hang."""
    by_rank = split_over_ranks(np.arange(len(sizes)), np.array(sizes), ranks, most_rows)

    parts = [part for share in by_rank for part in share]
    assert sorted(row for part in parts if part.counts for row in part.rows) == list(range(len(sizes)))
    assert [len(share) for share in by_rank] == [-(-len(sizes) // (ranks * most_rows))] * ranks
    assert all(1 <= len(part.rows) <= most_rows for part in parts)
    loads = [sum(sizes[row] for part in share if part.counts for row in part.rows) for share in by_rank]
    assert max(loads) - min(loads) <= max(sizes)


@given(
    st.lists(st.integers(1, 99), min_size=1, max_size=30), st.integers(1, 5), st.integers(1, 30), st.integers(1, 900)
)
def test_balancing_by_tokens_keeps_both_limits(sizes, ranks, most_rows, most_tokens):
    by_rank = balance_by_tokens(np.arange(len(sizes)), np.array(sizes), ranks, most_rows, most_tokens)

    parts = [part for share in by_rank for part in share]
    assert sorted(row for part in parts if part.counts for row in part.rows) == list(range(len(sizes)))
    assert len({len(share) for share in by_rank}) == 1
    assert all(1 <= len(part.rows) <= most_rows for part in parts)
    assert all(sum(sizes[row] for row in part.rows) <= max(most_tokens, *sizes) for part in parts)
    if len(sizes) <= most_rows * ranks and sum(sizes) <= most_tokens:
        assert len(by_rank[0]) == 1


@pytest.mark.parametrize(
    ("sizes", "most_tokens", "loads"),
    [
        ([70, *[10] * 7], 999, [[70], [70]]),  # by tokens, not by rows
        ([30, 30, 20, 20, 20], 999, [[60], [60]]),  # only a trade evens these
        ([50, 50, 50, 20, 20], 70, [[50, 50], [50, 40]]),
    ],
)
def test_ranks_get_equal_tokens_in_the_fewest_micro_batches(sizes, most_tokens, loads):
    by_rank = balance_by_tokens(np.arange(len(sizes)), np.array(sizes), 2, len(sizes), most_tokens)
    assert [[sum(sizes[row] for row in part.rows) for part in share] for share in by_rank] == loads
