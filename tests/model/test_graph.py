"""A graph is data, runs anywhere, and needs no library that trains."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
from onnx import helper, numpy_helper

import coverfit
from coverfit.errors import ModelFileError
from coverfit.frames.series import as_column
from coverfit.frames.tables import as_table
from coverfit.graphs import schema
from coverfit.graphs.formulas.networks import Network
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.graphs.graph import Graph
from coverfit.storage.file import read_state, write_state
from coverfit.tables.encoding import Encoder, Features

FORMATS = Path(__file__).parents[1] / "formats"
ROW = {"sched_dep": "2013-06-01 18:30", "origin": "EWR", "distance": 719, "temp_prev_hour": None}


def with_outside_tensor(graph):
    tensor = graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    tensor.ClearField("raw_data")


def with_outside_attribute(graph):
    tensor = numpy_helper.from_array(np.zeros(2))
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    graph.node[0].attribute.append(helper.make_attribute("value", tensor))


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda graph: setattr(graph.node[0], "op_type", "Loop"), "the operator 'Loop'"),
        (lambda graph: setattr(graph.node[0], "domain", "com.microsoft"), "the operator"),
        (lambda graph: graph.node[0].attribute.append(helper.make_attribute("body", graph)), "plain op"),
        (lambda graph: graph.node[0].input.append("absent"), "cannot run"),
        (with_outside_tensor, "inside the file"),
        (with_outside_attribute, "inside the file"),
    ],
)
def test_a_file_whose_graph_is_more_than_data_is_refused(tmp_path, alter, message):
    state = read_state(FORMATS / "3/linear.coverfit").state
    graph = state["model"]["predictor"]["graph"]
    model = onnx.load_from_string(zlib.decompress(graph["packed"]))
    alter(model.graph)
    graph["packed"] = np.frombuffer(zlib.compress(model.SerializeToString()), np.uint8)
    write_state(tmp_path / "model", state)
    with pytest.raises(ModelFileError, match=message):
        coverfit.load(tmp_path / "model")


def test_the_schema_is_a_part_of_onnxs_own():
    def compare(ours, theirs):
        for field in ours.fields:
            same = theirs.fields_by_name[field.name]
            assert field.number == same.number
            if field.message_type:
                compare(field.message_type, same.message_type)

    compare(schema.ModelProto.DESCRIPTOR, onnx.ModelProto.DESCRIPTOR)
    for name, code in schema.DATA_TYPES.items():
        assert helper.np_dtype_to_tensor_dtype(np.dtype(name)) == code


def test_the_command_imports_only_what_its_files_need(tmp_path):
    pl.DataFrame([ROW]).write_csv(tmp_path / "row.csv")
    script = f"""
import sys
from coverfit.cli import app
app(["predict", {str(FORMATS / "3/trees.coverfit")!r}, "row.csv"], standalone_mode=False)
slow = {{"onnx", "scipy.special", "pyarrow", "xlsxwriter", "joblib", "sklearn", "pandas"}} & set(sys.modules)
assert not slow, slow
"""
    assert b"bound" in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)


def test_a_checkpoint_is_not_taken_for_a_model(tmp_path):
    write_state(tmp_path / "model", {"fingerprint": "0"})
    with pytest.raises(ModelFileError, match="does not hold a whole model"):
        coverfit.load(tmp_path / "model")


def test_a_dict_of_single_values_is_one_row():
    model = coverfit.load(FORMATS / "2/default.coverfit")
    assert model.predict(ROW).shape == (1, 2, 2)
    for frame in (pl.DataFrame([ROW]), pd.DataFrame([ROW])):
        assert np.array_equal(model.predict(ROW), model.predict(frame))


@pytest.mark.parametrize("value", [3, -2.5, 10**15 + 1, np.nan, np.inf, True, "", "a", None])
def test_a_single_value_is_read_as_it_is_among_others(value):
    alone, first = as_column("x", [value]), as_column("x", [value, value])[:1]
    assert (alone.kind, alone.values.dtype, alone.texts()) == (first.kind, first.values.dtype, first.texts())


def test_a_single_date_has_the_features_that_it_has_among_others():
    hours = pd.date_range("2011-12-25", "2013-03-12", freq="67h", tz="America/New_York")
    table = as_table(pd.DataFrame({"when": [*hours, pd.NaT]}))
    encoder = Encoder.fit(table)
    alone = [encoder.transform(table[row : row + 1]).numbers[0] for row in range(len(table))]
    assert np.array_equal(alone, encoder.transform(table).numbers, equal_nan=True)


@pytest.mark.parametrize(("fastest", "has_cosines"), [(0.0, False), (5.0, False), (140.0, True), (1e4, True)])
def test_polynomials_give_a_networks_periodic_embeddings(fastest, has_cosines):
    random, members, waves = np.random.default_rng(0), 5, 20
    frequencies = fastest * np.cos(np.arange(members * waves)).reshape(members, 1, waves, 1) ** 7
    phases, mixes = random.normal(size=frequencies.shape), random.normal(size=(members, 1, 3, waves))
    layer = {"weights.0": np.tile(2 * np.eye(4), (members, 1, 1)), "biases.0": np.zeros((members, 4, 1))}
    embedding = {
        "frequencies": frequencies,
        "phases": phases,
        "mixes": mixes,
        "gains": np.ones((members, 1, 4)),
    }
    network = Network(Scaler(np.zeros(1), np.ones(1), np.zeros(0, int)), embedding | layer)
    numbers = np.r_[-1e9, 1e9, random.standard_cauchy(600)]
    features = Features(numbers[:, None], np.zeros((len(numbers), 0)), ())
    graph = Graph.of(lambda given, _: network(given)[:, 1:].transpose(2, 0, 1), features)
    expected = mixes[:, 0] @ np.cos(frequencies[:, 0] * numbers / np.hypot(1, numbers / 3) + phases[:, 0])
    np.testing.assert_allclose(graph(features), expected.transpose(2, 0, 1), rtol=0, atol=1e-10)
    assert any(node.op_type == "Cos" for node in graph.proto().graph.node) == has_cosines


def test_the_number_of_threads_changes_no_bound(monkeypatch):
    model = coverfit.load(FORMATS / "2/default.coverfit")
    frame = pl.DataFrame([ROW | {"distance": 200 + row, "temp_prev_hour": 60} for row in range(1500)])
    found = []
    for threads in (1, 3):
        monkeypatch.setattr("coverfit.threads.cores", lambda threads=threads: threads)
        found.append(model.model_.raw(as_table(frame)))
    assert np.array_equal(*found)


def test_a_batch_is_predicted_while_another_thread_imports_pytorch(monkeypatch):
    model, frame = (
        coverfit.load(FORMATS / "2/default.coverfit"),
        pl.DataFrame([ROW | {"temp_prev_hour": 60}] * 1500),
    )
    expected = model.model_.raw(table := as_table(frame))
    monkeypatch.setitem(sys.modules, "torch", type(sys)("torch"))
    assert np.array_equal(model.model_.raw(table), expected)


def test_one_run_gives_bounds_chances_and_means_and_warns_where_it_is_called(monkeypatch):
    model, runs, run = coverfit.load(FORMATS / "3/trees.coverfit"), [], Graph.__call__
    row = ROW | {"distance": 10**6}
    with pytest.warns(coverfit.CoverfitWarning) as told:
        apart = model.predict(row), model.predict(row, cover=0.6), model.chance(row, 5), model.expected(row)
        monkeypatch.setattr(Graph, "__call__", lambda *given: runs.append(1) or run(*given))
        once = model.answers(row)
    assert {each.filename for each in told} == {__file__}
    assert all(map(np.array_equal, apart, (once.bounds(), once.bounds(0.6), once.chance(5), once.expected())))
    assert len(runs) == 1


def test_serving_imports_no_trainer_and_survives_a_fork():
    script = f"""
import multiprocessing, sys
import coverfit
for version in (1, 2):
    model = coverfit.load({str(FORMATS)!r} + f"/{{version}}/default.coverfit")
    model.predict({ROW})
assert not {{"torch", "lightgbm", "polars"}} & set(sys.modules)

import polars as pl
frame = pl.DataFrame([{ROW}] * 3000).sort("origin")
frame = pl.concat([frame, frame.with_columns(pl.col("origin").str.replace("EWR", "JFK"))], rechunk=False)
expected = model.predict(frame)
child = multiprocessing.get_context("fork").Process(
    target=lambda: sys.exit(int((model.predict(frame) != expected).any())), daemon=True
)
child.start()
child.join(60)
assert child.exitcode == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"OMP_NUM_THREADS": "2"})


def test_a_model_loaded_without_scikit_learn_is_a_whole_estimator():
    script = f"""
import os, pickle, sys
import coverfit
first, second, third = (coverfit.load({str(FORMATS / "2/trees.coverfit")!r}) for _ in range(3))
bounds = first.predict({ROW})
assert not isinstance(first, (dict, os.PathLike))
assert not {{"sklearn", "torch", "lightgbm"}} & set(sys.modules)
assert isinstance(first, coverfit.BoundRegressor) and not isinstance(first, coverfit.Forecaster)
assert type(first) is not coverfit.BoundRegressor
from sklearn.base import clone, is_regressor
assert is_regressor(second) and clone(second).side == "lower" and "BoundRegressor" in repr(second)
assert second.set_params(side="upper", learner="linear") is second and second.get_params()["side"] == "upper"
assert second.fit([[row] for row in range(600)], range(600)).predict([[5]]).round() == 5
assert pickle.loads(pickle.dumps(third)).predict({ROW}) == bounds
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def saved_with(tmp_path, packed):
    state = read_state(FORMATS / "3/linear.coverfit").state
    state["model"]["predictor"]["graph"]["packed"] = np.frombuffer(packed, np.uint8)
    write_state(tmp_path / "model", state)
    return tmp_path / "model"


def cube(size):
    """A few kilobytes that ask for `size ** 3` numbers, and for a copy of them as the output."""

    def formula(features, _):
        line = features.numbers.tape.constant(np.zeros(size))
        plane = line[:, None, None] + line[None, :, None]
        return features.numbers.tape.node("Add", [plane, line], np.zeros((2, 1, 1)))

    return Graph.of(formula, Features(np.zeros((1, 1)), np.zeros((1, 0)), ()))


def test_a_graph_that_asks_for_too_much_is_refused_before_it_runs(tmp_path):
    cube(406).check(None)
    for size in (407, 700):
        with pytest.raises(ModelFileError, match="within the limits of 134,217,728 numbers"):
            coverfit.load(saved_with(tmp_path, cube(size).packed.tobytes()))


def test_a_graph_whose_sizes_depend_on_its_values_is_refused():
    def formula(features, _):
        sizes = features.categories.astype(np.int64).sum(0)
        return features.numbers.tape.node("Reshape", [features.numbers, sizes], np.zeros((2, 1)))

    with pytest.raises(ModelFileError, match="within the limits"):
        Graph.of(formula, Features(np.zeros((1, 1)), np.zeros((1, 2)), (2, 2))).check(None)


def test_a_graph_that_unpacks_to_too_much_is_refused(tmp_path):
    with pytest.raises(ModelFileError, match="cannot be read"):
        coverfit.load(saved_with(tmp_path, zlib.compress(bytes(2**22))))
    with pytest.raises(ModelFileError, match="unpacks to more than its limit"):
        coverfit.load(saved_with(tmp_path, zlib.compress(bytes(2**23))))


@pytest.mark.parametrize("name", ["trees", "forecast_totals"])
def test_a_runtime_that_gives_other_bounds_is_refused(monkeypatch, name):
    run = Graph.__call__
    monkeypatch.setattr(Graph, "__call__", lambda *given: run(*given) * (1 + 1e-12))
    coverfit.load(FORMATS / f"3/{name}.coverfit")
    monkeypatch.setattr(Graph, "__call__", lambda *given: run(*given) * (1 + 1e-6))
    with pytest.raises(ModelFileError, match="gives other bounds"):
        coverfit.load(FORMATS / f"3/{name}.coverfit")


@pytest.mark.parametrize(
    "alter",
    [
        lambda state: state["probe"]["features"].update(numbers=np.zeros((2**36, 0))),
        lambda state: state["probe"]["features"].update(numbers=np.zeros((8, 1))),
        lambda state: state["model"]["examples"]["reading"].update(horizon=30_000_000),
        lambda state: state["model"]["model"]["offsets"].update(tables=[]),
    ],
)
def test_a_file_whose_sizes_disagree_is_refused(tmp_path, alter):
    state = read_state(FORMATS / "3/forecast_intervals.coverfit").state
    alter(state)
    write_state(tmp_path / "model", state)
    with pytest.raises(ModelFileError, match="does not hold a whole model"):
        coverfit.load(tmp_path / "model")
