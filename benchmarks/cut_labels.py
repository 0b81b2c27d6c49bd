"""Labels that are cut short, judged on the uncut ones.

python -m benchmarks.cut_labels --data FOLDER [--parts sets stock]
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from scipy import optimize, stats

from benchmarks.protocol import Split, loss_at_equal_coverage, print_tables
from coverfit import BoundRegressor

SETS = ("abalone", "airfoil", "california_housing", "concrete", "power_plant", "taxi_duration")
MOST_ROWS = 6_000
CUTS = {"a tenth, at random": (0.1, False), "a third, by the features": (1 / 3, True)}
FITTED_DAYS, DAYS, SHOPS = 200, 565, 10


def cut_points(split: Split, share: float, by_features: bool) -> np.ndarray:
    """Given the features, they say nothing about the label. They are as widely spread as the labels."""
    random, labels = np.random.default_rng([split.seed, 1]), split.given.labels
    scores = random.normal(size=len(labels))
    if by_features:
        numbers = np.nan_to_num(split.encoded(split.given)[0].numbers)
        strongest = np.nanargmax([abs(stats.spearmanr(column, labels)[0]) for column in numbers.T])
        ranks = stats.rankdata(numbers[:, strongest]) / (len(labels) + 1)
        scores = np.sqrt(0.5) * (scores + stats.norm.ppf(ranks))
    logs = np.log1p(labels)
    middle = optimize.brentq(lambda at: np.mean(logs > at + logs.std() * scores) - share, -50, 50)
    return np.expm1(middle + logs.std() * scores)


def failure_time_model(split: Split, labels: np.ndarray, censored: np.ndarray) -> np.ndarray:
    """XGBoost's, with early stopping, and the noise scale that suits the stopping rows best."""
    import xgboost

    # It clips its gradients, so it learns well only from logarithms of about unit spread.
    logs = np.log1p(labels)
    centre, spread = logs.mean(), logs.std()
    labels = np.exp((logs - centre) / spread)

    def matrix(part: object, rows: slice | None = None) -> xgboost.DMatrix:
        features = split.encoded(part)[0]
        kinds = ["q"] * features.numbers.shape[1] + ["c"] * features.categories.shape[1]
        values = np.column_stack([features.numbers, features.categories])
        if rows is None:
            return xgboost.DMatrix(values, feature_types=kinds, enable_categorical=True)
        return xgboost.DMatrix(
            values[rows],
            feature_types=kinds,
            enable_categorical=True,
            label_lower_bound=labels[rows],
            label_upper_bound=np.where(censored, np.inf, labels)[rows],
        )

    first = round(0.85 * len(labels))
    fitted, stopping = matrix(split.given, slice(first)), matrix(split.given, slice(first, None))
    settings = {"objective": "survival:aft", "eta": 0.05, "nthread": 1, "base_score": 1.0}
    boosters = [
        xgboost.train(
            settings | {"aft_loss_distribution_scale": scale},
            fitted,
            1500,
            evals=[(stopping, "stopping")],
            early_stopping_rounds=30,
            verbose_eval=False,
        )
        for scale in (0.25, 0.5, 1)
    ]
    best = min(boosters, key=lambda booster: booster.best_score)
    found = best.predict(matrix(split.test), iteration_range=(0, best.best_iteration + 1))
    return np.expm1(centre + spread * np.log(found))


def sets_table(options: argparse.Namespace) -> Iterator[str]:
    yield "| Set | Cut | Covered | Padding, to a fit on uncut labels | To XGBoost |"
    yield "| --- " * 5 + "|"
    every = []
    for name in options.sets:
        found = {cut: [] for cut in CUTS}
        for seed in range(options.seeds):
            split = Split(options.data, name, seed, MOST_ROWS)
            (X, y), test = (split.given.frame, split.given.labels), split.test
            model = BoundRegressor(loss="padding", random_state=seed, learner=options.learner)
            uncut = model.fit(X, y).predict(test.frame)
            for cut, kind in CUTS.items():
                labels = np.minimum(y, cut_points(split, *kind))
                ours = model.fit(X, labels, censored=labels < y).predict(test.frame)
                paddings = [
                    loss_at_equal_coverage(bounds, test.labels, "padding")
                    for bounds in (ours, uncut, failure_time_model(split, labels, labels < y))
                ]
                found[cut].append([np.mean(ours >= test.labels), *(paddings[0] / np.array(paddings[1:]))])
        for cut, figures in found.items():
            every.append(stats.gmean(figures))
            yield "| `{}` | {} | {:.1%} | {:.2f} | {:.2f} |".format(name, cut, *every[-1])
    yield "| Geometric mean | | {:.1%} | {:.2f} | {:.2f} |".format(*stats.gmean(every))


def shops(seed: int, whole: bool) -> tuple[pl.DataFrame, np.ndarray]:
    random, day = np.random.default_rng(seed), np.arange(DAYS * SHOPS) // SHOPS
    x = random.random(len(day))
    demand = random.poisson(5 + 20 * x) if whole else 20 + 20 * x + 6 * random.normal(size=len(x))
    return pl.DataFrame({"day": np.datetime64("2024-01-01") + day, "x": x}), demand * 1.0


def service(model: BoundRegressor, X: pl.DataFrame, demand: np.ndarray, flagged: bool) -> float:
    """The share of days whose demand is met, when the stock is the bound and updates see only sales."""
    first, met = FITTED_DAYS * SHOPS, []
    model.fit(X[:first], demand[:first])
    for start in range(first, len(demand), 7 * SHOPS):
        week = slice(start, start + 7 * SHOPS)
        stock = model.predict(X[week])
        met.extend(demand[week] <= stock)
        model.update(
            X[week], np.minimum(demand[week], stock), censored=demand[week] > stock if flagged else None
        )
    return float(np.mean(met))


def stock_table(options: argparse.Namespace) -> Iterator[str]:
    yield "| A year of weekly updates at 95% | Result |"
    yield "| --- " * 2 + "|"
    seeds, parameters = range(5), {"cover": 0.95, "time": "day", "learner": options.learner}
    for whole in (False, True):
        for flagged in (True, False):
            model = BoundRegressor(**parameters, round_to=1 if whole else None)
            met = np.mean([service(model, *shops(seed, whole), flagged) for seed in seeds])
            kind = (
                f"{'Whole' if whole else 'Continuous'} sales, {'with' if flagged else 'without'} `censored`"
            )
            yield f"| {kind} | {met:.1%} of days meet demand |"


def main() -> None:
    parts = {"sets": sets_table, "stock": stock_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the sets' Parquet files")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--seeds", type=int, default=2, help="for the sets")
    parser.add_argument("--learner", default="auto")
    options = parser.parse_args()
    print_tables(parts[part](options) for part in options.parts)


if __name__ == "__main__":
    main()
