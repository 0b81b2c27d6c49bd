import json
from dataclasses import replace

import numpy as np
import pytest

from coverfit.evaluation.measuring import Breakdown, measure
from coverfit.frames.series import as_column
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.tables.groups import Groups

LABELS = np.array([1.0, 5, 10, 12, 14, 30])


def measured(promise, bounds, labels, weights=None, groups=None, losses=None, times=None, cuts=(), **known):
    codes = None
    if groups:
        ((column, (codes, names)),) = groups.items()
        codes, groups = codes[:, None], Groups((column,), (tuple(names),))
    rows = Rows(bounds, labels, codes, weights)
    return replace(measure(promise, promise.shares, rows, losses, Breakdown(groups, times, cuts)), **known)


def evaluated(bounds, promise=None, labels=LABELS, **known):
    promise = promise or Promise.of(0.9)
    bounds = np.tile(np.reshape(bounds, promise.shape).astype(float), (len(labels), 1, 1))
    return measured(promise, bounds, labels, **known, loss_name="squared")


def test_an_upper_bound_by_hand():
    found = evaluated(10, losses=(LABELS[:, None] - 10) ** 2)
    assert (found.rows, found.covered, found.coverage) == (6, 3, 0.5)  # the tie is covered
    assert found.loss == pytest.approx((81 + 25 + 0 + 4 + 16 + 400) / 6)
    misses = found.misses
    assert (misses.above, misses.below, misses.median, misses.largest) == (3, 0, 4, 20)
    assert misses.mean == pytest.approx(26 / 3)
    assert str(found).splitlines() == [
        "Promise: At least 90% of new rows like the given ones can be expected to lie at or below the bound.",
        "Covered: 3 of 6 rows, 50.0%. Allowing for chance, 11.8% to 88.2%.",
        "Cost: Where it covers, the bound is typically 5 above the outcome. The mean squared loss is 87.7.",
        "Misses: 3 rows: typically by 4, at worst by 20.",
        "Weakest slice: None found.",
    ]


def test_a_lower_bound_by_hand():
    found = evaluated(10, Promise.of(0.9, side="lower"))
    assert (found.covered, found.misses.above, found.misses.below, found.misses.largest) == (4, 0, 2, 9)
    assert found.loss is None
    assert "loss" not in str(found)


def test_an_interval_by_hand():
    found = evaluated([5, 12], Promise.of(0.9, side="both"))
    assert (found.covered, found.misses.above, found.misses.below, found.results[0].room) == (3, 2, 1, 7)


def test_several_shares_give_tuples():
    found = evaluated([10, 30], Promise.of([0.5, 0.9]))
    assert (found.covered, found.coverage, found.misses[1]) == ((3, 6), (0.5, 1), None)
    assert "For 90%:" in str(found)


def test_no_row_is_covered():
    found = evaluated(0)
    assert (found.coverage, found.coverage_range[0], found.results[0].room) == (0, 0, None)


def test_whole_weights_measure_as_repeated_rows_do():
    repeats = np.array([1, 2, 3, 1, 1, 4])
    labels = LABELS.repeat(repeats)
    weighted = evaluated(10, weights=repeats * 1.0, losses=LABELS[:, None])
    repeated = evaluated(10, labels=labels, losses=labels[:, None])
    assert (weighted.coverage, weighted.loss) == pytest.approx((repeated.coverage, repeated.loss))
    assert (weighted.misses.median, weighted.misses.mean) == pytest.approx((20, repeated.misses.mean))
    assert "of their weight" in str(weighted)


def test_equal_weights_change_nothing():
    assert evaluated(10, weights=np.full(6, 50.0)).to_dict() == evaluated(10).to_dict()


def test_groups_and_periods_by_hand():
    days = np.array(["2024-01-01", "2024-01-02", "NaT"] * 2, "datetime64[us]")
    groups = {"shop": (np.array([0, 0, 1, 1, 1, 1]), ["north", "south"])}
    found = evaluated(12, groups=groups, times=as_column("day", days))
    assert [(one.name, one.rows, one.covered) for one in found.groups["shop"]] == [
        ("north", 2, 2),
        ("south", 4, 2),
    ]
    assert [(one.name, one.rows, one.covered) for one in found.periods] == [
        ("2024-01-01", 2, 2),
        ("2024-01-02", 2, 1),
    ]
    plain = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert plain["time"] == {"column": "day", "unit": "day"}
    assert plain["results"][0]["groups"]["shop"][1]["coverage"] == 0.5


def test_a_training_count_is_never_shown_as_a_forecast():
    found = evaluated(10, Promise.of(0.5, holds_on="training"), groups={"shop": (np.zeros(6, int), ["a"])})
    for text in (str(found), found._repr_html_()):
        assert "not a forecast" in text
        assert "Allowing for chance" not in text


def test_the_bound_itself_is_searched():
    random = np.random.default_rng(0)
    bounds = random.integers(0, 5, 3000).astype(float)
    labels = bounds + np.where(random.random(3000) < np.where(bounds == 4, 0.7, 0.95), -1, 1)
    found = measured(Promise.of(0.9), bounds[:, None, None], labels)
    assert "where the bound is 4 or more." in str(found)
    assert found.to_dict()["results"][0]["slices"][0]["weak"]


def test_a_shortfall_of_all_rows_is_not_blamed_on_a_slice():
    random = np.random.default_rng(0)
    bounds = random.normal(size=3000)
    found = measured(Promise.of(0.9), bounds[:, None, None], bounds + random.normal(size=3000))
    assert "A search could find that by chance." in str(found)


def test_rounding_noise_in_equal_widths_makes_no_slice():
    random = np.random.default_rng(0)
    middle = random.normal(size=3000) * 100
    bounds = np.stack([middle - 1.7, middle + 1.7], 1)[:, :, None]
    labels = middle + random.normal(size=3000) * (1 + (np.abs(middle) < 30))
    found = measured(Promise.of(0.9, side="both"), bounds, labels)
    assert not any("width" in one.name for one in found.slices)
