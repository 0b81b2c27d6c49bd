"""What both backtests share: their timing, and the result by period, with updates and without."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.evaluation.clustering import clustering_by_length
from coverfit.nn.losses import Loss
from coverfit.promise.arguments import exact
from coverfit.promise.bounds import covers, served
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.wording import counted, percent, setting, text_table

# A stub at either end, with under this part of the usual rows, says too little to be named the worst.
STUB = 0.25

NamedRows = list[tuple[str, np.ndarray]]  # sets of rows, each with a name and its positions


class Timing(NamedTuple):
    """These arguments of `backtest`, as the user gave them."""

    start: Any
    every: Any = "auto"
    update: Any = "auto"
    delay: Any = 0
    refit: Any = None

    def rows_before(self, rows: int) -> int:
        """How many of all `rows` the user wants before the replay."""
        start, most = self.start, rows if isinstance(self.start, Integral) else 1
        if isinstance(start, bool) or not isinstance(start, Real) or not 0 < float(start) < most:
            raise CoverfitError(
                f"{setting('start')} must be a share between 0 and 1, or a number of rows below {rows:,}; "
                f"got {start!r}."
            )
        return int(start) if isinstance(start, Integral) else math.floor(exact(float(start)) * rows)


@dataclass(frozen=True)
class Stretch:
    """One share's result on some of the replayed rows: a period, a group, or all of them."""

    name: str
    share: float
    rows: int
    coverage: float  # under a fill rate, the met share of the demand
    loss: float
    fixed_coverage: float
    fixed_loss: float


@dataclass(frozen=True, repr=False, eq=False)
class Backtest:
    """`bounds` and `fixed_bounds` are shaped like `predict(X)`, and NaN for the rows before the replay."""

    periods: tuple[Stretch, ...]  # by share, then in time order
    groups: tuple[Stretch, ...]
    overall: tuple[Stretch, ...]  # one per share
    bounds: np.ndarray
    fixed_bounds: np.ndarray
    loss_name: str
    fitted_rows: int  # in the first fit
    fits: int
    misses: tuple[int, ...]  # of the updated bound, by share
    in_runs: tuple[bool, ...]  # whether those come together more than chance explains
    schedule: dict[str, str | None]  # every, update, delay and refit, as they were understood
    fill_rate: bool  # whether that is the promise

    @property
    def worst(self) -> Stretch:
        """The period in which the updated bound fell furthest below its share."""
        return min(self._full_periods(), key=lambda period: period.coverage - period.share)

    @property
    def worst_fixed(self) -> Stretch:
        return min(self._full_periods(), key=lambda period: period.fixed_coverage - period.share)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON. The bounds are left out."""
        return {
            "loss": self.loss_name,
            "fill_rate": self.fill_rate,
            "fitted_rows": self.fitted_rows,
            "fits": self.fits,
            "misses": list(self.misses),
            "in_runs": list(self.in_runs),
            **self.schedule,
            "overall": list(map(asdict, self.overall)),
            "worst": asdict(self.worst),
            "worst_fixed": asdict(self.worst_fixed),
            "periods": list(map(asdict, self.periods)),
            "groups": list(map(asdict, self.groups)),
        }

    def __repr__(self) -> str:
        update, delay, refit = (self.schedule[name] for name in ("update", "delay", "refit"))
        lines = [
            f"Fitted on the first {self.fitted_rows:,} rows, and replayed {self.overall[0].rows:,} more.",
            f"Updates every {_every(update)}"
            + (f", refits every {_every(refit)}" if refit else "")
            + (f", with outcomes {delay} late" if delay else "")
            + f". The fixed bound gets no updates. The loss is {self.loss_name}.",
        ]
        if self.fill_rate:
            lines.append("The promise is a fill rate, so each percentage is the met share of the demand.")
        for overall, misses, in_runs in zip(self.overall, self.misses, self.in_runs, strict=True):
            parts = [part for part in (*self.periods, overall, *self.groups) if part.share == overall.share]
            lines += ["", *_table(overall.share, parts)]
            runs = "come in runs, so one miss makes the next more likely" if in_runs else "show no runs"
            lines.append(f"The updated bound missed {counted(misses, 'row')}. They {runs}.")
        worst, fixed = self.worst, self.worst_fixed
        met = "of the demand met" if self.fill_rate else "covered"
        lines += [
            "",
            f"Worst period: {worst.name}, with {worst.coverage:.1%} {met} for a promise of "
            f"{percent(worst.share)}. Without updates: {fixed.name}, with {fixed.fixed_coverage:.1%}"
            + ("." if fixed.share == worst.share else f" for {percent(fixed.share)}."),
        ]
        return "\n".join(lines)

    __str__ = __repr__

    def _full_periods(self) -> list[Stretch]:
        least = STUB * np.median([period.rows for period in self.periods])
        ends = (self.periods[0].name, self.periods[-1].name)
        return [period for period in self.periods if period.rows >= least or period.name not in ends]


def scores(
    promise: Promise, loss: Loss, updated: Rows, fixed: np.ndarray, periods: NamedRows, groups: NamedRows
) -> dict[str, Any]:
    """The fields of a `Backtest` that follow from the replayed rows, and their `fixed` bounds."""

    def figures(rows: np.ndarray) -> np.ndarray:
        part, found = updated.take(rows), []
        for bounds in (part.bounds, fixed[rows]):
            met, sizes = served(promise, bounds, part.labels)
            sizes = sizes if part.weights is None else sizes * part.weights
            found.append(np.average(met, 0, sizes if sizes.any() else None))
            found.append(np.average(loss.on_arrays(bounds, part.labels), 0, part.weights))
        return np.array(found)

    def stretches(parts: NamedRows) -> tuple[Stretch, ...]:
        found = [(name, len(rows), figures(rows)) for name, rows in parts]
        return tuple(
            Stretch(name, share, rows, *values[:, index].tolist())
            for index, share in enumerate(promise.shares)
            for name, rows, values in found
        )

    missed = ~covers(promise, updated.bounds, updated.labels)
    return {
        "periods": stretches(periods),
        "groups": stretches(groups),
        "overall": stretches([("All", np.arange(len(missed)))]),
        "loss_name": loss.name,
        "fill_rate": promise.fill_rate,
        "misses": tuple(missed.sum(0).tolist()),
        "in_runs": tuple((clustering_by_length(missed).max(0) > 1).tolist()),
    }


def _every(length: str | None) -> str:
    return str(length).removeprefix("1 ")


def _table(share: float, stretches: list[Stretch]) -> list[str]:
    digits = max(len(percent(share).partition(".")[2]), 1)
    cells = [[f"Promise {percent(share)}", "Rows", "Updated", "Loss", "Fixed", "Loss"]]
    for part in stretches:
        updated, fixed = (f"{coverage:.{digits}%}" for coverage in (part.coverage, part.fixed_coverage))
        rows = f"{part.rows:,}"
        cells.append([part.name, rows, updated, _figure(part.loss), fixed, _figure(part.fixed_loss)])
    return text_table(cells, str.rjust)


def _figure(loss: float) -> str:
    return f"{loss:,.0f}" if 1e3 <= abs(loss) < 1e12 else f"{loss:#.4g}"
