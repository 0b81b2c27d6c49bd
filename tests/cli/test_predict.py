import datetime as dt
import io

import numpy as np
import onnx
import polars as pl
import pytest

import coverfit
from coverfit.datafiles import parts


def test_cells_pass_through_and_are_read_as_in_fitting(run, folder, model_file):
    header, row = "Size;note;carrier;sent;zip", " 2,50;=1+1;post;01/02/2024;10001"
    (folder / "new.csv").write_text(f"{header}\n{row}\n")
    typed = pl.DataFrame({"size": 2.5, "carrier": "post", "sent": dt.date(2024, 2, 1), "zip": "10001"})
    bound = str(coverfit.load(model_file).predict(typed)[0]).replace(".", ",")
    result = run(f"predict '{model_file}' new.csv")
    assert (result.stdout, result.stderr) == (f"{header};bound\n{row};{bound}\n", "")


def test_diagnose_adds_a_word_for_each_row(run, parcels, model_file):
    pl.concat([parcels[:1], parcels[:1].with_columns(size=None)], how="vertical_relaxed").write_csv("new.csv")
    found = pl.read_csv(run(f"predict '{model_file}' new.csv --diagnose").stdout_bytes)
    assert found["diagnosis"].to_list() == ["ordinary", "gap"]


def test_the_remedy_for_a_capped_label_works_as_typed(run, parcels):
    parcels.with_columns(days=pl.min_horizontal("days", cap := pl.col("size") + 6), cap=cap).write_csv(
        "capped.csv"
    )
    line = "fit capped.csv -t days --learner linear -o capped.coverfit"
    assert "--censored False" in run(line, 2).stderr
    run(f"{line} --censored False")


@pytest.mark.parametrize(("name", "read"), [("out.csv", pl.read_csv), ("out.parquet", pl.read_parquet)])
def test_parquet_batches_give_the_same_bounds_and_one_warning(
    run, parcels, model_file, monkeypatch, name, read
):
    rows = parcels.with_columns(pl.col("sent").str.to_date("%d/%m/%Y"), zip=pl.lit("99999"))
    rows[:120].write_parquet("part 1.parquet")
    rows[120:].write_parquet("part 2.parquet")
    monkeypatch.setattr(parts, "MOST_BATCH_CELLS", 5 * 50)
    result = run(f"predict '{model_file}' 'part *.parquet' -o {name}")
    with pytest.warns(coverfit.CoverfitWarning):
        np.testing.assert_allclose(read(name)["bound"], coverfit.load(model_file).predict(rows), rtol=1e-12)
    warning, written = result.stderr.splitlines()
    assert warning.startswith("Warning: 200 of 200 rows have a value of 'zip' not seen")
    assert written == f"Wrote 200 rows to {name}, adding 'bound'."


def test_a_model_fitted_in_python_works_too(run, parcels):
    X = parcels.select("zip", "size", pl.col("sent").str.to_date("%d/%m/%Y"))
    model = coverfit.BoundRegressor(learner="linear", calibration_size=40).fit(X, parcels["days"])
    model.save("python.coverfit")
    rows = pl.read_csv(io.StringIO(run("predict python.coverfit parcels.csv").stdout))
    np.testing.assert_allclose(rows["bound"], model.predict(X), rtol=1e-12)


def test_an_existing_column_is_not_overwritten(run, model_file):
    run(f"predict '{model_file}' parcels.csv -o once.xlsx")
    assert "--prefix" in run(f"predict '{model_file}' once.xlsx", status=2).stderr
    run(f"predict '{model_file}' once.xlsx --prefix new_ -o twice.parquet")
    rows = pl.read_parquet("twice.parquet")
    assert set(rows["zip"]) == {"00123", "10001"}
    np.testing.assert_allclose(rows["new_bound"], rows["bound"], rtol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("parcels.csv parcels.csv", "not a coverfit model file"),
        ("MODEL parcels.csv -o link.csv", "would overwrite the input"),
        ("MODEL parcels.csv -o out.json", "End it in .csv"),
        ("MODEL parcels.csv short.csv", "Only Parquet files"),
        ("MODEL short.csv -o out.csv", "short.csv has no column 'size'"),
    ],
)
def test_bad_input_gives_one_message_and_no_output(run, folder, parcels, model_file, arguments, message):
    parcels.drop("size").write_csv("short.csv")
    (folder / "link.csv").symlink_to("parcels.csv")
    result = run("predict " + arguments.replace("MODEL", f"'{model_file}'"), status=2)
    assert message in result.stderr
    assert (len(result.stderr.splitlines()), result.stdout, len(list(folder.iterdir()))) == (1, "", 3)


def test_parquet_output_keeps_every_digit(run, model_file, parcels):
    parcels[:1].with_columns(key=pl.lit("1234567.123456789012"), price=pl.lit("1.10")).write_csv("new.csv")
    run(f"predict '{model_file}' new.csv --dates day-first -o out.parquet")
    assert pl.read_parquet("out.parquet").select("key", "price").row(0) == ("1234567.123456789012", 1.1)


def test_export_writes_what_python_writes(run, folder, model_file):
    run(f"export '{model_file}' -o days.onnx")
    coverfit.load(model_file).export("python.onnx")
    assert (folder / "days.onnx").read_bytes() == (folder / "python.onnx").read_bytes()


def test_export_writes_pythons_graph_and_spares_the_model(run, model_file):
    run(f"export '{model_file}' -o days.onnx")
    coverfit.load(model_file).export("python.onnx")
    assert onnx.load("days.onnx").graph == onnx.load("python.onnx").graph
    assert "would overwrite" in run(f"export '{model_file}' -o '{model_file}'", status=2).stderr
