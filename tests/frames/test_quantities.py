import datetime as dt

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coverfit.errors import CoverfitError, InfeasibleError
from coverfit.promise.bounds import covers, finish, needs
from coverfit.promise.calibration import calibrate
from coverfit.promise.grid import Grid
from coverfit.promise.link import IDENTITY, LOG
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.tables.table import Column

K, M, G = 2**10, 2**20, 2**30
COLUMNS = [
    (["44:32:00", "7-04:00:00", "00:00:05"], [160_320, 619_200, 5]),
    (["12:30.500", "01:02:03", "12:30"], [750.5, 3723, 750]),
    (["1-02:03", "0-00:30"], [93_780, 1800]),
    (["1m 23s", "345ms", "2.3s", "1d 2h", "0"], [83, 0.345, 2.3, 93_600, 0]),
    (["1h2m3.5s", "-90s", "15us"], [3723.5, -90, 15e-6]),
    (["45 min", "1.5 Hours", "2 days"], [2700, 5400, 172_800]),
    (["0 days 01:02:03", "-1 days +23:00:00", "3 days"], [3723, -3600, 259_200]),
    (["1 day, 2:03:04", "0:00:00.250000", "-1 day, 23:00:00"], [93_784, 0.25, -3600]),
    (["PT1H2M", "P1DT0.5S"], [3720, 86_400.5]),
    (["13.5 MB", "2.5 GB", "512 B", "0"], [13.5 * M, 2.5 * G, 512, 0]),
    (["123456K", "1234.50M", "0"], [123_456 * K, 1234.5 * M, 0]),
    (["512Mi", "2Gi", "129M", "1000"], [512 * M, 2 * G, 129e6, 1000]),
    (["3.4kB", "12MB", "0B"], [3400, 12e6, 0]),
    (["2,5 GB", "1.024 MB"], [2.5 * G, G]),
    (["1,024.5 MB", "1,024 MB"], [1024.5 * M, G]),
]


def read(texts, fitted=None):
    return Column.of_text("x", list(texts)).as_quantity(fitted)


@pytest.mark.parametrize(("texts", "values"), COLUMNS)
def test_each_form_is_read(texts, values):
    assert read(texts).values.tolist() == values


@pytest.mark.parametrize(
    "texts", [["12m", "5m"], ["3k"], ["300 K"], ["1.2B", "5M"], ["2D", "3D"], ["12", "5"], ["5s 1m"], ["a"]]
)
def test_other_things_are_not_taken_for_quantities(texts):
    assert read(texts).kind == "text"


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["12:30", "1:02:03"], "hours and minutes, or minutes and seconds"),
        (["1,234 MB"], "decimal comma"),
        (["8G", "4G", "16"], "'16' at position 2"),
        (["1:00:00", "2:00:00", "1:75:00"], "'1:75:00'"),
        (["1 GB", "2 GB", "5 min"], "'5 min'"),
    ],
)
def test_unclear_cells_are_named(texts, message):
    with pytest.raises(CoverfitError, match=message):
        read(texts)


@given(st.lists(st.timedeltas(dt.timedelta(-9999), dt.timedelta(9999)), min_size=1, max_size=4))
def test_what_python_and_pandas_write_is_read(spans):
    for write in (str, lambda span: str(pd.Timedelta(span))):
        assert read(map(write, spans)).values.tolist() == [span.total_seconds() for span in spans]


@pytest.mark.parametrize("texts", [texts for texts, _ in COLUMNS])
def test_a_written_bound_is_never_less_safe(texts):
    notation = read(texts).notation

    @given(st.lists(st.floats(-1e4, 1e8) | st.floats(0, 100), min_size=1, max_size=8))
    def check(values):
        values = np.array(values) * (1 if notation.kind == "duration" else 1e5)
        for direction in (1, -1):
            snapped = notation.snap(values, direction)
            assert (direction * (snapped - values) >= 0).all()
            assert read(notation.write(snapped), notation).values.tolist() == snapped.tolist()

    check()


@pytest.mark.parametrize(
    ("texts", "value", "written"),
    [
        (["7-04:00:00", "00:10:00"], 90_000.2, "1-01:00:01"),
        (["44:32:00", "1:00:00"], 90_000, "25:00:00"),
        (["1h 1m 23s", "345ms", "2.3s"], 2.31, "2.4s"),
        (["1h 1m 23s", "345ms", "2.3s"], 3683.2, "1h 1m 24s"),
        (["0 days 01:02:03"], 59, "0 days 00:00:59"),
        (["13.1 MB", "2.4 GB"], 2.41 * G, "2.5 GB"),
        (["512Mi", "2Gi"], 1.5 * G, "1536Mi"),
        (["512Mi", "2Gi"], 3 * G - 1, "3Gi"),
        (["1234K"], 2 * M + 1, "2049K"),
    ],
)
def test_bounds_look_like_their_column(texts, value, written):
    notation = read(texts).notation
    assert notation.write(notation.snap(np.array([value]), 1)).tolist() == [written]


@pytest.mark.parametrize("side", ["upper", "lower", "both"])
@pytest.mark.parametrize("logarithmic", [False, True])
@pytest.mark.parametrize("round_to", [None, ["1s", "2s", "10s", "1m", "1h"]])
def test_a_row_is_covered_exactly_from_its_need_on(side, logarithmic, round_to):
    random = np.random.default_rng(0)
    notation = read(["1m 23s", "345ms", "2.3s"]).notation
    promise = Promise.of(side=side).with_values(
        Grid.for_labels(notation, round_to, None), LOG if logarithmic else IDENTITY
    )
    labels = notation.snap(np.exp(random.uniform(-3, 9, 500)), 1)
    labels[:3] = 1, 10, 60
    raw = np.sort(random.uniform(-2, 8, (500, len(promise.signs), 1)), 1)
    raw = raw if logarithmic else np.exp(raw)
    need = needs(promise, raw[:, :, 0], labels)
    for shift, covered in ((1e-8, need < np.inf), (-1e-8, need == -np.inf)):
        bounds = finish(promise, raw, (need.clip(-1e4, 1e4) + shift)[:, None])
        assert covers(promise, bounds, labels)[:, 0].tolist() == covered.tolist()
        assert round_to is None or set(bounds.flat) <= {1, 2, 10, 60, 3600}


def test_the_largest_allowed_value_limits_the_promise():
    rows = [Rows(np.zeros((100, 1, 1)), np.arange(100.0), None, None)]
    promise = Promise.of(0.6, holds_on="training").with_values(Grid.of([64, 2, 8], None))
    assert finish(promise, rows[0].bounds, calibrate(promise, rows).offsets.of_rows(None)).max() == 64
    with pytest.raises(InfeasibleError):
        calibrate(Promise.of(0.9).with_values(Grid.of([64, 2, 8], None)), rows)


def test_steps_and_limits_are_read_as_the_labels_are():
    slurm, kubernetes = read(["1G"]).notation, read(["1Gi"]).notation
    assert Grid.for_labels(slurm, "1G", None).step == G
    assert Grid.for_labels(kubernetes, "1G", (0, "2Gi")).limits == (0, 2e9)
    clock = read(["1:00:00"]).notation
    assert Grid.for_labels(clock, dt.timedelta(minutes=15), ("10min", None)).limits[0] == 900
    for notation, step in ((clock, 15), (clock, "1Gi"), (None, "15min"), (clock, "12:30")):
        with pytest.raises(CoverfitError, match=r"labels are|may be hours"):
            Grid.for_labels(notation, step, None)
