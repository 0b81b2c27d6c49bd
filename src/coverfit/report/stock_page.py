"""The page of a planner's orders: stock against service, and the products to look at today."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from coverfit.forecasting.items import Items
from coverfit.forecasting.orders import order_up_to
from coverfit.report import drawing
from coverfit.report.drawing import BLUE, GREY, ORANGE
from coverfit.report.page_parts import Banner, Section
from coverfit.report.rendering import picture, write_page
from coverfit.series.model import ForecastModel
from coverfit.series.panel import LongTable
from coverfit.studies.stock_replay import OWN, RULES, WINDOW, StockReplay, stock_for
from coverfit.wording import amount, counted, share_text

NONE = "\N{EN DASH}"
MOST_LISTED = 15
CLEARLY_SHORT = 0.015  # of service, below the promise


def write_stock(
    model: ForecastModel,
    given: LongTable,
    future: Any,
    items: Items,
    replay: StockReplay,
    path: str | os.PathLike[str],
    source: str | None,
) -> None:
    noun, promised = model.reading.frequency.noun, f"{100 * replay.promised:.4g}%"
    kept = "units are served from the shelf" if replay.by_units else "order cycles have no stock-out"
    short = replay.service < replay.promised - CLEARLY_SHORT
    every = noun if items.review == 1 else counted(items.review, noun)
    write_page(
        path,
        "forecast.html",
        title="Stock and service",
        promise=f"With an order every {every}, {promised} of the {kept}.",
        about={"Data": source} if source else {},
        banner=Banner(
            "bad" if short else "good" if round(replay.saving or 0, 2) > 0 else "open",
            replay.headline,
            [f"That service falls short of the promised {promised}."] * short,
            f"Estimated by replaying the last {counted(replay.periods, noun)} of "
            f"{counted(len(replay.products), 'product')}. Each order knew only the {noun}s before it.",
        ),
        tiles=[
            (_measure(replay), share_text(replay.service), f"for a promise of {promised}"),
            ("coverfit", amount(replay.stock), "units in stock, on average"),
            *(
                (name.capitalize(), NONE, "it never serves as much")
                if stock is None
                else (name.capitalize(), amount(stock), "units, for the same service")
                for name, stock in replay.rivals.items()
            ),
        ],
        sections=[_curves(replay, noun), *_products(model, given, future, items, replay)],
        small_print="How the replay works",
        certificate=[
            f"Each rule orders up to its own level every {every}, with the products' lead times, packs and "
            "minimums. Demand that finds the shelf empty is lost. All three start with the same stock, and a "
            "product counts from its second delivery date.",
            f"The mean and its sigma are those of the last {counted(WINDOW, noun)}. Exponential smoothing "
            "takes the speed that suited each product before the replay, and sigma from its own errors. Both "
            "multiply sigma by the square root of the lead time plus the review period. Their z is chosen in "
            "hindsight, to match coverfit's service.",
            *replay.notes,
        ],
    )


def _measure(replay: StockReplay) -> str:
    return "Units served" if replay.by_units else "Cycles without a stock-out"


def _curves(replay: StockReplay, noun: str) -> Section:
    own = replay.curves[OWN]
    rows = [
        [
            share_text(service),
            amount(stock),
            *(
                NONE if (found := stock_for(service, replay.curves[name])) is None else amount(found)
                for name in RULES
            ),
        ]
        for service, stock in own[::-1]
    ]
    return Section(
        "Stock against service",
        "A lower line needs less stock for the same service.",
        picture("Stock against service, for three rules", partial(_draw, replay)),
        f"Stock is the mean number of units on all shelves at the end of a {noun}. The large point is what "
        "coverfit's orders gave; its other points are for lower promises.",
        [[_measure(replay), *(f"Units with {name}" for name in replay.curves)], *rows],
        "The numbers",
    )


def _draw(replay: StockReplay, ax: Axes) -> Axes:
    ax, own = drawing.prepared(ax, "y"), replay.curves[OWN]
    ax.plot(*own.T, "o-", color=BLUE, markersize=4, linewidth=2, label=OWN, zorder=3)
    ax.plot(replay.service, replay.stock, "o", color=BLUE, markersize=9, zorder=3, clip_on=False)
    for name, color, style in zip(RULES, (ORANGE, GREY), ("-", drawing.DASHED), strict=True):
        ax.plot(*replay.curves[name].T, color=color, linestyle=style, label=name)
    low = min(own[:, 0].min(), replay.promised) - 0.01
    ax.set_xlim(low, min(max(replay.service, replay.promised) + (1 - low) / 5, 1.002))
    ax.set_ylim(0, 1.5 * max(replay.stock, *(each or 0 for each in replay.rivals.values()), 1))
    ax.set(xlabel=_measure(replay).lower(), ylabel="units in stock")
    drawing.percent_ticks(ax.xaxis)
    drawing.number_ticks(ax.yaxis)
    drawing.legend(ax)
    return ax


def _products(
    model: ForecastModel, given: LongTable, future: Any, items: Items, replay: StockReplay
) -> Iterator[Section]:
    """Today's stock on hand and on order, against the demand of the lead time and against the level."""
    panel, ended = model.to_forecast(given, future)
    held = items.on_hand + items.on_order
    products, gone = items.among(given.table, panel.rows), items.among(given.table, ended)
    lead_times, here = np.where(products >= 0, items.lead_time[products], -1), products >= 0
    shares, of_units = (each[products] for each in items.shares(model))
    level, before, served = np.full((3, len(held)), np.nan)
    found = order_up_to(model, panel, given.table, lead_times, items.review, shares, of_units)
    level[products[here]], level[gone[gone >= 0]] = found.bound[here], 0
    before[products[here]] = found.before[here]
    shelves = replay.shelves
    served[replay.products] = 1 - shelves.lost / np.where(shelves.demand > 0, shelves.demand, np.nan)

    def section(title: str, what: str, gap: np.ndarray, against: np.ndarray, headings: list[str]) -> Section:
        chosen = np.argsort(-gap, kind="stable")[: np.count_nonzero(gap >= 0.5)]
        if not len(chosen):
            return Section(title, f"No product has {what}.")
        rows = [
            [
                drawing.clipped(model.reading.name_of(items.table, each), 80) or "The product",
                *(f"{figure[each]:,.0f}" for figure in (gap, held, against)),
                NONE if np.isnan(served[each]) else share_text(served[each]),
            ]
            for each in chosen[:MOST_LISTED]
        ]
        header = ["Product", headings[0], "In stock or on order", headings[1]]
        return Section(
            title,
            f"{counted(len(chosen), 'product')} {'has' if len(chosen) == 1 else 'have'} {what}: "
            f"{counted(round(gap[chosen].sum()), 'unit')} in all."
            + f" These are the largest {MOST_LISTED}."
            * (len(chosen) > MOST_LISTED),
            table=[[*header, "Served in the replay"], *rows],
        )

    what = "less on hand and on order than is expected to sell before a new order can arrive"
    yield section("Products at risk", what, before - held, before, ["Units short", "Expected to sell"])
    what = "more on hand and on order than the promise needs"
    yield section("Stock to spare", what, held - level, level, ["Units to spare", "Needed"])
