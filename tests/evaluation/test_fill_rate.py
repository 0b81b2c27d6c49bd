"""Under a fill rate, every figure that is held against the promise is the met share of the demand."""

import numpy as np
import polars as pl
import pytest

import coverfit
from coverfit import BoundRegressor, CoverfitError, Forecaster, report
from coverfit.evaluation.coverage import Hits, coverage_of
from coverfit.evaluation.monitor import Monitor
from coverfit.evaluation.notebook import certificate_html
from coverfit.evaluation.verdict import Verdict
from coverfit.promise.bounds import finished
from coverfit.promise.calibration import calibrate
from coverfit.promise.certificate import certify
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows

RATE = 0.95


def sales(seed, rows=900):
    random = np.random.default_rng(seed)
    size, shop = random.uniform(2, 20, rows), random.choice(["east", "west"], rows)
    X = pl.DataFrame({"size": size, "shop": shop, "day": 200 * seed + np.arange(rows) // 10})
    return X, random.poisson(size * random.gamma(4, 0.25, rows)).astype(float)


def met(bounds, labels, weights=1):
    return (np.minimum(bounds, labels) * weights).sum() / (labels * weights).sum()


@pytest.fixture(scope="module")
def model():
    return BoundRegressor(fill_rate=RATE, by="shop", time="day", learner="linear").fit(*sales(0, 2000))


@pytest.mark.parametrize("weighted", [False, True])
def test_check_and_evaluate_measure_the_demand_met(model, weighted):
    X, y = sales(1)
    weights = np.linspace(1, 3, len(y)) if weighted else np.ones(len(y))
    bounds, found = model.predict(X), model.evaluate(X, y, weights if weighted else None)
    assert found.coverage == pytest.approx(met(bounds, y, weights))
    assert found.covered == (y <= bounds).sum() < (found.coverage - 0.05) * len(y)
    assert found.verdict.overall[0].coverage == pytest.approx(found.coverage)
    assert found.verdict.overall[0].demand == pytest.approx(y @ weights)
    for group in found.groups["shop"]:
        assert group.coverage == pytest.approx(met(bounds, y, weights * (X["shop"] == group.name).to_numpy()))
    first = np.arange(len(y)) < found.periods[0].rows
    assert found.periods[0].coverage == pytest.approx(met(bounds, y, weights * first))
    assert found.to_dict()["fill_rate"] and found.verdict.to_dict()["fill_rate"]
    assert f"{found.coverage:.1%} of the {'weighted ' * weighted}demand in 900 rows is met" in str(found)
    for text in (str(found), found._repr_html_(), certificate_html(model.certificate_)):
        assert "Demand met" in text and "overed" not in text


def test_rows_without_demand_tell_nothing_and_returns_are_refused(model, tmp_path):
    X, y = sales(1, 200)
    verdict = report.write_report(model, X, 0 * y, path=tmp_path / "page.html")
    assert verdict.status == "too few rows" and "no demand in the 200 rows" in str(verdict)
    assert model.evaluate(X, 0 * y).coverage_range == (0, 1)
    assert model.check_batches([(X, 0 * y), (X, y)]).overall[0].coverage == pytest.approx(
        met(model.predict(X), y)
    )
    east = model.evaluate(X, y * (X["shop"] == "west").to_numpy()).groups["shop"][0]
    assert (east.low, east.high) == (0, 1)
    for method in (model.check, model.evaluate):
        with pytest.raises(CoverfitError, match="none may be negative"):
            method(X, y - 5)


def demand(random, rows):
    """Raw bounds and labels of items whose sizes differ much."""
    size = random.lognormal(0, 1, rows)
    return Rows(1.5 * size[:, None, None], size * random.gamma(2, 0.5, rows))


def test_a_range_holds_the_true_fill_rate_and_is_narrower_than_one_for_whole_misses():
    random = np.random.default_rng(0)
    many, held, widths = demand(random, 1_000_000), [], []
    truth = met(many.bounds.ravel(), many.labels)
    for _ in range(300):
        rows = demand(random, 2000)
        parts = np.minimum(rows.bounds.ravel() / rows.labels, 1)
        found = coverage_of(Hits(parts == 1, rows.labels, None, parts), "")
        whole = coverage_of(Hits(random.random(2000) < truth, rows.labels), "")
        held.append(found.low <= truth <= found.high)
        widths.append((found.high - found.low) / (whole.high - whole.low))
    assert np.mean(held) >= 0.94 and np.mean(widths) < 0.8


def test_check_seldom_raises_a_false_alarm_and_catches_a_doubled_shortfall():
    promise, random = Promise.of().of_units(RATE, None), np.random.default_rng(0)
    many, growths = demand(random, 100_000), np.linspace(1, 2, 101)
    alarms = {"sound": 0, "doubled": 0}
    for _ in range(60):
        counted = demand(random, 4000)
        found = calibrate(promise, [counted])
        certificate = certify(found, [finished(promise, counted, found.offsets)])
        bounds = finished(promise, many, found.offsets).bounds.ravel()
        doubling = next(each for each in growths[::2] if met(bounds, each * many.labels) <= 2 * RATE - 1)
        for kind, growth in (("sound", 1), ("doubled", doubling)):
            rows, monitor = finished(promise, demand(random, 4000), found.offsets), Monitor(certificate)
            monitor.add(rows._replace(labels=growth * rows.labels), {})
            alarms[kind] += Verdict(monitor.findings()).status == "broken"
    assert alarms["sound"] <= 3 and alarms["doubled"] >= 42


def test_the_backtest_measures_the_demand_met(model):
    X, y = sales(0, 2000)
    y = y * (X["day"] < 180).to_numpy()
    found = coverfit.backtest(model, X, y, every=20, update=20)
    later = np.isfinite(found.bounds)
    assert found.overall[0].coverage == pytest.approx(met(found.bounds[later], y[later]))
    assert found.overall[0].fixed_coverage == pytest.approx(met(found.fixed_bounds[later], y[later]))
    assert found.periods[-1].coverage == 1
    assert "of the demand met for a promise of 95%" in str(found) and found.to_dict()["fill_rate"]
    with pytest.raises(CoverfitError, match="takes no fill_rate"):
        coverfit.compare(model, X, y)


def test_the_pages_speak_of_the_demand_met(model, tmp_path):
    report.write_report(model, *sales(1), path=tmp_path / "page.html")
    week, item = np.divmod(np.arange(800), 8)
    X, y = pl.DataFrame({"week": week, "item": item}), np.random.default_rng(0).poisson(3 + item)
    forecaster = Forecaster(fill_rate=RATE, time="week", series="item", learner="linear").fit(X, y)
    found = report.write_forecast(forecaster, X, y, path=tmp_path / "forecast.html")
    assert found.overall[0].coverage == pytest.approx(met(found.bounds.ravel(), found.outcomes))
    assert found.verdict.overall[0].coverage == pytest.approx(found.overall[0].coverage)
    for name, title in (("page.html", "Demand met by shop"), ("forecast.html", "Demand met by step")):
        page = (tmp_path / name).read_text()
        assert title in page and "What each share costs" in page
        assert "Coverage" not in page and ">Covered" not in page


@pytest.mark.parametrize("promise", [{"fill_rate": RATE}, {"cover": 0.93}])
def test_the_tradeoff_marks_the_models_own_promise(promise):
    X, y = sales(0)
    fitted = BoundRegressor(**promise, holds_on="training", loss="padding", learner="linear").fit(X, y)
    curve, mark = report.plot_tradeoff(fitted).lines
    assert list(curve.get_ydata()) == fitted.tradeoff()["loss"].to_list()
    assert mark.get_ydata() == pytest.approx([fitted.evaluate(X, y).loss], rel=1e-3)
