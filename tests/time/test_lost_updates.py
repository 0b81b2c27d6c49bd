"""No outcome is lost to another thread or process, or dropped in silence."""

import copy
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import coverfit
from coverfit import BoundRegressor, CoverfitError, CoverfitWarning, Forecaster
from coverfit.files import replacing

FORMATS = Path(__file__).parents[1] / "formats"


def give(model, rows):
    return model.update(rows.drop("minutes"), rows["minutes"])


def test_four_threads_count_all_their_outcomes(model, orders):
    start = threading.Barrier(4)

    def work(part):
        start.wait()
        give(model, orders[1000 + 50 * part : 1050 + 50 * part])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert model.outcomes_ == 200


def test_a_fitted_model_is_not_saved_over_anothers_update(model, orders, tmp_path):
    model.save(path := tmp_path / "model")
    give(coverfit.load(path), orders[1000:1100]).save(path)
    with pytest.raises(CoverfitError, match="another update"):
        give(model, orders[1100:1110]).save(path)
    assert coverfit.load(path).outcomes_ == 100
    model.fit(orders[:300].drop("minutes"), orders[:300]["minutes"]).save(path)
    assert coverfit.load(path).outcomes_ == 0


def test_of_two_updates_of_one_forecaster_the_second_is_refused(tmp_path):
    weeks, series = np.divmod(np.arange(600), 10)
    X, y = pl.DataFrame({"week": weeks, "sku": series}), np.random.default_rng(0).poisson(20, 600)
    Forecaster(time="week", series="sku", learner="linear").fit(X[:400], y[:400]).save(path := tmp_path / "f")
    first, second = coverfit.load(path), coverfit.load(path)
    first.update(X, y).save(path)
    with pytest.raises(CoverfitError, match="another update"):
        second.update(X[:450], y[:450]).save(path)
    assert coverfit.load(path).outcomes_ == 200


def test_a_refit_that_is_being_written_is_not_undone_by_an_update(model, orders, tmp_path):
    model.save(path := tmp_path / "model")
    updating, refit = give(coverfit.load(path), orders[1000:1010]), FORMATS / "2/linear.coverfit"
    with ThreadPoolExecutor(1) as pool:
        with replacing(path) as file:
            saving = pool.submit(updating.save, path)
            with pytest.raises(TimeoutError):
                saving.result(0.3)
            file.write(refit.read_bytes())
        with pytest.raises(CoverfitError, match="has changed"):
            saving.result()
    assert path.read_bytes() == refit.read_bytes()


def test_processes_that_write_one_file_take_turns_and_leave_nothing_behind(tmp_path):
    script = """
import pathlib, sys
from coverfit.files import replacing
path = pathlib.Path(sys.argv[1])
for _ in range(40):
    with replacing(path) as file:
        file.write(b"%d" % (int(path.read_bytes()) + 1))
"""
    (path := tmp_path / "count").write_bytes(b"0")
    children = [subprocess.Popen([sys.executable, "-c", script, path]) for _ in range(4)]
    assert [child.wait() for child in children] == [0] * 4
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("count", b"160")]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGKILL"])
def test_the_next_write_clears_what_a_killed_one_left(tmp_path, name):
    script = f"""
import os, signal, sys
from coverfit.files import replacing
with replacing(sys.argv[1]) as file:
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.kill(os.getpid(), signal.{name})
"""
    assert (
        subprocess.run([sys.executable, "-c", script, tmp_path / "out"]).returncode == -signal.Signals[name]
    )
    assert os.listdir(tmp_path)
    with replacing(tmp_path / "out"):
        pass
    assert os.listdir(tmp_path) == ["out"]


def test_a_prediction_goes_on_while_another_thread_imports_pandas():
    script = f"""
import sys, types
import coverfit
model = coverfit.load({str(FORMATS / "2/updated.coverfit")!r})
assert model.outcomes_ == 200 and "sklearn" not in sys.modules
for name in ("pandas", "polars", "scipy.sparse"):
    sys.modules.setdefault(name, types.ModuleType(name))  # as it is at the start of its import
assert model.predict(dict(a=0.5, b=0.5, day=99, shop="x")).shape == (1, 2)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture(scope="module")
def numbered(orders):
    rows = orders.with_columns(order=pl.int_range(len(orders)))
    model = BoundRegressor(time="placed", row_id="order", learner="linear")
    return rows, model.fit(rows[:500].drop("minutes"), rows[:500]["minutes"])


def test_other_outcomes_under_one_id_are_named(numbered):
    rows, model = numbered[0][500:550].with_columns(pl.col("order") // 2), copy.deepcopy(numbered[1])
    with pytest.warns(
        CoverfitWarning, match="25 of 50 rows are left out, since a later row has their 'order'"
    ):
        assert give(model, rows).outcomes_ == 25
    with pytest.warns(CoverfitWarning, match="25 of 25 rows were counted before"):
        give(give(model, numbered[0][600:610]), rows[::2])


def test_a_revision_that_is_skipped_is_named_and_a_plain_repeat_is_not(numbered):
    rows, model = numbered[0], copy.deepcopy(numbered[1])
    give(give(model, rows[500:550]), rows[550:600])
    with warnings.catch_warnings(action="error"):
        give(give(model, rows[500:550]), pl.concat([rows[500:600], rows[590:600]]))
    for revised in (rows[510:513], rows[500:550]):
        with pytest.warns(
            CoverfitWarning, match=f"{len(revised)} of {len(revised)} rows were counted before"
        ):
            give(model, revised.with_columns(pl.col("minutes") + 5))


@pytest.mark.parametrize("censored", [None, np.zeros(600, bool)])
def test_a_quiet_spell_is_covered_and_lowers_the_bound(censored):
    random = np.random.default_rng(0)
    X = pl.DataFrame({"day": np.arange(2600) // 20, "x": random.random(2600)})
    model = BoundRegressor(time="day", learner="linear").fit(X[:2000], random.poisson(0.3 * X["x"][:2000]))
    verdict, before = model.check(X[2000:], np.zeros(600), censored=censored), model.predict(X[2000:])
    assert verdict.status == "holds" and verdict.findings[0].covered == 600
    assert model.update(X[2000:], np.zeros(600), censored=censored).predict(X[2000:]).mean() <= before.mean()


def test_labels_on_the_bound_are_whole_if_the_user_says_so(model, orders):
    X = orders[1000:1400].drop("minutes")
    sales, whole = model.predict(X), np.zeros(400, bool)
    assert model.check(X, sales).status == "broken"
    assert model.check(X, sales, censored=whole).findings[0].covered == 400
    told = copy.deepcopy(model).update(X, sales, censored=whole)
    assert told.predict(X).mean() < model.update(X, sales).predict(X).mean() - 0.3
