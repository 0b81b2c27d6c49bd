"""Simulations where the truth is known: updating without drift, the verdicts of `check`, and long use."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import signal, special, stats

from coverfit import BoundRegressor, backtest
from coverfit.wording import percent

ERRORS = {"normal": stats.norm(), "lognormal": stats.lognorm(1), "Student, 3 df": stats.t(3)}
BATCHES = {1: 2_000, 10: 1_000, 100: 400, 1_000: 100}  # rows in each, and how many
CALIBRATION_ROWS = 4_000
FITS, CHECKS = 100, 4  # for each line of verdicts, and for each fit
FIRST_DAY = np.datetime64("2021-01-01")


class Level(torch.nn.Module):
    """A learner with nothing to learn, so that a fit is only its calibration."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs.new_zeros(len(inputs))


def days_of(rows: int, per_day: int, first: int = 0) -> dict[str, np.ndarray]:
    return {"day": FIRST_DAY + first + np.arange(rows) // per_day, "x": np.zeros(rows)}


def cost_of_updating(errors: stats.rv_continuous, share: float, rows: int, batches: int) -> float:
    """The expected squared loss of the updated bounds over that of the exactly right fixed one, less 1."""
    # Shuffled quantiles, since a sample that is low by luck would make updating look cheaper than it is.
    labels = np.concatenate(
        [
            errors.ppf((np.random.default_rng([rows, part]).permutation(size) + 1) / (size + 1))
            for part, size in enumerate((CALIBRATION_ROWS, CALIBRATION_ROWS, rows * batches))
        ]
    )
    model = BoundRegressor(share, time="day", learner=Level(), calibration_size=CALIBRATION_ROWS)
    bounds = backtest(
        model, days_of(len(labels), rows), labels, update="day", start=2 * CALIBRATION_ROWS
    ).bounds
    updated, fixed = (
        np.nanmean((each - errors.mean()) ** 2) + errors.var() for each in (bounds, errors.ppf(share))
    )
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
    checked: tuple[int, int] = (2_000, 50)  # rows, and rows a day

    def errors(self, rows: int, day: int, random: np.random.Generator) -> np.ndarray:
        shocks = random.normal(size=rows // day + 100)
        days = signal.lfilter([np.sqrt(1 - self.persistence**2)], [1, -self.persistence], shocks)[99:]
        common = np.repeat(days, day)[:rows]
        return np.sqrt(self.shared) * common + np.sqrt(1 - self.shared) * random.normal(size=rows)

    def statuses(self, random: np.random.Generator) -> list[list[str]]:
        """Of one fresh 90% model: on rows like its own, and on rows whose shift takes 90% to 80%."""
        size = self.calibration_rows
        rows = size + self.day if self.timed else 5 * size  # without time they are drawn from all days
        model = BoundRegressor(time="day" if self.timed else None, learner=Level(), calibration_size=size)
        model.fit(days_of(rows, self.day), self.errors(rows, self.day, random))
        later = days_of(*self.checked, first=rows // self.day + 1)
        return [
            [model.check(later, self.errors(*self.checked, random) + shift).status for _ in range(CHECKS)]
            for shift in (0, special.ndtri(0.9) - special.ndtri(0.8))
        ]


WORLDS = (
    World("Independent", 200),
    World("Independent", 2_000),
    World("Days of 50 rows, 10% shared", 2_000, shared=0.1),
    World("Days of 50 rows, 30% shared", 2_000, shared=0.3),
    World("The same, without `time`", 2_000, shared=0.3, timed=False),
    World("The same, checked on one day of 250 rows", 2_000, shared=0.3, checked=(250, 250)),
    World("Both: no `time`, and that one day", 2_000, shared=0.3, timed=False, checked=(250, 250)),
    World("30% shared, and days correlate by 0.7", 2_000, shared=0.3, persistence=0.7),
    World("30% shared, and days correlate by 0.9", 2_000, shared=0.3, persistence=0.9),
    World("Days of 900 rows, 5% shared, no `time`", 4_000, 900, 0.05, timed=False, checked=(2_000, 900)),
)


def check_table() -> Iterator[str]:
    yield "| Misses | Calibration rows | False alarms | Too few rows | Fall to 80% caught |"
    yield "| --- " * 5 + "|"
    random = np.random.default_rng(0)
    for world in WORLDS:
        sound, fallen = np.array([world.statuses(random) for _ in range(FITS)]).swapaxes(0, 1)
        rates = np.mean(sound == "broken"), np.mean(sound == "too few rows"), np.mean(fallen == "broken")
        yield f"| {world.name} | {world.calibration_rows:,} | " + " | ".join(f"{r:.1%}" for r in rates) + " |"


def ledger_table(rows: int = 10_000) -> Iterator[str]:
    yield f"| Outcomes seen | An update of {rows:,} rows | Model file |"
    yield "| --- " * 3 + "|"
    random = np.random.default_rng(0)

    def batch(day: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        X = days_of(rows, rows // 10, 10 * day) | {"id": day * rows + np.arange(rows)}
        return X, random.normal(size=rows)

    model = BoundRegressor(time="day", row_id="id", learner="linear").fit(*batch(0))
    with tempfile.TemporaryDirectory() as folder:
        for day in range(1, 101):
            outcomes, start = batch(day), time.process_time()
            model.update(*outcomes)
            if day in (1, 20, 100):
                seconds, path = time.process_time() - start, Path(folder, "model")
                model.save(path)
                yield f"| {day * rows:,} | {1e3 * seconds:.0f} ms | {path.stat().st_size / 1e6:.2f} MB |"
