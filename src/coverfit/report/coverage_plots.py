"""Coverage with its uncertainty: by group, over time, in the weakest slices, and share by share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter

from coverfit.errors import CoverfitError
from coverfit.evaluation.coverage import Coverage, measure_name
from coverfit.evaluation.evaluation import Evaluation
from coverfit.promise.promise import Promise
from coverfit.report import drawing
from coverfit.report.drawing import BLUE, GREY, LITERAL, ORANGE
from coverfit.report.naming import said
from coverfit.wording import share_text

MOST_NAMED = 30  # more groups are drawn as a cloud
MOST_DOTS = 2_000
SLICE_HEIGHT = 0.72
_LINE: dict[str, Any] = {"color": GREY, "linestyle": drawing.DASHED, "linewidth": 1.3, "zorder": 1}


def plot_groups(
    evaluation: Evaluation, column: str | None = None, *, share: float | None = None, ax: Axes | None = None
) -> Axes:
    """Coverage in each group of a `by` column. Many groups are drawn as dots against their size."""
    position = drawing.position_in(evaluation, share)
    by = evaluation.promise.by
    if not by:
        raise CoverfitError("The model has no groups. Fit it with by=, or look at plot_slices.")
    if column not in by and (column is not None or len(by) > 1):
        raise CoverfitError(f"Pass column= one of {', '.join(map(repr, by))}; got {column!r}.")
    column = by[0] if column is None else column
    groups = sorted(evaluation.results[position].groups[column], key=lambda group: group.coverage)
    level, name = drawing.reference(evaluation, position)
    own = [(column, group.name) in evaluation.promised_groups for group in groups]
    findings = evaluation.verdict.findings if evaluation.verdict else ()
    broken = {each.group for each in findings if each.broken and (each.column, each.share) == (column, level)}
    kinds = [
        ("no promise" if not promised else "broken" if group.name in broken else "")
        for group, promised in zip(groups, own, strict=True)
    ]
    if len(groups) > MOST_NAMED:
        ax = drawing.prepared(ax, "y")
        ax.axhline(level, label=name, **_LINE)
        _cloud(ax, groups, kinds)
        ax.set_ylabel(measure_name(evaluation.promise))
    else:
        ax = drawing.prepared(ax, "x", groups_height(len(groups)))
        ax.axvline(level, label=name, **_LINE)
        _ranges(ax, groups, kinds, level, evaluation.promise)
        letters = drawing.letters_across(ax) // 3
        drawing.name_rows(ax, [drawing.clipped(group.name, letters) for group in groups])
    drawing.legend(ax)
    return ax


def groups_height(groups: int) -> float:
    return drawing.HEIGHT if groups > MOST_NAMED else drawing.rows_height(groups)


def plot_periods(evaluation: Evaluation, *, share: float | None = None, ax: Axes | None = None) -> Axes:
    """Coverage in each period of the model's `time` column, or else of its first date column."""
    position = drawing.position_in(evaluation, share)
    if (timeline := evaluation.timeline) is None:
        raise CoverfitError("These rows have no times that differ. Fit with time=, or with a date column.")
    periods = evaluation.results[position].periods
    level, name = drawing.reference(evaluation, position)
    ax = drawing.prepared(ax, "y")
    ax.axhline(level, label=name, **_LINE)
    coverage = [part.coverage for part in periods]
    ax.plot(
        timeline.starts,
        coverage,
        "o-",
        color=BLUE,
        markersize=4,
        label=measure_name(evaluation.promise).lower(),
    )
    if evaluation.promise.holds_on == "new":
        lows, highs = [part.low for part in periods], [part.high for part in periods]
        ax.fill_between(timeline.starts, lows, highs, color=BLUE, alpha=0.15, linewidth=0)
    # A period of a few rows has a vast range, which must not flatten the line.
    lowest = min(level, *coverage)
    ax.set_ylim(max(ax.get_ylim()[0], lowest - max(1 - lowest, 0.01), -0.02), ax.get_ylim()[1])
    ticks = max(drawing.letters_across(ax) // 8, 5)
    if timeline.starts.dtype.kind == "M":
        drawing.date_ticks(ax.xaxis, ticks)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(ticks // 2 + 1, steps=[1, 2, 5, 10]))
    drawing.percent_ticks(ax.yaxis, 6)
    ax.set_xlabel(f"{drawing.clipped(timeline.column, 20)}, by {timeline.unit}", **LITERAL)
    drawing.legend(ax)
    return ax


def plot_slices(evaluation: Evaluation, *, share: float | None = None, ax: Axes | None = None) -> Axes:
    """The least covered slices that the search found, with ranges that allow for the search."""
    position = drawing.position_in(evaluation, share)
    result = evaluation.results[position]
    ax = drawing.prepared(ax, "x", drawing.rows_height(len(result.slices), SLICE_HEIGHT))
    if not result.slices:
        return drawing.only_text(ax, "No weak slice was found")
    level, name = drawing.reference(evaluation, position)
    ax.axvline(result.usual, label=name if level == result.usual else said("all rows"), **_LINE)
    kinds = ["weak" if part in result.weak_slices else "may be chance" for part in result.slices]
    _ranges(ax, result.slices, kinds, result.usual, evaluation.promise)
    # The names are sentences, so they go above their marks, where even a phone has room for them.
    for row, part in enumerate(result.slices):
        label = f"{part.name} ({part.rows:,}\N{NO-BREAK SPACE}{said('rows')})"
        text = drawing.wrapped(label, drawing.letters_across(ax), 2)
        behind = {"facecolor": ax.get_facecolor(), "edgecolor": "none", "pad": 1}
        place = ax.get_yaxis_transform()
        ax.text(0, row - 0.15, text, transform=place, va="bottom", bbox=behind, in_layout=False, **LITERAL)
    ax.set(yticks=[], ylim=(len(result.slices) - 0.7, -0.8))
    drawing.legend(ax)
    return ax


def plot_shares(evaluation: Evaluation, *, ax: Axes | None = None) -> Axes:
    """For a model with several shares: how far each one's coverage lies from it."""
    shares = np.array(drawing.shares_of(evaluation))
    overall = [(each.overall.coverage, each.overall.low, each.overall.high) for each in evaluation.results]
    coverage, low, high = 100 * (np.transpose(overall) - shares)
    ax = drawing.prepared(ax, "y")
    ax.axhline(0, **_LINE)
    ax.plot(coverage, "o", color=BLUE, markersize=6 if len(shares) < 20 else 3)
    if evaluation.promise.holds_on == "new":
        width = 4 if len(shares) < 20 else 2
        ax.vlines(range(len(shares)), low, high, color=BLUE, alpha=0.35, linewidth=width)
    drawing.share_ticks(ax, [round(share, 6) for share in shares.tolist()])
    ax.set(xlim=(-0.6, len(shares) - 0.4), xlabel="Share", ylabel="Covered minus share, in points")
    return ax


def _ranges(
    ax: Axes, parts: Sequence[Coverage], kinds: Sequence[str], level: float, promise: Promise
) -> None:
    """A dot and a bar for each part, with the coverage in figures at the right."""
    for kind in sorted(set(kinds)):
        rows = [row for row, other in enumerate(kinds) if other == kind]
        ax.plot([parts[row].coverage for row in rows], rows, markersize=7, clip_on=False, **_dots(kind))
        if promise.holds_on == "new":
            lows, highs = [parts[row].low for row in rows], [parts[row].high for row in rows]
            ax.hlines(rows, lows, highs, color=_dots(kind)["color"], alpha=0.3, linewidth=5)
    drawing.figures_at_right(ax, [share_text(part.coverage) for part in parts])
    lowest = min(level, *(part.coverage for part in parts))
    left, right = ax.get_xlim()
    ax.set_xlim(max(left, lowest - max(1 - lowest, 0.01), 0), min(right, 1))
    drawing.percent_ticks(ax.xaxis, max(drawing.letters_across(ax) // 12, 4))
    ax.set_xlabel(measure_name(promise))


def _cloud(ax: Axes, groups: Sequence[Coverage], kinds: Sequence[str]) -> None:
    for kind in sorted(set(kinds), key=["no promise", "", "broken"].index):
        alike = (group for group, other in zip(groups, kinds, strict=True) if other == kind)
        places = {(group.rows, group.coverage) for group in alike}
        drawn = sorted(places)[:: len(places) // MOST_DOTS + 1]
        ax.plot(*zip(*drawn, strict=True), markersize=4.5, alpha=0.75, **_dots(kind))
    ax.set_xscale("log")
    ax.set_xlabel(said("Rows in the group"), **LITERAL)
    low, high = ax.get_xlim()
    if high < 20 * low:
        ax.set_xscale("linear")
    ax.xaxis.set_minor_formatter(NullFormatter())
    drawing.number_ticks(ax.xaxis)
    drawing.percent_ticks(ax.yaxis, 6)


def _dots(kind: str) -> dict[str, Any]:
    colour = {"": BLUE, "broken": ORANGE, "weak": ORANGE}.get(kind, GREY)
    face = "none" if kind == "no promise" else colour
    style = {"marker": "o", "linestyle": "none", "color": colour, "markerfacecolor": face}
    return style | {"label": kind or None}
