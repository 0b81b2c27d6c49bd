"""Histories as people have them: gaps, repeats, ended series, and frames of each kind."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from coverfit import CoverfitError, CoverfitWarning
from coverfit.frames.tables import as_table
from coverfit.series.frequency import Frequency
from coverfit.series.panel import LongTable, Reading


def read(X, y, gaps="auto"):
    given = LongTable.of(X, y)
    return Reading.fit(given, "week", ("sku",), 1, gaps, None).panel(given).values


@pytest.fixture
def counts():
    values = np.random.default_rng(0).poisson(2, (10, 50)).astype(float)
    values[:, 0] = 1
    return values


def test_absent_rows_are_zeros_in_a_file_of_small_counts_without_any(shop, counts):
    assert np.array_equal(read(*shop.rows(np.where(counts == 0, np.nan, counts))), counts)


def test_absent_rows_are_unknown_in_series_far_from_zero(shop, counts):
    values = np.where(counts == 0, np.nan, 500 + counts)
    assert np.array_equal(read(*shop.rows(values)), values, equal_nan=True)


def test_ambiguous_gaps_ask(shop, counts):
    counts[:, 5:35] = np.where(counts[:, 5:35] == 0, np.nan, counts[:, 5:35])
    with pytest.raises(CoverfitError, match=r"no row for 's000' in week .*gaps='zero'.*gaps='unknown'"):
        read(*shop.rows(counts))
    assert np.array_equal(read(*shop.rows(counts), "zero"), np.nan_to_num(counts))
    assert np.array_equal(read(*shop.rows(counts), "unknown"), counts, equal_nan=True)


def test_two_rows_for_one_period_are_named(shop, counts):
    X, y = shop.rows(counts)
    with pytest.raises(CoverfitError, match=r"Rows 52 and 500 .* both for 's001' in week 2022-01-17"):
        read(pl.concat([X, X[52]]), np.r_[y, 1])


def test_a_mistyped_year_is_named(shop, counts):
    X, y = shop.rows(counts)
    X[7, "week"] = X[7, "week"] + pd.Timedelta(weeks=520).to_pytimedelta()
    with pytest.raises(CoverfitError, match=r"Row 7 .* far from most others"):
        read(X, y)


def test_an_ended_series_is_left_out_and_a_late_one_is_not(shop, fitted, demand):
    values = demand[:, :60].copy()
    values[0, 30:], values[1, 58:] = np.nan, np.nan
    with pytest.warns(CoverfitWarning, match="1 of 40 series seem to have ended.*'s000'"):
        forecasts = fitted.predict(*shop.rows(values))
    assert forecasts["sku"][0] == "s001" and forecasts["week"].n_unique() == 3


def test_the_order_of_rows_and_the_other_series_do_not_matter(shop, fitted, demand):
    X, y = shop.rows(demand)
    order = np.random.default_rng(0).permutation(len(y))
    expected = fitted.predict(X, y)["bound"].to_numpy()
    assert fitted.predict(X[order], y[order]).sort("sku", "step")["bound"].to_numpy() == pytest.approx(
        expected
    )
    assert fitted.predict(X[:120], y[:120])["bound"].to_numpy() == pytest.approx(expected[:3])


def test_pandas_gives_pandas(shop, fitted, demand):
    X, y = shop.rows(demand)
    found = fitted.predict(X.to_pandas().astype({"sku": "category"}), y.to_pandas())
    assert isinstance(found, pd.DataFrame) and found["sku"].dtype == "category"
    assert found["week"][:3].tolist() == list(pd.date_range("2024-04-22", periods=3, freq="W-MON"))
    assert np.array_equal(found["bound"], fitted.predict(X, y)["bound"])


def test_a_typing_error_is_skipped_and_named_and_a_lasting_leap_is_believed(shop, fitted, demand):
    values = demand[:, :60].copy()
    values[0, 30], values[1, 50], values[2, 30:] = 999_999, 1e12, 50 * values[2, 30:]
    X, y = shop.rows(values)
    model = shop.model().fit(X.with_columns(y), y)
    ratios = shop.bounds(model, values) / shop.bounds(fitted, demand[:, :60])
    assert np.delete(ratios, 2, 0) == pytest.approx(1, abs=0.2) and ratios[2].min() > 40
    assert "skip 3 labels over 20 times" in str(model.certificate_)
    assert "'s000' in week 2022-08-01" in str(model.certificate_)
    assert "Left out: 'units'" in str(model.certificate_)


def test_constant_series_get_their_value(shop):
    values = np.repeat([[0.0], [5.0], [700.0]], 40, 1)
    assert shop.bounds(shop.model().fit(*shop.rows(values)), values) == pytest.approx(values[:, :3], abs=0.5)


@pytest.mark.parametrize(
    ("frequency", "zone", "seasons"),
    [
        ("15min", None, (96, 672)),
        ("h", "UTC", (24, 168)),
        ("D", "Europe/Berlin", (7, 364)),
        ("B", None, (5, 260)),
        ("W-SUN", None, (52,)),
        ("2W", None, (26,)),
        ("MS", None, (12,)),
        ("ME", None, (12,)),
        ("QS", None, (4,)),
        ("QE", None, (4,)),
        ("YS", None, ()),
    ],
)
def test_periods_continue_as_pandas_continues_them(frequency, zone, seasons):
    dates = pd.date_range("2024-03-28", periods=100, freq=frequency, tz=zone)
    every = as_table(pd.DataFrame({"time": dates})).column("time")
    found = Frequency.of(every[np.r_[:20, 23:70]])
    assert found.seasons == seasons
    assert np.array_equal(found.times("time", found.periods(every)[0] + np.arange(100)).values, every.values)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([202401, 202402, 202403], "may be weeks or months"),
        (pd.to_datetime(np.random.default_rng(0).integers(10**9, size=50), unit="s"), "not evenly spaced"),
        ([3, 3], "a single value"),
    ],
)
def test_times_without_periods_are_refused(times, message):
    with pytest.raises(CoverfitError, match=message):
        Frequency.of(as_table(pd.DataFrame({"time": times})).column("time"))


def test_a_leap_in_the_last_weeks_does_not_send_the_bound_to_zero(shop, fitted, demand):
    values = demand[:, :60].copy()
    values[2, -8:] *= 100
    assert (shop.bounds(fitted, values)[2] > 60 * shop.bounds(fitted, demand[:, :60])[2]).all()
