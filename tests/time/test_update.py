import copy
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import coverfit
from coverfit import BoundRegressor, CoverfitError, CoverfitWarning
from coverfit.adjustments import ledger
from coverfit.frames.tables import as_table
from coverfit.storage.file import read_state
from coverfit.storage.records import to_record


def give(model, rows):
    return model.update(rows.drop("minutes"), rows["minutes"])


def test_updates_restore_the_share_in_each_group(model, orders):
    late, bounds = orders[2000:], []
    assert (model.predict(late) >= late["minutes"].to_numpy()).mean() < 0.5
    for day in orders[1000:].iter_slices(48):
        bounds.append(model.predict(day))
        give(model, day)
    late = late.with_columns(covered=np.concatenate(bounds)[1000:] >= late["minutes"].to_numpy())
    for shop in late.partition_by("shop"):
        assert shop["covered"].mean() == pytest.approx(0.9, abs=0.04)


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
    for name, rows in (("early", orders[1000:2200]), ("late", orders[2200:])):
        for batch in rows.iter_slices(100):
            give(model, batch)
        model.save(tmp_path / name)
    # The state has a fixed size, but its numbers and counters take a varying number of digits.
    assert (tmp_path / "late").stat().st_size < 1.01 * (tmp_path / "early").stat().st_size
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
        "import os, signal, sys; from coverfit.storage.file import read_state, write_state\n"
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
        ({"time": None, "calibration_size": 40}, "orders the rows"),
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
    table = as_table(orders.drop("minutes"))
    assert model.model_.predictor.raw(table) == pytest.approx(fitted.model_.predictor.raw(table))
    # The shift arrives through the correction, which has had only these 200 rows and shrinks it a little.
    assert model.predict(orders[1000:1024]) == pytest.approx(fitted.predict(orders[1000:1024]) + 7, abs=1)


def by_day(orders, whole=False):
    rows = orders.with_columns(pl.col("placed").dt.date(), order=pl.int_range(len(orders)))
    return rows.with_columns(pl.col("minutes", "size").round()) if whole else rows


@pytest.fixture(scope="module")
def daily(orders):
    def fit(**parameters):
        rows = by_day(orders)[:960].drop(() if parameters else "order")
        return BoundRegressor(time="placed", learner="linear", **parameters).fit(
            rows.drop("minutes"), rows["minutes"]
        )

    return {False: fit(), True: fit(row_id="order")}


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize(
    "provisional",
    [
        pl.when(pl.col("placed") == pl.col("placed").max())
        .then(0.7 * pl.col("minutes"))
        .otherwise("minutes")
        .alias("minutes"),
        pl.col("size") + pl.len() % 7 / 10,
        pl.col("size", "minutes").round(2),
    ],
    ids=["a label", "a feature", "precision"],
)
def test_each_outcome_counts_once_at_its_latest_value(daily, orders, with_ids, provisional):
    rows, (revised, plain) = by_day(orders)[960:1104], (copy.deepcopy(daily[with_ids]) for _ in range(2))
    for end in range(24, 145, 24):
        give(revised, rows[:end].with_columns(provisional))
        give(plain, rows[end - 24 : end])
    assert give(revised, rows).outcomes_ == 144
    assert revised.predict(orders[1104:1200]) == pytest.approx(plain.predict(orders[1104:1200]), rel=1e-9)


@pytest.mark.parametrize("with_ids", [False, True])
def test_several_batches_a_day_all_count_and_overlapping_ones_count_once(daily, orders, with_ids):
    rows, model = by_day(orders, whole=True)[960:], copy.deepcopy(daily[with_ids])
    for batch in rows[:72].iter_slices(4):
        give(give(model, batch), batch)
    assert model.outcomes_ == 72
    for start in (60, 100, 150, 195):
        give(model, rows[start : start + 60])
    assert model.outcomes_ == 255


def test_rows_that_may_be_new_or_given_again_ask_for_an_id(daily, orders):
    rows = by_day(orders)[960:1056]
    with pytest.raises(CoverfitError, match="row_id"):
        give(give(copy.deepcopy(daily[False]), rows[::2]), rows[1::8])
    model = give(give(copy.deepcopy(daily[True]), rows[::2]), rows[1::8])
    assert model.outcomes_ == 60 and model.predict(rows.drop("order")).shape == (96,)
    with pytest.raises(CoverfitError, match="no column 'order'"):
        give(model, rows.drop("order"))


def test_the_ledger_of_single_outcomes_is_the_same_whatever_their_values(model, orders):
    other = copy.deepcopy(model)
    for row in orders[1000:1020].iter_slices(1):
        give(model, row)
        give(other, row.with_columns(pl.col("size", "minutes") + 1))
    np.testing.assert_equal(*(to_record(each.model_.history.ledger) for each in (model, other)))


def test_a_file_of_format_1_loses_its_hashes_when_saved_again(tmp_path):
    path = Path(__file__).parents[1] / "formats/1/default.coverfit"
    marks = read_state(path)[1]["model"]["history"]["ledger"]["marks"]
    coverfit.load(path).save(tmp_path / "model")
    assert len(marks) and not any(mark.tobytes() in (tmp_path / "model").read_bytes() for mark in marks)


def test_of_two_updates_of_one_file_the_second_is_refused(model, orders, tmp_path):
    model.save(path := tmp_path / "model")
    first, second = coverfit.load(path), coverfit.load(path)
    give(first, orders[1000:1010]).save(path)
    with pytest.raises(CoverfitError, match="another update"):
        give(second, orders[1010:1030]).save(path)
    give(first, orders[1030:1035]).save(path)
    assert coverfit.load(path).outcomes_ == 15
