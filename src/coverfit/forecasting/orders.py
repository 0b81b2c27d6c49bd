"""A periodic-review, order-up-to policy: each product's level, and the order that lifts its stock to it.

An order placed before period `t` is on the shelf in period `t + lead_time`. The next one comes `review`
periods later, so a level must cover the total demand of `lead_time + review` periods: a cycle.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from coverfit.errors import CoverfitError, InfeasibleError, TooFewRowsError
from coverfit.model.any_share import bounds_at, paths_of, promise_at
from coverfit.model.model import Model
from coverfit.promise.bounds import finish_ends
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.paths import BEYOND_LIMITS, to_positions
from coverfit.promise.promise import Promise
from coverfit.promise.ranks import rows_needed
from coverfit.promise.rows import Rows
from coverfit.series.examples import Picks
from coverfit.series.model import MOST_UNSEEN, ForecastModel
from coverfit.series.values import Panel
from coverfit.tables.table import Table
from coverfit.wording import counted, percent, setting

MOST_CYCLES = 20_000  # that a fill rate is counted on
RUN = 50  # cycles in a row, over which stock is carried along; runs are drawn whole
AMPLE_CYCLES = 500  # with fewer, the series that are not ordered are counted too


class Levels(NamedTuple):
    bound: np.ndarray  # the order-up-to levels, in the shape of the shares
    expected: np.ndarray  # (series,) the mean demand of a cycle
    before: np.ndarray  # (series,) that of its lead time; NaN without one


def order_sizes(
    level: np.ndarray,
    on_hand: np.ndarray | float,
    on_order: np.ndarray | float = 0.0,
    pack: np.ndarray | float = 0.0,
    minimum: np.ndarray | float = 0.0,
) -> np.ndarray:
    """The least orders that reach the level: 0, or whole packs from the minimum on. A pack of 0 is none."""
    # Decimals must count as they do on paper, or 0.1 + 0.2 would take a fourth pack of 0.1.
    lacking = np.round(level - on_hand - on_order, 9)
    wanted = np.maximum(lacking, minimum)
    packed = np.round(np.ceil(np.round(wanted / np.where(pack, pack, 1), 9)) * pack, 9)
    return np.where(lacking <= 0, 0.0, np.where(pack, packed, wanted))


def order_up_to(
    model: ForecastModel,
    panel: Panel,
    table: Table,
    lead_times: np.ndarray,
    review: int,
    shares: np.ndarray | float,
    fill_rate: np.ndarray | bool,
) -> Levels:
    """For an order placed after the panel's last period. The panel has been through `Examples.read`.

    `lead_times` is `(series,)`, with -1 for a series that is not ordered: it gets NaN. `shares` is one for
    all, `(series,)`, or `(policies, series or 1)`. Where `fill_rate`, a share is of units and not of cycles.
    """
    ordered, last = np.flatnonzero(lead_times >= 0), panel.values.shape[1] - 1
    cycles, inner = lead_times + review, model.model
    check_serves(model, int(cycles.max()))
    shares, fill_rate, _ = np.broadcast_arrays(shares, fill_rate, lead_times)
    picks = Picks.every_step(ordered, np.full(len(ordered), last), int(cycles.max()))
    picks = picks.take(picks.steps <= cycles[picks.series])
    past = _past_cycles(model, panel, lead_times, review) if fill_rate[..., ordered].any() else None
    # One pass of smoothing serves the coming cycles and the past ones.
    both = picks if past is None else Picks(*map(np.concatenate, zip(picks, past, strict=True)))
    order = np.argsort(both.series, kind="stable")
    rows = model.forecasts(panel, table, both.take(order), spans=True).take(np.argsort(order))
    coming, ends = rows.take(slice(len(picks.steps))), picks.steps == cycles[picks.series]
    (expected, before), levels = np.full((2, len(cycles)), np.nan), np.full(shares.shape, np.nan)
    for means, rows_at in ((expected, ends), (before, picks.steps == lead_times[picks.series])):
        means[picks.series[rows_at]] = model.means(coming.take(rows_at))
    if past is not None:
        count = _FillRateCount(model, panel, past, rows.take(slice(len(picks.steps), None)), review)
    # A total never falls as it takes in more, unless demand can be negative.
    rising = ends | (model.promise.grid.limits[0] >= 0)
    for policy in np.ndindex(shares.shape[:-1]):
        asked, of_units = shares[policy][picks.series], fill_rate[policy][picks.series]
        for share in np.unique(asked).tolist():
            if (chosen := (asked == share) & ~of_units & rising).any():
                bounds = bounds_at(inner, coming.take(chosen), promise_at(inner, share))
                np.fmax.at(levels[policy], picks.series[chosen], bounds[:, 0, 0])
            if (chosen := (asked == share) & of_units & ends).any():
                levels[policy][picks.series[chosen]] = count.levels(coming.take(chosen), share)
    return Levels(levels, expected, before)


def check_serves(model: ForecastModel, longest: int) -> None:
    """Refuse a fit that has not counted the totals of the longest cycle."""
    horizon, noun = model.reading.horizon, model.reading.frequency.noun
    if model.promise.side != "upper":
        raise CoverfitError(f"Stock is an upper bound on demand. Fit again with {setting('side', 'upper')}.")
    if model.reading.notation is not None:
        raise CoverfitError("Orders are for units of stock, and these labels are durations or sizes.")
    if longest > (horizon if model.examples.total else 1):
        bounded = f"totals of up to {counted(horizon, noun)}" if model.examples.total else f"single {noun}s"
        raise CoverfitError(
            f"The longest lead time and the review period make {counted(longest, noun)}, and this forecaster "
            f"bounds {bounded}. Fit it with {setting('horizon', max(longest, horizon))} and "
            f"{setting('total', True)}. Lead times are counted in {noun}s."
        )
    model.model.counted_scores()


def _past_cycles(model: ForecastModel, panel: Panel, lead_times: np.ndarray, review: int) -> Picks:
    """Cycles with a known demand that the learner has not seen, each with its own series' lead time."""
    closures, ordered = model.examples.closures, lead_times >= 0
    assert closures is not None and model.learned is not None
    cycles = np.where(ordered, lead_times, np.resize(lead_times[ordered], len(ordered))) + review
    usable = panel.countable() & (panel.first[:, None] + np.arange(panel.values.shape[1]) >= model.learned)
    for cycle in np.unique(cycles).tolist():
        series, origins = np.flatnonzero(cycles == cycle), max(usable.shape[1] - cycle, 0)
        usable[series, origins:] = False
        if origins:
            usable[series, :origins] &= closures.telling(panel.take(series), cycle, total=True)
    if usable[ordered].sum() >= AMPLE_CYCLES:
        usable[~ordered] = False
    series, places = np.nonzero(usable)
    past = Picks(series, places, cycles[series])
    if len(series) <= MOST_CYCLES:
        return past
    runs = _runs(past, review)[1]
    drawn = np.random.default_rng(0).permutation(runs.max() + 1)[runs]
    return past.take(np.bincount(drawn).cumsum()[drawn] <= MOST_CYCLES)


def _runs(past: Picks, review: int) -> tuple[np.ndarray, np.ndarray]:
    """Each cycle's place in its run, and that run: a series' cycles that lie `review` periods apart."""
    turns, phases = np.divmod(past.origins - past.origins.min(initial=np.iinfo(np.int32).max), review)
    keys = (past.series * (turns.max(initial=0) // RUN + 1) + turns // RUN) * review + phases
    return turns % RUN, np.unique(keys, return_inverse=True)[1]


class _FillRateCount:
    """Conformal risk control on past cycles. The least stock puts all at the same position on their paths.

    What the lead time's sales leave of a level serves the review period. So the shortfall of a lone cycle is
    `(D(L+R) - S)+ - (D(L) - S)+`, and the fill rate sets that against `D(R)`. In a run of cycles it is less:
    a lost sale takes nothing from the next delivery, and stock stays on the shelf when a level falls.
    """

    def __init__(self, model: ForecastModel, panel: Panel, past: Picks, rows: Rows, review: int) -> None:
        self.model, self.rows = model, with_whole_labels(model.promise, rows, raw=True)[0]
        self.before = model.examples.outcomes(panel, past._replace(steps=past.steps - review))[0]
        self.demand = np.maximum(self.rows.labels - self.before, 0)
        self.cluster = float(model.clustering[past.steps - 1].max(initial=1))
        self.levels_at = _along_paths(model.model, self.rows)
        # A lead time spans so many earlier review periods, and the `tail` of the one before those.
        self.spanned, rest = np.divmod(past.steps - review, review)
        self.tail = model.examples.outcomes(panel, past._replace(steps=rest))[0]
        self.turns, self.runs = _runs(past, review)
        self.by_turn = [np.flatnonzero(self.turns == turn) for turn in np.unique(self.turns)]

    def unmet(self, levels: np.ndarray) -> np.ndarray:
        """The sales that each cycle's review period loses."""
        lost, left = np.zeros((2, self.runs.max() + 1, RUN + 1))  # a turn's are in the next column
        for cycles in self.by_turn:
            runs, turn, demand = self.runs[cycles], self.turns[cycles[0]], self.demand[cycles]
            since, earlier = np.maximum(turn - self.spanned[cycles], 0), lost[runs, : turn + 1]
            spared = (earlier * (np.arange(turn + 1) > since[:, None])).sum(1)
            spared += np.minimum(lost[runs, since], self.tail[cycles])
            shelf = np.maximum(levels[cycles] - self.before[cycles] + spared, left[runs, turn])
            lost[runs, turn + 1] = np.maximum(demand - shelf, 0)
            left[runs, turn + 1] = np.maximum(shelf - demand, 0)
        return lost[self.runs, self.turns + 1]

    def levels(self, coming: Rows, share: float) -> np.ndarray:
        """Each value of a `by` column with enough cycles gets the share too."""
        needed, frequency = rows_needed(Promise((share,))), self.model.reading.frequency
        assert self.rows.groups is not None and coming.groups is not None and self.model.learned is not None
        if len(self.demand) < needed or not self.demand.any():
            raise TooFewRowsError(
                f"A fill rate of {percent(share)} is counted on at least {needed:,} past cycles after "
                f"{frequency.text(self.model.learned)}, with some demand. This history has "
                f"{len(self.demand):,}, and a demand of {self.demand.sum():,.0f}. Give the whole history of "
                "all products, or promise less."
            )
        overall = self._least_codes(np.zeros(len(self.demand), np.int64), 1, share)[0]
        found = []
        for column, size in list(enumerate(self.model.model.groups.sizes))[1:-1]:
            groups = self.rows.groups[:, column] % (size + 1)
            own = np.bincount(groups, self.demand > 0, size + 1) >= needed
            codes = np.where(own, self._least_codes(groups, size + 1, share), overall)
            found.append(codes[coming.groups[:, column]])
        codes = np.max(found, 0) if found else np.array([overall])
        if codes.max() >= BEYOND_LIMITS:
            raise InfeasibleError(
                f"No stock within the model's limits meets {percent(share)} of the demand. Ask for less, or "
                "fit again with wider limits."
            )
        return _along_paths(self.model.model, coming)(codes)

    def _least_codes(self, groups: np.ndarray, size: int, share: float) -> np.ndarray:
        """By bisection. The count leaves room for an unseen cluster of usual misses."""
        allowed = (1 - share) * np.bincount(groups, self.demand, size)
        low, high = np.full(size, -BEYOND_LIMITS), np.full(size, BEYOND_LIMITS)
        while (low < high).any():
            middle = (low + high) // 2
            unmet = self.unmet(self.levels_at(middle[groups]))
            misses = np.maximum(np.bincount(groups, unmet > 0, size), 1)
            unseen = np.clip(MOST_UNSEEN * misses, 1, self.cluster)
            enough = np.bincount(groups, unmet, size) * (1 + unseen / misses) <= allowed
            low, high = np.where(enough, low, middle + 1), np.where(enough, middle, high)
        return high


def _along_paths(model: Model, rows: Rows) -> Callable[[np.ndarray], np.ndarray]:
    """From the codes of positions to the rows' final bounds."""
    paths, promise = paths_of(model, rows, model.counted_scores().errors.unit), model.promise.on(rows)
    return lambda codes: finish_ends(promise, rows.bounds[:, :, 0], [paths.at(to_positions(codes))[:, 0]])[
        :, 0
    ]
