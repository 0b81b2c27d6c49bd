import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from coverfit import BoundRegressor, CoverfitError
from coverfit.evaluation.clustering import Stretches, clustering_by_length
from coverfit.evaluation.monitor import Monitor, holm, tail
from coverfit.evaluation.verdict import Verdict
from coverfit.promise.bounds import finish
from coverfit.promise.calibration import calibrate
from coverfit.promise.certificate import certify
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows


def verdict_of(held_out, fresh, promise=None, groups=(None, None), weights=None):
    """Calibrate a constant bound on the labels `held_out`, and check it on `fresh` ones."""
    promise = promise or Promise()
    rows = [
        Rows(np.zeros((len(y), *promise.shape)), y, codes)
        for y, codes in zip((held_out, fresh), groups, strict=True)
    ]
    names = [list(map(str, range(size + 1))) for size in (groups[0].max(0) if promise.by else [])]
    calibration = calibrate(promise, rows[:1], list(map(len, names)))
    first, second = (
        part._replace(bounds=finish(promise, part.bounds, calibration.offsets.of_rows(part.groups)))
        for part in rows
    )
    monitor = Monitor(certify(calibration, [first], names))
    monitor.add(second._replace(weights=weights), {})
    return Verdict(monitor.findings())


def errors(random, rows, shared=0.0):
    days = np.repeat(random.normal(size=rows // 50), 50)
    return np.sqrt(shared) * days + np.sqrt(1 - shared) * random.normal(size=rows)


@settings(max_examples=40)
@given(rows=st.integers(1, 5000), draw=st.integers(20, 5000), rate=st.floats(0, 0.4))
def test_the_tail_is_the_beta_binomial_one(rows, draw, rate):
    misses = int(rate * rows)
    found = tail(np.array([misses / rows] * 2), rows, 0.1, np.array([draw, np.inf]))
    laws = stats.betabinom(rows, 0.1 * draw, 0.9 * draw), stats.binom(rows, 0.1)
    assert found == pytest.approx([law.sf(misses - 1) for law in laws], rel=1e-3, abs=1e-9)


def test_holm_stops_at_the_first_test_that_stands():
    assert holm(np.array([0.009, 0.006, 0.5])).tolist() == [True, True, False]
    assert not holm(np.array([0.008, 0.007, 0.009])).any()


@pytest.mark.parametrize(("calibration_rows", "shared"), [(50, 0), (1000, 0), (1000, 0.3)])
def test_false_alarms_stay_under_5_percent(calibration_rows, shared):
    random = np.random.default_rng(0)
    verdicts = [
        verdict_of(errors(random, calibration_rows), errors(random, 2000, shared)) for _ in range(200)
    ]
    assert np.mean([verdict.status == "broken" for verdict in verdicts]) <= 0.05
    assert np.mean([verdict.loose for verdict in verdicts]) <= 0.05


@pytest.mark.parametrize("columns", [1, 2])
def test_false_alarms_stay_under_5_percent_over_all_groups_and_shares(columns):
    random, promise = np.random.default_rng(0), Promise((0.5, 0.8, 0.9), by=("a", "b")[:columns])
    sizes = 1 / np.arange(1, 16)

    def verdict():
        groups = [random.choice(15, (3000, columns), p=sizes / sizes.sum()) for _ in range(2)]
        return verdict_of(errors(random, 3000), errors(random, 3000), promise, groups)

    assert np.mean([verdict().status == "broken" for _ in range(100)]) <= 0.05


def test_a_fall_to_80_percent_is_caught():
    random, shift = np.random.default_rng(0), stats.norm.ppf(0.9) - stats.norm.ppf(0.8)
    verdicts = [verdict_of(errors(random, 500), errors(random, 2000) + shift) for _ in range(100)]
    assert np.mean([verdict.status == "broken" for verdict in verdicts]) >= 0.9


def test_a_recent_break_is_not_taken_for_clustering():
    random = np.random.default_rng(0)
    assert (
        verdict_of(errors(random, 2000), errors(random, 2000) + 2 * (np.arange(2000) > 1300)).status
        == "broken"
    )


def test_few_rows_decide_only_when_they_are_damning():
    held_out = errors(np.random.default_rng(0), 1000)
    assert verdict_of(held_out, np.zeros(10)).status == "too few rows"
    assert verdict_of(held_out, np.full(10, 9.0)).status == "broken"


def test_loose_means_that_a_tighter_bound_would_do():
    random = np.random.default_rng(0)
    assert verdict_of(errors(random, 1000), errors(random, 2000) - 1).loose
    counts = [random.poisson(2, 5000) * 1.0 for _ in range(2)]
    assert not verdict_of(*counts).loose
    claims = [np.maximum(errors(random, 2000) - shift, 0) for shift in (1.5, 4)]
    assert not verdict_of(*claims, Promise().within((0.0, np.inf))).loose
    groups = [random.integers(0, 2, (5000, 2)) for _ in range(2)]
    verdict = verdict_of(
        *(errors(random, 5000) + codes @ [2, 2] for codes in groups), Promise(by=("a", "b")), groups
    )
    assert verdict.overall[0].coverage > 0.94
    assert not verdict.loose


def test_one_broken_group_breaks_the_promise_and_a_pooled_one_does_not():
    random, promise = np.random.default_rng(0), Promise((0.8, 0.9), by=("shop",))
    groups = [np.r_[np.arange(rows - few) % 10, [10] * few][:, None] for rows, few in ((5000, 3), (3000, 30))]
    held_out, fresh = errors(random, 5000), errors(random, 3000)
    assert verdict_of(held_out, fresh + 9 * (groups[1][:, 0] == 10), promise, groups).status == "holds"
    verdict = verdict_of(held_out, fresh + (groups[1][:, 0] == 4), promise, groups)
    assert {finding.group for finding in verdict.findings if finding.broken} - {None} == {"4"}
    assert "with shop 4" in str(verdict)


def test_weights_count():
    random = np.random.default_rng(0)
    held_out, heavy = errors(random, 2000), np.arange(4000) % 2
    fresh = errors(random, 4000) + np.where(heavy, 0.4, -2)
    assert verdict_of(held_out, fresh).status == "holds"
    assert verdict_of(held_out, fresh, weights=1 + 20.0 * heavy).status == "broken"


def test_whole_days_of_misses_count_as_single_rows():
    missed = np.repeat(np.random.default_rng(0).random(4000) < 0.1, 16)[:, None]
    assert clustering_by_length(missed)[8, 0] == pytest.approx(16, rel=0.25)
    assert (clustering_by_length(np.random.default_rng(0).permutation(missed)) == 1).all()


@settings(max_examples=25)
@given(places=st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=30), batch=st.integers(1, 9))
def test_a_timeline_does_not_depend_on_the_batches(places, batch):
    whole, parts, places = Stretches(1, 3), Stretches(1, 3), np.array(places)
    for timeline, size in ((whole, len(places)), (parts, batch)):
        for some in np.split(places, range(size, len(places), size)):
            timeline.add(some, np.zeros((len(some), 1), int), np.ones((len(some), 3)))
    assert np.array_equal(parts.sums, whole.sums)


def test_a_model_is_checked_before_and_after_updates(model, orders):
    def check(rows):
        return model.check(rows, rows["minutes"])

    assert check(orders[1000:1500]).status == "holds"
    assert check(orders[2400:]).status == "broken"
    for rows in orders[1500:2400].iter_slices(100):
        model.update(rows, rows["minutes"])
    verdict = check(orders[2400:])
    assert json.loads(json.dumps(verdict.to_dict(), allow_nan=False))["status"] == "holds"
    assert (
        verdict.overall[0].covered
        == (model.predict(orders[2400:]) >= orders[2400:]["minutes"].to_numpy()).sum()
    )
    assert check(orders[2300:]).seen_rows == 100


def test_batches_give_the_verdict_of_the_whole(fitted, orders):
    rows = orders[1000:].sample(fraction=1, shuffle=True, seed=0)
    batches = ((part, part["minutes"]) for part in rows.iter_slices(300))
    assert fitted.check_batches(batches) == fitted.check(rows, rows["minutes"])


@pytest.mark.parametrize("kind", [pl.Datetime, pl.String])
def test_misses_cluster_along_dates_that_are_not_features(orders, kind):
    model = BoundRegressor(learner="linear").fit(orders[:500].select("size"), orders[:500]["minutes"])
    stormy = pl.col("placed").dt.ordinal_day().is_between(30, 34)
    rows = orders[500:1500].with_columns(pl.col("minutes") + 9 * stormy, pl.col("placed").cast(kind))
    rows = rows.sample(fraction=1, shuffle=True, seed=0)
    assert model.check(rows.drop("placed"), rows["minutes"]).status == "broken"
    assert model.check(rows, rows["minutes"]).status != "broken"
    for weights in (None, np.arange(1000) % 3):
        assert model.evaluate(rows, rows["minutes"], weights).verdict == model.check(
            rows, rows["minutes"], weights
        )
    storm = rows.filter(pl.col("placed").cast(pl.String).str.starts_with("2024-02-01"))
    assert "only a few days" in str(model.check(storm, storm["minutes"]))


def test_a_training_count_has_no_verdict(orders):
    X, y = orders[:50].select("size"), orders[:50]["minutes"]
    with pytest.raises(CoverfitError, match="no promise to check"):
        BoundRegressor(holds_on="training", learner="linear").fit(X, y).check(X, y)


def test_a_batch_without_weight_changes_no_verdict(fitted, orders):
    rows, weights = orders[1000:1600], np.arange(600) // 300
    batches = [(rows[part], rows[part]["minutes"], weights[part]) for part in (slice(300), slice(300, None))]
    assert fitted.check_batches(batches) == fitted.check(rows, rows["minutes"], weights)
