"""No row's label or feature can be read from a model file or an export, beyond what the manual lists."""

import copy
import json
import re
import zlib

import numpy as np
import onnx
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import coverfit
from coverfit import BoundRegressor, Forecaster
from coverfit.tables.summaries import outer_range, pooled

pytestmark = pytest.mark.filterwarnings("ignore::coverfit.CoverfitWarning")
NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[-+]?\d+)?")


def graph_numbers(model):
    tensors = [*model.graph.initializer, *(each.t for node in model.graph.node for each in node.attribute)]
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in tensors if tensor.data_type]
    return [array.ravel() for array in arrays if array.dtype != object]


def contents(path):
    """All numbers of a model file or an export, also those in its text and its graphs, and that text."""
    if path.suffix == ".onnx":
        model = onnx.load(path)
        text, numbers = " ".join(each.value for each in model.metadata_props), graph_numbers(model)
    else:
        tensors = load_file(path)
        text, numbers = json.dumps(json.loads(tensors.pop("state").tobytes())), []
        for tensor in tensors.values():
            if tensor.dtype == np.uint8:
                numbers += graph_numbers(onnx.load_from_string(zlib.decompress(tensor.tobytes())))
            else:
                numbers.append(tensor.ravel())
    numbers.append([float(each) for each in NUMBER.findall(text)])
    return np.abs(np.concatenate(numbers, dtype=float)), text


def found_in(path, values, within=1e-9):
    numbers = contents(path)[0]
    return [value for value in values if (np.abs(numbers - abs(value)) <= within * abs(value)).any()]


@pytest.fixture(scope="module")
def staff():
    random, rows = np.random.default_rng(0), 61
    X = pl.DataFrame(
        {
            "salary": random.uniform(30_000, 120_000, rows).round(2),
            "born": np.datetime64("1960-01-01") + random.choice(15_000, rows, replace=False),
            "day": np.arange(rows),
        }
    )
    y = (X["salary"].to_numpy() / 10 + 1000 * random.normal(size=rows)).round(2)
    y[7] = 23456789.01
    return X, y


@pytest.mark.parametrize(
    "parameters",
    [
        {"learner": "linear"},
        {"calibration_size": 20},
        {"learner": "trees", "monotone": {"salary": 1}, "calibration_size": 20},
        {"learner": "linear", "time": "day"},
    ],
    ids=["folds", "default", "monotone", "time"],
)
def test_no_label_salary_or_birth_date_is_in_either_file(staff, tmp_path, parameters):
    X, y = staff
    model = BoundRegressor(**parameters).fit(X, y)
    if "time" in parameters:
        model.update(X[:1].with_columns(day=70), [7654321.98])
    model.save(tmp_path / "model")
    model.export(tmp_path / "model.onnx")
    born = X["born"].cast(pl.Datetime("us")).to_numpy().astype(float)
    for path in (tmp_path / "model", tmp_path / "model.onnx"):
        assert found_in(path, [*y, *X["salary"], *born, *born / 1e6]) == []
        assert found_in(path, [23456789.01, 7654321.98], within=0.02) == []
    assert "23456789.01 in row 7" in str(model.certificate_)
    assert "Wild labels" in str(coverfit.load(tmp_path / "model").certificate_)


def test_the_room_for_new_subjects_holds_no_single_rows_value(tmp_path):
    random, who = np.random.default_rng(0), np.r_[np.arange(600) // 10, 60:90]
    salaries = random.uniform(30_000, 120_000, 90).round(2)
    X = pl.DataFrame({"salary": salaries[who], "hours": random.uniform(20, 60, len(who)).round(4)})
    y = (500 * random.normal(size=90)[who] + 50 * random.normal(size=len(who))).round(4)
    model = BoundRegressor(learner="trees").fit(X, y)
    assert np.mean(model.diagnose(X.with_columns(pl.col("salary") + 777)) == "new subject") > 0.6
    model.save(tmp_path / "model")
    model.export(tmp_path / "model.onnx")
    for path in (tmp_path / "model", tmp_path / "model.onnx"):
        assert found_in(path, [*y, *X["hours"], *salaries[60:]]) == []


def test_one_outcome_leaves_the_same_file_as_others_near_it(staff, tmp_path):
    """So no computation on the file can tell which of those labels it was."""
    X, y = staff
    model, row = BoundRegressor(learner="linear", time="day").fit(X, y), X[:1].with_columns(day=90)
    files = []
    for label in model.predict(row)[0] + np.linspace(-4000, 4000, 81):
        copy.deepcopy(model).update(row, [label]).save(tmp_path / "model")
        files.append((tmp_path / "model").read_bytes())
    assert np.mean([files.count(each) > 1 for each in files]) > 0.85
    assert 3 < len(set(files)) < 41  # yet the model does learn from it


def test_a_forecaster_names_no_series_and_holds_no_label(tmp_path):
    random = np.random.default_rng(0)
    weeks, series = np.divmod(np.arange(400), 10)
    X = pl.DataFrame({"week": weeks, "sku": [f"secret{each}" for each in series]})
    y = random.uniform(1000, 2000, 400).round(3)
    y[153] = 1234567.89
    model = Forecaster(time="week", series="sku", learner="linear").fit(X, y)
    model.save(tmp_path / "model")
    assert "'secret3' in week 15" in str(model.certificate_)
    assert "secret" not in contents(tmp_path / "model")[1] and found_in(tmp_path / "model", y) == []


@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=40))
def test_summaries_stay_about_where_the_values_are(values):
    values = np.sort(values)
    low, high = outer_range(values)
    slack = (np.ptp(values) or abs(values[0])) / 99 + 1e-299
    assert values[0] - slack <= low <= values[0] and values[-1] <= high <= values[-1] + slack
    typical = pooled(values, np.arange(len(values)))
    assert (low - slack - 1 <= typical).all() and (typical <= high + slack + 1).all()


def test_a_value_is_kept_exactly_only_if_three_rows_and_a_twentieth_share_it():
    for rows, others, kept in ((2, 20, False), (3, 57, True), (3, 58, False)):
        values = np.sort(np.r_[np.full(rows, 1234.567), np.linspace(2000, 9000, others)])
        assert (outer_range(values)[0] == 1234.567) == kept
        assert (pooled(values, np.array([0]))[0] == 1234.567) == kept


def test_people_with_many_rows_keep_their_salaries(staff, tmp_path):
    X, y = staff
    person = np.arange(6 * len(X)) // 6
    labels = np.minimum(y, 20_000)[person] + np.random.default_rng(0).normal(0, 100, len(person))
    model = BoundRegressor(learner="linear", cluster="day").fit(X[person], labels)
    model.save(tmp_path / "model")
    assert found_in(tmp_path / "model", X["salary"]) == []


def test_no_need_is_saved_with_a_small_group_or_an_exact_weight(tmp_path):
    random = np.random.default_rng(0)
    X = pl.DataFrame(
        {"team": ["big"] * 361 + ["twenty"] * 20 + ["nineteen"] * 19, "site": random.choice(["a", "b"], 400)}
    )
    y, weights = random.normal(size=400), random.uniform(1, 2, 400)
    model = BoundRegressor(learner="linear", by=["team", "site"], holds_on="training").fit(X, y, weights)
    team, site = model.model_.scores.needs.columns
    assert np.bincount(team.groups).tolist() == [19, 361, 0, 20] and (np.diff(site.groups) >= 0).all()
    model.set_params(holds_on="new").fit(X, y, weights).save(tmp_path / "model")
    assert found_in(tmp_path / "model", weights) == []
