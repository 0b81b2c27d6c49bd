import datetime as dt
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.exceptions import DataConversionWarning

from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.frames.observed import Observed, as_labels
from coverfit.frames.tables import as_table, has_names

NOON = dt.datetime(2024, 1, 31, 12)


def values_of(X, fitted=None):
    def plain(column):
        if column.kind == "text":
            return column.texts()
        values = np.where(column.missing, None, column.values.astype(object)).tolist()
        return [value.replace(tzinfo=dt.UTC) for value in values] if column.zone else values

    return {name: plain(column) for name, column in as_table(X, fitted).columns.items()}


@pytest.mark.parametrize(
    "X",
    [
        [[1, "a"], [2, None]],
        np.array([[1, "a"], [2, np.nan]], dtype=object),
        pd.DataFrame([[1, "a"], [2, pd.NA]]),
    ],
)
def test_unnamed_columns_keep_their_own_types(X):
    assert not has_names(X)
    assert values_of(X) == {"x0": [1, 2], "x1": ["a", None]}
    assert as_table(X, ["size", "kind"]).names == ["size", "kind"]


@pytest.mark.parametrize(
    "make",
    [
        dict,
        pl.DataFrame,
        pl.LazyFrame,
        pd.DataFrame,
        lambda _: [{"b": 1, "a": 2}],
        lambda _: {"b": 1, "a": 2},
    ],
)
def test_named_columns_keep_their_names(make):
    X = make({"b": [1], "a": [2]})
    assert has_names(X)
    assert values_of(X, ["a", "b"]) == {"b": [1], "a": [2]}
    assert as_labels([5], X, 1).tolist() == [5.0]


def test_names_are_ignored_after_a_fit_without_names():
    assert values_of({"b": [1], "a": [2]}, ["x0", "x1"]) == {"x0": [1], "x1": [2]}


def test_pandas_names_that_are_not_text():
    assert as_table(pd.DataFrame({2019: [1], ("a", 1): [2]})).names == ["2019", "('a', 1)"]
    assert values_of(pd.DataFrame([[5, 6]])[[1, 0]], ["x0", "x1"])["x0"] == [5]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Series([1, None], dtype="Int64"), [1, None]),
        (pd.Series([True, None], dtype="boolean"), [True, None]),
        (pd.Series([7, None], dtype="category"), ["7", None]),
        (pd.cut(pd.Series([1, 3]), [0, 2, 4]), ["(0, 2]", "(2, 4]"]),
        (pd.Series(pd.period_range("2024-01", periods=1, freq="M")), [dt.datetime(2024, 1, 1)]),
        (pd.Series(pd.arrays.SparseArray([1, 0])), [1, 0]),
        (pd.Series(pd.to_datetime(["2024-01-31T12:00+05:30"])), [NOON]),
        (pd.Series(pd.to_datetime(["2024-01-31T12:00Z"])), [NOON.replace(tzinfo=dt.UTC)]),
        (pd.Series([NOON.date(), NOON, pd.NaT], dtype=object), [NOON.replace(hour=0), NOON, None]),
        (pd.Series([Decimal("1.5"), 2, 2**70], dtype=object), [1.5, 2.0, 2.0**70]),
        (np.array([NOON], "datetime64[s]"), [NOON]),
        (pl.Series([2**60 + 1, None]), [2**60 + 1, None]),
        (pl.Series([True, None]), [True, None]),
        (pl.Series(["a", None], dtype=pl.Categorical), ["a", None]),
        (pl.Series([500, None], dtype=pl.Duration("ns")), [5e-7, None]),
        (pl.Series([dt.time(6, 30), None]), [23_400, None]),
        (np.array([1.5], ">f8"), [1.5]),
        (np.array([b"ab"]), ["ab"]),
        (np.ma.masked_array([1.0, 2.0], [False, True]), [1.0, None]),
    ],
)
def test_each_column_type_keeps_its_values(column, expected):
    assert values_of({"a": column})["a"] == expected


def test_mixed_objects_become_text_with_a_warning():
    with pytest.warns(CoverfitWarning, match="'x0' mixes types"):
        assert values_of([[1.0], ["a"]])["x0"] == ["1", "a"]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ones(3), "Reshape your data"),
        ([[1, 2], [3]], "equal length"),
        (np.ones((0, 3)), "0 sample"),
        (np.ones((12, 0)), r"0 feature\(s\) \(shape=\(12, 0\)\) while a minimum of 1 is required."),
        (np.ones((2, 2), complex), "Complex data not supported"),
        (scipy.sparse.eye(3).todok(), "X has 3 features"),
        (np.ones((2, 3)), "X has 3 features, but BoundRegressor is expecting 2 features as input"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "more than one column named 'a'"),
        ({"a": [1], "b": [1, 2]}, "differ in length"),
    ],
)
def test_bad_tables_are_refused(X, message):
    with pytest.raises(CoverfitError, match=message):
        as_table(X, ["a", "b"])


def test_a_column_of_labels_is_flattened():
    with pytest.warns(DataConversionWarning):
        labels = as_labels(np.array([[1], [2]]), None, 2)
    assert labels.dtype == np.float64
    assert labels.tolist() == as_labels(pd.DataFrame({"y": [1, 2]}), None, 2).tolist() == [1.0, 2.0]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (None, "requires y to be passed"),
        ([1, 2], "3 rows but there are 2 weights"),
        ([1, None, np.inf], "2 of 3 rows have a missing .* weight; the first is row 1"),
        (np.ones((3, 2)), "1d array"),
        (["1", "many", "2"], "'many' at position 1"),
        ([NOON] * 3, "are dates"),
    ],
)
def test_bad_labels_are_refused(y, message):
    with pytest.raises(CoverfitError, match=message):
        as_labels(y, np.ones((3, 1)), 3, "weight")


def test_pandas_indexes_must_agree():
    X = pd.DataFrame({"a": [1, 2, 3]}, index=[9, 4, 7])
    assert (
        as_labels(X["a"], X, 3).tolist()
        == as_labels(X["a"].reset_index(drop=True), X, 3).tolist()
        == [1, 2, 3]
    )
    for rows in (X, X.reset_index(drop=True)):
        with pytest.raises(CoverfitError, match="indexes"):
            as_labels(rows["a"][::-1], rows, 3)


def test_no_frame_library_is_imported():
    code = (
        "import sys; from coverfit.frames.tables import as_table; "
        "as_table([[1, 'a']]); sys.exit('pandas' in sys.modules or 'polars' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_censored_flags_follow_their_rows():
    X, y = {"a": [1, 2, 3]}, [4, 5, 6]
    flagged = Observed.of(X, y, [1, 0, 1], censored=[0, 1, 1])
    assert flagged.censored.tolist() == [False, True]
    assert flagged[:1].censored.tolist() == [False]
    plain = Observed.of_batch((X, y, [1, 1, 1]))
    assert plain.censored is None
    assert Observed.joined([plain, flagged]).censored.tolist() == [False] * 4 + [True]
    for flags in ([0, 2, 1], [True, None, False], [True], ["sold out", "", ""]):
        with pytest.raises(CoverfitError, match="censored flag"):
            Observed.of(X, y, censored=flags)


def test_only_optional_columns_may_be_absent():
    assert as_table({"a": [1]}, ["id", "a"], optional=["id"]).names == ["a"]
    assert as_table({"a": [1], "id": [2]}, ["id", "a"], optional=["id"]).names == ["id", "a"]
    with pytest.raises(CoverfitError, match="no column 'a'"):
        as_table({"id": [1]}, ["id", "a"], optional=["id"])


@pytest.mark.parametrize("fitted", [None, ["x0"]])
def test_a_matrix_that_is_too_wide_is_refused_before_its_columns_are_named(fitted):
    assert len(as_table(scipy.sparse.csr_matrix((2, 20_000))).names) == 20_000
    for width in (20_001, 2**40):
        for X in (scipy.sparse.coo_matrix((2, width)), np.broadcast_to(0.0, (2, width))):
            with pytest.raises(CoverfitError, match="the limit is 20,000"):
                as_table(X, fitted)
