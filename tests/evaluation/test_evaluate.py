from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.exceptions import NotFittedError

import coverfit
from coverfit.evaluation.notebook import certificate_html

ODD = "<i>$5 & $6</i>"


def parcels(rows, seed):
    random = np.random.default_rng(seed)
    X = pl.DataFrame(
        {
            "sent": [datetime(2024, 1, 1) + timedelta(hours=hour) for hour in random.uniform(0, 8760, rows)],
            "carrier": random.choice(["post", ODD], rows),
            "fragile": random.random(rows) < 0.2,
            "size": random.uniform(1, 9, rows),
        }
    )
    return X, (2 * X["size"] + random.exponential(1, rows)).alias("days")


def fitted(**parameters):
    return coverfit.BoundRegressor(learner="linear", **parameters).fit(*parcels(400, 0))


@pytest.fixture(scope="module")
def model():
    return fitted(by="carrier", loss="padding")


def test_the_figures_agree_with_a_count_from_predict(model):
    X, y = parcels(1500, 1)
    found, margin = model.evaluate(X, y), model.predict(X) - y.to_numpy()
    assert (found.covered, found.loss) == ((margin >= 0).sum(), pytest.approx(margin.clip(0).mean()))
    counted = X.with_columns(covered=margin >= 0, month=pl.col("sent").dt.strftime("%Y-%m"))
    for parts, column in ((found.groups["carrier"], "carrier"), (found.periods, "month")):
        by_hand = counted.group_by(column).agg(pl.len(), pl.sum("covered")).sort(column).rows()
        assert [(part.name, part.rows, part.covered) for part in parts] == by_hand


@pytest.mark.parametrize(
    ("where", "name"),
    [(pl.col("fragile"), "fragile is true"), (pl.col("sent").dt.weekday() == 7, "sent (weekday) is Sunday")],
)
def test_a_planted_slice_is_named_in_the_users_terms(model, where, name):
    X, y = parcels(1500, 1)
    assert model.evaluate(X, y + 9 * X.select(where).to_series().cast(float)).slices[0].name == name


def test_a_group_not_seen_in_fitting_is_shown_without_a_promise(model):
    X, y = parcels(100, 1)
    found = model.evaluate(X.with_columns(pl.col("carrier").replace(ODD, "drone")), y)
    groups = found.to_dict()["results"][0]["groups"]["carrier"]
    assert {group["name"]: group["promised"] for group in groups} == {"drone": False, "post": True}


def test_a_single_row(model):
    assert "1 rows" not in str(model.evaluate(*parcels(1, 1)))


def test_names_stay_text_in_a_notebook(model):
    for html in (model.evaluate(*parcels(200, 1))._repr_html_(), certificate_html(model.certificate_)):
        assert "&lt;i&gt;<span>$</span>5 &amp; <span>$</span>6" in html
        assert "<i>" not in html


def test_periods_follow_the_columns_own_time_zone():
    X, y = parcels(400, 0)
    local = pl.col("sent").dt.replace_time_zone("Asia/Tokyo")
    model = coverfit.BoundRegressor(learner="linear", time="sent").fit(X.with_columns(local), y)
    X = X[:2].with_columns(sent=pl.Series([datetime(2025, 3, 4, 1), datetime(2025, 3, 5, 1)]))
    found = model.evaluate(X.with_columns(local), y[:2])
    assert [period.name for period in found.periods] == ["2025-03-04", "2025-03-05"]


def test_a_model_loaded_without_its_loss_still_counts(tmp_path):
    fitted(loss=lambda prediction, label: (prediction - label) ** 2).save(tmp_path / "model")
    found = coverfit.load(tmp_path / "model").evaluate(*parcels(200, 1))
    assert found.loss is None
    assert found.covered > 150


def test_an_outcome_of_zero_costs_only_the_relative_loss():
    X, y = parcels(200, 1)
    with pytest.warns(coverfit.CoverfitWarning, match="1 of 200 outcomes are not positive"):
        found = fitted(loss="relative").evaluate(X, y.scatter(0, 0))
    assert (found.rows, found.loss) == (200, None)


def test_a_count_is_recounted_on_the_training_rows():
    found = fitted(count=123, holds_on="training").evaluate(*parcels(400, 0))
    assert (found.covered, found.results[0].share) == (123, 123 / 400)


def test_an_unfitted_model_is_refused():
    with pytest.raises(NotFittedError):
        coverfit.BoundRegressor().evaluate(*parcels(9, 0))
