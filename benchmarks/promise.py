"""Does the promise hold? `python -m benchmarks.promise --data FOLDER` prints one line for each kind of rows.

Each kind is a function from a random generator to a `Trial`. MAPIE conformalises LightGBM on the same rows.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from mapie.conformity_scores import AbsoluteConformityScore
from mapie.regression import SplitConformalRegressor

import coverfit

FRESH = 3000


@dataclass
class Trial:
    X: pd.DataFrame
    y: np.ndarray
    new: pd.DataFrame
    outcomes: np.ndarray
    parameters: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    weights: np.ndarray | None = None  # of the new rows


def plain(random: np.random.Generator, rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    X = pd.DataFrame(random.random((rows, 3)), columns=list("abc"))
    return X, (10 + 10 * X.a + (0.5 + 2 * X.b) * random.normal(size=rows)).to_numpy()


def independent(random: np.random.Generator, rows: int) -> Trial:
    return Trial(*plain(random, rows), *plain(random, FRESH))


def copies(random: np.random.Generator, noise: float) -> Trial:
    X, y = plain(random, 500)
    twice = pd.concat([X, X + noise * random.normal(size=X.shape)], ignore_index=True)
    return Trial(twice, np.r_[y, y + 10 * noise * random.normal(size=500)], *plain(random, FRESH))


def subjects(random: np.random.Generator, known: bool, noise: float = 0.0) -> Trial:
    traits, effects = random.random((700, 4)), 3 * random.normal(size=700)

    def rows(who: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
        X = pd.DataFrame(traits[who] + noise * random.normal(size=(len(who), 4)), columns=list("abcd"))
        return X, effects[who] + 0.5 * random.normal(size=len(who))

    return Trial(
        *rows(np.arange(2000) // 20), *rows(random.integers(*(0, 100) if known else (100, 700), FRESH))
    )


def real_subjects(random: np.random.Generator, table: pd.DataFrame, naming: str) -> Trial:
    name = table.columns[0]
    names = random.permutation(table[name].unique())
    new = table[name].isin(names[: len(names) // 4])
    X, y = table.iloc[:, int(naming == "no ID") : -1], table.iloc[:, -1].to_numpy()
    return Trial(X[~new], y[~new], X[new], y[new], {"cluster": name} if naming == "`cluster`" else {})


def blanked(random: np.random.Generator, columns: str) -> Trial:
    trial = independent(random, 1000)
    trial.new[list(columns)] = np.nan
    return trial


def unseen_category(random: np.random.Generator) -> Trial:
    effects = 3 * random.normal(size=320)

    def rows(shops: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
        X, y = plain(random, len(shops))
        return X.assign(shop=[f"shop {shop}" for shop in shops]), y + effects[shops]

    return Trial(*rows(random.integers(0, 20, 1000)), *rows(random.integers(20, 320, FRESH)))


def row_numbers(random: np.random.Generator) -> Trial:
    (X, y), (new, outcomes) = plain(random, 1000), plain(random, FRESH)
    order = np.argsort(y)
    return Trial(X.iloc[order].assign(row=range(1000)), y[order], new.assign(row=range(FRESH)), outcomes)


def heavy_rows(random: np.random.Generator) -> Trial:
    def rows(count: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        (X, y), heavy = plain(random, count), random.random(count) < 0.002
        return X, y + 20 * heavy, np.where(heavy, 100.0, 1.0)

    (X, y, weights), (new, outcomes, new_weights) = rows(4000), rows(30_000)
    return Trial(X, y, new, outcomes, {}, {"sample_weight": weights}, new_weights)


def growth(random: np.random.Generator, compound: bool, time: bool) -> Trial:
    days = np.arange(1090 if compound else 1030)
    X = pd.DataFrame(
        {"day": pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D"), "a": random.random(len(days))}
    )
    y = (100 * 1.001**days if compound else 100 + 0.2 * days) + 5 * random.normal(size=len(days))
    return Trial(X[:1000], y[:1000], X[1000:], y[1000:], {"time": "day"} if time else {})


def parcels(random: np.random.Generator, days: int, flagged: bool = False) -> Trial:
    def rows(count: int, first: float, last: float) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        sent, x = random.uniform(first, last, count), random.normal(size=count)
        X = pd.DataFrame({"sent": pd.Timestamp("2024-03-01") + pd.to_timedelta(sent, "D"), "x": x})
        return X, np.exp(1.3 + 0.2 * x + 0.6 * random.normal(size=count)), days - sent

    (X, y, waited), (new, outcomes, _) = rows(150 * days, 0, days), rows(FRESH, days, days + 7)
    if flagged:
        return Trial(X, np.minimum(y, waited), new, outcomes, {"time": "sent"}, {"censored": y > waited})
    return Trial(X[y <= waited], y[y <= waited], new, outcomes, {"time": "sent"})


def stock(random: np.random.Generator, flagged: bool) -> Trial:
    def rows(count: int) -> tuple[pd.DataFrame, np.ndarray]:
        x = random.random(count)
        X = pd.DataFrame({"x": x, "stock": 20 * x + 15 + 25 * random.random(count)})
        return X, 20 + 20 * x + 6 * random.normal(size=count)

    X, demand = rows(2000)
    cut = {"censored": demand > X.stock} if flagged else {}
    return Trial(X, np.minimum(demand, X.stock.to_numpy()), *rows(FRESH), {}, cut)


def kinds(folder: Path) -> dict[str, tuple[str, Callable[[np.random.Generator], Trial]]]:
    """By name: the side, and how to draw a trial."""
    real = {
        f"New subjects of `{name}`, {naming}": (
            "both",
            partial(real_subjects, table=pd.read_parquet(folder / f"{name}.parquet"), naming=naming),
        )
        for name in ("pigs", "liver_visits")
        for naming in ("`cluster`", "ID as a feature", "no ID")
    }
    return {
        "80 independent rows": ("upper", partial(independent, rows=80)),
        "1,000 independent rows": ("upper", partial(independent, rows=1000)),
        "Every row twice": ("both", partial(copies, noise=0.0)),
        "Every row and a near copy": ("both", partial(copies, noise=0.003)),
        "100 subjects without an ID: new ones": ("both", partial(subjects, known=False)),
        "The same: known ones": ("both", partial(subjects, known=True)),
        "The same, with noisy traits: new ones": ("both", partial(subjects, known=False, noise=0.01)),
        **real,
        "A column goes missing": ("upper", partial(blanked, columns="a")),
        "Two columns go missing": ("both", partial(blanked, columns="ab")),
        "Unseen categories": ("both", unseen_category),
        "Rows sorted by label, with their number": ("upper", row_numbers),
        "Rare, heavy and large rows, by weight": ("upper", heavy_rows),
        "Linear growth: the next 30 days": ("upper", partial(growth, compound=False, time=True)),
        "Compound growth: the next quarter": ("upper", partial(growth, compound=True, time=True)),
        "The same without `time`": ("upper", partial(growth, compound=True, time=False)),
        "Delivered parcels of 30 days": ("upper", partial(parcels, days=30)),
        "Delivered parcels of 60 days": ("upper", partial(parcels, days=60)),
        "All parcels of 30 days, with `censored`": ("upper", partial(parcels, days=30, flagged=True)),
        "Sales capped by stock, with `censored`": ("upper", partial(stock, flagged=True)),
        "The same without it": ("upper", partial(stock, flagged=False)),
    }


def covered(trial: Trial, lower: np.ndarray | float, upper: np.ndarray) -> float:
    return float(np.average((lower <= trial.outcomes) & (trial.outcomes <= upper), weights=trial.weights))


def ours(trial: Trial, side: str, seed: int, learner: str) -> float:
    """NaN for a refusal."""
    model = coverfit.BoundRegressor(
        side=side, learner=learner, random_state=seed, verbose=False, **trial.parameters
    )
    try:
        bounds = model.fit(trial.X, trial.y, **trial.arguments).predict(trial.new)
    except coverfit.CoverfitError:
        return np.nan
    return covered(trial, *bounds.T) if side == "both" else covered(trial, -np.inf, bounds)


def mapie(trial: Trial, side: str, seed: int) -> float:
    both = (
        pd.concat([trial.X, trial.new])
        .apply(
            lambda column: (
                column.astype("int64")
                if column.dtype.kind == "M"
                else column
                if column.dtype.kind in "fiub"
                else pd.Series(pd.factorize(column)[0], column.index)
            )
        )
        .to_numpy(float)
    )
    X, rows = both[: len(trial.y)], len(trial.y)
    order = (
        np.argsort(X[:, 0])
        if "time" in trial.parameters
        else np.random.default_rng([seed, 1]).permutation(rows)
    )
    fitted, counted = np.split(order, [int(0.8 * rows)])
    booster = LGBMRegressor(n_jobs=1, verbose=-1).fit(X[fitted], trial.y[fitted])
    # One end of an 80% interval of signed errors is a 90% bound.
    score, level = AbsoluteConformityScore(sym=side == "both"), 0.9 if side == "both" else 0.8
    model = SplitConformalRegressor(booster, level, conformity_score=score, prefit=True)
    ends = model.conformalize(X[counted], trial.y[counted]).predict_interval(
        both[rows:], allow_infinite_bounds=True
    )[1][..., 0]
    return covered(trial, ends[:, 0] if side == "both" else -np.inf, ends[:, 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with pigs and liver_visits")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--learner", default="auto")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="kinds whose name has one")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Rows | Side | coverfit | Scatter | MAPIE |\n| --- | --- | --- | --- | --- |")
    for name, (side, draw) in kinds(arguments.data).items():
        if any(word in name for word in arguments.only):
            trials = enumerate(draw(np.random.default_rng(seed)) for seed in range(arguments.seeds))
            found, peer = (
                100
                * np.array(
                    [
                        (ours(each, side, seed, arguments.learner), mapie(each, side, seed))
                        for seed, each in trials
                    ]
                ).T
            )
            kept = found[~np.isnan(found)]
            refusals = f", {len(found) - len(kept)} refused" if len(kept) < len(found) else ""
            result = f"{kept.mean():.1f}%{refusals} | {kept.std():.1f}" if len(kept) else "Refused |"
            print(f"| {name} | {side} | {result} | {peer.mean():.1f}% |", flush=True)


if __name__ == "__main__":
    main()
