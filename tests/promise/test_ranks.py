import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coverfit.errors import CoverfitError
from coverfit.promise.grid import Grid
from coverfit.promise.promise import Promise
from coverfit.promise.ranks import rows_needed, rows_to_cover


def test_a_share_is_read_as_the_decimal_that_was_typed():
    assert rows_to_cover(74, 0.68) == 51
    assert rows_to_cover(75, 0.68, "training") == 51
    assert rows_to_cover(9, Promise.of(np.float32(0.9)).shares[0]) == 9


@given(st.integers(0, 60), st.integers(1, 99), st.sampled_from([0.05, 0.2, 0.001]))
def test_confident_rank_matches_the_binomial_sum(rows, percent, risk):
    share = Fraction(percent, 100)
    terms = [math.comb(rows, i) * share**i * (1 - share) ** (rows - i) for i in range(rows + 1)]
    expected = next(k for k in range(1, rows + 2) if sum(terms[k:]) <= Fraction(str(risk)))
    assert rows_to_cover(rows, percent / 100, "new", risk) == expected


@pytest.mark.parametrize(
    ("share", "risk", "rows"),
    # 29, 59 and 299 are Wilks's sample sizes for one-sided tolerance limits.
    [(0.9, None, 9), (0.99, None, 99), (0.05, None, 1), (0.9, 0.05, 29), (0.95, 0.05, 59), (0.99, 0.05, 299)],
)
def test_rows_needed(share, risk, rows):
    assert rows_needed(Promise.of(share), risk) == rows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cover": 90}, r"between 0 and 1.*write 0\.9"),
        ({"cover": 1.0}, "between 0 and 1"),
        ({"cover": float("nan")}, "between 0 and 1"),
        ({"cover": [0.5, 0.5]}, "twice"),
        ({"cover": []}, "1 to 99"),
        ({"count": 3}, "holds_on='training'"),
        ({"count": 2.5, "holds_on": "training"}, "whole number"),
        ({"count": 3, "cover": 0.5, "holds_on": "training"}, "one of them"),
        ({"count": 3, "by": ("g",), "holds_on": "training"}, "by group"),
        ({"confidence": 0.9, "holds_on": "training"}, "no meaning"),
        ({"confidence": 95}, r"write 0\.95"),
        ({"side": "top"}, "'upper', 'lower', 'both'"),
        ({"round_to": 0}, "positive"),
        ({"limits": (3, 1)}, "low below high"),
        ({"limits": 0}, "low below high"),
        ({"limits": (1, 4), "round_to": 5}, "No multiple"),
    ],
)
def test_meaningless_promises_are_refused(arguments, message):
    with pytest.raises(CoverfitError, match=message):
        Grid.of(arguments.pop("round_to", None), arguments.pop("limits", None))
        Promise.of(**arguments)


def test_limits_snap_inward_to_the_grid():
    assert Grid.of(0.1, (0.25, 0.7)).limits == (0.3, 0.7)
