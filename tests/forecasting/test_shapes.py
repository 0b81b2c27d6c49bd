"""Order lines, wide sheets, stray rows and plans. Most of these read a history without fitting it."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import coverfit
from coverfit import CoverfitError, CoverfitWarning
from coverfit.datafiles.histories import HistoryFile
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.reading import read_table
from coverfit.series.panel import LongTable, Reading

pytestmark = pytest.mark.filterwarnings("error::coverfit.CoverfitWarning")
FORECAST = "forecast sales.csv --horizon 2 --learner linear"
LONG = f"{FORECAST} --target units --time week --series sku"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(X, y, time="week", period=None, known_ahead=None, future=None):
    given = LongTable.of(X, y)
    reading = Reading.fit(given, time, ("sku",), 2, "auto", known_ahead, period)
    return reading.panel(given) if future is None else reading.to_forecast(given, future)[0]


@pytest.fixture(scope="module")
def lines():
    """Orders on weekdays, from Monday 1 January 2024 to Friday 27 December."""
    random, count = np.random.default_rng(0), 6000
    days = random.choice(pd.bdate_range("2024-01-01", "2024-12-27"), count)
    return pd.DataFrame(
        {
            "order": np.arange(count),
            "time": days + pd.to_timedelta(random.integers(8 * 3600, 18 * 3600, count), "s"),
            "sku": random.choice(["a", "b", "c"], count, p=[0.69, 0.3, 0.01]),
            "units": random.integers(1, 5, count),
        }
    ).sort_values("time")


def summed(lines, freq):
    sums = lines.groupby(["sku", lines["time"].dt.to_period(freq)], sort=False)["units"].sum()
    return sums.unstack().loc[lines["sku"].unique()].sort_index(axis=1).fillna(0).to_numpy()


@pytest.mark.parametrize(("period", "freq"), [("day", "D"), ("week", "W")])
def test_lines_are_summed_as_pandas_sums_them(lines, period, freq):
    found = read(lines.drop(columns="units"), lines["units"], "time", period).values
    assert np.array_equal(np.nan_to_num(found), summed(lines, freq))


@pytest.mark.parametrize(
    ("period", "first", "last", "message", "kept"),
    [
        ("week", "2024-01-01", "2024-12-26", "last week, from 2024-12-23, only in part", slice(-1)),
        ("week", "2024-01-02", "2024-12-27", "first week, from 2024-01-01, only in part", slice(1, None)),
        ("month", "2024-01-01", "2024-12-20", "last month, from 2024-12-01, only in part", slice(-1)),
    ],
)
def test_a_period_that_the_lines_cover_in_part_is_left_out(lines, period, first, last, message, kept):
    lines = lines[lines["time"].dt.normalize().between(first, last)]
    with pytest.warns(CoverfitWarning, match=message):
        found = read(lines.drop(columns="units"), lines["units"], "time", period).values
    expected = summed(lines, period[0].upper())[:, kept]
    assert np.array_equal(np.sort(np.nan_to_num(found), 0), np.sort(expected, 0))


def test_a_month_that_ends_on_a_closed_weekend_is_whole(lines):
    lines = lines[lines["time"] < "2024-12-01"]
    assert read(lines.drop(columns="units"), lines["units"], "time", "month").values.shape == (3, 11)


def test_a_planned_column_is_averaged_over_a_periods_rows():
    days = pl.date_range(date(2024, 1, 1), date(2024, 3, 24), eager=True)
    X = pl.DataFrame({"day": days, "sku": "a", "promo": np.arange(84) % 7 < np.arange(84) // 7 % 4})
    ahead = read(X[:70], np.ones(70), "day", "week", ["promo"], X[70:]).ahead[0, :, 0]
    assert np.corrcoef(ahead, np.arange(12) % 4)[0, 1] == pytest.approx(1)


def test_the_command_counts_lines_and_a_saved_model_reads_later_files_alike(run, lines, history_file):
    lines.assign(units=lines["units"].replace(2, "two")).to_csv("sales.csv", index=False)
    result = run(f"{FORECAST} --time time --series sku --period week")
    assert "Left out of the sums by week: 'order', 'units'" in result.stderr
    history = history_file(pl.from_pandas(lines), time="time", series=["sku"], period="week")
    model = coverfit.Forecaster(horizon=2, time="time", series="sku", period="week", learner="linear")
    model.fit(lines[["time", "sku"]], np.ones(len(lines))).layout_ = history.layout
    model.save("model")
    model = coverfit.load("model")
    later = HistoryFile.read_like(read_table([Path("sales.csv")], ReadOptions()), model.layout_)
    assert (
        model.predict(later.X, later.y)["bound"].to_list()
        == pl.read_csv(result.stdout_bytes)["bound"].to_list()
    )


@pytest.mark.parametrize("resolution", ["s", "D"])
def test_lines_without_a_period_get_its_name(run, lines, resolution):
    lines.assign(time=lines["time"].dt.floor(resolution)).to_csv("sales.csv", index=False)
    assert "--period" in run(f"{FORECAST} --time time --series sku --target units", 2).stderr
    assert "--period" in run(f"{FORECAST} --time time --series sku", 2).stderr


@pytest.fixture
def sales(shop):
    X, y = shop.rows(shop.demand(6, 40).round())
    return X.with_columns(y)


@pytest.mark.parametrize(("wide", "on", "index"), [("periods", "week", "sku"), ("series", "sku", "week")])
def test_a_wide_sheet_is_read_as_the_long_one(run, sales, history_file, wide, on, index):
    sales = sales[:7].vstack(sales[8:])
    sheet = sales.pivot(on, index=index, values="units").with_columns(
        Total=pl.sum_horizontal(pl.nth(1, 2, 3))
    )
    history = history_file(sheet, wide=wide, time="week", series=["sku"], target="units")
    found = history.X.with_columns(history.y, pl.col("week").dt.date()).select(sales.columns)
    assert found.sort("sku", "week").rows() == sales.rows()
    sheet.write_csv("sales.csv")
    assert f"add --wide {wide}" in run(LONG, 2).stderr


def test_a_wide_workbook_needs_no_other_option(run, sales):
    sales.write_csv("sales.csv")
    sales.pivot("week", index="sku", values="units").write_excel("wide.xlsx")
    found = run(f"{FORECAST} --wide periods".replace("sales.csv", "wide.xlsx")).stdout
    assert found.replace("period", "week") == run(LONG).stdout


def test_numbered_columns_are_periods(history_file):
    sheet = pl.DataFrame({"item": ["a"], "Week 9": [5], "Week 10": [6], "Week 11": [7]})
    assert history_file(sheet, wide="periods").X.rows() == [("a", 9), ("a", 10), ("a", 11)]


STRAYS = {
    "a year late": lambda day: day + timedelta(364),
    "a calendar year late": lambda day: day.replace(year=day.year + 1),
    "a year early": lambda day: day - timedelta(364),
    "a day late": lambda day: day + timedelta(1),
    "in 1900": lambda day: date(1900, 1, 1),
    "in 2204": lambda day: date(2204, 1, 2),
}


@pytest.mark.parametrize("name", STRAYS)
def test_a_stray_row_is_named(run, sales, name):
    sales[57, "week"] = STRAYS[name](sales[57, "week"])
    with pytest.raises(CoverfitError, match=r"Row 57 \(counting from 0\) has 'week'"):
        read(sales.drop("units"), sales["units"])
    with open("sales.csv", "w") as file:
        file.write("Sales by week\n\n" + sales.write_csv())
    assert "Row 61 of sales.csv has 'week'" in run(LONG, 2).stderr


def test_strays_at_both_ends_are_named_together(sales):
    sales[3, "week"], sales[57, "week"] = date(1900, 1, 1), date(2204, 1, 2)
    with pytest.raises(CoverfitError, match=r"Rows 3 and 57 .* run from 2022-01-03 to 2022-10-03"):
        read(sales.drop("units"), sales["units"])


def test_a_row_past_the_end_is_left_out_and_named(sales):
    more = sales.vstack(sales[-1].with_columns(pl.col("week") + timedelta(7)))
    with pytest.warns(CoverfitWarning, match=r"Row 240 .* left out, since all others end with 2022-10-03"):
        found = read(more.drop("units"), more["units"])
    assert np.array_equal(found.values, read(sales.drop("units"), sales["units"]).values)


@pytest.mark.parametrize(("saturdays", "periods"), [(1, None), (4, 71)])
def test_one_saturday_is_a_stray_and_several_open_the_day(saturdays, periods):
    days = [
        *pd.bdate_range("2024-01-01", periods=60),
        *pd.date_range("2024", periods=saturdays, freq="W-SAT"),
    ]
    X, y = pd.DataFrame({"week": days, "sku": "a"}), np.full(len(days), 100)
    if periods:
        assert read(X, y).values.shape[1] == periods
    else:
        with pytest.raises(CoverfitError, match=r"Row 60 .* 2024-01-06, a Saturday, which is no day"):
            read(X, y)


def test_repeated_rows_get_their_numbers_in_the_file(run, sales):
    sales.vstack(sales[3]).write_csv("sales.csv")
    assert "Rows 5 and 242 of sales.csv are both for" in run(LONG, 2).stderr


@pytest.fixture
def planned(shop):
    """`X`, `y` and a plan: a fifth of the weeks have a discount of up to 0.3 on each product's own price."""
    random = np.random.default_rng(0)
    discount = random.choice([0, 0.1, 0.3], (6, 42), p=[0.8, 0.1, 0.1])
    discount[:, 40:] = [[0.3, 0]] + [[0, 0]] * 5
    X, y = shop.rows(shop.demand(6, 42), discount=discount, price=np.arange(4, 10)[:, None] * (1 - discount))
    past = X["week"] < date(2022, 10, 10)
    return X.filter(past), y.filter(past), X.filter(~past)


@pytest.mark.parametrize(
    ("discount", "kind", "message"),
    [
        (0.37, None, None),
        (0.38, CoverfitWarning, "outside the 0 to 0.3 of the fit"),
        (1.19, CoverfitWarning, "outside the 0 to 0.3 of the fit"),
        (1.21, CoverfitError, r"Row 2 of future .* 'discount' 1.21, far outside the 0 to 0.3"),
        (None, CoverfitError, r"Row 2 of future .* 'discount' empty"),
    ],
)
def test_a_plan_unlike_the_history_is_named(planned, discount, kind, message):
    X, y, plan = planned
    plan[2, "discount"] = discount
    if kind is None:
        assert np.isfinite(read(X, y, future=plan).ahead).all()
        return
    with pytest.raises(kind, match=message):
        read(X, y, future=plan)


def test_a_product_that_is_only_in_the_plan_is_named(planned):
    X, y, plan = planned
    with pytest.warns(CoverfitWarning, match=r"1 series in future but not in the history.*'new'"):
        read(X, y, future=plan.vstack(plan[:2].with_columns(sku=pl.lit("new"))))


def test_a_plan_of_the_promoted_weeks_alone_is_filled_with_the_usual_values(planned):
    X, y, plan = planned
    with pytest.warns(CoverfitWarning, match=r"no row for 11 of 12 forecasts.*usual 'discount', 'price'"):
        found = read(X, y, future=plan[0])
    assert np.array_equal(found.ahead, read(X, y, future=plan).ahead)


def test_a_column_without_a_usual_value_and_a_plan_of_the_past_are_refused(planned):
    X, y, plan = planned
    with pytest.raises(CoverfitError, match="no row for 's000' in week 2022-10-10"):
        read(X, y, future=X)
    with pytest.raises(CoverfitError, match="no row for 's000' in week 2022-10-17"):
        read(X.with_columns(price=np.random.default_rng(0).uniform(2, 9, len(X))), y, future=plan[0])


def test_the_command_names_a_plans_row_in_its_own_file(run, planned):
    X, y, plan = planned
    plan[2, "discount"] = 20
    X.with_columns(y).write_csv("sales.csv")
    plan.write_csv("plan.csv")
    assert "Row 4 of plan.csv has 'discount' 20, far outside" in run(f"{LONG} --future plan.csv", 2).stderr


def test_a_price_that_suits_only_other_products_is_named(planned):
    X, y, plan = planned
    X, plan = (each.with_columns(pl.col("price") * (1 + 9 * (pl.col("sku") > "s002"))) for each in (X, plan))
    plan[2, "price"] = 50
    with pytest.warns(CoverfitWarning, match="'price' of 's001' in week 2022-10-10 is far from"):
        read(X, y, future=plan)
    plan[2, "price"] = 0
    with pytest.raises(CoverfitError, match="'price' 0, far outside"):
        read(X, y, future=plan)


def test_a_line_past_the_end_does_not_hide_a_short_last_week(lines):
    lines = lines[lines["time"] < "2024-12-25"].copy()
    lines.iloc[100, 1] = pd.Timestamp("2025-01-03 17:59")
    with pytest.warns(CoverfitWarning, match=r"Row 100 |the last week, from 2024-12-23"):
        assert read(lines.drop(columns="units"), lines["units"], "time", "week").values.shape[1] == 51


def test_columns_that_are_no_series_or_period_are_left_out_and_named(history_file):
    sheet = pl.DataFrame({"sku": "a", "kind": "tea", "Jan-24": 1, "Feb-24": 2, "Mar-24": 3, "YTD": 6})
    history = history_file(sheet, wide="periods")
    assert history.X.columns == ["sku", "kind", "period"] and "'YTD'" in history.table.notes[0]
    history = history_file(pl.DataFrame({"day": [1, 2], "name": ["Mon", "Tue"], "a": [5, 6]}), wide="series")
    assert history.X.rows() == [(1, "a"), (2, "a")] and "'name'" in history.table.notes[0]


def test_rare_orders_are_not_taken_for_strays():
    random = np.random.default_rng(0)
    for _ in range(30):
        days = np.datetime64("2024-01-01") + 7 * np.flatnonzero(random.random(100) < 0.25)
        found = read({"week": days, "sku": ["a"] * len(days)}, np.ones(len(days)), period="week")
        assert found.values.sum() == len(days)


def test_a_line_without_a_quantity_is_named(lines):
    with pytest.warns(CoverfitWarning, match=r"Row 0 .* no label, so the sum of that week is unknown"):
        found = read(lines.drop(columns="units"), np.r_[np.nan, lines["units"][1:]], "time", "week").values
    assert np.isnan(found[0, 0]) and np.array_equal(found[0, 1:], summed(lines, "W")[0, 1:])


def test_a_wide_sheet_may_have_its_dates_anywhere_or_no_names_and_a_bad_cell_is_found(history_file):
    sheet = pl.DataFrame({"a": ["5", "6"], "b": ["7", "8"], "day": ["2024-01-30", "2024-01-31"]})
    assert history_file(sheet, wide="series").time == "day"
    with pytest.raises(CoverfitError, match="row 3, column 'b': 'eight' is not a number"):
        history_file(sheet.with_columns(pl.col("b").replace("8", "eight")), wide="series")
    single = pl.DataFrame({"Jan-24": 1, "Feb-24": 2, "Mar-24": 3})
    assert history_file(single, wide="periods").y.to_list() == [1, 2, 3]
