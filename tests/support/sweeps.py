"""Cases that only `make test-all` runs. Leave in `make test` at least one case with each value."""

import itertools

import pytest


def sweep(*values, id=None):
    """One case of a `parametrize` list."""
    return pytest.param(*values, id=id, marks=pytest.mark.sweep)


def each(values, always):
    """One case for each value. Only those in `always` run in `make test`, so other tests must cover the rest."""
    assert set(always) <= set(values)
    return [value if value in always else sweep(value) for value in values]


def crossed(*axes, always):
    """Every combination of the axes' values. Those in `always` run in `make test` too."""
    cases = list(itertools.product(*axes))
    assert all(case in cases for case in always), "a case is not on the axes"
    for place, axis in enumerate(axes):
        assert all(value in [case[place] for case in always] for value in axis), "`make test` would miss a value"
    return [case if case in always else sweep(*case) for case in cases]
