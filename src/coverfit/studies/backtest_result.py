"""The result of a backtest: coverage and loss by period, with updates and without."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from coverfit.wording import counted, percent, text_table

# A stub at either end, with under this part of the usual rows, says too little to be named the worst.
STUB = 0.25


@dataclass(frozen=True)
class Stretch:
    """One share's result on some of the replayed rows: a period, a group, or all of them."""

    name: str
    share: float
    rows: int
    coverage: float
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
        for overall, misses, in_runs in zip(self.overall, self.misses, self.in_runs, strict=True):
            periods, groups = (
                [part for part in parts if part.share == overall.share]
                for parts in (self.periods, self.groups)
            )
            lines += ["", *_table(overall.share, [*periods, overall, *groups])]
            runs = (
                "They come in runs, so one miss makes the next more likely"
                if in_runs
                else "They show no runs"
            )
            lines.append(f"The updated bound missed {counted(misses, 'row')}. {runs}.")
        worst, fixed = self.worst, self.worst_fixed
        lines += [
            "",
            f"Worst period: {worst.name}, with {worst.coverage:.1%} covered for a promise of "
            f"{percent(worst.share)}. Without updates: {fixed.name}, with {fixed.fixed_coverage:.1%}"
            + ("." if fixed.share == worst.share else f" for {percent(fixed.share)}."),
        ]
        return "\n".join(lines)

    __str__ = __repr__

    def _full_periods(self) -> list[Stretch]:
        least = STUB * np.median([period.rows for period in self.periods])
        ends = (self.periods[0].name, self.periods[-1].name)
        return [period for period in self.periods if period.rows >= least or period.name not in ends]


def _every(length: str | None) -> str:
    return str(length).removeprefix("1 ")


def _table(share: float, stretches: list[Stretch]) -> list[str]:
    digits = max(len(percent(share).partition(".")[2]), 1)
    cells = [[f"Promise {percent(share)}", "Rows", "Updated", "Loss", "Fixed", "Loss"]] + [
        [
            part.name,
            f"{part.rows:,}",
            f"{part.coverage:.{digits}%}",
            _figure(part.loss),
            f"{part.fixed_coverage:.{digits}%}",
            _figure(part.fixed_loss),
        ]
        for part in stretches
    ]
    return text_table(cells, str.rjust)


def _figure(loss: float) -> str:
    return f"{loss:,.0f}" if 1e3 <= abs(loss) < 1e12 else f"{loss:#.4g}"
