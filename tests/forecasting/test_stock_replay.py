import html
import math
import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import coverfit
from coverfit import report
from coverfit.forecasting import orders
from coverfit.series.examples import Picks
from coverfit.series.panel import LongTable
from coverfit.studies import stock_replay
from coverfit.studies.stock_replay import RULES, Shelves, StockReplay, Terms, simulate, stock_for


def by_hand(demand, levels, lead, pack, minimum, review, shelf):
    """One product, with a list of deliveries and one pack added at a time."""
    coming, days = [], []
    for period, wanted in enumerate(demand):
        if period % review == 0 and (held := shelf + sum(size for _, size in coming)) < levels[period]:
            size = 0
            while held + size < levels[period] or size < minimum:
                size += pack
            coming.append((period + lead, size))
        shelf += sum(size for day, size in coming if day == period)
        coming = [(day, size) for day, size in coming if day > period]
        sold = min(shelf, wanted or 0)
        shelf -= sold
        days.append(None if wanted is None else (shelf, wanted, wanted - sold))
    cycles = [days[day : day + review] for day in range(lead + review, len(days) - review + 1, review)]
    cycles = [known for cycle in cycles if (known := [day for day in cycle if day])]
    days = [day for cycle in cycles for day in cycle]
    stock, demand, lost = (sum(day[place] for day in days) for place in range(3))
    return stock / max(len(days), 1), demand, lost, len(cycles), sum(any(d[2] for d in c) for c in cycles)


PRODUCT = st.tuples(
    st.lists(st.none() | st.integers(0, 12), min_size=14, max_size=14),
    st.lists(st.integers(-2, 40), min_size=14, max_size=14),
    st.integers(0, 4),
    st.integers(1, 6),
    st.integers(0, 15),
    st.integers(0, 20),
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(PRODUCT, min_size=1, max_size=3), st.integers(1, 3))
def test_the_replay_agrees_with_a_plain_loop(products, review):
    demand, levels, lead, pack, minimum, start = (
        np.array(each, float) for each in zip(*products, strict=True)
    )
    found = simulate(demand, levels, Terms(lead.astype(int), pack, minimum, review), start)
    wanted = [by_hand(*each[:5], review, each[5]) for each in products]
    np.testing.assert_allclose(np.transpose(found), wanted)


def steady(demand, level, lead, review):
    none = np.zeros(len(demand))
    terms = Terms(np.full(len(demand), lead), none, none, review)
    return simulate(demand, np.full(demand.shape, level), terms, none + level)


@pytest.mark.parametrize(("review", "level"), [(1, 5), (3, 15)])
def test_poisson_demand_has_its_closed_form(review, level):
    found = steady(np.random.default_rng(0).poisson(4.0, (500, 600)).astype(float), level, 0, review)
    counts, cycle = np.arange(100), stats.poisson(4.0 * review)
    left = [stats.poisson(4.0 * (day + 1)).pmf(counts) @ (level - counts).clip(0) for day in range(review)]
    lost = cycle.pmf(counts) @ (counts - level).clip(0)
    assert found.service(False) == pytest.approx(cycle.cdf(level), abs=0.004)
    assert found.service(True) == pytest.approx(1 - lost / cycle.mean(), abs=0.002)
    assert found.stock.mean() == pytest.approx(np.mean(left), rel=0.01)


@pytest.mark.parametrize(("lead", "review", "z"), [(0, 1, 0.5), (0, 2, 1.0), (2, 2, 2.0)])
def test_normal_demand_has_its_closed_form(lead, review, z):
    """With a lead time the formulas are those of backorders. A lost sale leaves more for the next cycle."""
    sigma = 20 * math.sqrt(lead + review)
    demand = np.random.default_rng(0).normal(100, 20, (500, 800))
    found = steady(demand, 100 * (lead + review) + z * sigma, lead, review)
    lost = sigma * (stats.norm.pdf(z) - z * stats.norm.sf(z))
    low, high = (0.8, 1) if lead else (0.98, 1.02)
    assert low < (1 - found.service(False)) / stats.norm.sf(z) < high
    assert low < (1 - found.service(True)) / (lost / (100 * review)) < high
    assert found.stock.mean() == pytest.approx(z * sigma + 50 * (review - 1) + lost / review, rel=0.01)


def test_the_usual_rules_are_those_of_the_textbook():
    values = np.random.default_rng(0).normal(50, 5, (200, 160))
    values[1] += np.arange(160) * 10
    values[0, 150] = np.nan
    mean, sigma = stock_replay.moving_average(values, 140)
    window = np.delete(values[0, 141:155], 9)
    assert (mean[0, 15], sigma[0, 15]) == pytest.approx((window.mean(), window.std(ddof=1)))
    mean, sigma = stock_replay.exponential_smoothing(values, 140)
    np.testing.assert_allclose(mean[1, 1:], (mean[1, :-1] + values[1, 140:-1]) / 2)  # the fastest speed
    assert np.mean(sigma[2:] ** 2) == pytest.approx(25 * 2 / (2 - 0.05), rel=0.05)


def test_stock_is_compared_at_equal_service():
    curve = np.array([[0.8, 100], [0.9, 200], [0.9, 250], [0.95, 400]])
    found = [stock_for(service, curve) for service in (0.7, 0.85, 0.9, 0.925, 0.951)]
    assert found == pytest.approx([100, 150, 200, 325, None])


@pytest.mark.parametrize(
    ("stock", "lost", "said"),
    [
        (150, 10, "holds 25% less stock than the better"),
        (199.5, 10, "saves no stock."),
        (220, 10, "saves no stock: it holds 10% more than exponential smoothing."),
        (220, 1, "Neither usual rule reaches"),
    ],
)
def test_the_headline_is_honest(stock, lost, said):
    curves = dict(zip(RULES, np.array([[[0.8, 100], [0.9, most]] for most in (300, 200)]), strict=True))
    shelves = Shelves(*np.array([[stock, 100, lost, 10, 1]]).T)
    assert said in StockReplay(True, 0.9, np.arange(1), shelves, curves, 10, ()).headline


@pytest.fixture(scope="module")
def sales():
    return np.random.default_rng(0).poisson(np.geomspace(5, 50, 40)[:, None], (40, 60)).astype(float)


@pytest.fixture(scope="module")
def items():
    names = [f"s{each:03}" for each in range(40)]
    return pl.DataFrame({"sku": names, "lead_time": np.arange(40) % 3, "on_hand": 0})


def test_the_replayed_levels_are_those_of_orders_and_see_no_later_sales(shop, sales, items, monkeypatch):
    runs = []
    monkeypatch.setattr(stock_replay, "simulate", lambda *given: runs.append(given[1]) or simulate(*given))
    model = shop.model(None, fill_rate=0.95, total=True)
    result = coverfit.backtest(model, *shop.rows(sales), start=40 * 50, items=items[::-1])
    levels = runs[len(stock_replay.ODDS) - 1]
    model.fit(*shop.rows(sales[:, :50]))
    for week in range(50, 54):
        known = shop.rows(sales[:, :week])
        bounds = model.update(*known).orders(*known, items)["bound"]
        np.testing.assert_array_equal(levels[:, week - 50], bounds)
    assert result.stock_replay.service == pytest.approx(0.95, abs=0.025)
    assert result.stock_replay.headline in str(result)
    assert result.to_dict()["stock_replay"]["periods"] == 10


def test_what_cannot_be_replayed_is_refused(shop, sales, items):
    model, rows = shop.model(total=True), shop.rows(sales)
    with pytest.raises(coverfit.TooFewRowsError, match="at least 4 weeks, and 3 are left"):
        coverfit.backtest(model, *rows, start=40 * 57, items=items)
    with pytest.raises(coverfit.CoverfitError, match="Name the products alike"):
        coverfit.backtest(model, *rows, items=items.with_columns(pl.col("sku") + "x"))
    with pytest.raises(coverfit.CoverfitError, match="Only a Forecaster"):
        coverfit.backtest(coverfit.BoundRegressor(time="week"), *rows, items=items)


def test_the_page_names_the_products_at_risk_and_with_stock_to_spare(shop, sales, items, tmp_path):
    X, y = shop.rows(sales)
    named = pl.col("sku").replace("s038", "<script>$x$")
    on_hand = np.r_[9000, np.full(37, np.nan), 7, np.nan]
    X, items = X.with_columns(named), items.with_columns(named)
    model = shop.model(total=True).fit(X, y)
    on_hand = np.where(np.isnan(on_hand), model.orders(X, y, items)["bound"], on_hand)
    path = tmp_path / "stock.html"
    found = report.write_forecast(model, X, y, path=path, items=items.with_columns(on_hand=on_hand))
    page = path.read_text("utf-8")
    text = html.unescape(re.sub("<[^>]*>", " ", page[page.index("<main>") :]))
    top, risk, spare = re.split("Products at risk|Stock to spare", text)
    assert found.stock_replay.headline in top
    assert found.stock_replay.service == pytest.approx(0.9, abs=0.06)
    short = re.search(r"1 product has .*<script>\$x\$\s+(\d+)\s+7\s", risk, re.DOTALL)[1]
    assert int(short) == pytest.approx(2 * sales[38].mean() - 7, rel=0.1)
    assert re.search(r"1 product has .*s000\s+8,99\d\s+9,000", spare, re.DOTALL)
    assert "<script" not in page
    assert not re.search(r"\b(rows?|labels?|series)\b", text)


def test_the_page_of_a_fill_rate_asks_for_no_cover_of_that_share(shop, tmp_path):
    X, y = shop.rows(np.random.default_rng(0).poisson(np.geomspace(20, 900, 8)[:, None], (8, 74)) * 1.0)
    model = shop.model(None, fill_rate=0.98, total=True).fit(X, y)
    items = X.select("sku").unique().with_columns(lead_time=2, on_hand=1)
    with pytest.raises(coverfit.TooFewRowsError):
        model.orders(X, y, items.with_columns(cover=0.98))
    report.write_forecast(model, X, y, path=tmp_path / "stock.html", items=items)
    assert "8 products have less on hand" in (tmp_path / "stock.html").read_text("utf-8")


@pytest.mark.parametrize("review", [1, 2])
def test_a_fill_rate_is_counted_with_the_sales_that_a_plain_loop_loses(shop, sales, review):
    model = shop.model(total=True, horizon=5).fit(*shop.rows(sales)).model_
    given = LongTable.of(*shop.rows(sales), None, model.reading)
    panel, leads = model.examples.read(model.reading.panel(given)), np.arange(40) % 4
    series, origins = np.divmod(np.arange(40 * 20), 20)
    past = Picks(series, 10 + review * origins, leads[series] + review)
    rows = model.forecasts(panel, given.table, past, spans=True)
    levels = np.random.default_rng(1).uniform(0.3, 1.5, len(series)) * rows.labels // 1
    levels[::20] = rows.labels[::20]  # the count knows of no loss before its first cycle
    lost = orders._FillRateCount(model, panel, past, rows, review).unmet(levels).reshape(40, 20)
    for each, (lead, level) in enumerate(zip(leads, levels.reshape(40, 20), strict=True)):
        demand, level = sales[each, 11 : 11 + 20 * review + lead], np.r_[level.repeat(review), np.zeros(lead)]
        assert lost[each, 1:].sum() == by_hand(demand, level, lead, 1, 0, review, level[0])[2]


def test_the_commands_replay_the_items(run, shop, sales, items, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = shop.rows(sales[:20, :40])
    X.with_columns(y).write_csv("sales.csv")
    items[:20].with_columns(on_hand=5).write_csv("items.csv")
    options = "-t units --time week --series sku --learner linear --review 2 --save m.coverfit"
    told = run(f"forecast sales.csv {options} --items items.csv --report page.html").stderr
    page = html.unescape((tmp_path / "page.html").read_text("utf-8"))
    assert re.search("At the same service.*", told)[0] in page and "an order every 2 weeks" in page
    assert (
        "cycles had no stock-out" in run("backtest m.coverfit sales.csv --items items.csv --start 0.8").stdout
    )
