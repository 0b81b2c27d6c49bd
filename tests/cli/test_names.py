"""A column that names something keeps its cells, in every command and format."""

import json
import warnings
from pathlib import Path

import fastexcel
import numpy as np
import polars as pl
import pytest

import coverfit

DIGITS = ["101", "4006381333931", "1E5", "+44", "1.1", "1.10"]
NAMES = [*DIGITS, "12oz", "007", "7", "NA", "null", "None", "-", "2024-01"]
FORMATS = ["csv", "xlsx", "parquet"]
FIT = "-t y --learner linear --calibration-size 50% -o model"
FORECAST = "-t y --time day --series sku --learner linear"


def rows_of(names, each=40):
    """The k-th name has outcomes of 100 k and a little."""
    random, places = np.random.default_rng(0), np.repeat(np.arange(len(names)), each)
    days, x = np.tile(np.arange(each), len(names)), random.uniform(1, 2, len(places)).round(2)
    y = (100 * (places + 1) + x + random.uniform(0, 1, len(places))).round(2)
    return pl.DataFrame({"sku": pl.Series(names).gather(places), "day": days, "x": x, "y": y})


def save(frame, name):
    {"csv": frame.write_csv, "xlsx": frame.write_excel, "parquet": frame.write_parquet}[name.split(".")[1]](
        name
    )
    return name


def read(name):
    if name.endswith(".xlsx"):
        return fastexcel.read_excel(name).load_sheet(0).to_polars()
    return pl.read_csv(name, schema_overrides={"sku": pl.String}) if ".csv" in name else pl.read_parquet(name)


def groups():
    return {tally.group for tally in coverfit.load("model").certificate_.groups}


def predicted(model, frame):
    with warnings.catch_warnings(action="error"):  # a group that is not found is warned of
        return model.predict(frame)


@pytest.mark.parametrize("names", [DIGITS, NAMES, ["2G", "4G", "8G"], ["TRUE", "FALSE"]])
@pytest.mark.parametrize(("given", "wanted"), [("csv", "xlsx"), ("xlsx", "parquet"), ("parquet", "csv")])
def test_a_forecast_names_its_series_as_the_history_and_the_plan_do(run, names, given, wanted):
    rows = rows_of(names)
    plan = save(rows.filter(day=39).drop("y").reverse(), f"plan.{wanted}")
    history = save(rows.filter(pl.col("day") < 39), f"rows.{given}")
    run(f"forecast {history} {FORECAST} --future {plan} -o out.{wanted}")
    found = read(f"out.{wanted}")
    assert found["sku"].to_list() == names
    assert found["bound"].to_numpy() == pytest.approx(100 * np.arange(1, len(names) + 1), rel=0.1)


@pytest.mark.parametrize(("form", "big"), [("xlsx", 4006381333931), ("parquet", 2**60 + 1)])
def test_series_that_are_true_numbers_stay_so_and_match_a_plan_in_text(run, form, big):
    rows = rows_of(names := [101, big, big + 1])
    save(rows.filter(day=39).drop("y"), "plan.csv")
    history = save(rows.filter(pl.col("day") < 39), f"rows.{form}")
    run(f"forecast {history} {FORECAST} --future plan.csv -o out.{form}")
    assert read(f"out.{form}")["sku"].to_list() == names


def test_a_message_names_a_series_as_it_is_written(run):
    rows = rows_of(DIGITS)
    save(pl.concat([rows, rows[-1]]), "rows.csv")
    assert "both for '1.10' in day 39" in run(f"forecast rows.csv {FORECAST}", 2).stderr


def test_a_series_without_a_name_or_with_an_error_for_one_is_pointed_out(run):
    save(rows_of(["#REF!", "b", None]), "rows.csv")
    assert "(the first is row 82)" in run(f"forecast rows.csv {FORECAST}", 2).stderr
    save(rows_of(["#REF!", "b", "c"]), "rows.csv")
    assert "has '#REF!', read as a name" in run(f"forecast rows.csv {FORECAST}").stderr


def test_spaces_do_not_split_a_series_and_come_back(run):
    save(rows_of(["a  ", "b  "]).with_columns(sku=pl.Series(["a"] + ["a  "] * 39 + ["b  "] * 40)), "rows.csv")
    run(f"forecast rows.csv {FORECAST} -o out.csv")
    assert read("out.csv")["sku"].to_list() == ["a  ", "b  "]


@pytest.mark.parametrize("form", FORMATS)
def test_a_formula_in_a_forecast_is_warned_of_as_in_a_prediction(run, form):
    rows = save(rows_of(["=1+1", "b"]), f"rows.{form}")
    run(f"fit {rows} {FIT}")
    for line in (f"forecast {rows} {FORECAST}", f"predict model {rows}", f"predict model {rows} -o out.csv"):
        with warnings.catch_warnings(action="always"):
            assert ("would run as formulas" in run(line).stderr) == (form != "csv")


@pytest.mark.parametrize("names", [DIGITS, NAMES])
@pytest.mark.parametrize("form", FORMATS)
def test_groups_keep_their_names_in_the_model_and_in_later_files(run, names, form):
    rows = rows_of(names, 60).drop("day")
    run(f"fit {save(rows, f'rows.{form}')} {FIT} --by sku")
    assert groups() == set(names)
    expected = predicted(coverfit.load("model"), rows)
    for later in FORMATS:
        run(f"predict model {save(rows, f'later.{later}')} -o out.{form}")
        assert read(f"out.{form}")["sku"].equals(rows["sku"])
        assert read(f"out.{form}")["bound"].to_numpy() == pytest.approx(expected)


def test_every_command_that_lists_groups_names_them_as_written(run):
    save(rows_of(DIGITS, 200), "rows.csv")
    run(f"fit rows.csv {FIT} --by sku --time day")
    run("report model rows.csv -o page.html")
    assert all(name in Path("page.html").read_text() for name in DIGITS)
    save(
        rows_of(DIGITS, 200).with_columns(
            pl.col("day") + 200, y=pl.col("y") + 50 * (pl.col("sku") == "1.10")
        ),
        "new.csv",
    )
    assert "1.10" in json.dumps(json.loads(run("check model new.csv --json", 1).stdout))
    run("update model new.csv -o model")
    assert groups() == set(DIGITS)


@pytest.mark.parametrize(
    "names", [[101, 102], [2**60 + 1, 2**60 + 2], [0.5, 1.5], [True, False], ["2G", "4G"], ["1h", "90m"]]
)
def test_the_command_and_python_find_each_others_groups(run, names):
    rows = rows_of(names, 100).drop("day")
    save(rows, "rows.csv")
    run(f"fit rows.csv {FIT} --by sku")
    for is_from_python in (False, True):
        if is_from_python:
            Path("model").unlink()
            model = coverfit.BoundRegressor(by="sku", learner="linear", calibration_size=0.5)
            model.fit(rows.drop("y"), rows["y"]).save("model")
        assert "Warning" not in run("predict model rows.csv -o out.csv").stderr
        assert read("out.csv")["bound"].to_numpy() == pytest.approx(predicted(coverfit.load("model"), rows))


def test_a_model_that_read_its_groups_as_numbers_goes_on_doing_so(run):
    save(rows_of(["1E2", "+44", "1.10", "NA"], 60).drop("day"), "rows.csv")
    run(f"fit rows.csv {FIT} --by sku --number sku")
    assert groups() == {"100", "44", "1.1", "(missing)"}
    assert "Warning" not in run("predict model rows.csv").stderr


def test_na_is_a_name_unless_it_is_called_missing(run):
    save(rows_of(["NA", "north"], 100).drop("day"), "rows.csv")
    assert "--missing NA changes that" in run(f"fit rows.csv {FIT} --by sku").stderr
    run(f"fit rows.csv {FIT} --by sku --missing NA")
    assert groups() == {"north", "(missing)"}


def test_row_ids_stay_apart_and_come_back(run):
    ids = [f"{whole}.{part}" for whole in range(100) for part in ("1", "10")]
    save(rows_of(["a"], 200).with_columns(sku=pl.Series(ids)), "rows.csv")
    run(f"fit rows.csv {FIT} --row-id sku --time day")
    for form in FORMATS:
        run(f"predict model rows.csv -o out.{form}")
        assert read(f"out.{form}")["sku"].to_list() == ids
    save(rows_of(NAMES, 1).with_columns(day=200), "new.csv")
    assert f"Counted {len(NAMES)} new outcomes." in run("update model new.csv -o model").stderr
