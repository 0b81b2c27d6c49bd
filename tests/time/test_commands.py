import json
import shlex
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

import coverfit
from coverfit.cli import app


def run(line, status=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, fitted, orders):
    monkeypatch.chdir(tmp_path)
    fitted.save("model")
    for name, rows in {"calm": orders[1000:1500], "few": orders[1000:1010], "slow": orders[1500:]}.items():
        rows.write_csv(f"{name}.csv")


def test_check_has_a_status_for_each_verdict(orders):
    assert "holds" in run("check model calm.csv").stdout
    assert json.loads(run("check model slow.csv --json", 1).stdout)["status"] == "broken"
    assert "Too few rows" in run("check model few.csv", 3).stdout
    orders.rename({"minutes": "taken"})[1000:1500].write_csv("renamed.csv")
    assert "no column 'minutes'" in run("check model renamed.csv", 2).stderr
    run("check model renamed.csv --target taken")


def test_check_streams_parts_and_skips_those_without_outcomes(orders):
    Path("parts").mkdir()
    for index, part in enumerate(orders[1500:].iter_slices(500)):
        part.write_parquet(f"parts/{index}.parquet")
    orders[:7].with_columns(minutes=pl.lit(None, pl.Float64)).write_parquet("parts/pending.parquet")
    assert "--drop-missing-target" in run("check model 'parts/*.parquet'", 2).stderr
    streamed = run("check model 'parts/*.parquet' --json --drop-missing-target", 1)
    assert streamed.stdout == run("check model slow.csv --json", 1).stdout
    assert "Left out 7 rows" in streamed.stderr


def test_update_in_place_counts_a_file_once(model, orders):
    assert "Counted 1,500 new outcomes" in run("update model slow.csv -o model").stderr
    assert "Counted 0 new outcomes, and skipped 1,500" in run("update model slow.csv -o again").stderr
    assert Path("again").read_bytes() == Path("model").read_bytes()
    model.update(orders[1500:], orders[1500:]["minutes"])
    assert coverfit.load("model").predict(orders) == pytest.approx(model.predict(orders))
    assert "overwrite" in run("update model slow.csv -o slow.csv", 2).stderr


def test_a_weighted_model_is_checked_with_its_weights(orders):
    orders[:1000].with_columns(value=pl.col("size")).write_csv("weighted.csv")
    run("fit weighted.csv -t minutes --weight value --learner linear -o weighted")
    overall = json.loads(run("check weighted weighted.csv --json").stdout)["overall"][0]
    assert overall["coverage"] != pytest.approx(overall["covered"] / overall["rows"])
    assert "--time" in run("update weighted weighted.csv -o next", 2).stderr


def test_backtest_prints_json_and_needs_time():
    line = "backtest slow.csv -t minutes --learner linear --every month --update week --delay 1d --start 50%"
    result = json.loads(run(f"{line} --time placed --json").stdout)
    assert (result["update"], result["delay"], result["fitted_rows"]) == ("1 week", "1 day", 726)
    assert [period["name"] for period in result["periods"]] == ["2024-04", "2024-05"]
    assert "--time" in run(line, 2).stderr
