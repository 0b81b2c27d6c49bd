import pickle

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from coverfit import BoundRegressor, CoverfitError

EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{form}_data": (
        "A repeated row can be both fitted and counted, and a weighted one cannot."
    )
    for form in ("dense", "sparse")
}


@parametrize_with_checks([BoundRegressor(cover=0.5)], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_grid_search_over_a_pipeline_finds_the_learner_that_fits():
    random = np.random.default_rng(0)
    X = random.uniform(-3, 3, (300, 1))
    y = np.abs(X[:, 0]) + 0.1 * random.normal(size=300)
    pipeline = make_pipeline(StandardScaler(), BoundRegressor())
    search = GridSearchCV(pipeline, {"boundregressor__learner": ["linear", "trees"]}, cv=2).fit(X, y)
    assert search.best_params_ == {"boundregressor__learner": "trees"}
    assert np.array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))


def test_score_cannot_be_won_by_covering_less(parcels):
    (X, y), (held, labels), (new, outcomes) = parcels(200), parcels(50, 1), parcels(500, 2)
    honest, lowered = (
        BoundRegressor(learner="linear", loss="padding").fit(X, y, calibration=(held, labels - gap))
        for gap in (0, 5)
    )
    errors = honest.predict(new) - outcomes
    expected = -np.maximum(errors - np.sort(errors)[50], 0).mean()
    assert honest.score(new, outcomes) == pytest.approx(expected)
    assert lowered.score(new, outcomes) == pytest.approx(expected)


def test_a_failed_fit_and_new_parameters_leave_a_fitted_model_as_it_was(parcels):
    X, y = parcels(60)
    model = BoundRegressor(learner="linear").fit(X, y)
    bounds = model.predict(X)
    with pytest.raises(CoverfitError):
        model.set_params(cover=[0.5, 0.999], side="lower").fit(X, y)
    assert np.array_equal(model.predict(X), bounds)
