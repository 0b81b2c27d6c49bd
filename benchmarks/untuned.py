"""The default beside CatBoost on public tables that its learners were not tuned on.

OMP_NUM_THREADS=1 python -m benchmarks.untuned [--parts small large folds ids] [--seeds 0]
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks import ordinary
from benchmarks.methods import METHODS, fit_coverfit, ours, warm_up
from benchmarks.protocol import LOSSES, MOST_ROWS, Split, print_tables

SMALL = dict(list(ordinary.LABELS.items())[1::2])  # the others were tuned on
LARGE = {
    "AER::Fertility2": "work",
    "DAAG::nassCDS": "ageOFocc",
    "Ecdat::BudgetFood": "wfood",
    "Ecdat::DoctorContacts": "mdu",
    "Ecdat::Workinghours": "hours",
    "ggplot2::diamonds": "price",
    "modeldata::deliveries": "time_to_delivery",
    "nycflights13::weather": "wind_speed",
    "openintro::loans_full_schema": "interest_rate",
    "stevedata::gss_wages": "realrinc",
}
IDS, ROWS_PER_ID = 3000, 8
Tables = Iterator[tuple[str, pd.DataFrame]]


def split_of(table: pd.DataFrame, seed: int, most_rows: int) -> Split:
    with tempfile.TemporaryDirectory() as folder:
        table.to_parquet(Path(folder) / "table.parquet")
        return Split(Path(folder), "table", seed, most_rows)


def public(labels: dict[str, str]) -> Tables:
    return ((f"`{name}`", ordinary.table(name, label)) for name, label in labels.items())


def with_ids() -> Tables:
    """Each ID adds its own standard normal effect."""
    random = np.random.default_rng(0)
    ids = np.arange(IDS).repeat(ROWS_PER_ID)
    x, noise, effects = (
        random.random((len(ids), 2)),
        random.normal(size=len(ids)),
        random.normal(size=IDS)[ids],
    )
    texts, curve = [f"p{each}" for each in ids], 10 * np.sin(12 * x[:, 0]) * x[:, 1]
    for name, column, labels in (
        ("Text, beside a line", texts, effects + x[:, 0] + noise),
        ("Text, beside a strong curve", texts, effects + curve + 0.3 * noise),
        ("Text, with a faint effect", texts, 0.2 * effects + x[:, 0] + noise),
        ("Numbers, beside a steep line", ids, effects + 20 * x[:, 0] + 0.5 * noise),
    ):
        yield name, pd.DataFrame({"id": column, "a": x[:, 0], "b": x[:, 1], "label": labels})


def figures(split: Split) -> list[float]:
    """Each loss and the fit time as ratios to CatBoost's, and the coverage."""
    peer, records = METHODS["catboost"](split), {loss: ours(split, loss=loss) for loss in LOSSES}
    ratios = [records[loss][loss] / peer[loss] for loss in LOSSES]
    return [*ratios, records["squared"]["seconds"] / peer["seconds"], records["squared"]["coverage"]]


def means(rows: list[list[float]]) -> list[float]:
    return [*stats.gmean(rows)[:-1], np.mean(rows, 0)[-1]]


def line(name: str, rows: str, row: list[float]) -> str:
    return "| {} | {} | {:.2f} | {:.2f} | {:.1f} | {:.1%} |".format(name, rows, *row)


def beside_catboost(tables: Tables, seeds: list[int], most_rows: int) -> Iterator[str]:
    yield "| Table | Rows given | Squared | Padding | Fit time | Coverage |"
    yield "| --- " * 6 + "|"
    rows = []
    for name, table in tables:
        splits = [split_of(table, seed, most_rows) for seed in seeds]
        rows.append(means(list(map(figures, splits))))
        yield line(name, f"{len(splits[0].given.labels):,}", rows[-1])
    yield line("Mean", "", means(rows))
    yield line("Median", "", np.median(rows, 0).tolist())


def folds(seeds: list[int]) -> Iterator[str]:
    """Under 500 rows, five models are fitted."""
    ratios = [
        fit_coverfit(split_of(table, seed, 600))[1] / fit_coverfit(split_of(table, seed, 734))[1]
        for _, table in public(SMALL)
        if len(table) >= 734
        for seed in seeds
    ]
    yield f"Fit time of 450 rows, to 550: {stats.gmean(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"


def main() -> None:
    parts = {
        "small": lambda seeds: beside_catboost(public(SMALL), seeds, ordinary.MOST_ROWS),
        "large": lambda seeds: beside_catboost(public(LARGE), seeds[:1], MOST_ROWS),
        "folds": lambda seeds: folds(seeds[:1]),
        "ids": lambda seeds: beside_catboost(with_ids(), seeds[:1], MOST_ROWS),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="large tables take the first")
    arguments = parser.parse_args()
    warm_up()
    print_tables(parts[name](arguments.seeds) for name in arguments.parts)


if __name__ == "__main__":
    main()
