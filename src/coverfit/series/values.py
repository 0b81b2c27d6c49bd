"""A history's values by series and period, and which of them say something about demand."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

SIGNED = 0.05  # of the values; fewer negative ones are taken for returns
LEAST_SILENCE = 8  # periods without a value, before a series may count as ended
ENDED_CHANCE = 1e-3  # that a series which still sells is silent for so long
PRIOR_SILENCE = 5  # periods; they keep a few first sales from making a series' rate look certain
# A zero that is known as a closure at the time, or only once sales have resumed; and a value that only later
# ones show to follow a launch.
CLOSED, REOPENED, LAUNCHED = 1, 2, -1


class Panel(NamedTuple):
    """Arrays `(series, periods)`. The periods of `ahead` reach a horizon further."""

    values: np.ndarray  # NaN where unknown, and before a series starts
    censored: np.ndarray
    ahead: np.ndarray  # (series, periods, numbers) from the columns that are known ahead
    first: np.ndarray  # (series,) the period of column 0
    rows: np.ndarray  # (series,) each one's first row with a label, in the table
    closed: np.ndarray | None = None  # 0 or one of the marks above; None until `Examples.read` has looked

    def take(self, series: np.ndarray | slice) -> Panel:
        fields: Any = (None if each is None else each[series] for each in self)
        return Panel(*fields)

    def until(self, periods: int) -> Panel:
        """With only so many periods known."""
        horizon = self.ahead.shape[1] - self.values.shape[1]
        return self._replace(
            values=self.values[:, :periods],
            censored=self.censored[:, :periods],
            ahead=self.ahead[:, : periods + horizon],
            closed=None if self.closed is None else self.closed[:, :periods],
        )

    def closures(self) -> np.ndarray:
        return np.zeros(self.values.shape, bool) if self.closed is None else self.closed > 0

    def last_known(self) -> int:
        """The latest period with a value."""
        return int(self.first[0] + np.flatnonzero(np.isfinite(self.values).any(0)).max(initial=0))

    def started(self) -> np.ndarray:
        return started(self.values)

    def countable(self) -> np.ndarray:
        """The origins whose forecasts count. A series that has ended would be covered for free.

        So would one that has not begun to sell. Nor does a forecast count that was read with hindsight.
        """
        found = self.started() & ~self.dormant()
        if self.closed is None:
            return found
        sold = np.logical_or.accumulate(np.nan_to_num(self.values) != 0, 1)
        return found & (sold | ~sold.any()) & ~np.isin(self.closed, (REOPENED, LAUNCHED))

    def dormant(self, least_rate: float = 0.0) -> np.ndarray:
        """Where a series has had only zeros and gaps for longer than its own past can explain.

        That is over twice its longest earlier silence, and unlikely for a Bernoulli process at its rate.
        """
        active, places = np.nan_to_num(self.values) != 0, np.arange(self.values.shape[1])
        start = np.isfinite(self.values).argmax(1)[:, None]
        last_active = np.maximum.accumulate(np.where(active, places, start), axis=1)
        silence = places - last_active
        longest = np.maximum.accumulate(np.where(active & (places > 0), np.roll(silence, 1, 1), 0), axis=1)
        rate = active.cumsum(1) / (last_active - start + 1 + PRIOR_SILENCE)
        unlikely = silence * np.log1p(-rate) < np.log(ENDED_CHANCE)
        return unlikely & (rate >= least_rate) & (silence > np.maximum(LEAST_SILENCE, 2 * longest))


def started(values: np.ndarray) -> np.ndarray:
    return np.logical_or.accumulate(np.isfinite(values), 1)
