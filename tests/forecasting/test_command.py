from pathlib import Path

import numpy as np
import polars as pl
import pytest

FORECAST = "forecast sales.csv --target units --time week --series sku --horizon 3 --learner linear"


@pytest.fixture(autouse=True)
def sales(shop, demand, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = shop.rows(demand[:, :60])
    (rows := X.with_columns(y)).write_csv("sales.csv")
    return rows


def test_the_command_gives_the_bounds_of_the_class_and_reads_no_column_without_a_plan(
    run, shop, fitted, sales
):
    sales.with_columns(revenue=2 * pl.col("units")).write_csv("sales.csv")
    result = run(f"{FORECAST} -o order.csv")
    found, expected = (
        pl.read_csv("order.csv", try_parse_dates=True),
        fitted.predict(sales[:, :2], sales[:, 2]),
    )
    assert found.drop("bound").equals(expected.drop("bound")) and "Left out: 'revenue'" in result.stderr
    assert found["bound"].to_numpy() == pytest.approx(expected["bound"].to_numpy(), rel=1e-4)


def test_an_order_list_keeps_the_files_names_and_separator(run, sales):
    codes = sales.with_columns(pl.col("sku").str.replace("s", "0"), pl.col("week").dt.to_string("%d.%m.%Y"))
    codes.write_csv("sales.csv", separator=";", decimal_comma=True)
    lines = run(f"{FORECAST} --total --last --round-to 12").stdout.splitlines()
    assert lines[0] == "sku;week;step;bound" and len(lines) == 41
    assert lines[1] in ("0000;2023-03-13;3;36", "0000;2023-03-13;3;48")


def test_the_page_draws_the_largest_and_the_worst_series(run, sales):
    sales.with_columns(pl.col("sku").replace("s039", "<b>$x^</b>")).write_csv("sales.csv")
    run(f"{FORECAST} --report page.html")
    page = Path("page.html").read_text()
    assert "Largest: &lt;b&gt;$x^&lt;/b&gt;" in page and "<b>$x" not in page
    assert all(words in page for words in ("Least covered: s0", "Coverage by step", "Fill rate"))


def test_repeated_rows_are_named(run, sales):
    pl.concat([sales, sales[3]]).write_csv("sales.csv")
    assert "both for 's000' in week 2022-01-24" in run(FORECAST, 2).stderr


def test_an_empty_target_is_unknown_and_no_zero(run, sales):
    units = np.where(np.arange(len(sales)) % 60 > 55, np.where(sales["sku"] == "s000", np.nan, 10), 10)
    sales.with_columns(units=pl.Series(units, nan_to_null=True) + sales["units"] / 1e5).write_csv("sales.csv")
    run(f"{FORECAST} --gaps zero -o order.csv")
    assert pl.read_csv("order.csv")["bound"][0] == pytest.approx(10, abs=0.5)


@pytest.mark.parametrize(
    ("times", "following"),
    [
        ([f"{2020 + week // 53}-W{week % 53 + 1:02}" for week in range(60)], "2021-02-22"),
        ([f"{2000 + quarter // 4}Q{quarter % 4 + 1}" for quarter in range(60)], "2015-01-01"),
    ],
)
def test_weeks_and_quarters_may_be_written_by_number(run, sales, times, following):
    sales[:60].with_columns(week=pl.Series(times)).write_csv("sales.csv")
    assert run(FORECAST).stdout.splitlines()[1].startswith(f"s000,{following},1,")
