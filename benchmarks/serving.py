"""Time prediction and start-up beside LightGBM: `python -m benchmarks.serving --data FOLDER`.

The peer is `LGBMRegressor(n_estimators=300, n_jobs=1)`, fitted on the same rows and given a pandas frame
whose categories and dates are already encoded. All times are the processor's, on one thread.
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import polars as pl
import polars.selectors as cs
from lightgbm import LGBMRegressor

import coverfit
from benchmarks.features import TABLES, command, seconds, untuned

EXAMPLES = Path(__file__).parents[1] / "examples/data"
FITTED_ROWS, BATCH_ROWS = 22_500, 50_000
START = """
import sys
{work}
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""
STARTS = {
    "peer": "import pickle; model, row = pickle.load(open('peer', 'rb')); model.predict(row)",
    "coverfit": "import coverfit, json; coverfit.load('model').predict(json.load(open('row.json')))",
}


def side_by_side(calls: list[Callable[[], Any]], number: int, rounds: int) -> np.ndarray:
    """The median seconds of each call. They take turns, so that a busy machine slows all alike."""
    found = [
        [timeit.timeit(call, timer=time.process_time, number=number) for call in calls] for _ in range(rounds)
    ]
    return np.median(found, 0) / number


def started(work: str) -> tuple[float, float]:
    """The seconds and peak megabytes of a new process."""
    arguments, peaks = [sys.executable, "-c", START.format(work=work)], []
    return seconds(lambda: peaks.append(subprocess.check_output(arguments))), int(peaks[0]) / 1024


def show(name: str, ours: float, theirs: float, unit: str) -> None:
    print(f"  {name:<26}{ours:8.3g} {unit:<3}against {theirs:6.3g}: {ours / theirs:.2f}")


def measure(table: pl.DataFrame) -> None:
    table = table.sample(fraction=1, shuffle=True, seed=0)
    X, y, first = table[:, :-1], table[:, -1], min(3 * len(table) // 4, FITTED_ROWS)
    numeric = X.with_columns(cs.temporal().cast(pl.Int64), cs.string().cast(pl.Categorical)).to_pandas()
    model = coverfit.BoundRegressor(verbose=False).fit(X[:first], y[:first])
    peer = LGBMRegressor(n_estimators=300, n_jobs=1, verbose=-1).fit(numeric[:first], y[:first])
    rows = {"a dict": X.row(first, named=True), "pandas": X[first].to_pandas(), "Polars": X[first]}
    peer_row = numeric[first : first + 1]
    calls = [partial(peer.predict, peer_row), *(partial(model.predict, row) for row in rows.values())]
    theirs, *ours = 1e3 * side_by_side(calls, 50, 15)
    for name, each in zip(rows, ours, strict=True):
        show(f"one row, as {name}", each, theirs, "ms")

    drawn = np.random.default_rng(0).integers(first, len(table), BATCH_ROWS)
    calls = [partial(model.predict, X[drawn]), partial(peer.predict, numeric.iloc[drawn])]
    show("a row in a batch", *1e6 / BATCH_ROWS * side_by_side(calls, 1, 3), "µs")
    one = min(timeit.repeat(calls[0], number=1, repeat=2))
    with patch.dict(os.environ, OMP_NUM_THREADS=""):
        show("on all cores, to one", min(timeit.repeat(calls[0], number=1, repeat=2)), one, "s")

    model.save("model")
    Path("row.json").write_text(json.dumps(rows["a dict"], default=str))
    Path("peer").write_bytes(pickle.dumps((peer, peer_row)))
    theirs, ours = np.median([list(map(started, STARTS.values())) for _ in range(3)], 0)
    show("start, load and one row", ours[0], theirs[0], "s")
    show("its peak memory", ours[1], theirs[1], "MB")


def measure_command(other: Path | None) -> None:
    """Each source fits its own model. The first run writes any bytecode."""
    runs = []
    for place, variables in enumerate([{}, {"PYTHONPATH": str(other)}] if other else [{}]):
        command(f"fit {EXAMPLES}/flights.csv --target arr_delay -o {place}.coverfit", **variables)()
        runs.append(command(f"predict {place}.coverfit {EXAMPLES}/flights_new.csv -o out.csv", **variables))
    ours, *theirs = np.median([list(map(seconds, runs)) for _ in range(8)][1:], 0)
    against = f", against {theirs[0]:.2f} with {other}: {ours / theirs[0]:.2f}" if theirs else ""
    print(f"coverfit predict on 5,000 flights: {ours:.2f} s{against}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of NAME.parquet, label last")
    parser.add_argument("--sets", nargs="*", default=["flights", "california_housing"], metavar="NAME")
    parser.add_argument("--against", type=Path, help="another checkout's src folder, for the command's time")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", coverfit.CoverfitWarning)
    os.environ["OMP_NUM_THREADS"] = "1"
    tables = {name: pl.read_parquet(arguments.data / f"{name}.parquet") for name in arguments.sets}
    tables |= {f"{name}, not tuned to": untuned(name, label) for name, label, _ in TABLES.values()}
    other = arguments.against and arguments.against.resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        measure_command(other)
        for name, table in tables.items():
            print(name)
            measure(table)


if __name__ == "__main__":
    main()
