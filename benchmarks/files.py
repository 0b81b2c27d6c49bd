"""What durations, sizes and sparse matrices cost.

python -m benchmarks.files reading    a CSV of durations and sizes, against the same values as numbers
python -m benchmarks.files sparse     peak memory of a default fit on a wide sparse matrix
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import scipy.sparse

import coverfit
from coverfit.datafiles.layout import typed
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.reading import read_table


def reading(rows: int) -> None:
    random = np.random.default_rng(0)
    numbers = pl.DataFrame(
        {
            "elapsed": random.lognormal(9, 1.5, rows).astype(int),
            "realtime": random.lognormal(6, 1, rows).astype(int),
            "max_rss": random.lognormal(14, 1, rows).astype(int),
            "peak_rss": random.lognormal(6, 1.5, rows).round(1),
        }
    )
    elapsed, realtime, max_rss, peak_rss = map(pl.col, numbers.columns)
    clock = (elapsed % 86_400 * 10**9).cast(pl.Time).dt.to_string("%H:%M:%S")
    written = numbers.select(
        elapsed=pl.when(elapsed < 86_400).then(clock).otherwise(pl.format("{}-{}", elapsed // 86_400, clock)),
        realtime=pl.format("{}m {}s", realtime // 60, realtime % 60),
        max_rss=pl.format("{}K", max_rss),
        peak_rss=pl.when(peak_rss < 1024)
        .then(pl.format("{} MB", peak_rss))
        .otherwise(pl.format("{} GB", (peak_rss / 1024).round(1))),
    )
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for frame in (numbers, written):
            frame.write_csv(path := Path(folder, "rows.csv"))
            start = time.process_time()
            typed(read_table([path], ReadOptions()), frame.columns, {})
            seconds.append(time.process_time() - start)
    print(
        f"{rows:,} rows, processor time: numbers {seconds[0]:.1f} s, durations and sizes {seconds[1]:.1f} s, "
        f"ratio {seconds[1] / seconds[0]:.2f}"
    )


def sparse(rows: int, columns: int = 15_000, density: float = 0.001) -> None:
    """Every column has a small effect, and 20 have a large one."""
    random, new = np.random.default_rng(0), 20_000
    X = scipy.sparse.random(rows + new, columns, density, "csr", random_state=random)
    effects = random.normal(size=columns) * np.where(np.arange(columns) < 20, 20, 1)
    y = X @ effects + random.normal(size=rows + new)
    start = time.process_time()
    bounds = coverfit.BoundRegressor().fit(X[:rows], y[:rows]).predict(X[rows:])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    constant = np.quantile(y[:rows], 0.9)
    print(
        f"{rows:,} rows: peak {peak / 1e9:.2f} GB, processor time {time.process_time() - start:.0f} s, "
        f"covered {np.mean(bounds >= y[rows:]):.1%}, squared loss {np.mean((bounds - y[rows:]) ** 2):.2f} "
        f"(a constant {np.mean((constant - y[rows:]) ** 2):.2f}, the true mean plus a margin 2.64)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["reading", "sparse"])
    parser.add_argument("--rows", type=int)
    given = parser.parse_args()
    if given.what == "reading":
        reading(given.rows or 1_000_000)
    else:
        sparse(given.rows or 100_000)
