"""Compressed text, foreign formats, and what a workbook or a folder hides."""

import bz2
import datetime as dt
import gzip
import io
import lzma
import pickle
import re
import zipfile

import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter

from coverfit.datafiles import containers, header, memory, xlsx
from coverfit.datafiles.layout import typed
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.parts import expand
from coverfit.datafiles.reading import read_table
from coverfit.errors import CoverfitError

CSV = b"a,b\n1,x\n"
FRAME = pl.DataFrame({"a": [1]})


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def ods(*rows):
    rows = ['<table:table-cell office:value-type="string" office:string-value="a"/>', *rows]
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    return zipped(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest:manifest/>",
            "content.xml": f'<table:table table:name="s">{table}</table:table>',
        }
    )


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(CSV),
        bz2.compress(CSV),
        lzma.compress(CSV),
        pa.compress(CSV, "zstd", asbytes=True),
        zipped({"rows.csv": CSV, "__MACOSX/._rows.csv": b"\0"}),
    ],
    ids=["gzip", "bzip2", "xz", "zstd", "zip"],
)
def test_compressed_text_is_read_unless_it_is_cut(table_from, content):
    assert table_from(content).cells.rows() == [("1", "x")]
    with pytest.raises(CoverfitError, match="Cannot unpack"):
        table_from(content[:-6])


def test_unpacking_stops_at_the_memory_limit(table_from, monkeypatch):
    monkeypatch.setattr(memory, "most_bytes", lambda: 10_000)
    with pytest.raises(CoverfitError, match="is read at once"):
        table_from(gzip.compress(CSV * 10_000))


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (saved(FRAME.write_parquet), "a Parquet file"),
        (saved(FRAME.write_ipc), "Arrow"),
        (saved(FRAME.write_json), "JSON"),
        (gzip.compress(saved(FRAME.write_ndjson)), "JSON"),
        (saved(FRAME.write_excel), "a workbook"),
        (pickle.dumps([1]), "pickle"),
        (b"<!DOCTYPE html><table>", "HTML"),
        (zipped({"a.csv": CSV, "b.csv": CSV}), "'a.csv', 'b.csv'"),
        (b"JobID    Elapsed\n------ --------\n12     00:01:00\n", "sacct --parsable2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named(table_from, content, name):
    with pytest.raises(CoverfitError, match=name):
        table_from(content)


def test_a_job_gets_the_largest_memory_of_its_steps(table_from):
    table = table_from("JobID|MaxRSS\n7_1|\n7_1.batch|900M\n7_1.0|2G\n7_1.extern|0\n8|\n9|\n9.batch|5K\n")
    assert table.cells.rows() == [("7_1", "2G"), ("8", ""), ("9", "5K")]
    assert table.rows.to_list() == [2, 6, 7]


@pytest.fixture
def workbook(tmp_path):
    """Three rows of `zip` and `n`, which `edit` may add to, and whose XML `rewrite` may change."""

    def read(edit, rewrite=lambda xml: xml):
        with xlsxwriter.Workbook(file := io.BytesIO()) as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["zip", "n"])
            sheet.write_column(1, 0, [123, 10001, 7], book.add_format({"num_format": "00000"}))
            sheet.write_column(1, 1, [1, 2, 3])
            edit(sheet)
        archive, path = zipfile.ZipFile(file), tmp_path / "book.xlsx"
        path.write_bytes(zipped({name: rewrite(archive.read(name)) for name in archive.namelist()}))
        return read_table([path], ReadOptions())

    return read


def test_a_workbook_shows_its_zeros_and_not_its_stray_spaces(workbook):
    table = workbook(lambda sheet: (sheet.write("XFD1", " "), sheet.write("A900000", " ")))
    assert typed(table, table.cells.columns, {})[0].rows() == [("00123", 1), ("10001", 2), ("00007", 3)]
    with pytest.raises(CoverfitError, match="column XFD and row 900,000"):
        workbook(lambda sheet: sheet.write("XFD900000", "x"))


@pytest.mark.parametrize("rewrite", [lambda xml: xml, lambda xml: re.sub(b"</f><v>0</v>", b"</f><v/>", xml)])
def test_a_formula_without_a_saved_value_is_named_if_its_column_is_read(workbook, rewrite):
    table = workbook(lambda sheet: sheet.write_formula("B3", "=B2+1"), rewrite)
    assert typed(table, ["zip"], {})[0].height == 3
    with pytest.raises(CoverfitError, match="row 3, column 'n': the formula has no saved value"):
        typed(table, ["n"], {})
    table = workbook(lambda sheet: sheet.write_formula("B3", "=B2+4", value=5), rewrite)
    assert typed(table, ["n"], {})[0]["n"].to_list() == [1, 5, 3]


@pytest.mark.parametrize("date_1904", [False, True])
@pytest.mark.parametrize(
    "days", [[59.5, 60.5, 61], [0.25, 400, 5000.125], [0.25, 0.5, 0], [-0.5, 1 + 2**-10, 2]]
)
def test_a_workbook_gives_its_durations_times_and_dates(tmp_path, days, date_1904):
    born = [dt.datetime(1905, 2, 3), dt.datetime(1950, 1, 1), dt.datetime(2024, 1, 31)]
    columns = {"[h]:mm:ss": days, "h:mm": [0, 0.25, 0.75], "hh:mm": [0.5, 1.5, 1], "yyyy-mm-dd": born}
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx", {"date_1904": date_1904}) as book:
        sheet = book.add_worksheet()
        sheet.write_row("B2", ["spent", "at", "summed", "born"])
        for place, (code, values) in enumerate(columns.items(), 1):
            sheet.write_column(2, place, values, book.add_format({"num_format": code}))
    table = read_table([path], ReadOptions())
    assert typed(table, table.cells.columns, {})[0].to_dict(as_series=False) == {
        "spent": list(map(dt.timedelta, days)),
        "at": [dt.time(0), dt.time(6), dt.time(18)],
        "summed": [dt.timedelta(hours=hours) for hours in (12, 36, 24)],
        "born": born,
    }


def test_an_ods_file_gives_its_durations(tmp_path):
    cell = '<table:table-cell office:value-type="time" office:time-value="{}"/>'
    (path := tmp_path / "book.ods").write_bytes(ods(cell.format("PT1452H00M00S"), cell.format("PT06H30M00S")))
    assert typed(read_table([path], ReadOptions()), ["a"], {})[0]["a"].dt.total_minutes().to_list() == [
        87120,
        390,
    ]


@pytest.mark.parametrize("end", [b"\n", b"\r"])
def test_a_line_has_a_limit(table_from, end):
    cell = b"a" * memory.LONGEST_LINE
    assert table_from(b"x" + end + cell + end).cells["x"].str.len_bytes()[0] == 10_000_000
    with pytest.raises(CoverfitError, match="a line of over 10,000,000 bytes"):
        table_from(b"x" + end + cell + b"a" + end)


def test_a_quoted_cell_of_many_lines_has_the_limit_too(table_from):
    cell = (b"a" * 999 + b"\n") * 10_000
    assert table_from(b'x\n"%s"' % cell).cells["x"].str.len_bytes()[0] == 10_000_000
    with pytest.raises(CoverfitError, match="within 10,000,000 characters"):
        table_from(b'x\n"%sa"' % cell)


@pytest.mark.parametrize(("unit", "refusal"), [(b"a,", "a line of over"), (b"\n", "is read at once")])
def test_unpacking_stops_once_a_limit_is_passed(table_from, monkeypatch, unit, refusal):
    monkeypatch.setattr(memory, "most_bytes", lambda: 2**26)
    # The damaged end is never reached.
    with pytest.raises(CoverfitError, match=refusal):
        table_from(gzip.compress(unit * (containers.CHUNK // len(unit) + 10**6), 1)[:-6])


def test_packed_text_may_not_swell(table_from):
    def packed(size, on_disk=0):
        """Zeros after its end make the file larger."""
        return gzip.compress(b"x\n1\n".ljust(size - 1) + b"\n").ljust(on_disk, b"\0")

    assert table_from(packed(10_000_000)).cells.height == 1
    assert table_from(packed(10_000_001, 33_334)).cells.height == 1
    with pytest.raises(CoverfitError, match="over 300 times its size"):
        table_from(packed(10_000_001, 33_333))


def test_columns_have_a_limit_in_any_row(table_from):
    assert table_from("a,b\n1,2" + "," * 19_998).cells.width == 2
    with pytest.raises(CoverfitError, match="20,001 columns"):
        table_from("a,b\n1,2" + "," * 19_999)


def test_empty_rows_have_a_limit(table_from, monkeypatch):
    assert header.MOST_EMPTY_ROWS > xlsx.SHEET_ROWS
    monkeypatch.setattr(header, "MOST_EMPTY_ROWS", 10)
    assert table_from("a,b\n\n" + "1,x\n\n" * 50 + ",\n" * 10).cells.height == 50
    with pytest.raises(CoverfitError, match="over 10 more empty rows"):
        table_from("a,b\n\n" + "1,x\n\n" * 50 + ",\n" * 11)


def added(rows):
    return lambda xml: xml.replace(b"</sheetData>", rows + b"</sheetData>")


def test_a_workbook_may_not_swell(workbook, monkeypatch):
    assert workbook(id, added(b" " * 9_900_000)).cells.height == 3
    with pytest.raises(CoverfitError, match="over 300 times its size"):
        workbook(id, added(b" " * 10_000_000))
    monkeypatch.setattr(memory, "SMALL_BYTES", 0)
    assert workbook(id, added(b" " * 1_000_000)).cells.height == 3
    monkeypatch.setattr(memory, "most_bytes", lambda: 1_000_000)
    assert workbook(lambda sheet: sheet.write_column("A5", ["a" * 10_000] * 95)).cells.height == 98
    with pytest.raises(CoverfitError, match="is read at once"):
        workbook(lambda sheet: sheet.write_column("A5", ["a" * 10_000] * 100))


@pytest.mark.parametrize(
    ("rows", "place"),
    [
        (b'<row><c r="A1048577"><v>1</v></c></row>', "row 1,048,577"),
        (b'<row r="1048577"><c><v>1</v></c></row>', "row 1,048,577"),
        (b'<row><c r="BTTTTT5"><v>1</v></c></row>', "column BTTTTT"),
        (b"<row>" + b"<c/>" * 16_384 + b"<c><v>1</v></c></row>", "column XFE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cell_beyond_a_sheet_is_refused(workbook, rows, place):
    with pytest.raises(CoverfitError, match=place):
        workbook(id, added(rows))


def test_a_sheet_is_refused_if_its_columns_alone_would_fill_memory(workbook, monkeypatch):
    monkeypatch.setattr(xlsx, "most_bytes", lambda: 800 * xlsx.BYTES_PER_COLUMN)
    assert workbook(lambda sheet: sheet.write(0, 789, "wide")).cells.columns[-1] == "wide"
    with pytest.raises(CoverfitError, match="more than a sheet or memory holds"):
        workbook(lambda sheet: sheet.write(0, 799, "wide"))


def test_a_cell_in_the_last_row_of_a_sheet_is_read(workbook, monkeypatch):
    monkeypatch.setattr(xlsx, "SHEET_ROWS", 9)
    assert workbook(id, added(b'<row r="9"><c><v>1</v></c></row>')).rows[-1] == 9


def test_an_ods_file_may_repeat_only_empty_cells_without_limit(tmp_path):
    path, one = tmp_path / "book.ods", '<table:table-cell office:value-type="float" office:value="1" {}/>'
    repeated = 'table:number-columns-repeated="16385"'
    path.write_bytes(ods(one.format("") + f"<table:table-cell {repeated}/>"))
    assert read_table([path], ReadOptions()).cells.rows() == [("1",)]
    path.write_bytes(ods(one.format(repeated)))
    with pytest.raises(CoverfitError, match="column XFE"):
        read_table([path], ReadOptions())


def test_what_a_writer_hides_in_a_folder_is_passed_over(tmp_path):
    for name in ("a", "year=1/b", "_temporary/0/c", ".cache/d", "_e"):
        (path := tmp_path / f"_out/{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    for source in ("_out", "_out/**/*.parquet"):
        assert [path.stem for path in expand(tmp_path / source)] == ["a", "b"]
    assert [path.stem for path in expand(tmp_path / "_out/_temporary")] == ["c"]
