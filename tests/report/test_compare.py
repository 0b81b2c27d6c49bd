import json
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression

import coverfit
from coverfit import BoundRegressor, CoverfitError
from coverfit.fitting import counting
from coverfit.frames.observed import Observed
from coverfit.nn.losses import named_loss
from coverfit.studies.compare import contests


def rows(count, seed, shape=lambda x: 10 * x):
    random = np.random.default_rng(seed)
    x = random.uniform(-1, 1, count)
    return pl.DataFrame({"x": x}), shape(x) + random.normal(size=count)


def compared(*data, test=None, **parameters):
    return coverfit.compare(BoundRegressor(learner="linear", **parameters), *data, test=test, shares=())


def test_a_line_wins_on_linear_data_and_each_loss_is_the_one_counted_by_hand():
    given, (X, y) = rows(300, 0), rows(1000, 1)
    model = BoundRegressor(learner="linear")
    found = coverfit.compare(model, *given, test=(X, y), shares=())
    assert not hasattr(model, "model_")
    scores = found.contests[0.9].scores
    assert scores["constant"].loss == pytest.approx(np.mean((np.sort(y)[899] - y) ** 2))
    bounds = model.fit(*given).predict(X)
    assert scores["coverfit"].loss == pytest.approx(np.mean((bounds + np.sort(y - bounds)[899] - y) ** 2))
    assert scores["coverfit"].coverage == np.mean(bounds >= y)
    # No bound beats the truth plus the noise's quantile, and sound baselines come near it.
    best = 1 + 1.2816**2
    assert scores["coverfit"].loss == pytest.approx(best, rel=0.15)
    assert best * 0.85 < scores["shifted mean"].loss < best * 1.4
    assert scores["quantile"].loss < scores["constant"].loss / 10
    assert {score.shifted_coverage for score in scores.values()} == {0.9}
    assert found.winner == "coverfit"
    assert "coverfit wins: " in str(found)


def test_a_threefold_gap_is_not_put_down_to_chance_on_few_skewed_rows():
    engel = pl.read_csv(Path(__file__).parents[2] / "examples/data/engel.csv")
    found = compared(engel.select("income"), engel["foodexp"], loss="padding")
    assert found.contests[0.9].scores["constant"].standing == "worse"


def test_rounding_noise_picks_no_winner_where_nearly_all_labels_are_zero():
    X, y = rows(400, 0)
    found = compared(X, np.where(np.arange(400) % 40, 0, np.abs(y)), loss="padding")
    assert (found.winner, found.contests[0.9].ours.loss) == (None, 0)


def test_it_says_so_when_a_baseline_wins():
    found = compared(*rows(600, 0, lambda x: 10 * np.abs(x)), side="lower", loss="absolute")
    assert found.winner in ("shifted mean", "quantile")
    assert "model wins: " in str(found)
    assert all(0.8 < score.coverage < 0.98 for score in found.contests[0.9].scores.values())


def test_the_constant_is_the_shortest_interval_and_ties_with_a_model_that_has_nothing_to_learn():
    X, _ = rows(2400, 0)
    found = compared(X, np.random.default_rng(1).exponential(1, 2400), side="both", cover=0.8)
    # From 0 to log 5, where equal tails would take log 9.
    assert found.contests[0.8].scores["constant"].loss == pytest.approx(math.log(5), rel=0.12)
    assert found.winner is None
    assert "No clear winner" in str(found)


def test_baselines_keep_the_groups_and_the_test_takes_the_latest_rows():
    random = np.random.default_rng(0)
    X = pl.DataFrame({"day": random.permutation(800) // 8, "shop": random.choice(["a", "b"], 800)})
    y = 100 * (X["shop"] == "a").to_numpy() + random.normal(size=800) + 50 * (X["day"] >= 75).to_numpy()
    found = compared(X, y, by="shop", time="day", loss="absolute")
    assert (found.fitted_rows, found.test_rows) == (600, 200)
    scores = found.contests[0.9].scores
    assert {score.coverage for score in scores.values()} == {0}  # none has seen the jump
    assert scores["constant"].loss < 10  # one constant for both shops would be 50 off on average


def test_weights_and_rounding_reach_every_method():
    X, y = rows(400, 0)
    X_test, y_test = rows(400, 1)
    weights = np.random.default_rng(2).integers(1, 4, 400)
    found = compared(X, y, weights, test=(X_test, y_test, weights), round_to=5, loss="padding", cover=0.8)
    repeated = y_test.repeat(weights)
    bound = 5 * math.ceil(np.quantile(repeated, 0.8, method="inverted_cdf") / 5)
    assert found.contests[0.8].scores["constant"].loss == pytest.approx((bound - repeated).clip(0).mean())
    assert "only be covered together" in str(found)


def test_shares_are_priced_and_one_that_needs_more_rows_is_left_out(comparison):
    assert list(comparison.contests) == [0.8, 0.9]
    assert comparison.contests[0.8].ours.loss < comparison.contests[0.9].ours.loss
    assert "99.9% is left out. It needs more rows." in str(comparison)
    assert json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["skipped"][0]["share"] == 0.999


def test_equally_good_models_are_seldom_told_apart(model):
    """Each model errs by a column of noise of its own, so neither is better."""

    def erring_by(column):
        predictor = SimpleNamespace(
            encoder=None,
            outputs=lambda table: table.column(column).values[:, None, None],
            promised=lambda outputs: outputs,
        )
        return replace(model.model_, predictor=predictor, adjustments=())

    models = {"coverfit": erring_by("first"), "other": erring_by("second")}
    random, winners = np.random.default_rng(0), []
    for _ in range(40):
        X = pl.DataFrame(
            {"shop": ["new"] * 600, "first": random.normal(size=600), "second": random.normal(size=600)}
        )
        test = Observed.of(X, random.normal(size=600))
        (contest,) = contests(models, named_loss("squared", "upper", [0.9]), test, np.arange(600) % 20)
        winners.append(contest.winner)
    assert winners.count(None) >= 35


@pytest.mark.parametrize(
    ("model", "count", "options", "message"),
    [
        (LinearRegression(), 200, {}, "got LinearRegression"),
        (BoundRegressor(holds_on="training"), 200, {}, "holds_on='new'"),
        (BoundRegressor(learner=FrozenEstimator(LinearRegression().fit([[0]], [0]))), 200, {}, "test rows"),
        (BoundRegressor(), 200, {"shares": [90]}, "shares to price .* write 0.9"),
        (BoundRegressor(), 200, {"test": "new.csv"}, r"test must be \(X, y\)"),
        (BoundRegressor(), 40, {}, "20 test rows, and has 10"),
        (BoundRegressor(0.99), 200, {}, "keeps 50 more rows"),
    ],
)
def test_bad_input_is_refused_before_any_training(model, count, options, message):
    with pytest.raises(CoverfitError, match=message):
        coverfit.compare(model, *rows(count, 0), **options)


def test_without_a_seed_the_baselines_still_count_the_models_own_rows(monkeypatch):
    counted, calibrate = set(), counting.calibrate

    def recording(promise, batches, *arguments, **options):
        counted.add(frozenset(batches[0].labels))
        return calibrate(promise, batches, *arguments, **options)

    monkeypatch.setattr(counting, "calibrate", recording)
    coverfit.compare(
        BoundRegressor(learner="trees", random_state=None, calibration_size=30), *rows(200, 0), shares=()
    )
    assert len(counted) == 1
