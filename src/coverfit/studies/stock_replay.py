"""Replay the stock that a forecaster's orders would have left, beside the two rules that planners use.

Every rule is a periodic-review, order-up-to policy with lost sales, and they differ only in their levels.
Arrays are `(products, periods)`, and a period's level is set from earlier periods alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from coverfit.errors import CoverfitError, TooFewRowsError
from coverfit.forecasting.items import Items
from coverfit.forecasting.orders import order_sizes, order_up_to
from coverfit.forecasting.outcomes import later_forecasts
from coverfit.series.model import ForecastModel
from coverfit.series.panel import LongTable, Reading
from coverfit.series.values import CLOSED, Panel
from coverfit.wording import counted, setting, share_text

WINDOW = 13  # periods of the moving average: a quarter, in weeks
SPEEDS = (0.05, 0.1, 0.2, 0.3, 0.5)  # the textbook range of the smoothing parameter
ERROR_SPEED = 0.1
SHIFTS = np.r_[np.arange(-4, 3, 0.1), np.arange(3, 12.1, 0.5)]  # of z, from the one of the promised share
ODDS = (8, 4, 2, 1)  # of a miss, to those promised: the points of coverfit's own curve
MOST_CELLS = 5_000_000  # of history, over all order dates; beyond these only some products are replayed
OWN = "coverfit"


class Terms(NamedTuple):
    """How each product is supplied."""

    lead_time: np.ndarray
    pack: np.ndarray
    minimum: np.ndarray
    review: int


class Shelves(NamedTuple):
    """What each product's replay adds up to, over the periods that count."""

    stock: np.ndarray  # the mean on the shelf at a period's end
    demand: np.ndarray
    lost: np.ndarray
    cycles: np.ndarray  # from one delivery date to the next
    stockouts: np.ndarray  # the cycles in which a sale was lost

    def service(self, fill_rate: bool) -> float:
        """The share of all units served from the shelf, or of all cycles without a stock-out."""
        missed, of = (self.lost, self.demand) if fill_rate else (self.stockouts, self.cycles)
        return float(1 - missed.sum() / (of.sum() or 1))


@dataclass(frozen=True, repr=False, eq=False)
class StockReplay:
    """Stock is the mean number of units on all shelves at a period's end."""

    by_units: bool  # whether service is the fill rate, or else the share of cycles without a stock-out
    promised: float  # the mean over the products, weighted as service is
    products: np.ndarray  # the replayed ones, as places among the items
    shelves: Shelves  # under coverfit's orders
    curves: dict[str, np.ndarray]  # for each rule, rows of service and stock, from the least stock up
    periods: int
    notes: tuple[str, ...]

    @property
    def service(self) -> float:
        return self.shelves.service(self.by_units)

    @property
    def stock(self) -> float:
        return float(self.shelves.stock.sum())

    @property
    def rivals(self) -> dict[str, float | None]:
        """The stock that each rule needs for the same service; None if no z gives it that."""
        return {name: stock_for(self.service, self.curves[name]) for name in RULES}

    @property
    def saving(self) -> float | None:
        """As a part of the better rule's stock. It is negative if that rule needs less."""
        least = min((each for each in self.rivals.values() if each is not None), default=None)
        return 1 - self.stock / least if least else None

    @property
    def headline(self) -> str:
        same = f"At the same service of {share_text(self.service)}, coverfit"
        reached = {name: stock for name, stock in self.rivals.items() if stock is not None}
        if not reached:
            return f"Neither usual rule reaches coverfit's service of {share_text(self.service)}."
        best, saving = min(reached, key=reached.__getitem__), round(self.saving or 0, 2)
        if saving > 0:
            return f"{same} holds {saving:.0%} less stock than the better of the two usual rules."
        return f"{same} saves no stock" + (f": it holds {-saving:.0%} more than {best}." if saving else ".")

    def to_dict(self) -> dict[str, Any]:
        names = ("by_units", "promised", "periods", "service", "stock", "rivals", "saving")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        name = "of the units were served" if self.by_units else "of the cycles had no stock-out"
        found = f"With its orders {share_text(self.service)} {name}, for {share_text(self.promised)}."
        return "\n".join([self.headline, found, *self.notes])


class Stockroom:
    """The products of a backtest that starts at the period `first`. It gathers each fit's levels."""

    def __init__(self, items: Items, reading: Reading, panel: Panel, given: LongTable, first: int) -> None:
        periods, noun = panel.values.shape[1], reading.frequency.noun
        products, least = items.among(given.table, panel.rows), items.horizon + items.review
        if periods - first < least:
            raise TooFewRowsError(
                f"A replay of these lead times takes at least {counted(least, noun)}, and "
                f"{periods - first:,} are left for it. Give a longer history, or lower {setting('start')}."
            )
        series = np.flatnonzero((products >= 0) & panel.started()[:, first - 1])
        if not len(series):
            raise CoverfitError(
                f"No product of {setting('items')} has a history before the replay. Name the products alike "
                f"in both, or raise {setting('start')}."
            )
        cells = len(series) * periods * (periods - first) // items.review
        by_size = np.argsort(-np.nansum(panel.values[series, :first], 1), kind="stable")
        chosen = np.sort(series[by_size[:: cells // MOST_CELLS + 1]])
        self.items, self.given, self.first = items, given, first
        self.panel, self.products = panel.take(chosen), products[chosen]
        self.levels = np.zeros((len(ODDS), len(chosen), periods - first))
        self.notes = []
        if late := len(items.table) - len(series):
            self.notes.append(f"Left out, with no history before the replay: {counted(late, 'product')}.")
        if len(chosen) < len(series):
            self.notes.append(f"Replayed {len(chosen):,} of the {len(series):,} products, of all sizes.")
        if cut := int(self.panel.censored[:, first:].sum()):
            self.notes.append(
                f"Products were sold out {counted(cut, 'time')}. Sales stand in for the demand then, which "
                "flatters the service of all three rules."
            )

    def order(self, model: ForecastModel, begin: int, end: int, update: int) -> None:
        """Set the levels of these periods as `orders` would have, from the history up to each."""
        shares, of_units = (each[self.products] for each in self.items.shares(model))
        shares = 1 / (1 + np.array(ODDS)[:, None] * (1 / shares - 1))
        lead_times, review = self.items.lead_time[self.products], self.items.review
        for period, current in self._updated(model, begin, end, update):
            if (period - self.first) % review == 0:
                known = current.examples.read(self.panel.until(period))
                found = order_up_to(
                    current, known, self.given.table, lead_times, review, shares.round(7), of_units
                )
                self.levels[..., period - self.first] = found.bound

    def _updated(
        self, model: ForecastModel, begin: int, end: int, update: int
    ) -> Iterator[tuple[int, ForecastModel]]:
        since = model.closed + 1 - model.reading.horizon
        found = later_forecasts(model, self.panel.until(end), self.given, since)
        for period in range(begin, end):
            if found and period > begin and (period - begin) % update == 0:
                picks, rows = found
                back = period - picks.origins - picks.steps
                if (due := np.isfinite(rows.labels) & (back > 0) & (back <= update)).any():
                    model = replace(model, model=model.model.after(rows.take(due)))
            yield period, model

    def replay(self, model: ForecastModel) -> StockReplay:
        items, products, values = self.items, self.products, self.panel.values
        shares, of_units = (each[products] for each in items.shares(model))
        whole, by_units = model.model.counted_scores().errors.whole, bool(of_units.mean() >= 0.5)
        packs = items.packs(model)[products]
        terms = Terms(items.lead_time[products], packs, items.minimum[products], items.review)
        demand, cycle = values[:, self.first :], (terms.lead_time + terms.review)[:, None]
        # The usual rules skip closures too, as a planner would.
        values = np.where(model.examples.read(self.panel).closed == CLOSED, np.nan, values)
        start = np.ceil(moving_average(values, self.first)[0] * cycle)[:, 0].clip(min=0)

        runs = {OWN: [simulate(demand, levels, terms, start) for levels in self.levels]}
        for name, rule in RULES.items():
            mean, sigma = rule(values, self.first)
            swept = (mean * cycle + (ndtri(shares)[:, None] + z) * sigma * np.sqrt(cycle) for z in SHIFTS)
            runs[name] = [simulate(demand, each.round() if whole else each, terms, start) for each in swept]
        curves = {
            name: np.array([[each.service(by_units), each.stock.sum()] for each in found])
            for name, found in runs.items()
        }
        own = runs[OWN][-1]
        promised = float(np.average(shares, weights=(own.demand if by_units else own.cycles) + 1e-9))
        return StockReplay(by_units, promised, products, own, curves, demand.shape[1], tuple(self.notes))


def stock_for(service: float, curve: np.ndarray) -> float | None:
    """Where a curve first reaches the service, on a line between the points to either side."""
    if not len(reached := np.flatnonzero(curve[:, 0] >= service)):
        return None
    return float(np.interp(service, *curve[max(reached[0] - 1, 0) : reached[0] + 1].T))


def simulate(demand: np.ndarray, levels: np.ndarray, terms: Terms, start: np.ndarray) -> Shelves:
    """Order before period 0 and every `review` periods, with `start` on the shelf and nothing on order.

    A product counts from its second delivery date, so that its start hardly matters. A period of unknown
    demand sells nothing and does not count.
    """
    (count, periods), known = demand.shape, np.isfinite(demand)
    products, wanted, review = np.arange(count), np.nan_to_num(demand).clip(min=0), terms.review
    due = np.zeros((count, periods + terms.lead_time.max()))
    shelf, stock, lost = start.astype(float), np.empty(demand.shape), np.empty(demand.shape)
    for period in range(periods):
        if period % review == 0:
            on_order = due[:, period : period + terms.lead_time.max()].sum(1)
            order = order_sizes(levels[:, period], shelf, on_order, terms.pack, terms.minimum)
            due[products, period + terms.lead_time] += order
        shelf = shelf + due[:, period]
        lost[:, period] = np.maximum(wanted[:, period] - shelf, 0)
        stock[:, period] = shelf = np.maximum(shelf - wanted[:, period], 0)
    cycle = (np.arange(periods) - terms.lead_time[:, None]) // review
    counts = known & (cycle >= 1) & (cycle < ((periods - terms.lead_time) // review)[:, None])

    def cycles_with(found: np.ndarray) -> np.ndarray:
        marked = np.zeros(demand.shape, bool)
        marked[np.nonzero(found)[0], cycle[found]] = True
        return marked.sum(1)

    return Shelves(
        (stock * counts).sum(1) / np.maximum(counts.sum(1), 1),
        (wanted * counts).sum(1),
        (lost * counts).sum(1),
        cycles_with(counts),
        cycles_with(counts & (lost > 1e-9 * wanted)),
    )


def moving_average(values: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of the `WINDOW` known values before each period from `first` on."""
    window, found = np.full((len(values), WINDOW), np.nan), []
    for period, column in enumerate(values.T):
        if period >= first:
            count = np.isfinite(window).sum(1)
            mean = np.nansum(window, 1) / np.maximum(count, 1)
            found.append([mean, np.nansum((window - mean[:, None]) ** 2, 1) / np.maximum(count - 1, 1)])
        known = np.isfinite(column)
        window[known] = np.column_stack([window[known, 1:], column[known]])
    means, variances = np.stack(found, 2)
    return means, np.sqrt(variances)


def exponential_smoothing(values: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
    """The forecast and its smoothed root mean squared error, for each period from `first` on.

    Each product gets the speed with the least squared error before `first`. The first values are averaged.
    """
    speeds, products, found = np.array(SPEEDS)[:, None], np.arange(len(values)), []
    level, variance, squares = np.zeros((3, len(SPEEDS), len(values)))
    seen = np.zeros(len(values))
    for period, column in enumerate(values.T):
        if period >= first:
            best = squares.argmin(0)
            found.append([level[best, products], variance[best, products]])
        errors, telling = np.nan_to_num(column - level), np.isfinite(column) & (seen > 0)
        variance += telling * np.maximum(ERROR_SPEED, 1 / np.maximum(seen, 1)) * (errors**2 - variance)
        squares += (period < first) * telling * errors**2
        level += np.maximum(speeds, 1 / (seen + 1)) * errors
        seen += np.isfinite(column)
    means, variances = np.stack(found, 2)
    return means, np.sqrt(variances)


RULES = {
    "mean + z \N{MULTIPLICATION SIGN} sigma": moving_average,
    "exponential smoothing": exponential_smoothing,
}
