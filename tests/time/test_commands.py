import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import coverfit


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, fitted, orders):
    monkeypatch.chdir(tmp_path)
    fitted.save("model")
    for name, rows in {"calm": orders[1000:1500], "few": orders[1000:1010], "slow": orders[1500:]}.items():
        rows.write_csv(f"{name}.csv")


def test_check_has_a_status_for_each_verdict(run, orders):
    assert "holds" in run("check model calm.csv").stdout
    assert json.loads(run("check model slow.csv --json", 1).stdout)["status"] == "broken"
    assert "Too few rows" in run("check model few.csv", 3).stdout
    orders.rename({"minutes": "taken"})[1000:1500].write_csv("renamed.csv")
    assert "no column 'minutes'" in run("check model renamed.csv", 2).stderr
    run("check model renamed.csv --target taken")


def test_check_streams_parts_and_skips_those_without_outcomes(run, orders):
    Path("parts").mkdir()
    for index, part in enumerate(orders[1500:].iter_slices(500)):
        part.write_parquet(f"parts/{index}.parquet")
    orders[:7].with_columns(minutes=pl.lit(None, pl.Float64)).write_parquet("parts/pending.parquet")
    assert "--drop-missing-target" in run("check model 'parts/*.parquet'", 2).stderr
    streamed = run("check model 'parts/*.parquet' --json --drop-missing-target", 1)
    assert streamed.stdout == run("check model slow.csv --json", 1).stdout
    assert "Left out 7 rows" in streamed.stderr


def test_update_in_place_counts_a_file_once(run, model, orders):
    assert "Counted 1,500 new outcomes" in run("update model slow.csv -o model").stderr
    assert "Counted 0 new outcomes, and skipped 1,500" in run("update model slow.csv -o again").stderr
    assert Path("again").read_bytes() == Path("model").read_bytes()
    model.update(orders[1500:], orders[1500:]["minutes"])
    assert coverfit.load("model").predict(orders) == pytest.approx(model.predict(orders))
    assert "overwrite" in run("update model slow.csv -o slow.csv", 2).stderr


def test_a_weighted_model_is_checked_with_its_weights(run, orders):
    orders[:1000].with_columns(value=pl.col("size")).write_csv("weighted.csv")
    run("fit weighted.csv -t minutes --weight value --learner linear -o weighted")
    overall = json.loads(run("check weighted weighted.csv --json").stdout)["overall"][0]
    assert overall["coverage"] != pytest.approx(overall["covered"] / overall["rows"])
    assert "--time" in run("update weighted weighted.csv -o next", 2).stderr
    assert "of the weight" in run("check weighted weighted.csv").stdout
    model = coverfit.load("weighted")
    with pytest.warns(coverfit.CoverfitWarning, match="sample_weight"):
        model.check(orders, orders["minutes"])
    model.layout_ = None  # as from Python
    model.save("weighted")
    assert "--weight" in run("check weighted weighted.csv").stderr


def test_backtest_prints_json_and_needs_time(run):
    line = "backtest slow.csv -t minutes --learner linear --every month --update week --delay 1d --start 50%"
    result = json.loads(run(f"{line} --time placed --json").stdout)
    assert (result["update"], result["delay"], result["fitted_rows"]) == ("1 week", "1 day", 726)
    assert [period["name"] for period in result["periods"]] == ["2024-04", "2024-05"]
    assert "--time" in run(line, 2).stderr


def test_rows_that_files_share_count_once(run, orders):
    pl.concat([orders[1000:1100], orders[1000]]).write_parquet("a.parquet")
    orders[1050:1150].write_parquet("b.parquet")
    told = run("update model a.parquet b.parquet -o next").stderr
    assert "Counted 151 new outcomes, and skipped 50" in told
    assert "upper bound for 90% moved by" in told


def test_a_file_without_outcomes_is_too_few_rows_and_no_update(run, orders):
    orders[:0].write_csv("header.csv")
    orders[1000:1005].with_columns(minutes=None).write_csv("pending.csv")
    for data in ("header.csv", "pending.csv --drop-missing-target"):
        assert json.loads(run(f"check model {data} --json", 3).stdout)["rows"] == 0
        run(f"update model {data} -o next")
        assert Path("next").read_bytes() == Path("model").read_bytes()


def test_unseen_groups_are_told_and_prove_no_promise(run, orders):
    orders[1000:1500].with_columns(pl.col("shop").str.to_uppercase()).write_csv("upper.csv")
    verdict = json.loads(run("check model upper.csv --json", 3).stdout)
    assert verdict["unseen_group_rows"] == 500
    assert "not seen in fitting hold 500" in verdict["message"]


def test_one_mistyped_year_does_not_spoil_later_checks(model, orders):
    typo = orders[1000].with_columns(pl.col("placed").dt.offset_by("90y"))
    model.update(typo, typo["minutes"])
    assert model.check(orders[1001:1500], orders[1001:1500]["minutes"]).seen_rows == 0


def test_the_spelling_of_other_dates_does_not_change_the_verdict(run, orders):
    run("fit calm.csv -t minutes --drop placed --learner linear -o untimed")
    rows = orders[1000:2000].with_columns(pl.col("placed").dt.date()).sample(fraction=1, shuffle=True, seed=0)
    verdicts = []
    for spelling in ("%Y-%m-%d", "%d/%m/%Y"):
        rows.write_csv("dated.csv", date_format=spelling)
        verdicts.append(json.loads(run("check untimed dated.csv --json", 1).stdout))
    assert verdicts[0] == verdicts[1]
    assert verdicts[0]["overall"][0]["clustering"] > 2


def test_a_model_fitted_on_offsets_takes_zoned_dates(run, orders):
    local = pl.col("placed").dt.replace_time_zone("UTC").dt.convert_time_zone("Australia/Adelaide")
    rows = orders[2000:].with_columns(
        placed=local, due=local.dt.offset_by("5h")
    )  # the clocks change in April
    rows[:600].write_csv("past.csv")
    rows[600:].write_csv("new.csv")
    rows[600:].write_parquet("new.parquet")
    run("fit past.csv -t minutes --time placed --learner linear -o zoned")
    run("predict zoned new.csv -o bounds.csv")
    for frame in (rows[600:], rows[600:].to_pandas(), pl.read_csv("new.csv")):
        np.testing.assert_allclose(coverfit.load("zoned").predict(frame), pl.read_csv("bounds.csv")["bound"])
    run("update zoned new.csv -o zoned")
    assert "Counted 0 new" in run("update zoned new.parquet -o zoned").stderr
