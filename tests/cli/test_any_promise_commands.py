import io
import json

import numpy as np
import onnxruntime
import polars as pl
import pytest

import coverfit


def table(result):
    return pl.read_csv(io.StringIO(result.stdout), schema_overrides={"zip": pl.String})


@pytest.fixture
def small(run, parcels):
    """A model of one column, with its rows."""
    run("fit parcels.csv -t days --features size --cover 80% --learner linear -o m.coverfit")
    return coverfit.load("m.coverfit"), parcels.select("size")


def test_predict_gives_other_shares_chances_and_means(run, small, parcels):
    model, X = small
    parcels.with_columns(due=pl.when(pl.col("size") > 2).then(pl.col("days"))).write_csv("due.csv")
    found = table(run("predict m.coverfit due.csv --cover 95%,50% --chance DUE --expected --prefix p_"))
    assert found.columns[-4:] == ["p_bound_95", "p_bound_50", "p_chance", "p_expected"]
    assert found["p_bound_95", "p_bound_50"].to_numpy() == pytest.approx(model.predict(X, cover=[0.95, 0.5]))
    chances = np.where(X["size"] > 2, model.chance(X, parcels["days"]), np.nan)
    assert found["p_chance"].to_numpy() == pytest.approx(chances, nan_ok=True)
    assert found["p_expected"].to_numpy() == pytest.approx(model.expected(X))
    found = table(run("predict m.coverfit parcels.csv --cover 50% --chance 12"))
    assert found["bound"].to_numpy() == pytest.approx(model.predict(X, cover=0.5))
    assert found["chance"].to_numpy() == pytest.approx(model.chance(X, 12))
    parcels.clear().write_csv("none.csv")
    assert table(run("predict m.coverfit none.csv --chance 1 --expected")).columns[-2:] == [
        "chance",
        "expected",
    ]
    for options, reason in {
        "--chance dys": "Did you mean 'days'",
        "--chance carrier": "carrier",
        "--cover 99.99%": "rows",
        "--cover 50% --explain": "takes no --cover",
    }.items():
        assert reason in run(f"predict m.coverfit parcels.csv {options}", 2).stderr


def test_a_chance_reads_durations_as_the_target_was_read(run, parcels):
    minutes = (parcels["days"] * 10).round().cast(int)
    parcels.select("size", took=minutes.cast(str) + "min", limit=pl.lit("2h")).write_csv("jobs.csv")
    run("fit jobs.csv -t took --features size --learner linear -o m.coverfit")
    wanted = coverfit.load("m.coverfit").chance(parcels.select("size"), 7200)
    assert wanted.min() < 0.1 and wanted.max() > 0.9
    for value in ("limit", "2h", "120min"):
        assert table(run(f"predict m.coverfit jobs.csv --chance {value}"))[
            "chance"
        ].to_numpy() == pytest.approx(wanted)


def test_export_tradeoff_and_recalibrate(run, small, parcels):
    model, X = small
    run("export m.coverfit --cover 60% -o m.onnx")
    (exported,) = onnxruntime.InferenceSession("m.onnx").run(["bounds"], {"size": X["size"].to_numpy()})
    assert exported == pytest.approx(model.predict(X, cover=0.6))

    assert json.loads(run("tradeoff m.coverfit --json").stdout) == model.tradeoff().to_dicts()
    header, *lines = run("tradeoff m.coverfit").stdout.splitlines()
    assert header.split("   ")[0] == "Cover" and len(lines) == len(model.tradeoff())

    parcels.with_columns(pl.col("days") + 5).write_csv("slower.csv")
    run("check m.coverfit slower.csv", 1)
    assert "161 of 200" in run("recalibrate m.coverfit slower.csv -o m.coverfit").stdout
    assert (parcels["days"] + 5 <= table(run("predict m.coverfit slower.csv"))["bound"]).sum() >= 161


def test_the_commands_keep_a_fill_rate(run, parcels):
    parcels.with_row_index("day")[:150].write_csv("early.csv")
    parcels.with_row_index("day")[150:].write_csv("late.csv")
    options = "early.csv -t days --features size --time day --fill-rate 90% --learner linear"
    assert "90% of the demand" in run(f"fit {options} -o m.coverfit").stdout
    assert "for a fill rate of 90% moved" in run("update m.coverfit late.csv -o next.coverfit").stderr
    assert "update" in run("recalibrate m.coverfit late.csv -o next.coverfit", 2).stderr
    assert "takes no --fill-rate" in run(f"compare {options}", 2).stderr
    assert "--fill-rate and --cover" in run(f"fit {options} --cover 90% -o m.coverfit", 2).stderr
    assert (
        "90% of the demand"
        in run(f"forecast {options.replace('--features size', '--drop zip,sent,carrier,size')}").stderr
    )
