"""Simulated tables on which flexible learners go wrong, and the cost of an explanation.

`python -m benchmarks.shapes` prints each figure's mean over the seeds, and its range.
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from coverfit import BoundRegressor

Figures = dict[str, float]
NEW_ROWS = 20_000


def fit(X: Any, y: np.ndarray, **parameters: Any) -> BoundRegressor:
    return BoundRegressor(verbose=False, random_state=0, **parameters).fit(X, y)


def squared(model: BoundRegressor, X: Any, y: np.ndarray) -> float:
    return float(np.mean((model.predict(X) - y) ** 2))


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def wild_label(random: Generator) -> Figures:
    X = random.random((1000 + NEW_ROWS, 3))
    y = 10 + 10 * X[:, 0] + (0.5 + 2 * X[:, 1]) * random.normal(size=len(X))
    clean, wild = (
        squared(fit(X[:1000], labels), X[1000:], y[1000:]) for labels in (y[:1000], np.r_[1e12, y[1:1000]])
    )
    return {"loss with a label of 1e12, to that without": wild / clean}


def scales(random: Generator) -> Figures:
    levels = random.choice(np.geomspace(1, 10_000, 20), 2000 + NEW_ROWS)
    y = levels * (1 + 0.2 * random.normal(size=len(levels)))
    bounds = fit(levels[:2000, None], y[:2000]).predict(levels[2000:, None])
    levels, y = levels[2000:], y[2000:]
    return {
        "bound of the smallest series, to its level": float(bounds[levels.argmin()]),
        "coverage of the largest series": float(np.mean((bounds >= y)[levels == levels.max()])),
    }


def ids(random: Generator) -> Figures:
    X, effects = {"id": [f"p{each}" for each in np.arange(1500).repeat(6)]}, 5 * random.normal(size=1500)
    y, new = effects.repeat(6) + random.normal(size=(2, 9000))
    return {"squared loss": squared(fit(X, y), X, new)}


def trend(random: Generator) -> Figures:
    x = np.r_[random.random(1000), random.uniform(1, 1.5, NEW_ROWS)]
    y = 100 * x + random.normal(size=len(x))
    return {"coverage": float(np.mean(fit(x[:1000, None], y[:1000]).predict(x[1000:, None]) >= y[1000:]))}


def zeros(random: Generator) -> Figures:
    X = random.random((2000 + NEW_ROWS, 3))
    y = np.where(random.random(len(X)) < 0.4 * X[:, 0], random.uniform(4, 14, len(X)), 0)
    quiet = X[2000:][X[2000:, 0] < 0.025]
    return {"mean bound where 99% are 0": float(fit(X[:2000], y[:2000]).predict(quiet).mean())}


def solar(random: Generator) -> Figures:
    hours = random.uniform(0, 24, (2000 + NEW_ROWS, 1))
    y = np.sin((hours[:, 0] - 6) / 12 * np.pi).clip(0) * random.uniform(50, 100, len(hours))
    covered = fit(hours[:2000], y[:2000], loss="pinball").predict(hours[2000:]) >= y[2000:]
    return {"coverage by day": float(covered[y[2000:] > 0].mean())}


def words(random: Generator) -> Figures:
    chosen = random.integers(0, 40, (6000, 6))
    notes = [" ".join(f"w{word}" for word in row) for row in chosen]
    y = 8 * (chosen < 4).sum(1) + random.normal(size=len(chosen))
    return {"squared loss": squared(fit({"note": notes[:1000]}, y[:1000]), {"note": notes[1000:]}, y[1000:])}


def wide(random: Generator) -> Figures:
    tables = (random.normal(size=(60, columns)) for columns in (3000, 20_000))
    return {f"seconds for {X.shape[1]:,} columns": seconds(fit, X, X[:, 0]) for X in tables}


def explaining(random: Generator) -> Figures:
    X = random.random((3000, 20))
    model = fit(X[1000:], np.sin(4 * X[1000:]).sum(1) + 0.3 * random.normal(size=2000))
    predicting = np.median([seconds(model.predict, X[:1000]) for _ in range(9)])
    return {"time for 1,000 rows, to that of predict": seconds(model.explain, X[:1000]) / predicting}


CASES = {
    each.__name__: each for each in (wild_label, scales, ids, trend, zeros, solar, words, wide, explaining)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for case in arguments.cases:
        runs = [CASES[case](np.random.default_rng(seed)) for seed in arguments.seeds]
        for figure in runs[0]:
            values = [run[figure] for run in runs]
            print(
                f"{case}: {figure}: {np.mean(values):.3g} ({min(values):.3g} to {max(values):.3g})",
                flush=True,
            )


if __name__ == "__main__":
    main()
