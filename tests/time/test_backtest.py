from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone

import coverfit
from coverfit import BoundRegressor, CoverfitError, backtest
from coverfit.evaluation.periods import Clock
from coverfit.frames.series import as_column

MODEL = BoundRegressor(time="placed", by="shop", learner="linear")


def run(rows, model=MODEL, **options):
    return backtest(model, rows.drop("minutes"), rows["minutes"], **options)


def test_it_does_what_a_daily_job_would(orders):
    rows = orders[1200:1920]
    result = run(rows.reverse(), start=360, delay="2 days", every="week")
    model, days = clone(MODEL).fit(rows[:312].drop("minutes"), rows[:312]["minutes"]), []
    fixed = model.predict(rows[360:])
    for start in range(360, 720, 24):
        days.append(model.predict(rows[start : start + 24]))
        model.update(rows[start - 48 : start - 24], rows[start - 48 : start - 24]["minutes"])
    assert np.isnan(result.bounds[360:]).all()
    assert result.bounds[:360][::-1] == pytest.approx(np.concatenate(days))
    assert result.fixed_bounds[:360][::-1] == pytest.approx(fixed)


@pytest.mark.parametrize(("delay", "refit"), [(0, None), (3, "month")])
def test_changing_future_labels_changes_no_earlier_bound(orders, delay, refit):
    rows, options = orders[:960], {"start": 480, "delay": timedelta(days=delay), "refit": refit}
    changed = rows.with_columns(pl.col("minutes") - 100 * (pl.int_range(960) >= 696))
    first, second = run(rows, **options), run(changed, **options)
    # The changed labels begin on day 29, and are known only after that day and the delay.
    known = 720 + 24 * delay
    assert first.fits == (2 if refit else 1)
    assert np.array_equal(first.bounds[:known], second.bounds[:known], equal_nan=True)
    assert not np.array_equal(first.bounds[known : known + 24], second.bounds[known : known + 24])


def test_the_figures_are_those_of_its_bounds(orders):
    result = run(orders, every="month")
    errors = result.bounds - orders["minutes"].to_numpy()
    march = errors[(orders["placed"].dt.month() == 3).to_numpy()]
    assert [period.name for period in result.periods] == ["2024-02", "2024-03", "2024-04", "2024-05"]
    assert result.worst.coverage == min(period.coverage for period in result.periods[:3])
    assert (result.periods[1].rows, result.periods[1].coverage) == (744, (march >= 0).mean())
    assert result.periods[1].loss == pytest.approx((march**2).mean())
    assert result.overall[0].fixed_coverage < 0.5 < 0.88 < result.overall[0].coverage
    assert sum(group.rows for group in result.groups) == result.overall[0].rows == 1800
    assert f"Worst period: {result.worst.name}" in str(result)


def test_numbers_for_time_with_intervals_shares_and_weights(orders):
    rows = orders[:600].with_columns(placed=pl.int_range(600) / 10)
    model = BoundRegressor([0.9, 0.5], side="both", time="placed", learner="linear")
    result = run(rows, model, every=20, update=2.5, start=200, sample_weight=np.arange(600) != 300)
    assert result.bounds.shape == (600, 2, 2)
    assert np.flatnonzero(np.isnan(result.bounds[:, 0, 0])).tolist() == [*range(200), 300]
    assert (result.bounds[301:, 1, 0] > result.bounds[301:, 1, 1]).all()
    assert [(period.name, period.rows) for period in result.periods] == [("20", 199), ("40", 200)] * 2


def test_days_follow_the_local_calendar():
    hours = pl.datetime_range(
        date(2024, 10, 26), date(2024, 10, 29), "1h", time_zone="Europe/Paris", eager=True
    )
    clock = Clock.of(as_column("hour", hours))[0]
    rows, starts = clock.periods(clock.length("every", "day"))
    assert np.diff(rows).tolist() == [24, 25, 24]
    assert clock.names(starts, "day")[1] == "2024-10-27"
    assert len(clock.periods(clock.length("every", "1h"))[0]) == len(hours)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"every": "fortnight"}, "every must be a length of time"),
        ({"every": "3m"}, "every must be"),
        ({"update": 0}, "update must be"),
        ({"delay": 7}, "delay must be"),
        ({"delay": timedelta(days=-1)}, "delay must be"),
        ({"delay": "year"}, "no outcome is known"),
        ({"start": 1.5}, "start must be"),
        ({"model": BoundRegressor()}, "orders the rows"),
    ],
)
def test_bad_options_are_refused(orders, options, cause):
    with pytest.raises(CoverfitError, match=cause):
        run(orders, **options)


def test_a_time_column_whose_name_is_a_number():
    X = pd.DataFrame({7: np.arange(200), 3: np.arange(200) % 5})
    result = coverfit.backtest(BoundRegressor(learner="trees", time=7), X, np.sin(np.arange(200)))
    assert result.overall[0].rows == 120
