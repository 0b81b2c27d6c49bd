import csv
import datetime as dt
import io

import pytest
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from coverfit.datafiles import memory
from coverfit.datafiles.layout import typed
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.reading import read_table
from coverfit.errors import CoverfitError
from coverfit.tables import encoding

CLEAN = "city,unit price,sold\nZürich,1.5,10\nSão Paulo,2.25,1200\nOslo,,30\n"
ROWS = [("Zürich", 1.5, 10), ("São Paulo", 2.25, 1200), ("Oslo", None, 30)]
SEMICOLONS = CLEAN.replace(",", ";")
SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows text": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "decimal commas": SEMICOLONS.replace(".", ",").replace("1200", "1.200"),
    "declared separator": "sep=;\n" + SEMICOLONS,
    "spaces after commas": CLEAN.replace(",", ", ").replace("1200", '"1,200"'),
    "headers in another style": CLEAN.replace("city,unit price", " CITY ,Unit_Price"),
    "title": "Sales, March\n\n" + SEMICOLONS,
    "export details": "Exported by,Ann\nRows,3\n\n" + CLEAN,
    "group names": "Where,What,\n" + CLEAN,
    "empty rows": CLEAN.replace("10\n", "10\n\n  \n,,\n") + ",,\n",
    "empty last column": CLEAN.replace("\n", ",\n"),
    "row index": "".join(
        f"{index},{line}\n" for index, line in zip(["", 0, 1, 2], CLEAN.splitlines(), strict=True)
    ),
    "spelled missing": CLEAN.replace(",,", ",N/A,"),
    "separate accents": CLEAN.replace("ü", "u\N{COMBINING DIAERESIS}"),
}


def rows_of(table):
    return typed(table, ["city", "unit price", "sold"], {})[0].rows()


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_each_way_of_saving_gives_the_same_rows(table_from, content):
    assert rows_of(table_from(content)) == ROWS


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN + "Total,3.75,1240\n", "row 5 looks like a total.*--total-row drop", {"total_row": "drop"}),
        (
            CLEAN + "\nRome,1,2,3\n",
            "row 6: the header has 3 cells, and this row 4.*--skip-row 6",
            {"skip_row": ["6"]},
        ),
        (CLEAN + "Rome,1\n", "row 5: the header has 3 cells, and this row 2", {"skip_row": ["5"]}),
        (
            CLEAN.replace(",,", ",#DIV/0!,"),
            "row 4, column 'unit price'.*--missing '#DIV/0!'",
            {"missing": ["#DIV/0!"]},
        ),
        (
            CLEAN.replace("sold\n", "sold\n,EUR,\n"),
            "row 2, column 'unit price'.*--skip-row 2",
            {"skip_row": ["2"]},
        ),
    ],
)
def test_an_unclear_file_names_the_row_and_the_option_that_settles_it(table_from, content, message, options):
    with pytest.raises(CoverfitError, match=message):
        rows_of(table_from(content))
    assert rows_of(table_from(content, **options)) == ROWS


def test_a_total_without_a_label_is_noticed_and_a_firm_named_total_is_not(table_from):
    rows = "firm,sold\n" + "Total,2\nShell,3\n" * 3
    assert table_from(rows + "Total,4\n").cells.height == 7
    with pytest.raises(CoverfitError, match="row 8 looks like a total"):
        table_from(rows + ",15\n")
    assert table_from(rows + ",15\n", total_row="keep").cells.height == 7


def test_rows_that_are_left_out_are_reported(table_from, tmp_path):
    (other := tmp_path / "other.csv").touch()
    table = table_from("Sales\n" + CLEAN + "\nSum,,1240\n", total_row="drop", skip_row=["4", f"{other}:3"])
    assert table.rows.to_list() == [3, 5]
    assert table.notes == [
        "Took row 2 as the column names, and left out the rows above it.",
        "Left out 1 row, as --skip-row asks.",
        "Left out 1 empty row among the data.",
        "Left out the total in row 7.",
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        (CLEAN.encode("utf-16-le"), {}, "is not UTF-8.*--encoding"),
        ("^a$,b\n1,2\n", {}, "Rename the column"),
        ("a,b\n", {}, "no rows of data"),
        ("1,2\n3,4\n", {}, "starts with numbers.*--header-row 1"),
        ("a,a \n1,2\n", {}, "more than one column is named 'a'"),
        ('a,b\n1,2\n"3,4\n5,6\n', {}, "row 3: a quote"),
        (CLEAN, {"header_row": 9}, "nothing in row 9"),
        (CLEAN, {"encoding": "ascii"}, "cannot be read as ascii"),
        (CLEAN, {"encoding": "klingon"}, "cannot be read as klingon"),
        (CLEAN.replace("sold", "solds"), {}, "no column 'sold'. Did you mean 'solds'"),
        (CLEAN.replace("city,unit price", "City,CITY"), {}, "could mean the columns 'City', 'CITY'"),
    ],
)
def test_bad_files_are_refused(table_from, content, options, message):
    with pytest.raises(CoverfitError, match=message):
        rows_of(table_from(content, **options))


def test_a_single_column_may_have_decimal_commas(table_from):
    assert typed(table_from("size\n0,5\n2\n"), ["size"], {})[0].rows() == [(0.5,), (2,)]


def test_options_override_detection(table_from):
    table = table_from(
        "x\n2023:2024\nПиджи:1\n".encode("cp1251"), encoding="cp1251", separator=":", header_row=2
    )
    assert table.cells.to_dicts() == [{"2023": "Пиджи", "2024": "1"}]


def test_limits_are_refused(table_from, monkeypatch):
    monkeypatch.setattr(encoding, "MOST_COLUMNS", 2)
    with pytest.raises(CoverfitError, match="3 columns, and the limit is 2"):
        table_from(CLEAN)
    monkeypatch.setattr(memory, "most_bytes", lambda: 10)
    with pytest.raises(CoverfitError, match="an eighth of memory"):
        table_from(CLEAN)


@settings(max_examples=30, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text(',;\t"\n\r a1é'), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_cell_comes_through_unchanged(table_from, cells, separator):
    rows = [(str(number), cell, "x") for number, cell in enumerate(cells)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("id", "note", "kind"), *rows])
    assert table_from(text.getvalue()).cells.rows() == rows


@pytest.fixture
def workbook(tmp_path):
    path = tmp_path / "book.XLSX"
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        book.add_worksheet("Notes").write("A1", "Ask Ann")
        sheet = book.add_worksheet("Data")
        sheet.write("B1", "Readings")
        sheet.write_row("B3", ["code", "level", "when", "clock", "open", "ratio"])
        sheet.write_row("B4", ["00123", 1.25e-12, dt.datetime(2024, 2, 1, 6, 30), dt.time(6, 30), True, 1])
        sheet.write_row("B5", ["7", 0.123456789012, dt.date(2024, 2, 2), dt.time(18), False, 2])
        sheet.write("G6", 3)
        sheet.write_formula("G7", "=1/0", value="#DIV/0!")
    return path


def test_a_workbook_keeps_its_values(workbook):
    table = read_table([workbook], ReadOptions())
    assert typed(table, table.cells.columns[:-1], {})[0].rows()[:2] == [
        ("00123", 1.25e-12, dt.datetime(2024, 2, 1, 6, 30), dt.time(6, 30), True),
        ("7", 0.123456789012, dt.datetime(2024, 2, 2), dt.time(18), False),
    ]
    assert "Read the sheet 'Data', not 'Notes'" in table.notes[0]
    with pytest.raises(CoverfitError, match="row 7, column 'ratio': '#DIV/0!' is not a number"):
        typed(table, ["ratio"], {})


def test_sheets_of_like_size_need_a_choice(tmp_path):
    path = tmp_path / "years.xlsx"
    with xlsxwriter.Workbook(path) as book:
        for year in (2023, 2024):
            book.add_worksheet(f"Year {year}").write_column("A1", ["year", year])
    with pytest.raises(CoverfitError, match="Choose one with --sheet"):
        read_table([path], ReadOptions())
    with pytest.raises(CoverfitError, match="no sheet 'Year'"):
        read_table([path], ReadOptions(sheet="Year"))
    assert read_table([path], ReadOptions(sheet="year 2024")).cells.rows() == [("2024",)]
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(CoverfitError, match="as a workbook"):
        read_table([path], ReadOptions())


@pytest.mark.parametrize("label", ["{} Total", "Total for {}", "Subtotal", "Total"])
def test_subtotals_are_noticed_anywhere(table_from, label):
    rows = "shop,sold,paid\n" + "".join(f"{shop},1,2\n" * 5 + f"{label.format(shop)},5,10\n" for shop in "AB")
    rows += "Total Wine,1,2\n" + "C,1,2\n" * 3
    with pytest.raises(CoverfitError, match=r"row 7 looks like a total.*2 such rows.*--total-row"):
        table_from(rows)
    assert table_from(rows, total_row="drop").cells.height == 14


def test_a_skipped_row_may_name_its_file_and_must_exist(table_from, tmp_path):
    assert table_from(CLEAN, skip_row=[f"{tmp_path}/rows.csv:2"]).rows.to_list() == [3, 4]
    with pytest.raises(CoverfitError, match="ends at row 4, and has no row 9999"):
        table_from(CLEAN, skip_row=["9999"])
