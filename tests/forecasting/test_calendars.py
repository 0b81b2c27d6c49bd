"""Periods as calendars and clocks have them, against pandas' offsets and the standard library."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import coverfit
from coverfit import CoverfitError
from coverfit.frames.tables import as_table
from coverfit.series.frequency import Frequency

BERLIN = "Europe/Berlin"
MONTHS = pd.date_range("1997-01-01", periods=72, freq="MS")
WEEKS = pd.date_range("1990-06-11", periods=150, freq="W-MON")  # 1992 has 53


def column(times):
    return as_table(pd.DataFrame({"time": times})).column("time")


def following(times, count):
    """The frequency of `times`, and what it takes for the next ones. They must have no gaps."""
    found = Frequency.of(column(times))
    periods = found.periods(column(times))
    assert (np.diff(periods) == 1).all()
    return found, found.times("time", periods[-1] + 1 + np.arange(count)).values


def local(start, periods, freq, zone):
    return pd.date_range(start, periods=periods, freq=freq).tz_localize(zone, nonexistent="shift_forward")


def fiscal(lengths, variation, ends=True):
    """Retail months in years that end on the last Saturday of January, or the one nearest its end."""
    years = pd.date_range("2008", periods=18, freq=pd.offsets.FY5253(1, False, 5, 1, variation))
    weeks = np.cumsum([0, *lengths * 4])[:-1]
    return pd.DatetimeIndex([year + timedelta(days=7 * int(n) + (not ends)) for year in years for n in weeks])


CALENDARS = {
    "the 1st and the 15th": (pd.date_range("2020", periods=120, freq="SMS"), (24,)),
    "the 15th and the last": (pd.date_range("2020", periods=120, freq="SME"), (24,)),
    "the 1st and the 16th": (pd.date_range("2020", periods=120, freq="SMS-16"), (24,)),
    "paydays": (pd.date_range("2020", periods=120, freq="SME").map(pd.offsets.BDay().rollback), (24,)),
    "business month ends": (pd.date_range("2020", periods=60, freq="BME"), (12,)),
    "business month starts": (pd.date_range("2020", periods=60, freq="BMS"), (12,)),
    "business quarter ends": (pd.date_range("2010", periods=60, freq="BQE"), (4,)),
    "third Fridays": (pd.date_range("2020", periods=60, freq="WOM-3FRI"), (12,)),
    "the 30th": ([pd.Timestamp("2020-01-30") + pd.DateOffset(months=n) for n in range(60)], (12,)),
    "four weeks": (pd.date_range("2020", periods=60, freq="4W"), (13,)),
    "4-4-5": (pd.Timestamp("2015-01-04") + pd.to_timedelta(7 * np.cumsum([4, 4, 5] * 40), "D"), (12,)),
    "4-4-5 with 53rd weeks": (fiscal([4, 4, 5], "last"), (12,)),
    "4-5-4 with 53rd weeks": (fiscal([4, 5, 4], "nearest", ends=False), (12,)),
    "six hours by the clock": (local("2024-03-01", 200, "6h", BERLIN), (4, 28)),
    "six hours in UTC": (pd.date_range("2024-03-01", periods=200, freq="6h", tz=BERLIN), (4, 28)),
    "before a skipped midnight": (local("2024-07-01", 80, "D", "America/Santiago"), (7, 364)),
    "after a skipped midnight": (local("2024-08-01", 90, "D", "America/Santiago"), (7, 364)),
    "midnights in UTC": (local("2024-01-01", 310, "D", BERLIN).tz_convert("UTC"), (7, 364)),
    "New York's in UTC": (local("2024-01-01", 320, "D", "America/New_York").tz_convert("UTC"), (7, 364)),
    "months in UTC": (local("2020-01-01", 60, "MS", BERLIN).tz_convert("UTC"), (12,)),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_a_calendar_goes_on_as_it_began(name):
    times, seasons = CALENDARS[name]
    found, later = following(times[:-24], 24)
    assert np.array_equal(later, column(times[-24:]).values) and found.seasons == seasons


@pytest.mark.parametrize(("freq", "zone"), [("D", BERLIN), ("6h", "America/Denver"), ("D", "Asia/Kathmandu")])
def test_offsets_show_the_local_clock(freq, zone):
    times = local("2024-01-01", 1500, freq, zone)
    assert np.array_equal(
        following([t.isoformat() for t in times[:400]], 1100)[1], column(times[400:]).values
    )


def test_a_month_end_that_a_holiday_moved_keeps_its_month():
    times = pd.date_range("2020", periods=48, freq="BME").to_series()
    times[times == "2021-05-31"] = pd.Timestamp("2021-05-28")
    assert following(times.to_numpy(), 3)[1][-1] == np.datetime64("2024-03-29")


SPELLINGS = {
    "199024": (WEEKS, lambda day: int(f"{day:%G%V}")),
    "1990-W24": (WEEKS, lambda day: f"{day:%G-W%V}"),
    "1990.24": (WEEKS, lambda day: float(f"{day:%G.%V}")),
    "24/1990": (WEEKS, lambda day: f"{day:%V/%G}"),
    "19900611": (WEEKS, lambda day: int(f"{day:%Y%m%d}")),
    "Jan-00": (MONTHS, lambda day: f"{day:%b-%y}"),
    "January 2000": (MONTHS, lambda day: f"{day:%B %Y}"),
    "2000.01": (MONTHS, lambda day: float(f"{day:%Y.%m}")),
    "200001": (MONTHS, lambda day: int(f"{day:%Y%m}")),
    "2000M01": (MONTHS, lambda day: f"{day:%YM%m}"),
    "Q1 2000": (pd.date_range("1990", periods=60, freq="QS"), lambda day: f"Q{day.quarter} {day.year}"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_weeks_and_months_are_read_as_they_are_typed(name, history_file):
    days, spell = SPELLINGS[name]
    typed = [spell(day) for day in days]
    found, later = following(typed[:-3], 3)
    assert np.array_equal(later, days[-3:].to_numpy())
    assert np.array_equal(found.times("", found.periods(column(typed[-3:]))).values, later)
    history = history_file(pl.DataFrame({"time": typed, "units": 1}), time="time", target="units")
    assert np.array_equal(history.X["time"].to_numpy(), days.to_numpy())


@pytest.mark.parametrize("times", [np.arange(1950, 2020), np.arange(2000, 2020, 0.25), np.arange(5000, 5100)])
def test_years_and_counters_stay_numbers(times):
    assert following(times[:-2], 2)[1] == pytest.approx(times[-2:])


def test_a_thirteenth_month_is_named():
    with pytest.raises(CoverfitError, match=r"Row 72 .* 2002.13, which is no month"):
        Frequency.of(column([*(float(f"{day:%Y.%m}") for day in MONTHS), 2002.13]))


@pytest.fixture(scope="module", params=["2024-03-31", "2024-10-27"])
def rush(request):
    """Calls round the clock, ten times as many at 08:00, from 14 days before the clocks change to 3 after."""
    change = pd.Timestamp(request.param, tz=BERLIN)
    times = pd.date_range(change - pd.DateOffset(days=14), change + pd.DateOffset(days=3), freq="h")[:-1]
    X = pd.DataFrame({"time": times})
    y = np.random.default_rng(0).poisson(np.where(times.hour == 8, 500, 50))
    past = times < change
    model = coverfit.Forecaster(horizon=24, time="time", learner="linear", verbose=False)
    return model.fit(X[past], y[past]), X, y, change


@pytest.mark.parametrize("days", [0, 1, 2])
def test_the_rush_stays_at_eight_on_the_day_of_the_change_and_after_it(rush, days):
    model, X, y, change = rush
    start = change + pd.DateOffset(days=days)
    found = model.predict(X[X["time"] < start], y[X["time"] < start])
    assert found["time"].tolist() == X["time"][X["time"].dt.date == start.date()].tolist()
    assert found["time"][found["bound"] > 100].dt.hour.tolist() == [8] and found["bound"].max() > 480


def test_the_command_writes_local_times_for_a_file_with_offsets(run, rush, tmp_path):
    _, X, y, change = rush
    X.assign(calls=y).to_csv(tmp_path / "calls.csv", index=False)
    lines = run(f"forecast {tmp_path}/calls.csv -t calls --time time --horizon 9 --learner linear").stdout
    time, _, bound = lines.splitlines()[-1].split(",")
    assert time == str(change + pd.DateOffset(days=3, hours=8)) and int(bound) > 480


def test_a_saved_model_keeps_its_calendar(tmp_path):
    days = fiscal([4, 4, 5], "last")
    X, y = (
        pl.DataFrame({"month": days.date.tolist()[:-2]}),
        np.random.default_rng(0).poisson(50, len(days) - 2),
    )
    coverfit.Forecaster(horizon=2, time="month", learner="linear").fit(X, y).save(tmp_path / "model")
    found = coverfit.load(tmp_path / "model").predict(X, y)["month"].to_list()
    assert found == days.date.tolist()[-2:] and isinstance(found[0], date)


def test_days_with_one_offset_go_on_with_another():
    days = [each.isoformat() for each in local("2024-01-01", 120, "D", BERLIN)]
    assert (np.diff(Frequency.of(column(days[:60])).periods(column(days))) == 1).all()
