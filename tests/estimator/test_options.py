"""Each option moves the result in its promised direction, and meaningless ones are refused at once."""

import numpy as np
import pytest
import torch
from lightgbm import LGBMRegressor
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from torch import nn

from coverfit import BoundRegressor, InfeasibleError
from coverfit.frames.tables import as_table


def linear(*cover, **parameters):
    return BoundRegressor(*cover, **{"learner": "linear"} | parameters)


def chance_of_cover(X, bounds):
    """The true chance for each row of `parcels` that an upper bound covers it."""
    noise = (0.5 + 2 * X.distance) * X.carrier.map({"air": 1, "rail": 1, "road": 3})
    return stats.norm.cdf((bounds - 40 - 10 * X.distance) / noise)


LOSSES = {
    "squared": lambda errors, y: errors**2,
    "absolute": lambda errors, y: np.abs(errors),
    "padding": lambda errors, y: np.maximum(errors, 0),
    "pinball": lambda errors, y: np.maximum(0.2 * errors, -0.8 * errors),
}


def test_each_loss_wins_by_its_own_measure():
    random = np.random.default_rng(0)
    X = random.uniform(0, 1, (500, 1))
    y = X[:, 0] ** 2 * random.lognormal(0, 1, 500)
    errors = {name: linear(0.8, loss=name, holds_on="training").fit(X, y).predict(X) - y for name in LOSSES}
    for name, measure in LOSSES.items():
        values = {fitted: measure(error, y).mean() for fitted, error in errors.items()}
        assert values[name] <= 1.002 * min(values.values())
        assert values[name] < 0.99 * max(values.values())


@pytest.mark.parametrize(
    "loss",
    [
        nn.MSELoss(reduction="sum"),
        lambda prediction, label: (prediction - label) ** 2,
        lambda prediction, label: ((prediction - label) ** 2).mean(),
        lambda prediction, label: ((prediction - label) ** 2).mean().sqrt(),
    ],
)
def test_own_losses_in_any_form_reach_the_squared_optimum(example, loss):
    X, y = example("engel")
    bounds = linear(count=212, loss=loss, holds_on="training").fit(X, y).predict(X)
    assert np.sqrt(np.mean((bounds - y) ** 2)) == pytest.approx(161.632, rel=0.005)


def test_an_own_loss_gets_the_labels_own_units_inside_the_limits(parcels):
    def log_error(prediction, label):
        assert label.min() >= y.min() and label.max() <= y.max()
        return (prediction.log() - label.log()).square()

    X, y = parcels(200)
    y = np.exp(y - 45)
    assert linear(loss=log_error, calibration_size=40).fit(X, y).certificate_.covered == 37


def test_by_lifts_the_noisy_group_to_its_share(parcels):
    (X, y), (new, _) = parcels(6000), parcels(3000, seed=1)
    road = new.carrier == "road"
    assert chance_of_cover(new, linear().fit(X, y).predict(new))[road].mean() < 0.8
    chances = chance_of_cover(new, linear(by="carrier").fit(X, y).predict(new))
    assert [chances[new.carrier == name].mean() for name in ("air", "rail", "road")] == pytest.approx(
        [0.9] * 3, abs=0.05
    )


def test_confidence_asks_for_more_rows_covered(parcels):
    certificate = linear(confidence=0.95, calibration_size=100).fit(*parcels(300)).certificate_
    assert certificate.covered == stats.binom.ppf(0.95, 100, 0.9) + 1 == 96


def test_weights_move_the_count_to_the_heavy_rows(parcels):
    (X, y), (new, _) = parcels(4000), parcels(3000, seed=1)
    bounds = linear().fit(X, y, sample_weight=np.where(X.carrier == "road", 20.5, 1)).predict(new)
    weights = np.where(new.carrier == "road", 20.5, 1)
    assert np.average(chance_of_cover(new, bounds), weights=weights) == pytest.approx(0.9, abs=0.05)


def test_limits_apply_before_the_count(parcels):
    X, y = parcels(200)
    bounds = linear(0.7, limits=(44, 49), holds_on="training").fit(X, y).predict(X)
    assert (bounds.min(), bounds.max(), (bounds >= y).sum()) == (44, 49, 140)
    with pytest.raises(InfeasibleError, match="Widen the limits"):
        linear(limits=(None, 41)).fit(X, y)


@pytest.mark.parametrize("learner", ["linear", "network", "trees", "auto"])
def test_given_calibration_rows_only_move_the_offset_and_the_room(parcels, learner):
    (X, y), (held, labels) = parcels(80), parcels(39, seed=1)
    first, second = (
        BoundRegressor(learner=learner).fit(X, y, calibration=(held, each))
        for each in (labels, labels[::-1] + 9)
    )
    assert (first.certificate_.rows, (first.predict(held) >= labels).sum()) == (39, 36)
    assert np.array_equal(*(each.model_.predictor.graph.packed for each in (first, second)))
    assert np.min(second.predict(X) - first.predict(X)) > 0


def test_the_learner_never_sees_the_latest_rows(parcels):
    X, y = parcels(100)
    latest = X.sent.rank() > 80
    first, second = (linear(time="sent").fit(X, labels) for labels in (y, np.where(latest, y * 3, y)))
    assert first.certificate_.rows == 20 and "needs update" in str(first.certificate_)
    assert np.array_equal(*(each.model_.predictor.raw(as_table(X)) for each in (first, second)))


@pytest.mark.parametrize(
    "learner",
    ["linear", "network", "trees", Ridge(), nn.Sequential(nn.LazyLinear(4))],
    ids=lambda each: str(each)[:9],
)
def test_options_compose_into_exact_training_counts(parcels, learner):
    X, y = parcels(120)
    model = BoundRegressor(
        [0.8, 0.5], side="both", by="carrier", round_to=0.01, holds_on="training", learner=learner
    )
    bounds = model.fit(X, y).predict(X)
    covered = (bounds[:, 0] <= y[:, None]) & (y[:, None] <= bounds[:, 1])
    for tally in model.certificate_.groups:
        rows = covered[X.carrier == tally.group, [0.8, 0.5].index(tally.share)]
        assert tally.required == np.ceil(tally.share * len(rows) - 1e-9)
        assert rows.sum() == tally.covered >= tally.required
        assert tally.tied or tally.covered == tally.required
    assert model.bound_names_ == ["lower_80", "lower_50", "upper_80", "upper_50"]


def test_a_pipeline_as_learner_gets_the_users_own_columns(parcels):
    X, y = parcels(200)
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["distance"])), LinearRegression())
    model = BoundRegressor(learner=pipeline).fit(X, y)
    assert model.regressor_[-1].coef_ == pytest.approx([10], abs=2) and not hasattr(pipeline[-1], "coef_")
    assert np.array_equal(model.predict(X.iloc[:, ::-1]), model.predict(X))


def test_building_on_a_frozen_model_beats_shifting_it(parcels):
    def rows(size, seed):
        X, y = parcels(size, seed)
        return X[["distance", "carrier"]].astype({"carrier": "category"}), y

    (X, y), held_out, (new, labels) = rows(2000, 0), rows(500, 1), rows(5000, 2)
    booster = LGBMRegressor(n_jobs=1, verbose=-1).fit(X, y)
    model = BoundRegressor(loss="padding", learner=FrozenEstimator(booster)).fit(X, y, calibration=held_out)
    errors = booster.predict(new) - labels
    assert -model.score(new, labels) < 0.97 * np.maximum(errors - np.quantile(errors, 0.1), 0).mean()


def test_padding_does_not_abandon_the_noisy_rows(parcels):
    X, y = parcels(3000)
    noisy = X.carrier.eq("road").to_numpy()
    y = np.where(noisy, 45 + 10 * (y - 45), y)
    bounds = linear(0.8, loss="padding").fit(X, y).predict(X)
    assert (bounds >= y)[noisy].mean() > 0.45


def test_the_seed_decides_the_model_and_the_global_state_is_untouched(parcels):
    X, y = parcels(60)
    state = torch.get_rng_state()
    first, again, other = (
        BoundRegressor(learner="network", solver="implicit", calibration_size=12, random_state=seed)
        .fit(X, y)
        .predict(X)
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.allclose(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("verbose", "shown"), [("auto", False), (True, True)])
def test_a_pipe_gets_no_progress_bar_unless_asked(parcels, capsys, verbose, shown):
    linear(verbose=verbose, calibration_size=10).fit(*parcels(30))
    output = capsys.readouterr()
    assert (output.out, bool(output.err)) == ("", shown)


def test_a_callers_autocast_changes_nothing(parcels):
    X, y = parcels(40)
    model = BoundRegressor(learner="network", calibration_size=10)
    with torch.autocast("cpu"):
        bounds = model.fit(X, y).predict(X)
    assert np.array_equal(bounds, model.fit(X, y).predict(X))


def test_a_fit_on_the_cpu_seeds_no_gpu(parcels, monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", None)
    assert linear(calibration_size=10).fit(*parcels(30)).certificate_.rows


@pytest.mark.parametrize("learner", ["auto", "trees", "linear", Ridge()], ids=str)
@pytest.mark.parametrize("options", [{}, {"side": "both"}, {"side": "lower", "loss": "relative"}])
def test_equal_labels_are_all_covered(parcels, learner, options):
    (X, _), (new, _) = parcels(50), parcels(500, seed=1)
    model = BoundRegressor(learner=learner, **options).fit(X, np.full(50, 7.3))
    assert model.evaluate(new, np.full(500, 7.3)).coverage == 1
    assert model.predict(new) == pytest.approx(7.3)
