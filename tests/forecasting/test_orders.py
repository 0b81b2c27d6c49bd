import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import coverfit
from coverfit import CoverfitError, CoverfitWarning, TooFewRowsError
from coverfit.forecasting.orders import order_sizes
from coverfit.studies.stock_replay import Terms, simulate

PRODUCTS, WEEKS = 150, 150
MEANS, LEAD_TIMES = np.resize([3.0, 10.0, 30.0], PRODUCTS), np.resize([0, 1, 2, 2], PRODUCTS)
SKUS = [f"s{each:03}" for each in range(PRODUCTS)]
ITEMS = pl.DataFrame({"sku": SKUS, "lead_time": LEAD_TIMES, "on_hand": 10})
FORECAST = "forecast sales.csv -t units --time week --series sku --learner linear --season 1"


class Poisson:
    values = np.random.default_rng(0).poisson(MEANS[:, None], (PRODUCTS, WEEKS)).astype(float)

    @staticmethod
    def total(weeks):
        return stats.poisson(MEANS * weeks)


class Normal:
    values = np.random.default_rng(1).normal(MEANS[:, None], MEANS[:, None] / 5, (PRODUCTS, WEEKS)).clip(0)

    @staticmethod
    def total(weeks):
        return stats.norm(MEANS * weeks, MEANS / 5 * np.sqrt(weeks) + 1e-9)


def fill_rate(truth, levels, review, among=slice(None)):
    """Of these levels on new demand, with lost sales."""
    demand = truth.total(1).rvs((2000, PRODUCTS), random_state=0).T.astype(float)
    terms = Terms(LEAD_TIMES, np.zeros(PRODUCTS), np.zeros(PRODUCTS), review)
    found = simulate(demand, np.broadcast_to(levels[:, None], demand.shape), terms, levels)
    return 1 - found.lost[among].sum() / found.demand[among].sum()


@pytest.fixture(scope="module")
def fits(shop):
    def fit(truth):
        X, y = shop.rows(truth.values)
        return shop.model(0.95, horizon=4, total=True, season=1).fit(X, y), X, y

    return {truth: fit(truth) for truth in (Poisson, Normal)}


@pytest.fixture
def orders(fits):
    model, X, y = fits[Poisson]
    return lambda items=ITEMS, **settings: model.orders(X, y, items, **settings)


@pytest.mark.parametrize("review", [1, 2])
@pytest.mark.parametrize("truth", [Poisson, Normal])
def test_levels_agree_with_closed_forms(fits, truth, review):
    (model, X, y), total = fits[truth], truth.total(LEAD_TIMES + review)
    for share in (0.8, 0.95):
        found = model.orders(X, y, ITEMS.with_columns(cover=share), review=review)
        assert total.cdf(found["bound"]).mean() == pytest.approx(share, abs=0.15 * (1 - share) + 0.005)
        assert found["bound"].sum() == pytest.approx(total.ppf(share).sum(), rel=0.025)
    assert found["expected"].sum() == pytest.approx(total.mean().sum(), rel=0.02)
    for share in (0.9, 0.98):
        levels = model.orders(X, y, ITEMS.with_columns(fill_rate=share), review=review)["bound"].to_numpy()
        assert fill_rate(truth, levels, review) == pytest.approx(share, abs=0.15 * (1 - share) + 0.003)


def test_a_fitted_fill_rate_is_that_of_the_policy_in_each_group(shop):
    slow = MEANS == 3
    X, y = shop.rows(Poisson.values, slow=np.repeat(slow[:, None], WEEKS, 1))
    model = shop.model(None, fill_rate=0.95, total=True, season=1, by="slow").fit(X, y)
    levels = model.orders(X, y, ITEMS)["bound"].to_numpy()
    assert [fill_rate(Poisson, levels, 1, among) for among in (slow, ~slow)] == pytest.approx(
        [0.95, 0.95], abs=0.015
    )


def test_a_fill_rate_is_counted_on_outcomes_that_the_learner_has_not_seen(fits, shop, tmp_path):
    model, items = fits[Poisson][0], ITEMS.with_columns(fill_rate=0.98)
    model.save(tmp_path / "m.coverfit")
    X, y = shop.rows(Poisson.values)
    assert coverfit.load(tmp_path / "m.coverfit").orders(X, y, items).equals(model.orders(X, y, items))
    with pytest.raises(TooFewRowsError, match=r"at least 49 past cycles.*has 0"):
        model.orders(X.filter(latest := X["week"] == X["week"].max()), y.filter(latest), items)


def test_sold_out_weeks_do_not_flatter_a_fill_rate(fits, shop):
    shelves = np.random.default_rng(2).poisson(1.4 * MEANS[:, None], Poisson.values.shape)
    shelves[:, -15:] = 1000  # the coming cycle's baseline is that of whole sales
    X, y = shop.rows(np.minimum(Poisson.values, shelves))
    items, model = ITEMS.with_columns(fill_rate=0.98), fits[Poisson][0]
    levels = model.orders(X, y, items, censored=(Poisson.values >= shelves).ravel())["bound"].to_numpy()
    assert fill_rate(Poisson, levels, 1) >= 0.975 and levels.sum() > model.orders(X, y, items)["bound"].sum()


def test_a_level_is_the_bound_of_its_cycle_at_its_own_share_in_the_order_of_the_items(fits, orders):
    model, X, y = fits[Poisson]
    shares = np.resize([np.nan, 0.6, 0.99, 0.6, 0.6], PRODUCTS)
    found = orders(ITEMS.with_columns(cover=shares).reverse()).reverse()
    steps = model.predict(X, y, cover=[0.95, 0.6, 0.99])[:, 3:].to_numpy().reshape(PRODUCTS, 4, 3)
    wanted = steps[np.arange(PRODUCTS), LEAD_TIMES, np.resize([0, 1, 2, 1, 1], PRODUCTS)]
    assert found.columns == ["sku", "expected", "bound", "order"] and found["sku"].to_list() == SKUS
    assert found["bound"].to_list() == wanted.tolist()
    assert found["order"].to_list() == np.maximum(wanted - 10, 0).tolist()


def test_an_order_is_the_least_that_a_search_finds():
    cases = np.array(list(itertools.product(range(14), (0, 5), (0, 3), (1, 4, 6), (0, 1, 8, 9))))
    least = [
        next(
            order
            for order in range(0, 40, pack)
            if on_hand + on_order + order >= level and (order == 0 or order >= minimum)
        )
        for level, on_hand, on_order, pack, minimum in cases
    ]
    assert order_sizes(*cases.T).tolist() == least
    assert (order_sizes(*cases.T / 10) * 10).round(6).tolist() == least
    assert order_sizes(np.array([7.25, 2.5, 1.0]), 2.0, minimum=1.0).tolist() == [5.25, 1, 0]


def test_products_on_one_side_only_are_named(fits, shop):
    values = Poisson.values.copy()
    values[2, 100:] = np.nan
    items = pl.DataFrame({"sku": ["new", *SKUS[1:]], "lead_time": 1, "on_hand": 0})
    with pytest.warns(CoverfitWarning) as told:
        found = fits[Poisson][0].orders(*shop.rows(values), items)
    said = " ".join(str(each.message) for each in told)
    assert all(words in said for words in ("in items: 's000'", "in the history: 'new'", "periods: 's002'"))
    assert found["order"].is_null().arg_true().to_list() == [0, 2] and len(found) == PRODUCTS


def test_pandas_gives_pandas_and_one_series_needs_no_name(shop):
    X = pd.DataFrame({"week": range(WEEKS)})
    model = coverfit.Forecaster(time="week", learner="linear").fit(X, Poisson.values[1])
    found = model.orders(X, Poisson.values[1], {"lead_time": 0, "on_hand": 1.5, "pack": 6})
    assert isinstance(found, pd.DataFrame) and found["order"].tolist() in ([12], [18])
    with pytest.raises(CoverfitError, match=r"single periods\. Fit it with horizon=3 and total=True"):
        model.orders(X, Poisson.values[1], {"lead_time": 2, "on_hand": 0})


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [
        ("lead_time", 4, "make 5 weeks.*up to 4 weeks. Fit it with horizon=5"),
        ("lead_time", 1.5, "Row 3 of items.*'lead_time' 1.5. Give it in whole periods"),
        ("lead_time", -1, "Row 3 .*'lead_time' -1"),
        ("on_hand", None, "Row 3 .*'on_hand' empty"),
        ("on_order", np.inf, "Row 3 .*'on_order' inf"),
        ("pack", 0, "'pack' 0.*Write 1"),
        ("cover", 95, "'cover' 95. Give a share"),
        ("fill_rate", 0.9, "Row 3 .*Keep one of the two"),
        ("sku", "s001", "Rows 1 and 3 of items .*same product"),
        ("sku", None, "Row 3 .*'sku' empty"),
    ],
)
def test_bad_items_are_refused_by_row(orders, column, value, words):
    items = ITEMS.with_columns(on_order=0, pack=1, cover=0.9, fill_rate=None).to_dict(as_series=False)
    items[column][3] = value
    with pytest.raises(CoverfitError, match=words):
        orders(items)


def test_other_mistakes_are_named(orders):
    for items, review, words in [
        (ITEMS, 0, "review must be"),
        (ITEMS.drop("on_hand"), 1, "'on_hand'"),
        (ITEMS.with_columns(sku="x" + pl.col("sku")), 1, "such as 'xs000'.*The history has 's000'"),
    ]:
        with pytest.raises(CoverfitError, match=words):
            orders(items, review=review)
    with pytest.warns(CoverfitWarning, match="'On order' is not read"):
        orders(ITEMS.with_columns(**{"On order": 5}))


@pytest.fixture
def files(shop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = shop.rows(Poisson.values[:12, :80])
    X.with_columns(y, pl.col("sku").str.strip_prefix("s")).write_csv("sales.csv")

    def write(header="SKU;Name;Lead time (weeks);On hand;On order;Pack size;MOQ;Cover", changed=""):
        rows = [f"{each:03};=tea;{each % 3};2,5;1;6;{each};{'99%' * (each == 8)}" for each in range(12)]
        rows[1] = changed or rows[1]
        Path("items.csv").write_text("\n".join([header, *rows]), "utf-8-sig")

    return write


def test_the_commands_read_the_items_as_they_are_saved(run, files):
    files(changed="077;new;1;0;0;1;0;")
    result = run(f"{FORECAST} --items items.csv --review 2 --censored false --save m.coverfit")
    assert "not in --items: '001'" in result.stderr and "not in the history: '077'" in result.stderr
    assert result.stdout.splitlines()[2] == "077;new;1;0;0;1;0;;;;"
    assert run("predict m.coverfit sales.csv --items items.csv").stdout == result.stdout

    run("predict m.coverfit sales.csv --items items.csv -o orders.xlsx")
    found, model = pl.read_excel("orders.xlsx"), coverfit.load("m.coverfit")
    sales, places = pl.read_csv("sales.csv", schema_overrides={"sku": str, "week": pl.Date}), np.arange(12)
    items = {"sku": [f"{each:03}" for each in places], "lead_time": places % 3, "on_hand": [2.5] * 12}
    items |= {"on_order": [1] * 12, "pack": [6] * 12, "minimum": places}
    wanted = model.orders(
        sales[:, :2], sales["units"], items | {"cover": [0.9] * 8 + [0.99] + [0.9] * 3}, review=2
    )
    assert model.horizon == 4 and found["SKU"][7] == "007" and found["Name"][7] == "=tea"
    assert found["order"][2:].to_list() == wanted["order"][2:].to_list()
    # Last week's orders serve as this week's items.
    again = run("predict m.coverfit sales.csv --items orders.xlsx").stdout.splitlines()
    assert again[0].endswith("Cover,expected,bound,order") and again[8].endswith(f",{found['order'][7]:.0f}")


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"changed": "000;tea;1;0;0;1;0;"}, "", "Rows 2 and 3 of items.csv are for the same product"),
        ({"changed": "001;tea;1;-4;0;1;0;"}, "", "Row 3 of items.csv has 'on_hand' -4"),
        ({"changed": "001;tea;;4;0;1;0;"}, "", "Row 3 of items.csv has 'lead_time' empty"),
        ({"changed": "001;tea;1;many;0;1;0;"}, "", "row 3"),
        ({"header": "sku;a;Lead time (days);On hand;b;c;d;e"}, "", "in 'days', and the history is in weeks"),
        ({"header": "sku;a;Lead time;On hand;Stock;c;d;e"}, "", "could each mean 'on_hand'"),
        ({"header": "sku;a;Lead time;b;c;d;e;f"}, "", "no column 'on_hand'"),
        ({}, "--review 0", "--review must be"),
        ({}, "-o items.csv", "items.csv"),
    ],
)
def test_the_command_refuses_bad_items(run, files, changes, options, words):
    files(**changes)
    assert words in run(f"{FORECAST} --items items.csv {options}", 2).stderr
