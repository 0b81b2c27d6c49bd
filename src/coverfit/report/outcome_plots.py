"""The rows themselves: bounds against outcomes, and the size of the misses."""

from __future__ import annotations

import math
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from coverfit.evaluation.evaluation import Evaluation
from coverfit.evaluation.measuring import miss_distances
from coverfit.report import drawing
from coverfit.report.drawing import BLUE, GREY, LITERAL, ORANGE, PALE_BLUE
from coverfit.report.naming import said
from coverfit.wording import amount

MOST_DOTS = 1_200
MOST_INTERVALS = 300  # each has a bar of its own
MOST_BARS = 7


def plot_bounds(evaluation: Evaluation, *, share: float | None = None, ax: Axes | None = None) -> Axes:
    """Outcomes as dots, from the row with the lowest bound to that with the highest.

    Of many rows, evenly spaced ones are drawn. An outcome far off the scale is a triangle at its edge.
    """
    position = drawing.position_in(evaluation, share)
    bounds = evaluation.bounds[:, :, position]
    side = evaluation.promise.side
    # Shuffled first, or rows with equal bounds would show whatever order the file had.
    order = np.random.default_rng(0).permutation(evaluation.rows)
    order = order[np.argsort(bounds.mean(1)[order], kind="stable")]
    shown = order[np.linspace(0, evaluation.rows - 1, rows_drawn(evaluation)).round().astype(int)]
    scale, unit = drawing.axis_unit(evaluation.promise, float(np.quantile(np.abs(bounds), 0.9)))
    missed = miss_distances(evaluation.promise, bounds[shown], evaluation.labels[shown]) != 0
    bounds, labels = bounds[shown] / scale, evaluation.labels[shown] / scale
    places = np.arange(len(shown)) + 0.5

    ax = drawing.prepared(ax, "y")
    low, high = _frame_outcomes(ax, bounds, labels)
    edges = np.arange(len(shown) + 1)
    lower = np.full(len(shown), low) if side == "upper" else bounds[:, 0].clip(low, high)
    upper = np.full(len(shown), high) if side == "lower" else bounds[:, -1].clip(low, high)
    band = partial(ax.stairs, upper, edges, baseline=lower, fill=True, linewidth=0)
    if side == "both":
        band(color=BLUE, alpha=0.25, label="interval")
    else:
        band(color=PALE_BLUE, zorder=0)
        ax.stairs(bounds[:, 0], edges, baseline=None, color=BLUE, linewidth=2, label="bound", zorder=3)
    inside = (labels >= low) & (labels <= high)
    size = 2.8 if len(shown) > MOST_INTERVALS else 3.6
    for rows, colour, name in ((~missed, GREY, "covered"), (missed, ORANGE, "missed")):
        style: dict[str, Any] = {"color": colour, "markeredgewidth": 0, "linestyle": "none"}
        dots = rows & inside
        ax.plot(places[dots], labels[dots], marker="o", markersize=size, label=name, **style)
        for beyond, edge, marker in ((rows & (labels > high), high, "^"), (rows & (labels < low), low, "v")):
            if beyond.any():
                ax.plot(places[beyond], np.full(beyond.sum(), edge), marker=marker, clip_on=False, **style)
    ax.set(xlim=(0, len(shown)), xticks=[])
    ax.set_xlabel(said(f"Rows, sorted by {'interval' if side == 'both' else 'bound'}"), **LITERAL)
    outcome = (evaluation.target or "Outcome") + (unit and f", in {unit}")
    ax.set_ylabel(drawing.clipped(outcome, 40), **LITERAL)
    drawing.legend(ax)
    return ax


def rows_drawn(evaluation: Evaluation) -> int:
    return min(evaluation.rows, MOST_INTERVALS if evaluation.promise.side == "both" else MOST_DOTS)


def plot_misses(evaluation: Evaluation, *, share: float | None = None, ax: Axes | None = None) -> Axes:
    """How many rows are missed by a little, and how many by a lot. The steps grow, to suit heavy tails."""
    position = drawing.position_in(evaluation, share)
    distances = miss_distances(evaluation.promise, evaluation.bounds[:, :, position], evaluation.labels)
    distances = distances[distances != 0]
    ax = drawing.prepared(ax, "x", drawing.rows_height(MOST_BARS))
    if not len(distances):
        return drawing.only_text(ax, "No row is missed")
    scale, unit = drawing.axis_unit(evaluation.promise, float(np.median(np.abs(distances))))
    distances = distances / scale
    edges = _steps(np.abs(distances))
    bars = np.searchsorted(edges, np.abs(distances))
    above, below = (np.bincount(bars[rows], minlength=len(edges)) for rows in (distances > 0, distances < 0))
    thickness = min(0.7, 0.15 * len(edges))
    if evaluation.promise.side == "both":
        ax.barh(range(len(edges)), above, thickness, color=ORANGE, label="too high")
        drawn = ax.barh(range(len(edges)), below, thickness, above, color="#f2b284", label="too low")
        drawing.legend(ax)
    else:
        drawn = ax.barh(range(len(edges)), above + below, thickness, color=ORANGE)
    ax.bar_label(drawn, [f"{count:,}" for count in above + below], padding=4)
    names = [f"{amount(start)} to {amount(stop)}" for start, stop in pairwise(edges)]
    drawing.name_rows(ax, [f"up to {amount(edges[0])}", *names])
    ax.set(xlim=(0, (above + below).max() * 1.25), xticks=[])
    ax.set_xlabel(said("Missed rows"), **LITERAL)
    ax.set_ylabel(drawing.clipped("Missed by" + (unit and f", in {unit}"), 30), **LITERAL)
    return ax


def _frame_outcomes(ax: Axes, bounds: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Set the vertical scale so that a few wild values cannot flatten the rest. Returns its ends."""
    values = np.r_[labels, bounds.ravel()]
    small, middle, large = np.quantile(values, [0.02, 0.5, 0.98])
    logarithmic = values.min() > 0 and large > 50 * small and large > 8 * middle
    if logarithmic:
        values, small, large = np.log(values), math.log(small), math.log(large)
    reach = 0.75 * (large - small) or np.inf
    low, high = max(values.min(), small - reach), min(values.max(), large + reach)
    margin = 0.04 * (high - low) or 0.05 * abs(high) or 1.0
    low, high = low - margin, high + margin
    if logarithmic:
        low, high = math.exp(low), math.exp(high)
        ax.set_yscale("log")
        ax.yaxis.set_minor_formatter(NullFormatter())
    ax.set_ylim(low, high)
    drawing.number_ticks(ax.yaxis)
    return low, high


def _steps(sizes: np.ndarray) -> list[float]:
    """Round upper ends for the bars: the first holds a good part of the misses, and the last the largest."""
    small, largest = float(np.quantile(sizes, 0.2)), float(sizes.max())
    powers = range(math.floor(math.log10(small)), math.ceil(math.log10(largest)) + 2)
    for digits in ((1, 2, 5), (1, 3), (1,)):
        edges = [edge for power in powers for digit in digits if (edge := float(f"{digit}e{power}")) >= small]
        edges = edges[: int(np.searchsorted(edges, largest)) + 1]
        if len(edges) <= MOST_BARS:
            return edges
    return [*edges[: MOST_BARS - 1], edges[-1]]
