import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from coverfit.adjustments.tracking import Tracker
from coverfit.promise.bounds import covers, finish
from coverfit.promise.calibration import calibrate
from coverfit.promise.grid import Grid
from coverfit.promise.link import LOG
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows

NORMAL = stats.norm.ppf(np.random.default_rng(0).permutation(np.arange(1, 2000)) / 2000)


def rows_of(promise, labels, groups=None, weights=None):
    return Rows(np.zeros((len(labels), *promise.shape)), labels, groups, weights)


def started(promise, labels=NORMAL, groups=None):
    rows = rows_of(promise, labels, groups)
    return Tracker.start(calibrate(promise, [rows], [] if groups is None else list(groups.max(0) + 1)), rows)


def served(promise, tracker, labels, batch, delay=0, **more):
    rows, starts = rows_of(promise, labels, **more), np.arange(0, len(labels), batch)
    offsets, counted = np.empty((len(labels), promise.shape[1])), 0
    for start in starts:
        if (known := start - delay * batch) > counted:
            tracker, counted = tracker.after(promise, rows.take(slice(counted, known))), known
        offsets[start : start + batch] = tracker.offsets.of_rows(
            rows.take(slice(start, start + batch)).groups
        )
    return finish(promise, rows.bounds, offsets)


def noise(rows):
    return np.random.default_rng(1).normal(size=rows)


@pytest.mark.parametrize(("batch", "batches"), [(1, 1500), (30, 300), (1000, 50), (100_000, 3)])
def test_updating_without_drift_costs_under_3_percent(batch, batches):
    bounds = served(Promise(), started(Promise()), noise(batch * batches), batch)
    assert stats.norm.cdf(bounds).mean() == pytest.approx(0.9, abs=0.02)
    assert np.mean(1 + bounds**2) < 1.03 * (1 + stats.norm.ppf(0.9) ** 2)


@pytest.mark.parametrize(
    "drift",
    [
        lambda errors, along: errors + 8 * along,
        lambda errors, along: errors - 5 * (along > 0.1),
        lambda errors, along: errors * (1 + 20 * along),
        lambda errors, along: errors + np.sin(30 * along),
    ],
    ids=["trend", "fall", "growing noise", "seasons"],
)
def test_the_share_is_kept_under_drift(drift):
    labels = drift(noise(15_000), np.linspace(0, 1, 15_000))
    bounds = served(Promise(), started(Promise()), labels, 50)
    assert np.mean(bounds[:, 0, 0] >= labels) == pytest.approx(0.9, abs=0.01)


def test_single_rows_follow_a_jump():
    bounds = served(Promise(), started(Promise()), noise(1200) + 3, 1)
    assert stats.norm.cdf(bounds[600:] - 3).mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("delay", [0, 5, 60])
def test_late_outcomes_do_not_make_the_offset_swing(delay):
    bounds = served(Promise(), started(Promise()), noise(20_000) + 3, 100, delay)
    right = 3 + stats.norm.ppf(0.9)
    assert bounds.max() < right + 0.8
    assert np.abs(bounds[-5000:] - right).max() < 0.3


def test_a_huge_batch_does_not_overshoot():
    tracker = started(Promise()).after(Promise(), rows_of(Promise(), noise(100_000) + 1))
    assert stats.norm.cdf(tracker.offsets.of_rows(None) - 1).item() == pytest.approx(0.9, abs=0.03)


def test_a_wild_label_moves_the_offset_little():
    labels = noise(2000)
    wild = np.where(np.arange(2000) == 70, 1e12, labels)
    calm, hit = (served(Promise(), started(Promise(), np.r_[NORMAL, 1e12]), y, 50) for y in (labels, wild))
    assert np.abs(hit - calm).max() < 0.1


@pytest.mark.parametrize(
    "promise",
    [
        Promise((0.99,), side="lower"),
        Promise((0.5, 0.8, 0.95), side="both"),
        Promise((0.6, 0.9), grid=Grid.of(0.1, (0, None))),
        Promise(link=LOG),
    ],
    ids=["lower", "intervals", "rounded and limited", "relative"],
)
def test_every_kind_of_promise_is_tracked(promise):
    shape = np.exp if promise.link.is_log else np.asarray
    labels = shape(noise(20_000) * np.linspace(1, 3, 20_000))
    bounds = served(promise, started(promise, shape(NORMAL)), labels, 200)
    assert covers(promise, bounds, labels).mean(0) == pytest.approx(promise.shares, abs=0.012)
    assert (np.diff(bounds * np.array(promise.signs)[:, None], axis=2) >= 0).all()


def test_tied_labels_keep_their_bound():
    random = np.random.default_rng(0)
    tracker = started(Promise(), random.poisson(2, 2000) * 1.0)
    bounds = served(Promise(), tracker, random.poisson(2, 100_000) * 1.0, 2000)
    assert bounds == pytest.approx(stats.poisson(2).ppf(0.9))
    assert bounds.min() >= stats.poisson(2).ppf(0.9)


@pytest.mark.parametrize("beyond", [-9.0, 9.0])
def test_a_long_stay_at_a_limit_is_soon_forgotten(beyond):
    promise = Promise().within((-4.0, 4.0))
    labels = np.r_[np.full(20_000, beyond), noise(10_000)]
    bounds = served(promise, started(promise), labels, 100)
    assert stats.norm.cdf(bounds[-3000:]).mean() == pytest.approx(0.9, abs=0.03)


def test_each_group_follows_its_own_drift_and_the_rest_their_pool():
    promise = Promise(by=("shop",))
    tracker = started(promise, groups=np.r_[np.arange(1996) % 2, 2, 2, 2][:, None])
    groups = np.resize([0, 1, 2, -1], 40_000)
    labels = noise(40_000) + np.array([0, -3, 2, 2])[groups]
    covered = served(promise, tracker, labels, 400, groups=groups[:, None])[:, 0, 0] >= labels
    assert covered[20_000:].reshape(-1, 4).mean(0) == pytest.approx([0.9] * 4, abs=0.015)
    alone = tracker.after(promise, rows_of(promise, labels[:500] + 5, np.ones((500, 1), int)))
    assert alone.offsets.tables[0][0] == tracker.offsets.tables[0][0]


def test_several_columns_keep_every_promise():
    promise, random = Promise(by=("shop", "van")), np.random.default_rng(0)
    tracker, groups = (
        started(promise, groups=random.integers(0, 2, (1999, 2))),
        random.integers(0, 2, (20_000, 2)),
    )
    labels = noise(20_000) + groups @ [2.0, 1.0]
    covered = served(promise, tracker, labels, 200, groups=groups)[:, 0, 0] >= labels
    assert min(covered[column == value].mean() for column in groups.T for value in (0, 1)) > 0.89


def test_weights_decide_the_share_and_their_unit_does_not():
    weights = np.resize([1.0, 5.0], 20_000)
    labels = noise(20_000) + (weights > 1)
    light, heavy = (
        served(Promise(), started(Promise()), labels, 200, weights=weights * by) for by in (1, 50)
    )
    assert np.average(light[:, 0, 0] >= labels, weights=weights) == pytest.approx(0.9, abs=0.01)
    assert heavy == pytest.approx(light)


@settings(max_examples=10)
@given(power=st.integers(-20, 20), batch=st.integers(20, 300))
def test_offsets_scale_with_the_labels(power, batch):
    labels, scale = noise(600) + 1, 2.0**power
    plain, scaled = (
        served(Promise(), started(Promise(), NORMAL * by), labels * by, batch) for by in (1, scale)
    )
    assert scaled / scale == pytest.approx(plain)
