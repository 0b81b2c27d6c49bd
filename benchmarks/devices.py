"""The default fit on a machine's cores and on its GPU, by the number of rows.

python -m benchmarks.devices FILE.parquet [--rows 3000 30000]
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.protocol import Split, loss_at_equal_coverage, print_tables
from coverfit import BoundRegressor


def fit(split: Split, device: str, threads: int) -> tuple[float, float]:
    """The wall time, and the squared loss at equal coverage."""
    torch.set_num_threads(threads)
    model, start = BoundRegressor(device=device, verbose=False), time.perf_counter()
    model.fit(split.given.frame, split.given.labels)
    seconds = time.perf_counter() - start
    return seconds, loss_at_equal_coverage(model.predict(split.test.frame), split.test.labels, "squared")


def table(file: Path, sizes: list[int]) -> Iterator[str]:
    cores = torch.get_num_threads()
    ways = {"One core": ("cpu", 1), f"{cores} cores": ("cpu", cores)}
    ways |= {"GPU": ("cuda", cores)} if torch.cuda.is_available() else {}
    small = Split(file.parent, file.stem, 0, 1000)
    yield "| Rows | " + " | ".join(ways) + " | Loss of the last, to the first |"
    yield "| --- " * (len(ways) + 2) + "|"
    yield (
        "| The first fit, of 750 | "
        + " | ".join(f"{fit(small, *way)[0]:.1f} s" for way in ways.values())
        + " | |"
    )
    for rows in sizes:
        split = Split(file.parent, file.stem, 0, rows * 4 // 3)
        seconds, losses = zip(*(fit(split, *way) for way in ways.values()), strict=True)
        times = " | ".join(f"{each:.1f} s" for each in seconds)
        yield f"| {len(split.given.labels):,} | {times} | {losses[-1] / losses[0]:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="with the label in the last column")
    parser.add_argument("--rows", type=int, nargs="+", default=[1500, 6000, 24_000, 96_000, 1_000_000])
    arguments = parser.parse_args()
    print_tables([table(arguments.file, arguments.rows)])


if __name__ == "__main__":
    main()
