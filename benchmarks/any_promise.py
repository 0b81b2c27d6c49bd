"""Other shares, chances, means and a fill rate from one fit, beside new fits, crepes and LightGBM.

python -m benchmarks.any_promise DATA [--sets abalone ...] [--parts shares fill pinball] [--seed 0]

Each set is cut to 7,000 rows to fit on, and up to 7,000 others to test on.
"""

import argparse
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import polars as pl
from scipy.optimize import brentq

from coverfit import BoundRegressor

SETS = ("abalone", "bike_hourly", "california_housing", "kin8nm", "protein", "taxi_duration")
ROWS = 7_000
SHARES, PINBALL_SHARES, FILL_RATE = (0.5, 0.7, 0.99), (0.1, 0.5, 0.9, 0.99), 0.97


class Trial:
    def __init__(self, path, seed):
        frame = pl.read_parquet(path).sample(fraction=1, shuffle=True, seed=seed)[: 2 * ROWS]
        fitted = min(ROWS, int(0.7 * len(frame)))
        X, y, self.seed = frame[:, :-1], frame[:, -1].cast(pl.Float64).to_numpy(), seed
        self.X, self.y, self.new, self.labels = X[:fitted], y[:fitted], X[fitted:], y[fitted:]
        numbers = X.with_columns(pl.selectors.string().rank("dense"), pl.selectors.temporal().dt.epoch())
        hours = [column.dt.hour().to_numpy() for column in X.select(pl.selectors.datetime())]
        self.numbers, self.first = np.column_stack([numbers.cast(pl.Float64).to_numpy(), *hours]), fitted

    def fit(self, *cover, **parameters):
        return BoundRegressor(*cover, random_state=self.seed, **parameters).fit(self.X, self.y)

    def boosted(self, **objective):
        """LightGBM's predictions for the fifth of the fitted rows that stops it, and for the new ones."""
        cut, settings = int(0.8 * self.first), {"learning_rate": 0.05, "verbose": -1} | objective
        learning = lightgbm.Dataset(self.numbers[:cut], self.y[:cut])
        stopping = lightgbm.Dataset(self.numbers[cut : self.first], self.y[cut:])
        callbacks = [lightgbm.early_stopping(50, verbose=False)]
        booster = lightgbm.train(settings, learning, 2000, [stopping], callbacks=callbacks)
        return np.split(booster.predict(self.numbers[cut:]), [self.first - cut])

    def padding(self, bounds, share):
        """After the shift that makes the share exact."""
        needs = self.labels - bounds
        return np.maximum(np.quantile(needs, share, method="inverted_cdf") - needs, 0).mean()

    def fill_rate(self, bounds):
        return np.clip(bounds, 0, self.labels).sum() / self.labels.sum()

    def overstock(self, moved):
        """Once `moved(amount)` has made the fill rate exact."""
        amount = brentq(lambda each: self.fill_rate(moved(each)) - FILL_RATE, -1, 50)
        return np.maximum(moved(amount) - self.labels, 0).mean()


def shares(trial):
    from crepes import ConformalPredictiveSystem

    model, labels, found = trial.fit(0.9, loss="padding"), trial.labels, {}
    held, guesses = trial.boosted(objective="l2")
    crepes = ConformalPredictiveSystem().fit(trial.y[-len(held) :] - held)
    for share in SHARES:
        ours, anew = (
            model.predict(trial.new, cover=share),
            trial.fit(share, loss="padding").predict(trial.new),
        )
        theirs = crepes.predict(guesses, higher_percentiles=100 * share, y_min=0)
        padding = trial.padding(ours, share)
        found[f"{share:.0%}: covered"], found[f"{share:.0%}: a new fit's"] = (
            np.mean(each >= labels) for each in (ours, anew)
        )
        found[f"{share:.0%}: padding to a new fit"] = padding / trial.padding(anew, share)
        found[f"{share:.0%}: to crepes"] = padding / trial.padding(np.ravel(theirs), share)
    gaps = []
    for value in np.quantile(labels, [0.25, 0.5, 0.9], method="nearest"):
        chances = model.chance(trial.new, value)
        for sixth in np.array_split(np.argsort(chances), 6):
            gaps.append(abs(chances[sixth].mean() - np.mean(labels[sixth] <= value)))
    return found | {
        "`chance`: worst sixth": max(gaps),
        "`expected` to the mean": model.expected(trial.new).mean() / labels.mean(),
    }


def fill(trial):
    bounds, size = trial.fit(fill_rate=FILL_RATE).predict(trial.new), trial.labels.max()
    quantile = {"objective": "quantile", "alpha": np.mean(bounds >= trial.labels)}
    peers = [trial.boosted(**objective)[1].clip(min=0) for objective in ({"objective": "l2"}, quantile)]
    shifted = [trial.overstock(lambda by, each=each: each + by * size) for each in (bounds, *peers)]
    scaled = [trial.overstock(lambda by, each=each: (each + 1e-4 * size) * (1 + by)) for each in peers]
    return {
        "Fill rate": trial.fill_rate(bounds),
        "Overstock to LightGBM": shifted[0] / min(*shifted[1:], *scaled),
    }


def pinball(trial):
    bounds, ratios = trial.fit(0.9, loss="pinball").predict(trial.new, cover=PINBALL_SHARES), {}
    for share, ours in zip(PINBALL_SHARES, bounds.T, strict=True):
        errors = trial.labels - np.array([ours, trial.boosted(objective="quantile", alpha=share)[1]])
        losses = np.maximum(share * errors, (share - 1) * errors).mean(1)
        ratios[f"Pinball loss at {share:.0%}, to LightGBM"] = losses[0] / losses[1]
    return ratios


def main():
    parts = {part.__name__: part for part in (shares, fill, pinball)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    trials = [Trial(options.data / f"{name}.parquet", options.seed) for name in options.sets]
    print("| |", " | ".join(f"`{name}`" for name in options.sets), "| Geometric mean |")
    print("| --- " * (len(trials) + 2) + "|")
    for name in options.parts:
        results = [parts[name](trial) for trial in trials]
        for measure in results[0]:
            values = [result[measure] for result in results]
            cells = (f"{value:.3f}" for value in [*values, np.exp(np.log(values).mean())])
            print(f"| {measure} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
