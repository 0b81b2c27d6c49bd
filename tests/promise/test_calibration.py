import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import stats

from coverfit.errors import CoverfitError, InfeasibleError, TooFewRowsError
from coverfit.promise.bounds import finish
from coverfit.promise.calibration import Placement, calibrate
from coverfit.promise.certificate import certify
from coverfit.promise.grid import Grid
from coverfit.promise.link import LOG, Link
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.storage.records import from_record, to_record


def run(promise, labels, raw=None, groups=None, weights=None, loss=None, pieces=1):
    labels = np.asarray(labels, float)
    raw = np.zeros((len(labels), *promise.shape)) if raw is None else raw
    sizes = [] if groups is None else groups.max(0) + 1
    rows = Rows(raw, labels, groups, weights)
    batches = [
        Rows(*(None if column is None else column[piece] for column in rows))
        for piece in np.array_split(np.arange(len(labels)), pieces)
    ]
    calibration = calibrate(promise, batches, list(sizes), Placement(loss=loss))
    bounds = finish(promise, raw, calibration.offsets.of_rows(groups))
    names = [[str(code) for code in range(size)] for size in sizes]
    return bounds, certify(calibration, [rows._replace(bounds=bounds)], names), calibration.offsets


def inside(side, bounds, labels):
    above = side == "lower" or bounds[:, -1] >= labels
    return above & (side == "upper" or bounds[:, 0] <= labels)


quarters = st.integers(-12, 12).map(lambda n: n / 4)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(quarters, quarters, quarters), min_size=1, max_size=12),
    st.sampled_from(["upper", "lower", "both"]),
    st.lists(st.integers(1, 99), min_size=1, max_size=3, unique=True),
    st.sampled_from([None, 0.5, 2]),
    st.sampled_from([None, (-2, None), (-2, 2)]),
    st.sampled_from(["training", "new"]),
)
def test_the_count_is_the_least_reachable_one_at_or_above_the_rank(
    rows, side, percents, step, limits, holds_on
):
    table = np.array(rows)
    labels = table[:, 0]
    promise = Promise.of([p / 100 for p in percents], None, side, holds_on).with_values(Grid.of(step, limits))
    raw = np.repeat(table[:, 1 : 1 + promise.shape[0], None], len(percents), 2)
    raw = raw + np.arange(len(percents)) * table[:, 2, None, None]
    ranks = [math.ceil(Fraction(p, 100) * (len(rows) + (holds_on == "new"))) for p in sorted(percents)]
    assume(ranks[-1] <= len(rows))
    try:
        bounds, certificate, offsets = run(promise, labels, raw)
    except InfeasibleError:
        widest = finish(promise, raw, np.full((1, len(percents)), 99.0))
        assert inside(side, widest[..., -1], labels).sum() < ranks[-1]
        return
    for share, (rank, tally) in enumerate(zip(ranks, certificate.overall, strict=True)):
        trials = np.tile(offsets.tables[0][0], (128 * len(rows), 1))  # each offset, on a copy of the rows
        trials[:, share] = np.repeat(np.arange(-16, 16, 0.25) + 0.01, len(rows))
        tried = finish(promise, np.tile(raw, (128, 1, 1)), trials)[..., share]
        reachable = inside(side, tried, np.tile(labels, 128)).reshape(128, -1).sum(1)
        count = inside(side, bounds[..., share], labels).sum()
        assert count == tally.covered == min(n for n in reachable if n >= rank)
        assert (tally.required, tally.tied) == (rank, count > rank)
    for end, sign in enumerate(promise.signs):
        assert (sign * np.diff(bounds[:, end]) >= 0).all()
    assert (bounds[:, 0] <= bounds[:, -1]).all()
    assert (promise.grid.limits[0] <= bounds).all() and (bounds <= promise.grid.limits[1]).all()
    assert step is None or (bounds % step == 0).all()


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("origin", [0.0, 1e8])
def test_the_count_survives_rounding_noise_in_the_predictions(scale, origin):
    random = np.random.default_rng(0)
    labels, raw = (origin + random.normal(size=(2, 200))) * scale
    promise = Promise.of(count=137, holds_on="training")
    _, _, offsets = run(promise, labels, raw[:, None, None])
    for wobble in (1 - 1e-15, 1 + 1e-15):
        assert (
            finish(promise, raw[:, None, None] * wobble, offsets.of_rows(None)).ravel() >= labels
        ).sum() == 137


def test_needs_that_only_rounding_tells_apart_are_ties():
    raw = np.array([0, 1e-16, 0, 0])[:, None, None]
    _, certificate, _ = run(Promise.of(count=2, holds_on="training"), [0.5, 0.5, 0, 9], raw)
    assert (certificate.covered, certificate.tied) == (3, True)
    assert "Ties decide" in str(certificate)


@pytest.mark.parametrize(("count", "best"), [(1, 1.0), (2, 4.0), (3, 11.0)])
def test_a_training_offset_has_the_least_loss_among_those_with_its_count(count, best):
    def squared(bounds, labels):
        return (bounds[:, 0] - labels[:, None]) ** 2

    bounds, _, _ = run(Promise.of(count=count, holds_on="training"), [0, 1, 11], loss=squared)
    assert bounds[0, 0, 0] == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize(("rows", "share"), [(10, 0.9), (10, 0.5), (15, 0.8), (25, 0.9), (12, 0.1)])
@pytest.mark.parametrize("side", ["upper", "lower", "both"])
def test_mean_coverage_of_new_rows_is_the_share_and_little_more(rows, share, side):
    random, promise = np.random.default_rng(1), Promise.of(share, side=side)
    coverage = []
    for _ in range(400):
        bounds = run(promise, random.uniform(-1, 1, rows))[0][0, :, 0]
        coverage.append(((1 if side == "lower" else bounds[-1]) - (-1 if side == "upper" else bounds[0])) / 2)
    error = 3 * stats.sem(coverage)
    assert share - error <= np.mean(coverage) <= share + 1 / (rows + 1) + error


def test_confidence_holds_in_all_groups_and_shares_at_once():
    random = np.random.default_rng(2)
    groups = np.repeat([0, 1, 2], [400, 150, 60])[:, None]
    spread = np.array([1.0, 3, 20])

    def share_of_sound_models(confidence):
        promise = Promise.of([0.5, 0.9], confidence=confidence, by=("g",))
        sound = []
        for _ in range(200):
            offsets = run(promise, random.normal(size=610) * spread[groups[:, 0]], groups=groups)[2].tables[0]
            sound.append((stats.norm.cdf(offsets[:3] / spread[:, None]) >= [0.5, 0.9]).all())
        return np.mean(sound)

    assert share_of_sound_models(0.95) >= 0.95
    assert share_of_sound_models(None) < 0.3


def test_training_counts_are_exact_per_group_in_one_batch_or_many():
    random = np.random.default_rng(3)
    groups = random.permutation(np.repeat([0, 1, 2], [101, 30, 3]))[:, None]
    labels, promise = random.normal(size=134), Promise.of(0.7, holds_on="training", by=("g",))
    bounds, certificate, _ = run(promise, labels, groups=groups)
    assert np.bincount(groups[:, 0], bounds.ravel() >= labels).tolist() == [71, 21, 3]
    assert [tally.covered for tally in certificate.groups] == [71, 21, 3]
    assert np.array_equal(run(promise, labels, groups=groups, pieces=4)[0], bounds)
    assert from_record(to_record(certificate)) == certificate


def test_small_and_unseen_groups_take_the_larger_of_the_pool_and_all_rows():
    groups = np.repeat([0, 1], [1000, 3])[:, None]
    labels = np.r_[np.linspace(0, 1, 1000), 5, 6, 7]
    _, certificate, offsets = run(Promise.of(by=("shop",)), labels, groups=groups)
    assert offsets.of_rows(np.array([[0], [1], [-1]])).ravel() == pytest.approx([900 / 999, 7, 7])
    assert certificate.pooled == (("shop", "1"),)
    assert "pooled and without one: 1" in str(certificate)


def test_several_columns_keep_every_group():
    random = np.random.default_rng(4)
    groups = random.integers(0, 3, (600, 2))
    labels = random.normal(size=600) + groups.sum(1)
    bounds, _, _ = run(Promise.of(holds_on="training", by=("a", "b")), labels, groups=groups)
    for column in groups.T:
        assert (np.bincount(column, bounds.ravel() >= labels) / np.bincount(column) >= 0.9).all()


@given(st.lists(st.tuples(quarters, st.integers(1, 3)), min_size=1, max_size=10), st.integers(1, 99))
def test_whole_training_weights_equal_repeated_rows(rows, percent):
    labels, weights = np.array(rows).T
    promise = Promise.of(percent / 100, holds_on="training")
    weighted = run(promise, labels, weights=weights)
    repeated = run(promise, np.repeat(labels, weights.astype(int)))
    assert weighted[1] == repeated[1]
    assert weighted[0][0] == repeated[0][0]


def test_new_row_weights_leave_room_for_the_heaviest_row():
    labels, weights = np.arange(10.0), np.array([1.0] * 9 + [3])
    # Half of 12 + 3 is 7.5, which the eighth row reaches.
    assert run(Promise.of(0.5), labels, weights=weights)[0][0, 0, 0] == pytest.approx(7)
    assert run(Promise.of(0.5), labels, weights=np.full(10, 50.0))[1] == run(Promise.of(0.5), labels)[1]
    with pytest.raises(TooFewRowsError, match="weighs too much"):
        run(Promise.of(0.9), labels, weights=weights)
    with pytest.raises(CoverfitError, match="equal weight"):
        run(Promise.of(0.5, confidence=0.6), labels, weights=weights)


def test_rounded_bounds_are_clean_decimals():
    labels = np.arange(1, 20) / 10
    bounds, certificate, _ = run(Promise.of(count=3, holds_on="training").with_values(Grid(0.1)), labels)
    assert (bounds[0, 0, 0], certificate.covered) == (0.3, 3)


def test_a_limit_alone_can_keep_the_promise():
    raw = np.linspace(-1, 5, 100)[:, None, None]
    bounds, certificate, _ = run(Promise().within((0, np.inf)), [0] * 95 + [9] * 5, raw)
    assert bounds.max() < 1e-9 and bounds.min() == 0
    assert "A limit alone" in str(certificate)


def test_logarithmic_offsets_scale_the_bound():
    labels = np.geomspace(10, 1e6, 99)
    raw = np.log(labels) + np.linspace(-1, 1, 99)
    bounds, certificate, _ = run(Promise(side="lower", link=LOG), labels, raw[:, None, None])
    assert certificate.covered == 90
    assert np.ptp(bounds.ravel() / np.exp(raw)) < 1e-12


def test_what_cannot_be_counted_is_refused():
    with pytest.raises(TooFewRowsError, match="at least 9 calibration rows, but there are 6"):
        run(Promise.of(0.9), range(6))
    with pytest.raises(CoverfitError, match="between 1 and the number of rows, 6"):
        run(Promise.of(count=7, holds_on="training"), range(6))
    with pytest.raises(CoverfitError, match="NaN"):
        run(Promise.of(0.5), range(3), np.array([0, np.nan, 0])[:, None, None])


def test_a_recount_that_disagrees_raises():
    promise, labels = Promise.of(count=2, holds_on="training"), np.arange(4.0)
    calibration = calibrate(promise, [Rows(np.zeros((4, 1, 1)), labels)])
    for bound in (0.5, 2.5):
        with pytest.raises(InfeasibleError, match="recount"):
            certify(calibration, [Rows(np.full((4, 1, 1), bound), labels)])


def test_one_wild_bound_leaves_the_other_rows_alone():
    raw = np.r_[np.zeros(98), 1e36][:, None, None]
    bounds, certificate, _ = run(Promise.of(), range(99), raw)
    assert bounds[0, 0, 0] == pytest.approx(88) and not certificate.tied


def test_needs_closer_than_the_noise_do_not_chain_into_one_tie():
    labels, promise = 1000 + np.linspace(0, 0.5, 2000), Promise.of(count=1000, holds_on="training")
    offsets = calibrate(promise, [Rows(np.full((2000, 1, 1), 1000.0), labels)], [], Placement(2**-23)).offsets
    assert 1000 <= (1000 + offsets.of_rows(None)[0] >= labels).sum() <= 1002


@pytest.mark.parametrize("scale", [LOG, Link("asinh")])
@pytest.mark.parametrize("side", ["upper", "lower", "both"])
def test_a_step_above_the_small_labels_does_not_multiply_the_large_bounds(scale, side):
    levels = np.tile([1.0, 1000.0], 200)
    labels = levels * np.random.default_rng(0).lognormal(0, 0.1, 400)
    promise = Promise(side=side).with_values(Grid(50.0), scale)
    raw = np.repeat(scale.to_raw(levels)[:, None, None], promise.shape[0], 1)
    bounds, certificate, _ = run(promise, labels, raw)
    assert certificate.covered == inside(side, bounds[..., 0], labels).sum() >= 361
    assert not (bounds % 50).any() and np.abs(bounds[1] - 1000).max() <= 200
