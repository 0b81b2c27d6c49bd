import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from coverfit.promise.order import Population, Values, quantile

values = st.one_of(st.floats(allow_nan=False), st.integers(-2, 2).map(float))
rows = st.lists(st.tuples(values, st.integers(0, 4), st.integers(1, 3)), min_size=1, max_size=25)


@given(rows, st.lists(st.integers(1, 12), min_size=5, max_size=5), st.integers(1, 4), st.booleans())
def test_selection_equals_sorting_repeated_rows_however_they_are_split(rows, targets, pieces, weighted):
    numbers, groups, weights = (np.array(column) for column in zip(*rows, strict=True))
    weights = weights if weighted else np.ones_like(weights)
    parts = [
        Values(numbers[piece], groups[piece], weights[piece].astype(float) if weighted else None)
        for piece in np.array_split(np.arange(len(rows)), pieces)
    ]
    found = Population(parts, 5).select(np.array(targets, float))
    for group, target in enumerate(targets):
        repeated = sorted(np.repeat(numbers, weights * (groups == group)))
        assert found[group] == (repeated[min(target, len(repeated)) - 1] if repeated else -np.inf)


def test_quantile_is_the_inverted_distribution_function():
    numbers = np.random.default_rng(0).normal(size=75)
    assert quantile(numbers, 0.68) == np.sort(numbers)[50]
