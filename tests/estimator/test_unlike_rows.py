"""Subjects, copies, gaps and small tables keep the promise on fresh rows."""

import warnings

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from torch import nn

import coverfit
from coverfit import BoundRegressor, CoverfitError, CoverfitWarning, TooFewRowsError
from coverfit.adjustments.unlike_rows import Later
from coverfit.frames.tables import as_table
from coverfit.threads import meanwhile


class Level(nn.Module):
    def forward(self, inputs):
        return inputs.new_zeros(len(inputs))


def plain(rows, seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.random((rows, 3)), columns=list("abc"))
    return X, (10 + 10 * X.a + (0.5 + 2 * X.b) * random.normal(size=rows)).to_numpy()


def visits(who, seed=0, jitter=0.0):
    people, random = np.random.default_rng(99), np.random.default_rng(seed)
    traits, effects = people.random((2000, 4)), 3 * people.normal(size=2000)
    X = pd.DataFrame(traits[who] + jitter * random.normal(size=(len(who), 4)), columns=list("abcd"))
    return X.assign(patient=who, hour=random.random(len(who))), effects[who] + 0.5 * random.normal(
        size=len(who)
    )


def coverage(model, X, y):
    with warnings.catch_warnings(action="ignore"):
        return model.evaluate(X, y).coverage


def interval(**parameters):
    return BoundRegressor(side="both", **{"learner": "trees"} | parameters)


KNOWN, NEW = np.arange(1500) // 10, np.arange(150, 2000)


@pytest.mark.parametrize("hidden", [[], ["patient"], list("abcd")], ids=["both", "traits", "ID"])
def test_new_subjects_get_the_share_and_known_ones_a_tighter_bound(tmp_path, hidden):
    (X, y), known, new = (
        (X.drop(columns=hidden), y) for X, y in (visits(KNOWN), visits(KNOWN, 1), visits(NEW, 2))
    )
    interval().fit(X, y).save(tmp_path / "model")
    model = coverfit.load(tmp_path / "model")
    assert 0.86 < coverage(model, *known) < 0.94 and 0.86 < coverage(model, *new) < 0.975
    assert "150 subjects" in str(model.certificate_)
    both = pd.concat([known[0], new[0]])
    assert np.mean(model.diagnose(both) == np.repeat(["ordinary", "new subject"], [1500, len(NEW)])) > 0.97
    with warnings.catch_warnings(action="ignore"):
        bounds = model.predict(both)
    assert np.diff(bounds[:1500]).mean() < 0.6 * np.diff(bounds[1500:]).mean()
    model.export(tmp_path / "model.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {name: both[name].to_numpy(float) for name in both}
    )
    np.testing.assert_allclose(exported[0], bounds, atol=1e-9)


def test_many_small_subjects_show_what_a_new_one_needs():
    X, y = visits(np.random.default_rng(0).integers(0, 1700, 3000))
    model = interval(learner=KNeighborsRegressor(1), calibration_size=0.3).fit(X[list("abcd")], y)
    assert 0.85 < coverage(model, *visits(np.arange(1700, 2000), 1)) < 0.96


def test_a_few_numbered_subjects_give_new_ones_the_share():
    found = []
    for first in range(0, 100, 25):
        X, y = visits(first + np.arange(750) // 30)
        model = interval(learner="trees").fit(X[["patient", "hour"]], y)
        found.append(coverage(model, *visits(NEW)))
    assert 0.86 < np.mean(found) < 0.98


def test_an_id_is_found_among_ten_growth_curves():
    """Age explains nearly all, and a rough model that fits the ID explains the rest."""

    def trees(who, seed):
        age, vigour = np.arange(len(who)) % 6, np.random.default_rng(seed).normal(1, 0.05, 400)
        noise = np.random.default_rng([seed, len(who)]).normal(0, 0.1, len(who))
        return pd.DataFrame({"age": age, "tree": who}), 10 * age * vigour[who] + noise

    for seed in range(2):
        model = interval(learner="auto").fit(*trees(2 * (np.arange(60) // 6), seed))
        words = [model.diagnose(trees(np.arange(54) // 6 * 2 + new, seed)[0]) for new in (0, 1)]
        assert np.mean(words[0] == "ordinary") > 0.9 > 0.1 > np.mean(words[1] == "ordinary")


def drifting(who, seed):
    """Each subject's two sizes grow together over the years, so only their ratio tells it."""
    people, random = np.random.default_rng(99), np.random.default_rng(seed)
    traits, effects, years = people.random((2000, 2)), 3 * people.normal(size=2000), random.random(len(who))
    X = pd.DataFrame(traits[who] + 0.1 * years[:, None], columns=["a", "b"])
    return X.assign(year=years, noise=random.random(len(who))), effects[who] + 0.5 * random.normal(
        size=len(who)
    )


@pytest.fixture(scope="module")
def panel():
    return interval().fit(*drifting(np.arange(1200) // 30, 0))


def test_subjects_whose_traits_change_slowly_get_room_and_known_ones_none(panel):
    known, new = drifting(np.arange(1200) // 30, 1), drifting(NEW, 2)
    assert 0.86 < coverage(panel, *known) < 0.94 and coverage(panel, *new) > 0.8
    assert (
        np.mean(panel.diagnose(known[0]) == "ordinary")
        > 0.9
        > 0.3
        > np.mean(panel.diagnose(new[0]) == "ordinary")
    )


@pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
def test_export_explain_and_any_batch_agree_on_unfamiliar_rows(panel, tmp_path):
    X = drifting(np.arange(20, 60), 3)[0]
    bounds, explained = panel.predict(X), panel.explain(X)
    panel.export(tmp_path / "model.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {name: X[name].to_numpy() for name in X}
    )
    np.testing.assert_allclose(exported[0], bounds, atol=1e-8)
    np.testing.assert_allclose(explained.base + explained.contributions.sum(1), bounds, atol=1e-8)
    np.testing.assert_allclose([panel.predict(X[row : row + 1])[0] for row in range(40)], bounds, atol=1e-8)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 1999), st.sampled_from(["a", "b", "year"]))
def test_a_tiny_step_in_a_feature_moves_the_room_only_a_little(panel, who, name):
    """Trees have steps of their own, so this looks at the room alone."""
    path = drifting(np.array([who]), who)[0].iloc[np.zeros(2000, int)]
    table = as_table(path.assign(**{name: path[name] + 1e-5 * np.arange(2000)}))
    room = panel.model_.raw(table) - panel.model_.predictor.raw(table)
    assert np.abs(np.diff(room, axis=0)).max() < 0.15  # the subjects' effects have a spread of 3


@pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
@pytest.mark.parametrize("subjects", [9, 17, 29])
def test_one_row_more_in_the_fit_moves_no_kind_of_row_much(subjects):
    """That row is of a further subject, lacks a value, and is later than all others."""

    def rows(who, seed, later=0):
        (X, y), day = visits(who, seed), np.arange(len(who)) % 30 + later
        X = X.drop(columns="patient").assign(day=day)
        return X, y + 8 * X.hour + 0.2 * day

    who = np.arange(subjects * 30) // 30
    (X, y), known = rows(np.r_[who, 500], 0), rows(who, 1)
    X.loc[len(who), ["hour", "day"]] = np.nan, 30
    asked = [known, rows(NEW, 2), rows(who, 3, 8), (known[0].assign(hour=np.nan), known[1])]
    models = [interval().fit(X[:end], y[:end], calibration=rows(who, 4)) for end in (-1, None)]
    coverages = [coverage(model, *each) for model in models for each in asked]
    assert min(coverages) > 0.8, coverages
    # The trees' own widths vary more on new subjects, and a gap moves their centre.
    tables = [as_table(each) for each, _ in asked[:3]]
    rooms = [
        [np.diff(each.model_.raw(t) - each.model_.predictor.raw(t), axis=1).mean() for t in tables]
        for each in models
    ]
    widths = [np.diff(models[0].predict(each)).mean() for each, _ in asked[:3]]
    assert (np.ptp(rooms, axis=0) < 0.1 * np.array(widths)).all(), (rooms, widths)


def dated(days, seed, slope):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        {"day": pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D"), "a": random.random(len(days))}
    )
    return X, 3 * X.a + slope * days + random.normal(size=len(days))


def test_later_rows_get_no_room_without_drift():
    later = dated(np.arange(600, 700), 99, 0)[0]
    words = [
        interval(learner="linear").fit(*dated(np.arange(600), seed, 0)).diagnose(later) for seed in range(8)
    ]
    assert np.mean(np.array(words) == "ordinary") > 0.85


def test_one_stray_date_in_the_fit_takes_no_room_from_later_rows():
    model = interval().fit(*dated(np.r_[:600, 5000], 0, 0.03))
    assert coverage(model, *dated(np.arange(600, 750), 1, 0.03)) > 0.8


def test_room_keeps_a_monotone_order():
    X, y = visits(KNOWN)
    model = BoundRegressor(learner="trees", monotone={"a": 1}).fit(X, y)
    with warnings.catch_warnings(action="ignore"):
        bounds = [model.predict(visits(np.arange(100, 200))[0].assign(a=a)) for a in np.linspace(0, 1, 21)]
    assert (np.diff(bounds, axis=0) >= 0).all() and coverage(model, *visits(NEW)) > 0.85


def test_a_streamed_and_recalibrated_fit_gives_new_subjects_room():
    X, y = visits(KNOWN)
    model = interval().fit_batches(lambda start, stop: [(X[start:stop], y[start:stop])], 1500)
    assert coverage(model.recalibrate(*visits(KNOWN, 1)), *visits(NEW, 2)) > 0.85


def test_a_cluster_is_no_feature_and_counts_once():
    X, y = visits(KNOWN)
    model = interval(cluster="patient").fit(X, y)
    new, labels = visits(NEW, 1)
    assert 0.85 < coverage(model, new.drop(columns="patient"), labels) < 0.96
    assert np.array_equal(model.predict(X.to_numpy()), model.predict(X.drop(columns="patient")))
    assert model.certificate_.subjects == 150 and "rows of new subjects" in str(model.certificate_)
    few, labels = visits(np.arange(1500) // 50 + 200, 2)
    by_subject, by_row = (
        np.ptp(model.evaluate(rows, labels).coverage_range) for rows in (few, few.drop(columns="patient"))
    )
    assert by_subject > 3 * by_row


@pytest.mark.parametrize("large_are_hard", [False, True])
def test_subjects_of_unequal_size_get_the_share_by_subject_and_by_row(large_are_hard):
    sizes = np.where(np.arange(10_000) % 10, 1, 20)
    who, spreads = np.repeat(np.arange(10_000), sizes), np.where((sizes > 1) == large_are_hard, 5, 1)
    y = (spreads * np.random.default_rng(0).normal(size=10_000))[who]
    model = BoundRegressor(cluster="who", learner=Level(), calibration_size=0.9)
    chances = stats.norm.cdf(model.fit({"who": who, "x": np.zeros(len(y))}, y).predict({"x": 0})[0] / spreads)
    assert min(chances.mean(), np.average(chances, weights=sizes)) == pytest.approx(0.9, abs=0.025)


def test_confidence_counts_subjects():
    X, y = visits(np.arange(4000) // 20)
    model = BoundRegressor(cluster="patient", confidence=0.95, learner=Level())
    assert (
        model.fit(X, y).certificate_.overall[0].weight_covered
        >= (stats.binom.ppf(0.95, 40, 0.9) + 1) / 40 - 1e-9
    )
    with pytest.raises(TooFewRowsError, match="29 calibration subjects"):
        model.fit(X[:1000], y[:1000])


def test_check_allows_for_subjects_that_miss_together():
    model = BoundRegressor(cluster="patient", learner=Level()).fit(*visits(np.arange(1000)))
    order = np.random.default_rng(0).permutation(1000)
    statuses = [model.check(*visits(1000 + 25 * trial + order // 40, trial)).status for trial in range(40)]
    assert statuses.count("broken") <= 3


def test_a_streaming_fit_keeps_subjects_whole():
    X, y = visits(np.arange(3000) // 10)
    model = interval(cluster="patient").fit_batches(
        lambda start, stop: [(X[start:stop], y[start:stop])], 3000
    )
    assert model.certificate_.rows == 10 * model.certificate_.subjects
    assert coverage(model, *visits(np.arange(300, 2000))) > 0.82


@pytest.mark.parametrize(
    ("parameters", "calibration", "message"),
    [
        ({"by": "patient"}, None, "to cluster and to by"),
        ({"holds_on": "training"}, None, "holds_on='new'"),
        ({"cluster": "patent"}, None, "Did you mean 'patient'"),
        ({}, visits(np.arange(140, 200), 1), "share 10 subjects"),
    ],
)
def test_clusters_without_a_meaning_are_refused(parameters, calibration, message):
    with pytest.raises(CoverfitError, match=message):
        BoundRegressor(**{"cluster": "patient"} | parameters).fit(*visits(KNOWN), calibration=calibration)


@pytest.mark.parametrize("noise", [0, 0.003])
def test_copies_stay_together(noise):
    (X, y), random = plain(600), np.random.default_rng(1)
    twice = (
        pd.concat([X, X + noise * random.normal(size=X.shape)]),
        np.r_[y, y + noise * random.normal(size=600)],
    )
    model = interval(learner=KNeighborsRegressor(1)).fit(*twice)
    assert 0.84 < coverage(model, *plain(3000, 2)) < 0.96
    assert "Copies are kept together" in str(model.certificate_)


def test_a_comparison_tests_on_rows_without_a_copy_among_the_fitted_ones():
    X, y = plain(700)
    comparison = coverfit.compare(BoundRegressor(learner="trees"), pd.concat([X, X]), np.r_[y, y], shares=())
    assert "copies kept whole" in comparison.setting
    assert comparison.contests[0.9].ours.loss > np.mean((0.5 + 2 * X.b) ** 2)  # the noise alone


def test_an_outcome_repeated_for_each_horizon_counts_once_in_its_group():
    random = np.random.default_rng(0)
    X = pd.DataFrame(
        {"sku": np.arange(2400) // 120, "horizon": np.arange(2400) % 4, "lag": random.random(2400)}
    )
    model = BoundRegressor(0.95, by="sku", learner=Level()).fit(X, random.normal(size=600).repeat(4))
    assert (
        len(model.certificate_.pooled) == 20
        and "for 0 of the 20 values of sku" in str(model.certificate_).splitlines()[0]
    )


def test_rows_that_are_equal_by_chance_are_left_alone():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"kind": random.choice(list("xyz"), 1000), "count": random.integers(0, 6, 1000)})
    certificate = BoundRegressor(learner="trees").fit(X, random.poisson(1 + X["count"])).certificate_
    assert (certificate.findings, certificate.rows, certificate.evidence) == ((), 200, "counted")


@pytest.mark.parametrize("learner", ["trees", "linear", Ridge()], ids=str)
def test_a_value_that_goes_missing_or_was_never_seen_gets_the_share(learner):
    def rows(count, seed, shops):
        (X, y), shop = plain(count, seed), np.random.default_rng(seed).choice(shops, count)
        return X.assign(shop=[f"shop {each}" for each in shop]), y + 4 * stats.norm.ppf((shop * 0.618) % 1)

    model = interval(learner=learner).fit(*rows(2000, 0, np.arange(1, 26)))
    (X, y), unseen = rows(3000, 1, np.arange(1, 26)), rows(3000, 2, np.arange(100, 400))
    for table, labels, message in [
        (X.assign(a=np.nan), y, "no value of 'a'"),
        (X.assign(a=np.nan, shop="?"), y, "'shop'"),
        (*unseen, "'shop' not seen"),
    ]:
        assert 0.85 < coverage(model, table, labels) < 0.96
        with pytest.warns(CoverfitWarning) as caught:
            model.predict(table)
        assert any(message in str(each.message) for each in caught)


@pytest.mark.parametrize("kind", ["number", "category"])
@pytest.mark.parametrize("lacking", [1, 5, 400, 2000])
def test_a_gap_gets_the_share_however_many_fitted_rows_had_it_and_is_paid_once(kind, lacking):
    def rows(count, seed, lacking):
        (X, y), gaps = plain(count, seed), np.arange(count) < lacking
        return X.assign(a=(X.a if kind == "number" else X.a.round(1).astype(str)).mask(gaps)), y

    model = interval(learner="linear", calibration_size=0.5).fit(*rows(4000, 0, lacking))
    for share in (0, lacking / 4000, 1):
        assert 0.86 < coverage(model, *rows(5000, 1, 5000 * share)) < (0.93 if kind == "number" else 0.96)
    assert model.diagnose(rows(100, 2, 1)[0])[0] == "gap"


def test_a_row_number_in_the_order_of_the_labels_is_left_out():
    (X, y), (new, labels) = plain(1000), plain(2000, 1)
    order = np.argsort(y)
    model = BoundRegressor(learner="trees").fit(X.iloc[order].assign(row=range(1000)), y[order])
    assert "Left out 'row'" in str(model.certificate_)
    assert coverage(model, new.assign(row=range(2000)), labels) == pytest.approx(0.9, abs=0.05)


def test_rare_heavy_rows_count_even_when_calibration_has_none():
    X, y = plain(5000)
    weights = np.where(np.arange(5000) % 500, 1, 100)
    with pytest.raises(TooFewRowsError, match="weighs too much"):
        BoundRegressor(learner=Level()).fit(X, y, weights, calibration=(*plain(200, 1), np.ones(200)))


def test_the_automatic_limit_does_not_look_at_the_calibration_labels():
    X, y = plain(60)
    fits = [
        BoundRegressor(side="lower", learner=Level()).fit(X[:30], y[:30], calibration=(X[30:], labels))
        for labels in (y[30:], np.r_[-1, y[31:]], -y[30:])
    ]
    # Where a limit would put the share out of reach, there is none.
    assert [model.certificate_.promise.grid.limits[0] for model in fits] == [0, 0, -np.inf]


def test_a_small_table_is_fitted_and_counted_by_folds():
    X, y = plain(80)
    crossed, split = (
        BoundRegressor(learner="trees", calibration_size=size).fit(X, y).certificate_ for size in ("auto", 20)
    )
    assert (crossed.rows, crossed.covered, crossed.evidence) == (80, 73, "estimated")
    assert "twice the promised misses" in str(crossed)
    assert (split.rows, split.evidence) == (20, "counted")


def test_folds_steady_the_coverage_of_a_small_table():
    random, X = np.random.default_rng(0), np.zeros((80, 1))
    bounds = [
        BoundRegressor(learner=Level(), calibration_size="cross")
        .fit(X, random.normal(size=80))
        .predict(X[:1])
        for _ in range(40)
    ]
    chances = stats.norm.cdf(bounds)
    assert chances.mean() == pytest.approx(73 / 81, abs=0.015) and chances.std() < 0.045


def test_work_beside_the_learner_changes_no_bound(monkeypatch):
    random, who = np.random.default_rng(0), np.arange(600) // 10
    X, y = {"id": who, "x": random.random(600)}, 3 * random.normal(size=60)[who] + random.normal(size=600)
    new, found = {"id": np.arange(80), "x": random.random(80)}, []
    monkeypatch.setattr("coverfit.threads.cores", lambda: 2)
    for beside in (False, True):  # as it is on a GPU
        monkeypatch.setattr(
            "coverfit.fitting.split_fit.meanwhile", lambda work, _, on=beside: meanwhile(work, on)
        )
        model = BoundRegressor(learner="trees").fit(X, y)
        with pytest.warns(CoverfitWarning):
            found.append(model.predict(new))
    assert np.array_equal(*found)
    assert found[0][60:].mean() > found[0][:60].mean() + 1


@pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
def test_a_smooth_label_with_little_noise_pays_little_for_room():
    random = np.random.default_rng(0)
    X = random.uniform(1, 3, (3000, 3))
    y = X.prod(1) + 0.2 * random.normal(size=3000)
    bounds = BoundRegressor().fit(X[:1000], y[:1000]).predict(X[1000:])
    assert np.mean((bounds - y[1000:]) ** 2) < 1.35 * 0.2**2 * (1 + 1.28**2)  # the true quantile's


def test_a_count_with_a_thin_tail_is_no_clock():
    random = np.random.default_rng(0)
    beds = random.permutation(np.repeat([1, 2, 3, 4, 5, 6, 8], [20, 90, 300, 150, 38, 1, 1]))
    model = BoundRegressor(learner="linear").fit({"beds": beds}, beds + 0.5 * random.normal(size=600))
    assert "later" not in model.diagnose({"beds": [6, 8]})


@pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
@pytest.mark.parametrize("time", [None, "day"])
def test_room_for_later_rows_at_most_doubles_a_bound_on_a_logarithmic_scale(time):
    random, day = np.random.default_rng(0), np.datetime64("2020-01-01") + np.arange(1200) // 4
    y = np.exp(np.repeat([0.0, 0, 3, 0, 6, 0], 200) + 0.3 * random.normal(size=1200))
    model = BoundRegressor(learner="trees", loss="relative", time=time).fit({"day": day}, y)
    last, far = day[-1] + np.array([0, 7 * 52 * 20])
    rows = as_table({"day": np.array([last, far])})
    if time is None:
        room = model.model_.find(Later).room(model.model_.inputs(rows))[:, 0]
    else:
        room = model.model_.history.current.lags.at(np.array([0.0, 100.0]))[:, 0]
    assert room == pytest.approx([0, np.log(2)], abs=0.01)
