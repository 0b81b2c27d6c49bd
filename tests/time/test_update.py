import copy
import io
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

import coverfit
from coverfit import BoundRegressor, CoverfitError, CoverfitWarning
from coverfit.model import ledger


def give(model, rows):
    return model.update(rows.drop("minutes"), rows["minutes"])


def test_updates_restore_the_share_in_each_group(model, orders):
    late = orders[2500:]
    assert (model.predict(late) >= late["minutes"].to_numpy()).mean() < 0.5
    for week in orders[1000:2500].iter_slices(168):
        give(model, week)
    for shop in late.partition_by("shop"):
        assert (model.predict(shop) >= shop["minutes"].to_numpy()).mean() == pytest.approx(0.9, abs=0.06)


def test_a_batch_counts_once_however_it_comes_back(model, orders, tmp_path):
    batch = orders[1500:1600]
    give(give(model, batch), orders[1600:1700]).save(tmp_path / "before")
    model = coverfit.load(tmp_path / "before")
    text = pd.read_csv(io.StringIO(batch.write_csv()))
    give(model, batch.reverse())
    give(model, batch[::3].select(reversed(batch.columns)).with_columns(note=pl.lit("again")))
    model.update(text, text["minutes"]).save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def test_a_growing_shuffled_file_equals_its_new_parts(model, orders):
    grown = copy.deepcopy(model)
    for end in (1600, 1700, 1800):
        give(model, orders[end - 100 : end])
        give(grown, orders[1500:end].sample(fraction=1, shuffle=True, seed=end))
    assert grown.outcomes_ == 300
    assert grown.predict(orders) == pytest.approx(model.predict(orders), rel=1e-12)


def test_late_rows_and_equal_rows_all_count(model, orders):
    give(give(model, orders[2000:2010]), orders[1500:1510])
    assert give(model, orders[[2500] * 3]).outcomes_ == 23
    assert give(model, orders[[2500] * 5]).outcomes_ == 25


def test_rows_of_the_fit_are_left_out(model, orders):
    with pytest.warns(CoverfitWarning, match="1,000 of 1,100 rows are left out"):
        assert give(model, orders[:1100]).outcomes_ == 100


def test_the_file_stops_growing_and_forgotten_rows_stay_counted(model, orders, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_REMEMBERED", 200)
    give(model, orders[1000:1200]).save(tmp_path / "early")
    give(model, orders[1200:]).save(tmp_path / "late")
    assert (tmp_path / "late").stat().st_size < (tmp_path / "early").stat().st_size + 64
    with pytest.warns(CoverfitWarning):
        assert give(model, orders).outcomes_ == 2000


def test_a_saved_model_goes_on_as_it_would_have(model, orders, tmp_path):
    give(model, orders[1400:1600]).save(tmp_path / "model")
    loaded = give(coverfit.load(tmp_path / "model"), orders[1600:1700])
    assert np.array_equal(loaded.predict(orders), give(model, orders[1600:1700]).predict(orders))


def test_a_killed_save_leaves_the_file_whole(model, orders, tmp_path):
    path = tmp_path / "model"
    model.save(path)
    before = path.read_bytes()
    # The kill comes once the new bytes are written, and before they are made durable.
    script = (
        "import os, signal, sys; from coverfit.model.file import read_state, write_state\n"
        "os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)\n"
        "write_state(sys.argv[1], read_state(sys.argv[2])[1])"
    )
    give(model, orders[1500:1600]).save(tmp_path / "next")
    killed = subprocess.run([sys.executable, "-c", script, path, tmp_path / "next"], env=os.environ)
    assert killed.returncode == -signal.SIGKILL
    assert path.read_bytes() == before
    assert give(coverfit.load(path), orders[1500:1600]).outcomes_ == 100


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"time": None}, "orders the rows"),
        ({"confidence": 0.9}, "confidence"),
        ({"holds_on": "training"}, "training"),
    ],
)
def test_updates_without_a_meaning_are_refused(orders, parameters, cause):
    model = BoundRegressor(time="placed", learner="linear").set_params(**parameters)
    model.fit(orders[:200].drop("minutes"), orders[:200]["minutes"])
    with pytest.raises(CoverfitError, match=cause):
        give(model, orders[200:300])


@pytest.mark.parametrize(
    ("placed", "cause"), [(pl.lit(5), "held dates"), (pl.lit(None), "10 rows have a missing time")]
)
def test_bad_times_are_refused(model, orders, placed, cause):
    with pytest.raises(CoverfitError, match=cause):
        give(model, orders[1500:1510].with_columns(placed=placed))


def test_a_fit_ignores_row_order_and_learns_nothing_from_its_latest_rows(fitted, orders):
    rows = orders[:1000].with_columns(pl.col("minutes") + 7 * (pl.int_range(1000) >= 800))
    rows = rows.sample(fraction=1, shuffle=True, seed=0)
    model = BoundRegressor(**fitted.get_params()).fit(rows.drop("minutes"), rows["minutes"])
    assert model.predict(orders) == pytest.approx(fitted.predict(orders) + 7)
