"""Jobs' files from end to end, the options that name columns, and outputs that must not be harmed."""

import datetime as dt
import errno
import io
import json
import os
import signal
import tempfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
import typer
import xlsxwriter

import coverfit
from coverfit import cli
from coverfit.cli.command import command
from coverfit.files import replacing

DATA = Path(__file__).parents[2] / "examples" / "data"
QUICK = "--learner linear --calibration-size 30%"


def seconds(text):
    days, _, clock = text.rpartition("-")
    return int(days or 0) * 86_400 + np.dot(list(map(int, clock.split(":"))), [3600, 60, 1])


def test_a_slurm_file_gets_bounds_whose_count_holds_as_written(run):
    run(
        f"fit '{DATA}/sacct.txt' -t Elapsed --features JobName,AllocCPUS --learner linear --holds-on training"
        " --round-to 15min --limits 15min, -o time"
    )
    rows = pl.read_csv(io.StringIO(run(f"predict time '{DATA}/sacct.txt'").stdout), separator="|")
    bounds, elapsed = (np.array(list(map(seconds, rows[name]))) for name in ("bound", "Elapsed"))
    assert len(rows) == 300 and not (bounds % 900).any()
    assert (bounds >= elapsed).sum() == coverfit.load("time").certificate_.covered >= 270


def test_a_nextflow_trace_gets_one_of_the_allowed_sizes(run):
    run(
        f"fit '{DATA}/trace.txt' -t peak_rss --features process,rchar {QUICK} --round-to 512M,2G,8G -o memory"
    )
    run(f"predict memory '{DATA}/trace.txt' -o bounds.parquet")
    assert set(pl.read_parquet("bounds.parquet")["bound"]) <= {"512 MB", "2 GB", "8 GB"}
    assert json.loads(run(f"check memory '{DATA}/trace.txt' --json").stdout)["status"] == "holds"


def test_durations_stay_durations_in_workbooks_and_parquet(run, parcels):
    rows = parcels.select("size", took=pl.duration(minutes=(pl.col("days") * 300).cast(int)))
    rows.write_parquet("rows.parquet")
    with xlsxwriter.Workbook("rows.xlsx") as book:
        sheet, clock = book.add_worksheet(), book.add_format({"num_format": "[h]:mm:ss"})
        sheet.write_row(0, 0, rows.columns)
        sheet.write_column(1, 0, rows["size"])
        sheet.write_column(1, 1, [span / dt.timedelta(1) for span in rows["took"]], clock)
    found = []
    for name in ("rows.parquet", "rows.xlsx"):
        run(f"fit {name} -t took {QUICK} --round-to 1h -o model")
        run(f"predict model {name} -o bounds.parquet")
        found.append(pl.read_parquet("bounds.parquet").select("took", "bound"))
    assert found[0].equals(found[1]) and found[0].dtypes == [pl.Duration("us")] * 2


def test_a_target_of_pairs_needs_its_meaning_once(run, parcels):
    parcels.select("size", took=pl.format("{}:30", pl.col("days").cast(int))).write_csv("rows.csv")
    assert "--durations h:mm or --durations m:ss" in run("fit rows.csv -t took -o model", 2).stderr
    run(f"fit rows.csv -t took {QUICK} --durations m:ss --limits 0,25min -o model")
    assert run("predict model rows.csv").stdout.splitlines()[1].count(":") == 2
    assert "holds" in run("check model rows.csv").stdout


def test_options_that_name_columns_reach_the_estimator(run, parcels):
    late = pl.when(pl.col("size") < 1.5).then(pl.lit("OPEN")).otherwise(pl.lit("done"))
    rows = parcels.select("size", "days", van=pl.int_range(200) // 2, state=late)
    rows.write_csv("rows.csv")
    run(
        "fit rows.csv -t days --cluster VAN --censored state=open --increasing size "
        "--calibration-size cross --learner linear -o model"
    )
    model = coverfit.load("model")
    assert (model.cluster, model.monotone) == (["van"], {"size": 1})
    assert model.encoder_.columns == ("size",) and model.certificate_.folds
    assert model.certificate_.censored == (rows["state"] == "OPEN").sum()
    run("report model rows.csv -o page.html")
    assert f"With {model.certificate_.censored} outcomes cut short" in Path("page.html").read_text("utf-8")
    rows.select("size").write_csv("new.csv")
    found = pl.read_csv(io.StringIO(run("predict model new.csv --explain").stdout))
    assert found["bound"].to_numpy() == pytest.approx(found["bound_base"] + found["bound_from_size"])


def test_update_counts_each_row_id_once(run, parcels):
    rows = parcels.select("size", "days", day=pl.int_range(200) // 4, order=pl.int_range(200))
    rows[:160].write_csv("past.csv")
    run("fit past.csv -t days --time day --row-id order --learner linear -o model")
    for change, new in ((0, 40), (1, 0)):
        rows[160:].with_columns(pl.col("size") + change).write_csv("new.csv")
        assert f"Counted {new} new" in run("update model new.csv -o model").stderr
    rows.drop("order").write_csv("new.csv")
    run("predict model new.csv")


def test_a_header_alone_replaces_yesterdays_output(run, parcels, model_file):
    parcels[:0].write_csv("none.csv")
    parcels[:0].write_parquet("none.parquet")
    for name, read in (("csv", pl.read_csv), ("parquet", pl.read_parquet), ("xlsx", pl.read_excel)):
        for source in ("none.csv", "none.parquet"):
            Path(f"out.{name}").write_text("yesterday")
            run(f"predict '{model_file}' {source} -o out.{name}")
            assert read(f"out.{name}", **{"raise_if_empty": False} if name == "xlsx" else {}).shape == (0, 6)


def test_no_command_overwrites_another_kind_of_file(run, model_file):
    Path("old.data").write_text("a,b\n1,2\n")
    for line in ("fit parcels.csv -t days", f"export '{model_file}'", f"report '{model_file}' parcels.csv"):
        assert "name of a data file" in run(f"{line} -o new.CSV", 2).stderr
        assert "exists, and is not" in run(f"{line} -o old.data", 2).stderr
    assert Path("old.data").read_text() == "a,b\n1,2\n"
    for _ in range(2):
        run(f"export '{model_file}' -o again")


def test_the_guards_see_through_types_and_letter_case(run, parcels, model_file):
    assert "not the model's features" in run(f"check '{model_file}' parcels.csv -t SIZE", 2).stderr
    parcels.with_columns(note=pl.lit("=1+1", pl.Categorical)).write_parquet("rows.parquet")
    assert "200 text cells would run" in run(f"predict '{model_file}' rows.parquet -o out.csv").stderr


def test_windows_leaves_patterns_to_coverfit(monkeypatch):
    seen = {}
    monkeypatch.setattr(typer.core.TyperGroup, "main", lambda _, **options: seen.update(options))
    monkeypatch.setattr(cli, "gc", Mock(get_threshold=tuple))  # this process goes on
    cli.main()
    assert seen["windows_expand_args"] is False


@pytest.mark.parametrize("step", ["_assemble_xml_file", "_write_single_row"])
def test_a_full_disk_under_a_workbook_is_named(run, model_file, folder, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(xlsxwriter.worksheet.Worksheet, step, full)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert "out.xlsx: No space left" in run(f"predict '{model_file}' parcels.csv -o out.xlsx", 2).stderr
    assert os.listdir() == ["parcels.csv"]


@pytest.mark.parametrize(
    ("stop", "status", "cause"),
    [
        (lambda: signal.raise_signal(signal.SIGTERM), 143, "SIGTERM"),
        (lambda: np.empty(2**59), 2, "not enough memory"),
    ],
)
def test_a_stopped_command_leaves_nothing(capsys, stop, status, cause):
    def write() -> None:
        with replacing("out.csv"):
            stop()

    with pytest.raises(typer.Exit) as stopped:
        command(write)()
    assert stopped.value.exit_code == status and cause in capsys.readouterr().err
    assert os.listdir() == ["parcels.csv"]
