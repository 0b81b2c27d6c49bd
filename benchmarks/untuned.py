"""The default beside CatBoost on the 24 ordinary tables, none of which its learners were tuned on.

OMP_NUM_THREADS=1 python -m benchmarks.untuned [--seeds 0]
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks import ordinary
from benchmarks.methods import METHODS, ours, warm_up
from benchmarks.protocol import LOSSES, Split, print_tables


def figures(split: Split) -> list[float]:
    """Each loss and the fit time as ratios to CatBoost's, and the coverage."""
    peer, records = METHODS["catboost"](split), {loss: ours(split, loss=loss) for loss in LOSSES}
    ratios = [records[loss][loss] / peer[loss] for loss in LOSSES]
    return [*ratios, records["squared"]["seconds"] / peer["seconds"], records["squared"]["coverage"]]


def means(rows: list[list[float]]) -> list[float]:
    return [*stats.gmean(rows)[:-1], np.mean(rows, 0)[-1]]


def line(name: str, row: list[float]) -> str:
    return "| {} | {:.2f} | {:.2f} | {:.1f} | {:.1%} |".format(name, *row)


def table(folder: Path, seeds: list[int]) -> Iterator[str]:
    yield "| Table | Squared | Padding | Fit time | Coverage |"
    yield "| --- " * 5 + "|"
    rows = []
    for name in ordinary.LABELS:
        ordinary.table(name).to_parquet(folder / "table.parquet")
        rows.append(means([figures(Split(folder, "table", seed, ordinary.MOST_ROWS)) for seed in seeds]))
        yield line(f"`{name}`", rows[-1])
    yield line("Mean", means(rows))
    yield line("Median", np.median(rows, 0).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    warm_up()
    with tempfile.TemporaryDirectory() as folder:
        print_tables([table(Path(folder), seeds)])


if __name__ == "__main__":
    main()
