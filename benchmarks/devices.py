"""A fit on a machine's cores and on its GPU, by the number of rows.

python -m benchmarks.devices FILE.parquet [--rows 3000 30000] [--learner linear] [--solver implicit]
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl
import torch

from benchmarks.protocol import loss_at_equal_coverage, print_tables
from coverfit import BoundRegressor

TEST_ROWS = 5000


def fit(file: Path, rows: int, device: str, threads: int, **parameters: Any) -> tuple[float, float]:
    """The wall time for so many of the file's rows, and the squared loss at equal coverage on others."""
    table = pl.read_parquet(file).sample(fraction=1, shuffle=True, seed=0)
    given, test = table[: min(rows, table.height - TEST_ROWS)], table[-TEST_ROWS:]
    torch.set_num_threads(threads)
    model, start = BoundRegressor(device=device, verbose=False, **parameters), time.perf_counter()
    model.fit(given[:, :-1], given[:, -1])
    seconds = time.perf_counter() - start
    return seconds, loss_at_equal_coverage(model.predict(test[:, :-1]), test[:, -1].to_numpy(), "squared")


def table(file: Path, sizes: list[int], one_core: int, **parameters: Any) -> Iterator[str]:
    cores, most = torch.get_num_threads(), pl.read_parquet(file).height - TEST_ROWS
    yield f"| Rows | One core | {cores} cores | GPU | Loss on the GPU, to that on the cores |"
    yield "| --- " * 5 + "|"
    fit(file, 1000, "cpu", cores, **parameters)
    first, second = (fit(file, 1000, "cuda", cores, **parameters)[0] for _ in range(2))
    yield f"| A process's first fit, in addition | | | {first - second:.1f} s | |"
    for rows in sizes:
        alone = f"{fit(file, rows, 'cpu', 1, **parameters)[0]:.1f} s" if rows <= one_core else ""
        (slow, usual), (fast, loss) = (
            fit(file, rows, device, cores, **parameters) for device in ("cpu", "cuda")
        )
        yield f"| {min(rows, most):,} | {alone} | {slow:.1f} s | {fast:.1f} s | {loss / usual:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="with the label in the last column")
    parser.add_argument("--rows", type=int, nargs="+", default=[1500, 6000, 24_000, 96_000, 1_000_000])
    parser.add_argument("--one-core", type=int, default=100_000, help="the most rows to fit on one core too")
    parser.add_argument("--learner", default="auto")
    parser.add_argument("--solver", default="auto")
    options = vars(parser.parse_args())
    print_tables([table(options.pop("file"), options.pop("rows"), **options)])


if __name__ == "__main__":
    main()
