"""Time prediction and start-up beside LightGBM: `python -m benchmarks.serving --data FOLDER`."""

from __future__ import annotations

import argparse
import json
import pickle
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs
from lightgbm import LGBMRegressor

import coverfit

BATCH_ROWS = 100_000
START = """
import sys
{work}
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(peak, "torch" in sys.modules or "lightgbm" in sys.modules)
"""
OURS = "import coverfit, json; coverfit.load('model').predict(json.load(open('row.json')))"
THEIRS = "import pickle; model, row = pickle.load(open('peer', 'rb')); model.predict(row)"
BATCH = """
import timeit, warnings, coverfit, polars as pl
warnings.simplefilter("ignore")
rows, batch = pl.read_parquet("fitted.parquet"), pl.read_parquet("batch.parquet")
model = coverfit.BoundRegressor(verbose=False).fit(rows[:, :-1], rows[:, -1])
print(min(timeit.repeat(lambda: model.predict(batch), number=1, repeat=3)))
"""


def started(work: str, folder: Path) -> tuple[float, float, bool]:
    """The seconds and peak megabytes of a new process, and whether it imported a library that trains."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", START.format(work=work)], cwd=folder, text=True)
    peak, trains = output.split()
    return time.perf_counter() - start, int(peak) / 1024, trains == "True"


def measure(table: pl.DataFrame, folder: Path) -> None:
    fitted = table.sample(min(table.height, 22_500), shuffle=True, seed=0)
    X, y = fitted[:, :-1], fitted[:, -1]
    model = coverfit.BoundRegressor(verbose=False).fit(X, y)
    numeric = X.with_columns(cs.temporal().cast(pl.Int64), cs.string().cast(pl.Categorical)).to_pandas()
    peer = LGBMRegressor(n_estimators=300, verbose=-1).fit(numeric, y)
    row, frame, peer_row = X.row(0, named=True), X[:1].to_pandas(), numeric[:1]
    calls = {
        "LightGBM, a pandas row": partial(peer.predict, peer_row),
        "a dict": partial(model.predict, row),
        "a pandas row": partial(model.predict, frame),
        "a Polars row": partial(model.predict, X[:1]),
    }
    seconds = np.median(
        [[timeit.timeit(call, number=50) / 50 for call in calls.values()] for _ in range(9)], 0
    )
    for name, each in zip(calls, seconds, strict=True):
        print(f"  {name:<28}{each * 1e3:8.2f} ms {each / seconds[0]:6.2f} x")

    model.save(folder / "model")
    (folder / "row.json").write_text(json.dumps(row, default=str))
    (folder / "peer").write_bytes(pickle.dumps((peer, peer_row)))
    starts = np.median([[started(work, folder) for work in (THEIRS, OURS)] for _ in range(5)], 0)
    for name, (took, peak, trains) in zip(("LightGBM", "coverfit"), starts, strict=True):
        ratios = f"{took / starts[0, 0]:.2f} x, {peak / starts[0, 1]:.2f} x"
        print(f"  {'start of ' + name:<28}{took:8.2f} s, {peak:.0f} MB: {ratios}; trainer: {bool(trains)}")

    fitted.write_parquet(folder / "fitted.parquet")
    table[:, :-1].sample(BATCH_ROWS, with_replacement=True, seed=0).write_parquet(folder / "batch.parquet")
    took = float(subprocess.check_output([sys.executable, "-c", BATCH], cwd=folder))
    print(f"  {'a row in a batch':<28}{took / BATCH_ROWS * 1e6:8.1f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of NAME.parquet, label last")
    parser.add_argument("--sets", nargs="+", default=["flights", "california_housing"], metavar="NAME")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", coverfit.CoverfitWarning)
    for name in arguments.sets:
        print(name)
        with tempfile.TemporaryDirectory() as folder:
            measure(pl.read_parquet(arguments.data / f"{name}.parquet"), Path(folder))


if __name__ == "__main__":
    main()
