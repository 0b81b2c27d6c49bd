import datetime as dt
import zipfile
from pathlib import Path

import polars as pl
import pytest

from coverfit.datafiles import writing
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.reading import read_table
from coverfit.datafiles.writing import Extended, writer_for
from coverfit.errors import CoverfitError, CoverfitWarning

CELLS = "zip;note;price;size\n00123;=1+1;1,50;7\n 7 ;{=A1};;8\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(table, name, decimal=","):
    added = pl.DataFrame({"bound": [0.5, 20.0]})
    writer_for(Path(name))([Extended(table, added, decimal, frozenset({"size"}))])
    return Path(name).read_bytes()


def test_text_keeps_its_cells_and_its_dialect(table_from):
    expected = "zip;note;price;size;bound\n00123;=1+1;1,50;7;0,5\n 7 ;{=A1};;8;20\n"
    assert written(table_from(CELLS), "out.csv") == expected.encode()
    assert written(table_from(CELLS.encode("utf-16")), "out.TSV") == expected.replace(";", "\t").encode(
        "utf-8-sig"
    )


def test_parquet_gets_numbers_only_where_every_cell_is_plainly_one(table_from):
    frame = pl.read_parquet(written(table_from(CELLS), "out.parquet"))
    assert frame.rows() == [("00123", "=1+1", 1.5, "7", 0.5), (" 7 ", "{=A1}", None, "8", 20.0)]


def test_text_in_a_workbook_stays_text(table_from, tmp_path):
    path = tmp_path / "out.xlsx"
    path.write_bytes(written(table_from(CELLS), path.name))
    assert b"<f" not in zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml")
    table = read_table([path], ReadOptions())
    assert table.cells.row(0) == ("00123", "=1+1", "1.5", "7", "0.5")
    table.cells = table.cells.drop("bound")
    with pytest.warns(CoverfitWarning, match="would run as formulas"):
        written(table, "out.csv")


def test_dates_and_long_keys_survive_two_workbooks(tmp_path):
    noon = dt.datetime(2024, 1, 31, 12)
    frame = pl.DataFrame(
        {"when": [noon.replace(tzinfo=dt.UTC), None], "day": [noon.date()] * 2, "key": [2**60 + 1, 1]}
    )
    frame.write_parquet(path := tmp_path / "0.parquet")
    for name in ("1.xlsx", "2.xlsx", "3.parquet"):
        table = read_table([path], ReadOptions())
        table.cells = table.cells.select(frame.columns)
        (path := tmp_path / name).write_bytes(written(table, name, "."))
    assert pl.read_parquet(path).row(0) == (noon, noon.date(), str(2**60 + 1), 0.5)


def test_what_a_format_cannot_hold_is_refused(table_from, monkeypatch):
    monkeypatch.setattr(writing, "EXCEL_ROWS", 1)
    with pytest.raises(CoverfitError, match="at most 1 rows"):
        written(table_from(CELLS), "out.xlsx")
    with pytest.raises(CoverfitError, match=r"End it in \.csv"):
        writer_for(Path("out.json"))
