import datetime as dt
import json
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coverfit.errors import CoverfitError
from coverfit.frames.series import as_column
from coverfit.frames.tables import as_table
from coverfit.storage.records import from_record, to_record
from coverfit.tables import encoding, groups
from coverfit.tables.encoding import CYCLES, Encoder, FittedColumn, as_times, exceeds_chance
from coverfit.tables.groups import Groups
from coverfit.tables.table import Column

MIXED = pl.DataFrame(
    {
        "size": [1.0, None, np.inf, 4.0, -np.inf, 2.0, 2.0],
        "kind": ["b", "b", "b", None, None, None, "secret"],
        "open": [True, False, None, True, True, True, True],
        "price": [Decimal("1.50")] * 7,
        "clock": [dt.time(6, 30)] * 7,
        "wait": [dt.timedelta(minutes=2)] * 7,
        "nothing": [None] * 7,
    }
)


def fit(frame, time=None):
    return Encoder.fit(as_table(frame), time)


def fit_groups(frame, by):
    return Groups.fit(as_table(frame), by)


def transform(encoder, frame):
    return encoder.transform(as_table(frame, encoder.columns))


def unseen(encoder, frame):
    unknown = {each.name: each.codes(as_table(frame).column(each.name)) == 0 for each in encoder.categorical}
    return {
        name: mask.sum()
        for name, mask in unknown.items()
        if exceeds_chance(mask, encoder.column(name).rare_share)
    }


def time_values(frame, column):
    return as_times(as_table(frame).column(column)).values


def hours(count, zone=None):
    start = dt.datetime(2024, 1, 1, 6, 30)
    times = pl.datetime_range(start, start + dt.timedelta(hours=count - 1), "1h", eager=True)
    return times.dt.replace_time_zone(zone).to_frame("when")


def test_each_kind_of_column():
    encoder = fit(MIXED)
    features = transform(encoder, MIXED)
    assert encoder.number_names == ("size", "open", "price", "clock (hour)", "wait (seconds)")
    np.testing.assert_array_equal(features.numbers[:, 0], [1, np.nan, 4, 4, 1, 2, 2])
    np.testing.assert_array_equal(features.numbers[2], [4, np.nan, 1.5, 6.5, 120])
    assert features.categories[:, 0].tolist() == [1, 1, 1, 2, 2, 2, 0]
    assert features.cardinalities == (3,)
    assert encoder.column("kind").values == ("b", None)


def test_the_state_is_json_and_holds_no_rare_value():
    encoder = fit(MIXED)
    text = json.dumps(to_record(encoder), allow_nan=False)
    assert "secret" not in text
    assert from_record(json.loads(text)) == encoder


def test_columns_are_matched_by_name():
    encoder = fit(MIXED)
    other = MIXED.select(reversed(MIXED.columns)).with_columns(extra=pl.lit([1, 2]))
    np.testing.assert_array_equal(transform(encoder, other).numbers, transform(encoder, MIXED).numbers)
    with pytest.raises(CoverfitError, match=r"no column 'size'. Did you mean 'Sizes'"):
        transform(encoder, MIXED.rename({"size": "Sizes"}))


def test_any_column_may_be_all_missing_later():
    frame = MIXED.with_columns(hours(7, "CET"))
    blank = pl.DataFrame({name: [np.nan] for name in frame.columns})
    features = transform(fit(frame), blank)
    assert np.isnan(features.numbers).all()
    assert features.categories.tolist() == [[2]]


def test_a_changed_kind_is_converted_only_where_that_is_safe():
    encoder = fit(pl.DataFrame({"size": [1, 2, 3], "zone": ["7"] * 3}))
    features = transform(encoder, pl.DataFrame({"size": [" 2.5", ""], "zone": [7.0, 7.5]}))
    np.testing.assert_array_equal(features.numbers[:, 0], [2.5, np.nan])
    assert features.categories[:, 0].tolist() == [1, 0]
    with pytest.raises(CoverfitError, match="'size' must hold numbers, but has 'big' at position 1"):
        transform(encoder, pl.DataFrame({"size": ["1", "big"], "zone": ["7", "7"]}))
    with pytest.raises(CoverfitError, match="'size' holds dates, where numbers are needed"):
        transform(encoder, pl.DataFrame({"size": [dt.date(2024, 1, 1)], "zone": ["7"]}))
    with pytest.raises(CoverfitError, match="cannot be features"):
        fit(pl.DataFrame({"list": [[1]]}))


def test_dates_give_their_calendar_and_instant():
    encoder = fit(hours(100))
    assert encoder.number_names[:2] == ("when (hour)", "when (weekday)")
    row = transform(encoder, pl.DataFrame({"when": ["2024-02-04T18:15"]})).numbers[0]
    assert row.tolist() == [18.25, 7, 4, 35, pytest.approx(2024.09, abs=0.01)]


def test_the_time_column_gives_only_cycles_that_repeat():
    assert fit(hours(24 * 20), time="when").number_names == ("when (hour)", "when (weekday)")
    assert fit(hours(24 * 600), time="when").number_names[-1] == "when (day of year)"
    steps = pl.DataFrame({"step": [1, 2, 3]})
    assert transform(fit(steps, time="step"), steps).numbers.shape == (3, 0)


def test_hours_are_those_of_the_fitted_zone():
    frame = hours(30, "Asia/Tokyo")
    encoder = fit(frame)
    assert transform(encoder, frame.select(pl.all().dt.convert_time_zone("UTC"))).numbers[0, 0] == 6.5
    with pytest.raises(CoverfitError, match="Asia/Tokyo in fitting and has no time zone"):
        transform(encoder, hours(1))


def test_the_vocabulary_keeps_the_most_frequent_values(monkeypatch):
    monkeypatch.setattr(encoding, "MOST_CATEGORIES", 2)
    encoder = fit(pl.DataFrame({"kind": list("aaabbbbccccc")}))
    assert encoder.column("kind").values == ("b", "c")


def test_unseen_categories_are_counted_except_where_rare_ones_are_normal():
    frame = pl.DataFrame({"id": list(map(str, range(200))), "kind": ["a"] * 200, "some": ["a"] * 199 + ["z"]})
    encoder = fit(frame)
    assert transform(encoder, frame).cardinalities == (1, 2, 2)
    assert unseen(encoder, frame) == {}
    assert unseen(encoder, pl.DataFrame({"id": ["new"], "kind": ["new"], "some": ["z"]})) == {"kind": 1}
    assert unseen(encoder, frame.with_columns(some=pl.lit("new"))) == {"some": 200}


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a", "b", "", "é", None]), min_size=1).filter(any))
def test_codes_tell_apart_exactly_the_frequent_values(values):
    frame = pl.DataFrame({"kind": values})
    encoder = fit(frame)
    names = [
        ["(other)", *encoder.column("kind").values][code]
        for code in transform(encoder, frame).categories[:, 0]
    ]
    spelled = [value or None for value in values]
    assert names == [value if spelled.count(value) >= 3 else "(other)" for value in spelled]


def test_time_values():
    frame = pl.DataFrame({"when": ["2024-01-02", "2024-01-01 10:00"], "step": [2**60 + 1, 2**60]})
    assert time_values(frame, "when").tolist() == [dt.datetime(2024, 1, 2), dt.datetime(2024, 1, 1, 10)]
    assert time_values(frame, "step").argsort().tolist() == [1, 0]
    offsets = pl.DataFrame({"when": ["2024-01-01T10:00+02:00", "2024-01-01T09:00:00Z"]})
    assert [time.hour for time in time_values(offsets, "when").tolist()] == [8, 9]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0, np.nan], "1 of 2 rows have a missing time; the first is row 1"),
        (["31/01/24"], "has '31/01/24'"),
    ],
)
def test_bad_times_are_refused(values, message):
    with pytest.raises(CoverfitError, match=message):
        time_values(pl.DataFrame({"when": values}), "when")


def test_groups_agree_however_their_values_are_stored():
    fitted = fit_groups(
        pl.DataFrame({"zone": [10.0, 2.0, np.nan, 2.5], "kind": list("baab")}), ("zone", "kind")
    )
    assert fitted.names == (("2", "2.5", "10", "(missing)"), ("a", "b"))
    for zones in ([10, None, 3], ["10", None, "3"], [Decimal("10.00"), None, Decimal("3.00")]):
        codes = fitted.codes(as_table(pl.DataFrame({"kind": ["a", "b", None], "zone": zones})))
        assert codes.tolist() == [[2, 0], [3, 1], [-1, -1]]
    assert from_record(json.loads(json.dumps(to_record(fitted)))) == fitted


def test_no_groups_and_too_many(monkeypatch):
    assert fit_groups(MIXED, ()).codes(as_table(MIXED)).shape == (7, 0)
    monkeypatch.setattr(groups, "MOST_GROUPS", 2)
    with pytest.raises(CoverfitError, match="'kind' has 3 different values"):
        fit_groups(MIXED, ("kind",))


@given(
    st.lists(st.datetimes(dt.datetime(1800, 1, 1), dt.datetime(2200, 1, 1)), min_size=1),
    st.sampled_from([None, "Australia/Lord_Howe", "America/New_York"]),
)
@settings(max_examples=40)
def test_the_calendar_is_that_of_the_standard_library(moments, zone):
    column = FittedColumn("when", "date", tuple(CYCLES), zone=zone)
    found = column.numbers(Column("when", "date", np.array(moments, "datetime64[us]"), zone=zone))
    local = [each.replace(tzinfo=dt.UTC).astimezone(ZoneInfo(zone)) if zone else each for each in moments]
    expected = [
        (
            each.hour + each.minute / 60 + (each.second + each.microsecond / 1e6) / 3600,
            each.isoweekday(),
            each.day,
            each.timetuple().tm_yday,
        )
        for each in local
    ]
    np.testing.assert_allclose(np.transpose(found), expected, rtol=1e-12, atol=1e-12)


@given(
    st.floats(allow_nan=False),
    st.floats(allow_nan=False, width=32),
    st.timedeltas(-dt.timedelta(900), dt.timedelta(900)),
)
def test_values_are_spelled_as_in_format_1_which_asked_polars(double, single, span):
    for series in (pl.Series([double]), pl.Series([single], dtype=pl.Float32)):
        expected = series.cast(pl.String).str.strip_suffix(".0").replace("-0", "0")
        assert as_column("", series).texts() == expected.to_list()
    assert as_column("", [span]).texts() == pl.Series([span]).dt.to_string("polars").to_list()


def test_dates_and_truths_as_group_names():
    moments = [dt.datetime(2024, 1, 2), dt.datetime(2024, 1, 2, 3, 0, 0, 5000), dt.datetime(2024, 1, 2, 3)]
    assert as_column("", moments).texts() == ["2024-01-02", "2024-01-02 03:00:00.005", "2024-01-02 03:00:00"]
    assert as_column("", [True, None, False]).texts() == ["true", None, "false"]
    assert as_column("", [Decimal("10.00"), Decimal("2.50")]).texts() == ["10", "2.5"]
