import datetime as dt
import json
import math
from zoneinfo import ZoneInfo

import polars as pl
import pytest
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from coverfit.datafiles.layout import fitted_layout, typed
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.reading import read_table
from coverfit.errors import CoverfitError
from coverfit.frames.tables import as_table
from coverfit.tables.encoding import Encoder

DAY = dt.datetime(2024, 1, 31)
EVENING = dt.datetime(2024, 1, 31, 18, 30)


@pytest.fixture
def read(table_from):
    """The values and the saved layout of one column of a file split by semicolons."""

    def read(cells, layout=None, **options):
        table = table_from("a;b\n" + "".join(f"{cell};x\n" for cell in cells), **options)
        frame, layout = typed(table, ["a"], layout or {})
        return frame["a"].to_list(), json.loads(json.dumps(layout))

    return read


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "1e3", "+.5", "-inf", "NaN", "-"], [1234.5, 1000, 0.5, -math.inf, None, None]),
        (["1.234,5", "1\N{NO-BREAK SPACE}234", "1'234", "1.234"], [1234.5, 1234, 1234, 1234]),
        (["\N{MINUS SIGN}1", "(2)", "3-", "\N{FULLWIDTH DIGIT FOUR}"], [-1, -2, -3, 4]),
        (["$1,200.50", "-$3", "($4)"], [1200.5, -3, -4]),
        (["12,5 %", "50%"], [0.125, 0.5]),
        (["5 kg", "7kg"], [5, 7]),
        (["00123", "10001"], ["00123", "10001"]),
        (["12345678901234567890"], ["12345678901234567890"]),
        (["TRUE", "false", ""], [True, False, None]),
        (["NA", "US", "n/a"], [None, "US", None]),
        (["NA", "US", ""], ["NA", "US", None]),
        ([" red ", "NULL", "None"], ["red", None, "None"]),
        (["6:30 PM", "00:15:30"], [dt.time(18, 30), dt.time(0, 15, 30)]),
        (["6:30", "36:00"], [dt.timedelta(hours=6.5), dt.timedelta(hours=36)]),
        (["UNLIMITED", "1-00:00:00", "12:30"], [None, dt.timedelta(1), dt.timedelta(seconds=750)]),
        (["1m 23s", "-", "0"], [dt.timedelta(seconds=83), None, dt.timedelta(0)]),
        (["512 MB", "2,5 GB", "1.024 KB"], [2**29, 2.5 * 2**30, 2**20]),
        (["1Gi", "2Mi", "3M", "1000"], [2**30, 2**21, 3e6, 1000]),
        (["3G", "4G", "LTE"], ["3G", "4G", "LTE"]),
        (["5 m", "7 m"], [5, 7]),
        (["31/01/24", "01/02/24"], [DAY, dt.datetime(2024, 2, 1)]),
        (["1/31/2024 6:30 pm", "2/1/2024 12:00 AM"], [EVENING, dt.datetime(2024, 2, 1)]),
        (["31 Jan 2024", "Wednesday, January 31st, 2024", "31-JAN-24", "2024/1/31"], [DAY] * 4),
        (["2024-01-31T18:30:00+05:30", "2024-01-31 18:30:00.000Z", "31.01.2024 18:30"], [EVENING] * 3),
        (["2024-01", "Jan 2024"], [DAY.replace(day=1)] * 2),
    ],
)
def test_cells_become_their_values(read, cells, expected):
    values, layout = read(cells)
    assert values == expected
    assert read(cells[-1:], layout)[0] == expected[-1:]


@pytest.mark.parametrize(
    ("cells", "message", "options", "first"),
    [
        (
            ["01/02/2024"],
            "row 2, column 'a'.*01 February 2024 or 02 January 2024.*--dates",
            {"dates": "month-first"},
            dt.datetime(2024, 1, 2),
        ),
        (["24/01/31", "24/02/01"], "--dates day-first or --dates year-first", {"dates": "year-first"}, DAY),
        (["19/01/01", "20/02/01"], "--dates", {"dates": "year-first"}, dt.datetime(2019, 1, 1)),
        (["1,234"], "row 2, column 'a'.*--decimal", {"decimal": ","}, 1.234),
        (["1.234"], "--decimal", {"decimal": ","}, 1234),
        (["1.024 KB"], "--decimal", {"decimal": ","}, 2**20),
        (["6:30", "36:00:30"], "--durations h:mm or", {"durations": "m:ss"}, dt.timedelta(seconds=390)),
        (["1", "2", "3+"], "row 4, column 'a'.*--text a", {"text": ["A"]}, "1"),
        (
            ["2024-01-31", "2024-01-31", "2024-02-30"],
            "row 4.*is not a date",
            {"missing": ["2024-02-30"]},
            DAY,
        ),
    ],
)
def test_an_option_settles_an_unclear_column_for_later_files_too(read, cells, message, options, first):
    with pytest.raises(CoverfitError, match=message):
        read(cells)
    values, layout = read(cells, **options)
    assert values[0] == first
    assert read(cells, layout)[0] == values


def test_a_later_file_may_prove_another_form(read):
    assert read(["2.5"], read(["1,5"])[1])[0] == [2.5]
    assert read(["01/31/2024"], read(["31/01/2024"])[1])[0] == [DAY]
    with pytest.raises(CoverfitError, match="--dates"):
        read(["01/02/2024"], read(["01/01/2024"])[1])
    with pytest.raises(CoverfitError, match="is in 'lb', but the model was fitted on 'kg'"):
        read(["5 lb"], read(["5 kg"])[1])
    with pytest.raises(CoverfitError, match="'big' is not a number"):
        read(["big"], read(["5"])[1])


def test_other_columns_settle_the_decimal_mark_unless_commas_split_the_file(table_from):
    assert typed(table_from("a;b\n1.200;0,5\n"), ["a", "b"], {})[0].rows() == [(1200, 0.5)]
    assert typed(table_from("a,b\n1.200,5\n"), ["a", "b"], {})[0].rows() == [(1.2, 5)]
    with pytest.raises(CoverfitError, match="--decimal"):
        typed(table_from('a,b\n1.200,"0,5"\n'), ["a", "b"], {})


def test_each_surprising_reading_is_told(table_from):
    table = table_from("zip,firm,dose,mass\n007,UA,1,2 kg\n1,ua,low,3 kg\n")
    typed(table, table.cells.columns, {})
    for note, words in zip(
        table.notes, ["codes such as '007'", "both 'UA' and 'ua'", "such as 'low'", "'kg'"], strict=True
    ):
        assert words in note
    assert typed(table_from("zip\n007\n", number=["zip"]), ["zip"], {})[0].item() == 7


def test_the_time_column_keeps_its_order_across_offsets(read):
    cells = ["2024-10-27T02:45+02:00", "2024-10-27T02:15+01:00"]
    times, layout = read(cells, {"columns": {"a": {"orders_rows": True}}})
    assert times[1] - times[0] == dt.timedelta(minutes=30)
    assert read(cells[1:], layout)[0] == times[1:]


def test_a_model_fitted_in_python_is_read_by_its_kinds(table_from):
    frame = pl.DataFrame({"zip": ["123", "null"] * 3, "when": [EVENING, DAY] * 3, "open": [True, False] * 3})
    frame = frame.with_columns(pl.col("when").dt.replace_time_zone("Asia/Tokyo"))
    table = table_from("zip,when,open\n123,2024-01-31T09:30Z,1\nnull,2024-01-31,0\n")
    assert typed(table, frame.columns, fitted_layout(Encoder.fit(as_table(frame)), None))[0].equals(frame[:2])


def test_parquet_keeps_its_types_unless_told_otherwise(tmp_path):
    path = tmp_path / "rows.parquet"
    pl.DataFrame(
        {"code": ["1", "NA"], "zone": [7, 8], "level": [-999, 2], "when": ["31/01/2024"] * 2}
    ).write_parquet(path)
    table = read_table([path], ReadOptions(text=["zone"], missing=["-999"]))
    frame, _ = typed(table, table.cells.columns, {"columns": {"when": {"orders_rows": True}}})
    assert frame.rows() == [("1", "7", None, DAY), ("NA", "8", 2, DAY)]


@settings(max_examples=30, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=4),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_grouped_numbers_come_back(read, cents, marks):
    cells = [f"{value / 100:,.2f}".translate(str.maketrans(",.", marks)) for value in cents]
    assert read(cells, total_row="keep")[0] == [value / 100 for value in cents]


def test_true_numbers_of_a_workbook_are_never_parsed_again(tmp_path):
    path = tmp_path / "rows.xlsx"
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_column("B2", ["size", 1.234, "2,5", "5.000"])
        sheet.write_column("C2", ["rate", 0.3, "30%", 0.5])
        sheet.write_column("D2", ["spent", 0.25, 1.5, 100], book.add_format({"num_format": "[h]:mm"}))
    for decimal in (None, ","):
        table = read_table([path], ReadOptions(decimal=decimal))
        frame, _ = typed(table, table.cells.columns, {"columns": {"rate": {"kind": "number", "unit": "%"}}})
        assert frame["size"].to_list() == [1.234, 2.5, 5000]
        assert frame["rate"].to_list() == [0.3, 0.3, 0.5]
        assert frame["spent"].dt.total_hours().to_list() == [6, 36, 2400]


@pytest.mark.parametrize(
    ("content", "fitted"),
    [
        ('a,b\n1.234,1\n"2,5",1.5\n', {}),
        ("a;b\n5.000;1\n2.5;1\n", {}),
        ("a\tb\n1.234\t1\n2,5\t1\n", {"separator": "\t", "decimal": "."}),
        ("a\tb\n5.000\t1\n", {"separator": ";", "decimal": ","}),
    ],
)
def test_an_unexpected_decimal_mark_needs_more_proof_than_a_stray_cell(table_from, content, fitted):
    with pytest.raises(CoverfitError, match=r"row 2, column 'a'.*--decimal"):
        typed(table_from(content), ["a", "b"], fitted)


def test_many_cells_prove_an_unexpected_decimal_mark(read):
    assert read(["1.001", "0.998", "0.5"])[0] == [1.001, 0.998, 0.5]


def test_units_are_those_of_fitting(read):
    percent, plain = read(["30%"])[1], read(["30"])[1]
    for cells, layout in ((["30"], percent), (["30%", "0,3"], percent), (["30%"] * 9 + ["0,3"], None)):
        with pytest.raises(CoverfitError, match=r"has no %.*--number a"):
            read(cells, layout)
    assert read(["30%", "0"], percent)[0] == [0.3, 0]
    assert read(["30%", "0,3"], percent, number=["a"])[0] == [0.3, 0.3]
    for cell in ("5k", "5O", "5%"):
        with pytest.raises(CoverfitError, match="fitted on numbers without a unit"):
            read([cell], plain)


def test_a_missing_number_matches_by_value(read):
    assert read(["-999.0", "1.5"], missing=["-999"])[0] == [None, 1.5]
    assert read(["-999,00", "1,5"], missing=["-999"])[0] == [None, 1.5]
    assert read(["1.000", "1,5", "2,5"], missing=["1"])[0] == [1000, 1.5, 2.5]


def test_packed_days_are_dates_in_the_time_column(read, tmp_path):
    timed = {"columns": {"a": {"orders_rows": True}}}
    assert read(["20240131"], timed)[0] == [DAY]
    assert read(["20240131", "20240132"], timed)[0] == [20240131, 20240132]
    pl.DataFrame({"a": [20240131]}).write_parquet(tmp_path / "rows.parquet")
    assert typed(read_table([tmp_path / "rows.parquet"], ReadOptions()), ["a"], timed)[0].item() == DAY


def test_cells_find_the_categories_of_a_frame(table_from):
    frame = pl.DataFrame({"kind": ["A ", "B", " B"] * 3, "open": ["true", "false", "true"] * 3})
    table = table_from("kind,open\nA ,True\nB,FALSE\n B,true\n")
    assert typed(table, frame.columns, fitted_layout(Encoder.fit(as_table(frame)), None))[0].equals(frame[:3])


def test_text_takes_a_comma_list(table_from):
    assert typed(table_from("a,b\n1,2\n", text=["a,b"]), ["a", "b"], {})[0].rows() == [("1", "2")]


def test_the_advice_for_many_remarks_is_one_pattern(read):
    cells = [cell for number in range(30) for cell in (number, number, f"see note {number}")]
    with pytest.raises(CoverfitError, match=r"--missing 'see note \*'"):
        read(cells)
    values, layout = read(cells, missing=["see note *"])
    assert values[3:6] == [1, 1, None]
    assert read(["See note 99", "4"], layout)[0] == [None, 4]
    assert read(["see note 1"], missing=["*"])[0] == ["see note 1"]  # a category can be read


@pytest.mark.parametrize(
    "cells", [["1", "2", "2.4 GB"], ["5 kg"] * 20 + ["2 t"], ["500m"] * 20 + ["2"], ["1h", "2h", "3 GB"] * 20]
)
def test_a_value_in_another_unit_is_never_called_missing(read, cells):
    with pytest.raises(CoverfitError) as refused:
        read(cells, {"columns": {"a": {"is_target": True}}})
    assert "--missing" not in str(refused.value)


@pytest.mark.parametrize("below", ["Stock,\nitem,left\nnut,5\n", "item,left,place\nnut,5,A\n"])
def test_a_second_table_is_left_out_by_one_range(table_from, below):
    content = "shop,sold\n" + "a,1\nb,2\n" * 7 + "\n" + below
    with pytest.raises(CoverfitError, match=r"--skip-row 17-[ .]"):
        typed(table_from(content), ["sold"], {})
    assert table_from(content, skip_row=["2-12", "17-"]).rows.to_list() == [13, 14, 15]


def test_serial_numbers_in_the_time_column_are_dates(read):
    ordering = {"columns": {"a": {"orders_rows": True}}}
    times, layout = read(["45322", "45322,7708333333"], ordering)
    assert times == [DAY, EVENING]
    assert read(["2024-01-31", "45322"], layout)[0] == [DAY, DAY]
    assert read(["45322"], ordering, number=["a"])[0] == [45322]
    assert read(["45322", "7"], ordering)[0] == [45322, 7]


def test_a_time_that_the_clocks_skipped_is_read_as_python_reads_it(read):
    zone = ZoneInfo("Europe/Berlin")
    (found,), _ = read(["2024-03-31 02:30"], {"columns": {"a": {"kind": "date", "zone": zone.key}}})
    assert found.timestamp() == dt.datetime(2024, 3, 31, 2, 30, tzinfo=zone).timestamp()
