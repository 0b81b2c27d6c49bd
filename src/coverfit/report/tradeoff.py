"""What each share costs, with the model's own promise marked."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from coverfit.errors import CoverfitError
from coverfit.fitting.scores import PRICED
from coverfit.report import drawing
from coverfit.report.naming import said
from coverfit.report.page_parts import Section, plain_units
from coverfit.report.rendering import picture
from coverfit.wording import amount, percent, share_text

TICK_LETTERS = 10  # the room that one label on the axis of shares takes


def plot_tradeoff(model: Any, *, ax: Axes | None = None) -> Axes:
    """A fitted model's `tradeoff()`: the loss against the share, and along the top the fill rate."""
    table, own = _priced(model)
    name, costs = _costs(model, table)
    # On a normal scale the last few points of cover get the room that their cost deserves.
    places = ndtri(np.clip(table["cover"], 1e-4, 1 - 1e-4))
    ax = drawing.prepared(ax, "y")
    ax.plot(places, costs, "o-", color=drawing.BLUE, markersize=4)
    ax.plot(places[own], np.take(costs, own), "o", color=drawing.ORANGE, markersize=9, label="your promise")
    ax.margins(0.06, 0.1)
    gap, ticks = np.ptp(places) * TICK_LETTERS / drawing.letters_across(ax), list[int]()
    for row in [*reversed(own), *reversed(range(len(places)))]:
        if all(abs(places[row] - places[other]) > gap for other in ticks):
            ticks.append(row)
    ax.set_xticks(places[ticks], [_share(table["cover"][row]) for row in ticks])
    ax.set_xlabel(said("Rows covered"), **drawing.LITERAL)
    ax.set_ylabel(name)
    drawing.number_ticks(ax.yaxis)
    if "fill_rate" in table:
        top = ax.secondary_xaxis("top")
        top.set_xticks(places[ticks], [share_text(table["fill_rate"][row]) for row in ticks])
        top.set_xlabel("Fill rate")
        top.tick_params(color=drawing.GREY)
        top.spines["top"].set_color(drawing.GREY)
    ax.legend(loc="best", frameon=False, handletextpad=0.2)
    return ax


def tradeoff_section(model: Any) -> Section | None:
    """None for a model without a tradeoff, as from an older file."""
    try:
        table, own = _priced(model)
    except CoverfitError:
        return None
    if len(table["cover"]) < 2 or not own:
        return None
    name, costs = _costs(model, table)
    shares, row = [_share(share) for share in table["cover"]], own[-1]
    keeps = "Stock for the promised fill rate" if model.certificate_.promise.fill_rate else "The promise"
    finding = f"{keeps} covers {shares[row]} of the rows, at a {name.lower()} of {amount(costs[row])}."
    if row + 1 < len(shares):
        finding += f" For {shares[row + 1]}, that would be {amount(costs[row + 1])}."
    columns = {"Rows covered": [share + " (promise)" * (row in own) for row, share in enumerate(shares)]}
    columns |= {name: list(map(amount, costs)), "Mean bound": list(map(amount, table["mean_bound"]))}
    caption = "From the rows that the promise was counted on. Any of these shares needs no new fit."
    if "fill_rate" in table:
        columns["Fill rate"] = list(map(share_text, table["fill_rate"]))
        caption += " The fill rate is the part of the outcomes' sum that stock at the bound would meet."
    return Section(
        "What each share costs",
        finding,
        picture(f"{name} against the covered share", partial(plot_tradeoff, model)),
        caption + plain_units(model.certificate_.promise, "These figures"),
        [list(columns), *zip(*columns.values(), strict=True)],
        "The numbers",
    )


def _priced(model: Any) -> tuple[dict[str, list[float]], list[int]]:
    """The tradeoff, and which of its rows are the model's own promise."""
    if not hasattr(model, "tradeoff"):
        raise CoverfitError(f"Pass a fitted BoundRegressor or Forecaster; got {type(model).__name__}.")
    table, promise = model.tradeoff().to_dict(as_series=False), model.certificate_.promise
    if promise.side != "upper":
        table.pop("fill_rate", None)
    shares = table["cover"]
    if promise.fill_rate or promise.count is not None:  # it follows the usual shares, where it equals one
        return table, [
            row for row, share in enumerate(shares) if share not in PRICED or share in shares[:row]
        ]
    return table, [row for row, share in enumerate(shares) if share in promise.shares]


def _costs(model: Any, table: dict[str, list[float]]) -> tuple[str, list[float]]:
    if np.isnan(table["loss"]).any():  # a user's own loss that was not loaded
        return "Mean bound", table["mean_bound"]
    return "Mean padding" if model.certificate_.promise.fill_rate else "Mean loss", table["loss"]


def _share(share: float) -> str:
    return percent(share) if share in PRICED else share_text(share)
