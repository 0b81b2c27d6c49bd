import io

import numpy as np
import polars as pl
import pytest

import coverfit
from coverfit.cli.options import ModelOptions
from coverfit.datafiles.roles import Roles

FIT = "fit parcels.csv --target days --learner linear -o days.coverfit"


def test_a_count_holds_in_the_written_bounds(run):
    result = run(f"{FIT} --count 150 --holds-on training --features size")
    assert "Read 200 rows from parcels.csv" in result.stderr
    assert "Left out: 'zip', 'sent', 'carrier'" in result.stderr
    assert result.stdout.strip() == str(coverfit.load("days.coverfit").certificate_).strip()
    rows = pl.read_csv(io.StringIO(run("predict days.coverfit parcels.csv").stdout))
    assert (rows["bound"] >= rows["days"]).sum() == 150


def test_every_format_gives_the_same_model(run, parcels):
    dated = parcels.with_columns(pl.col("sent").str.to_date("%d/%m/%Y"))
    dated[:90].write_parquet("a.parquet")
    dated[90:].write_parquet("b.parquet")
    dated.write_excel("parcels.xlsx", position="B3")
    parcels.write_csv("european.csv", separator=";", decimal_comma=True, include_bom=True)
    found = []
    for data in ("parcels.csv", "'*.parquet'", "parcels.xlsx", "european.csv"):
        run(f"fit {data} -t DAYS --by Carrier --learner linear --calibration-size 60 -o days.coverfit")
        found.append(coverfit.load("days.coverfit").predict(dated))
    np.testing.assert_allclose(found[1:], [found[0]] * 3, rtol=1e-9)


def test_options_reach_the_estimator(run):
    run(
        f"{FIT} --cover 50%,0.6 --cover 70% --side both --loss absolute --confidence 80% --by carrier,zip "
        "--time sent --calibration-size 100 --round-to 0.5 --limits 1, "
        "--solver implicit --device cpu --seed 3 -q"
    )
    model = coverfit.load("days.coverfit")
    assert model.get_params() == coverfit.BoundRegressor().get_params() | {
        "cover": [0.5, 0.6, 0.7], "count": None, "side": "both", "loss": "absolute", "holds_on": "new",
        "confidence": 0.8, "by": ["carrier", "zip"], "time": "sent", "calibration_size": 100, "round_to": 0.5,
        "limits": (1, None), "learner": "linear", "solver": "implicit", "device": "cpu", "random_state": 3,
        "verbose": False,
    }  # fmt: skip
    header = run("predict days.coverfit parcels.csv").stdout.splitlines()[0]
    assert header.endswith("days,lower_50,lower_60,lower_70,upper_50,upper_60,upper_70")


def test_percentages_are_exact_and_defaults_are_the_estimators():
    parameters = ModelOptions(cover=["99.9%"], calibration_size="30%", limits="none").parameters()
    assert (parameters["cover"], parameters["calibration_size"], parameters["limits"]) == (0.999, 0.3, None)
    assert ModelOptions().parameters() | Roles("y", ()).parameters() == coverfit.BoundRegressor().get_params()


def test_weights_and_calibration_rows_are_used_as_in_python(run, parcels):
    rows = parcels.select("size", "days", parcels=pl.int_range(200) % 3 + 1)
    rows[:100].write_csv("parcels.csv")
    rows[100:].write_csv("later.csv")
    run(f"{FIT} --weight parcels --calibration later.csv")
    first, later = ((part.select("size"), part["days"], part["parcels"]) for part in (rows[:100], rows[100:]))
    expected = coverfit.BoundRegressor(learner="linear").fit(*first, calibration=later)
    np.testing.assert_allclose(coverfit.load("days.coverfit").predict(rows), expected.predict(rows))


def test_the_test_file_is_evaluated_and_its_rows_are_skipped_by_name(run, parcels, folder):
    rows = parcels.select("size", "days")
    rows[:150].write_csv("parcels.csv")
    (folder / "new.csv").write_text(rows[150:].write_csv() + "from Ann\n")
    assert "--skip-row new.csv:52" in run(f"{FIT} --test new.csv", status=2).stderr
    result = run(f"{FIT} --test new.csv --skip-row new.csv:52 --calibration-size 30")
    assert str(coverfit.load("days.coverfit").evaluate(rows[150:], rows["days"][150:])) in result.stdout


def test_missing_targets_are_dropped_only_on_request(run, parcels):
    parcels.with_columns(days=parcels["days"].clone().scatter([3, 7], [None, np.inf])).write_csv(
        "parcels.csv"
    )
    where = "2 of the 200 rows of parcels.csv (the first is row 5)"
    assert (
        f"{where}. Fill them in, or leave those rows out with --drop-missing-target"
        in run(FIT, status=2).stderr
    )
    assert f"Left out {where}" in run(f"{FIT} --drop-missing-target --calibration-size 40").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target dayz", "no column 'dayz'. Did you mean 'days'?"),
        ("--target carrier", "row 2, column 'carrier'"),
        ("--by [red]", "no column '[red]'"),
        ("--by days", "'days' is given to --target and to another option"),
        ("--by zip --drop zip", "'zip' is given to --drop"),
        ("--drop zip,sent,carrier,size", "no column left"),
        ("--time carrier", "is not a date"),
        ("--text days", "cannot be read as text"),
        ("--cover 90", "write 0.9"),
        ("--cover most", "--cover must be a share"),
        ("--count 5", "needs --holds-on training"),
        ("--limits 5", "--limits must be LOW,HIGH"),
        ("--dates iso", "--dates must be one of"),
        ("--separator ;;", "--separator must be one character"),
        ("--skip-row last", "--skip-row takes row numbers"),
        ("--test absent.csv", "There is no file absent.csv"),
        ("--test ./parcels.csv", "must be different files"),
        ("-o ./parcels.csv", "would overwrite the input"),
        ("-o absent/days.coverfit", "there is no folder"),
    ],
)
def test_bad_input_gives_one_message_and_keeps_the_old_model(run, folder, options, message):
    (folder / "days.coverfit").write_text("old")
    result = run(f"{FIT} {options}", status=2)
    assert message in result.stderr.splitlines()[-1]
    assert (result.stdout, (folder / "days.coverfit").read_text()) == ("", "old")


def test_an_interrupted_fit_keeps_the_old_model(run, folder, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(coverfit.BoundRegressor, "fit", interrupt)
    (folder / "days.coverfit").write_text("old")
    run(FIT, status=130)
    assert (folder / "days.coverfit").read_text() == "old"
