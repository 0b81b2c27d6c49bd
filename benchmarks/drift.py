"""Coverage under drift, the cost of updating without it, and the error rates of `check`.

python -m benchmarks.drift --data FOLDER [--parts real growth returns prices calm check ledger]
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn.dummy import DummyRegressor

from benchmarks import drift_markets as markets
from benchmarks.drift_simulations import calm_table, check_table, ledger_table
from benchmarks.protocol import print_tables
from coverfit import BoundRegressor
from coverfit.evaluation.periods import Clock, Length
from coverfit.frames.observed import Observed
from coverfit.frames.tables import as_table
from coverfit.outcomes.replay import replay
from coverfit.promise.bounds import covers, finish, needs
from coverfit.tables.encoding import as_times

SETS = {
    "flights": "sched_dep",
    "vic_elec": "timestamp",
    "bike_hourly": "timestamp",
    "hpc_job_runtime": "start_time",
}
GROWTH = {"Linear": lambda day: 100 + 0.2 * day, "Compound": lambda day: 100 * 1.001**day}
FITTED_SHARE = 0.4
MAPIE_GAINS = (0.1, 0.5)  # gamma times the rows of a day
MAPIE_ROWS = 100  # it adapts row by row, so a larger day is thinned for that step alone


class Trial:
    """One fit on the earliest rows. Every method then moves the same raw bounds."""

    def __init__(self, frame: pl.DataFrame, time: str, **parameters: Any) -> None:
        frame = frame.sort(time, maintain_order=True)
        X, y = frame[:, :-1], frame[:, -1].cast(pl.Float64).to_numpy()
        clock = Clock.of(as_times(as_table(X).column(time)))[0]
        first = int(np.searchsorted(clock.times, clock.times[int(FITTED_SHARE * len(y))]))
        estimator = BoundRegressor(time=time, **parameters).fit(X[:first], y[:first])
        self.model, self.promise, self.counted = (
            estimator.model_,
            estimator.model_.promise,
            estimator.certificate_.rows,
        )
        self.clock = clock.since(first)
        unseen = slice(first - self.counted, None)
        rows = Observed.of(X[unseen], y[unseen]).outcomes(self.model)
        self.needs = needs(self.promise, rows.bounds[:, :, 0], rows.labels)
        self.later = rows.take(slice(self.counted, None))
        self.times = self.later.times

    def fixed(self) -> np.ndarray:
        return self.model.history.current.bounds(self.promise, self.later)

    def updated(self, every: str = "day", delay: int = 0) -> np.ndarray:
        schedule = list(zip(*self.clock.periods(Length(1, every)), strict=True))
        ready = self.clock.later_by(Length(delay, "day"))
        return replay(self.model, self.later, schedule, ready)

    def mapie(self, gain: float) -> np.ndarray:
        """MAPIE's intervals have two ends. Around 0, on needs lifted above 0, only the upper can miss."""
        from mapie.conformity_scores import AbsoluteConformityScore
        from mapie.regression import TimeSeriesRegressor

        warnings.filterwarnings("ignore", r"\s*This function behavior has been changed")
        starts = self.clock.periods(Length(1, "day"))[0]
        sizes = np.diff(np.r_[starts, len(self.times)])
        lift = 1 - self.needs[np.isfinite(self.needs)].min()
        scores, X = np.maximum(self.needs + lift, 1), np.zeros((len(self.needs), 1))
        zero = DummyRegressor(strategy="constant", constant=0.0).fit(X, scores)
        adaptive = TimeSeriesRegressor(zero, "aci", "prefit", conformity_score=AbsoluteConformityScore())
        adaptive.fit(X[: self.counted], scores[: self.counted])
        level = {"confidence_level": self.promise.shares[0]}
        gamma, offsets = gain / min(np.median(sizes), MAPIE_ROWS), []
        random = np.random.default_rng(0)
        for begin, size in zip(starts + self.counted, sizes, strict=True):
            offsets.append(adaptive.predict(X[:1], allow_infinite_bounds=True, **level)[1][0, 1, 0] - lift)
            day = scores[begin : begin + size]
            # Its level follows the last rows most closely, so they must stand for the whole day.
            for score in random.permutation(day)[:MAPIE_ROWS, None]:
                adaptive.adapt_conformal_inference(X[:1], score, gamma, **level)
                # Below this level it raises. The method would give an infinite bound, and an infinite loss.
                for asked, alpha in adaptive.current_alpha.items():
                    adaptive.current_alpha[asked] = np.maximum(alpha, 1 / self.counted)
            adaptive.update(X[:size], day)
        return finish(self.promise, self.later.bounds, np.repeat(offsets, sizes)[:, None])

    def covered(self, bounds: np.ndarray) -> np.ndarray:
        return covers(self.promise, bounds, self.later.labels)[:, 0]

    def squared_loss(self, bounds: np.ndarray) -> float:
        return float(np.mean((bounds[:, 0, 0] - self.later.labels) ** 2))

    def worst(self, bounds: np.ndarray, period: str) -> float:
        """The replay starts within a period, which is therefore not a full one."""
        parts = np.split(self.covered(bounds), self.clock.periods(Length(1, period))[0][1:])[1:]
        return min(part.mean() for part in parts if len(part) > len(parts[0]) / 4)

    def figures(self, bounds: np.ndarray) -> str:
        covered, worst = self.covered(bounds).mean(), self.worst(bounds, "month")
        return f"{100 * covered:.1f} | {100 * worst:.1f} | {self.squared_loss(bounds):,.0f}"


def real_table(options: argparse.Namespace) -> Iterator[str]:
    yield "| Set | Method | Covered % | Worst full month | Squared loss |"
    yield "| --- " * 5 + "|"
    for name in options.sets:
        frame, time = pl.read_parquet(options.data / f"{name}.parquet"), SETS[name]
        trial = Trial(frame, time, learner=options.learner)
        methods = {
            "No updates": trial.fixed(),
            **{f"MAPIE ACI, gain {gain}": trial.mapie(gain) for gain in MAPIE_GAINS},
            "**`update`**": trial.updated(),
            "`update`, weekly": trial.updated("week"),
            "`update`, 7 days late": trial.updated(delay=7),
        }
        for method, bounds in methods.items():
            yield f"| `{name}` | {method} | {trial.figures(bounds)} |"


def growth_table(options: argparse.Namespace) -> Iterator[str]:
    yield "| Growth | Daily updates | Weekly updates | MAPIE ACI, gain 0.1 |"
    yield "| --- " * 4 + "|"
    days = np.arange(2500)
    for name, level in GROWTH.items():
        found = []
        for seed in range(options.seeds):
            random = np.random.default_rng(seed)
            frame = pl.DataFrame(
                {
                    "day": np.datetime64("2021-01-01") + days,
                    "a": random.random(len(days)),
                    "y": level(days) + 5 * random.normal(size=len(days)),
                }
            )
            trial = Trial(frame, "day", learner=options.learner, random_state=seed)
            methods = trial.updated(), trial.updated("week"), trial.mapie(0.1)
            found.append([(trial.covered(each).mean(), trial.squared_loss(each)) for each in methods])
        yield (
            f"| {name} | " + " | ".join(f"{c:.1%}, loss {loss:,.0f}" for c, loss in np.mean(found, 0)) + " |"
        )


def returns_table(options: argparse.Namespace) -> Iterator[str]:
    """Floors under the next day's return, with the pinball loss over that of the peer."""
    yield "| Returns | Tuned on | 99%: covered | Loss | 95%: covered | Worst year | Loss |"
    yield "| --- " * 7 + "|"
    found = {name: (markets.log_returns(each), each.tuned) for name, each in markets.RETURNS.items()}
    if options.data:
        found = {"`dow_returns`": (pl.read_parquet(options.data / "dow_returns.parquet"), True)} | found
    for name, (returns, tuned) in found.items():
        frame, cells = markets.with_volatility(returns), [name, "Yes" if tuned else "No"]
        for share in (0.99, 0.95):
            trial = Trial(frame, "day", cover=share, side="lower", loss=options.loss, learner=options.learner)
            bounds, labels = trial.updated(), trial.later.labels
            peer = markets.filtered_historical_simulation(frame, share)[-len(labels) :]
            own, other = (np.mean((labels - at) * ((labels >= at) - share)) for at in (bounds[:, 0, 0], peer))
            worst = [f"{trial.worst(bounds, 'year'):.1%}"] if share == 0.95 else []
            cells += [f"{trial.covered(bounds).mean():.1%}", *worst, f"{own / other:.2f}"]
        yield "| " + " | ".join(cells) + " |"


def prices_table(options: argparse.Namespace) -> Iterator[str]:
    """90% of the next prices, from the date alone."""
    yield "| Prices | Tuned on | Replayed rows | Upper bound | Interval |"
    yield "| --- " * 5 + "|"
    for name, series in markets.PRICES.items():
        trials = [
            Trial(series.frame(), "day", side=side, learner=options.learner) for side in ("upper", "both")
        ]
        covered = " | ".join(f"{trial.covered(trial.updated()).mean():.1%}" for trial in trials)
        yield f"| {name} | {'Yes' if series.tuned else 'No'} | {len(trials[0].times):,} | {covered} |"


PARTS = {
    "real": real_table,
    "growth": growth_table,
    "returns": returns_table,
    "prices": prices_table,
    "calm": lambda _: calm_table(),
    "check": lambda _: check_table(),
    "ledger": lambda _: ledger_table(),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder with the sets' Parquet files")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--learner", default="auto")
    parser.add_argument("--loss", default="pinball", help="for returns")
    parser.add_argument("--seeds", type=int, default=5, help="for growth")
    options = parser.parse_args()
    if options.data is None and "real" in options.parts:
        parser.error("the real data sets need --data")
    print_tables(PARTS[part](options) for part in options.parts)


if __name__ == "__main__":
    main()
