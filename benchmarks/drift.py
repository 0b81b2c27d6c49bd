"""Coverage under drift, the cost of updating without it, and the error rates of `check`.

python -m benchmarks.drift --data FOLDER [--parts real mapie calm check]
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.dummy import DummyRegressor

from benchmarks.drift_simulations import calm_table, check_table
from coverfit import BoundRegressor
from coverfit.evaluation.periods import Clock, Length
from coverfit.frames.series import as_column
from coverfit.frames.tables import as_table
from coverfit.model.encoding import as_times
from coverfit.promise.bounds import covers, finish, needs
from coverfit.promise.ranks import rows_to_cover
from coverfit.promise.rows import Rows
from coverfit.studies.backtest import replay

SETS = {
    "flights": ("sched_dep", "month"),
    "vic_elec": ("timestamp", "quarter"),
    "bike_hourly": ("timestamp", "month"),
}
PROMISES = {"90% upper": {"cover": 0.9}, "99% lower": {"cover": 0.99, "side": "lower"}}
PARTS = ("real", "mapie", "calm", "check")
FITTED_SHARE = 0.4
WINDOW_DAYS = 28
DELAYS = (1, 7)  # days
MAPIE_GAINS = (0.1, 0.5)  # gamma times the rows of a day
MAPIE_ROWS = 100  # it adapts row by row, so a larger day is thinned for that step alone


@dataclass
class Trial:
    """One fit. Every method moves the same raw bounds, so they differ in their offsets alone."""

    model: BoundRegressor
    clock: Clock  # of the calibration rows, then the later ones
    rows: Rows

    @classmethod
    def of(cls, frame: pl.DataFrame, time: str, parameters: dict) -> Trial:
        X, y = frame[:, :-1], frame[:, -1].cast(pl.Float64).to_numpy()
        times = Clock.of(as_times(as_column(time, frame[time])))[0].times
        first = int(np.searchsorted(times, times[int(FITTED_SHARE * len(times))]))
        model = BoundRegressor(time=time, **parameters).fit(X[:first], y[:first])
        first -= model.certificate_.rows
        return cls(
            model,
            Clock.of(as_times(as_column(time, frame[time][first:])))[0],
            Rows(model.model_.predictor.raw(as_table(X[first:])), y[first:]),
        )

    def __post_init__(self) -> None:
        self.promise, self.first = self.model.model_.promise, self.model.certificate_.rows
        self.later = Rows(self.rows.bounds[self.first :], self.rows.labels[self.first :])
        self.starts, self.mornings = self.clock.since(self.first).periods(Length(1, "day"))
        self.sizes = np.diff(np.r_[self.starts, len(self.later.labels)])
        self.needs = needs(self.promise, self.rows.bounds[:, :, 0], self.rows.labels)

    def fixed(self) -> np.ndarray:
        return finish(self.promise, self.later.bounds, self.model.model_.offsets.of_rows(None))

    def updated(self, delay: int) -> np.ndarray:
        known = self.clock.known_at(self.mornings, Length(delay, "day")) - self.first
        return replay(self.promise, self.model.model_.history.tracker, self.later, self.starts, known)

    def window(self) -> np.ndarray:
        offsets, oldest = [], self.clock.known_at(self.mornings, Length(WINDOW_DAYS, "day"))
        for begin, end in zip(oldest, self.starts + self.first, strict=True):
            recent = np.sort(self.needs[begin:end])
            offsets.append(recent[min(rows_to_cover(len(recent), self.promise.shares[0]), len(recent)) - 1])
        return self._by_day(offsets)

    def mapie(self, gain: float) -> np.ndarray:
        """MAPIE's intervals have two ends. Around 0, on needs lifted above 0, only the upper can miss."""
        from mapie.conformity_scores import AbsoluteConformityScore
        from mapie.regression import TimeSeriesRegressor

        warnings.filterwarnings("ignore", r"\s*This function behavior has been changed")
        lift = 1 - self.needs[np.isfinite(self.needs)].min()
        scores, X = np.maximum(self.needs + lift, 1), np.zeros((len(self.needs), 1))
        zero = DummyRegressor(strategy="constant", constant=0.0).fit(X, scores)
        adaptive = TimeSeriesRegressor(zero, "aci", "prefit", conformity_score=AbsoluteConformityScore())
        adaptive.fit(X[: self.first], scores[: self.first])
        level = {"confidence_level": self.promise.shares[0]}
        gamma, offsets = gain / min(np.median(self.sizes), MAPIE_ROWS), []
        random = np.random.default_rng(0)
        for begin, size in zip(self.starts + self.first, self.sizes, strict=True):
            offsets.append(adaptive.predict(X[:1], allow_infinite_bounds=True, **level)[1][0, 1, 0] - lift)
            day = scores[begin : begin + size]
            # Its level follows the last rows most closely, so they must stand for the whole day.
            for score in random.permutation(day)[:MAPIE_ROWS, None]:
                adaptive.adapt_conformal_inference(X[:1], score, gamma, **level)
                # Below this level it raises. The method would give an infinite bound, and an infinite loss.
                for asked, alpha in adaptive.current_alpha.items():
                    adaptive.current_alpha[asked] = np.maximum(alpha, 1 / self.first)
            adaptive.update(X[:size], day)
        return self._by_day(offsets)

    def figures(self, bounds: np.ndarray, period: str) -> str:
        """Every period counts, also a first one of a few days."""
        covered = covers(self.promise, bounds, self.later.labels)[:, 0]
        starts = self.clock.since(self.first).periods(Length(1, period))[0]
        by_period = [100 * part.mean() for part in np.split(covered, starts[1:])]
        loss = np.mean((bounds[:, 0, 0] - self.later.labels) ** 2)
        return f"{100 * covered.mean():.1f} | {min(by_period):.1f} | {max(by_period):.1f} | {loss:,.0f}"

    def _by_day(self, offsets: list[float]) -> np.ndarray:
        return finish(self.promise, self.later.bounds, np.repeat(offsets, self.sizes)[:, None])


def real_table(options: argparse.Namespace, promise: str) -> Iterator[str]:
    yield f"| {promise} | Method | Covered % | Worst period | Best period | Squared loss |"
    yield "| --- " * 6 + "|"
    for name in options.sets:
        (time, period), frame = SETS[name], pl.read_parquet(options.data / f"{name}.parquet")
        trial = Trial.of(
            frame.sort(time, maintain_order=True), time, PROMISES[promise] | {"learner": options.learner}
        )
        methods = {"Fixed": trial.fixed(), f"Last {WINDOW_DAYS} days": trial.window()}
        if "mapie" in options.parts and promise == "90% upper":
            methods |= {f"MAPIE ACI, gain {gain}": trial.mapie(gain) for gain in MAPIE_GAINS}
        methods["**`update`**"] = trial.updated(0)
        methods |= {f"`update`, {Length(delay, 'day')} late": trial.updated(delay) for delay in DELAYS}
        for method, bounds in methods.items():
            yield f"| `{name}` | {method} | {trial.figures(bounds, period)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder with the sets' Parquet files")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="mapie adds rows to real")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--learner", default="auto")
    options = parser.parse_args()
    tables = []
    if {"real", "mapie"} & set(options.parts):
        if options.data is None:
            parser.error("the real data sets need --data")
        tables += [real_table(options, promise) for promise in PROMISES]
    tables += [
        table() for part, table in (("calm", calm_table), ("check", check_table)) if part in options.parts
    ]
    for table in tables:
        for line in table:
            print(line, flush=True)
        print()


if __name__ == "__main__":
    main()
