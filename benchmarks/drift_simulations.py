"""Simulations on arrays, where the truth is known: updating without drift, and the verdicts of `check`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import signal, special, stats

from coverfit.evaluation.monitor import Monitor
from coverfit.evaluation.verdict import Verdict
from coverfit.model.history import History
from coverfit.promise.bounds import finish
from coverfit.promise.calibration import calibrate
from coverfit.promise.certificate import certify
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.promise.tracking import Tracker
from coverfit.studies.backtest import replay
from coverfit.wording import percent

ERRORS = {"normal": stats.norm(), "lognormal": stats.lognorm(1), "Student, 3 df": stats.t(3)}
BATCHES = {1: 10_000, 10: 3_000, 100: 2_000, 1_000: 500, 100_000: 8}  # rows in each, and how many
CALIBRATION_ROWS = 4_000
SOUND_TRIALS, FALLEN_TRIALS = 1_000, 200


def cost_of_updating(errors: stats.rv_continuous, share: float, rows: int, batches: int) -> float:
    """The expected squared loss of the updated offsets over that of the exactly right fixed one, less 1."""
    promise, mean = Promise((share,)), errors.mean()
    # Shuffled quantiles, since a sample that is low by luck would make updating look cheaper than it is.
    exact, labels = (
        errors.ppf((np.random.default_rng(rows).permutation(size) + 1) / (size + 1))
        for size in (CALIBRATION_ROWS, rows * batches)
    )
    held_out = Rows(np.zeros((len(exact), 1, 1)), exact)
    tracker = Tracker.start(calibrate(promise, [held_out]), held_out)
    starts = np.arange(0, len(labels), rows)
    bounds = replay(promise, tracker, Rows(np.zeros((len(labels), 1, 1)), labels), starts, starts)
    updated, fixed = (np.mean((bound - mean) ** 2) + errors.var() for bound in (bounds, errors.ppf(share)))
    return updated / fixed - 1


def calm_table() -> Iterator[str]:
    yield "| Errors | Share | " + " | ".join(f"{rows:,}" for rows in BATCHES) + " |"
    yield "| --- " * (len(BATCHES) + 2) + "|"
    for share in (0.9, 0.99):
        for name, errors in ERRORS.items():
            costs = (cost_of_updating(errors, share, rows, batches) for rows, batches in BATCHES.items())
            yield f"| {name} | {percent(share)} | " + " | ".join(f"{cost:+.1%}" for cost in costs) + " |"


class World(NamedTuple):
    """Standard normal errors, of whose variance the rows of a day have `shared` in common."""

    name: str
    calibration_rows: int
    day: int = 50  # rows
    shared: float = 0.0
    persistence: float = 0.0  # the correlation of one day's part with the next day's
    timed: bool = True  # whether the model has a time column
    rows: int = 2_000

    def errors(self, rows: int, random: np.random.Generator) -> np.ndarray:
        shocks = random.normal(size=rows // self.day + 100)
        days = signal.lfilter([np.sqrt(1 - self.persistence**2)], [1, -self.persistence], shocks)[99:]
        common = np.repeat(days, self.day)[:rows]
        return np.sqrt(self.shared) * common + np.sqrt(1 - self.shared) * random.normal(size=rows)

    def verdict(self, coverage: float, random: np.random.Generator) -> Verdict:
        """Calibrate afresh for 90%, and check on rows whose shift takes 90% to `coverage`."""
        promise, size = Promise(), self.calibration_rows
        labels = (
            self.errors(size, random) if self.timed else random.permutation(self.errors(5 * size, random))
        )
        held_out = Rows(np.zeros((size, 1, 1)), labels[:size])
        calibration = calibrate(promise, [held_out])
        bounds = finish(promise, held_out.bounds, calibration.offsets.of_rows(None))
        monitor = Monitor(certify(calibration, [held_out._replace(bounds=bounds)]))
        fresh = self.errors(self.rows, random) + special.ndtri(0.9) - special.ndtri(coverage)
        days = {"day": np.arange(self.rows) // self.day * 1.0} if self.timed else {}
        monitor.add(Rows(np.full((self.rows, 1, 1), bounds[0]), fresh), days)
        past = History.start(calibration, held_out, np.arange(size)).clustering if self.timed else None
        return Verdict(monitor.findings(past))


WORLDS = (
    World("Independent", 200),
    World("Independent", 500),
    World("Independent", 2_000),
    World("Days of 50 rows, 10% shared", 2_000, shared=0.1),
    World("Days of 50 rows, 30% shared", 2_000, shared=0.3),
    World("The same, without `time`", 2_000, shared=0.3, timed=False),
    World("The same, and days correlate by 0.7", 2_000, shared=0.3, persistence=0.7),
    World("The same, and days correlate by 0.9", 2_000, shared=0.3, persistence=0.9),
    World("Days of 900 rows, 5% shared", 20_000, day=900, shared=0.05),
    World("The same, without `time`", 4_000, day=900, shared=0.05, timed=False),
)


def check_table() -> Iterator[str]:
    yield "| Misses | Calibration rows | False alarms | Too few rows | Falsely loose | Fall to 80% caught |"
    yield "| --- " * 6 + "|"
    random = np.random.default_rng(0)
    for world in WORLDS:
        sound = [world.verdict(0.9, random) for _ in range(SOUND_TRIALS)]
        rates = [
            np.mean([verdict.status == "broken" for verdict in sound]),
            np.mean([verdict.status == "too few rows" for verdict in sound]),
            np.mean([verdict.loose for verdict in sound]),
            np.mean([world.verdict(0.8, random).status == "broken" for _ in range(FALLEN_TRIALS)]),
        ]
        yield (
            f"| {world.name} | {world.calibration_rows:,} | "
            + " | ".join(f"{rate:.1%}" for rate in rates)
            + " |"
        )
