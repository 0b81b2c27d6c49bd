"""What keeping the promise costs: intervals for subjects, and small tables.

python -m benchmarks.subjects --data FOLDER [--parts cluster small]
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from scipy import stats
from sklearn.model_selection import GroupKFold, cross_val_predict

from benchmarks.promise import FRESH, plain, real_subjects
from benchmarks.protocol import loss_at_equal_coverage, print_tables
from coverfit import BoundRegressor

SMALL_TABLES = {80: 30, 300: 12}  # rows, and seeds


def cluster_table(options: argparse.Namespace) -> Iterator[str]:
    yield "| New subjects, with `cluster` | Width, to LightGBM with `GroupKFold` residuals |"
    yield "| --- " * 2 + "|"
    for name in ("pigs", "liver_visits"):
        table, ratios = pd.read_parquet(options.data / f"{name}.parquet"), []
        table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
        for seed in range(10):
            trial, subject = real_subjects(np.random.default_rng(seed), table, "`cluster`"), table.columns[0]
            model = BoundRegressor(side="both", cluster=subject, random_state=seed).fit(trial.X, trial.y)
            booster, X = LGBMRegressor(n_jobs=1, verbose=-1), trial.X.drop(columns=subject)
            errors = trial.y - cross_val_predict(
                booster, X, trial.y, groups=trial.X[subject], cv=GroupKFold(5)
            )
            centres = booster.fit(X, trial.y).predict(trial.new.drop(columns=subject))
            ours, peer = (
                loss_at_equal_coverage(bounds, trial.outcomes, "width")
                for bounds in (model.predict(trial.new), centres[:, None] + np.quantile(errors, [0.05, 0.95]))
            )
            ratios.append(ours / peer)
        yield f"| `{name}` | {stats.gmean(ratios):.2f} |"


def small_table(options: argparse.Namespace) -> Iterator[str]:
    yield "| Rows | Covered | Scatter, in points | Squared loss as delivered |"
    yield "| --- " * 4 + "|"
    new, outcomes = plain(np.random.default_rng(1000), FRESH)
    for rows, seeds in SMALL_TABLES.items():
        tables = [plain(np.random.default_rng(seed), rows) for seed in range(seeds)]
        margins = np.array([BoundRegressor().fit(X, y).predict(new) for X, y in tables]) - outcomes
        covered = (margins >= 0).mean(1)
        yield f"| {rows} | {covered.mean():.1%} | {100 * covered.std():.1f} | {np.mean(margins**2):.1f} |"


def main() -> None:
    parts = {"cluster": cluster_table, "small": small_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the sets' Parquet files")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    print_tables(parts[part](options) for part in options.parts)


if __name__ == "__main__":
    main()
